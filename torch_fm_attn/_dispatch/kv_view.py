"""One description of keys and values, whatever holds them. Its twin in C++ is in mps_ops/host/call.h."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .arguments import length, tensor


class KVView(NamedTuple):
    """Keys and values where they lie: their storage, their number formats, and each row's length.

    Attributes:
        k, v: [B, Hkv, slots, D], or with a `block_table`, pools of pages.
        kv_len: The tokens of each row: an int, or an integer tensor (scalar or [B]). None means all slots.
        block_table: Key j of row b lies in page `block_table[b, j // page size]`.
        ring: Key j lies in slot j % slots, and only the latest keys are held.
        k_exponents, v_exponents: With these, that tensor holds quantized values: int8, or in uint8 two 4-bit ones.
    """

    k: Tensor
    v: Tensor
    kv_len: int | Tensor | None = None
    block_table: Tensor | None = None
    ring: bool = False
    k_exponents: Tensor | None = None
    v_exponents: Tensor | None = None


def head_size_of(rows: Tensor) -> Any:
    """Of keys or values in any number format."""
    return rows.shape[-1] * (2 if rows.dtype == torch.uint8 else 1)


def view_arguments(view: KVView) -> dict[str, Any]:
    """Those beside k and v that differ from their defaults, by the schemas' names."""
    _, _, kv_len, block_table, ring, k_exponents, v_exponents = view
    given: dict[str, Any] = {}
    if kv_len is not None:
        kv_len = length("kv_len", kv_len)
        given["kv_len" if type(kv_len) is int or not isinstance(kv_len, Tensor) else "kv_len_tensor"] = kv_len
    if block_table is not None:
        given["block_table"] = tensor("block_table", block_table)
    if ring:
        given["ring"] = True
    if k_exponents is not None:
        given["k_exponents"] = k_exponents
    if v_exponents is not None:
        given["v_exponents"] = v_exponents
    return given
