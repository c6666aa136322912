"""The host's copy of a cache's counter, which spares eager calls a wait for the GPU."""

from torch import Tensor

from .._compat.pytorch import version_of


class HostCopy:
    """Of one int32 scalar. Any write that PyTorch counts, and that `note` was not told of, makes it stale.

    It is a plain object so that torch.export, which restores a module's attributes after tracing, leaves it marked.
    """

    def __init__(self) -> None:
        self.in_graph = False  # a graph may change the counter unseen, at any time from then on
        self.is_handed_out = False  # its holder may write through `.data` or NumPy, which PyTorch does not count
        self.noted: tuple[Tensor | None, int | None, int] = (None, None, 0)

    @property
    def last(self) -> int:
        return self.noted[2]

    def current(self, counter: Tensor, exact: bool = False) -> int | None:
        """None if the counter must be read. Only an `exact` answer waits for a GPU on account of an uncounted write."""
        tensor, version, value = self.noted
        if self.in_graph or counter is not tensor or version is None or version_of(counter) != version:
            return None
        if exact or self.is_handed_out:
            if counter.is_cpu and type(counter) is Tensor:
                return value if counter.tolist() == value else None
            if exact and self.is_handed_out:
                return None
        return value

    def fetch(self, counter: Tensor) -> int:
        """Waits for the device. A meta or fake tensor has no value, so there the copy stands."""
        return self.last if counter.untyped_storage().device.type == "meta" else int(counter)

    def read(self, counter: Tensor) -> int:
        value = self.current(counter)
        return self.note(counter, self.fetch(counter)) if value is None else value

    def note(self, counter: Tensor, value: int) -> int:
        self.noted = (counter, version_of(counter), value)
        return value
