"""Cases that need gigabytes or many repeats, and so a real NVIDIA GPU."""

import pytest
import torch
from support import assert_accurate, make_inputs, on_device, same_bits

import torch_fm_attn as fa
from torch_fm_attn._selftest.cases import CASES


def peak_extra_bytes(call):
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = call()
    return result, torch.cuda.max_memory_allocated() - before


def test_a_mask_of_more_than_2_31_entries(cuda):
    tokens = 46341
    q, k, v = (x.to(cuda) for x in make_inputs((1, 1, 64), tokens, tokens, batch=1, dtype=torch.float16, peaked=True))
    mask = torch.zeros(tokens, tokens, dtype=torch.bool, device=cuda)
    mask[-40:] = torch.rand(40, tokens) < 0.5
    out, extra = peak_extra_bytes(lambda: fa.attention(q, k, v, mask=mask))
    assert_accurate(out[:, :, -41:], q[:, :, -41:], k, v, mask=mask[-41:])
    assert extra < 2 * q.nbytes


def test_scores_are_never_materialised(cuda):
    q, k, v = (x.to(cuda) for x in make_inputs((1, 1, 64), 65537, 65537, batch=1, dtype=torch.float16, peaked=True))
    out, extra = peak_extra_bytes(lambda: fa.attention(q, k, v, causal=True))
    for end in (9, 40000, 65537):
        assert_accurate(out[:, :, end - 9 : end], q[:, :, end - 9 : end], k, v, causal=True, kv_len=end)
    assert extra < 2 * q.nbytes


def test_training_at_32768_tokens_takes_less_than_twice_its_tensors(cuda):
    q, k, v = (
        x.to(cuda).requires_grad_() for x in make_inputs((8, 2, 128), 32768, 32768, batch=1, dtype=torch.float16)
    )
    grad_out = torch.ones_like(q)
    gradients, extra = peak_extra_bytes(
        lambda: torch.autograd.grad(fa.attention(q, k, v, causal=True, dropout_p=0.1), (q, k, v), grad_out)
    )
    given = sum(rows.nbytes for rows in (q, k, v, grad_out))
    assert given + extra < 2 * (2 * given)
    assert all(gradient.isfinite().all() for gradient in gradients)


def test_an_append_to_a_far_batch_row_changes_only_its_slot(cuda):
    storage = torch.zeros(2**31 + 2**12, dtype=torch.float16, device=cuda)
    k, v = (storage.as_strided((3, 1, 8, 64), (2**30, 512, 64, 1), start) for start in (0, 512))
    ones = torch.ones(3, 1, 1, 64, dtype=torch.float16, device=cuda)
    torch.ops.fm_attn.cache_append(ones, ones, k, v, 0, torch.tensor([-1, -1, 5], device=cuda))
    assert k[2, 0, 5].all() and v[2, 0, 5].all()
    assert sum(part.count_nonzero().item() for part in storage.split(2**27)) == 128


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_250_repeats_give_the_same_bits(cuda, case, dtype):
    inputs = [x.to(cuda) for x in make_inputs(case.heads, case.tokens, case.keys, dtype=dtype, peaked=True)]
    options = on_device(case.options, cuda)
    outs = torch.stack([case.run(*inputs, causal=True, **options) for _ in range(250)])
    assert same_bits(outs, outs[:1].expand_as(outs))


@pytest.mark.parametrize(("tokens", "masked"), [(1, False), (1, True), (16, True), (1024, False), (1024, True)])
def test_250_repeats_that_fill_the_gpu_give_the_same_bits(cuda, tokens, masked):
    keys = 1024 if tokens == 1024 else 16384
    q, k, v = (x.to(cuda) for x in make_inputs((32, 8, 128), tokens, keys, batch=1, dtype=torch.float16, peaked=True))
    mask = (torch.rand(keys // 64) < 0.5).repeat_interleave(64).roll(9).to(cuda) if masked else None
    first = fa.attention(q, k, v, causal=True, mask=mask).view(torch.int16)
    differing = sum(
        (fa.attention(q, k, v, causal=True, mask=mask).view(torch.int16) != first).sum() for _ in range(250)
    )
    assert differing.item() == 0
