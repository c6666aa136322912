"""Stops a call at each place in turn where Ctrl-C or a failed allocation could."""

import itertools
import sys
from contextlib import contextmanager, nullcontext

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from support import ROOT


@contextmanager
def interrupted_at_line(nth, inference=False, gradients=False):
    lines = itertools.count()

    def trace(frame, event, argument):
        if event == "line" and next(lines) == nth:
            raise KeyboardInterrupt
        return trace if frame.f_code.co_filename.startswith(str(ROOT / "torch_fm_attn")) else None

    with torch.inference_mode(inference), torch.set_grad_enabled(gradients):  # the line may be one that restores a mode
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(None)


class out_of_memory_at_op(TorchDispatchMode):
    def __init__(self, nth, *modes):
        super().__init__()
        self.nth, self.ops = nth, itertools.count()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        if next(self.ops) == self.nth:
            raise torch.OutOfMemoryError
        return op(*arguments, **(keywords or {}))


def is_stopped(draw, change, lines, ops):
    """Runs `change`, and in a third of the draws stops it at one of its first `lines` or `ops`, if it has that many."""
    stop, places = draw.choice([(interrupted_at_line, lines)] * 3 + [(out_of_memory_at_op, ops)] + [(None, 0)] * 8)
    modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled()
    try:
        with stop(int(places * draw.random() ** 2), *modes) if stop else nullcontext():
            change()
    except (KeyboardInterrupt, torch.OutOfMemoryError):
        return True
    return False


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
