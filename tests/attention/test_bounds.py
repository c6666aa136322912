"""Every kernel on tensors with no spare memory around them, so that a sanitizer sees any access outside.

The simulator checks these as they run, and `tests/sanitize` runs them under compute-sanitizer.
"""

import itertools

import pytest
import torch
from support import DTYPES, assert_accurate, long_if_simulated, make_inputs, on_device
from support.gradients import check_gradients
from support.paging import paged

import torch_fm_attn as fa
from torch_fm_attn._extension.tuning import tuned
from torch_fm_attn._selftest.cases import CASES, GRADIENT_CASES
from torch_fm_attn._selftest.check import _outcome

HOSTILE = [-(2**63), -(2**31), -1, 34, 2**24 + 1, 2**31 - 1, 2**32 + 5, 2**63 - 1]


# In the simulator, `make test` gives each case one dtype. Neighbours take the same kernels, so each kernel gets all.
FAMILIES = [
    pytest.param(case, dtype, id=f"{case.name}-{dtype}", marks=[pytest.mark.long_if_simulated] * (nth % 3 != which))
    for nth, case in enumerate(CASES + GRADIENT_CASES)
    for which, dtype in enumerate(DTYPES)
]


@pytest.mark.parametrize(("case", "dtype"), FAMILIES)
def test_each_kernel_family(gpu, case, dtype):
    assert _outcome(case, dtype, gpu).failure is None


def gradients_of(attend, *inputs):
    leaves = [tensor.detach().requires_grad_() for tensor in inputs]
    return [gradient.cpu() for gradient in torch.autograd.grad(attend(*leaves).sum(), leaves)]


@pytest.mark.parametrize("splits", [1, long_if_simulated(3)])
def test_hostile_lengths_in_the_backward(gpu, splits):
    inputs = [x.to(gpu) for x in make_inputs((3, 1, 64), 9, 33, batch=len(HOSTILE) + 1, dtype=torch.float16)]
    lengths = torch.tensor([20, *HOSTILE]).to(gpu)
    with tuned(splits=splits):
        for gradient in gradients_of(lambda *rows: fa.attention(*rows, causal=True, kv_len=lengths), *inputs):
            assert gradient[0].isfinite().all()
            assert gradient[1:].isnan().all()


@pytest.mark.parametrize("splits", [1, 3])
def test_hostile_sequence_starts_in_the_backward(gpu, splits):
    inputs = [x[0].transpose(0, 1).contiguous().to(gpu) for x in make_inputs((3, 1, 64), 6, 6, dtype=torch.float16)]
    good = [0, 2, 4, 6]
    for bad, side in itertools.product(([0, 4, 2, 6], *([0, 2, 4, value] for value in HOSTILE)), (1, -1)):
        starts = [torch.tensor(starts).to(gpu) for starts in (good, bad)[::side]]
        with tuned(splits=splits):
            dq, dk, dv = gradients_of(lambda *rows, starts=starts: fa.varlen_attention(*rows, *starts, 6, 6), *inputs)
        assert dq.isnan().any()
        assert dk.isnan().all()
        assert dv.isnan().all()


def test_both_sides_of_the_first_split(gpu):
    """Scratch memory appears there, and the sanitizers see any access outside it."""
    q, k, v = make_inputs((32, 2, 128), 1, 1100, dtype=torch.bfloat16, peaked=True)
    inputs = [tensor.to(gpu) for tensor in (q, k, v)]
    threshold = next(keys for keys in range(1100) if fa.explain(*inputs, kv_len=keys).splits > 1)
    for keys in (threshold - 1, threshold, threshold + 1):
        out = fa.attention(inputs[0], *(rows[:, :, :keys].contiguous().to(gpu) for rows in (k, v)))
        assert_accurate(out, q, k, v, kv_len=keys)


