#pragma once

#include <array>
#include <cstdint>
#include <vector>

#include "runner/kernel_abi.h"

namespace simulator {

constexpr unsigned kBufferSlots = 31;

struct Launch {
  const Kernel* kernel;
  std::vector<FunctionConstant> function_constants;  // in the order of the kernel's own list
  std::array<void*, kBufferSlots> buffers;
  std::array<std::size_t, kBufferSlots> buffer_bytes;  // from the bound offset to the buffer's end
  Extent threadgroups;
  Extent threads_per_threadgroup;
  bool other_matrix_layout = false;
  bool m5_tensor_layout = false;
};

// Mirrored by `Work` in __init__.py.
struct Work {
  std::int64_t key_bytes;
  std::int64_t barriers;
};
extern "C" [[gnu::visibility("default")]] Work simulator_work;

// Runs every threadgroup of the launch to its end, one after another. Calls must not overlap.
void run(const Launch& launch);

}  // namespace simulator
