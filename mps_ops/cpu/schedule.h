// Cuts a call into tasks. Whatever decides the order of a row's additions (the layout, the panels and the splits)
// ignores the thread count, so that the results do too.
#pragma once

#include "cpu/layout.h"

namespace fm::cpu {

struct QueryRow {
  int64_t batch;
  int64_t head;
  int token;
};

// The query rows of one key/value head are numbered token by token, so that a run of them spans few positions and has
// a short causal edge.
struct Shape {
  int64_t batch;
  int64_t kv_heads;
  int group;
  int tokens;
  HeadSizes dims;

  explicit Shape(const AttentionCall& call)
      : batch(call.q.size(0)),
        kv_heads(call.kv.k.data.size(1)),
        group(int(call.q.size(1) / kv_heads)),
        tokens(int(call.q.size(2))),
        dims{int(call.q.size(3)), int(call.kv.v.columns())} {}

  int64_t rows_per_kv_head() const { return int64_t(group) * tokens; }

  // Rows as the statistics order them: [B, H, T].
  int64_t index_of(QueryRow row) const { return (row.batch * kv_heads * group + row.head) * tokens + row.token; }
};

inline Visibility visibility_of(const AttentionCall& call, const Shape& shape, int64_t batch) {
  const auto make = call.kv.is_ring() ? make_ring_visibility : make_visibility;
  const Visibility whole = make(call.kv.start.of(batch), call.kv.len.of(batch), call.kv.slots,
                                shape.tokens + call.later_tokens, call.window);
  return call.counts.defined() ? with_padding(whole, checked_count(Length{0, call.counts}.of(batch), shape.tokens))
                               : whole;
}

// A tile of query rows, and one split of their keys.
struct Task {
  int64_t batch;
  int64_t kv_head;
  int64_t first_row;
  int rows;
  int group;
  int64_t tile;  // among all of the call
  int split;
  Visibility visible;
  Span keys;

  int token_of(int row) const { return int((first_row + row) / group); }
  Span tokens_of(Span some) const { return {token_of(some.begin), token_of(some.end - 1) + 1}; }
  QueryRow query(int row) const { return {batch, kv_head * group + (first_row + row) % group, token_of(row)}; }

  int panels() const { return ceil_div(rows, kPanelRows); }

  PanelPlace panel(int index) const {
    const Span own{index * kPanelRows, min_of((index + 1) * kPanelRows, rows)};
    return {own, tokens_of(own)};
  }

  Span visible_keys() const { return overlap(keys, visible.keys_of_any(tokens_of({0, rows}))); }
};

enum class Pass { forward, backward };

class Schedule {
 public:
  static constexpr int kMaxPanels = 16;

  Schedule(const AttentionCall& call, const Shape& shape, int threads, Pass pass) : call_(call), shape_(shape) {
    const int64_t rows = shape.rows_per_kv_head(), heads = shape.batch * shape.kv_heads;
    const int dims = shape.dims.key + shape.dims.value, keys = max_visible_keys();
    has_few_rows_ = rows < kPanelRows && prefers_dims_in_lanes(int(rows), shape.dims);
    is_worth_threads_ = double(heads) * double(rows) * dims * (keys + 1) >= kProductsWorthThreads;

    const int64_t panels = ceil_div<int64_t>(rows, kPanelRows);
    const int row_floats = pass == Pass::forward ? dims : 2 * dims + shape.dims.key;
    int64_t tiles = ceil_div<int64_t>(panels, std::clamp(kTileFloats / (row_floats * kPanelRows), 1, kMaxPanels));
    if (pass == Pass::forward) splits_ = splits_for(heads * tiles, keys);
    tiles = max_of(tiles, ceil_div(panels, max_of<int64_t>(kSplitFloats / split_floats(kPanelRows), 1)));
    if (is_worth_threads_) tiles = max_of(tiles, ceil_div<int64_t>(kTasksPerThread * (threads - 1), heads * splits_));
    tile_rows_ = int(ceil_div(panels, tiles)) * kPanelRows;
    tiles_ = ceil_div<int64_t>(rows, tile_rows_);
  }

