"""The well-known uses of FlexAttention, against the definition and against stock's."""

import math
import warnings

import pytest
import torch
from support import long_if_simulated, make_inputs
from support.flex import check_flex
from torch.nn.attention import flex_attention as stock

TOKENS, HEADS = 288, (4, 2, 64)


def causal(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx


def documents(labels):
    return None, stock.and_masks(causal, lambda b, h, q_idx, kv_idx: labels[b, q_idx] == labels[b, kv_idx])


def prefix_lm(prefixes):
    return None, stock.or_masks(causal, lambda b, h, q_idx, kv_idx: kv_idx < prefixes[b])


def neighbourhood(*sizes, radius):
    """At an edge the window moves inward, so that every query sees as many keys."""

    def mask_mod(b, h, q_idx, kv_idx):
        is_near, stride = True, 1
        for size in reversed(sizes):
            centre = (q_idx // stride % size).clamp(radius, size - 1 - radius)
            is_near, stride = is_near & ((centre - kv_idx // stride % size).abs() <= radius), stride * size
        return is_near

    return lambda: (None, mask_mod)


def alibi():
    return lambda score, b, h, q_idx, kv_idx: score + torch.exp2(-(h + 1) * 8.0 / HEADS[0]) * (kv_idx - q_idx), causal


def softcap():
    return lambda score, b, h, q_idx, kv_idx: 5 * torch.tanh(score / 5), None


def t5_bias(table):
    """Each direction has 16 buckets. Half are exact, and the others grow up to a distance of 128."""

    def score_mod(score, b, h, q_idx, kv_idx):
        distance = (kv_idx - q_idx).abs()
        far = 8 + (torch.log(distance.float() / 8) / math.log(128 / 8) * 8).long()
        far = torch.min(far, torch.full_like(far, 15))
        return score + table[(kv_idx > q_idx).long() * 16 + torch.where(distance < 8, distance, far), h]

    return score_mod, None


def draft_tree(is_ancestor):
    """The queries are the last tokens. Each sees all before the draft, and its own ancestors within it."""
    past = TOKENS - len(is_ancestor)
    return None, lambda b, h, q_idx, kv_idx: (kv_idx < past) | is_ancestor[q_idx, (kv_idx - past).clamp(min=0)]


def ancestors(parents):
    is_ancestor = torch.eye(len(parents), dtype=torch.bool)
    for node, parent in enumerate(parents):
        is_ancestor[node] |= is_ancestor[parent]
    return is_ancestor


VARIANTS = {
    "documents": (documents, [torch.tensor([[0] * 130 + [1] * 158, [0] * 7 + [1] * 256 + [2] * 25])]),
    "prefix-LM": (prefix_lm, [torch.tensor([3, 150])]),
    "2-D neighbourhood": (neighbourhood(24, 12, radius=2), []),
    "3-D neighbourhood": (neighbourhood(8, 6, 6, radius=1), []),
    "ALiBi": (alibi, []),
    "softcap": (softcap, []),
    "T5": (t5_bias, [torch.linspace(-2, 2, 32 * HEADS[0]).mul(50).sin().view(32, -1).requires_grad_()]),
    "draft tree": (draft_tree, [ancestors([0, 0, 0, 1, 1, 2, 5])]),
}


@pytest.mark.parametrize("name", [name if name == "draft tree" else long_if_simulated(name) for name in VARIANTS])
@pytest.mark.parametrize("dtype", [torch.bfloat16, long_if_simulated(torch.float32)])
def test_a_variant(device, name, dtype):
    make, tensors = VARIANTS[name]
    tokens = len(tensors[0]) if name == "draft tree" else TOKENS
    inputs = make_inputs(HEADS, tokens, TOKENS, dtype=dtype, peaked=True)
    out = check_flex(device, inputs, make, tensors, trains=name != "draft tree")
    if dtype != torch.float32:
        return
    score_mod, mask_mod = make(*(tensor.detach() for tensor in tensors))
    blocks = mask_mod and stock.create_block_mask(mask_mod, 2, None, tokens, TOKENS, "cpu")
    torch.compiler.reset()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that it is not compiled
        expected = stock.flex_attention(*inputs, score_mod, blocks, enable_gqa=True)
    torch.testing.assert_close(out, expected, rtol=0, atol=2e-5)
