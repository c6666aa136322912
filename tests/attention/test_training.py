"""The backward under torch.compile, checkpointing, autocast and torch.func, and the memory that it takes."""

import subprocess
import sys

import pytest
import torch
from support import ROOT, backend_for, make_inputs, same_bits, uniform
from support.gradients import check_gradients, check_packed_gradients, with_lse
from support.packing import packed_inputs
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils.checkpoint import checkpoint

import torch_fm_attn as fa

HEADS = (6, 2, 64)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.long_if_simulated
def test_one_compiled_graph_trains_at_every_size(device):
    counter = CompileCounterWithBackend(backend_for(device))
    compiled = torch.compile(with_lse, backend=counter, fullgraph=True, dynamic=True)
    for tokens, keys in ((5, 20), (7, 33), (12, 40)):
        options = {"mask": uniform(tokens, keys), "sinks": uniform(6), "causal": True, "kv_len": keys - 2}
        q, k, v = (rows.to(device) for rows in make_inputs(HEADS, tokens, keys, batch=3, peaked=True))
        by_token = q.transpose(1, 2).contiguous().transpose(1, 2)
        check_gradients(device, by_token, k, v, call=compiled, **options)
    assert counter.frame_count == 1


@pytest.mark.long_if_simulated
def test_compiled_packed_training(device, monkeypatch):
    compiled = torch.compile(fa.varlen_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    monkeypatch.setattr(fa, "varlen_attention", compiled)
    for counts in ([3, 9], [8, 2, 5]):
        inputs = packed_inputs(HEADS, counts, counts, peaked=True)
        check_packed_gradients(device, *inputs, counts, counts, causal=True, sinks=uniform(6), dropout_p=0.3)


def drop_twice(v):
    zeros = torch.zeros_like(v)
    return torch.stack([fa.attention(zeros, zeros, v, dropout_p=0.5) for _ in range(2)])


WRAPPERS = {
    "plain": drop_twice,
    "checkpoint": lambda v: checkpoint(drop_twice, v, use_reentrant=False),
    "reentrant checkpoint": lambda v: checkpoint(drop_twice, v, use_reentrant=True),
}


@pytest.mark.parametrize(
    ("wrapper", "compiled"),
    [("checkpoint", False), ("reentrant checkpoint", False), ("plain", True), ("checkpoint", True)],
)
def test_dropout_is_fresh_on_each_call_and_the_same_in_its_backward(device, wrapper, compiled):
    """With one-hot values the output is the matrix of weights, whose transpose the backward must apply."""
    run = WRAPPERS[wrapper]
    run = torch.compile(run, backend=backend_for(device), fullgraph=True) if compiled else run
    patterns = []
    for _ in range(2):
        v, grad_out = torch.eye(64).repeat(2, 1, 1, 1).to(device).requires_grad_(), uniform(2, 2, 1, 64, 64)
        weights = run(v)
        torch.rand(3, device=device)
        weights.backward(grad_out.to(device))
        torch.testing.assert_close(v.grad.cpu(), (weights.detach().cpu().mT @ grad_out).sum(dim=0))
        patterns += list(weights.detach().cpu() > 0)
    agreement = [(a == b).float().mean().item() for nth, a in enumerate(patterns) for b in patterns[:nth]]
    assert agreement == pytest.approx([0.5] * 6, abs=0.05)


@pytest.mark.long_if_simulated
def test_autocast_returns_gradients_in_the_inputs_dtypes(device):
    inputs = [rows.to(device).requires_grad_() for rows in (*make_inputs(HEADS, 9, 20), uniform(6))]
    with torch.autocast(device, dtype=torch.float16):
        out = fa.attention(*inputs[:3], sinks=inputs[3])
    by_hand = fa.attention(*(rows.half() for rows in inputs[:3]), sinks=inputs[3])
    assert all(map(same_bits, *(torch.autograd.grad(result.sum(), inputs) for result in (out, by_hand))))


def test_vmap_loops_and_keeps_the_gradients():
    q, k, v = make_inputs(HEADS, 3, 5, peaked=True)
    q.requires_grad_()
    mapped = torch.vmap(fa.attention)(q[:, None], k[:, None], v[:, None])
    torch.testing.assert_close(*(torch.autograd.grad(out.sum(), q) for out in (mapped, fa.attention(q, k, v))))


@pytest.mark.parametrize("inner", [lambda function: function, torch.vmap], ids=["plain", "vmap"])
def test_func_grad_is_refused_by_name(inner):
    q = uniform(2, 1, 1, 3, 8)
    with pytest.raises(NotImplementedError, match=r"torch\.func's grad"):
        torch.func.grad(lambda q: inner(lambda x: fa.attention(*[x.view(-1, 1, 3, 8)] * 3))(q).sum())(q)


def test_slopes_that_require_a_gradient_are_refused():
    q, slopes = uniform(1, 2, 3, 8), torch.ones(2, requires_grad=True)
    with pytest.raises(ValueError, match="slopes are constants"):
        fa.attention(q, q, q, alibi_slopes=slopes)
    with pytest.raises(ValueError, match="slopes are constants"):
        torch.ops.fm_attn.attention(q, q, q, alibi_slopes=slopes)[0].sum().backward()


MEASURE_MEMORY = """
import resource, sys, torch, torch_fm_attn as fa

def peak_after(tokens):
    q, bias = torch.randn(1, 1, tokens, 8, requires_grad=True), torch.zeros(tokens)
    fa.attention(q, q, q, causal=True, mask=bias, dropout_p=0.1).sum().backward()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)

print(-peak_after(512) + peak_after(16384))
"""


def test_the_cpu_holds_no_matrix_of_scores():
    """Even one byte for each would be 256 MiB. A process's peak never falls, so this takes a new one."""
    grown = subprocess.run([sys.executable, "-c", MEASURE_MEMORY], cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout
    assert int(grown) < 32 << 20
