// What a GPU back end provides. It describes its device and runs launches, and knows nothing of attention.
#pragma once

#include <ATen/core/Tensor.h>

#include <stdexcept>

#include "host/plan/plan.h"
#include "host/plan/profile.h"
#include "host/runtime/prepared_masks.h"

namespace fm {

// The tensors behind a plan's operands. They outlive the call that runs the plan.
class Operands {
 public:
  void set(Operand operand, const at::Tensor& tensor) { tensors_[size_t(operand)] = &tensor; }

  // A kernel does not touch the buffer of one that is absent or empty.
  bool has(Operand operand) const {
    const at::Tensor* tensor = tensors_[size_t(operand)];
    return tensor && tensor->defined() && tensor->numel() > 0;
  }
  const at::Tensor& operator[](Operand operand) const { return *tensors_[size_t(operand)]; }

 private:
  std::array<const at::Tensor*, size_t(Operand::count)> tensors_ = {};
};

// What a GPU was seen to get wrong, in words, if anything.
using Fault = std::optional<std::string>;

// A variant does not compile, or does not fit the GPU.
struct BuildError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

class Gpu {
 public:
  virtual ~Gpu() = default;

  virtual std::string name(at::Device device) = 0;
  virtual Target target(at::Device device) = 0;
  virtual std::string compiler_version() = 0;  // changes whenever the same source may compile to other code
  virtual Fault why_no_tensors() { return "only Apple GPUs have them"; }  // by the chip and the system alone
  virtual Queue current_queue(at::Device device) = 0;

  // Queues the launches on PyTorch's current stream, without waiting. If any fails to compile, none is queued.
  virtual void run(const Plan& plan, const Operands& operands, at::Device device) = 0;
};

// A back end calls this once, from a static initializer, with an object that is never destroyed.
bool register_gpu(at::DeviceType type, Gpu* gpu);

Gpu& gpu_for(at::Device device);

// Why Metal 4's tensor products are not used on that GPU, if they are not.
Fault why_no_tensors(at::Device device);

// For the rest of the process. Returns false if they were ruled out already.
bool rule_out_tensors(std::string reason);

// Null unless `python -m torch_fm_attn tune` made one for this very GPU.
std::shared_ptr<const Profile> saved_profile_for(at::Device device);

// What to plan for: the GPU's saved profile or else its own, with any tuning applied.
Target target_for(at::Device device);

}  // namespace fm
