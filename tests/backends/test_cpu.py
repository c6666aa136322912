"""What is particular to the CPU back end: the edges of its panels, tiles, blocks and splits, and its threads."""

import math
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from support import DTYPES, assert_accurate, check_attention, make_inputs, same_bits, uniform

import torch_fm_attn as fa

# Query rows per key/value head. A panel has 16 with NEON, 24 with AVX2 and 64 with AVX-512. Only fewer than that
# can take the layout for few rows.
FEW_ROWS, MANY_ROWS = 3, 70


@pytest.fixture
def set_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_row_count_up_to_a_panel_and_beyond(dtype):
    for rows in [*range(1, 34), 47, 48, 49, 63, 64, 65]:
        q, k, v = make_inputs((2, 2, 32), rows, 70, dtype=dtype, value_dim=64, peaked=True)
        check_attention("cpu", q, k, v, causal=True)


@pytest.mark.parametrize("rows", [FEW_ROWS, MANY_ROWS])
def test_keys_that_start_and_end_around_a_block_edge(rows):
    ends = torch.tensor([1, 2, 3, 31, 32, 33, 127, 128, 129, 257, 257, 257, 257, 257, 257])
    starts = torch.tensor([0, 0, 0, 0, 0, 0, 0, 0, 0, 31, 32, 33, 127, 128, 129])
    q, k, v = make_inputs((1, 1, 96), rows, 260, batch=len(ends), value_dim=160, peaked=True)
    for row, (start, end) in enumerate(zip(starts, ends, strict=True)):
        for tensor in (k, v):
            tensor[row, :, :start] = tensor[row, :, end:] = math.nan
    for causal in (False, True):
        check_attention("cpu", q, k, v, causal=causal, kv_len=ends, kv_start=starts)


@pytest.mark.parametrize(
    ("rows", "keys"), [(FEW_ROWS, 511), (FEW_ROWS, 512), (FEW_ROWS, 2600), (MANY_ROWS, 2047), (MANY_ROWS, 2048)]
)
def test_both_sides_of_the_first_split_with_short_and_empty_batch_rows(rows, keys):
    q, k, v = make_inputs((1, 1, 32), rows, keys, batch=3, peaked=True)
    check_attention("cpu", q, k, v, causal=True, kv_len=torch.tensor([keys, 3, 0]))


@pytest.mark.parametrize("tokens", [64, 65, 129])
def test_a_query_group_that_straddles_panels_and_tiles(set_threads, tokens):
    set_threads(1)  # so that tiles keep their full height, 192 rows at this head size
    check_attention("cpu", *make_inputs((3, 1, 256), tokens, 140, peaked=True), causal=True)
    check_attention("cpu", *make_inputs((7, 1, 256), tokens, 140, peaked=True), causal=True)


