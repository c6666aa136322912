"""The ops' fake implementations and autograd rules."""

from typing import Any

import torch
from torch import Tensor

from . import _native  # noqa: F401
from ._arguments import require_rank


def _require_one_device(*arguments: object) -> None:
    """A fake also runs when just one tensor is on the meta device, and its empty result would pass for a real one."""
    devices = {str(argument.device) for argument in arguments if isinstance(argument, Tensor)}
    if len(devices) > 1:
        raise ValueError(f"the tensors are on {' and '.join(sorted(devices))}, but they must all be on one device")


def _check_example(*arguments: object, **named_arguments: object) -> None:
    """Runs the op's own checks on the sizes being traced, adding no guard.

    A graph that raised only when run might already have written a cache.
    """

    def example(value: Any) -> Any:
        if isinstance(value, Tensor):
            return torch.empty([example(size) for size in value.shape], dtype=value.dtype, device="meta")
        return value.node.hint if isinstance(value, (torch.SymInt, torch.SymFloat)) else value

    given = (*arguments, *named_arguments.values())
    numbers = [number for value in given for number in (value.shape if isinstance(value, Tensor) else [value])]
    if all(number.node.has_hint() for number in numbers if isinstance(number, torch.SymInt)):
        named = {name: example(value) for name, value in named_arguments.items()}
        torch.ops.fm_attn_internal.check_attention(*map(example, arguments), **named)


@torch.library.register_fake("fm_attn::attention")
def _(q: Tensor, k: Tensor, v: Tensor, *options: object, **named_options: object) -> tuple[Tensor, Tensor, Tensor]:
    _require_one_device(q, k, v, *options, *named_options.values())
    _check_example(q, k, v, *options, **named_options)
    for name, rows in (("q", q), ("k", k), ("v", v)):
        require_rank(name, rows, "B", "heads", "tokens", "head size")
    batch, heads, tokens, _ = q.shape
    dim = v.shape[3]
    if 0 < q.stride(1) < q.stride(2):
        out = q.new_empty_strided((batch, heads, tokens, dim), (tokens * heads * dim, dim, heads * dim, 1))
    else:
        out = q.new_empty((batch, heads, tokens, dim))
    row_max = q.new_empty((batch, heads, tokens), dtype=torch.float32)
    return out, row_max, torch.empty_like(row_max)


@torch.library.register_fake("fm_attn::varlen_attention")
def _(q: Tensor, k: Tensor, v: Tensor, *options: object, **named_options: object) -> tuple[Tensor, Tensor, Tensor]:
    _require_one_device(q, k, v, *options, *named_options.values())
    for name, rows in (("q", q), ("k", k), ("v", v)):
        require_rank(name, rows, "tokens", "heads", "head size")
    tokens, heads, _ = q.shape
    row_max = q.new_empty((heads, tokens), dtype=torch.float32)
    return q.new_empty((tokens, heads, v.shape[2])), row_max, torch.empty_like(row_max)


def _writes_in_place(*arguments: object, **named_arguments: object) -> None:
    """These ops return nothing, so there is no shape to compute."""
    _require_one_device(*arguments, *named_arguments.values())


for _name in ("cache_append", "kv_append", "flash_decode", "flash_decode_reduce", "flash_prefill"):
    torch.library.register_fake(f"fm_attn::{_name}", _writes_in_place)


# The refusal is an op because torch.compile traces a backward along with its forward: raising in the rule itself would
# stop a forward that nobody differentiates.
@torch.library.custom_op("fm_attn_internal::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise NotImplementedError("torch_fm_attn has no backward pass: it computes attention for inference only")


@_refuse_gradient.register_fake
def _(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


def _remember(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    ctx.layouts = [(list(given.shape), given.dtype) if isinstance(given, Tensor) else None for given in inputs]


def _refusals(ctx: Any, gradient: Tensor, *other_gradients: Tensor) -> tuple[Tensor | None, ...]:
    """The dispatcher leaves out trailing arguments that have their defaults, so layouts can outnumber needs."""
    pairs = zip(ctx.needs_input_grad, ctx.layouts, strict=False)
    return tuple(_refuse_gradient(gradient, *layout) if needed else None for needed, layout in pairs)


for _name in ("attention", "varlen_attention"):
    torch.library.register_autograd(f"fm_attn::{_name}", _refusals, setup_context=_remember)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        _remember(ctx, (result, *inputs))
        if torch.compiler.is_compiling():
            return result.clone()  # mark_dirty cannot be traced
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        return _refusals(ctx, gradient)


def depending_on(result: Tensor, *inputs: Tensor) -> Tensor:
    """Makes `backward()` raise through a result that was written in place, where it would silently skip the inputs."""
    if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs):
        return _NoGradient.apply(result, *inputs)
    return result
