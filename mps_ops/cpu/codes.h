// Reads and writes rows in the format of kernels/code_format.h.
#pragma once

#include <c10/util/bit_cast.h>

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/simd.h"
#include "kernels/code_format.h"

namespace fm::cpu {

// What a code of 1 stands for, by exponent. Looking it up leaves the vector units free.
inline constexpr std::array<float, 256> kCodeSteps = [] {
  std::array<float, 256> steps{};
  float step = 0x1p-127f;
  for (uint32_t exponent = 0; exponent < steps.size(); ++exponent) {
    steps[exponent] = exponent < kNanExponent ? step : std::numeric_limits<float>::quiet_NaN();
    if (exponent < kNanExponent) step *= 2;
  }
  return steps;
}();

struct CodedRow {
  const int8_t* codes;
  const uint8_t* exponents;
};

// kLanes codes, in a vector's first bytes. On AVX2, at::vec's partial load goes through a buffer on the stack, whose
// stalls make a decode seven times slower.
C10_ALWAYS_INLINE at::vec::Vectorized<int8_t> codes_at(const int8_t* codes) {
  if constexpr (kLanes > 8) {
    return at::vec::Vectorized<int8_t>::loadu(codes, kLanes);
  } else {
    std::conditional_t<kLanes == 4, int32_t, int64_t> word;
    std::memcpy(&word, codes, sizeof(word));
    return at::vec::cast<int8_t>(at::vec::Vectorized<decltype(word)>(word));
  }
}

// `column` is a multiple of the lesser of kLanes and kCodeGroup.
C10_ALWAYS_INLINE Floats floats_at(CodedRow row, size_t column) {
  static_assert(kLanes <= 2 * kCodeGroup, "a vector spans at most two groups");
  const uint8_t* exponent = row.exponents + column / kCodeGroup;
  Floats steps(kCodeSteps[exponent[0]]);
  if constexpr (kLanes > kCodeGroup)
    steps = Floats::blend<(0xff << kCodeGroup)>(steps, Floats(kCodeSteps[exponent[1]]));
  return at::vec::convert<float>(codes_at(row.codes + column)) * steps;
}

inline void widen(CodedRow from, float* to, int count) {
  int index = 0;
  for (; index + kLanes <= count; index += kLanes) floats_at(from, index).store(to + index);
  if (0 < index && index < count) return floats_at(from, count - kLanes).store(to + count - kLanes);
  for (; index < count; ++index) to[index] = from.codes[index] * kCodeSteps[from.exponents[index / kCodeGroup]];
}

// Writes one group's codes, and returns its exponent.
inline uint8_t quantise(const float* group, int8_t* codes) {
  uint32_t largest = 0;
  for (int index = 0; index < kCodeGroup; ++index)
    largest = most(largest, c10::bit_cast<uint32_t>(group[index]) & 0x7fffffffu);
  const uint32_t exponent = exponent_for(largest);
  if (exponent == kNanExponent) {
    std::fill_n(codes, kCodeGroup, 0);
  } else {
    const float inverse = c10::bit_cast<float>((254 - exponent) << 23);
    int rounded[kCodeGroup];
    for (int index = 0; index < kCodeGroup; ++index) rounded[index] = int(std::rint(group[index] * inverse));
    for (int index = 0; index < kCodeGroup; ++index)
      codes[index] = int8_t(most(least(rounded[index], kLargestCode), -kLargestCode));
  }
  return uint8_t(exponent);
}

}  // namespace fm::cpu
