"""Appends to a cache that the caller owns: a pool of pages, or dense rows that each have their own length."""

import torch
from torch import Tensor

from .._dispatch.arguments import as_stored, flag, int_or_tensor, needs_gradient, optional_tensor, require_tensors


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    position: int | Tensor,
    *,
    block_table: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = False,
) -> None:
    """Writes token t of k [B, Hkv, T, D] and v [B, Hkv, T, Dv] to slot position[b] + t of row b, in place.

    Args:
        k_cache, v_cache: [B, Hkv, S, D] and [B, Hkv, S, Dv], with any strides.
        position: An int, or an integer tensor (scalar or [B]) on k's device, which is never read back from a GPU. There
            a token that has no slot is dropped. Elsewhere it raises.
        block_table: int32 [B, pages per row]. The caches are then pools, as in `attention`.
        rotary_cos, rotary_sin: [positions, pairs], in float32 or k's dtype. The first 2 x pairs columns of each key are
            rotated by the angles of its position.
        rotary_interleaved: Pair i is columns 2i and 2i + 1. Otherwise it is columns i and pairs + i.
    """
    require_tensors(k_cache=k_cache, v_cache=v_cache, k=k, v=v)
    table = optional_tensor("block_table", block_table)
    angles = optional_tensor("rotary_cos", rotary_cos), optional_tensor("rotary_sin", rotary_sin)
    # With no result, there is nothing whose backward could raise.
    if needs_gradient(k_cache, v_cache, k, v, *angles):
        raise NotImplementedError(
            "an argument requires a gradient, but append_kv is for inference only: call it under torch.no_grad()"
        )
    torch.ops.fm_attn.cache_append.default(
        *(as_stored(k, k_cache), as_stored(v, v_cache), k_cache, v_cache, *int_or_tensor("position", position)),
        block_table=table,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_interleaved=flag("rotary_interleaved", rotary_interleaved),
        check_position=True,
    )
