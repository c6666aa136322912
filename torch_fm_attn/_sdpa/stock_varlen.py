"""Kernels for the ops behind `torch.nn.attention.varlen`. Stock has them only for CUDA, from flash-attn."""

import functools
from typing import Any

import torch
from torch import Tensor

from ..flash_attn._private import _flash_attn_varlen_backward, _flash_attn_varlen_forward

_KEYS_WITHOUT_STOCK = ("CPU", "MPS")


def _scoring(
    scale: float | None = None,
    window_size_left: int | None = None,
    window_size_right: int | None = None,
    **others: object,
) -> dict[str, Any]:
    for name in others:  # the dispatcher leaves out an argument that has its default
        raise NotImplementedError(f"{name} is given, but torch_fm_attn's varlen attention does not take it")
    sides = {"window_size_left": window_size_left, "window_size_right": window_size_right}
    return {"softmax_scale": scale} | {name: side for name, side in sides.items() if side is not None}


def _laid_out_like(result: Tensor, given: Tensor) -> Tensor:
    """Compiled code expects the strides that stock's fake ops declare."""
    if result.shape != given.shape or result.stride() == torch.empty_like(given, device="meta").stride():
        return result
    return torch.empty_like(given).copy_(result)


def _forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seq_q: Tensor | None,
    cu_seq_k: Any,
    max_q: int,
    max_k: int,
    dropout_p: float,
    is_causal: bool,
    return_debug_mask: bool,
    *,
    seqused_k: Tensor | None = None,
    block_table: Tensor | None = None,
    **options: Any,
) -> tuple[Tensor, ...]:
    if cu_seq_q is None or return_debug_mask:
        raise NotImplementedError("torch_fm_attn serves _flash_attention_forward only as varlen_attn calls it")
    options = _scoring(**options) | {"causal": is_causal, "block_table": block_table, "seqused_k": seqused_k}
    out, lse, _, rng_state = _flash_attn_varlen_forward(q, k, v, cu_seq_q, cu_seq_k, max_q, max_k, dropout_p, **options)
    return _laid_out_like(out, q), lse, rng_state, q.new_empty(0), q.new_empty(0)


def _forward_into(out: Tensor, *arguments: Any, **options: Any) -> Tensor:
    result, lse, *_ = _forward(*arguments, **options)
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        wanted = f"{result.dtype} {list(result.shape)}"
        raise ValueError(f"out is {out.dtype} {list(out.shape)}, but it must be {wanted}")
    out.copy_(result)
    return lse


def _backward(grad_out: Tensor, q: Tensor, k: Tensor, v: Tensor, *others: Any, **options: Any) -> tuple[Tensor, ...]:
    out, lse, *lengths_and_dropout, is_causal, rng_state, _ = others
    gradients = torch.empty_like(q), torch.empty_like(k), torch.empty_like(v)
    options = _scoring(**options) | {"causal": is_causal, "rng_state": rng_state}
    _flash_attn_varlen_backward(grad_out, q, k, v, out, lse, *gradients, *lengths_and_dropout, **options)
    return gradients


def _add(library: torch.library.Library, op: str, kernel: Any, keys: tuple[str, ...]) -> None:
    for key in keys if hasattr(torch.ops.aten, op) else ():  # torch 2.11 has no variant that writes to `out`
        library.impl(op, kernel, key, allow_override=True)


@functools.cache
def _add_lasting_backward() -> torch.library.Library:
    """It outlasts `activate()`, since a backward may run after the block that its forward ran in."""
    library = torch.library.Library("aten", "IMPL")
    _add(library, "_flash_attention_backward", _backward, _KEYS_WITHOUT_STOCK)
    return library


def add_varlen_kernels(library: torch.library.Library, strict: bool) -> None:
    on_cuda = ("CUDA",) if strict else ()
    _add(library, "_flash_attention_forward", _forward, _KEYS_WITHOUT_STOCK + on_cuda)
    _add(library, "_flash_attention_forward_no_dropout_inplace", _forward_into, _KEYS_WITHOUT_STOCK + on_cuda)
    _add(library, "_flash_attention_backward", _backward, on_cuda)
    _add_lasting_backward()
