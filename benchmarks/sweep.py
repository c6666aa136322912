"""Times every combination of some tiling settings on an NVIDIA GPU, to choose a profile's entries.

    python -m benchmarks.sweep --heads 32/8/128 --keys 4096 32768 --set simdgroups=4,8 keys=2,4

Several --set options add up. The settings are those of `torch_fm_attn._tuning.tuned`.
"""

import argparse
import contextlib
import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import torch_fm_attn as fa
from torch_fm_attn._timing import microseconds
from torch_fm_attn._tuning import tuned

from .workload import Inputs, Workload, checked_calls, expected_rows

Settings = dict[str, float]


def combinations(options: list[str]) -> list[Settings]:
    choices = {name: map(float, values.split(",")) for name, values in (option.split("=") for option in options)}
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


def buildable(candidates: list[Settings], inputs: Inputs) -> list[Settings]:
    """Compiles the candidates' kernels in parallel, and drops those that break a limit or repeat another's plan."""
    plans: dict[fa.Plan, Settings] = {}
    for settings in candidates:
        with tuned(None, **settings), contextlib.suppress(RuntimeError):
            plans.setdefault(fa.explain(*inputs, causal=True), settings)
    major, minor = torch.cuda.get_device_capability()

    def builds(variant: tuple[int, ...]) -> bool:
        with contextlib.suppress(RuntimeError):
            torch.ops.fm_attn_internal.compile_for_cuda(variant, 10 * major + minor)
            return True
        return False

    variants = list({launch.variant for plan in plans for launch in plan.launches})
    with ThreadPoolExecutor() as pool:
        built = set(itertools.compress(variants, pool.map(builds, variants)))
    return [settings for plan, settings in plans.items() if all(launch.variant in built for launch in plan.launches)]


def sweep(workload: Workload, candidates: list[Settings], shown: int) -> None:
    input_sets = workload.input_sets("cuda")
    expected = expected_rows(input_sets[0], {"causal": True})
    ours = partial(fa.attention, causal=True)
    results = []
    for settings in buildable([{}, *candidates], input_sets[0]):
        name = " ".join(f"{setting}={value:g}" for setting, value in settings.items()) or "the profile"
        with tuned(None, **settings):
            time = microseconds("cuda", {name: checked_calls(name, ours, input_sets, expected)})[name]
            results.append((time, name, fa.explain(*input_sets[0], causal=True).splits))
    print(f"{workload}: the profile takes {results[0][0]:.1f} us")
    for time, name, splits in sorted(results)[:shown]:
        print(f"  {time:8.2f} us  {splits:3} splits  {name}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--heads", nargs="+", default=["32/8/128"], help="H/Hkv/D")
    parser.add_argument("--dtype", choices=["float16", "bfloat16", "float32"], default="float16")
    parser.add_argument("--keys", nargs="+", type=int, default=[4096])
    parser.add_argument("--tokens", type=int, default=1)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--set", nargs="+", action="append", required=True, metavar="NAME=VALUES")
    parser.add_argument("--show", type=int, default=5, help="how many of the fastest to print")
    options = parser.parse_args()
    candidates = [settings for grid in options.set for settings in combinations(grid)]
    for shape, keys in itertools.product(options.heads, options.keys):
        heads, kv_heads, dim = map(int, shape.split("/"))
        workload = Workload((heads, kv_heads, dim), getattr(torch, options.dtype), keys, options.tokens, options.batch)
        with torch.inference_mode():
            sweep(workload, candidates, options.show)


if __name__ == "__main__":
    main()
