"""Caches and the building blocks write in place, where autograd cannot follow. A backward through them must raise."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from .._compat.pytorch import is_exporting
from .arguments import needs_gradient
from .autograd import register_gradient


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


def _save_layout(ctx: Any, inputs: tuple[Tensor, Tensor], output: Tensor) -> None:
    ctx.layout = list(inputs[1].shape), inputs[1].dtype


def _refuse_source(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
    return gradient, _refuse_gradient(gradient, *ctx.layout)


# It gives a copy of `result` that depends on `source`. It is an op so that an exported program keeps the refusal.
_SIGNATURE = "(Tensor result, Tensor source) -> Tensor"
torch.library.define("fm_attn::forbid_gradient", _SIGNATURE, tags=torch.Tag.pt2_compliant_tag)
torch.library.impl("fm_attn::forbid_gradient", "default", lambda result, source: result.clone())
_forbid_gradient = torch.ops.fm_attn.forbid_gradient.default
register_gradient(_forbid_gradient, _save_layout, _refuse_source)


class _ForbidGradientInPlace(torch.autograd.Function):
    """For eager calls, where `result` may be a view of a whole cache."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, source: Tensor) -> Tensor:
        _save_layout(ctx, (result, source), result)
        ctx.mark_dirty(result)
        return result

    backward = staticmethod(_refuse_source)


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
    forbid = _forbid_gradient if torch.compiler.is_compiling() else _ForbidGradientInPlace.apply
    for given in inputs:
        result = forbid(result, given) if _requires_grad(given) else result
    return result


def depending_in_export(result: Any, *inputs: Tensor) -> Any:
    """Of inputs that reach the result through a cache. An exported program may be given ones that need a gradient."""
    if isinstance(result, tuple):
        return tuple(depending_in_export(part, *inputs) for part in result)
    for given in inputs if is_exporting() else ():
        result = _forbid_gradient(result, given)
    return result
