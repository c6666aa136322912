// The number formats of a cache. Keys and values each have their own.
#pragma once

#include "kernels/abi/portable.h"

namespace fm {

FM_CONST int kPlain = 0;  // q's dtype

// Each group of columns shares one exponent byte e, and an int8 c stands for c x 2^(e - 127). A power of two makes that
// exact in all three dtypes, so every kernel reads the same numbers.
FM_CONST int kInt8 = 1;

struct Formats {
  int key;
  int value;

  FM_FUNC bool is_quantized() const { return key != kPlain || value != kPlain; }
};

// Few, so that an outlier channel coarsens only its neighbours.
FM_CONST int kInt8GroupSize = 8;

FM_CONST int kMaxInt8 = 127;

// Makes the whole group NaN. It stands for a NaN, an infinity, or a magnitude from 2^111 on.
FM_CONST uint32_t kNanExponent = 232;

// `largest` is the largest of the group's float32 magnitudes, compared as bits. It quantizes to at least 64. A value
// is rounded to the nearest integer, ties to even, within kMaxInt8.
FM_FUNC uint32_t exponent_for(uint32_t largest) {
  return min_of(max_of(largest >> 23, uint32_t(7)) - 6, uint32_t(kNanExponent));
}

}  // namespace fm
