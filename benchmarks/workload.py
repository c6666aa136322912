"""One attention problem: its inputs, and the ways that we and stock PyTorch compute it."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

import torch_fm_attn as fa
from torch_fm_attn._timing import Call, microseconds

from .memory import rotation_bytes

Inputs = tuple[Tensor, Tensor, Tensor]
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

_CUDA_BACK_ENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}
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

    def __str__(self) -> str:
        dtype, shape = str(self.dtype).removeprefix("torch."), "/".join(map(str, self.heads))
        return f"{dtype:8} {shape:8} B={self.batch:<2} T={self.tokens:<4} S={self.keys:<5}"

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

    def stock(self, back_end: SDPBackend | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if back_end is not None:
            with sdpa_kernel(back_end):
                return self.stock(None, q, k, v)
        mask = causal_lower_right(self.tokens, self.keys) if 1 < self.tokens < self.keys else None
        grouped = k.shape[1] != q.shape[1]
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.tokens == self.keys, enable_gqa=grouped)


def ours(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    return fa.attention(q, k, v, causal=True)


def expected_rows(inputs: Inputs) -> Tensor:
    """The float64 result for the last tokens of the last batch row."""
    q, k, v = (tensor[-1:] for tensor in inputs)
    return fa.reference.attention(q[:, :, -_CHECKED_TOKENS:], k, v, causal=True)[0]


def checked_calls(name: str, attend: Attend, input_sets: list[Inputs], expected: Tensor) -> list[Call]:
    """A call for each input set, once the first has given the right result."""
    out = attend(*input_sets[0])[-1:, :, -_CHECKED_TOKENS:].cpu()
    error = ((out - expected).norm() / expected.norm()).item()
    if not error <= max(2 * torch.finfo(out.dtype).eps, 1e-4):
        raise AssertionError(f"{name} has a relative error of {error:.1e}")
    return [partial(attend, *inputs) for inputs in input_sets]


def _supports(attend: Attend, inputs: Inputs) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch explains each refusal at length
            attend(*inputs)
    except RuntimeError:
        return False
    return True


def measure(workload: Workload, device: str) -> dict[str, float]:
    """Microseconds for "ours" and for each stock back end, at its best with grouped or already repeated heads."""
    grouped = workload.input_sets(device)
    expected = expected_rows(grouped[0])
    group = workload.heads[0] // workload.heads[1]
    repeated = [
        (q, k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1))
        for q, k, v in grouped[: max(len(grouped) // group, min(len(grouped), 2))]
    ]
    sides = {"ours": checked_calls("ours", ours, grouped, expected)}
    for name, back_end in (_CUDA_BACK_ENDS if device == "cuda" else {"SDPA": None}).items():
        if name == "math" and workload.tokens > 1:
            continue  # it builds the whole score matrix
        stock = partial(workload.stock, back_end)
        for layout, input_sets in (("grouped", grouped), ("repeated", repeated)):
            if _supports(stock, input_sets[0]):
                sides[f"{name} {layout}"] = checked_calls(name, stock, input_sets, expected)
    best: dict[str, float] = {}
    for side, time in microseconds(device, sides).items():
        best[side.split()[0]] = min(time, best.get(side.split()[0], time))
    return best
