"""Every kernel on tensors with no spare memory around them, so that a sanitizer sees any access outside.

The simulator checks these as they run, and `tests/sanitize` runs them under compute-sanitizer.
"""

import pytest
import torch
from support import DTYPES, assert_accurate, make_inputs, on_device

import torch_fm_attn as fa
from torch_fm_attn._check_cases import CASES
from torch_fm_attn._tuning import tuned

HOSTILE = [-(2**63), -(2**31), -1, 34, 2**24 + 1, 2**31 - 1, 2**32 + 5, 2**63 - 1]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_kernel_family(gpu, case, dtype):
    inputs = make_inputs(case.heads, case.tokens, case.keys, dtype=dtype, peaked=True)
    out = case.run(*(tensor.to(gpu) for tensor in inputs), causal=True, **on_device(case.options, gpu))
    assert_accurate(out, *inputs, causal=True, **case.options)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("tokens", [1, 9])
def test_hostile_lengths(gpu, tokens, splits):
    q, k, v = (x.to(gpu) for x in make_inputs((9, 3, 64), tokens, 33, batch=len(HOSTILE), dtype=torch.float16))
    lengths = torch.tensor(HOSTILE).to(gpu)
    with tuned(splits=splits):
        assert fa.attention(q, k, v, causal=True, kv_len=lengths).isnan().all()
        started = fa.attention(q, k, v, causal=True, kv_start=lengths).cpu()
    assert started[:3].isnan().all()
    assert not started[3:].any()


def test_hostile_positions(gpu):
    _, k_new, v_new = (x.to(gpu) for x in make_inputs((3, 3, 64), 1, 5, batch=len(HOSTILE)))
    k_cache, v_cache = (torch.zeros(len(HOSTILE), 3, 33, 64).to(gpu) for _ in range(2))
    torch.ops.fm_attn.cache_append(k_new, v_new, k_cache, v_cache, torch.tensor(HOSTILE).to(gpu))
    assert not k_cache.cpu().any()
    assert not v_cache.cpu().any()
