// Register-blocked matrix products, which scale their sums on the way out so that this costs no pass of its own.
// A sum's terms are added in one order, whatever block it falls in.
#pragma once

#include <cstring>

#include "cpu/read_ahead.h"

namespace fm::cpu {

// A block's sums, one row of vector operands and one more operand must fit the registers: 16 or 32 of them.
constexpr int kBlockRows = 4;
#if defined(CPU_CAPABILITY_AVX512) || defined(__aarch64__)
constexpr int kBlockVectors = 4;
#else
constexpr int kBlockVectors = 3;
#endif

// A matrix that is read an element at a time, so that its transpose is free.
struct Scalars {
  const float* first;
  int64_t row_stride;
  int64_t column_stride;

  float operator()(int row, int column) const { return first[row * row_stride + column * column_stride]; }
};

// Covers [begin, end) with calls of `visit(size, start)`, where the size is a compile-time constant up to kSize.
template <int kSize, typename Visit>
C10_ALWAYS_INLINE void in_blocks(int begin, int end, const Visit& visit) {
  for (; begin + kSize <= end; begin += kSize) visit(std::integral_constant<int, kSize>(), begin);
  if constexpr (kSize > 1) in_blocks<(kSize > 4 ? kSize / 2 : kSize - 1)>(begin, end, visit);
}

// Covers [rows, columns] with calls of `visit(height, width, row, column)`. A tall block, for which 16 registers are
// too few, widens each vector operand half as often, and keeps enough sums in flight when there are few columns.
template <typename Visit>
C10_ALWAYS_INLINE void in_rectangles(int rows, int columns, bool prefers_tall, const Visit& visit) {
  const auto across = [&](auto height, auto widest, int row) C10_ALWAYS_INLINE_ATTRIBUTE {
    in_blocks<decltype(widest)::value>(
        0, columns, [&](auto width, int column) C10_ALWAYS_INLINE_ATTRIBUTE { visit(height, width, row, column); });
  };
  int row = 0;
  if constexpr (kBlockVectors == 4) {
    for (; prefers_tall && row + 2 * kBlockRows <= rows; row += 2 * kBlockRows)
      across(std::integral_constant<int, 2 * kBlockRows>(), std::integral_constant<int, kBlockVectors / 2>(), row);
  }
  in_blocks<kBlockRows>(row, rows, [&](auto height, int first) C10_ALWAYS_INLINE_ATTRIBUTE {
    across(height, std::integral_constant<int, kBlockVectors>(), first);
  });
}

// Rows in scratch memory are padded. In a tensor's row, the last vector overlaps the one before it instead.
inline int start_of_vector(Rows<float>, int column) { return column; }

template <typename Row>
int start_of_vector(Streamed<Row> rows, int column) {
  return min_of(column, rows.dim - kLanes);
}

template <int kRows, int kVectors, typename Matrix, typename Ahead, typename Finish>
C10_ALWAYS_INLINE void multiply_block(Scalars a, Matrix b, int depth, int row, int column, Ahead& ahead,
                                      Finish finish) {
  Floats sums[kRows][kVectors];
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kVectors; ++j) sums[i][j] = Floats(0.0f);
  }
  int step = 0;
  do {
    ahead.step();
    Floats right[kVectors];
    for (int j = 0; j < kVectors; ++j) right[j] = floats_at(b[step], start_of_vector(b, column + j * kLanes));
    for (int i = 0; i < kRows; ++i) {
      const Floats left(a(row + i, step));
      for (int j = 0; j < kVectors; ++j) sums[i][j] = fmadd(left, right[j], sums[i][j]);
    }
  } while (++step < depth);
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kVectors; ++j) finish(row + i, column + j * kLanes, sums[i][j]);
  }
}

// a [rows, depth] times b [depth, vectors x kLanes], for depth >= 1. It calls `finish(row, column, sum)` with each
// vector of adjacent columns.
template <typename Matrix, typename Finish>
C10_NOINLINE void multiply(Scalars a, Matrix b, int rows, int depth, int vectors, Finish finish) {
  const int blocks = ceil_div(rows, kBlockRows) * ceil_div(vectors, kBlockVectors);
  auto ahead = read_ahead<kBlockVectors>(b, depth, blocks * depth);
  const bool prefers_tall = vectors <= kBlockVectors / 2 || !std::is_same_v<Matrix, Rows<float>>;
  in_rectangles(rows, vectors, prefers_tall,
                [&](auto height, auto width, int row, int vector) C10_ALWAYS_INLINE_ATTRIBUTE {
                  multiply_block<decltype(height)::value, decltype(width)::value>(a, b, depth, row, vector * kLanes,
                                                                                  ahead, finish);
                });
}

template <int kRows, int kColumns, int kStride, typename Matrix, typename Ahead>
C10_ALWAYS_INLINE void dot_block(Rows<float> a, Matrix b, int depth, float scale, Ahead& ahead, float* dots) {
  Floats sums[kColumns * kRows];
  for (Floats& sum : sums) sum = Floats(0.0f);
  int64_t step = 0;
  do {
    ahead.step();
    Floats right[kColumns];
    for (int j = 0; j < kColumns; ++j) right[j] = floats_at(b[j], min_of<int64_t>(step, depth - kLanes));
    for (int i = 0; i < kRows; ++i) {
      const Floats left = floats_at(a[i] + step);
      for (int j = 0; j < kColumns; ++j) sums[j * kRows + i] = fmadd(left, right[j], sums[j * kRows + i]);
    }
  } while ((step += kLanes) < depth);
  alignas(64) float totals[round_up(kColumns * kRows, kLanes)];
  sum_lanes_of_each<kColumns * kRows>(sums, scale, totals);
  for (int j = 0; j < kColumns; ++j) std::memcpy(dots + j * kStride, totals + j * kRows, kRows * sizeof(float));
}

// Makes a padded row whose last vector overlaps the one before it. The columns that occur twice are halved, not zeroed
// once, since zero times an infinite key would be NaN.
inline void overlap_last_vector(const float* row, int depth, float* to) {
  const int last = padded(depth) - kLanes, shared = padded(depth) - depth;
  std::copy_n(row, depth, to);
  if (shared == 0) return;
  for (int d = last - shared; d < last; ++d) to[d] *= 0.5f;
  floats_at(to + depth - kLanes).store(to + last);
}

// dots [columns, kStride] = scale times b [columns, depth] times the transpose of a [rows, depth], for depth >= kLanes.
// The rows of `a` come from overlap_last_vector.
template <int kStride, typename Matrix>
C10_NOINLINE void multiply_transposed(Rows<float> a, Matrix b, int rows, int depth, int columns, float scale,
                                      float* dots) {
  const int blocks = ceil_div(rows, kBlockRows) * ceil_div(columns, kBlockVectors);
  auto ahead = read_ahead<kBlockVectors>(b, columns, blocks * ceil_div(depth, kLanes));
  in_rectangles(rows, columns, true, [&](auto height, auto width, int row, int column) C10_ALWAYS_INLINE_ATTRIBUTE {
    dot_block<decltype(height)::value, decltype(width)::value, kStride>(a.from(row), b.from(column), depth, scale,
                                                                        ahead, dots + column * kStride + row);
  });
}

}  // namespace fm::cpu
