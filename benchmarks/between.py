"""Sweeps one size at a time around a 16-bit decode, beside the fastest SDPA, to show any cliff in between."""

import argparse
from dataclasses import replace

import torch

import torch_fm_attn as fa
from torch_fm_attn._extension.profile import DEVICES
from torch_fm_attn._tuner.timing import best_device, device_name, refuse_to_time_the_simulator
from torch_fm_attn._tuner.workload import Workload

from .groups import HALF, USUAL
from .race import OURS, fastest_sdpa, measure

BASE = Workload(USUAL, HALF, 8192)
SWEEPS = {
    "queries": [replace(BASE, tokens=tokens) for tokens in (1, 2, 4, 5, 8, 16, 17, 32, 33, 64, 128, 256, 1024)],
    "keys": [replace(BASE, keys=keys) for keys in (64, 128, 256, 1024, 2048, 16384, 131072)],
    "batch": [replace(BASE, keys=2048, batch=batch) for batch in (2, 4, 8, 10, 12, 17, 24, 34, 50, 67, 128)],
    "head size": [replace(BASE, heads=(32, 8, dim)) for dim in (32, 64, 80, 96, 160, 192, 256, 512)],
    "group size": [replace(BASE, heads=(8 * group, 8, 128)) for group in (1, 2, 3, 5, 8, 16, 32)],
}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.between", description=__doc__)
    parser.add_argument("--device", choices=DEVICES, default=best_device())
    device = parser.parse_args().device
    refuse_to_time_the_simulator(device)
    print(device_name(device))
    for size, workloads in SWEEPS.items():
        print(f"\nBy {size}")
        for workload in workloads:
            times = measure(workload, device)
            plan = fa.explain(*workload.input_sets(device)[0], causal=True)
            path = f"{plan.launches[0].kernel}, {plan.splits} splits" if plan.launches else ""
            print(f"  {workload} {times[OURS]:9.1f} us {fastest_sdpa(times) / times[OURS]:5.2f} x  {path}", flush=True)


if __name__ == "__main__":
    main()
