"""What only Hopper's lowering has: several warpgroups, persistent threadgroups, and values that lie in the keys."""

import pytest
import torch
from draws import check_draw
from support import assert_accurate, attend, check_attention, make_inputs, same_bits, uniform
from support.gradients import check_gradients

import torch_fm_attn as fa
from torch_fm_attn._extension.tuning import tuned

pytestmark = [
    pytest.mark.cuda,
    pytest.mark.skipif(
        not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="no Hopper"
    ),
]

# Of the keys and of the values. They meet each rule, and each way to stage the ones.
HEAD_SIZES = [(40, 40), (64, 64), (112, 112), (128, 80), (192, 128), (256, 256), (512, 512), (576, 512)]
OPTIONS = {
    "none": dict,
    "causal": lambda: {"causal": True, "kv_len": torch.tensor([700, 333]), "kv_start": 5},
    "window": lambda: {"window_size": (200, 3), "softcap": 9.0, "sinks": uniform(6), "alibi_slopes": uniform(6) / 99},
    "mask": lambda: {"mask": (uniform(2, 1, 1, 700) > -0.5) & (torch.arange(700) // 128 % 3 != 1)},
}


@pytest.fixture
def few_cores():
    """Small calls then take the large tiles, and each threadgroup takes several of them."""
    with tuned(cores=3):
        yield


def on_gpu(inputs):
    return [rows.cuda() for rows in inputs]


@pytest.mark.parametrize(
    ("tokens", "splits", "options"), [(150, 1, "causal"), (70, 1, "none"), (13, 2, "mask"), (101, 3, "window")]
)
@pytest.mark.parametrize(("dim", "value_dim"), HEAD_SIZES)
def test_the_forward(few_cores, dim, value_dim, tokens, splits, options):
    dtype = torch.float16 if options == "causal" else torch.bfloat16
    inputs, options = (
        make_inputs((6, 2, dim), tokens, 700, dtype=dtype, value_dim=value_dim, peaked=True),
        OPTIONS[options](),
    )
    with tuned(splits=splits):
        assert "wgmma" in {launch.lowering for launch in fa.explain(*on_gpu(inputs)).launches}
        with_lse = check_attention("cuda", *inputs, **options)
        assert same_bits(attend("cuda", *inputs, **options).cpu(), with_lse)


@pytest.mark.parametrize("options", [{}, {"causal": True, "mask": torch.arange(77) % 5 != 0}])
def test_many_rows_on_a_short_text(few_cores, options):
    check_attention("cuda", *make_inputs((6, 6, 64), 300, 77, dtype=torch.bfloat16, peaked=True), **options)


@pytest.mark.parametrize(("splits", "options"), [(1, "causal"), (1, "none"), (2, "mask")])
@pytest.mark.parametrize(("dim", "value_dim"), HEAD_SIZES[:6])
def test_the_backward(few_cores, dim, value_dim, splits, options):
    dtype = torch.float16 if options == "causal" else torch.bfloat16
    with tuned(splits=splits):
        inputs = make_inputs((6, 2, dim), 150, 700, dtype=dtype, value_dim=value_dim)
        check_gradients("cuda", *inputs, **OPTIONS[options]())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rows_on_both_sides_of_the_largest_fused_offset(few_cores, dtype):
    """Whole tiles of rows lie below it and above it, and so do the rows of one tile."""
    q, k, v = make_inputs((2, 2, 64), 400, 400, dtype=dtype)
    q = q * (torch.logspace(0, 4, 400) * torch.tensor([1, 0.01]).repeat(200)).view(-1, 1).to(dtype)
    q[:, :, :200] = q[:, :, 1:2]
    check_gradients("cuda", q, k, v)


def test_huge_scores_with_a_forward_on_wgmma_and_a_backward_on_mma_sync():
    """The backward needs the very scores that the forward had."""
    q, k, v = make_inputs((2, 2, 64), 40, 400, dtype=torch.bfloat16)
    check_gradients("cuda", 1e4 * q, k, v)


@pytest.mark.parametrize("seed", range(60))
def test_draws(few_cores, seed):
    with tuned(min_keys=0):
        check_draw(seed, "cuda", gradients=seed % 3 == 0)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize(
    ("heads", "dim", "value_dim"), [(16, 576, 512), (128, 576, 512), (40, 288, 256), (200, 64, 40)]
)
def test_values_that_are_a_view_of_the_keys(few_cores, heads, dim, value_dim, splits):
    q, k, _ = make_inputs((heads, 1, dim), 1, 700, dtype=torch.bfloat16, peaked=True)
    lengths = torch.tensor([700, 333])
    k[1, :, 333:] = torch.nan
    queries, keys = on_gpu((q, k))
    views = keys[..., :value_dim], keys[..., :value_dim].clone()
    with tuned(splits=splits):
        shared, apart = (fa.explain(queries, keys, values).launches[0] for values in views)
        out = fa.attention(queries, keys, views[0], kv_len=lengths.cuda())
    assert shared.variant != apart.variant
    assert_accurate(out, q, k, k[..., :value_dim], kv_len=lengths)


@pytest.mark.parametrize("dim", [64, 128])
def test_a_full_gpu_gives_the_same_bits_each_time(dim):
    """A race between the loaders and the products would show here."""
    leaves = [rows.requires_grad_() for rows in on_gpu(make_inputs((32, 8, dim), 2000, 2000, dtype=torch.bfloat16))]

    def results():
        out = fa.attention(*leaves, causal=True)
        return out.detach(), *torch.autograd.grad(out, leaves, out)

    first = results()
    assert all(all(map(torch.equal, first, results())) for _ in range(50))
    with tuned("nvidia"):
        torch.testing.assert_close(first, results(), rtol=0.02, atol=0.02)


def test_a_graph_counts_its_claims_from_zero_on_each_replay(few_cores):
    inputs = on_gpu(make_inputs((6, 2, 64), 700, 700, dtype=torch.bfloat16))
    expected, graph = fa.attention(*inputs, causal=True), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = fa.attention(*inputs, causal=True)
    for _ in range(3):
        out.fill_(torch.nan)
        graph.replay()
        assert same_bits(out, expected)
