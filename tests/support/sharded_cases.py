"""One rank of test_distributed.py: `python -m support.sharded_cases RANK RANKS STORE CASE...`.

A rank takes seconds to start, so one serves many cases. Every rank draws the same inputs.
"""

import sys
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fm_attn as fa
from support import assert_accurate, make_inputs, uniform
from support.gradients import assert_gradients_accurate, differentiate, upstream_for, with_lse
from torch_fm_attn._selftest.accuracy import expected_gradients

WHOLE, BATCH, HEADS, TOKENS = (Replicate(),), (Shard(0),), (Shard(1),), (Shard(2),)


class LocalOps(TorchDispatchMode):
    """Notes what this rank sends, and the arguments that reach its kernel."""

    def __init__(self):
        super().__init__()
        self.collectives, self.arguments = [], None

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        if "c10d" in op.namespace:
            self.collectives.append(op)
        if op.namespace == "fm_attn":
            self.arguments = {argument.name: value for argument, value in zip(op._schema.arguments, args, strict=False)}
        return op(*args, **kwargs or {})


def spread(mesh, value, placements=None):
    if not isinstance(value, torch.Tensor):
        return value
    return distribute_tensor(value, mesh, placements or WHOLE * mesh.ndim, src_data_rank=None)


def check(mesh, inputs, placements, *, stays=True, kv_placements=None, placed=None, attention=fa.attention, **options):
    """With `stays`, the results must be placed as q is, and nothing may be sent."""
    q, k, v = inputs
    given = spread(mesh, q, placements), *(spread(mesh, rows, kv_placements or placements) for rows in (k, v))
    given_options = {name: spread(mesh, value, (placed or {}).get(name)) for name, value in options.items()}
    with LocalOps() as ran:
        out, lse = attention(*given, return_lse=True, **given_options)
    assert_accurate(out.full_tensor(), q, k, v, lse.full_tensor(), **options)
    if stays:
        assert (out.placements, lse.placements, ran.collectives) == (placements, placements, [])
    return ran


def every_option(batch, heads, tokens, keys):
    return {
        "causal": True,
        "scale": 0.3,
        "window_size": (keys - 3, -1),
        "softcap": 9.0,
        "mask": uniform(batch, heads, tokens, keys),
        "sinks": 4 * uniform(heads),
        "alibi_slopes": torch.rand(batch, heads),
        "kv_len": keys - torch.arange(batch),
        "kv_start": torch.arange(batch) % 3,
    }


def the_rules_register_themselves(mesh):
    assert "torch_fm_attn._dispatch.sharding" not in sys.modules
    check(mesh, make_inputs((4, 2, 8), 3, 7), HEADS)


def each_option_follows_the_split(mesh):
    """All sizes are equal, so an option cut along the wrong axis, or taken for another, would fit."""
    inputs = make_inputs((4, 2, 8), 4, 4, batch=4, peaked=True)
    shapes = [(), (4,), (4, 4), (4, 4, 4), (4, 1, 1, 4), (1, 4, 4, 1), (4, 4, 4, 4)]
    lengths = [torch.tensor([4, 1, 3, 2]), torch.tensor([3]), torch.tensor(2), 2]
    options = [
        *(("mask", 4 * uniform(*shape or [1]).view(shape)) for shape in shapes),
        ("mask", torch.rand(4, 1, 4, 4) < 0.6),
        ("sinks", 4 * uniform(4)),
        *(("alibi_slopes", torch.rand(shape)) for shape in [(4,), (4, 4)]),
        *((name, length) for name in ("kv_len", "kv_start") for length in lengths),
    ]
    for placements in (BATCH, HEADS):
        for name, value in options:
            check(mesh, inputs, placements, **{name: value})


