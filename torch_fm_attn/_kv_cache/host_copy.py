"""The host's copy of a cache's counter, which spares eager calls a wait for the GPU."""

from torch import Tensor

from .._compat.pytorch import version_of


class HostCopy:
    """Of one int32 scalar. It is read anew after any write that PyTorch counts and `note` was not told of.

    It is a plain object so that torch.export, which restores a module's attributes after tracing, leaves it marked.
    """

    def __init__(self) -> None:
        self.in_graph = False  # a graph may change the counter unseen, at any time from then on
        self.noted: tuple[Tensor | None, int | None, int] = (None, None, 0)

    def read(self, counter: Tensor) -> int:
        tensor, version, value = self.noted
        if self.in_graph or counter is not tensor or version is None or version_of(counter) != version:
            return self.note(counter, value if counter.is_meta else int(counter))
        return value

    def note(self, counter: Tensor, value: int) -> int:
        self.noted = (counter, version_of(counter), value)
        return value
