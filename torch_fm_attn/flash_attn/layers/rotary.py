"""flash-attn's rotary embeddings. Use a function's result even if it writes in place: only that has the gradient."""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

from ..._dispatch.arguments import needs_gradient, outside_inference_mode
from ..ops.triton.rotary import apply_rotary


def rotate_half(x: Tensor, interleaved: bool = False) -> Tensor:
    """Turns each pair of columns (a, b) into (-b, a)."""
    pair_axis = -1 if interleaved else -2
    first, second = x.unflatten(-1, (-1, 2) if interleaved else (2, -1)).unbind(pair_axis)
    return torch.stack((-second, first), pair_axis).flatten(-2)


def apply_rotary_emb_torch(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False) -> Tensor:
    """In plain PyTorch, for x [B, T, H, D] and tables that have a row for each token, [T, pairs] or [B, T, pairs]."""
    cos, sin = (torch.stack((half, half), -1 if interleaved else -2).flatten(-2).unsqueeze(-2) for half in (cos, sin))
    turned, kept = x.split((cos.shape[-1], x.shape[-1] - cos.shape[-1]), -1)
    return torch.cat((turned * cos + rotate_half(turned, interleaved) * sin, kept), -1)


def apply_rotary_emb(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    interleaved: bool = False,
    inplace: bool = False,
    seqlen_offsets: int | Tensor = 0,
    cu_seqlens: Tensor | None = None,
    max_seqlen: int | None = None,
) -> Tensor:
    """`apply_rotary`, with its arguments in another order."""
    return apply_rotary(x, cos, sin, seqlen_offsets, cu_seqlens, max_seqlen, interleaved, inplace)


apply_rotary_emb_func = apply_rotary_emb


def _rotate_parts(packed: Tensor, parts: tuple[Tensor, ...], tables: list[tuple[Tensor, Tensor]], **how: Any) -> Tensor:
    """`parts` are views of `packed`. Each but the last, the values, has its tables."""
    turned = [apply_rotary(part, *pair, inplace=True, **how) for part, pair in zip(parts[:-1], tables, strict=True)]
    return torch.cat([*turned, parts[-1]], 2).view(packed.shape) if needs_gradient(packed) else packed


def _parts_of(name: str, packed: Tensor, count: int) -> tuple[Tensor, ...]:
    if packed.dim() != 5 or packed.shape[2] != count:
        raise ValueError(f"{name} has shape {list(packed.shape)}, but it must be [B, T, {count}, H, D]")
    return tuple(packed[:, :, part] for part in range(count))


def apply_rotary_emb_qkv_(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    cos_k: Tensor | None = None,
    sin_k: Tensor | None = None,
    interleaved: bool = False,
    seqlen_offsets: int | Tensor = 0,
    num_heads_q: int | None = None,
) -> Tensor:
    """Rotates q and k in place in qkv [B, T, 3, H, D], or with `num_heads_q` in qkv [B, T, H + 2 Hkv, D]."""
    if num_heads_q is None or qkv.dim() == 5:
        parts = _parts_of("qkv", qkv, 3)
    else:
        kv_heads = (qkv.shape[2] - num_heads_q) // 2
        if kv_heads < 1 or qkv.shape[2] != num_heads_q + 2 * kv_heads:
            raise ValueError(f"qkv has {qkv.shape[2]} heads, but it must have num_heads_q, {num_heads_q}, and 2 Hkv")
        parts = qkv[:, :, :num_heads_q], qkv[:, :, num_heads_q:-kv_heads], qkv[:, :, -kv_heads:]
    tables = [(cos, sin), (cos if cos_k is None else cos_k, sin if sin_k is None else sin_k)]
    return _rotate_parts(qkv, parts, tables, interleaved=interleaved, seqlen_offsets=seqlen_offsets)


def apply_rotary_emb_kv_(
    kv: Tensor, cos: Tensor, sin: Tensor, interleaved: bool = False, seqlen_offsets: int | Tensor = 0
) -> Tensor:
    """Rotates k in place in kv [B, T, 2, H, D]."""
    return _rotate_parts(
        kv, _parts_of("kv", kv, 2), [(cos, sin)], interleaved=interleaved, seqlen_offsets=seqlen_offsets
    )


