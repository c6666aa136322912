"""The tensors that hold a cache's keys and values, as numbers or as 8-bit codes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ._arguments import MAX_TOKENS
from ._attention import call_op
from .reference import CODE_GROUP, NAN_EXPONENT

append_op = torch.ops.fm_attn.cache_append.default


class Slots(NamedTuple):
    """Each tensor is [B, Hkv, slots, columns]. With exponents, the keys and values are codes."""

    keys: Tensor
    values: Tensor
    key_exponents: Tensor | None = None
    value_exponents: Tensor | None = None

    @classmethod
    def empty(
        cls, rows: tuple[int, ...], head_sizes: list[int], dtype: torch.dtype, device: torch.device | str | None
    ) -> "Slots":
        """A dtype of int8 asks for codes."""
        kinds = [(size, dtype) for size in head_sizes]
        kinds += [(size // CODE_GROUP, torch.uint8) for size in head_sizes if dtype == torch.int8]
        return cls(*[torch.empty(*rows, columns, dtype=kind, device=device) for columns, kind in kinds])

    @property
    def exponents(self) -> tuple[Tensor, Tensor] | None:
        keys, values = self.key_exponents, self.value_exponents
        return None if keys is None or values is None else (keys, values)

    def each(self, change: Callable[[Tensor], Tensor]) -> "Slots":
        return Slots(*[change(part) for part in self if part is not None])

    def first(self, count: int) -> "Slots":
        return self.each(lambda part: part[:, :, :count])

    def write(
        self, k: Tensor, v: Tensor, position: int | Tensor, ring: bool = False, length: Tensor | None = None
    ) -> None:
        """With an int position, the same launch can set `length` to where the new rows end."""
        keys, values, key_exponents, value_exponents = self
        start = (0, position) if type(position) is not int and isinstance(position, Tensor) else (position, None)
        call_op(append_op, (k, v, keys, values, *start, ring, length, key_exponents, value_exponents))

    def reorder(self, rows: Tensor, is_valid: Tensor) -> None:
        """Batch row i becomes what row `rows[i]` was, or NaN unless `is_valid[i]`."""
        for part in self:
            if part is not None:
                invalid = {torch.int8: 0, torch.uint8: NAN_EXPONENT}.get(part.dtype, torch.nan)
                part.copy_(part.index_select(0, rows).where(is_valid.view(-1, 1, 1, 1), invalid))


def grown(rows: Tensor, tokens: int) -> Tensor:
    """A buffer that starts with `rows` and has room for `tokens`.

    An eighth to spare keeps the copying per token small, where doubling would waste gigabytes.
    """
    with torch.inference_mode(False):
        buffer = rows.new_empty(*rows.shape[:2], min(tokens + tokens // 8 + 32, MAX_TOKENS), rows.shape[3])
    if rows.shape[2]:
        buffer[:, :, : rows.shape[2]] = rows
    return buffer
