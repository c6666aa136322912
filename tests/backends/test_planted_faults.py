"""Faults planted in the extension's own kernels and Objective-C++ are caught in the simulator."""

import os
import re

import pytest
import torch
from support import assert_accurate, guarded, make_inputs, on_device
from support.processes import in_fresh_process

import torch_fm_attn as fa
from torch_fm_attn._extension.tuning import tuned
from torch_fm_attn._selftest.cases import CASES, GRADIENT_CASES

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("plants faults through the simulator: use tests/simulate", allow_module_level=True)

import simulator
from simulator import planting

pytestmark = pytest.mark.mps

KERNELS = planting.EXTENSION / "kernels"
# A call that orders threadgroup memory, as a statement. A one-line function that wraps one counts at its callers.
BARRIER = r"(?<!\{ )\b(?:sync_\w+\(\)|\w+_barrier\([^;]*mem_threadgroup[^;]*\))(?=;)"


def lines_matching(pattern):
    return [
        (path.name, number, match[0])
        for path in sorted(KERNELS.glob("*/*"))
        for number, line in enumerate(path.read_text().splitlines(), start=1)
        if (match := re.search(pattern, line.partition("//")[0]))
    ]


def run_cases(cases, dtype=torch.bfloat16):
    """On tensors that fill their buffers, so that the simulator knows their bounds."""
    for case in cases:
        inputs = make_inputs(case.heads, case.tokens, case.keys, dtype=dtype)
        inputs = [tensor.to("mps").requires_grad_(case.trains) for tensor in inputs]
        with tuned(splits=case.splits):
            out = case.run(*inputs, causal=True, **on_device(case.options, "mps"))
            if case.trains:
                out.sum().backward()
        torch.mps.synchronize()


def run_with_patched_kernels(dtype, file, *patch):
    planting.patch_kernels(file, *patch)
    run_cases(GRADIENT_CASES if file == "staged_pair_stream.h" else CASES, dtype)


def kernels_compiled():
    kernels = set()

    def note(source):
        kernels.add(re.search(r"#define FM_KERNEL (\w+)", source)[1])
        return source

    planting.filter_kernel_sources(note)
    run_cases([case for case in CASES if case.name in ("masked decode", "cache")] + [GRADIENT_CASES[0]])
    return kernels


def test_every_kernel_runs_clean_without_a_fault_planted():
    assert in_fresh_process(kernels_compiled) == {path.stem for path in KERNELS.glob("*/*.metal")}


@pytest.mark.parametrize(
    ("file", "old", "new", "report"),
    [
        ("chunk.h", "const device Chunk*", "const constant Chunk*", r"error: cannot initialize .*__private"),
        ("chunk.h", "const device Chunk*", "const thread Chunk*", "error: .*cannot change address space"),
        ("reduce.metal", "Element(", "float(", r"reduce\.metal:\d+: error: nothing converts implicitly to bfloat"),
        (
            "results.h",
            "vec<Output, Count> rounded",
            "Output rounded[value_dim]",
            r"results\.h:\d+: error: variable length",
        ),
        ("chunk.h", "if (present)", "", r"\[out of bounds\].* reads .* at chunk\.h:\d+ in .*device buffer"),
        (
            "new_rows.h",
            "column < columns",
            "column <= columns",
            r"\[(out of bounds|race between threadgroups)\].*new_rows\.h",
        ),
        ("reduce.metal", "area.maxima[simdgroup]", "area.maxima[simdgroup + 1]", r"\[out of bounds\].*reduce\.metal"),
        ("reduce.metal", "area.sums[simdgroup] =", "(void)", r"\[unwritten threadgroup memory\].*reduce\.metal"),
        ("dialect.h", "mem_flags::mem_threadgroup", "mem_flags::mem_none", r"\[missing barrier\]"),
    ],
    ids=[
        "constant for device",
        "thread for device",
        "implicit bfloat",
        "array sized by a function constant",
        "read past the keys",
        "copy past a row",
        "threadgroup array overrun",
        "store left out",
        "barrier without its flag",
    ],
)
def test_a_fault_in_a_kernel_is_named(file, old, new, report):
    lines = [line for name, line, _ in lines_matching(re.escape(old)) if name == file]
    assert lines, f"the patch no longer applies: {file} has no {old!r}"
    with pytest.raises(RuntimeError, match=report):
        in_fresh_process(run_with_patched_kernels, torch.bfloat16, file, lines[0], old, new)


def test_the_barriers_are_found():
    assert {"stage.h", "reduce.metal"} <= {file for file, _, _ in lines_matching(BARRIER)}


@pytest.mark.parametrize(("file", "line", "call"), lines_matching(BARRIER))
def test_each_barrier_is_missed(file, line, call):
    """If this fails, the barrier is needless or no case of `check` depends on it. Only float32 shares buffers."""
    with pytest.raises(RuntimeError, match=r"\[missing barrier\].* hazard .* at \w+\.\w+:\d+.* at \w+\.\w+:\d+"):
        in_fresh_process(run_with_patched_kernels, torch.float32, file, line, call, "(void)0")


def run_with_patched_back_end(workload, file, old, new):
    planting.patch_back_end(file, old, new)
    return workload()


def attend_from_the_fourth_element():
    inputs = make_inputs((8, 2, 64), 1, 40)
    assert_accurate(fa.attention(*(guarded(tensor, "mps", offset=4) for tensor in inputs)), *inputs)


def attend_with_two_head_sizes_of_one_library():
    for dim in (128, 96):
        inputs = make_inputs((8, 2, dim), 1, 40)
        assert_accurate(fa.attention(*(tensor.to("mps") for tensor in inputs)), *inputs)


def objects_leaked():
    """The back end keeps its libraries and pipelines, and nothing else."""
    before = simulator.counters()
    attend_with_two_head_sizes_of_one_library()
    after = simulator.counters()
    kept = after.libraries - before.libraries + after.pipelines - before.pipelines
    return after.live_objects - before.live_objects - kept


KEY_WITHOUT_HEAD_SIZE = """cache.pipelines, [&] {
  Variant key = variant;
  key.constants.key_dim = key.constants.value_dim = 0;
  return key;
}()"""
NEW_CONSTANTS = "[[MTLFunctionConstantValues new] autorelease]"


@pytest.mark.parametrize(
    ("workload", "file", "old", "new", "fault"),
    [
        (attend_from_the_fourth_element, "metal_gpu.mm", " * tensor.element_size()", "", "misaligned offset"),
        (
            attend_with_two_head_sizes_of_one_library,
            *("pipelines.mm", "cache.pipelines, variant", KEY_WITHOUT_HEAD_SIZE),
            "(out of bounds|race between threadgroups)",
        ),
        (objects_leaked, "pipelines.mm", NEW_CONSTANTS, f"[{NEW_CONSTANTS} autorelease]", "over-release"),
    ],
    ids=["offset in elements", "constant missing from the key", "released twice"],
)
def test_a_fault_in_the_back_end_is_named(workload, file, old, new, fault):
    in_fresh_process(workload)
    with pytest.raises(RuntimeError, match=rf"\[{fault}\]"):
        in_fresh_process(run_with_patched_back_end, workload, file, old, new)


def test_a_leak_in_the_back_end_is_counted():
    assert in_fresh_process(objects_leaked) == 0
    patch = ("pipelines.mm", NEW_CONSTANTS, "[MTLFunctionConstantValues new]")
    assert in_fresh_process(run_with_patched_back_end, objects_leaked, *patch) > 0
