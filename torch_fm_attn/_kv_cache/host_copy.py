"""The host's copy of a cache's lengths, which spares eager calls a wait for the GPU."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._compat.pytorch import version_of

_LAG_OF_INVALID_ROW = 1 << 40  # no number of steps makes its length count again


class Known(NamedTuple):
    """What the host knows of the rows. Without `lags` that is only a bound, as after `counts` that lay on a GPU."""

    longest: int
    lags: tuple[int, ...] | None = None  # how far each row is behind the longest
    oldest: tuple[int, ...] = ()  # see Ring

    @classmethod
    def of(cls, lengths: Sequence[int], oldest: Sequence[int], longest: int | None = None) -> "Known":
        """A negative length is that of an invalid row, whose output is NaN."""
        longest = max(lengths, default=0) if longest is None else longest
        lags = tuple(longest - length if length >= 0 else _LAG_OF_INVALID_ROW for length in lengths)
        return cls(longest, lags, tuple(oldest))

    @property
    def lengths(self) -> list[int]:
        assert self.lags is not None
        return [max(self.longest - lag, -1) for lag in self.lags]

    @property
    def are_equal(self) -> bool:
        return self.lags is not None and not any(self.lags) and len(set(self.oldest)) <= 1

    def after(self, tokens: int, counts: list[int] | Tensor | None) -> "Known":
        if counts is None:
            return Known(self.longest + tokens, self.lags, self.oldest)
        if isinstance(counts, Tensor):
            return Known(self.longest + tokens)
        if self.lags is None:
            return Known(self.longest + max(counts, default=0))
        pairs = zip(self.lengths, counts, strict=True)
        return Known.of([old + count if old >= 0 and 0 <= count <= tokens else -1 for old, count in pairs], self.oldest)


class HostCopy:
    """Any write to the counter that PyTorch counts, and that `note` was not told of, makes it stale.

    It is a plain object so that torch.export, which restores a module's attributes after tracing, leaves it marked.
    """

    def __init__(self) -> None:
        self.in_graph = False  # a graph may change the counter unseen, at any time from then on
        self.is_handed_out = False  # its holder may write through `.data` or NumPy, which PyTorch does not count
        self.noted: tuple[Tensor | None, int | None, Known] = (None, None, Known(0))

    @property
    def last(self) -> Known:
        return self.noted[2]

    def current(self, counter: Tensor, exact: bool = False) -> Known | None:
        """None if the counter must be read. Only an `exact` answer waits for a GPU on account of an uncounted write."""
        tensor, version, known = self.noted
        if self.in_graph or counter is not tensor or version is None or version_of(counter) != version:
            return None
        if exact or self.is_handed_out:
            if counter.is_cpu and type(counter) is Tensor:
                return known if counter.tolist() == known.longest else None
            if exact and self.is_handed_out:
                return None
        return known

    def fetch(self, counter: Tensor, lags: Tensor, oldest: Tensor) -> Known:
        """Waits for the device. A meta or fake tensor has no value, so there the copy stands."""
        if counter.untyped_storage().device.type == "meta":
            return self.last if self.last.lags else Known(self.last.longest, (0,) * len(lags), (0,) * len(lags))
        longest, *others = torch.cat([counter[None], lags, oldest]).tolist()
        return Known.of([longest - lag for lag in others[: len(lags)]], others[len(lags) :], longest)

    def note(self, counter: Tensor, known: Known) -> Known:
        self.noted = (counter, version_of(counter), known)
        return known
