"""`stats()`."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import counted, uniform
from torch.nn.attention import SDPBackend, sdpa_kernel

import torch_fm_attn as fa

ROWS = uniform(1, 2, 9, 16)
STARTS = torch.tensor([0, 4, 9], dtype=torch.int32)

CALLS = {
    "stock SDPA": lambda q: F.scaled_dot_product_attention(q, q, q),
    "attention": lambda q: fa.attention(q, q, q),
    "varlen_attention": lambda q: fa.varlen_attention(*[q[0].transpose(0, 1)] * 3, STARTS, STARTS, 5, 5),
    "flex_attention": lambda q: fa.flex_attention(q, q, q),
    "KVCache": lambda q: fa.KVCache(1, 2, 16)(q, q, q),
    "flash_attn": lambda q: fa.flash_attn.flash_attn_func(q, q, q),
    "flash_attn_with_kvcache": lambda q: fa.flash_attn.flash_attn_with_kvcache(q, q, q),
    "xformers": lambda q: fa.xformers.ops.memory_efficient_attention(q, q, q),
}


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_each_call_counts_once_and_only_under_activate(name, trains):
    q, before = ROWS.clone().requires_grad_(trains), fa.stats()
    CALLS[name](q)
    assert fa.stats() == before
    with counted() as calls:
        CALLS[name](q)
    assert (calls.served, calls.fallbacks) == (1, {})


def test_fallbacks_count_by_reason_and_refused_calls_do_not():
    with counted() as calls:
        for _ in range(2):
            CALLS["stock SDPA"](ROWS.double())
        with sdpa_kernel(SDPBackend.MATH):
            CALLS["stock SDPA"](ROWS)
        with pytest.raises(RuntimeError):
            F.scaled_dot_product_attention(ROWS, ROWS[..., :8], ROWS)
    assert calls.served == 0
    assert calls.fallbacks == {"the dtype is torch.float64": 2, "sdpa_kernel rules out flash attention": 1}


@pytest.mark.parametrize("name", ["stock SDPA", "flash_attn", "xformers"])
def test_a_compiled_call_counts_when_traced_and_compiles_once(name):
    with fa.activate(), torch._dynamo.config.patch(error_on_recompile=True):
        compiled, before = torch.compile(CALLS[name], backend="aot_eager", fullgraph=True), fa.stats().served
        compiled(ROWS)
        traced = fa.stats().served
        CALLS[name](ROWS)
        compiled(ROWS)
        assert before < traced == fa.stats().served - 1


def test_threads_lose_no_count():
    with counted() as calls, ThreadPoolExecutor(4) as pool:
        list(pool.map(CALLS["attention"], [ROWS] * 200))
    assert calls.served == 200


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_process_starts_from_zero():
    with fa.activate():
        CALLS["attention"](ROWS)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply(fa.stats) == fa.Stats(0, {})


def test_the_summary():
    assert str(fa.Stats(1, {"a": 1, "b": 2})).splitlines() == [
        "torch_fm_attn: served 1 attention call, and 3 went to stock PyTorch",
        "  2 because b",
        "  1 because a",
    ]
    assert "--use-pytorch-cross-attention" in str(fa.Stats(0, {}))
