"""What Apple's profile does, counted in the simulator and by NVIDIA's compiler, in place of a clock."""

import re
from collections.abc import Iterator
from typing import Any

import torch

import torch_fm_attn as fa
from torch_fm_attn._extension.first_use import unchecked
from torch_fm_attn._extension.tuning import tuned
from torch_fm_attn._functional.explain import Launch, parse_plan

from .groups import HALF, SHAPES, SINGLE
from .results import Figure, Row

_internal = torch.ops.fm_attn_internal


@unchecked()  # a trial would be counted too
def _count(heads: tuple[int, int, int], tokens: int, keys: int, **options: Any) -> tuple[int, int, Launch]:
    """The rows of K that threadgroups fetch, their barriers, and the attending launch."""
    import simulator  # type: ignore[import-not-found]

    q, k, v = (
        torch.randn(1, count, length, heads[2], dtype=HALF).to("mps")
        for count, length in ((heads[0], tokens), *[(heads[1], keys)] * 2)
    )
    options = {name: value.to("mps") if torch.is_tensor(value) else value for name, value in options.items()}
    fa.attention(q, k, v, kv_len=0).cpu()  # the first prefill probes the GPU
    before = simulator.work()
    fa.attention(q, k, v, **options).cpu()
    after = simulator.work()
    launch = next(launch for launch in fa.explain(q, k, v, **options).launches if launch.tile_rows)
    return (after.key_bytes - before.key_bytes) // (heads[2] * HALF.itemsize), after.barriers - before.barriers, launch


def fetches(device: str) -> Iterator[Row]:
    for heads, tokens in (((8, 1, 256), 1), ((4, 1, 128), 1), ((4, 1, 128), 8), ((32, 1, 128), 1), ((8, 1, 64), 4)):
        fetched = _count(heads, tokens, 256)[0]
        yield Row(
            f"G={heads[0]:<2} T={tokens} D={heads[2]:<3}",
            [Figure("threadgroups for each byte", fetched / 256, at_most=1)],
        )


def visited_tiles(device: str) -> Iterator[Row]:
    tokens = 256
    index = torch.arange(tokens)
    cases: dict[str, dict[str, Any]] = {
        "A window of 64": {"window_size": (64, 0)},
        "Left padding of 160": {"kv_start": 160},
        "Four documents, as a mask": {"mask": index[:, None] // 64 == index // 64},
    }
    for name, options in cases.items():
        with tuned(splits=1):
            fetched, _, launch = _count((1, 1, 64), tokens, tokens, causal=True, **options)
        visible = fa.reference.visibility(1, tokens, tokens, causal=True, **options)
        tiles = visible.view(-1, launch.tile_rows, tokens // launch.tile_keys, launch.tile_keys).any(3).any(1)
        yield Row(
            name, [Figure(f"of {tiles.numel()} tiles, fetched", fetched / launch.tile_keys, at_most=int(tiles.sum()))]
        )


def barriers(device: str) -> Iterator[Row]:
    for (_, _, dim), tokens in ((heads, tokens) for heads in SHAPES for tokens in (1, 16)):
        with tuned(splits=1):
            (_, few, launch), (_, more, _) = (_count((1, 1, dim), tokens, keys) for keys in (128, 256))
        yield Row(f"{launch.kernel:7} D={dim:<3}", [Figure("for each key tile", (more - few) * launch.tile_keys / 128)])


def _apple_launches(explain: Any, heads: tuple[int, int, int], tokens: int, dtype: torch.dtype) -> list[Launch]:
    q, k = (
        torch.empty(1, count, length, heads[2], dtype=dtype, device="meta")
        for count, length in ((heads[0], tokens), (heads[1], 4096))
    )
    with tuned("apple", cores=10):
        launches = parse_plan(explain(q, k, k, True)).launches
    return [launch for launch in launches if launch.kernel not in ("reduce", "backward_rows")]


def compiled_registers(device: str) -> Iterator[Row]:
    """Under ptxas, which is only a rough proxy for Apple's compiler."""
    for heads, tokens in ((heads, tokens) for heads in SHAPES for tokens in (1, 4096)):
        (launch,) = _apple_launches(_internal.explain, heads, tokens, HALF)
        report = _internal.compile_for_cuda(launch.variant, 90)
        used, spilled = (
            int(re.findall(pattern, report)[0]) for pattern in (r"Used (\d+) reg", r"(\d+) bytes spill stores")
        )
        yield Row(
            f"{launch.kernel:7} T={tokens:<4} D={heads[2]:<3}",
            [Figure("registers", used, at_most=128), Figure("bytes spilled", spilled, at_most=0)],
        )


def _registers_of(launch: Launch, dtype: torch.dtype) -> int:
    """A lane has two elements of each 8 x 8 block: of the sums, the score tiles, its own rows and three operands."""
    macros = re.findall(r"#define FM_(\w+) (\d+)", _internal.metal_source(launch.variant))
    size = {name: int(value) for name, value in macros}
    columns = size["KEY_WIDTH"] // size["HEAD_SLICES"]
    operands = 1 if launch.kernel == "prefill" else 2
    sums = 2 * columns if launch.kernel == "backward_dkv" else columns
    own = size["ROWS_IN_REGISTERS"] * operands * columns * dtype.itemsize // 4
    return size["SIMDGROUP_ROWS"] * (sums + own + operands * launch.tile_keys + 3 * 8) // 32


def counted_registers(device: str) -> Iterator[Row]:
    for dtype, (_, _, dim) in ((dtype, heads) for dtype in (HALF, SINGLE) for heads in SHAPES):
        figures = [
            Figure(launch.kernel, _registers_of(launch, dtype), at_most=96)
            for explain in (_internal.explain, _internal.explain_backward)
            for launch in _apple_launches(explain, (32, 8, dim), 4096, dtype)
        ]
        yield Row(f"{dtype!s:13} D={dim:<3}", figures)
