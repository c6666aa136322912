"""What a sliding window's ring still holds, and how to attend a chunk that would overwrite its own keys."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ._arguments import integer_at_least

SPARE_SLOTS = 16  # by default, beyond the window
LAST_POSITION = (1 << 31) - 1


@dataclass(frozen=True)
class Ring:
    """Position p lies in slot p % slots. `oldest` is the first position that earlier, longer states had left intact."""

    window: int
    slots: int

    def may_overwrite_own_keys(self, length: int | None, tokens: int, queries: int) -> bool:
        """Whether appending `tokens` could overwrite keys that the last `queries` of them see."""
        if length is not None and length + tokens <= self.slots:
            return False
        fits = queries <= self.slots - self.window + 1
        if torch.compiler.is_exporting():  # one graph must serve every size
            return not torch.fx.experimental.symbolic_shapes.statically_known_true(fits)
        return not fits

    def holds_window_of(self, position: Any, length: Any, oldest: Any) -> Any:
        """Whether every key that a query at `position` sees is still there. It takes ints or tensors."""
        first_seen = position - self.window + 1
        return ((first_seen >= oldest) | (oldest <= 0)) & ((first_seen >= length - self.slots) | (length <= self.slots))


def counted_from(origin: Tensor, kv_start: int | Tensor | None) -> Tensor:
    """`kv_start` for keys that begin at position `origin`. A negative one stays invalid."""
    if not isinstance(kv_start, Tensor):
        first = 0 if kv_start is None else integer_at_least("kv_start", kv_start, 0)
        return (min(first, LAST_POSITION) - origin.long()).clamp(min=0)
    if kv_start.is_floating_point() or kv_start.dtype == torch.bool:
        raise TypeError(f"kv_start has dtype {kv_start.dtype}, but it must be an integer tensor")
    start = kv_start.long()
    return (start.clamp(max=LAST_POSITION) - origin).clamp(min=0).where(start >= 0, start)
