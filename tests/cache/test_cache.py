"""`KVCache` in eager mode."""

import copy
import itertools

import pytest
import torch
from support import MOSTLY_FLOAT16, assert_accurate, make_inputs, same_bits
from support.caches import poisoned_cache

import torch_fm_attn as fa


def sequence(device, tokens, **options):
    """q, k and v for a whole sequence, and a function that gives the three for a span of it."""
    whole = [tensor.to(device) for tensor in make_inputs((9, 3, 64), tokens, tokens, peaked=True, **options)]
    return whole, lambda start, end: [tensor[:, :, start:end] for tensor in whole]


def new_cache(device, capacity, **options):
    return poisoned_cache(2, 3, 64, capacity, device=device, **options)


@pytest.mark.parametrize("capacity", [None, 300])
@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_steps_equal_one_causal_call(device, dtype, capacity):
    whole, span = sequence(device, 300, dtype=dtype)
    cache = new_cache(device, capacity, dtype=dtype)
    buffers = cache.keys, cache.values
    edges = [0, 0, 40, 41, 42, 44, 255, 256, 257, 300]
    outs = [cache(*span(start, end)) for start, end in itertools.pairwise(edges)]
    assert_accurate(torch.cat(outs, dim=2), *whole, causal=True)
    assert (cache.length.item(), cache.length.dtype, cache.length.device.type) == (300, torch.int32, device)
    assert (cache.keys is buffers[0] and cache.values is buffers[1]) == (capacity is not None)


def test_append_and_attend_apart_with_options(device):
    (q, k, v), _ = sequence(device, 30, value_dim=32)
    cache = new_cache(device, 40, value_dim=32)
    cache.append(k, v)
    options = {"scale": 0.05, "kv_start": torch.tensor([0, 11]).to(device)}
    out, lse = cache.attend(q[:, :, 28:], return_lse=True, **options)
    assert_accurate(out, q[:, :, 28:], k, v, lse, causal=True, **options)


@pytest.mark.parametrize(("capacity", "covered"), [(None, 300), (None, 900), (400, 300), (400, 400)])
def test_a_mask_need_only_cover_the_tokens_so_far(device, capacity, covered):
    (q, k, v), span = sequence(device, 300)
    cache = new_cache(device, capacity)
    cache.append(*span(0, 250)[1:])
    cache.append(*span(250, 255)[1:])
    mask = (torch.rand(2, 1, 1, covered) < 0.7).to(device)
    options = {"window_size": (280, 0), "softcap": 5.0, "sinks": torch.randn(9).to(device)}
    out = cache(q[:, :, 298:], *span(255, 300)[1:], mask=mask, **options)
    assert_accurate(out, q[:, :, 298:], k, v, causal=True, mask=mask[..., :300], **options)


def test_a_head_size_that_is_no_whole_chunk(device):
    inputs = [tensor.to(device) for tensor in make_inputs((3, 1, 59), 9, 9, peaked=True)]
    cache = fa.KVCache(2, 1, 59, 20, device=device)
    cache.keys.fill_(torch.nan)
    outs = [cache(*step) for step in zip(*(tensor.split([8, 1], dim=2) for tensor in inputs), strict=True)]
    assert_accurate(torch.cat(outs, dim=2), *inputs, causal=True)
    assert "k" not in fa.explain(cache.keys, cache.keys, cache.values).copies
    assert outs[0].is_contiguous()
    assert cache.attend(inputs[0].transpose(1, 2).contiguous().transpose(1, 2)).transpose(1, 2).is_contiguous()
    with pytest.raises(ValueError, match="q has head size 58"):
        cache.attend(inputs[0][..., :58])


def test_rollback_and_reset(device):
    (q, k, v), span = sequence(device, 12)
    cache = new_cache(device, 12)
    cache.append(*span(0, 9)[1:])
    cache.append(*span(0, 3)[1:])
    cache.rollback(3)
    assert_accurate(cache(*span(9, 12)), q[:, :, 9:], k, v, causal=True)
    cache.reset()
    assert cache.length.item() == 0
    assert_accurate(cache(*span(5, 12)), *span(5, 12), causal=True)


