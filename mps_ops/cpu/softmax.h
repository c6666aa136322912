// Online softmax for a panel of query rows. No row's bits depend on another's.
#pragma once

#include <algorithm>
#include <limits>

#include "cpu/product.h"
#include "kernels/abi/visibility.h"

namespace fm::cpu {

// A panel is as many query rows as one block of the matrix product has lanes.
constexpr int kPanelRows = kBlockVectors * kLanes;

constexpr int kMaxBlockKeys = 128;

constexpr float kHidden = -std::numeric_limits<float>::infinity();

// One panel's scores for a run of keys, as [key, kPanelRows]. The lanes past its last row are of no interest.
struct Scores {
  float* first;
  Span keys;
  int rows;

  int vectors() const { return ceil_div(rows, kLanes); }
  float* at(int key_index, int row) const { return first + key_index * kPanelRows + row; }

  // The same rows and keys in another buffer.
  Scores in(float* buffer) const { return {buffer, keys, rows}; }

  void hide_outside(Span visible, int row) const {
    for (int key = keys.begin; key < min_of(visible.begin, keys.end); ++key) *at(key - keys.begin, row) = kHidden;
    for (int key = max_of(visible.end, keys.begin); key < keys.end; ++key) *at(key - keys.begin, row) = kHidden;
  }
};

struct alignas(64) Softmax {
  float max[kPanelRows];
  float sum[kPanelRows];     // of exp(score - max); a NaN score shows here, and not always in `max`
  float shrink[kPanelRows];  // what the last fold multiplied the earlier weights by

  void clear() {
    std::fill_n(max, kPanelRows, kHidden);
    std::fill_n(sum, kPanelRows, 0.0f);
    std::fill_n(shrink, kPanelRows, 0.0f);
  }

  // Turns the scores into weights, relative to the new maximum.
  void fold(Scores scores) {
    if (scores.rows <= kMaxLoneRows) {
      for (int row = 0; row < scores.rows; ++row) fold_alone(scores, row);
      return;
    }
    in_blocks<kBlockVectors>(0, scores.vectors(), [&](auto width, int vector) {
      fold_vectors<decltype(width)::value>(scores, vector * kLanes);
    });
  }

 private:
  // With a lane each, so few rows would leave most lanes idle.
  static constexpr int kMaxLoneRows = kLanes / 8;

  // Gathers one row's scores, so that its keys fill the lanes.
  void fold_alone(Scores scores, int row) {
    const int keys = scores.keys.size();
    alignas(64) float own[kMaxBlockKeys + kLanes];
    for (int key = 0; key < keys; ++key) own[key] = *scores.at(key, row);
    Floats(kHidden).store(own + keys);
    Floats tops(max[row]), added(0.0f);
    for (int key = 0; key < keys; key += kLanes) tops = larger(tops, floats_at(own + key));
    const float top = at::vec::vec_reduce_all<float>([](Floats a, Floats b) { return larger(a, b); }, tops);
    const Floats base = base_for(Floats(top));
    for (int key = 0; key < keys; key += kLanes) {
      const Floats weights = exp_of_nonpositive(floats_at(own + key) - base);
      weights.store(own + key);
      added = added + weights;
    }
    for (int key = 0; key < keys; ++key) *scores.at(key, row) = own[key];
    exp_of_nonpositive(Floats(max[row]) - base).store(own);
    shrink[row] = own[0];
    sum[row] = sum[row] * shrink[row] + sum_of_lanes(added);
    max[row] = top;
  }

  // A row that has seen no key yet must not subtract -inf from -inf.
  static Floats base_for(Floats top) { return larger(top, Floats(std::numeric_limits<float>::lowest())); }

  // The maxima of several vectors advance together, since each is a chain of dependent instructions.
  template <int kVectors>
  void fold_vectors(Scores scores, int first_row) {
    const int keys = scores.keys.size();
    Floats top[kVectors];
    for (int j = 0; j < kVectors; ++j) top[j] = floats_at(max + first_row + j * kLanes);
    for (int key = 0; key < keys; ++key) {
      for (int j = 0; j < kVectors; ++j) top[j] = larger(top[j], floats_at(scores.at(key, first_row + j * kLanes)));
    }
    for (int j = 0; j < kVectors; ++j) weigh(scores, first_row + j * kLanes, top[j]);
  }

  void weigh(Scores scores, int row, Floats top) {
    const Floats base = base_for(top);
    Floats added(0.0f);
    for (int key = 0, keys = scores.keys.size(); key < keys; ++key) {
      const Floats weight = exp_of_nonpositive(floats_at(scores.at(key, row)) - base);
      weight.store(scores.at(key, row));
      added = added + weight;
    }
    const Floats factor = exp_of_nonpositive(floats_at(max + row) - base);
    factor.store(shrink + row);
    fmadd(floats_at(sum + row), factor, added).store(sum + row);
    top.store(max + row);
  }
};

}  // namespace fm::cpu
