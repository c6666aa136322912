"""Prints the modeled share of the ALU peak for Apple's tile kernels, and fails on a miss. See docs/performance.md."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

from . import modeled_copy


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.alu_model", description=__doc__)
    parser.parse_args()
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0):
        parser.error("the model needs an H100 or an H200, and PyTorch finds neither")
    with tempfile.TemporaryDirectory() as folder:
        modeled_copy.write_to(Path(folder))
        # The check would reject the modeled products. PyTorch wants a CUDA_HOME, though it goes unused.
        settings = {"FM_ATTN_CACHE": f"{folder}/cache", "FM_ATTN_CHECK_KERNELS": "0", "CUDA_HOME": folder}
        command = [sys.executable, "-m", "benchmarks.alu_model.shares"]
        return subprocess.run(command, cwd=folder, env=os.environ | settings, check=False).returncode


if __name__ == "__main__":
    sys.exit(main())
