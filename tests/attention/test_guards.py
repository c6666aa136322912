"""The ops themselves refuse what would be silently wrong, so an exported program is as safe as an eager call."""

import itertools
import random

import pytest
import torch
from support import make_inputs, same_bits, uniform
from torch import nn
from torch.autograd import forward_ad

import torch_fm_attn as fa
from torch_fm_attn import flash_attn, ops

raw = torch.ops.fm_attn


class Projected(nn.Module):
    """Its input reaches the result by a second path too, so a lost derivative raises nothing by itself."""

    def __init__(self, attend, trains):
        super().__init__()
        self.attend, self.cache = attend, fa.KVCache(1, 2, 8, 64)
        self.weight = nn.Parameter(torch.ones(8), requires_grad=trains)

    def forward(self, x):
        return self.attend(self.cache, x * self.weight).sum() + x.sum()


def starts(x):
    return torch.arange(2) * x.shape[2]


DIFFERENTIABLE = {
    "attention": lambda _, x: fa.attention(x, x, x),
    "mask": lambda _, x: fa.attention(*[torch.ones(1, 2, 8, 8)] * 3, mask=x),
    "varlen": lambda _, x: fa.varlen_attention(*[x[0].transpose(0, 1)] * 3, starts(x), starts(x), 8, 8),
}
FOR_INFERENCE = {
    "step": lambda cache, x: cache(x, x, x),
    "step's lse": lambda cache, x: cache(x, x, x, return_lse=True)[1],
    "attend": lambda cache, x: cache.attend(x),
    "prefill": lambda _, x: ops.flash_prefill(x[0].transpose(0, 1), x[0], x[0], 0),
    "decode": lambda _, x: ops.flash_decode_reduce(*ops.flash_decode(x[0, :, 0], x[0], x[0], 8, 1, 16)),
    "rotate": lambda _, x: raw.rotate(x, torch.ones(8, 4), torch.ones(8, 4)),
    "kvcache": lambda _, x: flash_attn.flash_attn_with_kvcache(
        torch.ones(1, 2, 8, 8), torch.zeros(1, 4, 8, 8), torch.zeros(1, 4, 8, 8), x, x, cache_seqlens=1
    ),
}


def exported(attend, trains):
    return torch.export.export(Projected(attend, trains), (uniform(1, 2, 8, 8),)).module()


@pytest.mark.parametrize("trains", [False, True], ids=["frozen", "trainable"])
@pytest.mark.parametrize("name", [*DIFFERENTIABLE, *FOR_INFERENCE])
def test_an_exported_program_refuses_a_tangent(name, trains):
    program, x = exported((DIFFERENTIABLE | FOR_INFERENCE)[name], trains), uniform(1, 2, 8, 8)
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="no forward-mode derivative"):
        program(forward_ad.make_dual(x, x))
    if name in DIFFERENTIABLE:
        with pytest.raises(NotImplementedError, match="no forward-mode derivative"):
            torch.func.jvp(program, (x,), (x,))
        with pytest.raises(NotImplementedError, match=r"torch\.func's grad"):
            torch.func.grad(program)(x)


@pytest.mark.parametrize("trains", [False, True], ids=["frozen", "trainable"])
@pytest.mark.parametrize("name", FOR_INFERENCE)
def test_an_exported_program_for_inference_runs_forward_and_refuses_a_backward(name, trains):
    x = uniform(1, 2, 8, 8).requires_grad_()
    loss = exported(FOR_INFERENCE[name], trains)(x)
    assert loss == Projected(FOR_INFERENCE[name], trains)(x)
    with pytest.raises(NotImplementedError, match="inference only"):
        loss.backward()


def test_an_op_that_only_writes_refuses_a_tangent():
    x, caches = uniform(1, 2, 3, 8), torch.zeros(2, 1, 2, 9, 8)
    with pytest.raises(NotImplementedError, match="k_new has a tangent"):
        torch.func.jvp(lambda k: raw.cache_append(k, x, *caches) or k, (x,), (x,))
    assert not caches.any()


def negated(*shape):
    return torch.zeros(shape, dtype=torch.complex64).conj().imag


