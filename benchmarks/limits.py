"""A device's measured limits, and the memory that a call takes."""

import functools
import itertools
import statistics
from collections.abc import Callable, Iterator

import torch

import torch_fm_attn as fa
from torch_fm_attn._tuner.timing import seconds

from .results import Figure, Row


@functools.cache
def bandwidth(device: str) -> float:
    """Bytes read and written per microsecond in a large copy, timed eagerly: a CUDA graph's copy node is slower."""
    source = torch.randn((4 << 30 if device == "cuda" else 256 << 20) // 4, device=device)
    target = source.clone()
    copy_time = statistics.median(seconds(device, lambda: target.copy_(source), 4) for _ in range(9))
    return 2 * source.nbytes / (1e6 * copy_time)


@functools.cache
def matrix_rate(device: str, dtype: torch.dtype) -> float:
    """Operations per microsecond in a large matrix product."""
    if device == "cpu":  # we multiply in float32 there, and PyTorch's 16-bit product can be a hundred times slower
        dtype = torch.float32
    size = {"cuda": 8192, "mps": 4096, "cpu": 1024}[device]
    left, right = torch.randn(2, size, size, dtype=dtype, device=device)
    return 2 * size**3 / (1e6 * statistics.median(seconds(device, lambda: left @ right, 2) for _ in range(7)))


def has_peak(device: str) -> bool:
    return device != "mps" or torch.__version__ >= "2.13"  # which compares as a version


def peak_bytes(device: str, run: Callable[[], object]) -> float:
    """Beyond what was allocated before, or NaN where PyTorch keeps no peak."""
    if not has_peak(device):
        run()
        return torch.nan
    if device != "cpu":
        torch.accelerator.synchronize()  # pending work holds on to freed memory
        torch.accelerator.reset_peak_memory_stats()
        before = torch.accelerator.memory_allocated()
        run()
        return torch.accelerator.max_memory_allocated() - before
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        run()
    changes = [event for event in profile.kineto_results.events() if event.name() == "[memory]"]
    return max(itertools.accumulate(event.nbytes() for event in sorted(changes, key=lambda event: event.start_ns())))


def training_peak(device: str) -> Iterator[Row]:
    heads, kv_heads, dim = (32, 8, 128) if device == "cuda" else (2, 1, 64)
    q, k, v, grad_out = (
        torch.randn(1, count, 32768, dim, dtype=torch.bfloat16, device=device).requires_grad_()
        for count in (heads, kv_heads, kv_heads, heads)
    )
    with torch.enable_grad():
        peak = peak_bytes(device, lambda: torch.autograd.grad(fa.attention(q, k, v, causal=True), (q, k, v), grad_out))
    given = sum(tensor.nbytes for tensor in (q, k, v, grad_out))
    yield Row(
        "32768 tokens", [Figure("over its inputs, outputs and gradients", (given + peak) / (2 * given), at_most=2)]
    )
