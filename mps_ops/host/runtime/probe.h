// Apple's lowering relies on a lane layout that Metal does not promise, so each GPU is asked once.
#pragma once

#include <ATen/ops/empty.h>
#include <c10/core/Device.h>

#include <atomic>

#include "host/call.h"
#include "host/plan/planner.h"
#include "host/runtime/gpu.h"

namespace fm {

// Its first success waits for the GPU, and later calls return at once.
inline Fault fault_in_lane_layout(c10::Device device) {
  static std::array<std::atomic<bool>, c10::COMPILE_TIME_MAX_DEVICE_TYPES> confirmed = {};
  if (confirmed[size_t(device.type())]) return {};

  const at::Tensor elements = at::empty({kBlock * kBlock}, at::TensorOptions(device).dtype(at::kFloat));
  Operands operands;
  operands.set(Operand::out, elements);
  gpu_for(device).run(plan_probe(), operands, device);
  const at::Tensor found = elements.cpu();
  for (int index = 0; index < kBlock * kBlock; ++index) {
    const float element = elements_of<float>(found)[index];
    if (element == float(index)) continue;
    return c10::str("this GPU spreads a simdgroup_matrix over its lanes in a layout that the kernels do not know ",
                    "(element ", element, " is where ", index, " should be)");
  }
  confirmed[size_t(device.type())] = true;
  return {};
}

}  // namespace fm
