"""One attention problem to time: its inputs, our call, and the check of any side's result."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .. import reference
from .._dispatch import call
from .._dispatch.kv_view import KVView
from .._extension.limits import DTYPE_NAMES
from .._functional.attention import attention
from .._functional.explain import Plan, plan_of
from .._kv_cache.rows import empty

Inputs = tuple[Tensor, ...]  # q, k and v, and whatever else their storage takes
Results = Tensor | tuple[Tensor, ...]  # the output, or the three gradients
Attend = Callable[..., Results]

CHECKED_TOKENS = 4
_MAX_INPUT_SETS = 512
_BITS = {"int8": 9, "int4": 6}  # for each element, with its part of the exponents


def rotation_bytes(device: str) -> int:
    """Calls rotate through this many bytes of inputs, so that no cache holds the next call's."""
    return 8 * torch.cuda.get_device_properties().L2_cache_size if device == "cuda" else 256 << 20


def with_backward(attend: Attend) -> Attend:
    """q itself serves as the output's gradient."""

    def step(*inputs: Tensor) -> Results:
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        with torch.enable_grad():
            return torch.autograd.grad(attend(*leaves), leaves, inputs[0])

    return step


def plain_sdpa(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None, *, causal: bool = True) -> Tensor:
    """Stock's causal attention, for one query or as many as there are keys, or else its attention under a mask."""
    causal = causal and mask is None and q.shape[2] == k.shape[2]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=k.shape[1] != q.shape[1])


@dataclass(frozen=True)
class Workload:
    """Causal attention of the last `tokens` of `keys` tokens. `heads` is (H, Hkv, D)."""

    heads: tuple[int, int, int]
    dtype: torch.dtype
    keys: int
    tokens: int = 1
    batch: int = 1
    trains: bool = False  # the backward is timed too
    storage: str = "dense"  # or "int8" or "int4"; the benchmarks add others

    def __str__(self) -> str:
        dtype, shape = DTYPE_NAMES[self.dtype], "/".join(map(str, self.heads))
        storage = "" if self.storage == "dense" else f" {self.storage}"
        return f"{dtype:8} {shape:8} B={self.batch:<2} T={self.tokens:<4} S={self.keys:<5}{storage}"

    @property
    def kv_bytes(self) -> int:
        elements = 2 * self.batch * self.heads[1] * self.keys * self.heads[2]
        return elements * _BITS.get(self.storage, 8 * self.dtype.itemsize) // 8

    def input_sets(self, device: str) -> list[Inputs]:
        """Dense. Those for a quantized cache are numbers that it holds exactly."""

        def random(heads: int, tokens: int) -> Tensor:
            rows = torch.randn(self.batch, heads, tokens, self.heads[2], dtype=self.dtype, device=device)
            if self.storage == "int4":  # with both ends of one grid in each group
                rows.mul_(4).round_().clamp_(-7, 8)
                rows[..., 0::8], rows[..., 1::8] = -7, 8
                return rows.div_(4)
            return rows.mul_(32).round_().clamp_(-127, 127).div_(32) if self.storage == "int8" else rows

        heads, kv_heads, dim = self.heads
        set_bytes = self.kv_bytes + 2 * self.batch * heads * self.tokens * dim * self.dtype.itemsize
        count = min(-(-rotation_bytes(device) // set_bytes), _MAX_INPUT_SETS)
        return [
            (random(heads, self.tokens), random(kv_heads, self.keys), random(kv_heads, self.keys)) for _ in range(count)
        ]

    def options(self, device: str) -> dict[str, Any]:
        """For `attention`."""
        return {"causal": True}

    def stored(self, inputs: Inputs) -> Inputs:
        """Dense inputs as `ours` takes them."""
        q, k, v = inputs
        if self.storage not in _BITS:
            return inputs
        quantized, exponents = zip(*(empty(rows, rows.shape, self.storage) for rows in (k, v)), strict=True)
        torch.ops.fm_attn.cache_append(k, v, *quantized, k_exponents=exponents[0], v_exponents=exponents[1])
        return q, *quantized, *exponents

    def view(self, k: Tensor, v: Tensor, *exponents: Tensor) -> KVView:
        """Of the inputs after q, as `stored` gave them."""
        return KVView(k, v, None, None, False, *exponents)

    def plan(self, q: Tensor, *stored: Tensor) -> Plan:
        return plan_of(q, self.view(*stored), {"causal": True}, self.trains)

    def ours(self, device: str) -> Attend:
        if self.storage != "dense":  # the attention of a KVCache step, without its append
            return lambda q, *stored: call.attend(q, self.view(*stored), {"causal": True})
        attend: Attend = partial(attention, **self.options(device))
        return with_backward(attend) if self.trains else attend

    def expected_rows(self, inputs: Inputs) -> Tensor:
        """From dense inputs: the float64 output, or q's gradient, for the last tokens of the last batch row."""
        q, k, v = (tensor[-1:] for tensor in inputs)
        options = self.options(q.device.type)
        if "mask" in options:
            options["mask"] = options["mask"][..., -CHECKED_TOKENS:, :].expand(self.batch, 1, -1, -1)[-1:]

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return reference.attention(q, k, v, **options)[0]

        rows = (tensor.cpu().double() for tensor in (q[:, :, -CHECKED_TOKENS:], k, v))
        return as_tuple((with_backward(attend) if self.trains else attend)(*rows))[0]


def as_tuple(results: Results) -> tuple[Tensor, ...]:
    return (results,) if isinstance(results, Tensor) else results


def is_close(result: Tensor, expected: Tensor) -> bool:
    error = (result.to(expected) - expected).norm() / expected.norm()
    return bool(error <= max(2 * torch.finfo(result.dtype).eps, 1e-4))


def has_rows(results: Results, expected_rows: Tensor) -> bool:
    return is_close(as_tuple(results)[0][-1:, :, -CHECKED_TOKENS:].cpu(), expected_rows)
