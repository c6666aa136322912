"""Which models may use this attention. Each is either right and reaches the kernels, or is refused by name."""

import re
import warnings
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from .._compat.hf import attention_of, names_used_by, supports_sdpa, uses_attention_interface
from ._direct_sdpa import reroute, sdpa_class_of

NAME = "fm_attn"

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


def require_supported(model: Any) -> None:
    """It looks at the layers, since a model may hold parts of any kind, and a class may have no source file."""
    is_reached, left_out = False, set()
    for layer, part in _layers(model, model):
        if uses_attention_interface(type(layer)):
            is_reached = True
            if not supports_sdpa(part) and part.config.model_type not in RIGHT_WITHOUT_SDPA:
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
        if sdpa_class_of(layer) and attention_of(part.config) == NAME:
            reroute(layer, part.config, NAME)
