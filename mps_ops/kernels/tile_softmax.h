// The softmax of a SIMD-group's query rows, taken one score tile at a time.
#pragma once

#include "lowering.h"
#include "results.h"
#include "scoring.h"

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

struct TileSoftmax {
  // The lanes of a row agree on its peak. Each sums only its own columns, until store().
  SoftmaxState states[kRowBlocks];
  OutputTile output;

  FM_FUNC explicit TileSoftmax(SoftmaxState initial) {
    FM_EACH (row, kRowBlocks) states[row] = initial;
  }

  // Moves the states to the new peaks.
  FM_FUNC Weights fold(const thread ScoreTile& scores) {
    Weights weights;
    FM_EACH (row, kRowBlocks) {
      float peak = FM_HIDDEN;
      FM_EACH (key, kKeyBlocks) peak = max(peak, max(scores.at[row][key][0], scores.at[row][key][1]));
      weights.of_past[row] = states[row].raise_peak(max_across_row(peak));
      SoftmaxState tile = states[row].with_no_weight();
      FM_EACH (key, kKeyBlocks) {
        FM_EACH (nth, 2) weights.of_keys.at[row][key][nth] = tile.add(scores.at[row][key][nth]);
      }
      states[row].sum += tile.sum;
    }
    return weights;
  }

  FM_FUNC void store(Results results, const thread Work& work, TileLane place) {
    FM_EACH (row, kRowBlocks) states[row].sum = sum_across_row(states[row].sum);
    FM_EACH (row, kRowBlocks) {
      if (place.row(row) >= work.rows.end) continue;
      const RowResult result =
          finish_row(work, place.row(row), states[row], applied_weight(output, row, states[row].sum));
      rescale(output, row, result.output_factor);
      const OutputRow destination = results.output_row(work, place.row(row));
      FM_EACH (column, kValueBlocks) destination.store<2>(place.column(column), output.at[row][column]);
      if (place.first_column == 0) results.store_stats(work, place.row(row), result);
    }
  }
};