def options_may_arrive_sharded(mesh):
    inputs, options = make_inputs((8, 4, 8), 3, 12, batch=4, dtype=torch.bfloat16), every_option(4, 8, 3, 12)
    by_batch = dict.fromkeys(("mask", "alibi_slopes", "kv_len", "kv_start"), BATCH)
    by_heads = {"mask": HEADS, "alibi_slopes": HEADS, "sinks": (Shard(0),)}
    check(mesh, inputs, BATCH, placed=by_batch, **options)
    check(mesh, inputs, HEADS, placed=by_heads, **options)
    check(mesh, inputs, BATCH, placed=by_heads, stays=False, **options)
    check(mesh, inputs, HEADS, placed=by_batch, stays=False, **options)


def uneven_shards_are_right(mesh):
    def case(batch, heads, kv_heads, placements, **how):
        inputs = make_inputs((heads, kv_heads, 8), 3, 12, batch=batch, peaked=True)
        check(mesh, inputs, placements, **how, **every_option(batch, heads, 3, 12))

    case(mesh.size() + 1, 4, 2, BATCH)
    case(1, 4, 2, BATCH, stays=False)
    case(2, mesh.size() + 1, 1, HEADS, kv_placements=WHOLE)  # one key/value head serves any cut of the queries
    # On two ranks, 12 on 3 gives 6 on 2 and 6 on 1: legal calls both, with the wrong pairs.
    for heads, kv_heads in [(12, 3), (6, 3), (3, 3), (4, 1), (1, 1), (12, 6)]:
        case(1, heads, kv_heads, HEADS, stays=False)
    case(1, 12, 3, HEADS, kv_placements=WHOLE, stays=False)


def other_placements_are_redistributed(mesh):
    q, k, v = inputs = make_inputs((4, 2, 8), 6, 10, peaked=True)
    for placements, kv_placements in [(TOKENS, TOKENS), (WHOLE, TOKENS), ((Shard(3),), WHOLE), (BATCH, HEADS)]:
        check(mesh, inputs, placements, kv_placements=kv_placements, stays=False, causal=True)
    check(mesh, inputs, WHOLE, causal=True)
    terms = [DTensor.from_local(rows / mesh.size(), mesh, [Partial()]) for rows in inputs]
    assert_accurate(fa.attention(*terms).full_tensor(), q, k, v)


def the_drop_in_matches_stock(mesh):
    def case(q_shape, kv_shape, placements, mask_shape=None, kv_placements=None, **options):
        q, k, v = 8 * uniform(*q_shape), uniform(*kv_shape), uniform(*kv_shape)
        mask = mask_shape and uniform(*mask_shape)
        given = spread(mesh, q, placements), *(spread(mesh, rows, kv_placements or placements) for rows in (k, v))
        with LocalOps() as ran:
            out = fa.scaled_dot_product_attention(*given, spread(mesh, mask), **options)
        expected = F.scaled_dot_product_attention(
            q.double(), k.double(), v.double(), mask_shape and mask.double(), **options
        )
        torch.testing.assert_close(out.full_tensor().double(), expected, rtol=0, atol=1e-5)
        return ran

    for placements in (BATCH, HEADS):
        assert not case((2, 4, 3, 8), (2, 2, 7, 8), placements, is_causal=True, enable_gqa=True).collectives
        ran = case((4, 4, 3, 8), (4, 4, 7, 8), placements, (3, 7))
        assert not ran.collectives
        assert ran.arguments["mask"].untyped_storage().nbytes() == 3 * 7 * 4, "the mask was expanded in memory"
    case((1, 12, 3, 8), (1, 3, 7, 8), HEADS, enable_gqa=True)
    case((2, 4, 3, 8), (1, 1, 7, 8), HEADS, (2, 1, 1, 7), kv_placements=WHOLE)
    case((4, 3, 8), (4, 7, 8), (Shard(0),), (4, 1, 7))
    case((4, 8), (6, 8), (Shard(0),), is_causal=True)
    for axis in range(3):
        case((2, 2, 2, 3, 8), (2, 2, 2, 7, 8), (Shard(axis),), (2, 1, 3, 7))
    with pytest.raises(RuntimeError, match="unevenly sharded"):
        case((3, 2, 2, 3, 8), (3, 2, 2, 7, 8), BATCH)


