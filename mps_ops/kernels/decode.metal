// Attention for a few query rows, which waits on memory and not on arithmetic. One threadgroup streams one split of a
// head's keys and values through registers, once for the whole query group.
#include "team_merge.h"

[[kernel, max_total_threads_per_threadgroup(FM_THREADS)]] void decode(FM_THREAD_POSITION, FM_ATTENTION_ARGUMENTS) {
  FM_THREADGROUP_STORAGE(MergeArea, merge_area);
  const Work work = find_work(params, FM_OPTIONS, group_in_piece, lane, kSplitGranule);
  if (work.rows.size() == 0) return;
  const Place place = find_place(simdgroup, lane);
  const CacheRows key_rows = work.key_rows(k);
  const CacheRows value_rows = work.value_rows(v);

  int first = work.first_step();
  KeySlices keys = load_step(key_rows, first, place);
  KeySlices values = load_step(value_rows, first, place);
  const RowSlices queries = load_queries(work.query_rows(q), work.rows.begin, place.seat);
  SoftmaxState state = work.initial_state();
  RowSlices output = zero_slices();

  // Registers are refilled as soon as they are free, so the next step's loads fly during this step's arithmetic.
  while (first < work.keys.end) {
    const int next = work.step_after(first);
    Scores scores = score(queries, keys, work);
    keys = load_step(key_rows, next, place);
    if (work.must_read_mask(first)) apply<AddMask>(scores, work, first, place);
    if (slope_storage != kAbsent) apply<SubtractDistance>(scores, work, first, place);
    apply<HideOutOfReach>(scores, work, first, place);

    Scores weights = fold(state, output, scores);
    if (has_dropout != 0) apply<DropWeights>(weights, work, first, place);
    multiply_add(output, weights, values);
    values = load_step(value_rows, next, place);
    first = next;
  }

  const Results results = Results{out, row_max, row_sum};
  const int own_row = work.rows.begin + place.seat.row(0);
  const SoftmaxState merged = merge_team_states(merge_area, state, place.seat, simdgroup, lane);
  const RowResult result = finish_row(work, own_row, merged, merged.sum);
  rescale(output, merged.weight_of(state.peak) * result.output_factor);
  store_team_sums(merge_area, output, place, simdgroup * uint(kSimdWidth) + lane, work, results);
  if (place.team == 0 && place.seat.member() < kSlots && own_row < work.rows.end) {
    results.store_stats(work, own_row, result);
  }
}
