"""The property test: a seed decides shapes, strides, dtype and options, and the result must meet the accuracy bounds.

python tests/draws.py --device cpu --draws 5000
python tests/draws.py --device cpu --draws 5000 --gradients
python tests/draws.py --device cuda --profile apple --seconds 300 --processes 8
"""

import argparse
import functools
import itertools
import math
import multiprocessing
import random
import sys
import time
import traceback

import torch
from support import DTYPES, assert_accurate, guarded, make_inputs, on_device, poisoned
from support.caches import as_stored, assert_quantized, poisoned_cache
from support.gradients import check_gradients, check_packed_gradients, upstream_for
from support.packing import check_varlen, packed_inputs, starts_of

import torch_fm_attn as fa
from torch_fm_attn import reference
from torch_fm_attn._extension.limits import MAX_GRADIENT_HEAD_SIZE, MAX_HEAD_SIZE
from torch_fm_attn._extension.tuning import tuned

COMMON_HEAD_SIZES = [(size, size) for size in (40, 59, 64, 72, 80, 128, 256, 512)] + [(192, 128), (576, 512)]


def lay_out(draw, tensor, device):
    """A view with the dimensions in some order in memory, and perhaps gaps or an odd start."""
    order = list(range(tensor.dim()))
    order = draw.sample(order, len(order)) if draw.random() < 0.2 else [*draw.sample(order[:-1], len(order) - 1), -1]
    order = [dim % tensor.dim() for dim in order]
    stored, gap = tensor.permute(order), draw.choice([0, 0, 0, 1, 8])
    if tensor.dtype == torch.bool:
        view = torch.nn.functional.pad(stored, (gap, 0)).to(device)[..., gap:]
    else:
        padded = torch.nn.functional.pad(stored, (0, gap), value=math.nan)
        view = guarded(padded, device, draw.choice([0, 0, 0, 0, 1]))[..., : stored.shape[-1]]
    return view.permute([order.index(dim) for dim in range(tensor.dim())])