@pytest.mark.parametrize("indices", [[1, 0], [1, 1]])
def test_reorder(device, indices):
    (q, k, v), _ = sequence(device, 9)
    for given in (indices, torch.tensor(indices).to(device)):
        cache = new_cache(device, 12)
        cache.append(k, v)
        cache.reorder(given)
        assert_accurate(cache.attend(q), q, k.cpu()[indices], v.cpu()[indices], causal=True)


REFUSED = {
    "no room": (ValueError, "capacity of 6", lambda cache, q, k, v: cache(*(x.repeat(1, 1, 3, 1) for x in (q, k, v)))),
    "q's head count": (ValueError, "8 heads", lambda cache, q, k, v: cache(q[:, :8], k, v)),
    "q's dtype": (TypeError, "float16", lambda cache, q, k, v: cache(q.half(), k, v)),
    "q's batch": (ValueError, "q has batch size 1", lambda cache, q, k, v: cache(q[:1], k, v)),
    "v's dtype": (TypeError, "float16", lambda cache, q, k, v: cache(q, k, v.half())),
    "k's dtype": (TypeError, "float16", lambda cache, q, k, v: cache(q, k.half(), v)),
    "v's head size": (ValueError, "head size 32", lambda cache, q, k, v: cache(q, k, v[..., :32])),
    "k's batch": (
        ValueError,
        "k has batch size 1, .* the cache's, 2",
        lambda cache, q, k, v: cache.append(k[:1], v[:1]),
    ),
    "k's rank": (ValueError, "4 dimensions", lambda cache, q, k, v: cache.append(k[0], v)),
    "kv_start": (ValueError, "kv_start is -1", lambda cache, q, k, v: cache(q, k, v, kv_start=-1)),
    "scale": (ValueError, "scale is inf", lambda cache, q, k, v: cache(q, k, v, scale=float("inf"))),
    "short mask": (ValueError, "covers 4 keys", lambda cache, q, k, v: cache(q, k, v, mask=q[..., :4])),
    "sinks": (ValueError, "sinks has shape", lambda cache, q, k, v: cache(q, k, v, sinks=q)),
    "return_lse": (TypeError, "return_lse is 1", lambda cache, q, k, v: cache(q, k, v, return_lse=1)),
    "unknown option": (TypeError, "causal", lambda cache, q, k, v: cache(q, k, v, causal=False)),
    "long rollback": (ValueError, "only 4 tokens", lambda cache, q, k, v: cache.rollback(5)),
    "negative rollback": (ValueError, "n is -1", lambda cache, q, k, v: cache.rollback(-1)),
    "index out of range": (ValueError, "from 0 to 1", lambda cache, q, k, v: cache.reorder([0, 2])),
    "index rank": (ValueError, "indices has shape", lambda cache, q, k, v: cache.reorder([[0, 1]])),
    "recent": (ValueError, "n is 5", lambda cache, q, k, v: cache.recent(5)),
    "recent's batch": (
        ValueError,
        "size 1, but it must match the cache's, 2",
        lambda c, q, k, v: c.recent(1, k[:1], v[:1]),
    ),
    "overwrite": (ValueError, "holds only 4", lambda cache, q, k, v: cache.overwrite(*[k.repeat(1, 1, 5, 1)] * 2)),
    "capacity": (ValueError, "capacity is 3, but the cache holds 4", lambda cache, *_: setattr(cache, "capacity", 3)),
    "reserve": (ValueError, "capacity is -1", lambda cache, q, k, v: cache.reserve(-1)),
}


@pytest.mark.parametrize("quantize", [None, "int8"])
@pytest.mark.parametrize("case", REFUSED)
def test_a_refused_call_leaves_the_cache_untouched(device, case, quantize):
    error, message, call = REFUSED[case]
    _, span = sequence(device, 5)
    cache = new_cache(device, 6, quantize=quantize)
    cache.append(*span(0, 3)[1:])
    cache(*span(3, 4))  # the refused call resembles one that passed
    before = [buffer.clone() for buffer in cache.buffers()]
    with pytest.raises(error, match=message):
        call(cache, *span(4, 5))
    torch.testing.assert_close(list(cache.buffers()), before, rtol=0, atol=0, equal_nan=True)
    assert cache.num_tokens == 4


