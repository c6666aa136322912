#include "host/runtime/gpu.h"

namespace fm {
namespace {

std::array<Gpu*, c10::COMPILE_TIME_MAX_DEVICE_TYPES> back_ends = {};

}  // namespace

bool register_gpu(at::DeviceType type, Gpu* gpu) {
  back_ends[size_t(type)] = gpu;
  return true;
}

Gpu& gpu_for(at::Device device) {
  Gpu* gpu = back_ends[size_t(device.type())];
  TORCH_CHECK_VALUE(gpu, "fm_attn: this build has no back end for ", device, " tensors");
  return *gpu;
}

}  // namespace fm
