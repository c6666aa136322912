"""`memory_efficient_attention`, and the three small functions that DINOv2 imports in one line with it or its masks."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import fmha
from .fmha import AttentionBias, LowerTriangularMask, memory_efficient_attention, memory_efficient_attention_forward

__all__ = [
    "AttentionBias",
    "LowerTriangularMask",
    "fmha",
    "index_select_cat",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
    "scaled_index_add",
    "unbind",
]


def unbind(x: Tensor, dim: int) -> tuple[Tensor, ...]:
    return x.unbind(dim)


def index_select_cat(sources: Sequence[Tensor], indices: Sequence[Tensor]) -> Tensor:
    return torch.cat([rows.index_select(0, chosen).flatten() for rows, chosen in zip(sources, indices, strict=True)])


def scaled_index_add(
    input: Tensor, index: Tensor, source: Tensor, scaling: Tensor | None = None, alpha: float = 1.0
) -> Tensor:
    """It writes to `input`, as in xformers."""
    return input.index_add_(0, index, (source if scaling is None else source * scaling).to(input.dtype), alpha=alpha)
