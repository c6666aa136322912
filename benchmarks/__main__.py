"""Prints each speed ratio beside its target. A ratio is the peer's time over ours: see docs/performance.md."""

import argparse
import math
import re
from dataclasses import dataclass
from functools import partial
from statistics import geometric_mean

import torch

import torch_fm_attn as fa
from torch_fm_attn._timing import best_device, device_name, is_simulated, microseconds

from . import patterns
from .memory import bandwidth, training_peak
from .peers import DETERMINISTIC, FLEX, peers
from .workload import Attend, Workload, checked_calls, expected_rows, with_backward

SHAPES = ((16, 2, 256), (32, 8, 128), (64, 8, 64))
FASTEST = "the fastest SDPA"
BANDWIDTH = "copy bandwidth"
MEMORY = "Peak memory of forward and backward"


@dataclass(frozen=True)
class Group:
    """Workloads with a common peer, and the targets for their ratios' geometric mean and for the least of them."""

    title: str
    workloads: list[Workload]
    peer: str = FASTEST
    mean: float | None = None
    least: float | None = None


def decodes(dtype: torch.dtype, *lengths: int, batch: int = 1) -> list[Workload]:
    return [Workload(heads, dtype, keys, batch=batch) for heads in SHAPES for keys in lengths]


def prefills(dtype: torch.dtype, tokens: int) -> list[Workload]:
    return [Workload(heads, dtype, tokens, tokens) for heads in SHAPES]


def trainings(dtype: torch.dtype, tokens: int) -> list[Workload]:
    return [Workload((32, 8, dim), dtype, tokens, tokens, trains=True) for dim in (64, 128)]


def patterned(
    pattern: patterns.Pattern, tokens: int, batch: int = 1, dtype: torch.dtype = torch.float16
) -> list[Workload]:
    return [Workload(SHAPES[1], dtype, tokens, tokens, batch, pattern)]


def groups(device: str) -> list[Group]:
    half, bfloat, single = torch.float16, torch.bfloat16, torch.float32
    several_tokens = [Workload(SHAPES[1], half, 32768, tokens) for tokens in (4, 16)]
    if device == "cpu":
        return [
            *(Group("Decode", decodes(dtype, 4096, 32768), mean=3.0, least=1.0) for dtype in (single, bfloat)),
            Group("Short decode", decodes(single, 128) + decodes(bfloat, 128), least=1.0),
            Group("Causal prefill", prefills(single, 2048), least=1.0),
            Group("Causal prefill", prefills(bfloat, 2048), least=0.8),
            Group("Window of 256", patterned(patterns.window(256), 4096, dtype=single), least=5.0),
            Group("Forward and backward", trainings(single, 2048)),
        ]
    if device == "mps":  # no target has been set on Apple hardware
        return [
            Group("Decode", decodes(half, 512, 4096, 32768)),
            Group("Several new tokens", several_tokens),
            Group("Causal prefill", prefills(half, 2048)),
            Group("Window of 256", patterned(patterns.window(256), 4096)),
            Group("Forward and backward", trainings(half, 2048)),
        ]
    return [
        *(
            Group("Decode", decodes(dtype, 512, 4096, 32768) + decodes(dtype, 4096, batch=16), mean=1.15, least=0.9)
            for dtype in (half, bfloat)
        ),
        Group("Decode", decodes(single, 32768), BANDWIDTH, least=0.8),
        *(Group("Causal prefill", prefills(dtype, 4096), "flash", mean=1.0) for dtype in (half, bfloat)),
        Group("Causal prefill", [Workload(SHAPES[1], single, 4096, 4096)], least=0.8),
        Group("Several new tokens", several_tokens, least=1.6),
        Group("Window of 1024", patterned(patterns.window(1024), 16384), least=10.0),
        Group("Window of 1024", patterned(patterns.window(1024, as_mask=True), 16384), least=8.0),
        Group("8 documents", patterned(patterns.documents(1024), 8192), least=6.0),
        Group("Left padding of 0 to 3072", patterned(patterns.left_padding(1024), 4096, batch=4), least=2.5),
        Group("Softcap", patterned(patterns.softcap(50.0), 4096), FLEX, least=1.0),
        *(Group("Forward and backward", trainings(dtype, 4096), DETERMINISTIC, least=1.0) for dtype in (half, bfloat)),
    ]


def measure(workload: Workload, device: str) -> dict[str, float]:
    """Microseconds for "ours" and for each peer at its best."""
    input_sets, options = workload.input_sets(device), workload.options(device)
    expected = expected_rows(input_sets[0], options, workload.trains)
    ours: Attend = partial(fa.attention, **options)
    ours = with_backward(ours) if workload.trains else ours
    sides = [("ours", ours, input_sets), *peers(workload, device, input_sets)]
    calls = {
        f"{name}#{nth}": checked_calls(name, attend, sets, expected) for nth, (name, attend, sets) in enumerate(sides)
    }
    slowest_first = sorted(microseconds(device, calls).items(), key=lambda timed: -timed[1])
    return {side.partition("#")[0]: time for side, time in slowest_first}


def verdict(label: str, value: float, target: float | None) -> str:
    outcome = "" if target is None else f" (target {target}: {'met' if value >= target else 'NOT MET'})"
    return f"{label} {value:.2f}{outcome}"


def report(group: Group, device: str, bytes_per_microsecond: float) -> None:
    print(f"\n{group.title}, against {group.peer}")
    ratios = []
    for workload in group.workloads:
        stock = measure(workload, device)
        ours = stock.pop("ours")
        fastest = min((time for name, time in stock.items() if name != FLEX), default=math.nan)
        floor = workload.kv_bytes / bytes_per_microsecond
        ratios.append({**stock, FASTEST: fastest, BANDWIDTH: floor}[group.peer] / ours)
        others = ", ".join(f"{name} {stock[name]:.1f}" for name in sorted(stock, key=stock.__getitem__)[:4])
        share = f"; {floor / ours:.0%} of bandwidth" if workload.tokens == 1 else ""
        print(f"  {workload} {ratios[-1]:5.2f} x   ours {ours:.1f} us; {others}{share}", flush=True)
    mean = verdict("geometric mean", geometric_mean(ratios), group.mean)
    print(f"  {mean}; {verdict('least', min(ratios), group.least)}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=["mps", "cuda", "cpu"], default=best_device())
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression for the groups' titles")
    options = parser.parse_args()
    device = options.device
    chosen = [group for group in groups(device) if re.search(options.only, group.title, re.IGNORECASE)]
    weighs = re.search(options.only, MEMORY, re.IGNORECASE)
    if not chosen and not weighs:
        parser.error(f"no group's title matches {options.only!r}")
    if is_simulated(device):
        parser.error("the mps device is simulated here, so its times would mean nothing")
    torch.manual_seed(0)
    with torch.no_grad():
        bytes_per_microsecond = bandwidth(device)
        print(f"{device_name(device)}, torch {torch.__version__}, {BANDWIDTH} {bytes_per_microsecond / 1000:.0f} GB/s")
        for group in chosen:
            report(group, device, bytes_per_microsecond)
        if weighs:
            peak = training_peak(device)
            print(f"\n{MEMORY} at 32768 tokens, over that of its inputs, outputs and gradients")
            print(f"  {peak:.3f} (target below 2: {'met' if peak < 2 else 'NOT MET'})")


if __name__ == "__main__":
    main()
