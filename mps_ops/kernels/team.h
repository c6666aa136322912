// Decode's layout. A team of adjacent lanes takes one key at a time, each lane holding a slice of its columns, and
// scores it against all the query rows of its SIMD-group. Teams take different keys and meet only at the end.
//
// Each lane keeps the softmax state of one row, its own. It holds row `own ^ slot` in each slot, so lanes that differ
// in one bit hold each other's rows in swapped slots, and every exchange is a bare shuffle with no select.
#pragma once

#include "scoring.h"

// Of a power of two up to 32.
FM_FUNC constexpr int log2_of(int power) {
  return (power > 1) + (power > 2) + (power > 4) + (power > 8) + (power > 16);
}

FM_CONST int kLaneColumns = lane_columns(kKeyWidth);
FM_CONST int kTeamLanes = kKeyWidth / kLaneColumns;
FM_CONST int kSliceChunks = kLaneColumns / kChunkElements;
FM_CONST int kSlots = kSimdgroupRows;
FM_CONST int kTeamKeys = FM_KEYS;  // per step
FM_CONST int kTeamBits = log2_of(kTeamLanes);
FM_CONST int kSlotBits = log2_of(kSlots);

// Rows that do not fit one SIMD-group's registers go to several, which read the same keys at the same time.
FM_CONST int kRowGroups = kRows / kSimdgroupRows;
FM_CONST int kSeats = kRowGroups * kTeamLanes;
FM_CONST int kTeams = kThreads / kSeats;  // per row group

static_assert(kStepKeys == kTeams * kTeamKeys, "the planner counts a step's keys differently");
static_assert(kKeyWidth == kValueWidth && kTeamLanes <= kSimdWidth, "a team spans a row and fits a SIMD-group");
static_assert(kSlots <= kTeamLanes, "each row needs a lane to own it");
static_assert(kSimdgroups % kRowGroups == 0, "row groups share the SIMD-groups evenly");

// A share of the rows and columns. Lanes in the same seat of different teams hold the same share. All divisors are
// unsigned powers of two, so none reaches the integer division that Apple's compiler is known to get wrong.
struct Seat {
  uint index;

  FM_FUNC int member() const { return int(index % uint(kTeamLanes)); }
  FM_FUNC int row(int slot) const {
    return int(index / uint(kTeamLanes)) * kSlots + (int(index % uint(kSlots)) ^ slot);
  }

  // A lane's chunks lie a team apart, so that each load of the team is contiguous.
  FM_FUNC int chunk(int nth) const { return nth * kTeamLanes + member(); }
  FM_FUNC int column(int nth) const { return chunk(nth / kChunkElements) * kChunkElements + nth % kChunkElements; }
};

struct Place {
  Seat seat;
  int team;  // takes this key of a step, and every kTeams-th after it
};

FM_FUNC Place find_place(uint simdgroup, uint lane) {
  const uint teams_per_simdgroup = uint(kSimdWidth / kTeamLanes);
  return Place{Seat{simdgroup % uint(kRowGroups) * uint(kTeamLanes) + lane % uint(kTeamLanes)},
               int(simdgroup / uint(kRowGroups) * teams_per_simdgroup + lane / uint(kTeamLanes))};
}

// A lane's columns of one row, as loaded.
template <typename Loaded>
struct Slice {
  Loaded chunks[kSliceChunks];

  FM_FUNC float column(int nth) const { return element_in(chunks[nth / kChunkElements], nth % kChunkElements); }
};

struct KeySlices {
  Slice<CacheChunk> of[kTeamKeys];
};

// A lane's columns of each query or output row.
struct RowSlices {
  float at[kSlots][kLaneColumns];
};

// Of the lane's own row, one for each key of the step.
struct Scores {
  float of[kTeamKeys];
};

template <typename Loaded, typename Rows>
FM_FUNC Slice<Loaded> load_slice(Rows rows, int first, int ahead, Seat seat) {
  Slice<Loaded> slice;
  FM_EACH (nth, kSliceChunks) slice.chunks[nth] = rows.at(first, ahead, seat.chunk(nth)).load();
  return slice;
}

