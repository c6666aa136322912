"""Masks and score functions, against compiled FlexAttention. Its block mask is made beforehand, and is not timed."""

import itertools
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.flex_attention import flex_attention

import torch_fm_attn as fa
from torch_fm_attn import reference
from torch_fm_attn._tuner.timing import Call, microseconds
from torch_fm_attn._tuner.workload import CHECKED_TOKENS, Attend, Inputs, Workload, is_close, with_backward

from . import patterns
from .groups import HALF, SINGLE, USUAL
from .race import OURS, checked_calls
from .results import Figure, Row

ScoreMod = Callable[..., Tensor]

FLEX = "Flex"

_SOFTCAP = 50
_EAGER_KEYS = 64


def _compiled_flex(**options: Any) -> Any:
    torch.compiler.reset()  # after eight compilations of one function, it would silently run unfused
    return torch.compile(flex_attention, **options)


def _workload(device: str, tokens: int, batch: int = 1) -> Workload:
    """Off CUDA, every length is a quarter."""
    tokens = tokens if device == "cuda" else tokens // 4
    return Workload(USUAL, SINGLE if device == "cpu" else HALF, tokens, tokens, batch)


def _expected_rows(inputs: Inputs, is_visible: patterns.Rule, score_mod: ScoreMod | None, trains: bool) -> Tensor:
    """As `Workload.expected_rows`. `score_mod` is for the CPU, and does not depend on the batch row."""
    batch, _, tokens, _ = inputs[0].shape
    first = tokens - CHECKED_TOKENS
    mask = is_visible(torch.tensor(batch - 1), torch.arange(first, tokens)[:, None], torch.arange(tokens))

    def attend(*rows: Tensor) -> Tensor:
        shifted = score_mod and (lambda score, b, h, query, key: score_mod(score, b, h, query + first, key))
        return reference.attention(*rows, mask=mask, score_mod=shifted)[0]

    q, k, v = (rows[-1:].cpu().double() for rows in inputs[:3])
    results: Any = (with_backward(attend) if trains else attend)(q[:, :, first:], k, v)
    expected: Tensor = results[0] if trains else results
    return expected


def _row(label: str, sides: dict[str, list[Call]], targets: dict[str, float | None], device: str) -> Row:
    times = microseconds(device, sides)
    return Row(
        label,
        [
            Figure("ratio" if name == OURS else name, times[FLEX] / times[name], target)
            for name, target in targets.items()
        ],
        times,
    )


