#pragma once

#include <array>
#include <vector>

#include "runner/kernel_abi.h"

namespace simulator {

constexpr unsigned kBufferSlots = 31;

struct Launch {
  const Kernel* kernel;
  std::vector<FunctionConstant> function_constants;  // in the order of the kernel's own list
  std::array<void*, kBufferSlots> buffers;
  Extent threadgroups;
  Extent threads_per_threadgroup;
  bool other_matrix_layout = false;
};

// Runs every threadgroup of the launch to its end, one after another. Calls must not overlap.
void run(const Launch& launch);

}  // namespace simulator
