// Decode's layout. A group of adjacent lanes takes one key at a time, each lane holding a slice of its columns, and
// scores it against all the query rows of its SIMD-group. Lane groups take different keys and meet only at the end.
//
// Each lane keeps the softmax state of one row, its own. Its held row number h is row `own ^ h`, so lanes that differ
// in one bit hold each other's rows in swapped places, and every exchange is a bare shuffle with no select.
#pragma once

#include "kernels/common/scoring.h"

// Of a power of two up to 32.
FM_FUNC constexpr int log2_of(int power) {
  return (power > 1) + (power > 2) + (power > 4) + (power > 8) + (power > 16);
}

FM_CONST int kLaneColumns = lane_columns(kKeyWidth);
FM_CONST int kLaneGroupSize = kKeyWidth / kLaneColumns;
FM_CONST int kSliceChunks = kLaneColumns / kChunkElements;
FM_CONST int kHeldRows = kSimdgroupRows;
FM_CONST int kLaneGroupKeys = FM_KEYS;  // per step
FM_CONST int kLaneGroupBits = log2_of(kLaneGroupSize);
FM_CONST int kHeldRowBits = log2_of(kHeldRows);

// Rows that do not fit one SIMD-group's registers go to several, which read the same keys at the same time.
FM_CONST int kRowGroups = kRows / kSimdgroupRows;
FM_CONST int kPartitions = kRowGroups * kLaneGroupSize;
FM_CONST int kLaneGroups = kThreads / kPartitions;  // per row group

static_assert(kStepKeys == kLaneGroups * kLaneGroupKeys, "the planner counts a step's keys differently");
static_assert(kKeyWidth == kValueWidth && kLaneGroupSize <= kSimdWidth,
              "a lane group spans a row and fits a SIMD-group");
static_assert(kHeldRows <= kLaneGroupSize, "each row needs a lane to own it");
static_assert(kSimdgroups % kRowGroups == 0, "row groups share the SIMD-groups evenly");

// A lane's part of the rows and columns. Lanes with the same index in different lane groups hold the same part. All
// divisors are unsigned powers of two, so none reaches the integer division that Apple's compiler is known to get
// wrong.
struct Partition {
  uint index;

  FM_FUNC int index_in_group() const { return int(index % uint(kLaneGroupSize)); }
  FM_FUNC int row(int held) const {
    return int(index / uint(kLaneGroupSize)) * kHeldRows + (int(index % uint(kHeldRows)) ^ held);
  }

  // A lane's chunks lie a lane group apart, so that each load of the lane group is contiguous.
  FM_FUNC int chunk(int nth) const { return nth * kLaneGroupSize + index_in_group(); }
  FM_FUNC int column(int nth) const { return chunk(nth / kChunkElements) * kChunkElements + nth % kChunkElements; }
};

struct Place {
  Partition partition;
  int lane_group;  // takes this key of a step, and every kLaneGroups-th after it
};

FM_FUNC Place find_place(uint simdgroup, uint lane) {
  const uint lane_groups_per_simdgroup = uint(kSimdWidth / kLaneGroupSize);
  return Place{Partition{simdgroup % uint(kRowGroups) * uint(kLaneGroupSize) + lane % uint(kLaneGroupSize)},
               int(simdgroup / uint(kRowGroups) * lane_groups_per_simdgroup + lane / uint(kLaneGroupSize))};
}

// A lane's columns of one row, as loaded.
template <typename Loaded>
struct Slice {
  Loaded chunks[kSliceChunks];

  FM_FUNC float column(int nth) const { return element_in(chunks[nth / kChunkElements], nth % kChunkElements); }
};

// Of the keys or the values that a lane group takes in a step.
template <int Format>
struct StepSlices {
  using Loaded = typename Reader<Format>::Loaded;

  Slice<Loaded> of[kLaneGroupKeys];
};

// A lane's columns of each query or output row.
struct RowSlices {
  float at[kHeldRows][kLaneColumns];
};

// Of the lane's own row, one for each key of the step.
struct Scores {
  float of[kLaneGroupKeys];
};

template <typename Loaded, typename Rows>
FM_FUNC Slice<Loaded> load_slice(Rows rows, int first, int ahead, Partition partition) {
  Slice<Loaded> slice;
  FM_EACH (nth, kSliceChunks) slice.chunks[nth] = rows.at(first, ahead, partition.chunk(nth)).load();
  return slice;
}

