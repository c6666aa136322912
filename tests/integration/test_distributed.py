"""DTensors and a sharded cache, on gloo ranks that talk over loopback."""

import os
import socket
import subprocess
import sys

import pytest
import torch
from support import ROOT

pytestmark = pytest.mark.skipif(
    not (torch.distributed.is_available() and torch.distributed.is_gloo_available()),
    reason="this PyTorch was built without torch.distributed or gloo",
)

EXAMPLE = ROOT / "examples" / "sharded_cache.py"
ENVIRONMENT = os.environ | {
    "PYTHONPATH": os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)])),
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
    "OMP_NUM_THREADS": "1",
}
TWO_RANK_CASES = [
    "the_rules_register_themselves",
    "each_option_follows_the_split",
    "options_may_arrive_sharded",
    "uneven_shards_are_right",
    "other_placements_are_redistributed",
    "the_drop_in_matches_stock",
    "a_layer_can_reshape_the_output",
    "gradients_may_be_off",
    "gradients_follow_the_split",
    "a_layer_trains",
    "parts_merge",
    "mistakes_raise_on_every_rank",
]


def run_cases(folder, ranks, cases, python=sys.executable):
    """A rank that fails closes its connections, which ends the others."""
    program = python, "-m", "support.sharded_cases"
    commands = [[*program, str(rank), str(ranks), folder / "store", *cases] for rank in range(ranks)]
    processes = [subprocess.Popen(command, env=ENVIRONMENT, cwd=ROOT / "tests") for command in commands]
    assert [process.wait() for process in processes] == [0] * ranks


def printed_by(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_dtensors_on_two_ranks(tmp_path):
    run_cases(tmp_path, 2, TWO_RANK_CASES)


@pytest.mark.long
def test_dtensors_on_four_ranks(tmp_path):
    run_cases(tmp_path, 4, ["two_mesh_axes", "uneven_shards_are_right"])


@pytest.mark.long
def test_dtensors_under_compile(tmp_path):
    run_cases(tmp_path, 2, ["compiled"])


@pytest.mark.long
@pytest.mark.skipif("FM_ATTN_OTHER_PYTHON" not in os.environ, reason="FM_ATTN_OTHER_PYTHON names no other PyTorch")
def test_dtensors_on_another_torch_release(tmp_path):
    run_cases(tmp_path, 2, TWO_RANK_CASES, os.environ["FM_ATTN_OTHER_PYTHON"])


@pytest.mark.long
def test_the_sharded_cache_agrees_with_float64():
    printed = printed_by(EXAMPLE, "--prompt", "1001", "--steps", "4")
    assert "hold [503, 502] of 1005" in printed and "agree with float64" in printed


@pytest.mark.long
def test_the_sharded_cache_under_torchrun_with_a_shard_still_empty():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ("-m", "torch.distributed.run", "--nproc-per-node=3", "--master-addr=127.0.0.1", f"--master-port={port}")
    printed = printed_by(*torchrun, EXAMPLE, "--prompt", "0", "--steps", "4")
    assert "hold [2, 1, 1] of 4" in printed and "agree with float64" in printed
