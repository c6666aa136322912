"""The tuner, on small workloads and with a made-up clock, since no test may depend on a time."""

import contextlib
import itertools
import json
import subprocess
import sys
from dataclasses import replace

import pytest
import torch
from support import ROOT, SIMULATED

from torch_fm_attn import __main__ as command_line
from torch_fm_attn import attention, explain
from torch_fm_attn._extension import profile as _profile
from torch_fm_attn._extension.tuning import tuned
from torch_fm_attn._tuner import search as _tune_search
from torch_fm_attn._tuner import tune as _tune
from torch_fm_attn._tuner import workload as _workload
from torch_fm_attn._tuner.workload import Workload

SMALL = Workload((4, 1, 64), torch.float16, 48)
simulated = pytest.mark.skipif(not SIMULATED, reason="needs the simulator: use tests/simulate")


@pytest.fixture(autouse=True)
def _small_and_private(tmp_path, monkeypatch):
    monkeypatch.setenv("FM_ATTN_PROFILES", str(tmp_path))
    monkeypatch.setattr(_workload, "_MAX_INPUT_SETS", 1)
    yield
    for device in _profile.DEVICES:
        _profile.use(device, None)


def made_up(time_of_last_call):
    def microseconds(device, sides, rounds=9, contexts=None):
        times = {}
        for name, calls in sides.items():
            with (contexts or {}).get(name, contextlib.nullcontext)():
                calls[0]()
                times[name] = time_of_last_call()
        return times

    return microseconds


def tune_decode(monkeypatch, spoils=lambda launch: False):
    """The fewer threads, the faster. Gives the SIMD-groups that were chosen, and the gain."""
    clock = {}

    def ours(workload, device):
        def attend(*inputs):
            clock["launch"] = explain(*inputs).launches[0]
            return attention(*inputs) + spoils(clock["launch"])

        return attend

    monkeypatch.setattr(Workload, "ours", ours)
    monkeypatch.setattr(_tune_search, "microseconds", made_up(lambda: clock["launch"].threads))
    monkeypatch.setattr(_tune_search, "_TILE_FIELDS", ("simdgroups",))
    monkeypatch.setattr(_tune, "trials", lambda device: [_tune.Trial("decode", "decode", [SMALL])])
    profile, (gain,) = _tune.tune("mps", keeps="decode".__eq__)
    _profile.use("mps", profile)
    return SMALL.plan(*SMALL.input_sets("mps")[0]).launches[0].threads // 32, gain.default_us / gain.tuned_us


@pytest.mark.mps
@simulated
def test_the_search_walks_to_the_fastest_tiling_that_the_kernel_allows(monkeypatch):
    assert tune_decode(monkeypatch) == (2, pytest.approx(2))


@pytest.mark.mps
@simulated
def test_a_candidate_with_a_wrong_result_is_never_chosen(monkeypatch):
    assert tune_decode(monkeypatch, spoils=lambda launch: launch.threads == 64) == (4, pytest.approx(1))


@pytest.mark.mps
@simulated
def test_one_lucky_timing_changes_nothing(monkeypatch):
    times = itertools.chain([7.0, 5.0], itertools.repeat(7.0))
    monkeypatch.setattr(_tune_search, "microseconds", made_up(lambda: next(times)))
    monkeypatch.setattr(_tune_search, "_TILE_FIELDS", ("simdgroups",))
    monkeypatch.setattr(_tune, "trials", lambda device: [_tune.Trial("decode", "decode", [SMALL])])
    assert _tune.tune("mps", keeps="decode".__eq__)[0] == _profile.built_in("mps")


@pytest.mark.mps
@simulated
def test_each_trial_on_a_mac_has_a_rule_of_its_own():
    defaults, rules = _profile.built_in("mps"), []
    for trial in (trial for trial in _tune.trials("mps") if trial.kernel not in ("threshold", "lowering")):
        workload = trial.workloads[0]
        heads, kv_heads, dim = workload.heads
        shapes = [(heads, workload.tokens), (kv_heads, workload.keys), (kv_heads, workload.keys)]
        q, k, v = (torch.empty(workload.batch, *shape, dim, dtype=workload.dtype, device="mps") for shape in shapes)
        with tuned(decode_rows=64 if trial.kernel == "decode" else 0):
            rules.append(_tune.rule_followed(workload.plan(*workload.stored((q, k, v))), trial.kernel, defaults))
    assert len(set(rules)) == len(rules) > 10