template <int Format>
FM_FUNC StepSlices<Format> load_step(CacheRows<Format> rows, int first, Place place) {
  using Loaded = typename StepSlices<Format>::Loaded;
  StepSlices<Format> slices;
  FM_EACH (nth, kLaneGroupKeys)
    slices.of[nth] = load_slice<Loaded>(rows, first + place.lane_group, nth * kLaneGroups, place.partition);
  return slices;
}

FM_FUNC RowSlices load_queries(QueryRows rows, int first_row, Partition partition) {
  RowSlices queries;
  FM_EACH (held, kHeldRows) {
    const Slice<Chunk> slice = load_slice<Chunk>(rows, first_row, partition.row(held), partition);
    FM_EACH (nth, kLaneColumns) queries.at[held][nth] = slice.column(nth);
  }
  return queries;
}

FM_FUNC RowSlices zero_slices() {
  RowSlices slices;
  FM_EACH (held, kHeldRows) {
    FM_EACH (nth, kLaneColumns) slices.at[held][nth] = 0.0f;
  }
  return slices;
}

// Adds up the lane group's parts of the lane's own row. Each level halves the held rows, so all of them cost little
// more than one.
FM_FUNC float sum_to_owner(thread float* parts) {
  FM_EACH (level, kHeldRowBits) {
    const int bit = kHeldRows >> (level + 1);
    FM_EACH (held, kHeldRows / 2) {
      if (held < bit) parts[held] += simd_shuffle_xor(parts[held + bit], ushort(bit));
    }
  }
  float total = parts[0];
  FM_EACH (level, kLaneGroupBits - kHeldRowBits) total += simd_shuffle_xor(total, ushort(kHeldRows << level));
  return total;
}

// The value that the owner of a held row has.
FM_FUNC float from_owner(float own, int held) { return held == 0 ? own : simd_shuffle_xor(own, ushort(held)); }

FM_FUNC Scores score(const thread RowSlices& queries, const thread StepSlices<kKeyFormat>& keys,
                     const thread Work& work) {
  Scores scores;
  FM_EACH (key, kLaneGroupKeys) {
    float parts[kHeldRows];
    FM_EACH (held, kHeldRows) {
      parts[held] = queries.at[held][0] * keys.of[key].column(0);
      FM_EACH (nth, kLaneColumns - 1)
        parts[held] = fma(queries.at[held][nth + 1], keys.of[key].column(nth + 1), parts[held]);
    }
    scores.of[key] = score_of(sum_to_owner(parts), work);
  }
  return scores;
}

// Applies one of scoring.h's rules to the scores of the step that starts at key `first`.
template <typename Rule>
FM_FUNC void apply(thread Scores& scores, const thread Work& work, int first, Place place) {
  const Rule rule(work, work.rows.begin + place.partition.row(0), first + place.lane_group);
  FM_EACH (nth, kLaneGroupKeys) scores.of[nth] = rule.applied_to(scores.of[nth], nth * kLaneGroups);
}

// Each row is multiplied by its owner's factor.
FM_FUNC void rescale(thread RowSlices& output, float own_factor) {
  FM_EACH (held, kHeldRows) {
    const float factor = from_owner(own_factor, held);
    FM_EACH (nth, kLaneColumns) output.at[held][nth] *= factor;
  }
}

// Moves the state and the output to the new maximum, and returns the scores' weights.
FM_FUNC Scores fold(thread SoftmaxState& state, thread RowSlices& output, Scores scores) {
  float max_score = FM_HIDDEN;
  FM_EACH (key, kLaneGroupKeys) max_score = max(max_score, scores.of[key]);
  const float shrink = state.raise_max(max_score);
  if (!simd_all(shrink == 1.0f)) rescale(output, shrink);  // after the first few steps, a maximum seldom rises
  FM_EACH (key, kLaneGroupKeys) scores.of[key] = state.add(scores.of[key]);
  return scores;
}

FM_FUNC void multiply_add(thread RowSlices& output, Scores weights, const thread StepSlices<kValueFormat>& values) {
  FM_EACH (key, kLaneGroupKeys) {
    FM_EACH (held, kHeldRows) {
      const float weight = from_owner(weights.of[key], held);
      FM_EACH (nth, kLaneColumns) output.at[held][nth] = fma(weight, values.of[key].column(nth), output.at[held][nth]);
    }
  }
}
