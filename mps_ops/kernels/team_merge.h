// How decode's teams combine their results at the end, through threadgroup memory.
#pragma once

#include "results.h"
#include "team.h"

// Slots are merged a few at a time, since all at once could take more threadgroup memory than the GPU can spare.
FM_CONST int kSlotsPerRound = FM_BUFFERS;
FM_CONST int kSliceQuads = kLaneColumns / 4;
FM_CONST int kCells = kSlotsPerRound * kSliceQuads * kSeats;
FM_CONST int kStateSets = kSimdgroups / kRowGroups;
FM_CONST int kTeamIndexBits = log2_of(kSimdWidth / kTeamLanes);  // of a lane's index

struct MergeArea {
  float4 cells[kTeams * kCells];
  float peaks[kStateSets * kRows];
  float sums[kStateSets * kRows];
};

static_assert(kSlots % kSlotsPerRound == 0, "rounds share the slots evenly");
static_assert(sizeof(MergeArea) == FM_THREADGROUP_BYTES, "the planner counts threadgroup memory differently");

// The state of the lane's own row over the keys of all teams.
FM_FUNC SoftmaxState merge_team_states(threadgroup MergeArea& area, SoftmaxState state, Seat seat, uint simdgroup,
                                       uint lane) {
  float peak = state.peak;
  FM_EACH (bit, kTeamIndexBits) peak = max(peak, simd_shuffle_xor(peak, ushort(kTeamLanes << bit)));
  state.raise_peak(peak);
  FM_EACH (bit, kTeamIndexBits) state.sum += simd_shuffle_xor(state.sum, ushort(kTeamLanes << bit));

  const int row = seat.row(0);
  if (lane < uint(kSlots)) {
    const int index = int(simdgroup / uint(kRowGroups)) * kRows + row;
    area.peaks[index] = state.peak;
    area.sums[index] = state.sum;
  }
  sync_threadgroup();
  return merge_states<kStateSets, kRows>(area.peaks + row, area.sums + row, state.to_log2);
}

// A cell is four columns of a row. Cells are ordered by row, seat and quad, with the lanes' swapping of slots undone,
// so that adjacent threads store adjacent memory. The swap is its own inverse.
FM_FUNC uint unswap(uint slot, Seat seat) { return (slot ^ seat.index) % uint(kSlotsPerRound); }

FM_FUNC void publish(threadgroup MergeArea& area, const thread RowSlices& output, int first_slot, Place place) {
  FM_EACH (slot, kSlotsPerRound) {
    const uint first_cell = (unswap(uint(slot), place.seat) * uint(kSeats) + place.seat.index) * uint(kSliceQuads);
    FM_EACH (part, kSliceQuads) {
      float4 columns;
      FM_EACH (nth, 4) columns[nth] = output.at[first_slot + slot][4 * part + nth];
      area.cells[place.team * kCells + int(first_cell) + part] = columns;
    }
  }
}

FM_FUNC void store_cell(const threadgroup MergeArea& area, uint cell, int first_slot, const thread Work& work,
                        Results results) {
  const Seat seat = Seat{cell % uint(kSeats * kSliceQuads) / uint(kSliceQuads)};
  const int row = work.rows.begin + seat.row(first_slot + int(unswap(cell / uint(kSeats * kSliceQuads), seat)));
  if (row >= work.rows.end) return;

  float4 total = area.cells[cell];
  FM_EACH (team, kTeams - 1) total += area.cells[(team + 1) * kCells + int(cell)];
  results.destination_of(work, row).store<4>(seat.column(4 * int(cell % uint(kSliceQuads))), total);
}

// Adds up the teams' outputs, which must be on one scale, and stores them.
FM_FUNC void store_team_sums(threadgroup MergeArea& area, const thread RowSlices& output, Place place,
                             uint thread_index, const thread Work& work, Results results) {
  FM_EACH (turn, kSlots / kSlotsPerRound) {
    if (turn > 0) sync_threadgroup();  // the last round has been read
    publish(area, output, turn * kSlotsPerRound, place);
    sync_threadgroup();
    for (uint cell = thread_index; cell < uint(kCells); cell += uint(kThreads)) {
      store_cell(area, cell, turn * kSlotsPerRound, work, results);
    }
  }
}
