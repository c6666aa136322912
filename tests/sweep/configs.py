"""A tiny config for any model type. Those of `support.tiny_models` serve text alone."""

import copy
import re

from support.tiny_models import ALSO, SMALL, VOCABULARY, small_settings
from transformers import AutoConfig, PreTrainedConfig

from .special_cases import SETTINGS

FIRST_SPECIAL_TOKEN = 32
SOFTCAPS = ("attn_logit_softcapping", "attention_logit_cap")  # a tiny model's scores never come near the usual 50

# Each replaces the larger ints whose names it matches. The first that matches counts.
SHALLOW = {
    r"(\w+_)?(num|n)_(?!feat_extract|conv)(\w+_)?(layers?|blocks)|\w*depth|(en|de)coder_layers": 2,
    r"\w*(intermediate_size|ffn_dim|dim_feedforward|feedforward_dim|mlp_dim|ffn_hidden_size)|d_ff": 32,
    r"(\w+_)?(vocab_size|vocab)": VOCABULARY,
    r"num_(local_|routed_)?experts|n_routed_experts": 4,
    r"num_experts_per_tok|top_k_experts|moe_top_?k": 2,
    r"num_queries|num_query_tokens|num_detection_tokens": 6,
    r"max_source_positions": 20,
    r"(mamba_)?chunk_size|mamba_d_state|state_size|ssm_state_size|local_attention": 8,
    r"index_topk": 4,
    r"num_frames|frames_per_clip": 4,
}
NARROW = {
    r"\w*(hidden_size|embed_dim|hidden_dim|d_model|model_dim)|dim|output_dim|projection_dim|projector_\w+_dim": 64,
    r"\w*(num|n)_(attention_|query_)?heads?|\w+_attention_heads": 4,
    r"\w*num_(\w+_)?(key_value|kv)_heads": 2,
    r"\w*head_dim": 16,
}


def _shrunk(stored, table):
    settings = {}
    for name, value in stored.items():
        small = next((small for pattern, small in table.items() if re.fullmatch(pattern, name)), None)
        if small is not None and type(value) is int and value > small:
            settings[name] = small
    return settings


def _token_ids(stored, numbers):
    """Special tokens keep apart from each other and from text, and have one number in all of a model's configs."""

    def renumbered(token):
        if type(token) is not int or token < FIRST_SPECIAL_TOKEN:
            return token
        return numbers.setdefault(token, FIRST_SPECIAL_TOKEN + len(numbers) % FIRST_SPECIAL_TOKEN)

    return {
        name: list(map(renumbered, value)) if isinstance(value, list) else renumbered(value)
        for name, value in stored.items()
        if re.search(r"token_(id|index)$", name)
    }


def _settings(default, is_narrow, numbers):
    stored = default.to_dict()
    settings = _shrunk(stored, SHALLOW | NARROW if is_narrow else SHALLOW) | _token_ids(stored, numbers)
    settings |= {name: 1.0 for name in SOFTCAPS if stored.get(name)}
    known = small_settings(default)
    if is_narrow:
        known.pop("is_decoder", None)
        settings |= {name: small for name, small in known.items() if not isinstance(stored.get(name), (list, tuple))}
        if stored.get("num_key_value_heads", 0) == stored.get("num_attention_heads") and "num_key_value_heads" in known:
            settings["num_key_value_heads"] = 4
        if "kv_lora_rank" in known:
            settings.pop("head_dim", None)
    if "layer_types" in known and "num_hidden_layers" in stored:
        settings |= {name: known[name] for name in ("layer_types", "num_hidden_layers")}
    if type(layers := stored.get("num_hidden_layers")) is int and layers > 4:
        for name, value in stored.items():
            if isinstance(value, (list, tuple)) and len(value) == layers and name not in settings:
                settings[name] = value[-settings.get("num_hidden_layers", 2) :]
    if (
        type(patch := stored.get("patch_size")) is int
        and patch < 64
        and "image_size" in stored
        and "depths" not in stored
    ):
        settings["image_size"] = 4 * patch if type(stored["image_size"]) is int else [4 * patch] * 2
    if isinstance(stored.get("depths"), (list, tuple)):
        settings["depths"] = [min(depth, 2) for depth in stored["depths"]]
        settings.pop("layer_types", None)
    elif stored.get("out_indices") and "num_hidden_layers" in stored:
        count = len(stored["out_indices"])
        settings |= {"num_hidden_layers": max(count, 2), "out_indices": list(range(1, count + 1)), "out_features": None}
    if "mrope_section" in (rope := stored.get("rope_parameters") or {}) and is_narrow:
        pairs = int(SMALL["head_dim"] * rope.get("partial_rotary_factor", 1)) // 2
        settings["rope_parameters"] = rope | {"mrope_section": [pairs - pairs // 3 * 2, pairs // 3, pairs // 3]}
    for name, part in vars(default).items():
        if isinstance(part, PreTrainedConfig):
            settings[name] = {"model_type": part.model_type} | _changed(part) | _settings(part, is_narrow, numbers)
    return _merged(_merged(settings, ALSO.get(default.model_type, {})), SETTINGS.get(default.model_type, {}))


def _changed(part):
    """What a model's config has set in that of its part."""
    try:
        usual = type(part)().to_dict()
    except Exception:
        usual = {}
    return {name: value for name, value in part.to_dict().items() if value != usual.get(name) and name[0] != "_"}


def _merged(settings, changes):
    """A change that names a model type replaces the whole part."""
    parts = {name for name, change in changes.items() if isinstance(change, dict) and "model_type" not in change}
    both = {name for name in parts if isinstance(settings.get(name), dict)}
    return settings | copy.deepcopy(changes) | {name: _merged(settings[name], changes[name]) for name in both}


def tiny_config(model_type, is_narrow):
    """A narrow one is quick. One that keeps its widths is more often valid."""
    try:
        default = AutoConfig.for_model(model_type)
    except Exception:  # it has no default for its parts, or takes one from timm
        return AutoConfig.for_model(model_type, **copy.deepcopy(SETTINGS.get(model_type, {})))
    return AutoConfig.for_model(model_type, **_settings(default, is_narrow, {}))
