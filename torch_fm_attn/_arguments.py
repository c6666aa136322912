"""Turns Python arguments into the forms that the ops' schemas take. The ops check everything else."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

DTYPES = (torch.float32, torch.float16, torch.bfloat16)


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}, but it must be a tensor")
        # PyTorch would silently drop the tangent.
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, but torch_fm_attn has no forward-mode derivative")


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


def integer_at_least(name: str, value: Any, least: int) -> int:
    number = integer(name, value)
    if number < least:
        raise ValueError(f"{name} is {number}, but it must be at least {least}")
    return number


def int_or_tensor(name: str, value: int | Tensor) -> tuple[int, Tensor | None]:
    """A length as the two arguments `x` and `x_tensor` of a schema."""
    return (0, value) if isinstance(value, Tensor) else (integer(name, value, "an int or an integer tensor"), None)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}, but it must be True or False")
    return value


def optional_scale(scale: Any) -> float | None:
    if scale is None or isinstance(scale, (float, torch.SymFloat)):
        return scale  # type: ignore[return-value]
    if isinstance(scale, bool) or not isinstance(scale, numbers.Real):
        raise TypeError(f"scale is {scale!r}, but it must be a number or None")
    return float(scale)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What an enclosing autocast region wants q, k or v in. As in PyTorch, float64 is left alone."""
    device = "mps" if tensor.is_mps else "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and tensor.dtype in DTYPES else None


def autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor)
    return tensor if dtype is None else tensor.to(dtype)
