"""`explain`, and the plans that it returns."""

import json
from dataclasses import dataclass, field, replace
from typing import Any, cast

import torch
from torch import Tensor

from .._dispatch.arguments import autocast_dtype, flag, needs_gradient, require_tensors
from .._dispatch.call import op_arguments
from .._dispatch.kv_view import KVView
from .._dispatch.options import Options, refuse_unknown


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
    rule: int = field(default=-1, repr=False, compare=False)  # which of its kernel's rules in the profile it follows
    lowering: str = ""  # the matrix instructions that it uses, if any

    def __str__(self) -> str:
        tile = f"tile {self.tile_rows} rows x {self.tile_keys} keys, " if self.tile_rows else ""
        grid = " x ".join(map(str, self.grid))
        memory = f"{self.threadgroup_bytes} bytes of threadgroup memory"
        cut = f", in {self.command_buffers} command buffers" if self.command_buffers > 1 else ""
        instructions = f", on {self.lowering}" if self.lowering else ""
        return f"{self.kernel}: {tile}grid {grid}, {self.threads} threads, {memory}{cut}{instructions}"


@dataclass(frozen=True)
class Plan:
    """What a call would do. `copies` names the inputs that would be copied first, for their layout."""

    profile: str
    launches: tuple[Launch, ...]
    splits: int
    scratch_bytes: int
    copies: tuple[str, ...]
    why_no_tensors: str = ""  # for 16-bit tiles on a Mac that do not use an M5's matrix units

    def __str__(self) -> str:
        if self.profile == "cpu":
            lines = [f"cpu: blockwise C++ on up to {torch.get_num_threads()} threads, with no kernel launch"]
        else:
            lines = [f"{self.profile} profile: splits {self.splits}, scratch {self.scratch_bytes} bytes"]
        lines += [f"  {launch}" for launch in self.launches]
        lines += [f"  no Metal 4 tensor products: {self.why_no_tensors}"] if self.why_no_tensors else []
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


def plan_of(q: Tensor, kv: KVView, options: Options, backward: bool = False, statistics: bool = False) -> Plan:
    internal = torch.ops.fm_attn_internal
    op = internal.explain_backward if backward else internal.explain_with_statistics if statistics else internal.explain
    plan = parse_plan(op(q, kv.k, kv.v, **op_arguments(q, kv, options)))
    if q.is_mps and q.dtype != torch.float32 and any(launch.lowering == "simdgroup_matrix" for launch in plan.launches):
        return replace(
            plan, why_no_tensors=internal.why_no_tensors(q.device) or "the profile does not choose them here"
        )
    return plan


def explain(q: Tensor, k: Tensor, v: Tensor, *, return_lse: bool = False, **options: Any) -> Plan:
    """Says how `attention` would carry out this call, without running it. It raises what `attention` would."""
    require_tensors(q=q, k=k, v=v)
    statistics = flag("return_lse", return_lse) or needs_gradient(q, k, v)
    kv_len, block_table = options.pop("kv_len", None), options.pop("block_table", None)
    refuse_unknown(options)
    if block_table is None:
        q, k, v = map(_as_autocast_would_give, (q, k, v))
    elif autocast_dtype(q) is not None:
        q = torch.empty_like(q, dtype=k.dtype)
    options["dropout_seed"] = torch.empty((), dtype=torch.int64, device=q.device)  # so that none is drawn
    return plan_of(q, KVView(k, v, kv_len, block_table), cast(Options, options), statistics=statistics)
