"""The PyTorch functions that a score or mask function may call, in terms of the program's operations.

Parameters have PyTorch's names.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .trace import BOOL, DTYPES, FLOAT, INT, LONG, PartlyIndexed, Trace, Value, kind_of, kind_of_dtype, refuse

Function = Callable[..., Any]

_PYTHON_TYPES: dict[Any, torch.dtype] = {bool: torch.bool, int: torch.int64, float: torch.float32}
_OF_BOOLS = {"add": "bitwise_or", "mul": "bitwise_and", "bitwise_not": "logical_not"}


def _trace_of(*operands: Any) -> Trace:
    for operand in operands:
        if isinstance(operand, Value):
            return operand.trace
    raise AssertionError("PyTorch calls a Value's functions only with one")


def _common_kind(operands: tuple[Any, ...], min_kind: int = BOOL) -> int:
    return max([min_kind, *[kind_of(operand) for operand in operands]])


def _apply(
    name: str, operands: tuple[Any, ...], min_kind: int = BOOL, max_kind: int = FLOAT, gives: int | None = None
) -> Any:
    """Promotes the operands to one kind, from `min_kind` to `max_kind`."""
    trace, kind = _trace_of(*operands), _common_kind(operands, min_kind)
    if kind > max_kind:
        raise TypeError(f"a score or mask function calls {name} on floats, but it takes only integers")
    lines = "".join([f" {trace.as_kind(operand, kind).line}" for operand in operands])
    return trace.emit((_OF_BOOLS.get(name, name) if kind == BOOL else name) + lines, kind if gives is None else gives)


def _unary(name: str, min_kind: int = BOOL, max_kind: int = FLOAT, gives: int | None = None) -> Function:
    return lambda input: _apply(name, (input,), min_kind, max_kind, gives)


def _binary(name: str, min_kind: int = BOOL, max_kind: int = FLOAT, gives: int | None = None) -> Function:
    return lambda input, other: _apply(name, (input, other), min_kind, max_kind, gives)


def _swapped(function: Function) -> Function:
    return lambda input, other: function(other, input)


def _promoted(*operands: Any, min_kind: int = BOOL) -> list[Any]:
    """For operands that are used more than once, since each use of a Python number takes a slot."""
    trace, kind = _trace_of(*operands), _common_kind(operands, min_kind)
    return [trace.as_kind(operand, kind) for operand in operands]


def _logical(name: str) -> Function:
    def function(input: Any, other: Any) -> Any:
        trace = _trace_of(input, other)
        return _apply(name, (trace.as_kind(input, BOOL), trace.as_kind(other, BOOL)))

    return function


def _where(condition: Any, input: Any, other: Any) -> Any:
    if kind_of(condition) != BOOL:
        raise TypeError(f"a score or mask function gives where a condition of {DTYPES[kind_of(condition)]}, not bool")
    trace, kind = _trace_of(condition, input, other), _common_kind((input, other))
    operands = trace.as_kind(condition, BOOL), trace.as_kind(input, kind), trace.as_kind(other, kind)
    return trace.emit(f"where {operands[0].line} {operands[1].line} {operands[2].line}", kind)


def _add(input: Any, other: Any, alpha: Any = None) -> Any:
    return _apply("add", (input, other if alpha is None else other * alpha))


def _sub(input: Any, other: Any, alpha: Any = None) -> Any:
    return _apply("sub", (input, other if alpha is None else other * alpha), INT)


def _is_number(operand: Any) -> bool:
    return not isinstance(operand, (Value, Tensor))


def _checked_divisor(input: Any, other: Any) -> Any:
    if _is_number(other) and _common_kind((input, other)) < FLOAT and other == 0:
        raise ZeroDivisionError("a score or mask function divides an integer by 0")
    return other


def _div(input: Any, other: Any, rounding_mode: str | None = None) -> Any:
    if rounding_mode == "floor":
        return _floor_divide(input, other)
    if rounding_mode == "trunc":
        input, other = _promoted(input, _checked_divisor(input, other), min_kind=INT)
        return (input / other).trunc() if input.kind == FLOAT else (input - input.fmod(other)) // other
    if rounding_mode is not None:
        raise ValueError(f"rounding_mode is {rounding_mode!r}, but it must be None, 'floor' or 'trunc'")
    # As in a softcap. A division costs ten times as much, but others stay exact, since they may be rounded to an index.
    is_by_number = _is_number(other) and (kind_of(other) == FLOAT or not torch.compiler.is_compiling())
    if type(input) is Value and input.line == 0 and is_by_number and other != 0:
        return input * (1 / other)
    return _apply("div", (input, other), FLOAT)


def _remainder(input: Any, other: Any) -> Any:
    return _apply("remainder", (input, _checked_divisor(input, other)), INT)


def _floor_divide(input: Any, other: Any) -> Any:
    input, other = _promoted(input, _checked_divisor(input, other), min_kind=INT)
    return ((input - input % other) / other).round() if input.kind == FLOAT else _apply("floor_divide", (input, other))


def _fmod(input: Any, other: Any) -> Any:
    input, other = _promoted(input, _checked_divisor(input, other), min_kind=INT)
    return input % _where(input < 0, -abs(other), abs(other))


def _pow(input: Any, exponent: Any) -> Any:
    if type(exponent) is int and exponent == 2:  # the one number whose value shapes the program
        return _apply("mul", (input, input), INT)
    return _apply("pow", (input, exponent), INT)


def _clamp(input: Any, min: Any = None, max: Any = None) -> Any:
    """`maximum` would halve the gradient at a bound."""
    if min is not None:
        input, min = _promoted(input, min)
        input = _where(input < min, min, input)
    if max is not None:
        input, max = _promoted(input, max)
        input = _where(input > max, max, input)
    return input


def _rounding(function: Function) -> Function:
    def rounded(input: Any, decimals: int = 0) -> Any:
        if decimals != 0:
            refuse("rounds to decimals")
        return function(input) if kind_of(input) == FLOAT else _clone(input)

    return rounded


def _clone(input: Any) -> Any:
    return Value(input.trace, input.line, kind_of(input))


def _embedding(
    input: Any,
    weight: Tensor,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: Any = None,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Any:
    if padding_idx is not None or max_norm is not None or scale_grad_by_freq or sparse:
        refuse("calls embedding with any option")
    return _getitem(weight, input)


def _softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    scaled = input * float(beta)
    return _where(scaled.gt(threshold), input, scaled.exp().log1p() / beta)


def _to(input: Any, *targets: Any, **named: Any) -> Any:
    """Every value is on the call's device already."""
    for target in (*targets, *named.values()):
        if isinstance(target, Value) and isinstance(input, Tensor):
            return input.to(target.trace.device, DTYPES[kind_of(target)])
        if isinstance(target, (torch.dtype, Value, Tensor)) or target in (bool, int, float):
            is_type = not isinstance(target, (Value, Tensor))
            kind = kind_of_dtype(_PYTHON_TYPES.get(target, target)) if is_type else kind_of(target)
            return _trace_of(input).as_kind(input, kind)
        if not isinstance(target, (torch.device, bool)) and not (isinstance(target, str) and "Tensor" not in target):
            refuse(f"converts to {target!r}, which is no dtype or device")
    return input


