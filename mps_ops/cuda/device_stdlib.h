// Stands in for <metal_stdlib> under NVRTC, with only what the kernels use. Address spaces are erased, since CUDA
// infers them; the simulator's front end is what checks them.
#pragma once

#define FM_CUDA 1

#define device
#define threadgroup
#define constant
#define thread
#define METAL_FUNC __forceinline__

#define FM_UNROLL _Pragma("unroll")
#define FM_FUNCTION_CONSTANT(name, index) constexpr int name = FM_VALUE_OF_##name;
// Dynamic shared memory, because static is limited to 48 KiB.
#define FM_THREADGROUP_STORAGE(Type, name)                    \
  extern __shared__ __align__(1024) char threadgroup_bytes[]; \
  Type& name = *reinterpret_cast<Type*>(threadgroup_bytes)

#define INFINITY __int_as_float(0x7f800000)
#define NAN __int_as_float(0x7fc00000)
#define MAXFLOAT 3.402823466e+38f
#define M_LOG2E_F 1.442695041f

using uchar = unsigned char;
using ushort = unsigned short;
using uint = unsigned int;
using ulong = unsigned long;
using uint32_t = uint;
using int64_t = long;
using uint64_t = ulong;

template <typename To, typename From>
METAL_FUNC To as_type(From from) {
  static_assert(sizeof(To) == sizeof(From), "as_type keeps the size");
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

struct half {
  ushort bits;

  half() = default;
  METAL_FUNC explicit half(float value) { asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  METAL_FUNC explicit operator float() const {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
  }
};

struct bfloat {
  ushort bits;

  bfloat() = default;
  METAL_FUNC explicit bfloat(float value) { asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(value)); }
  METAL_FUNC explicit operator float() const { return __uint_as_float(uint(bits) << 16); }
};

namespace metal {

template <typename A, typename B>
constexpr bool is_same_v = false;
template <typename A>
constexpr bool is_same_v<A, A> = true;

// CUDA's own type of each size.
template <int Bytes>
struct Bits;
template <>
struct Bits<4> {
  uint all;
};
template <>
struct Bits<8> {
  ulong all;
};
template <>
struct Bits<16> {
  ::uint4 all;
};

template <typename T, int Size>
struct alignas(Size * sizeof(T)) vec {
  T elements[Size];

  vec() = default;
  METAL_FUNC explicit vec(T all) { FM_UNROLL for (T& element : elements) element = all; }
  METAL_FUNC vec(T first, T second) : elements{first, second} { static_assert(Size == 2); }

  // Left to itself, the compiler would store the elements one by one.
  vec(const vec&) = default;
  METAL_FUNC void operator=(const vec& other) {
    reinterpret_cast<Bits<sizeof(vec)>*>(this)->all = as_type<Bits<sizeof(vec)>>(other).all;
  }

  METAL_FUNC T& operator[](int index) { return elements[index]; }
  METAL_FUNC T operator[](int index) const { return elements[index]; }
  METAL_FUNC void operator*=(T factor) { FM_UNROLL for (T& element : elements) element *= factor; }
  METAL_FUNC void operator+=(vec other) { FM_UNROLL for (int i = 0; i < Size; ++i) elements[i] += other[i]; }
};

// CUDA has its own types of these names, which cannot be indexed.
#define half2 metal::vec<half, 2>
#define float2 metal::vec<float, 2>
#define float4 metal::vec<float, 4>
#define uint4 metal::vec<uint, 4>
#define ulong2 metal::vec<ulong, 2>

METAL_FUNC float unfused_product(float a, float b) { return __fmul_rn(a, b); }

namespace fast {
METAL_FUNC float exp2(float value) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
}
}  // namespace fast

namespace precise {
METAL_FUNC float exp(float value) { return expf(value); }
METAL_FUNC float log(float value) { return logf(value); }
METAL_FUNC float exp2(float value) { return exp2f(value); }
METAL_FUNC float log2(float value) { return log2f(value); }
METAL_FUNC float sqrt(float value) { return sqrtf(value); }
METAL_FUNC float pow(float base, float exponent) { return powf(base, exponent); }
METAL_FUNC float sin(float value) { return sinf(value); }
METAL_FUNC float cos(float value) { return cosf(value); }
METAL_FUNC float tanh(float value) { return tanhf(value); }
}  // namespace precise

template <typename T>
METAL_FUNC T simd_shuffle_xor(T value, ushort bits) {
  return __shfl_xor_sync(~0u, value, bits);
}
METAL_FUNC bool simd_all(bool condition) { return __all_sync(~0u, condition); }
METAL_FUNC int simd_sum(int value) { return __reduce_add_sync(~0u, value); }
METAL_FUNC int simd_min(int value) { return __reduce_min_sync(~0u, value); }
METAL_FUNC int simd_max(int value) { return __reduce_max_sync(~0u, value); }

METAL_FUNC uint clz(uint bits) { return __clz(bits); }
METAL_FUNC uint ctz(uint bits) { return __clz(__brev(bits)); }

enum class mem_flags { mem_none, mem_threadgroup };

METAL_FUNC void threadgroup_barrier(mem_flags) { __syncthreads(); }
METAL_FUNC void simdgroup_barrier(mem_flags) { __syncwarp(); }

}  // namespace metal

#include "cuda/device_simdgroup_matrix.h"
