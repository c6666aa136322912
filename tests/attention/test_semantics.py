"""Cases whose right result is known without a reference. Most run on each of a GPU's four paths."""

import math
import threading

import pytest
import torch
from support import MOSTLY_FLOAT16, attend, check_attention, guarded, make_inputs, means, same_bits

import torch_fm_attn as fa
from torch_fm_attn._extension.tuning import tuned

HEADS = (9, 3, 64)


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_causal_rows_see_exactly_their_past(any_path, dtype):
    assert means(any_path, 8, range(8), dtype, causal=True) == [row / 2 for row in range(8)]


def test_queries_are_the_last_tokens(any_path):
    assert means(any_path, 2, range(5), causal=True) == [1.5, 2]
    assert means(any_path, 5, [1, 2], causal=True) == [0, 0, 0, 1, 1.5]


@pytest.mark.parametrize("scale", [0, -1, 1e-45, 3e38])
def test_any_finite_scale(any_path, scale):
    assert means(any_path, 3, range(3), causal=True, scale=scale) == [0, 0.5, 1]


@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_zero_and_negative_scales_on_random_scores(any_path, scale):
    check_attention(any_path, *make_inputs(HEADS, 3, 90), causal=True, scale=scale)


def test_lengths_as_ints_and_as_tensors(any_path):
    values = [math.nan, math.nan, 2, 3, 4, math.nan]
    for kind in (int, torch.tensor, lambda n: torch.tensor([n, n], dtype=torch.int16)):
        assert means(any_path, 2, values, causal=True, kv_start=kind(2), kv_len=kind(5)) == [2.5, 3]
    strided = torch.tensor([[9, 5], [9, 5]], dtype=torch.int32).to(any_path)[:, 1]
    assert means(any_path, 2, values, kv_start=2, kv_len=strided) == [3, 3]


@pytest.mark.parametrize("lengths", [{"kv_len": 0}, {"kv_start": 40}, {"kv_start": torch.tensor([2**40, 2**32])}])
def test_a_row_with_no_key_is_zero(any_path, lengths):
    q, k, v = make_inputs(HEADS, 3, 40)
    out, lse = attend(any_path, q, k * math.nan, v * math.nan, return_lse=True, **lengths)
    assert same_bits(out, torch.zeros(2, 9, 3, 64))
    assert (lse.cpu() == -math.inf).all()


@pytest.mark.parametrize(("batch", "tokens", "keys"), [(0, 3, 5), (2, 0, 5), (2, 1, 0), (2, 20, 0)])
def test_empty_tensors(device, batch, tokens, keys):
    q, k, v = (x.to(device) for x in make_inputs(HEADS, tokens, keys, batch=batch))
    out, lse = fa.attention(q, k, v, causal=True, return_lse=True)
    assert torch.equal(out.cpu(), torch.zeros(batch, 9, tokens, 64))
    assert torch.equal(lse.cpu(), torch.full((batch, 9, tokens), -math.inf))


def test_query_heads_read_their_own_group(any_path):
    v = (10 * torch.arange(2.0).view(2, 1, 1, 1) + torch.arange(3.0).view(1, 3, 1, 1)).expand(2, 3, 4, 64)
    out = attend(any_path, torch.zeros(2, 9, 2, 64), torch.zeros_like(v), v).cpu()
    assert out[:, :, 1, 63].tolist() == [[0, 0, 0, 1, 1, 1, 2, 2, 2], [10, 10, 10, 11, 11, 11, 12, 12, 12]]


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_constant_values_give_that_constant(any_path, dtype):
    q, k, v = make_inputs(HEADS, 8, 513, dtype=dtype, peaked=True)
    k[1, :, 1:] = k[1, :, 1:2]  # equal weights round the same way, so their errors do not average out
    for constant in (1.0, -1.984375):
        out = attend(any_path, q / 8, k, torch.full_like(v, constant), causal=True).cpu()
        torch.testing.assert_close(out, torch.full_like(out, constant), rtol=4e-6, atol=0)


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_a_future_key_changes_nothing_and_the_diagonal_key_changes_the_row(any_path, dtype):
    q, k, v = make_inputs(HEADS, 8, 100, dtype=dtype)
    before, lse_before = attend(any_path, q, k, v, causal=True, return_lse=True)

    huge_k, huge_v = k.clone(), v.clone()
    huge_k[:, :, 97:], huge_v[:, :, 97:] = torch.finfo(dtype).max, torch.finfo(dtype).min
    after, lse_after = attend(any_path, q, huge_k, huge_v, causal=True, return_lse=True)
    assert same_bits(after[:, :, :5], before[:, :, :5])
    assert same_bits(lse_after[:, :, :5], lse_before[:, :, :5])

    k[:, :, 96] = 4 * q[:, ::3, 4]  # token 4 sits at position 96
    after = attend(any_path, q, k, v, causal=True)
    assert same_bits(after[:, :, :4], before[:, :, :4])
    assert ((after - before).cpu()[:, ::3, 4].abs().amax(-1) > 0.1).all()


