// How decode's teams combine their results at the end, through threadgroup memory.
#pragma once

#include "results.h"
#include "team.h"

// Slots are merged a few at a time, since all at once could take more threadgroup memory than the GPU can spare.
FM_CONST int kSlotsPerRound = FM_BUFFERS;
FM_CONST int kSliceQuads = kLaneColumns / 4;
FM_CONST int kCells = kSlotsPerRound * kSliceQuads * kSeats;
FM_CONST int kStateSets = kSimdgroups / kRowGroups;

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
  FM_EACH (level, log2_of(kSimdWidth) - kTeamBits)
    peak = max(peak, simd_shuffle_xor(peak, ushort(kTeamLanes << level)));
  state.raise_peak(peak);
  FM_EACH (level, log2_of(kSimdWidth) - kTeamBits)
    state.sum += simd_shuffle_xor(state.sum, ushort(kTeamLanes << level));

  const int row = seat.row(0);
  if (lane < uint(kSlots)) {
    const int index = int(simdgroup / uint(kRowGroups)) * kRows + row;
    area.peaks[index] = state.peak;
    area.sums[index] = state.sum;
  }
  sync_threadgroup();
  return merge_states<kStateSets, kRows>(area.peaks + row, area.sums + row, state.to_log2);
}

FM_FUNC void publish(threadgroup MergeArea& area, const thread RowSlices& output, int first_slot, Place place) {
  FM_EACH (part, kSlotsPerRound * kSliceQuads) {
    const int slot = first_slot + part / kSliceQuads;
    float4 columns;
    FM_EACH (nth, 4) columns[nth] = output.at[slot][part % kSliceQuads * 4 + nth];
    area.cells[place.team * kCells + part * kSeats + int(place.seat.index)] = columns;
  }
}

FM_FUNC void store_cell(const threadgroup MergeArea& area, uint cell, int first_slot, const thread Work& work,
                        Results results) {
  const Seat seat = Seat{cell % uint(kSeats)};
  const uint part = cell / uint(kSeats);
  const int row = work.rows.begin + seat.row(first_slot + int(part / uint(kSliceQuads)));
  if (row >= work.rows.end) return;

  float4 total = area.cells[cell];
  FM_EACH (team, kTeams - 1) total += area.cells[uint((team + 1) * kCells) + cell];
  const int column = seat.column(int(part % uint(kSliceQuads)) * 4);
  const OutputRow output = results.output_row(work, row);
  output.store_pair(column, total[0], total[1]);
  output.store_pair(column + 2, total[2], total[3]);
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
