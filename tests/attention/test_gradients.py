"""Gradients against the float64 definition, and the inputs that broke other kernels' backward passes."""

import math

import pytest
import torch
from support import MOSTLY_FLOAT16, SIMULATED, long_if_simulated, make_inputs, on_device, same_bits, uniform
from support.gradients import check_gradients, check_packed_gradients, differentiate, upstream_for, with_lse
from support.packing import packed_inputs

import torch_fm_attn as fa
from torch_fm_attn._extension.tuning import tuned

HEADS = (6, 2, 64)


@pytest.fixture(params=[1, 3], ids=["whole", "split"])
def any_split(request, device):
    with tuned(splits=request.param):
        yield device


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(("tokens", "keys"), [(1, 1), (1, 70), (33, 33), (19, 65), (35, 9)])
@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_lengths_off_the_tile_edges(device, dtype, tokens, keys, causal):
    for peaked in (False, True):
        check_gradients(device, *make_inputs((3, 1, 64), tokens, keys, dtype=dtype, peaked=peaked), causal=causal)


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [
        (1, 1, torch.float32),
        (59, 55, torch.float16),
        long_if_simulated(128, 128, torch.bfloat16),
        long_if_simulated(192, 128, torch.float16),
        (256, 256, torch.float32),
    ],
)
def test_head_sizes(device, dim, value_dim, dtype):
    inputs = make_inputs((2, 1, dim), 19, 41, dtype=dtype, value_dim=value_dim, peaked=True)
    check_gradients(device, *inputs, causal=True)


@pytest.mark.parametrize("option", ["causal", "mask", "packed"])
def test_splits_that_take_turns(gpu, option):
    """One core is full without splits, so each has a launch of its own."""
    with tuned(cores=1, threadgroups_per_core=1, splits=3):
        if option == "packed":
            counts = [150, 0, 9], [140, 5, 0]
            check_packed_gradients(gpu, *packed_inputs((2, 1, 64), *counts, 20, peaked=True), *counts, causal=True)
        else:
            options = {"causal": True} if option == "causal" else {"mask": uniform(140, 150)}
            check_gradients(gpu, *make_inputs((1, 1, 64), 140, 150, batch=1, peaked=True), **options)


@pytest.mark.parametrize("group", [1, 5, 8, 33])
def test_a_group_sums_into_its_keys_and_values(any_split, group):
    check_gradients(any_split, *make_inputs((2 * group, 2, 64), 5, 37, dtype=torch.float16, peaked=True), causal=True)


OPTIONS = {
    "negative scale": lambda: {"scale": -0.3},
    "zero scale": lambda: {"scale": 0.0, "causal": True},
    "window": lambda: {"window_size": (9, 3)},
    "softcap": lambda: {"softcap": 2.0},
    "sinks": lambda: {"sinks": torch.tensor([-math.inf, -3, 0, 4, 20, 200]), "kv_len": torch.tensor([70, 0])},
    "alibi": lambda: {"alibi_slopes": torch.rand(2, 6) / 4},
    "lengths": lambda: {"kv_len": torch.tensor([61, 12]), "kv_start": torch.tensor([35, 3]), "causal": True},
    "bool mask": lambda: {"mask": (torch.rand(2, 1, 21, 70) < 0.7) & (torch.arange(70) >= 33)},
    "dropout": lambda: {"dropout_p": 0.3, "kv_len": torch.tensor([70, 12])},
}


@pytest.mark.parametrize("option", OPTIONS)
def test_each_option(any_split, option):
    check_gradients(any_split, *make_inputs(HEADS, 21, 70, peaked=True), **OPTIONS[option]())


@pytest.mark.parametrize("shape", [(), (40,), (11, 1), (6, 11, 40), (2, 1, 1, 40), (2, 6, 11, 40)])
@pytest.mark.parametrize("mask_dtype", [torch.float32, torch.float16])
def test_a_mask_gets_its_gradient_in_its_own_shape(device, shape, mask_dtype):
    mask = torch.randn(shape).masked_fill(torch.rand(shape) < 0.2, -math.inf).to(mask_dtype)
    inputs = make_inputs(HEADS, 11, 40, dtype=torch.float16, peaked=True)
    check_gradients(device, *inputs, mask=mask, causal=True, softcap=9.0, dropout_p=0.2)


