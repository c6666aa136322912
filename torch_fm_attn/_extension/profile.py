"""Tuned profiles: their file format, and putting them to use. docs/guides/tuning.md describes both."""

import dataclasses
import errno
import functools
import json
import operator
import os
import platform
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from .build import cache_directory
from .limits import DTYPE_NAMES

FORMAT_VERSION = 2
DEVICES = ("mps", "cuda", "cpu")

_internal = torch.ops.fm_attn_internal


# A `kernel`, and the fields that `for_each_field` in mps_ops/host/plan/profile.h names. The extension checks them.
Rule = dict[str, Any]


@dataclass(frozen=True)
class StockWin:
    """Stock SDPA was faster for causal calls of this kind with at least `from_tokens` queries."""

    dtype: str
    head_size: int  # and those below it, down to the next measured one
    trains: bool
    from_tokens: int | None  # None if it never is


@dataclass(frozen=True)
class Profile:
    hardware: str
    decode_rows: tuple[int, ...] = ()
    rules: tuple[Rule, ...] = ()
    stock_wins: tuple[StockWin, ...] = ()

    @functools.cached_property
    def knows_wgmma(self) -> bool:
        return any(rule.get("uses_wgmma") for rule in self.rules)


_in_use: dict[str, Profile] = {}


@functools.cache
def identity(device: str) -> str:
    """What a profile must have been made for."""
    if device == "cpu":
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}, {os.cpu_count()} cores"
    name: str = _internal.gpu_identity(torch.empty(0, device=device).device)
    return name


def path_for(device: str) -> Path:
    return Path(os.environ.get("FM_ATTN_PROFILES") or cache_directory()) / f"profile-{device}.json"


def built_in(device: str) -> Profile:
    if device == "cpu":
        return Profile(identity(device))
    fields = json.loads(_internal.built_in_profile(torch.empty(0, device=device).device))
    return Profile(identity(device), tuple(fields["decode_rows"]), tuple(fields["rules"]))


def use(device: str, profile: Profile | None) -> None:
    """None returns to the defaults. A rule that the kernels cannot follow raises ValueError, and changes nothing."""
    if profile is None:
        _in_use.pop(device, None)
        _internal.forget_profile(torch.device(device))
        return
    if device != "cpu":  # the extension checks a GPU's identity, at its first call
        kernels = [str(rule["kernel"]) for rule in profile.rules]
        numbers = [{name: _number(name, rule[name]) for name in rule if name != "kernel"} for rule in profile.rules]
        origin = profile.hardware, str(path_for(device))
        _internal.use_profile(torch.device(device), *origin, profile.decode_rows, kernels, numbers)
    elif profile.hardware != identity(device):
        raise ValueError(f"it was made for {profile.hardware}, and this is {identity(device)}")
    _in_use[device] = profile


def in_use(device: torch.device) -> Profile | None:
    profile = _in_use.get(device.type) if _in_use else None
    return profile if profile and profile.hardware == identity(str(device)) else None


@contextmanager
def _drafted(path: Path, profile: Profile) -> Iterator[Path]:
    with suppress(FileExistsError):  # if it is no folder, the next line says so more clearly
        path.parent.mkdir(parents=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        draft.write_text(json.dumps({"format": FORMAT_VERSION, **dataclasses.asdict(profile)}, indent=1) + "\n")
        yield draft


def save(device: str, profile: Profile) -> Path:
    """A reader sees the old file or the new one, never a part."""
    path = path_for(device)
    with _drafted(path, profile) as draft:
        return draft.replace(path)


def rehearse_saving(device: str) -> None:
    """Raises the OSError that `save` would, but leaves any saved profile as it is."""
    path = path_for(device)
    with _drafted(path, built_in(device)):
        if path.is_dir():
            raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR), str(path))


def _number(name: str, value: object) -> float:
    if not isinstance(value, int | float):
        raise ValueError(f"{name} is {value!r}")
    return float(value)


def _stock_win(given: Any) -> StockWin:
    win = StockWin(**given)
    for field in dataclasses.fields(win):
        if not isinstance(value := getattr(win, field.name), field.type):  # type: ignore[arg-type]
            raise ValueError(f"{field.name} is {value!r}")
    if win.dtype not in DTYPE_NAMES.values():
        raise ValueError(f"dtype is {win.dtype!r}, but it must be one of {', '.join(DTYPE_NAMES.values())}")
    for name, size in ("head_size", win.head_size), ("from_tokens", win.from_tokens):
        if size is not None and size < 1:
            raise ValueError(f"{name} is {size}, but it must be at least 1")
    return win


def parse(content: bytes) -> Profile:
    fields = json.loads(content)
    if not isinstance(fields, dict):
        raise ValueError("it holds no JSON object")
    if (version := fields["format"]) not in (1, FORMAT_VERSION):
        raise ValueError(f"its format is {version!r}, and this release reads formats 1 and {FORMAT_VERSION}")
    rules, stock_wins = tuple(map(dict, fields["rules"])), tuple(map(_stock_win, fields["stock_wins"]))
    return Profile(str(fields["hardware"]), tuple(map(operator.index, fields["decode_rows"])), rules, stock_wins)


def load_saved() -> None:
    for device in DEVICES:
        path = path_for(device)
        try:
            if os.path.exists(path):
                use(device, parse(path.read_bytes()))
        except (OSError, ValueError, TypeError, KeyError, OverflowError, RuntimeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            remedy = "Run `python -m torch_fm_attn tune` again, or delete the file."
            warnings.warn(f"torch_fm_attn uses its defaults and not {path}: {cause}. {remedy}", stacklevel=2)
