// Comes before every Metal source: the built-in types, and the link to the runner that the standard library and the
// generated entry point use.
#pragma once

#include <runner/kernel_abi.h>
#include <metal_types>

// A last parameter that records the caller's line as `site`.
#define SIMULATOR_CALLER(function) const simulator::Site& site = {#function, __builtin_FILE(), __builtin_LINE()}

// The bounds of the sections that library.ld gathers.
#pragma GCC visibility push(hidden)
extern "C" unsigned char simulator_threadgroup_begin[], simulator_threadgroup_end[];
extern "C" simulator::ThreadgroupVariable simulator_variables_begin[], simulator_variables_end[];
extern "C" unsigned char __ehdr_start[], _end[];  // the linker's names for those of the whole library
extern "C" simulator::FunctionConstant simulator_constants_begin[], simulator_constants_end[];
extern "C" simulator::Initializer simulator_initializers_begin[], simulator_initializers_end[];
#pragma GCC visibility pop

// LLVM narrows to bfloat by calling this, and older C runtimes lack it. Rounds to nearest, ties to even.
extern "C" bfloat __truncsfbf2(float value) {
  const uint bits = as_type<uint>(value);
  const uint rounded = value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1);
  return as_type<bfloat>(ushort(rounded >> 16));
}

namespace simulator {

Machine* machine;

SIMULATOR_INLINE uint lane() { return machine->running->thread_index_in_simdgroup; }

// What each lane passed to a collective. Valid until the SIMD-group next meets.
template <typename T>
struct Contributions {
  const ExchangeSlot* slots;
  SIMULATOR_INLINE T operator[](uint lane) const { return *reinterpret_cast<const T*>(&slots[lane]); }
};

template <typename T>
SIMULATOR_INLINE Contributions<T> exchange(T value, const Site& site) {
  static_assert(sizeof(T) <= kExchangeBytes, "");
  ExchangeSlot* slots = machine->exchange;
  *reinterpret_cast<T*>(&slots[lane()]) = value;
  machine->wait_for_simdgroup(&site, false);
  return {slots};
}

template <typename T>
constexpr ConstantType constant_type() {
  static_assert(__is_same(T, bool) || __is_same(T, int) || __is_same(T, uint) || __is_same(T, float),
                "the simulator's function constants are bool, int, uint or float");
  return __is_same(T, bool)   ? ConstantType::kBool
         : __is_same(T, int)  ? ConstantType::kInt
         : __is_same(T, uint) ? ConstantType::kUInt
                              : ConstantType::kFloat;
}

// Laid out as a FunctionConstant. It is volatile because the runner sets it behind the optimizer's back.
template <typename T>
struct TypedConstant {
  unsigned index;
  ConstantType type;
  volatile T value;
};

template <unsigned Index, typename T>
__attribute__((section("function_constants"), opencl_private, aligned(alignof(FunctionConstant)))) TypedConstant<T>
    function_constant = {Index, constant_type<T>(), T()};

// How a kernel parameter of the given type is taken from a buffer slot.
template <typename Parameter>
struct Buffer;

template <typename Pointee>
struct Buffer<Pointee*> {
  static constexpr BufferArgument describe(const char* name, unsigned index, bool in_constant_space) {
    return {name, index, sizeof(Pointee), alignof(Pointee), in_constant_space, !__is_const(Pointee)};
  }
  static SIMULATOR_INLINE Pointee* bind(void* address) { return (Pointee*)address; }
};

template <typename Pointee>
struct Buffer<Pointee&> : Buffer<Pointee*> {
  static SIMULATOR_INLINE Pointee& bind(void* address) { return *(Pointee*)address; }
};

// How a kernel parameter of the given type is taken from a thread position.
template <typename Parameter, typename Element = typename Shape<Parameter>::Element>
struct Position {
  static_assert(__is_same(Element, uint) || __is_same(Element, ushort), "a thread position is made of uint or ushort");
  static_assert(Shape<Parameter>::kSize <= 3, "a thread position has at most three components");

  static SIMULATOR_INLINE Element bind(unsigned index) {
    static_assert(Shape<Parameter>::kSize == 1, "this attribute needs a scalar");
    return index;
  }

  static SIMULATOR_INLINE Parameter bind(Extent extent) {
    const metal::vec<Element, 3> components(extent.x, extent.y, extent.z);
    return *reinterpret_cast<const Parameter*>(&components);
  }
};

}  // namespace simulator

#include <checks.h>
