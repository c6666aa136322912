"""Finds the tools, and keeps what they build in a cache keyed by content."""

import fcntl
import hashlib
import shutil
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from pathlib import Path

SIMULATOR = Path(__file__).resolve().parent
CHECKOUT = SIMULATOR.parents[1]
CACHE = CHECKOUT / "build" / "simulator"

_DEBIAN_PACKAGES = {
    "clang++-19": "clang-19",
    "clang-query-19": "clang-tools-19",
    "ld.lld-19": "lld-19",
    "opt-19": "llvm-19",
}


class ToolchainError(RuntimeError):
    """The simulator cannot be built on this machine."""


def missing(what: str, package: str) -> ToolchainError:
    return ToolchainError(f"The simulated mps device needs {what}: install the Debian package {package}.")


def tool(name: str) -> str:
    if path := shutil.which(name):
        return path
    raise missing(name, _DEBIAN_PACKAGES[name])


def check_tools() -> None:
    for name in _DEBIAN_PACKAGES:
        tool(name)


def run(command: list[str | Path]) -> str:
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    if result.returncode:
        raise ToolchainError(f"{' '.join(map(str, command))}\n{result.stderr}")
    return result.stdout


def files_under(folder: Path) -> list[Path]:
    return sorted(path for path in folder.rglob("*") if path.is_file() and "__pycache__" not in path.parts)


def cached(folder: str, suffix: str, ingredients: Iterable[str | Path], build: Callable[[Path], object]) -> Path:
    """The file that `build` writes, built only once for these strings and file contents."""
    key = hashlib.sha256()
    for ingredient in ingredients:
        content = ingredient.read_bytes() if isinstance(ingredient, Path) else ingredient.encode()
        key.update(hashlib.sha256(content).digest())
    product = CACHE / folder / (key.hexdigest()[:24] + suffix)
    if product.exists():
        return product

    # The rename keeps readers from seeing half a file. The lock only saves others from repeating the work.
    product.parent.mkdir(parents=True, exist_ok=True)
    with product.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not product.exists():
            with tempfile.TemporaryDirectory(dir=product.parent) as scratch:
                build(Path(scratch) / product.name)
                (Path(scratch) / product.name).replace(product)
    return product
