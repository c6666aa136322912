"""What particular models need in their configs and inputs, beyond what their names and signatures show."""

import torch

# Their eager attention is at fault on our inputs, so their default attention, SDPA, is the reference.
AGAINST_SDPA = {
    # They give BERT a bool mask, which eager attention adds to the scores as 0 or 1.
    *("grounding-dino", "mm-grounding-dino"),
    # Once its window moves, its mask shows padded tokens, whose states mean nothing.
    "unlimited_ocr",
}


def _for_each(model_types, value):
    return dict.fromkeys(model_types.split(), value)


def _mrope(*sections):
    return {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}}


_SMALL = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_BERT = _SMALL | {"model_type": "bert", "vocab_size": 64}
_GPT2 = {"model_type": "gpt2", "n_embd": 64, "n_layer": 2, "n_head": 4, "vocab_size": 64, "add_cross_attention": True}
_RESNET = {"model_type": "resnet", "hidden_sizes": [16] * 4, "depths": [1] * 4, "out_indices": [2, 3, 4]}
_SHARED_KV = {
    "num_hidden_layers": 4,
    "num_kv_shared_layers": 2,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
}
_EXPERTS = {"num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 16}
_SAM_ENCODER = {"global_attn_indexes": [1], "window_size": 3}
_TWO_INDEXERS = {"indexer_types": ["full", "shared"], "mlp_layer_types": ["dense", "sparse"]}

# By the model type of a config, which may be a part of another.
SETTINGS = {
    **_for_each("autoformer informer time_series_transformer", {"prediction_length": 4, "lags_sequence": [1]}),
    **_for_each("blip-2 instructblip", {"image_token_index": 40}),
    **_for_each("detr conditional_detr deformable_detr dab-detr table-transformer", {"backbone_config": _RESNET}),
    **_for_each("gemma3 shieldgemma2 t5gemma2_encoder", {"mm_tokens_per_image": 4}),
    **_for_each("glm_image_text paddleocr_vl_text qwen3_omni_moe_text", _mrope(4, 2, 2)),
    **_for_each("hy_v4 hy_v4_text", _TWO_INDEXERS),
    **_for_each("internvl_vision qianfan_ocr_vision", {"image_size": [56, 56]}),
    **_for_each("llava_next llava_next_video llava_onevision", {"image_grid_pinpoints": [[56, 56]]}),
    **_for_each("mimi mimi_decoder", {"upsample_groups": 64, "num_filters": 8, "codebook_size": 64}),
    **_for_each("minicpm_ocr minicpmv4_6 minicpmv4_7", {"image_token_id": 40, "insert_layer_id": 0}),
    **_for_each("molmo2_adapter molmo3_adapter", {"vision_feature_layer": [1, 0]}),
    **_for_each("musicgen_decoder musicgen_melody_decoder", {"num_codebooks": 1}),
    **_for_each("qwen2_5_omni_thinker qwen3_omni_moe_thinker", {"vision_start_token_id": 41}),
    **_for_each("qwen2_5_vl_vision qwen2_5_omni_vision_encoder", {"fullatt_block_indexes": [1], "window_size": 28}),
    **_for_each("qwen2_vl_text qwen2_5_vl_text qwen2_5_omni_text glm4v_text glm_ocr_text", _mrope(4, 2, 2)),
    **_for_each("sam_vision_model sam_hq_vision_model", _SAM_ENCODER),
    **_for_each("voxtral qwen2_audio", {"audio_token_id": 40}),
    "align": {"projection_dim": 80},
    "align_vision_model": {"width_coefficient": 0.25, "depth_coefficient": 0.25, "hidden_dim": 320},
    "chameleon": {"vocabulary_map": {"<image>": 40}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"hidden_size": 64}},
    "deepseek_ocr2_sam_vision_model": _SAM_ENCODER | {"downsample_channels": [32, 64], "image_size": 1024},
    "deepseek_ocr2_text": {"num_experts_per_tok": 2, "mlp_layer_types": ["dense", "sparse"]},
    "depth_pro": {"patch_size": 56, "intermediate_hook_ids": [1, 0], "scaled_images_feature_dims": [32] * 3}
    | {"intermediate_feature_dims": [32, 32], "fusion_hidden_size": 32, "merge_padding_value": 0},
    "diffusion_gemma": {"canvas_length": 9},
    "diffusion_gemma_text": _EXPERTS,
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 1, "n_output_layers": 1, "num_hidden_layers": 3}
    | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]},
    "dots3_note_text": {"swa_kv_lora_rank": 16},
    "emu3": {"vocabulary_map": {"<image>": 40, "<|extra_200|>": 41}},
    "emu3_vqgan": {"base_channels": 32, "channel_multiplier": [1] * 4, "codebook_size": 64, "hidden_size": 32},
    "encoder-decoder": {"encoder": _BERT, "decoder": _BERT | {"is_decoder": True, "add_cross_attention": True}},
    "ernie4_5_vl_moe_text": _mrope(3, 3, 2) | {"moe_intermediate_size": [16, 16]},
    "evolla": {"use_cache": True},  # given a cache that it is not to use, it goes wrong with any attention
    "gemma3n_text": {"intermediate_size": 32, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4": {
        "vision_config": _SMALL | {"model_type": "gemma4_vision", "num_key_value_heads": 4, "head_dim": 16},
        "audio_config": _SMALL | {"model_type": "gemma4_audio", "output_proj_dims": 64},
    },
    "gemma4_assistant": {
        "backbone_hidden_size": 64,
        "text_config": _SMALL
        | {"model_type": "gemma4_text", "vocab_size": 64, "num_key_value_heads": 2, "sliding_window": 6}
        | {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
    },
    "gemma4_text": _SHARED_KV,
    "gemma4_unified_assistant": {"backbone_hidden_size": 64},
    "glm4v_moe_text": _mrope(2, 1, 1),
    "glm5_next_text": {"index_kpool": 2, "qk_rope_head_dim": 0},
    "hunyuan_vl_text": _mrope(2, 2, 2, 2),
    "hy_v4_vl_text": _TWO_INDEXERS | _mrope(2, 1, 1),
    "instructblipvideo": {"video_token_index": 40},
    "janus_vqgan": {"base_channels": 32, "channel_multiplier": [1, 1], "num_embeddings": 64},
    "kolibri1_1": {"kv_source_layers": [0, 1], "index_layers": [1], "index_num_heads": 1, "mlp_only_layers": [0]},
    "kosmos-2": {"latent_query_num": 4},
    "kosmos-2.5": {"latent_query_num": 4},
    "kosmos_2_5_vision_model": {"patch_embed_hidden_size": 768},
    "kosmos_2_text_model": {"layers": 2, "attention_heads": 4},
    "llama4_vision_model": {"intermediate_size": 256, "vision_output_dim": 64},
    "longcat_flash": {"head_dim": 8, "qk_head_dim": 24, "zero_expert_num": 2},
    "mistral_large4_text": _TWO_INDEXERS | {"kv_source_layers": [0, 1]},
    "mllama_text_model": {"cross_attention_layers": [1], "num_hidden_layers": 3},
    "mllama_vision_model": {"intermediate_layers_indices": [0], "vision_output_dim": 128},
    "moonshine_streaming": {"num_key_value_heads": 4},
    "muse_glimmer": {"out_hidden_size": 256},
    "nemotron_h": {"n_groups": 1, "mamba_num_heads": 8},
    "patchtsmixer": {"self_attn": True},
    "qwen4_exp_text": {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16}
    | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "recurrent_gemma": {"num_hidden_layers": 3, "lru_width": 64, "attention_window_size": 6},
    "sam2_hiera_det_model": {"hidden_size": 96, "image_size": [128, 128], "blocks_per_stage": [1, 2, 2, 1]}
    | {"global_attention_blocks": [4]},
    "sam2_prompt_encoder": {"image_size": 128},
    "sam2_vision_model": {"backbone_feature_sizes": [[32, 32], [16, 16], [8, 8]]},
    "sam3_lite_text_text_model": {"num_hidden_layers": 4},
    "sam3_vision_model": {"backbone_feature_sizes": [[16, 16], [8, 8], [4, 4]]},
    "speech-encoder-decoder": {"encoder": _SMALL | {"model_type": "wav2vec2"}, "decoder": _GPT2},
    "step3p5": {"sliding_window": 6},
    "vipllava": {"vision_feature_layers": [-2, -1]},
    "vision-encoder-decoder": {"encoder": _SMALL | {"model_type": "vit", "image_size": 48}, "decoder": _GPT2},
    "vitpose_backbone": {"part_features": 16, "image_size": [64, 64]},
    "voxtral_encoder": {"intermediate_size": 256},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 3, "layers_block_type": ["linear_attention", "hybrid", "hybrid"]}
    | {"attention_head_dim": 32, "attention_hidden_size": 128},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"], "attention_head_dim": 32, "kv_channels": 16}
    | {"attention_hidden_size": 128},
}


