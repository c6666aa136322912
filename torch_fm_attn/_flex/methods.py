"""Makes a `Value` act as a tensor: importing this module gives it a tensor's methods and operators."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from .operations import FUNCTIONS
from .trace import DTYPES, Value, kind_of, refuse


def apply_function(function: Any, arguments: Any, named: dict[str, Any]) -> Any:
    """A function or method of PyTorch's, of which some argument is a `Value`."""
    name = function.__name__
    if name not in FUNCTIONS:
        refuse(f"calls {name}")
    if name == "where" and function is not torch.where:  # the method takes the condition second
        return _where_method(*arguments, **named)
    return FUNCTIONS[name](*arguments, **named)


def _where_method(input: Any, condition: Any, other: Any) -> Any:
    return FUNCTIONS["where"](condition, input, other)


def _refuse_attribute(value: Value, name: str) -> NoReturn:
    if name.startswith("_") or not hasattr(Tensor, name):
        raise AttributeError(name)
    refuse(f"calls {name}")


def _refuse_condition(value: Value) -> NoReturn:
    refuse("uses Python's if, and, or, not, min or max on a tensor, in place of torch.where, &, |, ~ or torch.minimum")


def _refuse_number(value: Value) -> NoReturn:
    refuse("turns a tensor into a Python number, as math's functions and a list's index do")


_MEMBERS: dict[str, Any] = {
    **FUNCTIONS,
    **dict.fromkeys(("__int__", "__float__", "__index__"), _refuse_number),
    "where": _where_method,
    "dtype": property(lambda value: DTYPES[kind_of(value)]),
    "device": property(lambda value: value.trace.device),
    "ndim": 0,
    "__iter__": lambda value: refuse("unpacks a tensor: index each element"),
    "__len__": lambda value: refuse("calls len, torch.tensor or torch.as_tensor on one of its values"),
    "__bool__": _refuse_condition,
    "__getattr__": _refuse_attribute,
    "__torch_function__": classmethod(
        lambda _, function, types, given=(), named=None: apply_function(function, given, named or {})
    ),
    "__array_ufunc__": None,  # so that a NumPy number leaves the operator to us
}
for _name, _member in _MEMBERS.items():
    setattr(Value, _name, _member)