def _block_mask(workload: Workload, pattern: patterns.Pattern, device: str) -> Any:
    def is_visible(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return pattern.is_visible(batch, query, key)

    return fa.create_block_mask(is_visible, workload.batch, None, workload.tokens, workload.keys, device)


def masks(device: str) -> Iterator[Row]:
    scale = 1 if device == "cuda" else 4
    targets: dict[str, float | None] = dict.fromkeys(("dense mask", "prepare_mask", "BlockMask"))
    targets |= {"cuda": {"dense mask": 0.85, "prepare_mask": 1.1, "BlockMask": 1.1}, "cpu": {"BlockMask": 1.0}}.get(
        device, {}
    )
    for name, workload, pattern in (
        ("a window", _workload(device, 16384), patterns.window(1024 // scale)),
        ("8 documents", _workload(device, 8192), patterns.documents(1024 // scale)),
        ("left padding", _workload(device, 4096, batch=4), patterns.left_padding(1024 // scale)),
    ):
        input_sets, blocks = workload.input_sets(device), _block_mask(workload, pattern, device)
        dense = pattern.dense_mask(workload.batch, workload.tokens, device)
        sides: dict[str, Attend] = {
            FLEX: partial(_compiled_flex(dynamic=False), block_mask=blocks, enable_gqa=True),
            "dense mask": partial(fa.attention, mask=dense),
            "prepare_mask": partial(fa.attention, mask=fa.prepare_mask(dense)),
            "BlockMask": partial(fa.flex_attention, block_mask=blocks, enable_gqa=True),
        }
        expected = _expected_rows(input_sets[0], pattern.is_visible, None, trains=False)
        calls = {side: checked_calls(side, attend, input_sets, expected) for side, attend in sides.items()}
        yield _row(f"{workload} {name}", calls, targets, device)


def _softcap(table: Tensor) -> ScoreMod:
    return lambda score, b, h, query, key: _SOFTCAP * torch.tanh(score / _SOFTCAP)


def _alibi(table: Tensor) -> ScoreMod:
    slopes = torch.exp2(-8 * torch.arange(1, USUAL[0] + 1, device=table.device) / USUAL[0])
    return lambda score, b, h, query, key: score + slopes[h] * (key - query)


def _relative_bias(table: Tensor) -> ScoreMod:
    return lambda score, b, h, query, key: score + table[h, query - key + table.shape[1] // 2]


def _learning(attend: Any, q: Tensor, k: Tensor, v: Tensor, table: Tensor) -> Any:
    return attend(q, k, v, _relative_bias(table))


def score_functions(device: str) -> Iterator[Row]:
    """All are causal. Stock has a backward only on CUDA."""
    workload, causal = _workload(device, 4096), patterns.Pattern("causal")
    table = torch.randn(USUAL[0], 2 * workload.keys, device=device)
    blocks, input_sets = _block_mask(workload, causal, device), workload.input_sets(device)
    functions = {"softcap": _softcap, "ALiBi": _alibi, "relative bias": _relative_bias}
    rows = [(name, trains) for trains in (False, True)[: 1 + (device == "cuda")] for name in functions]
    for name, trains in rows + [("learned", True)] * (device == "cuda"):
        make = functions.get(name, _relative_bias)
        expected = _expected_rows(input_sets[0], causal.is_visible, make(table.cpu()), trains)
        calls = {}
        for side, flex in {FLEX: _compiled_flex(dynamic=False), OURS: fa.flex_attention}.items():
            # With a table, stock's default backward needs more shared memory than an H100 has.
            fitting = {"bwd_num_stages": 2} if trains and make is _relative_bias else None
            attend: Attend = partial(flex, block_mask=blocks, enable_gqa=True, kernel_options=fitting)
            attend = partial(_learning, attend) if name == "learned" else partial(attend, score_mod=make(table))
            given = [(*inputs, table) for inputs in input_sets] if name == "learned" else input_sets
            calls[side] = checked_calls(side, with_backward(attend) if trains else attend, given, expected)
        if name == "softcap" and not trains:
            by_option = partial(fa.attention, causal=True, softcap=_SOFTCAP)
            calls["attention's option"] = checked_calls("attention", by_option, input_sets, expected)
        targets = {side: None if device == "mps" else 1.0 for side in calls if side != FLEX}
        label = "relative bias, with its own gradient" if name == "learned" else name + ", with the backward" * trains
        yield _row(f"{workload} {label}", calls, targets, device)


def eager_flex_call(device: str) -> Iterator[Row]:
    """Each call has a new function, which holds a new Python number."""
    q, k, v = Workload(USUAL, SINGLE if device == "cpu" else HALF, _EAGER_KEYS).input_sets(device)[0]
    offsets = itertools.cycle(range(2, _EAGER_KEYS))

    def call(flex: Any, offset: int | None = None) -> Any:
        offset = offset or next(offsets)
        return flex(
            q, k, v, lambda score, b, h, query, key: score - 0.1 * (query + offset - key).abs(), enable_gqa=True
        )

    sides = {FLEX: _compiled_flex(), OURS: fa.flex_attention}
    for offset in (2, 3, 4):  # by the last, stock has made the offset an argument too
        if not is_close(*(call(flex, offset) for flex in sides.values())):
            raise AssertionError("an eager call gives a wrong result")
    times = microseconds(device, {name: [partial(call, flex)] * 16 for name, flex in sides.items()}, eager=True)
    yield Row(
        f"A call on {_EAGER_KEYS} keys",
        [Figure("ratio", times[FLEX] / times[OURS], 1.0 if device == "cuda" else None)],
        times,
    )
