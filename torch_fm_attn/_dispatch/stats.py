"""Counts the attention calls that are made under `activate()`."""

import os
import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

from .._compat.pytorch import run_while_tracing

_NO_CALLS = """\
torch_fm_attn: no attention call reached it in this process. The usual causes are:
  - The model computes attention itself. Choose its "sdpa" option. ComfyUI needs --use-pytorch-cross-attention.
  - The model takes another path without flash_attn or xformers. Try run --provide flash_attn,xformers SCRIPT.
  - The model ran outside activate() and the run command, where calls are not counted."""


@dataclass(frozen=True)
class Stats:
    """`served` calls ran on our kernels. `fallbacks` says how many went to stock PyTorch, for each reason."""

    served: int
    fallbacks: dict[str, int]

    def __str__(self) -> str:
        if not self.served and not self.fallbacks:
            return _NO_CALLS
        calls, to_stock = "call" if self.served == 1 else "calls", sum(self.fallbacks.values())
        lines = [f"torch_fm_attn: served {self.served} attention {calls}, and {to_stock} went to stock PyTorch"]
        lines += [f"  {count} because {reason}" for reason, count in Counter(self.fallbacks).most_common()]
        return "\n".join(lines)


_is_counting = False
_lock = threading.Lock()
_calls: Counter[str | None] = Counter()  # by the reason that they went to stock


@run_while_tracing
def count_call(fallback_reason: str | None = None) -> None:
    if _is_counting:
        with _lock:
            _calls[fallback_reason] += 1


@contextmanager
def counting() -> Iterator[None]:
    global _is_counting
    _is_counting = True
    try:
        yield
    finally:
        _is_counting = False


def stats() -> Stats:
    """A snapshot of this process's attention calls under `activate()`. A compiled call counts when it is traced."""
    with _lock:
        return Stats(_calls[None], {reason: count for reason, count in _calls.items() if reason})


def _start_afresh() -> None:
    global _lock
    _lock = threading.Lock()  # a thread that the child lacks may hold the parent's
    _calls.clear()


os.register_at_fork(after_in_child=_start_afresh)
