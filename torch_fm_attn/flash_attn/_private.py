"""flash-attn's private functions, in their form since 2.7. Code that merges partial results calls them for the lse."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch.call import op_arguments
from .._dispatch.kv_view import KVView
from .._dispatch.options import draw_seed
from ._forward import batched_forward, packed_forward
from ._translate import heads_first, our_statistics, plain, scoring_options

Forward = tuple[Any, ...]  # the output, the lse, None for the probabilities, and the dropout's state


def _with_dropout(options: dict[str, Any], dropout_p: float, rng_state: Tensor | None) -> Any:
    if not plain(dropout_p):
        return options
    if rng_state is None:
        raise ValueError("dropout_p is above 0, so rng_state must be the forward's")
    return options | {"dropout_p": plain(dropout_p), "dropout_seed": rng_state[0]}


def _without_autocast(q: Tensor) -> torch.autocast:
    """The caller hands its own q, k and v to the backward, so the output must have their dtype."""
    return torch.autocast(q.device.type, enabled=False)


def _rng_state(dropout_p: float, q: Tensor) -> Tensor:
    """int64 [2], like flash-attn's. Our seed needs only the first entry."""
    return draw_seed(q.device).repeat(2) if plain(dropout_p) else q.new_zeros(2, dtype=torch.int64)


def _write(buffers: tuple[Tensor | None, ...], gradients: list[Tensor]) -> None:
    for name, buffer, gradient in zip(("dq", "dk", "dv"), buffers, gradients, strict=True):
        if buffer is not None and buffer.shape != gradient.shape:
            raise ValueError(f"{name} has shape {list(buffer.shape)}, but it must be {list(gradient.shape)}")
    for buffer, gradient in zip(buffers, gradients, strict=True):
        if buffer is not None:
            buffer.copy_(gradient)


def _flash_attn_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
) -> Forward:
    scoring = scoring_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    state = _rng_state(dropout_p, q)
    options = _with_dropout(scoring, dropout_p, state)
    with _without_autocast(q):
        return *batched_forward(q, k, v, options, True), state


def _flash_attn_varlen_forward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    return_softmax: bool = False,
    block_table: Tensor | None = None,
    leftpad_k: Tensor | None = None,
    seqused_k: Tensor | None = None,
    zero_tensors: bool = False,  # tokens outside every sequence always give zeros
) -> Forward:
    if leftpad_k is not None:
        raise NotImplementedError("leftpad_k is given, but packed sequences take no padding: use cu_seqlens_k")
    scoring = scoring_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    state = _rng_state(dropout_p, q)
    options = _with_dropout(scoring, dropout_p, state)
    lengths = cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k
    with _without_autocast(q):
        return *packed_forward(q, k, v, lengths, options, True, block_table, seqused_k), state


@torch.no_grad()
def _flash_attn_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    rng_state: Tensor | None = None,
) -> Tensor:
    """Writes dq, dk and dv, and returns each row's sum of dout x out. `out` and the lse may cover more keys than k."""
    scoring = scoring_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options = _with_dropout(scoring, dropout_p, rng_state)
    dout, out, q, k, v = map(heads_first, ("dout", "out", "q", "k", "v"), (dout, out, q, k, v))
    *gradients, row_delta, _ = torch.ops.fm_attn.attention_backward.default(
        dout, None, out, *our_statistics(softmax_lse), None, q, k, v, **op_arguments(q, KVView(k, v), options)
    )
    _write((dq, dk, dv), [gradient.transpose(1, 2) for gradient in gradients])
    return row_delta


@torch.no_grad()
def _flash_attn_varlen_backward(
    dout: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    softmax_lse: Tensor,
    dq: Tensor | None,
    dk: Tensor | None,
    dv: Tensor | None,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float,
    softmax_scale: float | None,
    causal: bool,
    window_size_left: int = -1,
    window_size_right: int = -1,
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    rng_state: Tensor | None = None,
    zero_tensors: bool = False,
) -> Tensor:
    """`_flash_attn_backward` for packed sequences."""
    scoring = scoring_options(softmax_scale, causal, (window_size_left, window_size_right), softcap, alibi_slopes)
    options = _with_dropout(scoring, dropout_p, rng_state)
    inputs = q, k, v, cu_seqlens_q, cu_seqlens_k, *plain((max_seqlen_q, max_seqlen_k))
    *gradients, row_delta, _ = torch.ops.fm_attn.varlen_attention_backward.default(
        dout, None, out, *our_statistics(softmax_lse), None, *inputs, **op_arguments(q, KVView(k, v), options)
    )
    _write((dq, dk, dv), gradients)
    return row_delta


def _get_block_size_n(device: torch.device, head_dim: int, is_dropout: bool, is_causal: bool) -> int:
    """Callers cut the returned probabilities into blocks of this many keys. We return none, so any size serves."""
    return 128
