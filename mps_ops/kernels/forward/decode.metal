// Flash-Decoding: attention for a few query rows, which waits on memory and not on arithmetic. One threadgroup streams
// one split of a head's keys and values through registers, once for the whole query group.
#include "kernels/forward/lane_group_merge.h"

[[kernel, max_total_threads_per_threadgroup(FM_THREAD_BOUND)]] void decode(FM_THREAD_POSITION, FM_ATTENTION_ARGUMENTS) {
  FM_THREADGROUP_STORAGE(MergeArea, merge_area);
  const uint thread_index = simdgroup * uint(kSimdWidth) + lane;
  const Work work = find_work(params, FM_OPTIONAL_INPUTS, group_in_dispatch, lane, kSplitAlignment);
  if (work.rows.size() == 0) return;
  const Place place = find_place(simdgroup, lane);
  const KeyRows key_rows = work.key_rows(k);
  const ValueRows value_rows = work.value_rows(v);

  int first = work.first_step();
  StepSlices<kKeyFormat> keys = load_step(key_rows, first, place);
  StepSlices<kValueFormat> values = load_step(value_rows, first, place);
  const RowSlices queries = load_queries(work.query_rows(q), work.rows.begin, place.partition);
  SoftmaxState state = work.initial_state();
  RowSlices output = zero_slices();

  // Registers are refilled as soon as they are free, so the next step's loads fly during this step's arithmetic.
  while (first < work.keys.end) {
    const int next = work.step_after(first);
    Scores scores = score(queries, keys, work);
    keys = load_step(key_rows, next, place);
    if (has_score_mod()) apply<ModifyScore>(scores, work, first, place);
    if (work.must_read_mask(first)) apply<ApplyMask>(scores, work, first, place);
    if (slope_storage != kAbsent) apply<SubtractDistance>(scores, work, first, place);
    apply<HideInvisible>(scores, work, first, place);

    Scores weights = fold(state, output, scores);
    if (has_dropout != 0) apply<DropWeights>(weights, work, first, place);
    multiply_add(output, weights, values);
    values = load_step(value_rows, next, place);
    first = next;
  }

  const Results results = Results{out, row_max, denominator};
  const int own_row = work.rows.begin + place.partition.row(0);
  const SoftmaxState merged = merge_lane_group_states(merge_area, state, place.partition, simdgroup, lane);
  const RowResult result = finish_row(work, own_row, merged, merged.sum);
  rescale(output, merged.weight_of(state.max_score) * result.output_factor);
  store_lane_group_sums(merge_area, output, place, thread_index, work, results);
  if (place.lane_group == 0 && place.partition.index_in_group() < kHeldRows && own_row < work.rows.end) {
    results.store_stats(work, own_row, result);
  }
  if (commits_here(params, group_in_dispatch, simdgroup))
    commit_lengths(committed_length, lags, kv_len, params.batch, lane);
}
