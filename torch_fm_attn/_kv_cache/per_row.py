"""Arguments that have an integer for each batch row, or that name rows."""

from collections import deque
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._dispatch.arguments import integer, is_captured

Integers = list[int] | Tensor  # a list wherever the host can see the values, and has checked them

# On a Mac, a copy that does not wait reads its source later. Metal queues at most 64 command buffers.
_recent_uploads: deque[Tensor] = deque(maxlen=256)


def _integers(name: str, given: Any, is_eager: bool) -> Integers:
    if isinstance(given, (list, tuple, range)) and all(type(entry) in (int, torch.SymInt) for entry in given):
        return [integer(name, entry) for entry in given]
    if not isinstance(given, Tensor):
        try:
            given = torch.as_tensor(given, device="cpu")
        except (RuntimeError, TypeError, ValueError):
            raise TypeError(f"{name} is {given!r}, but it must be a sequence of ints or an integer tensor") from None
    if given.is_floating_point() or given.is_complex() or given.dtype == torch.bool:
        raise TypeError(f"{name} has dtype {given.dtype}, but it must be an integer tensor")
    if given.dim() != 1:
        raise ValueError(f"{name} has shape {list(given.shape)}, but it must have the 1 dimension [rows]")
    return given.tolist() if is_eager and given.is_cpu else given


def _within(name: str, values: Integers, maximum: int | None, reason: str = "") -> Integers:
    if isinstance(values, list) and any(value < 0 or (maximum is not None and value > maximum) for value in values):
        allowed = "at least 0" if maximum is None else f"from 0 to {maximum}{reason}"
        raise ValueError(f"{name} is {values}, but each must be {allowed}")
    return values


def for_each_row(name: str, given: Any, batch: int, is_eager: bool, tokens: int | None = None) -> Integers:
    """Token counts, of at most `tokens`. One number stands for all rows."""
    if isinstance(given, Tensor):
        given = given.int() if given.dtype == torch.bool else given  # as in `counts=is_active`
        given = given.expand(batch) if given.dim() == 0 else given
    elif not isinstance(given, Iterable):
        given = [integer(name, given, "an int, a sequence of ints or an integer tensor")] * batch
    values = _integers(name, given, is_eager)
    if len(values) != batch:
        raise ValueError(f"{name} has {len(values)} entries, but it must have one for each of the {batch} rows")
    return _within(name, values, tokens, ", the number of tokens given")


def row_indices(name: str, given: Any, batch: int, is_eager: bool) -> Integers:
    return _within(name, _integers(name, given, is_eager), batch - 1)


def on_device(values: Integers, device: torch.device) -> Tensor:
    """It never waits for the GPU."""
    if isinstance(values, Tensor):
        return values.to(device)
    if torch.compiler.is_compiling():
        return torch.tensor(values, dtype=torch.int64, device=device)
    if len(set(values)) == 1:
        return torch.full((len(values),), values[0], dtype=torch.int64, device=device)
    if is_captured(device):
        raise ValueError(f"a CUDA graph cannot hold the list {values}: pass a tensor on the device")
    return uploaded(torch.tensor(values, dtype=torch.int64, device="cpu"), device)


def uploaded(tensor: Tensor, device: torch.device) -> Tensor:
    """Nobody may write `tensor` afterwards."""
    if not tensor.is_cpu:
        return tensor.to(device)
    if device.type == "mps" and not torch.compiler.is_compiling():
        _recent_uploads.append(tensor)
    return tensor.to(device, non_blocking=True)
