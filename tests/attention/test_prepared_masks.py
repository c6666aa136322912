"""`prepare_mask`, and the pass that labels a mask."""

import copy
import gc
import math

import pytest
import torch
from support import backend_for, check_attention, long_if_simulated, make_inputs, same_bits

import torch_fm_attn as fa
from torch_fm_attn._dispatch.prepared_mask import mask_tensor

HEADS, KEYS = (4, 2, 64), 700


def inputs_on(device, tokens=2):
    return [rows.to(device) for rows in make_inputs(HEADS, tokens, KEYS, dtype=torch.float16, peaked=True)]


def patchy(tokens, keys=KEYS):
    """Hidden, then clear, then mixed."""
    mask = torch.rand(2, 1, tokens, keys) < 0.5
    mask[..., :512], mask[..., :256] = True, False
    return mask


@pytest.mark.parametrize("tokens", [2, long_if_simulated(70)])
def test_results_have_the_same_bits_whatever_the_other_options(device, tokens):
    inputs, mask = inputs_on(device, tokens), patchy(tokens).to(device)
    prepared, original = fa.prepare_mask(mask), mask.clone()
    mask.logical_not_()
    for options in 2 * [{}, {"causal": True, "kv_len": 300}, {"window_size": (100, 0)}]:
        assert same_bits(
            fa.attention(*inputs, mask=prepared, **options), fa.attention(*inputs, mask=original, **options)
        )
    assert same_bits(fa.attention(*inputs, mask=copy.deepcopy(prepared)), fa.attention(*inputs, mask=original))


def test_only_the_first_call_reads_hidden_and_clear_tiles(device):
    """It shows when the private copy changes there. Once the mask is dropped, its labels go too."""
    inputs, prepared = inputs_on(device), fa.prepare_mask(patchy(2).to(device))
    first, private = fa.attention(*inputs, mask=prepared), mask_tensor("mask", prepared)
    private[..., :512].logical_not_()
    assert same_bits(fa.attention(*inputs, mask=prepared), first)
    del prepared
    gc.collect()
    assert same_bits(fa.attention(*inputs, mask=private), fa.attention(*inputs, mask=private.clone()))
    assert not same_bits(fa.attention(*inputs, mask=private), first)


@pytest.mark.long_if_simulated
def test_gradients_have_the_same_bits(device):
    bias = torch.randn(70, KEYS).masked_fill(~patchy(70)[0, 0], -math.inf)
    leaves = [tensor.requires_grad_() for tensor in (*inputs_on(device, 70), bias.to(device))]
    prepared = fa.prepare_mask(leaves[3])
    found, expected = (
        torch.autograd.grad(sum(fa.attention(*leaves[:3], mask=mask).sum() for _ in range(2)), leaves)
        for mask in (prepared, leaves[3])
    )
    assert all(map(same_bits, found, expected))


def test_a_broadcast_mask_stays_small():
    prepared = fa.prepare_mask(torch.ones(KEYS, dtype=torch.bool).expand(8, 8, KEYS, KEYS))
    assert mask_tensor("mask", prepared).untyped_storage().nbytes() == KEYS


def test_a_cache_and_a_compiled_function_take_one(device):
    inputs, mask = inputs_on(device), patchy(2).to(device)
    expected, prepared = fa.attention(*inputs, mask=mask, causal=True), fa.prepare_mask(mask)
    torch.testing.assert_close(
        fa.KVCache(2, 2, 64, dtype=torch.float16, device=device)(*inputs, mask=prepared), expected
    )

    @torch.compile(fullgraph=True, backend=backend_for(device))
    def both(q, k, v, prepared, mask):
        return [fa.attention(q, k, v, mask=given, causal=True) for given in (prepared, fa.prepare_mask(mask))]

    assert all(same_bits(out, expected) for out in both(*inputs, prepared, mask))


def test_labels_made_during_a_capture_are_not_kept(cuda):
    inputs, mask = inputs_on(cuda), patchy(2).to(cuda)
    expected, prepared, graphs, outs = fa.attention(*inputs, mask=mask), fa.prepare_mask(mask), [], []
    for _ in range(2):  # the second finds the labels of the call between them
        graphs.append(torch.cuda.CUDAGraph())
        with torch.cuda.graph(graphs[-1]):
            outs.append(fa.attention(*inputs, mask=prepared))
        assert same_bits(fa.attention(*inputs, mask=prepared), expected)
    for graph, out in zip(graphs, outs, strict=True):
        graph.replay()
        assert same_bits(out, expected)


@pytest.mark.parametrize("dtype", [torch.bool, torch.float16, long_if_simulated(torch.float32)])
def test_one_entry_counts_wherever_it_lies_in_a_chunk_of_memory(gpu, dtype):
    """Each row starts at another place in a chunk, and has one entry that differs, near a tile's edge or the row's."""
    keys, rows = 271, 32
    q, k, v = make_inputs((1, 1, 64), 1, keys, batch=rows, dtype=torch.float16, peaked=True)
    odd_one = torch.tensor([0, 1, 14, 15, 16, 120, 127, 128, 129, 255, 256, 257, 263, 269, 270]).repeat(3)[:rows]
    is_odd = (torch.arange(keys) == odd_one[:, None]).view(rows, 1, 1, keys)
    for shown in (is_odd, ~is_odd):
        mask = shown if dtype == torch.bool else torch.zeros((), dtype=dtype).where(shown, -math.inf)
        shifted = torch.cat([mask.new_zeros(3), mask.flatten()]).to(gpu)[3:].view(mask.shape)
        check_attention(gpu, q, k.mul(0), v, mask=shifted)
