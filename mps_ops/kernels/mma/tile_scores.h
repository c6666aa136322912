// A tile of scores: where a lane stands in it, how it is made, and how scoring.h's rules apply to it.
#pragma once

#include "kernels/common/scoring.h"
#include "kernels/mma/lowering.h"

// A lane's place in the tiles: it has one row in each row block, and two columns in each column block.
struct TileLane {
  int first_row;
  int first_column;

  FM_FUNC int row(int block) const { return first_row + block * kBlock; }
  FM_FUNC int column(int block) const { return first_column + block * kBlock; }
};

FM_FUNC TileLane find_tile_lane(int first_row, uint lane) {
  return TileLane{first_row + block_row_of(lane), block_column_of(lane)};
}

FM_FUNC float max_across_row(float value) {
  value = max(value, simd_shuffle_xor(value, ushort(kRowLaneBitLow)));
  return max(value, simd_shuffle_xor(value, ushort(kRowLaneBitHigh)));
}

FM_FUNC float sum_across_row(float value) {
  value += simd_shuffle_xor(value, ushort(kRowLaneBitLow));
  return value + simd_shuffle_xor(value, ushort(kRowLaneBitHigh));
}

FM_FUNC ScoreTile score(StagedKeys queries, StagedKeys keys, const thread Work& work, uint lane) {
  ScoreTile scores = multiply_transposed(queries, keys, lane);
  FM_EACH (row, kRowBlocks) {
    FM_EACH (key, kKeyBlocks) {
      FM_EACH (nth, 2) scores.at[row][key][nth] = score_of(scores.at[row][key][nth], work);
    }
  }
  return scores;
}

// Applies one of scoring.h's rules to the tile that starts at key `first`.
template <typename Rule>
FM_FUNC void apply(thread ScoreTile& scores, const thread Work& work, int first, TileLane place) {
  FM_EACH (row, kRowBlocks) {
    const Rule rule(work, place.row(row), first + place.first_column);
    FM_EACH (key, kKeyBlocks) {
      FM_EACH (nth, 2) scores.at[row][key][nth] = rule.applied_to(scores.at[row][key][nth], key * kBlock + nth);
    }
  }
}

// Only a tile that the mask marks or that an edge cuts through pays for it.
FM_FUNC void apply_rules(thread ScoreTile& scores, const thread Work& work, int first, TileLane place) {
  if (work.must_read_mask(first)) apply<AddMask>(scores, work, first, place);
  if (slope_storage != kAbsent) apply<SubtractDistance>(scores, work, first, place);
  if (!work.common_keys.covers(Span{first, first + kTileKeys})) apply<HideInvisible>(scores, work, first, place);
}
