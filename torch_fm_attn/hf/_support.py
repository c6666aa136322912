"""Which models may use this attention. Each is either right or refused by name."""

import functools
from typing import Any

from transformers import PreTrainedModel

NAME = "fm_attn"

# These decline SDPA only because it has no softcap or sinks. `python tests/architectures.py` checks each.
NEED_MORE_THAN_SDPA = {"flint", "gemma2", "gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash", "vaultgemma"}


def require_supported(model: Any) -> None:
    name = f"{type(model).__name__} (model type {model.config.model_type!r})"
    if not model._can_set_attn_implementation():
        raise ValueError(f"{name} computes attention itself, so it cannot use {NAME}")
    if not model._supports_sdpa and model.config.model_type not in NEED_MORE_THAN_SDPA:
        raise ValueError(f"{name} does not declare that a fused attention gives its results, so it cannot use {NAME}")


def check_models_as_they_load() -> None:
    """transformers accepts any registered name for any model, and has no hook for a check."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_checked(model: Any, *arguments: Any, **keywords: Any) -> str:
        chosen: str = choose(model, *arguments, **keywords)
        if chosen == NAME:
            require_supported(model)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_checked
