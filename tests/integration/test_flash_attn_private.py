"""`return_attn_probs`, and flash-attn's private functions."""

import pytest
import torch
from support import assert_accurate, guarded, make_inputs, same_bits, uniform
from support.gradients import assert_gradients_accurate
from support.packing import assert_accurate_packed, packed_inputs, starts_of

import torch_fm_attn as fa
from torch_fm_attn._selftest.accuracy import expected_gradients
from torch_fm_attn.flash_attn import flash_attn_interface as interface


def as_ours(lse):
    assert (lse == torch.inf).any() and not (lse == -torch.inf).any()
    return lse.where(lse != torch.inf, -torch.inf)


def tokens_first(device, *tensors):
    return [guarded(rows.transpose(1, 2), device) for rows in tensors]


def test_return_attn_probs_gives_the_lse(device):
    q, k, v = make_inputs((4, 2, 64), 19, 13, dtype=torch.float16, peaked=True)
    out, lse, chances = interface.flash_attn_func(*tokens_first(device, q, k, v), causal=True, return_attn_probs=True)
    assert chances is None
    assert_accurate(out.transpose(1, 2), q, k, v, as_ours(lse), causal=True)

    counts = [3, 11], [9, 5]
    q, k, v = packed_inputs((4, 2, 64), *counts, dtype=torch.float16)
    inputs = q.to(device), torch.stack([k, v], 1).to(device), *(starts_of(each).to(device) for each in counts), 11, 9
    out, lse, _ = interface.flash_attn_varlen_kvpacked_func(*inputs, causal=True, return_attn_probs=True)
    assert_accurate_packed(out, as_ours(lse), q, k, v, *counts, causal=True)


def test_each_part_of_the_keys_gets_its_gradient_from_the_merged_result(device):
    """As in ring attention."""
    q, k, v = make_inputs((4, 2, 64), 19, 40, dtype=torch.float16, peaked=True)
    grad_out = uniform(*q.shape, dtype=q.dtype)
    dout, queries, keys, values = tokens_first(device, grad_out, q, k, v)
    parts = list(zip(keys.split(25, 1), values.split(25, 1), strict=True))
    scoring = {"dropout_p": 0.0, "softmax_scale": 0.1, "causal": False, "softcap": 0.0, "alibi_slopes": None}
    results = [interface._flash_attn_forward(queries, *part, **scoring, return_softmax=False) for part in parts]
    out, lse = fa.merge_attention([each[0].transpose(1, 2) for each in results], [each[1] for each in results])

    gradients = [[torch.full_like(rows, torch.nan) for rows in (queries, *part)] for part in parts]
    for part, buffers in zip(parts, gradients, strict=True):
        interface._wrapped_flash_attn_backward(dout, queries, *part, out.transpose(1, 2), lse, *buffers, **scoring)
    dq, dk, dv = zip(*gradients, strict=True)
    joined = {"q": sum(dq), "k": torch.cat(dk, 1), "v": torch.cat(dv, 1)}
    by_name = {name: gradient.transpose(1, 2) for name, gradient in joined.items()}
    assert_gradients_accurate(by_name, expected_gradients(q, k, v, grad_out, scale=0.1))


@pytest.mark.parametrize("varlen", ["", "_varlen"])
def test_the_backward_repeats_the_forwards_options_and_dropout(varlen):
    forward, backward = (getattr(interface, f"_flash_attn{varlen}_{name}") for name in ("forward", "backward"))
    rows = [uniform(*[tokens] if varlen else [2, tokens], 4, 32).requires_grad_() for tokens in (14, 9, 9)]
    lengths = (starts_of([3, 11]), starts_of([4, 5]), 11, 5) if varlen else ()
    options = (*lengths, 0.25, 0.2, True, 3, -1, 7.0, torch.rand(4))
    torch.manual_seed(1)
    out, lse, _, state = forward(*rows, *options, False)
    torch.manual_seed(1)
    public = getattr(interface, f"flash_attn{varlen}_func")(*rows, *options[:-4], (3, -1), *options[-2:])
    assert same_bits(out, public)

    dout, gradients = uniform(*out.shape), [torch.empty_like(given) for given in rows]
    delta = backward(dout, *rows, out, lse, *gradients, *options, True, state)
    torch.testing.assert_close(gradients, list(torch.autograd.grad(public, rows, dout)))
    torch.testing.assert_close(delta, (dout * out).sum(-1).mT)
    with pytest.raises(ValueError, match="rng_state must be the forward's"):
        backward(dout, *rows, out, lse, *gradients, *options, True)
    with pytest.raises(ValueError, match="dk has shape"):
        backward(dout, *rows, out, lse, None, dout, None, *options, True, state)


def test_the_names_that_callers_take_from_bert_padding():
    rows, chosen = uniform(5, 3), torch.tensor([4, 1])
    assert torch.equal(fa.flash_attn.bert_padding.IndexFirstAxis.apply(rows, chosen), rows[chosen])
    assert not hasattr(fa.flash_attn.bert_padding, "absent")
