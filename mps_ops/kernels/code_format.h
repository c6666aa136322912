// The 8-bit format of a quantised cache. Each run of kCodeGroup columns shares one exponent byte e, and a code c stands
// for c x 2^(e - 127). A power of two makes that exact in all three dtypes, so every kernel reads the same numbers.
#pragma once

#include "portable.h"

namespace fm {

// Few, so that an outlier channel coarsens only its neighbours.
FM_CONST int kCodeGroup = 8;

FM_CONST int kLargestCode = 127;

// Makes the whole group NaN. It stands for a NaN, an infinity, or a magnitude from 2^111 on.
FM_CONST uint32_t kNanExponent = 232;

// `largest` is the largest of the group's float32 magnitudes, compared as bits. Its code is at least 64. A code is the
// nearest integer, ties to even, within kLargestCode.
FM_FUNC uint32_t exponent_for(uint32_t largest) {
  return least(most(largest >> 23, uint32_t(7)) - 6, uint32_t(kNanExponent));
}

}  // namespace fm
