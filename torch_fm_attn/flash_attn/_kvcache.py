"""`flash_attn_with_kvcache`: rotate the queries, append, then attend."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch.arguments import as_stored, int_or_tensor, optional_tensor, require_rank, require_tensors
from .._dispatch.call import attend, op_arguments
from .._dispatch.inference_only import depending_in_export, depending_on, detached
from .._dispatch.kv_view import KVView
from .._functional.append import append_kv
from ._translate import heads_first, plain, renamed, scoring_options, switch, their_lse, tokens_first

# What the ops' messages call the arguments.
_CALLERS_NAMES = {"position": "cache_seqlens", "kv_start": "cache_leftpad"}


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Writes k and v [B, new tokens, Hkv, D] into the caches, if given, and attends q [B, T, H, D]. It has no backward.

    Args:
        k_cache, v_cache: [at least B, S, Hkv, D], or with a `block_table`, [pages, page size, Hkv, D].
        rotary_cos, rotary_sin: [positions, pairs]. New key t is rotated as position `cache_seqlens` + t. So is query t
            if the call is causal or has a window; otherwise every query has position `cache_seqlens`.
        cache_seqlens: The slots in use before this call, padding included: an int or [B]. The default is all of them.
        cache_batch_idx: int32 [B]. The row of the caches that each batch row uses.
        cache_leftpad: [B]. The slots of padding at the start of each row.
        num_splits: How many parts the keys are split into, up to 128. With 0 the planner chooses.
        return_softmax_lse: Also return float32 [B, H, T], which is +inf for a query that sees no key.
    """
    _check_combination(k, v, rotary_cos, rotary_sin, cache_seqlens)
    wants_lse = switch("return_softmax_lse", return_softmax_lse)
    interleaved = switch("rotary_interleaved", rotary_interleaved)
    options: Any = scoring_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= {"kv_start": cache_leftpad, "num_splits": plain(num_splits)}
    given = (q, k_cache, v_cache, k, v, rotary_cos, rotary_sin)
    q, k_cache, v_cache, k, v, rotary_cos, rotary_sin = detached(given)
    q, k_cache, v_cache = heads_first("q", q), heads_first("k_cache", k_cache), heads_first("v_cache", v_cache)
    q, new = as_stored(q, k_cache), None if k is None or v is None else (heads_first("k", k), heads_first("v", v))
    table = _table(q, optional_tensor("block_table", block_table), cache_batch_idx)
    if table is None and k_cache.shape[0] == v_cache.shape[0] > q.shape[0]:
        k_cache, v_cache = k_cache[: q.shape[0]], v_cache[: q.shape[0]]
    used = k_cache.shape[2] * (1 if table is None else table.shape[1]) if cache_seqlens is None else cache_seqlens
    start = int_or_tensor("cache_seqlens", used)

    try:
        if rotary_cos is not None:
            advances = options["causal"] or options["window_size"] is not None
            q = torch.ops.fm_attn.rotate.default(q, rotary_cos, rotary_sin, *start, interleaved, advances)
        kv_len = used if new is None else _grown(used, new[0].shape[2])
        kv = KVView(k_cache, v_cache, kv_len, table)
        if new is not None:
            if not torch.compiler.is_compiling():  # tracing the attention checks it too
                torch.ops.fm_attn_internal.check_attention.default(q, k_cache, v_cache, **op_arguments(q, kv, options))
            rotary = {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "rotary_interleaved": interleaved}
            append_kv(k_cache, v_cache, *new, used, block_table=table, **rotary)
        result = depending_on(depending_in_export(attend(q, kv, options, wants_lse), *new or ()), *given)
    except (TypeError, ValueError) as error:
        names = _CALLERS_NAMES | {"kv_len": "cache_seqlens" if new is None else "cache_seqlens, after the append,"}
        names |= {} if cache_batch_idx is None else {"block_table": "cache_batch_idx"}
        raise renamed(error, names) from None
    if not wants_lse:
        return tokens_first(result)
    out, lse = result
    return tokens_first(out), their_lse(lse)


def _check_combination(k: object, v: object, rotary_cos: object, rotary_sin: object, cache_seqlens: object) -> None:
    if (k is None) != (v is None):
        raise ValueError("only one of k and v is given, but they go together")
    if k is not None and cache_seqlens is None:
        raise ValueError("k and v are given, so cache_seqlens must say where they go")
    if rotary_cos is not None or rotary_sin is not None:
        require_tensors(rotary_cos=rotary_cos, rotary_sin=rotary_sin)
        if k is None:
            raise ValueError("rotary_cos is given, so k and v must be too")


def _table(q: Tensor, block_table: Tensor | None, cache_batch_idx: Tensor | None) -> Tensor | None:
    """A row of a dense cache is a page, so choosing rows copies nothing."""
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx and block_table are both given, but only one may be")
        require_rank("block_table", block_table, "B", "pages per row")
    if cache_batch_idx is None:
        return block_table
    require_tensors(cache_batch_idx=cache_batch_idx)
    if cache_batch_idx.shape != q.shape[:1]:
        raise ValueError(f"cache_batch_idx has shape {list(cache_batch_idx.shape)}, but it must be [{q.shape[0]}]")
    return cache_batch_idx.unsqueeze(1)


def _grown(lengths: int | Tensor, tokens: int) -> int | Tensor:
    """A negative length stays invalid: its tokens were dropped, so the row would otherwise attend to stale slots."""
    if isinstance(lengths, Tensor):
        if lengths.dtype not in (torch.int32, torch.int64):  # a narrower one could wrap around
            raise TypeError(f"cache_seqlens has dtype {lengths.dtype}, but it must be int32 or int64")
        return (lengths + tokens).where(lengths >= 0, lengths)
    return lengths + tokens if lengths >= 0 else lengths
