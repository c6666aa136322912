"""Compiles the extension against the running PyTorch. `setup.py` and the first import both come here.

`setup.py` loads this file on its own, so it imports nothing from the package.
"""

import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import torch

_PACKAGE = Path(__file__).resolve().parents[1]
_TORCH = Path(torch.__file__).resolve().parent
_NATIVE_SUFFIXES = {".h", ".cpp", ".mm", ".metal"}
_OLDEST_TORCH = (2, 11)

# An installed package holds its sources, and a checkout has them beside it.
SOURCES = _PACKAGE / "mps_ops" if (_PACKAGE / "mps_ops").is_dir() else _PACKAGE.parent / "mps_ops"

_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_VECTOR_FLAGS = {
    "AVX2": (*_AVX2, "-DCPU_CAPABILITY=AVX2", "-DCPU_CAPABILITY_AVX2"),
    "AVX512": (
        *_AVX2,
        *("-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"),
        *("-DCPU_CAPABILITY=AVX512", "-DCPU_CAPABILITY_AVX512"),
    ),
}


@dataclass(frozen=True)
class Recipe:
    """The folders to compile, each with its own flags, and the link flags. Paths into PyTorch are added later."""

    folders: dict[str, tuple[str, ...]]
    link: tuple[str, ...]


@dataclass(frozen=True)
class Toolchain:
    """What to build with, for which system, and against the PyTorch in which folder."""

    compiler: tuple[str, ...]
    system: str = sys.platform
    torch_folder: Path = _TORCH


def recipe(system: str = sys.platform) -> Recipe:
    common: tuple[str, ...] = ("-std=c++20", "-O2", "-fPIC", "-DNDEBUG", "-Wall", "-Wextra")
    common += ("-Wno-missing-field-initializers",)  # a field that an initializer leaves out is meant to be zero
    if os.environ.get("FM_ATTN_WERROR") == "1":
        common += ("-Werror",)
    vector = _VECTOR_FLAGS.get(torch.backends.cpu.get_cpu_capability(), ())
    # Without OpenMP, at::parallel_for is silently serial. The runtime must be PyTorch's own copy.
    if system == "darwin":
        target = ("-arch", "arm64", "-mmacosx-version-min=14.0")
        common += target
        # PyTorch's NEON headers ask to unroll loops that clang cannot.
        cpu = (*common, "-O3", "-Xpreprocessor", "-fopenmp", "-Wno-pass-failed")
        # In a wheel, libomp's install name is a path on the build machine. dyld matches it to the copy that is loaded.
        return Recipe(
            {"host": common, "cpu": cpu, "metal": common},
            (*target, "-bundle", "-lomp", "-lobjc", "-framework", "Metal", "-framework", "Foundation"),
        )
    if system == "linux":
        return Recipe(
            {"host": common, "cpu": (*common, "-O3", "-fopenmp", *vector), "cuda": common},
            ("-shared", "-fopenmp", "-ldl"),
        )
    raise ImportError(f"torch_fm_attn runs on macOS and Linux, not on {system}")


def cache_directory() -> Path:
    if chosen := os.environ.get("FM_ATTN_CACHE"):  # first, since Path.home() raises for a user who has none
        return Path(chosen).resolve()
    return (Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "torch_fm_attn").resolve()


def _source_files() -> dict[str, str]:
    # Editors and macOS leave hidden files, such as ._plan.cpp, beside the real ones.
    paths = sorted(path for path in SOURCES.rglob("[!.]*") if path.suffix in _NATIVE_SUFFIXES)
    return {path.relative_to(SOURCES).as_posix(): path.read_text(encoding="utf-8") for path in paths}


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]


def _torch_library(torch_folder: Path) -> Path:
    return next((torch_folder / "lib").glob("libtorch_cpu.*")).resolve()


def _toolchain_key() -> str:
    # Only its size tells conda-forge's build of a release from Homebrew's, since neither records a commit.
    torch_build = str(torch.__version__), torch.version.git_version, _torch_library(_TORCH).stat().st_size
    return _digest(*torch_build, sys.platform, platform.machine(), recipe())


