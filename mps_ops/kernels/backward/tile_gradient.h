// From recomputed scores to the terms of the gradients, and the sums that those terms go into.
#pragma once

#include "kernels/backward/row_record.h"
#include "kernels/common/results.h"
#include "kernels/mma/tile_scores.h"

// What one query row and one key contribute.
struct Terms {
  float weight;        // the probability that the value was multiplied by
  float grad_logit;    // which is also a float mask's gradient
  float grad_product;  // of scale x q.k
};

// `score` is as `score_of` gave it, `biased` is after the rules, and `grad_weight` is grad_out . v. In a plain tile no
// rule applies and every row has an offset, which saves more than half of the instructions.
template <bool IsPlain>
FM_FUNC Terms differentiate(float score, float biased, float grad_weight, RowRecord record, int row, int key,
                            const thread Work& work) {
  const constant AttentionParams& params = *work.params;
  // Beside a score function, the rules only hide keys. So it may come after them, and no tile of its results is kept.
  const Evaluated modified = work.evaluated(biased, work.indices_of(row, key));
  if (has_score_mod() && (IsPlain || biased != FM_HIDDEN)) biased = modified.score;
  // A huge logit can round above the forward's maximum, by enough to overflow.
  const float below_max = min(biased * params.score.unit, record.max) - record.max;
  const float probability = IsPlain ? fast::exp2(fma(biased, params.score.unit_log2, record.offset()))
                                    : fast::exp2(below_max * M_LOG2E_F) * record.inverse_sum;
  const float boost = has_dropout == 0 ? 1.0f : work.keeps(record.word, key) ? params.dropout.boost : 0.0f;
  const float grad_logit = probability * (grad_weight * boost - record.delta);
  // A hidden value's product may have overflowed, and so may a score function's derivative.
  const bool is_hidden = (!IsPlain || has_score_mod()) && probability == 0.0f;
  const float grad_product =
      has_score_mod() ? grad_logit * modified.derivative : grad_product_of(grad_logit, score, work);
  return Terms{probability * boost, is_hidden ? 0.0f : grad_logit, is_hidden ? 0.0f : grad_product};
}

// Gradients are often far outside float16's range. Where the product takes its weights in float16, each row of a sum
// counts in a power of two that follows its largest term, which then becomes at most 2^15.
FM_CONST uint kFirstExponent = 27u << 23;
FM_CONST uint kExponentMask = 0xffu << 23;
FM_CONST uint kHeadroom = 14u << 23;

FM_FUNC float inverse_power(uint exponent) { return as_type<float>((254u << 23) - exponent); }

// `Columns` columns of the gradient of the SIMD-group's own rows.
template <int Columns>
struct GradientSum {
  Tile<Columns> tile;
  uint units[kLaneRows];  // as the bits of a float

  FM_FUNC GradientSum() {
    FM_EACH (row, kLaneRows) units[row] = kFirstExponent;
    tile.clear();
  }

  // Await the tile's product before the rows' buffer is used again.
  template <typename Rows>
  FM_FUNC void add(const thread ScoreTile& terms, Rows rows, uint lane) {
    Weights weights;
    weights.of_keys = terms;
    FM_EACH (row, kLaneRows) {
      weights.of_past[row] = 1.0f;
      if (kHalfWeights) fit_into_half(weights.of_keys, row);
    }
    accumulate(tile, weights, rows, lane);
  }

  FM_FUNC void fit_into_half(thread ScoreTile& terms, int row) {
    float largest = 0.0f;
    FM_EACH (nth, ScoreTile::kHeld) largest = max(largest, fabs(terms.at(row, nth)));
    const uint exponent = as_type<uint>(max_across_row(largest)) & kExponentMask;
    if (exponent > units[row] + kHeadroom) {
      tile.rescale(row, as_type<float>(units[row]) * inverse_power(exponent - kHeadroom));
      units[row] = exponent - kHeadroom;
    }
    terms.rescale(row, inverse_power(units[row]));
  }

  // Lengths out of range give NaN.
  FM_FUNC void store(OutputRow destination, bool is_present, int row, float factor, const thread Work& work,
                     TileLane place) {
    if (kHalfWeights) tile.rescale(row, as_type<float>(units[row]));
    tile.rescale(row, work.visibility.valid ? factor : NAN);
    store_row<Columns>(destination, is_present, tile, row, place.first_column);
  }
};
