"""The function that transformers calls for each attention layer."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from .._dispatch import call
from .._dispatch.arguments import as_stored, operands
from .._dispatch.inference_only import depending_on
from .._dispatch.kv_view import KVView
from .._kv_cache.padding import padded, trimmed
from .._sdpa.drop_in import top_left_causal
from ._continuous_batching import attend_requests, is_continuous_batch, require_no_mask
from ._keywords import require_harmless
from ._masks import OUT_OF_ORDER
from ._packing import Packing
from ._quantized import Quantized
from ._stand_in import Mask
from ._support import LAYERS_DIFFER, NAME

# These say `is_causal` and get no mask, though their model is bidirectional.
_NEVER_CAUSAL_WITH_NO_MASK = ("BridgeTowerSelfAttention",)


def _name_of(module: nn.Module) -> str:
    return type(module).__name__


def _as_given(module: nn.Module, mask: Mask | Tensor | None, q: Tensor, k: Tensor | Quantized) -> Mask | Tensor | None:
    """Lengths hold only for the sizes that they were made for. At any others, eager attention broadcasts its tensor."""
    if not isinstance(mask, Mask):
        return mask
    if not (mask.options or mask.packing or mask.is_tensor()):  # eager attention gets None, which fits any sizes
        return mask
    if mask.shape[3] not in (k.shape[2], 1):
        raise ValueError(
            f"{_name_of(module)} has {k.shape[2]} keys and a mask for {mask.shape[3]}. Either it cannot use {NAME}, "
            f"or {LAYERS_DIFFER}"
        )
    has_lengths = mask.packing is not None or any(name != "mask" for name in mask.options)
    if mask.is_tensor() or (has_lengths and mask.shape != (q.shape[0], 1, q.shape[2], k.shape[2])):
        return mask.tensor()
    return mask


def _mask_options(
    module: nn.Module, mask: Mask | Tensor | None, causal: bool | None, q: Tensor, k: Tensor | Quantized
) -> dict[str, Any]:
    if isinstance(mask, Mask):
        return mask.options
    if getattr(k, OUT_OF_ORDER, False):
        raise ValueError(
            f"{_name_of(module)} gets a ready-made mask, which the rings of hf.Cache cannot take: use a stock cache"
        )
    if mask is None:
        is_causal = getattr(module, "is_causal", False) if causal is None else causal
        is_causal = is_causal and q.shape[2] > 1 and _name_of(module) not in _NEVER_CAUSAL_WITH_NO_MASK
        return top_left_causal(q.shape[2], k.shape[2]) if is_causal else {}
    # Eager attention adds any tensor to the scores. One of ones and zeros for each token is meant for flash attention.
    if not isinstance(mask, Tensor) or not (mask.dim() == 4 or (mask.dim() < 4 and mask.is_floating_point())):
        raise ValueError(
            f"{_name_of(module)} passes a mask that is neither a 4-D tensor nor a float one, so it cannot use {NAME}"
        )
    return {"mask": mask if mask.dim() == 4 else mask[(None,) * (4 - mask.dim())]}


def _with_bias(mask: Tensor | None, bias: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if bias is not None:
        mask = bias if mask is None else bias.where(mask, -math.inf) if mask.dtype == torch.bool else bias + mask
    return mask if mask is None or mask.dtype in (torch.bool, dtype) else mask.float()


def _packing(
    module: nn.Module, mask: Mask | Tensor | None, q: Tensor, k: Tensor | Quantized, keywords: dict[str, Any]
) -> Packing | None:
    if keywords.get("cu_seq_lens_q") is None:
        return mask.packing if isinstance(mask, Mask) else None
    if q.shape[2] != k.shape[2]:
        raise ValueError(
            f"{_name_of(module)} passes cu_seq_lens_q with {q.shape[2]} queries and {k.shape[2]} keys, but {NAME} "
            "takes packed sequences only in self-attention with no earlier tokens"
        )
    return Packing.of_keywords(keywords, q.shape[0], q.shape[2])


def _within(mask: Tensor | None, shown: Tensor) -> Tensor:
    return shown if mask is None else mask & shown if mask.dtype == torch.bool else mask.where(shown, -math.inf)


def attend(
    module: nn.Module,
    query: Tensor,
    key: Any,  # a tensor, or the Quantized of a quantized cache
    value: Any,
    attention_mask: Mask | Tensor | None,
    scaling: float | None = None,
    is_causal: bool | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    position_bias: Tensor | None = None,
    dropout: float = 0.0,
    **keywords: Any,
) -> tuple[Tensor, None]:
    if is_continuous_batch(keywords):
        scoring = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
        require_no_mask(module, attention_mask, position_bias)
        return attend_requests(module, query, key, value, keywords, **scoring), None
    require_harmless(module, keywords, attention_mask)
    if query.shape[0] < key.shape[0]:  # learned queries, which serve the whole batch
        query = query.expand(key.shape[0], -1, -1, -1)
    attention_mask = _as_given(module, attention_mask, query, key)
    if position_bias is not None and isinstance(attention_mask, Mask) and attention_mask.is_for_ring:
        raise ValueError(
            f"{_name_of(module)} has a position bias, which the rings of hf.Cache cannot take: use a stock cache"
        )

    is_quantized = type(key) is Quantized
    if is_quantized:
        q, k, v = padded("query", as_stored(query, key.like), key.shape[3]), key, value
    else:
        q, k, v = operands(query, key, value)
    options: Any = dict(_mask_options(module, attention_mask, is_causal, query, key))
    options |= {"scale": scaling, "softcap": softcap, "sinks": s_aux}
    options["dropout_p"] = dropout if dropout and module.training else 0  # some layers leave that test to attention
    lengths = {"kv_len": options.pop("kv_len", None), "ring": options.pop("ring", False)}
    packing = _packing(module, attention_mask, query, key, keywords)
    if packing is not None:
        if position_bias is None and "mask" not in options and "kv_start" not in options and not is_quantized:
            return packing.vouched_for(packing.attend(q, k, v, **options)), None
        options["mask"] = _within(options.get("mask"), packing.as_mask(q.shape[0], q.shape[2]))
    options["mask"] = _with_bias(options.get("mask"), position_bias, q.dtype)
    if isinstance(attention_mask, Mask) and options["mask"] is attention_mask.options.get("mask", False):
        options["mask"] = options["mask"] if torch.compiler.is_compiling() else attention_mask.prepared()
    if is_quantized:
        options["scale"] = key.shape[3] ** -0.5 if scaling is None else scaling  # not the padded size's
        kv = KVView(key.stored, value.stored, k_exponents=key.exponents, v_exponents=value.exponents, **lengths)
        out = depending_on(trimmed(call.attend(q, kv, options), value.shape[3]), key.like)
    else:
        out = call.attend(q, KVView(k, v, **lengths), options)
    return (out if packing is None else packing.vouched_for(out)).transpose(1, 2).contiguous(), None
