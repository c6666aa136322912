"""The gradients of captured tensors."""

import math

import pytest
import torch
from support import SIMULATED, long_if_simulated, make_inputs, same_bits
from support.flex import check_flex

import torch_fm_attn as fa
from benchmarks.limits import peak_bytes
from torch_fm_attn._flex import gradients
from torch_fm_attn._flex.gradients import DependsOn
from torch_fm_attn._flex.record import record
from torch_fm_attn._flex.trace import Trace

TOKENS, KEYS = 70, 90

# How each indexes a [2, 4, 200] table, and what the last index depends on.
INDICES = {
    "a constant": (lambda b, h, i, j: (0, h, b), DependsOn.NEITHER),
    "the query": (lambda b, h, i, j: (b, 1, i // 3), DependsOn.QUERY),
    "the key": (lambda b, h, i, j: (b, h, j - 100), DependsOn.KEY),
    "the difference": (lambda b, h, i, j: (1, h, (i + 7 + h).long() - (j - b)), DependsOn.DIFFERENCE),
    "a comparison": (lambda b, h, i, j: (b, h, (j > i + 2) * 9 + (-i + j).abs()), DependsOn.DIFFERENCE),
    "the sum": (lambda b, h, i, j: (b, h, i + j), DependsOn.BOTH),
    "rows of an image": (lambda b, h, i, j: (0, h, i // 8 - j // 8), DependsOn.BOTH),
}


@pytest.mark.parametrize("name", [name if name == "the difference" else long_if_simulated(name) for name in INDICES])
def test_a_table_gets_its_gradient(device, name, monkeypatch):
    monkeypatch.setattr(gradients, "_PAIRS_AT_ONCE", 1)  # so that it takes two parts
    index, depends_on = INDICES[name]

    def make(table):
        return lambda score, *at: score * (1 + table[index(*at)] / 4), lambda b, h, i, j: j <= i + 30

    table = torch.randn(2, 4, 200, requires_grad=True)
    check_flex(device, make_inputs((4, 2, 16), TOKENS, KEYS, peaked=True), make, [table], block_size=32)
    trace = Trace(table.device)
    record(trace, "score_mod", make(table)[0])
    assert [on for _, on in gradients._loads_of(trace.text(), 0)] == [depends_on]


@pytest.mark.long_if_simulated
def test_several_tensors_and_several_loads(device):
    def make(temperature, bias, table):
        return lambda score, b, h, i, j: score * temperature + bias[i, j] + table[i] * table[j], None

    tensors = torch.tensor(0.5), torch.randn(TOKENS, KEYS, dtype=torch.bfloat16), torch.randn(KEYS)
    inputs = make_inputs((4, 2, 64), TOKENS, KEYS, dtype=torch.bfloat16, peaked=True)
    check_flex(device, inputs, make, [tensor.requires_grad_() for tensor in tensors])


def test_only_what_the_score_takes_smoothly_has_a_gradient():
    inputs = make_inputs((2, 2, 16), 5, 9)
    in_mask, compared = (torch.randn(9, requires_grad=True) for _ in range(2))
    blocks = fa.create_block_mask(lambda b, h, i, j: in_mask[j] > -1, None, None, 5, 9, "cpu")
    fa.flex_attention(*inputs, lambda score, b, h, i, j: score + (compared[j] > 0), blocks).square().sum().backward()
    assert not in_mask.grad.any() and not compared.grad.any()


def learn_a_bias(device, tokens, dtype=torch.bfloat16):
    rows = [
        given.to(device).requires_grad_() for given in make_inputs((1, 1, 16), tokens, tokens, batch=1, dtype=dtype)
    ]
    table = torch.randn(1, 256).to(device).requires_grad_()

    def run():
        out = fa.flex_attention(*rows, lambda score, b, h, i, j: score + table[h, (i - j + 128).clamp(0, 255)])
        return torch.autograd.grad(out, (*rows, table), rows[2].detach())

    return run


@pytest.mark.long_if_simulated
def test_gradients_have_the_same_bits_every_time(device):
    run = learn_a_bias(device, 300)
    compared = slice(3 if device == "mps" else 4)  # there PyTorch scatters with atomics
    assert all(map(same_bits, run()[compared], run()[compared]))


@pytest.mark.parametrize("tokens", [2048, pytest.param(32768, marks=pytest.mark.long)])
def test_a_learned_bias_takes_linear_memory(device, tokens, monkeypatch):
    if device == "mps" and (SIMULATED or torch.__version__ < "2.13"):
        pytest.skip("too much work for the simulator, and an older PyTorch keeps no peak on mps")
    if tokens == 2048:
        monkeypatch.setattr(gradients, "_PAIRS_AT_ONCE", 1 << 18)
    assert peak_bytes(device, learn_a_bias(device, tokens)) < 4 * tokens * tokens / (4 if tokens == 2048 else 16)


def test_a_gradient_lands_on_the_entry_that_was_read():
    """The index is infinite on the diagonal."""
    inputs, tables = make_inputs((2, 2, 16), 9, 9), [torch.zeros(12, requires_grad=True) for _ in range(2)]
    for table, limit in zip(tables, (math.inf, 11), strict=True):
        index = lambda i, j, limit=limit: (8 / abs(i - j)).clamp(max=limit).long()  # noqa: E731
        fa.flex_attention(
            *inputs, lambda s, b, h, i, j, t=table, index=index: s + t[index(i, j)]
        ).square().sum().backward()
    assert tables[0].grad[11] != 0 and same_bits(tables[0].grad, tables[1].grad)
