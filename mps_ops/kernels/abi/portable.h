// Lets one header serve Metal, CUDA and the host. Such a header holds no pointer or reference, since Metal wants an
// address space on each, and keeps to C++14.
#pragma once

#ifdef FM_KERNEL
#include <metal_stdlib>
#if FM_TENSOR_TILES  // first, so that none of our names can reach into them
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>

#include <metal_tensor>
#endif
#define FM_FUNC METAL_FUNC
#define FM_CONST static constant constexpr const
#else
#include <cstdint>
#define FM_FUNC inline
#define FM_CONST static constexpr
#endif

namespace fm {

FM_CONST int kSimdWidth = 32;

// Kernels move q, k and v in chunks of this many bytes, so each row must start on a multiple of it.
FM_CONST int kChunkBytes = 16;

template <typename Int>
FM_FUNC constexpr Int ceil_div(Int value, Int divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename Int>
FM_FUNC constexpr Int round_up(Int value, Int multiple) {
  return ceil_div(value, multiple) * multiple;
}

template <typename T>
FM_FUNC constexpr T min_of(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
FM_FUNC constexpr T max_of(T a, T b) {
  return a < b ? b : a;
}

}  // namespace fm
