"""The ways in which a benchmark narrows causal attention, each as we, stock SDPA and FlexAttention are told of it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torch_fm_attn._tuner.workload import Workload

Rule = Callable[[Tensor, Tensor, Tensor], Tensor]  # of batch rows, query positions and keys


@dataclass(frozen=True)
class Pattern:
    """`shows` is what counts besides causality. With no `options` that say the same, we too get only a dense mask."""

    name: str
    shows: Rule | None = None
    options: dict[str, Any] = field(default_factory=dict, hash=False)

    def is_visible(self, batch: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query if self.shows is None else (key <= query) & self.shows(batch, query, key)

    def dense_mask(self, batch: int, tokens: int, device: str) -> Tensor:
        index = torch.arange(tokens, device=device)
        return self.is_visible(torch.arange(batch, device=device).view(-1, 1, 1, 1), index[:, None], index)


@dataclass(frozen=True, kw_only=True)
class Patterned(Workload):
    pattern: Pattern

    def __str__(self) -> str:
        return f"{super().__str__()} {self.pattern.name}"

    def options(self, device: str) -> dict[str, Any]:
        if self.pattern.options:
            return {"causal": True, **self.pattern.options}
        return {"mask": self.pattern.dense_mask(self.batch, self.tokens, device)}


def window(size: int, *, as_mask: bool = False) -> Pattern:
    options = {} if as_mask else {"window_size": (size - 1, 0)}
    return Pattern("as a mask" if as_mask else "by window_size", lambda _, query, key: query - key < size, options)


def documents(size: int) -> Pattern:
    return Pattern("as a mask", lambda _, query, key: query // size == key // size)


def left_padding(step: int) -> Pattern:
    """Batch row b has b x `step` tokens of padding."""
    return Pattern("as a mask", lambda batch, _, key: key >= batch * step)
