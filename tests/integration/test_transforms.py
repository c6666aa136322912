"""`torch.vmap`, `torch.jit.trace` and `FlopCounterMode`."""

import io

import pytest
import torch
import torch.nn.functional as F
from support import make_inputs, needs_jit_trace, uniform
from torch.nn.attention.bias import causal_lower_right
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

import torch_fm_attn as fa
from torch_fm_attn import ops

# Each argument's shape in one call, where B is the batch.
MAPPED_OPTIONS = {
    "plain": lambda batch: {},
    "mask": lambda batch: {"mask": uniform(5, 7)},
    "padding": lambda batch: {"mask": uniform(batch, 1, 1, 7) > 0, "alibi_slopes": uniform(4)},
    "lengths": lambda batch: {"kv_len": torch.randint(8, (batch,)), "kv_start": torch.randint(3, ())},
    "sinks": lambda batch: {"sinks": uniform(4)},
}


@pytest.mark.parametrize("batch", [1, 2, 6])
@pytest.mark.parametrize("shared", [(), ("k", "v"), ("q", "k", "v"), ("mask", "sinks", "kv_len")], ids=str)
@pytest.mark.parametrize("options", MAPPED_OPTIONS)
def test_vmap_gives_what_a_loop_does(options, shared, batch):
    def draw():
        return dict(zip("qkv", make_inputs((4, 2, 8), 5, 7, batch=batch), strict=True)) | MAPPED_OPTIONS[options](batch)

    def attend(given):
        return fa.attention(**given, causal=True, return_lse=True)

    draws = [draw() for _ in range(3)]
    dims = {name: None if name in shared else -1 for name in draws[0]}
    dims["q"] = -1 if -1 not in dims.values() else dims["q"]
    given = {name: torch.stack([each[name] for each in draws], -1) if dims[name] else draws[0][name] for name in dims}
    leaves = [given[name].requires_grad_() for name in ("q", "k", "v", "sinks") if name in given]
    leaves += [given["mask"].requires_grad_()] if options == "mask" else []
    calls = [attend({name: given[name][..., nth] if dims[name] else given[name] for name in dims}) for nth in range(3)]
    expected, mapped = tuple(map(torch.stack, zip(*calls, strict=True))), torch.vmap(attend, (dims,))(given)
    torch.testing.assert_close(mapped, expected)
    torch.testing.assert_close(*(torch.autograd.grad(out.square().sum(), leaves) for out, _ in (mapped, expected)))


def trace(function, *inputs):
    file = io.BytesIO()
    torch.jit.save(torch.jit.trace(function, inputs), file)
    return torch.jit.load(io.BytesIO(file.getvalue()))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
@pytest.mark.parametrize("rank", [3, 4, 5])
@needs_jit_trace
def test_a_traced_drop_in_gives_stocks_result_at_other_sizes(rank):
    def inputs(batch, tokens, keys):
        given = make_inputs((4, 2, 8), tokens, keys, batch=batch)
        return [rows[0] if rank == 3 else rows[:, None] if rank == 5 else rows for rows in given]

    def call(sdpa):
        return lambda q, k, v: sdpa(q, k, v, is_causal=True, enable_gqa=True, scale=q.shape[-1] ** -0.25)

    traced = trace(call(fa.scaled_dot_product_attention), *inputs(2, 6, 6))
    for other in (inputs(2, 4, 13), inputs(3, 9, 2)):
        torch.testing.assert_close(traced(*other), call(F.scaled_dot_product_attention)(*other))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@needs_jit_trace
def test_a_causal_bias_cannot_be_traced():
    bias = causal_lower_right(3, 5)
    with pytest.raises(NotImplementedError, match="cannot record a CausalBias"):
        trace(lambda *inputs: fa.scaled_dot_product_attention(*inputs, bias), *make_inputs((2, 2, 8), 3, 5))


def flops_of(call):
    with FlopCounterMode(display=False) as counter:
        call()
    return counter.get_total_flops()


def stock_flops(batch, tokens, keys, backward=False):
    """For 4 heads of size 16, and values of size 8."""
    shapes = (batch, 4, tokens, 16), (batch, 4, keys, 16), (batch, 4, keys, 8)
    return sdpa_flop_count(*shapes) + backward * sdpa_backward_flop_count((batch, 4, tokens, 8), *shapes)


def test_flops_follow_stocks_formula():
    q, k, v = (rows.requires_grad_() for rows in make_inputs((4, 2, 16), 5, 7, value_dim=8))
    assert flops_of(lambda: fa.attention(q, k, v, causal=True).sum().backward()) == stock_flops(2, 5, 7, True)
    packed = *(rows[0].transpose(0, 1) for rows in (q, k, v)), torch.tensor([0, 2, 5]), torch.tensor([0, 6, 7]), 3, 6
    expected = stock_flops(1, 2, 6, True) + stock_flops(1, 3, 1, True)
    assert flops_of(lambda: fa.varlen_attention(*packed).sum().backward()) == expected


@torch.no_grad()
def test_flops_of_inference():
    q, k, v = make_inputs((4, 2, 16), 5, 16, value_dim=8)
    cache, table = fa.KVCache(2, 2, 16, 99, value_dim=8), torch.zeros(2, 3, dtype=torch.int32)
    for call, expected in [
        (lambda: fa.attention(q, k, v), stock_flops(2, 5, 16)),
        (lambda: fa.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), stock_flops(2, 5, 16)),
        (lambda: fa.attention(q, k, v, block_table=table, kv_len=48), stock_flops(2, 5, 48)),
        (lambda: cache.append(k, v), 0),
        (lambda: cache.attend(q), stock_flops(2, 5, 16)),
        (lambda: cache(q, k[:, :, :5], v[:, :, :5]), stock_flops(2, 5, 21)),
        (lambda: ops.flash_decode(q[0, :, 0], k[0], v[0], 9, 1, 16), stock_flops(1, 1, 9)),
        (lambda: ops.flash_prefill(q[0].transpose(0, 1), k[0], v[0], 2), stock_flops(1, 5, 7)),
    ]:
        assert flops_of(call) == expected
