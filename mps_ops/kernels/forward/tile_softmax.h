// The softmax of a SIMD-group's query rows, taken one score tile at a time.
#pragma once

#include "kernels/common/results.h"
#include "kernels/mma/tile_scores.h"

// On NVIDIA, the output's last columns already sum the weights. Only the lse, sinks, dropout and splits need the
// float32 sum as well.
FM_CONST bool kSkipsSums = FM_SKIPS_SUMS != 0;

struct TileSoftmax {
  // The lanes of a row agree on its maximum. Each sums only its own columns, until store().
  SoftmaxState states[kLaneRows];
  OutputTile output;

  FM_FUNC explicit TileSoftmax(SoftmaxState initial) {
    FM_EACH (row, kLaneRows) states[row] = initial;
    output.clear();
  }

  // Moves the states to the new maxima.
  FM_FUNC Weights fold(const thread ScoreTile& scores) {
    Weights weights;
    weights.of_keys = scores;
    FM_EACH (row, kLaneRows) {
      weights.of_past[row] = states[row].raise_max(max_of_row(scores, row));
      exponentiate(weights.of_keys, row);
      if (!kSkipsSums) states[row].sum += sum_of_held(weights.of_keys, row);
    }
    return weights;
  }

  FM_FUNC void exponentiate(thread ScoreTile& tile, int row) const {
    const SoftmaxState state = states[row];
    if (!kFusesExponents) {
      FM_EACH (nth, ScoreTile::kHeld) tile.set(row, nth, state.weight_of(tile.at(row, nth)));
      return;
    }
    float offset = -state.max_score * state.to_log2;
    if (!may_be_fused(offset)) {
      FM_EACH (nth, ScoreTile::kHeld) tile.set(row, nth, tile.at(row, nth) - state.max_score);
      offset = -0.0f;
    }
    FM_EACH (nth, ScoreTile::kHeld) tile.set(row, nth, fast::exp2(fma(tile.at(row, nth), state.to_log2, offset)));
  }

  FM_FUNC void store(Results results, const thread Work& work, TileLane place) {
    FM_EACH (row, kLaneRows) {
      const bool is_present = place.row(row) < work.rows.end;
      if (simd_all(!is_present)) continue;
      states[row].sum = sum_across_row(states[row].sum);
      const RowResult result =
          finish_row(work, place.row(row), states[row], applied_weight(output, row, states[row].sum));
      output.rescale(row, result.output_factor);
      const OutputRow destination = results.destination_of(work, place.row(row));
      store_row<kOwnValueColumns>(destination.from_column(place.result_part * kOwnValueColumns), is_present, output,
                                  row, place.first_column);
      if (is_present && place.first_column == 0 && place.result_part == 0)
        results.store_stats(work, place.row(row), result);
    }
  }
};
