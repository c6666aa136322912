"""The host's copy of a cache's counters, which spares eager calls a wait for the GPU."""

from torch import Tensor


class HostCopy:
    """Of one int32 scalar.

    It is a plain object so that torch.export, which restores a module's attributes after tracing, leaves it marked.
    """

    def __init__(self, counter: Tensor) -> None:
        self.note(counter, 0)
        self.in_graph = False  # a graph may change the counter unseen, at any time from then on

    def read(self, counter: Tensor) -> int:
        if self.in_graph or counter is not self.tensor or self.version < 0 or counter._version != self.version:
            self.note(counter, int(counter))
        return self.value

    def note(self, counter: Tensor, value: int) -> None:
        self.value = value
        self.tensor = counter
        self.version = -1 if counter.is_inference() else counter._version  # any other write to the tensor changes it
