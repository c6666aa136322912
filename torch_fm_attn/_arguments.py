"""Turns Python arguments into the forms that the ops' schemas take. The ops check everything else."""

import numbers
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

DTYPES = (torch.float32, torch.float16, torch.bfloat16)
MAX_HEAD_SIZE = 576
MAX_GRADIENT_HEAD_SIZE = 256
MAX_TOKENS = 1 << 24


def is_dtensor(value: object) -> bool:
    """By name, since `torch.distributed.tensor` is slow to import, and some builds lack it."""
    return type(value).__name__ == "DTensor"


def require_tensors(**arguments: object) -> None:
    for name, value in arguments.items():
        if not isinstance(value, Tensor):
            raise TypeError(f"{name} is a {type(value).__name__}, but it must be a tensor")
        if type(value) is not Tensor and is_dtensor(value):
            from . import distributed  # noqa: F401  (registers the sharding rules)
        # PyTorch would silently drop the tangent.
        if forward_ad._current_level >= 0 and forward_ad.unpack_dual(value).tangent is not None:
            raise NotImplementedError(f"{name} has a tangent, but torch_fm_attn has no forward-mode derivative")


def require_rank(name: str, tensor: Tensor, *layout: str) -> None:
    if tensor.dim() != len(layout):
        dimensions = f"{len(layout)} dimensions [{', '.join(layout)}]"
        raise ValueError(f"{name} has shape {list(tensor.shape)}, but it must have the {dimensions}")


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
    whole = integer(name, value)
    if whole < least:
        raise ValueError(f"{name} is {whole}, but it must be at least {least}")
    return whole


def int_or_tensor(name: str, value: int | Tensor) -> tuple[int, Tensor | None]:
    """A length as the two arguments `x` and `x_tensor` of a schema."""
    return (0, value) if isinstance(value, Tensor) else (integer(name, value, "an int or an integer tensor"), None)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise TypeError(f"{name} is {value!r}, but it must be True or False")
    return value


def number(name: str, value: Any, allowed: str = "a number") -> float:
    if isinstance(value, (float, torch.SymFloat)):
        return value  # type: ignore[return-value]
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} is {value!r}, but it must be {allowed}")
    return float(value)


def optional_number(name: str, value: Any) -> float | None:
    return value if value is None or type(value) is float else number(name, value, "a number or None")


def optional_tensor(name: str, value: Tensor | None) -> Tensor | None:
    if value is not None:
        require_tensors(**{name: value})
    return value


def optional_length(name: str, value: int | Tensor | None) -> tuple[int | None, Tensor | None]:
    if value is None or (type(value) is not int and isinstance(value, Tensor)):  # isinstance is slow for Tensor
        return None, value
    return integer(name, value, "an int or an integer tensor"), None


def window_sides(window_size: Any, allowed: str) -> tuple[int, int]:
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size is {window_size!r}, but it must be {allowed}")
    return integer("window_size[0]", window_size[0]), integer("window_size[1]", window_size[1])


def bias_arguments(
    window_size: Any, softcap: float | None, sinks: Tensor | None, alibi_slopes: Tensor | None
) -> tuple[Any, ...]:
    """The run of a schema's arguments from `window_left` to `alibi_slopes`."""
    sides = (-1, -1) if window_size is None else window_sides(window_size, "the pair (left, right) or None")
    slopes = optional_tensor("alibi_slopes", alibi_slopes)
    if slopes is not None and slopes.requires_grad and torch.is_grad_enabled():
        raise ValueError("alibi_slopes requires a gradient, but slopes are constants: detach() it")
    return (*sides, optional_number("softcap", softcap), optional_tensor("sinks", sinks), slopes)


def draw_seed(device: torch.device) -> Tensor:
    """An int64 scalar on the device, from PyTorch's generator."""
    if device.type != "mps":
        return torch.randint(1 << 62, (), device=device)
    # Checkpointing does not restore the MPS generator, so a recomputed call would drop other probabilities. The CPU's
    # seed goes over as a scalar operand, since a copy would wait for the GPU.
    return torch.zeros((), dtype=torch.int64, device=device) + draw_seed(torch.device("cpu"))


def dropout_arguments(
    dropout_p: Any, q: Tensor, seed_on: Callable[[torch.device], Tensor] = draw_seed
) -> tuple[Any, ...]:
    """A schema's `dropout_p` and `dropout_seed`. Without dropout there are none, and the generator stays as it is."""
    chance = dropout_p if type(dropout_p) in (int, float) else number("dropout_p", dropout_p)
    return () if chance == 0 else (chance, seed_on(q.device))


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """What an enclosing autocast region wants q, k or v in. As in PyTorch, float64 is left alone."""
    device = "mps" if tensor.is_mps else "cuda" if tensor.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) and tensor.dtype in DTYPES else None


def autocast(tensor: Tensor) -> Tensor:
    dtype = autocast_dtype(tensor)
    return tensor if dtype is None else tensor.to(dtype)


def are_plain(q: Any, k: Any, v: Any) -> bool:
    """Whether `require_tensors` and `autocast` have nothing to do. It takes a fraction of their time."""
    return type(q) is type(k) is type(v) is Tensor and forward_ad._current_level < 0 and autocast_dtype(q) is None


def operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if are_plain(q, k, v):
        return q, k, v
    require_tensors(q=q, k=k, v=v)
    return autocast(q), autocast(k), autocast(v)


def as_stored(rows: Tensor, cache: Tensor) -> Tensor:
    """Autocast never changes a cache's storage, so under it the rows that meet the cache take its dtype."""
    return rows if autocast_dtype(rows) is None else rows.to(cache.dtype)


def paged_operands(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    if are_plain(q, k, v):
        return q, k, v
    require_tensors(q=q, k=k, v=v)
    return as_stored(q, k), k, v
