"""Stock's `BlockMask`: how one is made, and how the kernels take one."""

import math
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._compat.pytorch import version_of
from .._dispatch.arguments import integer_in, is_recorded, outside_inference_mode
from .._extension.limits import MAX_TOKENS
from .program import Program, lines_of
from .record import record
from .trace import Trace

if TYPE_CHECKING:
    from torch.nn.attention.flex_attention import BlockMask

_PAIRS_AT_ONCE = 1 << 23  # of a query and a key
_FULL, _PARTIAL = 0.0, 1.0  # see kPartialBlock in mps_ops/kernels/abi/interface.h

_tables: "weakref.WeakKeyDictionary[BlockMask, tuple[Any, ...]]" = weakref.WeakKeyDictionary()


def _as_lists(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """How many blocks each row has, and their columns first."""
    return blocks.sum(-1, dtype=torch.int32), blocks.int().argsort(dim=-1, descending=True, stable=True).int()


def _count_of_blocks(key: Tensor, sizes: list[int], block_size: list[int]) -> list[int]:
    return [*sizes[:2], -(-sizes[2] // block_size[0]), -(-key.shape[0] // block_size[1])]


def _seen_blocks(key: Tensor, text: str, *others: Any) -> tuple[Tensor, Tensor]:
    """Whether any query of each block sees any of its keys, and whether all see all. `sizes` is (B, H, T)."""
    *given, sizes, block_size = others
    lines, results = lines_of(text)
    program, (batch, heads, tokens), keys = Program(lines, *given), sizes, len(key)
    shape, width = _count_of_blocks(key, sizes, block_size), min(block_size[1], keys + 1)
    queries_seeing = key.new_zeros((2, *shape), dtype=torch.int32)  # any key of the block, and all
    step = max(_PAIRS_AT_ONCE // (batch * heads * keys), 1)
    for first in range(0, tokens, step):
        query = torch.arange(first, min(first + step, tokens), device=key.device)
        (shown,) = program.evaluate([results["mask_mod"]], sizes, query[:, None], key)
        shown = shown.expand(*shown.shape[:-2], len(query), keys).view(torch.uint8)
        by_block = F.pad(shown, (0, shape[3] * width - keys)).unflatten(-1, (-1, width))
        for counts, sees in zip(queries_seeing, (by_block.amax(-1), by_block.amin(-1)), strict=True):
            counts.index_add_(2, query // block_size[0], sees.int().expand(batch, heads, -1, -1))
    return queries_seeing[0] > 0, queries_seeing[1] == block_size[0]


# It is an op so that a compiler does not unroll its loop.
_library = torch.library.Library("fm_attn", "FRAGMENT")
_library.define(
    "flex_seen_blocks(Tensor key, str program, SymInt[] integers, float[] reals, Tensor[] captured, SymInt[] sizes, "
    "int[] block_size) -> (Tensor, Tensor)"
)
_library.impl("flex_seen_blocks", _seen_blocks, "CompositeExplicitAutograd")
_seen_blocks_op = torch.ops.fm_attn.flex_seen_blocks.default


@torch.library.register_fake(_seen_blocks_op)
def _(key: Tensor, *others: Any) -> tuple[Tensor, ...]:
    return tuple(key.new_empty(_count_of_blocks(key, *others[-2:]), dtype=torch.bool) for _ in range(2))


def create_block_mask(
    mask_mod: Callable[..., Tensor],
    B: int | None,
    H: int | None,
    Q_LEN: int,
    KV_LEN: int,
    device: torch.device | str | None = None,
    BLOCK_SIZE: int | tuple[int, int] = 128,
    _compile: bool = False,
) -> "BlockMask":
    """Returns the `BlockMask` that stock's function of this name would, without holding Q_LEN x KV_LEN values.

    Args:
        mask_mod: Takes (b, h, q_idx, kv_idx), and says whether that query sees that key.
        B, H: The batch size and the number of query heads, or None if the mask is the same for all.
        device: The default is the accelerator, if there is one.
        BLOCK_SIZE: The queries and keys of a block, as one number or a pair.
        _compile: It makes stock's function save memory, and has no effect here.
    """
    from torch.nn.attention.flex_attention import BlockMask  # it imports the whole compiler

    sizes = [1 if size is None else integer_in(name, size, 1) for name, size in (("B", B), ("H", H))]
    tokens, keys = integer_in("Q_LEN", Q_LEN, 1, MAX_TOKENS), integer_in("KV_LEN", KV_LEN, 1, MAX_TOKENS)
    pair = BLOCK_SIZE if isinstance(BLOCK_SIZE, (tuple, list)) and len(BLOCK_SIZE) == 2 else (BLOCK_SIZE, BLOCK_SIZE)
    block_tokens, block_keys = (integer_in("BLOCK_SIZE", size, 1) for size in pair)
    if device is None:
        device = torch.accelerator.current_accelerator(check_available=True) or "cpu"
    key = torch.arange(keys, device=device)
    trace = Trace(key.device)
    record(trace, "mask_mod", mask_mod)
    captured = [tensor.detach() for tensor in trace.captured]
    program = trace.text(), trace.integers, trace.reals, captured
    is_seen, is_full = _seen_blocks_op(key, *program, [*sizes, tokens], [block_tokens, block_keys])
    with outside_inference_mode():  # so that `blocks_of` can tell whether they have changed
        lists = *_as_lists(is_seen & ~is_full), *_as_lists(is_full)
    return BlockMask.from_kv_blocks(*lists, (block_tokens, block_keys), mask_mod, (tokens, keys))


def _table_of(lists: tuple[Tensor | None, ...], columns: int) -> Tensor:
    """Entries past a row's count, or out of range, land in a spare column."""
    assert lists[0] is not None
    table = lists[0].new_full((*lists[0].shape, columns + 1), -math.inf, dtype=torch.float32)
    for counts, indices, kind in ((*lists[:2], _PARTIAL), (*lists[2:], _FULL)):
        if isinstance(counts, Tensor) and isinstance(indices, Tensor):
            is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
            table.scatter_(-1, indices.where(is_listed & (indices >= 0), columns).clamp(max=columns).long(), kind)  # type: ignore[arg-type]
    return table[(None,) * (4 - table.dim())][..., :columns]


def blocks_of(block_mask: "BlockMask", keys: int) -> Tensor:
    """Float32 [B or 1, H or 1, query blocks, key blocks]. It is kept until the mask's tensors change."""
    lists = block_mask.kv_num_blocks, block_mask.kv_indices, block_mask.full_kv_num_blocks, block_mask.full_kv_indices
    columns, device = -(-keys // block_mask.BLOCK_SIZE[1]), lists[0].device
    if is_recorded(device):
        return _table_of(lists, columns)
    versions = [version_of(tensor) for tensor in lists if tensor is not None]
    if None in versions:  # it was made under inference mode, where writes leave no mark
        return _table_of(lists, columns)
    stream = torch.accelerator.current_stream(device) if device.type == "cuda" else None
    state = columns, stream, versions, [id(tensor) for tensor in lists]
    known = _tables.get(block_mask)
    if known is None or known[0] != state:
        with outside_inference_mode():  # a later call may save it for a backward
            known = _tables[block_mask] = state, _table_of(lists, columns), lists  # `lists` keeps its ids taken
    table: Tensor = known[1]
    return table
