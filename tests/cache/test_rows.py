"""Rows of different lengths, and RoPE in the step: what the random sequences of test_row_sequences.py leave out."""

import copy
import math

import pytest
import torch
from support import assert_accurate, make_inputs, on_device, same_bits
from support.caches import Waits, poisoned_cache
from torch._dynamo.testing import CompileCounterWithBackend

import torch_fm_attn as fa

KINDS = pytest.mark.parametrize("kind", [{}, {"capacity": 60}, {"sliding_window": 6, "capacity": 10}], ids=str)
ANGLES = torch.arange(60.0)[:, None] * 0.9 ** torch.arange(32)
ROTARY = {"rotary_cos": ANGLES.cos(), "rotary_sin": ANGLES.sin()}


def new_rows(tokens, device="cpu", batch=3):
    return [rows.to(device) for rows in make_inputs((9, 3, 64), tokens, tokens, batch=batch, peaked=True)]


def ragged(device="cpu", **kind):
    cache = poisoned_cache(3, 3, 64, device=device, **kind)
    cache.append(*new_rows(20, device)[1:], counts=[20, 0, 7])
    return cache


@pytest.mark.parametrize("tokens", [1, 70])
def test_padding_gives_zeros_on_every_path(any_path, tokens):
    """The mask is long enough to be labeled, and is not the same for all tokens."""
    past, counts = [280, 0, 31, 260], [tokens, tokens // 2, 0, 1]
    q, k, v = make_inputs((9, 3, 64), tokens, 350, batch=4, peaked=True)
    mask, sinks = torch.rand(tokens, 350) < 0.8, torch.randn(9)
    cache = poisoned_cache(4, 3, 64, 350, device=any_path)
    cache.append(k.to(any_path), v.to(any_path), counts=past)
    new = [torch.stack([rows[row, :, start : start + tokens] for row, start in enumerate(past)]) for rows in (k, v)]
    options = on_device({"mask": mask, "sinks": sinks}, any_path)
    out, lse = (
        part.cpu()
        for part in cache(*(rows.to(any_path) for rows in (q, *new)), counts=counts, return_lse=True, **options)
    )
    for row, (start, count) in enumerate(zip(past, counts, strict=True)):
        own, end = slice(row, row + 1), start + count
        expected = q[own, :, :count], k[own, :, :end], v[own, :, :end]
        assert_accurate(
            out[own, :, :count], *expected, lse[own, :, :count], causal=True, mask=mask[:count, :end], sinks=sinks
        )
        assert not out[row, :, count:].any()


def test_more_rows_than_lanes(device):
    cache, lengths = poisoned_cache(70, 1, 8, 9, device=device), torch.arange(70) % 7
    rows = torch.ones(70, 1, 6, 8).to(device)
    cache.append(rows, rows, counts=lengths.to(device))
    cache(*[rows[:, :, :2]] * 3, counts=(torch.arange(70) == 69).long().to(device) * 2)
    assert (cache.lengths.tolist(), cache.length.item()) == ([*lengths[:69].tolist(), 8], 8)


def test_lengths_is_a_snapshot(device):
    cache = ragged(device)
    before = cache.lengths
    before += 1
    cache.rollback([2, 0, 7])
    assert (before.tolist(), cache.lengths.tolist(), before.dtype) == ([21, 1, 8], [18, 0, 0], torch.int32)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rope_is_the_usual_formula_at_each_rows_own_positions(device, interleaved):
    def rotated(rows):
        pairs = rows.double().unflatten(3, (32, 2)) if interleaved else rows.double().unflatten(3, (2, 32)).mT
        turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * (1j * ANGLES[:30].double()).exp())
        return (turned if interleaved else turned.mT).flatten(3).float()

    q, k, v = make_inputs((9, 3, 64), 30, 30)
    cache, rotary = (
        poisoned_cache(2, 3, 64, device=device),
        on_device(ROTARY, device) | {"rotary_interleaved": interleaved},
    )
    cache.append(k.to(device), v.to(device), counts=[29, 4], **rotary)
    step = [torch.stack([rows[0, :, 29:], rows[1, :, 4:5]]).to(device) for rows in (q, k, v)]
    out = cache(*step, **rotary)
    assert same_bits(cache.attend(step[0], **rotary), out)
    for row, end in enumerate((30, 5)):
        inputs = (rows[row : row + 1, :, :end] for rows in (rotated(q), rotated(k), v))
        torch.testing.assert_close(out[row].cpu(), fa.reference.attention(*inputs, causal=True)[0][0, :, -1:].float())


