"""The ops under opcheck, autograd, torch.compile and torch.export."""

import re

import pytest
import torch
from support import assert_accurate, backend_for, long_if_simulated, make_inputs, same_bits, uniform
from torch._dynamo.testing import CompileCounterWithBackend
from torch._inductor.utils import run_and_get_code

import torch_fm_attn as fa
from torch_fm_attn import ops


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def samples(device):
    def rand(*shape):
        return uniform(*shape).to(device)

    def index(value):
        return torch.tensor(value, dtype=torch.int32).to(device)

    q, k, v = rand(2, 5, 9, 64).transpose(1, 2), rand(2, 3, 20, 64), rand(2, 3, 20, 32)
    caches, new = (rand(3, 20, 64), rand(3, 20, 64)), (rand(2, 3, 64), rand(2, 3, 64))
    states = rand(9, 2), rand(9, 2).abs(), rand(9, 2, 64)
    packed = rand(7, 9, 64), rand(9, 3, 64), rand(9, 3, 32), index([0, 2, 6]), index([0, 5, 9]), 4, 5
    dropout = 0.3, torch.tensor(-77).to(device)
    pools, table = (rand(5, 3, 16, 64), rand(5, 16, 3, 32).transpose(1, 2)), index([[4, 0], [2, 1]])
    unbiased = -1, -1, None, None, None
    paged = True, None, None, index([7, 20]), 0, None, None, *unbiased, True, False, 0.0, None, table, None, None, 2
    appended, angles = (rand(2, 3, 2, 64), rand(2, 3, 2, 32)), (rand(30, 8), rand(30, 8))
    forwards = {
        "attention": [
            (q, k, v),
            (q.contiguous(), k, v, True, 0.3, 12, None, 2),
            (q[:, :, :1], k, v, True, None, None, index([7, 20]), 0, index(1)),
            (q, k, v, False, None, None, None, 0, None, rand(5, 20), 4, 2, 30.0, rand(9), rand(2, 9)),
            (q, k, v, True, None, None, index(45), 0, None, None, 7, 0, None, None, None, False, True),
            (q, k, v, True, None, None, None, 0, None, rand(5, 20), -1, -1, None, None, None, True, False, *dropout),
            (q, *pools, *paged),
        ],
        "varlen_attention": [
            (*packed, True),
            (*packed, False, None, None, None, 3, 1, 9.0, rand(9), None, *dropout),
            (packed[0], *pools, packed[3], None, 4, 20, True, None, None, index([7, 20]), *unbiased, 0.0, None, table),
        ],
    }

    def backward(name, nth, mask_shape=None):
        arguments = forwards[name][nth]
        out, row_max, row_log_sum = getattr(torch.ops.fm_attn, name)(*arguments)
        return (
            rand(*out.shape),
            rand(*row_max.shape) if nth else None,
            out,
            row_max,
            row_log_sum,
            mask_shape,
            *arguments,
        )

    program = "version 1;score;batch;head;query;key;load 0 float32 4;add 0 5;le 3 4;score_mod 6;mask_mod 7", [], []
    flex = q, k, v, None, *program, rand(1, 1, 1, 2), [8, 16], rand(20)
    flex_backward = rand(2, 9, 5, 32), None, rand(2, 9, 5, 32), rand(2, 9, 5), rand(2, 9, 5), None, *flex

    def row_counters(lags):
        return index(lags), index([0, 0]), index([0, 0])

    return forwards | {
        "attention_backward": [backward("attention", 0), backward("attention", 5, [5, 20])],
        "varlen_attention_backward": [backward("varlen_attention", nth) for nth in (0, 1)],
        "flex_attention": [flex],
        "flex_attention_backward": [flex_backward],
        "flex_captured_gradient": [(0, *flex_backward)],
        "flex_seen_blocks": [(index(list(range(20))), *program, [rand(20)], [2, 9, 5], [2, 16])],
        "cache_append": [
            *((*appended, k, v, 0, index(19), ring) for ring in (False, True)),
            (*appended, *pools, 0, index([15, 3]), False, None, None, None, table, *angles, True),
        ],
        "cache_step": [
            (q[:, :, :2], k, v, None, None, index(7), 9, 0, *appended, *row_counters([0, 3]), None),
            (q[:, :, :2], k, v, None, None, index(45), None, 6, *appended, *row_counters([9, 0]), rand(2, 9, 2), 0.3),
            (None, k, v, None, None, index(7), None, 0, *appended, *row_counters([0, 0]), None),
        ],
        "cache_attend": [(q, k, v, None, None, index(7), 7, 0), (q, k, v, None, None, index(45), None, 6, 0.3)],
        "forbid_gradient": [(q, k)],
        "scaled_dot_product_attention": [(q, k, v, None, 0.0, True, None, True)],
        "rotate": [(q, *angles, 3), (q.contiguous(), *angles, 0, index([29, 0]), True, False)],
        "kv_append": [(*new, *caches, 19), (*new, *caches, 0, index(19))],
        "flash_decode": [(rand(9, 64), *caches, *states, 2, 16, *length) for length in ((20,), (0, index(20)))],
        "flash_decode_reduce": [(*states, rand(9, 64))],
        "flash_prefill": [(rand(5, 9, 64), *caches, rand(5, 9, 64), *pos0) for pos0 in ((4,), (0, index(4), 0.2))],
    }


