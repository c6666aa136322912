import json
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from ._arguments import autocast_dtype, dropout_arguments, flag, require_tensors
from ._attention import op_arguments


@dataclass(frozen=True)
class Launch:
    """One kernel launch. The grid counts threadgroups, and a tile is what one of them takes in a step."""

    kernel: str
    grid: tuple[int, int, int]
    threads: int
    threadgroup_bytes: int
    tile_rows: int
    tile_keys: int
    command_buffers: int
    variant: tuple[int, ...] = field(repr=False)  # opaque: equal for launches that share compiled code

    def __str__(self) -> str:
        tile = f"tile {self.tile_rows} rows x {self.tile_keys} keys, " if self.tile_rows else ""
        grid = " x ".join(map(str, self.grid))
        memory = f"{self.threadgroup_bytes} bytes of threadgroup memory"
        cut = f", in {self.command_buffers} command buffers" if self.command_buffers > 1 else ""
        return f"{self.kernel}: {tile}grid {grid}, {self.threads} threads, {memory}{cut}"


@dataclass(frozen=True)
class Plan:
    """What a call would do. `copies` names the inputs that would be copied first, for their layout."""

    profile: str
    launches: tuple[Launch, ...]
    splits: int
    scratch_bytes: int
    copies: tuple[str, ...]

    def __str__(self) -> str:
        if self.profile == "cpu":
            lines = [f"cpu: blockwise C++ on up to {torch.get_num_threads()} threads, with no kernel launch"]
        else:
            lines = [f"{self.profile} profile: splits {self.splits}, scratch {self.scratch_bytes} bytes"]
        lines += [f"  {launch}" for launch in self.launches]
        lines.append(f"  copied first: {', '.join(self.copies) or 'nothing'}")
        return "\n".join(lines)


def parse_plan(text: str) -> Plan:
    def frozen(fields: dict[str, object]) -> object:
        values = {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
        return (Launch if "kernel" in values else Plan)(**values)  # type: ignore[arg-type]

    plan: Plan = json.loads(text, object_hook=frozen)
    return plan


def _as_autocast_would_give(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor)
    return tensor if dtype in (None, tensor.dtype) else torch.empty_like(tensor, dtype=dtype)


def explain(
    q: Tensor, k: Tensor, v: Tensor, *, dropout_p: float = 0.0, return_lse: bool = False, **options: Any
) -> Plan:
    """Says how `attention` would carry out this call, without running it. It raises what `attention` would."""
    require_tensors(q=q, k=k, v=v)
    flag("return_lse", return_lse)  # it changes no launch
    if options.get("block_table") is None:
        q, k, v = map(_as_autocast_would_give, (q, k, v))
    elif autocast_dtype(q) is not None:
        q = torch.empty_like(q, dtype=k.dtype)
    dropout = dropout_arguments(dropout_p, q, lambda device: torch.empty((), dtype=torch.int64, device=device))
    return parse_plan(torch.ops.fm_attn_internal.explain(*op_arguments(q, k, v, dropout=dropout, **options)))
