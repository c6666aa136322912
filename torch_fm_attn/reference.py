"""The definition of attention as a dense formula: slow, and the specification that every back end is tested against."""

import math
from typing import Any

import torch
from torch import Tensor


def _per_row(length: int | Tensor) -> Tensor:
    return torch.as_tensor(length).cpu().long().reshape(-1, 1, 1, 1)


def _keys_ahead(tokens: int, keys: int, kv_len: int | Tensor | None) -> Tensor:
    """How far each key lies ahead of each query: [B or 1, 1, T, S]. The queries are the last T of `kv_len` tokens."""
    positions = _per_row(keys if kv_len is None else kv_len) - tokens + torch.arange(tokens)[:, None]
    return torch.arange(keys) - positions


def visibility(
    batch: int,
    tokens: int,
    keys: int,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    window_size: tuple[int, int] | None = None,
    kv_len: int | Tensor | None = None,
    kv_start: int | Tensor | None = None,
) -> Tensor:
    """Whether each query sees each key: bool [B, H or 1, T, S], on the CPU."""
    key, ahead = torch.arange(keys), _keys_ahead(tokens, keys, kv_len)
    visible = (_per_row(0 if kv_start is None else kv_start) <= key) & (
        key < _per_row(keys if kv_len is None else kv_len)
    )
    left, right = window_size or (-1, -1)
    if causal:
        visible = visible & (ahead <= 0)
    if left >= 0:
        visible = visible & (-ahead <= left)
    if right >= 0:
        visible = visible & (ahead <= right)
    if mask is not None:
        visible = visible & (mask.cpu() if mask.dtype == torch.bool else mask.cpu() != -math.inf)
    return visible.expand(batch, -1, tokens, keys)


def scaled_products(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """[B, H, T, S]."""
    batch, heads, tokens, dim = q.shape
    kv_heads, keys = k.shape[1:3]
    products = q.reshape(batch, kv_heads, heads // kv_heads * tokens, dim) @ k.mT
    return products.reshape(batch, heads, tokens, keys) * (1 / math.sqrt(dim) if scale is None else scale)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dtype: torch.dtype = torch.float64,
    **visible_options: Any,
) -> tuple[Tensor, Tensor]:
    """Gives `torch_fm_attn.attention`'s (out, lse), computed in `dtype` on the CPU, since MPS has no float64.

    The other options are those of `visibility`.
    """
    q, k, v = (tensor.cpu().to(dtype) for tensor in (q, k, v))
    batch, heads, tokens, _ = q.shape
    kv_heads, keys, value_dim = v.shape[1:]
    visible = visibility(batch, tokens, keys, **visible_options)

    scores = scaled_products(q, k, scale)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if (mask := visible_options.get("mask")) is not None and mask.dtype != torch.bool:
        scores = scores + mask.cpu().to(dtype)
    if alibi_slopes is not None:
        distances = _keys_ahead(tokens, keys, visible_options.get("kv_len")).abs()
        scores = scores - alibi_slopes.cpu().to(dtype)[..., None, None] * distances
    logits = scores.where(visible, -math.inf)
    if sinks is not None:
        logits = torch.cat([logits, sinks.cpu().to(dtype).view(heads, 1, 1).expand(batch, heads, tokens, 1)], dim=-1)

    weights = logits.softmax(dim=-1)[..., :keys].where(visible, 0)
    v = v.where(visible.any(dim=2).any(dim=1)[:, None, :, None], 0)  # a slot that nobody sees may hold NaN
    out = weights.reshape(batch, kv_heads, heads // kv_heads * tokens, keys) @ v
    return out.reshape(batch, heads, tokens, value_dim), logits.logsumexp(dim=-1)
