"""The ways in which stock PyTorch computes a workload."""

import itertools
import re
import warnings
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right

from torch_fm_attn._tuner.workload import Attend, Inputs, Results, Workload, plain_sdpa, with_backward

from .families import ModelShape
from .patterns import Patterned

DEFAULT = "SDPA"  # with grouped heads, and the back end that PyTorch picks
DETERMINISTIC = "deterministic flash"

# The allocators of mps and of the CPU raise a plain RuntimeError.
_OUT_OF_MEMORY = re.compile("MPS backend out of memory|Invalid buffer size|can't allocate memory")

_CUDA_BACK_ENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "cuDNN": SDPBackend.CUDNN_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "math": SDPBackend.MATH,
}


def _on_back_end(back_end: SDPBackend, attend: Attend, *inputs: Tensor) -> Results:
    with sdpa_kernel(back_end):
        return attend(*inputs)


def _deterministic(attend: Attend, *inputs: Tensor) -> Results:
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
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error)):
            raise  # dropping the peer would flatter us
        return False
    return True


def peers(workload: Workload, device: str, grouped: list[Inputs]) -> Iterator[tuple[str, Attend, list[Inputs]]]:
    """Each back end that takes the workload, with grouped heads and with heads repeated beforehand."""
    pattern = workload.pattern if isinstance(workload, Patterned) else None
    tokens, keys = workload.tokens, workload.keys
    masks = [pattern.dense_mask(workload.batch, tokens, device) if pattern else None]
    causal = not isinstance(workload, ModelShape) or workload.causal
    if causal and 1 < tokens < keys:
        masks = [
            torch.ones(tokens, keys, dtype=torch.bool, device=device).tril(keys - tokens),
            causal_lower_right(tokens, keys),
        ]
    group = workload.heads[0] // workload.heads[1]
    repeated: list[Inputs] = [
        (q, k.repeat_interleave(group, dim=1), v.repeat_interleave(group, dim=1))
        for q, k, v in grouped[: max(len(grouped) // group, min(len(grouped), 2))]
    ]
    for name, back_end in {DEFAULT: None, **(_CUDA_BACK_ENDS if device == "cuda" else {})}.items():
        if name == "math" and tokens > 1:
            continue  # it builds the whole score matrix
        for mask, input_sets in itertools.product(masks, (grouped, repeated)[: 1 + (group > 1)]):
            is_as_users_call_it = mask is masks[0] and input_sets is grouped
            if name == DEFAULT and device == "cuda" and not is_as_users_call_it:
                continue  # the named back ends cover these
            stock: Attend = partial(plain_sdpa, mask=mask, causal=causal)
            stock = stock if back_end is None else partial(_on_back_end, back_end, stock)
            stock = with_backward(stock) if workload.trains else stock
            if _supports(stock, input_sets[0]):
                yield (name if back_end is not None or is_as_users_call_it else f"{name}, prepared"), stock, input_sets
                if workload.trains and name == "flash":
                    yield DETERMINISTIC, partial(_deterministic, stock), input_sets
