"""A running kernel's stray, unordered or undefined operations are reported by name, with their source lines."""

import os

import pytest
import torch

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("tests the simulator itself: run it under tests/simulate", allow_module_level=True)

from simulator import harness

pytestmark = pytest.mark.mps

# The cases of a table are the branches of one kernel, so that they share a compile. Each starts at line 1 of "case".
KERNEL = """#include <metal_stdlib>
using namespace metal;
constant int chosen [[function_constant(0)]];
constant int one [[function_constant(1)]];
constant float table[2] = {{1, 2}};
struct Pair {{ float a[2], b[2]; }};
float peek(const threadgroup float* p, int index) {{ return p[index]; }}
float peek(const constant float* p, int index) {{ return p[index]; }}
float peek(const thread float* p, int index) {{ return p[index]; }}
METAL_FUNC void all_sync() {{ threadgroup_barrier(mem_flags::mem_threadgroup); }}
METAL_FUNC void lane_sync() {{ simdgroup_barrier(mem_flags::mem_threadgroup); }}
kernel void k(device float* x [[buffer(0)]], const device uchar* bytes [[buffer(1)]], constant float* c [[buffer(2)]],
              uint group [[threadgroup_position_in_grid]], uint i [[thread_index_in_threadgroup]]) {{
  threadgroup float s[64], t[64];
  threadgroup uchar flags[64];
  threadgroup Pair pair;
  {branches}
}}
"""


def run(cases, body, threadgroups=1, threads=64):
    branches = "".join(f'\nif (chosen == {n}) {{\n#line 1 "case"\n{case}\n}}' for n, (case, *_) in enumerate(cases))
    buffers = [torch.zeros(132).to("mps")[4:], torch.zeros(7, dtype=torch.uint8).to("mps"), torch.zeros(4).to("mps")]
    constants = {0: [case for case, *_ in cases].index(body), 1: 1}
    grid = {"threadgroups": (threadgroups, 1, 1), "threads": (threads, 1, 1)}
    harness.launch(KERNEL.format(branches=branches), "k", buffers, constants=constants, **grid)
    torch.mps.synchronize()


def check(cases, body, report, **grid):
    if report is None:
        run(cases, body, **grid)
    else:
        with pytest.raises(RuntimeError, match=report):
            run(cases, body, **grid)


OUTSIDE = r"\[out of bounds\].*case:1"
MISALIGNED = r"\[misaligned access\].*case:1"
UNDEFINED = r"\[undefined arithmetic\].*case:1"
UNWRITTEN = r"\[unwritten threadgroup memory\].*reads .* at case:1"

ACCESSES = [
    ("x[127] = x[0] + bytes[6] + c[3] + table[one] + peek(table, 1) + peek(c, 3);", None),
    ("x[128] = 0;", OUTSIDE + ".*device buffer 'x' of 512 bytes.*offset 512"),
    ("*x = x[-1];", OUTSIDE + ".*offset -4"),
    ("*x = x[long(one) << 40];", OUTSIDE),
    ("*x = bytes[7];", OUTSIDE + ".*'bytes'"),
    ("*x = reinterpret_cast<const device uchar4*>(bytes)[1].w;", OUTSIDE),
    ("*reinterpret_cast<device uchar4*>(x) = reinterpret_cast<const device uchar4*>(bytes)[1];", OUTSIDE),
    ("*x = c[4];", OUTSIDE + ".*constant buffer 'c'"),
    ("*x = table[2 * one];", OUTSIDE),
    ("s[64 * one] = 0;", OUTSIDE),
    ("*x = peek(s, 64);", r"\[out of bounds\].*program_source:7.*threadgroup variable of 256 bytes"),
    ("*x = peek(t, -1);", r"\[out of bounds\].*threadgroup variable"),
    ("pair.a[2 * one] = 0;", OUTSIDE),
    ("float own[2] = {}; *x = own[one] + peek(own, 1);", None),
    ("float own[2] = {}; *x = own[2 * one];", OUTSIDE),
    ("float own[2] = {}; thread float* p = own; *x = p[2];", OUTSIDE),
    ("float own[2] = {}; thread float* p = own; p[-one] = 1; *x = own[0];", OUTSIDE),
    ("float2 own[2] = {}; thread float2* p = own; *reinterpret_cast<device float2*>(x) = p[2 * one];", OUTSIDE),
    ("float2 own[2] = {}; *x = own[0][2 * one];", OUTSIDE),
    ("const_cast<device uchar*>(bytes)[0] = 1;", r"\[write to read-only memory\].*case:1"),
    ("*reinterpret_cast<device float2*>(x + 2) = *reinterpret_cast<device float2*>(x + 6);", None),
    ("*reinterpret_cast<device float4*>(x + 2) = float4(0);", MISALIGNED + ".*'x'.*multiple of 16"),
    ("float2 v = *reinterpret_cast<device float2*>(x + 1); *x = v.x + v.y;", MISALIGNED),
    ("*x = *reinterpret_cast<const device half*>(bytes + 1);", MISALIGNED),
    ("float2 v = *reinterpret_cast<constant float2*>(c + 1); *x = v.x + v.y;", MISALIGNED + ".*constant buffer"),
    ("*reinterpret_cast<threadgroup float2*>(s + 1) = float2(0);", MISALIGNED + ".*threadgroup"),
    ("float own[4] = {}; *reinterpret_cast<thread float2*>(own + one) = float2(1); *x = own[0];", MISALIGNED),
    ("*x = s[0];", UNWRITTEN),
    ("flags[0] = 1; *x = *reinterpret_cast<threadgroup ushort*>(flags);", UNWRITTEN),
    ("*x = s[0]; s[0] = 1;", UNWRITTEN),
    ("*x = 7 % (one + 2) + (one << 31 * one) + (0u - one) * 3 % 5;", None),
    ("*x = -one % 4;", UNDEFINED),
    ("*x = long(one) % -2;", UNDEFINED),
    ("*x = 65536 * one * 65536;", UNDEFINED),
    ("*x = INT_MAX + one;", UNDEFINED),
    ("*x = 1 / (one - 1);", UNDEFINED),
    ("*x = 1u << 32 * one;", UNDEFINED),
]


