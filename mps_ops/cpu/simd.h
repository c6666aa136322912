// The vector vocabulary. at::vec lowers it to AVX2, AVX-512, NEON or plain loops.
#pragma once

// g++ 12 takes the deliberately undefined operands in its own AVX-512 header for mistakes, wherever they are inlined.
#if defined(CPU_CAPABILITY_AVX512) && __GNUC__ == 12
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif

#include <ATen/cpu/vec/functional.h>
#include <ATen/cpu/vec/vec.h>

#include <algorithm>
#include <functional>
#include <type_traits>

#include "kernels/abi/portable.h"

namespace fm::cpu {

using Floats = at::vec::Vectorized<float>;
using at::vec::fmadd;

constexpr int kLanes = Floats::size();
constexpr int kCacheLineBytes = 64;
constexpr int kFloatsPerCacheLine = kCacheLineBytes / sizeof(float);

// Widens kLanes elements.
template <typename T>
C10_ALWAYS_INLINE Floats floats_at(const T* elements) {
  if constexpr (std::is_same_v<T, float>) {
    return Floats::loadu(elements);
  } else {
    Floats widened;
    at::vec::load_to_float(elements, widened);
    return widened;
  }
}

template <typename T>
C10_ALWAYS_INLINE Floats floats_at(const T* row, size_t column) {
  return floats_at(row + column);
}

// The length of a row that is kept as whole vectors.
inline int padded(int dim) { return round_up(dim, kLanes); }

// Of at least kLanes columns, in any number format. The last vector may overlap the one before it.
template <typename Row>
void widen_vectors(Row from, float* to, int count) {
  for (int index = 0; index + kLanes <= count; index += kLanes) floats_at(from, index).store(to + index);
  if (count % kLanes) floats_at(from, count - kLanes).store(to + count - kLanes);
}

template <typename T>
void widen(const T* from, float* to, int count) {
  if (count >= kLanes) return widen_vectors(from, to, count);
  for (int index = 0; index < count; ++index) to[index] = float(from[index]);
}

// `from` is [rows, columns].
inline void transpose(const float* from, int from_stride, float* to, int to_stride, int rows, int columns) {
  for (int row = 0; row < rows; row += kLanes) {
    for (int column = 0; column < columns; column += kLanes) {
      const float* source = from + row * from_stride + column;
      float* target = to + column * to_stride + row;
      const int height = std::min(rows - row, kLanes), width = std::min(columns - column, kLanes);
      if (height == kLanes && width == kLanes) {
        at::vec::transpose_mxn<float, kLanes, kLanes>(source, from_stride, target, to_stride);
      } else {
        at::vec::transpose_mxn<float>(source, from_stride, target, to_stride, height, width);
      }
    }
  }
}

C10_ALWAYS_INLINE float sum_of_lanes(Floats x) { return at::vec::vec_reduce_all<float>(std::plus<Floats>(), x); }

// Halves the lanes of each vector's sum, and the vectors, until the sums lie side by side.
template <int kCount, int kLanesOfSum = kLanes>
C10_ALWAYS_INLINE Floats packed_sums(Floats* vectors) {
  if constexpr (kLanesOfSum == 1) {
    return vectors[0];
  } else {
    for (int index = 0; index < kCount; index += 2) {
      const auto [even, odd] = at::vec::deinterleave2(vectors[index], vectors[std::min(index + 1, kCount - 1)]);
      vectors[index / 2] = even + odd;
    }
    return packed_sums<(kCount + 1) / 2, kLanesOfSum / 2>(vectors);
  }
}

// Sums the lanes of each of kCount vectors, which it overwrites, and scales the sums. `sums` has room for whole
// vectors. Only wide vectors gain by sharing their shuffles.
template <int kCount>
C10_ALWAYS_INLINE void sum_lanes_of_each(Floats* vectors, float scale, float* sums) {
  if constexpr (kLanes >= 16) {
    static_assert(kCount <= kLanes);
    (packed_sums<kCount>(vectors) * Floats(scale)).store(sums);
  } else {
    for (int index = 0; index < kCount; ++index) sums[index] = sum_of_lanes(vectors[index]) * scale;
  }
}

template <typename T>
float dot(const T* a, const T* b, int count) {
  Floats sums(0.0f);
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) sums = fmadd(floats_at(a + index), floats_at(b + index), sums);
  float sum = sum_of_lanes(sums);
  for (; index < count; ++index) sum += float(a[index]) * float(b[index]);
  return sum;
}

// Keeps a NaN in `a`, but may lose one in `b`, which saves two instructions on x86.
C10_ALWAYS_INLINE Floats larger(Floats a, Floats b) { return at::vec::clamp_min(a, b); }

// exp(x) for x <= 0: exactly 1 at 0, exactly 0 from -88 down, and NaN for NaN. at::vec's exp is a library call, and
// its exp_u20 turns NaN into a number.
C10_ALWAYS_INLINE Floats exp_of_nonpositive(Floats x) {
  using Ints = at::vec::Vectorized<int32_t>;
  x = larger(x, Floats(-88.0f));

  // x = n ln 2 + r. Adding `rounder` leaves n's biased exponent in the lowest bits, and that of n = -127 encodes zero.
  const Floats rounder(0x1.8p23f + 127);
  const Floats rounded = fmadd(x, Floats(1.44269504f), rounder);
  const Floats two_to_n = at::vec::cast<float>(at::vec::cast<int32_t>(rounded) << Ints(23));
  const Floats r = fmadd(rounded - rounder, Floats(-0.693147181f), x);

  // A minimax fit of exp(r) on |r| <= ln(2) / 2, with a relative error of 1e-7 before rounding.
  Floats series(0.00829031412f);
  for (const float coefficient : {0.0418979786f, 0.166676372f, 0.499991506f, 0.999999702f, 1.0f})
    series = fmadd(series, r, Floats(coefficient));
  return series * two_to_n;
}

}  // namespace fm::cpu
