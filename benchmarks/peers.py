"""The ways in which stock PyTorch computes a workload."""

import itertools
import warnings
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from .patterns import Pattern
from .workload import Attend, Inputs, Workload, with_backward

FLEX = "Flex"
DETERMINISTIC = "deterministic flash"

_CUDA_BACK_ENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def _sdpa(back_end: SDPBackend | None, mask: Tensor | None, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    if back_end is not None:
        with sdpa_kernel(back_end):
            return _sdpa(None, mask, q, k, v)
    causal = mask is None and q.shape[2] == k.shape[2]
    return F.scaled_dot_product_attention(q, k, v, mask, is_causal=causal, enable_gqa=k.shape[1] != q.shape[1])


def _flex(workload: Workload, pattern: Pattern, device: str) -> Attend:
    """Its block mask is made beforehand, and is not timed."""
    cap = pattern.options.get("softcap", 0.0)

    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return pattern.is_visible(batch, query, key)

    def capped(score: Tensor, batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return cap * torch.tanh(score / cap)

    blocks = create_block_mask(is_visible, workload.batch, None, workload.tokens, workload.keys, device)
    compiled = torch.compile(flex_attention, dynamic=False)
    return partial(compiled, score_mod=capped if cap else None, block_mask=blocks, enable_gqa=True)


def _deterministic(attend: Attend, *inputs: Tensor) -> Tensor:
    torch.utils.deterministic.fill_uninitialized_memory = False  # type: ignore[attr-defined]  # it would cost stock time
    torch.use_deterministic_algorithms(True)
    try:
        return attend(*inputs)
    finally:
        torch.use_deterministic_algorithms(False)


def _supports(attend: Attend, inputs: Inputs) -> bool:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch explains each refusal at length
            attend(*inputs)
    except RuntimeError:
        return False
    return True


def peers(workload: Workload, device: str, grouped: list[Inputs]) -> Iterator[tuple[str, Attend, list[Inputs]]]:
    """Each back end that takes the workload, with grouped heads and with heads repeated beforehand."""
    pattern = workload.pattern
    if pattern and device == "cuda":
        yield FLEX, _flex(workload, pattern, device), grouped
    if pattern and "softcap" in pattern.options:
        return

    tokens, keys = workload.tokens, workload.keys
    masks = [pattern.dense_mask(workload.batch, tokens, device) if pattern else None]
    if 1 < tokens < keys:
        masks = [
            causal_lower_right(tokens, keys),
            torch.ones(tokens, keys, dtype=torch.bool, device=device).tril(keys - tokens),
        ]
    group = workload.heads[0] // workload.heads[1]
    repeated = [
        (q, k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1))
        for q, k, v in grouped[: max(len(grouped) // group, min(len(grouped), 2))]
    ]
    for name, back_end in (_CUDA_BACK_ENDS if device == "cuda" else {"SDPA": None}).items():
        if name == "math" and workload.tokens > 1:
            continue  # it builds the whole score matrix
        for mask, input_sets in itertools.product(masks, (grouped, repeated)):
            stock: Attend = partial(_sdpa, back_end, mask)
            stock = with_backward(stock) if workload.trains else stock
            if _supports(stock, input_sets[0]):
                yield name, stock, input_sets
                if workload.trains and name == "flash":
                    yield DETERMINISTIC, partial(_deterministic, stock), input_sets