def _ones(*shape):
    return torch.ones(shape, dtype=torch.long)


def _series(config):
    past = config.context_length + 1
    times = {"past_time_features": torch.zeros(2, past, 0), "future_time_features": torch.zeros(2, 4, 0)}
    values = {"past_values": torch.randn(2, past), "future_values": torch.randn(2, 4)}
    return times | values | {"past_observed_mask": torch.ones(2, past)}


def _patches_with_places(size):
    return torch.cat([torch.randint(1, 4, (2, 12, 2)), torch.randn(2, 12, size)], dim=2)


def _image_places(config):
    return {"image_embeds_position_mask": (torch.arange(11) < config.latent_query_num).long().expand(2, -1)}


def _draft(config):
    layers = config.text_config.per_layer_config
    shared = {
        kind: tuple(torch.randn(2, 2, layer.num_key_value_heads, 9, layer.head_dim))
        for kind, layer in zip(config.text_config.layer_types, layers, strict=True)
    }
    return {"input_ids": None, "inputs_embeds": torch.randn(2, 1, 128), "shared_kv_states": shared}


def _protein(config):
    return {"protein_input_ids": torch.randint(3, 30, (2, 7)), "protein_attention_mask": _ones(2, 7)}


# Each takes the model's config. It gives inputs that are added to the guessed ones, or replace them.
INPUTS = {
    **_for_each("autoformer informer time_series_transformer", _series),
    **_for_each("gemma4_assistant gemma4_unified_assistant", _draft),
    **_for_each("instructblip instructblipvideo", lambda _: {"qformer_input_ids": torch.randint(3, 30, (2, 5))}),
    **_for_each("patchtst patchtsmixer", lambda config: {"past_values": torch.randn(2, config.context_length, 1)}),
    **_for_each("sam sam_hq sam2 sam3_tracker", lambda _: {"input_points": torch.rand(2, 1, 2, 2) * 50}),
    **_for_each(
        "timesfm timesfm2_5",
        lambda _: {"past_values": torch.randn(2, 128), "past_values_padding": _ones(2, 128) - 1, "freq": _ones(2, 1)},
    ),
    **_for_each(
        "video_llama_3 video_llama_3_vision", lambda _: dict.fromkeys(["image_merge_sizes", "merge_sizes"], _ones(2))
    ),
    "blip_2_qformer": lambda config: {
        "query_embeds": torch.randn(2, 5, config.hidden_size),
        "encoder_hidden_states": torch.randn(2, 7, config.encoder_hidden_size),
    },
    "clap": lambda _: {"input_features": torch.randn(2, 1, 100, 64)},
    "deepseek_ocr2": lambda _: {"pixel_values": torch.randn(2, 3, 1024, 1024)},
    "deepseek_vl_hybrid": lambda _: {"high_res_pixel_values": torch.randn(2, 3, 64, 64)},
    "evolla": _protein,
    "idefics": lambda _: {"image_attention_mask": (torch.arange(11) > 2).long().view(1, 11, 1).expand(2, -1, -1)},
    "kosmos-2": _image_places,
    "kosmos-2.5": lambda config: _image_places(config) | {"flattened_patches": _patches_with_places(768)},
    "mllama": lambda _: {
        "pixel_values": torch.randn(2, 1, 4, 3, 56, 56),
        "aspect_ratio_ids": _ones(2, 1),
        "aspect_ratio_mask": torch.tensor([[[1, 1, 0, 0]]] * 2),
    },
    "mllama_text_model": lambda config: {"cross_attention_states": torch.randn(2, 17, config.hidden_size)},
    "oneformer": lambda _: {"task_inputs": torch.randint(3, 30, (2, 77))},
    "pix2struct": lambda config: {
        "flattened_patches": _patches_with_places(config.vision_config.patch_embed_hidden_size)
    },
    "udop": lambda _: {"bbox": torch.rand(2, 11, 4).sort().values},
}