@pytest.mark.parametrize(("body", "report"), ACCESSES)
def test_one_threads_operations(body, report):
    check(ACCESSES, body, report, threads=1)


def hazard(kind="[a-z-]+"):
    return rf"\[missing barrier\].* {kind} hazard(?=.*case:1)(?=.*case:2)"


ORDERINGS = [
    ("s[i] = 1; all_sync(); x[i] = s[63 - i]; all_sync(); s[i] = 2;", None),
    ("s[i] = 1; lane_sync(); x[i] = s[i ^ 1]; lane_sync(); s[i] = 2;", None),
    ("flags[i] = 1; s[i] = flags[i]; s[i] += 1;", None),
    ("s[i] = 1; threadgroup_barrier(mem_flags::mem_device | mem_flags::mem_threadgroup); x[i] = s[0];", None),
    # Threads run from the last to the first.
    ("if (i == 63) s[0] = 1;\nif (i == 0) *x = s[0];", hazard("write-read") + ".*thread 63 wrote.*thread 0 reads"),
    ("if (i == 0) s[0] = 1;\nif (i == 63) *x = s[0];", hazard("read-write")),
    ("if (i == 0) s[0] = 1;\nif (i == 63) s[0] = 1;", hazard("write-write")),
    ("s[i] = 1; all_sync(); x[i] = s[63 - i];\ns[i] = 2;", hazard()),
    ("s[i] = 1;\nx[i] = s[i ^ 1];", hazard()),
    ("s[i] = 1; lane_sync();\nx[i] = s[i ^ 32];", hazard()),
    ("s[i] = 1; x[i] = simd_sum(1.0f);\nx[i] = s[i ^ 1];", hazard()),
    ("s[i] = 1; simdgroup_barrier(mem_flags::mem_none);\nx[i] = s[i ^ 1];", hazard()),
    ("s[i] = 1; simdgroup_barrier(mem_flags::mem_device);\nx[i] = s[i ^ 1];", hazard()),
    ("s[i] = 1; threadgroup_barrier(mem_flags::mem_none);\nx[i] = s[i ^ 32];", hazard()),
    ("s[i] = 1; threadgroup_barrier(mem_flags::mem_device);\nx[i] = s[i ^ 32];", hazard()),
    # The writer's own SIMD-group reads last, and its barrier must not hide the other group's reads.
    ("s[i] = 1; all_sync(); x[i] = s[0]; lane_sync();\nif (i == 0) s[0] = 2;", hazard("read-write")),
    ("s[i] = 1; all_sync(); if (i < 2) x[i] = s[0];\nif (i == 0) s[0] = 2;", hazard("read-write")),
    ("if (i == 63) *reinterpret_cast<threadgroup uint4*>(flags) = uint4(0);\nif (i == 0) flags[13] = 1;", hazard()),
    ("s[i] = 1;\nsimdgroup_float8x8 m; simdgroup_load(m, s); *x = m.thread_elements()[0];", hazard()),
]


@pytest.mark.parametrize(("body", "report"), ORDERINGS)
def test_threads_of_a_threadgroup(body, report):
    check(ORDERINGS, body, report)


RACE = r"\[race between threadgroups\].*\(1, 0, 0\).* at case:2, which threadgroup \(0, 0, 0\) {} at case:1"

SHARINGS = [
    ("x[group] += x[2];", None),
    ("reinterpret_cast<device uchar*>(x)[group] = 1;", None),
    ("if (group == 0) *x = 1;\nif (group == 1) *x = 1;", RACE.format("wrote")),
    ("if (group == 0) *x = 1;\nif (group == 1) x[1] = *x;", RACE.format("wrote")),
    ("if (group == 0) x[1] = *x;\nif (group == 1) *x += 1;", RACE.format("read")),
    ("if (group == 0) s[0] = 1; else *x = s[0];", UNWRITTEN),
]


@pytest.mark.parametrize(("body", "report"), SHARINGS)
def test_threadgroups_of_a_dispatch(body, report):
    check(SHARINGS, body, report, threadgroups=2, threads=1)


def test_race_through_two_bindings_of_one_buffer():
    source = """kernel void k(const device float* from [[buffer(0)]], device float* to [[buffer(1)]],
                              uint group [[threadgroup_position_in_grid]]) { to[group] = from[group]; }"""
    x = torch.zeros(3, device="mps")
    harness.launch(source, "k", [x, x[1:]], threadgroups=(2, 1, 1), threads=(1, 1, 1))
    with pytest.raises(RuntimeError, match=r"\[race between threadgroups\]"):
        torch.mps.synchronize()
