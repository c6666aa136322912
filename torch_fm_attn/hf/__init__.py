"""Attention for transformers models. Importing this registers `attn_implementation="fm_attn"`."""

from typing import TypeVar

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from .._compat.hf import keep_in_continuous_batching, on_choosing_attention, set_attention
from ._attend import attend
from ._cache import Cache
from ._masks import describe_mask
from ._support import NAME, require_supported, require_supported_class, reroute_direct_sdpa

__all__ = ["Cache", "enable"]

Model = TypeVar("Model", bound=nn.Module)


def enable(model: Model) -> Model:
    """Switches a loaded model's attention to this package, and returns the model. One that is refused is unchanged."""
    if not isinstance(model, nn.Module) or not hasattr(model, "set_attn_implementation"):
        raise TypeError(f"model is a {type(model).__name__}, but it must be a transformers model")
    require_supported(model)
    set_attention(model, NAME)
    reroute_direct_sdpa(model)
    return model


# With no mask function of the same name, transformers would silently pass no mask at all.
AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, describe_mask)
# transformers itself accepts any registered name for any model.
on_choosing_attention(NAME, require_supported, require_supported_class, reroute_direct_sdpa)
keep_in_continuous_batching(NAME)
