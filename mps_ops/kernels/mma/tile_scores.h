// A tile of scores: where a lane stands in it, how it is made, and how scoring.h's rules apply to it.
#pragma once

#include "kernels/common/scoring.h"
#include "kernels/mma/lowering.h"

// The row and the column of each element that a lane holds.
struct TileLane {
  int first_row;
  int first_column;
  int result_part;  // which kOwnKeyColumns or kOwnValueColumns columns of a result its SIMD-group sums

  FM_FUNC int row(int nth) const { return first_row + nth * kBlock; }
  FM_FUNC int column(int nth) const { return first_column + columns_ahead(nth); }
};

// `first_row` is the threadgroup's.
FM_FUNC TileLane find_tile_lane(const thread Work& work, int first_row, uint simdgroup, uint lane) {
  return TileLane{first_row + first_row_of(simdgroup) + block_row_of(lane), block_column_of(lane),
                  work.column_split * kHeadSlices + slice_of(simdgroup)};
}

FM_FUNC float max_across_row(float value) {
  value = max(value, simd_shuffle_xor(value, ushort(kRowLaneBitLow)));
  return max(value, simd_shuffle_xor(value, ushort(kRowLaneBitHigh)));
}

FM_FUNC float sum_across_row(float value) {
  value += simd_shuffle_xor(value, ushort(kRowLaneBitLow));
  return value + simd_shuffle_xor(value, ushort(kRowLaneBitHigh));
}

FM_FUNC float max_of_row(const thread ScoreTile& tile, int row) {
  float largest = FM_HIDDEN;
  FM_EACH (pair, ScoreTile::kHeld / 2) largest = max(largest, max(tile.at(row, 2 * pair), tile.at(row, 2 * pair + 1)));
  return max_across_row(largest);
}

// Of the lane's own columns. Adding so many small terms straight to one large sum would lose accuracy.
FM_FUNC float sum_of_held(const thread ScoreTile& tile, int row) {
  float sum = 0.0f;
  FM_EACH (nth, ScoreTile::kHeld) sum += tile.at(row, nth);
  return sum;
}

FM_FUNC ScoreTile scores_of(const thread ScoreTile& products, const thread Work& work) {
  ScoreTile scores;
  FM_EACH (row, kLaneRows) {
    FM_EACH (nth, ScoreTile::kHeld) scores.set(row, nth, score_of(products.at(row, nth), work));
  }
  return scores;
}

// Applies one of scoring.h's rules to the tile that starts at key `first`.
template <typename Rule>
FM_FUNC void apply(thread ScoreTile& scores, const thread Work& work, int first, TileLane place) {
  FM_EACH (row, kLaneRows) {
    const Rule rule(work, place.row(row), first + place.first_column);
    FM_EACH (nth, ScoreTile::kHeld) scores.set(row, nth, rule.applied_to(scores.at(row, nth), columns_ahead(nth)));
  }
}

FM_FUNC bool has_edge(const thread Work& work, int first) {
  return !work.common_keys.covers(Span{first, first + kTileKeys});
}

FM_FUNC bool needs_rules(const thread Work& work, int first) {
  return work.must_read_mask(first) || slope_storage != kAbsent || has_edge(work, first);
}

// Only a tile that the mask marks or that an edge cuts through pays for it.
FM_FUNC void apply_rules(thread ScoreTile& scores, const thread Work& work, int first, TileLane place) {
  if (work.must_read_mask(first)) apply<ApplyMask>(scores, work, first, place);
  if (slope_storage != kAbsent) apply<SubtractDistance>(scores, work, first, place);
  if (has_edge(work, first)) apply<HideInvisible>(scores, work, first, place);
}