@pytest.mark.mps
@simulated
@pytest.mark.parametrize("kernel", ["prefill", "backward_dkv", "threshold"])
def test_each_kind_of_trial_runs(monkeypatch, kernel):
    workload = (
        replace(SMALL, storage="int8")
        if kernel == "threshold"
        else replace(SMALL, keys=9, tokens=9, trains=kernel != "prefill")
    )
    monkeypatch.setattr(_tune_search, "microseconds", made_up(lambda: 7.0))
    monkeypatch.setattr(_tune_search, "_TILE_FIELDS", ())
    monkeypatch.setattr(_tune, "trials", lambda device: [_tune.Trial(kernel, "trial", [workload])])
    profile, (gain,) = _tune.tune("mps", keeps="trial".__eq__)
    assert (profile, gain.default_us, gain.tuned_us) == (_profile.built_in("mps"), pytest.approx(7), pytest.approx(7))


@pytest.mark.mps
@simulated
def test_a_simulated_gpu_is_not_tuned():
    run = subprocess.run([sys.executable, "-m", "torch_fm_attn", "tune"], cwd=ROOT, capture_output=True, text=True)
    assert (run.returncode, "simulated" in run.stderr, _profile.path_for("mps").exists()) == (1, True, False)


def test_the_command_finds_where_stock_wins_and_saves_that(monkeypatch, capsys):
    def clock(device, sides, rounds):
        q = sides["ours"][0].args[0]
        return {"ours": 2.0, "stock": 1.0 if q.dtype == torch.bfloat16 and q.shape[2] >= 128 else 3.0}

    monkeypatch.setattr(_tune, "microseconds", clock)
    monkeypatch.setattr(_tune, "_SHAPES", ((2, 1, 64),))
    monkeypatch.setattr(sys, "argv", ["torch_fm_attn", "tune", "--device", "cpu"])
    command_line.main()
    printed, progress = capsys.readouterr()
    assert "bfloat16, head size 64: from 128 tokens on" in printed
    assert "[####" in progress
    saved = json.loads(_profile.path_for("cpu").read_text())
    assert saved["format"] == 2
    assert [win["from_tokens"] for win in saved["stock_wins"]] == [None, None, 128, 128, None, None]


def test_stock_wins_nothing_where_it_runs_out_of_memory(monkeypatch):
    def out_of_memory(*inputs):
        raise RuntimeError("MPS backend out of memory")

    monkeypatch.setattr(_tune, "plain_sdpa", out_of_memory)
    monkeypatch.setattr(_tune, "_SHAPES", ((2, 1, 64),))
    assert [win.from_tokens for win in _tune.tune("cpu")[0].stock_wins] == [None] * 6


@pytest.mark.parametrize(
    ("folder", "cause"),
    [
        ("file", "Not a directory"),
        ("file/below", "Not a directory"),
        ("dangling", "No such file"),
        ("taken", "Is a directory"),
        ("n" * 300, "File name too long"),
    ],
    ids=lambda text: text[:20],
)
def test_the_command_refuses_at_once_where_it_could_not_save(tmp_path, monkeypatch, folder, cause):
    (tmp_path / "file").touch()
    (tmp_path / "dangling").symlink_to("absent")
    (tmp_path / "taken" / "profile-cpu.json").mkdir(parents=True)
    monkeypatch.setenv("FM_ATTN_PROFILES", str(tmp_path / folder))
    monkeypatch.setattr(command_line, "tune", lambda device: pytest.fail("it began to tune"))
    monkeypatch.setattr(sys, "argv", ["torch_fm_attn", "tune", "--device", "cpu"])
    with pytest.raises(SystemExit, match=rf"cannot be saved as .*profile-cpu.json \({cause}.*set FM_ATTN_PROFILES"):
        command_line.main()


def test_an_interrupted_command_leaves_the_saved_profile_alone(tmp_path, monkeypatch):
    def interrupted(device):
        raise KeyboardInterrupt

    path = _profile.path_for("cpu")
    path.write_text("the old one")
    monkeypatch.setattr(command_line, "tune", interrupted)
    monkeypatch.setattr(sys, "argv", ["torch_fm_attn", "tune", "--device", "cpu"])
    with pytest.raises(KeyboardInterrupt):
        command_line.main()
    assert (list(tmp_path.iterdir()), path.read_text()) == ([path], "the old one")