REFUSALS = {
    "a count above T": (lambda cache: cache(*new_rows(2), counts=[1, 3, 0]), ValueError, "from 0 to 2"),
    "a negative count": (lambda cache: cache(*new_rows(2), counts=torch.tensor([1, -1, 0])), ValueError, "from 0 to 2"),
    "too few counts": (lambda cache: cache(*new_rows(2), counts=[1, 1]), ValueError, "each of the 3 rows"),
    "float counts": (lambda cache: cache(*new_rows(2), counts=[1.0, 1, 1]), TypeError, "integer tensor"),
    "counts as text": (lambda cache: cache(*new_rows(2), counts="111"), TypeError, "sequence of ints"),
    "counts for other queries": (
        lambda cache: cache(new_rows(1)[0], *new_rows(2)[1:], counts=[1] * 3),
        ValueError,
        "same number",
    ),
    "too long a rollback": (lambda cache: cache.rollback([1, 0, 8]), ValueError, "row 2 of the cache holds only 7"),
    "a rollback of an empty row": (lambda cache: cache.rollback(1), ValueError, "row 1 of the cache holds only 0"),
    "a negative rollback": (lambda cache: cache.rollback([0, 0, -1]), ValueError, "at least 0"),
    "a row past the batch": (lambda cache: cache.reset([0, 3]), ValueError, "from 0 to 2"),
    "rows as bools": (lambda cache: cache.reset([True, False, True]), TypeError, "integer tensor"),
    "a row twice": (lambda cache: cache.copy_rows([1, 1, 0], cache), ValueError, "twice"),
    "too few rows": (lambda cache: cache.copy_rows([1, 0], cache), ValueError, "source has 3 rows"),
    "other heads": (lambda cache: cache.copy_rows([1], fa.KVCache(1, 2, 64)), ValueError, "kv_heads=2"),
    "another window": (
        lambda cache: cache.copy_rows([1], fa.KVCache(1, 3, 64, sliding_window=5)),
        ValueError,
        "sliding_window=5",
    ),
    "no cache": (lambda cache: cache.copy_rows([1], cache.keys), TypeError, "must be a KVCache"),
    "overwriting a short row": (lambda cache: cache.overwrite(*new_rows(1)[1:]), ValueError, "row 1 of the cache"),
    "keys of another batch": (lambda cache: setattr(cache, "keys", cache.keys[:2]), ValueError, "use reorder"),
    "short tables": (
        lambda cache: cache(*new_rows(2), rotary_cos=ANGLES[:21], rotary_sin=ANGLES[:21]),
        ValueError,
        "the 22 tokens",
    ),
    "one table": (lambda cache: cache(*new_rows(2), rotary_cos=ANGLES), ValueError, "go together"),
    "no table": (
        lambda cache: cache.append(*new_rows(2)[1:], rotary_interleaved=True),
        ValueError,
        "rotary_interleaved",
    ),
}


@KINDS
@pytest.mark.parametrize("mistake", REFUSALS)
def test_a_mistake_is_named_and_changes_nothing(kind, mistake):
    cache, (call, error, message) = ragged(**kind), REFUSALS[mistake]
    twin, step = copy.deepcopy(cache), new_rows(2)
    with pytest.raises(error, match=message):
        call(cache)
    assert same_bits(cache(*step), twin(*step))


def test_only_real_tokens_count_against_the_capacity_and_the_tables(device):
    cache, tables = ragged(device, capacity=20), {name: table[:20].to(device) for name, table in ROTARY.items()}
    assert cache(*new_rows(13, device), counts=torch.tensor([0, 13, 13]).to(device), **tables).isfinite().all()
    with pytest.raises(ValueError, match="row 2 of the cache holds 20 tokens, so 2 more would pass its capacity of 20"):
        cache(*new_rows(2, device), counts=torch.tensor([0, 2, 2]).to(device))
    small = poisoned_cache(1, 3, 64, 19, device=device)
    cache.reorder([0])
    with pytest.raises(ValueError, match="source holds 20 tokens"):
        small.copy_rows([0], cache)


