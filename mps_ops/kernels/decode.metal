// Attention for a few query rows, which waits on memory and not on arithmetic. One threadgroup streams one split of a
// head's keys and values through registers, once for the whole query group.
#include "team_merge.h"

[[kernel, max_total_threads_per_threadgroup(FM_THREADS)]] void decode(FM_THREAD_POSITION, FM_ATTENTION_ARGUMENTS) {
  FM_THREADGROUP_STORAGE(MergeArea, merge_area);
  const Work work = find_work(params, group_in_piece, kv_len, kv_start, kSplitGranule);
  const Place place = find_place(simdgroup, lane);
  const int own_row = work.rows.begin + place.seat.row(0);
  const Span visible = work.keys_of(own_row);
  const CacheRows key_rows = work.key_rows(k);
  const CacheRows value_rows = work.value_rows(v);

  KeySlices keys = load_step(key_rows, work.keys.begin, place);
  KeySlices values = load_step(value_rows, work.keys.begin, place);
  const RowSlices queries = load_queries(work.query_rows(q), work.rows.begin, place.seat);
  SoftmaxState state = work.initial_state();
  RowSlices output = zero_slices();

  // Registers are refilled as soon as they are free, so the next step's loads fly during this step's arithmetic.
  for (int first = work.keys.begin; first < work.keys.end; first += kKeysPerStep) {
    Scores scores = score(queries, keys);
    keys = load_step(key_rows, first + kKeysPerStep, place);
    hide(scores, visible, first, place);
    const Scores weights = fold(state, output, scores);
    multiply_add(output, weights, values);
    values = load_step(value_rows, first + kKeysPerStep, place);
  }

  const Results results = Results{out, row_max, row_sum};
  const SoftmaxState merged = merge_team_states(merge_area, state, place.seat, simdgroup, lane);
  rescale(output, merged.weight_of(state.peak) * output_factor(merged, merged.sum));
  store_team_sums(merge_area, output, place, simdgroup * uint(kSimdWidth) + lane, work, results);
  if (place.team == 0 && place.seat.member() < kSlots && own_row < work.rows.end) {
    results.store_stats(work, own_row, merged);
  }
}