FM_FUNC KeySlices load_step(CacheRows rows, int first, Place place) {
  KeySlices slices;
  FM_EACH (nth, kTeamKeys) slices.of[nth] = load_slice<CacheChunk>(rows, first + place.team, nth * kTeams, place.seat);
  return slices;
}

FM_FUNC RowSlices load_queries(QueryRows rows, int first_row, Seat seat) {
  RowSlices queries;
  FM_EACH (slot, kSlots) {
    const Slice<Chunk> slice = load_slice<Chunk>(rows, first_row, seat.row(slot), seat);
    FM_EACH (nth, kLaneColumns) queries.at[slot][nth] = slice.column(nth);
  }
  return queries;
}

FM_FUNC RowSlices zero_slices() {
  RowSlices slices;
  FM_EACH (slot, kSlots) {
    FM_EACH (nth, kLaneColumns) slices.at[slot][nth] = 0.0f;
  }
  return slices;
}

// Adds up the team's parts of the lane's own row. Each level halves the slots, so all rows cost little more than one.
FM_FUNC float sum_to_owner(thread float* parts) {
  FM_EACH (level, kSlotBits) {
    const int bit = kSlots >> (level + 1);
    FM_EACH (slot, kSlots / 2) {
      if (slot < bit) parts[slot] += simd_shuffle_xor(parts[slot + bit], ushort(bit));
    }
  }
  float total = parts[0];
  FM_EACH (level, kTeamBits - kSlotBits) total += simd_shuffle_xor(total, ushort(kSlots << level));
  return total;
}

// The value that the owner of the row in `slot` holds.
FM_FUNC float from_owner(float own, int slot) { return slot == 0 ? own : simd_shuffle_xor(own, ushort(slot)); }

FM_FUNC Scores score(const thread RowSlices& queries, const thread KeySlices& keys, const thread Work& work) {
  Scores scores;
  FM_EACH (key, kTeamKeys) {
    float parts[kSlots];
    FM_EACH (slot, kSlots) {
      parts[slot] = queries.at[slot][0] * keys.of[key].column(0);
      FM_EACH (nth, kLaneColumns - 1)
        parts[slot] = fma(queries.at[slot][nth + 1], keys.of[key].column(nth + 1), parts[slot]);
    }
    scores.of[key] = score_of(sum_to_owner(parts), work);
  }
  return scores;
}

// Applies one of scoring.h's rules to the scores of the step that starts at key `first`.
template <typename Rule>
FM_FUNC void apply(thread Scores& scores, const thread Work& work, int first, Place place) {
  const Rule rule(work, work.rows.begin + place.seat.row(0), first + place.team);
  FM_EACH (nth, kTeamKeys) scores.of[nth] = rule.applied_to(scores.of[nth], nth * kTeams);
}

// Each row is multiplied by its owner's factor.
FM_FUNC void rescale(thread RowSlices& output, float own_factor) {
  FM_EACH (slot, kSlots) {
    const float factor = from_owner(own_factor, slot);
    FM_EACH (nth, kLaneColumns) output.at[slot][nth] *= factor;
  }
}

// Moves the state and the output to the new peak, and returns the scores' weights.
FM_FUNC Scores fold(thread SoftmaxState& state, thread RowSlices& output, Scores scores) {
  float peak = FM_HIDDEN;
  FM_EACH (key, kTeamKeys) peak = max(peak, scores.of[key]);
  const float shrink = state.raise_peak(peak);
  if (!simd_all(shrink == 1.0f)) rescale(output, shrink);  // after the first few steps, a peak seldom rises
  FM_EACH (key, kTeamKeys) scores.of[key] = state.add(scores.of[key]);
  return scores;
}

FM_FUNC void multiply_add(thread RowSlices& output, Scores weights, const thread KeySlices& values) {
  FM_EACH (key, kTeamKeys) {
    FM_EACH (slot, kSlots) {
      const float weight = from_owner(weights.of[key], slot);
      FM_EACH (nth, kLaneColumns) output.at[slot][nth] = fma(weight, values.of[key].column(nth), output.at[slot][nth]);
    }
  }
}
