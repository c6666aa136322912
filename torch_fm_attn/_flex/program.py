"""A traced program on the host, where PyTorch runs it on whole tensors of indices."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .trace import ARGUMENTS, CASTS, DTYPES, kind_of_dtype

_LIMITS = {"to_int": 2.0**31 - 2**7, "to_long": 2.0**63 - 2**39}  # at which a float saturates, as in the kernels


class Line(NamedTuple):
    name: str
    operands: tuple[int, ...]  # earlier lines
    slot: int = 0  # of a number or a captured tensor


def lines_of(text: str) -> tuple[list[Line], dict[str, int]]:
    """Also gives the line that holds the result of "score_mod" and of "mask_mod", where there is one."""
    lines, results = [], {}
    for instruction in text.split(";")[1:]:
        name, *words = instruction.split()
        if name in ("score_mod", "mask_mod"):
            results[name] = int(words[0])
        elif name in ("integer", "real", "load"):
            lines.append(Line(name, tuple(map(int, words[2:])), int(words[0])))
        else:
            lines.append(Line(name, tuple(map(int, words))))
    return lines, results


def lines_behind(lines: Sequence[Line], wanted: Sequence[int]) -> list[int]:
    """The wanted ones and all that they need, in order."""
    needed = set(wanted)
    for nth in range(len(lines) - 1, -1, -1):
        if nth in needed:
            needed.update(lines[nth].operands)
    return sorted(needed)


def in_range(index: Tensor, size: int) -> Tensor:
    return index.long().where(index >= 0, index + size).clamp(0, size - 1)


class Program(NamedTuple):
    lines: Sequence[Line]
    integers: Sequence[int]
    reals: Sequence[float]
    captured: Sequence[Tensor]

    def evaluate(self, wanted: Sequence[int], sizes: Sequence[int], query: Tensor, key: Tensor) -> list[Tensor]:
        """Those lines, which must not need the score. `sizes` starts with B and H. Each broadcasts to [B, H, T, S]."""
        count = functools.partial(torch.arange, dtype=torch.int32, device=query.device)
        indices = count(sizes[0]).view(-1, 1, 1, 1), count(sizes[1]).view(-1, 1, 1), query.int(), key.int()
        values = dict(enumerate(indices, start=1))
        order = [nth for nth in lines_behind(self.lines, wanted) if nth >= len(ARGUMENTS)]
        last_use = {operand: nth for nth in order for operand in self.lines[nth].operands}
        for nth in order:
            line = self.lines[nth]
            values[nth] = self._run(line, [values[operand] for operand in line.operands], query.device)
            for operand in line.operands:
                if last_use[operand] == nth and operand not in wanted:
                    values.pop(operand, None)
        return [values[nth] for nth in wanted]

    def _run(self, line: Line, operands: list[Tensor], device: torch.device) -> Any:
        if line.name == "integer":
            return torch.full((), self.integers[line.slot], dtype=torch.int32, device=device)
        if line.name == "real":
            return torch.full((), self.reals[line.slot], dtype=torch.float32, device=device)
        if line.name == "load":
            tensor = self.captured[line.slot].detach()
            indices = [in_range(index, size)[None] for index, size in zip(operands, tensor.shape, strict=True)]
            # The new dimension keeps PyTorch from reading a scalar index back from the GPU.
            return (tensor[tuple(indices)][0] if indices else tensor).to(DTYPES[kind_of_dtype(tensor.dtype)])
        if line.name in _LIMITS and operands[0].is_floating_point():
            operands[0] = operands[0].nan_to_num(0).clamp(-_LIMITS[line.name], _LIMITS[line.name])
        if line.name in CASTS:
            return operands[0].to(DTYPES[CASTS.index(line.name)])
        if line.name in ("floor_divide", "remainder") and not operands[1].is_floating_point():
            operands[1] = operands[1].where(operands[1] != 0, 1)
        return (
            operands[0]
            if line.name == "abs" and operands[0].dtype == torch.bool
            else getattr(torch, line.name)(*operands)
        )
