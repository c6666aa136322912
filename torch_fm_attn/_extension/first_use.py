"""Switches the check on first use, which is in mps_ops/host/runtime/first_use.cpp, and the M5's tensor products."""

import os
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from . import build, library_path

_DEVICES = {"": ["mps"], "0": [], "1": ["mps", "cuda"]}

torch.library.define("fm_attn_internal::warn", "(str message) -> ()")
torch.library.impl(
    "fm_attn_internal::warn", "CompositeImplicitAutograd", lambda text: warnings.warn(text, stacklevel=1)
)


def _check_on(devices: list[str]) -> None:
    passes = build.cache_directory() / "checked" / library_path.stem
    torch.ops.fm_attn_internal.set_first_use_check(str(passes), [torch.device(device) for device in devices])


def _setting(variable: str) -> str:
    setting = os.environ.get(variable, "")
    if setting not in ("", "0", "1"):
        raise ValueError(f"{variable} is {setting!r}, but it must be 0, 1 or unset")
    return setting


def follow_environment() -> None:
    _check_on(_DEVICES[_setting("FM_ATTN_CHECK_KERNELS")])
    if _setting("FM_ATTN_METAL_4") == "0":
        torch.ops.fm_attn_internal.rule_out_tensors("FM_ATTN_METAL_4 is 0")


@contextmanager
def unchecked() -> Iterator[None]:
    """For measuring the kernels themselves, where stepping down would hide a fault."""
    _check_on([])
    try:
        yield
    finally:
        follow_environment()
