// A thread's working memory. It is kept between calls, since allocating it would be much of a small call's time.
#pragma once

#include <initializer_list>
#include <utility>
#include <vector>

#include "cpu/simd.h"
#include "kernels/abi/portable.h"

namespace fm::cpu {

// Floats that start on a cache line, and are this thread's until it asks again.
inline float* thread_scratch(size_t floats) {
  struct alignas(64) Line {
    float floats[kFloatsPerCacheLine];
  };
  thread_local std::vector<Line> lines;
  lines.resize(max_of(lines.size(), ceil_div<size_t>(floats, kFloatsPerCacheLine)));
  return reinterpret_cast<float*>(lines.data());
}

// Points each buffer at that many floats of the thread's scratch, on cache lines of its own.
inline void divide_scratch(std::initializer_list<std::pair<float**, int>> buffers) {
  size_t floats = 0;
  for (const auto& [place, size] : buffers) floats += round_up(size, kFloatsPerCacheLine);
  float* next = thread_scratch(floats);
  for (const auto& [place, size] : buffers) *place = std::exchange(next, next + round_up(size, kFloatsPerCacheLine));
}

}  // namespace fm::cpu
