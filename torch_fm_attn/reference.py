"""The definition of attention as a dense formula: slow, and the specification that every back end is tested against."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

_WORD = 0xFFFFFFFF
GROUP_SIZE = 8  # columns of a quantized cache that share an exponent
NAN_EXPONENT = 232
_INT4_BIAS, _INT4_NAN = 92, 58  # of its 6-bit exponent


def _per_row(length: int | Tensor) -> Tensor:
    return torch.as_tensor(length).cpu().long().reshape(-1, 1, 1, 1)


def _positions(tokens: int, keys: int, kv_len: int | Tensor | None) -> Tensor:
    """[B or 1, 1, T, 1]. The queries are the last T of `kv_len` tokens."""
    return _per_row(keys if kv_len is None else kv_len) - tokens + torch.arange(tokens)[:, None]


def _keys_ahead(tokens: int, keys: int, kv_len: int | Tensor | None) -> Tensor:
    """How far each key lies ahead of each query: [B or 1, 1, T, S]."""
    return torch.arange(keys) - _positions(tokens, keys, kv_len)


def visibility(
    batch: int,
    tokens: int,
    keys: int,
    *,
    causal: bool = False,
    mask: Tensor | None = None,
    window_size: tuple[int, int] | None = None,
    kv_len: int | Tensor | None = None,
    kv_start: int | Tensor | None = None,
) -> Tensor:
    """Whether each query sees each key: bool [B, H or 1, T, S], on the CPU."""
    key, ahead = torch.arange(keys), _keys_ahead(tokens, keys, kv_len)
    visible = (_per_row(0 if kv_start is None else kv_start) <= key) & (
        key < _per_row(keys if kv_len is None else kv_len)
    )
    left, right = window_size or (-1, -1)
    if causal:
        visible = visible & (ahead <= 0)
    if left >= 0:
        visible = visible & (-ahead <= left)
    if right >= 0:
        visible = visible & (ahead <= right)
    if mask is not None:
        visible = visible & (mask.cpu() if mask.dtype == torch.bool else mask.cpu() != -math.inf)
    return visible.expand(batch, -1, tokens, keys)


def by_group(rows: Tensor, kv_heads: int) -> Tensor:
    """[B, H, T, n] as [B, Hkv, G x T, n]."""
    batch, heads, tokens, columns = rows.shape
    return rows.reshape(batch, kv_heads, heads // kv_heads * tokens, columns)


def grouped_product(rows: Tensor, matrices: Tensor) -> Tensor:
    """[B, H, T, n] times [B, Hkv, n, m], giving [B, H, T, m]."""
    return (by_group(rows, matrices.shape[1]) @ matrices).reshape(*rows.shape[:3], matrices.shape[3])


def scaled_products(q: Tensor, k: Tensor, scale: float | None) -> Tensor:
    """[B, H, T, S]."""
    return grouped_product(q, k.mT) * (1 / math.sqrt(q.shape[3]) if scale is None else scale)


def indices(*sizes: int) -> list[Tensor]:
    """b, h, q_idx and kv_idx for sizes (B, H, T, S), as int32 that broadcast to those."""
    return [torch.arange(size, dtype=torch.int32).view(-1, *[1] * (3 - dim)) for dim, size in enumerate(sizes)]


def _scramble(word: Tensor) -> Tensor:
    """uint32 arithmetic, in the low half of an int64."""
    word = word & _WORD
    word = (word ^ word >> 16) * 0x85EBCA6B & _WORD
    word = (word ^ word >> 13) * 0xC2B2AE35 & _WORD
    return word ^ word >> 16


def kept_by_dropout(
    shape: torch.Size, dropout_p: float, seed: int | Tensor, kv_len: int | Tensor | None = None, first_batch: int = 0
) -> Tensor:
    """The RNG of mps_ops/kernels/abi/dropout.h, for probabilities of this shape, [B, H, T, S]."""
    batch, heads, tokens, keys = shape
    seed_low, seed_high = int(seed) & _WORD, int(seed) >> 32 & _WORD
    flat_heads = first_batch * heads + torch.arange(batch * heads).view(batch, heads, 1, 1)
    row_words = _scramble(_scramble(flat_heads ^ seed_low) + _scramble(_positions(tokens, keys, kv_len) ^ seed_high))
    return _scramble(row_words + _scramble(torch.arange(keys) ^ seed_high)) >= int(dropout_p * 2**32)


class Steps(NamedTuple):
    """The formula's results, and what the error bounds need from along the way."""

    out: Tensor
    lse: Tensor
    k: Tensor  # with zeros in the slots that nobody sees
    v: Tensor
    visible: Tensor
    probabilities: Tensor  # [B, H, T, S + 1], before dropout. The last is the sink's.
    dropout_factors: Tensor | float


