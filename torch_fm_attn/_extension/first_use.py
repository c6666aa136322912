"""Switches the check on first use, which is in mps_ops/host/runtime/first_use.cpp."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import build, library_path

_VARIABLE = "FM_ATTN_CHECK_KERNELS"
_DEVICES = {"": ["mps"], "0": [], "1": ["mps", "cuda"]}

torch.library.define("fm_attn_internal::warn", "(str message) -> ()")
torch.library.impl(
    "fm_attn_internal::warn", "CompositeImplicitAutograd", lambda text: warnings.warn(text, stacklevel=1)
)


def _check_on(devices: list[str]) -> None:
    passes = build.cache_directory() / "checked" / library_path.stem
    torch.ops.fm_attn_internal.set_first_use_check(str(passes), [torch.device(device) for device in devices])


def follow_environment() -> None:
    setting = os.environ.get(_VARIABLE, "")
    if setting not in _DEVICES:
        raise ValueError(f"{_VARIABLE} is {setting!r}, but it must be 0, 1 or unset")
    _check_on(_DEVICES[setting])


@contextmanager
def unchecked() -> Iterator[None]:
    """For measuring the kernels themselves, where stepping down would hide a fault."""
    _check_on([])
    try:
        yield
    finally:
        follow_environment()
