"""`torch.vmap` of the attention ops. PyTorch's own loop has a backward that is quadratic in the mapped size."""

from typing import Any

import torch
from torch import Tensor

from .._compat.pytorch import argument_names

# The full rank of each argument of `attention` that has the batch as its first dimension.
_RANKS = dict.fromkeys(("q", "k", "v", "mask", "k_exponents", "v_exponents"), 4) | {
    "alibi_slopes": 2,
    "kv_len_tensor": 1,
    "kv_start_tensor": 1,
}


def _loop(op: Any, arguments: dict[str, Any], looped: dict[str, Tensor], dim: int) -> tuple[Tensor, ...]:
    """One call for each index of that dimension."""
    parts = zip(*(tensor.unbind(dim) for tensor in looped.values()), strict=True)
    results = [op(**arguments | dict(zip(looped, part, strict=True))) for part in parts]
    return tuple(torch.stack(result, dim) for result in zip(*results, strict=True))


def _with_both_batches(name: str, given: Tensor, is_mapped: bool, size: int, batch: int) -> Tensor:
    """As a view [mapped size, B, ...]."""
    given = given if is_mapped else given.unsqueeze(0)
    given = given[(slice(None), *[None] * (_RANKS[name] + 1 - given.dim()))]
    return given.expand(size, batch, *given.shape[2:])


def _register(op: Any, has_batch: bool) -> None:
    def rule(info: Any, mapped_dims: tuple[int | None, ...], *inputs: Any) -> tuple[tuple[Tensor, ...], int]:
        if info.batch_size == 0:
            raise ValueError("vmap is over a dimension of size 0, but torch_fm_attn needs at least one entry")
        names = argument_names(op)[: len(inputs)]
        mapped = {
            name: given.movedim(dim, 0)
            for name, given, dim in zip(names, inputs, mapped_dims, strict=True)
            if isinstance(dim, int)
        }
        arguments = dict(zip(names, inputs, strict=True)) | mapped
        tensors = {name: given for name, given in arguments.items() if isinstance(given, Tensor)}
        # Pages and dropout go by the batch row's number, and sinks are the same for all rows.
        if has_batch and tensors.keys() - {"sinks"} <= _RANKS.keys() and "sinks" not in mapped:
            shapes = [tensors[name].shape[name in mapped :] for name in "qkv"]
            batch = shapes[0][0]
            if all(len(shape) == 4 and shape[0] == batch for shape in shapes) and 0 < batch < info.batch_size:
                # The mapped dimension serves as the batch, and the loop is over the smaller one.
                by_row = {
                    name: _with_both_batches(name, given, name in mapped, info.batch_size, batch)
                    for name, given in tensors.items()
                    if name in _RANKS
                }
                return _loop(op, arguments, by_row, 1), 0
        return _loop(op, arguments, mapped, 0), 0

    torch.library.register_vmap(op, rule)


_register(torch.ops.fm_attn.attention.default, has_batch=True)
_register(torch.ops.fm_attn.varlen_attention.default, has_batch=False)
_register(torch.ops.fm_attn.flex_attention.default, has_batch=False)  # its functions see the batch row