def a_layer_can_reshape_the_output(mesh):
    """The output's memory order follows q's, which a redistribution changes on each rank."""
    for kv_heads, placements in [(2, HEADS), (3, HEADS), (2, TOKENS), (2, BATCH)]:
        q, k, v = make_inputs((12, kv_heads, 8), 4, 4)
        swapped = [Shard({0: 0, 1: 2, 2: 1}[placements[0].dim])]
        given = [spread(mesh, rows.transpose(1, 2).contiguous(), swapped).transpose(1, 2) for rows in (q, k, v)]
        joined = fa.attention(*given).transpose(1, 2).reshape(2, 4, 96)
        assert_accurate(joined.full_tensor().view(2, 4, 12, 8).transpose(1, 2), q, k, v)


def gradients_may_be_off(mesh):
    for mode in (torch.no_grad, torch.inference_mode):
        with mode():
            check(mesh, make_inputs((4, 2, 8), 3, 12), HEADS, **every_option(2, 4, 3, 12))
            check(mesh, make_inputs((12, 3, 8), 3, 12), HEADS, stays=False)
            a_layer_can_reshape_the_output(mesh)


def check_training(mesh, inputs, placements, kv_placements=None, attention=with_lse, **options):
    q, k, v = inputs
    upstream = upstream_for(q, v)
    placed = {"q": placements, "k": kv_placements or placements, "v": kv_placements or placements}
    whole = {"q": q, "k": k, "v": v} | options
    arguments = {name: spread(mesh, value, placed.get(name)) for name, value in whole.items()}
    _, gradients = differentiate(attention, arguments, *(spread(mesh, given, placements) for given in upstream))
    gathered = {name: gradient.full_tensor() for name, gradient in gradients.items()}
    assert_gradients_accurate(gathered, expected_gradients(q, k, v, *upstream, **options))


def gradients_follow_the_split(mesh):
    inputs = make_inputs((4, 2, 8), 4, 4, batch=4, peaked=True)
    for placements in (BATCH, HEADS):
        with LocalOps() as ran:
            leaves = [spread(mesh, rows, placements).requires_grad_() for rows in inputs]
            out = fa.attention(*leaves)
            gradients = torch.autograd.grad(out, leaves, out.detach())
        assert ([gradient.placements for gradient in gradients], ran.collectives) == ([placements] * 3, [])
        check_training(mesh, inputs, placements, **every_option(4, 4, 4, 4))
        for shape in [(4,), (4, 4, 4), (4, 1, 1, 4)]:
            check_training(mesh, inputs, placements, mask=uniform(*shape))
    check_training(mesh, inputs, TOKENS, causal=True)
    for batch, heads, placements, kv_placements in [
        (3, (4, 2), BATCH, None),
        (2, (3, 1), HEADS, WHOLE),
        (1, (12, 3), HEADS, None),
    ]:
        inputs = make_inputs((*heads, 8), 3, 12, batch=batch, peaked=True)
        check_training(mesh, inputs, placements, kv_placements, **every_option(batch, heads[0], 3, 12))


def a_layer_trains(mesh):
    """The gradients pass back through views, which need the memory order that DTensor believes in."""
    for kv_heads, placements in [(2, (Shard(2),)), (3, (Shard(2),)), (2, (Shard(1),)), (2, BATCH)]:
        q, k, v = make_inputs((12, kv_heads, 8), 4, 4)
        grad_out = uniform(2, 4, 96)
        leaves = [spread(mesh, rows.transpose(1, 2).flatten(2)).requires_grad_() for rows in (q, k, v)]
        given = [rows.view(2, 4, -1, 8).redistribute(mesh, placements).transpose(1, 2) for rows in leaves]
        fa.attention(*given).transpose(1, 2).reshape(2, 4, 96).backward(spread(mesh, grad_out))
        *gradients, grad_out = (
            rows.reshape(2, 4, -1, 8).transpose(1, 2)
            for rows in (*(leaf.grad.full_tensor() for leaf in leaves), grad_out)
        )
        assert_gradients_accurate(dict(zip("qkv", gradients, strict=True)), expected_gradients(q, k, v, grad_out))


