"""The keywords that reach an attention function besides its options. Models hand on whatever they were called with."""

import re
from typing import Any

from torch import Tensor, nn
from transformers import GenerationConfig

from .._compat.hf import FOLDS_INDICES_INTO_MASK, is_collecting_attention_weights
from ._support import NAME

_HARMLESS = (
    # What the mask or the rotated queries and keys already hold.
    r"sliding_window|cache_position|position_embeddings|rope_deltas|\w*(position|token_type|input)_ids",
    # Packed sequences.
    r"cu_seq_lens_[qk]|max_(length|seqlen)_[qk]|seq_idx|\w*(cu_\w*seqlens|max_\w*seqlen)",
    # What a model returns, and its loss.
    r"return_\w+|output_(?!attentions$)\w+|(num_)?logits_to_keep|\w*labels?|num_items_in_batch|(start|end)_positions",
    # A cache, which the layer has already used.
    r"(use_|decoder_|encoder_|padding_)?cache|past_key_values?|cache_params|deterministic",
    # The inputs of a model's other parts.
    r"(pixel|image|video|audio|vision|visual|inputs?|feature|patch|encoder|mm|aspect_ratio)_\w+",
    r"\w*grid_t?hw|\w*second_per_grid\w*|spatial_shapes|interpolate_pos_encoding|decoder_attention_mask",
    r"(batch_)?num_\w*(image|video|frame|patch|crop|tile|soft_token)\w*|(original|reshaped_input|target)_sizes\w*",
    # What tokenizers and trainers put beside those.
    r"(special_tokens|assistant|completion|loss|padding)_masks?|offset_mapping|overflow_to_sample_mapping",
    r"length|seq_lengths",
    # The settings of `generate`, which some models give their encoders.
    *(vars(GenerationConfig()).keys() - {"output_attentions"}),
)
_IS_HARMLESS = re.compile("|".join(_HARMLESS))
_USUAL = ("position_ids", "use_cache", "cache_position", "sliding_window")  # these skip the slow match


def _is_off(given: object) -> bool:
    return given is None or (isinstance(given, (int, float)) and not given)


def require_harmless(module: nn.Module, keywords: dict[str, Any], mask: object) -> None:
    """Any other keyword might change the result."""
    if is_collecting_attention_weights():
        keywords = {"output_attentions": True}
    for name, given in keywords.items():
        if name in _USUAL or _is_off(given) or _IS_HARMLESS.fullmatch(name):
            continue
        if name == "indices" and FOLDS_INDICES_INTO_MASK and isinstance(mask, Tensor):
            continue  # the keys that sparse attention chose
        shown = f"={given!r}" if isinstance(given, (int, float, str)) else ""
        raise ValueError(
            f"{type(module).__name__} passes {name}{shown} to its attention, which {NAME} does not support: "
            'leave it out, or call model.set_attn_implementation("eager")'
        )
