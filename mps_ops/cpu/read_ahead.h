// Keeps memory working during the arithmetic, for rows that are read once, straight from a tensor.
#pragma once

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "kernels/portable.h"

namespace fm::cpu {

// Rows whose successors in the tensor will be wanted next.
template <typename T>
struct Streamed : Rows<T> {
  int dim;

  Streamed from(int64_t row) const { return {Rows<T>::from(row), dim}; }
};

// Prefetches the next `count` rows while a loop of `steps` steps works on the first `count`. It goes in address order,
// which memory serves much faster than the order in which a product reads. A step reads at most kVectors vectors.
template <typename T, int kVectors>
class ReadAhead {
 public:
  ReadAhead(Streamed<T> rows, int count, int steps)
      : stride_(rows.stride * sizeof(T)),
        row_bytes_(rows.dim * sizeof(T)),
        step_bytes_(ceil_div<uintptr_t>(row_bytes_, most(steps / count, 1))),
        next_(reinterpret_cast<uintptr_t>(rows.first) + count * stride_),
        row_end_(next_ + row_bytes_) {}

  C10_ALWAYS_INLINE void step() {
    for (int line = 0; line < kLinesPerStep; ++line) {
      __builtin_prefetch(reinterpret_cast<const void*>(next_ + line * kCacheLineBytes));
    }
    next_ += step_bytes_;
    if (next_ >= row_end_) {
      row_end_ += stride_;
      next_ = row_end_ - row_bytes_;
    }
  }

 private:
  static constexpr int kLinesPerStep = ceil_div<int>(kVectors * kLanes * sizeof(T), kCacheLineBytes);

  // The addresses are integers because they run past the tensor's end, where a prefetch does nothing.
  uintptr_t stride_, row_bytes_, step_bytes_, next_, row_end_;
};

template <int kVectors, typename T>
ReadAhead<T, kVectors> read_ahead(Streamed<T> rows, int count, int steps) {
  return {rows, count, steps};
}

// Rows in scratch memory are already in the cache.
template <int kVectors>
auto read_ahead(Rows<float>, int, int) {
  struct Idle {
    void step() {}
  };
  return Idle();
}

}  // namespace fm::cpu