def parts_merge(mesh):
    q, k, v = make_inputs((4, 2, 8), 3, 10, peaked=True)
    given = [spread(mesh, rows, HEADS) for rows in (q, k, v)]
    parts = [fa.attention(*given, return_lse=True, **keys) for keys in ({"kv_len": 4}, {"kv_start": 4})]
    out, lse = fa.merge_attention(*zip(*parts, strict=True))
    assert out.placements == HEADS
    assert_accurate(out.full_tensor(), q, k, v, lse.full_tensor())


def mistakes_raise_on_every_rank(mesh):
    q, k, v = (spread(mesh, rows, HEADS) for rows in make_inputs((4, 2, 8), 3, 7))
    with pytest.raises(RuntimeError, match=r"mixed torch\.Tensor and DTensor"):
        fa.attention(q, k, v, sinks=torch.zeros(2))
    with pytest.raises(RuntimeError, match=r"sinks has shape \[2\]"):  # the local head count
        fa.attention(q, k, v, sinks=spread(mesh, torch.zeros(2)))
    with pytest.raises(RuntimeError, match="DTensors take no dropout"):
        fa.attention(q, k, v, dropout_p=0.1)


def two_mesh_axes(_):
    mesh = init_device_mesh("cpu", (2, 2))

    def case(batch, heads, kv_heads, placements, **how):
        inputs = make_inputs((heads, kv_heads, 8), 3, 12, batch=batch, peaked=True)
        check(mesh, inputs, placements, **how, **every_option(batch, heads, 3, 12))

    case(3, 12, 6, BATCH + HEADS)
    case(5, 4, 2, BATCH + BATCH)
    case(1, 8, 4, HEADS + HEADS)
    case(1, 24, 6, HEADS + HEADS, stays=False)  # each axis alone would keep the groups whole
    check_training(mesh, make_inputs((4, 2, 8), 3, 12, batch=3), BATCH + HEADS, **every_option(3, 4, 3, 12))


def compiled(mesh):
    """Runs first in its ranks, so the rules must register while the call is being traced."""
    assert "torch_fm_attn._dispatch.sharding" not in sys.modules

    def layer(*rows, **options):
        return fa.attention(*(by_token.transpose(1, 2) for by_token in rows), **options).transpose(1, 2).flatten(2)

    by_heads, by_tokens = (Shard(2),), (Shard(1),)
    # A size that changes within a run becomes dynamic. Every rank's shard must change with it: see docs/distributed.md.
    runs = [
        (by_heads, [(2, 2, 12), (2, 2, 9), (2, 2, 15)]),
        (by_heads, [(2, 3, 12), (2, 3, 9)]),
        (by_tokens, [(2, 2, 9), (2, 2, 13)]),
        (BATCH, [(3, 2, 12), (7, 2, 12)]),
    ]
    for placements, sizes in runs:
        torch.compiler.reset()
        run = torch.compile(layer, fullgraph=True)
        for batch, kv_heads, keys in sizes:
            q, k, v = make_inputs((12, kv_heads, 8), 4, keys, batch=batch, peaked=True)
            options = every_option(batch, 12, 4, keys)
            given = [spread(mesh, rows.transpose(1, 2).contiguous(), placements).requires_grad_() for rows in (q, k, v)]
            out = run(*given, **{name: spread(mesh, value) for name, value in options.items()})
            assert_accurate(out.detach().full_tensor().view(batch, 4, 12, 8).transpose(1, 2), q, k, v, **options)
    torch.compiler.reset()
    inputs = make_inputs((4, 2, 8), 4, 9, peaked=True)
    check_training(mesh, inputs, HEADS, attention=torch.compile(with_lse, fullgraph=True), **every_option(2, 4, 4, 9))


if __name__ == "__main__":
    rank, ranks, store, *cases = sys.argv[1:]
    dist.init_process_group("gloo", f"file://{store}", timedelta(seconds=120), int(ranks), int(rank))
    line = init_device_mesh("cpu", (int(ranks),))
    for name in cases:
        torch.manual_seed(0)
        globals()[name](line)
    dist.barrier()
    dist.destroy_process_group()
