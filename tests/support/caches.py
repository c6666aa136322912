"""Caches whose free slots hold NaN, and what a cache should have stored."""

import io

import torch

import torch_fm_attn as fa
from torch_fm_attn import reference


def poisoned_cache(*sizes, **kind):
    cache = fa.KVCache(*sizes, **kind)
    for rows, exponents in ((cache.keys, cache.key_exponents), (cache.values, cache.value_exponents)):
        rows.fill_(77 if cache.quantize else torch.nan)
        if cache.quantize:
            exponents.fill_(reference.NAN_EXPONENT)
    return cache


def as_stored(cache, k, v):
    return [reference.dequantize(*reference.quantize(rows)) if cache.quantize else rows for rows in (k, v)]


def assert_quantized(cache, k, v):
    """k and v are all that was ever appended. A ring holds the last of them."""
    tokens, slots = k.shape[2], cache.keys.shape[2]
    positions = torch.arange(max(tokens - slots, 0), tokens)
    for rows, *stored in ((k, cache.keys, cache.key_exponents), (v, cache.values, cache.value_exponents)):
        for part, expected in zip(stored, reference.quantize(rows.cpu()[:, :, positions]), strict=True):
            assert torch.equal(part.cpu()[:, :, positions % slots, : expected.shape[3]], expected)


def pickled(cache):
    torch.save(cache, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def bytes_of(cache):
    return sum(buffer.untyped_storage().nbytes() for buffer in cache.buffers())