@pytest.mark.parametrize(("dtype", "value"), [(torch.float16, 100), (torch.float32, 1e15), (torch.float32, -1e15)])
def test_huge_scores_do_not_overflow(any_path, dtype, value):
    q, k = torch.full((2, 9, 1, 64), abs(value), dtype=dtype), torch.full((2, 3, 2, 64), value, dtype=dtype)
    ramp = torch.arange(2, dtype=dtype).view(2, 1).expand_as(k)
    assert (attend(any_path, q, k, ramp).cpu() == 0.5).all()


def test_nan_in_a_visible_key_reaches_only_its_rows(any_path):
    q, k, v = make_inputs(HEADS, 2, 100)
    k[1, 2, 50, 7] = math.nan
    out, lse = attend(any_path, q, k, v, return_lse=True)
    expected = torch.zeros(2, 9, 2, dtype=torch.bool)
    expected[1, 6:] = True
    assert torch.equal(out.cpu().isnan(), expected.unsqueeze(-1).expand_as(out))
    assert torch.equal(lse.cpu().isnan(), expected)


def test_repeats_give_the_same_bits_in_recycled_memory(any_path):
    q, k, v = (guarded(x, any_path) for x in make_inputs(HEADS, 5, 300, dtype=torch.float16))
    first = fa.attention(q, k, v, causal=True, kv_start=290)
    for _ in range(3):
        scratch = fa.explain(q, k, v, causal=True, kv_start=290).scratch_bytes
        for size in (scratch // 4, first.numel() // 2):
            torch.full((size,), math.nan, device=any_path)
        assert same_bits(fa.attention(q, k, v, causal=True, kv_start=290), first)


@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize(
    "lengths",
    [{"kv_len": [41, 40]}, {"kv_len": [-1, 40]}, {"kv_len": [2**32 + 5, 40]}, {"kv_start": [-(2**40), 0]}],
    ids=str,
)
def test_a_bad_length_on_a_gpu_gives_nan_in_its_row_alone(gpu, lengths, tokens, splits):
    q, k, v = make_inputs(HEADS, tokens, 40)
    with tuned(splits=splits):
        out, lse = attend(gpu, q, k, v, return_lse=True, **{name: torch.tensor(n) for name, n in lengths.items()})
        assert out[0].isnan().all() and lse[0].isnan().all()
        assert same_bits(out[1], attend(gpu, q, k, v)[1])


def test_calls_from_several_threads_between_stock_ops(device):
    q, k, v = (guarded(x, device) for x in make_inputs(HEADS, 1, 200))
    expected = fa.attention(q * 2, k, v)
    results = []

    def work():
        results.extend(fa.attention(q * 2, k, v) for _ in range(5))

    threads = [threading.Thread(target=work) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert [same_bits(result, expected) for result in results] == [True] * 20


def test_autocast_casts_the_inputs(device):
    q, k, v = (x.to(device) for x in make_inputs(HEADS, 1, 30))
    with torch.autocast(device, dtype=torch.float16):
        out = fa.attention(q, k, v.half())
        plan = fa.explain(q, k, v.half())
    assert same_bits(out, fa.attention(q.half(), k.half(), v.half()))
    assert plan == fa.explain(q.half(), k.half(), v.half())
