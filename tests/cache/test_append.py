"""What `append_kv` writes, to pages and to dense rows."""

import math

import pytest
import torch
from support import (
    DTYPES,
    assert_guards_intact,
    guarded,
    make_inputs,
    on_device,
    poisoned,
    same_bits,
    uniform,
)
from support.paging import angle_tables, assert_rounded_from, erase, ints, paged, rotated, tokens_outside

import torch_fm_attn as fa

HEADS = (4, 2, 64)


@pytest.mark.parametrize(("page_size", "dtype"), list(zip([16, 48, 256], DTYPES, strict=True)))
@pytest.mark.parametrize(("place", "dim"), [(guarded, 64), (tokens_outside, 59)])
def test_an_append_fills_its_slots_and_no_others(device, page_size, dtype, place, dim):
    starts = [0, page_size - 1, page_size + 5]
    ends = [start + 20 for start in starts]
    _, k, v = make_inputs((2, 2, dim), 0, ends[2], batch=3, dtype=dtype, value_dim=32)
    *expected, table = paged(k, v, ends, page_size)
    pools = [place(pool, device) for pool in erase(expected, table, starts, ends)]
    new = [torch.stack([rows[row, :, starts[row] : ends[row]] for row in range(3)]).to(device) for rows in (k, v)]
    fa.append_kv(*pools, *new, ints(starts, device), block_table=table.to(device))
    for pool, wanted in zip(pools, expected, strict=True):
        assert same_bits(pool, wanted)
        assert_guards_intact(pool)


@pytest.mark.parametrize("position", [7, torch.tensor(7), torch.tensor([7, 0])], ids=["int", "scalar", "rows"])
def test_an_append_to_dense_rows(device, position):
    caches, new = [poisoned(device, 2, 2, 10, 64) for _ in "kv"], uniform(2, 2, 2, 3, 64)
    fa.append_kv(*caches, *new.to(device), **on_device({"position": position}, device))
    expected = torch.full((2, 2, 2, 10, 64), math.nan)
    for row, start in enumerate(torch.as_tensor(position).expand(2)):
        expected[:, row, :, start : start + 3] = new[:, row]
    assert same_bits(torch.stack(caches), expected)


def test_packed_prompts_are_appended_with_a_batch_row_for_each_token(device):
    lengths = [18, 3, 33]
    _, k, v = make_inputs(HEADS, 0, 33, batch=3)
    *expected, table = paged(k, v, lengths, 16)
    owner, position = (torch.arange(33) < ints(lengths)[:, None]).nonzero().T
    pools = [poisoned(device, *pool.shape) for pool in expected]
    new = [rows[owner, :, position].unsqueeze(2).to(device) for rows in (k, v)]
    fa.append_kv(*pools, *new, position.to(device), block_table=table[owner].to(device))
    assert all(map(same_bits, pools, expected))


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("dtype", "angle_dtype", "pairs"),
    [(DTYPES[0], DTYPES[0], 32), (DTYPES[1], DTYPES[1], 5), (DTYPES[1], DTYPES[0], 16)],
)
def test_an_append_rotates_the_keys_by_position(device, interleaved, dtype, angle_dtype, pairs):
    k, v = uniform(2, 2, 2, 4, 64, dtype=dtype)
    cos, sin = angle_tables(18, pairs, angle_dtype)
    pools, table = [poisoned(device, 4, 2, 16, 64, dtype=dtype) for _ in "kv"], ints([[3, 0], [1, -1]])
    options = {"block_table": table, "rotary_cos": cos, "rotary_sin": sin, "rotary_interleaved": interleaved}
    fa.append_kv(*pools, k.to(device), v.to(device), ints([14, 2], device), **on_device(options, device, guard=True))
    positions = torch.tensor([[14], [2]]) + torch.arange(4)
    keys, values = (pool.cpu()[table.gather(1, positions // 16), :, positions % 16].transpose(1, 2) for pool in pools)
    assert_rounded_from(keys, rotated(k, cos, sin, positions, interleaved))
    assert same_bits(values, v)


@pytest.mark.parametrize(
    ("row", "position", "kept", "message"),
    [
        ([1, 4], 15, 1, r"block_table\[0, 1\] is 4,"),
        ([-1, -1], 15, 0, r"block_table\[0, 0\] is -1,"),
        ([2, 1], 31, 1, "position is 31, but it must be at most 30"),
        ([1, 2], -1, 0, "position is -1,"),
        (None, 15, 1, "position is 15, but it must be at most 14"),
        (None, -1, 0, "position is -1,"),
    ],
)
def test_an_append_with_no_place_raises_or_is_dropped(device, row, position, kept, message):
    """Row 0 is at fault. Row 1 starts the page, or the dense row, that follows it in memory."""
    pages, own, next_one = (2, 0, 1) if row is None else (4, 1, 3)
    pools, new = [poisoned(device, pages, 2, 16, 64) for _ in "kv"], uniform(2, 2, 2, 2, 64)
    table = None if row is None else ints([row, [3, 0]], device)
    expected = torch.full((2, pages, 2, 16, 64), math.nan)
    if device == "cpu":
        with pytest.raises(ValueError, match=message):
            fa.append_kv(*pools, *new, ints([position, 0]), block_table=table)
    else:
        fa.append_kv(*pools, *new.to(device), ints([position, 0], device), block_table=table)
        expected[:, next_one, :, :2], expected[:, own, :, 15 : 15 + kept] = new[:, 1], new[:, 0, :, :kept]
    assert same_bits(torch.stack(pools), expected)
    for pool in pools:
        assert_guards_intact(pool)
