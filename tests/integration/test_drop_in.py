"""`scaled_dot_product_attention`, against the stock function's math back end in float64."""

import pytest
import torch
import torch.nn.functional as F
from support import MOSTLY_FLOAT16, SIMULATED, on_device, same_bits, uniform
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

from torch_fm_attn import scaled_dot_product_attention


def stock(*inputs, **options):
    def exact(value):
        return value.cpu().double() if torch.is_tensor(value) and value.is_floating_point() else value

    with sdpa_kernel(SDPBackend.MATH):
        return F.scaled_dot_product_attention(*map(exact, inputs), **{name: exact(x) for name, x in options.items()})


def check(device, *inputs, **options):
    out = scaled_dot_product_attention(*(tensor.to(device) for tensor in inputs), **on_device(options, device))
    expected = stock(*inputs, **options)
    assert out.dtype == inputs[0].dtype
    scale = expected.abs().max().item() if expected.numel() else 0
    torch.testing.assert_close(out.cpu().double(), expected, rtol=0, atol=max(torch.finfo(out.dtype).eps, 1e-4) * scale)


@pytest.mark.parametrize(
    "leading",
    [
        ((1,), (2, 1), (2, 1)),
        ((2, 2, 2), (2, 2, 2), (2, 2, 2)),
        ((), (), ()),
        ((2, 1), (2, 3), (1, 3)),
        ((2, 3), (2, 1), (3,)),
        ((2, 3, 2), (3, 1), (2, 1, 2)),
        ((0, 2), (1, 2), (1, 2)),
        ((2, 0), (2, 0), (2, 0)),
    ],
)
def test_ranks_and_broadcasting(device, leading):
    q, k, v = (uniform(*lead, *last) for lead, last in zip(leading, [(3, 64), (5, 64), (5, 32)], strict=True))
    check(device, 8 * q, k, v)
    check(device, 8 * q, k, v, attn_mask=uniform(*leading[0], 1, 5))


@pytest.mark.parametrize(("key_heads", "value_heads"), [(2, 2), (2, 3), (1, 6)])
def test_grouped_heads(device, key_heads, value_heads):
    check(device, 8 * uniform(2, 6, 3, 8), uniform(2, key_heads, 5, 8), uniform(2, value_heads, 5, 8), enable_gqa=True)


def ramp_means(device, tokens, values, **options):
    v = torch.tensor(values, dtype=torch.float32).view(-1, 1).expand(2, 1, -1, 64).to(device)
    out = scaled_dot_product_attention(torch.zeros(2, 1, tokens, 64).to(device), torch.zeros_like(v), v, **options)
    return pytest.approx(out[1, 0, :, 0].tolist())


def test_is_causal_aligns_the_first_query_with_the_first_key(device):
    assert ramp_means(device, 2, range(5), is_causal=True) == [0, 0.5]
    assert ramp_means(device, 5, [1, 2], is_causal=True) == [1, 1.5, 1.5, 1.5, 1.5]
    mask = torch.tensor([False, True, True, True, True]).to(device)
    assert ramp_means(device, 3, range(5), is_causal=True, attn_mask=mask) == [0, 1, 1.5]


@pytest.mark.filterwarnings("ignore:Lower right causal bias")
def test_causal_bias_objects_are_not_read_as_data(device):
    assert ramp_means(device, 2, range(5), attn_mask=causal_lower_right(2, 5)) == [1.5, 2]
    assert ramp_means(device, 2, range(5), attn_mask=causal_upper_left(2, 5)) == [0, 0.5]
    assert ramp_means(device, 2, range(5), attn_mask=causal_lower_right(2, 5), is_causal=True) == [0, 0.5]
    assert ramp_means(device, 3, [1, 2], attn_mask=causal_lower_right(3, 2), is_causal=True) == [0, 1, 1.5]
    assert ramp_means(device, 2, range(5), attn_mask=causal_lower_right(4, 4)) == [0, 0.5]
    with pytest.raises(RuntimeError, match="for 2 queries and 4 keys"):
        ramp_means(device, 2, range(5), attn_mask=causal_lower_right(2, 4))


@pytest.mark.parametrize(
    "change",
    [
        {"query": torch.ones(2, 3, 3, 8), "enable_gqa": True},
        {"query": torch.ones(2, 4, 3, 8)},
        {"query": torch.ones(3, 2, 3, 8)},
        {"query": torch.ones(2, 2, 3, 7)},
        {"query": torch.ones(8)},
        {"value": torch.ones(2, 2, 4, 8)},
        {"value": torch.ones(2, 2, 5, 8).half()},
        {"attn_mask": torch.ones(3, 4)},
        {"attn_mask": torch.ones(3, 5, dtype=torch.int32)},
        {"attn_mask": torch.ones(2, 2, 2, 3, 5)},
        {"dropout_p": 2.0},
    ],
    ids=lambda change: ",".join(change),
)
def test_it_raises_where_stock_does(change):
    arguments = {
        "query": torch.ones(2, 2, 3, 8),
        "key": torch.ones(2, 2, 5, 8),
        "value": torch.ones(2, 2, 5, 8),
    } | change
    for function in (F.scaled_dot_product_attention, scaled_dot_product_attention):
        with pytest.raises(RuntimeError), sdpa_kernel(SDPBackend.MATH):
            function(**arguments)