def library_name() -> str:
    """Differs whenever the sources, PyTorch, the platform or the CPU's vector instructions do."""
    return f"fm_attn_{_digest(_toolchain_key(), _source_files(), Path(__file__).read_bytes())}.so"


def flatten(path: str, files: dict[str, str], seen: set[str]) -> str:
    """Inlines each quoted include once, since Metal's run-time compiler cannot open files.

    The preprocessor's conditions are not evaluated, so a header's first include must not be under one.
    """
    if path in seen:
        return ""
    seen.add(path)
    name = Path(path).name
    lines = [f'#line 1 "{name}"']
    for number, line in enumerate(files[path].splitlines(), start=1):
        if included := re.fullmatch(r'#include "(.+)"', line):
            lines += [flatten(included[1], files, seen), f'#line {number + 1} "{name}"']
        else:
            lines.append("" if line == "#pragma once" else line)
    return "\n".join(lines)


def _embedded_sources(files: dict[str, str]) -> str:
    """Defines `embedded_source`, which gives the back ends what they compile at run time."""
    lookups = "".join(
        f'  if (name == "{Path(path).name}") return R"source({flatten(path, files, set())}\n)source";\n'
        for path in files
        if path.endswith(".metal") or path.startswith("cuda/device_")
    )
    signature = "const char* fm::embedded_source(std::string_view name)"
    return f'#include "host/plan/variant.h"\n{signature} {{\n{lookups}  return nullptr;\n}}\n'


def units_and_headers() -> dict[str, str]:
    """The text of every file that the compiler may read, by path."""
    files = _source_files()
    return files | {"host/embedded_sources.cpp": _embedded_sources(files)}


def _compiler() -> tuple[str, ...]:
    compiler = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    install = "run `xcode-select --install`" if sys.platform == "darwin" else "install g++ (`apt-get install g++`)"
    remedy = f"{install}, or set CXX to a compiler for C++20"
    program = shutil.which(compiler[0])
    if program is None:
        raise ImportError(f"torch_fm_attn needs a C++ compiler, and found no `{compiler[0]}`: {remedy}")
    # Every Mac has a `c++`. Without the command-line tools, it only reports their absence.
    probe = subprocess.run([*compiler, "--version"], capture_output=True, text=True, errors="replace", check=False)
    if probe.returncode != 0:
        raise ImportError(f"torch_fm_attn needs a C++ compiler, and `{compiler[0]}` fails: {remedy}\n{probe.stderr}")
    return (os.path.abspath(program), *compiler[1:])  # ninja runs it from another folder


def _units(files: dict[str, str], system: str) -> dict[str, str]:
    """One for each top folder, since reading PyTorch's headers is most of a small file's compile time."""
    units: dict[str, str] = {}
    for path in map(Path, files):
        if path.suffix in (".cpp", ".mm") and path.parts[0] in recipe(system).folders:
            unit = f"{path.parts[0]}{path.suffix}"
            units[unit] = f'{units.get(unit, "")}#include "{path}"\n'
    return units


def _search_folders(torch_folder: Path, name: str) -> list[Path]:
    """The `include` or `lib` folders of PyTorch and of its OpenMP runtime. A wheel has one of each.

    conda-forge installs both in the environment's prefix, and leaves links to the libraries in PyTorch's folder.
    Homebrew keeps libomp in `opt/libomp` under its own prefix, which also holds PyTorch.
    """
    homebrew = (parent / "opt" / "libomp" for parent in torch_folder.parents)
    prefixes = dict.fromkeys((torch_folder, _torch_library(torch_folder).parents[1], *homebrew))
    return [prefix / name for prefix in prefixes if os.path.isdir(prefix / name)]


