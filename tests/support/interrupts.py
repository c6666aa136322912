"""Stops a call at each place in turn where Ctrl-C or a failed allocation could."""

import itertools
import sys
from contextlib import contextmanager

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support import ROOT


@contextmanager
def interrupted_at_line(nth):
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == nth:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(str(ROOT / "torch_fm_attn")) else None

    with torch.inference_mode(False), torch.no_grad():  # the line may be one that restores a mode
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(None)


class out_of_memory_at_op(TorchDispatchMode):
    def __init__(self, nth):
        super().__init__()
        self.nth, self.ops = nth, itertools.count()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if next(self.ops) == self.nth:
            raise torch.OutOfMemoryError
        return op(*arguments, **(keywords or {}))


def each_stopped_run(stop, make, change):
    """Gives a fresh `make()` for each place at which `change` was stopped, and last the one that ran through."""
    for nth in itertools.count():
        subject = make()
        try:
            with stop(nth):
                change(subject)
        except (KeyboardInterrupt, torch.OutOfMemoryError):
            yield subject
        else:
            yield subject
            return