def test_rope_may_not_reach_into_the_padding_of_an_odd_head():
    rows = torch.ones(1, 1, 1, 5)
    with pytest.raises(ValueError, match="3 pairs, but the head size is only 5"):
        fa.KVCache(1, 1, 5)(rows, rows, rows, rotary_cos=ANGLES[:, :3], rotary_sin=ANGLES[:, :3])


@KINDS
def test_a_bad_count_on_a_gpu_spoils_its_row_until_a_reset(gpu, kind):
    cache = ragged(gpu, **kind)
    outs = [cache(*new_rows(1, gpu), counts=torch.tensor([1, 2, 1]).to(gpu)), cache(*new_rows(9, gpu))]
    cache.reset([1])
    outs.append(cache(*new_rows(1, gpu)))
    spoiled = [out.isnan().flatten(1).float().mean(1).tolist() for out in outs]
    assert (spoiled, cache.lengths.tolist()) == ([[0, 1, 0], [0, 1, 0], [0, 0, 0]], [31, 1, 18])


@KINDS
@pytest.mark.parametrize("has_used_length", [False, True])
def test_serving_never_waits_for_the_gpu(gpu, kind, has_used_length):
    rotary, step, amounts = on_device(ROTARY, gpu), new_rows(2, gpu), torch.tensor([1, 0, 1]).to(gpu)
    cache, prompt = ragged(gpu, **kind), fa.KVCache(1, 3, 64, device=gpu, **kind)
    prompt.append(*new_rows(4, gpu, batch=1)[1:])

    if has_used_length:
        assert cache.length.shape == ()

    def serve():
        cache(*step, counts=[2, 0, 1], **rotary)
        cache.rollback(amounts if has_used_length else [1, 0, 1])
        cache(*step, counts=amounts, **rotary)
        cache.rollback(amounts)
        cache.reset([1])
        cache.copy_rows([2], prompt)
        cache(*step, **rotary)
        cache.reorder([0, 2, 1])
        cache.attend(step[0][:, :, 1:])

    with Waits() as waits:
        serve()
        assert not waits.ops
        assert (cache.num_tokens, len(waits.ops) > 0) == (23, True)


@pytest.mark.parametrize("kind", [{"capacity": 60}, {"sliding_window": 6, "capacity": 10}], ids=str)
def test_one_graph_serves_while_rows_leave_and_join(device, kind):
    torch.compiler.reset()
    cache, rotary = poisoned_cache(3, 3, 64, device=device, **kind), on_device(ROTARY, device)
    twin, prompt = copy.deepcopy(cache), fa.KVCache(1, 3, 64, device=device, **kind | {"capacity": 30})
    prompt.append(*new_rows(17, device, batch=1)[1:], **rotary)
    backend = CompileCounterWithBackend("inductor" if device == "cpu" else "aot_eager")
    step = torch.compile(lambda *rows, counts: cache(*rows, counts=counts, **rotary), backend=backend, fullgraph=True)
    addresses = [buffer.data_ptr() for buffer in cache.buffers()]
    changes = [
        lambda each: each.copy_rows([0, 2], prompt),
        lambda each: each.reset([0]),
        lambda each: each.rollback([1, 0, 2]),
    ]
    for change, counts in zip([lambda each: None, *changes], ([2, 2, 2], [1, 0, 2], [2, 1, 0], [0, 2, 1]), strict=True):
        change(cache), change(twin)
        rows, counts = new_rows(2, device), torch.tensor(counts).to(device)
        torch.testing.assert_close(step(*rows, counts=counts), twin(*rows, counts=counts, **rotary))
    assert (backend.frame_count, [buffer.data_ptr() for buffer in cache.buffers()]) == (1, addresses)


