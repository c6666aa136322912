// Follows a kernel's Metal source, and makes its entry function a CUDA kernel.
#pragma once

// Every entry function has this shape; see FM_THREAD_POSITION.
template <typename Function>
struct Entry;

template <typename Parameters, typename... Buffers>
struct Entry<void(uint3, uint, uint, const Parameters&, Buffers*...)> {
  using Params = Parameters;

  template <auto Kernel, typename... Bound>
  static METAL_FUNC void call(uint3 group, uint simdgroup, const Params& params, void* const* buffers, Bound... bound) {
    if constexpr (sizeof...(Bound) < sizeof...(Buffers)) {
      call<Kernel>(group, simdgroup, params, buffers, bound..., buffers[sizeof...(Bound)]);
    } else {
      Kernel(group, simdgroup, threadIdx.x % kSimdWidth, params, static_cast<Buffers*>(bound)...);
    }
  }
};

using KernelEntry = Entry<decltype(FM_KERNEL)>;

struct BoundBuffers {
  void* at[kMaxBuffers];
};

extern "C" __global__ void __maxnreg__(FM_REGISTERS)
    entry(const __grid_constant__ KernelEntry::Params params, const BoundBuffers buffers, const uint3 grid,
          uint* const claimed) {
#if __CUDA_ARCH__ >= 900
  // A launch may be started early, to hide its latency. It touches no tensor until the kernel before it has finished.
  asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
#endif
  const auto kernel = [&](uint3 group, uint simdgroup) {
    KernelEntry::call<FM_KERNEL>(group, simdgroup, params, buffers.at);
  };
#if FM_LOADING_SIMDGROUPS
  run_persistently<StagingArea>({grid, claimed}, kernel);
#else
  kernel(blockIdx, threadIdx.x / kSimdWidth);
#endif
}
