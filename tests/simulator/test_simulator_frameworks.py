"""The stand-in Foundation, Metal and MPS stream report each planted mistake of host code by name."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("tests the simulator itself: run it under tests/simulate", allow_module_level=True)

import simulator
from simulator import harness

pytestmark = pytest.mark.mps

INCREMENT = """
[[kernel, max_total_threads_per_threadgroup(64)]] void increment(device float2* x [[buffer(0)]]) { x->x += 1; }
"""


@pytest.mark.parametrize(
    ("mistake", "fault"),
    [
        ("fetch the encoder off the queue", "encoder off the queue"),
        ("use the encoder off the queue", "encoder off the queue"),
        ("keep the encoder for a later block", "stale encoder"),
        ("keep the encoder after a commit", "stale encoder"),
        ("run an op on the queue", "queue re-entered"),
        ("commit off the queue", "commit off the queue"),
        ("throw through dispatch_sync", "exception in dispatch_sync"),
        ("rely on the last dispatch's bindings", "unbound slot"),
        ("bind past the end", "bad offset"),
        ("bind a CPU pointer", "not a buffer"),
        ("bind slot 31", "bad slot"),
        ("set too few bytes", "short binding"),
        ("set no bytes", "bad binding"),
        ("set bytes for an output", "bad binding"),
        ("release twice", "over-release"),
        ("keep an autoreleased pipeline", "use after free"),
        ("read a string after its pool", "use after free"),
        ("leave fast math on", "fast math"),
        ("ask for Metal 3.0", "language version"),
    ],
)
def test_mistake_is_reported(mistake, fault):
    with pytest.raises(RuntimeError, match=rf"\[{fault}\]"):
        harness.make_mistake(mistake)
    harness.make_mistake("none")
    torch.mps.synchronize()


def test_autorelease_needs_a_pool():
    with pytest.raises(RuntimeError, match=r"\[no autorelease pool\]"):
        harness.autorelease_without_pool()


def test_macos_14_lacks_math_mode(monkeypatch):
    monkeypatch.setenv("FM_ATTN_SIMULATED_MACOS", "15")
    harness.make_mistake("assume macOS 15")
    monkeypatch.setenv("FM_ATTN_SIMULATED_MACOS", "14")
    with pytest.raises(RuntimeError, match=r"\[unrecognized selector\].*setMathMode:"):
        harness.make_mistake("assume macOS 15")


@pytest.mark.parametrize(("mistake", "leaked"), [("none", 0), ("leak", 1)])
def test_leaks_are_counted(mistake, leaked):
    torch.mps.synchronize()
    before = simulator.counters()
    harness.make_mistake(mistake)
    torch.mps.synchronize()
    assert simulator.counters().live_objects - before.live_objects == leaked


@pytest.mark.parametrize(
    ("first_element", "options", "fault"),
    [
        (1, {}, "misaligned offset"),
        (0, {"threads": (32, 3, 1)}, "oversized threadgroup"),
        (0, {"threadgroups": (1, 0, 1)}, "bad grid"),
        (0, {"threadgroups": (2**27, 1, 1)}, "bad grid"),
    ],
)
def test_bad_dispatch_is_reported(first_element, options, fault):
    with pytest.raises(RuntimeError, match=rf"\[{fault}\]"):
        harness.launch(INCREMENT, "increment", [torch.zeros(4, device="mps")[first_element:]], **options)


def test_pipelines_thread_limit_can_be_lowered(monkeypatch):
    monkeypatch.setenv("FM_ATTN_SIMULATED_MAX_THREADS", "32")
    with pytest.raises(RuntimeError, match=r"\[oversized threadgroup\].*allows 32 threads"):
        harness.launch(INCREMENT, "increment", [torch.zeros(2, device="mps")], threads=(64, 1, 1))


def test_commit_is_counted_and_runs_nothing():
    torch.mps.synchronize()
    before = simulator.counters()
    harness.make_mistake("none, and commit")
    after = simulator.counters()
    assert (after.commits, after.live_buffers) == (before.commits + 1, before.live_buffers + 1)


def test_unknown_function_is_an_error():
    with pytest.raises(RuntimeError, match="decrement was not found"):
        harness.launch(INCREMENT, "decrement", [])


def test_threadgroup_memory_is_limited_to_32_kib():
    source = "kernel void k(device float* x [[buffer(0)]]) {{ threadgroup float a[4096], b[{}]; a[0] = b[0] = *x; }}"
    harness.launch(source.format(4096), "k", [torch.zeros(1, device="mps")], threads=(1, 1, 1))
    torch.mps.synchronize()
    with pytest.raises(RuntimeError, match=r"Threadgroup memory size \(32784\) exceeds"):
        harness.launch(source.format(4097), "k", [torch.zeros(1, device="mps")])


def test_work_waits_for_the_stream_and_keeps_its_buffers():
    x = torch.zeros(2, device="mps")
    before = simulator.counters()
    harness.launch(INCREMENT, "increment", [x.view(1, 2)], threads=(1, 1, 1))
    harness.launch(INCREMENT, "increment", [torch.empty(2, device="mps")], threads=(1, 1, 1))
    pending = simulator.counters()
    assert pending.synchronizations == before.synchronizations
    assert (pending.dispatches, pending.live_buffers) == (before.dispatches + 2, before.live_buffers + 1)
    assert x.tolist() == [1, 0]
    assert simulator.counters().live_buffers == before.live_buffers


def test_threads_share_the_stream():
    x = torch.zeros(2, device="mps")

    def increment_and_wait(_):
        harness.launch(INCREMENT, "increment", [x], threads=(1, 1, 1))
        torch.mps.synchronize()

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(increment_and_wait, range(8)))
    assert x.tolist() == [8, 0]
