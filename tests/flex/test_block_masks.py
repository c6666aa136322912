"""`create_block_mask`, and what the kernels make of any `BlockMask`."""

import math

import pytest
import torch
from support import long_if_simulated, make_inputs, same_bits
from support.flex import check_flex
from torch.nn.attention import flex_attention as stock

import torch_fm_attn as fa
from benchmarks.limits import peak_bytes

LISTS = [f"{kind}{side}_{part}" for kind in ("", "full_") for side in ("kv", "q") for part in ("num_blocks", "indices")]


def checkered(b, h, q_idx, kv_idx):
    return (q_idx + kv_idx) % 2 == 0


def banded(b, h, q_idx, kv_idx):
    return (kv_idx - 4 * q_idx - 30 * b).abs() <= 50 + 20 * h


@pytest.mark.parametrize("block_size", [128, 7, (16, 40), 1000])
@pytest.mark.parametrize("sizes", [(2, 3, 80, 300), (None, None, 1, 256)])
def test_it_is_the_mask_that_stock_makes(device, sizes, block_size, monkeypatch):
    monkeypatch.setattr(fa._flex.block_mask, "_PAIRS_AT_ONCE", 20000)
    for mask_mod in (banded, stock.noop_mask, lambda b, h, q_idx, kv_idx: kv_idx >= 128):
        ours = fa.create_block_mask(mask_mod, *sizes, device, block_size)
        expected = stock.create_block_mask(mask_mod, *sizes, "cpu", block_size)
        assert (type(ours), ours.shape, ours.BLOCK_SIZE) == (stock.BlockMask, expected.shape, expected.BLOCK_SIZE)
        for name in LISTS:
            torch.testing.assert_close(getattr(ours, name).cpu(), getattr(expected, name))


def test_making_one_holds_no_value_for_each_pair(monkeypatch):
    monkeypatch.setattr(fa._flex.block_mask, "_PAIRS_AT_ONCE", 1 << 18)
    assert peak_bytes("cpu", lambda: fa.create_block_mask(banded, None, None, 4096, 8192, "cpu")) < 4096 * 8192 / 8


def by_hand(kinds, block_size, sizes, device):
    """`kinds` has 0 for an empty block, 1 for a partial one and 2 for a full one. The lists run backwards."""
    lists = []
    for kind in (1, 2):
        order = (kinds.eq(kind) * torch.arange(1, kinds.shape[-1] + 1)).argsort(dim=-1, descending=True)
        lists += [kinds.eq(kind).sum(-1).int().to(device), order.int().to(device)]
    return stock.BlockMask.from_kv_blocks(*lists, block_size, checkered, sizes)


@pytest.mark.parametrize(
    ("tokens", "block_size"),
    [
        (70, (16, 24)),
        (1, (1, 64)),
        *(long_if_simulated(*case) for case in [(70, (1, 1)), (2, (3, 5)), (140, (64, 128))]),
    ],
)
def test_the_blocks_decide_and_the_function_only_within_partial_ones(device, tokens, block_size):
    keys = 400
    kinds = torch.randint(3, (2, 4, -(-tokens // block_size[0]), -(-keys // block_size[1])))
    kinds[1, 2] = 0  # these rows see no key
    each = kinds.repeat_interleave(block_size[0], 2).repeat_interleave(block_size[1], 3)[..., :tokens, :keys]
    visible = (each == 2) | (each == 1) & checkered(0, 0, torch.arange(tokens)[:, None], torch.arange(keys))
    inputs = make_inputs((4, 2, 64), tokens, keys, dtype=torch.float16, peaked=True)
    blocks = by_hand(kinds, block_size, (tokens, keys), device)
    check_flex(device, inputs, lambda: (None, checkered), block_mask=blocks, visible=visible, trains=tokens > 1)


def test_empty_blocks_are_not_read(device):
    """A value that is read would spread its NaN, even at a weight of 0."""
    q, k, v = make_inputs((4, 2, 64), 1, 1024, dtype=torch.float16)
    k[:, :, :512] = v[:, :, :512] = math.nan
    kinds = torch.tensor([0] * 8 + [2] * 8).view(1, 1, 1, -1)
    blocks = by_hand(kinds, (1, 64), (1, 1024), device)
    check_flex(
        device, (q, k, v), lambda: (None, checkered), block_mask=blocks, visible=torch.arange(1024) >= 512, trains=False
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_change_to_a_block_mask_counts_at_the_next_call(device, mode):
    inputs = [rows.to(device) for rows in make_inputs((4, 2, 64), 1, 256, dtype=torch.float16)]
    with mode():
        blocks, other = (by_hand(torch.tensor([[[[1, 2, 0, last]]]]), (1, 64), (1, 256), device) for last in (0, 2))
        before, expected = (fa.flex_attention(*inputs, block_mask=given, enable_gqa=True) for given in (blocks, other))
        blocks.full_kv_num_blocks.copy_(other.full_kv_num_blocks)
        blocks.full_kv_indices.copy_(other.full_kv_indices)
        assert same_bits(fa.flex_attention(*inputs, block_mask=blocks, enable_gqa=True), expected)
    assert not same_bits(before, expected)
