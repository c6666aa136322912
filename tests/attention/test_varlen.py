"""`varlen_attention`."""

import pytest
import torch
from support import MOSTLY_FLOAT16, SIMULATED, same_bits
from support.packing import check_varlen, packed_inputs, starts_of

import torch_fm_attn as fa

HEADS = (9, 3, 64)


@pytest.mark.parametrize(
    ("query_counts", "key_counts", "spare"),
    [
        ([5, 0, 33, 1, 11], [5, 7, 40, 0, 3], 0),
        ([1] * 70, list(range(70)), 0),
        ([2, 3], [9, 9], 25),
        ([], [], 3),
        ([0, 0], [4, 4], 0),
        ([2, 2], [0, 0], 0),
    ],
    ids=["ragged", "many decodes", "tokens past the end", "no sequence", "no query", "no key"],
)
def test_each_sequence_is_a_batch_row(any_path, query_counts, key_counts, spare):
    inputs = packed_inputs((3, 1, 64), query_counts, key_counts, spare, peaked=True)
    check_varlen(any_path, *inputs, query_counts, key_counts, causal=True)


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_options(any_path, dtype):
    counts = [4, 13, 1], [50, 20, 9]
    options = {"window_size": (12, 2), "softcap": 5.0, "sinks": torch.randn(9), "alibi_slopes": torch.rand(3, 9) / 4}
    inputs = packed_inputs(HEADS, *counts, 2, dtype=dtype, peaked=True)
    check_varlen(any_path, *inputs, *counts, scale=0.1, kv_len=torch.tensor([41, 20, 0]), **options)
    check_varlen(any_path, *inputs, *counts, kv_len=7)


def test_an_understated_bound_on_a_gpu_gives_nan_in_that_sequence_alone(gpu):
    q, k, v = (tensor.to(gpu) for tensor in packed_inputs(HEADS, [3, 40, 2], [3, 40, 2]))
    starts = starts_of([3, 40, 2]).to(gpu)
    for bounds, options in (((3, 40), {}), ((40, 3), {}), ((40, 40), {"kv_len": torch.tensor([3, 41, 2]).to(gpu)})):
        is_nan = fa.varlen_attention(q, k, v, starts, starts, *bounds, **options).cpu().isnan()
        assert is_nan[3:43].all() and not is_nan[:3].any() and not is_nan[43:].any()


@pytest.mark.mps
@pytest.mark.skipif(not SIMULATED, reason="only the simulator counts launches and waits: use tests/simulate")
def test_it_is_one_launch_with_no_wait():
    import simulator

    arguments = [tensor.to("mps") for tensor in (*packed_inputs(HEADS, [9, 30], [9, 30], 4), *[starts_of([9, 30])] * 2)]
    fa.varlen_attention(*arguments, 30, 30)
    before = simulator.counters()
    fa.varlen_attention(*arguments, 30, 30)
    after = simulator.counters()
    assert (after.dispatches - before.dispatches, after.synchronizations) == (1, before.synchronizations)


@pytest.mark.parametrize(
    ("error", "message", "change"),
    [
        (ValueError, r"cu_seqlens_q\[2\] is 1, but it must be from 2", {"cu_seqlens_q": torch.tensor([0, 2, 1])}),
        (ValueError, r"cu_seqlens_k\[2\] is 10, .* token count, 9", {"cu_seqlens_k": torch.tensor([0, 5, 10])}),
        (ValueError, r"cu_seqlens_k\[0\] is -1", {"cu_seqlens_k": torch.tensor([-1, 4, 9])}),
        (ValueError, "must start at 0", {"cu_seqlens_q": torch.tensor([1, 2, 5])}),
        (ValueError, r"cu_seqlens_k has shape \[2\]", {"cu_seqlens_k": torch.tensor([0, 4])}),
        (ValueError, "cu_seqlens_q has 0 entries", {"cu_seqlens_q": torch.zeros(0, dtype=torch.int32)}),
        (ValueError, "at most 65537", {"cu_seqlens_q": torch.zeros(65538, dtype=torch.int32)}),
        (TypeError, "cu_seqlens_q has dtype torch.float32", {"cu_seqlens_q": torch.tensor([0.0, 2, 5])}),
        (TypeError, "cu_seqlens_k is None", {"cu_seqlens_k": None}),
        (ValueError, "max_seqlen_q is 2, but sequence 1", {"max_seqlen_q": 2}),
        (ValueError, "max_seqlen_k is 4, but sequence 1", {"max_seqlen_k": 4}),
        (ValueError, "max_seqlen_k is -1", {"max_seqlen_k": -1}),
        (ValueError, "kv_len exceeds a sequence's keys", {"kv_len": torch.tensor([5, 5])}),
        (ValueError, r"alibi_slopes has shape \[1, 9\]", {"alibi_slopes": torch.ones(1, 9)}),
        (ValueError, r"q has shape \[1, 5, 9, 64\]", {"q": torch.ones(1, 5, 9, 64)}),
        (TypeError, "mask", {"mask": torch.ones(1)}),
    ],
)
def test_what_the_host_can_see_is_refused(error, message, change):
    q, k, v = packed_inputs(HEADS, [2, 3], [4, 5])
    arguments = {"q": q, "k": k, "v": v, "cu_seqlens_q": starts_of([2, 3]), "cu_seqlens_k": starts_of([4, 5])}
    with pytest.raises(error, match=message):
        fa.varlen_attention(**arguments | {"max_seqlen_q": 3, "max_seqlen_k": 5} | change)


def test_autocast_and_compile(device):
    torch.compiler.reset()
    q, k, v = (tensor.to(device) for tensor in packed_inputs(HEADS, [2, 3], [2, 3]))
    rest = (*[starts_of([2, 3]).to(device)] * 2, 3, 3)
    with torch.autocast(device, dtype=torch.float16):
        out = torch.compile(fa.varlen_attention, backend="aot_eager", fullgraph=True)(q, k, v.half(), *rest)
    assert same_bits(out, fa.varlen_attention(q.half(), k.half(), v.half(), *rest))
