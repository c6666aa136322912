"""`torch.nn.attention.varlen` under `activate()`."""

import inspect

import pytest
import torch
from support import assert_accurate, backend_for, counted, guarded, make_inputs, same_bits, uniform
from support.gradients import check_packed_gradients
from support.packing import batched, packed_inputs, starts_of
from support.paging import ints, paged
from torch.nn.attention import varlen

import torch_fm_attn as fa

TAKES = inspect.signature(varlen.varlen_attn).parameters
GQA = {"enable_gqa": True} if "enable_gqa" in TAKES else {}
QUERIES, KEYS = [3, 11, 0, 7], [9, 12, 2, 4]  # under a causal mask, the last has queries that see no key


def needs(name):
    return pytest.mark.skipif(name not in TAKES, reason=f"this PyTorch's varlen_attn has no {name}")


def lengths(device):
    return starts_of(QUERIES).to(device), starts_of(KEYS).to(device), max(QUERIES), max(KEYS)


@pytest.mark.parametrize("options", [{}, {"window_size": (-1, 0)}, {"window_size": (3, 1), "scale": 0.3}], ids=str)
def test_results_and_gradients(device, options):
    """Stock has a kernel on NVIDIA, so ours needs `strict` there."""
    q, k, v = packed_inputs((4, 2, 64), QUERIES, KEYS, dtype=torch.float16, peaked=True)

    def call(q, k, v, **options):
        out, lse = varlen.varlen_attn(q, k, v, *lengths(device), return_aux=varlen.AuxRequest(True), **GQA, **options)
        assert not (lse == -torch.inf).any()
        return out, lse.detach().where(lse != torch.inf, -torch.inf)

    with counted(strict=device == "cuda") as calls:
        upstream = uniform(*q.shape, dtype=q.dtype), None
        check_packed_gradients(device, q, k, v, QUERIES, KEYS, upstream, call, **options)
    assert calls.served == 1


def test_the_backward_may_come_after_the_block_and_a_forward_may_not():
    q, k, v = (rows.requires_grad_() for rows in packed_inputs((2, 2, 16), QUERIES, KEYS))
    with fa.activate():
        out = varlen.varlen_attn(q, k, v, *lengths("cpu"))
    expected = torch.autograd.grad(fa.varlen_attention(q, k, v, *lengths("cpu")).sum(), (q, k, v))
    torch.testing.assert_close(torch.autograd.grad(out.sum(), (q, k, v)), expected)
    with pytest.raises(NotImplementedError, match="_flash_attention_forward"):
        varlen.varlen_attn(q, k, v, *lengths("cpu"))


def test_autocast_leaves_it_alone_as_on_nvidia():
    q, k, v = (rows.requires_grad_() for rows in packed_inputs((2, 2, 16), QUERIES, KEYS))
    with fa.activate(), torch.autocast("cpu"):
        out = varlen.varlen_attn(q, k, v, *lengths("cpu"))
    out.sum().backward()
    assert same_bits(out, fa.varlen_attention(q, k, v, *lengths("cpu"))) and q.grad.isfinite().all()


def test_compiled_with_heads_outermost(device):
    def run(attend):
        leaves = [rows.detach().requires_grad_() for rows in inputs]
        out = attend(*leaves, *lengths(device), window_size=(-1, 0))
        return out.detach(), *torch.autograd.grad(out.sum(), leaves)

    inputs = [
        uniform(2, sum(counts), 64, dtype=torch.float16).to(device).transpose(0, 1) for counts in (QUERIES, KEYS, KEYS)
    ]
    with fa.activate(strict=True):
        compiled = torch.compile(varlen.varlen_attn, backend=backend_for(device), fullgraph=True)
        assert all(map(same_bits, run(compiled), run(varlen.varlen_attn)))


@needs("block_table")
def test_pages_and_a_given_output(device):
    queries, keys = [2, 19], [40, 21]
    q, (_, k, v) = 24 * uniform(21, 4, 64), make_inputs((4, 2, 64), 0, 40)
    *pools, table = paged(k, v, keys, 16)
    out = torch.empty_like(q, device=device)
    with fa.activate(strict=True):
        varlen.varlen_attn_out(
            *(out, q.to(device), *(guarded(pool.transpose(1, 2), device) for pool in pools)),
            *(starts_of(queries).to(device), None, 19, 40),
            **GQA | {"window_size": (-1, 0), "seqused_k": ints(keys, device), "block_table": table.to(device)},
        )
    for row, (own_out, own_q) in enumerate(zip(out.split(queries), q.split(queries), strict=True)):
        assert_accurate(batched(own_out), batched(own_q), k[row, None], v[row, None], causal=True, kv_len=keys[row])


@needs("seqused_k")
def test_used_keys_and_a_refused_option():
    rows, used = packed_inputs((2, 2, 16), QUERIES, KEYS), ints([5, 12, 0, 1])
    with fa.activate():
        out = varlen.varlen_attn(*rows, *lengths("cpu"), seqused_k=used)
        with pytest.raises(NotImplementedError, match="num_splits is given"):
            varlen.varlen_attn(*rows, *lengths("cpu"), num_splits=1)
    assert same_bits(out, fa.varlen_attention(*rows, *lengths("cpu"), kv_len=used))
