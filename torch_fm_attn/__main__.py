"""The command line: `python -m torch_fm_attn check` and `python -m torch_fm_attn tune`."""

import argparse
import dataclasses
import json
import sys

import torch

from ._extension.profile import DEVICES, path_for, rehearse_saving, save
from ._selftest.check import check
from ._tuner.timing import best_device, refuse_to_time_the_simulator
from ._tuner.tune import report, tune


def _check(options: argparse.Namespace) -> None:
    outcome = check(options.device)
    print(json.dumps(dataclasses.asdict(outcome), indent=2) if options.json else outcome)
    sys.exit(0 if outcome.passed else 1)


def _tune(options: argparse.Namespace) -> None:
    refuse_to_time_the_simulator(options.device)
    try:
        rehearse_saving(options.device)
    except OSError as error:
        remedy = "set FM_ATTN_PROFILES to a folder that you can write to"
        sys.exit(f"a profile cannot be saved as {path_for(options.device)} ({error.strerror}): {remedy}")
    profile, gains = tune(options.device)
    print(report(profile, gains))
    print(f"\nSaved as {save(options.device, profile)}. Delete that file to return to the defaults.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_fm_attn")
    commands = parser.add_subparsers(dest="command", required=True)
    checking = commands.add_parser("check", help="run every kernel family against float64, and print a report")
    checking.add_argument("--json", action="store_true", help="print the report as JSON")
    tuning = commands.add_parser("tune", help="time tiles and thresholds on this machine, and save the best")
    for command, run in ((checking, _check), (tuning, _tune)):
        command.add_argument("--device", choices=DEVICES, default=best_device())
        command.set_defaults(run=run)
    options = parser.parse_args()
    if not torch.get_device_module(options.device).is_available():
        parser.error(f"PyTorch finds no {options.device} device on this machine")
    options.run(options)


if __name__ == "__main__":
    main()
