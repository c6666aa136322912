// The KeyValueStream that stages each tile in threadgroup memory.
#pragma once

#include "kernels/mma/own_rows.h"

static_assert(!(kSharedBuffer && Transfer::kWritesAtStart), "this lowering would overwrite a tile in use");

FM_CONST int kKeyChunks = kTileKeys * StagedKeys::kPitch;
FM_CONST int kValuesOffset = kSharedBuffer ? 0 : kKeyChunks;

struct StagingArea {
  OwnRowsArea<kKeyWidth> queries;
  Chunk keys_and_values[max_of(kKeyChunks, kValuesOffset + kTileKeys * StagedValues::kPitch)];
};

// Every thread helps to load. Values arrive while keys are multiplied, and the next keys while values are. All threads
// call each verb together, but for the two products.
struct KeyValueStream {
  KeyRows key_rows;
  ValueRows value_rows;
  Stage<kTileKeys, kKeyWidth, CacheTransfer<kKeyFormat>::Type> key_stage;
  Stage<kTileKeys, kValueWidth, CacheTransfer<kValueFormat>::Type> value_stage;
  OwnRows<kKeyWidth> queries;
  bool has_rows;  // otherwise the SIMD-group only helps to load

  // The test for rows is worth its time where they are few, which is where keys are split. With slices, a product has a
  // barrier, so no SIMD-group may skip it.
  FM_FUNC KeyValueStream(threadgroup StagingArea& area, const thread Work& work, KeyRows keys, ValueRows values,
                         uint simdgroup, uint lane)
      : key_rows(keys),
        value_rows(values),
        key_stage(area.keys_and_values, simdgroup * uint(kSimdWidth) + lane),
        value_stage(area.keys_and_values + kValuesOffset, simdgroup * uint(kSimdWidth) + lane),
        queries(area.queries, simdgroup, lane),
        has_rows(!kPartial || kSimdgroups == 1 || kHeadSlices > 1 ||
                 work.rows.begin + first_row_of(simdgroup) < work.rows.end) {}

  FM_FUNC void start(const thread Work& work, QueryRows query_rows, int first) {
    queries.load(query_rows, work.rows.begin);
    key_stage.request(key_rows, first);
  }

  FM_FUNC void receive_keys(int first, int next) {
    key_stage.receive();
    value_stage.request(value_rows, first);
    if (kFetchesAhead) key_stage.prefetch(key_rows, next);
  }

  FM_FUNC ScoreTile multiply_keys(thread OutputTile&) const { return queries.multiply(key_stage.staged); }

  FM_FUNC void receive_values(int next, bool has_next) {
    value_stage.receive();
    if (has_next) key_stage.request(key_rows, next);
    if (kFetchesAhead) value_stage.prefetch(value_rows, next);
  }

  FM_FUNC void add_values(thread OutputTile& output, const thread Weights& weights) const {
    const int first_column = slice_of(queries.simdgroup) * kOwnValueColumns;
    accumulate(output, weights, value_stage.staged.from_column(first_column), queries.lane);
  }

  FM_FUNC void finish(thread OutputTile&) const {
    await_transfers();  // there may have been no step
  }
};
