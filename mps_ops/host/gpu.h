// What a GPU back end provides. It describes its device and runs launches, and knows nothing of attention.
#pragma once

#include <ATen/core/Tensor.h>

#include "host/plan.h"
#include "host/profile.h"

namespace fm {

// The tensors behind a plan's operands. They outlive the call that runs the plan.
class Operands {
 public:
  void set(Operand operand, const at::Tensor& tensor) { tensors_[size_t(operand)] = &tensor; }
  const at::Tensor& operator[](Operand operand) const { return *tensors_[size_t(operand)]; }

 private:
  std::array<const at::Tensor*, size_t(Operand::count)> tensors_ = {};
};

class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual std::string name(at::Device device) = 0;
  virtual Target target(at::Device device) = 0;

  // Queues the launches on PyTorch's current stream, without waiting. If any fails to compile, none is queued.
  virtual void run(const Plan& plan, const Operands& operands, at::Device device) = 0;
};

// A back end calls this once, from a static initialiser, with an object that is never destroyed.
bool register_gpu(at::DeviceType type, Gpu* gpu);

Gpu& gpu_for(at::Device device);

}  // namespace fm
