"""A `KVCache` that is resized, read, edited, moved, copied and pickled."""

import copy
import io

import pytest
import torch
from support import assert_accurate, make_inputs, same_bits
from support.caches import as_stored, poisoned_cache

import torch_fm_attn as fa
from torch_fm_attn import reference

KINDS = pytest.mark.parametrize(
    "kind", [{}, {"capacity": 40}, {"sliding_window": 6, "capacity": 10}, {"quantize": "int8"}], ids=str
)


class Filled:
    """A cache that holds the first `tokens` of 30."""

    def __init__(self, kind, device="cpu", tokens=17):
        self.whole, self.device = make_inputs((9, 3, 64), 30, 30, peaked=True), device
        self.cache = poisoned_cache(2, 3, 64, device=device, **kind)
        self.cache.append(*self.span(0, tokens)[1:])

    def span(self, start, end, rows=slice(None)):
        return [tensor[rows, :, start:end].to(self.device) for tensor in self.whole]

    def assert_continues(self, cache, tokens=17, rows=slice(None)):
        q, k, v = (tensor[rows, :, : tokens + 2] for tensor in self.whole)
        window = {"window_size": (cache.sliding_window - 1, 0)} if cache.sliding_window else {}
        out = cache(*self.span(tokens, tokens + 2, rows))
        assert_accurate(out, q[:, :, tokens:], *as_stored(cache, k, v), causal=True, **window)
        assert cache.length.item() == tokens + 2


@KINDS
@pytest.mark.parametrize("indices", [[1], [1, 0, 1]], ids=str)
def test_the_indices_of_a_reorder_become_the_batch(device, kind, indices):
    filled = Filled(kind, device)
    filled.cache.reorder(indices)
    assert len(filled.cache.keys) == len(indices)
    filled.assert_continues(filled.cache, rows=indices)


@KINDS
def test_reserving_keeps_the_tokens(device, kind):
    filled = Filled(kind, device)
    filled.cache.reserve(3)
    filled.cache.reserve(300)
    assert (filled.cache.keys.shape[2], filled.cache.capacity) == (300, 300 if "capacity" in kind else None)
    filled.assert_continues(filled.cache)


def test_a_widened_ring_does_not_hold_what_it_had_lost():
    cache = Filled({"sliding_window": 6, "capacity": 10}).cache
    cache.reserve(100)
    with pytest.raises(ValueError, match="a rollback of only 5"):
        cache.rollback(6)


@KINDS
def test_recent_tokens_come_oldest_first_and_change_nothing(device, kind):
    filled = Filled(kind, device)
    recent = filled.cache.recent(9, *filled.span(17, 19)[1:])
    expected = as_stored(filled.cache, *(rows[:, :, 8:19] for rows in filled.whole[1:]))
    for rows, exponents, wanted in zip(recent[:2], recent[-2:], expected, strict=True):
        assert torch.equal(rows.cpu() if exponents is None else reference.dequantize(rows, exponents), wanted)
    filled.assert_continues(filled.cache)


def test_a_view_is_what_attention_takes(device):
    filled = Filled({}, device)
    view, q = filled.cache.view(), filled.span(16, 17)[0]
    assert view.k is filled.cache.keys
    assert_accurate(fa.attention(q, view.k, view.v, kv_len=view.kv_len), q, *filled.span(0, 17)[1:])


@KINDS
def test_a_length_that_is_written_unseen_counts(device, kind):
    filled = Filled(kind, device, tokens=5)
    filled.cache.length.data.zero_()
    filled.assert_continues(filled.cache, tokens=0)


@KINDS
def test_a_cache_made_on_the_meta_device_starts_empty(device, kind):
    with torch.device("meta"):
        module = torch.nn.Sequential(fa.KVCache(2, 3, 64, **kind))
    torch.use_deterministic_algorithms(True)  # which fills what is allocated with huge numbers
    try:
        module.to_empty(device=device)
    finally:
        torch.use_deterministic_algorithms(False)
    Filled(kind, device).assert_continues(module[0], tokens=0)


def pickled(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@KINDS
@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy, pickled])
def test_a_copy_is_on_its_own_and_works_outside_inference_mode(kind, duplicate):
    filled = Filled(kind)
    with torch.inference_mode():
        twin = duplicate(filled.cache)
    twin.rollback(2)
    twin.append(*filled.span(20, 22)[1:])
    filled.assert_continues(filled.cache)
    twin.rollback(2)
    filled.assert_continues(twin, tokens=15)


@KINDS
def test_conversions_keep_a_cache_usable(device, kind):
    filled = Filled(kind, device)
    with torch.inference_mode():
        filled.cache.cpu().double().float().to(device)
    torch.nn.Sequential(filled.cache).to(memory_format=torch.channels_last)
    filled.assert_continues(filled.cache)


def test_a_pickle_of_a_later_format_is_refused():
    cache = fa.KVCache(1, 1, 8)
    with pytest.raises(ValueError, match="saved in format 3"):
        fa.KVCache.__new__(fa.KVCache).__setstate__(cache.__getstate__() | {"format": 3})


def test_the_length_may_serve_as_kv_start(device):
    filled = Filled({}, device)
    step, twin = filled.span(17, 19), copy.deepcopy(filled.cache)
    assert same_bits(filled.cache(*step, kv_start=filled.cache.length), twin(*step, kv_start=17))


def test_attending_writes_nothing():
    class Attending(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = Filled({"capacity": 40}).cache

        def forward(self, q):
            return self.cache.attend(q)

    module, queries = Attending(), torch.randn(3, 2, 9, 1, 64)
    assert same_bits(torch.vmap(module)(queries), torch.stack([module(q) for q in queries]))
    assert torch.export.export(module, (queries[0],)).run_decompositions().graph_signature.buffers_to_mutate == {}


def test_a_step_on_the_meta_device_is_checked():
    cache, (q, k, v) = copy.deepcopy(fa.KVCache(2, 3, 64, device="meta")), Filled({}).span(0, 2)
    assert cache(q.to("meta"), k.to("meta"), v.to("meta")).shape == q.shape
    with pytest.raises(ValueError, match="q has 8 heads"):
        cache(q[:, :8].to("meta"), k.to("meta"), v.to("meta"))


def test_a_subclass_may_keep_its_own_sizes():
    cache = fa.KVCache(2, 3, 64, 40)
    cache.batch, cache.dtype, cache.capacity = 2, torch.float32, 40
    Filled({}).assert_continues(cache, tokens=0)


def test_a_long_chunk_copies_no_window_until_the_ring_wraps(device):
    filled = Filled({"sliding_window": 20, "capacity": 21}, device, tokens=3)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        out = filled.cache(*filled.span(3, 21))
    assert "aten::index_select" not in {event.name for event in profile.events()}
    assert_accurate(out, filled.span(3, 21)[0], *filled.span(0, 21)[1:], causal=True, window_size=(19, 0))
