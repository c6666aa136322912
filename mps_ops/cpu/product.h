// Register-blocked matrix products. Each hands its sums to `finish(row, column, sum)` instead of storing them, so that
// scaling costs no pass of its own. A sum's terms are added in one order, whatever block it falls in.
#pragma once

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
    for (int j = 0; j < kVectors; ++j) right[j] = floats_at(b[step], column + j * kLanes);
    for (int i = 0; i < kRows; ++i) {
      const Floats left(a(row + i, step));
      for (int j = 0; j < kVectors; ++j) sums[i][j] = fmadd(left, right[j], sums[i][j]);
    }
  } while (++step < depth);
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kVectors; ++j) finish(row + i, column + j * kLanes, sums[i][j]);
  }
}

// a [rows, depth] times b [depth, vectors x kLanes], for depth >= 1. Each sum is a vector of adjacent columns.
template <typename Matrix, typename Finish>
C10_NOINLINE void multiply(Scalars a, Matrix b, int rows, int depth, int vectors, Finish finish) {
  const int blocks = ceil_div(rows, kBlockRows) * ceil_div(vectors, kBlockVectors);
  auto ahead = read_ahead<kBlockVectors>(b, depth, blocks * depth);
  in_blocks<kBlockRows>(0, rows, [&](auto height, int row) C10_ALWAYS_INLINE_ATTRIBUTE {
    in_blocks<kBlockVectors>(0, vectors, [&](auto width, int vector) C10_ALWAYS_INLINE_ATTRIBUTE {
      multiply_block<decltype(height)::value, decltype(width)::value>(a, b, depth, row, vector * kLanes, ahead, finish);
    });
  });
}

template <int kRows, int kColumns, typename Matrix, typename Ahead, typename Finish>
C10_ALWAYS_INLINE void dot_block(Rows<float> a, Matrix b, int depth, int row, int column, Ahead& ahead, Finish finish) {
  Floats sums[kRows][kColumns];
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kColumns; ++j) sums[i][j] = Floats(0.0f);
  }
  int64_t step = 0;
  do {
    ahead.step();
    Floats right[kColumns];
    for (int j = 0; j < kColumns; ++j) right[j] = floats_at(b[column + j], step);
    for (int i = 0; i < kRows; ++i) {
      const Floats left = floats_at(a[row + i] + step);
      for (int j = 0; j < kColumns; ++j) sums[i][j] = fmadd(left, right[j], sums[i][j]);
    }
  } while ((step += kLanes) < depth);
  for (int i = 0; i < kRows; ++i) {
    for (int j = 0; j < kColumns; ++j) finish(row + i, column + j, sum_of_lanes(sums[i][j]));
  }
}

// a [rows, depth] times the transpose of b [columns, depth], for a depth of one or more whole vectors.
template <typename Matrix, typename Finish>
C10_NOINLINE void multiply_transposed(Rows<float> a, Matrix b, int rows, int depth, int columns, Finish finish) {
  const int blocks = ceil_div(rows, kBlockRows) * ceil_div(columns, kBlockVectors);
  auto ahead = read_ahead<kBlockVectors>(b, columns, blocks * depth / kLanes);
  in_blocks<kBlockVectors>(0, columns, [&](auto width, int column) C10_ALWAYS_INLINE_ATTRIBUTE {
    in_blocks<kBlockRows>(0, rows, [&](auto height, int row) C10_ALWAYS_INLINE_ATTRIBUTE {
      dot_block<decltype(height)::value, decltype(width)::value>(a, b, depth, row, column, ahead, finish);
    });
  });
}

}  // namespace fm::cpu
