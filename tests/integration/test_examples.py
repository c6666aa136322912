"""The examples, run as a user runs them."""

import importlib
import math
import os
import subprocess
import sys

import pytest
import torch
from support import ROOT, SIMULATED

import torch_fm_attn as fa


def run_example(name, *arguments):
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([*os.environ.get("PYTHONPATH", "").split(), str(ROOT)])}
    command = [sys.executable, ROOT / "examples" / name, *arguments]
    return subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_the_decoder_agrees_with_stock_attention_and_times_only_real_devices(device):
    printed = run_example("decoder.py", "--device", device, "--prompt", "40", "--steps", "3")
    assert "The logits agree" in printed
    assert ("ms per token" in printed) != (device == "mps" and SIMULATED)


def test_each_served_request_gets_the_logits_that_it_gets_alone(device, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    serve = importlib.import_module("serve_paged")
    model = serve.Decoder().requires_grad_(False)
    lengths = [(40, 2), (3, 5), (15, 3), (17, 2)]  # of each prompt, and of its answer
    requests = [serve.Request(torch.randint(512, (prompt,)).tolist(), prompt + answer) for prompt, answer in lengths]
    pools = torch.full((serve.LAYERS, 2, 5, serve.KV_HEADS, serve.PAGE_SIZE, serve.HEAD_DIM), math.nan).to(device)
    steps = [list(map(requests.index, running)) for running in serve.serve(model.to(device), pools, requests)]
    assert steps == [[0, 1]] * 3 + [[1, 2, 3]] * 2 + [[2]]
    assert set(requests[0].pages) & set(requests[2].pages)

    model = model.cpu().double()
    for request, (prompt, _) in zip(requests, lengths, strict=True):
        alone = [lambda q, k, v: fa.reference.attention(q, k, v, causal=True)[0]] * serve.LAYERS
        expected = [model(torch.tensor([request.tokens[:end]]), alone) for end in range(prompt, request.final_length)]
        torch.testing.assert_close(torch.stack(request.logits).double(), torch.cat(expected), rtol=0, atol=2e-5)


def test_requests_that_join_and_leave_get_smollm2s_own_logits():
    printed = run_example("serve.py", "--device", "cpu", "--requests", "3", "--batch", "2", "--tokens", "6")
    assert "Paris" in printed and "The logits agree" in printed


def test_serve_paged_runs():
    assert "The logits agree" in run_example("serve_paged.py", "--device", "cpu", "--requests", "5", "--pages", "9")


@pytest.mark.long
def test_generate_answers_a_question(monkeypatch):
    monkeypatch.setenv("PYTHONWARNINGS", "error::FutureWarning")
    assert "Paris" in run_example("generate.py", "What is the capital of France?", "--tokens", "12")


@pytest.mark.long
def test_finetune_lowers_the_loss(tmp_path):
    (text := tmp_path / "text").write_text("Otters file their taxes in teal.\n\nMoss hums on Tuesdays.")
    printed = run_example("finetune.py", text, "--steps", "4", "--tokens", "32", "--dropout", "0.05")
    losses = [float(line.split()[-1]) for line in printed.splitlines()]
    assert len(losses) == 4 and losses[-1] < losses[0] - 1


def test_each_head_learns_its_distance(monkeypatch, capsys):
    monkeypatch.syspath_prepend(ROOT / "examples")
    if SIMULATED:
        pytest.skip("it takes the best device, and 40 steps are too many for the simulator")
    importlib.import_module("relative_bias").main()
    assert capsys.readouterr().out.endswith("[1, 2, 5, 11]\n")
