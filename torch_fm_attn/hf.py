"""Attention for transformers models. Importing this registers `attn_implementation="fm_attn"`.

It covers inference on unpadded batches with the architectures in `SUPPORTED_MODELS`, and refuses anything else.
"""

from dataclasses import dataclass
from typing import Any, TypeVar

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from ._attention import attention

__all__ = ["SUPPORTED_MODELS", "enable"]

NAME = "fm_attn"
SUPPORTED_MODELS = ("llama", "mistral", "qwen2", "qwen3")

# Keywords that models pass along, and that have no bearing on the result once the mask is built.
_BOOKKEEPING = {"position_ids", "cache_position", "use_cache", "output_hidden_states", "num_items_in_batch"}

Model = TypeVar("Model", bound=nn.Module)


@dataclass(frozen=True)
class _CausalMask:
    """Travels in place of a mask tensor. A static cache has slots past `kv_len`."""

    kv_len: int | Tensor
    ndim: int = 4  # transformers takes anything of this rank as a finished mask


def _require_supported(config: Any) -> None:
    if config.model_type not in SUPPORTED_MODELS:
        raise ValueError(f"the model type is {config.model_type!r}, but {NAME} supports {', '.join(SUPPORTED_MODELS)}")


def _mask(
    *,
    q_length: int,
    q_offset: int | Tensor,
    mask_function: object,
    attention_mask: Tensor | _CausalMask | None,
    config: Any,
    **unused: object,
) -> _CausalMask:
    _require_supported(config)
    if isinstance(attention_mask, _CausalMask):
        return attention_mask  # generate() builds the mask, and the model feeds it back in
    if mask_function is not causal_mask_function:
        raise ValueError(f"{NAME} takes plain causal masks, and this one has a window, packing or another pattern")
    if attention_mask is not None and not attention_mask.all():
        raise ValueError(f"attention_mask hides some tokens, but {NAME} takes only unpadded batches")
    return _CausalMask(q_offset + q_length)


def _attend(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    **keywords: Any,
) -> tuple[Tensor, None]:
    _require_supported(module.config)
    for name, given in keywords.items():
        is_off = given is None or (isinstance(given, (bool, float)) and not given)
        if name not in _BOOKKEEPING and not is_off:
            raise ValueError(f"the model passes {name}={given!r} to its attention, which {NAME} does not support")
    if not isinstance(attention_mask, _CausalMask):
        raise ValueError(f"{NAME} builds its own causal mask, and cannot take a ready-made attention_mask")
    out = attention(query, key, value, causal=True, scale=scaling, kv_len=attention_mask.kv_len)
    return out.transpose(1, 2), None


def enable(model: Model) -> Model:
    """Switches a loaded model's attention to this package, and returns the model."""
    _require_supported(model.config)
    model.set_attn_implementation(NAME)  # type: ignore[operator]
    return model


# With no mask function of the same name, transformers would silently pass no mask at all.
AttentionInterface.register(NAME, _attend)
AttentionMaskInterface.register(NAME, _mask)
