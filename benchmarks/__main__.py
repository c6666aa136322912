"""Prints each figure beside its target. A ratio is the peer's time over ours: see docs/performance.md."""

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Callable, Iterator
from functools import partial

import torch

from torch_fm_attn._extension.profile import DEVICES, in_use
from torch_fm_attn._tuner.timing import best_device, device_name, is_simulated

from . import profiles, work_counts
from .eager import eager_calls
from .flex import eager_flex_call, masks, score_functions
from .groups import BFLOAT, groups
from .limits import bandwidth, has_peak, training_peak
from .race import race
from .results import Row

Section = tuple[str, Callable[[str], Iterator[Row]]]


def sections(device: str, quick: bool) -> list[Section]:
    if is_simulated(device):
        return [
            ("Apple's profile: threadgroups that fetch one byte of K", work_counts.fetches),
            ("Apple's profile: key tiles visited in causal prefill", work_counts.visited_tiles),
            ("Apple's profile: barriers", work_counts.barriers),
            ("Apple's profile: accumulator and fragment registers of a lane, by count", work_counts.counted_registers),
        ]
    raced = [group for group in groups(device) if not (quick and group.workloads[0].dtype == BFLOAT)]
    chosen: list[Section] = [
        (f"{group.title}, against {group.peer}", partial(race, group, quick=quick)) for group in raced
    ]
    if not quick:
        chosen += [("Masks, against compiled Flex", masks), ("Score functions, against compiled Flex", score_functions)]
        chosen += [("Eager wall time of flex_attention", eager_flex_call)]
    if device != "cpu":
        chosen += [("Eager wall time", eager_calls)]
    if device != "cpu" and not quick:
        chosen += [("Decode's speed-up by the number of threadgroups, 16/2/256", profiles.by_threadgroups)]
    if device == "cuda" and not quick:
        chosen += [("Apple's profile on this GPU", profiles.apple_profile_on_nvidia)]
        chosen += [("Apple's profile: registers under ptxas", work_counts.compiled_registers)]
    if has_peak(device) and not quick:
        chosen += [("Peak memory of forward and backward", training_peak)]
    return chosen


def describe(device: str) -> str:
    if is_simulated(device):
        return "A simulated Apple GPU: work is counted, and nothing is timed"
    profile = "a tuned profile" if in_use(torch.device(device)) else "the shipped profile"
    copying = f"copy bandwidth {bandwidth(device) / 1000:.0f} GB/s"
    return f"{device_name(device)}, torch {torch.__version__}, {profile}, {copying}"


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=DEVICES, default=best_device())
    parser.add_argument("--only", default="", metavar="PATTERN", help="a regular expression for the sections' titles")
    parser.add_argument("--quick", action="store_true", help="one head size and one 16-bit dtype, and no sweeps")
    parser.add_argument("--json", action="store_true", help="print the results as JSON, and the text to stderr")
    options = parser.parse_args()
    device = options.device
    if not torch.get_device_module(device).is_available():
        parser.error(f"PyTorch finds no {device} device on this machine")
    chosen = [
        section for section in sections(device, options.quick) if re.search(options.only, section[0], re.IGNORECASE)
    ]
    if not chosen:
        parser.error(f"no section's title matches {options.only!r}")

    torch.manual_seed(0)
    show = partial(print, file=sys.stderr if options.json else sys.stdout, flush=True)
    machine, results = describe(device), []
    show(machine)
    for title, run in chosen:
        show(f"\n{title}")
        rows = []
        for row in run(device):
            show(row)
            rows.append(dataclasses.asdict(row))
        results.append({"title": title, "rows": rows})
    if options.json:
        print(json.dumps({"machine": machine, "sections": results}, indent=1))


if __name__ == "__main__":
    main()
