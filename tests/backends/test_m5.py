"""The lowering for an M5's matrix units, and each way back to simdgroup_matrix. Each case starts a Mac of its own."""

import os
import warnings
from dataclasses import replace

import pytest
import torch
from support import ROOT, check_attention, long_case, make_inputs
from support.gradients import check_gradients
from support.processes import in_fresh_process

import torch_fm_attn as fa
from torch_fm_attn._extension import first_use
from torch_fm_attn._extension import profile as _profile
from torch_fm_attn._extension.tuning import tuned
from torch_fm_attn._selftest import check as _check
from torch_fm_attn._selftest.cases import CASES, GRADIENT_CASES
from torch_fm_attn._tuner import search as _search
from torch_fm_attn._tuner import tune as _tune
from torch_fm_attn._tuner import workload as _workload

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("needs a simulated M5: use tests/simulate", allow_module_level=True)

from simulator import planting

pytestmark = pytest.mark.mps

M5 = {"FM_ATTN_SIMULATED_CHIP": "M5", "FM_ATTN_SIMULATED_MACOS": "27"}
QUICK = ("masked prefill", "packed backward")


def start_and_run(environment, workload, *arguments):
    os.environ.update(M5 | environment)
    first_use.follow_environment()
    with warnings.catch_warnings(record=True) as caught, tuned(splits=1):
        warnings.simplefilter("always")
        result = workload(*arguments)
    return result, [str(warning.message) for warning in caught if "torch_fm_attn" in str(warning.message)]


def on_an_m5(workload, *arguments, **environment):
    """Gives the workload's result, and our warnings."""
    return in_fresh_process(start_and_run, environment, workload, *arguments)


def inputs_for(dtype=torch.float16, dim=64):
    return make_inputs((9, 3, dim), 20, 40, dtype=dtype, peaked=True)


def plan_for(inputs):
    return fa.explain(*(rows.to("mps") for rows in inputs))


def attend_twice(dtype=torch.float16):
    for _ in range(2):
        check_attention("mps", *inputs_for(dtype))
    return plan_for(inputs_for(dtype))


def failure_of(name, dtype):
    (case,) = (case for case in CASES + GRADIENT_CASES if case.name == name)
    return _check._outcome(case, dtype, "mps").failure, plan_for(inputs_for()).launches[0].lowering


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        (case.name, dtype) if case.name in QUICK and nth % 2 == which else long_case(case.name, dtype)
        for nth, case in enumerate(CASES + GRADIENT_CASES)
        for which, dtype in enumerate((torch.float16, torch.bfloat16))
        if case.tokens > 1
    ],
)
def test_each_kernel_family_is_right_on_tensor_products(name, dtype):
    assert on_an_m5(failure_of, name, dtype) == ((None, "tensor"), [])


def mean_of_equal_values():
    """All weights but the first are equal, and lie just under a number that the units can hold."""
    q, k = torch.zeros(1, 1, 20, 64), torch.zeros(1, 1, 500, 64)
    q[..., 0], k[:, :, 1:, 0] = 1, -1
    inputs = (rows.half().to("mps") for rows in (q, k, torch.full_like(k, 2 - 2**-10)))
    return fa.attention(*inputs, scale=-torch.tensor(0.5 + 0.51 * 2**-11).log().item()).cpu().unique().tolist()


def test_the_weights_rounding_does_not_bias_the_output():
    assert on_an_m5(mean_of_equal_values) == ([2 - 2**-10], [])


def test_float32_stays_on_simdgroup_matrix():
    plan, messages = on_an_m5(attend_twice, torch.float32)
    assert (plan.launches[0].lowering, plan.why_no_tensors, messages) == ("simdgroup_matrix", "", [])


@pytest.mark.parametrize(
    ("variable", "value", "reason", "warns"),
    [
        ("FM_ATTN_SIMULATED_TENSOR_LAYOUT", "M1", "elements of the output wrong", True),
        ("FM_ATTN_SIMULATED_TENSOR_HEADER", "broken", "Metal could not build prefill", True),
        ("FM_ATTN_SIMULATED_MACOS", "26.1", "they need macOS 26.2, and this is 26.1", False),
        long_case("FM_ATTN_SIMULATED_MACOS", "16.0", "Metal could not build prefill", True),  # macOS 26 may say so
        ("FM_ATTN_SIMULATED_CHIP", "M4", "this GPU has no matrix units", False),
        ("FM_ATTN_METAL_4", "0", "FM_ATTN_METAL_4 is 0", False),
    ],
)
def test_without_working_tensors_the_results_are_right_and_explain_says_why(variable, value, reason, warns):
    """The suite has the check on first use off, and these do not depend on it."""
    plan, messages = on_an_m5(attend_twice, **{variable: value})
    assert plan.launches[0].lowering == "simdgroup_matrix"
    assert reason in plan.why_no_tensors and reason in str(plan)
    assert [reason in message for message in messages] == [True] * warns


