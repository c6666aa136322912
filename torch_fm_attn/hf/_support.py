"""Which models may use this attention. Each is either right and reaches the kernels, or is refused by name."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .._compat.hf import attention_of, has_interface_in_source, names_used_by, supports_sdpa, uses_attention_interface
from ._direct_sdpa import reroute, restore, sdpa_class_of

NAME = "fm_attn"
LAYERS_DIFFER = "the cache's layers differ in length, as after an interrupted forward: call reset() on the cache"

# A model that declines SDPA may have more in its eager attention than it passes on. These have not, or only a softcap
# or sinks. `python tests/architectures.py` checks each.
RIGHT_WITHOUT_SDPA = frozenset(
    """
    align_text_model bigbird_pegasus bridgetower bridgetower_text_model clap_text_model deepseek_v4 flint gemma2
    git_vision_model gpt_oss granite_swa granitemoe_swa hy_v4 hy_v4_vl_text informer longt5 markuplm mimo_v2_flash
    nllb-moe openai_privacy_filter patchtsmixer pegasus_x speech_to_text splinter switch_transformers t5_gemma_module
    t5gemma time_series_transformer vaultgemma videoprism videoprism_text_model videoprism_vision_model
    """.split()  # noqa: SIM905
)


def _layers(module: nn.Module, part: Any) -> Iterator[tuple[nn.Module, Any]]:
    """Each module, with the innermost model that it belongs to. A pooling head has one query, and is left out."""
    part = module if isinstance(module, PreTrainedModel) else part
    yield module, part
    for child in module.children():
        if not (isinstance(child, nn.MultiheadAttention) and "Pooling" in type(module).__name__):
            yield from _layers(child, part)


def _computes_attention(layer_class: type) -> bool:
    if not re.search("Attention|Attn", layer_class.__name__):
        return False
    return any(re.search("softmax|scaled_dot_product|multi_head", name, re.I) for name in names_used_by(layer_class))


def _named(model: Any) -> str:
    return f"{type(model).__name__} (model type {model.config.model_type!r})"


def _is_right_when_fused(model: Any) -> bool:
    return supports_sdpa(model) or model.config.model_type in RIGHT_WITHOUT_SDPA


def require_supported_class(model: Any) -> None:
    """For a model that never calls `post_init`, so that its layers cannot be seen while it loads."""
    if not (has_interface_in_source(model) and _is_right_when_fused(model)):
        raise ValueError(
            f"{_named(model)} cannot be checked for {NAME} while it loads: end its __init__ with self.post_init(), or "
            "load it with its default attn_implementation and call hf.enable(model)"
        )


def require_supported(model: Any, every_part: bool = True) -> None:
    """It looks at the layers, since a model may hold parts of any kind, and a class may have no source file.

    Without `every_part`, it passes over the parts whose config names another attention.
    """
    is_reached, left_out = False, set()
    for layer, part in _layers(model, model):
        if not every_part and attention_of(part.config) != NAME:
            continue
        if uses_attention_interface(type(layer)):
            is_reached = True
            if not _is_right_when_fused(part):
                raise ValueError(
                    f"{_named(part)} does not declare that a fused attention gives its results, so it cannot use "
                    f'{NAME}: use attn_implementation="eager" for it'
                )
        elif sdpa_class_of(layer):
            is_reached = True
        elif _computes_attention(type(layer)):
            left_out.add(type(layer).__name__)
    if not is_reached:
        raise ValueError(
            f"{_named(model)} computes attention itself or has none, so it cannot use {NAME}: keep its default "
            "attn_implementation. If that calls stock SDPA, torch_fm_attn.activate() brings those calls here."
        )
    if getattr(model.config, "output_attentions", False):
        raise ValueError(f"{_named(model)} has output_attentions in its config, which {NAME} cannot give: turn it off")
    if left_out:
        layers = " and ".join(sorted(left_out))
        warnings.warn(f"{_named(model)} uses {NAME}, except in {layers}, whose own code still runs", stacklevel=3)


def reroute_direct_sdpa(model: Any) -> None:
    for layer, part in _layers(model, model):
        if attention_of(part.config) != NAME:
            restore(layer, attention_of(part.config))
        elif sdpa_class_of(layer):
            reroute(layer, part.config, NAME)