@pytest.mark.parametrize(
    ("query_counts", "key_counts", "spare"),
    [([5, 0, 33, 1, 11], [5, 7, 40, 0, 3], 0), ([2, 3], [9, 9], 35), ([0, 0], [4, 4], 0), ([2, 2], [0, 0], 0)],
    ids=["ragged", "tokens past the end", "no query", "no key"],
)
@pytest.mark.parametrize("dropout_p", [0.0, 0.4])
def test_packed_sequences(any_split, query_counts, key_counts, spare, dropout_p):
    inputs = packed_inputs((3, 1, 64), query_counts, key_counts, spare, peaked=True)
    options = {"causal": True, "sinks": torch.randn(3), "dropout_p": dropout_p}
    check_packed_gradients(any_split, *inputs, query_counts, key_counts, **options)


@pytest.mark.parametrize(("batch", "tokens", "keys"), [(0, 3, 5), (2, 0, 5), (2, 3, 0)])
def test_empty_tensors(device, batch, tokens, keys):
    inputs = make_inputs(HEADS, tokens, keys, batch=batch)
    check_gradients(device, *inputs, mask=uniform(tokens, keys), sinks=uniform(6))


def gradients_of_the_sum(device, tokens, values, mask, dtype=torch.float32):
    """With q and K zero, in two batch rows."""
    v = torch.tensor(values, dtype=dtype).view(-1, 1).repeat(2, 1, 1, 64)
    q = torch.zeros(2, 1, tokens, 64, dtype=dtype)
    return check_gradients(device, q, torch.zeros_like(v), v, (torch.ones_like(q), None), mask=mask)


@pytest.mark.parametrize("hidden", [False, -math.inf])
def test_a_hidden_row_passes_nothing_back(any_split, hidden):
    mask = torch.tensor([[hidden] * 2, [True if hidden is False else 0.0] * 2])
    gradients = gradients_of_the_sum(any_split, 2, [1, 2], mask)
    assert (gradients["v"] == 0.5).all() and not gradients["q"].any()


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_a_row_of_the_lowest_number_is_a_plain_mean(any_split, dtype):
    mask = torch.tensor([[torch.finfo(dtype).min] * 2, [0, 0]], dtype=dtype)
    gradients = gradients_of_the_sum(any_split, 2, [1, 2], mask, dtype)
    torch.testing.assert_close(gradients["v"], torch.ones(2, 1, 2, 64, dtype=dtype))


def test_only_the_mask_needs_a_gradient(device):
    q, k = torch.zeros(2, 1, 1, 64).to(device), torch.zeros(2, 1, 2, 64).to(device)
    v = torch.arange(2.0).view(2, 1).repeat(2, 1, 1, 64).to(device)
    mask = torch.zeros(2, 1, 1, 2).to(device).requires_grad_()
    fa.attention(q, k, v, mask=mask).sum().backward()
    assert mask.grad.flatten().tolist() == pytest.approx([-16, 16] * 2)


@pytest.mark.parametrize("softcap", [None, 50.0])
@pytest.mark.parametrize("sign", [1, -1], ids=["huge", "very negative"])
@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_scores_far_from_zero(any_split, dtype, sign, softcap):
    """All are near 12800, and q.k overflows float16."""
    q, k, v = make_inputs((3, 1, 64), 9, 40)
    inputs = (rows.to(dtype) for rows in (sign * (40 + q), 40 + k / 16, v))
    check_gradients(any_split, *inputs, causal=True, softcap=softcap, sinks=uniform(3) + sign * 12800)


@pytest.mark.parametrize("tokens", [1, 40])
@pytest.mark.parametrize(("dtype", "size"), [(torch.float32, 3e4), (torch.float16, 1e4)])
def test_each_rows_probabilities_still_add_up_to_one_at_scores_of_1e9(device, dtype, size, tokens):
    """The bound allows any gradient there. The gradient of v holds the probabilities."""
    q, k, v = make_inputs((3, 1, 64), tokens, 50)
    q, k, v = (rows.to(dtype).to(device) for rows in (size * q, size * k, v))
    fa.attention(q, k, v.requires_grad_()).sum().backward()
    assert (v.grad.cpu().float().sum(dim=2) == 3 * tokens).all()


