#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include "device/storage.h"

namespace simulator {

// An mps generator. The CPU kernels that stand in for mps ones draw from the CPU generator inside it.
class MpsGenerator final : public c10::GeneratorImpl {
 public:
  explicit MpsGenerator(at::Generator host = at::detail::createCPUGenerator())
      : GeneratorImpl(kMps, c10::DispatchKeySet(c10::DispatchKey::MPS)), host_(std::move(host)) {}

  static c10::DeviceType device_type() { return c10::kMPS; }

  static const at::Generator& default_generator() {
    static const auto& generator = *new at::Generator(at::make_generator<MpsGenerator>());
    return generator;
  }

  const at::Generator& host() const { return host_; }

  void set_current_seed(uint64_t seed) override { host_.set_current_seed(seed); }
  uint64_t current_seed() const override { return host_.current_seed(); }
  uint64_t seed() override { return host_.seed(); }
  void set_offset(uint64_t offset) override { host_.set_offset(offset); }
  uint64_t get_offset() const override { return host_.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host_.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<c10::TensorImpl> get_state() const override { return host_.unsafeGetGeneratorImpl()->get_state(); }

 private:
  MpsGenerator* clone_impl() const override { return new MpsGenerator(host_.clone()); }

  at::Generator host_;
};

}  // namespace simulator
