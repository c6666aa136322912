"""PyTorch's own attention on Metal 4.0's tensor product compiles in the simulator and computes attention there.

It is read from the macOS wheel that `make apple-link` unpacks. It spells out both lane layouts, so a mistake in the
simulator's fails here even if our kernels share it.
"""

import os

import pytest
import torch
from apple_link.locations import torch_folder

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("tests the simulator itself: run it under tests/simulate", allow_module_level=True)

from simulator import harness
from simulator.torch_kernels import BATCH, HEADS, KV_HEADS, assert_is_attention, entry, header, make_problem, packed

KERNELS = torch_folder("2.16") / "include/ATen/native/mps/kernels"

pytestmark = [
    pytest.mark.mps,
    pytest.mark.skipif(not KERNELS.exists(), reason="needs the wheel of torch 2.16 that `make apple-link` unpacks"),
]

# In place of Attention.metal and c10/metal, which need far more of Metal's library than the simulator has.
PREAMBLE = """#include <metal_stdlib>
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
using namespace metal;
#define C10_METAL_HAS_MPP 1
#define C10_METAL_CONSTEXPR constant constexpr
#define IF_CONSTEXPR constexpr
#define __metal_get_thread_index_in_simdgroup(type) simulator::lane()
namespace c10::metal {
constant constexpr uint simdgroup_size = 32, max_threadgroup_size = 1024;
template <typename T> using accum_t = float;
template <typename T, uint N> using array = T[N];
using ::metal::max;
int ceil_div(int, int);  // only a kernel that is not run here calls it
}
"""


def prefill(q, k, v, mask, causal, for_m5):
    tokens, keys, dim = q.shape[2], k.shape[2], q.shape[3]
    out = torch.empty_like(q, device="mps")
    strides = [stride for tensor in (q, k, v, out) for stride in tensor.stride()[:3]]
    buffers = [
        *(q.to("mps"), k.to("mps"), v.to("mps"), out),
        packed("6ifi12q", BATCH, HEADS, dim, tokens, keys, HEADS // KV_HEADS, dim**-0.5, dim, *strides),
        packed("4q", *((0,) * 4 if mask is None else mask.stride())),
        (torch.zeros(1) if mask is None else mask).to("mps"),
        torch.empty(q.shape[:3], device="mps"),
    ]
    text = PREAMBLE + "".join(header(KERNELS / f"{name}Attention.h") for name in ("", "Prefill", "Mpp"))
    arguments = (dim, mask is not None, causal, for_m5, False)
    text += entry(text, "prefill_attention_mpp", arguments, q, mask)
    grid = {"threadgroups": (-(-tokens // 64), HEADS, BATCH), "threads": (128, 1, 1)}
    harness.launch(text, "entry", buffers, version=400, **grid)
    return out


@pytest.mark.parametrize(
    ("chip", "dtype", "dim", "causal", "mask_dtype"),
    [
        ("M5", torch.float16, 128, True, None),
        ("M5", torch.bfloat16, 64, False, torch.bool),
        ("M4", torch.float16, 64, False, torch.float32),
    ],
    ids=str,
)
def test_prefill_is_right_in_its_own_layout_alone(monkeypatch, chip, dtype, dim, causal, mask_dtype):
    monkeypatch.setenv("FM_ATTN_SIMULATED_MACOS", "26.2")
    monkeypatch.setenv("FM_ATTN_SIMULATED_CHIP", chip)
    problem = make_problem(dtype, 77, 70, dim, mask_dtype)
    assert_is_attention(prefill(*problem, causal, for_m5=chip == "M5"), *problem, causal)

    monkeypatch.setenv("FM_ATTN_SIMULATED_CHIP", "M4" if chip == "M5" else "M5")
    out = prefill(*problem, causal, for_m5=chip == "M5")
    assert out.isfinite().all()
    with pytest.raises(AssertionError):
        assert_is_attention(out, *problem, causal)
