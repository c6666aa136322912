"""`memory_efficient_attention`, which turns each class of mask into lengths and a window."""

from typing import Any

import torch
from torch import Tensor

from ...._dispatch.arguments import needs_gradient, require_tensors
from ...._functional.attention import attention
from . import attn_bias
from .attn_bias import AttentionBias, BlockDiagonalMask, LowerTriangularMask, LowerTriangularMaskWithTensorBias

__all__ = [
    "AttentionBias",
    "BlockDiagonalMask",
    "LowerTriangularMask",
    "attn_bias",
    "memory_efficient_attention",
    "memory_efficient_attention_forward",
]


def _check_shapes(query: Tensor, key: Tensor, value: Tensor) -> None:
    require_tensors(query=query, key=key, value=value)
    if not (3 <= query.dim() == key.dim() == value.dim() <= 5 and query.shape[2:-1] == key.shape[2:-1]):
        raise ValueError(
            f"query, key and value have shapes {list(query.shape)}, {list(key.shape)} and {list(value.shape)}, but all "
            "must be [B, tokens, D], [B, tokens, H, D] or [B, tokens, groups, H, D], with the same heads"
        )


def _heads_first(query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
    if query.dim() == 3:
        return [rows.unsqueeze(1) for rows in (query, key, value)]
    if query.dim() == 5 and key.stride(3) == value.stride(3) == 0 and not needs_gradient(key, value):
        key, value = key[:, :, :, :1], value[:, :, :, :1]  # callers express GQA by expanding each group's one head
    return [rows.flatten(2, -2).transpose(1, 2) for rows in (query, key, value)]


def _as_mask(bias: Tensor, query: Tensor) -> Tensor:
    if not bias.is_floating_point():
        raise TypeError(f"attn_bias has dtype {bias.dtype}, but it is added to the scores, so it must be a float")
    if query.dim() == 5:
        return bias.expand(-1, *query.shape[2:4], -1, -1).flatten(1, 2)
    return bias.unsqueeze(1) if query.dim() == bias.dim() == 3 else bias


def memory_efficient_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | AttentionBias | None = None,
    p: float = 0.0,
    scale: float | None = None,
    *,
    op: Any = None,
    output_dtype: torch.dtype | None = None,
) -> Tensor:
    """Attends query [B, T, H, D] to key and value [B, S, H, D]. In place of H there may be nothing, or groups and H.

    Args:
        attn_bias: A float tensor [B, H, T, S] that is added to the scores, or a mask of `attn_bias`.
        p: The chance of dropout.
        op: It chooses among xformers' own kernels, so it must be None.
    """
    if op is not None and any(op):
        raise NotImplementedError(f"op is {op!r}, but xformers' own kernels are not here: pass None")
    _check_shapes(query, key, value)
    rows = _heads_first(query, key, value)
    options: Any = {"scale": scale, "dropout_p": p}
    if isinstance(attn_bias, LowerTriangularMaskWithTensorBias):
        out = attn_bias.attend(*rows, mask=_as_mask(attn_bias._bias, query), **options)
    elif isinstance(attn_bias, AttentionBias):
        out = attn_bias.attend(*rows, **options)
    elif attn_bias is None or isinstance(attn_bias, Tensor):
        out = attention(*rows, mask=None if attn_bias is None else _as_mask(attn_bias, query), **options)
    else:
        raise TypeError(f"attn_bias is a {type(attn_bias).__name__}, but it must be a tensor or an AttentionBias")
    out = out.transpose(1, 2).contiguous().view(*query.shape[:-1], value.shape[-1])
    return out if output_dtype is None else out.to(output_dtype)


memory_efficient_attention_forward = memory_efficient_attention