OP_NAMES = sorted(samples("cpu"))


def test_every_op_has_samples():
    registered = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("fm_attn::")}
    assert registered == {f"fm_attn::{name}" for name in OP_NAMES}


@pytest.mark.parametrize(
    "name", [long_if_simulated(name) if re.search("attention|flex", name) else name for name in OP_NAMES]
)
def test_opcheck(device, name):
    for arguments in samples(device)[name]:
        results = torch.library.opcheck(getattr(torch.ops.fm_attn, name).default, arguments)
        assert set(results.values()) == {"SUCCESS"}


@pytest.mark.parametrize(("name", "nth"), [("attention", 0), ("attention", 5), ("varlen_attention", 1)])
def test_opcheck_with_gradients(device, name, nth):
    arguments = [
        given.detach().requires_grad_() if torch.is_tensor(given) and given.is_floating_point() else given
        for given in samples(device)[name][nth]
    ]
    checks = ["test_schema", "test_faketensor", "test_aot_dispatch_dynamic"]
    checks += [] if device == "mps" else ["test_autograd_registration"]  # PyTorch has not written it for mps
    results = torch.library.opcheck(getattr(torch.ops.fm_attn, name).default, arguments, test_utils=checks)
    assert set(results.values()) == {"SUCCESS"}


FORWARDS = {
    "attention": lambda q, k, v: fa.attention(q, k, v, causal=True),
    "lse": lambda q, k, v: fa.attention(q, k, v, return_lse=True)[1],
    "mask": lambda q, k, v: fa.attention(
        *(x.detach() for x in (q, k, v)), mask=q[..., :5] + k[:, :1, :, :5] + v[:, :1, :, :5]
    ),
    "varlen": lambda q, k, v: fa.varlen_attention(
        *(x[0].transpose(0, 1) for x in (q, k, v)), *[torch.tensor([0, 5]).to(q.device)] * 2, 5, 5
    ),
    "ring": lambda q, k, v: fa.KVCache(2, 3, 64, 2, sliding_window=2, device=q.device)(q, k, v),
    "cache": lambda q, k, v: fa.KVCache(2, 3, 64, device=q.device)(q, k, v),
    "cache's mask": lambda q, k, v: fa.KVCache(2, 3, 64, device=q.device)(
        *(x.detach() for x in (q, k, v)), mask=q[..., :5] + k[:, :1, :, :5] + v[:, :1, :, :5], return_lse=True
    )[1],
    "prefill": lambda q, k, v: ops.flash_prefill(q[0].transpose(0, 1), k[0], v[0], 0),
    "decode": lambda q, k, v: ops.flash_decode_reduce(*ops.flash_decode(q[0, :, 0], k[0], v[0], 5, 1, 16)),
}


