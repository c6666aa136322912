"""Sharding rules that let attention take DTensors. Importing this module registers them.

The public functions import it when they first meet a DTensor. Code that calls `torch.ops.fm_attn` itself, as an
exported program does, must import it.
"""

import math
from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard
from torch.distributed.tensor._dtensor_spec import DTensorSpec
from torch.distributed.tensor._op_schema import OpSchema, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

from . import _rules  # noqa: F401

_BATCH, _HEADS = 0, 1
_MASK_SHAPE = 5  # among the backward op's arguments

# Where each argument has its batch and its heads. They count from the end, as broadcasting does.
_AXES = {
    **dict.fromkeys(("q", "k", "v", "mask", "out", "grad_out"), (-4, -3)),
    **dict.fromkeys(("row_max", "row_log_sum", "grad_lse"), (-3, -2)),
    "kv_len_tensor": (-1, None),
    "kv_start_tensor": (-1, None),
    "sinks": (None, -1),
    "alibi_slopes": (-2, -1),
}
_SHAPED_AS_QUERIES = ("q", "out", "grad_out", "row_max", "row_log_sum", "grad_lse")


def _placement(name: str, shape: torch.Size, split: int) -> Placement:
    """Every rank needs all of an argument that broadcasts along the split."""
    axis = _AXES[name][split]
    if axis is None or len(shape) < -axis or (name not in _SHAPED_AS_QUERIES and shape[axis] == 1):
        return Replicate()
    return Shard(len(shape) + axis)


def _keeps_groups_whole(k: DTensorSpec) -> bool:
    """A rank pairs its query and key/value heads by their local indices, which is right only for whole groups."""
    ranks = math.prod(k.mesh.size(axis) for axis, placement in enumerate(k.placements) if placement.is_shard(_HEADS))
    return k.shape[_HEADS] % ranks == 0


def _strategy(call: OpSchema, results: Callable[[dict[str, Placement]], list[Placement]]) -> OpStrategy:
    """Along each axis of the mesh, the ranks split the batch, split the heads, or all do the same work."""
    schema = call.op._schema
    given = zip(schema.arguments, call.args_schema, strict=False)  # trailing defaults are left out
    shapes = {argument.name: value.shape for argument, value in given if isinstance(value, OpStrategy)}
    if "dropout_seed" in shapes:
        raise NotImplementedError("dropout_p is above 0, but DTensors take no dropout: all shards would drop alike")
    choices: list[list[Any]] = [[Replicate()] * (len(schema.returns) + len(shapes))]
    for split in (_BATCH, _HEADS):
        placements = {name: _placement(name, shape, split) for name, shape in shapes.items()}
        choices.append([*results(placements), *placements.values()])
    # The public `register_sharding` cannot refuse a combination, such as two mesh axes that together cut a group.
    layouts = expand_to_full_mesh_op_strategy(call.get_mesh_from_args(), call, choices, input_index=len(schema.returns))
    k = list(shapes).index("k")
    return OpStrategy([layout for layout in layouts.strategies if _keeps_groups_whole(layout.input_spec(k))])


def _attention(call: OpSchema) -> OpStrategy:
    return _strategy(call, lambda placements: [placements["q"]] * 3)


def _attention_backward(call: OpSchema) -> OpStrategy:
    """Of an argument that every rank has whole, each computes one term of the gradient."""

    def results(placements: dict[str, Placement]) -> list[Placement]:
        gradients = {name: Partial() if placed.is_replicate() else placed for name, placed in placements.items()}
        grad_mask = Replicate() if call.args_schema[_MASK_SHAPE] is None else gradients["mask"]
        return [gradients["q"], gradients["k"], gradients["v"], placements["row_max"], grad_mask]

    return _strategy(call, results)


def in_declared_order(out: Tensor) -> Tensor:
    """The output's strides follow q's. Once redistributed, a rank's own q has others, and a later view would fail."""
    by_token = cast(DTensor, out.transpose(1, 2))
    if by_token.is_contiguous() and not by_token.to_local().is_contiguous():
        return by_token.clone(memory_format=torch.contiguous_format).transpose(1, 2)
    return out


# DTensor caches its decisions. Were the absent arguments left out of the key, a mask could pass for sinks of its shape.
_KEYED_BY_EVERY_ARGUMENT = RuntimeSchemaInfo(static_argnum=0)
_register = DTensor._op_dispatcher.sharding_propagator.register_op_strategy
_register(torch.ops.fm_attn.attention.default, _attention, _KEYED_BY_EVERY_ARGUMENT)
_register(torch.ops.fm_attn.attention_backward.default, _attention_backward, _KEYED_BY_EVERY_ARGUMENT)
