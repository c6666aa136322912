from typing import Any, Literal, overload

import torch
from torch import Tensor

from . import _native  # noqa: F401
from ._arguments import autocast, flag, int_or_tensor, optional_scale, require_tensors

_attention_op = torch.ops.fm_attn.attention.default


def op_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool,
    scale: float | None,
    kv_len: int | Tensor | None,
    kv_start: int | Tensor | None,
) -> tuple[Any, ...]:
    """The attention op's arguments, up to `kv_start_tensor`."""
    if kv_len is None or isinstance(kv_len, Tensor):
        length: tuple[int | None, Tensor | None] = (None, kv_len)
    else:
        length = int_or_tensor("kv_len", kv_len)
    start = (0, None) if kv_start is None else int_or_tensor("kv_start", kv_start)
    return (q, k, v, flag("causal", causal), optional_scale(scale), *length, *start)


def run_attention(arguments: tuple[Any, ...], return_lse: bool) -> Tensor | tuple[Tensor, Tensor]:
    wants_lse = flag("return_lse", return_lse)
    out, row_max, row_log_sum = _attention_op(*arguments)
    return (out, row_max + row_log_sum) if wants_lse else out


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
    kv_len: int | Tensor | None = None,
    kv_start: int | Tensor | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attends q [B, H, T, D] to k [B, Hkv, S, D] and v [B, Hkv, S, Dv], giving [B, H, T, Dv].

    Query head h reads key/value head h // (H / Hkv). A query that sees no key gives zeros, and an lse of -inf.

    Args:
        causal: Each query sees keys up to its own position. The queries are the last T of the `kv_len` tokens.
        scale: Multiplies q.k. The default is 1 / sqrt(D).
        kv_len: Only the slots below it count. An int, or an integer tensor (scalar or [B]) on q's device, which is
            never read back from a GPU. The default is S.
        kv_start: Only the slots from it on count, as with left padding. It takes the same forms.
        return_lse: Also return each row's log of the sum of exponentials, float32 [B, H, T].
    """
    require_tensors(q=q, k=k, v=v)
    arguments = op_arguments(autocast(q), autocast(k), autocast(v), causal, scale, kv_len, kv_start)
    return run_attention(arguments, return_lse)
