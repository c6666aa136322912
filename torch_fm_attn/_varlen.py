from typing import Any

import torch
from torch import Tensor

from ._arguments import (
    bias_arguments,
    dropout_arguments,
    flag,
    integer,
    operands,
    optional_length,
    optional_number,
    optional_tensor,
    paged_operands,
    require_tensors,
)
from ._attention import NO_DROPOUT, run_op


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int,
    max_seqlen_k: int,
    *,
    causal: bool = False,
    scale: float | None = None,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    kv_len: int | Tensor | None = None,
    block_table: Tensor | None = None,
    dropout_p: float = 0,
    return_lse: bool = False,
) -> Any:
    """Attends sequences packed end to end: q [tokens, H, D], k [tokens, Hkv, D] and v [tokens, Hkv, Dv].

    Each sequence counts as a batch row of `attention`, whose options these are. The result is [tokens, H, Dv], and the
    lse [H, tokens]. Query tokens past the last sequence give zeros.

    Args:
        cu_seqlens_q, cu_seqlens_k: Where each sequence starts, and then where the last one ends: integer tensors on
            q's device, which are never read back from a GPU. The first query sequence starts at 0.
        max_seqlen_q, max_seqlen_k: Bounds on a sequence's queries and keys.
        kv_len: How many of each sequence's keys count, if not all.
        block_table: With it, k and v are page pools, `kv_len` gives the lengths, and `cu_seqlens_k` is None.
    """
    require_tensors(cu_seqlens_q=cu_seqlens_q)
    rows = operands(q, k, v) if block_table is None else paged_operands(q, k, v)
    arguments = (
        *(*rows, cu_seqlens_q, optional_tensor("cu_seqlens_k", cu_seqlens_k)),
        *(integer("max_seqlen_q", max_seqlen_q), integer("max_seqlen_k", max_seqlen_k)),
        *(flag("causal", causal), optional_number("scale", scale), *optional_length("kv_len", kv_len)),
        *bias_arguments(window_size, softcap, sinks, alibi_slopes),
        *(dropout_arguments(dropout_p, q) or NO_DROPOUT),
        optional_tensor("block_table", block_table),
    )
    return run_op(torch.ops.fm_attn.varlen_attention.default, arguments, return_lse)
