"""A cache pads an odd head size with zeros, since a GPU would otherwise copy all of it on every step."""

import torch.nn.functional as F
from torch import Tensor

from .._extension.limits import CHUNK_BYTES

_STEP = CHUNK_BYTES // 2  # the 16-bit elements that the kernels load at a time


def padded_size(size: int) -> int:
    return size + -size % _STEP


def padded(name: str, rows: Tensor, size: int) -> Tensor:
    """Keeps the order of heads and tokens in memory, which the output follows."""
    if size % _STEP == 0:
        return rows
    if rows.shape[3] != size:
        raise ValueError(f"{name} has head size {rows.shape[3]}, but it must match the cache's, {size}")
    if 0 < rows.stride(1) < rows.stride(2):
        return F.pad(rows.transpose(1, 2), (0, -size % _STEP)).transpose(1, 2)
    return F.pad(rows, (0, -size % _STEP))


def trimmed(out: Tensor, size: int) -> Tensor:
    return out if size % _STEP == 0 else out[..., :size].clone()
