// Tells PyTorch that there is an mps device. PyTorch looks for the hooks once, so this must load before torch._C.
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/detail/MPSHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include "device/generator.h"
#include "device/storage.h"
#include "frameworks/gpu.h"

namespace simulator {
namespace {

// One device with one stream. Its work is ordered already, so an event only has to wait for all of it.
struct MpsGuard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kMPS; }
  c10::DeviceIndex deviceCount() const noexcept override { return 1; }

  c10::Device getDevice() const override { return kMps; }
  c10::Device exchangeDevice(c10::Device) const override { return kMps; }
  void setDevice(c10::Device) const override {}
  void uncheckedSetDevice(c10::Device) const noexcept override {}

  c10::Stream getStream(c10::Device) const override { return c10::Stream(c10::Stream::DEFAULT, kMps); }
  c10::Stream getDefaultStream(c10::Device) const override { return getStream(kMps); }
  c10::Stream exchangeStream(c10::Stream) const override { return getStream(kMps); }
  void record(void**, const c10::Stream&, c10::DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}

  bool queryEvent(void*) const override {
    synchronize();
    return true;
  }
  void synchronizeEvent(void*) const override { synchronize(); }
  void synchronizeDevice(c10::DeviceIndex) const override { synchronize(); }
  void synchronizeStream(const c10::Stream&) const override { synchronize(); }
};

C10_REGISTER_GUARD_IMPL(MPS, MpsGuard)

// PyTorch allows one accelerator per process. Asking for CUDA's hooks now, before a CUDA build has registered its own,
// settles on the empty ones that a Mac has.
[[maybe_unused]] const auto& no_cuda = at::detail::getCUDAHooks();

}  // namespace
}  // namespace simulator

namespace at {

struct MPSHooks final : MPSHooksInterface {
  MPSHooks() { c10::SetAllocator(c10::kMPS, simulator::mps_allocator()); }

  void init() const override {}
  bool hasMPS() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }

  bool isOnMacOSorNewer(unsigned major, unsigned minor) const override {
    return simulator::macos_version() >= simulator::Version{major, minor};
  }

  const Generator& getDefaultGenerator(DeviceIndex) const override {
    return simulator::MpsGenerator::default_generator();
  }
  Generator getNewGenerator(DeviceIndex) const override { return make_generator<simulator::MpsGenerator>(); }

  Allocator* getMPSDeviceAllocator() const override { return simulator::mps_allocator(); }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  size_t getCurrentAllocatedMemory() const override { return simulator::allocated_bytes(); }
  size_t getDriverAllocatedMemory() const override { return simulator::allocated_bytes(); }
  void emptyCache() const override { simulator::synchronize(); }  // only pending work holds on to freed memory

  void deviceSynchronize() const override { simulator::synchronize(); }
};

REGISTER_MPS_HOOKS(MPSHooks);

}  // namespace at