def test_a_dropout_of_1_gives_zeros_as_in_stock():
    q = uniform(2, 5, 8).requires_grad_()
    for function in (F.scaled_dot_product_attention, scaled_dot_product_attention):
        out = function(q, q, q, dropout_p=1.0)
        assert not out.any() and not torch.autograd.grad(out.sum(), q)[0].any()


@pytest.mark.parametrize(
    "leading", [((), (), ()), ((2, 1), (2, 3), (1, 3)), ((2, 3, 2), (3, 1), (2, 1, 2)), ((2, 0), (2, 0), (2, 0))]
)
@pytest.mark.parametrize(("tokens", "is_causal"), [(3, False), (3, True), (7, True)])
def test_gradients_are_summed_over_what_broadcasts(device, leading, tokens, is_causal):
    last = [(tokens, 64), (5, 64), (5, 64), (1, 5)]
    inputs = [uniform(*lead, *sizes).requires_grad_() for lead, sizes in zip((*leading, ()), last, strict=True)]
    hidden = torch.full((tokens, 5), -torch.inf if is_causal else 0).triu(1)
    expected = stock(*inputs[:3], inputs[3] + hidden)
    out = scaled_dot_product_attention(*(tensor.to(device) for tensor in inputs), is_causal=is_causal)
    upstream = uniform(*out.shape)
    ours, exact = (torch.autograd.grad(x.cpu(), inputs, upstream, materialize_grads=True) for x in (out, expected))
    torch.testing.assert_close(ours, exact, rtol=0, atol=2e-5)


def test_autocast_casts_the_mask_too(device):
    q, k, v, mask = (tensor.to(device) for tensor in (*uniform(3, 2, 1, 5, 64), 1000 + uniform(5)))
    with torch.autocast(device, dtype=torch.float16):
        out = scaled_dot_product_attention(q, k, v.half(), mask)
    assert same_bits(out, scaled_dot_product_attention(q.half(), k.half(), v.half(), mask.half()))


def test_it_compiles_with_strided_inputs():
    torch.compiler.reset()
    compiled = torch.compile(scaled_dot_product_attention, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (3, 6):
        inputs = (*uniform(3, 2, tokens, 4, 64).transpose(2, 3), uniform(tokens, tokens), 0.0, True)
        assert same_bits(compiled(*inputs), scaled_dot_product_attention(*inputs))


def test_one_exported_graph_serves_more_queries_or_more_keys():
    class Causal(torch.nn.Module):
        def forward(self, q, k, v):
            return scaled_dot_product_attention(q, k, v, is_causal=True)

    def inputs(tokens, keys):
        return uniform(2, 4, tokens, 8), uniform(2, 1, keys, 8), uniform(2, 4, keys, 8)

    tokens, keys = torch.export.dims("tokens", "keys", min=2, max=100)
    exported = torch.export.export(Causal(), inputs(3, 5), dynamic_shapes=({2: tokens}, {2: keys}, {2: keys})).module()
    for given in (inputs(9, 6), inputs(4, 7)):
        torch.testing.assert_close(exported(*given), stock(*given, is_causal=True).float())


def test_numbers_may_be_tensors_and_other_ranks_come_out_contiguous():
    q = uniform(3, 4, 8).transpose(0, 1)
    out = scaled_dot_product_attention(q, q, q, dropout_p=torch.tensor(0.0), scale=torch.tensor(0.5))
    assert out.is_contiguous()
    assert same_bits(out, scaled_dot_product_attention(q, q, q, scale=0.5))


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_pytorchs_own_samples(device, dtype):
    pytest.importorskip("expecttest", reason="PyTorch's test utilities need it")
    if device == "mps" and SIMULATED and dtype != torch.float16:
        pytest.skip("one dtype is enough for the slow simulator")
    from torch.testing._internal.common_methods_invocations import op_db

    (op,) = (op for op in op_db if op.name == "nn.functional.scaled_dot_product_attention")
    samples = list(op.sample_inputs("cpu", dtype))
    assert len(samples) > 10
    for sample in samples:
        check(device, sample.input, *sample.args, **sample.kwargs | {"dropout_p": 0.0})
