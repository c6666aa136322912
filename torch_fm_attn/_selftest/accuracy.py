"""The error bounds of docs/accuracy.md, which the tests and `check` both enforce."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .. import reference

FLOAT32_EPS = 2.0**-23


def largest(tensor: Tensor) -> float:
    return tensor.abs().max().item() if tensor.numel() else 0.0


def _largest_score(q: Tensor, steps: reference.Steps, scale: float | None) -> float:
    return largest(reference.scaled_products(q.cpu().float(), steps.k.float(), scale).where(steps.visible, 0))


class Expected:
    """A call's float64 results, and how far an output may be from them."""

    @torch.no_grad()
    def __init__(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> None:
        steps = reference.evaluate(q, k, v, **options)
        self.out, self.lse = steps.out, steps.lse
        plain = reference.attention(q, k, v, dtype=torch.float32, **options)[0].to(q.dtype)
        tokens = max(q.shape[2], k.shape[2])
        self.rounding = FLOAT32_EPS * (16 + 2 * _largest_score(q, steps, options.get("scale")) + math.sqrt(tokens))
        self.bound = 2 * self.error_of(plain) + (torch.finfo(q.dtype).eps / 4 + self.rounding) * largest(self.out)

    def error_of(self, out: Tensor) -> float:
        """NaN if `out` has one, so compare it with `<=`."""
        return largest(out.cpu() - self.out)


@dataclass(frozen=True)
class ExpectedGradient:
    """One input's float64 gradient, and how far a computed one may be from it."""

    exact: Tensor
    plain: Tensor  # float32, not yet rounded to `dtype`
    dtype: torch.dtype
    terms: Tensor  # A, which bounds what was summed, since the gradient itself can cancel to zero
    rounding: float

    @property
    def bound(self) -> float:
        return 3 * self.error_of(self.plain.to(self.dtype)) + self.rounding * largest(self.terms)

    def error_of(self, gradient: Tensor) -> float:
        """NaN if `gradient` has one, so compare it with `<=`."""
        return largest(gradient.cpu() - self.exact)


def differentiable(arguments: dict[str, Any]) -> list[str]:
    """The names of those among a call's arguments that have a gradient."""
    given = [name for name in ("q", "k", "v", "mask", "sinks") if arguments.get(name) is not None]
    return [name for name in given if arguments[name].is_floating_point()]


def _dense_gradients(
    arguments: dict[str, Any], upstream: tuple[Tensor, Tensor], dtype: torch.dtype
) -> tuple[reference.Steps, dict[str, Tensor]]:
    leaves = {name: arguments[name].detach().cpu().to(dtype).requires_grad_() for name in differentiable(arguments)}
    with torch.enable_grad():
        steps = reference.evaluate(**arguments | leaves, dtype=dtype)
    gradients = torch.autograd.grad(steps[:2], list(leaves.values()), [given.to(dtype) for given in upstream])
    return steps, dict(zip(leaves, gradients, strict=True))


def _terms(steps: reference.Steps, grad_out: Tensor, grad_lse: Tensor, q: Tensor, scale: float) -> dict[str, Tensor]:
    """The mask's are not yet summed over the dimensions that it broadcasts along."""
    probabilities, kv_heads = steps.probabilities[..., :-1], steps.k.shape[1]
    kept = probabilities * steps.dropout_factors
    per_row = ((grad_out * steps.out).norm(dim=-1) + grad_lse.abs()).unsqueeze(-1)
    weights = kept * reference.grouped_product(grad_out, steps.v.mT).abs() + probabilities * per_row
    return {
        "q": abs(scale) * reference.grouped_product(weights, steps.k.abs()),
        "k": abs(scale) * reference.by_group(weights, kv_heads).mT @ reference.by_group(q.abs(), kv_heads),
        "v": reference.by_group(kept, kv_heads).mT @ reference.by_group(grad_out.abs(), kv_heads),
        "mask": weights,
        "sinks": (steps.probabilities[..., -1:] * per_row).sum(dim=(0, 2, 3)),
    }


@torch.no_grad()
def expected_gradients(
    q: Tensor, k: Tensor, v: Tensor, grad_out: Tensor | None, grad_lse: Tensor | None = None, **options: Any
) -> dict[str, ExpectedGradient]:
    """For each `differentiable` argument, by name. An upstream gradient of None stands for zeros."""
    arguments = {"q": q, "k": k, "v": v} | options
    upstream = (
        (torch.zeros(*q.shape[:3], v.shape[3]) if grad_out is None else grad_out.cpu()).double(),
        (torch.zeros(q.shape[:3]) if grad_lse is None else grad_lse.cpu()).double(),
    )
    plain = _dense_gradients(arguments, upstream, torch.float32)[1]
    steps, exact = _dense_gradients(arguments, upstream, torch.float64)
    scale = 1 / math.sqrt(q.shape[3]) if options.get("scale") is None else options["scale"]
    terms = _terms(steps, *upstream, q.cpu().double(), scale)
    tokens = max(q.shape[2], k.shape[2])
    rounding = torch.finfo(q.dtype).eps + FLOAT32_EPS * (8 + _largest_score(q, steps, scale) + math.sqrt(tokens))
    return {
        name: ExpectedGradient(
            gradient, plain[name], arguments[name].dtype, terms[name].sum_to_size(gradient.shape), rounding
        )
        for name, gradient in exact.items()
    }
