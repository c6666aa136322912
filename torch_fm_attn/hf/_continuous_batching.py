"""The attention of `generate_batch`, whose one batch row holds every request's new tokens end to end."""

from typing import Any

from torch import Tensor, nn

from .._functional.attention import varlen_attention
from ._keywords import require_harmless
from ._stand_in import Mask
from ._support import NAME

# The layer's cache has used these, or the sampler will.
_SCHEDULERS_OWN = ("read_index", "write_index", "logits_indices", "logits_processor_args")


def is_continuous_batch(keywords: dict[str, Any]) -> bool:
    return "write_index" in keywords


def require_no_mask(layer: nn.Module, mask: Mask | Tensor | None, bias: Tensor | None) -> None:
    """transformers 5.17 still makes a Mask, which says no more than the lengths unless the layer has edited it."""
    if bias is not None or (mask is not None and (not isinstance(mask, Mask) or mask.is_tensor())):
        raise ValueError(
            f"{type(layer).__name__} has a mask or bias of its own, which {NAME} does not support in generate_batch: "
            'use generate, or call model.set_attn_implementation("sdpa")'
        )


def _kind_of(layer: nn.Module) -> str:
    """As the paged cache decides it. Some models do not tell their attention about their window."""
    config: Any = layer.config
    if kinds := getattr(config, "layer_types", None):
        return kinds[layer.layer_idx]
    return "full_attention" if getattr(config, "sliding_window", None) is None else "sliding_attention"


def attend_requests(layer: Any, q: Tensor, k: Tensor, v: Tensor, keywords: dict[str, Any], **options: Any) -> Tensor:
    """Takes [1, heads, tokens, D], and gives [1, tokens, H, Dv]."""
    require_harmless(layer, {name: given for name, given in keywords.items() if name not in _SCHEDULERS_OWN}, None)
    kind = _kind_of(layer)
    if kind not in ("full_attention", "sliding_attention"):
        raise ValueError(f"{type(layer).__name__} has {kind}, which {NAME} does not support in generate_batch")
    if (cache := keywords.get("cache")) is not None:  # in transformers 5.17, it is attention that fills the cache
        k, v = cache.update(k, v, layer.layer_idx, keywords["read_index"], keywords["write_index"])
    else:
        k, v = k[0].transpose(0, 1), v[0].transpose(0, 1)
    longest = [keywords.get(f"max_length_{side}", keywords.get(f"max_seqlen_{side}")) for side in "qk"]
    lengths: Any = [keywords["cu_seq_lens_q"], keywords["cu_seq_lens_k"], *longest]
    lengths = [given[kind] if isinstance(given, dict) else given for given in lengths]
    window = (layer.config.sliding_window - 1, 0) if kind == "sliding_attention" else None
    out: Tensor = varlen_attention(q[0].transpose(0, 1), k, v, *lengths, causal=True, window_size=window, **options)
    return out.unsqueeze(0)
