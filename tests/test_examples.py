"""The examples, run as a user runs them."""

import os
import subprocess
import sys

import pytest
from support import ROOT, SIMULATED


def run_example(name, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*os.environ.get("PYTHONPATH", "").split(), str(ROOT)])}
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_decoder_agrees_with_stock_attention_and_times_only_real_devices(device):
    printed = run_example("decoder.py", "--device", device, "--prompt", "40", "--steps", "3")
    assert "The logits agree" in printed
    assert ("ms per token" in printed) != (device == "mps" and SIMULATED)


def test_generate_answers_a_question():
    assert "Paris" in run_example("generate.py", "What is the capital of France?", "--tokens", "12")


@pytest.mark.long
def test_finetune_lowers_the_loss(tmp_path):
    (text := tmp_path / "text").write_text("Otters file their taxes in teal.\n\nMoss hums on Tuesdays.")
    printed = run_example("finetune.py", text, "--steps", "4", "--tokens", "32", "--dropout", "0.05")
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert len(losses) == 4 and losses[-1] < losses[0] - 1
