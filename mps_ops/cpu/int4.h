// Reads and writes rows in the int4 format of kernels/abi/formats.h.
#pragma once

#include "cpu/int8.h"

namespace fm::cpu {

// By a grid's upper 12 bits: what an int8 of 1 stands for, with the grid's sign, and that times the grid's start.
template <bool TimesStart>
constexpr std::array<float, 4096> int4_table() {
  std::array<float, 4096> table{};
  for (uint32_t index = 0; index < table.size(); ++index) {
    const Int4Grid grid{index << 4};
    const int factor = grid.sign() * (TimesStart ? grid.start_size() : 1);
    table[index] = grid.is_nan() ? kInt8Scales[kNanExponent] : float(factor) * kInt8Scales[grid.exponent()];
  }
  return table;
}

inline constexpr auto kInt4Units = int4_table<false>(), kInt4Starts = int4_table<true>();
inline constexpr float kInt4Steps[] = {-2, -3, -4, -5, -6, -7, -8, -9, -10, -11, -12, -13, -14, -15, -16, -17};

// A 4-bit c stands for start + c x step.
struct Int4Group {
  int32_t nibbles;
  float start;
  float step;
};

struct Int4Row {
  const uint8_t* quantized;
  const uint8_t* exponents;

  C10_ALWAYS_INLINE Int4Group group_at(size_t column) const {
    int32_t nibbles;
    uint16_t bits;
    std::memcpy(&nibbles, quantized + column / kGroupSize * sizeof nibbles, sizeof nibbles);
    std::memcpy(&bits, exponents + column / kGroupSize * sizeof bits, sizeof bits);
    return {nibbles, kInt4Starts[bits >> 4], kInt4Units[bits >> 4] * kInt4Steps[bits & 15]};
  }
};

// `column` is a multiple of the lesser of kLanes and kGroupSize.
C10_ALWAYS_INLINE Floats floats_at(Int4Row row, size_t column) {
  using Integers = at::vec::Vectorized<int32_t>;
  static constexpr int32_t kShifts[] = {0, 4, 8, 12, 16, 20, 24, 28, 0, 4, 8, 12, 16, 20, 24, 28};
  const Int4Group first = row.group_at(column);
  Integers nibbles(first.nibbles);
  Floats starts(first.start), steps(first.step);
  if constexpr (kLanes > kGroupSize) {
    constexpr int kUpperLanes = 0xff << kGroupSize;
    const Int4Group second = row.group_at(column + kGroupSize);
    nibbles = Integers::blend<kUpperLanes>(nibbles, Integers(second.nibbles));
    starts = Floats::blend<kUpperLanes>(starts, Floats(second.start));
    steps = Floats::blend<kUpperLanes>(steps, Floats(second.step));
  }
  const Integers shifts = Integers::loadu(kShifts + (kLanes < kGroupSize ? column % kGroupSize : 0));
  return fmadd(at::vec::convert_to_fp_of_same_size<float>((nibbles >> shifts) & Integers(15)), steps, starts);
}

inline void widen(Int4Row from, float* to, int count) {
  if (count >= kLanes) return widen_vectors(from, to, count);
  const Int4Group only = from.group_at(0);
  for (int index = 0; index < count; ++index)
    to[index] = only.start + float(only.nibbles >> 4 * index & 15) * only.step;
}

inline void quantize_to_int4(const float* group, uint8_t* nibbles, uint8_t* grid_bytes) {
  int8_t values[kGroupSize];
  const uint8_t exponent = quantize(group, values);
  const auto [lowest, highest] = std::minmax_element(values, values + kGroupSize);
  const Int4Grid grid = grid_for(*lowest, *highest, exponent);
  grid_bytes[0] = uint8_t(grid.bits), grid_bytes[1] = uint8_t(grid.bits >> 8);
  for (int pair = 0; pair < kGroupSize / 2; ++pair)
    nibbles[pair] = uint8_t(grid.nearest(values[2 * pair]) | grid.nearest(values[2 * pair + 1]) << 4);
}

}  // namespace fm::cpu
