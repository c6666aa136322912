"""`KVCache(sliding_window=...)`."""

import itertools
import random

import pytest
import torch
from support import MOSTLY_FLOAT16, assert_accurate, make_inputs, on_device, same_bits
from support.caches import poisoned_cache


class Sequence:
    """A ring, beside the whole history that it should stand for."""

    def __init__(self, device, window, capacity=None, dtype=torch.float32, wrap=lambda function: function):
        self.device, self.dtype, self.window = device, dtype, (window - 1, 0)
        self.cache = poisoned_cache(2, 1, 64, capacity, sliding_window=window, dtype=dtype, device=device)
        self.call = wrap(self.cache)
        self.k = self.v = torch.zeros(2, 1, 0, 64, dtype=dtype)

    def new(self, tokens):
        q, k, v = make_inputs((3, 1, 64), tokens, tokens, dtype=self.dtype, peaked=True)
        self.k, self.v = torch.cat([self.k, k], dim=2), torch.cat([self.v, v], dim=2)
        return [tensor.to(self.device) for tensor in (q, k, v)]

    def check(self, out, q, lse=None, **options):
        assert_accurate(out, q, self.k, self.v, lse, causal=True, window_size=self.window, **options)

    def step(self, tokens, **options):
        q, k, v = self.new(tokens)
        out, lse = self.call(q, k, v, return_lse=True, **on_device(options, self.device))
        self.check(out, q, lse, **options)

    def forget(self, tokens):
        kept = self.k.shape[2] - tokens
        self.k, self.v = self.k[:, :, :kept], self.v[:, :, :kept]


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
@pytest.mark.parametrize(("window", "capacity"), [(1, 1), (8, 8), (40, None)])
def test_chunks_of_any_length(device, window, capacity, dtype):
    sequence = Sequence(device, window, capacity, dtype)
    keys = sequence.cache.keys
    for tokens in (0, 30, 1, 17, 18, 1, 2, 130, 1, 17):
        sequence.step(tokens)
    assert sequence.cache.length.item() == 217
    assert sequence.cache.keys is keys and keys.shape[2] == (capacity or window + 16)


def test_a_ring_long_enough_to_be_split(gpu):
    sequence = Sequence(gpu, 200, None, torch.float16)
    for tokens in (215, 1, 1, 90, 1):
        sequence.step(tokens)


def test_every_rotation_with_options(any_path):
    sequence = Sequence(any_path, 35, 37)
    options = {"softcap": 6.0, "sinks": torch.randn(3), "alibi_slopes": torch.rand(3) / 8}
    for tokens in (36, *[1] * 38, 3, 4):
        sequence.step(tokens, kv_start=torch.tensor([0, 30]), **options)
    for tokens in (2, 9):
        sequence.step(tokens, kv_start=70)


def test_a_step_reads_the_ring_in_place(device):
    sequence = Sequence(device, 8)
    sequence.step(50)
    inputs = sequence.new(17)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        sequence.cache(*inputs)
    names = {event.name for event in profile.events()}
    assert "fm_attn::cache_step" in names
    assert not names & {"aten::cat", "aten::index_select", "aten::clone", "aten::item"}


def test_rollback_and_attend_reach_as_far_as_the_capacity(device):
    sequence = Sequence(device, 8, 12)
    cache = sequence.cache
    q, k, v = sequence.new(40)
    cache.append(k, v)
    sequence.check(cache.attend(q[:, :, -5:]), q[:, :, -5:])
    before = [buffer.clone() for buffer in cache.buffers()]
    with pytest.raises(ValueError, match="q has 6 tokens"):
        cache.attend(q[:, :, -6:])
    with pytest.raises(ValueError, match="q has 7 tokens"):
        cache(q[:, :, -7:], k[:, :, :1], v[:, :, :1])
    with pytest.raises(ValueError, match="only 5"):
        cache.rollback(6)
    assert all(same_bits(*pair) for pair in zip(cache.buffers(), before, strict=True))

    cache.rollback(3)
    with pytest.raises(ValueError, match="only 2"):  # the three forgotten tokens have still overwritten their slots
        cache.rollback(3)
    cache.rollback(2)
    sequence.forget(5)
    sequence.step(2)
    cache.reset()
    sequence.forget(37)
    sequence.step(12)
    cache.rollback(12)


