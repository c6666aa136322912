"""The wall time of small eager calls, which is the host's and not the GPU's."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F

import torch_fm_attn as fa
from torch_fm_attn._timing import microseconds
from torch_fm_attn._workload import Workload, is_close

from .groups import HALF, USUAL
from .results import Figure, Row

_KEYS = 64
_STEPS = 64  # of a cache between resets


def eager_calls(device: str) -> Iterator[Row]:
    q, k, v = Workload(USUAL, HALF, _KEYS).input_sets(device)[0]
    new_k, new_v = k[:, :, -1:].clone(), v[:, :, -1:].clone()
    old_k, old_v = k[:, :, :-1].clone(), v[:, :, :-1].clone()
    cache = fa.KVCache(1, USUAL[1], USUAL[2], _KEYS + _STEPS, dtype=HALF, device=device)
    cache.append(old_k, old_v)

    def stock_step() -> torch.Tensor:
        """Always of one length, which spares cuDNN the planning that a real step costs it."""
        keys, values = torch.cat([old_k, new_k], dim=2), torch.cat([old_v, new_v], dim=2)
        return F.scaled_dot_product_attention(q, keys, values, enable_gqa=True)

    if not (
        is_close(cache(q, new_k, new_v), stock_step().float()) and is_close(fa.attention(q, k, v), stock_step().float())
    ):
        raise AssertionError("an eager call gives a wrong result")

    def our_steps() -> None:
        for _ in range(_STEPS):
            cache(q, new_k, new_v)
        cache.rollback(_STEPS)

    sides = {
        "call": [lambda: fa.attention(q, k, v, causal=True)] * _STEPS,
        "SDPA": [lambda: F.scaled_dot_product_attention(q, k, v, enable_gqa=True)] * _STEPS,
        "steps": [our_steps],
        "cat + cat + SDPA": [stock_step] * _STEPS,
    }
    call, sdpa, steps, concatenating = microseconds(device, sides, eager=True).values()
    target = 1.0 if device == "cuda" else None
    yield Row(f"A call on {_KEYS} keys", [Figure("ratio", sdpa / call, target)], {"ours": call, "SDPA": sdpa})
    step = steps / _STEPS
    yield Row(
        "A KVCache step",
        [Figure("ratio", concatenating / step, target)],
        {"ours": step, "cat + cat + SDPA": concatenating},
    )