WRITES = {
    "k_cache": lambda x, to: fa.append_kv(to(1, 2, 8, 8), x.clone(), x, x, 0),
    "v_cache": lambda x, to: ops.kv_append(x[0].transpose(0, 1), x[0].transpose(0, 1), x[0].clone(), to(2, 8, 8), 0),
    "out": lambda x, to: ops.flash_prefill(x[0].transpose(0, 1), x[0], x[0], 0, out=to(8, 2, 8)),
    "l": lambda x, to: ops.flash_decode(
        x[0, :, 0], x[0], x[0], 8, 1, 16, out=(uniform(2, 1), to(2, 1), uniform(2, 1, 8))
    ),
}


@pytest.mark.parametrize("lazy", [negated, lambda *shape: torch.zeros(shape, dtype=torch.complex64).conj()])
@pytest.mark.parametrize("name", WRITES)
def test_a_lazy_view_cannot_be_written(name, lazy):
    with pytest.raises(ValueError, match=f"{name} is a lazily negated or conjugated view"):
        WRITES[name](uniform(1, 2, 8, 8), lazy)


def test_a_lazy_view_is_read_with_its_sign():
    q, k, v = make_inputs((2, 2, 8), 3, 3)
    lazy, caches = torch.complex(v, -v).conj().imag, torch.zeros(2, *k.shape)
    fa.append_kv(*caches, k, lazy, 0)
    assert lazy.is_neg() and same_bits(caches[1], v)
    assert same_bits(fa.attention(q, k, lazy), fa.attention(q, k, v))


def test_caches_that_share_an_element_are_refused(device):
    buffer, new = torch.zeros(1, 2, 12, 8).to(device), uniform(1, 2, 8, 8).to(device)
    with pytest.raises(ValueError, match="k_cache overlaps v_cache"):
        fa.append_kv(buffer[:, :, :8], buffer[:, :, 4:], new, new, 0)
    assert not buffer.any()


def test_rotary_tables_may_not_lie_in_a_cache():
    caches, new = torch.zeros(2, 1, 2, 8, 8), uniform(1, 2, 1, 8)
    with pytest.raises(ValueError, match="v_cache overlaps rotary_sin"):
        fa.append_kv(*caches, new, new, 0, rotary_cos=torch.ones(8, 4), rotary_sin=caches[1, 0, 0, :, :4])


def test_two_tensors_over_one_array_overlap():
    array, new = torch.zeros(1, 2, 12, 8).numpy(), uniform(1, 2, 8, 8)
    with pytest.raises(ValueError, match="k_cache overlaps v_cache"):
        fa.append_kv(torch.from_numpy(array[:, :, :8]), torch.from_numpy(array[:, :, 4:]), new, new, 0)


def test_overlap_is_decided_exactly():
    draw, buffer, verdicts = random.Random(0), torch.zeros(400), []
    for _ in range(1500):
        shape = [draw.randint(1, 3) for _ in range(4)]
        layouts = [([draw.choice([0, 1, 2, 3, 4, 6, 9, 12, 27, 31]) for _ in shape], draw.randint(0, 9)) for _ in "kv"]
        places = [
            offset + sum(index * stride for index, stride in zip(indices, strides, strict=True))
            for strides, offset in layouts
            for indices in itertools.product(*map(range, shape))
        ]
        verdicts.append(len(set(places)) < len(places))
        try:
            fa.append_kv(*(buffer.as_strided(shape, *layout) for layout in layouts), *torch.ones(2, *shape), 0)
        except ValueError:
            assert verdicts[-1], (shape, layouts)
        else:
            assert not verdicts[-1], (shape, layouts)
    assert min(verdicts.count(True), verdicts.count(False)) > 200


@pytest.mark.parametrize("pair_dim", range(5))
def test_large_interleaved_caches_are_legal(pair_dim):
    shape = [2, 3, 20000, 8]
    caches = torch.empty(*shape[:pair_dim], 2, *shape[pair_dim:]).unbind(pair_dim)
    k, v = uniform(2, 2, 3, 1, 8)
    fa.append_kv(*caches, k, v, 19999)
    assert same_bits(caches[0][:, :, -1:], k) and same_bits(caches[1][:, :, -1:], v)
