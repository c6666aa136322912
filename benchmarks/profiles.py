"""Our own kernels under other plans: more or fewer threadgroups, and Apple's profile on an NVIDIA GPU."""

from collections.abc import Iterator
from functools import partial
from statistics import geometric_mean
from typing import Any

from torch_fm_attn._extension.tuning import tuned
from torch_fm_attn._tuner.timing import microseconds
from torch_fm_attn._tuner.workload import Workload

from .groups import HALF, SHAPES, USUAL, gpu_decodes
from .race import checked_calls
from .results import Figure, Row


def _time_each(workload: Workload, device: str, tunings: dict[str, dict[str, Any]]) -> dict[str, float]:
    input_sets = workload.input_sets(device)
    expected = workload.expected_rows(input_sets[0])
    contexts, calls = {name: partial(tuned, **settings) for name, settings in tunings.items()}, {}
    for name, context in contexts.items():
        with context():
            calls[name] = checked_calls(name, workload.ours(device), input_sets, expected)
    return microseconds(device, calls, contexts=contexts)


def by_threadgroups(device: str) -> Iterator[Row]:
    """The speed-up over one threadgroup for each key/value head. A split has at least 16 keys."""
    kv_heads = SHAPES[0][1]
    for keys in (128, 512, 4096):
        splits = [2**power for power in range(9) if 16 * 2**power <= keys]
        tunings = {str(kv_heads * count): {"splits": count} for count in splits}
        times = _time_each(Workload(SHAPES[0], HALF, keys), device, tunings)
        yield Row(
            f"{keys:4} keys",
            [Figure(f"{groups}:", times[str(kv_heads)] / time) for groups, time in times.items()],
            times,
        )


def apple_profile_on_nvidia(device: str) -> Iterator[Row]:
    """An NVIDIA core holds four of Apple's decode threadgroups. Apple's matrix products are emulated with shuffles."""
    apples = {"profile": "apple", "threadgroups_per_core": 4, "decode_rows": 8}
    tunings: dict[str, dict[str, Any]] = {"NVIDIA's": {}, "Apple's": apples}
    ratios = []
    for workload in gpu_decodes(HALF):
        times = _time_each(workload, device, tunings)
        ratios.append(times["Apple's"] / times["NVIDIA's"])
        yield Row(str(workload), [Figure("time over NVIDIA's", ratios[-1])], times)
    yield Row("All", [Figure("geometric mean", geometric_mean(ratios))])
    prefill = Workload(USUAL, HALF, 1024, 1024)
    times = _time_each(prefill, device, tunings)
    yield Row(str(prefill), [Figure("time over NVIDIA's", times["Apple's"] / times["NVIDIA's"])], times)
