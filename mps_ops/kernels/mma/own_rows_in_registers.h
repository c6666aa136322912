// The OwnRows that leave threadgroup memory to the streamed tiles, so that more threadgroups fit a core. Where a head
// is too wide for one SIMD-group's registers, several hold a slice each, and add up their parts of the scores.
#pragma once

#include "kernels/mma/lowering.h"

FM_CONST int kLanePairs = kLaneRows * ScoreTile::kRuns;

// Each thread's part of a tile of scores. An array cannot be empty, so without slices it has one unused chunk.
template <int Width>
struct OwnRowsArea {
  float2 parts[kHeadSlices > 1 ? kLanePairs* kThreads : 2];
};

template <int Width>
struct OwnRows {
  FM_CONST int kSliceWidth = Width / kHeadSlices;

  RowsInRegisters<kSliceWidth> rows;
  threadgroup float2* parts;
  uint simdgroup;
  uint lane;

  FM_FUNC OwnRows(threadgroup OwnRowsArea<Width>& area, uint own_simdgroup, uint own_lane)
      : parts(area.parts), simdgroup(own_simdgroup), lane(own_lane) {}

  template <typename Source>
  FM_FUNC void load(Source source, int first) {
    rows.load(source, first + first_row_of(simdgroup), slice_of(simdgroup) * kSliceWidth, lane);
  }

  // With slices, all threads call this together, and a barrier must lie between two calls.
  FM_FUNC ScoreTile multiply(StagedRows<Width> tile) const {
    const ScoreTile part = multiply_transposed(rows, tile.from_column(slice_of(simdgroup) * kSliceWidth), lane);
    return kHeadSlices == 1 ? part : sum_over_slices(part);
  }

  FM_FUNC ScoreTile sum_over_slices(const thread ScoreTile& own) const {
    FM_EACH (row, kLaneRows) {
      FM_EACH (run, ScoreTile::kRuns) *part_of(int(simdgroup), row, run) = own.runs[row][run];
    }
    sync_threadgroup();
    ScoreTile all[kHeadSlices];
    FM_EACH (slice, kHeadSlices) {
      const int holder = int(simdgroup) - slice_of(simdgroup) + slice;
      FM_EACH (row, kLaneRows) {
        FM_EACH (run, ScoreTile::kRuns) all[slice].runs[row][run] = *part_of(holder, row, run);
      }
    }
    return sum_in_pairs<kHeadSlices>(all);
  }

  FM_FUNC threadgroup float2* part_of(int holder, int row, int run) const {
    return parts + (row * ScoreTile::kRuns + run) * kThreads + holder * kSimdWidth + int(lane);
  }
};
