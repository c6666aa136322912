"""The benchmarks run, and check what they time. No test depends on a time."""

import json
import subprocess
import sys

import pytest
import torch
from support import ROOT, SIMULATED

from benchmarks import patterns, peers
from benchmarks.alu_model import modeled_copy, shares
from benchmarks.families import ModelShape
from benchmarks.groups import DENSE, Group
from benchmarks.limits import has_peak, peak_bytes
from benchmarks.race import ACTIVATED, OURS, measure, race
from benchmarks.results import Figure
from benchmarks.storage import Latent, Paged, Ring, Rows
from torch_fm_attn._tuner import workload as _workload
from torch_fm_attn._tuner.workload import Workload

HEADS = (4, 2, 64)


@pytest.fixture(autouse=True)
def _few_inputs(monkeypatch):
    monkeypatch.setattr(_workload, "_MAX_INPUT_SETS", 2)


@pytest.mark.parametrize(
    ("workload", "peer"),
    [
        (Workload(HEADS, torch.float32, 48, 4), ACTIVATED),
        (Workload(HEADS, torch.float32, 48, 48, trains=True), ACTIVATED),
        (patterns.Patterned(HEADS, torch.float32, 48, 48, 2, pattern=patterns.left_padding(9)), ACTIVATED),
        (ModelShape(HEADS, torch.float32, 48, 20, model="cross-attention", causal=False, value_dim=32), ACTIVATED),
        (ModelShape(HEADS, torch.float32, 48, 48, trains=True, model="an encoder", causal=False), ACTIVATED),
        *((kind(HEADS, torch.float16, 48, batch=2), DENSE) for kind in (Paged, Ring, Rows)),
        (Latent((4, 1, 576), torch.float16, 48), DENSE),
        *((Workload(HEADS, torch.float16, 48, batch=2, storage=storage), DENSE) for storage in ("int8", "int4")),
    ],
    ids=str,
)
def test_each_kind_of_workload_passes_its_check_on_every_side(workload, peer):
    assert {OURS, peer} <= measure(workload, "cpu").keys()


def test_a_wrong_result_is_not_timed(monkeypatch):
    monkeypatch.setattr(Workload, "ours", lambda workload, device: lambda q, k, v: q)
    with pytest.raises(AssertionError, match="ours gives a wrong result"):
        next(race(Group("Decode", [Workload(HEADS, torch.float32, 48)]), "cpu", quick=False))


def fail_with(message):
    raise RuntimeError(message)


OUT_OF_MEMORY = {
    "cpu": lambda: torch.empty(1 << 60, dtype=torch.uint8),
    "mps": lambda: fail_with("MPS backend out of memory (MPS allocated: 17.00 GiB, other allocations: 1.00 GiB"),
    "mps, in one buffer": lambda: fail_with("Invalid buffer size: 64.00 GiB"),
}


@pytest.mark.parametrize("fail", OUT_OF_MEMORY.values(), ids=OUT_OF_MEMORY)
def test_a_peer_that_runs_out_of_memory_is_not_dropped(monkeypatch, fail):
    monkeypatch.setattr(peers, "plain_sdpa", lambda *inputs, **options: fail())
    with pytest.raises(RuntimeError, match=r"memory|buffer size"):
        measure(Workload(HEADS, torch.float32, 48), "cpu")


def test_a_peer_that_refuses_is_dropped(monkeypatch):
    monkeypatch.setattr(peers, "plain_sdpa", lambda *inputs, **options: fail_with("No available kernel"))
    assert list(measure(Workload(HEADS, torch.float32, 48), "cpu")) == [OURS]


def test_the_peak_is_that_of_the_call_alone(device):
    if not has_peak(device):
        pytest.skip("PyTorch keeps a peak for mps from 2.13 on")
    torch.empty(4 << 20, dtype=torch.uint8, device=device)
    held = torch.empty(1 << 19, dtype=torch.uint8, device=device)
    assert peak_bytes(device, lambda: held.new_empty(1 << 19).numel()) == 1 << 19


def test_a_missed_target_is_marked():
    figures = Figure("ratio", 0.89, at_least=0.9), Figure("ratio", 0.9, at_least=0.9), Figure("spills", 4, at_most=0)
    assert ["NOT MET" in str(figure) for figure in figures] == [True, False, True]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the model may run here")
def test_the_alu_model_names_the_gpu_that_it_needs():
    run = subprocess.run([sys.executable, "-m", "benchmarks.alu_model"], cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, "needs an H100" in run.stderr) == (2, True)


def test_the_alu_models_changes_still_apply(tmp_path):
    modeled_copy.write_to(tmp_path)
    assert (tmp_path / "mps_ops/cuda/cuda_gpu.cpp").read_text().count("padded_bytes(") == 3


@pytest.mark.parametrize(("share", "status"), [(77.0, 0), (76.9, 1)])
def test_the_alu_model_fails_on_a_miss(monkeypatch, capsys, share, status):
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "no GPU")
    monkeypatch.setattr(shares, "peak_rate", lambda: 1.0)
    monkeypatch.setattr(shares, "share_of", lambda *case: share)
    assert shares.main() == status
    assert capsys.readouterr().out.count("target >=") == len(shares.TARGETS)


@pytest.mark.mps
@pytest.mark.skipif(not SIMULATED, reason="needs the simulator: use tests/simulate")
@pytest.mark.long
def test_the_simulator_counts_apples_work_within_its_targets_and_times_nothing(monkeypatch):
    monkeypatch.delenv("FM_ATTN_CHECK_KERNELS")  # as users run it
    command = [sys.executable, "-m", "benchmarks", "--json"]
    report = json.loads(subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, check=True).stdout)
    rows = [row for section in report["sections"] for row in section["rows"]]
    bounded = [figure for row in rows for figure in row["figures"] if figure["at_most"]]
    assert len(bounded) > 20
    assert all(0 < figure["value"] <= figure["at_most"] for figure in bounded)
    assert not any(row["microseconds"] for row in rows)
