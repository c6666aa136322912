"""The single-sequence building blocks in `torch_fm_attn.ops`."""

import math

import pytest
import torch
from support import DTYPES, assert_accurate, assert_guards_intact, guarded, poisoned, same_bits, uniform

from torch_fm_attn import ops

AS_POSITION = {"int": lambda n, device: n, "tensor": lambda n, device: torch.tensor(n, dtype=torch.int32).to(device)}


@pytest.fixture(params=AS_POSITION)
def position(request, device):
    return lambda n: AS_POSITION[request.param](n, device)


def caches(device, filled, slots, dtype=torch.float32, kv_heads=2, dim=64):
    """Two caches whose slots from `filled` on hold NaN."""
    both = uniform(2, kv_heads, slots, dim, dtype=dtype)
    both[:, :, filled:] = math.nan
    return guarded(both[0], device), guarded(both[1], device)


@pytest.mark.parametrize(
    ("arguments", "plan"),
    [
        ((128, 2), (8, 16)),
        ((512, 2), (16, 32)),
        ((4096, 2), (16, 256)),
        ((4097, 2), (16, 272)),
        ((1, 2), (1, 16)),
        ((1000, 64), (1, 1008)),
        ((1000, 3, 8), (3, 336)),
    ],
)
def test_decode_plan(arguments, plan):
    assert ops.decode_plan(*arguments) == plan


def test_a_plan_covers_the_keys_with_no_empty_split():
    for keys in range(1, 700):
        splits, length = ops.decode_plan(keys, 3)
        assert (splits - 1) * length < keys <= splits * length


def test_decode_scratch_floats():
    assert ops.decode_scratch_floats(16, 256, 8) == (128, 32768)


@pytest.mark.parametrize(("tokens", "pos0"), [(0, 3), (1, 0), (5, 2), (5, 8), (10, 7), (27, 4), (3, 2**31 - 2)])
@pytest.mark.parametrize(("dtype", "dim"), [(torch.float32, 256), (torch.bfloat16, 64), (torch.float16, 5)])
def test_append_wraps_around_the_ring(device, position, dtype, dim, tokens, pos0):
    k_cache, v_cache = caches(device, 10, 10, dtype, dim=dim)
    new = uniform(2, tokens, 2, dim, dtype=dtype)
    expected = torch.stack([k_cache.cpu(), v_cache.cpu()])
    for token in range(tokens):
        expected[:, :, (pos0 + token) % 10] = new[:, token]
    ops.kv_append(guarded(new[0], device), guarded(new[1], device), k_cache, v_cache, position(pos0))
    assert same_bits(torch.stack([k_cache, v_cache]), expected)
    assert_guards_intact(k_cache)
    assert_guards_intact(v_cache)


def test_append_to_oddly_strided_caches(device):
    storage = poisoned(device, 2, 64, 10, 3, offset=1)
    k_cache, v_cache = storage[..., 0].mT, storage[..., 2].mT
    new = uniform(4, 2, 64)
    ops.kv_append(new.to(device), -new.to(device), k_cache, v_cache, 8)
    assert same_bits(k_cache.cpu()[:, [8, 9, 0, 1]], new.transpose(0, 1))
    assert same_bits(v_cache.cpu()[:, [8, 9, 0, 1]], -new.transpose(0, 1))
    assert (~storage.cpu().isnan()).sum() == 2 * new.numel()


def test_append_of_rows_from_the_cache_itself(device):
    k_cache, v_cache = caches(device, 40, 40)
    expected = k_cache.cpu().roll(1, dims=1)
    ops.kv_append(k_cache.transpose(0, 1), v_cache.transpose(0, 1), k_cache, v_cache, 1)
    assert same_bits(k_cache, expected)


def test_append_tells_autograd_that_the_caches_changed(device):
    k_cache, v_cache = caches(device, 4, 4)
    versions = k_cache._version, v_cache._version
    ops.kv_append(*uniform(2, 1, 2, 64).to(device), k_cache, v_cache, 0)
    assert k_cache._version > versions[0] and v_cache._version > versions[1]