def _cast(dtype: torch.dtype) -> Function:
    return lambda input: _to(input, dtype)


def _full_like(input: Any, fill_value: Any, dtype: torch.dtype | None = None, device: Any = None) -> Any:
    return _trace_of(input, fill_value).as_kind(fill_value, kind_of(input) if dtype is None else kind_of_dtype(dtype))


def _new_full(input: Any, size: Any, fill_value: Any, **named: Any) -> Any:
    if len(size) > 0:
        refuse(f"makes a tensor of shape {list(size)}")
    return _full_like(input, fill_value, **named)


def _in_place(function: Function) -> Function:
    """Every name for the value sees the change."""

    def change(input: Any, *arguments: Any, **named: Any) -> Any:
        if type(input) is not Value:
            refuse("writes to a captured tensor")
        result = function(input, *arguments, **named)
        if result.kind > input.kind and (result.kind == FLOAT or input.kind == BOOL):
            raise TypeError(f"a score or mask function writes {DTYPES[result.kind]} into {DTYPES[input.kind]}")
        input.line = input.trace.as_kind(result, input.kind).line
        return input

    return change


def _activation(function: Function) -> Function:
    return lambda *given, inplace=False, **named: (_in_place(function) if inplace else function)(*given, **named)


def _getitem(input: Any, index: Any) -> Any:
    indices = index if isinstance(index, tuple) else (index,)
    if isinstance(input, PartlyIndexed):
        return input.trace.load(input.tensor, input.indices + indices)
    if isinstance(input, Value):
        refuse("indexes a scalar")
    return _trace_of(*indices).load(input, indices)