def test_a_compiled_call_takes_lists_that_change():
    torch.compiler.reset()
    cache = ragged(capacity=60)
    cache.append(*new_rows(5)[1:])
    rollback = torch.compile(lambda n: cache.rollback(n), fullgraph=True)
    for amounts in ([1, 0, 2], [0, 2, 0], [2, 2, 2], 1):
        rollback(amounts)
    assert cache.lengths.tolist() == [21, 0, 7]


def test_a_bad_index_on_a_gpu_spoils_a_row_of_an_equal_batch_for_good(gpu):
    cache = poisoned_cache(3, 3, 64, sliding_window=3, device=gpu)
    cache.reorder(torch.tensor([0, 7, 1]).to(gpu))
    assert cache(*new_rows(9, gpu)).isnan().flatten(1).float().mean(1).tolist() == [0, 1, 0]


def test_the_length_may_serve_as_counts(device):
    cache, step = poisoned_cache(3, 3, 64, device=device), new_rows(9, device)
    cache.append(*new_rows(4, device)[1:])
    twin = copy.deepcopy(cache)
    assert same_bits(cache(*step, counts=cache.length), twin(*step, counts=[4] * 3))


def test_one_row_may_be_an_int_and_counts_may_be_bools():
    cache = ragged()
    cache.reset(0)
    cache(*new_rows(1), counts=torch.tensor([True, False, True]))
    assert cache.lengths.tolist() == [1, 0, 8]


def test_an_exported_step_takes_counts():
    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.cache = ragged(capacity=60)

        def forward(self, q, k, v, counts):
            return self.cache(q, k, v, counts=counts, **ROTARY)

    module, rows = Step(), new_rows(2)
    twin = copy.deepcopy(module)
    program = torch.export.export(module, (*rows, torch.tensor([2, 2, 2]))).module()
    for counts in torch.tensor([[1, 2, 0], [2, 0, 1]]):
        assert same_bits(program(*rows, counts), twin(*rows, counts))


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no cuda device")
def test_a_cuda_graph_serves_while_rows_leave_and_join():
    cache, rotary, rows = ragged("cuda", capacity=60), on_device(ROTARY, "cuda"), new_rows(1, "cuda")
    counts, graph = torch.zeros(3, dtype=torch.int32, device="cuda"), torch.cuda.CUDAGraph()
    cache(*rows, counts=counts, **rotary)
    twin = copy.deepcopy(cache)
    with torch.cuda.graph(graph):
        out = cache(*rows, counts=counts, **rotary)
    for row, new_counts in enumerate(([1, 1, 0], [0, 1, 1], [1, 1, 1])):
        cache.reset([row]), twin.reset([row])
        counts.copy_(torch.tensor(new_counts))
        graph.replay()
        torch.testing.assert_close(out, twin(*rows, counts=new_counts, **rotary))


@KINDS
def test_rows_join_from_another_device_and_from_the_cache_itself(device, kind):
    cache, source = poisoned_cache(3, 3, 64, device=device, **kind), ragged(**kind)
    cache.copy_rows([2, 0, 1], source)
    cache.copy_rows([1, 2, 0], cache)
    step = new_rows(2)
    torch.testing.assert_close(cache(*(rows.to(device) for rows in step)).cpu(), source(*step))


def test_assigning_fewer_rows_to_an_equal_batch_still_works():
    cache, (q, k, v) = fa.KVCache(3, 3, 64, sliding_window=40), new_rows(9)
    cache.append(k[:, :, :8], v[:, :, :8])
    cache.keys, cache.values = cache.keys[1:], cache.values[1:]
    assert_accurate(cache(q[1:, :, 8:], k[1:, :, 8:], v[1:, :, 8:]), q[1:, :, 8:], k[1:], v[1:], causal=True)


def test_a_position_past_the_tables_gives_nan_in_a_graph():
    torch.compiler.reset()
    cache, tables = ragged(capacity=60), {name: table[:20] for name, table in ROTARY.items()}
    out = torch.compile(lambda *rows: cache(*rows, **tables), backend="aot_eager", fullgraph=True)(*new_rows(1))
    assert [math.isnan(row.sum()) for row in out] == [True, False, False]
