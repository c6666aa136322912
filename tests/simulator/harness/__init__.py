"""Runs a Metal source of one's own on the simulated device, through the stand-in frameworks."""

import ctypes
import functools
from collections.abc import Mapping, Sequence
from pathlib import Path

import torch

from .. import build, toolchain


class _Constant(ctypes.Structure):
    _fields_ = (("index", ctypes.c_ulong), ("value", ctypes.c_int))


class _Buffer(ctypes.Structure):
    _fields_ = (("buffer", ctypes.c_void_p), ("offset", ctypes.c_ulong))


class _Request(ctypes.Structure):
    _fields_ = (
        ("source", ctypes.c_char_p),
        ("name", ctypes.c_char_p),
        ("language", ctypes.c_ulong),
        ("constants", ctypes.POINTER(_Constant)),
        ("constant_count", ctypes.c_ulong),
        ("buffers", ctypes.POINTER(_Buffer)),
        ("buffer_count", ctypes.c_ulong),
        ("threadgroups", ctypes.c_ulong * 3),
        ("threads", ctypes.c_ulong * 3),
    )


def launch(
    source: str,
    name: str,
    buffers: Sequence[torch.Tensor],
    *,
    threadgroups: tuple[int, int, int] = (1, 1, 1),
    threads: tuple[int, int, int] = (32, 1, 1),
    constants: Mapping[int, int] | None = None,
    version: int = 310,
) -> None:
    """Encodes the kernel with `buffers` in slots 0, 1, ... It runs, and any fault in it shows, at the next wait.

    `version` is the language's, as `__METAL_VERSION__` gives it.
    """
    values = [_Constant(*item) for item in (constants or {}).items()]
    bindings = [_Buffer(_buffer_of(tensor), tensor.storage_offset() * tensor.element_size()) for tensor in buffers]
    request = _Request(
        source=source.encode(),
        name=name.encode(),
        language=(version // 100 << 16) + version % 100 // 10,
        constants=(_Constant * len(values))(*values),
        constant_count=len(values),
        buffers=(_Buffer * len(bindings))(*bindings),
        buffer_count=len(bindings),
        threadgroups=threadgroups,
        threads=threads,
    )
    _call("harness_launch", ctypes.byref(request))


def make_mistake(name: str) -> None:
    """Runs the named entry of mistakes.mm."""
    scratch = torch.zeros(4, device="mps")
    _call("harness_make_mistake", name.encode(), _buffer_of(scratch))


def autorelease_without_pool() -> None:
    _call("harness_autorelease_without_pool")


def supports_family(family: int) -> bool:
    supported = ctypes.c_bool()
    _call("harness_supports_family", family, ctypes.byref(supported))
    return supported.value


def macos_version() -> list[int]:
    version = (ctypes.c_long * 3)()
    _call("harness_macos_version", version)
    return list(version)


def _buffer_of(tensor: torch.Tensor) -> ctypes.c_void_p:
    return ctypes.c_void_p(tensor.untyped_storage().data_ptr())


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL(str(build.client(Path(__file__).parent.glob("*.mm"), toolchain.SIMULATOR)))


def _call(name: str, *arguments: object) -> None:
    function = getattr(_library(), name)
    function.restype = ctypes.c_char_p
    if failure := function(*arguments):
        raise RuntimeError(failure.decode())
