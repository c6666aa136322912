"""Any strides and offsets give the right result, and `explain` says when that takes a copy."""

import pytest
import torch
from support import assert_accurate, guarded, make_inputs, same_bits, uniform

import torch_fm_attn as fa
from torch_fm_attn._extension.tuning import tuned


def tokens_outermost(tensor, device):
    return guarded(tensor.transpose(1, 2), device).transpose(1, 2)


def slice_of_wider_rows(extra):
    def lay_out(tensor, device):
        return guarded(torch.nn.functional.pad(tensor, (0, extra), value=torch.nan), device)[..., :-extra]

    return lay_out


def odd_offset(tensor, device):
    return guarded(tensor, device, offset=1)


def last_stride_of_4(tensor, device):
    return guarded(tensor.repeat_interleave(4, dim=3), device)[..., ::4]


def columns_outermost(tensor, device):
    return guarded(tensor.mT, device).mT


# Each with whether it is copied on a GPU, and on the CPU.
LAYOUTS = {
    "tokens outermost": (tokens_outermost, False, False),
    "slice of fused rows": (slice_of_wider_rows(128), False, False),
    "odd row stride": (slice_of_wider_rows(1), True, False),
    "odd offset": (odd_offset, True, False),
    "last stride of 4": (last_stride_of_4, True, True),
    "columns outermost": (columns_outermost, True, True),
}


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("tokens", [2, 20])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_layouts(device, dtype, tokens, layout):
    lay_out, copied_on_gpu, copied_on_cpu = LAYOUTS[layout]
    inputs = make_inputs((9, 3, 64), tokens, 150, dtype=dtype, peaked=True)
    views = [lay_out(tensor, device) for tensor in inputs]
    assert_accurate(fa.attention(*views, causal=True), *inputs, causal=True)
    copied = copied_on_cpu if device == "cpu" else copied_on_gpu
    assert fa.explain(*views).copies == (("q", "k", "v") if copied else ())


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("dim", [0, 1, 2, 3])
def test_a_stride_of_zero(device, dim, tokens):
    inputs = make_inputs((9, 3, 64), tokens, 50)
    q, k, v = (guarded(tensor.narrow(dim, 0, 1), device).expand(tensor.shape) for tensor in inputs)
    assert_accurate(fa.attention(q, k, v, causal=True), q, k, v, causal=True)


def test_dimensions_swapped_in_memory(device):
    v = (10 * torch.arange(2.0).view(2, 1, 1, 1) + torch.arange(2.0).view(1, 1, 2, 1)).expand(2, 3, 2, 64)
    zeros = guarded(torch.zeros(2, 3, 2, 64), device).transpose(1, 2)
    out = fa.attention(zeros, zeros, guarded(v, device).transpose(1, 2))
    assert out[:, :, 2, 63].tolist() == [[0, 1], [10, 11]]


def test_rows_that_are_no_whole_chunks_are_copied_on_a_gpu(device):
    q, k, v = (tensor.to(device) for tensor in make_inputs((3, 1, 59), 1, 9, value_dim=40))
    assert fa.explain(q, k, v).copies == (() if device == "cpu" else ("q", "k"))


def test_the_output_follows_the_order_of_q(device):
    q, k, v = make_inputs((9, 3, 64), 5, 30, value_dim=32)
    k, v = k.to(device), v.to(device)
    dense = fa.attention(q.to(device), k, v)
    interleaved = fa.attention(tokens_outermost(q, device), k, v)
    assert dense.is_contiguous()
    assert interleaved.transpose(1, 2).is_contiguous()
    assert same_bits(dense, interleaved)


def test_offsets_past_32_bits(cuda):
    storage = torch.empty(2**33 + 2**14, dtype=torch.float16, device=cuda)
    k, v = (storage.as_strided((3, 2, 50, 64), (2**32, 3200, 64, 1), start) for start in (0, 8192))
    q, new_k, new_v = make_inputs((8, 2, 64), 20, 50, batch=3, dtype=torch.float16)
    position = torch.zeros((), dtype=torch.int32, device=cuda)
    torch.ops.fm_attn.cache_append(new_k.to(cuda), new_v.to(cuda), k, v, 0, position)
    for rows in (q, q[:, :, :1]):
        assert_accurate(fa.attention(rows.to(cuda), k, v), rows, new_k, new_v)


@pytest.mark.parametrize("splits", [1, 2])
def test_more_batch_rows_than_a_cuda_grid_holds(cuda, splits):
    q, k, v = (uniform(70000, 1, tokens, 32) for tokens in (1, 3, 3))
    with tuned(splits=splits):
        assert_accurate(fa.attention(q.to(cuda), k.to(cuda), v.to(cuda)), q, k, v)