@pytest.mark.parametrize("options", [{}, {"softcap": 5.0, "scale": 0.2, "kv_start": 3}], ids=["bare", "options"])
@pytest.mark.parametrize("kind", [{}, {"capacity": 259}, {"sliding_window": 8}, {"quantize": "int8"}], ids=str)
def test_a_step_is_one_op_and_gives_the_bits_of_its_two_halves(device, kind, options):
    _, span = sequence(device, 260)
    cache, halved = (poisoned_cache(2, 3, 64, device=device, **kind) for _ in range(2))
    steps, ops = [span(nth, nth + 1) for nth in range(254, 260)], []
    for each in (cache, halved):
        each.append(*span(0, 254)[1:])
    for q, k, v in steps[:5]:
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            out = cache(q, k, v, **options)
        ops = [event.name for event in profile.events() if event.cpu_parent is None and "::" in event.name]
        halved.append(k, v)
        assert same_bits(out, halved.attend(q, **options))
    assert (ops, cache.length.item()) == (["fm_attn::cache_step"], 259)
    if "capacity" in kind:
        with pytest.raises(ValueError, match="capacity of 259"):
            cache(*steps[5])


def test_eager_steps_read_nothing_back(gpu):
    _, span = sequence(gpu, 300)
    cache = new_cache(gpu, None)
    with torch.inference_mode(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        cache.append(*span(0, 256)[1:])
        cache(*span(256, 257))
        cache.rollback(1)
        cache.reset()
        cache(*span(0, 1))
    names = {event.name for event in profile.events()}
    assert "fm_attn::cache_step" in names
    assert not {"aten::item", "aten::cat"} & set(names)  # the lengths are joined to be read


def test_length_is_the_truth(device):
    (q, k, v), span = sequence(device, 9)
    cache = new_cache(device, 12)
    cache.append(k, v)
    cache.length.fill_(4)
    assert_accurate(cache(*span(4, 6)), q[:, :, 4:6], k, v, causal=True, kv_len=6)


def test_a_replaced_length_is_the_truth_too():
    (q, k, v), _ = sequence("cpu", 4)
    cache = new_cache("cpu", 4)
    cache.keys, cache.values, cache.length = k, v, torch.tensor(4, dtype=torch.int32)
    assert_accurate(cache.attend(q), q, k, v, causal=True)


def test_a_refused_append_does_not_grow_the_cache():
    cache = new_cache("cpu", None)
    keys = cache.keys
    with pytest.raises(ValueError, match="head count 1"):
        cache.append(*torch.zeros(2, 2, 1, 1000, 64))
    assert cache.keys is keys


def test_as_a_module(device):
    (q, k, v), span = sequence("cpu", 9)
    with torch.inference_mode():
        cache = fa.KVCache(2, 3, 64, 12)
    cache.append(*span(0, 8)[1:])
    assert not cache.state_dict()
    moved = copy.deepcopy(cache).to(device)
    assert_accurate(moved(*(x.to(device) for x in span(8, 9))), q[:, :, 8:], k, v, causal=True)
    assert (cache.length.item(), moved.length.item()) == (8, 9)


def test_autocast_leaves_the_storage_alone(device):
    (q, k, v), _ = sequence(device, 5)
    cache = new_cache(device, 8, dtype=torch.bfloat16)
    with torch.autocast(device, dtype=torch.bfloat16):
        out = cache(q, k, v.bfloat16())
    assert same_bits(cache.keys[:, :, :5], k.bfloat16())
    assert_accurate(out, q.bfloat16(), k.bfloat16(), v.bfloat16(), causal=True)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"capacity": 0}, ValueError, "capacity is 0"),
        ({"capacity": 2**24 + 1}, ValueError, "at most 16777216"),
        ({"capacity": 2.5}, TypeError, "capacity is 2.5"),
        ({"head_dim": 0}, ValueError, "head_dim is 0"),
        ({"value_dim": 577}, ValueError, "value_dim is 577"),
        ({"sliding_window": 0}, ValueError, "sliding_window is 0"),
        ({"sliding_window": 9, "capacity": 8}, ValueError, "capacity is 8, but it must be at least 9"),
        ({"dtype": torch.float64}, TypeError, "torch.float64"),
        ({"quantize": "int2"}, ValueError, "quantize is 'int2', but it must be 'int8', 'int4' or None"),
    ],
)
def test_bad_construction(arguments, error, message):
    with pytest.raises(error, match=message):
        fa.KVCache(**{"batch": 1, "kv_heads": 2, "head_dim": 64, **arguments})
