"""Calls a score or mask function on stand-ins for its arguments, so that a `Trace` gets what it does."""

import numbers
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .methods import apply_function
from .trace import ARGUMENTS, BOOL, DTYPES, FLOAT, INT, Trace, Value, kind_of

# No captured tensor has so many dimensions. So if Dynamo hides an operation from the mode, its result is refused.
_PLACEHOLDER_SHAPE = (1,) * 5


class _Placeholders(TorchFunctionMode):
    """Under `torch.compile`, the function gets empty tensors, each of which stands for a `Value`.

    Dynamo would take any other object to be unequal to every symbolic number, and could not index a tensor with two.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self.device = device
        self.values: dict[Tensor, Value] = {}

    def placeholder(self, value: Any) -> Any:
        if not isinstance(value, Value):
            return value
        made = torch.empty(_PLACEHOLDER_SHAPE, dtype=DTYPES[value.kind], device=self.device)
        self.values[made] = value
        return made

    def value(self, given: Any) -> Any:
        if isinstance(given, (tuple, list)):
            return tuple([self.value(item) for item in given])
        if type(given).__name__ == "ndarray":  # as Dynamo holds NumPy's numbers
            return torch.as_tensor(given)
        return self.values[given] if isinstance(given, Tensor) and given in self.values else given

    def holds_value(self, given: Any) -> bool:
        if isinstance(given, (tuple, list)):
            return any(self.holds_value(item) for item in given)
        return isinstance(given, Tensor) and given in self.values

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), named: Any = None) -> Any:
        named = named or {}
        if function.__name__ in ("__get__", "__repr__") or not self.holds_value([*arguments, *named.values()]):
            return function(*arguments, **named)
        values = {name: self.value(given) for name, given in named.items()}
        return self.placeholder(apply_function(function, self.value(arguments), values))


def _call_on_placeholders(function: Any, arguments: list[Value], device: torch.device) -> Any:
    mode = _Placeholders(device)
    placeholders = [mode.placeholder(argument) for argument in arguments]
    with mode:
        result = function(*placeholders)
    return mode.value(result)


def record(trace: Trace, name: str, function: Any) -> None:
    """`name` is "score_mod" or "mask_mod"."""
    if not callable(function):
        raise TypeError(f"{name} is a {type(function).__name__}, but it must be a function")
    first, kind = (0, FLOAT) if name == "score_mod" else (1, BOOL)
    arguments = [Value(trace, line, INT if line else FLOAT) for line in range(first, len(ARGUMENTS))]
    if torch.compiler.is_dynamo_compiling():
        from .._compat.dynamo import call_with_side_effects

        result = call_with_side_effects(_call_on_placeholders, function, arguments, trace.device)
    else:
        result = function(*arguments)
    if not isinstance(result, (Value, Tensor, numbers.Real)):
        raise TypeError(f"{name} returns a {type(result).__name__}, but it must return a tensor")
    if kind == BOOL and kind_of(result) != BOOL:
        raise TypeError(f"{name} returns {DTYPES[kind_of(result)]}, but it must return torch.bool")
    trace.results.append(f"{name} {trace.as_kind(result, kind).line}")
