// Picks OwnRows<Width>: the rows that a SIMD-group keeps throughout its loop, and multiplies by each staged tile. All
// threads of the threadgroup load them together, and then await the transfers and a barrier.
#pragma once

#include "kernels/mma/stage.h"

static_assert(kRows * kHeadSlices == kSimdgroups * kSimdgroupRows, "each SIMD-group has one slice of its rows");

#if FM_ROWS_IN_REGISTERS
#include "kernels/mma/own_rows_in_registers.h"
#else
static_assert(kHeadSlices == 1, "only rows in registers are sliced");

template <int Width>
struct OwnRowsArea {
  Chunk rows[kRows * StagedRows<Width>::kPitch];
};

template <int Width>
struct OwnRows {
  StagedRows<Width> staged;
  uint simdgroup;
  uint lane;

  FM_FUNC OwnRows(threadgroup OwnRowsArea<Width>& area, uint own_simdgroup, uint own_lane)
      : staged{area.rows}, simdgroup(own_simdgroup), lane(own_lane) {}

  template <typename Source>
  FM_FUNC void load(Source source, int first) const {
    send<kRows>(staged, source, first, simdgroup * uint(kSimdWidth) + lane);
  }

  FM_FUNC ScoreTile multiply(StagedRows<Width> tile) const {
    return multiply_transposed(staged.from_row(first_row_of(simdgroup)), tile, lane);
  }
};
#endif
