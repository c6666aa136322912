// The operations of a score or mask function, on int, int64_t and float. Each has the meaning of PyTorch's function of
// that name, and none is undefined for any operands. A condition is an int, 0 or 1.
//
// It uses Metal's names for the math functions, which a host file must declare first.
#pragma once

#include "kernels/abi/portable.h"

namespace fm {
namespace operations {

// Integers wrap around, which only unsigned arithmetic does.
FM_FUNC uint32_t wrapping(int a) { return uint32_t(a); }
FM_FUNC uint64_t wrapping(int64_t a) { return uint64_t(a); }
FM_FUNC float wrapping(float a) { return a; }

// clang-format off
template <typename T> FM_FUNC T op_add(T a, T b) { return T(wrapping(a) + wrapping(b)); }
template <typename T> FM_FUNC T op_sub(T a, T b) { return T(wrapping(a) - wrapping(b)); }
template <typename T> FM_FUNC T op_mul(T a, T b) { return T(wrapping(a) * wrapping(b)); }
template <typename T> FM_FUNC T op_neg(T a) { return T(-wrapping(a)); }
template <typename T> FM_FUNC T op_abs(T a) { return a < 0 ? op_neg(a) : a; }
template <typename T> FM_FUNC T op_minimum(T a, T b) { return a < b || a != a ? a : b; }
template <typename T> FM_FUNC T op_maximum(T a, T b) { return a > b || a != a ? a : b; }
template <typename T> FM_FUNC T op_detach(T a) { return a; }
template <typename T> FM_FUNC T op_where(int condition, T a, T b) { return condition != 0 ? a : b; }

template <typename T> FM_FUNC int op_lt(T a, T b) { return int(a < b); }
template <typename T> FM_FUNC int op_le(T a, T b) { return int(a <= b); }
template <typename T> FM_FUNC int op_eq(T a, T b) { return int(a == b); }
template <typename T> FM_FUNC int op_ne(T a, T b) { return int(a != b); }
template <typename T> FM_FUNC int op_logical_not(T a) { return int(a == 0); }

template <typename T> FM_FUNC T op_bitwise_and(T a, T b) { return a & b; }
template <typename T> FM_FUNC T op_bitwise_or(T a, T b) { return a | b; }
template <typename T> FM_FUNC T op_bitwise_xor(T a, T b) { return a ^ b; }
template <typename T> FM_FUNC T op_bitwise_not(T a) { return ~a; }

template <typename T> FM_FUNC int op_to_bool(T a) { return int(a != 0); }
template <typename T> FM_FUNC int op_to_int(T a) { return int(a); }
template <typename T> FM_FUNC int64_t op_to_long(T a) { return int64_t(a); }
template <typename T> FM_FUNC float op_to_float(T a) { return float(a); }
// clang-format on

// A float out of range saturates, and NaN gives 0.
FM_FUNC float within(float a, float limit) { return a != a ? 0.0f : min_of(max_of(a, -limit), limit); }
FM_FUNC int op_to_int(float a) { return int(within(a, 2147483520.0f)); }
FM_FUNC int64_t op_to_long(float a) { return int64_t(within(a, 9223371487098961920.0f)); }

template <typename T>
FM_FUNC T op_bitwise_left_shift(T a, T count) {
  return wrapping(count) < 8 * sizeof(T) ? T(wrapping(a) << count) : T(0);
}

template <typename T>
FM_FUNC T op_bitwise_right_shift(T a, T count) {
  return a >> (wrapping(count) < 8 * sizeof(T) ? count : T(8 * sizeof(T) - 1));
}

// On magnitudes, since Metal leaves a negative operand undefined. A divisor of 0 counts as 1.
template <typename T>
FM_FUNC T op_floor_divide(T a, T b) {
  const auto dividend = wrapping(op_abs(a));
  const auto divisor = wrapping(b == 0 ? T(1) : op_abs(b));
  const bool is_negative = (a < 0) != (b < 0);
  const T magnitude = T((dividend + (is_negative ? divisor - 1 : 0)) / divisor);
  return is_negative ? op_neg(magnitude) : magnitude;
}

template <typename T>
FM_FUNC T op_remainder(T a, T b) {
  return op_sub(a, op_mul(op_floor_divide(a, b), b == 0 ? T(1) : b));
}

template <typename T>
FM_FUNC T op_pow(T base, T exponent) {
  if (exponent < 0 && base != 1 && base != -1) return T(0);
  T power = 1;
  for (auto bits = wrapping(exponent); bits != 0; bits >>= 1, base = op_mul(base, base)) {
    if ((bits & 1) != 0) power = op_mul(power, base);
  }
  return power;
}

// NVIDIA's compiler would fuse a product into the next sum in one kernel and not in another. The backward needs the
// forward's very scores.
#ifdef FM_CUDA
FM_FUNC float op_mul(float a, float b) { return unfused_product(a, b); }
#endif

FM_FUNC float op_abs(float a) { return fabs(a); }
FM_FUNC float op_div(float a, float b) { return a / b; }
FM_FUNC float op_floor(float a) { return floor(a); }
FM_FUNC float op_round(float a) { return rint(a); }
FM_FUNC float op_sqrt(float a) { return precise::sqrt(a); }
FM_FUNC float op_exp(float a) { return precise::exp(a); }
FM_FUNC float op_exp2(float a) { return precise::exp2(a); }
FM_FUNC float op_log(float a) { return precise::log(a); }
FM_FUNC float op_log2(float a) { return precise::log2(a); }
FM_FUNC float op_sin(float a) { return precise::sin(a); }
FM_FUNC float op_cos(float a) { return precise::cos(a); }
FM_FUNC float op_tanh(float a) { return precise::tanh(a); }
FM_FUNC float op_sigmoid(float a) { return 1.0f / (1.0f + op_exp(-a)); }

// Metal has neither of these two. Near 0, the quotient cancels the rounding of the number near 1.
FM_FUNC float op_log1p(float a) {
  const float sum = 1.0f + a;
  return sum == 1.0f ? a : op_log(sum) * (fabs(a) < 1.0f ? a / (sum - 1.0f) : 1.0f);
}

FM_FUNC float op_expm1(float a) {
  const float power = op_exp(a);
  return power == 1.0f ? a : (power - 1.0f) * (fabs(a) < 1.0f ? a / op_log(power) : 1.0f);
}

FM_FUNC float op_remainder(float a, float b) {
  const float rest = fmod(a, b);
  return rest != 0.0f && (rest < 0.0f) != (b < 0.0f) ? rest + b : rest;
}

// Apple's pow is not relied on for a negative base.
FM_FUNC float op_pow(float base, float exponent) {
  const float magnitude = precise::pow(fabs(base), exponent);
  if (!(base < 0.0f)) return magnitude;
  if (floor(exponent) != exponent) return NAN;
  return floor(0.5f * exponent) == 0.5f * exponent ? magnitude : -magnitude;
}

// The chain rule. A branch that `where` did not take has a tangent of 0, and must not meet an infinite derivative.
FM_FUNC float op_chain(float tangent, float derivative) { return tangent == 0.0f ? 0.0f : tangent * derivative; }

// Of an index along one dimension of a captured tensor. A negative index counts from the end, and then it is clamped.
template <typename T>
FM_FUNC int offset_of(T index, int size, uint32_t stride) {
  const T counted = index < 0 ? index + T(size) : index;
  return int(uint32_t(min_of(max_of(counted, T(0)), T(size - 1))) * stride);
}

}  // namespace operations
}  // namespace fm
