"""`python -m torch_fm_attn check`."""

import json
import subprocess
import sys

import pytest
import torch
from support import ROOT, SIMULATED

import torch_fm_attn as fa
from torch_fm_attn import __main__ as command_line
from torch_fm_attn._selftest import cases as _check_cases
from torch_fm_attn._selftest import check as _check


@pytest.mark.long
def test_check_passes_and_times_only_real_devices(device):
    command = [sys.executable, "-m", "torch_fm_attn", "check", "--device", device, "--json"]
    report = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    simulated = device == "mps" and SIMULATED
    assert (report["passed"], report["simulated"], report["torch"]) == (True, simulated, torch.__version__)
    cases = _check.CASES + _check.GRADIENT_CASES
    assert [0 < outcome["error"] <= outcome["bound"] for outcome in report["outcomes"]] == [True] * 3 * len(cases)
    assert len(report["timings"]) == (0 if simulated else 2)


def test_a_report_has_times_unless_the_device_is_simulated(device, monkeypatch):
    """test_bounds.py runs every case on a GPU."""
    if device != "cpu":
        monkeypatch.setattr(_check, "CASES", tuple(case for case in _check.CASES if case.name == "split prefill"))
        monkeypatch.setattr(_check, "GRADIENT_CASES", ())
    monkeypatch.setattr(_check, "_TIMED_CALLS", {"short": (1, 8)})
    report, simulated = _check.check(device), device == "mps" and SIMULATED
    assert (report.passed, report.simulated, len(report.timings)) == (True, simulated, 0 if simulated else 1)
    assert ("SIMULATED" in str(report)) == simulated


def refuse(*inputs, **options):
    raise RuntimeError("the compiler's message")


@pytest.mark.parametrize(
    ("run", "message"),
    [
        (lambda q, k, v, causal: fa.attention(q, k, v), "but the bound is"),
        (lambda q, k, v, causal: fa.attention(q, k, v, causal=causal) * torch.nan, "the output holds nan"),
        (lambda q, k, v, causal: fa.attention(q, 2 * k - k.detach(), v, causal=causal), "in the gradient of k is"),
        (refuse, "the compiler's message"),
    ],
)
def test_a_failure_is_named_and_the_other_cases_still_run(monkeypatch, capsys, run, message):
    good = _check.CASES[0]
    monkeypatch.setattr(_check, "CASES", (_check_cases.Case("planted", run, (2, 1, 32), 4, 9, trains=True), good))
    monkeypatch.setattr(_check, "GRADIENT_CASES", ())
    monkeypatch.setattr(sys, "argv", ["torch_fm_attn", "check", "--device", "cpu"])
    with pytest.raises(SystemExit, match="1"):
        command_line.main()
    printed = capsys.readouterr()
    rows = {line.split()[0]: line.count("FAILED") for line in printed.out.splitlines()[5:7]}
    assert rows == {"planted": 3, good.name: 0}
    assert message in printed.out
    assert "[######" in printed.err


def test_a_failure_while_timing_keeps_the_report(monkeypatch):
    monkeypatch.setattr(_check, "CASES", _check.CASES[:1])
    monkeypatch.setattr(_check, "GRADIENT_CASES", ())
    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", refuse)
    monkeypatch.setattr(_check, "_TIMED_CALLS", {"short": (1, 8)})
    report = _check.check("cpu")
    assert (report.passed, len(report.outcomes)) == (False, 3)
    assert "timing beside stock SDPA: the compiler's message" in str(report)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine with no NVIDIA GPU")
def test_an_absent_device_is_refused(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["torch_fm_attn", "check", "--device", "cuda"])
    with pytest.raises(SystemExit, match="2"):
        command_line.main()
    assert "finds no cuda device" in capsys.readouterr().err
