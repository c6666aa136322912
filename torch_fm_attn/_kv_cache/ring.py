"""What a sliding window's ring still holds."""

from typing import Any, NamedTuple

SPARE_SLOTS = 16  # by default, beyond the window


class Ring(NamedTuple):
    """Position p lies in slot p % slots. The last two fields are ints for one row, or tensors for all."""

    window: int
    slots: int
    length: Any
    oldest: Any  # the first position still held. The host's copy may be too low, by what the latest steps overwrote.

    def first_held(self) -> int:
        return max(int(self.oldest), int(self.length) - self.slots)

    def holds_window_of(self, position: Any) -> Any:
        """Whether every key that a query at `position` sees is still there."""
        first_seen, overwritten = position - self.window + 1, self.length - self.slots
        return ((first_seen >= self.oldest) | (self.oldest <= 0)) & ((first_seen >= overwritten) | (overwritten <= 0))
