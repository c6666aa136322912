"""The two forward calls, in flash-attn's layouts. With `wants_lse` they give the output, the lse and None."""

from typing import Any

from torch import Tensor

from .._dispatch.arguments import operands, require_rank, require_tensors
from .._dispatch.call import attend, attend_packed
from .._dispatch.kv_view import KVView
from ._translate import heads_first, plain, their_lse, tokens_first


def batched_forward(q: Tensor, k: Tensor, v: Tensor, options: Any, wants_lse: bool) -> Any:
    q, k, v = operands(heads_first("q", q), heads_first("k", k), heads_first("v", v))
    result = attend(q, KVView(k, v), options, wants_lse)
    return (tokens_first(result[0]), their_lse(result[1]), None) if wants_lse else tokens_first(result)


def _lengths_in_pages(cu_seqlens_q: Tensor, cu_seqlens_k: Tensor) -> Tensor:
    require_tensors(cu_seqlens_q=cu_seqlens_q, cu_seqlens_k=cu_seqlens_k)
    require_rank("cu_seqlens_k", cu_seqlens_k, "sequences + 1")
    if cu_seqlens_k.shape != cu_seqlens_q.shape:
        raise ValueError(
            f"cu_seqlens_k has shape {list(cu_seqlens_k.shape)}, but it must match cu_seqlens_q's, "
            f"{list(cu_seqlens_q.shape)}"
        )
    return cu_seqlens_k[1:] - cu_seqlens_k[:-1]


def packed_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    lengths: tuple[Tensor, Any, int, int],
    options: Any,
    wants_lse: bool,
    block_table: Tensor | None,
    kv_len: Tensor | None = None,
) -> Any:
    """`lengths` is the two `cu_seqlens` and the two `max_seqlen`."""
    cu_seqlens_q, cu_seqlens_k, *bounds = lengths
    if block_table is not None:
        kv_len = _lengths_in_pages(cu_seqlens_q, cu_seqlens_k) if kv_len is None else kv_len
        k, v, cu_seqlens_k = heads_first("k", k), heads_first("v", v), None
    q, k, v = operands(q, k, v, block_table is not None)
    kv = KVView(k, v, kv_len, block_table)
    result = attend_packed(q, kv, (cu_seqlens_q, cu_seqlens_k), plain(bounds), options, wants_lse)
    return (result[0], their_lse(result[1]), None) if wants_lse else result
