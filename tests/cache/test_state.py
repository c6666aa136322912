"""A `KVCache` that is resized, read, edited, moved, copied and pickled."""

import copy

import pytest
import torch
from support import assert_accurate, make_inputs, needs_jit_trace, same_bits
from support.caches import Waits, as_stored, pickled, poisoned_cache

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


LENGTH_WRITES = {
    "data": lambda cache, n: cache.length.data.fill_(n),
    "new data": lambda cache, n: setattr(cache.length, "data", torch.full_like(cache.length, n)),
    "assignment": lambda cache, n: setattr(cache, "length", torch.tensor(n).to(cache.keys.device)),
}


@KINDS
@pytest.mark.parametrize("write", LENGTH_WRITES)
def test_every_call_follows_a_length_that_the_user_writes(device, kind, write):
    def written(n, tokens=5):
        filled = Filled(kind, device, tokens=5)
        filled.cache.rollback(5 - tokens)
        LENGTH_WRITES[write](filled.cache, n)
        return filled

    filled = written(0)
    filled.assert_continues(filled.cache, tokens=0)
    assert filled.cache.num_tokens == 2
    with pytest.raises(ValueError, match="holds only 2 tokens"):
        written(2).cache.rollback(3)
    filled = written(5, tokens=1)
    filled.cache.reorder([1, 0])
    filled.cache.rollback(2)
    filled.assert_continues(filled.cache, tokens=3, rows=[1, 0])


def test_a_mask_is_held_to_the_true_length(device):
    filled = Filled({}, device)
    filled.cache.length.data.zero_()
    step = filled.span(0, 2)
    assert_accurate(filled.cache(*step, mask=torch.ones(2, dtype=torch.bool).to(device)), *step, causal=True)


def test_on_the_cpu_a_step_grows_the_cache_for_a_length_from_numpy():
    filled = Filled({}, tokens=28)
    filled.cache.rollback(28)
    filled.cache.length.numpy().fill(28)
    q, k, v = filled.span(0, 30)
    both = (torch.cat([rows[:, :, :28], rows], dim=2) for rows in (k, v))
    assert_accurate(filled.cache(q, k, v), q, *both, causal=True)


def test_a_ring_whose_length_is_zeroed_forgets_what_it_had_lost(device):
    filled = Filled({"sliding_window": 6, "capacity": 10}, device, tokens=28)
    filled.cache.rollback(1)
    filled.cache.length.data.zero_()
    filled.cache.append(*filled.span(0, 9)[1:])
    filled.cache.rollback(8)
    filled.assert_continues(filled.cache, tokens=1)


@pytest.mark.parametrize("kind", [{}, {"sliding_window": 6, "capacity": 10}], ids=str)
def test_a_caller_who_reads_the_length_makes_no_step_wait(gpu, kind):
    filled = Filled(kind, tokens=1)
    cache, filled.device = filled.cache.to(gpu), gpu
    steps = [filled.span(0, tokens) for tokens in (1, 30, 1, 3)]
    with Waits() as waits:
        for q, k, v in steps:
            last = cache.length + (q.shape[2] - 1)
            cache(q, k, v)
            cache.attend(q[:, :, -1:])
            cache.reorder([1, 0])
    assert (waits.ops, last.item()) == ([], 35)


@KINDS
def test_assigned_buffers_are_used_and_checked(kind):
    filled = Filled(kind)
    cache = filled.cache
    with torch.inference_mode():
        cache.values, cache.length = -cache.values, cache.length + 0
    filled.whole[2].neg_()
    filled.assert_continues(cache)
    with pytest.raises(ValueError, match=r"keys requires a gradient.*detach"):
        cache.keys = cache.keys.float().requires_grad_()
    with pytest.raises(TypeError, match="must be an int32 scalar"):
        cache.length = torch.tensor([3, 3])


