"""The first import's build. A stand-in compiler takes the place of the real one, which needs half a minute."""

import runpy
import shutil
import subprocess
import sys
import time

import pytest
import torch
from support import ROOT

from torch_fm_attn import _extension
from torch_fm_attn._extension import build as _build

SMOKE_TEST = """
import sys, torch, torch_fm_attn
ones = torch.ones(1, 1, 1, 32)
assert torch.equal(torch_fm_attn.attention(ones, ones, ones), ones)
assert "torch.distributed.tensor" not in sys.modules, "it is slow to import, and some builds lack it"
print(torch_fm_attn._extension.library_path)
"""

# It waits while `hold` exists. Its objects hold its own name, and what it links is a copy of the real library.
STAND_IN = """#!/bin/sh
[ "$1" = --version ] && exit
for output; do :; done
echo "$output" >> "$0.started"
while [ -e "$0.hold" ]; do sleep 0.05; done
if [ "$output" = extension.so ]; then cp "{library}" "$output"; else echo "$0" > "$output"; fi
status=$?
[ "$output" = extension.so ] || echo "$output:" $(cut -d '"' -f 2 "${{output%.o}}") > "$output.d"
echo "$output" >> "$0.ended"
exit $status
"""


class Compiler:
    def __init__(self, path):
        self.path, self.hold = path, path.with_suffix(".hold")
        path.write_text(STAND_IN.format(library=_extension.library_path))
        path.chmod(0o755)

    def outputs(self, event="started"):
        log = self.path.with_suffix(f".{event}")
        return log.read_text().split() if log.exists() else []


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.02)


def start_import():
    command = [sys.executable, "-c", SMOKE_TEST]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FM_ATTN_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture
def compiler(tmp_path, monkeypatch, cache):
    compiler = Compiler(tmp_path / "compiler")
    monkeypatch.setenv("CXX", str(compiler.path))
    monkeypatch.setenv("MAX_JOBS", "1")
    yield compiler
    compiler.hold.unlink(missing_ok=True)


def test_two_imports_at_once_share_one_build(compiler, cache):
    compiler.hold.touch()
    first = start_import()
    wait_until(compiler.outputs)
    second = start_import()
    assert "waiting for another process" in next(line for line in second.stderr if line.startswith("torch_fm_attn"))
    compiler.hold.unlink()

    (first_out, first_said), (second_out, second_said) = first.communicate(), second.communicate()
    assert first_out == second_out == f"{cache / _build.library_name()}\n", first_said + second_said
    assert "compiling for torch" in first_said
    assert compiler.outputs().count("extension.so") == 1
    assert len(compiler.outputs()) == len(set(compiler.outputs()))


def test_a_killed_build_neither_blocks_nor_spoils_the_next(compiler, cache, tmp_path, monkeypatch):
    compiler.hold.touch()
    with start_import() as killed:
        wait_until(compiler.outputs)
        killed.kill()

    successor = Compiler(tmp_path / "successor")
    monkeypatch.setenv("CXX", str(successor.path))
    assert _build.build().read_bytes() == _extension.library_path.read_bytes()

    assert not compiler.outputs("ended"), "the killed build's compiler should still be at work"
    compiler.hold.unlink()
    wait_until(lambda: compiler.outputs("ended"))
    assert {path.read_text() for path in cache.rglob("*.o")} == {f"{successor.path}\n"}


def test_each_torch_release_gets_one_build(compiler, monkeypatch):
    def build_for(version):
        monkeypatch.setattr(torch, "__version__", version)
        return _build.build()

    before = build_for("2.98.0")
    steps = len(compiler.outputs())
    assert build_for("2.99.0a0+git1234") != before
    assert build_for("2.98.0") == before
    assert len(compiler.outputs()) == 2 * steps > 0


def test_two_builds_of_one_torch_release_do_not_share_a_library(tmp_path, monkeypatch):
    before = _build.library_name()
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib" / "libtorch_cpu.so").write_text("another packager's")
    monkeypatch.setattr(_build, "_TORCH", tmp_path)
    assert _build.library_name() != before


def test_an_edit_compiles_only_what_changed_and_hidden_files_do_not_count(compiler, tmp_path, monkeypatch):
    monkeypatch.setattr(_build, "SOURCES", shutil.copytree(_build.SOURCES, tmp_path / "sources"))
    before, steps = _build.build(), len(compiler.outputs())
    (_build.SOURCES / "host" / "._plan.cpp").write_bytes(b"\xff")
    assert _build.build() == before
    (_build.SOURCES / "host" / "plan.cpp").write_text("// edited")
    assert _build.build() != before
    assert compiler.outputs()[steps:] == ["host.cpp.o", "extension.so"]


def test_the_compiler_may_be_named_by_a_relative_path(compiler, monkeypatch):
    monkeypatch.chdir(compiler.path.parent)
    monkeypatch.setenv("CXX", "./compiler")
    assert _build.build().exists()


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("absent", r"needs a C\+\+ compiler, and found no `absent`: (install g\+\+|run `xcode-select --install`)"),
        ("false", r"needs a C\+\+ compiler, and `false` fails: (install g\+\+|run `xcode-select --install`)"),
        ("c++ -include absent.h", r"(?s)could not compile.*absent\.h'?:? (No such file|file not found)"),
    ],
    ids=["absent", "broken", "compile error"],
)
def test_a_build_that_cannot_work_says_why(cache, monkeypatch, command, message):
    monkeypatch.setenv("CXX", command)
    with pytest.raises(ImportError, match=message):
        _build.build()


def test_an_old_torch_is_refused_before_any_compiling(compiler, monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    with pytest.raises(ImportError, match=r"needs torch 2\.11 or later, and found 2\.9\.1"):
        _build.build()
    assert not compiler.outputs()


def test_windows_is_refused_by_name():
    with pytest.raises(ImportError, match="runs on macOS and Linux, not on win32"):
        _build.recipe("win32")


def test_a_cache_that_cannot_be_written_names_the_variable(cache):
    cache.touch()
    with pytest.raises(ImportError, match=r"cannot write to its cache .* set FM_ATTN_CACHE"):
        _build.build()


def test_a_damaged_library_is_named_for_deletion(cache):
    cache.mkdir()
    (cache / _build.library_name()).write_text("damaged")
    with pytest.raises(ImportError, match=f"could not load its extension .*: delete {cache / _build.library_name()}"):
        runpy.run_path(_extension.__file__, run_name="torch_fm_attn._extension.load_again")
