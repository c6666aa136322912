"""Inputs surrounded by NaN, and the accuracy bounds of docs/accuracy.md."""

import collections
import contextlib
import math
import os
import types
from pathlib import Path

import pytest
import torch

import torch_fm_attn as fa
from torch_fm_attn._dispatch.options import draw_seed
from torch_fm_attn._selftest.accuracy import FLOAT32_EPS, Expected

ROOT = Path(__file__).parents[2]
SIMULATED = os.environ.get("FM_ATTN_SIMULATED") == "1"
DTYPES = [torch.float32, torch.float16, torch.bfloat16]
GUARD = 512  # elements on each side


def long_case(*values):
    return pytest.param(*values, marks=pytest.mark.long)


def long_if_simulated(*values):
    return pytest.param(*values, marks=pytest.mark.long_if_simulated)


# In the simulator, `make test` takes float16 alone. test_bounds.py still runs each kernel there in all three.
MOSTLY_FLOAT16 = [torch.float16, *map(long_if_simulated, (torch.float32, torch.bfloat16))]

needs_jit_trace = pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this PyTorch has removed torch.jit.trace")


def uniform(*shape, dtype=torch.float32):
    return (torch.rand(shape) * 2 - 1).to(dtype)


def make_inputs(heads, tokens, keys, *, batch=2, dtype=torch.float32, value_dim=None, peaked=False):
    """q, k and v on the CPU. `heads` is (H, Hkv, D). Peaked scores let a few keys decide each row."""
    query_heads, kv_heads, dim = heads
    q = (uniform(batch, query_heads, tokens, dim) * (24 if peaked else 1)).to(dtype)
    k = uniform(batch, kv_heads, keys, dim, dtype=dtype)
    return q, k, uniform(batch, kv_heads, keys, value_dim or dim, dtype=dtype)


def guarded(tensor, device, offset=0):
    """A dense copy on `device`, in the middle of a buffer of NaN."""
    start = GUARD + offset
    buffer = torch.full((start + tensor.numel() + GUARD,), math.nan, dtype=tensor.dtype)
    buffer[start : start + tensor.numel()] = tensor.flatten()
    return buffer.to(device)[start : start + tensor.numel()].view(tensor.shape)


def poisoned(device, *shape, dtype=torch.float32, offset=0):
    return guarded(torch.full(shape, math.nan, dtype=dtype), device, offset)


def assert_guards_intact(tensor):
    buffer = tensor._base.cpu()
    assert buffer[:GUARD].isnan().all()
    assert buffer[-GUARD:].isnan().all()


def same_bits(a, b):
    bits = {2: torch.int16, 4: torch.int32}[a.element_size()]
    return a.dtype == b.dtype and torch.equal(a.cpu().contiguous().view(bits), b.cpu().contiguous().view(bits))


def assert_accurate(out, q, k, v, lse=None, **options):
    """Holds `out`, and `lse` if given, to the float64 definition."""
    expected = Expected(q, k, v, **options)
    assert (out.shape, out.dtype) == (expected.out.shape, q.dtype)
    assert expected.error_of(out) <= expected.bound
    if lse is not None:
        assert lse.dtype == torch.float32
        torch.testing.assert_close(
            lse.detach().cpu().double(), expected.lse, rtol=4 * FLOAT32_EPS, atol=4 * expected.rounding
        )


def on_device(options, device, guard=False):
    def moved(value):
        if not isinstance(value, torch.Tensor) or value.device.type == device:
            return value
        return guarded(value, device) if guard and value.is_floating_point() else value.to(device)

    return {name: moved(value) for name, value in options.items()}


def next_seed(device):
    """The seed that the next call with dropout on `device` will draw, unless something else draws first."""
    state = torch.randint(1 << 62, ()).item()
    torch.manual_seed(state)
    seed = draw_seed(torch.device(device)).item()
    torch.manual_seed(state)
    return seed


def attend(device, q, k, v, **options):
    """Calls `attention` with guarded copies of CPU tensors."""
    return fa.attention(*(guarded(tensor, device) for tensor in (q, k, v)), **on_device(options, device, guard=True))


def check_attention(device, q, k, v, **options):
    out, lse = attend(device, q, k, v, return_lse=True, **options)
    assert_accurate(out, q, k, v, lse, **options)
    return out.cpu()


def means(device, tokens, values, dtype=torch.float32, **options):
    """With q and K zero, attention is the mean of the visible values. Gives it for each token."""
    v = torch.tensor(values, dtype=dtype).view(1, 1, -1, 1).expand(2, 3, -1, 64)
    out = attend(device, torch.zeros(2, 9, tokens, 64, dtype=dtype), torch.zeros_like(v), v, **options).cpu()
    assert (out == out[:1, :1, :, :1]).all()
    return pytest.approx(out[0, 0, :, 0].tolist(), rel=1e-6)


def kernels(q, k, v, **options):
    return [launch.kernel for launch in fa.explain(q, k, v, **options).launches]


@contextlib.contextmanager
def counted(**settings):
    """`activate()` for a block. Afterwards, what it gave has the block's own `served` and `fallbacks`."""
    before, block = fa.stats(), types.SimpleNamespace()
    with fa.activate(**settings):
        yield block
    block.served = fa.stats().served - before.served
    block.fallbacks = dict(collections.Counter(fa.stats().fallbacks) - collections.Counter(before.fallbacks))


def backend_for(device):
    """In the simulator, each kernel that Inductor writes takes a second to compile, so `make test` does without."""
    return "aot_eager" if device == "mps" and SIMULATED and not os.environ.get("FM_ATTN_TEST_INDUCTOR") else "inductor"
