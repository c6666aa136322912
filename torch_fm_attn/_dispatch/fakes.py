"""The ops' fake implementations."""

from typing import Any

import torch
from torch import Tensor

from .._compat.pytorch import argument_names, example_of, teach_inductor_storage_offsets
from .arguments import require_rank
from .kv_view import head_size_of

_MASK_OPTION = argument_names(torch.ops.fm_attn.attention.default)[3:].index("mask")
_empty_rows = torch.ops.fm_attn_internal.empty_rows.default  # the real ops lay their results out with it too


def _require_one_device(*arguments: object) -> None:
    """A fake also runs when just one tensor is on the meta device, and its empty result would pass for a real one."""
    devices = {str(argument.device) for argument in arguments if isinstance(argument, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"the tensors are on {' and '.join(sorted(devices))}, but they must all be on one device")


def _numbers_in(value: Any) -> Any:
    return value.shape if isinstance(value, Tensor) else value if isinstance(value, list) else [value]


def _check_example(check: Any, *arguments: object, **named_arguments: object) -> None:
    """Runs the op's own checks on the sizes being traced, adding no guard.

    A graph that raised only when run might already have written a cache.
    """

    def example(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty([example(size) for size in value.shape], dtype=value.dtype, device="meta")
        if isinstance(value, list):
            return [example(item) for item in value]
        return example_of(value) if isinstance(value, (torch.SymInt, torch.SymFloat)) else value

    given = (*arguments, *named_arguments.values())
    numbers = [number for value in given for number in _numbers_in(value)]
    if all(example_of(number) is not None for number in numbers if isinstance(number, torch.SymInt)):
        named = {name: example(value) for name, value in named_arguments.items()}
        check(*map(example, arguments), **named)


def _register_attention(name: str, check: Any) -> None:
    @torch.library.register_fake(f"fm_attn::{name}")
    def _(q: Tensor, k: Tensor, v: Tensor, *options: object, **named_options: object) -> tuple[Tensor, Tensor, Tensor]:
        _require_one_device(q, k, v, *options, *named_options.values())
        _check_example(check, q, k, v, *options, **named_options)
        row_max = q.new_empty(q.shape[:3], dtype=torch.float32)
        return _empty_rows(q, head_size_of(v)), row_max, torch.empty_like(row_max)

    @torch.library.register_fake(f"fm_attn_internal::{name}")
    def _(*arguments: Any, **named_arguments: Any) -> Any:
        return getattr(torch.ops.fm_attn, name).default(*arguments, **named_arguments)[0]


_register_attention("attention", torch.ops.fm_attn_internal.check_attention)
_register_attention("flex_attention", torch.ops.fm_attn_internal.check_flex)


@torch.library.register_fake("fm_attn::varlen_attention")
def _(q: Tensor, k: Tensor, v: Tensor, *options: object, **named_options: object) -> tuple[Tensor, Tensor, Tensor]:
    _require_one_device(q, k, v, *options, *named_options.values())
    require_rank("q", q, "tokens", "heads", "head size")
    tokens, heads, _ = q.shape
    row_max = q.new_empty((heads, tokens), dtype=torch.float32)
    return q.new_empty((tokens, heads, v.shape[-1])), row_max, torch.empty_like(row_max)


@torch.library.register_fake("fm_attn::rotate")
def _(q: Tensor, *options: object, **named_options: object) -> Tensor:
    _require_one_device(q, *options, *named_options.values())
    require_rank("q", q, "B", "H", "T", "D")
    return _empty_rows(q, q.shape[3])


def _gradients(grad_out: Tensor, grad_lse: Tensor | None, out: Tensor, row_max: Tensor, *others: Any) -> Any:
    _require_one_device(grad_out, grad_lse, out, row_max, *others)
    _, mask_shape, q, k, v, *options = others
    rows = [_empty_rows(like, like.shape[3]) if like.dim() == 4 else like.new_empty(like.shape) for like in (q, k, v)]
    grad_mask = q.new_empty(0) if mask_shape is None else options[_MASK_OPTION].new_empty(mask_shape)
    return *rows, row_max.new_empty(row_max.shape), grad_mask


for _name in ("attention_backward", "flex_attention_backward", "varlen_attention_backward"):
    torch.library.register_fake(f"fm_attn::{_name}", _gradients)


def _writes_in_place(*arguments: object, **named_arguments: object) -> None:
    given = (*arguments, *named_arguments.values())
    _require_one_device(*given)
    if any(isinstance(each, Tensor) and isinstance(each.storage_offset(), torch.SymInt) for each in given):
        teach_inductor_storage_offsets()  # not sooner, as Inductor takes seconds to import


@torch.library.register_fake("fm_attn::cache_attend")
def _cache_attend(q: Tensor, keys: Tensor, values: Tensor, *others: Any, **options: Any) -> Any:
    _require_one_device(q, *others, *options.values())
    return torch.ops.fm_attn.attention.default(q, keys, values, k_exponents=others[0], v_exponents=others[1])


@torch.library.register_fake("fm_attn::cache_step")
def _(q: Tensor | None, keys: Tensor, *others: Any, **options: Any) -> Any:
    _writes_in_place(q, keys, *others, **options)
    return keys.new_empty(0, dtype=torch.float32) if q is None else _cache_attend(q, keys, *others)[0]


# These return nothing, so there is no shape to compute.
for _name in ("cache_append", "kv_append", "flash_decode", "flash_decode_reduce", "flash_prefill"):
    torch.library.register_fake(f"fm_attn::{_name}", _writes_in_place)
