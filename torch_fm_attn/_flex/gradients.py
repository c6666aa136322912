"""The gradients of `fm_attn::flex_attention`.

Those of q, k and v are the kernels'. For each load from a captured tensor, a kernel writes the gradient at every query
and key, for some queries at a time. That is summed along whatever the load's indices do not depend on, and scattered.
"""

import functools
import math
from collections.abc import Sequence
from enum import Enum
from typing import Any

import torch
from torch import Tensor

from .._compat.pytorch import argument_names
from .._dispatch.autograd import refuse_second_order, register_gradient, save_call, saved_call
from .program import Line, Program, in_range, lines_behind, lines_of
from .trace import refuse

_forward_op, _backward_op = torch.ops.fm_attn.flex_attention.default, torch.ops.fm_attn.flex_attention_backward.default
_NAMES = argument_names(_forward_op)
_PROGRAM, _FIRST_CAPTURED = _NAMES.index("program"), _NAMES.index("captured_0")

_PAIRS_AT_ONCE = 1 << 25  # of a query and a key
_MIN_TOKENS_AT_ONCE = 64  # fewer would leave most of a tile empty


class DependsOn(Enum):
    """What a value is a function of, beside b and h."""

    NEITHER, QUERY, KEY, DIFFERENCE, BOTH, SCORE = range(6)


def _joined(parts: Sequence[DependsOn]) -> DependsOn:
    distinct = set(parts) - {DependsOn.NEITHER}
    if len(distinct) > 1:
        return DependsOn.SCORE if DependsOn.SCORE in distinct else DependsOn.BOTH
    return distinct.pop() if distinct else DependsOn.NEITHER


def _dependences(lines: Sequence[Line]) -> list[DependsOn]:
    """A sum is followed as so many times q_idx and so many times kv_idx, to find `q_idx + offset - kv_idx`."""
    found = [DependsOn.SCORE, DependsOn.NEITHER, DependsOn.NEITHER, DependsOn.QUERY, DependsOn.KEY]
    multiples: list[tuple[int, int] | None] = [None, (0, 0), (0, 0), (1, 0), (0, 1)]
    for line in lines[len(found) :]:
        own, sum_of = _joined([found[operand] for operand in line.operands]), None
        terms = [term for operand in line.operands if (term := multiples[operand]) is not None]
        is_comparison = line.name in ("lt", "le", "eq", "ne")
        if len(terms) == len(line.operands) and (is_comparison or line.name in ("add", "sub", "neg", "to_long")):
            signs = (-1,) if line.name == "neg" else (1, 1 if line.name == "add" else -1)
            queries, keys = (sum(sign * term[nth] for sign, term in zip(signs, terms, strict=False)) for nth in (0, 1))
            own = DependsOn.DIFFERENCE if own == DependsOn.BOTH and queries == -keys else own
            sum_of = None if is_comparison else (queries, keys)
        found.append(own)
        multiples.append((0, 0) if own == DependsOn.NEITHER else sum_of)
    return found


@functools.cache
def _loads_of(text: str, slot: int) -> list[tuple[int, DependsOn]]:
    """The lines on which the score function loads from that tensor."""
    lines, results = lines_of(text)
    used = lines_behind(lines, [results["score_mod"]] if "score_mod" in results else [])
    dependences = _dependences(lines)
    return [(nth, dependences[nth]) for nth in used if lines[nth].name == "load" and lines[nth].slot == slot]


def _add_to(total: Tensor, program: Program, line: int, gradients: Tensor, query: Tensor, key: Tensor) -> None:
    """`gradients` is [B, H, ...], and the positions broadcast to the rest of it."""
    indices = program.evaluate(program.lines[line].operands, gradients.shape[:2], query, key)
    offsets = query.new_zeros(())
    for index, size in zip(indices, total.shape, strict=True):
        offsets = offsets * size + in_range(index, size)
    terms = gradients.sum_to_size(offsets.shape).flatten()
    if total.is_cuda:  # each device adds in a fixed order in only one of these
        total.view(-1).index_put_((offsets.flatten(),), terms, accumulate=True)
    else:
        total.view(-1).index_add_(0, offsets.flatten(), terms)


def _load_gradients(line: int, part: slice, saved: Sequence[Any], inputs: Sequence[Any]) -> Tensor:
    """[B, H, the part's queries, S]. Each row has as many zeros before it and after it as there are rows."""
    q, k, *others = inputs
    saved = [None if rows is None else rows[:, :, part] for rows in saved]
    rows, keys = saved[0].shape[:3], k.shape[2]
    padded = q.new_zeros(rows[2] + rows.numel() * (keys + rows[2]), dtype=torch.float32)[rows[2] :].view(*rows, -1)
    torch.ops.fm_attn_internal.flex_load_gradients(padded, part.start, line, *saved, None, q[:, :, part], k, *others)
    gradients: Tensor = padded[..., :keys]
    return gradients