@pytest.mark.parametrize("needs_gradient", [0, 1, 2], ids=list("qkv"))
@pytest.mark.parametrize("forward", ["ring", "cache", "cache's mask", "prefill", "decode"])
def test_what_writes_in_place_runs_forward_and_refuses_a_backward(device, forward, needs_gradient):
    inputs = [tensor.to(device) for tensor in make_inputs((9, 3, 64), 5, 5)]
    expected = FORWARDS[forward](*inputs)
    inputs[needs_gradient].requires_grad_()
    out = FORWARDS[forward](*inputs)
    assert same_bits(out.detach(), expected)
    with pytest.raises(NotImplementedError, match="for inference only"):
        out.sum().backward()


@pytest.mark.parametrize("forward", FORWARDS)
def test_forward_mode_differentiation_raises(forward):
    q, k, v = make_inputs((9, 3, 64), 5, 5)
    with pytest.raises(NotImplementedError, match="no forward-mode"):
        torch.func.jvp(lambda v: FORWARDS[forward](q, k, v), (v,), (torch.ones_like(v),))


def test_out_is_returned_for_inputs_that_require_a_gradient():
    out = torch.empty(5, 9, 64)
    assert ops.flash_prefill(uniform(5, 9, 64).requires_grad_(), *uniform(2, 3, 5, 64), 0, out=out) is out
    with pytest.raises(NotImplementedError, match="for inference only"):
        out.sum().backward()


@pytest.mark.parametrize("through_a_cache", [False, True])
def test_the_same_holds_when_compiled(through_a_cache):
    def forward():
        return fa.KVCache(2, 3, 64, 8) if through_a_cache else FORWARDS["prefill"]

    inputs = [tensor.requires_grad_() for tensor in make_inputs((9, 3, 64), 5, 5)]
    out = torch.compile(forward(), backend="aot_eager", fullgraph=True)(*inputs)
    assert same_bits(out.detach(), forward()(*inputs).detach())
    with pytest.raises(NotImplementedError, match="for inference only"):
        out.sum().backward()


def test_compiled_attention_on_strided_inputs_of_changing_size(device):
    counter = CompileCounterWithBackend(backend_for(device))

    @torch.compile(backend=counter, fullgraph=True, dynamic=True)
    def attend(q, k, v, kv_len):
        return fa.attention(q.transpose(1, 2), k, v, causal=True, kv_len=kv_len)

    for tokens, keys in ((5, 20), (7, 33), (12, 40)):
        q, k, v = (tensor.to(device) for tensor in make_inputs((9, 3, 64), tokens, keys))
        out = attend(q.transpose(1, 2).contiguous(), k, v, keys - 2)
        assert same_bits(out, fa.attention(q, k, v, causal=True, kv_len=keys - 2))
    assert counter.frame_count == 1


@torch._inductor.config.patch(fx_graph_cache=False)
def test_a_compiled_write_to_a_view_of_dynamic_shape_lands_in_that_view():
    def append(keys, values, new):
        ops.kv_append(new, new, keys[1], values[2], 4)

    caches, new = [torch.zeros(3, 2, 5, 64) for _ in "kv"], uniform(1, 2, 64)
    expected = [cache.clone() for cache in caches]
    append(*expected, new)
    torch.compile(append, fullgraph=True, dynamic=True)(*caches, new)
    assert all(map(same_bits, caches, expected))


def steps(device, count):
    whole = [tensor.to(device) for tensor in make_inputs((3, 1, 64), count, count, batch=1, peaked=True)]
    return whole, [
        [tensor[:, :, nth : nth + 1].clone(memory_format=torch.contiguous_format) for tensor in whole]
        for nth in range(count)
    ]