@pytest.mark.parametrize("splits", [1, long_if_simulated(3)])
def test_fetching_a_step_ahead(gpu, splits):
    """NVIDIA's profile does, and a tuned one may."""
    q, k, v = make_inputs((3, 1, 64), 90, 260, batch=1, dtype=torch.float16, peaked=True)
    with tuned("apple" if gpu == "mps" else None, buffers=4, keys=16, splits=splits):  # an M5 stages nothing
        check_gradients(gpu, q, k, v, causal=True, mask=torch.arange(260) % 100 < 40)


@pytest.mark.parametrize(
    ("size", "options"),
    [(1e-5, {}), (2.0**14, {"scale": 2.0**-13, "window_size": (1, 0)})],
    ids=["tiny", "loss-scaled"],
)
@pytest.mark.parametrize("peaked", [False, True])
def test_float16_keeps_upstream_gradients_of_any_size(any_split, size, options, peaked):
    """The scores' gradients lie below float16's normal range, or above it while the results still fit."""
    q, k, v = make_inputs((1, 1, 64), 9, 150, dtype=torch.float16, peaked=peaked)
    check_gradients(any_split, q, k, 16 * v, ((uniform(2, 1, 9, 64) * size).half(), None), **options)


@pytest.mark.parametrize(("batch", "tokens", "shape"), [(2, 1100, (1100, 2048)), (3, 400, (3, 1, 1, 2048))])
@pytest.mark.long
def test_a_masks_gradient_over_several_parts_of_the_temporary(device, batch, tokens, shape):
    """It holds 2^24 scores: 1024 of these tokens, or two of these batch rows."""
    if device == "mps" and SIMULATED:
        pytest.skip("too much work for the simulator")
    inputs = make_inputs((8, 2, 16), tokens, 2048, batch=batch, peaked=True)
    options = {"kv_len": 2048 - 9 * torch.arange(batch), "alibi_slopes": torch.rand(batch, 8) / 64}
    check_gradients(device, *inputs, mask=uniform(*shape), causal=True, dropout_p=0.2, **options)


def test_gradients_flow_through_a_merge(device):
    """The second batch row sees no key in one part, and its first head none in either."""

    def in_two_parts(q, k, v, mask):
        spans = slice(0, 30), slice(30, 70)
        parts = [with_lse(q, k[:, :, span], v[:, :, span], mask=mask[..., span]) for span in spans]
        return fa.merge_attention(*zip(*parts, strict=True))

    mask = uniform(2, 6, 1, 70)
    mask[1, :, :, 30:] = mask[1, 0] = -math.inf
    check_gradients(device, *make_inputs(HEADS, 9, 70, peaked=True), call=in_two_parts, mask=mask)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_repeats_give_the_same_bits_whatever_memory_held(device, dtype):
    heads, tokens, repeats = ((32, 8, 128), 700, 50) if device == "cuda" else (HEADS, 40, 2)
    q, k, v = make_inputs(heads, tokens, tokens, dtype=dtype, peaked=True)
    arguments = on_device({"q": q, "k": k, "v": v, "mask": uniform(tokens, tokens), "sinks": uniform(heads[0])}, device)
    upstream = [given.to(device) for given in upstream_for(q, v)]

    def run():
        torch.manual_seed(1)
        return differentiate(with_lse, arguments | {"causal": True, "dropout_p": 0.1}, *upstream)[1].values()

    first = run()
    for _ in range(repeats):
        for gradient in first:
            torch.full_like(gradient, math.nan)
        assert all(map(same_bits, run(), first))


def test_a_second_derivative_is_refused():
    q, k, v = (rows.requires_grad_() for rows in make_inputs(HEADS, 3, 5))
    sinks = uniform(6).requires_grad_()
    for leaf in (q, sinks):
        (gradient,) = torch.autograd.grad(fa.attention(q, k, v, sinks=sinks).sum(), leaf, create_graph=True)
        with pytest.raises(NotImplementedError, match="no second derivative"):
            torch.autograd.grad(gradient.sum(), leaf)


@pytest.mark.parametrize(("dim", "value_dim"), [(257, 64), (64, 257)])
def test_a_wider_head_runs_forward_and_refuses_a_backward(dim, value_dim):
    q, k, v = make_inputs((2, 1, dim), 3, 5, value_dim=value_dim)
    out = fa.attention(q.requires_grad_(), k, v)
    with pytest.raises(NotImplementedError, match=r"head size is 257, but .* only up to 256"):
        out.sum().backward()
