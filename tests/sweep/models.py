"""Which class stands for each model type, and a tiny instance whose attention shows in its results."""

import contextlib
import copy

import torch
import transformers
from transformers.models.auto import modeling_auto

from .special_cases import AGAINST_SDPA

MOST_PARAMETERS = 60e6

_CAUSAL = modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
_PREFERRED = ["FOR_MULTIMODAL_LM_", "FOR_IMAGE_TEXT_TO_TEXT_", "FOR_SEQ_TO_SEQ_CAUSAL_LM_", "FOR_SPEECH_SEQ_2_SEQ_", ""]
_TABLES = [getattr(modeling_auto, f"MODEL_{kind}MAPPING_NAMES", {}) for kind in _PREFERRED]
_TABLES += [table for name, table in vars(modeling_auto).items() if name.endswith("_MAPPING_NAMES") and "_FOR_" in name]
MODEL_TYPES = sorted({model_type for table in _TABLES for model_type in table})


def class_names(model_type):
    """A causal LM, and the whole model if that is more, as BERT's encoder or BART's two halves are."""
    whole = next(table[model_type] for table in _TABLES if model_type in table)
    whole = whole if isinstance(whole, str) else whole[0]
    if model_type not in _CAUSAL:
        return [whole]
    is_more = not whole.endswith("Model") or model_type in modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES
    return list(dict.fromkeys([_CAUSAL[model_type], *[whole] * is_more]))


def config_for(model_class, config):
    config = next((part for part in vars(config).values() if type(part) is model_class.config_class), config)
    if _CAUSAL.get(config.model_type) == model_class.__name__ and hasattr(config, "is_decoder"):
        config.is_decoder = not config.is_encoder_decoder or config.is_decoder
    return config


def built(model_class, config, attention):
    model = model_class._from_config(copy.deepcopy(config), attn_implementation=attention, dtype=torch.float32)
    with contextlib.suppress(AttributeError):
        model.generation_config.eos_token_id = model.generation_config.forced_eos_token_id = None
    return model.eval()


def lively(model_class, config):
    """With the usual initial weights, attention is nearly uniform, and gates and layer scales often shut it out."""
    with torch.device("meta"):
        parameters = built(model_class, config, "eager").num_parameters()
    if parameters > MOST_PARAMETERS:
        raise MemoryError(f"{parameters} parameters")
    torch.manual_seed(0)
    model = built(model_class, config, None if config.model_type in AGAINST_SDPA else "eager")
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            if isinstance(module, torch.nn.Linear) and name == "weight":
                weight.data.normal_(std=weight.shape[1] ** -0.5)
            elif isinstance(module, transformers.Conv1D) and name == "weight":
                weight.data.normal_(std=weight.shape[0] ** -0.5)
            elif weight.is_floating_point() and weight.numel() and weight.abs().max() < 1e-2:
                weight.data.normal_(std=0.3)
    return model