@pytest.mark.parametrize(("tokens", "keys"), [(1, 3000), (20, 2100), (300, 300)])
def test_the_thread_count_changes_no_bit(set_threads, tokens, keys):
    q, k, v = make_inputs((5, 1, 64), tokens, keys)
    results = []
    for threads in (1, 2, 7):
        set_threads(threads)
        results.append(fa.attention(q, k, v, causal=True, kv_start=torch.tensor([0, 37]), return_lse=True))
    for out, lse in results[1:]:
        assert same_bits(out, results[0][0])
        assert same_bits(lse, results[0][1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("rows", [1, FEW_ROWS, 9])
def test_head_sizes_that_are_not_whole_vectors(dtype, rows):
    for dim in (3, 9, 17, 31, 40, 72):
        q, k, v = make_inputs((1, 1, dim), rows, 70, dtype=dtype, value_dim=dim + 2, peaked=True)
        check_attention("cpu", q, k, v, causal=True)


def test_an_infinite_key_in_any_column_can_score_minus_infinity():
    q, k, v = torch.ones(1, 1, 1, 59), torch.zeros(1, 1, 60, 59), uniform(1, 1, 60, 59)
    k[0, 0].diagonal().fill_(-math.inf)
    assert torch.equal(fa.attention(q, k, v), v[:, :, -1:])


@pytest.mark.parametrize("rows", [1, FEW_ROWS, MANY_ROWS])
@pytest.mark.parametrize("page_size", [16, 48])
def test_pages_and_codes_change_no_bit(rows, page_size):
    pages, starts, ends = 192 // page_size, torch.tensor([0, 53]), torch.tensor([97, 192])
    q = uniform(2, 2, rows, 72)
    quantized = torch.randint(-127, 128, (2, 2 * pages, 2, page_size, 72), dtype=torch.int8)
    exponents = torch.randint(117, 123, (*quantized.shape[:-1], 9), dtype=torch.uint8)
    pools = quantized * (exponents - 127.0).exp2().repeat_interleave(8, dim=-1)
    table = torch.randperm(2 * pages).view(2, pages)
    k, v = pools[:, table].transpose(2, 3).flatten(3, 4)
    firsts = torch.arange(pages) * page_size
    table[(firsts >= ends[:, None]) | (firsts + page_size <= starts[:, None])] = 2**31 - 1

    def attend(k, v, **storage):
        return torch.ops.fm_attn.attention(q, k, v, True, kv_len_tensor=ends, kv_start_tensor=starts, **storage)[0]

    dense = attend(k, v)
    assert_accurate(dense, q, k, v, causal=True, kv_len=ends, kv_start=starts)
    assert same_bits(attend(*pools, block_table=table.int()), dense)
    assert same_bits(
        attend(*quantized, block_table=table.int(), k_exponents=exponents[0], v_exponents=exponents[1]), dense
    )


def test_more_splits_than_fit_in_memory_at_once():
    q, k, v = make_inputs((6, 2, 256), 50, 1024, peaked=True)
    out = torch.ops.fm_attn.attention(q, k, v, True, num_splits=64)[0]
    assert_accurate(out, q, k, v, causal=True)
    assert not same_bits(out, torch.ops.fm_attn.attention(q, k, v, True, num_splits=1)[0])


@pytest.mark.parametrize("backward", [False, True])
def test_more_than_one_thread_runs(set_threads, backward):
    # Flushing is a setting of one thread, so a subnormal result is another thread's work.
    # Each head is one task, or the caller could finish what another thread began. The call outlasts a time slice.
    q, k = torch.zeros(1, 512, 16, 64), torch.zeros(1, 1, 256, 64).expand(1, 512, -1, -1)
    subnormal = torch.full((1, 1, 256, 64), 2.0**-130).expand_as(k)
    results = torch.ops.fm_attn.attention(q, k, k)

    def keeps_a_subnormal(threads):
        set_threads(threads)
        q.add(0)  # starts the pool first, since a new thread would inherit the setting
        if not torch.set_flush_denormal(True):
            pytest.skip("this processor cannot flush subnormals")
        try:
            if backward:
                result = torch.ops.fm_attn.attention_backward(subnormal[:, :, :16], None, *results, None, q, k, k)[2]
            else:
                result = torch.ops.fm_attn.attention(q, k, subnormal)[0]
        finally:
            torch.set_flush_denormal(False)
        return result.count_nonzero() > 0

    assert not keeps_a_subnormal(1)
    assert any(keeps_a_subnormal(2) for _ in range(20))  # on a busy machine, one thread may take every task


def gradients_of(q, k, v, **options):
    results = torch.ops.fm_attn.attention(q, k, v, **options)
    grad_out = results[0].flip(-1)
    return torch.ops.fm_attn.attention_backward(grad_out, None, *results, None, q, k, v, **options)[:3]


@pytest.mark.parametrize("batch", [1, 3])  # threads share a head from the start, or once the heads run out
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"causal": True, "dropout_p": 0.3, "dropout_seed": torch.tensor(7)},
        {"causal": True, "window_left": 90},
        {"mask": torch.block_diag(*torch.ones(3, 140, 140, dtype=torch.bool))},
    ],
    ids=["full", "dropout", "window", "documents"],
)
def test_the_thread_count_changes_no_bit_of_a_gradient(set_threads, batch, options):
    q, k, v = make_inputs((3, 1, 64), 420, 420, batch=batch)
    set_threads(1)
    alone = gradients_of(q, k, v, **options)
    for threads in (2, 7):
        set_threads(threads)
        assert all(map(same_bits, gradients_of(q, k, v, **options), alone))


