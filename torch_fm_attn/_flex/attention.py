"""`flex_attention`."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .._compat.pytorch import is_traced, without_wrapper
from .._dispatch.arguments import flag, is_dtensor, needs_gradient, operands, optional_number, require_rank
from .._dispatch.call import run_with_statistics
from .._dispatch.stats import count_call
from . import gradients  # noqa: F401  (registers the op's gradient)
from .block_mask import blocks_of
from .record import record
from .trace import Trace

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import AuxRequest, BlockMask

_flex_op = torch.ops.fm_attn.flex_attention.default
_output_only_op = without_wrapper(torch.ops.fm_attn_internal.flex_attention.default)

_ANY_LENGTH = 1 << 30  # the block size of stock's mask that hides nothing


def _checked_rows(query: Tensor, key: Tensor, value: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    q, k, v = operands(query, key, value)
    for name, rows in (("query", q), ("key", k), ("value", v)):
        if rows.is_nested:
            raise NotImplementedError(f"{name} is a nested tensor: use varlen_attention, or a mask of documents")
        require_rank(name, rows, "B", "heads", "tokens", "head size")
    if is_dtensor(q):
        raise NotImplementedError(
            "query is a DTensor, but flex_attention needs whole tensors: each shard's b and h start at 0"
        )
    if not flag("enable_gqa", enable_gqa) and q.shape[1] != k.shape[1]:
        raise ValueError(f"query has {q.shape[1]} heads and key has {k.shape[1]}, so enable_gqa must be True")
    if q.shape[0] != 1 and k.shape[0] == v.shape[0] == 1:
        return q, k.expand(q.shape[0], -1, -1, -1), v.expand(q.shape[0], -1, -1, -1)
    return q, k, v


def _check_block_mask(block_mask: "BlockMask", q: Tensor, k: Tensor) -> None:
    if not hasattr(block_mask, "kv_num_blocks"):
        raise TypeError(f"block_mask is a {type(block_mask).__name__}, but it must be a BlockMask or None")
    if block_mask.kv_num_blocks.device != q.device:
        raise ValueError(
            f"block_mask is on {block_mask.kv_num_blocks.device}, but it must be on query's device, {q.device}"
        )
    tokens, keys = block_mask.seq_lengths
    if (tokens != q.shape[2] or keys != k.shape[2]) and block_mask.BLOCK_SIZE[0] != _ANY_LENGTH:
        raise ValueError(
            f"block_mask is for {tokens} queries and {keys} keys, but there are {q.shape[2]} and {k.shape[2]}: "
            "make one for these lengths, or set the seq_lengths of a sliced one"
        )


def op_arguments(
    q: Tensor, k: Tensor, v: Tensor, score_mod: Any, block_mask: "BlockMask | None", scale: float | None
) -> tuple[Any, ...]:
    trace, blocks, block_size = Trace(q.device), None, [0, 0]
    if score_mod is not None:
        record(trace, "score_mod", score_mod)
    if block_mask is not None:
        _check_block_mask(block_mask, q, k)
        record(trace, "mask_mod", block_mask.mask_mod)
        blocks, block_size = blocks_of(block_mask, k.shape[2]), list(block_mask.BLOCK_SIZE)
    program = trace.text(), trace.integers, trace.reals
    return q, k, v, optional_number("scale", scale), *program, blocks, block_size, *trace.captured


def flex_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    score_mod: Callable[..., Tensor] | None = None,
    block_mask: "BlockMask | None" = None,
    scale: float | None = None,
    enable_gqa: bool = False,
    return_lse: bool = False,
    kernel_options: Any = None,
    *,
    return_aux: "AuxRequest | None" = None,
) -> Any:
    """Stock's `flex_attention` on our kernels. It needs no `torch.compile`, and has a backward on every device.

    Attends query [B, H, T, D] to key [B, Hkv, S, D] and value [B, Hkv, S, Dv]. docs/flex.md lists what the functions
    may do. Gradients flow to query, key, value and the float tensors that `score_mod` captures.

    Args:
        score_mod: Takes (score, b, h, q_idx, kv_idx), and gives the score that the softmax takes.
        block_mask: Stock's `BlockMask`. A key is visible if its block is full, or is partial and `mask_mod` allows it.
        scale: Multiplies q.k before `score_mod`. The default is 1 / sqrt(D).
        enable_gqa: Allows Hkv to be less than H.
        return_lse: Also return each row's log of the sum of exponentials, float32 [B, H, T].
        kernel_options: These tune stock's Triton kernels, and have no effect here.
        return_aux: With stock's `AuxRequest`, also return its `AuxOutput`.
    """
    if flag("return_lse", return_lse) and return_aux is not None:
        raise ValueError("return_lse and return_aux are both given: use return_aux=AuxRequest(lse=True) alone")
    inputs = op_arguments(*_checked_rows(query, key, value, enable_gqa), score_mod, block_mask, scale)
    wants_statistics = return_lse or return_aux is not None
    if not (wants_statistics or is_traced() or type(inputs[0]) is not Tensor or needs_gradient(*inputs)):
        out = _output_only_op(*inputs)
        count_call()
        return out
    out, row_max, row_log_sum = run_with_statistics(_flex_op, inputs, {})
    count_call()
    if return_aux is None:
        return (out, row_max + row_log_sum) if return_lse else out
    from torch.nn.attention.flex_attention import AuxOutput

    return out, AuxOutput(row_max + row_log_sum if return_aux.lse else None, row_max if return_aux.max_scores else None)
