"""Sharding rules that let attention take DTensors. Importing this module registers them."""

import math
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from .._compat.dtensor import OpSchema, OpSpec, OpStrategy, expand_to_full_mesh_op_strategy, register_strategy
from .._compat.pytorch import argument_names

_BATCH, _HEADS = 0, 1
_STORAGE = ("k", "v", "k_exponents", "v_exponents")

# Where each argument has its batch and its heads. They count from the end, as broadcasting does.
_AXES = {
    **dict.fromkeys(("q", "mask", "out", "grad_out", *_STORAGE), (-4, -3)),
    **dict.fromkeys(("row_max", "row_log_sum", "grad_lse"), (-3, -2)),
    "kv_len_tensor": (-1, None),
    "kv_start_tensor": (-1, None),
    "block_table": (-2, None),
    "sinks": (None, -1),
    "alibi_slopes": (-2, -1),
}
_NEVER_BROADCAST = ("q", "out", "grad_out", "row_max", "row_log_sum", "grad_lse", "block_table")


def _placement(name: str, shapes: dict[str, torch.Size], split: int) -> Placement:
    """Every rank needs all of an argument that broadcasts along the split. Any batch row may name any page."""
    axis, shape = _AXES[name][split], shapes[name]
    if split == _BATCH and name in _STORAGE and "block_table" in shapes:
        return Replicate()
    if axis is None or len(shape) < -axis or (name not in _NEVER_BROADCAST and shape[axis] == 1):
        return Replicate()
    return Shard(len(shape) + axis)


def _keeps_groups_whole(layout: OpSpec) -> bool:
    """A rank pairs its query and key/value heads by their local indices, which is right only for whole groups."""
    k = layout.input_spec(1)
    ranks = math.prod(k.mesh.size(axis) for axis, placement in enumerate(k.placements) if placement.is_shard(_HEADS))
    return k.shape[_HEADS] % ranks == 0


def _attention(call: OpSchema) -> OpStrategy:
    """Along each axis of the mesh, the ranks split the batch, split the heads, or all do the same work."""
    given = zip(argument_names(call.op), call.args_schema, strict=False)  # trailing defaults are left out
    shapes = {name: value.shape for name, value in given if isinstance(value, OpStrategy)}
    if "dropout_seed" in shapes:
        raise NotImplementedError("dropout_p is above 0, but DTensors take no dropout: all shards would drop alike")
    results = 3  # the output and its two statistics
    choices: list[list[Any]] = [[Replicate()] * (results + len(shapes))]
    for split in (_BATCH, _HEADS):
        choices.append([Shard(split)] * results + [_placement(name, shapes, split) for name in shapes])
    layouts = expand_to_full_mesh_op_strategy(call.get_mesh_from_args(), call, choices, input_index=results)
    return OpStrategy([layout for layout in layouts.strategies if _keeps_groups_whole(layout)])


def sharded_backward(*arguments: Any) -> list[Tensor | None]:
    """Runs `attention_backward` split as its forward was. A sharding rule could not give it the mask's local shape."""
    op = torch.ops.fm_attn.attention_backward.default
    given = dict(zip(argument_names(op), arguments, strict=False))  # trailing defaults are left out
    mesh, splits = given["row_max"].device_mesh, given["row_max"].placements
    shapes = {name: value.shape for name, value in given.items() if isinstance(value, Tensor)}

    def placements(name: str) -> list[Placement]:
        return [_placement(name, shapes, split.dim) if split.is_shard() else split for split in splits]

    def joined(name: str, local: Tensor) -> Tensor:
        """Of an argument that they all have whole, ranks that split the work each hold one term of the gradient."""
        pairs = zip(splits, placements(name), strict=True)
        placed = [Partial() if split.is_shard() and own.is_replicate() else own for split, own in pairs]
        strides = torch.empty(shapes[name], device="meta").stride()
        return DTensor.from_local(local.contiguous(), mesh, placed, shape=shapes[name], stride=strides)

    local = {
        name: value.redistribute(mesh, placements(name)).to_local() if isinstance(value, DTensor) else value
        for name, value in given.items()
    }
    wants_mask = given["mask_shape"] is not None
    *results, grad_mask = op(**local | {"mask_shape": local["mask"].shape if wants_mask else None})
    return [*map(joined, ("q", "k", "v", "row_max"), results), joined("mask", grad_mask) if wants_mask else None]


def in_declared_order(out: Tensor) -> Tensor:
    """The output's strides follow q's. Once redistributed, a rank's own q has others, and a later view would fail."""
    by_token = cast(DTensor, out.transpose(1, 2))
    if by_token.is_contiguous() and not by_token.to_local().is_contiguous():
        return by_token.clone(memory_format=torch.contiguous_format).transpose(1, 2)
    return out


register_strategy(torch.ops.fm_attn.attention.default, _attention)
