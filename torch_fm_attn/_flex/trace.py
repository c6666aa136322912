"""Records what a score or mask function does, as the program that mps_ops/host/program/parser.h reads.

It runs at every call, so nothing captured can be stale. `torch.compile` traces this code too.
"""

import numbers
from typing import Any, NoReturn

import torch
from torch import Tensor

from .._compat.pytorch import is_traced
from .._dispatch.arguments import tensor as checked_tensor
from .._extension.limits import MAX_CAPTURED, MAX_CAPTURED_RANK, MAX_INSTRUCTIONS, MAX_NUMBERS

# What a value can be, in the order of promotion.
BOOL, INT, LONG, FLOAT = range(4)
DTYPES = (torch.bool, torch.int32, torch.int64, torch.float32)

ARGUMENTS = ("score", "batch", "head", "query", "key")

CASTS = ("to_bool", "to_int", "to_long", "to_float")
_LOADED = {
    torch.bool: ("bool", BOOL),
    torch.uint8: ("uint8", INT),
    torch.int32: ("int32", INT),
    torch.int64: ("int64", LONG),
    torch.float16: ("float16", FLOAT),
    torch.bfloat16: ("bfloat16", FLOAT),
    torch.float32: ("float32", FLOAT),
}


def refuse(what: str) -> NoReturn:
    raise NotImplementedError(f"torch_fm_attn cannot run a score or mask function that {what}")


def kind_of_dtype(dtype: torch.dtype) -> int:
    if dtype.is_complex:
        refuse(f"uses {dtype}")
    if dtype in (torch.int64, torch.uint64, torch.uint32):
        return LONG
    return FLOAT if dtype.is_floating_point else BOOL if dtype == torch.bool else INT


class Value:
    """Stands for a scalar tensor: what one line of the program computes. methods.py gives it a tensor's methods."""

    def __init__(self, trace: "Trace", line: int, kind: int) -> None:
        self.trace, self.line, self.kind = trace, line, kind


class PartlyIndexed(Value):
    """A captured tensor that still lacks some indices, such as `table[h]` in `table[h][q_idx]`."""

    def __init__(self, trace: "Trace", tensor: Tensor, indices: tuple[Any, ...]) -> None:
        self.trace, self.tensor, self.indices = trace, tensor, indices
        self.kind = kind_of_dtype(tensor.dtype)


def _whole(number: Any) -> Any:
    """`int` would fix a symbolic one's value."""
    return number if type(number) is int or isinstance(number, torch.SymInt) else int(number)


def kind_of(operand: Any) -> int:
    if type(operand) is Value:
        return operand.kind
    if isinstance(operand, PartlyIndexed):
        refuse(f"gives only {len(operand.indices)} of its indices to a tensor of shape {list(operand.tensor.shape)}")
    if isinstance(operand, Tensor):
        return kind_of_dtype(operand.dtype)
    if isinstance(operand, bool) or type(operand).__name__ in ("bool", "bool_"):  # or NumPy's
        return BOOL
    if isinstance(operand, (int, torch.SymInt, numbers.Integral)):
        return INT if -(1 << 31) <= _whole(operand) < 1 << 31 else LONG
    if not isinstance(operand, (float, torch.SymFloat, numbers.Real)):
        refuse(f"computes with a {type(operand).__name__}")
    return FLOAT