@pytest.mark.parametrize("rows", [FEW_ROWS, MANY_ROWS])
@pytest.mark.parametrize("dim", [59, 64])
def test_the_backward_recomputes_the_very_scores_of_either_layout(rows, dim):
    # Each row gives all its weight to one key, unless its huge score is rounded differently the second time.
    q, k, v = make_inputs((1, 1, dim), rows, 40)
    results = torch.ops.fm_attn.attention(q, k, v, scale=1e9)
    grad_v = torch.ops.fm_attn.attention_backward(torch.ones_like(q), None, *results, None, q, k, v, scale=1e9)[2]
    assert (grad_v.sum(dim=2) == rows).all()


def test_calls_from_several_threads_share_no_scratch():
    inputs = [make_inputs((4, 2, 64), tokens, 600) for tokens in (1, 3, 40, 90)]
    alone = [fa.attention(*tensors, causal=True) for tensors in inputs]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda tensors: fa.attention(*tensors, causal=True), inputs * 5))
    assert all(same_bits(out, expected) for out, expected in zip(together, alone * 5, strict=True))


@pytest.mark.parametrize("rows", [FEW_ROWS, MANY_ROWS])
def test_nan_left_in_scratch_does_not_reach_the_next_call(set_threads, rows):
    set_threads(1)
    q, k, v = make_inputs((1, 1, 32), rows, 40)
    before = fa.attention(q, k, v, causal=True)
    assert fa.attention(*(tensor * math.nan for tensor in make_inputs((1, 1, 64), 200, 200))).isnan().all()
    assert same_bits(fa.attention(q, k, v, causal=True), before)


def test_nan_left_in_scratch_does_not_reach_the_next_gradients(set_threads):
    set_threads(1)
    q, k, v = make_inputs((1, 1, 59), MANY_ROWS, 40)
    before = gradients_of(q, k, v, softcap=5.0)
    spoiled = gradients_of(*(tensor * math.nan for tensor in make_inputs((1, 1, 64), 200, 200)), softcap=5.0)
    assert all(gradient.isnan().all() for gradient in spoiled)
    assert all(map(same_bits, gradients_of(q, k, v, softcap=5.0), before))


def test_the_exponential_is_accurate_over_its_whole_range():
    # Scores of 0 and x, with values of 0 and 1, leave exp(x) in the unnormalized output.
    x = torch.cat([torch.linspace(-87, 0, 20001), torch.tensor([-88, -200, -1e30])])
    q, k, v = torch.zeros(len(x), 32), torch.zeros(1, 2, 32), torch.zeros(1, 2, 32)
    q[:, 0], k[0, 1, 0], v[0, 1, 0] = x, 1, 1
    weights = fa.ops.flash_decode(q, k, v, 2, 1, 2, scale=1.0)[2][:, 0, 0].double()
    # A processor without fused multiply-add also rounds the multiple of ln 2, by up to half an ulp of x.
    exact, eps = x[:-3].double().exp(), torch.finfo(torch.float32).eps
    assert ((weights[:-3] - exact).abs() <= (2 + x[:-3].abs() / 2) * eps * exact).all()
    assert weights[-4:].tolist() == [1, 0, 0, 0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_an_append_large_enough_for_several_threads(set_threads, dtype):
    set_threads(3)
    k_new, v_new = uniform(2, 900, 4, 128, dtype=dtype)
    k_cache, v_cache = torch.zeros(2, 4, 1000, 128, dtype=dtype)
    fa.ops.kv_append(k_new, v_new, k_cache, v_cache, torch.tensor(2**63 - 1))
    for cache, new in ((k_cache, k_new), (v_cache, v_new)):
        expected = torch.cat([new, new.new_zeros(100, 4, 128)]).roll((2**63 - 1) % 1000, dims=0)
        assert torch.equal(cache, expected.transpose(0, 1))
