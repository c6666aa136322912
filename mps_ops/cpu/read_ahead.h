// Keeps memory working during the arithmetic, for rows that are read once, straight from a tensor.
#pragma once

#include "cpu/int4.h"
#include "cpu/rows.h"

namespace fm::cpu {

// Into the level 2 cache, which can have more misses in flight.
C10_ALWAYS_INLINE void prefetch(const void* address) { __builtin_prefetch(address, 0, 2); }

// Rows of `dim` elements, listed together with as many again that will be wanted next.
template <typename Row>
struct Streamed {
  const Row* rows;
  int dim;

  Row operator[](int index) const { return rows[index]; }
  Streamed from(int index) const { return {rows + index, dim}; }
};

template <typename T>
const T* elements_in(const T* row) {
  return row;
}

inline const int8_t* elements_in(Int8Row row) { return row.quantized; }
inline const uint8_t* elements_in(Int4Row row) { return row.quantized; }

// Prefetches the next `count` rows while a loop of `steps` steps works on the first `count`. It goes in address order,
// which memory serves much faster than the order in which a product reads. A step reads at most kVectors vectors.
template <typename Row, int kVectors>
class ReadAhead {
 public:
  ReadAhead(Streamed<Row> rows, int count, int steps)
      : row_(rows.rows + count),
        last_row_(row_ + count - 1),
        row_bytes_(rows.dim * kElementBits / 8),
        step_bytes_(ceil_div(row_bytes_, max_of(steps / count, 1))) {}

  C10_ALWAYS_INLINE void step() {
    // An integer, because it may be past the tensor's end, where a prefetch does nothing.
    const uintptr_t next = reinterpret_cast<uintptr_t>(elements_in(*row_)) + offset_;
    for (int line = 0; line < kLinesPerStep; ++line) {
      prefetch(reinterpret_cast<const void*>(next + line * kCacheLineBytes));
    }
    offset_ += step_bytes_;
    if (offset_ >= row_bytes_) {
      if constexpr (!std::is_pointer_v<Row>) prefetch(row_->exponents);
      offset_ = 0;
      row_ += row_ != last_row_;
    }
  }

 private:
  static constexpr int kElementBits = std::is_same_v<Row, Int4Row> ? 4 : 8 * sizeof(*elements_in(Row()));
  static constexpr int kLinesPerStep = ceil_div(kVectors * kLanes * kElementBits, 8 * kCacheLineBytes);

  const Row *row_, *last_row_;
  int row_bytes_, step_bytes_;
  int64_t offset_ = 0;
};

template <int kVectors, typename Row>
ReadAhead<Row, kVectors> read_ahead(Streamed<Row> rows, int count, int steps) {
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