class Trace:
    """Python numbers and captured tensors are the program's arguments, so their values are no part of its text."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.integers: list[int] = []
        self.reals: list[float] = []
        self.captured: list[Tensor] = []
        self.results: list[str] = []
        self._is_grad_enabled = torch.is_grad_enabled()
        self._as_given: list[Tensor] = []
        self._lines = list(ARGUMENTS)
        self._line_of: dict[str, int] = {}

    def text(self) -> str:
        return ";".join(["version 1", *self._lines, *self.results])

    def emit(self, instruction: str, kind: int) -> Value:
        """An instruction that is there already is not repeated."""
        if self._is_grad_enabled and not torch.is_grad_enabled():
            refuse("uses no_grad or a custom autograd.Function: use detach() to stop a gradient")
        line = self._line_of.get(instruction)
        if line is None:
            line = self._line_of[instruction] = len(self._lines)
            if line == MAX_INSTRUCTIONS:
                raise ValueError(f"the score and mask functions take over {MAX_INSTRUCTIONS} operations, the limit")
            self._lines.append(instruction)
        return Value(self, line, kind)

    def as_kind(self, operand: Any, kind: int) -> Value:
        if type(operand) is not Value:
            own_kind = kind_of(operand)
            if isinstance(operand, Tensor):
                operand = self._scalar(operand)
            else:
                # A compiler keeps a list of integers symbolic, and not a list of floats.
                operand = self._number(operand, own_kind if kind < FLOAT or torch.compiler.is_compiling() else FLOAT)
        elif operand.trace is not self:
            refuse("uses a value that it kept from an earlier call")
        value: Value = operand
        return value if value.kind == kind else self.emit(f"{CASTS[kind]} {value.line}", kind)

    def _number(self, number: Any, kind: int) -> Value:
        if kind == LONG:
            return self._long_number(int(number))
        if len(self.integers) + len(self.reals) == MAX_NUMBERS:
            raise ValueError(f"the score and mask functions use Python numbers over {MAX_NUMBERS} times, the limit")
        if kind == FLOAT:
            self.reals.append(float(number))
            return self.emit(f"real {len(self.reals) - 1}", FLOAT)
        self.integers.append(_whole(number))
        return self.as_kind(self.emit(f"integer {len(self.integers) - 1}", INT), kind)

    def _long_number(self, number: int) -> Value:
        """The kernels' numbers have 32 bits, so it comes in parts."""
        if not -(1 << 63) <= number < 1 << 63:
            raise ValueError(f"a score or mask function uses {number}, but an integer must fit in 64 bits")
        high, shift, low = (self.as_kind(part, LONG).line for part in (number >> 30, 30, number % (1 << 30)))
        shifted = self.emit(f"bitwise_left_shift {high} {shift}", LONG)
        return self.emit(f"bitwise_or {shifted.line} {low}", LONG)

    def _scalar(self, tensor: Tensor) -> Value:
        """As in PyTorch, a scalar on the CPU goes with any device."""
        if tensor.dim() > 0:
            refuse(f"computes with a whole tensor of shape {list(tensor.shape)}: index it down to one element")
        if not tensor.is_cpu:
            return self.load(tensor, ())
        if tensor.requires_grad or is_traced() or type(tensor) is not Tensor:
            return self.load(tensor if self.device.type == "cpu" else tensor.to(self.device), ())
        number, kind = checked_tensor("a captured tensor", tensor).item(), kind_of_dtype(tensor.dtype)
        return self.as_kind(self._number(number, kind_of(number)), kind)

    def load(self, tensor: Tensor, indices: tuple[Any, ...]) -> Value:
        for index in indices:
            if index is None or index is Ellipsis or isinstance(index, slice) or kind_of(index) not in (INT, LONG):
                refuse("indexes a tensor with a slice, a bool or anything else but an integer")
        if len(indices) > tensor.dim():
            raise IndexError(f"a tensor of shape {list(tensor.shape)} is given {len(indices)} indices")
        if len(indices) < tensor.dim():
            return PartlyIndexed(self, tensor, indices)
        if tensor.dim() > MAX_CAPTURED_RANK:
            raise ValueError(f"a captured tensor has {tensor.dim()} dimensions, but the limit is {MAX_CAPTURED_RANK}")
        slot = self._slot_of(tensor)
        name, kind = _LOADED[self.captured[slot].dtype]
        lines = "".join([f" {self.as_kind(index, kind_of(index)).line}" for index in indices])
        loaded = self.emit(f"load {slot} {name}{lines}", INT if kind == BOOL else kind)
        return self.as_kind(loaded, kind)

    def _slot_of(self, tensor: Tensor) -> int:
        for slot, known in enumerate(self._as_given):
            if known is tensor:
                return slot
        if len(self.captured) == MAX_CAPTURED:
            raise ValueError(f"the score and mask functions capture over {MAX_CAPTURED} tensors, the limit")
        self._as_given.append(checked_tensor("a captured tensor", tensor))
        self.captured.append(tensor if tensor.dtype in _LOADED else tensor.to(DTYPES[kind_of_dtype(tensor.dtype)]))
        return len(self.captured) - 1