# flash-attn makes those three from autograd functions, and some callers use these.
ApplyRotaryEmb = SimpleNamespace(apply=apply_rotary_emb)
ApplyRotaryEmbQKV_ = SimpleNamespace(apply=apply_rotary_emb_qkv_)
ApplyRotaryEmbKV_ = SimpleNamespace(apply=apply_rotary_emb_kv_)


class RotaryEmbedding(nn.Module):
    """Keeps the tables for the first `dim` columns. A `scale_base` adds XPos. Subclasses use the private names too."""

    inv_freq: Tensor
    scale: Tensor | None

    def __init__(
        self,
        dim: int,
        base: float = 10000.0,
        interleaved: bool = False,
        scale_base: float | None = None,
        pos_idx_in_fp32: bool = True,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, float(base), interleaved
        self.scale_base, self.pos_idx_in_fp32 = scale_base, pos_idx_in_fp32
        decay = (self._column_fractions(device) + 0.4) / 1.4
        self.register_buffer("inv_freq", self._compute_inv_freq(device), persistent=False)
        self.register_buffer("scale", None if scale_base is None else decay, persistent=False)
        self._seq_len_cached = 0
        self._cos_cached: Any = None
        self._sin_cached: Any = None
        self._cos_k_cached: Any = None
        self._sin_k_cached: Any = None

    def _column_fractions(self, device: Any) -> Tensor:
        return torch.arange(0, self.dim, 2, dtype=torch.float32, device=device) / self.dim

    def _compute_inv_freq(self, device: Any = None) -> Tensor:
        return (self.base ** self._column_fractions(device)).reciprocal()

    def _update_cos_sin_cache(self, seqlen: int, device: Any = None, dtype: Any = None) -> None:
        held = self._cos_cached
        fits = held is not None and seqlen <= self._seq_len_cached and (held.device, held.dtype) == (device, dtype)
        if fits:
            return
        with outside_inference_mode():  # a later backward may save the tables
            self._make_tables(seqlen, device, dtype)

    def _make_tables(self, seqlen: int, device: Any, dtype: Any) -> None:
        is_rounded = self.pos_idx_in_fp32 and self.inv_freq.dtype != torch.float32  # as by model.half()
        frequencies = self._compute_inv_freq(device) if is_rounded else self.inv_freq.to(device)
        positions = torch.arange(seqlen, dtype=frequencies.dtype, device=device).unsqueeze(1)
        angles = positions * frequencies
        growth: Any = 1
        if self.scale is not None and self.scale_base is not None:
            growth = self.scale.to(device) ** ((positions.to(self.scale.dtype) - seqlen // 2) / self.scale_base)
            self._cos_k_cached, self._sin_k_cached = (
                (part / growth).to(dtype) for part in (angles.cos(), angles.sin())
            )
        self._cos_cached, self._sin_cached = ((part * growth).to(dtype) for part in (angles.cos(), angles.sin()))
        self._seq_len_cached = seqlen

    def forward(
        self,
        qkv: Tensor,
        kv: Tensor | None = None,
        seqlen_offset: int | Tensor = 0,
        max_seqlen: int | None = None,
        num_heads_q: int | None = None,
    ) -> Any:
        """Rotates a packed qkv in place, or else q and a packed kv. A tensor of offsets needs `max_seqlen` once."""
        if max_seqlen is not None or not isinstance(seqlen_offset, Tensor):
            needed: Any = qkv.shape[1] + seqlen_offset if max_seqlen is None else max_seqlen
            self._update_cos_sin_cache(needed, qkv.device, qkv.dtype)
        elif self._cos_cached is None:
            raise ValueError("seqlen_offset is a tensor, so max_seqlen must say how many positions there are")
        for_q = self._cos_cached, self._sin_cached
        for_k = for_q if self.scale is None else (self._cos_k_cached, self._sin_k_cached)
        if kv is None:
            return apply_rotary_emb_qkv_(qkv, *for_q, *for_k, self.interleaved, seqlen_offset, num_heads_q)
        q = apply_rotary_emb(qkv, *for_q, self.interleaved, True, seqlen_offset)
        return q, apply_rotary_emb_kv_(kv, *for_k, self.interleaved, seqlen_offset)
