"""The wall time of small eager calls, which is the host's and not the GPU's."""

from collections.abc import Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_fm_attn as fa
from torch_fm_attn._tuner.timing import Call, microseconds
from torch_fm_attn._tuner.workload import Workload, as_tuple, is_close

from .groups import HALF, USUAL
from .results import Figure, Row

_KEYS = 64
_STEPS = 64  # of a cache between resets


def _steps(q: Tensor, k: Tensor, v: Tensor, kind: dict[str, Any], options: dict[str, Any]) -> Call:
    """The last token, over and over. A cache that holds the others checks it first."""
    new_k, new_v = k[:, :, -1:].clone(), v[:, :, -1:].clone()
    cache = fa.KVCache(1, USUAL[1], USUAL[2], _KEYS + _STEPS, dtype=HALF, device=q.device, **kind)
    cache.append(k[:, :, :-1], v[:, :, :-1])
    results = as_tuple(cache(q, new_k, new_v, **options))
    if not all(map(is_close, results, as_tuple(fa.attention(q, k, v, causal=True, **options)))):
        raise AssertionError("a cache step gives a wrong result")

    def run() -> None:
        for _ in range(_STEPS):
            cache(q, new_k, new_v, **options)
        cache.rollback(_STEPS)

    return run


def eager_calls(device: str) -> Iterator[Row]:
    q, k, v = Workload(USUAL, HALF, _KEYS, storage="int8").input_sets(device)[0]  # values that any cache holds exactly
    new_k, new_v = k[:, :, -1:].clone(), v[:, :, -1:].clone()
    old_k, old_v = k[:, :, :-1].clone(), v[:, :, :-1].clone()

    def stock_step() -> Tensor:
        """Always of one length, which spares cuDNN the planning that a real step costs it."""
        keys, values = torch.cat([old_k, new_k], dim=2), torch.cat([old_v, new_v], dim=2)
        return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)

    if not is_close(fa.attention(q, k, v), stock_step().float()):
        raise AssertionError("an eager call gives a wrong result")
    sinks, starts = torch.zeros(USUAL[0], device=device), torch.ones(1, dtype=torch.int32, device=device)
    steps = {
        "A KVCache step": _steps(q, k, v, {}, {}),
        "  with scale and softcap": _steps(q, k, v, {}, {"scale": 0.1, "softcap": 30.0}),
        "  with sinks and kv_start": _steps(q, k, v, {}, {"sinks": sinks, "kv_start": starts}),
        "  with window_size": _steps(q, k, v, {}, {"window_size": (40, 0)}),
        "  with return_lse": _steps(q, k, v, {}, {"return_lse": True}),
        "  on a ring": _steps(q, k, v, {"sliding_window": _KEYS}, {}),
        "  in int8": _steps(q, k, v, {"quantize": "int8"}, {}),
    }
    sides: dict[str, list[Call]] = {
        "call": [lambda: fa.attention(q, k, v, causal=True)] * _STEPS,
        "SDPA": [lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)] * _STEPS,
        "cat + cat + SDPA": [stock_step] * _STEPS,
    }
    times = microseconds(device, sides | {name: [run] for name, run in steps.items()}, rounds=21, eager=True)
    call, sdpa, concatenating = (times[name] for name in sides)
    at_least, at_most = (1.0, 1.4) if device == "cuda" else (None, None)
    yield Row(f"A call on {_KEYS} keys", [Figure("ratio", sdpa / call, at_least)], {"ours": call, "SDPA": sdpa})
    for name in steps:
        step = times[name] / _STEPS
        figures = [Figure("ratio", concatenating / step, at_least), Figure("bare calls", step / call, at_most=at_most)]
        yield Row(name, figures, {"ours": step, "cat + cat + SDPA": concatenating})
