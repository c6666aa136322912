"""Between padded batches, [B, T, ...], and the packed tokens of the varlen functions. Gradients flow through all.

The number of real tokens decides a shape, so unpadding waits for the GPU.
"""

from importlib import import_module
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Zeros, except that row `indices[i]` is `values[i]`."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


# flash-attn makes those three from autograd functions, and some callers use these.
IndexFirstAxis = SimpleNamespace(apply=index_first_axis)
IndexFirstAxisResidual = SimpleNamespace(apply=index_first_axis_residual)
IndexPutFirstAxis = SimpleNamespace(apply=index_put_first_axis)


def __getattr__(name: str) -> Any:
    """Callers import einops' functions through this module, as flash-attn happens to allow."""
    if name not in ("rearrange", "repeat"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("einops"), name)


def _check_mask(name: str, mask: Tensor, hidden_states: Tensor) -> None:
    if mask.shape != hidden_states.shape[:2]:
        raise ValueError(f"{name} has shape {list(mask.shape)}, but it must be {list(hidden_states.shape[:2])}")


def _packed(hidden_states: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero().squeeze(1)
    starts = torch.cat([lengths.new_zeros(1), lengths]).cumsum(0, dtype=torch.int32)
    longest = int(lengths.max()) if len(lengths) else 0
    return index_first_axis(hidden_states.flatten(0, 1), indices), indices, starts, longest


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens that either mask [B, T] marks.

    Returns them, their indices among the B x T, `cu_seqlens`, the longest length, and each row's count of
    `attention_mask` alone.
    """
    _check_mask("attention_mask", attention_mask, hidden_states)
    kept = used = attention_mask != 0
    if unused_mask is not None:
        _check_mask("unused_mask", unused_mask, hidden_states)
        kept = used | (unused_mask != 0)
    return *_packed(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """For rows that each hold several sequences, then padding. A row of the mask lists their lengths, then zeros.

    Returns the first four results of `unpad_input`.
    """
    lengths = attention_mask_in_length
    _check_mask("attention_mask_in_length", lengths, hidden_states)
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _packed(hidden_states, kept, lengths[lengths != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`, with zeros for the padding."""
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
