"""The command line: `python -m torch_fm_attn check`."""

import argparse
import dataclasses
import json
import sys

import torch

from ._check import check
from ._timing import best_device


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m torch_fm_attn")
    commands = parser.add_subparsers(dest="command", required=True)
    command = commands.add_parser("check", help="run every kernel family against float64, and print a report")
    command.add_argument("--device", choices=["mps", "cuda", "cpu"], default=best_device())
    command.add_argument("--json", action="store_true", help="print the report as JSON")
    options = parser.parse_args()
    if not torch.get_device_module(options.device).is_available():
        command.error(f"PyTorch finds no {options.device} device on this machine")

    report = check(options.device)
    print(json.dumps(dataclasses.asdict(report), indent=2) if options.json else report)
    sys.exit(0 if report.passed else 1)


if __name__ == "__main__":
    main()
