"""flash-attn's conventions, turned into ours."""

import math
from typing import Any

from torch import Tensor

from .._dispatch.arguments import flag, number, optional_number, require_rank, require_tensors, window_sides


def heads_first(name: str, rows: Tensor) -> Tensor:
    require_tensors(**{name: rows})
    require_rank(name, rows, "batch or pages", "tokens", "heads", "head size")
    return rows.transpose(1, 2)


def tokens_first(out: Tensor) -> Tensor:
    """Callers `view` the result. It needs a copy only if q had its heads outside its tokens in memory."""
    return out.transpose(1, 2).contiguous()


def their_lse(lse: Tensor) -> Tensor:
    """For a query that sees no key, flash-attn's is +inf."""
    return lse.masked_fill(lse == -math.inf, math.inf)


def our_statistics(lse: Tensor) -> tuple[Tensor, Tensor]:
    """The `row_max` and `row_log_sum` that our backward takes. Only their sum matters to it."""
    is_empty = lse.isinf()
    return lse.masked_fill(is_empty, -math.inf), lse.new_zeros(lse.shape).masked_fill(is_empty, -math.inf)


def switch(name: str, value: object) -> bool:
    """flash-attn takes None and numbers too."""
    return flag(name, bool(value) if value is None or isinstance(plain(value), (int, float)) else value)


def plain(value: Any) -> Any:
    """Callers pass tensors and NumPy's types for numbers, such as `lengths.max()`. flash-attn reads them back too."""
    if isinstance(value, (tuple, list)):
        return tuple(map(plain, value))
    if isinstance(value, (int, float)) or not hasattr(value, "tolist"):
        return value
    return value.item() if math.prod(value.shape) == 1 else value.tolist()


def scoring_options(
    softmax_scale: float | None, causal: bool, window_size: tuple[int, int], softcap: float, alibi_slopes: Tensor | None
) -> dict[str, Any]:
    """`attention`'s options. Any negative side of a window is open, and a softcap that is not positive is off."""
    softmax_scale, window_size, softcap = plain((softmax_scale, window_size, softcap))
    left, right = window_sides("window_size", window_size, "the pair (left, right)")
    return {
        "scale": optional_number("softmax_scale", softmax_scale),
        "causal": switch("causal", causal),
        "window_size": None if left < 0 and right < 0 else (max(left, -1), max(right, -1)),
        "softcap": None if number("softcap", softcap) <= 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def renamed(error: Exception, names: dict[str, str]) -> Exception:
    """A message starts with the name of the argument at fault."""
    message = str(error)
    for name, callers_name in names.items():
        if message.startswith((f"{name} ", f"{name}[")):
            return type(error)(callers_name + message.removeprefix(name))
    return error
