"""`KVCache(quantize="int4")`, pairs of formats, and what they store."""

import itertools
import math

import pytest
import torch
from support import MOSTLY_FLOAT16, assert_accurate, long_if_simulated, make_inputs
from support.caches import as_stored, assert_quantized, bytes_of, poisoned_cache

import torch_fm_attn as fa
from torch_fm_attn import reference


def rounded(rows):
    return reference.dequantize(*reference.quantize(rows, "int4"))


def varied_groups(count):
    """Some lie on one side of zero, and some have both ends nearly as large."""
    groups = torch.randn(count, 8) * torch.rand(count, 1) + torch.randn(count, 1) * (torch.rand(count, 1) < 0.3)
    groups[::4, 0] = -groups[::4, 1:].abs().amax(1) * (1 + torch.randn(count // 4) / 50)
    return groups


def test_the_definition_on_known_numbers():
    groups = torch.tensor([[-2, 1.75, 0, 0.3, -1, 1, 0.125, 0.5], [3] * 8, [0] * 8, [2.0**-29] * 8, [2.0**29] * 8])
    pairs, grids = reference.quantize(groups, "int4")
    assert (pairs[0].tolist(), grids[0].tolist()) == ([0xF0, 0x98, 0xC4, 0xA9], [0x16, 30 << 2])
    numbers = reference.dequantize(pairs, grids)
    assert numbers[:4].tolist() == [[-2, 1.75, 0, 0.25, -1, 1, 0.25, 0.5], [3] * 8, [0] * 8, [0] * 8]
    assert numbers[4].isnan().all()


def test_a_number_moves_little_and_a_stored_one_not_at_all():
    groups = varied_groups(200_000)
    once = rounded(groups)
    assert ((once - groups).abs() <= groups.abs().amax(1, keepdim=True) / 6).all()
    assert torch.equal(rounded(once.float()), once)
    assert torch.equal(once.bfloat16().double(), once)


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_every_magnitude_is_stored_as_defined_and_read_back_exactly(any_path, dtype):
    """Each batch row has one key, so its output is that key's value."""
    lowest, highest = (-10, 13) if dtype == torch.float16 else (-32, 26)
    v = varied_groups(400).clamp(-4, 4) * torch.linspace(lowest, highest, 400).round().exp2()[:, None]
    v[0], v[1, :2] = 0, torch.tensor([65504, -65504])
    v = v.view(50, 1, 1, 64).to(dtype)
    zeros = torch.zeros_like(v)
    cache = poisoned_cache(50, 1, 64, 4, quantize="int4", dtype=dtype, device=any_path)
    out = cache(zeros.expand(50, 3, 1, 64).to(any_path), zeros.to(any_path), v.to(any_path)).cpu()
    assert_quantized(cache, zeros, v)
    assert torch.equal(out, rounded(v).to(dtype).expand_as(out))  # only a subnormal float16 is rounded


@pytest.mark.parametrize("number", [math.nan, -math.inf, 2.0**29])
def test_a_number_out_of_range_makes_its_group_nan(any_path, number):
    q, k, v = make_inputs((3, 1, 64), 3, 3)
    v[1, 0, 0, 17] = number
    out = poisoned_cache(2, 1, 64, quantize="int4", device=any_path)(*(rows.to(any_path) for rows in (q, k, v))).cpu()
    expected = torch.zeros(out.shape, dtype=torch.bool)
    expected[1, :, :, 16:24] = True
    assert torch.equal(out.isnan(), expected)


@pytest.mark.parametrize(
    ("quantize", "dtype", "dim", "value_dim"),
    [
        ("int4", torch.float16, 64, 64),
        long_if_simulated(("int8", "int4"), torch.float32, 59, 5),
        long_if_simulated(("int4", None), torch.bfloat16, 128, 128),
        long_if_simulated("int4", torch.bfloat16, 72, 544),
    ],
    ids=str,
)
@pytest.mark.parametrize("kind", [{}, {"capacity": 300}, {"sliding_window": 20}], ids=str)
def test_steps_equal_one_causal_call_on_the_stored_numbers(device, kind, quantize, dtype, dim, value_dim):
    q, k, v = make_inputs((3, 1, dim), 200, 200, dtype=dtype, value_dim=value_dim, peaked=True)
    cache = poisoned_cache(2, 1, dim, value_dim=value_dim, quantize=quantize, dtype=dtype, device=device, **kind)
    cache.append(k[:, :, :150].to(device), v[:, :, :150].to(device))
    spans = itertools.pairwise([150, 194, 198, 199, 200])
    outs = [cache(*(rows[:, :, start:end].to(device) for rows in (q, k, v))) for start, end in spans]
    assert_quantized(cache, k, v)
    window = {"window_size": (19, 0)} if cache.sliding_window else {}
    assert_accurate(torch.cat(outs, dim=2), q[:, :, 150:], *as_stored(cache, k, v), causal=True, **window)


@pytest.mark.parametrize(("quantize", "share"), [("int4", 0.375), (("int8", "int4"), 0.47)], ids=str)
@pytest.mark.parametrize("dim", [64, 72, 128])
def test_its_share_of_the_bytes(quantize, share, dim):
    quantized, plain = (fa.KVCache(1, 2, dim, 4096, quantize=way, dtype=torch.half) for way in (quantize, None))
    assert bytes_of(quantized) <= share * bytes_of(plain) + 64  # for the counters


@pytest.mark.parametrize("quantize", ["int2", ("int8",), ("int8", "int4", None), ("int8", "fp8"), True])
def test_an_unknown_format_is_refused(quantize):
    with pytest.raises(ValueError, match="'int8', 'int4' or None, or a pair"):
        fa.KVCache(1, 1, 8, quantize=quantize)


def test_a_wrong_head_size_is_counted_in_columns():
    cache, rows = fa.KVCache(1, 1, 64, quantize="int4"), torch.zeros(1, 1, 1, 32)
    with pytest.raises(ValueError, match="has head size 32, but it must match the cache's, 64"):
        cache(rows, rows, rows)


def test_it_compiles():
    q, k, v = make_inputs((3, 1, 64), 5, 5)
    cache = poisoned_cache(2, 1, 64, 9, quantize="int4")
    out = torch.compile(lambda *rows: cache(*rows) + 0, backend="aot_eager", fullgraph=True)(q, k, v)
    assert_accurate(out, q, *as_stored(cache, k, v), causal=True)
