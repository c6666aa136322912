"""Faults that compute-sanitizer must find before `tests/sanitize` trusts it."""

import sys

import torch

import torch_fm_attn as fa

# It has our kernels' name, since the sanitizer looks at no others.
RACING_KERNEL = """
extern "C" __global__ void entry(float* out) {
  extern __shared__ float shared[];
  shared[threadIdx.x] = threadIdx.x;
  out[threadIdx.x] = shared[63 - threadIdx.x];
}
"""


def overrun():
    """The keys claim one row more than their memory holds."""
    q, k, v = (torch.ones(1, 1, tokens, 64, device="cuda") for tokens in (1, 33, 33))
    k.untyped_storage().resize_(k[:, :, :32].nbytes)
    fa.attention(q, k, v)


def race():
    kernel = torch.cuda._compile_kernel(RACING_KERNEL, "entry")
    kernel(block=(64, 1, 1), args=[torch.empty(64, device="cuda")], shared_mem=256)


if __name__ == "__main__":
    {"overrun": overrun, "race": race}[sys.argv[1]]()
    torch.cuda.synchronize()