@pytest.mark.parametrize("kind", ["dense", "masked", "paged"])
@pytest.mark.parametrize(
    ("heads", "dtype", "kernel"), [((64, 8, 64), torch.float16, "prefill"), ((32, 8, 128), torch.bfloat16, "decode")]
)
def test_a_large_batch(cuda, heads, dtype, kernel, kind):
    """NVIDIA's profile has tilings of their own for it."""
    q, k, v = make_inputs(heads, 1, 600, batch=16, dtype=dtype, peaked=True)
    lengths = torch.tensor([0, 1, 255, 256, 257, 512, 513, 600] * 2)
    options = {"kv_len": lengths, "kv_start": torch.tensor([0] * 8 + [250] * 8)}
    if kind == "masked":
        options["mask"] = (torch.rand(16, 1, 1, 600) < 0.9) & (torch.arange(600) // 256 != 1)
    *rows, table = paged(k, v, lengths.tolist(), 16) if kind == "paged" else (k, v, None)
    inputs, given = [tensor.to(cuda) for tensor in (q, *rows)], on_device(options | {"block_table": table}, cuda)
    with tuned(cores=132):
        plan = fa.explain(*inputs, **given)
        assert kernel in {launch.kernel for launch in plan.launches} or plan.profile == "apple"
        assert_accurate(fa.attention(*inputs, **given), q, k, v, **options)


@pytest.mark.parametrize("one_page", [False, True])
@pytest.mark.parametrize("keys", [128, 129])
@pytest.mark.parametrize("heads", [(1, 1, 8), (6, 2, 80), (4, 2, 160), (4, 1, 256)])
@pytest.mark.long_if_simulated
def test_both_sides_of_a_short_cache(gpu, heads, keys, one_page):
    """NVIDIA's profile changes tilings there."""
    q, k, v = make_inputs(heads, 1, keys, dtype=torch.float16, peaked=True)
    *rows, table = paged(k, v, [keys] * 2, keys) if one_page else (k, v, None)
    given = on_device({"kv_len": keys, "block_table": table[:, :1] if one_page else None}, gpu)
    assert_accurate(fa.attention(*(tensor.to(gpu) for tensor in (q, *rows)), **given), q, k, v)


@pytest.mark.parametrize(("dim", "causal"), [(64, True), (128, False)])
def test_several_large_tiles_on_each_core(cuda, dim, causal):
    """On Hopper a threadgroup then takes one after another, by claiming them or in rotation."""
    with tuned(cores=2):
        check_gradients(cuda, *make_inputs((3, 1, dim), 200, 330, dtype=torch.bfloat16), causal=causal)


def test_values_that_are_a_view_of_the_keys(cuda):
    q, k, _ = make_inputs((16, 1, 576), 1, 200, dtype=torch.bfloat16, peaked=True)
    keys = k.to(cuda)
    with tuned(cores=2):
        assert_accurate(fa.attention(q.to(cuda), keys, keys[..., :512]), q, k, k[..., :512])


def test_tiles_that_prefetch(gpu):
    q, k, v = make_inputs((8, 1, 80), 1, 600, dtype=torch.float16, peaked=True)
    options = {"kv_len": torch.tensor([257, 600])}
    with tuned(decode_rows=0, buffers=4, splits=1):
        out = fa.attention(*(tensor.to(gpu) for tensor in (q, k, v)), **on_device(options, gpu))
    assert_accurate(out, q, k, v, **options)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("tokens", [1, 9])
def test_hostile_lengths(gpu, tokens, splits):
    q, k, v = (x.to(gpu) for x in make_inputs((9, 3, 64), tokens, 33, batch=len(HOSTILE), dtype=torch.float16))
    lengths = torch.tensor(HOSTILE).to(gpu)
    with tuned(splits=splits):
        assert fa.attention(q, k, v, causal=True, kv_len=lengths).isnan().all()
        started = fa.attention(q, k, v, causal=True, kv_start=lengths).cpu()
    assert started[:3].isnan().all()
    assert not started[3:].any()


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("tokens", [1, 9])
def test_hostile_lengths_on_a_ring_and_under_a_mask(gpu, tokens, splits):
    q, k, v = (x.to(gpu) for x in make_inputs((9, 3, 64), tokens, 300, batch=len(HOSTILE), dtype=torch.float16))
    lengths, mask = torch.tensor(HOSTILE).to(gpu), (torch.rand(tokens, 300) < 0.9).to(gpu)
    with tuned(splits=splits):
        masked = fa.attention(q, k, v, mask=mask, kv_len=lengths)
        ring = torch.ops.fm_attn.attention(q, k, v, True, kv_len_tensor=lengths, ring=True)[0]
    assert masked.cpu().isnan().flatten(1).all(1).tolist() == [not 0 <= length <= 300 for length in HOSTILE]
    assert ring.cpu().isnan().flatten(1).any(1).tolist() == [not 0 <= length < 2**31 for length in HOSTILE]


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("longest", [2, 30])
def test_hostile_sequence_starts(gpu, longest, splits):
    q, k, v = (x[0].transpose(0, 1).contiguous().to(gpu) for x in make_inputs((9, 3, 64), 6, 6, dtype=torch.float16))

    def rows_with_nan(query_starts, key_starts):
        starts = (torch.tensor(starts).to(gpu) for starts in (query_starts, key_starts))
        with tuned(splits=splits):
            is_nan = fa.varlen_attention(q, k, v, *starts, longest, longest).cpu().isnan().flatten(1)
        assert torch.equal(is_nan.any(1), is_nan.all(1))
        return is_nan.any(1).nonzero().flatten().tolist()

    good = [0, 2, 4, 6]
    assert rows_with_nan(good, good) == []
    for starts in (
        [0, 4, 2, 6],
        [1, 2, 4, 6],
        *([0, 2, 4, value] for value in HOSTILE),
        *([value] * 4 for value in HOSTILE),
    ):
        assert rows_with_nan(starts, good) == [0, 1, 2, 3, 4, 5]
    for value in HOSTILE:
        assert rows_with_nan(good, [0, value, 4, 6]) == [0, 1, 2, 3]


def test_hostile_positions(gpu):
    _, k_new, v_new = (x.to(gpu) for x in make_inputs((3, 3, 64), 1, 5, batch=len(HOSTILE)))
    k_cache, v_cache = (torch.zeros(len(HOSTILE), 3, 33, 64).to(gpu) for _ in range(2))
    torch.ops.fm_attn.cache_append(k_new, v_new, k_cache, v_cache, 0, torch.tensor(HOSTILE).to(gpu))
    assert not k_cache.cpu().any()
    assert not v_cache.cpu().any()


@pytest.mark.long_if_simulated
def test_hostile_indices_and_block_lists(gpu):
    inputs = [x.to(gpu) for x in make_inputs((3, 1, 64), 9, 270, dtype=torch.float16)]
    indices, table = torch.tensor(HOSTILE).to(gpu), torch.randn(5).to(gpu)
    blocks = fa.create_block_mask(lambda b, h, i, j: table[indices[j - 4]] != 0, None, None, 9, 270, gpu, (4, 100))
    blocks.full_kv_num_blocks.fill_(2**31 - 1)
    blocks.full_kv_indices[..., :2] = torch.tensor([-1, 2**31 - 1]).to(gpu)

    def attend(q, k, v, table):
        return fa.flex_attention(q, k, v, lambda s, b, h, i, j: s + table[indices[i] + j], blocks, enable_gqa=True)

    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients_of(attend, *inputs, table))
