"""The devices, and how a call is timed on each."""

import contextlib
import os
import platform
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

Call = Callable[[], object]

_SHORTEST_ROUND = 0.005  # seconds


def best_device() -> str:
    return "mps" if torch.backends.mps.is_available() else "cuda" if torch.cuda.is_available() else "cpu"


def is_simulated(device: str) -> bool:
    """Whether this is the test suite's stand-in for an Apple GPU, whose times would mean nothing."""
    return device == "mps" and os.environ.get("FM_ATTN_SIMULATED") == "1"


def refuse_to_time_the_simulator(device: str) -> None:
    if is_simulated(device):
        raise SystemExit("the mps device is simulated here, so its times would mean nothing")


def device_name(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    if device == "mps":
        return f"{torch.backends.mps.get_name()}, {torch.backends.mps.get_core_count()} cores"
    return f"{platform.machine()} CPU ({torch.backends.cpu.get_cpu_capability()}), {torch.get_num_threads()} threads"


def _as_one_call(calls: Sequence[Call], as_graph: bool) -> Call:
    def run_all() -> None:
        for call in calls:
            call()

    run_all()
    if not as_graph:
        return run_all
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run_all()
    return graph.replay


def seconds(device: str, call: Call, repeats: int) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    start = time.perf_counter()
    for _ in range(repeats):
        call()
    synchronize()
    return (time.perf_counter() - start) / repeats


def microseconds(
    device: str,
    sides: Mapping[str, Sequence[Call]],
    *,
    rounds: int = 9,
    contexts: Mapping[str, Callable[[], Any]] | None = None,
    eager: bool = False,
) -> dict[str, float]:
    """The median time of one of each side's calls. The sides take turns, so a drifting clock affects all alike.

    On CUDA the calls are replayed from a graph, which leaves out the host's time, unless `eager`. A side that has an
    entry in `contexts` runs within what that makes.
    """
    runs: dict[str, Call] = {}

    def time_of(name: str, repeats: int) -> float:
        with (contexts or {}).get(name, contextlib.nullcontext)():
            if name not in runs:
                runs[name] = _as_one_call(sides[name], device == "cuda" and not eager)
            return seconds(device, runs[name], repeats)

    repeats = {name: int(_SHORTEST_ROUND / time_of(name, 2)) + 1 for name in sides}
    timings = [{name: time_of(name, repeats[name]) for name in sides} for _ in range(rounds)]
    return {name: 1e6 * statistics.median(times[name] for times in timings) / len(sides[name]) for name in sides}
