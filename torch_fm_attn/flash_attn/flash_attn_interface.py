"""flash-attn 2's attention functions. docs/flash-attn.md lists the differences."""

from torch import Tensor

from .._dispatch.arguments import require_rank, require_tensors
from .._functional.attention import attention, varlen_attention
from ._kvcache import flash_attn_with_kvcache as flash_attn_with_kvcache
from ._translate import heads_first, plain, scoring_options, switch, tokens_first


def _check_switches(deterministic: bool, return_attn_probs: bool) -> None:
    switch("deterministic", deterministic)  # either is satisfied, as the backward always is
    if switch("return_attn_probs", return_attn_probs):
        raise NotImplementedError(
            "return_attn_probs is True, but the probabilities are never stored: for the lse, pass return_lse=True to "
            "torch_fm_attn.attention or varlen_attention"
        )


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
) -> Tensor:
    """Attends q [B, T, H, D] to k and v [B, S, Hkv, D], giving [B, T, H, D]. The queries are the last T tokens."""
    _check_switches(deterministic, return_attn_probs)
    options = scoring_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    rows = heads_first("q", q), heads_first("k", k), heads_first("v", v)
    return tokens_first(attention(*rows, dropout_p=plain(dropout_p), **options))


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
) -> Tensor:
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
) -> Tensor:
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
) -> Tensor:
    """Attends sequences packed end to end: q [tokens, H, D], and k and v [tokens, Hkv, D].

    With a `block_table`, k and v are [pages, page size, Hkv, D], and `cu_seqlens_k` gives only the lengths.
    """
    _check_switches(deterministic, return_attn_probs)
    options = scoring_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options["dropout_p"] = plain(dropout_p)
    bounds = plain((max_seqlen_q, max_seqlen_k))
    if block_table is None:
        return varlen_attention(q, k, v, cu_seqlens_q, cu_seqlens_k, *bounds, **options)
    require_tensors(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    require_rank("cu_seqlens_k", cu_seqlens_k, "sequences + 1")
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        raise ValueError(
            f"cu_seqlens_k has shape {list(cu_seqlens_k.shape)}, but it must match cu_seqlens_q's, "
            f"{list(cu_seqlens_q.shape)}"
        )
    options |= {"block_table": block_table, "kv_len": cu_seqlens_k[1:] - cu_seqlens_k[:-1]}
    return varlen_attention(q, heads_first("k", k), heads_first("v", v), cu_seqlens_q, None, *bounds, **options)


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
) -> Tensor:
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
) -> Tensor:
    """`flash_attn_varlen_func` for qkv [tokens, 3, H, D]."""
    options = (dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs)
    q, k, v = _unpacked("qkv", qkv, "tokens")
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)
