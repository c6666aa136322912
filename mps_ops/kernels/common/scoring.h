// From the product q.k to the score that the softmax takes: a transform, then the rules below, in their order.
//
// A rule is made for one query row and one key. It is then applied to the scores of keys a constant `ahead` of that
// one.
#pragma once

#include "kernels/common/work.h"

FM_FUNC float score_of(float product, const thread Work& work) {
  if (score_transform == kKeepProduct || has_score_mod()) return product;
  const float scaled = product * work.params->score.scale;
  if (score_transform == kScaleProduct) return scaled;
  const constant ScoreParams& cap = work.params->score;
  return cap.softcap * precise::tanh(scaled * cap.inverse_softcap);  // the fast one overflows to NaN
}

// The backward of `score_of`: from the gradient of the score that it gave to that of scale x q.k.
FM_FUNC float grad_product_of(float grad_score, float score, const thread Work& work) {
  if (score_transform != kCapProduct) return grad_score;
  const float saturation = min(fabs(score * work.params->score.inverse_softcap), 1.0f);  // drops a hidden key's NaN
  return grad_score * fma(-saturation, saturation, 1.0f);
}

// FlexAttention's score function. The backward applies it in `differentiate`, together with its derivative.
struct ModifyScore {
  const thread Work* work;
  Indices first;

  FM_FUNC ModifyScore(const thread Work& of, int row, int key) : work(&of), first(of.indices_of(row, key)) {}

  FM_FUNC float applied_to(float product, int ahead) const {
    return work->evaluated(product, first.ahead_by(ahead)).score;
  }
};

// Keys past the last one are left to HideInvisible.
struct HideByBlockMask {
  const thread Work* work;
  Indices first;
  MaskRow blocks;

  FM_FUNC HideByBlockMask(const thread Work& of, int row, int key)
      : work(&of),
        first(of.indices_of(row, key)),
        blocks(of.inputs.mask, of.params->mask, of.batch, first.head,
               block_of(first.query, of.params->first_query + of.params->tokens, block_tokens), 0) {}

  static FM_FUNC int block_of(int index, int end, int size) {
    return int(uint(min(index, end - 1)) / uint(max(size, 1)));
  }

  FM_FUNC float applied_to(float score, int ahead) const {
    const bool is_one_block = block_keys % (kOwnsKeys ? kRows : kStepKeys) == 0;  // which is then looked up once
    const float block =
        blocks.bias_at(block_of(first.key + (is_one_block ? 0 : ahead), work->params->key_limit, block_keys));
    const bool is_allowed = work->evaluated(0.0f, first.ahead_by(ahead)).is_shown;
    return block == 0.0f || (block != FM_HIDDEN && is_allowed) ? score : FM_HIDDEN;
  }
};

// Rows past the last one take its mask, so that only the key decides whether an entry may be read.
struct AddMask {
  MaskRow mask;
  Span readable;

  FM_FUNC AddMask(const thread Work& work, int row, int key)
      : mask(work.inputs.mask, work.params->mask, work.batch, work.head_of(row),
             min(token_of(row), work.params->tokens - 1), key),
        readable(work.keys.counted_from(key)) {}

  // A hidden key's score may be infinite or NaN, so adding -inf would not do.
  FM_FUNC float applied_to(float score, int ahead) const {
    const float bias = readable.holds(ahead) ? mask.bias_at(ahead) : 0.0f;
    return bias == FM_HIDDEN ? bias : mask_storage == kBools ? score : score + bias;
  }
};

// A call with a program has no other mask than a block mask.
#if FM_HAS_PROGRAM
using ApplyMask = HideByBlockMask;
#else
using ApplyMask = AddMask;
#endif

// ALiBi.
struct SubtractDistance {
  float slope;
  int own_key;

  FM_FUNC SubtractDistance(const thread Work& work, int row, int key)
      : slope(read_number(work.inputs.slopes,
                          work.sequence * work.params->slopes.batch + work.head_of(row) * work.params->slopes.head,
                          slope_storage)),
        own_key(work.visibility.position_of(token_of(row)) - key) {}

  FM_FUNC float applied_to(float score, int ahead) const {
    return fma(-slope, fabs(float(own_key) - float(ahead)), score);
  }
};

struct HideInvisible {
  Span visible;

  FM_FUNC HideInvisible(const thread Work& work, int row, int key) : visible(work.keys_of(row).counted_from(key)) {}

  FM_FUNC float applied_to(float score, int ahead) const { return visible.holds(ahead) ? score : FM_HIDDEN; }
};

// This one applies to the weights, after the softmax has summed them. `finish_row` boosts the rest.
struct DropWeights {
  const thread Work* work;
  uint row_word;
  int first_key;

  FM_FUNC DropWeights(const thread Work& of, int row, int key)
      : work(&of), row_word(of.row_word(row)), first_key(key) {}

  FM_FUNC float applied_to(float weight, int ahead) const {
    return work->keeps(row_word, first_key + ahead) ? weight : 0.0f;
  }
};
