// Dropout on a panel's weights.
#pragma once

#include "cpu/schedule.h"
#include "kernels/abi/dropout.h"

namespace fm::cpu {

class PanelDropout {
 public:
  explicit PanelDropout(const AttentionCall& call)
      : is_on_(call.dropout.seed.defined()), params_(call.dropout.params), heads_(call.q.size(1)) {
    const uint64_t seed = is_on_ ? *elements_of<int64_t>(call.dropout.seed) : 0;
    rng_ = {uint32_t(seed), uint32_t(seed >> 32), params_.threshold};
  }

  bool is_on() const { return is_on_; }

  // What a kept weight is multiplied by.
  float boost() const { return params_.boost; }

  // `kept` may be `weights` itself.
  C10_NOINLINE void drop(const Task& task, const PanelPlace& panel, Scores weights, Scores kept) const {
    const DropoutRng rng = rng_;
    const float boost = params_.boost;
    uint32_t row_words[kPanelRows] = {};
    for (int row = 0; row < weights.rows; ++row) {
      const QueryRow query = task.query(panel.rows.begin + row);
      row_words[row] = rng.row_word(uint32_t((params_.first_batch + query.batch) * heads_ + query.head),
                                    task.visible.position_of(query.token));
    }
    const int lanes = weights.vectors() * kLanes;
    for (int key = 0; key < weights.keys.size(); ++key) {
      const uint32_t key_word = rng.key_word(weights.keys.begin + key);
      // at::vec has no unsigned lanes, so this loop is left for the compiler to vectorize.
      float factors[kPanelRows];
      for (int row = 0; row < lanes; ++row) factors[row] = rng.keeps(row_words[row], key_word) ? boost : 0.0f;
      for (int row = 0; row < lanes; row += kLanes) {
        (floats_at(weights.at(key, row)) * floats_at(factors + row)).store(kept.at(key, row));
      }
    }
  }

 private:
  bool is_on_;
  DropoutParams params_;
  int64_t heads_;
  DropoutRng rng_;
};

}  // namespace fm::cpu
