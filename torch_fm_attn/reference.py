"""The definition of attention as a dense formula: slow, and the specification that every back end is tested against."""

import math

import torch
from torch import Tensor


def visibility(
    batch: int,
    tokens: int,
    keys: int,
    *,
    causal: bool = False,
    kv_len: int | Tensor | None = None,
    kv_start: int | Tensor | None = None,
) -> Tensor:
    """Whether each query sees each key: bool [B, 1, T, S], on the CPU."""

    def per_row(length: int | Tensor) -> Tensor:
        return torch.as_tensor(length).cpu().long().reshape(-1, 1, 1, 1)

    end = per_row(keys if kv_len is None else kv_len)
    key = torch.arange(keys)
    visible = (per_row(0 if kv_start is None else kv_start) <= key) & (key < end)
    if causal:
        visible = visible & (key <= end - tokens + torch.arange(tokens)[:, None])
    return visible.expand(batch, 1, tokens, keys)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    kv_len: int | Tensor | None = None,
    kv_start: int | Tensor | None = None,
    dtype: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    """Gives `torch_fm_attn.attention`'s (out, lse), computed in `dtype` on the CPU, since MPS has no float64."""
    q, k, v = (tensor.cpu().to(dtype) for tensor in (q, k, v))
    batch, heads, tokens, dim = q.shape
    kv_heads, keys = k.shape[1:3]
    visible = visibility(batch, tokens, keys, causal=causal, kv_len=kv_len, kv_start=kv_start)
    v = v.where(visible.any(dim=2).unsqueeze(-1), 0)  # a slot that nobody sees may hold NaN

    group_rows = heads // kv_heads * tokens
    products = (q.reshape(batch, kv_heads, group_rows, dim) @ k.mT).reshape(batch, heads, tokens, keys)
    scores = (products * (1 / math.sqrt(dim) if scale is None else scale)).where(visible, -math.inf)
    weights = scores.softmax(dim=-1).where(visible, 0)
    out = weights.reshape(batch, kv_heads, group_rows, keys) @ v
    return out.reshape(batch, heads, tokens, v.shape[3]), scores.logsumexp(dim=-1)
