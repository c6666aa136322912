"""Builds the stand-in frameworks, and Objective-C++ that runs against them."""

import functools
import importlib.metadata
import os
import platform
import re
import sys
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from . import toolchain
from .toolchain import SIMULATOR, ToolchainError

_STAND_IN_FOLDERS = ("runner", "frameworks", "device")
_HEADER_FOLDERS = (SIMULATOR / "apple_headers", SIMULATOR / "system_headers")
_QUOTED_INCLUDE = re.compile(r'^\s*#\s*(?:include|import)\s+"([^"]+)"', re.MULTILINE)
_CPU_FEATURES = {"avx2", "bmi2", "f16c", "fma"}  # of x86-64-v3, for which kernels are compiled
_HOT = ("-O3", "-flto", "-fvisibility=hidden")  # the check of one access passes through three files


@functools.cache
def stand_in() -> Path:
    """The library with Foundation, Metal, the MPS stream and the mps device."""
    _check_host()
    sources = [
        path
        for folder in _STAND_IN_FOLDERS
        for path in toolchain.files_under(SIMULATOR / folder)
        if path.suffix in {".cpp", ".mm"}
    ]
    return _library(sources, SIMULATOR, [])


def client(sources: Iterable[Path], include_root: Path, libraries: Iterable[Path] = ()) -> Path:
    """A library of code written for macOS, linked against the stand-in and `libraries`."""
    return _library(list(sources), include_root, [stand_in(), *libraries])


def _check_host() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        raise ToolchainError(
            f"The simulated mps device runs on x86-64 Linux only, not on {platform.machine()} {sys.platform}."
        )
    if absent := _CPU_FEATURES - set(Path("/proc/cpuinfo").read_text().split()):
        raise ToolchainError(f"The simulated mps device needs a CPU with {', '.join(sorted(absent))}.")
    toolchain.check_tools()


@functools.cache
def _torch() -> tuple[Path, str]:
    """PyTorch's folder and version, found without importing it."""
    distribution = importlib.metadata.distribution("torch")
    return Path(distribution.locate_file("torch")), distribution.version


@functools.cache
def _objc_runtime() -> Path:
    """GCC's folder for its Objective-C runtime."""
    if not Path("/usr/include/Block.h").exists():
        raise toolchain.missing("the blocks runtime", "libblocksruntime-dev")
    installed = sorted(Path("/usr/lib/gcc/x86_64-linux-gnu").glob("*/libobjc.so"))
    if not installed:
        raise toolchain.missing("GCC's Objective-C runtime", "libobjc-12-dev, or the one for your version of GCC")
    return installed[-1].parent


def _library(sources: list[Path], include_root: Path, libraries: list[Path]) -> Path:
    largest_first = sorted(sources, key=lambda source: -source.stat().st_size)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        objects = sorted(pool.map(lambda source: _object(source, include_root), largest_first))

    torch_libraries = _torch()[0] / "lib"
    arguments = [
        *("-shared", "-fuse-ld=lld", "-Wl,-z,defs", *objects, *libraries),
        *(f"-L{torch_libraries}", f"-Wl,-rpath,{torch_libraries}", "-ltorch_cpu", "-lc10"),
        *(f"-L{_objc_runtime()}", "-lobjc", "-lBlocksRuntime"),
    ]
    return toolchain.cached(
        "libraries",
        ".so",
        map(str, arguments),
        lambda output: toolchain.run([toolchain.tool("clang++-19"), *arguments, "-o", output]),
    )


def _object(source: Path, include_root: Path) -> Path:
    torch, torch_version = _torch()
    flags = [
        *("-std=c++20", "-Wall", "-Wextra", "-Werror", "-fPIC", "-fblocks", f"-I{include_root}"),
        *(_HOT if source.is_relative_to(SIMULATOR / "runner") else ["-O0"]),  # elsewhere compile time matters more
        *(f"-isystem{folder}" for folder in (*_HEADER_FOLDERS, torch / "include")),
        f"-idirafter{_objc_runtime() / 'include'}",
    ]
    if source.suffix == ".mm":
        # __bridge means nothing without ARC, but clang accepts it only where the runtime could have ARC.
        flags += ["-fobjc-runtime=gcc", "-fno-objc-exceptions", "-D__bridge="]

    headers = [header for folder in _HEADER_FOLDERS for header in toolchain.files_under(folder)]
    return toolchain.cached(
        "objects",
        ".o",
        [torch_version, *flags, *headers, *_with_included_files(source, include_root)],
        lambda output: toolchain.run([toolchain.tool("clang++-19"), *flags, "-c", source, "-o", output]),
    )


def _with_included_files(source: Path, include_root: Path) -> list[Path]:
    files = [source]
    for file in files:
        for name in _QUOTED_INCLUDE.findall(file.read_text()):
            candidates = {(folder / name).resolve() for folder in (file.parent, include_root)}
            files += sorted(path for path in candidates if path.is_file() and path not in files)
    return files
