"""A bad argument raises before anything is written, and the message names it."""

import pytest
import torch
from support import make_inputs, same_bits, uniform

import torch_fm_attn as fa
from torch_fm_attn import ops


def lengths(*values):
    return torch.tensor(values)


def expanded(tensor, dim, size):
    return tensor.narrow(dim, 0, 1).expand(*[size if nth == dim else -1 for nth in range(tensor.dim())])


# Each gives the arguments to replace.
BAD_ATTENTION = [
    (TypeError, "k is a list", lambda q, k, v: {"k": [1.0]}),
    (TypeError, "q has dtype torch.int32", lambda q, k, v: {"q": q.int(), "k": k.int(), "v": v.int()}),
    (TypeError, "v has dtype torch.float16, but it must match q's, torch.float32", lambda q, k, v: {"v": v.half()}),
    (ValueError, r"q has shape \[4, 3, 64\], but it must have the 4 dimensions", lambda q, k, v: {"q": q[0]}),
    (ValueError, "q has 3 heads, but that must be a multiple of k's head count, 2", lambda q, k, v: {"q": q[:, :3]}),
    (ValueError, "head count, 0", lambda q, k, v: {"k": k[:, :0], "v": v[:, :0]}),
    (ValueError, "v has head count 1", lambda q, k, v: {"v": v[:, :1]}),
    (ValueError, "k has batch size 2", lambda q, k, v: {"q": q[:1]}),
    (ValueError, "v has token count 5", lambda q, k, v: {"v": v[:, :, :5]}),
    (ValueError, "k has head size 32", lambda q, k, v: {"k": k[..., :32]}),
    (ValueError, "head size of queries and keys is 0", lambda q, k, v: {"q": q[..., :0], "k": k[..., :0]}),
    (ValueError, "head size of values is 577, .* to 576", lambda q, k, v: {"v": expanded(v, 3, 577)}),
    (
        ValueError,
        "k has 16777217 tokens",
        lambda q, k, v: {"k": expanded(k, 2, 2**24 + 1), "v": expanded(v, 2, 2**24 + 1)},
    ),
    (TypeError, "mask has dtype torch.int32", lambda q, k, v: {"mask": q[..., :10].int()}),
    (TypeError, "mask has dtype torch.float16", lambda q, k, v: {"mask": q[..., :10].half()}),
    (TypeError, "mask is a list", lambda q, k, v: {"mask": [True]}),
    (ValueError, r"mask has shape \[2, 4, 3, 9\], .* \[2, 4, 3, 10\]", lambda q, k, v: {"mask": q[..., :9]}),
    (ValueError, r"mask has shape \[1, 2, 4, 3, 10\]", lambda q, k, v: {"mask": q[None, ..., :10]}),
    (TypeError, "window_size is 4", lambda q, k, v: {"window_size": 4}),
    (TypeError, r"window_size\[1\] is None", lambda q, k, v: {"window_size": (4, None)}),
    (ValueError, "left side is -2", lambda q, k, v: {"window_size": (-2, 0)}),
    (ValueError, "softcap is 0", lambda q, k, v: {"softcap": 0}),
    (ValueError, "softcap is nan", lambda q, k, v: {"softcap": float("nan")}),
    (ValueError, r"sinks has shape \[3\]", lambda q, k, v: {"sinks": q[0, 0, :, 0]}),
    (TypeError, "sinks has dtype torch.int32", lambda q, k, v: {"sinks": q[0, :, 0, 0].int()}),
    (ValueError, r"alibi_slopes has shape \[4, 3\]", lambda q, k, v: {"alibi_slopes": q[0, :, :, 0]}),
    (
        ValueError,
        "alibi_slopes requires a gradient",
        lambda q, k, v: {"alibi_slopes": q[0, :, 0, 0].clone().requires_grad_()},
    ),
    (ValueError, "q has 16777217 tokens", lambda q, k, v: {"q": expanded(q, 2, 2**24 + 1)}),
    (ValueError, "scale is nan", lambda q, k, v: {"scale": float("nan")}),
    (ValueError, "finite in float32", lambda q, k, v: {"scale": 1e39}),
    (TypeError, "scale is '1'", lambda q, k, v: {"scale": "1"}),
    (TypeError, "causal is 'no'", lambda q, k, v: {"causal": "no"}),
    (ValueError, "kv_len is 11, but it must be at most 10", lambda q, k, v: {"kv_len": 11}),
    (ValueError, "kv_len is -1", lambda q, k, v: {"kv_len": -1}),
    (ValueError, "64 bits", lambda q, k, v: {"kv_len": 2**70}),
    (ValueError, "kv_start is -2", lambda q, k, v: {"kv_start": -2}),
    (TypeError, "kv_len is 3.0", lambda q, k, v: {"kv_len": 3.0}),
    (TypeError, "kv_start is True", lambda q, k, v: {"kv_start": True}),
    (TypeError, "kv_len has dtype torch.float32", lambda q, k, v: {"kv_len": q[:, 0, 0, 0]}),
    (ValueError, r"kv_start has shape \[3\]", lambda q, k, v: {"kv_start": lengths(1, 2, 3).to(q.device)}),
    (TypeError, "no_such_option", lambda q, k, v: {"no_such_option": 1}),
]


