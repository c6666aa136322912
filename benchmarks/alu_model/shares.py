"""The model's workloads and targets. It is run within the modeled copy."""

import sys
from functools import partial

import torch

import torch_fm_attn as fa
from torch_fm_attn._extension.tuning import tuned
from torch_fm_attn._tuner.timing import Call, microseconds

from ..results import Figure

# The tiles of every kernel then fill an H100's 132 cores in whole waves.
HEADS, QUERIES, KEYS = 33, 3072, 3072

# The backward counts the five products that it needs, and not the seven that it does.
PRODUCTS = {"forward": 2, "backward": 5}

# In percent of the peak.
TARGETS = {
    ("forward", torch.float16, 64): 77,
    ("forward", torch.float16, 128): 77,
    ("forward", torch.float16, 256): 70,
    ("forward", torch.float32, 128): 60,
    ("forward", torch.float32, 256): 50,
    ("backward", torch.float16, 64): 48,
    ("backward", torch.float16, 128): 48,
    ("backward", torch.float16, 256): 40,
    ("backward", torch.float32, 128): 38,
    ("backward", torch.float32, 256): 30,
}

_CHAINS, _LINKS = 8, 16384
_PEAK_KERNEL = f"""
extern "C" __global__ void multiply_add(float* values) {{
  float sums[{_CHAINS}];
  for (int chain = 0; chain < {_CHAINS}; ++chain) sums[chain] = values[chain];
  const float left = values[threadIdx.x], right = values[threadIdx.x + 1];
  #pragma unroll 64
  for (int link = 0; link < {_LINKS}; ++link) {{
    for (float& sum : sums) sum = fmaf(left, right, sum);
  }}
  for (const float sum : sums) if (sum != 0) values[0] = sum;
}}
"""


def _microseconds(call: Call) -> float:
    return microseconds("cuda", {"call": [call]}, rounds=5, eager=True)["call"]


def peak_rate() -> float:
    """Multiply-adds a microsecond, in float32."""
    groups, threads = 8 * torch.cuda.get_device_properties().multi_processor_count, 256
    kernel = torch.cuda._compile_kernel(_PEAK_KERNEL, "multiply_add")
    values = torch.zeros(threads + 1, device="cuda")
    time = _microseconds(partial(kernel, grid=(groups, 1, 1), block=(threads, 1, 1), args=[values]))
    return groups * threads * _CHAINS * _LINKS / time


def call_of(direction: str, dtype: torch.dtype, head_size: int) -> Call:
    """Zeros keep the meaningless products finite, and so the kernels on their usual paths."""
    q, k, v = (
        torch.zeros(1, HEADS, tokens, head_size, dtype=dtype, device="cuda", requires_grad=direction == "backward")
        for tokens in (QUERIES, KEYS, KEYS)
    )
    if direction == "forward":
        return partial(fa.attention, q, k, v)
    out = fa.attention(q, k, v)
    return partial(torch.autograd.grad, out, (q, k, v), torch.zeros_like(out), retain_graph=True)


def share_of(direction: str, dtype: torch.dtype, head_size: int, peak: float) -> float:
    with tuned("apple", splits=1):
        time = _microseconds(call_of(direction, dtype, head_size))
    return 100 * PRODUCTS[direction] * HEADS * QUERIES * KEYS * head_size / time / peak


def main() -> int:
    peak = peak_rate()
    print(f"A model of Apple's kernels, on {torch.cuda.get_device_name()}, whose ALUs reach {2e-6 * peak:.1f} TFLOPS")
    misses = 0
    for (direction, dtype, head_size), target in TARGETS.items():
        figure = Figure("% of the peak:", share_of(direction, dtype, head_size, peak), at_least=target)
        print(f"{direction:8} {dtype!s:13} D={head_size:<3}  {figure}", flush=True)
        misses += not figure.is_met
    return 1 if misses else 0


if __name__ == "__main__":
    sys.exit(main())
