// How decode's lane groups combine their results at the end, through threadgroup memory.
#pragma once

#include "kernels/common/results.h"
#include "kernels/forward/lane_group.h"

// Held rows are merged a few at a time, since all at once could take more threadgroup memory than the GPU can spare.
FM_CONST int kRowsPerRound = FM_MERGE_ROWS;
FM_CONST int kSliceQuads = kLaneColumns / 4;
FM_CONST int kCells = kRowsPerRound * kSliceQuads * kPartitions;
FM_CONST int kStateSets = kSimdgroups / kRowGroups;
FM_CONST int kLaneGroupIndexBits = log2_of(kSimdWidth / kLaneGroupSize);  // of a lane's index

struct MergeArea {
  float4 cells[kLaneGroups * kCells];
  float maxima[kStateSets * kRows];
  float sums[kStateSets * kRows];
};

static_assert(kHeldRows % kRowsPerRound == 0, "rounds share the held rows evenly");
static_assert(sizeof(MergeArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");

// The state of the lane's own row over the keys of all lane groups.
FM_FUNC SoftmaxState merge_lane_group_states(threadgroup MergeArea& area, SoftmaxState state, Partition partition,
                                             uint simdgroup, uint lane) {
  float max_score = state.max_score;
  FM_EACH (bit, kLaneGroupIndexBits)
    max_score = max(max_score, simd_shuffle_xor(max_score, ushort(kLaneGroupSize << bit)));
  state.raise_max(max_score);
  FM_EACH (bit, kLaneGroupIndexBits) state.sum += simd_shuffle_xor(state.sum, ushort(kLaneGroupSize << bit));

  const int row = partition.row(0);
  if (lane < uint(kHeldRows)) {
    const int index = int(simdgroup / uint(kRowGroups)) * kRows + row;
    area.maxima[index] = state.max_score;
    area.sums[index] = state.sum;
  }
  sync_threadgroup();
  return merge_states<kStateSets, kRows>(area.maxima + row, area.sums + row, state.to_log2);
}

// A cell is four columns of a row. Cells are ordered by row, partition and quad, with the lanes' swapping of rows
// undone, so that adjacent threads store adjacent memory. The swap is its own inverse.
FM_FUNC uint unswap(uint held, Partition partition) { return (held ^ partition.index) % uint(kRowsPerRound); }

FM_FUNC void publish(threadgroup MergeArea& area, const thread RowSlices& output, int first_held, Place place) {
  FM_EACH (held, kRowsPerRound) {
    const uint first_cell =
        (unswap(uint(held), place.partition) * uint(kPartitions) + place.partition.index) * uint(kSliceQuads);
    FM_EACH (part, kSliceQuads) {
      float4 columns;
      FM_EACH (nth, 4) columns[nth] = output.at[first_held + held][4 * part + nth];
      area.cells[place.lane_group * kCells + int(first_cell) + part] = columns;
    }
  }
}

FM_FUNC void store_cell(const threadgroup MergeArea& area, uint cell, int first_held, const thread Work& work,
                        Results results) {
  const Partition partition = Partition{cell % uint(kPartitions * kSliceQuads) / uint(kSliceQuads)};
  const int row =
      work.rows.begin + partition.row(first_held + int(unswap(cell / uint(kPartitions * kSliceQuads), partition)));
  if (row >= work.rows.end) return;

  float4 total = area.cells[cell];
  FM_EACH (lane_group, kLaneGroups - 1) total += area.cells[(lane_group + 1) * kCells + int(cell)];
  results.destination_of(work, row).store<4>(partition.column(4 * int(cell % uint(kSliceQuads))), total);
}

// Adds up the lane groups' outputs, which must be on one scale, and stores them.
FM_FUNC void store_lane_group_sums(threadgroup MergeArea& area, const thread RowSlices& output, Place place,
                                   uint thread_index, const thread Work& work, Results results) {
  FM_EACH (turn, kHeldRows / kRowsPerRound) {
    if (turn > 0) sync_threadgroup();  // the last round has been read
    publish(area, output, turn * kRowsPerRound, place);
    sync_threadgroup();
    for (uint cell = thread_index; cell < uint(kCells); cell += uint(kThreads)) {
      store_cell(area, cell, turn * kRowsPerRound, work, results);
    }
  }
}
