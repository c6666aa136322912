// Reads and writes rows in the int8 format of kernels/abi/formats.h.
#pragma once

#include <c10/util/bit_cast.h>

#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "cpu/simd.h"
#include "kernels/abi/formats.h"

namespace fm::cpu {

// What an int8 of 1 stands for, by exponent. Looking it up leaves the vector units free.
inline constexpr std::array<float, 256> kInt8Scales = [] {
  std::array<float, 256> steps{};
  float step = 0x1p-127f;
  for (uint32_t exponent = 0; exponent < steps.size(); ++exponent) {
    steps[exponent] = exponent < kNanExponent ? step : std::numeric_limits<float>::quiet_NaN();
    if (exponent < kNanExponent) step *= 2;
  }
  return steps;
}();

struct Int8Row {
  const int8_t* quantized;
  const uint8_t* exponents;
};

// kLanes quantized values, in a vector's first bytes. On AVX2, at::vec's partial load goes through a buffer on the
// stack, whose stalls make a decode seven times slower.
C10_ALWAYS_INLINE at::vec::Vectorized<int8_t> int8_at(const int8_t* quantized) {
  if constexpr (kLanes > 8) {
    return at::vec::Vectorized<int8_t>::loadu(quantized, kLanes);
  } else {
    std::conditional_t<kLanes == 4, int32_t, int64_t> word;
    std::memcpy(&word, quantized, sizeof(word));
    return at::vec::cast<int8_t>(at::vec::Vectorized<decltype(word)>(word));
  }
}

// `column` is a multiple of the lesser of kLanes and kGroupSize.
C10_ALWAYS_INLINE Floats floats_at(Int8Row row, size_t column) {
  static_assert(kLanes <= 2 * kGroupSize, "a vector spans at most two groups");
  const uint8_t* exponent = row.exponents + column / kGroupSize;
  Floats steps(kInt8Scales[exponent[0]]);
  if constexpr (kLanes > kGroupSize)
    steps = Floats::blend<(0xff << kGroupSize)>(steps, Floats(kInt8Scales[exponent[1]]));
  return at::vec::convert<float>(int8_at(row.quantized + column)) * steps;
}

inline void widen(Int8Row from, float* to, int count) {
  if (count >= kLanes) return widen_vectors(from, to, count);
  for (int index = 0; index < count; ++index) to[index] = from.quantized[index] * kInt8Scales[from.exponents[0]];
}

// Writes one group's quantized values, and returns its exponent.
inline uint8_t quantize(const float* group, int8_t* quantized) {
  uint32_t largest = 0;
  for (int index = 0; index < kGroupSize; ++index)
    largest = max_of(largest, c10::bit_cast<uint32_t>(group[index]) & 0x7fffffffu);
  const uint32_t exponent = exponent_for(largest);
  if (exponent == kNanExponent) {
    std::fill_n(quantized, kGroupSize, 0);
  } else {
    const float inverse = c10::bit_cast<float>((254 - exponent) << 23);
    int rounded[kGroupSize];
    for (int index = 0; index < kGroupSize; ++index) rounded[index] = int(std::rint(group[index] * inverse));
    for (int index = 0; index < kGroupSize; ++index)
      quantized[index] = int8_t(max_of(min_of(rounded[index], kMaxInt8), -kMaxInt8));
  }
  return uint8_t(exponent);
}

}  // namespace fm::cpu