@pytest.mark.parametrize(
    ("keys", "splits", "length"), [(100, 4, 32), (100, 9, 16), (13, 15, 1), (50, 2, 2**40), (0, 2, 7)]
)
@pytest.mark.parametrize(("dtype", "heads"), [(torch.float32, 6), (torch.bfloat16, 22)])
def test_decode_gives_each_splits_state(device, position, dtype, heads, keys, splits, length):
    k_cache, v_cache = caches(device, keys, 120, dtype)
    q = uniform(heads, 64, dtype=dtype) * 8
    states = ops.flash_decode(q.to(device), k_cache, v_cache, position(keys), splits, length, scale=0.2)
    m, total, acc = (state.cpu() for state in states)

    k, v = (cache.cpu().double().repeat_interleave(heads // 2, dim=0) for cache in (k_cache, v_cache))
    for split in range(splits):
        span = slice(min(split * length, keys), min((split + 1) * length, keys))
        scores = 0.2 * (k[:, span] @ q.double().unsqueeze(-1)).squeeze(-1)
        row_max = scores.amax(-1) if scores.numel() else torch.full((heads,), -math.inf)
        weights = (scores - row_max.unsqueeze(-1)).exp()
        expected = (row_max, weights.sum(-1), (weights.unsqueeze(1) @ v[:, span]).squeeze(1))
        for state, value in zip((m, total, acc), expected, strict=True):
            torch.testing.assert_close(state[:, split], value.float(), rtol=1e-5, atol=2e-5 if scores.numel() else 0)


@pytest.mark.parametrize("keys", [1, 2, 16, 17, 513, 4097])
@pytest.mark.parametrize("target", [0, 2, 200])
def test_decode_then_reduce_is_attention(device, keys, target):
    k_cache, v_cache = caches(device, keys, keys + 3, dim=256)
    q = uniform(16, 256)
    plan = ops.decode_plan(keys, 2, target)
    out = ops.flash_decode_reduce(*ops.flash_decode(q.to(device), k_cache, v_cache, keys, *plan))
    assert_accurate(out[None, :, None], q[None, :, None], k_cache[None], v_cache[None], kv_len=keys)


@pytest.mark.parametrize(("splits", "dim"), [(0, 32), (1, 5), (8, 64), (9, 70), (300, 32)])
def test_reduce_takes_any_number_of_splits(device, splits, dim):
    m, total, acc = uniform(3, splits) * 50 - 200, uniform(3, splits) + 2, uniform(3, splits, dim)
    empty = torch.rand(3, splits) < 0.3
    empty[0], empty[1:, :1] = True, False
    m[empty], total[empty], acc[empty] = -math.inf, 0, 0
    weights = m.double().softmax(-1)
    expected = ((weights.unsqueeze(-1) * acc).sum(1) / (weights * total).sum(1, keepdim=True)).nan_to_num(0)
    out = ops.flash_decode_reduce(*(guarded(state, device, offset=1) for state in (m, total, acc))).cpu()
    torch.testing.assert_close(out, expected.float(), rtol=1e-5, atol=1e-6)
    assert (out[0] == 0).all()


@pytest.mark.parametrize(("tokens", "pos0"), [(0, 5), (1, 0), (1, 99), (17, 0), (40, 60)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_prefill_never_reads_past_its_tokens(device, position, dtype, tokens, pos0):
    k_cache, v_cache = caches(device, pos0 + tokens, 100, dtype)
    q = uniform(tokens, 6, 64, dtype=dtype) * 8
    out = ops.flash_prefill(q.to(device), k_cache, v_cache, position(pos0))
    out, q = (rows.transpose(0, 1)[None] for rows in (out, q))
    assert_accurate(out, q, k_cache[None], v_cache[None], causal=True, kv_len=pos0 + tokens)


@pytest.mark.parametrize("offset", [0, 1])
@pytest.mark.parametrize("tokens", [1, 20])
def test_out_is_filled_and_nothing_is_allocated(device, tokens, offset):
    k_cache, v_cache = caches(device, 100, 100, torch.float16)
    q = uniform(tokens, 6, 64, dtype=torch.float16).to(device)
    states = tuple(poisoned(device, *shape, offset=offset) for shape in ((6, 4), (6, 4), (6, 4, 64)))
    merged = poisoned(device, 64, 6, offset=offset).T
    rows = poisoned(device, tokens, 6, 64, dtype=torch.float16, offset=offset)

    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        results = [
            *ops.flash_decode(q[0], k_cache, v_cache, 100, 4, 32, out=states),
            ops.flash_decode_reduce(*states, out=merged),
            ops.flash_prefill(q, k_cache, v_cache, 70, out=rows),
        ]
    names = {event.name for event in profile.events()}
    assert "fm_attn::flash_prefill" in names
    assert not [name for name in names if "empty" in name or "clone" in name]

    fresh = ops.flash_decode(q[0], k_cache, v_cache, 100, 4, 32)
    expected = [*fresh, ops.flash_decode_reduce(*fresh), ops.flash_prefill(q, k_cache, v_cache, 70)]
    for result, given, value in zip(results, [*states, merged, rows], expected, strict=True):
        assert result is given
        assert same_bits(result, value)
        assert_guards_intact(given)


def test_bad_positions_on_a_gpu_write_nothing_and_give_nan(gpu):
    k_cache, v_cache = caches(gpu, 40, 40)
    before = k_cache.cpu().clone()
    q = uniform(12, 6, 64).to(gpu)

    def position(n):
        return torch.tensor(n, dtype=torch.int32).to(gpu)

    ops.kv_append(q[:, :2], q[:, :2], k_cache, v_cache, position(-3))
    assert same_bits(k_cache, before)
    assert_guards_intact(k_cache)
    for pos0 in (-1, 29, 2**31 - 1):
        assert ops.flash_prefill(q, k_cache, v_cache, position(pos0)).isnan().all()
    for keys, length in ((-1, 32), (41, 32), (33, 16)):
        states = ops.flash_decode(q[0], k_cache, v_cache, position(keys), 2, length)
        assert all(state.isnan().all() for state in states)
        assert ops.flash_decode_reduce(*states).isnan().all()
