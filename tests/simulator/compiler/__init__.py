"""Compiles a Metal source into a shared library for the runner, rejecting what Apple's compiler would.

The steps: preprocess; check the translated text against `rules`; lower it to LLVM IR; `instrument` that; generate
x86-64 code.

A `version` is a value of `__METAL_VERSION__`: 310 or 400. Metal 4.0 adds C++17 and the headers in include_4_0/.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from .. import toolchain
from . import instrument, rules
from .source import CompileError, Source
from .translate import translate, without_unroll_pragmas

_HERE = Path(__file__).parent
_MAX_ERRORS = 8

_LANGUAGE = ["-x", "c++", "-nostdinc", "-undef", "-fno-color-diagnostics"]
_STANDARDS = {310: "-std=c++14", 400: "-std=c++17"}
_TARGET = ["-O1", "-fPIC", "-march=x86-64-v3"]
_PREPROCESS = [
    *("-E", "-isystem", _HERE / "include", "-isystem", toolchain.SIMULATOR),
    *("-include", "prelude.h", "-D__METAL__=1", "-D__HAVE_BFLOAT__=1"),
]
_METAL_AS_CXX = [
    # SYCL's address spaces are distinct types that all lower to ordinary memory.
    *("-Xclang", "-fsycl-is-device"),
    *("-Xclang", "-aux-triple", "-Xclang", "x86_64-linux-gnu"),  # without a host, clang crashes on mangling bfloat
    "-Dthread=",
    "-Ddevice=__attribute__((opencl_global))",
    "-Dthreadgroup=__attribute__((opencl_local))",
    "-Dconstant=const __attribute__((opencl_private))",
    *("-Xclang", "-cl-single-precision-constant"),
    *("-fno-exceptions", "-fno-rtti", "-fdeclspec", "-march=x86-64-v3", f"-ferror-limit={_MAX_ERRORS}"),
    "-Wno-everything",
    *(
        f"-Werror={name}"
        for name in (
            *("c++17-extensions", "c++20-extensions", "c++23-extensions", "c++26-extensions", "c99-designator"),
            *("c++11-narrowing", "vla", "zero-length-array", "return-type", "invalid-constexpr", "array-bounds"),
            "address-of-temporary",
        )
    ),
]
_LOWER = [
    *("-S", "-emit-llvm", "-o", "-"),
    *("-fvisibility=hidden", "-fno-strict-aliasing", "-fno-math-errno", "-fexcess-precision=16"),
    "-ftrivial-auto-var-init=pattern",  # an uninitialized float reads as NaN
]
_LINK = [
    *("-shared", "-nostdlib", "-fuse-ld=lld", "-Wl,-z,defs,-z,norelro", f"-Wl,-T,{_HERE / 'library.ld'}"),
]


def compile_library(text: str, version: int = 310, macros: Sequence[str] = ()) -> Path:
    """The library for this source, from the cache if it is there. Raises CompileError for an illegal source."""
    files = [*toolchain.files_under(_HERE), toolchain.SIMULATOR / "runner" / "kernel_abi.h"]
    return toolchain.cached(
        "kernels",
        ".so",
        [text, str(version), *macros, *files],
        lambda output: _compile(translated(text, version, macros), version, output),
    )


def check_source(text: str, version: int = 310) -> None:
    """Raises CompileError for an illegal source. Generating no code, it takes a quarter of `compile_library`'s time."""
    with tempfile.TemporaryDirectory() as folder:
        _check(translated(text, version), version, Path(folder) / "kernel.cpp")


def main() -> None:
    """For the stand-in Metal framework: reads a source, then prints its library's path or fails with the errors.

    The arguments are the version and any macros to define.
    """
    version, *macros = sys.argv[1:]
    try:
        print(compile_library(sys.stdin.buffer.read().decode(errors="replace"), int(version), macros), end="")
    except (CompileError, toolchain.ToolchainError) as error:
        sys.exit(str(error))


def translated(text: str, version: int = 310, macros: Sequence[str] = ()) -> Source:
    if foreign := re.search(r"[^\x00-\x7f]", text):
        line = text.count("\n", 0, foreign.start()) + 1
        raise CompileError(f"program_source:{line}: error: the source must be ASCII, but has {foreign[0]!a}")
    return translate(
        Source(_preprocessed(f'#line 1 "program_source"\n{text}', version, *(f"-D{name}" for name in macros)))
    )


def _preprocessed(text: str, version: int, *flags: str) -> str:
    headers = ["-isystem", _HERE / "include_4_0"] if version >= 400 else []
    return _clang(version, [*_PREPROCESS, *headers, f"-D__METAL_VERSION__={version}", *flags], text)


def _compile(source: Source, version: int, output: Path) -> None:
    _check(source, version, output.with_suffix(".cpp"))
    module = _clang(
        version, [*_METAL_AS_CXX, *_TARGET, *_LOWER, *instrument.CLANG_FLAGS], without_unroll_pragmas(source)
    )
    module = instrument.instrument(_pipe("opt-19", ["-S", "-disable-verify", f"-passes={instrument.PASSES}"], module))
    _pipe("clang++-19", ["-x", "ir", "-w", *_TARGET, *_LINK, "-o", output, "-", "-lm", "-lc"], module)


def _clang(version: int, flags: list[str | Path], text: str) -> str:
    return _pipe("clang++-19", [*_LANGUAGE, _STANDARDS[version], *flags, "-"], text)


def _pipe(tool: str, arguments: list[str | Path], text: str) -> str:
    result = subprocess.run([toolchain.tool(tool), *arguments], input=text, capture_output=True, text=True, check=False)
    if result.returncode:
        raise CompileError(result.stderr)
    return result.stdout


def _check(source: Source, version: int, scratch: Path) -> None:
    _raise_any(list(rules.token_violations(source)))

    scratch.write_text(source.text)
    # Matches are wanted as ranges in the text itself, not as the lines that its markers claim.
    locations = ["-fdiagnostics-print-source-range-info", "-Xclang", "-fno-diagnostics-use-presumed-location"]
    queries = [f"-c={command}" for command in rules.query_commands()]
    flags = [*_LANGUAGE, _STANDARDS[version], *_METAL_AS_CXX, *locations]
    command = [toolchain.tool("clang-query-19"), *queries, scratch, "--", *flags]
    result = subprocess.run(command, capture_output=True, text=True, check=False)

    def authors_place(match: re.Match[str]) -> str:
        return "{}:{}:".format(*source.place(source.offset(int(match[1]), 1)))

    if result.stderr:
        raise CompileError(
            re.sub(re.escape(str(scratch)) + r":(\d+):\d+:(?:(?:\{[-\d:]+\})+:)?", authors_place, result.stderr)
        )
    _raise_any(list(rules.tree_violations(source, result.stdout)))


def _raise_any(errors: list[CompileError]) -> None:
    if errors:
        distinct = dict.fromkeys(map(str, errors))  # a template repeats its errors in each instantiation
        raise CompileError("\n".join(list(distinct)[:_MAX_ERRORS]))
