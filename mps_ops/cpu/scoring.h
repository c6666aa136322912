// From scaled products to logits: the softcap, the mask, the distance penalty, and hiding what the query cannot see.
#pragma once

#include <utility>

#include "cpu/schedule.h"

namespace fm::cpu {

// Calls `visit` with the tensor's elements, as the type that they have. Bools come as bytes.
template <typename Visit>
auto with_elements(const at::Tensor& numbers, const Visit& visit) {
  if (numbers.scalar_type() == at::kBool) return visit(elements_of<uint8_t>(numbers));
  return with_dtype_of(numbers, [&](auto element) { return visit(elements_of<decltype(element)>(numbers)); });
}

inline float number_at(const at::Tensor& numbers, int64_t index) {
  return with_elements(numbers, [&](const auto* elements) { return float(elements[index]); });
}

template <typename Entry>
float bias_of(Entry entry) {
  if constexpr (std::is_same_v<Entry, uint8_t>) return entry ? 0.0f : kHidden;
  return float(entry);
}

// What a mask holds for one panel and one block of keys.
struct Label {
  bool shows_a_key;
  bool is_mixed;  // it holds anything but "shown, with no bias"
};

class Scorer {
 public:
  explicit Scorer(const Scoring& scoring) : scoring_(scoring) {}

  float scale() const { return scoring_.params.scale; }

  // Whether a logit is more than the scaled product plus a bias, so that the backward needs its derivative.
  bool has_derivatives() const { return scoring_.params.softcap > 0; }

  Label label(const Task& task, Span rows, Span keys) const {
    if (!scoring_.mask.defined()) return {true, false};
    return with_elements(scoring_.mask, [&](const auto* mask) {
      Label label{false, false};
      const int64_t stride = scoring_.mask.stride(3);
      int64_t previous = -1;
      for (int row = rows.begin; row < rows.end && !(label.shows_a_key && label.is_mixed); ++row) {
        const int64_t first = mask_offset(task.query(row), keys.begin);
        if (std::exchange(previous, first) == first) continue;  // a broadcast row
        const Label own =
            stride == 1 ? label_of(mask + first, 1, keys.size()) : label_of(mask + first, stride, keys.size());
        label = {label.shows_a_key || own.shows_a_key, label.is_mixed || own.is_mixed};
      }
      return label;
    });
  }

  // If there are any, `derivatives` gets the one at each score, in the scores' own layout.
  void make_logits(const Task& task, const PanelPlace& panel, Label label, Scores scores,
                   float* derivatives = nullptr) const {
    if (scoring_.params.softcap > 0) cap(scores, derivatives);
    if (label.is_mixed) add_mask(task, panel, scores);
    if (scoring_.slopes.defined()) subtract_distance(task, panel, scores);
    if (task.visible.keys_of_all(panel.tokens).covers(scores.keys)) return;
    for (int row = 0; row < scores.rows; ++row) {
      scores.hide_outside(task.visible.keys_of(task.token_of(panel.rows.begin + row)), row);
    }
  }

 private:
  // It has no early exit, so that the compiler can vectorize it.
  template <typename Entry>
  static C10_ALWAYS_INLINE Label label_of(const Entry* entries, int64_t stride, int count) {
    uint8_t shown = 0, mixed = 0;
    for (int key = 0; key < count; ++key) {
      const Entry entry = entries[key * stride];
      constexpr bool is_bool = std::is_same_v<Entry, uint8_t>;
      shown |= is_bool ? entry != 0 : float(entry) != kHidden;
      mixed |= is_bool ? entry == 0 : float(entry) != 0;
    }
    return {shown != 0, mixed != 0};
  }

  int64_t mask_offset(QueryRow row, int key) const {
    const at::IntArrayRef strides = scoring_.mask.strides();
    return row.batch * strides[0] + row.head * strides[1] + row.token * strides[2] + key * strides[3];
  }

  void cap(Scores scores, float* derivatives) const {
    const Floats cap(scoring_.params.softcap), inverse(scoring_.params.inverse_softcap);
    for (int key = 0; key < scores.keys.size(); ++key) {
      for (int row = 0; row < scores.rows; row += kLanes) {
        const Floats tanh = (floats_at(scores.at(key, row)) * inverse).tanh();
        (tanh * cap).store(scores.at(key, row));
        if (derivatives) fmadd(tanh.neg(), tanh, Floats(1.0f)).store(scores.in(derivatives).at(key, row));
      }
    }
  }

  // A hidden key's score may be infinite or NaN, so adding -inf would not do.
  void add_mask(const Task& task, const PanelPlace& panel, Scores scores) const {
    with_elements(scoring_.mask, [&](const auto* mask) {
      const int64_t stride = scoring_.mask.stride(3);
      for (int row = 0; row < scores.rows; ++row) {
        const auto* entries = mask + mask_offset(task.query(panel.rows.begin + row), scores.keys.begin);
        for (int key = 0; key < scores.keys.size(); ++key) {
          const float bias = bias_of(entries[key * stride]);
          *scores.at(key, row) = bias == kHidden ? bias : *scores.at(key, row) + bias;
        }
      }
    });
  }

  void subtract_distance(const Task& task, const PanelPlace& panel, Scores scores) const {
    float slopes[kPanelRows] = {}, own_keys[kPanelRows] = {};
    for (int row = 0; row < scores.rows; ++row) {
      const QueryRow query = task.query(panel.rows.begin + row);
      slopes[row] =
          number_at(scoring_.slopes, query.batch * scoring_.slopes.stride(0) + query.head * scoring_.slopes.stride(1));
      own_keys[row] = float(task.visible.position_of(query.token) - scores.keys.begin);
    }
    for (int key = 0; key < scores.keys.size(); ++key) {
      for (int row = 0; row < scores.rows; row += kLanes) {
        const Floats distance = (floats_at(own_keys + row) - Floats(float(key))).abs();
        fmadd(floats_at(slopes + row).neg(), distance, floats_at(scores.at(key, row))).store(scores.at(key, row));
      }
    }
  }

  const Scoring& scoring_;
};

}  // namespace fm::cpu