_REAL = ("sqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "sin", "cos", "tanh", "sigmoid")
_BITWISE = ("and", "or", "xor")

FUNCTIONS: dict[str, Function] = {
    **{name: _unary(name, FLOAT) for name in _REAL},
    **{name: _binary(name, gives=BOOL) for name in ("lt", "le", "eq", "ne")},
    **{name: _binary(name) for name in ("mul", "minimum", "maximum")},
    **{f"bitwise_{name}": _binary(f"bitwise_{name}", max_kind=LONG) for name in _BITWISE},
    **{f"logical_{name}": _logical(f"bitwise_{name}") for name in _BITWISE},
    **{name: _binary(name, INT, LONG) for name in ("bitwise_left_shift", "bitwise_right_shift")},
    **{name: _cast(getattr(torch, name)) for name in ("bool", "int", "long", "float", "half", "bfloat16", "double")},
    "gt": _swapped(_binary("lt", gives=BOOL)),
    "ge": _swapped(_binary("le", gives=BOOL)),
    "bitwise_not": _unary("bitwise_not", max_kind=LONG),
    "logical_not": _unary("logical_not", gives=BOOL),
    "add": _add,
    "sub": _sub,
    "div": _div,
    "floor_divide": _floor_divide,
    "remainder": _remainder,
    "fmod": _fmod,
    "pow": _pow,
    "neg": _unary("neg", INT),
    "abs": _unary("abs"),
    "sign": lambda input: _to((input > 0).int() - (input < 0).int(), input),
    "square": lambda input: input * input,
    "reciprocal": lambda input: 1.0 / input,
    "rsqrt": lambda input: 1.0 / input.sqrt(),
    "log10": lambda input: input.log() * math.log10(math.e),
    "floor": _rounding(_unary("floor")),
    "round": _rounding(_unary("round")),
    "ceil": _rounding(lambda input: -(-input).floor()),
    "trunc": _rounding(lambda input: _where(input < 0, input.ceil(), input.floor())),
    "relu": _activation(lambda input: _where(input <= 0, 0, input)),
    "leaky_relu": _activation(lambda input, negative_slope=0.01: _where(input > 0, input, input * negative_slope)),
    "silu": _activation(lambda input: input * input.sigmoid()),
    "softplus": _softplus,
    "log_sigmoid": lambda input: -_softplus(-input),
    "isnan": lambda input: input != input,
    "isinf": lambda input: abs(input) == math.inf,
    "isfinite": lambda input: abs(input) < math.inf,
    "where": _where,
    "masked_fill": lambda input, mask, value: _where(
        mask, _trace_of(input, mask).as_kind(value, kind_of(input)), input
    ),
    "clamp": _clamp,
    "clamp_min": lambda input, min: _clamp(input, min=min),
    "clamp_max": lambda input, max: _clamp(input, max=max),
    "to": _to,
    "clone": _clone,
    "detach": _unary("detach"),
    "squeeze": lambda input: input,
    "embedding": _embedding,
    "new_tensor": _full_like,
    "full_like": _full_like,
    "zeros_like": lambda input, **named: _full_like(input, 0, **named),
    "ones_like": lambda input, **named: _full_like(input, 1, **named),
    "new_full": _new_full,
    "new_zeros": lambda input, size, **named: _new_full(input, size, 0, **named),
    "new_ones": lambda input, size, **named: _new_full(input, size, 1, **named),
}

_ALIASES = {
    **{"subtract": "sub", "multiply": "mul", "divide": "div", "true_divide": "div", "negative": "neg"},
    **{"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge", "not_equal": "ne"},
    **{"absolute": "abs", "min": "minimum", "max": "maximum", "clip": "clamp", "type": "to", "type_as": "to"},
    **{"positive": "clone", "__pos__": "clone", "__invert__": "bitwise_not"},
}
FUNCTIONS |= {alias: FUNCTIONS[name] for alias, name in _ALIASES.items()}

_BINARY_OPERATORS = {
    **{"add": "add", "sub": "sub", "mul": "mul", "truediv": "div", "floordiv": "floor_divide", "mod": "remainder"},
    **{"pow": "pow", "lshift": "bitwise_left_shift", "rshift": "bitwise_right_shift"},
    **{name: f"bitwise_{name}" for name in _BITWISE},
}
FUNCTIONS |= {f"__{operator}__": FUNCTIONS[name] for operator, name in _BINARY_OPERATORS.items()}
FUNCTIONS |= {f"__r{operator}__": _swapped(FUNCTIONS[name]) for operator, name in _BINARY_OPERATORS.items()}
FUNCTIONS |= {f"__{name}__": FUNCTIONS[name] for name in ("lt", "le", "gt", "ge", "eq", "ne", "neg", "abs")}
FUNCTIONS |= {"__rdiv__": _swapped(_div), "__getitem__": _getitem}
FUNCTIONS |= {f"__i{operator}__": _in_place(FUNCTIONS[name]) for operator, name in _BINARY_OPERATORS.items()}
FUNCTIONS |= {f"{name}_": _in_place(each) for name, each in FUNCTIONS.items() if hasattr(Tensor, f"{name}_")}
