// Attention for many query rows, on matrix tiles. One threadgroup takes a tile of rows through the keys that they can
// see, a tile of keys at a time, so no more than one tile of scores ever exists.
#include "stage.h"
#include "tile_softmax.h"

[[kernel, max_total_threads_per_threadgroup(FM_THREADS)]] void prefill(FM_THREAD_POSITION, FM_ATTENTION_ARGUMENTS) {
  FM_THREADGROUP_STORAGE(StagingArea, staging);
  const Work work = find_work(params, group_in_piece, kv_len, kv_start, kTileKeys);
  const uint thread_index = simdgroup * uint(kSimdWidth) + lane;
  const int first_row = int(simdgroup) * kSimdgroupRows;
  const TileLane place = find_tile_lane(work.rows.begin + first_row, lane);
  const CacheRows key_rows = work.key_rows(k);
  const CacheRows value_rows = work.value_rows(v);

  Stage<kRows, kKeyWidth> query_stage(staging.queries, thread_index);
  Stage<kTileKeys, kKeyWidth> key_stage(staging.keys_and_values, thread_index);
  Stage<kTileKeys, kValueWidth> value_stage(staging.keys_and_values + kValuesOffset, thread_index);
  query_stage.request(work.query_rows(q), work.rows.begin);
  key_stage.request(key_rows, work.keys.begin);
  const StagedKeys queries = query_stage.receive().from_row(first_row);
  TileSoftmax softmax(work.initial_state());

  // Every thread walks the same tiles, so every thread reaches each barrier.
  for (int first = work.keys.begin; first < work.keys.end; first += kTileKeys) {
    const int next = first + kTileKeys;
    const StagedKeys keys = key_stage.receive();
    value_stage.request(value_rows, first);
    ScoreTile scores = score(queries, keys, lane);
    if (!work.common_keys.covers(Span{first, next})) hide(scores, work, first, place);

    const StagedValues values = value_stage.receive();
    if (next < work.keys.end) key_stage.request(key_rows, next);
    const Weights weights = softmax.fold(scores);
    accumulate(softmax.output, weights, values, lane);
  }

  softmax.store(Results{out, row_max, row_sum}, work, place);
}
