"""One attention problem: its inputs, our call, and the check of any side's result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import torch_fm_attn as fa
from torch_fm_attn._timing import Call

from .memory import rotation_bytes
from .patterns import Pattern

Inputs = tuple[Tensor, Tensor, Tensor]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_CHECKED_TOKENS = 4
_MOST_INPUT_SETS = 512


@dataclass(frozen=True)
class Workload:
    """Causal attention of the last `tokens` of `keys` tokens. `heads` is (H, Hkv, D)."""

    heads: tuple[int, int, int]
    dtype: torch.dtype
    keys: int
    tokens: int = 1
    batch: int = 1
    pattern: Pattern | None = None
    trains: bool = False  # the backward is timed too

    def __str__(self) -> str:
        dtype, shape = str(self.dtype).removeprefix("torch."), "/".join(map(str, self.heads))
        pattern = f" {self.pattern.name:14}" if self.pattern else ""
        return f"{dtype:8} {shape:8} B={self.batch:<2} T={self.tokens:<4} S={self.keys:<5}{pattern}"

    @property
    def kv_bytes(self) -> int:
        return 2 * self.batch * self.heads[1] * self.keys * self.heads[2] * self.dtype.itemsize

    def input_sets(self, device: str) -> list[Inputs]:
        def random(heads: int, tokens: int) -> Tensor:
            return torch.randn(self.batch, heads, tokens, self.heads[2], dtype=self.dtype, device=device)

        heads, kv_heads, dim = self.heads
        set_bytes = self.kv_bytes + 2 * self.batch * heads * self.tokens * dim * self.dtype.itemsize
        count = min(-(-rotation_bytes(device) // set_bytes), _MOST_INPUT_SETS)
        return [
            (random(heads, self.tokens), random(kv_heads, self.keys), random(kv_heads, self.keys)) for _ in range(count)
        ]

    def options(self, device: str) -> dict[str, Any]:
        """For `fa.attention`."""
        if self.pattern is None or self.pattern.options:
            return {"causal": True, **(self.pattern.options if self.pattern else {})}
        return {"mask": self.pattern.dense_mask(self.batch, self.tokens, device)}


def with_backward(attend: Attend) -> Attend:
    """Gives q's gradient, having computed all three. q itself serves as the output's gradient."""

    def step(*inputs: Tensor) -> Tensor:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.enable_grad():
            return torch.autograd.grad(attend(*leaves), leaves, inputs[0])[0]

    return step


def expected_rows(inputs: Inputs, options: dict[str, Any], trains: bool = False) -> Tensor:
    """The float64 result, or q's gradient, for the last tokens of the last batch row."""
    q, k, v = (tensor[-1:] for tensor in inputs)
    if "mask" in options:
        options = options | {"mask": options["mask"][..., -_CHECKED_TOKENS:, :].expand(len(inputs[0]), 1, -1, -1)[-1:]}

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return fa.reference.attention(q, k, v, **options)[0]

    rows = (tensor.cpu().double() for tensor in (q[:, :, -_CHECKED_TOKENS:], k, v))
    return (with_backward(attend) if trains else attend)(*rows)


def checked_calls(name: str, attend: Attend, input_sets: list[Inputs], expected: Tensor) -> list[Call]:
    """A call for each input set, once the first has given the right result."""
    out = attend(*input_sets[0])[-1:, :, -_CHECKED_TOKENS:].cpu()
    error = ((out - expected).norm() / expected.norm()).item()
    if not error <= max(2 * torch.finfo(out.dtype).eps, 1e-4):
        raise AssertionError(f"{name} has a relative error of {error:.1e}")
    return [partial(attend, *inputs) for inputs in input_sets]
