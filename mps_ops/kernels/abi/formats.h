// The number formats of a cache. Keys and values each have their own.
#pragma once

#include "kernels/abi/portable.h"

namespace fm {

FM_CONST int kPlain = 0;  // q's dtype

// Each group of columns shares one exponent byte e, and an int8 c stands for c x 2^(e - 127). A power of two makes that
// exact in all three dtypes, so every kernel reads the same numbers.
FM_CONST int kInt8 = 1;

// A group is first quantized as for kInt8, and each int8 is then rounded to one of the 16 on the group's Int4Grid. Two
// values share a byte, the first in its low bits. The grid takes the exponent's place, as two bytes, the low one first.
FM_CONST int kInt4 = 2;

// For each group.
FM_FUNC constexpr int exponent_bytes(int format) { return format == kInt4 ? 2 : 1; }

struct Formats {
  int key;
  int value;

  FM_FUNC bool is_quantized() const { return key != kPlain || value != kPlain; }
};

// Few, so that an outlier channel coarsens only its neighbours.
FM_CONST int kGroupSize = 8;

FM_CONST int kMaxInt8 = 127;

// Makes the whole group NaN. It stands for a NaN, an infinity, or a magnitude from 2^111 on.
FM_CONST uint32_t kNanExponent = 232;

// `largest` is the largest of the group's float32 magnitudes, compared as bits. It quantizes to at least 64. A value
// is rounded to the nearest integer, ties to even, within kMaxInt8.
FM_FUNC uint32_t exponent_for(uint32_t largest) {
  return min_of(max_of(largest >> 23, uint32_t(7)) - 6, uint32_t(kNanExponent));
}

// A 4-bit c stands for the int8 `start - c x step`. The grid starts at the group's largest magnitude, since an error in
// an outlier channel costs the most. All of this is in integers, so every device stores the same bits.
struct Int4Grid {
  FM_CONST uint32_t kExponentBias = 92;
  FM_CONST uint32_t kNanField = kNanExponent >> 2;  // so that kNanExponent in both bytes is NaN here too

  uint32_t bits;  // from the top: 6 of the exponent, 5 of the start, its sign, and 4 of the step

  FM_FUNC constexpr bool is_zero() const { return bits >> 10 == 0; }
  FM_FUNC constexpr bool is_nan() const { return bits >> 10 >= kNanField; }
  FM_FUNC constexpr uint32_t exponent() const { return (bits >> 10) + kExponentBias; }
  FM_FUNC constexpr int sign() const { return is_zero() ? 0 : (bits & 16u) != 0 ? -1 : 1; }
  FM_FUNC constexpr int start_size() const { return 64 + int(bits >> 4 & 62u); }
  FM_FUNC int step_size() const { return 2 + int(bits & 15u); }
  // The bits of the magnitude that the start stands for.
  FM_FUNC uint32_t start_as_float() const { return ((bits & ~31u) << 13) + ((kExponentBias + 6) << 23); }

  FM_FUNC int nearest(int value) const { return steps_to(start_size() - sign() * value, start_size(), step_size()); }

  // The grid's far end stays smaller than its start.
  static FM_FUNC int steps_to(int distance, int start, int step) {
    return min_of(max_of((2 * distance + step) / (2 * step), 0), min_of((2 * start - 1) / step, 15));
  }
};

// For a group's int8 values. Magnitudes below 2^-28 become zero, and those from 2^29 on make the group NaN.
FM_FUNC Int4Grid grid_for(int lowest, int highest, uint32_t exponent) {
  if (exponent <= Int4Grid::kExponentBias) return Int4Grid{0u};
  const uint32_t field = exponent - Int4Grid::kExponentBias;
  if (field >= Int4Grid::kNanField) return Int4Grid{Int4Grid::kNanField << 10};
  const bool is_negative = -lowest > highest;
  const int largest = is_negative ? -lowest : highest, far_end = is_negative ? -highest : lowest;
  const int start = min_of((largest + (largest >> 1 & 1)) & ~1, kMaxInt8 - 1);  // ties go to a multiple of 4
  const int span = min_of(start - far_end, 2 * start - 1);
  // Taking the step again from the rounded span makes a stored group quantize to itself.
  const int first_step = max_of(ceil_div(span, 15), 2);
  const int step =
      max_of(ceil_div(Int4Grid::steps_to(span, start, first_step) * first_step, 15), max_of(first_step - 1, 2));
  return Int4Grid{field << 10 | uint32_t((start - 64) << 4 | int(is_negative) << 4 | (step - 2))};
}

}  // namespace fm