def draw_mask(draw, shape, dtype):
    shape = [size if draw.random() < (0.9 if dim == 3 else 0.5) else 1 for dim, size in enumerate(shape)]
    run = draw.choice([1, 7, 100])
    rows = shape[2] if draw.random() < 0.5 else 1
    shown = (
        torch.rand(*shape[:2], rows, shape[3] // run + 1).repeat_interleave(run, dim=3)[..., : shape[3]] < draw.random()
    )
    shown = shown.expand(shape) & (torch.rand(shape) < draw.choice([1, 1, 0.999]))
    if draw.random() < 0.5:
        return shown
    bias = torch.randn(shape) * draw.choice([0, 2])
    return bias.masked_fill(~shown, -math.inf).to(draw.choice([dtype, torch.float32]))


def draw_options(draw, batch, heads, dtype):
    def numbers(values):
        return values.to(draw.choice([dtype, torch.float32]))

    options = {
        "scale": draw.choice([0.02, -0.1, 0.0]),
        "window_size": (draw.choice([-1, 0, 5, 70, 300]), draw.choice([-1, 0, 3, 40])),
        "softcap": draw.choice([0.5, 5.0, 50.0]),
        "sinks": numbers(torch.randn(heads) * 4),
        "alibi_slopes": numbers(torch.rand(draw.choice([(heads,), (batch, heads)])) / 8),
    }
    return {name: value for name, value in options.items() if draw.random() < 0.25} | {"causal": draw.random() < 0.6}


def draw_batched_call(draw, device, heads, batch, tokens, keys, options, **kinds):
    q, k, v = make_inputs(heads, tokens, keys, batch=batch, **kinds)
    lengths = {}
    for name, maximum in (("kv_len", keys), ("kv_start", keys // 2 + 1)):
        values = torch.tensor(
            [draw.randint(0, maximum) for _ in range(batch)], dtype=draw.choice([torch.int32, torch.int64])
        )
        lengths |= draw.choice([{}, {}, {name: values}, {name: int(values[0])}])
    dead = ~reference.visibility(batch, 1, keys, **lengths).mT
    k, v = k.masked_fill(dead, math.nan), v.masked_fill(dead, math.nan)
    options = on_device(options | lengths, device, guard=True)
    if draw.random() < 0.5:
        options["mask"] = lay_out(draw, draw_mask(draw, (batch, heads[0], tokens, keys), q.dtype), device)
    return [lay_out(draw, rows, device) for rows in (q, k, v)], options


def draw_packed_call(draw, heads, batch, tokens, keys, **kinds):
    counts = [[draw.randint(0, maximum) for _ in range(batch)] for maximum in (tokens, keys)]
    return *packed_inputs(heads, *counts, draw.choice([0, 5]), **kinds), *counts


def draw_upstream(draw, device, q, v):
    """Gradients for the output, the lse or both. One that comes from a sum is expanded."""

    def varied(gradient):
        if draw.random() < 0.75:
            return lay_out(draw, gradient, device)
        kept = tuple(slice(draw.choice([1, None])) for _ in gradient.shape)
        return guarded(gradient[kept], device).expand(gradient.shape)

    grad_out, grad_lse = map(varied, upstream_for(q, v))
    return draw.choice(
        [(grad_out, None), (grad_out, None), (grad_out, grad_lse), (grad_out, grad_lse), (None, grad_lse)]
    )


def check_batched(draw, device, *call, **kinds):
    inputs, options = draw_batched_call(draw, device, *call, **kinds)
    out, lse = fa.attention(*inputs, return_lse=True, **options)
    assert_accurate(out, *inputs, lse, **options)


def check_packed(draw, device, heads, batch, tokens, keys, options, **kinds):
    check_varlen(device, *draw_packed_call(draw, heads, batch, tokens, keys, **kinds), **options)


def train_batched(draw, device, *call, **kinds):
    (q, k, v), options = draw_batched_call(draw, device, *call, **kinds)
    check_gradients(device, q, k, v, draw_upstream(draw, device, q, v), **options)


def train_packed(draw, device, heads, batch, tokens, keys, options, **kinds):
    q, k, v, *counts = draw_packed_call(draw, heads, batch, tokens, keys, **kinds)
    inputs = (lay_out(draw, rows, device) for rows in (q, k, v))
    if draw.random() < 0.25:
        options = options | {"kv_len": torch.tensor([draw.randint(0, count) for count in counts[1]])}
    check_packed_gradients(device, *inputs, *counts, draw_upstream(draw, device, q, v), **options)


def draw_pools(draw, device, k, v, lengths):
    """Appends each row's first tokens to pages in a random order. Gives both pools, and the table.

    The slots that nobody wrote hold NaN, and the table's dead entries any number.
    """
    batch, kv_heads, keys, _ = k.shape
    page_size = draw.choice([16, 16, 32, 48, 256, keys + 1])
    columns = 1 if page_size == keys + 1 else keys // page_size + draw.randint(1, 2)
    pages = batch * columns + 2
    table = torch.randperm(pages)[: batch * columns].view(batch, columns).int()
    garbage = torch.tensor([-1, pages, 2**31 - 1, -(2**31), 0]).int()[torch.randint(5, table.shape)]
    table = table.where(torch.arange(columns) * page_size < lengths[:, None], garbage).to(device)
    order = draw.choice([(0, 1, 2, 3), (0, 2, 1, 3), (1, 0, 2, 3)])  # each is its own inverse
    shapes = [(pages, kv_heads, page_size, rows.shape[3]) for rows in (k, v)]
    pools = [poisoned(device, *(shape[dim] for dim in order), dtype=k.dtype).permute(order) for shape in shapes]

    shared = draw.randint(0, int(lengths.min()))  # the whole batch appends these at once
    append = torch.ops.fm_attn.cache_append
    append(*(lay_out(draw, rows[:, :, :shared], device) for rows in (k, v)), *pools, block_table=table)
    for row, length in enumerate(lengths.tolist()):
        rest = (lay_out(draw, rows[row : row + 1, :, shared:length], device) for rows in (k, v))
        position = draw.choice([(shared,), (0, torch.tensor([shared]).to(device))])
        append(*rest, *pools, *position, block_table=table[row : row + 1])
    return pools, table


def check_paged(draw, device, heads, batch, tokens, keys, options, **kinds):
    q, k, v = make_inputs(heads, tokens, keys, batch=batch, **kinds)
    lengths = torch.tensor([draw.choice([keys, draw.randint(0, keys)]) for _ in range(batch)])
    pools, table = draw_pools(draw, device, k, v, lengths)
    options = options | {"kv_len": draw.choice([lengths, lengths.int(), int(lengths.min())])}
    if draw.random() < 0.3:
        options["kv_start"] = torch.randint(keys // 2 + 1, (batch,))
    given = on_device(options, device, guard=True)
    if draw.random() < 0.3:
        mask = draw_mask(draw, (batch, heads[0], tokens, table.shape[1] * pools[0].shape[2]), q.dtype)
        given["mask"], options["mask"] = lay_out(draw, mask, device), mask[..., :keys]
    out, lse = fa.attention(lay_out(draw, q, device), *pools, block_table=table, return_lse=True, **given)
    assert_accurate(out, q, k, v, lse, **options)


def check_packed_and_paged(draw, device, heads, batch, tokens, keys, options, **kinds):
    q, k, v = make_inputs(heads, tokens, keys, batch=batch, **kinds)
    counts, lengths = [draw.randint(0, tokens) for _ in range(batch)], torch.randint(keys + 1, (batch,))
    pools, table = draw_pools(draw, device, k, v, lengths)
    packed = torch.cat([q[row, :, :count].transpose(0, 1) for row, count in enumerate(counts)])
    given = on_device(options | {"kv_len": lengths, "block_table": table}, device, guard=True)
    bounds = (starts_of(counts).to(device), None, max(counts), int(lengths.max()))
    out, lse = fa.varlen_attention(lay_out(draw, packed, device), *pools, *bounds, return_lse=True, **given)
    for row, (own_out, own_lse) in enumerate(zip(out.split(counts), lse.split(counts, dim=1), strict=True)):
        own = options | {"kv_len": int(lengths[row])}
        if "alibi_slopes" in options:
            own["alibi_slopes"] = options["alibi_slopes"].expand(batch, -1)[row]
        inputs = q[row : row + 1, :, : counts[row]], k[row : row + 1], v[row : row + 1]
        assert_accurate(own_out.transpose(0, 1)[None], *inputs, own_lse[None], **own)


def with_outliers(rows):
    """Channels of unlike sizes, so that a value read with its neighbour's exponent shows."""
    return (rows * torch.rand(*rows.shape[:3], 1).add(0.1) * torch.randn(rows.shape[3]).exp().div(4)).to(rows.dtype)


def step_through(draw, cache, q, k, v, options):
    """Appends the tokens before the queries', and then takes one step."""
    device, past = cache.length.device.type, k.shape[2] - q.shape[2]
    cache.append(*(lay_out(draw, rows[:, :, :past], device) for rows in (k, v)))
    step = (lay_out(draw, rows, device) for rows in (q, k[:, :, past:], v[:, :, past:]))
    return cache(*step, return_lse=True, **on_device(options, device, guard=True))


def check_ring(draw, device, heads, batch, tokens, keys, options, quantize=None, **kinds):
    q, *rows = make_inputs(heads, tokens, keys + tokens, batch=batch, **kinds)
    k, v = map(with_outliers, rows) if quantize else rows
    window = draw.randint(1, keys + 1)
    options = {name: value for name, value in options.items() if name not in ("causal", "window_size")}
    sizes = (batch, *heads[1:], window + draw.choice([0, tokens, 16]))
    kind = {"value_dim": v.shape[3], "sliding_window": window, "quantize": quantize, "dtype": q.dtype}
    cache = poisoned_cache(*sizes, device=device, **kind)
    out, lse = step_through(draw, cache, q, k, v, options)
    if quantize:
        assert_quantized(cache, k, v)
    assert_accurate(out, q, *as_stored(cache, k, v), lse, causal=True, window_size=(window - 1, 0), **options)


FORMATS = ("int8", "int4", ("int8", "int4"), ("int4", None))


def check_quantized(draw, device, heads, batch, tokens, keys, options, **kinds):
    q, *rows = make_inputs(heads, tokens, keys + tokens, batch=batch, **kinds)
    k, v = map(with_outliers, rows)
    options = {name: value for name, value in options.items() if name != "causal"}
    if draw.random() < 0.3:
        options["kv_start"] = torch.randint(keys // 2 + 1, (batch,))
    if draw.random() < 0.3:
        options["mask"] = draw_mask(draw, (batch, heads[0], tokens, keys + tokens), q.dtype)
    sizes = (batch, *heads[1:], draw.choice([None, keys + tokens, keys + tokens + 9]))
    cache = poisoned_cache(*sizes, value_dim=v.shape[3], quantize=draw.choice(FORMATS), dtype=q.dtype, device=device)
    out, lse = step_through(draw, cache, q, k, v, options)
    assert_quantized(cache, k, v)
    assert_accurate(out, q, *as_stored(cache, k, v), lse, causal=True, **options)


CHECKS = {
    check_batched: 8,
    check_packed: 2,
    check_ring: 2,
    check_paged: 3,
    check_packed_and_paged: 1,
    check_quantized: 3,
    functools.partial(check_ring, quantize="int8"): 0.5,
    functools.partial(check_ring, quantize="int4"): 0.5,
}


def check_draw(seed, device, small=False, gradients=False):
    """`small` keeps to few kernel libraries and little work, for the simulator."""
    draw = random.Random(seed)
    torch.default_generator.manual_seed(seed)
    dtype = draw.choice(DTYPES)
    if small:
        (dim, value_dim), group, kv_heads = draw.choice([(64, 64), (59, 55)]), 3, draw.randint(1, 2)
        tokens, keys = draw.choice([1, 1, 2, 11, 20]), draw.randint(0, 100 if gradients else 400)
    else:
        widest = MAX_GRADIENT_HEAD_SIZE if gradients else MAX_HEAD_SIZE
        common = [sizes for sizes in COMMON_HEAD_SIZES if max(sizes) <= widest]
        dim, value_dim = draw.choice([*common, *[(draw.randint(1, widest), draw.randint(1, widest))] * 3])
        group, kv_heads = draw.choice([1, 2, 3, 4, 7, 8, 16]), draw.randint(1, 3)
        tokens = draw.choice([1, 2, 9, 17, 33, 64, 130] if gradients else [1, 1, 1, 2, 3, 9, 17, 64, 130])
        keys = draw.randint(0, draw.choice([40, 150, 600] if gradients else [40, 400, 1500]))
    batch, heads = draw.randint(1, 3), (group * kv_heads, kv_heads, dim)
    options = draw_options(draw, batch, heads[0], dtype)
    if gradients:
        options["dropout_p"] = draw.choice([0.0, 0.0, 0.0, 0.1, 0.5, 0.9])
        check = draw.choices([train_batched, train_packed], [3, 1])[0]
    else:
        check = draw.choices(list(CHECKS), CHECKS.values())[0]
    with tuned(**draw.choice([{}, {}, {"splits": 1}, {"splits": 3}, {"splits": 11}])):
        kinds = {"dtype": dtype, "value_dim": value_dim, "peaked": draw.random() < 0.5}
        check(draw, device, heads, batch, tokens, keys, options, **kinds)


def run_worker(options, worker):
    """Gives how many of its seeds were drawn, and those that failed."""
    torch.set_num_threads(1)
    deadline, drawn, failed = time.monotonic() + options.seconds, 0, []
    seeds = range(options.first + worker, options.first + options.draws, options.processes)
    with tuned(options.profile):
        for seed in itertools.takewhile(lambda _: time.monotonic() < deadline, seeds):
            drawn += 1
            try:
                check_draw(seed, options.device, options.small, options.gradients)
            except Exception:
                failed.append(seed)
                print(f"seed {seed}:\n{traceback.format_exc(limit=-2)}", flush=True)
    return drawn, failed


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", choices=["mps", "cuda", "cpu"], required=True)
    parser.add_argument("--profile", choices=["apple", "nvidia", "hopper"])
    parser.add_argument("--gradients", action="store_true", help="draw calls with a backward, and some with dropout")
    parser.add_argument("--small", action="store_true", help="keep to small shapes, for the simulator")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--draws", type=int, default=10**9)
    parser.add_argument("--seconds", type=float, default=math.inf)
    parser.add_argument("--processes", type=int, default=1)
    options = parser.parse_args()
    with multiprocessing.get_context("spawn").Pool(options.processes) as pool:
        results = pool.starmap(run_worker, [(options, worker) for worker in range(options.processes)])
    failed = sorted(seed for _, seeds in results for seed in seeds)
    print(f"{sum(drawn for drawn, _ in results)} draws; failed seeds: {failed or 'none'}")
    sys.exit(bool(failed))


if __name__ == "__main__":
    main()