@pytest.mark.parametrize(("error", "message", "change"), BAD_ATTENTION, ids=[case[1] for case in BAD_ATTENTION])
def test_attention_and_explain_refuse(device, error, message, change):
    q, k, v = (tensor.to(device) for tensor in make_inputs((4, 2, 64), 3, 10))
    for function in (fa.attention, fa.explain):
        with pytest.raises(error, match=message):
            function(**{"q": q, "k": k, "v": v, **change(q, k, v)})


@pytest.mark.parametrize("name", ["q", "k", "v", "kv_len", "kv_start", "mask", "sinks", "alibi_slopes"])
def test_one_tensor_on_another_device(gpu, name):
    q, k, v = make_inputs((4, 2, 64), 3, 10)
    arguments = {"q": q, "k": k, "v": v, "kv_len": lengths(5, 5), "kv_start": lengths(0, 0)}
    arguments |= {"mask": uniform(10), "sinks": uniform(4), "alibi_slopes": uniform(4)}
    with pytest.raises(ValueError, match=r"is on \S+, but it must be on q's device"):
        fa.attention(**{key: value if key == name else value.to(gpu) for key, value in arguments.items()})


@pytest.mark.parametrize("name", ["q", "v", "kv_len"])
def test_one_tensor_on_the_meta_device(name):
    arguments = dict(zip(("q", "k", "v", "kv_len"), (*make_inputs((4, 2, 64), 3, 10), lengths(5, 5)), strict=True))
    with pytest.raises(ValueError, match="cpu and meta"):
        fa.attention(**arguments | {name: arguments[name].to("meta")})


@pytest.mark.parametrize("options", [{"kv_len": lengths(3, 11)}, {"kv_len": lengths(-1)}, {"kv_start": lengths(0, -1)}])
def test_lengths_in_a_cpu_tensor_are_checked(options):
    with pytest.raises(ValueError, match=r"kv_(len|start) is (11|-1)"):
        fa.attention(*make_inputs((4, 2, 64), 3, 10), **options)


def states(q, splits):
    return q.new_zeros(4, splits), q.new_zeros(4, splits), q.new_zeros(4, splits, 64)


