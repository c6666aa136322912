// Attention for many query rows, on matrix tiles. One threadgroup takes a tile of rows through the keys that they can
// see, a tile of keys at a time, so no more than one tile of scores ever exists.
#include "kernels/forward/tile_softmax.h"
#include "kernels/mma/stage.h"

FM_CONST int kQueryChunks = kRows * StagedKeys::kPitch;
FM_CONST int kKeyChunks = kTileKeys * StagedKeys::kPitch;
FM_CONST int kValueChunks = kTileKeys * StagedValues::kPitch;
FM_CONST int kValuesOffset = kSharedBuffer ? 0 : kKeyChunks;

using KeyTransfer = CacheTransfer<kKeyFormat>::Type;
using ValueTransfer = CacheTransfer<kValueFormat>::Type;

struct StagingArea {
  Chunk queries[kQueryChunks];
  Chunk keys_and_values[kKeyChunks > kValuesOffset + kValueChunks ? kKeyChunks : kValuesOffset + kValueChunks];
};

static_assert(sizeof(StagingArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");
static_assert(!(kSharedBuffer && Transfer::kWritesAtStart), "this lowering would overwrite a tile in use");

[[kernel, max_total_threads_per_threadgroup(FM_THREAD_BOUND)]] void prefill(FM_THREAD_POSITION,
                                                                            FM_ATTENTION_ARGUMENTS) {
  FM_THREADGROUP_STORAGE(StagingArea, staging);
  const uint thread_index = simdgroup * uint(kSimdWidth) + lane;
  commit_length(committed_length, kv_len, place_in_grid(params.origin, group_in_dispatch), thread_index);
  const Work work = find_work(params, FM_OPTIONAL_INPUTS, group_in_dispatch, lane, kTileKeys);
  if (work.rows.size() == 0) return;
  const int first_row = int(simdgroup) * kSimdgroupRows;
  const TileLane place = find_tile_lane(work.rows.begin + first_row, lane);
  // A SIMD-group with no row only helps to stage. That is worth a test where rows are few, which is where keys are
  // split.
  const bool has_rows = !kPartial || kSimdgroups == 1 || work.rows.begin + first_row < work.rows.end;
  const KeyRows key_rows = work.key_rows(k);
  const ValueRows value_rows = work.value_rows(v);

  Stage<kRows, kKeyWidth> query_stage(staging.queries, thread_index);
  Stage<kTileKeys, kKeyWidth, KeyTransfer> key_stage(staging.keys_and_values, thread_index);
  Stage<kTileKeys, kValueWidth, ValueTransfer> value_stage(staging.keys_and_values + kValuesOffset, thread_index);
  int first = work.first_step();
  query_stage.request(work.query_rows(q), work.rows.begin);
  key_stage.request(key_rows, first);
  const StagedKeys queries = query_stage.receive().from_row(first_row);
  TileSoftmax softmax(work.initial_state());

  // Every thread walks the same tiles, so every thread reaches each barrier.
  while (first < work.keys.end) {
    const int next = work.step_after(first);
    const StagedKeys keys = key_stage.receive();
    value_stage.request(value_rows, first);
    if (kFetchesAhead) key_stage.prefetch(key_rows, next);
    ScoreTile scores;
    if (has_rows) {
      scores = score(queries, keys, work, lane);
      apply_rules(scores, work, first, place);
    }

    const StagedValues values = value_stage.receive();
    if (next < work.keys.end) key_stage.request(key_rows, next);
    if (kFetchesAhead) value_stage.prefetch(value_rows, next);
    if (has_rows) {
      Weights weights = softmax.fold(scores);
      if (has_dropout != 0) apply<DropWeights>(weights.of_keys, work, first, place);
      accumulate(softmax.output, weights, values, lane);
    }
    first = next;
  }

  softmax.store(Results{out, row_max, denominator}, work, place);
}