def test_200_compiled_steps_use_one_graph_and_never_copy_the_cache(device):
    whole, inputs = steps(device, 200)
    cache = fa.KVCache(1, 1, 64, 211, device=device)
    counter = CompileCounterWithBackend(backend_for(device))
    step = torch.compile(cache, backend=counter, fullgraph=True)
    first, code = run_and_get_code(step, *inputs[0])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU], record_shapes=True) as profile:
        second = step(*inputs[1])
    outs = [first, second, *(step(*tensors) for tensors in inputs[2:])]

    assert counter.frame_count == 1
    assert cache.length.item() == 200
    assert same_bits(cache.keys[:, :, :200], whole[1])
    assert_accurate(torch.cat(outs, dim=2), *whole, causal=True)
    if backend_for(device) == "inductor":  # aot_eager makes every mutation a copy, whatever the op
        allocations = re.findall(r"empty_strided\w*\(.*", "".join(code))
        assert "fm_attn.cache_step" in "".join(code)
        assert not [line for line in allocations if "211" in line or str(211 * 64) in line]
        touching = {event.name for event in profile.events() if [1, 1, 211, 64] in event.input_shapes}
        assert not {name for name in touching if "copy" in name or "clone" in name}


def test_an_overfull_compiled_cache_gives_nan_until_it_is_rolled_back(device):
    whole, inputs = steps(device, 6)
    cache = fa.KVCache(1, 1, 64, 4, device=device)
    step = torch.compile(cache, backend="aot_eager", fullgraph=True)
    outs = [step(*tensors).isnan().cpu() for tensors in inputs]
    assert [(out.any().item(), out.all().item()) for out in outs] == [(False, False)] * 4 + [(True, True)] * 2
    assert cache.length.item() == 6
    assert cache.attend(inputs[5][0]).isnan().all()
    with pytest.raises(ValueError, match="holds 6 tokens"):
        cache(*inputs[5])
    cache.rollback(3)
    assert_accurate(cache(*inputs[3]), inputs[3][0], *whole[1:], causal=True, kv_len=4)
    assert_accurate(cache.attend(inputs[3][0]), inputs[3][0], *whole[1:], causal=True, kv_len=4)


def test_too_long_a_compiled_rollback_gives_nan_until_a_reset(device):
    whole, inputs = steps(device, 4)
    cache = fa.KVCache(1, 1, 64, 8, device=device)
    cache(*whole)
    torch.compile(cache.rollback, backend="aot_eager", fullgraph=True)(6)
    assert torch.compile(cache, backend="aot_eager", fullgraph=True)(*whole).isnan().all()
    with pytest.raises(ValueError, match="reset"):
        cache(*inputs[0])
    cache.reset()
    assert_accurate(cache(*whole), *whole, causal=True)


@pytest.mark.parametrize("strict", [False, True])
def test_exported_steps_mix_with_eager_ones(strict):
    whole, inputs = steps("cpu", 6)
    cache = fa.KVCache(1, 1, 64, 8)
    outs = [cache(*inputs[0])]
    exported = torch.export.export(cache, tuple(inputs[1]), strict=strict).module()
    outs += [(exported if nth % 2 else cache)(*inputs[nth]) for nth in range(1, 6)]
    assert_accurate(torch.cat(outs, dim=2), *whole, causal=True)


def test_a_growing_cache_refuses_to_be_traced():
    _, inputs = steps("cpu", 1)
    with pytest.raises(Exception, match="give it a capacity"):
        torch.compile(fa.KVCache(1, 1, 64), backend="eager", fullgraph=True)(*inputs[0])
    with pytest.raises(ValueError, match="give it a capacity"):
        torch.compile(fa.KVCache(1, 1, 64), backend="eager")(*inputs[0])
    with pytest.raises(ValueError, match="give it a capacity"):
        torch.export.export(fa.KVCache(1, 1, 64), tuple(inputs[0]))
