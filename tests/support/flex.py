"""Holds `flex_attention` to the float64 definition.

A test's functions come from `make(*tensors)`, so that the reference can have them on other tensors. It calls them on
whole tensors of indices.
"""

from functools import partial

import torch

import torch_fm_attn as fa
from support import assert_accurate, guarded
from support.gradients import assert_gradients_accurate, upstream_for
from torch_fm_attn import reference
from torch_fm_attn._selftest.accuracy import expected_gradients


def exact_inputs(heads, tokens, keys, *, dtype=torch.float32):
    """With a head size of 16 or 64, every device gets the same scores, so a function may jump at one of them."""
    query_heads, kv_heads, dim = heads
    shapes = ((query_heads, tokens), (kv_heads, keys), (kv_heads, keys))
    return [(torch.randint(-8, 9, (2, *shape, dim)) / 4).to(dtype) for shape in shapes]


def visible_by(mask_mod, q, k):
    sizes = (*q.shape[:3], k.shape[2])
    return mask_mod(*reference.indices(*sizes)).expand(sizes)


def check_flex(device, inputs, make, tensors=(), *, block_size=128, trains=True, block_mask=None, visible=None):
    """`make` gives (score_mod, mask_mod), of which either may be None. Tensors that require a gradient get theirs."""
    q, k, v = inputs
    leaves = [guarded(rows, device).requires_grad_(trains) for rows in inputs]
    given = [guarded(t.detach(), device) if t.is_floating_point() else t.to(device) for t in tensors]
    learned = [nth for nth, tensor in enumerate(tensors) if tensor.requires_grad]
    leaves += [given[nth].requires_grad_() for nth in learned]
    score_mod, mask_mod = make(*given)
    if mask_mod is not None and block_mask is None:
        block_mask = fa.create_block_mask(mask_mod, *q.shape[:3], k.shape[2], device, block_size)
    out, lse = fa.flex_attention(*leaves[:3], score_mod, block_mask, enable_gqa=True, return_lse=True)

    score_mod, mask_mod = make(*(t.detach().float() if t.is_floating_point() else t for t in tensors))
    mask = visible_by(mask_mod, q, k) if visible is None and mask_mod is not None else visible
    assert_accurate(out, q, k, v, score_mod=score_mod, mask=mask)
    expected_lse = reference.attention(q, k, v, score_mod=score_mod, mask=mask)[1]
    torch.testing.assert_close(lse.detach().cpu().double(), expected_lse, rtol=1e-5, atol=1e-5)
    if not trains:
        return out.cpu()

    upstream = upstream_for(q, v)
    gradients = torch.autograd.grad((out, lse), leaves, [guarded(gradient, device) for gradient in upstream])
    expected = expected_gradients(q, k, v, *upstream, score_mod=score_mod, mask=mask)
    assert_gradients_accurate(dict(zip("qkv", gradients, strict=False)), expected)
    if learned:
        exact = [t.detach().double().requires_grad_() if t.is_floating_point() else t for t in tensors]
        results = reference.attention(q, k, v, score_mod=make(*exact)[0], mask=mask)
        wanted = partial(torch.autograd.grad, inputs=[exact[nth] for nth in learned], retain_graph=True)
        # Any backward takes grad_out . out from the rounded output, and a sum of many terms shows what that costs.
        rounding = (upstream[0] * (results[0].to(q.dtype) - results[0])).sum(-1).detach()
        expected = wanted(results, grad_outputs=[given.double() for given in upstream])
        by_rounding = wanted(results[1], grad_outputs=rounding)
        for nth, found, right, error in zip(learned, gradients[3:], expected, by_rounding, strict=True):
            assert found.dtype == tensors[nth].dtype
            eps = max(torch.finfo(q.dtype).eps, torch.finfo(found.dtype).eps, 2e-5)
            bound = 3 * error.abs().max() + eps * max(right.abs().max(), 1)
            torch.testing.assert_close(found.cpu().double(), right, rtol=0, atol=bound)
    return out.detach().cpu()
