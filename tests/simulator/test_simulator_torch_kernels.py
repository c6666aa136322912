"""PyTorch's own Metal attention kernels, which ship to Macs, compile in the simulator and compute attention there.

They are read from the installed headers. A wrong lane layout, collective or check in the simulator fails here even
if our kernels share the mistake.
"""

import os
from pathlib import Path

import pytest
import torch

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("tests the simulator itself: run it under tests/simulate", allow_module_level=True)

from simulator import harness
from simulator.torch_kernels import BATCH, HEADS, KV_HEADS, assert_is_attention, entry, header, make_problem, packed

pytestmark = [
    pytest.mark.mps,
    pytest.mark.skipif(
        not torch.__version__.startswith("2.13."), reason="it binds the arguments of torch 2.13's kernels"
    ),
]

INCLUDE = Path(torch.__file__).parent / "include"

# In place of Attention.metal, which includes the headers and is not installed.
PREAMBLE = """#include <metal_stdlib>
using namespace metal;
namespace metal { template <typename T, size_t N> struct array; }
namespace c10 { namespace metal { template <typename T> using accum_t = float; } }
"""


def launch(file, kernel, template_arguments, buffers, mask=None, **grid):
    text = PREAMBLE + header(INCLUDE / "c10/metal/common.h") + header(INCLUDE / "ATen/native/mps/kernels" / file)
    harness.launch(text + entry(text, kernel, template_arguments, buffers[0], mask), "entry", buffers, **grid)


def decode_arguments(q, k, v, mask):
    def strides(axis):
        return [tensor.stride(axis) for tensor in (q, k, v)]

    return [
        packed("I", HEADS // KV_HEADS),
        packed("I", k.shape[2]),
        packed("4I", *strides(1), 0),
        packed("4I", *strides(2), 0),
        packed("f", q.shape[3] ** -0.5),
        (torch.zeros(1) if mask is None else mask).to("mps"),
        packed("4I", *((0,) * 4 if mask is None else reversed(mask.stride()))),
        packed("4I", *strides(0), HEADS),
    ]


@pytest.mark.parametrize(
    ("dtype", "dim", "mask_dtype"), [(torch.float32, 64, None), (torch.bfloat16, 96, torch.bool)], ids=str
)
def test_one_pass_decode(dtype, dim, mask_dtype):
    q, k, v, mask = make_problem(dtype, 2, 77, dim, mask_dtype)
    out = torch.empty_like(q, device="mps")
    buffers = [q.to("mps"), k.to("mps"), v.to("mps"), out, *decode_arguments(q, k, v, mask)]
    grid = {"threadgroups": (BATCH * HEADS, 2, 1), "threads": (1024, 1, 1)}
    launch("DecodeAttention.h", "sdpa_vector", (dim, dim, False, mask is not None), buffers, mask, **grid)
    assert_is_attention(out, q, k, v, mask, causal=False)


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 64), (torch.float16, 128)])
def test_two_pass_decode(dtype, dim):
    q, k, v, _ = make_problem(dtype, 1, 301, dim, None)
    rows, blocks = BATCH * HEADS, 32
    partials = torch.empty(rows, blocks, dim, dtype=dtype, device="mps")
    states = [partials, *(torch.empty(rows, blocks, device="mps") for _ in range(2))]
    buffers = [q.to("mps"), k.to("mps"), v.to("mps"), *states, *decode_arguments(q, k, v, None)]
    grid = {"threadgroups": (rows, 1, blocks), "threads": (256, 1, 1)}
    launch("DecodeAttention.h", "sdpa_vector_2pass_1", (dim,), buffers, **grid)
    out = torch.empty_like(q, device="mps")
    grid = {"threadgroups": (rows, 1, 1), "threads": (1024, 1, 1)}
    launch("DecodeAttention.h", "sdpa_vector_2pass_2", (dim,), [*states, out], **grid)
    assert_is_attention(out, q, k, v, None, causal=False)


def prefill(q, k, v, mask, causal, tile_keys):
    tokens, keys, dim = q.shape[2], k.shape[2], q.shape[3]
    out = torch.empty_like(q, device="mps")
    strides = [stride for tensor in (q, k, v, out) for stride in tensor.stride()[:3]]
    buffers = [
        *(q.to("mps"), k.to("mps"), v.to("mps"), out),
        packed("6i2f12i", BATCH, HEADS, dim, tokens, keys, HEADS // KV_HEADS, dim**-0.5, 1.0, *strides),
        packed("4i", *((0,) * 4 if mask is None else mask.stride())),
        (torch.zeros(1) if mask is None else mask).to("mps"),
    ]
    grid = {"threadgroups": (-(-tokens // 32), HEADS, BATCH), "threads": (32, 4, 1)}
    tiles = (32, tile_keys, dim, 4, 1, mask is not None, causal)
    launch("PrefillAttention.h", "prefill_attention", tiles, buffers, mask, **grid)
    return out


@pytest.mark.parametrize(
    ("dtype", "dim", "tile_keys", "causal", "mask_dtype"),
    [
        (torch.float32, 64, 32, True, None),
        (torch.float16, 128, 16, False, torch.float16),
        (torch.bfloat16, 80, 32, False, torch.bool),
    ],
    ids=str,
)
def test_prefill(dtype, dim, tile_keys, causal, mask_dtype):
    problem = make_problem(dtype, 45, 70, dim, mask_dtype)
    assert_is_attention(prefill(*problem, causal, tile_keys), *problem, causal)


def test_prefill_depends_on_the_lane_layout(monkeypatch):
    monkeypatch.setenv("FM_ATTN_SIMULATED_MATRIX_LAYOUT", "other")
    problem = make_problem(torch.float32, 45, 70, 64, None)
    out = prefill(*problem, True, 32)
    with pytest.raises(AssertionError):
        assert_is_attention(out, *problem, True)
