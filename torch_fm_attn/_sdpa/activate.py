"""`activate` and `deactivate`, whose blocks may nest, or overlap across threads and tasks."""

import os
import threading
from types import TracebackType

from .._dispatch.arguments import flag
from .route import Route, Settings

_lock = threading.RLock()
_activations: list["Activation"] = []  # oldest first, and the last one holds
_route: Route | None = None


class Activation:
    """One call of `activate` or `deactivate`. As a block, it ends with all that its own thread asked for inside it."""

    def __init__(self, settings: Settings | None) -> None:
        self.settings, self._thread, self._open_blocks = settings, threading.get_ident(), 0
        with _lock:
            # This one's block would end in the one before it. Nothing can bring back the one before that.
            is_outdated = len(_activations) > 1 and all(map(self._is_own_and_no_block, _activations[-2:]))
            _follow([*_activations[:-2], _activations[-1], self] if is_outdated else [*_activations, self])

    def __enter__(self) -> None:
        with _lock:
            self._open_blocks += 1
            if self not in _activations:  # it is being used again
                _follow([*_activations, self])

    def __exit__(self, kind: type | None, error: BaseException | None, traceback: TracebackType | None) -> None:
        with _lock:
            self._open_blocks -= 1
            if not self._open_blocks:
                place = _activations.index(self)
                _follow(
                    _activations[:place]
                    + [each for each in _activations[place:] if not self._is_own_and_no_block(each)]
                )

    def _is_own_and_no_block(self, other: "Activation") -> bool:
        return other._thread == self._thread and not other._open_blocks


def _follow(activations: list[Activation]) -> None:
    global _route
    _activations[:] = activations
    settings = activations[-1].settings if activations else None
    if _route and _route.settings != settings:
        _route.remove()
        _route = None
    if settings and not _route:
        _route = Route(settings)


def activate(*, strict: bool = False, log: bool | None = None) -> Activation:
    """Routes stock SDPA calls here, in every thread, until `deactivate()`. It also works as a context manager.

    A call that this package does not support, or that stock serves faster on this device, is left to stock. Each switch
    on or off makes `torch.compile` compile every function again, so with compiled code, call this once at the start.

    Args:
        strict: Leave nothing to stock, and raise on a call that is not supported.
        log: Print each distinct decision to stderr. The default is whether FM_ATTN_LOG is 1.
    """
    logs = os.environ.get("FM_ATTN_LOG") == "1" if log is None else flag("log", log)
    return Activation(Settings(flag("strict", strict), logs))


def deactivate() -> None:
    """Undoes `activate()`, and drops the graphs compiled under it."""
    Activation(None)
