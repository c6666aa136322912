"""transformers models at a tiny size with random weights, and the logits that they give."""

import contextlib

import torch
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 64
WINDOW = 6

# Each is set where a config has it. Weights are large, so that a wrong attention shows in the logits.
SMALL = {
    **dict.fromkeys(["vocab_size", "vocab_size_per_layer_input"], VOCABULARY),
    **dict.fromkeys(["hidden_size", "d_model", "n_embd", "embedding_size", "word_embed_proj_dim"], 64),
    **dict.fromkeys(["intermediate_size", "ffn_dim", "d_ff", "decoder_ffn_dim", "encoder_ffn_dim"], 32),
    **dict.fromkeys(["moe_intermediate_size", "shared_expert_intermediate_size", "expert_ffn_hidden_size"], 16),
    **dict.fromkeys(["intermediate_size_mlp", "ffn_hidden_size", "hidden_size_per_layer_input"], 32),
    **dict.fromkeys(["num_hidden_layers", "num_layers", "num_decoder_layers", "decoder_layers", "encoder_layers"], 2),
    **dict.fromkeys(["num_attention_heads", "decoder_attention_heads", "encoder_attention_heads"], 4),
    **dict.fromkeys(["num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"], 4),
    **dict.fromkeys(["num_experts_per_tok", "num_key_value_heads", "moe_topk", "moe_k"], 2),
    **dict.fromkeys(["n_group", "topk_group", "first_k_dense_replace"], 1),
    **dict.fromkeys(["head_dim", "d_kv", "q_lora_rank", "kv_lora_rank", "v_head_dim", "qk_nope_head_dim"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim", "qk_rope_head_dim", "rotary_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads"], 2),
    "sliding_window": WINDOW,
    "attention_chunk_size": WINDOW,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
}

# What some architectures need besides, to be valid or to keep an attention layer.
ALSO = {
    "bamba": {"attn_layer_indices": [1]},
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "granitemoehybrid": {"layer_types": ["linear_attention", "full_attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "num_hidden_layers": 4,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}
_KEPT_IF_NONE = {"attention_chunk_size", "q_lora_rank", "sliding_window"}


def small_settings(default):
    """What shrinks a default config. The layers that remain are one of each kind."""
    stored = default.to_dict()
    names = {default.attribute_map.get(name, name): name for name in SMALL}
    settings = {
        stored_name: SMALL[name]
        for stored_name, name in names.items()
        if stored_name in stored and not (name in _KEPT_IF_NONE and stored[stored_name] is None)
    }
    if "kv_lora_rank" in settings:  # latent attention has a key head for each query head
        settings |= {"num_key_value_heads": 4}
        settings.pop("head_dim", None)
    if kinds := list(dict.fromkeys(stored.get("layer_types") or [])):
        layers = (kinds * 2)[: max(len(kinds), 2)]
        settings |= {"layer_types": layers, "num_hidden_layers": len(layers)}
    return settings | {name: True for name in ("is_decoder",) if name in stored and not default.is_encoder_decoder}


def tiny_config(model_type, **changes):
    default = AutoConfig.for_model(model_type)
    parts = {name: getattr(default, name) for name in default.sub_configs}
    settings = {name: {"model_type": part.model_type} | small_settings(part) for name, part in parts.items() if part}
    return AutoConfig.for_model(model_type, **small_settings(default) | settings | ALSO.get(model_type, {}) | changes)


def tiny_model(model_type, attention="eager", factory=AutoModelForCausalLM, **changes):
    torch.manual_seed(0)
    model = factory.from_config(tiny_config(model_type, **changes), attn_implementation=attention, dtype=torch.float32)
    with contextlib.suppress(AttributeError):
        model.generation_config.eos_token_id = None
    return model.eval()


def left_padded(tokens):
    """Two prompts, the first of them four tokens shorter."""
    mask = torch.ones(2, tokens, dtype=torch.long)
    mask[0, :4] = 0
    return {"input_ids": torch.randint(2, VOCABULARY, (2, tokens)) * mask, "attention_mask": mask}


def generated_logits(model, inputs, steps, **options):
    """Logits are compared, since a wrong attention can still pick the same tokens."""
    options = {"do_sample": False, "disable_compile": True, "max_new_tokens": steps} | options
    inputs = {name: tensor.to(model.device) for name, tensor in inputs.items()}
    return torch.stack(
        model.generate(**inputs, output_logits=True, return_dict_in_generate=True, **options).logits
    ).cpu()
