"""Calls the attention ops, by the fastest route that autograd and tracing allow."""

from typing import Any

import torch
from torch import Tensor

from .._compat.pytorch import below_autograd, is_traced, is_transformed, without_wrapper
from .arguments import flag, integer, is_dtensor, needs_gradient, optional_tensor, tensor
from .kv_view import KVView, view_arguments
from .options import Options, option_arguments
from .stats import count_call

_attention_op = torch.ops.fm_attn.attention.default
_output_only_op = without_wrapper(torch.ops.fm_attn_internal.attention.default)


def op_arguments(q: Tensor, kv: KVView, options: Options) -> dict[str, Any]:
    """What the attention op takes after q, k and v."""
    return option_arguments(options, q) | view_arguments(kv)


def attend(q: Tensor, kv: KVView, options: Options, return_lse: bool = False) -> Any:
    return run_attention(q, kv.k, kv.v, op_arguments(q, kv, options), return_lse)


def run_attention(q: Tensor, k: Tensor, v: Tensor, named: dict[str, Any], return_lse: bool = False) -> Any:
    causal = named.pop("causal", False)  # as the only keyword, it would cost half a microsecond
    if return_lse is not False or is_traced() or type(q) is not Tensor or needs_gradient(q, k, v, *named.values()):
        return run_public_op(_attention_op, (q, k, v, causal), named, return_lse)
    out = _output_only_op(q, k, v, causal, **named)
    count_call()
    return out


def attend_packed(
    q: Tensor, kv: KVView, starts: tuple[Any, Any], bounds: tuple[Any, Any], options: Options, return_lse: bool
) -> Any:
    """`starts` and `bounds` are the `cu_seqlens` and the `max_seqlen` of the queries and of the keys."""
    inputs = q, kv.k, kv.v, tensor("cu_seqlens_q", starts[0]), optional_tensor("cu_seqlens_k", starts[1])
    longest = integer("max_seqlen_q", bounds[0]), integer("max_seqlen_k", bounds[1])
    named = op_arguments(q, kv, options)
    return run_public_op(torch.ops.fm_attn.varlen_attention.default, (*inputs, *longest), named, return_lse)


def run_with_statistics(op: Any, inputs: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if not _may_skip_autograd(*inputs, *named.values()):
        return op(*inputs, **named)
    with below_autograd():  # the autograd rule is Python, and costs more than the op itself
        return op(*inputs, **named)


def run_public_op(op: Any, inputs: tuple[Any, ...], named: dict[str, Any], return_lse: bool) -> Any:
    """For `attention` and `varlen_attention`, which give the output and two statistics."""
    wants_lse = flag("return_lse", return_lse)
    out, row_max, row_log_sum = run_with_statistics(op, inputs, named)
    count_call()
    if type(out) is not Tensor and is_dtensor(out):
        from .sharding import in_declared_order

        out = in_declared_order(out)
    return (out, row_max + row_log_sum) if wants_lse else out


def _may_skip_autograd(*arguments: object) -> bool:
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return False
    return not (is_transformed() or needs_gradient(*arguments))  # under vmap a tensor hides that it requires a gradient