@pytest.mark.parametrize("seed", range(5))
def test_a_random_history_is_right_or_refused(seed):
    draw = random.Random(seed)
    sequence = Sequence("cpu", draw.randint(1, 9), draw.randint(9, 14))
    refused = 0
    for _ in range(60):
        sequence.step(draw.choice([1, 1, 2, 5, 20]))
        for tokens in (draw.randint(0, 4), draw.randint(0, 14)):
            try:
                sequence.cache.rollback(tokens)
            except ValueError:
                refused += 1
            else:
                sequence.forget(tokens)
    assert 0 < refused < 120


def test_reorder(device):
    sequence = Sequence(device, 8)
    sequence.step(30)
    sequence.cache.reorder([1, 1])
    sequence.k, sequence.v = sequence.k[[1, 1]], sequence.v[[1, 1]]
    sequence.step(1)


def test_the_last_positions_that_the_length_can_count(device):
    sequence = Sequence(device, 8)
    sequence.cache.length.fill_(2**31 - 13)
    sequence.cache.append(*sequence.new(10)[1:])
    sequence.step(2)
    with pytest.raises(ValueError, match="would pass 2147483647"):
        sequence.cache.append(*sequence.new(1)[1:])


@pytest.mark.parametrize("option", [{"mask": torch.ones(1, dtype=torch.bool)}, {"window_size": (3, 0)}])
def test_a_ring_takes_no_mask_or_window(option):
    with pytest.raises(ValueError, match="a cache with a sliding_window takes none"):
        Sequence("cpu", 8).step(1, **option)


def test_compiled_steps_and_rollbacks_mix_with_eager_ones(device):
    torch.compiler.reset()

    def compiled(function):
        return torch.compile(function, backend="aot_eager", fullgraph=True)

    sequence = Sequence(device, 8, 12, wrap=compiled)
    for tokens, wrap in itertools.product((20, 1, 1), (compiled, lambda cache: cache)):
        sequence.call = wrap(sequence.cache)
        sequence.step(tokens)
    compiled(sequence.cache.rollback)(4)
    sequence.forget(4)
    with pytest.raises(ValueError, match="only 1"):
        sequence.cache.rollback(2)
    q = sequence.new(2)[0]
    assert compiled(sequence.cache.attend)(q).isnan().all()
    compiled(sequence.cache.rollback)(2)
    for tokens in (1, 20):
        assert compiled(sequence.cache)(*sequence.new(tokens)).isnan().all()


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(
    ("option", "message"),
    [
        ({"softcap": -1.0}, "softcap is -1"),
        ({"kv_start": -5}, "kv_start is -5"),
        ({"kv_start": torch.ones(2)}, "integer"),
    ],
)
def test_a_refused_compiled_call_leaves_the_ring_untouched(tokens, option, message):
    torch.compiler.reset()
    sequence = Sequence("cpu", 4, 4)
    sequence.step(9)
    before = [buffer.clone() for buffer in sequence.cache.buffers()]
    with pytest.raises(Exception, match=message):
        torch.compile(sequence.cache, backend="eager", fullgraph=True)(*sequence.new(tokens), **option)
    assert all(same_bits(*pair) for pair in zip(sequence.cache.buffers(), before, strict=True))


def test_one_exported_graph_takes_any_chunk():
    sequence = Sequence("cpu", 8)
    shapes = ({2: torch.export.Dim("tokens", max=100)},) * 3
    step = torch.export.export(sequence.cache, make_inputs((3, 1, 64), 5, 5), dynamic_shapes=shapes).module()
    for tokens in (3, 50, 1, 20):
        q, k, v = sequence.new(tokens)
        sequence.check(step(q, k, v), q)
