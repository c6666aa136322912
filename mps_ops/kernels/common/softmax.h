// The running state of one row's online softmax, which every kernel folds scores into and merges.
#pragma once

#include "kernels/common/numbers.h"

// The maximum of a row that has seen no key. It is finite, since -inf minus -inf would be NaN.
#define FM_NO_MAX (-MAXFLOAT)

// Scores may be in any positive unit. Subtracting before converting keeps the largest weight at exactly 1, however
// large the scores are.
struct SoftmaxState {
  float to_log2;    // converts a difference of scores to base 2
  float max_score;  // the largest score so far
  float sum;        // of the weights so far; 0 exactly when the row has seen no key

  FM_FUNC float weight_of(float score) const { return fast::exp2((score - max_score) * to_log2); }

  // Returns the factor that whatever was accumulated under the old maximum must shrink by.
  FM_FUNC float raise_max(float score) {
    const float old_max = max_score;
    max_score = max(max_score, score);
    const float shrink = weight_of(old_max);
    sum *= shrink;
    return shrink;
  }

  // The score must not exceed the maximum. Returns its weight.
  FM_FUNC float add(float score) {
    const float weight = weight_of(score);
    sum += weight;
    return weight;
  }

  // What `row_max` holds, given the factor that turns a score into a logit.
  FM_FUNC float reported_max(float unit) const {
    if (sum == 0.0f) return -INFINITY;
    return sum != sum ? sum : max_score * unit;  // max() drops the NaN that the sum keeps
  }
};

FM_FUNC SoftmaxState empty_softmax(float to_log2) { return SoftmaxState{to_log2, FM_NO_MAX, 0.0f}; }

// A weight's exponent can be one fma of the score, a factor and an offset. That rounds the offset, but up to this size
// by far less than a 16-bit result shows.
FM_FUNC bool may_be_fused(float offset) { return fabs(offset) <= 256.0f; }

// A row that has seen no key gives zeros.
FM_FUNC float reciprocal_or_zero(float sum) { return sum == 0.0f ? 0.0f : 1.0f / sum; }

// The state of the union of `Count` disjoint key sets, whose maxima and sums lie `Stride` apart.
template <int Count, int Stride>
FM_FUNC SoftmaxState merge_states(const threadgroup float* maxima, const threadgroup float* sums, float to_log2) {
  SoftmaxState merged = empty_softmax(to_log2);
  FM_EACH (part, Count) merged.max_score = max(merged.max_score, maxima[part * Stride]);
  FM_EACH (part, Count) merged.sum += sums[part * Stride] * merged.weight_of(maxima[part * Stride]);
  return merged;
}
