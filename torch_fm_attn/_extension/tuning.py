"""Departures from a GPU's own profile, for tests and tuning sweeps. They hold for the whole process."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

_stack: list[tuple[str, dict[str, float]]] = [("", {})]


@contextmanager
def tuned(profile: str | None = None, **settings: float | None) -> Iterator[None]:
    """Plans with `profile` ("apple", "m5", "nvidia" or "hopper") and `settings`, on top of any enclosing block's.

    The settings are `cores`, `splits`, `decode_rows`, `products_per_core` and the names in `for_each_field` of
    mps_ops/host/plan/profile.h. Apple's profile also runs on an NVIDIA GPU. With a profile and `cores`, `explain`
    takes meta tensors.
    """
    outer_profile, outer_settings = _stack[-1]
    given = {name: float(value) for name, value in settings.items() if value is not None}
    inner = profile or outer_profile, outer_settings | given
    torch.ops.fm_attn_internal.tune(*inner)
    _stack.append(inner)
    try:
        yield
    finally:
        _stack.pop()
        torch.ops.fm_attn_internal.tune(*_stack[-1])
