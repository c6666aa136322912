// The KeyValueStream that stages each tile in threadgroup memory.
#pragma once

#include "kernels/mma/stage.h"

static_assert(kRows == kSimdgroups * kSimdgroupRows, "each SIMD-group has rows of its own");
static_assert(!(kSharedBuffer && Transfer::kWritesAtStart), "this lowering would overwrite a tile in use");

FM_CONST int kKeyChunks = kTileKeys * StagedKeys::kPitch;
FM_CONST int kValuesOffset = kSharedBuffer ? 0 : kKeyChunks;

struct StagingArea {
  Chunk queries[kRows * StagedKeys::kPitch];
  Chunk keys_and_values[max_of(kKeyChunks, kValuesOffset + kTileKeys * StagedValues::kPitch)];
};

// Every thread helps to load. Values arrive while keys are multiplied, and the next keys while values are. All threads
// call each verb together, but for the two products.
struct KeyValueStream {
  KeyRows key_rows;
  ValueRows value_rows;
  Stage<kTileKeys, kKeyWidth, CacheTransfer<kKeyFormat>::Type> key_stage;
  Stage<kTileKeys, kValueWidth, CacheTransfer<kValueFormat>::Type> value_stage;
  StagedKeys queries;
  uint lane;
  bool has_rows;  // otherwise the SIMD-group only helps to load

  // The test for rows is worth its time where they are few, which is where keys are split.
  FM_FUNC KeyValueStream(threadgroup StagingArea& area, const thread Work& work, KeyRows keys, ValueRows values,
                         uint simdgroup, uint own_lane)
      : key_rows(keys),
        value_rows(values),
        key_stage(area.keys_and_values, simdgroup * uint(kSimdWidth) + own_lane),
        value_stage(area.keys_and_values + kValuesOffset, simdgroup * uint(kSimdWidth) + own_lane),
        queries{area.queries},
        lane(own_lane),
        has_rows(!kPartial || kSimdgroups == 1 || work.rows.begin + int(simdgroup) * kSimdgroupRows < work.rows.end) {}

  FM_FUNC void start(const thread Work& work, QueryRows query_rows, int first, uint simdgroup) {
    Stage<kRows, kKeyWidth> query_stage(queries.base, key_stage.thread_index);
    query_stage.request(query_rows, work.rows.begin);
    key_stage.request(key_rows, first);
    queries = query_stage.receive().from_row(int(simdgroup) * kSimdgroupRows);
  }

  FM_FUNC void receive_keys(int first, int next) {
    key_stage.receive();
    value_stage.request(value_rows, first);
    if (kFetchesAhead) key_stage.prefetch(key_rows, next);
  }

  FM_FUNC ScoreTile multiply_keys(thread OutputTile&) const {
    return multiply_transposed(queries, key_stage.staged, lane);
  }

  FM_FUNC void receive_values(int next, bool has_next) {
    value_stage.receive();
    if (has_next) key_stage.request(key_rows, next);
    if (kFetchesAhead) value_stage.prefetch(value_rows, next);
  }

  FM_FUNC void add_values(thread OutputTile& output, const thread Weights& weights) const {
    accumulate(output, weights, value_stage.staged, lane);
  }

  FM_FUNC void finish(thread OutputTile&) const {}
};
