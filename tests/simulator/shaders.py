"""A stand-in for `torch.mps.compile_shader`, so that the kernels that Inductor writes around our ops run here too."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path

import torch

from . import harness

# In place of PyTorch's c10/metal headers, which need far more of Metal's library than the simulator has.
_HELPERS = Path(__file__).with_name("inductor_helpers.h")


class ShaderLibrary:
    """Each kernel is an attribute. The simulator compiles one kernel to a library, at its first launch."""

    def __init__(self, source: str) -> None:
        # The front end's rules on thread bounds and on (x / A) % B are for our kernels, and Inductor's break them.
        source = re.sub(r"\[\[max_total_threads_per_threadgroup.*", "", source).replace(") % (", ") % Divisor(")
        for name, rest in re.findall(r"(?s)kernel void (\w+)(.*?)(?=kernel void|\Z)", source):
            setattr(self, name, functools.partial(_launch, f"{_HELPERS.read_text()}kernel void {name}{rest}", name))


def _launch(
    source: str,
    name: str,
    *arguments: torch.Tensor | int,
    threads: Sequence[int] = (1,),
    group_size: Sequence[int] = (1, 1, 1),
    error_buf_idx: int | None = None,
) -> None:
    """`threads` counts the whole grid. Inductor makes it a multiple of `group_size`."""
    grid, group = ((*sizes, 1, 1)[:3] for sizes in (threads, group_size))
    threadgroups = tuple(total // size for total, size in zip(grid, group, strict=True))
    buffers = [torch.as_tensor(argument).to("mps") for argument in arguments]
    if error_buf_idx is not None:
        buffers.insert(error_buf_idx, torch.empty(1, dtype=torch.int32, device="mps"))
    harness.launch(source, name, buffers, threadgroups=threadgroups, threads=group)
