"""What a sliding window's ring still holds, and how to attend a chunk that would overwrite its own keys."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

SPARE_SLOTS = 16  # by default, beyond the window
LAST_POSITION = (1 << 31) - 1


@dataclass(frozen=True)
class Ring:
    """Position p lies in slot p % slots. `oldest` is the first position that earlier, longer states had left intact."""

    window: int
    slots: int

    @property
    def most_queries(self) -> int:
        """How many of the last tokens still have their whole window, once the ring has wrapped."""
        return self.slots - self.window + 1

    def holds_window_of(self, position: Any, length: Any, oldest: Any) -> Any:
        """Whether every key that a query at `position` sees is still there. It takes ints or tensors."""
        first_seen = position - self.window + 1
        return ((first_seen >= oldest) | (oldest <= 0)) & ((first_seen >= length - self.slots) | (length <= self.slots))

    def last_in_order(self, buffer: Tensor, length: Tensor, count: int) -> Tensor:
        """A copy of the last `count` positions. Those before position 0 hold anything."""
        return buffer.index_select(2, (length - count + torch.arange(count, device=length.device)) % self.slots)


def counted_from(origin: Tensor, kv_start: int | Tensor | None) -> Tensor:
    """`kv_start` for keys that begin at position `origin`. A negative one stays invalid."""
    if not isinstance(kv_start, Tensor):
        return (min(kv_start or 0, LAST_POSITION) - origin.long()).clamp(min=0)
    start = kv_start.long()
    return (start.clamp(max=LAST_POSITION) - origin).clamp(min=0).where(start >= 0, start)
