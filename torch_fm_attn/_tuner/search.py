"""The tuner's search: times changes to one part of a profile at a time, and keeps those that help."""

import contextlib
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch

from .._extension.profile import Profile, Rule, use
from .._functional.explain import Plan
from .timing import Call, microseconds
from .workload import Inputs, Workload, as_tuple, has_rows, is_close

_MIN_GAIN = 1.015  # less is within a timing's noise
_ROUNDS = 3
_TILE_FIELDS = ("simdgroup_rows", "simdgroups", "keys", "buffers")
_REGISTER_LIMITS = (64, 128, 168, 255)


class Timed:
    """A workload with its inputs, and the results that every candidate must reproduce."""

    def __init__(self, workload: Workload, device: str) -> None:
        dense = workload.input_sets(device)
        self.workload, self.device, self.attend = workload, device, workload.ours(device)
        self.input_sets: list[Inputs] = [workload.stored(inputs) for inputs in dense]
        results = self.attend(*self.input_sets[0])
        if not has_rows(results, workload.expected_rows(dense[0])):
            raise RuntimeError(f"the defaults give a wrong result for {workload}: run `python -m torch_fm_attn check`")
        self.expected = [result.float() for result in as_tuple(results)]

    def plan(self) -> Plan:
        return self.workload.plan(*self.input_sets[0])

    def time(self) -> float:
        """Infinite for a candidate that does not run, or whose result is wrong."""
        try:
            if not all(map(is_close, as_tuple(self.attend(*self.input_sets[0])), self.expected)):
                return float("inf")
        except RuntimeError:
            return float("inf")
        return microseconds(self.device, {"ours": self._calls()}, rounds=3)["ours"]

    def compare(self, first: Profile, second: Profile) -> tuple[float, float]:
        contexts, plans = {"first": partial(self._under, first), "second": partial(self._under, second)}, {}
        for name, context in contexts.items():
            with context():
                plans[self.plan()] = name  # equal plans are timed once
        sides = dict.fromkeys(plans.values(), self._calls())
        times = list(microseconds(self.device, sides, contexts=contexts).values())
        return times[0], times[-1]

    def _calls(self) -> list[Call]:
        return [partial(self.attend, *inputs) for inputs in self.input_sets]

    def _under(self, profile: Profile) -> contextlib.nullcontext[None]:
        use(self.device, profile)
        return contextlib.nullcontext()


class Search:
    """Over profiles, for the lowest geometric mean of some workloads' times."""

    def __init__(self, device: str, workloads: Sequence[Workload]) -> None:
        self.device = device
        self.timed = [Timed(workload, device) for workload in workloads]
        self._times: dict[tuple[Timed, Plan], float] = {}

    def time(self, profile: Profile) -> float:
        """Profiles that give a workload the same plan share its timing."""
        use(self.device, profile)
        keys = [(timed, timed.plan()) for timed in self.timed]
        self._times |= {key: key[0].time() for key in keys if key not in self._times}
        return statistics.geometric_mean(self._times[key] for key in keys)

    def compare(self, first: Profile, second: Profile) -> tuple[float, float]:
        """Fresh times, taken in turns. The lowest of many earlier ones owes something to luck and to drift."""
        pairs = [timed.compare(first, second) for timed in self.timed]
        first_time, second_time = map(statistics.geometric_mean, zip(*pairs, strict=True))
        return first_time, second_time

    def best(self, current: Profile, candidates: Sequence[Profile]) -> Profile:
        best = min(self._prepared(candidates), key=self.time, default=current)
        if self.time(best) * _MIN_GAIN >= self.time(current):
            return current
        before, after = self.compare(current, best)
        return best if after * _MIN_GAIN < before else current

    def improve_rule(self, profile: Profile, index: int) -> Profile:
        before, after = profile.rules[:index], profile.rules[index + 1 :]
        for _ in range(_ROUNDS):
            rules = _neighbours(profile.rules[index], self.device)
            better = self.best(profile, [replace(profile, rules=(*before, rule, *after)) for rule in rules])
            if better is profile:
                break
            profile = better
        return profile

    def _prepared(self, candidates: Sequence[Profile]) -> list[Profile]:
        """Drops those that break a limit of the kernels, and on CUDA compiles the others' side by side."""
        valid, variants = [], set()
        for candidate in candidates:
            with contextlib.suppress(ValueError):
                use(self.device, candidate)
                valid.append(candidate)
                plans = [timed.plan() for timed in self.timed]
                variants |= {launch.variant for plan in plans for launch in plan.launches}
        if self.device == "cuda":
            major, minor = torch.cuda.get_device_capability()
            with ThreadPoolExecutor() as pool:  # a failure shows again when the candidate runs
                for variant in variants - _compiled:
                    pool.submit(torch.ops.fm_attn_internal.compile_for_cuda, variant, 10 * major + minor)
            _compiled.update(variants)
        return valid


_compiled: set[tuple[int, ...]] = set()


def _neighbours(rule: Rule, device: str) -> Iterator[Rule]:
    """A tile's size decides how many threadgroups fit a core, so each is tried with several split targets."""
    tiles = [rule, *(rule | {name: size} for name in _TILE_FIELDS for size in _beside(rule[name]))]
    if rule["uses_wgmma"]:  # a warpgroup more or less, with all the registers that fit
        tiles += [rule | {"simdgroups": rule["simdgroups"] + more, "registers": 255} for more in (-4, 4)]
    if device == "mps":  # those that a kernel or a lowering does not have are dropped as invalid
        tiles += [rule | {"rows_in_registers": True, "head_slices": slices} for slices in (1, 2, 4)]
        tiles.append(rule | {"rows_in_registers": False, "head_slices": 1})
    else:
        tiles += [rule | {"registers": limit} for limit in _REGISTER_LIMITS]
    for tile in tiles:
        yield from (tile | {"threadgroups_per_core": rule["threadgroups_per_core"] * by} for by in (1, 0.5, 1.5, 2))
    yield from (rule | {"min_split_keys": size} for size in _beside(rule["min_split_keys"]))


def _beside(size: int) -> tuple[int, int]:
    return size // 2, size * 2
