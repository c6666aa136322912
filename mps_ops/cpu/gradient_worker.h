// The backward's main loop: one thread takes a tile of query rows through their keys. It makes the tile's dQ, and adds
// to the head's dK and dV, so that the probabilities are computed only once.
#pragma once

#include <optional>

#include "cpu/dropout.h"
#include "cpu/gradient_panel.h"
#include "cpu/scoring.h"
#include "cpu/scratch.h"
#include "cpu/tile_order.h"

namespace fm::cpu {

// Float32 dK, without the scale, and dV for the key/value heads in progress: [buffer, dK or dV, S, padded dim].
struct KeySums {
  float* first;  // null if they are not wanted
  int64_t slots;
  HeadSizes dims;

  int64_t floats_per_buffer() const { return slots * (padded(dims.key) + padded(dims.value)); }
  float* of_key(int buffer, int64_t key) const { return first + buffer * floats_per_buffer() + key * padded(dims.key); }
  float* of_value(int buffer, int64_t key) const { return of_key(buffer, slots) + key * padded(dims.value); }

  void clear(int buffer, Span keys) const {
    if (keys.size() == 0) return;
    std::fill(of_key(buffer, keys.begin), of_key(buffer, keys.end), 0.0f);
    std::fill(of_value(buffer, keys.begin), of_value(buffer, keys.end), 0.0f);
  }
};

template <typename T>
class GradientWorker {
 public:
  GradientWorker(const BackwardCall& call, const Gradients& gradients, const Shape& shape, const Schedule& schedule,
                 KeySums sums)
      : call_(call),
        gradients_(gradients),
        shape_(shape),
        dims_(shape.dims),
        has_few_rows_(schedule.has_few_rows()),
        sums_(sums),
        scorer_(call.forward.scoring, Pass::backward),
        dropout_(call.forward) {
    const int rows = schedule.tile_rows(), block = kBlockKeys * kPanelRows;
    divide_scratch({{&probabilities_, block},
                    {&score_gradients_, block},
                    {&kept_, block},
                    {&derivatives_, block},
                    {&tile_, rows * row_floats()},
                    {&spare_, kPanelRows * padded(max_of(dims_.key, dims_.value))},
                    {&staged_keys_, RowsInLanes::staging_floats(dims_.key)},
                    {&staged_values_, RowsInLanes::staging_floats(dims_.value)}});
    // Lanes without a row are still computed on, and leftover subnormals there would be slow.
    std::fill_n(probabilities_, block, 0.0f);
  }

  void run(const Task& task, const TileOrder::Turn& turn) {
    if (sums_.first && turn.is_first) sums_.clear(turn.buffer(), task.keys);
    for (int index = 0; index < task.panels(); ++index) start(task, index);

    const Span wanted = task.visible_keys();
    for (int key = wanted.begin; key < wanted.end; key = round_up(key + 1, kBlockKeys)) {
      const Span block{key, min_of(round_up(key + 1, kBlockKeys), wanted.end)};
      turn.wait_for(block.end);
      turn.pass(block.begin);
      run_block(task, block, turn.buffer());
      turn.pass(block.end);
    }

    if (gradients_.q.defined()) write_grad_queries(task);
    turn.wait_for(TileOrder::kAllKeys);
    turn.pass(TileOrder::kAllKeys);
    if (sums_.first && turn.is_last) write_key_gradients(task, turn.buffer());
  }

 private:
  static constexpr int kBlockKeys = RowsInLanes::kBlockKeys;

  int row_floats() const { return 3 * padded(dims_.key) + 2 * padded(dims_.value); }

  static const T* row_of(const at::Tensor& rows, QueryRow row) {
    return Heads<T>(rows).of(row.batch, row.head)[row.token];
  }

  void start(const Task& task, int index) {
    GradientPanel& panel = panels_[index];
    static_cast<PanelPlace&>(panel) = task.panel(index);
    float* next = tile_ + panel.rows.begin * row_floats();
    const auto take = [&](int dim) { return std::exchange(next, next + kPanelRows * padded(dim)); };
    panel.queries = {dims_.key, take(dims_.key), take(dims_.key)};
    panel.grad_out = {dims_.value, take(dims_.value), take(dims_.value)};
    panel.grad_queries = take(dims_.key);
    panel.clear();

    const float* row_max = elements_of<float>(call_.results.row_max);
    const float* row_log_sum = elements_of<float>(call_.results.row_log_sum);
    const float* grad_lse = call_.grad_lse.defined() ? elements_of<float>(call_.grad_lse) : nullptr;
    float* const row_delta = floats_of(gradients_.row_delta);
    for (int row = 0; row < panel.rows.size(); ++row) {
      const QueryRow query = task.query(panel.rows.begin + row);
      const T* grad_out = row_of(call_.grad_out, query);
      panel.queries.set_row(row, row_of(call_.forward.q, query));
      panel.grad_out.set_row(row, grad_out);
      const int64_t at = shape_.index_of(query);
      row_delta[at] = dot(grad_out, row_of(call_.results.out, query), dims_.value) - (grad_lse ? grad_lse[at] : 0);
      panel.set_statistics(row, row_max[at], row_log_sum[at], row_delta[at]);
    }
    panel.queries.fill_lanes(panel.rows.size());
    panel.grad_out.fill_lanes(panel.rows.size());
  }

