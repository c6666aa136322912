"""The gradients of the two attention ops.

`row_max` counts as a constant, so the lse's gradient arrives through `row_log_sum`.
"""

import math
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._compat.pytorch import argument_names, below_autograd, is_in_forward_mode, is_in_gradient_transform
from .arguments import is_dtensor, needs_gradient, refuse_tangent

_library = torch.library.Library("fm_attn", "IMPL")


def _sinks_gradient(sinks: Tensor, row_max: Tensor, row_log_sum: Tensor, row_delta: Tensor) -> Tensor:
    """The statistics are [B, H, T] or [H, tokens]. A row with no logit at all would subtract -inf from -inf."""
    probabilities = (sinks.float().unsqueeze(1) - row_max - row_log_sum).exp()
    by_head = (probabilities * row_delta).masked_fill(row_max == -math.inf, 0).sum(dim=-1)
    return -(by_head.sum(dim=0) if by_head.dim() == 2 else by_head).to(sinks.dtype)


def save_call(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1])
    ctx.save_for_backward(*output, *(given if isinstance(given, Tensor) else None for given in inputs))
    ctx.constants = [None if isinstance(given, Tensor) else given for given in inputs]


def saved_call(ctx: Any, grad_out: Tensor | None, grad_lse: Tensor | None) -> tuple[tuple[Any, ...], list[Any]]:
    """What a backward op takes before `mask_shape`, and after it."""
    out, row_max, row_log_sum, *tensors = ctx.saved_tensors
    inputs = [known if tensor is None else tensor for tensor, known in zip(tensors, ctx.constants, strict=True)]
    return (torch.zeros_like(out) if grad_out is None else grad_out, grad_lse, out, row_max, row_log_sum), inputs


def refuse_second_order(ctx: Any, *gradients: Tensor) -> NoReturn:
    raise NotImplementedError(
        "torch_fm_attn has no second derivative, as its backward pass is one fused op: use stock SDPA inside "
        "sdpa_kernel(SDPBackend.MATH), which also works under activate()"
    )


def register_gradient(op: Any, save: Callable[..., None], backward: Callable[..., Any]) -> None:
    """In place of `torch.library.register_autograd`, which would silently drop a tangent."""
    names = argument_names(op)

    def run(*inputs: Any) -> Any:
        with below_autograd():
            return op(*inputs)

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = run(*inputs)
        save(ctx, inputs, output)
        return output

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    function: Any = type(op.name().replace("::", "_"), (torch.autograd.Function,), methods)

    def kernel(*inputs: Any) -> Any:
        """The dispatcher leaves out trailing arguments that have their defaults."""
        if is_in_forward_mode():
            for name, given in zip(names, inputs, strict=False):
                refuse_tangent(name, given)
        if not needs_gradient(*inputs):
            return run(*inputs)
        if is_in_gradient_transform():
            raise NotImplementedError(
                "torch_fm_attn does not work under torch.func's grad, vjp or jacrev: use backward() or "
                "torch.autograd.grad"
            )
        return function.apply(*inputs)

    _library.impl(op, kernel, "Autograd")


def _register(name: str) -> None:
    forward_op, backward_op = (getattr(torch.ops.fm_attn, op).default for op in (name, f"{name}_backward"))
    names = argument_names(forward_op)

    def backward(ctx: Any, grad_out: Tensor | None, _: None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
        saved, inputs = saved_call(ctx, grad_out, grad_lse)
        out, row_max, row_log_sum = saved[2:]
        needs = dict(zip(names, ctx.needs_input_grad, strict=False))
        if needs.get("alibi_slopes"):
            raise ValueError("alibi_slopes requires a gradient, but slopes are constants: detach() it")
        mask_shape = inputs[names.index("mask")].shape if needs.get("mask") else None
        run = backward_op
        if is_dtensor(out):
            from .sharding import sharded_backward as run
        *rows, row_delta, grad_mask = run(*saved, mask_shape, *inputs)
        gradients = dict(zip("qkv", rows, strict=True), mask=grad_mask)
        if needs.get("sinks"):
            gradients["sinks"] = _sinks_gradient(inputs[names.index("sinks")], row_max, row_log_sum, row_delta)
        return tuple(gradients[name] if needed else None for name, needed in needs.items())

    register_gradient(forward_op, save_call, backward)
    register_gradient(backward_op, lambda *unused: None, refuse_second_order)


_register("attention")
_register("varlen_attention")
