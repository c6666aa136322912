"""Times a group's workloads against their peers."""

import math
from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean

from torch import Tensor

import torch_fm_attn as fa
from torch_fm_attn._tuner.timing import Call, microseconds
from torch_fm_attn._tuner.workload import Attend, Inputs, Workload, has_rows

from .groups import BANDWIDTH, DENSE, FASTEST, Group
from .limits import bandwidth, matrix_rate
from .peers import DEFAULT, DETERMINISTIC, peers
from .results import Figure, Row

OURS = "ours"
ACTIVATED = "activate()"


def checked_calls(name: str, attend: Attend, input_sets: list[Inputs], expected: Tensor) -> list[Call]:
    """A call for each input set, once the first has given the right result."""
    if not has_rows(attend(*input_sets[0]), expected):
        raise AssertionError(f"{name} gives a wrong result")
    return [partial(attend, *inputs) for inputs in input_sets]


def measure(workload: Workload, device: str) -> dict[str, float]:
    """Microseconds for each side at its best."""
    dense = workload.input_sets(device)
    expected = workload.expected_rows(dense[0])
    sides = [(OURS, workload.ours(device), [workload.stored(inputs) for inputs in dense])]
    if workload.storage == "dense":
        sides += peers(workload, device, dense)
    else:
        sides += [(DENSE, partial(fa.attention, causal=True), dense)]
    calls = {f"{name}#{nth}": checked_calls(name, *side, expected) for nth, (name, *side) in enumerate(sides)}  # type: ignore[arg-type, call-arg]
    for name, attend, input_sets in sides:
        if name == DEFAULT:
            with fa.activate():
                calls[ACTIVATED] = checked_calls(ACTIVATED, attend, input_sets, expected)
    times = microseconds(device, calls, contexts={ACTIVATED: fa.activate})
    slowest_first = sorted(times.items(), key=lambda timed: -timed[1])
    return dict(
        sorted({side.partition("#")[0]: time for side, time in slowest_first}.items(), key=lambda timed: timed[1])
    )


def fastest_sdpa(times: dict[str, float]) -> float:
    return min((time for name, time in times.items() if name not in (OURS, ACTIVATED, DETERMINISTIC)), default=math.nan)


def _share_of_limit(workload: Workload, device: str, time: float) -> list[Figure]:
    if workload.tokens < workload.keys:
        return [Figure("share of bandwidth", workload.kv_bytes / bandwidth(device) / time)]
    if type(workload) is not Workload:
        return []
    # Half of each of two products, and of the five that a backward cannot do without.
    operations = (
        workload.batch * workload.heads[0] * workload.tokens**2 * workload.heads[2] * (7 if workload.trains else 2)
    )
    return [Figure("share of matrix rate", operations / matrix_rate(device, workload.dtype) / time)]


def race(group: Group, device: str, quick: bool) -> Iterator[Row]:
    """A quick race takes only the usual head size, so its mean has no target."""
    ratios = []
    for workload in (workload for workload in group.workloads if not quick or workload.heads[2] == 128):
        times = measure(workload, device)
        peer_times = {**times, FASTEST: fastest_sdpa(times), BANDWIDTH: workload.kv_bytes / bandwidth(device)}
        ratios.append(peer_times[group.peer] / times[OURS])
        figures = [Figure("ratio", ratios[-1], group.minimum), *_share_of_limit(workload, device, times[OURS])]
        if ACTIVATED in times:
            figures += [
                Figure(f"with {ACTIVATED}", times[DEFAULT] / times[ACTIVATED], None if device == "mps" else 0.95)
            ]
        yield Row(str(workload), figures, times)
    if len(ratios) > 1:
        yield Row("All", [Figure("geometric mean", geometric_mean(ratios), None if quick else group.mean)])
