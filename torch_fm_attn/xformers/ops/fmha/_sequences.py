"""Where the sequences of a block-diagonal mask lie. The fields have xformers' names, since callers read them."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ...._dispatch.arguments import integer_in, outside_inference_mode


def _on_device(numbers: list[int], device: Any) -> Tensor:
    device = device or torch.accelerator.current_accelerator(check_available=True)
    with outside_inference_mode():  # callers keep masks, and later train with them
        return torch.tensor(numbers, dtype=torch.int32, device=device)


@dataclass
class Sequences:
    """They lie end to end, or with `padding`, each at the start of that many slots."""

    seqstart: Tensor
    seqstart_py: list[int]
    seqlen: Tensor
    seqlen_py: list[int]
    max_seqlen: int
    min_seqlen: int
    padding: int | None

    @classmethod
    def of(cls, name: str, seqlens: Iterable[int], device: Any, padding: int | None = None) -> "Sequences":
        lengths = [integer_in(f"an entry of {name}", operator.index(each), 0, padding) for each in seqlens]
        starts = [0, *itertools.accumulate(lengths if padding is None else [padding] * len(lengths))]
        on_device = _on_device(starts + lengths, device)
        bounds = max(lengths, default=0), min(lengths, default=0)
        return cls(on_device[: len(starts)], starts, on_device[len(starts) :], lengths, *bounds, padding)

    def to(self, device: Any) -> "Sequences":
        return replace(self, seqstart=self.seqstart.to(device), seqlen=self.seqlen.to(device))

    def intervals(self) -> Iterator[tuple[int, int]]:
        return ((start, start + length) for start, length in zip(self.seqstart_py, self.seqlen_py, strict=False))

    def require_covered(self, name: str, batch: int, tokens: int) -> None:
        if (batch, tokens) != (1, self.seqstart_py[-1]):
            raise ValueError(
                f"{name} has a batch of {batch} and {tokens} tokens, but the block-diagonal mask is for a batch of 1 "
                f"and {self.seqstart_py[-1]} tokens"
            )

    def split(self, x: Tensor, batch_sizes: Sequence[int] | None = None) -> list[Tensor]:
        """Cuts x [1, tokens, ...] into batches of that many sequences each, or of one."""
        self.require_covered("x", *x.shape[:2])
        sizes = [1] * len(self.seqlen_py) if batch_sizes is None else batch_sizes
        edges = [self.seqstart_py[first] for first in (0, *itertools.accumulate(sizes))]
        spans = zip(sizes, itertools.pairwise(edges), strict=True)
        return [x[0, start:end].unflatten(0, (size, (end - start) // size)) for size, (start, end) in spans]
