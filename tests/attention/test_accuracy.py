"""`attention` against the float64 definition, over the kernels' shapes, edges and splits."""

import pytest
import torch
import torch.nn.functional as F
from support import (
    DTYPES,
    MOSTLY_FLOAT16,
    assert_accurate,
    attend,
    check_attention,
    guarded,
    kernels,
    long_if_simulated,
    make_inputs,
)

from torch_fm_attn import reference
from torch_fm_attn._extension.tuning import tuned
from torch_fm_attn._selftest.accuracy import largest

KEY_COUNTS = [1, 2, 16, 17, 129, *map(long_if_simulated, (513, 4097))]
SHAPES = [(16, 2, 256), (8, 2, 128), (9, 3, 64)]
# In the simulator, `make test` pairs each shape with one dtype.
KINDS = [
    (dtype, heads) if row == column else long_if_simulated(dtype, heads)
    for row, dtype in enumerate(DTYPES)
    for column, heads in enumerate(SHAPES)
]


@pytest.mark.parametrize("keys", KEY_COUNTS)
@pytest.mark.parametrize(("dtype", "heads"), KINDS)
def test_decode(device, dtype, heads, keys):
    for peaked in (False, True):
        check_attention(device, *make_inputs(heads, 1, keys, dtype=dtype, peaked=peaked), causal=True)


@pytest.mark.parametrize("keys", KEY_COUNTS)
@pytest.mark.parametrize(("dtype", "heads"), KINDS)
def test_prefill(device, dtype, heads, keys):
    tokens = 5 if keys > 513 else min(max(keys, 3), 19)
    for peaked in (False, True):
        check_attention(device, *make_inputs(heads, tokens, keys, dtype=dtype, peaked=peaked), causal=True)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_a_whole_prompt(device, dtype, causal):
    check_attention(device, *make_inputs((3, 1, 64), 513, 513, batch=1, dtype=dtype, peaked=True), causal=causal)


@pytest.mark.parametrize("heads", [(16, 2, 256), (32, 8, 128)])
@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_a_long_prompt(cuda, dtype, heads):
    q, k, v = make_inputs(heads, 4097, 4097, batch=1, dtype=dtype, peaked=True)
    out = attend(cuda, q, k, v, causal=True)
    for end in (40, 2060, 4097):
        rows = slice(end - 40, end)
        assert_accurate(out[:, :, rows], q[:, :, rows], k, v, causal=True, kv_len=end)


@pytest.mark.parametrize("keys", KEY_COUNTS)
@pytest.mark.parametrize("heads", [SHAPES[0], long_if_simulated(SHAPES[1]), SHAPES[2]])
def test_float32_decode_meets_the_tight_bound(device, heads, keys):
    q, k, v = make_inputs(heads, 1, keys, batch=1)
    out = attend(device, q, k, v).cpu().double()
    exact, _ = reference.attention(q, k, v)
    bound = 8.9e-6 * exact.square().mean().sqrt().item()
    assert largest(out - exact) <= bound
    at_our_argmax = exact.gather(-1, out.argmax(-1, keepdim=True))
    assert largest(exact.amax(-1, keepdim=True) - at_our_argmax) <= bound


@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [
        (1, 1, torch.float32),
        long_if_simulated(40, 40, torch.float16),
        long_if_simulated(72, 80, torch.bfloat16),
        long_if_simulated(160, 3, torch.float32),
        long_if_simulated(192, 128, torch.float16),
        long_if_simulated(33, 257, torch.bfloat16),
        long_if_simulated(512, 512, torch.float16),
        (576, 512, torch.bfloat16),
    ],
)
def test_head_sizes(device, dim, value_dim, dtype, tokens):
    inputs = make_inputs((4, 1, dim), tokens, 70, dtype=dtype, value_dim=value_dim, peaked=True)
    check_attention(device, *inputs, causal=True)


@pytest.mark.parametrize("group", [1, 2, 3, 5, 7, 8, 9, 16, 17, 33, 71])
def test_group_sizes(device, group):
    for tokens in (1, 2, 9):
        inputs = make_inputs((2 * group, 2, 64), tokens, 70, dtype=torch.float16, peaked=True)
        check_attention(device, *inputs, causal=True)


@pytest.mark.parametrize("splits", [1, 2, 3, 8, 9, 70])
@pytest.mark.parametrize(("tokens", "kernel"), [(1, "decode"), (2, "decode"), (21, "prefill")])
@pytest.mark.parametrize("dtype", [torch.float32, long_if_simulated(torch.bfloat16)])
def test_forced_split_counts(gpu, dtype, tokens, kernel, splits):
    """The larger counts leave splits empty, and the second batch row leaves more."""
    q, k, v = make_inputs((9, 3, 64), tokens, 300, dtype=dtype, peaked=True)
    with tuned(splits=splits, decode_rows=8):
        assert kernels(*(guarded(x, gpu) for x in (q, k, v))) == [kernel, "reduce"][: min(splits, 2)]
        check_attention(gpu, q, k, v, causal=True, kv_len=torch.tensor([300, 23]))


@pytest.mark.parametrize(("dtype", "heads"), KINDS)
@pytest.mark.parametrize("decode_rows", [0, 64])
def test_either_kernel_serves_a_few_rows(gpu, decode_rows, heads, dtype):
    with tuned(decode_rows=decode_rows, splits=2):
        check_attention(gpu, *make_inputs(heads, 1, 200, dtype=dtype, peaked=True), causal=True)


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
@pytest.mark.parametrize(("tokens", "keys", "causal"), [(1, 200, False), (40, 40, True), (40, 77, False)])
def test_parity_with_stock_attention(device, dtype, tokens, keys, causal):
    q, k, v = make_inputs((9, 3, 64), tokens, keys, dtype=dtype, peaked=True)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        stock = F.scaled_dot_product_attention(q, k, v, is_causal=causal, enable_gqa=True)
    tolerance = max(torch.finfo(dtype).eps, 2e-5)
    torch.testing.assert_close(attend(device, q, k, v, causal=causal).cpu(), stock, rtol=0, atol=tolerance)
