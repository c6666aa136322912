"""Each way to install, from a copy of the checkout, and run from a folder outside it."""

import os
import re
import shutil
import site
import subprocess
import sys
import sysconfig
import venv
import zipfile
from pathlib import Path

import pytest
import torch
from support import ROOT
from test_build import SMOKE_TEST

from torch_fm_attn import _extension
from torch_fm_attn._extension import build as _build

# As in an isolated build, torch cannot be imported.
BACK_END = """
import sys
sys.modules["torch"] = None
from setuptools import build_meta
_, hook, folder = sys.argv  # setuptools overwrites it
assert not build_meta.get_requires_for_build_wheel()
getattr(build_meta, hook)(folder)
"""


def run(*command, cwd, **environment):
    inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    environment = inherited | {name: str(value) for name, value in environment.items()}
    result = subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def build(kind, source, folder):
    run(sys.executable, "-c", BACK_END, f"build_{kind}", folder / kind, cwd=source)
    (archive,) = (folder / kind).iterdir()
    return archive


def files_in(folder):
    paths = (path for path in folder.rglob("[!.]*") if path.is_file() and "__pycache__" not in path.parts)
    return {path.relative_to(folder).as_posix() for path in paths}


def assert_complete(folder, *built):
    """`folder` holds one package, with every source and nothing else."""
    assert [path.name for path in folder.iterdir() if path.suffix != ".dist-info"] == ["torch_fm_attn"]
    native = {f"mps_ops/{name}" for name in files_in(ROOT / "mps_ops")}
    assert files_in(folder / "torch_fm_attn") == {"py.typed", *files_in(ROOT / "torch_fm_attn"), *native, *built}


def install_with_extension(source, target):
    options = ("--no-build-isolation", "--no-deps", "--no-index", "--no-compile", "--target", target)
    run(sys.executable, "-m", "pip", "install", *options, source, cwd=target.parent)


@pytest.fixture
def source(tmp_path):
    ignored = shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__", "simulator")
    return shutil.copytree(ROOT, tmp_path / "source", ignore=ignored)


def test_a_wheel_made_from_the_sdist_without_torch_is_complete_and_runs(source, tmp_path):
    shutil.unpack_archive(build("sdist", source, tmp_path), tmp_path / "unpacked")
    (unpacked,) = (tmp_path / "unpacked").iterdir()
    left_over = unpacked / "build/lib/torch_fm_attn/mps_ops/host/since_removed.cpp"
    left_over.parent.mkdir(parents=True)
    left_over.touch()

    wheel = build("wheel", unpacked, tmp_path)
    assert wheel.name.endswith("-py3-none-any.whl")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path / "target")
    assert_complete(tmp_path / "target")
    ran = run(sys.executable, "-c", SMOKE_TEST, cwd=tmp_path, PYTHONPATH=tmp_path / "target", CXX="absent")
    assert ran.stdout == f"{_extension.library_path}\n"  # the cache is keyed by content


@pytest.mark.long
def test_an_install_without_isolation_holds_its_extension(source, tmp_path):
    target = tmp_path / "target"
    install_with_extension(source, target)
    assert_complete(target, _build.library_name())
    bare = {"PYTHONPATH": target, "FM_ATTN_CACHE": tmp_path / "empty", "CXX": "absent"}
    ran = run(sys.executable, "-c", SMOKE_TEST, cwd=tmp_path, **bare)
    assert ran.stdout == f"{target / 'torch_fm_attn' / _build.library_name()}\n"


def git_url(source, _):
    identity = ("-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false")
    for arguments in (["init"], ["add", "."], [*identity, "commit", "-m", "test"]):
        run("git", *arguments, cwd=source)
    return [f"git+{source.as_uri()}"]


ROUTES = {
    "wheel": lambda source, folder: [build("wheel", source, folder)],
    "sdist": lambda source, folder: [build("sdist", source, folder)],
    "git": git_url,
    "folder": lambda source, _: [source],
    "editable": lambda source, _: ["--editable", source],
}


@pytest.mark.long
@pytest.mark.parametrize("route", ROUTES)
def test_pip_installs_into_a_new_environment(source, tmp_path, route):
    """pip fetches setuptools for its isolated build. The environment borrows this one's torch."""
    environment = tmp_path / "environment"
    venv.create(environment, symlinks=True)
    python = environment / "bin" / "python"
    packages = Path(sysconfig.get_path("purelib", vars={"base": environment}))
    (packages / "borrowed.pth").write_text("\n".join(site.getsitepackages()))

    pip = (sys.executable, "-m", "pip", "--python", python, "install", "--verbose", "--no-cache-dir")
    installed = run(*pip, *ROUTES[route](source, tmp_path), cwd=tmp_path)
    assert not re.search(r"Collecting torch(?![_-]fm)", installed.stdout + installed.stderr)
    if route != "editable":
        shutil.rmtree(source)
    report = run(python, "-m", "torch_fm_attn", "check", "--device", "cpu", cwd=tmp_path)
    assert report.stdout.endswith("PASSED\n")
    (tmp_path / "main.py").write_text("import flash_attn as f, torch; f.flash_attn_func(*torch.ones(3, 1, 2, 1, 8))")
    summary = run(python, "-m", "torch_fm_attn", "run", "--provide", "flash_attn", "main.py", cwd=tmp_path).stderr
    assert "served 1 attention call" in summary
    if route != "editable":
        (packages / "borrowed.pth").unlink()
        assert_complete(packages)


@pytest.mark.long
@pytest.mark.skipif("FM_ATTN_OTHER_PYTHON" not in os.environ, reason="FM_ATTN_OTHER_PYTHON names no other PyTorch")
def test_a_move_to_another_torch_release_rebuilds_once(source, tmp_path):
    """Both the package and the cache hold a library for the release that was left."""
    target, cache, other = tmp_path / "target", tmp_path / "cache", os.environ["FM_ATTN_OTHER_PYTHON"]
    install_with_extension(source, target)
    shutil.rmtree(source)
    cache.mkdir()
    shutil.copy(_extension.library_path, cache)
    moved = {"cwd": tmp_path, "PYTHONPATH": target, "FM_ATTN_CACHE": cache}

    first = run(other, "-m", "torch_fm_attn", "check", "--device", "cpu", **moved)
    assert first.stdout.endswith("PASSED\n")
    assert re.search(r"compiling for torch (\S+);", first.stderr)[1] != torch.__version__
    assert Path(run(other, "-c", SMOKE_TEST, CXX="absent", **moved).stdout).parent == cache
    back = run(sys.executable, "-c", SMOKE_TEST, CXX="absent", **moved)
    assert Path(back.stdout).parent == target / "torch_fm_attn"
