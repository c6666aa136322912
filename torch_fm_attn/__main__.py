"""The command line: `python -m torch_fm_attn` with `run`, `check` or `tune`."""

import argparse
import dataclasses
import json
import sys

import torch

from ._extension.profile import DEVICES, path_for, rehearse_saving, save
from ._run import launch
from ._selftest.check import check
from ._tuner.timing import best_device, refuse_to_time_the_simulator
from ._tuner.tune import report, tune


def _device(options: argparse.Namespace, parser: argparse.ArgumentParser) -> str:
    device = options.device or best_device()
    if not torch.get_device_module(device).is_available():
        parser.error(f"PyTorch finds no {device} device on this machine")
    return device


def _check(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    outcome = check(_device(options, parser))
    print(json.dumps(dataclasses.asdict(outcome), indent=2) if options.json else outcome)
    sys.exit(0 if outcome.passed else 1)


def _tune(options: argparse.Namespace, parser: argparse.ArgumentParser) -> None:
    device = _device(options, parser)
    refuse_to_time_the_simulator(device)
    try:
        rehearse_saving(device)
    except OSError as error:
        remedy = "set FM_ATTN_PROFILES to a folder that you can write to"
        sys.exit(f"a profile cannot be saved as {path_for(device)} ({error.strerror}): {remedy}")
    profile, gains = tune(device)
    print(report(profile, gains))
    print(f"\nSaved as {save(device, profile)}. Delete that file to return to the defaults.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_fm_attn")
    commands = parser.add_subparsers(dest="command", required=True)
    running = commands.add_parser(
        "run", help="run a program with its attention on our kernels", usage=launch.USAGE, allow_abbrev=False
    )
    launch.add_arguments(running)
    checking = commands.add_parser("check", help="run every kernel family against float64, and print a report")
    checking.add_argument("--json", action="store_true", help="print the report as JSON")
    tuning = commands.add_parser("tune", help="time tiles and thresholds on this machine, and save the best")
    for command in (checking, tuning):
        command.add_argument("--device", choices=DEVICES, help="the default is a GPU, if there is one")
    options = parser.parse_args()
    carry_out = {"run": launch.launch, "check": _check, "tune": _tune}[options.command]
    carry_out(options, commands.choices[options.command])


if __name__ == "__main__":
    main()
