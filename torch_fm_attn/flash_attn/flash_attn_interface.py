"""flash-attn 2's attention functions. docs/flash-attn.md lists the differences."""

from typing import Any

from torch import Tensor

from .._dispatch.arguments import require_rank, require_tensors
from . import _private
from ._forward import batched_forward, packed_forward
from ._kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from ._translate import plain, scoring_options, switch

_flash_attn_forward = _wrapped_flash_attn_forward = _private._flash_attn_forward
_flash_attn_backward = _wrapped_flash_attn_backward = _private._flash_attn_backward
_flash_attn_varlen_forward = _wrapped_flash_attn_varlen_forward = _private._flash_attn_varlen_forward
_flash_attn_varlen_backward = _wrapped_flash_attn_varlen_backward = _private._flash_attn_varlen_backward
_get_block_size_n = _private._get_block_size_n


def _training_options(dropout_p: float, deterministic: bool) -> dict[str, Any]:
    switch("deterministic", deterministic)  # either is satisfied, as the backward always is
    return {"dropout_p": plain(dropout_p)}


def _unpacked(name: str, packed: Tensor, *outer: str) -> tuple[Tensor, ...]:
    """`name` has a letter for each part."""
    require_tensors(**{name: packed})
    require_rank(name, packed, *outer, str(len(name)), "heads", "head size")
    if packed.shape[-3] != len(name):
        raise ValueError(f"{name} has shape {list(packed.shape)}, but dimension {len(outer)} must be {len(name)}")
    return packed.unbind(-3)


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attends q [B, T, H, D] to k and v [B, S, Hkv, D], giving [B, T, H, D]. The queries are the last T tokens.

    With `return_attn_probs` it gives that, the lse [B, H, T], and None in place of the probabilities.
    """
    options = scoring_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, deterministic)
    return batched_forward(q, k, v, options, switch("return_attn_probs", return_attn_probs))


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for kv [B, S, 2, Hkv, D]."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = _unpacked("kv", kv, "batch", "tokens")
    return flash_attn_func(q, k, v, *options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` for qkv [B, T, 3, H, D]."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = _unpacked("qkv", qkv, "batch", "tokens")
    return flash_attn_func(q, k, v, *options)


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attends sequences packed end to end: q [tokens, H, D], and k and v [tokens, Hkv, D].

    With a `block_table`, k and v are [pages, page size, Hkv, D], and `cu_seqlens_k` gives only the lengths.
    """
    options = scoring_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options |= _training_options(dropout_p, deterministic)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    return packed_forward(q, k, v, lengths, options, switch("return_attn_probs", return_attn_probs), block_table)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for kv [tokens, 2, Hkv, D]."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    k, v = _unpacked("kv", kv, "tokens")
    return flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, *options)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` for qkv [tokens, 3, H, D]."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = _unpacked("qkv", qkv, "tokens")
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)
