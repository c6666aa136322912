"""Wherever a change to a cache is stopped, the cache is in the old state or the new one, and goes on from there."""

import pytest
import torch
import transformers
from support import SIMULATED, make_inputs
from support.interrupts import each_stopped_run, interrupted_at_line, out_of_memory_at_op

import torch_fm_attn as fa
from torch_fm_attn import hf
from torch_fm_attn._extension.tuning import tuned

STOPS = pytest.mark.parametrize("stop", [interrupted_at_line, out_of_memory_at_op])
KINDS = {
    "growing": {},
    "fixed int8": {"capacity": 400, "quantize": "int8"},
    "ring": {"sliding_window": 6, "capacity": 10},
}
CHANGES = {
    "step": lambda cache, q, k, v: cache(q[:, :, :1], k[:, :, :1], v[:, :, :1], softcap=9.0, return_lse=True),
    "prompt": lambda cache, q, k, v: cache(q, k, v),
    "append": lambda cache, q, k, v: cache.append(k, v),
    "reorder": lambda cache, q, k, v: cache.reorder([1, 0]),
    "reorder to more rows": lambda cache, q, k, v: cache.reorder([1, 0, 1]),
    "reserve": lambda cache, q, k, v: cache.reserve(500),
    "rollback": lambda cache, q, k, v: cache.rollback(2),
    "reset": lambda cache, q, k, v: cache.reset(),
    "overwrite": lambda cache, q, k, v: cache.overwrite(k[:, :, :3], v[:, :, :3]),
    "half": lambda cache, q, k, v: cache.half(),
}


def rows(tokens):
    return make_inputs((2, 1, 8), tokens, tokens)


def assert_old_or_new(stop, make, change, observe):
    old, states = observe(make()), [observe(subject) for subject in each_stopped_run(stop, make, change)]
    assert len(states) > 1
    assert [nth for nth, state in enumerate(states) if state not in (old, states[-1])] == []


@STOPS
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("kind", KINDS)
def test_a_cache(kind, change, stop):
    first, new, next_token = rows(20), rows(300), rows(1)

    def make():
        cache = fa.KVCache(2, 1, 8, **KINDS[kind])
        cache.append(*first[1:])
        return cache

    def observe(cache):
        dtype = next(buffer.dtype for buffer in cache.buffers() if buffer.is_floating_point())
        out = cache(*(token[:1].expand(len(cache.keys), -1, -1, -1).to(dtype) for token in next_token))
        return cache.num_tokens, cache.length.item(), cache.capacity, out.tolist()

    assert_old_or_new(stop, make, lambda cache: CHANGES[change](cache, *new), observe)


LAYER_CHANGES = {
    "token": lambda layer, k, v: layer.update(k[:, :, :1], v[:, :, :1]),
    "prompt": lambda layer, k, v: layer.update(k, v),
    "reorder": lambda layer, k, v: layer.reorder_cache(torch.tensor([1, 0])),
    "token with gradients on": torch.enable_grad()(lambda layer, k, v: layer.update(k[:, :, :1], v[:, :, :1])),
    "crop": lambda layer, k, v: layer.crop(-2),
}


@STOPS
@pytest.mark.parametrize("change", LAYER_CHANGES)
@pytest.mark.parametrize(("index", "capacity"), [(0, None), (1, None), (1, 400)], ids=["ring", "growing", "fixed"])
@torch.no_grad()
def test_a_layer_of_a_transformers_cache(index, capacity, change, stop):
    config = transformers.Gemma2Config(num_hidden_layers=2, sliding_window=6)
    first, new, last = rows(20)[1:], rows(300)[1:], rows(2)[1:]

    def make():
        layer = hf.Cache(config, capacity).layers[index]
        layer.update(*first)
        return layer

    def observe(layer):
        return [stored.tolist() for stored in layer.update(*last)], int(layer.get_seq_length())

    assert_old_or_new(stop, make, lambda layer: LAYER_CHANGES[change](layer, *new), observe)


WHOLE_CHANGES = {
    "reorder": lambda cache: cache.reorder_cache(torch.tensor([1, 0])),
    "repeat": lambda cache: cache.batch_repeat_interleave(2),
    "crop": lambda cache: cache.crop(-2),
    "reset": lambda cache: cache.reset(),
}


def filled_transformers_cache(capacity=None, tokens=20):
    kinds = ["full_attention", "sliding_attention"]
    config = transformers.Gemma2Config(
        num_hidden_layers=2, layer_types=kinds, sliding_window=6, attn_implementation="fm_attn"
    )
    cache, keys = hf.Cache(config, capacity), torch.arange(16.0 * tokens).view(2, 1, tokens, 8)
    for index in range(2):
        cache.update(keys, -keys, index)
    return cache


def contents(cache):
    return [keys.tolist() if cache.get_seq_length(nth) else None for nth, (keys, *_) in enumerate(cache)]


@STOPS
@pytest.mark.parametrize(
    ("change", "capacity"), [("reorder", None), ("crop", None), *((name, 40) for name in WHOLE_CHANGES)]
)
@torch.no_grad()
def test_the_layers_of_a_transformers_cache_change_together(capacity, change, stop):
    assert_old_or_new(stop, lambda: filled_transformers_cache(capacity), WHOLE_CHANGES[change], contents)


@torch.no_grad()
def test_a_crop_that_a_ring_refuses_leaves_the_other_layers_alone():
    cache = filled_transformers_cache(tokens=40)
    with pytest.raises(ValueError, match="a rollback of only 17"):
        cache.crop(-18)
    assert contents(cache) == contents(filled_transformers_cache(tokens=40))


@torch.no_grad()
def test_a_change_that_cannot_be_finished_is_refused_until_a_reset():
    def fail(indices):
        raise torch.OutOfMemoryError

    cache = filled_transformers_cache()
    cache.layers[0].reorder_cache = fail
    with pytest.raises(torch.OutOfMemoryError):
        WHOLE_CHANGES["reorder"](cache)
    with pytest.raises(ValueError, match=r"changed some layers: reset\(\) it"):
        cache.get_mask_sizes(1, 0)
    cache.reset()
    assert cache.get_mask_sizes(1, 0) == (1, 0)


@pytest.mark.mps
@pytest.mark.skipif(not SIMULATED, reason="needs the simulator: use tests/simulate")
def test_a_step_whose_attention_cannot_be_launched_writes_nothing(monkeypatch):
    q, k, v = (tensor.to("mps") for tensor in rows(1))
    cache = fa.KVCache(2, 1, 8, 4, sliding_window=4, device="mps")
    for _ in range(4):
        cache(q, k, v)
    before = cache.keys.cpu()
    monkeypatch.setenv("FM_ATTN_SIMULATED_MAX_THREADS", "128")  # enough for the append alone
    with tuned(simdgroups=8), pytest.raises(RuntimeError, match="threads in a threadgroup of decode"):
        cache(q, -k, v)
    assert (cache.length.item(), cache.num_tokens) == (4, 4)
    assert torch.equal(cache.keys.cpu(), before)