# q is [3, 4, 64], and the caches are [2, 40, 64].
BAD_OPS = [
    (ValueError, "seq_len is 0", lambda q, k, v: ops.decode_plan(0, 2)),
    (ValueError, "n_head_kv is 0", lambda q, k, v: ops.decode_plan(5, 0)),
    (ValueError, "target_workgroups is -1", lambda q, k, v: ops.decode_plan(5, 2, -1)),
    (TypeError, "seq_len is tensor", lambda q, k, v: ops.decode_plan(torch.tensor(5), 2)),
    (ValueError, "n_splits is -1", lambda q, k, v: ops.decode_scratch_floats(4, 64, -1)),
    (ValueError, "pos0 is -1", lambda q, k, v: ops.kv_append(q[:, :2], q[:, :2], k, v, -1)),
    (ValueError, "k_new has head count 4", lambda q, k, v: ops.kv_append(q, q, k, v, 0)),
    (ValueError, "v_new has token count 1", lambda q, k, v: ops.kv_append(q[:, :2], q[:1, :2], k, v, 0)),
    (ValueError, "v_new has head size 32", lambda q, k, v: ops.kv_append(q[:, :2], q[:, :2, :32], k, v, 0)),
    (TypeError, "v_new has dtype", lambda q, k, v: ops.kv_append(q[:, :2], q[:, :2].half(), k, v, 0)),
    (ValueError, r"k_new has shape \[2, 64\]", lambda q, k, v: ops.kv_append(q[0, :2], q[0, :2], k, v, 0)),
    (ValueError, "no slots", lambda q, k, v: ops.kv_append(q[:, :2], q[:, :2], k[:, :0], v[:, :0], 0)),
    (ValueError, "k_cache overlaps v_cache", lambda q, k, v: ops.kv_append(q[:, :2], q[:, :2], k, k, 0)),
    (ValueError, "overlaps v_cache", lambda q, k, v: ops.kv_append(q[:, :2], q[:, :2], k[:, :8], k[:, :8], 0)),
    (ValueError, "one device", lambda q, k, v: ops.kv_append(q[:, :2], q[:, :2], k, v, lengths(0).to("meta"))),
    (ValueError, "share memory", lambda q, k, v: ops.kv_append(q[:, :2], q[:, :2], k, expanded(v, 0, 2), 0)),
    (ValueError, "seq_len is 33, .* at most 32, .* plan", lambda q, k, v: ops.flash_decode(q[0], k, v, 33, 2, 16)),
    (ValueError, "seq_len is 41, .* at most 40, .*max_seq", lambda q, k, v: ops.flash_decode(q[0], k, v, 41, 3, 16)),
    (ValueError, "n_splits is 0", lambda q, k, v: ops.flash_decode(q[0], k, v, 0, 0, 16)),
    (ValueError, "split_len is 0", lambda q, k, v: ops.flash_decode(q[0], k, v, 0, 1, 0)),
    (ValueError, "q has 3 heads", lambda q, k, v: ops.flash_decode(q[0, :3], k, v, 8, 1, 16)),
    (ValueError, r"q has shape \[3, 4, 64\]", lambda q, k, v: ops.flash_decode(q, k, v, 8, 1, 16)),
    (ValueError, r"m has shape \[4, 2\]", lambda q, k, v: ops.flash_decode(q[0], k, v, 8, 1, 16, out=states(q, 2))),
    (TypeError, "three tensors", lambda q, k, v: ops.flash_decode(q[0], k, v, 8, 1, 16, out=q)),
    (TypeError, "m has dtype", lambda q, k, v: ops.flash_decode_reduce(*states(q.half(), 2)[:2], states(q, 2)[2])),
    (
        ValueError,
        r"l has shape \[4, 3\]",
        lambda q, k, v: ops.flash_decode_reduce(q[0, :, :2], q[0, :, :3], states(q, 2)[2]),
    ),
    (ValueError, "pos0 is 38, .* at most 37", lambda q, k, v: ops.flash_prefill(q, k, v, 38)),
    (ValueError, "q has 3 tokens", lambda q, k, v: ops.flash_prefill(q, k[:, :2], v[:, :2], 0)),
    (ValueError, "out overlaps q", lambda q, k, v: ops.flash_prefill(q, k, v, 0, out=q)),
    (TypeError, "out has dtype", lambda q, k, v: ops.flash_prefill(q, k, v, 0, out=q.half())),
]


@pytest.mark.parametrize(("error", "message", "call"), BAD_OPS, ids=[case[1] for case in BAD_OPS])
def test_the_building_blocks_refuse(device, error, message, call):
    before = uniform(3, 4, 64), uniform(2, 40, 64), uniform(2, 40, 64)
    tensors = [tensor.clone().to(device) for tensor in before]
    with pytest.raises(error, match=message):
        call(*tensors)
    assert all(same_bits(*pair) for pair in zip(tensors, before, strict=True))
