"""RoPE, by the kernel that rotates a cache's keys."""

from typing import Any

import torch
from torch import Tensor

from ...._compat.pytorch import is_view
from ...._dispatch.arguments import int_or_tensor, length, needs_gradient, require_rank, require_tensors
from ..._translate import heads_first, plain, renamed, switch

# What the op's messages call the arguments.
_CALLERS_NAMES = {"q": "x", "rotary_cos": "cos", "rotary_sin": "sin", "position": "seqlen_offsets"}


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, interleaved: bool) -> Tensor:
    """x is [B, H, T, D]."""
    start = int_or_tensor("seqlen_offsets", offsets)
    try:
        return torch.ops.fm_attn.rotate.default(x, cos, sin, *start, interleaved)
    except (TypeError, ValueError) as error:
        raise renamed(error, _CALLERS_NAMES) from None


class _Rotation(torch.autograd.Function):
    """Its gradient is the opposite rotation. As in flash-attn, the tables are constants."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, cos: Tensor, sin: Tensor, offsets: int | Tensor, interleaved: bool) -> Tensor:
        start, starts = int_or_tensor("seqlen_offsets", offsets)
        ctx.save_for_backward(cos, sin, starts)
        ctx.start, ctx.interleaved = start, interleaved
        return _rotate(x, cos, sin, offsets, interleaved)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin, starts = ctx.saved_tensors
        offsets = ctx.start if starts is None else starts
        return _Rotation.apply(gradient, cos, -sin, offsets, ctx.interleaved), None, None, None, None


def _packed_positions(tokens: int, cu_seqlens: Tensor, offsets: int | Tensor) -> Tensor:
    """Tokens past the last sequence take position 0."""
    require_tensors(cu_seqlens=cu_seqlens)
    places = torch.arange(tokens, dtype=cu_seqlens.dtype, device=cu_seqlens.device)
    sequence = torch.searchsorted(cu_seqlens[1:-1].contiguous(), places, right=True)
    return (places + (offsets - cu_seqlens[:-1])[sequence]).where(places < cu_seqlens[-1], 0)


def _write_back(x: Tensor, rotated: Tensor) -> Tensor:
    """Autograd refuses a write to a leaf. After a write to a view, it rejects any saved view of the same qkv."""
    if needs_gradient(x) and (torch.compiler.is_compiling() or x.is_leaf or is_view(x)):
        x.data.copy_(rotated.detach())
        return rotated
    return x.copy_(rotated)


def apply_rotary(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,  # it sizes flash-attn's grid, and ours needs no bound
    interleaved: bool = False,
    inplace: bool = False,
    conjugate: bool = False,
) -> Tensor:
    """Rotates x [B, T, H, D], or with `cu_seqlens` x [tokens, H, D], by the tables cos and sin [positions, pairs].

    Token t of a sequence has position t + `seqlen_offsets`, which is an int or [B]. `conjugate` rotates the other way.
    With `inplace`, x gets the values too, but only the result is sure to carry the rotation's gradient.
    """
    require_tensors(x=x, cos=cos, sin=sin)
    offsets = length("seqlen_offsets", seqlen_offsets if isinstance(seqlen_offsets, Tensor) else plain(seqlen_offsets))
    rows = x
    if cu_seqlens is not None:
        require_rank("x", x, "tokens", "heads", "head size")
        rows, offsets = x.unsqueeze(1), _packed_positions(x.shape[0], cu_seqlens, offsets)
    cos, sin = (table.detach().to(x.dtype if table.dtype == x.dtype else torch.float32) for table in (cos, sin))
    rotate = _Rotation.apply if needs_gradient(x) else _rotate
    sin = -sin if switch("conjugate", conjugate) else sin
    out = rotate(heads_first("x", rows), cos, sin, offsets, switch("interleaved", interleaved)).transpose(1, 2)
    out = out if cu_seqlens is None else out.squeeze(1)
    return _write_back(x, out) if switch("inplace", inplace) else out.contiguous()  # callers `view` it
