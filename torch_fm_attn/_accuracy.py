"""The error bound of docs/accuracy.md, which the tests and `check` both enforce."""

import math
from typing import Any

import torch
from torch import Tensor

from . import reference

FLOAT32_EPS = 2.0**-23


def largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


def _largest_score(q: Tensor, k: Tensor, scale: float | None = None, **options: Any) -> float:
    q, k = q.cpu().float(), k.cpu().float()
    scores = q @ k.repeat_interleave(q.shape[1] // k.shape[1], dim=1).mT
    visible = reference.visibility(q.shape[0], q.shape[2], k.shape[2], **options)
    return largest(scores.where(visible, 0)) * abs(q.shape[3] ** -0.5 if scale is None else scale)


class Expected:
    """A call's float64 results, and how far an output may be from them."""

    def __init__(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> None:
        self.out, self.lse = reference.attention(q, k, v, **options)
        plain = reference.attention(q, k, v, dtype=torch.float32, **options)[0].to(q.dtype)
        tokens = max(q.shape[2], k.shape[2])
        self.rounding = FLOAT32_EPS * (16 + 2 * _largest_score(q, k, **options) + math.sqrt(tokens))
        self.bound = 2 * self.error_of(plain) + (torch.finfo(q.dtype).eps / 4 + self.rounding) * largest(self.out)

    def error_of(self, out: Tensor) -> float:
        """NaN if `out` has one, so compare it with `<=`."""
        return largest(out.cpu() - self.out)