def _diagonal_sums(gradients: Tensor) -> Tensor:
    """By kv_idx - q_idx, from the lowest. One more stride between the rows turns diagonals into columns."""
    *_, tokens, keys = gradients.shape
    strides = *gradients.stride()[:2], gradients.stride(2) + 1, 1
    return gradients.as_strided(
        (*gradients.shape[:3], tokens + keys - 1), strides, gradients.storage_offset() - tokens + 1
    ).sum(2)


def _add_load(
    total: Tensor, program: Program, line: int, on: DependsOn, saved: Sequence[Any], inputs: Sequence[Any]
) -> None:
    (batch, heads, tokens, _), keys = inputs[0].shape, inputs[1].shape[2]
    query, key = (torch.arange(count, device=total.device) for count in (tokens, keys))
    # The sums' columns are the differences from 1 - T on, of which the queries or the keys take some.
    sums = total.new_zeros(batch, heads, tokens + keys - 1)
    pairs = _PAIRS_AT_ONCE // (batch * heads)
    step = max(min(pairs // keys, math.isqrt(pairs)) // _MIN_TOKENS_AT_ONCE, 1) * _MIN_TOKENS_AT_ONCE
    for first in range(0, tokens, step):
        part = slice(first, min(first + step, tokens))
        gradients = _load_gradients(line, part, saved, inputs)
        if on == DependsOn.BOTH:
            _add_to(total, program, line, gradients, query[part, None], key)
        elif on == DependsOn.DIFFERENCE:
            sums[..., tokens - part.stop : tokens + keys - 1 - first] += _diagonal_sums(gradients)
        elif on == DependsOn.KEY:
            sums[..., :keys] += gradients.sum(2)
        else:
            sums[..., part] = gradients.sum(3)
        del gradients  # before the next part's are made
    if on == DependsOn.DIFFERENCE:
        difference = torch.arange(1 - tokens, keys, device=total.device)
        _add_to(total, program, line, sums[:, :, None], (-difference).clamp(min=0), difference.clamp(min=0))
    elif on != DependsOn.BOTH:
        positions = key if on == DependsOn.KEY else query
        _add_to(total, program, line, sums[:, :, None, : len(positions)], positions, positions)


def _captured_gradient(slot: int, *arguments: Any) -> Tensor:
    saved, inputs = arguments[:5], arguments[6:]
    text, integers, reals = inputs[_PROGRAM : _PROGRAM + 3]
    program = Program(lines_of(text)[0], integers, reals, inputs[_FIRST_CAPTURED:])
    tensor = program.captured[slot]
    total = tensor.new_zeros(tensor.shape, dtype=torch.float32)
    for line, on in _loads_of(text, slot) if saved[0].numel() and inputs[1].numel() else ():
        _add_load(total, program, line, on, saved, inputs)
    return total.to(tensor.dtype)


# It is an op so that a compiler does not unroll its loops.
_library = torch.library.Library("fm_attn", "FRAGMENT")
_library.define(f"flex_captured_gradient(int slot, {torch.ops.fm_attn_internal.flex_backward_arguments()}) -> Tensor")
_library.impl("flex_captured_gradient", _captured_gradient, "CompositeExplicitAutograd")
_captured_gradient_op = torch.ops.fm_attn.flex_captured_gradient.default


@torch.library.register_fake(_captured_gradient_op)
def _(slot: int, *arguments: Any) -> Any:
    tensor = arguments[6 + _FIRST_CAPTURED + slot]
    return tensor.new_empty(tensor.shape)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    for slot, is_learned in enumerate(ctx.needs_input_grad[_FIRST_CAPTURED:]):
        if is_learned and any(on == DependsOn.SCORE for _, on in _loads_of(inputs[_PROGRAM], slot)):
            refuse("computes an index from the score, for a tensor that requires a gradient")
    save_call(ctx, inputs, output)


def _backward(ctx: Any, grad_out: Tensor | None, _: None, grad_lse: Tensor | None) -> tuple[Tensor | None, ...]:
    saved, inputs = saved_call(ctx, grad_out, grad_lse)
    needs, arguments = ctx.needs_input_grad, (*saved, None, *inputs)
    gradients = dict(enumerate(_backward_op(*arguments)[:3] if any(needs[:3]) else ()))
    for nth in range(_FIRST_CAPTURED, len(needs)):
        gradients[nth] = _captured_gradient_op(nth - _FIRST_CAPTURED, *arguments) if needs[nth] else None
    return tuple(gradients.get(nth) if needed else None for nth, needed in enumerate(needs))


register_gradient(_forward_op, _save, _backward)
for _op in (_backward_op, _captured_gradient_op):
    register_gradient(_op, lambda *unused: None, refuse_second_order)
