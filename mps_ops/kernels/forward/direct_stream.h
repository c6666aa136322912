// The KeyValueStream for products that read device memory themselves.
#pragma once

#include "kernels/mma/lowering.h"

struct StagingArea {
  Chunk unused;
};

// All threads call each verb together, but for the two products.
struct KeyValueStream {
  DeviceRows<kKeyWidth, QueryRows> queries;
  DeviceRows<kKeyWidth, KeyRows> keys;
  DeviceRows<kValueWidth, ValueRows> values;
  int first_row;  // within the threadgroup's
  uint lane;
  bool has_rows;

  FM_FUNC KeyValueStream(threadgroup StagingArea&, const thread Work& work, KeyRows key_rows, ValueRows value_rows,
                         uint simdgroup, uint own_lane)
      : keys(rows_from<kKeyWidth>(key_rows, 0)),
        values(rows_from<kValueWidth>(value_rows, 0)),
        first_row(first_row_of(simdgroup)),
        lane(own_lane),
        has_rows(first_row < work.rows.size()) {}

  FM_FUNC void start(const thread Work& work, QueryRows query_rows, int) {
    queries = rows_from<kKeyWidth>(query_rows, work.rows.begin + first_row);
  }

  FM_FUNC void receive_keys(int first, int) { keys.first = values.first = first; }
  FM_FUNC ScoreTile multiply_keys(thread OutputTile&) const { return multiply_transposed(queries, keys, lane); }

  // It also keeps the SIMD-groups at the same keys, so that they share the GPU's cache.
  FM_FUNC void receive_values(int, bool) const { drain_products(); }

  FM_FUNC void add_values(thread OutputTile& output, const thread Weights& weights) const {
    accumulate(output, weights, values, lane);
  }

  FM_FUNC void finish(thread OutputTile&) const { drain_products(); }
};
