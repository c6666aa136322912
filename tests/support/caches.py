"""Caches whose free slots hold NaN, and what a cache should have stored."""

import io

import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_fm_attn as fa
from torch_fm_attn import reference
from torch_fm_attn._kv_cache.rows import formats_of


class Waits(TorchDispatchMode):
    """Notes each op that makes the host wait for the GPU."""

    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        result = op(*arguments, **(keywords or {}))
        devices = {part.device.type for part in (*arguments, result) if torch.is_tensor(part)}
        reads_a_value = op in (torch.ops.aten._local_scalar_dense.default, torch.ops.aten.nonzero.default)
        is_upload = (keywords or {}).get("non_blocking") and not result.is_cpu
        if (reads_a_value and devices != {"cpu"}) or (len(devices) > 1 and not is_upload):
            self.ops.append(op)
        return result


def poisoned_cache(*sizes, **kind):
    cache = fa.KVCache(*sizes, **kind)
    for rows, exponents in ((cache.keys, cache.key_exponents), (cache.values, cache.value_exponents)):
        rows.fill_(torch.nan if exponents is None else 77)
        if exponents is not None:
            exponents.fill_(reference.NAN_EXPONENT)
    return cache


def as_stored(cache, k, v):
    if not cache.quantize:
        return [k, v]
    return [
        reference.dequantize(*reference.quantize(rows, format))[..., : rows.shape[3]] if format else rows.cpu().double()
        for rows, format in zip((k, v), formats_of(cache.quantize), strict=True)
    ]


def assert_quantized(cache, k, v):
    """k and v are all that was ever appended. A ring holds the last of them."""
    tokens, slots = k.shape[2], cache.keys.shape[2]
    positions = torch.arange(max(tokens - slots, 0), tokens)
    sides = (k, cache.keys, cache.key_exponents), (v, cache.values, cache.value_exponents)
    for (rows, *stored), format in zip(sides, formats_of(cache.quantize), strict=True):
        parts = reference.quantize(rows.cpu()[:, :, positions], format) if format else [rows.cpu()[:, :, positions]]
        for part, expected in zip(stored, parts, strict=False):
            assert torch.equal(part.cpu()[:, :, positions % slots, : expected.shape[3]], expected)


def numbers_in(view, cache):
    sides = (view.k, view.k_exponents, cache.head_dim), (view.v, view.v_exponents, cache.value_dim)
    return [
        (rows if e is None else reference.dequantize(rows, e)).cpu().double()[..., :size] for rows, e, size in sides
    ]


def pickled(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def bytes_of(cache):
    return sum(buffer.untyped_storage().nbytes() for buffer in cache.buffers())
