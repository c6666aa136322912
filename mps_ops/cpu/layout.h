// The two ways to lay a panel's queries and output across vector lanes. Both offer the same verbs to the main loop.
#pragma once

#include "cpu/softmax.h"

namespace fm::cpu {

struct HeadSizes {
  int key;
  int value;
};

// Up to kPanelRows query rows of one key/value head.
struct PanelPlace {
  Span rows;  // of its tile
  Span tokens;
};

// A panel's running results.
struct Panel : PanelPlace {
  Softmax softmax;
  float* queries;  // kPanelRows x D, arranged by the layout
  float* output;   // kPanelRows x Dv, likewise; not normalized
};

// For few rows, where memory is the limit. Queries and output are [row, padded dim], and K and V are read in place.
// Both head sizes must be at least a vector.
struct DimsInLanes {
  static constexpr int kBlockKeys = 32;

  // As many again are prefetched.
  static constexpr int rows_to_list(int keys) { return 2 * keys; }

  static int staging_floats(int /*dim*/) { return 0; }

  // A block of K or V, in the form that `score` and `accumulate` read.
  template <typename Row>
  static Streamed<Row> fetch(const Row* rows, int /*count*/, int dim, float* /*staging*/) {
    return {rows, dim};
  }

  static void put_in_vectors(Rows<float> from, int rows, int dim, float* to) {
    for (int row = 0; row < rows; ++row) overlap_last_vector(from[row], dim, to + row * padded(dim));
  }

  // Takes the panel's queries as [row, D], and clears its output.
  static void start(Panel& panel, const float* queries, HeadSizes dims) {
    put_in_vectors({queries, dims.key}, panel.rows.size(), dims.key, panel.queries);
    std::fill_n(panel.output, panel.rows.size() * padded(dims.value), 0.0f);
  }

  template <typename Matrix>
  static void score(const float* queries, Matrix keys, int dim, float scale, Scores scores) {
    multiply_transposed<kPanelRows>({queries, padded(dim)}, keys, scores.rows, dim, scores.keys.size(), scale,
                                    scores.first);
  }

  // Shrinks the output to match the last fold, and adds the weighted values.
  template <typename Row>
  static void accumulate(Panel& panel, Scores weights, Streamed<Row> values, int dim) {
    multiply(Scalars{weights.first, 1, kPanelRows}, values, weights.rows, weights.keys.size(), ceil_div(dim, kLanes),
             [stride = padded(dim), output = panel.output, shrink = panel.softmax.shrink](int row, int d, Floats sum) {
               float* place = output + row * stride + d;
               fmadd(floats_at(place), Floats(shrink[row]), sum).store(place);
             });
  }

  // The panel's output as [row, Dv].
  static float* output_rows(Panel& panel, int dim, float* spare) {
    if (dim == padded(dim)) return panel.output;
    for (int row = 0; row < panel.rows.size(); ++row) {
      const float* own = panel.output + row * padded(dim);
      std::copy_n(own, dim, spare + row * dim);
      floats_at(own + padded(dim) - kLanes).store(spare + (row + 1) * dim - kLanes);
    }
    return spare;
  }
};

// For many rows, where arithmetic is the limit. Queries and output are [dim, row], and K and V supply single
// elements, so neither is ever transposed and any head size works.
struct RowsInLanes {
  static constexpr int kBlockKeys = kMaxBlockKeys;

  static constexpr int rows_to_list(int keys) { return keys; }

  static int staging_floats(int dim) { return kBlockKeys * staged_stride(dim); }

  // One float32 copy serves every panel of the tile.
  template <typename Matrix>
  static Rows<float> fetch(Matrix rows, int count, int dim, float* staging) {
    const int stride = staged_stride(dim);
    for (int key = 0; key < count; ++key) widen(rows[key], staging + key * stride, dim);
    return {staging, stride};
  }

  // From [row, dim] to [dim, kPanelRows].
  static void put_in_lanes(Rows<float> from, int rows, int dim, float* to) {
    if (rows < kPanelRows) std::fill_n(to, kPanelRows * dim, 0.0f);
    transpose(from.first, int(from.stride), to, kPanelRows, rows, dim);
  }

  static void start(Panel& panel, const float* queries, HeadSizes dims) {
    put_in_lanes({queries, dims.key}, panel.rows.size(), dims.key, panel.queries);
    std::fill_n(panel.output, kPanelRows * dims.value, 0.0f);
  }

  static void score(const float* queries, Rows<float> keys, int dim, float scale, Scores scores) {
    multiply(Scalars{keys.first, keys.stride, 1}, Rows<float>{queries, kPanelRows}, scores.keys.size(), dim,
             scores.vectors(),
             [=](int key, int row, Floats dots) { (dots * Floats(scale)).store(scores.at(key, row)); });
  }

  static void accumulate(Panel& panel, Scores weights, Rows<float> values, int dim) {
    multiply(Scalars{values.first, 1, values.stride}, Rows<float>{weights.first, kPanelRows}, dim, weights.keys.size(),
             weights.vectors(), [output = panel.output, shrink = panel.softmax.shrink](int d, int row, Floats sum) {
               float* place = output + d * kPanelRows + row;
               fmadd(floats_at(place), floats_at(shrink + row), sum).store(place);
             });
  }

  static float* output_rows(Panel& panel, int dim, float* spare) {
    transpose(panel.output, kPanelRows, spare, dim, dim, panel.rows.size());
    return spare;
  }

 private:
  // An odd number of cache lines, so that a column of V spreads over every set of the cache.
  static int staged_stride(int dim) { return (ceil_div(dim, kFloatsPerCacheLine) | 1) * kFloatsPerCacheLine; }
};

}  // namespace fm::cpu
