"""Caches and the building blocks write in place, where autograd cannot follow. A backward through them must raise."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .arguments import needs_gradient


# The refusal is an op because torch.compile traces a backward along with its forward: raising in the rule itself would
# stop a forward that nobody differentiates.
@torch.library.custom_op("fm_attn_internal::refuse_gradient", mutates_args=())
def _refuse_gradient(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    raise NotImplementedError(
        "torch_fm_attn's caches and ops are for inference only, as they write in place: train without a cache"
    )


@_refuse_gradient.register_fake
def _(gradient: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    return gradient.new_empty(shape, dtype=dtype)


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, result: Tensor, *inputs: Tensor) -> Tensor:
        ctx.layouts = [(list(given.shape), given.dtype) for given in (result, *inputs)]
        if torch.compiler.is_compiling():
            return result.clone()  # mark_dirty cannot be traced
        ctx.mark_dirty(result)
        return result

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        pairs = zip(ctx.needs_input_grad, ctx.layouts, strict=True)
        return tuple(_refuse_gradient(gradient, *layout) if needed else None for needed, layout in pairs)


def _requires_grad(given: object) -> bool:
    return isinstance(given, Tensor) and given.requires_grad


def detached(arguments: Iterable[Any]) -> tuple[Any, ...]:
    """In place of `no_grad`, which torch.export cannot put around an op that writes."""
    return tuple(given.detach() if _requires_grad(given) else given for given in arguments)


def depending_on(result: Any, *inputs: object) -> Any:
    """Makes `backward()` raise through a tensor, or a tuple of them, where it would silently skip the inputs."""
    if not needs_gradient(*inputs):
        return result
    if isinstance(result, tuple):
        return tuple(depending_on(part, *inputs) for part in result)
    return _NoGradient.apply(result, *[given for given in inputs if _requires_grad(given)])
