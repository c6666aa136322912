"""The Makefile, tools/ and the macOS branch of the build, on a stand-in for a Mac."""

import ast
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from apple_link.fake_mac import FakeMac
from apple_link.locations import CHECKOUT
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="a Mac needs no stand-in")

# Torch is imported first, because it too asks which system this is.
BUILD_AS_A_MAC = """
import runpy, sys, sysconfig, ninja, torch
sys.platform = "darwin"
for name in ("CFLAGS", "LDFLAGS", "LDSHARED", "CXX"):
    sysconfig.get_config_vars()[name] += " -arch x86_64"
print(runpy.run_path("torch_fm_attn/_extension/build.py")["build"]())
"""

NEWER_THAN_MAKE_3_81 = re.compile(
    r"""
      ^[^\t\#\n]*? (?: ::= | != | &: )
    | ^\ *(?: undefine\b | private\b | load\b | define\ +\S+\ *[:+?]?= )
    | ^[^\t\#\n]*:\ *private\b
    | \.(?: ONESHELL | RECIPEPREFIX | SHELLFLAGS | SHELLSTATUS | EXTRA_PREREQS | NOTINTERMEDIATE | WAIT )\b
    | \$[({] (?: file | guile | let | intcmp )\s
    """,
    re.MULTILINE | re.VERBOSE,
)


@pytest.fixture
def mac(tmp_path):
    return FakeMac(tmp_path)


def succeeds(result):
    assert result.returncode == 0, result.stdout + result.stderr


def requirements_in(name):
    text = (CHECKOUT / name).read_text()
    if name == "pyproject.toml":  # Python 3.10 has no tomllib, and the list is also a Python literal
        return map(Requirement, ast.literal_eval(re.search(r"(?ms)^dependencies = (.*?^\])", text)[1]))
    return map(Requirement, filter(None, (line.partition("#")[0].strip() for line in text.splitlines())))


def platform_of(system, release):
    return {"sys_platform": system, "platform_release": release}


def test_make_demo_gets_a_python_when_the_mac_has_only_3_9(mac):
    succeeds(mac.run("make", "demo"))
    assert mac.arguments("build/uv/bin/uv") == [["venv", "--seed", "--managed-python", "--python", "3.12", ".venv"]]
    assert mac.arguments(".venv/bin/pip")[0][-1] == "requirements/run.txt"
    assert mac.arguments(".venv/bin/python") == [["examples/decoder.py"]]


def test_make_demo_passes_over_an_intel_python(mac):
    mac.add_python("python3.13", (3, 13, 0), "x86_64")
    mac.add_python("python3.11", (3, 11, 0))
    succeeds(mac.run("make", "demo"))
    users = [name for name in ("python3", "python3.13", "python3.11") if ["-m", "venv", ".venv"] in mac.arguments(name)]
    assert users == ["python3.11"]


@pytest.mark.parametrize("source", ["requirements/run.txt", "pyproject.toml"])
@pytest.mark.parametrize(("release", "newest"), [("23.0.0", 14), ("23.6.0", 14), ("24.0.0", 16), ("25.2.0", 16)])
def test_macos_14_gets_a_torch_that_has_an_mps_device_there(source, release, newest):
    versions = SpecifierSet()
    for requirement in requirements_in(source):
        applies = not requirement.marker or requirement.marker.evaluate(platform_of("darwin", release))
        if requirement.name == "torch" and applies:
            versions &= requirement.specifier
    assert [minor for minor in range(9, 17) if f"2.{minor}.1" in versions] == list(range(11, newest + 1))


@pytest.mark.parametrize("source", ["requirements/run.txt", "pyproject.toml"])
def test_no_marker_compares_a_release_as_a_version(source):
    """An old pip raises on a Linux release such as this one, even if the rest of the marker is false."""
    (marker,) = (found.marker for found in requirements_in(source) if "platform_release" in str(found.marker))
    assert not marker.evaluate(platform_of("linux", "6.23.0-1-generic"))
    assert re.findall(r"(\S+) platform_release", str(marker)) == ["in"]