  bool has_few_rows() const { return has_few_rows_; }
  bool is_worth_threads() const { return is_worth_threads_; }
  int tile_rows() const { return tile_rows_; }
  int max_task_rows() const { return int(min_of<int64_t>(tile_rows_, shape_.rows_per_kv_head())); }
  // A single panel reads its copy of a block only once, so the copy should stay in the level 1 cache.
  int block_keys() const {
    return shape_.rows_per_kv_head() < kPanelRows ? DimsInLanes::kBlockKeys : RowsInLanes::kBlockKeys;
  }
  int64_t tiles() const { return tiles_; }
  int splits() const { return splits_; }
  int64_t all_tiles() const { return shape_.batch * shape_.kv_heads * tiles_; }
  int64_t tasks() const { return all_tiles() * splits_; }

  // How many tiles may have their splits' results in memory at once.
  int64_t tiles_per_round() const {
    return std::clamp<int64_t>(kSplitFloats / split_floats(max_task_rows()), 1, all_tiles());
  }

  // Neighbouring tiles share their keys. The last rows see the most of them, so they go first, and threads that take
  // tasks in order finish together.
  Task task(int64_t index) const {
    const int64_t tile = index / splits_, first_row = (tiles_ - 1 - tile % tiles_) * tile_rows_;
    const int rows = int(min_of<int64_t>(tile_rows_, shape_.rows_per_kv_head() - first_row));
    const int split = int(index % splits_);
    const int64_t head = tile / tiles_, batch = head / shape_.kv_heads;
    const Visibility visible = visibility_of(call_, shape_, batch);
    const Span keys = keys_of_all_tokens(visible);
    const int length =
        call_.fixed_splits ? call_.fixed_splits->length : even_split_length(keys.size(), splits_, kSplitAlignment);
    return {batch,   head % shape_.kv_heads,       first_row, rows, shape_.group, tile, split,
            visible, split_of(keys, split, length)};
  }

 private:
  // The thresholds were timed on an AMD Zen 3 with AVX2.
  // A tile's queries and output stay in the level 2 cache, and a taller tile fetches K and V less often.
  static constexpr int kTileFloats = 96 << 10;
  // Fewer multiplications than this take less time than the threads need to meet.
  static constexpr int kProductsWorthThreads = 1 << 17;
  // Keys are split until there are this many tasks, but each split must repay its own start and merge.
  static constexpr int64_t kWantedTasks = 32;
  static constexpr int kShortestSplitOfFewRows = 256;
  static constexpr int kShortestSplit = 1024;
  // Bounds the unmerged results, since a caller may want many splits of many rows.
  static constexpr int64_t kSplitFloats = 4 << 20;
  // Tiles then shrink until each further thread has this many.
  static constexpr int kTasksPerThread = 4;

  // Compares the layouts' times for one key, as fitted on an Intel Ice Lake with AVX-512. One multiplies at half the
  // rate, and sums across lanes. The other has idle lanes, and first copies the key and value.
  static bool prefers_dims_in_lanes(int rows, HeadSizes dims) {
    constexpr int kSumAcrossLanes = 3 * kLanes, kRowsPerCopy = 2 * kLanes;
    const int dims_in_lanes = 2 * rows * (padded(dims.key) + padded(dims.value) + kSumAcrossLanes);
    const int rows_in_lanes = (padded(rows) + kRowsPerCopy) * (dims.key + dims.value);
    return min_of(dims.key, dims.value) >= kLanes && dims_in_lanes < rows_in_lanes;
  }

  Span keys_of_all_tokens(const Visibility& visible) const { return visible.keys_of_any({0, shape_.tokens}); }

  int max_visible_keys() const {
    int keys = 0;
    for (int64_t batch = 0; batch < shape_.batch; ++batch) {
      keys = max_of(keys, keys_of_all_tokens(visibility_of(call_, shape_, batch)).size());
    }
    return keys;
  }

  int64_t split_floats(int rows) const { return int64_t(rows) * splits_ * (2 + shape_.dims.value); }

  int splits_for(int64_t tiles, int keys) const {
    if (call_.fixed_splits) return call_.fixed_splits->count;
    // Any further splits would be empty.
    if (call_.wanted_splits) return std::clamp(ceil_div(keys, kSplitAlignment), 1, call_.wanted_splits);
    const int affordable = max_of(keys / (has_few_rows_ ? kShortestSplitOfFewRows : kShortestSplit), 1);
    return min_of(int(ceil_div(kWantedTasks, tiles)), affordable);
  }

  const AttentionCall& call_;
  Shape shape_;
  bool has_few_rows_;
  bool is_worth_threads_;
  int splits_ = 1;
  int tile_rows_;
  int64_t tiles_;  // for each key/value head
};

}  // namespace fm::cpu
