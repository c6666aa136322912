"""Turns Python arguments into the forms that the ops' schemas take. The ops check everything else."""

import contextlib
import numbers
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

from .._compat.pytorch import any_requires_grad, is_autocast_on_outside_mps, is_in_forward_mode, is_traced
from .._extension.limits import DTYPES


def is_dtensor(value: object) -> bool:
    """By name, since `torch.distributed.tensor` is slow to import, and some builds lack it."""
    return type(value).__name__ == "DTensor"


def is_causal_bias(mask: object) -> bool:
    """By name, since importing `torch.nn.attention.bias` imports the whole compiler."""
    return type(mask).__name__ == "CausalBias"


def tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}, but it must be a tensor")
    if type(value) is not Tensor and is_dtensor(value):
        from . import sharding  # noqa: F401  (registers the rules)
    if is_in_forward_mode():
        refuse_tangent(name, value)
    return value


def refuse_tangent(name: str, value: object) -> None:
    if isinstance(value, Tensor) and forward_ad.unpack_dual(value).tangent is not None:
        raise NotImplementedError(f"{name} has a tangent, but torch_fm_attn has no forward-mode derivative")


def optional_tensor(name: str, value: Tensor | None) -> Tensor | None:
    return None if value is None else tensor(name, value)


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        tensor(name, value)


def needs_gradient(*arguments: object) -> bool:
    if not torch.is_grad_enabled():
        return False
    if torch.compiler.is_dynamo_compiling():  # it cannot trace the faster way
        return any(isinstance(given, Tensor) and given.requires_grad for given in arguments)
    return any_requires_grad(*arguments)


def is_captured(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def is_recorded(device: torch.device) -> bool:
    """Whether a call may be run again later, by a compiler or a CUDA graph, without its Python."""
    return is_traced() or is_captured(device)


def outside_inference_mode() -> contextlib.AbstractContextManager[Any]:
    """Tensors that are made here count their writes, and can be saved for a backward."""
    is_inside = not torch.compiler.is_compiling() and torch.is_inference_mode_enabled()
    return torch.inference_mode(False) if is_inside else contextlib.nullcontext()


def require_rank(name: str, given: Tensor, *layout: str) -> None:
    if given.dim() != len(layout):
        dimensions = f"{len(layout)} dimensions [{', '.join(layout)}]"
        raise ValueError(f"{name} has shape {list(given.shape)}, but it must have the {dimensions}")


def integer(name: str, value: Any, allowed: str = "an int") -> int:
    if type(value) is not int:
        if isinstance(value, torch.SymInt):
            return value  # type: ignore[return-value]
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} is {value!r}, but it must be {allowed}")
        value = int(value)
    if not torch.compiler.is_compiling() and value.bit_length() > 63:
        raise ValueError(f"{name} is {value}, but it must fit in 64 bits")
    return value


def integer_in(name: str, value: Any, minimum: int, maximum: int | None = None) -> int:
    whole = integer(name, value)
    if whole < minimum:
        raise ValueError(f"{name} is {whole}, but it must be at least {minimum}")
    if maximum is not None and whole > maximum:
        raise ValueError(f"{name} is {whole}, but it must be at most {maximum}")
    return whole


def length(name: str, value: Any) -> int | Tensor:
    if type(value) is not int and isinstance(value, Tensor):  # isinstance is slow for Tensor
        return value
    return integer(name, value, "an int or an integer tensor")


def int_or_tensor(name: str, value: int | Tensor) -> tuple[int, Tensor | None]:
    """A length as the two arguments `x` and `x_tensor` of a schema."""
    checked = length(name, value)
    return (0, checked) if isinstance(checked, Tensor) else (checked, None)


def flag(name: str, value: object) -> bool:
    if isinstance(value, bool):
        return value
    if type(value).__name__ not in ("bool", "bool_"):  # NumPy's, as a comparison of its numbers gives
        raise TypeError(f"{name} is {value!r}, but it must be True or False")
    return bool(value)


def number(name: str, value: Any, allowed: str = "a number") -> float:
    if isinstance(value, (float, torch.SymFloat)):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, but it must be {allowed}")
    return float(value)


def optional_number(name: str, value: Any) -> float | None:
    return value if value is None or type(value) is float else number(name, value, "a number or None")


def window_sides(name: str, value: Any, allowed: str = "the pair (left, right) or None") -> tuple[int, int]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} is {value!r}, but it must be {allowed}")
    return integer("window_size[0]", value[0]), integer("window_size[1]", value[1])


def autocast_dtype(rows: Tensor) -> torch.dtype | None:
    """What an enclosing autocast region wants q, k or v in. As in PyTorch, float64 is left alone."""
    device = "mps" if rows.is_mps else "cuda" if rows.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and rows.dtype in DTYPES else None


def autocast(rows: Tensor) -> Tensor:
    dtype = autocast_dtype(rows)
    return rows if dtype is None else rows.to(dtype)


def are_plain(q: Any, k: Any, v: Any) -> bool:
    """Whether `require_tensors` and `autocast` have nothing to do. It takes a fraction of their time."""
    if not type(q) is type(k) is type(v) is Tensor or is_in_forward_mode():
        return False
    return not (q.is_mps or is_autocast_on_outside_mps()) or autocast_dtype(q) is None


def as_stored(rows: Tensor, cache: Tensor) -> Tensor:
    """Autocast never changes a cache's storage, so under it the rows that meet the cache take its dtype."""
    return rows if autocast_dtype(rows) is None else rows.to(cache.dtype)


def operands(q: Tensor, k: Tensor, v: Tensor, are_pools: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    if are_plain(q, k, v):
        return q, k, v
    require_tensors(q=q, k=k, v=v)
    return (as_stored(q, k), k, v) if are_pools else (autocast(q), autocast(k), autocast(v))