def evaluate(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    alibi_slopes: Tensor | None = None,
    dropout_p: float = 0.0,
    dropout_seed: int | Tensor | None = None,
    first_batch: int = 0,
    score_mod: Callable[..., Tensor] | None = None,
    dtype: torch.dtype = torch.float64,
    **visible_options: Any,
) -> Steps:
    """Computes in `dtype` on the CPU, since MPS has no float64. The other options are those of `visibility`.

    Args:
        dropout_seed: The op's argument of that name.
        first_batch: The number of batch row 0 in dropout's RNG. For a packed sequence, it is the sequence's index.
        score_mod: `flex_attention`'s. It is called once, with all the scores and their `indices`.
    """
    q, k, v = (tensor.cpu().to(dtype) for tensor in (q, k, v))
    batch, heads, tokens, _ = q.shape
    keys, kv_len = k.shape[2], visible_options.get("kv_len")
    visible = visibility(batch, tokens, keys, **visible_options)
    k, v = (rows.where(visible.any(dim=2).any(dim=1)[:, None, :, None], 0) for rows in (k, v))  # they may hold NaN

    scores = scaled_products(q, k, scale)
    if score_mod is not None:
        scores = score_mod(scores, *indices(*scores.shape)).to(dtype).expand_as(scores)
    if softcap is not None:
        scores = softcap * (scores / softcap).tanh()
    if (mask := visible_options.get("mask")) is not None and mask.dtype != torch.bool:
        scores = scores + mask.cpu().to(dtype)
    if alibi_slopes is not None:
        scores = scores - alibi_slopes.cpu().to(dtype)[..., None, None] * _keys_ahead(tokens, keys, kv_len).abs()
    sinks = q.new_full((heads,), -math.inf) if sinks is None else sinks.cpu().to(dtype)
    logits = torch.cat([scores.where(visible, -math.inf), sinks.view(heads, 1, 1).expand(batch, -1, tokens, 1)], dim=-1)

    # With the maximum taken out, the lse's gradient survives huge logits. An empty row must not make NaN, even unused.
    row_max = logits.detach().amax(dim=-1, keepdim=True)
    shifted = (logits - row_max).masked_fill(row_max == -math.inf, 0)
    probabilities = shifted.softmax(dim=-1).masked_fill(row_max == -math.inf, 0)
    factors: Tensor | float = 1.0
    if dropout_p:
        if dropout_seed is None:
            raise TypeError(f"dropout_p is {dropout_p}, so dropout_seed must be given")
        is_kept = kept_by_dropout(scores.shape, dropout_p, dropout_seed, kv_len, first_batch)
        factors = is_kept.to(dtype) / (1 - dropout_p)
    out = grouped_product(probabilities[..., :keys] * factors, v)
    return Steps(out, row_max.squeeze(-1) + shifted.logsumexp(dim=-1), k, v, visible, probabilities, factors)


