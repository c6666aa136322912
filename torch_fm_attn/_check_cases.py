"""The calls that `check` makes. Between them they reach every kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from . import ops
from ._attention import attention
from ._cache import KVCache
from ._tuning import tuned


def _unsplit(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with tuned(splits=1):
        return attention(q, k, v, **options)


def _split(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    with tuned(splits=11):
        return attention(q, k, v, **options)


def _through_a_cache(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """A prompt, then one token at a time."""
    batch, kv_heads, tokens, dim = k.shape
    cache = KVCache(batch, kv_heads, dim, tokens, dtype=k.dtype, device=k.device)
    steps = zip(*(rows.split([tokens - 3, 1, 1, 1], dim=2) for rows in (q, k, v)), strict=True)
    return torch.cat([cache(*step) for step in steps], dim=2)


def _through_a_ring(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """The building blocks, with an append that wraps. One query sees every key, in whatever order they lie."""
    keys, outs = k.shape[2], []
    for query, new_keys, new_values in zip(q[:, :, 0], k, v, strict=True):
        k_cache, v_cache = torch.empty_like(new_keys), torch.empty_like(new_values)
        ops.kv_append(new_keys.transpose(0, 1), new_values.transpose(0, 1), k_cache, v_cache, keys // 3)
        states = ops.flash_decode(query, k_cache, v_cache, keys, *ops.decode_plan(keys, k.shape[1]))
        outs.append(ops.flash_decode_reduce(*states))
    return torch.stack(outs).unsqueeze(2).to(q.dtype)


@dataclass(frozen=True)
class Case:
    """`run` must give `attention(q, k, v, causal=True, **options)` for a batch of two. `heads` is (H, Hkv, D)."""

    name: str
    run: Callable[..., Tensor]
    heads: tuple[int, int, int]
    tokens: int
    keys: int
    options: dict[str, Any] = field(default_factory=dict)


CASES = (
    Case("decode", _unsplit, (8, 2, 128), 1, 77),
    Case("split decode", _split, (16, 2, 256), 1, 1000, {"kv_len": torch.tensor([1000, 40])}),
    Case("prefill", _unsplit, (8, 2, 128), 100, 130, {"kv_start": torch.tensor([0, 45])}),
    Case("wide prefill", _unsplit, (4, 2, 256), 50, 50),
    Case("split prefill", _split, (9, 3, 64), 6, 1000),
    Case("cache", _through_a_cache, (9, 3, 64), 43, 43),
    Case("ring and ops", _through_a_ring, (16, 2, 256), 1, 200),
)
