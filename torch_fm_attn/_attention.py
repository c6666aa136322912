from typing import Any, Literal, overload

import torch
from torch import Tensor

from . import _native  # noqa: F401
from ._arguments import (
    bias_arguments,
    dropout_arguments,
    flag,
    int_or_tensor,
    is_dtensor,
    operands,
    optional_length,
    optional_number,
    optional_tensor,
    paged_operands,
)

attention_op = torch.ops.fm_attn.attention.default
output_only_op = torch.ops.fm_attn_internal.attention.default._op  # `_op` is what calling an op calls
NO_DROPOUT = (0, None)  # a float here would make a dynamic compile trace twice


def op_arguments(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    causal: bool = False,
    scale: float | None = None,
    mask: Tensor | None = None,
    window_size: tuple[int, int] | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    kv_len: int | Tensor | None = None,
    kv_start: int | Tensor | None = None,
    block_table: Tensor | None = None,
    dropout: tuple[Any, ...] = (),
    *,
    check_kv_len: bool = True,
    ring: bool = False,
    exponents: tuple[Tensor, Tensor] | None = None,
    num_splits: int = 0,
) -> tuple[Any, ...]:
    """The attention op's arguments. Each costs the dispatcher time, so a run of defaults at the end is left out."""
    arguments = (q, k, v, flag("causal", causal), optional_number("scale", scale), *optional_length("kv_len", kv_len))
    has_none = mask is window_size is softcap is sinks is alibi_slopes is kv_start is block_table is exponents is None
    if has_none and check_kv_len and not (ring or dropout or num_splits):
        return arguments
    if mask is not None and is_causal_bias(mask):
        raise TypeError("mask is a CausalBias, which holds no data: pass causal=True")
    return (
        *arguments,
        *((0, None) if kv_start is None else int_or_tensor("kv_start", kv_start)),
        optional_tensor("mask", mask),
        *bias_arguments(window_size, softcap, sinks, alibi_slopes),
        *(check_kv_len, ring, *(dropout or NO_DROPOUT)),
        *(optional_tensor("block_table", block_table), *(exponents or (None, None)), num_splits),
    )


def is_causal_bias(mask: object) -> bool:
    """By name, since importing `torch.nn.attention.bias` imports the whole compiler."""
    return type(mask).__name__ == "CausalBias"


def needs_gradient(arguments: tuple[Any, ...]) -> bool:
    if not torch.is_grad_enabled():
        return False
    if torch.compiler.is_dynamo_compiling():  # it cannot trace the faster way
        return any(isinstance(given, Tensor) and given.requires_grad for given in arguments)
    return torch._C._any_requires_grad(*arguments)


def _refuse_gradient_transforms() -> None:
    """PyTorch cannot apply them to an op's registered rule, and its own message does not say so."""
    transforms = [interpreter.key() for interpreter in torch._C._functorch.get_interpreter_stack()]
    if torch.is_grad_enabled() and torch._C._functorch.TransformType.Grad in transforms:
        raise NotImplementedError(
            "torch_fm_attn does not work under torch.func's grad, vjp or jacrev: use backward() or torch.autograd.grad"
        )


def call_op(op: Any, arguments: tuple[Any, ...]) -> Any:
    if torch.compiler.is_compiling() or torch.is_inference_mode_enabled():
        return op(*arguments)
    if torch._C._are_functorch_transforms_active():  # under vmap a tensor hides that it requires a gradient
        _refuse_gradient_transforms()
        return op(*arguments)
    if needs_gradient(arguments):
        return op(*arguments)
    with torch._C._AutoDispatchBelowAutograd():  # the autograd rule is Python, and costs more than the op itself
        return op(*arguments)


def run_op(op: Any, arguments: tuple[Any, ...], return_lse: bool) -> Tensor | tuple[Tensor, Tensor]:
    wants_lse = flag("return_lse", return_lse)
    out, row_max, row_log_sum = call_op(op, arguments)
    if type(out) is not Tensor and is_dtensor(out):
        from .distributed import in_declared_order

        out = in_declared_order(out)
    return (out, row_max + row_log_sum) if wants_lse else out


def is_traced() -> bool:
    """Whatever may trace or transform a call must see the public op."""
    return bool(
        torch.compiler.is_compiling()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._are_functorch_transforms_active()
    )


def run_attention(arguments: tuple[Any, ...], return_lse: bool = False) -> Any:
    if return_lse is not False or is_traced() or type(arguments[0]) is not Tensor or needs_gradient(arguments):
        return run_op(attention_op, arguments, return_lse)
    return output_only_op(*arguments)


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
    mask: Tensor | None = None,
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
            is added to the scores, and hides a key with -inf. Tiles that it hides are skipped.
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
    options = (causal, scale, mask, window_size, softcap, sinks, alibi_slopes, kv_len, kv_start, block_table)
    q, k, v = operands(q, k, v) if block_table is None else paged_operands(q, k, v)
    return run_attention(op_arguments(q, k, v, *options, dropout_arguments(dropout_p, q)), return_lse)
