// The backward's arithmetic for a panel of query rows and a block of keys. Rows lie in lanes, as in the forward.
#pragma once

#include "cpu/layout.h"

namespace fm::cpu {

// total [rows, stride] += a [rows, depth] times b [depth, vectors x kLanes].
inline void add_product(Scalars a, Rows<float> b, int rows, int depth, int vectors, float* total, int stride) {
  multiply(a, b, rows, depth, vectors, [=](int row, int column, Floats sum) {
    float* place = total + row * stride + column;
    (floats_at(place) + sum).store(place);
  });
}

// A panel's q or grad_out. Each is summed over its dims in one product and over its rows in another.
struct BothWays {
  int dim;
  float* rows;   // [row, padded dim]
  float* lanes;  // [dim, kPanelRows]

  template <typename T>
  void set_row(int row, const T* elements) const {
    float* place = rows + row * padded(dim);
    widen(elements, place, dim);
    std::fill(place + dim, place + padded(dim), 0.0f);
  }

  void fill_lanes(int count) const { RowsInLanes::put_in_lanes({rows, padded(dim)}, count, dim, lanes); }

  // Adds the rows, as each key weighs them, to `sums`: [key, padded dim].
  void add_weighted(Scores weights, float* sums) const {
    const int stride = padded(dim);
    add_product({weights.first, kPanelRows, 1}, {rows, stride}, weights.keys.size(), weights.rows, stride / kLanes,
                sums, stride);
  }
};

struct GradientPanel : PanelPlace {
  BothWays queries;
  BothWays grad_out;
  float* grad_queries;  // [D, kPanelRows], without the scale
  alignas(64) float max[kPanelRows];
  float log_sum[kPanelRows];
  float delta[kPanelRows];

  void clear() {
    for (float* numbers : {max, log_sum, delta}) std::fill_n(numbers, kPanelRows, 0.0f);
    std::fill_n(grad_queries, kPanelRows * queries.dim, 0.0f);
  }

  void set_statistics(int row, float row_max, float row_log_sum, float row_delta) {
    // A row that saw no key must not subtract -inf from -inf.
    const bool saw_none = row_max == kHidden;
    max[row] = saw_none ? 0 : row_max;
    log_sum[row] = saw_none ? 0 : row_log_sum;
    delta[row] = row_delta;
  }

  // The maximum and the log-sum are subtracted in turn, since a huge maximum would swallow the other.
  C10_NOINLINE void make_probabilities(Scores logits) const {
    for (int row = 0; row < logits.rows; row += kLanes) {
      const Floats top = floats_at(max + row), rest = floats_at(log_sum + row);
      for (int key = 0, keys = logits.keys.size(); key < keys; ++key) {
        const Floats logit = at::vec::clamp_max(floats_at(logits.at(key, row)), top);
        exp_of_nonpositive(logit - top - rest).store(logits.at(key, row));
      }
    }
  }

  // `gradients` arrives as those of the probabilities, had all been kept. `kept` holds zeros for the dropped ones.
  C10_NOINLINE void make_logit_gradients(Scores probabilities, Scores kept, Scores gradients) const {
    for (int key = 0, keys = gradients.keys.size(); key < keys; ++key) {
      for (int row = 0; row < gradients.rows; row += kLanes) {
        const Floats p = floats_at(probabilities.at(key, row));
        const Floats of_p = zero_where_zero(floats_at(kept.at(key, row)), floats_at(gradients.at(key, row)));
        zero_where_zero(p, p * (of_p - floats_at(delta + row))).store(gradients.at(key, row));
      }
    }
  }

  C10_NOINLINE static void apply_derivatives(Scores derivatives, Scores gradients) {
    for (int key = 0, keys = gradients.keys.size(); key < keys; ++key) {
      for (int row = 0; row < gradients.rows; row += kLanes) {
        const Floats gradient = floats_at(gradients.at(key, row));
        zero_where_zero(gradient, gradient * floats_at(derivatives.at(key, row))).store(gradients.at(key, row));
      }
    }
  }

  void add_to_grad_queries(Scores gradients, Rows<float> keys) const {
    add_product({keys.first, 1, keys.stride}, {gradients.first, kPanelRows}, queries.dim, gradients.keys.size(),
                gradients.vectors(), grad_queries, kPanelRows);
  }

 private:
  // A hidden key's products may be infinite or NaN, so multiplying them by zero would not do.
  static C10_ALWAYS_INLINE Floats zero_where_zero(Floats weight, Floats x) {
    return Floats::blendv(x, Floats(0.0f), weight == Floats(0.0f));
  }
};

}  // namespace fm::cpu
