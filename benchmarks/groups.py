"""The workloads that are timed against a peer on each device, and their targets."""

from dataclasses import dataclass

import torch

from torch_fm_attn._tuner.workload import Workload

from . import families, patterns
from .peers import DETERMINISTIC
from .storage import Paged, Ring, Rows

SHAPES = ((16, 2, 256), (32, 8, 128), (64, 8, 64))
USUAL = SHAPES[1]
FASTEST = "the fastest SDPA"
BANDWIDTH = "copy bandwidth"
DENSE = "our dense 16-bit decode"

HALF, BFLOAT, SINGLE = torch.float16, torch.bfloat16, torch.float32


@dataclass(frozen=True)
class Group:
    """Workloads with a common peer, and the targets for their ratios' geometric mean and for the lowest of them."""

    title: str
    workloads: list[Workload]
    peer: str = FASTEST
    mean: float | None = None
    minimum: float | None = None


def decodes(dtype: torch.dtype, *lengths: int, batch: int = 1) -> list[Workload]:
    return [Workload(heads, dtype, keys, batch=batch) for heads in SHAPES for keys in lengths]


def gpu_decodes(dtype: torch.dtype) -> list[Workload]:
    return decodes(dtype, 512, 4096, 32768) + decodes(dtype, 4096, batch=16)


def prefills(dtype: torch.dtype, tokens: int) -> list[Workload]:
    return [Workload(heads, dtype, tokens, tokens) for heads in SHAPES]


def trainings(dtype: torch.dtype, tokens: int) -> list[Workload]:
    return [Workload((32, 8, dim), dtype, tokens, tokens, trains=True) for dim in (64, 128)]


def patterned(pattern: patterns.Pattern, tokens: int, batch: int = 1, dtype: torch.dtype = HALF) -> list[Workload]:
    return [patterns.Patterned(USUAL, dtype, tokens, tokens, batch, pattern=pattern)]


def groups(device: str) -> list[Group]:
    several_tokens = [Workload(USUAL, HALF, 32768, tokens) for tokens in (4, 16)]
    paged_and_ring = Group(
        "Paged and ring decode", [kind(USUAL, HALF, 32768) for kind in (Paged, Ring)], DENSE, minimum=0.9
    )
    int8, int4 = ([Workload(USUAL, HALF, 8192, batch=16, storage=storage)] for storage in ("int8", "int4"))
    caches = [paged_and_ring, Group("Quantized decode", int8 + int4, DENSE)]
    if device == "cpu":
        return [
            *(Group("Decode", decodes(dtype, 4096, 32768), mean=3.0, minimum=1.0) for dtype in (SINGLE, BFLOAT)),
            Group("Short decode", decodes(SINGLE, 128) + decodes(BFLOAT, 128), minimum=1.0),
            Group("Causal prefill", prefills(SINGLE, 2048), minimum=1.0),
            Group("Causal prefill", prefills(BFLOAT, 2048), minimum=0.8),
            Group("Window of 256", patterned(patterns.window(256), 4096, dtype=SINGLE), minimum=5.0),
            Group("Forward and backward", trainings(SINGLE, 1024)),
            *caches,
        ]
    if device == "mps":  # no target has been set on Apple hardware
        return [
            Group("Decode", decodes(HALF, 512, 4096, 32768)),
            Group("Several new tokens", several_tokens),
            Group("Causal prefill", prefills(HALF, 2048)),
            Group("Window of 256", patterned(patterns.window(256), 4096)),
            Group("Forward and backward", trainings(HALF, 2048)),
            *caches,
        ]
    return [
        *(Group("Decode", gpu_decodes(dtype), mean=1.15, minimum=0.9) for dtype in (HALF, BFLOAT)),
        Group("Decode", decodes(SINGLE, 32768), BANDWIDTH, minimum=0.8),
        *(Group("Causal prefill", prefills(dtype, 4096), "flash", mean=1.0) for dtype in (HALF, BFLOAT)),
        Group("Models' causal prompts", families.CAUSAL_PROMPTS, mean=1.0, minimum=0.85),
        Group("Models with no mask", families.NO_MASK, mean=1.05, minimum=0.85),
        Group("Models' forward and backward", families.TRAINING, mean=0.9, minimum=0.7),
        Group("Models' decode", families.DECODE, mean=1.15, minimum=0.9),
        Group("Models' latent decode", families.LATENT_DECODE, BANDWIDTH, minimum=0.5),
        Group("Causal prefill", [Workload(USUAL, SINGLE, 4096, 4096)], minimum=0.8),
        Group("Several new tokens", several_tokens, minimum=1.6),
        Group("Window of 1024", patterned(patterns.window(1024), 16384), minimum=10.0),
        Group("Window of 1024", patterned(patterns.window(1024, as_mask=True), 16384), minimum=8.0),
        Group("8 documents", patterned(patterns.documents(1024), 8192), minimum=6.0),
        Group("Left padding of 0 to 3072", patterned(patterns.left_padding(1024), 4096, batch=4), minimum=2.5),
        *(
            Group("Forward and backward", trainings(dtype, 4096), DETERMINISTIC, minimum=1.0)
            for dtype in (HALF, BFLOAT)
        ),
        paged_and_ring,
        Group(
            "Decode from rows of equal length", [Rows(USUAL, HALF, 8192, batch=16, shortest=8192)], DENSE, minimum=0.97
        ),
        # They hold half the bytes, so this is 0.8 of the rate.
        Group("Decode from rows of 1 to 8192 keys", [Rows(USUAL, HALF, 8192, batch=16)], DENSE, minimum=1.6),
        Group("int8 decode", int8, DENSE, minimum=1.4),
        Group("int4 decode", int4, DENSE, minimum=1.6),
    ]
