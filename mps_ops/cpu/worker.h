// The main loop: one thread attends a tile of query rows to a split of the keys.
#pragma once

#include "cpu/dropout.h"
#include "cpu/loader.h"
#include "cpu/partial.h"
#include "cpu/scoring.h"
#include "cpu/scratch.h"

namespace fm::cpu {

template <typename Layout>
class Worker {
 public:
  Worker(const AttentionCall& call, HeadSizes dims, const Schedule& schedule)
      : q_(call.q),
        dims_(dims),
        block_keys_(schedule.block_keys()),
        keys_(loader_for<Layout>(call.kv, call.kv.k)),
        values_(loader_for<Layout>(call.kv, call.kv.v)),
        scorer_(call.scoring, Pass::forward),
        dropout_(call) {
    const int tile_rows = schedule.tile_rows();
    divide_scratch({{&scores_, block_keys_ * kPanelRows},
                    {&queries_, tile_rows * padded(dims.key)},
                    {&outputs_, tile_rows * padded(dims.value)},
                    {&spare_, kPanelRows * max_of(dims.key, dims.value)},
                    {&staged_keys_, Layout::staging_floats(dims.key)},
                    {&staged_values_, Layout::staging_floats(dims.value)}});
    // Lanes without a row are still computed on, and leftover subnormals there would be slow.
    std::fill_n(scores_, block_keys_ * kPanelRows, 0.0f);
  }

  // Calls `emit(task, row, Partial)` for each row of the task.
  template <typename Emit>
  void run(const Task& task, const Emit& emit) {
    const int panels = task.panels();
    for (int index = 0; index < panels; ++index) start(task, index);

    const Span wanted = task.visible_keys();
    for (Span block = block_at(wanted.begin, wanted); block.size() > 0; block = block_at(block.end, wanted)) {
      bool is_fetched = false;  // it is not, if the mask hides the whole block
      for (int index = 0; index < panels; ++index) {
        Panel& panel = panels_[index];
        const Span seen = overlap(block, task.visible.keys_of_any(panel.tokens));
        if (seen.size() == 0) continue;
        const Label label = scorer_.label(task, panel.rows, seen);
        if (!label.shows_a_key) continue;
        if (!std::exchange(is_fetched, true)) fetch(task, block, wanted);
        attend(task, panel, label, {scores_, seen, panel.rows.size()}, seen.begin - block.begin);
      }
    }

    for (int index = 0; index < panels; ++index) finish(task, panels_[index], emit);
  }

 private:
  // Blocks end on multiples of their size, so that a row meets the same ones in a tile of any height.
  Span block_at(int key, Span keys) const { return {key, min_of(round_up(key + 1, block_keys_), keys.end)}; }

  void fetch(const Task& task, Span block, Span wanted) {
    for (const auto& [from, to] : {std::pair{&keys_, staged_keys_}, {&values_, staged_values_}}) {
      const auto fetch_block = [&, staging = to](auto& loader) {
        loader.fetch(task.batch, task.kv_head, {block.begin, wanted.end}, task.visible.rotation, block.size(), staging);
      };
      std::visit(fetch_block, *from);
    }
  }

  // The scores' keys start `skipped` into the fetched block.
  void attend(const Task& task, Panel& panel, Label label, Scores scores, int skipped) {
    const auto score = [&](const auto& keys) {
      Layout::score(panel.queries, keys.block.from(skipped), dims_.key, scorer_.scale(), scores);
    };
    const auto accumulate = [&](const auto& values) {
      Layout::accumulate(panel, scores, values.block.from(skipped), dims_.value);
    };
    std::visit(score, keys_);
    scorer_.make_logits(task, panel, label, scores);
    panel.softmax.fold(scores);
    if (dropout_.is_on()) dropout_.drop(task, panel, scores, scores);
    std::visit(accumulate, values_);
  }

  void start(const Task& task, int index) {
    Panel& panel = panels_[index];
    static_cast<PanelPlace&>(panel) = task.panel(index);
    panel.queries = queries_ + panel.rows.begin * padded(dims_.key);
    panel.output = outputs_ + panel.rows.begin * padded(dims_.value);
    panel.softmax.clear();
    with_dtype_of(q_, [&](auto element) {
      const Heads<decltype(element)> q(q_);
      for (int row = 0; row < panel.rows.size(); ++row) {
        const QueryRow query = task.query(panel.rows.begin + row);
        widen(q.of(query.batch, query.head)[query.token], spare_ + row * dims_.key, dims_.key);
      }
    });
    Layout::start(panel, spare_, dims_);
  }

  template <typename Emit>
  void finish(const Task& task, Panel& panel, const Emit& emit) {
    float* const output = Layout::output_rows(panel, dims_.value, spare_);
    for (int row = 0; row < panel.rows.size(); ++row) {
      Partial partial{panel.softmax.max[row], panel.softmax.sum[row], output + row * dims_.value};
      if (!task.visible.valid || std::isnan(partial.sum)) partial.spoil(dims_.value);
      emit(task, panel.rows.begin + row, partial);
    }
  }

  const at::Tensor& q_;
  HeadSizes dims_;
  int block_keys_;
  AnyLoader<Layout> keys_, values_;
  Scorer scorer_;
  PanelDropout dropout_;
  float *scores_, *queries_, *outputs_, *staged_keys_, *staged_values_;
  float* spare_;  // one panel's queries or output, as [row, dim]
  Panel panels_[Schedule::kMaxPanels];
};

}  // namespace fm::cpu
