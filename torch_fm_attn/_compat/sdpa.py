"""The private names behind stock SDPA and its compiled graphs. Tried with torch 2.11 and 2.13."""

import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

_MATH = SDPBackend.MATH.value


def stock_back_end(q: Tensor, *others: Any, **options: Any) -> SDPBackend:
    """The one that stock would choose on the CPU or CUDA. It reads no data, so a traced tensor gets the same answer."""
    device = torch._C.DispatchKey.CUDA if q.is_cuda else torch._C.DispatchKey.CPU
    choose = torch.ops.aten._fused_sdp_choice.default
    return SDPBackend(choose.redispatch(torch._C.DispatchKeySet(device), q, *others, **options))


def prefers_math() -> bool:
    """Whether `sdpa_kernel(..., set_priority=True)` has put it first."""
    return torch._C._get_sdp_priority_order()[0] == _MATH


@contextmanager
def replaced(owner: object, name: str, value: object) -> Iterator[None]:
    before = inspect.getattr_static(owner, name)
    setattr(owner, name, value)
    try:
        yield
    finally:
        setattr(owner, name, before)


def jagged_calls_sent_to(attend: Callable[..., Any]) -> AbstractContextManager[None]:
    """A jagged tensor has its own SDPA, which never reaches the dispatcher's."""
    from torch.nested._internal import ops

    return replaced(ops, "jagged_scaled_dot_product_attention", attend)


@contextmanager
def causal_bias_kept_to_sdpa() -> Iterator[None]:
    """On CUDA, `causal_lower_right` calls stock's kernels directly if it may. Importing it takes a second."""
    from torch.nn.attention import bias

    def never(*arguments: object) -> bool:
        return False

    with replaced(bias, "can_use_flash_attention", never), replaced(bias, "can_use_efficient_attention", never):
        yield


def compiled_graphs_tagged(suffix: str) -> AbstractContextManager[None]:
    """Extends the key of Inductor's disk cache. The public setting holds only in the thread that makes it."""
    entry = torch.compiler.config._config["cache_key_tag"]  # type: ignore[attr-defined]
    return replaced(entry, "env_value_force", torch.compiler.config.cache_key_tag + suffix)


def forget_compiled_graphs() -> None:
    if "torch._dynamo" in sys.modules:  # it takes a second to import
        torch.compiler.reset()
