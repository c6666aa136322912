"""`attention`, and `varlen_attention` for sequences that lie end to end."""

from typing import Any, Literal, overload

from torch import Tensor

from .._dispatch.arguments import operands
from .._dispatch.call import attend, attend_packed, run_attention
from .._dispatch.kv_view import KVView
from .._dispatch.options import Options, option_arguments
from .._dispatch.prepared_mask import PreparedMask


@overload
def attention(q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[False] = False, **options: Any) -> Tensor: ...
@overload
def attention(
    q: Tensor, k: Tensor, v: Tensor, *, return_lse: Literal[True], **options: Any
) -> tuple[Tensor, Tensor]: ...
def attention(  # type: ignore[misc]
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | PreparedMask | None = None,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    kv_len: int | Tensor | None = None,
    kv_start: int | Tensor | None = None,
    block_table: Tensor | None = None,
    dropout_p: float = 0,  # with dynamic shapes, a float would make torch.compile trace every caller twice
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends q [B, H, T, D] to k [B, Hkv, S, D] and v [B, Hkv, S, Dv], giving [B, H, T, Dv].

    Query head h reads key/value head h // (H / Hkv). A query that sees no key gives zeros, and an lse of -inf.
    Gradients flow from the output and the lse to q, k, v, a float mask and sinks.

    Args:
        causal: Each query sees keys up to its own position. The queries are the last T of the `kv_len` tokens.
        scale: Multiplies q.k. The default is 1 / sqrt(D).
        mask: Broadcasts to [B, H, T, S]. A bool one is True where a key is visible. A float one (float32 or q's dtype)
            is added to the scores, and hides a key with -inf. Tiles that it hides are skipped. Calls that share
            a mask can take it from `prepare_mask`.
        window_size: (left, right). A query sees that many positions on each side of its own; -1 leaves a side open.
        softcap: Turns each scaled score s into softcap * tanh(s / softcap).
        sinks: [H]. One more logit for each head, whose value is zero.
        alibi_slopes: [H] or [B, H]. Each score loses its head's slope times the distance between query and key.
        kv_len: Only the slots below it count. An int, or an integer tensor (scalar or [B]) on q's device, which is
            never read back from a GPU. The default is S.
        kv_start: Only the slots from it on count, as with left padding. It takes the same forms.
        block_table: int32 [B, pages per row]. k and v are then pools, [pages, Hkv, page size, D], whose page size is a
            multiple of 16. It needs `kv_len`, and entries past that are never read.
        dropout_p: The chance, below 1, that a probability is zeroed. The others are divided by 1 - dropout_p. It
            applies whenever it is above 0, and takes its seed from PyTorch's generator (on mps, the CPU's).
        return_lse: Also return each row's log of the sum of exponentials, float32 [B, H, T].
    """
    q, k, v = operands(q, k, v, block_table is not None)
    options: Options = {
        "causal": causal,
        "scale": scale,
        "mask": mask,
        "window_size": window_size,
        "softcap": softcap,
        "sinks": sinks,
        "alibi_slopes": alibi_slopes,
        "kv_start": kv_start,
        "dropout_p": dropout_p,
    }
    if kv_len is None and block_table is None:  # a view would add nothing, and a twentieth to a small call's time
        return run_attention(q, k, v, option_arguments(options, q), return_lse)
    return attend(q, KVView(k, v, kv_len, block_table), options, return_lse)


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
    q, k, v = operands(q, k, v, block_table is not None)
    options: Options = {
        "causal": causal,
        "scale": scale,
        "window_size": window_size,
        "softcap": softcap,
        "sinks": sinks,
        "alibi_slopes": alibi_slopes,
        "dropout_p": dropout_p,
    }
    starts, bounds = (cu_seqlens_q, cu_seqlens_k), (max_seqlen_q, max_seqlen_k)
    return attend_packed(q, KVView(k, v, kv_len, block_table), starts, bounds, options, return_lse)