def test_a_pass_from_another_process_does_not_vouch_for_the_layout(tmp_path):
    for layout, lowering in ({}, "tensor"), ({"FM_ATTN_SIMULATED_TENSOR_LAYOUT": "M1"}, "simdgroup_matrix"):
        plan, _ = on_an_m5(checked_in, tmp_path, attend_twice, **layout)
        assert plan.launches[0].lowering == lowering


def checked_in(folder, workload):
    torch.ops.fm_attn_internal.set_first_use_check(str(folder), [torch.device("mps")])
    return workload()


def train_with_a_miscompiled_dkv():
    def plant(source):
        if "#define FM_KERNEL backward_dkv\n" not in source or "#define FM_TENSOR_TILES 1" not in source:
            return source
        return planting.replace_once(
            source, "ScoreTile biased = scores;", "ScoreTile biased = scores; biased.runs[0][0][0] += 0.5f;"
        )

    planting.filter_kernel_sources(plant)
    # The scores are huge, so a backward that rounded them otherwise than its forward would lose whole probabilities.
    q, k, v = (rows.half().to("mps") for rows in make_inputs((9, 3, 64), 20, 40))
    fa.attention(3e4 * q, 3e4 * k, v.requires_grad_()).sum().backward()
    assert (v.grad.cpu().float().sum(dim=2) == 3 * 20).all()
    check_gradients("mps", *inputs_for())


@pytest.mark.long
def test_the_check_on_first_use_covers_a_later_kernel(tmp_path):
    _, (message,) = on_an_m5(checked_in, tmp_path, train_with_a_miscompiled_dkv)
    assert "uses simdgroup_matrix" in message and "wrong in the trial" in message and "Please report" in message


def short_report():
    _check.CASES = tuple(case for case in CASES if case.name == "prefill")
    _check.GRADIENT_CASES, _check.DTYPES = (), [torch.float16]
    return str(_check.check("mps"))


@pytest.mark.parametrize(
    ("environment", "line"),
    [({}, 'use the "tensor" lowering'), ({"FM_ATTN_SIMULATED_MACOS": "26.0"}, "tensor products: they need macOS 26.2")],
)
def test_check_names_the_lowering(environment, line):
    report, _ = on_an_m5(short_report, **environment)
    assert line in report and report.endswith("PASSED")


def lowerings_under_a_format_1_file():
    saved = _profile.parse((ROOT / "tests/released/7469eae/profile-mps.json").read_bytes())
    _profile.use("mps", replace(saved, hardware=_profile.identity("mps")))
    with_tensors = plan_for(inputs_for()).launches[0]
    torch.ops.fm_attn_internal.rule_out_tensors("the test says so")
    return with_tensors.lowering, plan_for(inputs_for()).launches[0].tile_rows


def test_a_format_1_file_applies_only_to_simdgroup_matrix():
    assert on_an_m5(lowerings_under_a_format_1_file) == (("tensor", 16), [])


def lowerings_after_tuning(faster):
    def clock(device, sides, rounds=9, contexts=None):
        def time_of(name):
            if contexts:
                contexts[name]()
            return 1.0 if plan_for(inputs_for()).launches[0].lowering == faster else 2.0

        return {name: time_of(name) for name in sides}

    (race,) = (trial for trial in _tune.trials("mps") if trial.title == "tensors or not, 64/8/64")
    small = replace(race, workloads=[replace(race.workloads[0], heads=(9, 3, 64), tokens=20, keys=20)])
    _search.microseconds, _tune.trials, _workload._MAX_INPUT_SETS = clock, lambda device: [small], 1
    _profile.use("mps", _tune.tune("mps", keeps=race.title.__eq__)[0])
    return [plan_for(inputs_for(dim=dim)).launches[0].lowering for dim in (64, 128)]


@pytest.mark.parametrize("faster", ["tensor", "simdgroup_matrix"])
def test_tune_keeps_the_faster_lowering_for_each_head_size(faster):
    assert on_an_m5(lowerings_after_tuning, faster) == ([faster, "tensor"], [])
