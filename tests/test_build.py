"""The two routes to a built extension: `setup.py`, and the first import."""

import os
import shutil
import subprocess
import sys

import pytest
from support import ROOT

from torch_fm_attn import _build

SMOKE_TEST = """
import torch, torch_fm_attn
ones = torch.ones(1, 1, 1, 32)
assert torch.equal(torch_fm_attn.attention(ones, ones, ones), ones)
print(torch_fm_attn._native.library_path)
"""


def python(*arguments, cwd, **environment):
    environment = os.environ | {name: str(value) for name, value in environment.items()}
    return subprocess.run([sys.executable, *arguments], cwd=cwd, env=environment, capture_output=True, text=True)


def test_an_install_holds_one_package_with_its_extension_built(tmp_path):
    source, target = tmp_path / "source", tmp_path / "target"
    shutil.copytree(ROOT, source, ignore=shutil.ignore_patterns(".*", "build", "tests", "*.egg-info"))
    pip = ("-m", "pip", "install", "--no-build-isolation", "--no-deps", "--no-index", "--target", target, source)
    installed = python(*pip, cwd=tmp_path)
    assert installed.returncode == 0, installed.stderr
    assert [path.name for path in target.iterdir() if path.suffix != ".dist-info"] == ["torch_fm_attn"]

    ran = python("-c", SMOKE_TEST, cwd=tmp_path, PYTHONPATH=target, FM_ATTN_CACHE=tmp_path / "empty", CXX="absent")
    assert ran.stdout.strip() == str(target / "torch_fm_attn" / _build.library_name()), ran.stderr


@pytest.mark.parametrize(
    ("compiler", "message"),
    [
        ("absent", "needs a C++ compiler, and found no `absent`"),
        ("false", "needs a C++ compiler, and `false` fails"),
        ("c++ -include absent.h", "could not compile"),
    ],
)
def test_a_build_that_cannot_work_says_why(tmp_path, compiler, message):
    ran = python("-c", SMOKE_TEST, cwd=ROOT, FM_ATTN_CACHE=tmp_path, CXX=compiler)
    assert f"ImportError: torch_fm_attn {message}" in ran.stderr
