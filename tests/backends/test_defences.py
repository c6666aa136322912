"""What keeps an unknown Apple GPU from giving a wrong result or hanging the display."""

import os
import warnings

import pytest
import torch
from support import SIMULATED, assert_accurate, attend, make_inputs, same_bits
from support.processes import in_fresh_process

import torch_fm_attn as fa
from torch_fm_attn._extension.tuning import tuned

needs_simulator = pytest.mark.skipif(not SIMULATED, reason="needs the simulator: use tests/simulate")


def decode_then_prefill(setting, value):
    os.environ[f"FM_ATTN_SIMULATED_{setting}"] = value
    outcomes = []
    for tokens in (1, 20, 20):
        rows = torch.ones(1, 1, tokens, 64).to("mps")
        try:
            with warnings.catch_warnings(record=True) as caught:
                out = fa.attention(rows, rows, rows)
            outcomes.append(
                " ".join([str(torch.allclose(out.cpu(), rows.cpu())), *(str(each.message) for each in caught)])
            )
        except RuntimeError as error:
            outcomes.append(str(error))
    return outcomes


@pytest.mark.mps
@needs_simulator
@pytest.mark.parametrize(
    ("setting", "value", "decode", "prefill"),
    [
        ("MACOS", "14", "True", "True"),
        ("MAX_THREADS", "128", "True", "True"),
        ("MAX_THREADS", "64", "only 64 threads in a threadgroup of decode", "64 threads in a threadgroup of prefill"),
        ("SIMD_WIDTH", "64", "but this GPU's have 64", "but this GPU's have 64"),
    ],
)
def test_a_different_gpu_works_or_is_refused_every_time(setting, value, decode, prefill):
    outcomes = in_fresh_process(decode_then_prefill, setting, value)
    for line, expected in zip(outcomes, (decode, prefill, prefill), strict=True):
        assert expected in line


@pytest.mark.mps
@needs_simulator
def test_another_lane_layout_steps_down_to_decode():
    decode, first, second = in_fresh_process(decode_then_prefill, "MATRIX_LAYOUT", "other")
    assert decode == second == "True" and first.startswith("True") and "a layout that the kernels do not know" in first


def test_a_variant_that_does_not_compile_fails_alone_with_the_compilers_message(gpu):
    inputs = make_inputs((9, 3, 64), 20, 30)
    with tuned(keys=12), pytest.raises(RuntimeError, match=r"(?s)could not build prefill.*tiles are whole blocks"):
        attend(gpu, *inputs)
    assert_accurate(attend(gpu, *inputs), *inputs)


@pytest.mark.parametrize("fitting", [0.5, 2, 7, 20])
@pytest.mark.parametrize(("tokens", "splits"), [(1, 2), (70, 1)])
def test_cutting_a_launch_changes_no_bit(gpu, tokens, splits, fitting):
    """`fitting` is roughly how many threadgroups a command buffer takes, so that each axis of the grid is cut."""
    inputs = [tensor.to(gpu) for tensor in make_inputs((9, 3, 64), tokens, 100, batch=5, peaked=True)]
    with tuned(splits=splits, cores=1):
        whole = fa.attention(*inputs, causal=True)
        launch = fa.explain(*inputs).launches[0]
        with tuned(products_per_core=fitting * max(launch.tile_rows, 16) * 128 * 100 / splits):
            assert fa.explain(*inputs).launches[0].command_buffers > 1
            assert same_bits(fa.attention(*inputs, causal=True), whole)


@pytest.mark.mps
@needs_simulator
def test_each_piece_is_committed_and_none_is_waited_for():
    import simulator

    inputs = [tensor.to("mps") for tensor in make_inputs((9, 3, 64), 70, 100)]
    fa.attention(*inputs)
    before = simulator.counters()
    fa.attention(*inputs)
    with tuned(products_per_core=4e5, splits=1):
        command_buffers = fa.explain(*inputs).launches[0].command_buffers
        fa.attention(*inputs)
    after = simulator.counters()
    assert after.commits - before.commits == command_buffers > 1
    assert after.synchronizations == before.synchronizations