def attention(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> tuple[Tensor, Tensor]:
    """Gives `torch_fm_attn.attention`'s (out, lse), in float64 on the CPU. It is differentiable.

    The options are those of `evaluate`.
    """
    return evaluate(q, k, v, **options)[:2]


def quantize(rows: Tensor, format: str = "int8") -> tuple[Tensor, Tensor]:
    """What an int8 cache stores for rows [..., D]: int8 values [..., D], and uint8 exponents [..., ceil(D / 8)].

    A value c stands for c x 2^(e - 127), and the largest of a group is at least 64. A group that holds a NaN, an
    infinity or a magnitude from 2^111 on gets `NAN_EXPONENT`.

    With "int4", those values are rounded again, and D is padded to a multiple of 8. That gives uint8 pairs of 4-bit
    values [..., D / 2], and two bytes for each group, [..., D / 4]. docs/quantization.md describes them.
    """
    if format not in ("int8", "int4"):
        raise ValueError(f"format is {format!r}, but it must be 'int8' or 'int4'")
    columns = rows.shape[-1]
    groups = torch.nn.functional.pad(rows.cpu().float(), (0, -columns % GROUP_SIZE)).unflatten(-1, (-1, GROUP_SIZE))
    float_exponents = groups.view(torch.int32) >> 23 & 0xFF
    exponents = (float_exponents.amax(dim=-1, keepdim=True) - 6).clamp(1, NAN_EXPONENT)
    quantized = (groups.double() / _scale_of(exponents)).round().clamp(-127, 127).nan_to_num(0)
    if format == "int4":
        return _rounded_to_int4(quantized.long(), exponents)
    return quantized.flatten(-2)[..., :columns].to(torch.int8), exponents.squeeze(-1).to(torch.uint8)


def _rounded_to_int4(groups: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor]:
    """A 4-bit c stands for the int8 sign x (start - c x step)."""
    field = (exponents - _INT4_BIAS).clamp(0, _INT4_NAN)
    is_negative = -groups.amin(-1, keepdim=True) > groups.amax(-1, keepdim=True)
    is_number = (field > 0) & (field < _INT4_NAN)
    flipped = groups.where(~is_negative, -groups)
    start = (2 * (flipped.amax(-1, keepdim=True) / 2).round().long()).clamp(max=126)
    span = (start - flipped.amin(-1, keepdim=True)).minimum(2 * start - 1)

    def steps_to(distance: Tensor, step: Tensor) -> Tensor:
        return ((2 * distance + step) // (2 * step)).minimum((2 * start - 1) // step).clamp(0, 15)

    step = ((span + 14) // 15).clamp(min=2)
    step = ((steps_to(span, step) * step + 14) // 15).maximum(step - 1).clamp(min=2)
    values = steps_to(start - flipped, step)
    values = values.where(is_number, 15).flatten(-2)
    grids = field * 1024 + is_number * ((start - 64) * 16 + is_negative * 16 + step - 2)
    grid_bytes = torch.cat([grids % 256, grids // 256], dim=-1).flatten(-2)
    return (values[..., ::2] + 16 * values[..., 1::2]).to(torch.uint8), grid_bytes.to(torch.uint8)


def as_int8(pairs: Tensor, grid_bytes: Tensor) -> tuple[Tensor, Tensor]:
    """int4 rows as the int8 values and exponents that stand for the same numbers, on their device."""
    values = torch.stack([pairs % 16, pairs // 16], dim=-1).flatten(-2).unflatten(-1, (-1, GROUP_SIZE)).int()
    grids = (grid_bytes[..., ::2].int() + 256 * grid_bytes[..., 1::2].int())[..., None]
    field, start, sign, step = grids // 1024, 64 + grids // 32 % 32 * 2, 1 - grids // 16 % 2 * 2, 2 + grids % 16
    exponents = (field + _INT4_BIAS).masked_fill(field >= _INT4_NAN, NAN_EXPONENT).squeeze(-1)
    return ((field > 0) * sign * (start - values * step)).flatten(-2), exponents


def dequantize(codes: Tensor, exponents: Tensor) -> Tensor:
    """The numbers that attention reads from them, in float64 on the CPU. They are exact in the rows' dtype."""
    codes, exponents = codes.cpu(), exponents.cpu()
    if codes.dtype == torch.uint8:
        codes, exponents = as_int8(codes, exponents)
    return codes * _scale_of(exponents).repeat_interleave(GROUP_SIZE, dim=-1)[..., : codes.shape[-1]]


def _scale_of(exponents: Tensor) -> Tensor:
    """What an int8 value of 1 stands for."""
    powers = ((exponents.long() - 127 + 1023) << 52).view(torch.float64)
    return powers.where(exponents < NAN_EXPONENT, math.nan)


quantise, dequantise, CODE_GROUP = quantize, dequantize, GROUP_SIZE  # the first release's names
