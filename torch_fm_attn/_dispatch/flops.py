"""What `FlopCounterMode` counts for each op. As for stock's kernels, hidden keys count too."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from .._compat.pytorch import argument_names
from .kv_view import head_size_of

# Each takes an op's arguments by name, and gives the pairs of a query row and a key.
Pairs = Callable[[dict[str, Any]], Any]


def _rows(q: Tensor) -> Any:
    return math.prod(q.shape[:-1])


def _slots(given: dict[str, Any]) -> Any:
    table = given.get("block_table")
    return given["k"].shape[2] * (1 if table is None else table.shape[1])


def _batched(given: dict[str, Any]) -> Any:
    return _rows(given["q"]) * _slots(given)


def _packed(given: dict[str, Any]) -> Any:
    """Like stock's count, this reads the lengths, and takes their bounds where they hold no data."""
    queries, keys, heads = given["cu_seqlens_q"], given["cu_seqlens_k"], given["q"].shape[1]
    if type(queries) is not Tensor or queries.is_meta:
        return heads * (queries.shape[0] - 1) * given["max_seqlen_q"] * given["max_seqlen_k"]
    lengths = given.get("kv_len") if given.get("kv_len_tensor") is None else given["kv_len_tensor"]
    return heads * int((queries.diff().long() * (keys.diff() if lengths is None else lengths)).sum())


def _cached(given: dict[str, Any]) -> Any:
    """The tokens so far, within any window. In a graph, where their number is unknown, every slot counts."""
    if given["q"] is None:
        return 0
    known, window = given["known_length"], given["sliding_window"]
    keys = given["keys"].shape[2] if known is None else known
    return _rows(given["q"]) * (torch.sym_min(keys, window + given["q"].shape[2] - 1) if window else keys)


def _decoded(given: dict[str, Any]) -> Any:
    is_known = given.get("seq_len_tensor") is None
    return _rows(given["q"]) * (given.get("seq_len", 0) if is_known else given["k_cache"].shape[1])


def _prefilled(given: dict[str, Any]) -> Any:
    is_known = given.get("pos0_tensor") is None
    return _rows(given["q"]) * (given.get("pos0", 0) + given["q"].shape[0] if is_known else given["k_cache"].shape[1])


def _register(name: str, pairs: Pairs, keys: str, values: str, products: tuple[int, int] = (1, 1)) -> None:
    """`products` counts the matrix products over the keys' head size, and over the values'."""
    op = getattr(torch.ops.fm_attn, name)

    @register_flop_formula(op, get_raw=True)
    def _(*inputs: Any, out_val: object = None, **named: Any) -> Any:
        given = dict(zip(argument_names(op.default), inputs, strict=False)) | named
        return 2 * pairs(given) * (products[0] * head_size_of(given[keys]) + products[1] * head_size_of(given[values]))


for _name, _pairs in (("attention", _batched), ("flex_attention", _batched), ("varlen_attention", _packed)):
    _register(_name, _pairs, "k", "v")
    _register(f"{_name}_backward", _pairs, "k", "v", products=(3, 2))
_register("cache_step", _cached, "keys", "values")
_register("cache_attend", _cached, "keys", "values")
_register("flash_decode", _decoded, "k_cache", "v_cache")
_register("flash_prefill", _prefilled, "k_cache", "v_cache")