def test_make_test_runs_the_suite_once_without_the_simulator_or_werror(mac):
    succeeds(mac.run("make", "test"))
    (suite,) = mac.calls(".venv/bin/python")
    assert suite["arguments"][:2] == ["-m", "pytest"] and suite["arguments"][-2:] == ["-m", "not long"]
    assert suite["werror"] is None
    assert mac.calls(".venv/bin/clang-format")


def test_only_the_long_tests_on_linux_need_the_newest_torch(mac):
    def dry_run(target, path=os.environ["PATH"]):
        result = subprocess.run(["make", "-n", target], cwd=mac.checkout, env={"PATH": path}, capture_output=True)
        succeeds(result)
        return result.stdout.decode()

    assert "newest-torch" not in dry_run("test") + dry_run("test-long", str(mac.programs))
    assert re.search(r'newest-torch/bin:.* python -m pytest .* -m ".*not long"', dry_run("test-long"))


@pytest.mark.parametrize(
    ("spoil", "target", "message"),
    [
        (FakeMac.remove_command_line_tools, "demo", "xcode-select --install"),
        (lambda mac: mac.set_system("x86_64", "15.1"), "demo", "needs Apple silicon"),
        (lambda mac: mac.set_system("arm64", "13.6"), "demo", "need macOS 14"),
        (lambda mac: None, "PYTHON=python3", "must be Python 3.10 or later"),
        (lambda mac: None, "apple-link", "runs on Linux"),
    ],
    ids=["no tools", "Intel", "old macOS", "old Python named", "apple-link"],
)
def test_make_refuses_before_it_installs_anything(mac, spoil, target, message):
    spoil(mac)
    result = mac.run("make", target)
    assert result.returncode != 0 and message in result.stderr
    assert not (mac.checkout / ".venv").exists()


def test_the_build_is_for_arm64_alone_and_needs_no_ninja_on_path(mac):
    universal = dict.fromkeys(("ARCHFLAGS", "CFLAGS", "CXXFLAGS", "LDFLAGS"), "-arch arm64 -arch x86_64")
    result = mac.run(sys.executable, "-c", BUILD_AS_A_MAC, **universal)
    succeeds(result)
    assert Path(result.stdout.strip()).exists()

    *compiles, link = [" ".join(arguments) for arguments in mac.arguments("c++") if "-o" in arguments]
    for command in (*compiles, link):
        assert re.findall(r"-arch (\S+)", command) == ["arm64"] and "-mmacosx-version-min=14.0" in command
        assert not re.search(r"(?<!-Xpreprocessor) -fopenmp| -mavx", command), "Apple's clang refuses this flag"
    units = {re.search(r"-c (\S+)", command)[1]: command for command in compiles}
    assert set(units) == {"host.cpp", "cpu.cpp", "metal.mm"}
    assert "-Xpreprocessor -fopenmp" in units["cpu.cpp"]
    assert f"-L{Path(torch.__file__).resolve().parent / 'lib'} " in link and " -lomp " in link


def test_the_build_says_how_to_get_the_command_line_tools(mac):
    mac.remove_command_line_tools()
    assert "run `xcode-select --install`" in mac.run(sys.executable, "-c", BUILD_AS_A_MAC).stderr


def test_no_two_paths_differ_only_in_case():
    tops = ("mps_ops", "tests", "torch_fm_attn")
    paths = [str(path).lower() for top in tops for path in (CHECKOUT / top).rglob("*")]
    assert len(paths) == len(set(paths))


def test_the_makefile_keeps_to_make_3_81():
    assert NEWER_THAN_MAKE_3_81.findall((CHECKOUT / "Makefile").read_text()) == []


@pytest.mark.parametrize(
    "line", ["A != date", "A ::= 1", "a b &: c", ".ONESHELL:", "\t$(file >a,b)", "a: private B = 1"]
)
def test_newer_make_is_noticed(line):
    assert NEWER_THAN_MAKE_3_81.search(f"all:\n{line}\n")


@pytest.mark.parametrize(
    "script", [CHECKOUT / ".ci/run", *sorted(CHECKOUT.glob("tools/*"))], ids=lambda path: path.name
)
def test_a_script_needs_only_a_posix_shell(script):
    assert script.read_text().startswith("#!/bin/sh\n")
    succeeds(subprocess.run(["shellcheck", "--shell=sh", "--severity=warning", script], capture_output=True, text=True))
