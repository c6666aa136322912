"""Every public tensor function and each kind of fixed cache: compiled with dynamic shapes, and exported to a file."""

import functools
import io

import pytest
import torch
from support import assert_accurate, make_inputs
from support.caches import as_stored

import torch_fm_attn as fa
from torch_fm_attn import ops


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def with_options(q, k, v):
    options = {
        "mask": q[:, :1, :, :1] + k[:, :1, None, :, 0],
        "sinks": q[0, :, 0, 0],
        "alibi_slopes": q[:, :, 0, 1].abs(),
    }
    return fa.attention(q, k, v, window_size=(9, 1), softcap=5.0, kv_len=k.shape[2] - 1, return_lse=True, **options)


def packed(q, k, v):
    tokens, keys = q.shape[2], k.shape[2]
    starts = [torch.arange(3, device=q.device) * count for count in (tokens, keys)]
    return fa.varlen_attention(
        *(x.transpose(1, 2).flatten(0, 1) for x in (q, k, v)), *starts, tokens, keys, causal=True
    )


def merged(q, k, v):
    parts = [fa.attention(q, k, v, return_lse=True, **half) for half in ({"kv_len": 4}, {"kv_start": 4})]
    return fa.merge_attention(*zip(*parts, strict=True))


def building_blocks(q, k, v):
    k_cache, v_cache, keys = k[0].clone(), v[0].clone(), k.shape[2]
    ops.kv_append(q[1, :3].transpose(0, 1), q[1, 3:6].transpose(0, 1), k_cache, v_cache, keys - 2)
    decoded = ops.flash_decode_reduce(*ops.flash_decode(q[0, :, 0], k_cache, v_cache, keys, 4, 16))
    return decoded, ops.flash_prefill(q[0].transpose(0, 1), k_cache, v_cache, 1)


FUNCTIONS = {
    "attention": with_options,
    "drop-in": lambda q, k, v: fa.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
    "varlen": packed,
    "merge": merged,
    "ops": building_blocks,
}


def inputs_of_each_size(device):
    return [
        [x.to(device) for x in make_inputs((9, 3, 64), *sizes, peaked=True)] for sizes in ((5, 20), (7, 33), (12, 40))
    ]


def assert_same(result, expected):
    torch.testing.assert_close(result, expected, rtol=0, atol=1e-5)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


def through_a_file(module, example, dynamic_shapes):
    file = io.BytesIO()
    torch.export.save(torch.export.export(module, tuple(example), dynamic_shapes=dynamic_shapes), file)
    return torch.export.load(io.BytesIO(file.getvalue())).module()


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.long)])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_one_graph_serves_every_size(device, name, backend):
    compiled = torch.compile(FUNCTIONS[name], backend=backend, fullgraph=True, dynamic=True)
    first, *others = inputs_of_each_size(device)
    assert_same(compiled(*first), FUNCTIONS[name](*first))
    with torch.compiler.set_stance("fail_on_recompile"):
        for inputs in others:
            assert_same(compiled(*inputs), FUNCTIONS[name](*inputs))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_static_sizes(name):
    inputs = inputs_of_each_size("cpu")[0]
    assert_same(torch.compile(FUNCTIONS[name], backend="eager", fullgraph=True)(*inputs), FUNCTIONS[name](*inputs))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_saved_program_serves_every_size(name):
    first, *others = inputs_of_each_size("cpu")
    loaded = through_a_file(Calling(FUNCTIONS[name]), first, [{2: torch.export.Dim.DYNAMIC}] * 3)
    for inputs in others:
        assert_same(loaded(*inputs), FUNCTIONS[name](*inputs))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_cuda_graphs(cuda, name):
    compiled = torch.compile(FUNCTIONS[name], mode="reduce-overhead", fullgraph=True)
    for _ in range(4):  # warm-up, recording and replays
        inputs = inputs_of_each_size(cuda)[0]
        assert_same(compiled(*inputs), FUNCTIONS[name](*inputs))
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).current_node is not None


CACHES = {"fixed": ({"capacity": 80}, {}), "ring": ({"sliding_window": 8}, {"window_size": (7, 0)})}
CACHES |= {f"int8 {kind}": (made | {"quantize": "int8"}, options) for kind, (made, options) in CACHES.items()}


def check_steps(device, kind, chunks, make_steps):
    """`make_steps` gives the callables that take turns, from the cache and an example of their inputs."""
    whole = [tensor.to(device) for tensor in make_inputs((3, 1, 64), sum(chunks), sum(chunks), peaked=True)]
    inputs = [
        [x.clone(memory_format=torch.contiguous_format) for x in step]
        for step in zip(*(x.split(chunks, dim=2) for x in whole), strict=True)
    ]
    made_with, options = CACHES[kind]
    cache = fa.KVCache(2, 1, 64, device=device, **made_with)
    steps = make_steps(cache, inputs[0])
    outs = [steps[nth % len(steps)](*step).clone() for nth, step in enumerate(inputs)]
    assert_accurate(torch.cat(outs, dim=2), whole[0], *as_stored(cache, *whole[1:]), causal=True, **options)
    return cache


@pytest.mark.parametrize("kind", CACHES)
def test_dynamic_compiled_steps_mix_with_eager_ones(device, kind):
    def steps(cache, _):
        return [torch.compile(cache, backend="aot_eager", fullgraph=True, dynamic=True), cache]

    assert check_steps(device, kind, [5, 3, 30, 1, 1, 2, 7, 1, 25], steps).length.item() == 75


@pytest.mark.parametrize("kind", CACHES)
def test_a_saved_cache_goes_on_from_where_it_was(kind):
    def steps(cache, example):
        saved = functools.cache(lambda: through_a_file(cache, example, [{2: torch.export.Dim("tokens", max=64)}] * 3))
        return [cache, *[lambda *inputs: saved()(*inputs)] * 4]

    check_steps("cpu", kind, [5, 3, 30, 1, 25], steps)


@pytest.mark.parametrize("kind", CACHES)
def test_cuda_graph_steps_mix_with_eager_ones(cuda, kind):
    def steps(cache, _):
        return [torch.compile(cache, mode="reduce-overhead", fullgraph=True)] * 4 + [cache]

    check_steps(cuda, kind, [1] * 39, steps)
    assert torch._inductor.cudagraph_trees.get_manager(0, create_if_none_exists=False).current_node is not None
