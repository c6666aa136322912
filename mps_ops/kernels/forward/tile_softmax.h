// The softmax of a SIMD-group's query rows, taken one score tile at a time.
#pragma once

#include "kernels/common/results.h"
#include "kernels/mma/tile_scores.h"

struct TileSoftmax {
  // The lanes of a row agree on its maximum. Each sums only its own columns, until store().
  SoftmaxState states[kRowBlocks];
  OutputTile output;

  FM_FUNC explicit TileSoftmax(SoftmaxState initial) {
    FM_EACH (row, kRowBlocks) states[row] = initial;
  }

  // Moves the states to the new maxima.
  FM_FUNC Weights fold(const thread ScoreTile& scores) {
    Weights weights;
    FM_EACH (row, kRowBlocks) {
      float max_score = FM_HIDDEN;
      FM_EACH (key, kKeyBlocks) max_score = max(max_score, max(scores.at[row][key][0], scores.at[row][key][1]));
      weights.of_past[row] = states[row].raise_max(max_across_row(max_score));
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
      const OutputRow destination = results.destination_of(work, place.row(row));
      FM_EACH (column, kValueBlocks) destination.store<2>(place.column(column), output.at[row][column]);
      if (place.first_column == 0) results.store_stats(work, place.row(row), result);
    }
  }
};
