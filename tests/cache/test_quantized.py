"""`KVCache(quantize="int8")`, and the format that it stores."""

import copy
import itertools
import math

import pytest
import torch
from support import DTYPES, MOSTLY_FLOAT16, assert_accurate, make_inputs
from support.caches import as_stored, assert_quantized, bytes_of, poisoned_cache

import torch_fm_attn as fa
from torch_fm_attn import reference

KINDS = {"growing": {}, "fixed": {"capacity": 300}, "ring": {"sliding_window": 20}}


def new_cache(device, kind="fixed", dim=64, **options):
    return poisoned_cache(2, 1, dim, quantize="int8", device=device, **KINDS[kind], **options)


def sequence(device, tokens, dim=64, **options):
    q, k, v = make_inputs((3, 1, dim), tokens, tokens, peaked=True, **options)
    k[..., 3] *= 4  # so that neighbouring groups differ
    v[..., 9] *= 9
    return [rows.to(device) for rows in (q, k, v)]


def assert_attended(out, cache, q, k, v, **options):
    window = cache.sliding_window and (cache.sliding_window - 1, 0)
    assert_accurate(out, q, *as_stored(cache, k, v), causal=True, window_size=window, **options)


def test_the_definition_on_known_numbers():
    groups = [[1, -0.5, 1 / 128, 3 / 128], [255.9, -255.9, 3, 0], [0] * 4, [1, math.inf, 0, 0], [2.0**111, 1, 0, 0]]
    quantized, exponents = reference.quantize(torch.tensor(groups))
    assert quantized.tolist() == [[64, -32, 0, 2], [127, -127, 2, 0], [0] * 4, [0] * 4, [0] * 4]
    assert exponents.tolist() == [[121], [128], [1], [232], [232]]
    numbers = reference.dequantize(quantized, exponents)
    assert numbers[:3].tolist() == [[1, -0.5, 0, 1 / 32], [254, -254, 4, 0], [0] * 4]
    assert numbers[3:].isnan().all()


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_every_magnitude_is_stored_as_defined_and_read_back_exactly(any_path, dtype):
    """Each batch row has one key, so its output is that key's value."""
    lowest, highest = (-24, 15) if dtype == torch.float16 else (-100, 110)
    sizes = torch.linspace(lowest, highest, 40).round().exp2().view(5, 1, 1, 8).repeat_interleave(8, dim=3)
    v = ((torch.rand(5, 1, 1, 64) * 3.99 - 1.995) * sizes).to(dtype)
    v[0, ..., :8] = 0
    zeros = torch.zeros_like(v)
    cache = poisoned_cache(5, 1, 64, 4, quantize="int8", dtype=dtype, device=any_path)
    out = cache(zeros.expand(5, 3, 1, 64).to(any_path), zeros.to(any_path), v.to(any_path)).cpu()
    assert_quantized(cache, zeros, v)
    stored = as_stored(cache, zeros, v)[1]
    assert torch.equal(out.double(), stored.expand_as(out))
    assert ((stored - v).abs() <= v.unflatten(3, (8, 8)).abs().amax(4).repeat_interleave(8, dim=3).double() / 128).all()


@pytest.mark.parametrize("number", [math.nan, -math.inf, 2.0**111])
def test_a_number_that_has_no_code_makes_its_group_nan(any_path, number):
    q, k, v = sequence("cpu", 3)
    v[1, 0, 0, 17] = number
    out = new_cache(any_path)(*(rows.to(any_path) for rows in (q, k, v))).cpu()
    expected = torch.zeros(out.shape, dtype=torch.bool)
    expected[1, :, :, 16:24] = True
    assert torch.equal(out.isnan(), expected)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "dim", "value_dim"), [*((dtype, 64, 64) for dtype in DTYPES), (torch.half, 59, 55)])
def test_steps_equal_one_causal_call_on_the_stored_numbers(device, kind, dtype, dim, value_dim):
    whole = sequence(device, 262, dim, dtype=dtype, value_dim=value_dim)
    cache = new_cache(device, kind, dim, dtype=dtype, value_dim=value_dim)
    cache.append(*(rows[:, :, :210] for rows in whole[1:]))
    edges = [210, 210, 250, 254, 255, 256, 257, 258, 262]
    outs = [cache(*(rows[:, :, start:end] for rows in whole)) for start, end in itertools.pairwise(edges)]
    assert_quantized(cache, *whole[1:])
    assert_attended(torch.cat(outs, dim=2), cache, whole[0][:, :, 210:], *whole[1:])


@pytest.mark.parametrize("kind", KINDS)
def test_rollback_reorder_and_reset(device, kind):
    q, k, v = sequence(device, 50)
    cache = new_cache(device, kind)
    cache.append(k[:, :, :48], v[:, :, :48])
    cache.append(v[:, :, :5], k[:, :, :5])
    cache.rollback(5)
    cache.reorder([1, 1])
    q, k, v = (rows[1:].expand(2, -1, -1, -1) for rows in (q, k, v))
    assert_attended(cache(*(rows[:, :, 48:] for rows in (q, k, v))), cache, q[:, :, 48:], k, v)
    cache.reset()
    last = [rows[:, :, 48:] for rows in (q, k, v)]
    assert_attended(cache(*last), cache, *last)


def test_a_bad_index_on_a_gpu_makes_its_row_nan(gpu):
    q, k, v = sequence(gpu, 2)
    cache = new_cache(gpu)
    cache.append(k, v)
    cache.reorder(torch.tensor([1, 2]).to(gpu))
    assert [(row.any().item(), row.all().item()) for row in cache.attend(q).isnan().cpu()] == [
        (False,) * 2,
        (True,) * 2,
    ]


def test_it_follows_its_module_to_another_dtype_and_device(device):
    q, k, v = sequence("cpu", 6, dtype=torch.half)
    cache = new_cache("cpu")
    cache.append(k[:, :, :5].float(), v[:, :, :5].float())
    moved = copy.deepcopy(cache).half().to(device)
    assert not moved.state_dict() and "quantize='int8'" in repr(moved)
    step = [rows[:, :, 5:].to(device) for rows in (q, k, v)]
    assert_attended(moved(*step), moved, q[:, :, 5:], k, v)
    moved.bfloat16()
    with pytest.raises(TypeError, match=r"q has dtype torch\.float16, but it must match the cache's, torch\.bfloat16"):
        moved(*step)


def test_autocast_gives_the_caches_dtype(device):
    q, k, v = sequence(device, 5)
    cache = new_cache(device, dtype=torch.bfloat16)
    with torch.autocast(device, dtype=torch.bfloat16):
        out = cache(q, k, v.bfloat16())
    assert_attended(out, cache, q.bfloat16(), k.bfloat16(), v.bfloat16())


def test_a_backward_is_refused():
    q, k, v = sequence("cpu", 5)
    with pytest.raises(NotImplementedError, match="for inference only"):
        new_cache("cpu")(q, k.requires_grad_(), v).sum().backward()


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dim", [59, 64, 128])
def test_it_takes_at_most_057_of_the_bytes(kind, dim):
    sizes = [bytes_of(fa.KVCache(1, 2, dim, quantize=way, dtype=torch.half, **KINDS[kind])) for way in ("int8", None)]
    assert sizes[0] <= 0.57 * sizes[1]
