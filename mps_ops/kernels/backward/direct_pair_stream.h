// The PairStream for products that read device memory themselves.
#pragma once

#include "kernels/backward/row_record.h"
#include "kernels/mma/lowering.h"

struct StagingArea {
  Chunk unused;
};

struct StepRecords {
  RecordRows rows;
  int first;

  FM_FUNC RowRecord at(int row) const { return unpack_record(rows.at(first, row, 0).load()); }
};

// All threads of the threadgroup call each verb together.
template <typename Source, typename Records>
struct PairStream {
#if FM_OWNS_KEYS
  PairRows<KeyRows> own;
#else
  PairRows<QueryRows> own;
#endif
  PairRows<Source> rows;
  Records record_rows;
  int first_own;  // of the SIMD-group's rows
  int current;
  uint lane;

  FM_FUNC PairStream(threadgroup StagingArea&, PairRows<Source> streamed, Records records, uint simdgroup,
                     uint own_lane)
      : rows(streamed), record_rows(records), first_own(int(simdgroup) * kSimdgroupRows), current(0), lane(own_lane) {}

  FM_FUNC bool has_rows() const { return true; }

  template <typename Owned>
  FM_FUNC void start(PairRows<Owned> owned, int first_of_threadgroup, int, bool) {
    own = owned;
    first_own += first_of_threadgroup;
  }

  // The barrier also keeps the SIMD-groups at the same pair, so that they share the GPU's cache.
  FM_FUNC void advance(int first, int, bool) {
    drain_products();
    current = first;
  }

  FM_FUNC PairProducts multiply(int first) const {
    return PairProducts{multiply_transposed(rows_from<kKeyWidth>(own.keylike, first_own), keylike(), lane),
                        multiply_transposed(rows_from<kValueWidth>(own.valuelike, first_own), valuelike(first), lane)};
  }

  FM_FUNC DeviceRows<kKeyWidth, Source> keylike() const { return rows_from<kKeyWidth>(rows.keylike, current); }
  FM_FUNC DeviceRows<kValueWidth, Source> valuelike(int) const {
    return rows_from<kValueWidth>(rows.valuelike, current);
  }
  FM_FUNC StepRecords records() const { return StepRecords{record_rows, current}; }

  FM_FUNC void finish() const { drain_products(); }
};
