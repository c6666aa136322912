// One query row's result over some of its keys, and how such results merge.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace fm::cpu {

// With no visible key it is -inf, 0 and zeros.
struct Partial {
  float max;
  float sum;      // of exp(score - max)
  float* output;  // the values, weighted by the same terms

  // Makes every part NaN.
  void spoil(int dim) {
    max = sum = std::numeric_limits<float>::quiet_NaN();
    std::fill_n(output, dim, sum);
  }

  // A sink is one more logit, whose value is zero.
  void add_sink(float logit, int dim) {
    const float top = std::max(max, logit), base = std::max(top, std::numeric_limits<float>::lowest());
    const float shrink = std::exp(max - base);
    for (int d = 0; d < dim; ++d) output[d] *= shrink;
    sum = sum * shrink + std::exp(logit - base);
    max = top;
  }

  void normalize(int dim) const {
    const float divisor = sum;
    if (divisor == 0) {
      std::fill_n(output, dim, 0.0f);
    } else {
      // Adding 0 clears the sign of a zero, the one bit that a hidden value, times its weight of 0, could change.
      for (int d = 0; d < dim; ++d) output[d] = output[d] / divisor + 0.0f;
    }
  }
};

// The partial results of many rows: [row, split] and [row, split, dim], contiguous. `Float` may be const.
template <typename Float>
struct SplitResults {
  Float* max;
  Float* sum;
  Float* output;
  int splits;
  int dim;

  void store(int64_t row, int split, Partial partial) const {
    const int64_t index = row * splits + split;
    max[index] = partial.max;
    sum[index] = partial.sum;
    std::copy_n(partial.output, dim, output + index * dim);
  }

  // The result's output is `merged`, which holds `dim` floats.
  Partial merge(int64_t row, float* merged) const {
    const int64_t begin = row * splits, end = begin + splits;
    Partial whole{*std::max_element(max + begin, max + end), 0.0f, merged};
    // If every split is empty, -inf must not be subtracted from -inf.
    const float base = std::max(whole.max, std::numeric_limits<float>::lowest());
    std::fill_n(merged, dim, 0.0f);
    for (int64_t index = begin; index < end; ++index) {
      const float weight = std::exp(max[index] - base);
      whole.sum += weight * sum[index];
      for (int d = 0; d < dim; ++d) merged[d] += weight * output[index * dim + d];
    }
    if (std::isnan(whole.sum)) whole.spoil(dim);
    return whole;
  }

  // How many rows are worth another thread.
  int64_t merge_grain() const { return (int64_t(1) << 16) / (int64_t(splits) * dim) + 1; }
};

}  // namespace fm::cpu