def _ninja_file(units: dict[str, str], toolchain: Toolchain) -> str:
    def words(*arguments: str) -> str:
        return shlex.join(arguments).replace("$", "$$")

    steps, compiler = recipe(toolchain.system), toolchain.compiler
    # Not -I: a Mac's file system ignores case, so <Metal/...> would be looked for in our metal/ first.
    includes = ["-iquote", "."]
    for folder in _search_folders(toolchain.torch_folder, "include"):
        includes += ["-isystem", str(folder)]
    libraries = []
    for folder in _search_folders(toolchain.torch_folder, "lib"):
        libraries += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    libraries += ["-ltorch_cpu", "-lc10"]
    lines = [
        f"rule compile\n  command = {words(*compiler, *includes)} $flags -MMD -MF $out.d -c $in -o $out",
        "  depfile = $out.d\n  deps = gcc",
        f"rule link\n  command = {words(*compiler)} $in {words(*libraries, *steps.link)} -o $out",
        *(f"build {unit}.o: compile {unit}\n  flags = {words(*steps.folders[Path(unit).stem])}" for unit in units),
        f"build extension.so: link {' '.join(f'{unit}.o' for unit in units)}",
    ]
    return "\n".join(lines) + "\n"


def _run_ninja(directory: Path) -> None:
    import ninja  # Its program is not on PATH unless the environment is activated.

    jobs = os.environ.get("MAX_JOBS") or str(os.cpu_count() or 1)
    command = [str(Path(ninja.BIN_DIR) / "ninja"), "--quiet", "-j", jobs]
    (directory / "unfinished").touch()
    result = subprocess.run(command, cwd=directory, capture_output=True, text=True, errors="replace", check=False)
    if result.returncode >= 0:  # otherwise a signal ended ninja, and not its compilers
        (directory / "unfinished").unlink()
    if result.returncode != 0:
        raise ImportError(f"torch_fm_attn could not compile its extension:\n{result.stdout}{result.stderr}")


def _discard_if_interrupted(directory: Path) -> None:
    """A killed build's ninja and compilers live on and write. They follow their folder when it moves, and then fail."""
    if (directory / "unfinished").exists():
        with tempfile.TemporaryDirectory(dir=directory.parent, ignore_cleanup_errors=True) as discarded:
            directory.rename(Path(discarded) / directory.name)


def compile_in(directory: Path, files: dict[str, str], toolchain: Toolchain) -> Path:
    """Returns the library made of `files`, reusing the objects that `directory` holds."""
    _discard_if_interrupted(directory)
    units = _units(files, toolchain.system)
    # Ninja goes by time stamps, so it works on copies that are rewritten only when their content changes.
    for path, text in {**files, **units, "build.ninja": _ninja_file(units, toolchain)}.items():
        copy = directory / path
        if not copy.exists() or copy.read_text(encoding="utf-8") != text:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.write_text(text, encoding="utf-8")
    _run_ninja(directory)
    return directory / "extension.so"


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The system releases this lock when its holder dies, so an interrupted build blocks nobody."""
    import fcntl  # Windows has none, and must get as far as `recipe`'s refusal.

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock = path.open("w")
    except OSError as error:
        remedy = "set FM_ATTN_CACHE to a folder that you can write to"
        raise ImportError(f"torch_fm_attn cannot write to its cache ({error}): {remedy}") from None
    with lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("torch_fm_attn: waiting for another process to finish compiling", file=sys.stderr)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def build() -> Path:
    """Returns the cached library, compiling it first if need be."""
    library = cache_directory() / library_name()
    if os.path.exists(library):  # Path.exists raises in a folder that is closed to this user
        return library
    if tuple(map(int, torch.__version__.split(".")[:2])) < _OLDEST_TORCH:
        oldest = ".".join(map(str, _OLDEST_TORCH))
        raise ImportError(f"torch_fm_attn needs torch {oldest} or later, and found {torch.__version__}: upgrade it")
    directory = cache_directory() / "objects" / _digest(_toolchain_key(), str(SOURCES))
    with _locked(directory.with_suffix(".lock")):
        if not library.exists():
            toolchain = Toolchain(_compiler())
            print(f"torch_fm_attn: compiling for torch {torch.__version__}; this happens once", file=sys.stderr)
            os.replace(compile_in(directory, units_and_headers(), toolchain), library)
    return library
