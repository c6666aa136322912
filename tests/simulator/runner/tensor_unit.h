// The product behind matmul2d::run, and which lane holds which element of it.
#pragma once

#include <span>

#include "runner/kernel_abi.h"

namespace simulator {

// Apple leaves the layout open. These are the two that PyTorch's attention relies on: an M5's, and that of M1 to M4.
TensorIndex tensor_index(Operand operand, unsigned lane, unsigned slot, bool m5_layout);

// Adds left x right to the destination of every lane.
void multiply_tensors(std::span<const TensorShare* const, kSimdWidth> lanes, bool m5_layout);

}  // namespace simulator
