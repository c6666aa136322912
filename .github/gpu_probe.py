"""Fails unless the GPU can multiply SIMD-group matrices.

A hosted runner's virtual GPU may pass `is_available()` and yet fail to allocate, or run a kernel to no effect. This
uses nothing from the project, so a fault of ours is never taken for a weak GPU.
"""

import torch

SOURCE = """
#include <metal_stdlib>
using namespace metal;

kernel void square_block(device float* elements [[buffer(0)]]) {
  simdgroup_matrix<float, 8, 8> block, product;
  simdgroup_load(block, elements, 8);
  simdgroup_multiply(product, block, block);
  simdgroup_store(product, elements, 8);
}
"""

matrix = torch.arange(64.0).view(8, 8)
elements = matrix.to("mps")
torch.mps.compile_shader(SOURCE).square_block(elements, threads=32, group_size=32)
torch.testing.assert_close(elements.cpu(), matrix @ matrix)