  void run_block(const Task& task, Span block, int buffer) {
    const auto fetch = [&](const at::Tensor& rows, int dim, float* staging) {
      return RowsInLanes::fetch(Heads<T>(rows).of(task.batch, task.kv_head).from(block.begin), block.size(), dim,
                                staging);
    };
    std::optional<Rows<float>> keys, values;  // not fetched if the mask hides the whole block

    // The last panel goes first, as the last tile does, so that a key meets the rows in one order at any tile height.
    for (int index = task.panels() - 1; index >= 0; --index) {
      const GradientPanel& panel = panels_[index];
      const Span seen = overlap(block, task.visible.keys_of_any(panel.tokens));
      if (seen.size() == 0) continue;
      const Label label = scorer_.label(task, panel.rows, seen);
      if (!label.shows_a_key) continue;
      if (!keys) {
        keys = fetch(call_.forward.kv.k.data, dims_.key, staged_keys_);
        values = fetch(call_.forward.kv.v.data, dims_.value, staged_values_);
      }
      const int skipped = seen.begin - block.begin;
      run_panel(task, panel, seen, label, keys->from(skipped), values->from(skipped), buffer);
    }
  }

  void run_panel(const Task& task, const GradientPanel& panel, Span seen, Label label, Rows<float> keys,
                 Rows<float> values, int buffer) {
    const Scores probabilities{probabilities_, seen, panel.rows.size()};
    // The forward's own product gives the forward's bits. One rounding of a huge score would change its probability.
    if (has_few_rows_) {
      DimsInLanes::put_in_vectors({panel.queries.rows, padded(dims_.key)}, panel.rows.size(), dims_.key, spare_);
      DimsInLanes::score(spare_, keys, dims_.key, scorer_.scale(), probabilities);
    } else {
      RowsInLanes::score(panel.queries.lanes, keys, dims_.key, scorer_.scale(), probabilities);
    }
    scorer_.make_logits(task, panel, label, probabilities, derivatives_);
    panel.make_probabilities(probabilities);

    const Scores kept = dropout_.is_on() ? probabilities.in(kept_) : probabilities;
    if (dropout_.is_on()) dropout_.drop(task, panel, probabilities, kept);
    if (sums_.first) panel.grad_out.add_weighted(kept, sums_.of_value(buffer, seen.begin));

    const Scores gradients = probabilities.in(score_gradients_);
    RowsInLanes::score(panel.grad_out.lanes, values, dims_.value, dropout_.boost(), gradients);
    panel.make_logit_gradients(probabilities, kept, gradients);
    if (gradients_.scores.defined() && !scorer_.has_score_mod()) write_logit_gradients(task, panel, gradients);
    if (scorer_.has_derivatives()) GradientPanel::apply_derivatives(gradients.in(derivatives_), gradients);
    if (gradients_.scores.defined() && scorer_.has_score_mod()) write_logit_gradients(task, panel, gradients);

    if (sums_.first) panel.queries.add_weighted(gradients, sums_.of_key(buffer, seen.begin));
    if (gradients_.q.defined()) panel.add_to_grad_queries(gradients, keys);
  }

  void write_logit_gradients(const Task& task, const GradientPanel& panel, Scores gradients) const {
    float* const all = floats_of(gradients_.scores);
    const int width = int(gradients_.scores.size(3));
    const int column = gradients.keys.begin - task.visible.first_of_band(width, int(sums_.slots));
    for (int row = 0; row < gradients.rows; ++row) {
      float* own = all + shape_.index_of(task.query(panel.rows.begin + row)) * width + column;
      for (int key = 0; key < gradients.keys.size(); ++key) own[key] = *gradients.at(key, row);
    }
  }

  // Scales `sums` in place, and rounds them into a row of `gradient`.
  C10_NOINLINE static void write_row(const Task& task, float* sums, float scale, const at::Tensor& gradient,
                                     QueryRow row) {
    const int dim = int(gradient.size(3));
    const float factor = task.visible.valid ? scale : std::numeric_limits<float>::quiet_NaN();
    for (int d = 0; d < dim; ++d) sums[d] *= factor;
    at::vec::convert(sums, const_cast<T*>(row_of(gradient, row)), dim);
  }

  void write_grad_queries(const Task& task) const {
    for (int index = 0; index < task.panels(); ++index) {
      const GradientPanel& panel = panels_[index];
      transpose(panel.grad_queries, kPanelRows, spare_, dims_.key, dims_.key, panel.rows.size());
      for (int row = 0; row < panel.rows.size(); ++row) {
        write_row(task, spare_ + row * dims_.key, scorer_.scale(), gradients_.q, task.query(panel.rows.begin + row));
      }
    }
  }

  void write_key_gradients(const Task& task, int buffer) const {
    std::fill_n(spare_, max_of(dims_.key, dims_.value), 0.0f);
    for (int key = 0; key < sums_.slots; ++key) {
      const bool has_sums = task.keys.holds(key);
      const QueryRow slot{task.batch, task.kv_head, key};
      write_row(task, has_sums ? sums_.of_key(buffer, key) : spare_, scorer_.scale(), gradients_.k, slot);
      write_row(task, has_sums ? sums_.of_value(buffer, key) : spare_, 1, gradients_.v, slot);
    }
  }

  const BackwardCall& call_;
  const Gradients& gradients_;
  const Shape& shape_;
  HeadSizes dims_;
  bool has_few_rows_;
  KeySums sums_;
  Scorer scorer_;
  PanelDropout dropout_;
  float *probabilities_, *score_gradients_, *kept_, *derivatives_, *tile_, *staged_keys_, *staged_values_;
  float* spare_;  // one panel's queries or dQ
  GradientPanel panels_[Schedule::kMaxPanels];
};

}  // namespace fm::cpu