def test_the_capacity_follows_assigned_buffers():
    filled = Filled({"capacity": 40})
    cache = filled.cache
    cache.keys, cache.values = cache.keys[:, :, :19], cache.values[:, :, :19]
    filled.assert_continues(cache)
    with pytest.raises(ValueError, match="its capacity of 19"):
        cache(*filled.span(19, 20))


def replace_buffers(model, device):
    """As transformers' `from_pretrained` does."""
    for name, buffer in list(model[0].named_buffers()):
        setattr(model[0], name, torch.empty_like(buffer, device=device))


WAYS_OFF_META = {
    "to_empty": lambda model, device: model.to_empty(device=device),
    "assign": lambda model, device: (model.load_state_dict({}, assign=True), model.to(device)),
    "setattr": replace_buffers,
}


@KINDS
@pytest.mark.parametrize(("start", "way"), [("cpu", "to_empty"), *(("meta", way) for way in WAYS_OFF_META)])
def test_a_cache_made_without_data_starts_empty(device, kind, start, way):
    filled = Filled(kind, device)
    with torch.device(start):
        model = torch.nn.Sequential(fa.KVCache(2, 3, 64, **kind))
    model[0].append(*(rows.to(start) for rows in filled.whole[1:]))
    torch.use_deterministic_algorithms(True)  # which fills what is allocated with huge numbers
    try:
        WAYS_OFF_META[way](model, device)
    finally:
        torch.use_deterministic_algorithms(False)
    assert model[0].num_tokens == 0
    filled.assert_continues(model[0], tokens=0)


def test_a_meta_cache_refuses_real_tokens():
    cache = fa.KVCache(2, 3, 64, device="meta")
    with pytest.raises(ValueError, match="meta"):
        cache(*Filled({}).span(0, 2))
    assert cache.num_tokens == 0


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
    model = torch.nn.Sequential(filled.cache).type(torch.float32).to(memory_format=torch.channels_last)
    filled.assert_continues((model.share_memory() if device == "cpu" else model)[0])


def test_channels_last_moves_no_buffer_even_of_one_head():
    cache = fa.KVCache(2, 1, 8, 4, quantize="int8")
    before = [*cache.buffers()]
    assert all(a is b for a, b in zip(cache.to(memory_format=torch.channels_last).buffers(), before, strict=True))


@pytest.mark.parametrize("kind", [{"capacity": 40}, {"sliding_window": 6, "capacity": 10}], ids=str)
def test_a_graph_writes_the_length_and_asks_for_more_recent_tokens_than_there_are(kind):
    def shortened(cache, k, v):
        cache.length -= 1
        return cache.recent(9, k, v)

    torch.compiler.reset()
    filled = Filled(kind, tokens=4)
    view = torch.compile(shortened, backend="aot_eager", fullgraph=True)(filled.cache, *filled.span(3, 5)[1:])
    assert torch.equal(view.k[:, :, : view.kv_len.unique()], filled.span(0, 5)[1])
    filled.assert_continues(filled.cache, tokens=3)


@KINDS
@needs_jit_trace
@pytest.mark.filterwarnings("ignore")
@needs_jit_trace
def test_jit_trace_is_refused(kind):
    filled = Filled(kind)
    with pytest.raises(ValueError, match=r"torch\.jit\.trace would freeze"):
        torch.jit.trace(filled.cache, tuple(filled.span(17, 18)))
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


@pytest.mark.parametrize("kind", [{}, {"sliding_window": 6}], ids=str)
def test_recent_tokens_can_be_written_back_at_an_odd_head_size(device, kind):
    cache, k, v = (
        fa.KVCache(1, 2, 5, value_dim=11, device=device, **kind),
        torch.randn(1, 2, 4, 5),
        torch.randn(1, 2, 4, 11),
    )
    cache.append(k.to(device), v.to(device))
    cache.overwrite(*(2 * rows + 1 for rows in cache.recent()[:2]))
    for rows, given in zip(cache.recent()[:2], (k, v), strict=True):
        assert torch.equal(rows.cpu(), torch.nn.functional.pad(2 * given + 1, (0, -given.shape[3] % 8)))
