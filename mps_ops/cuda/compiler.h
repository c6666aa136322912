// Compiles a variant's Metal source for an NVIDIA GPU, with NVRTC. It needs no GPU.
#pragma once

#include "host/plan/variant.h"

namespace fm::cuda {

// The machine code, from the disk cache if it is there. `architecture` is 90 for compute capability 9.0.
std::string cubin_for(const Variant& variant, int architecture);

}  // namespace fm::cuda
