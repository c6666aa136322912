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

from .._compat.hf import is_bidirectional_sliding, is_sliding, may_be_sliding, packing_in
from .._dispatch.arguments import is_captured
from ._opaque import Opaque
from ._packing import Packing
from ._stand_in import NEEDS_A_STOCK_CACHE, Mask

OUT_OF_ORDER = "fm_attn_out_of_order"  # an attribute that marks a ring's keys, which only a Mask describes


class RingSlots(Opaque):
    """A ring's `kv_offset`. Its keys lie in no order, so there is no number by which a mask could be shifted."""

    offence = NEEDS_A_STOCK_CACHE

    def __init__(self, model_type: str, window: int) -> None:
        self.model_type, self.window = model_type, window


def _pattern(mask_function: Any, is_ring: bool, others: dict[str, Any]) -> dict[str, Any] | None:
    """The options for a causal or bidirectional mask, with or without a window. Any other gives None."""
    if mask_function is causal_mask_function:
        return {"causal": True}
    if mask_function is bidirectional_mask_function:
        return {}
    if (size := others.get("local_size")) is None:
        return None
    if torch.compiler.is_dynamo_compiling():
        # A ring rules out chunks and packing, and `others` shows the rest.
        is_plain = may_be_sliding(mask_function) and not others.get("use_vmap")
        is_causal = is_plain and is_ring and "allow_is_bidirectional_skip" not in others
        is_bidirectional = is_plain and others.get("allow_is_bidirectional_skip", False)
    else:
        is_causal, is_bidirectional = is_sliding(mask_function), is_bidirectional_sliding(mask_function)
    if is_causal:
        return {"causal": True, "window_size": (size - 1, 0)}
    return {"window_size": (size, size)} if is_bidirectional else None


def _key_mask(padding: Tensor, kv_length: int, kv_offset: int | Tensor) -> Tensor:
    if isinstance(kv_offset, Tensor):  # a ring's padded window. transformers would branch on the offset
        columns = torch.arange(kv_length, device=padding.device) + kv_offset
        return (padding[:, columns.clamp(max=padding.shape[1] - 1)] & (columns < padding.shape[1]))[:, None, None]
    shown: Tensor = prepare_padding_mask(padding, kv_length, kv_offset)
    return shown[:, None, None, kv_offset : kv_offset + kv_length]


def _slot_mask(padding: Tensor, tokens: int | Tensor, slots: int, window: int) -> Tensor:
    """Which of a ring's slots the last token sees."""
    age = (tokens - 1 - torch.arange(slots, device=padding.device)) % slots
    position = tokens - 1 - age
    is_real = padding[:, position.clamp(0, padding.shape[1] - 1)] & (position >= 0) & (position < padding.shape[1])
    return (is_real & (age < window))[:, None, None]


def _is_in_graph(device: torch.device | str) -> bool:
    """There nothing can be read back."""
    return torch.compiler.is_compiling() or is_captured(torch.device(device))


def _first_real(padding: Tensor) -> Tensor:
    return padding.to(torch.uint8).argmax(dim=1)


def _is_known_to_pad_on_the_left(padding: Tensor, tokens: int | Tensor, queries: int) -> bool:
    """Reading a GPU's answer would stall every decode step, so there the padding may have holes."""
    if _is_in_graph(padding.device) or not (padding.is_cpu or queries > 1):
        return False
    real = padding & (torch.arange(padding.shape[1], device=padding.device) < tokens)
    return bool((_first_real(real) + real.sum(dim=1) == tokens).all())


def _causal_options(
    pattern: dict[str, Any],
    padding: Tensor | None,
    tokens: int | Tensor,
    queries: int,
    keys: int,
    kv_offset: int | RingSlots,
) -> dict[str, Any]:
    if isinstance(kv_offset, RingSlots):
        window = min(pattern["window_size"][0] + 1 if "window_size" in pattern else keys, kv_offset.window)
        options, origin = {"causal": True, "kv_len": tokens, "window_size": (window - 1, 0), "ring": True}, 0
    else:
        options, origin = pattern | {"kv_len": tokens - kv_offset}, kv_offset
    if padding is None:
        return options
    options["kv_start"] = (_first_real(padding) - origin).clamp(min=0)
    if _is_known_to_pad_on_the_left(padding, tokens, queries):
        return options
    if not isinstance(kv_offset, RingSlots):
        return options | {"mask": _key_mask(padding, keys, origin)}
    # A ring takes no mask, but one query may read its slots in any order.
    written = tokens.clamp(max=keys) if isinstance(tokens, Tensor) else min(tokens, keys)
    return {"kv_len": written, "mask": _slot_mask(padding, tokens, keys, window)}


def describe_mask(
    *,
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int | Tensor = 0,
    kv_offset: int | RingSlots = 0,
    mask_function: Any = causal_mask_function,
    attention_mask: Tensor | Mask | None = None,
    dtype: torch.dtype = torch.float32,
    device: torch.device | str = "cpu",
    config: Any,
    **others: Any,
) -> Mask | None:
    """One that hides nothing is a Mask too. None would leave the choice to `is_causal`, which some layers mislabel."""
    if isinstance(attention_mask, Mask):
        return attention_mask  # generate() builds the mask, and the model feeds it back in
    is_ring = isinstance(kv_offset, RingSlots)
    kind = config.model_type, (batch_size, 1, q_length, kv_length), dtype, torch.device(device)
    pattern = _pattern(mask_function, is_ring, others)
    tokens = q_offset + q_length  # a new tensor: a static cache's own advances before attention runs
    if pattern is not None and "causal" in pattern:
        options = _causal_options(pattern, attention_mask, tokens, q_length, kv_length, kv_offset)
        return Mask(*kind, options, is_for_ring=is_ring)
    if isinstance(kv_offset, RingSlots):
        raise ValueError(f"model type {config.model_type!r} {kv_offset.offence}")

    if isinstance(kv_offset, Tensor):  # a ring's padded window, whose slots past the last token are empty
        pattern = None

    # The kernels count a window from the last query and the last key.
    if pattern == {} or (pattern and not isinstance(tokens, Tensor) and tokens == kv_offset + kv_length):
        if attention_mask is not None:
            return Mask(*kind, pattern | {"mask": _key_mask(attention_mask, kv_length, kv_offset)})
        # Informer's own attention shortens the sequence from layer to layer, so that only None fits them all.
        return None if config.model_type == "informer" and not pattern else Mask(*kind, pattern)

    # In a graph, the number of packed sequences would depend on the data.
    if attention_mask is None and not _is_in_graph(device) and (packed := packing_in(mask_function)):
        labels, within = packed
        if (pattern := _pattern(within, False, others)) is not None and q_length == kv_length:
            return Mask(*kind, pattern, Packing.of_labels(labels))

    others |= {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False, "device": device}
    sizes = {"q_length": q_length, "kv_length": kv_length, "q_offset": q_offset, "kv_offset": kv_offset}
    if isinstance(kv_offset, Tensor):
        shown = torch.arange(kv_length, device=device) + kv_offset < tokens
        if attention_mask is not None:
            shown = shown & _key_mask(attention_mask, kv_length, kv_offset)
        return Mask(*kind, {"mask": sdpa_mask(batch_size, **sizes, mask_function=mask_function, **others) & shown})
    dense = sdpa_mask(batch_size, **sizes, mask_function=mask_function, attention_mask=attention_mask, **others)
    return Mask(*kind, {"mask": dense})
