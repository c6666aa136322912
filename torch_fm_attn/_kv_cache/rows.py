"""The tensors that hold a cache's keys and values. Each is [B, Hkv, slots, columns]."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._extension.limits import MAX_TOKENS
from ..reference import GROUP_SIZE, NAN_EXPONENT, as_int8

NAMES = ("keys", "values", "key_exponents", "value_exponents")
_NAN_BY_DTYPE = {torch.int8: 0, torch.uint8: NAN_EXPONENT}


Quantize = str | tuple[str | None, str | None] | None  # one number format, or those of the keys and the values


def formats_of(quantize: Quantize) -> tuple[str | None, str | None]:
    return quantize if isinstance(quantize, tuple) else (quantize, quantize)


def checked_quantize(quantize: Any) -> Quantize:
    formats = formats_of(tuple(quantize) if isinstance(quantize, list) else quantize)
    if len(formats) != 2 or any(each not in (None, "int8", "int4") for each in formats):
        raise ValueError(
            f"quantize is {quantize!r}, but it must be 'int8', 'int4' or None, or a pair of them for keys and values"
        )
    return formats[0] if formats[0] == formats[1] else formats


def empty(like: Tensor, shape: tuple[int, ...], format: str | None) -> tuple[Tensor, Tensor | None]:
    """Keys or values in that number format, and their exponents."""
    if format is None:
        return like.new_empty(shape), None
    dtype, per_byte = (torch.int8, 1) if format == "int8" else (torch.uint8, 2)
    exponents = like.new_empty(*shape[:3], shape[3] // GROUP_SIZE * per_byte, dtype=torch.uint8)
    return like.new_empty(*shape[:3], shape[3] // per_byte, dtype=dtype), exponents


def dequantized(values: Tensor, exponents: Tensor) -> Tensor:
    """In float32, on their device. An exponent byte is a float32's own."""
    if values.dtype == torch.uint8:
        values, exponents = as_int8(values, exponents)
    scales = (exponents.int() << 23).view(torch.float32).masked_fill(exponents >= NAN_EXPONENT, torch.nan)
    return (values.unflatten(3, (-1, GROUP_SIZE)) * scales[..., None]).flatten(3)


def grown_capacity(tokens: int) -> int:
    """An eighth to spare keeps the copying per token small, where doubling would waste gigabytes."""
    return min(tokens + tokens // 8 + 32, MAX_TOKENS)


def with_slots(rows: Tensor, slots: int) -> Tensor:
    resized = rows.new_empty(*rows.shape[:2], slots, rows.shape[3])
    resized[:, :, : rows.shape[2]] = rows[:, :, :slots]
    return resized


def at_positions(rows: Tensor, positions: Tensor) -> Tensor:
    """A copy of those tokens, wrapping as a ring does. `positions` is [tokens] for all batch rows, or [B, tokens]."""
    slots = positions % rows.shape[2]
    if slots.dim() == 1:
        return rows.index_select(2, slots)
    return (
        rows.transpose(1, 2)[torch.arange(len(rows), device=rows.device)[:, None], slots].transpose(1, 2).contiguous()
    )


def in_ring_of(slots: int, ring: Tensor, lengths: Tensor, oldest: Tensor) -> Tensor:
    """A ring's latest tokens in a ring of another size, with zeros in its free slots."""
    last = lengths[:, None] - 1
    positions = last - (last - torch.arange(slots, device=ring.device)) % slots
    is_lost = positions < oldest[:, None]
    return at_positions(ring, positions).masked_fill_(is_lost[:, None, :, None], 0)


class Choice(NamedTuple):
    """Of batch rows. Indices on a GPU are not read back, so there a bad one makes its row NaN."""

    indices: Tensor
    is_valid: Tensor

    @staticmethod
    def of(indices: Tensor, batch: int) -> "Choice":
        return Choice(indices.long().clamp(0, batch - 1), (indices >= 0) & (indices < batch))

    def of_rows(self, rows: Tensor) -> Tensor:
        nan = _NAN_BY_DTYPE.get(rows.dtype, torch.nan)
        return rows.index_select(0, self.indices).masked_fill_(~self.is_valid.view(-1, 1, 1, 1), nan)
