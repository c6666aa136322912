// From scaled products to logits: the softcap or the score function, the mask, the distance penalty, and hiding what
// the query cannot see.
#pragma once

#include <optional>

#include "cpu/interpreter.h"
#include "cpu/labels.h"

namespace fm::cpu {

inline float number_at(const at::Tensor& numbers, int64_t index) {
  return with_elements(numbers, [&](const auto* elements) { return float(elements[index]); });
}

template <typename Entry>
float bias_of(Entry entry) {
  if constexpr (std::is_same_v<Entry, uint8_t>) return entry ? 0.0f : kHidden;
  return float(entry);
}

class Scorer {
 public:
  Scorer(const Scoring& scoring, Pass pass)
      : scoring_(scoring), mask_{scoring.mask, has_blocks() ? scoring.block : BlockSize{1, 1}, scoring.first_query()} {
    if (!scoring.functions) return;
    const Program& program = scoring.functions->program;
    const int derivative = pass == Pass::backward ? program.derivative : program.score_mod;
    if (scoring.transform == kModifyProduct)
      score_mod_.emplace(*scoring.functions, std::array{program.score_mod, derivative});
    if (has_blocks()) mask_mod_.emplace(*scoring.functions, std::array{program.mask_mod});
  }

  float scale() const { return scoring_.params.scale; }
  bool has_score_mod() const { return score_mod_.has_value(); }

  // Whether a logit is more than the scaled product plus a bias, so that the backward needs its derivative.
  bool has_derivatives() const { return scoring_.params.softcap > 0 || has_score_mod(); }

  Label label(const Task& task, Span rows, Span keys) const {
    if (!scoring_.mask.defined()) return {true, false};
    if (scoring_.mask_summary.defined()) {
      const Label rough = MaskView{scoring_.mask_summary, kSummaryBlock}.label(task, rows, keys);
      if (!rough.is_both()) return rough;
    }
    return mask_.label(task, rows, keys);
  }

  // If there are any, `derivatives` gets the one at each score, in the scores' own layout.
  void make_logits(const Task& task, const PanelPlace& panel, Label label, Scores scores,
                   float* derivatives = nullptr) {
    if (scoring_.params.softcap > 0) cap(scores, derivatives);
    if (has_score_mod()) modify(task, panel, scores, derivatives);
    if (label.is_mixed) has_blocks() ? hide_by_block_mask(task, panel, scores) : add_mask(task, panel, scores);
    if (scoring_.slopes.defined()) subtract_distance(task, panel, scores);
    if (task.visible.keys_of_all(panel.tokens).covers(scores.keys)) return;
    for (int row = 0; row < scores.rows; ++row) {
      scores.hide_outside(task.visible.keys_of(task.token_of(panel.rows.begin + row)), row);
    }
  }

 private:
  bool has_blocks() const { return scoring_.block.keys != 0; }

  void modify(const Task& task, const PanelPlace& panel, Scores scores, float* derivatives) {
    const Program& program = scoring_.functions->program;
    const auto store = [&](int instruction, Scores part) {
      const float* values = score_mod_->result<float>(instruction);
      for (int key = 0; key < part.keys.size(); ++key)
        std::copy_n(values + key * part.rows, part.rows, part.at(key, 0));
    };
    score_mod_->run(task, panel, scores, [&](Scores part) {
      store(program.score_mod, part);
      if (derivatives) store(program.derivative, part.in(derivatives + (part.first - scores.first)));
    });
  }

  void hide_by_block_mask(const Task& task, const PanelPlace& panel, Scores scores) {
    float blocks[kPanelRows];  // of each row, for the key in hand
    mask_mod_->run(task, panel, scores, [&](Scores part) {
      const int* is_allowed = mask_mod_->result<int>(scoring_.functions->program.mask_mod);
      for (int key = part.keys.begin; key < part.keys.end; ++key, is_allowed += part.rows) {
        const bool starts_block = key == scores.keys.begin || key % scoring_.block.keys == 0;
        for (int row = 0; starts_block && row < part.rows; ++row) {
          blocks[row] = elements_of<float>(scoring_.mask)[mask_.offset_of(task.query(panel.rows.begin + row), key)];
        }
        float* const own = part.at(key - part.keys.begin, 0);
        for (int row = 0; row < part.rows; ++row) {
          own[row] = (blocks[row] == 0) | ((blocks[row] != kHidden) & (is_allowed[row] != 0)) ? own[row] : kHidden;
        }
      }
    });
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
        const auto* entries = mask + mask_.offset_of(task.query(panel.rows.begin + row), scores.keys.begin);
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
  MaskView mask_;
  std::optional<Interpreter> score_mod_, mask_mod_;
};

}  // namespace fm::cpu
