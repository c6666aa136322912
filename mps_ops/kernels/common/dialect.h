// The few constructs that each target must spell in its own way. This is Metal's spelling; on NVIDIA GPUs the stand-in
// <metal_stdlib> supplies the first three.
#pragma once

#include "kernels/abi/interface.h"

using namespace metal;
using namespace fm;

#ifndef FM_CUDA
#define FM_UNROLL _Pragma("clang loop unroll(full)")
// To Apple's compiler this is no constant expression: it cannot size an array or be a template argument.
#define FM_FUNCTION_CONSTANT(name, index) constant int name [[function_constant(index)]];
#define FM_THREADGROUP_STORAGE(Type, name) threadgroup Type name
#endif

// An unrolled loop. Arrays stay in registers only while every index is known at compile time.
#define FM_EACH(index, count) FM_UNROLL for (int index = 0; index < (count); ++index)

// Every entry function starts with these parameters, then takes its parameter struct, then its buffers. Metal
// numbers those from 0, in order.
#define FM_THREAD_POSITION                                                                                     \
  uint3 group_in_dispatch [[threadgroup_position_in_grid]], uint simdgroup [[simdgroup_index_in_threadgroup]], \
      uint lane [[thread_index_in_simdgroup]]

FM_FOR_EACH_CONSTANT(FM_FUNCTION_CONSTANT)

using Element = FM_ELEMENT;

FM_CONST int kKeyFormat = FM_KEY_FORMAT;
FM_CONST int kValueFormat = FM_VALUE_FORMAT;

FM_CONST int kThreads = FM_THREADS;
FM_CONST int kSimdgroups = kThreads / kSimdWidth;

FM_FUNC Group place_in_grid(const constant Group& origin, uint3 group_in_dispatch) {
  return Group{origin.x + int(group_in_dispatch.x), origin.y + int(group_in_dispatch.y),
               origin.z + int(group_in_dispatch.z)};
}

FM_FUNC void sync_threadgroup() { threadgroup_barrier(mem_flags::mem_threadgroup); }

// Keeps the compiler from hoisting every load of an unrolled product to its top, which would spill.
FM_FUNC void scheduling_fence() { simdgroup_barrier(mem_flags::mem_none); }
