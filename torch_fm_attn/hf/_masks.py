"""Turns transformers' mask functions into `attention`'s options. Lengths stand in for a tensor wherever they can."""

from typing import Any

import torch
from torch import Tensor
from transformers.masking_utils import (
    bidirectional_mask_function,
    causal_mask_function,
    prepare_padding_mask,
    sdpa_mask,
)

from .._compat.hf import is_sliding, may_be_sliding, packing_in
from ._opaque import Opaque
from ._packing import Packing
from ._support import NAME

OUT_OF_ORDER = "fm_attn_out_of_order"  # an attribute that marks a ring's keys, which only a Mask describes


class Mask(Opaque):
    """Travels in place of a mask tensor. Its `options` are fields of `Options`, and `kv_len` and `ring` of `KVView`."""

    offence = f"works on its attention mask itself, so it cannot use {NAME}"
    ndim = 4  # transformers takes anything of this rank as a finished mask

    def __init__(
        self, model_type: str, options: dict[str, Any], keys: int | None = None, packing: Packing | None = None
    ) -> None:
        self.model_type = model_type
        self.options = options
        self.keys = keys  # how many the lengths count on
        self.packing = packing


class RingSlots(Opaque):
    """A ring's `kv_offset`. Its keys lie in no order, so there is no number by which a mask could be shifted."""

    offence = "has a mask that the rings of hf.Cache cannot take: use a stock cache"

    def __init__(self, model_type: str, window: int) -> None:
        self.model_type, self.window = model_type, window


def _is_plain_sliding(mask_function: Any, is_ring: bool, others: dict[str, Any]) -> bool:
    if not torch.compiler.is_dynamo_compiling():
        return is_sliding(mask_function)
    # A ring rules out chunks and packing, and `others` shows the rest.
    has_more = others.get("use_vmap") or "allow_is_bidirectional_skip" in others
    return may_be_sliding(mask_function) and is_ring and not has_more


def _packed_mask(model_type: str, mask_function: Any, keys: int, others: dict[str, Any]) -> Mask | None:
    """For a causal or sliding mask that `position_ids` cut into sequences. Any other gives None."""
    # In a graph, the number of sequences would depend on the data.
    if torch.compiler.is_compiling() or (packing := packing_in(mask_function)) is None:
        return None
    labels, within = packing
    options: dict[str, Any] = {"causal": True}
    if within is not causal_mask_function:
        if not is_sliding(within):
            return None
        options["window_size"] = (others["local_size"] - 1, 0)
    return Mask(model_type, options, keys, Packing.of_labels(labels))


def _key_mask(padding: Tensor, kv_length: int, kv_offset: int) -> Tensor:
    shown: Tensor = prepare_padding_mask(padding, kv_length, kv_offset)
    return shown[:, None, None, kv_offset : kv_offset + kv_length]


def _slot_mask(padding: Tensor, tokens: int | Tensor, slots: int, window: int) -> Tensor:
    """Which of a ring's slots the last token sees."""
    age = (tokens - 1 - torch.arange(slots, device=padding.device)) % slots
    position = tokens - 1 - age
    is_real = padding[:, position.clamp(0, padding.shape[1] - 1)] & (position >= 0) & (position < padding.shape[1])
    return (is_real & (age < window))[:, None, None]


def _first_real(padding: Tensor) -> Tensor:
    return padding.to(torch.uint8).argmax(dim=1)


def _is_known_to_pad_on_the_left(padding: Tensor, tokens: int | Tensor, queries: int) -> bool:
    """Reading a GPU's answer would stall every decode step, so there the padding may have holes."""
    if torch.compiler.is_compiling() or not (padding.is_cpu or queries > 1):
        return False
    real = padding & (torch.arange(padding.shape[1], device=padding.device) < tokens)
    return bool((_first_real(real) + real.sum(dim=1) == tokens).all())


def _causal_mask(
    model_type: str,
    padding: Tensor | None,
    tokens: int | Tensor,
    queries: int,
    keys: int,
    kv_offset: int | RingSlots,
    window: int | None,
) -> Mask:
    if isinstance(kv_offset, RingSlots):
        ring, origin, window = True, 0, min(window or keys, kv_offset.window)
    else:
        ring, origin = False, kv_offset
    options: dict[str, Any] = {"causal": True, "kv_len": tokens - origin}
    if window:
        options |= {"window_size": (window - 1, 0), "ring": ring}
    if padding is None:
        return Mask(model_type, options, keys)
    options["kv_start"] = (_first_real(padding) - origin).clamp(min=0)
    if _is_known_to_pad_on_the_left(padding, tokens, queries):
        return Mask(model_type, options, keys)
    if not ring:
        return Mask(model_type, options | {"mask": _key_mask(padding, keys, origin)}, keys)
    # A ring takes no mask, but one query may read its slots in any order.
    written = tokens.clamp(max=keys) if isinstance(tokens, Tensor) else min(tokens, keys)
    return Mask(model_type, {"kv_len": written, "mask": _slot_mask(padding, tokens, keys, window or keys)}, keys)


def describe_mask(
    *,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | RingSlots = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    config: Any,
    **others: Any,
) -> Mask | None:
    if isinstance(attention_mask, Mask):
        return attention_mask  # generate() builds the mask, and the model feeds it back in
    model_type, ring = config.model_type, isinstance(kv_offset, RingSlots)
    if mask_function is causal_mask_function or _is_plain_sliding(mask_function, ring, others):
        tokens = q_offset + q_length  # a new tensor: a static cache's own advances before attention runs
        window = None if mask_function is causal_mask_function else others["local_size"]
        return _causal_mask(model_type, attention_mask, tokens, q_length, kv_length, kv_offset, window)

    if isinstance(kv_offset, RingSlots):
        raise ValueError(f"model type {model_type!r} {kv_offset.offence}")
    if mask_function is bidirectional_mask_function:
        if attention_mask is not None:
            return Mask(model_type, {"mask": _key_mask(attention_mask, kv_length, kv_offset)})
        if others.get("allow_is_bidirectional_skip"):
            return None
    if attention_mask is None and (packed := _packed_mask(model_type, mask_function, kv_length, others)):
        return packed
    others |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
    sizes = {"q_length": q_length, "kv_length": kv_length, "q_offset": q_offset, "kv_offset": kv_offset}
    dense = sdpa_mask(**sizes, mask_function=mask_function, attention_mask=attention_mask, **others)
    return Mask(model_type, {"mask": dense})
