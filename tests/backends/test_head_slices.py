"""Apple's tiles with their rows in registers, and with a head sliced over SIMD-groups."""

import pytest
import torch
from support import check_attention, long_if_simulated, make_inputs, same_bits
from support.gradients import check_gradients

import torch_fm_attn as fa
from torch_fm_attn._extension.tuning import tuned


@pytest.fixture
def apple_gpu(gpu):
    with tuned("apple", decode_rows=0, splits=1):
        yield gpu


@pytest.mark.parametrize(("dim", "dtype"), [(200, torch.float32), long_if_simulated(112, torch.float16)])
def test_a_score_has_the_same_bits_however_its_head_is_sliced(apple_gpu, dim, dtype):
    """The backward recomputes the forward's scores with other slices. Over one key, the lse is the score."""
    inputs = [tensor.to(apple_gpu) for tensor in make_inputs((3, 1, dim), 13, 1, dtype=dtype, peaked=True)]
    scores = []
    for in_registers, slices in ((False, 1), (True, 1), (True, 2), (True, 4)):
        with tuned(rows_in_registers=in_registers, head_slices=slices, simdgroups=slices, simdgroup_rows=8, keys=8):
            scores.append(fa.attention(*inputs, return_lse=True)[1])
    assert all(same_bits(scores[0], other) for other in scores[1:])


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [(512, 512, torch.float32), (40, 200, torch.float16), long_if_simulated(570, 3, torch.float32)],
)
def test_slices_that_are_wide_partly_filled_or_empty(apple_gpu, dim, value_dim, dtype):
    inputs = make_inputs((2, 1, dim), 11, 21, dtype=dtype, value_dim=value_dim, peaked=True)
    assert fa.explain(*(tensor.to(apple_gpu) for tensor in inputs)).launches[0].lowering == "simdgroup_matrix"
    check_attention(apple_gpu, *inputs, causal=True)


@pytest.mark.parametrize(("dim", "value_dim"), [(200, 40), long_if_simulated(24, 100)])
def test_one_slice_writes_what_all_of_them_compute(apple_gpu, dim, value_dim):
    """That is the lse and the mask's gradient. All slices must also drop the same probabilities."""
    inputs = make_inputs((2, 1, dim), 11, 21, value_dim=value_dim, peaked=True)
    check_gradients(apple_gpu, *inputs, mask=torch.randn(11, 21), dropout_p=0.3, sinks=torch.randn(2))
