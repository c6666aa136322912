// The running state of one row's softmax, which every kernel folds scores into and merges.
#pragma once

#include "numbers.h"

// The peak of a row that has seen no key. It is finite, since -inf minus -inf would be NaN.
#define FM_NO_PEAK (-MAXFLOAT)

// Scores may be in any positive unit. Subtracting before converting keeps the largest weight at exactly 1, however
// large the scores are.
struct SoftmaxState {
  float to_log2;  // converts a difference of scores to base 2
  float peak;     // the largest score so far
  float sum;      // of the weights so far; 0 exactly when the row has seen no key

  FM_FUNC float weight_of(float score) const { return fast::exp2((score - peak) * to_log2); }

  // Returns the factor that whatever was accumulated under the old peak must shrink by.
  FM_FUNC float raise_peak(float score) {
    const float old_peak = peak;
    peak = max(peak, score);
    const float shrink = weight_of(old_peak);
    sum *= shrink;
    return shrink;
  }

  // The score must not exceed the peak. Returns its weight.
  FM_FUNC float add(float score) {
    const float weight = weight_of(score);
    sum += weight;
    return weight;
  }

  // For adding up a run of weights on their own first. Many small terms added to one large sum would lose accuracy.
  FM_FUNC SoftmaxState with_no_weight() const { return SoftmaxState{to_log2, peak, 0.0f}; }

  // What `row_max` holds, given the factor that turns a score into a logit.
  FM_FUNC float reported_max(float unit) const {
    if (sum == 0.0f) return -INFINITY;
    return sum != sum ? sum : peak * unit;  // max() drops the NaN that the sum keeps
  }
};

FM_FUNC SoftmaxState empty_softmax(float to_log2) { return SoftmaxState{to_log2, FM_NO_PEAK, 0.0f}; }

// A row that has seen no key gives zeros.
FM_FUNC float reciprocal_or_zero(float sum) { return sum == 0.0f ? 0.0f : 1.0f / sum; }

// The state of the union of `Count` disjoint key sets, whose peaks and sums lie `Stride` apart.
template <int Count, int Stride>
FM_FUNC SoftmaxState merge_states(const threadgroup float* peaks, const threadgroup float* sums, float to_log2) {
  SoftmaxState merged = empty_softmax(to_log2);
  FM_EACH (part, Count) merged.peak = max(merged.peak, peaks[part * Stride]);
  FM_EACH (part, Count) merged.sum += sums[part * Stride] * merged.weight_of(peaks[part * Stride]);
  return merged;
}
