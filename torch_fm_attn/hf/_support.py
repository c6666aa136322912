"""Which models may use this attention. Each is either right or refused by name."""

from typing import Any

from .._compat.hf import supports_sdpa, uses_attention_interface

NAME = "fm_attn"

# These decline SDPA only because it has no softcap or sinks. `python tests/architectures.py` checks each.
NEED_MORE_THAN_SDPA = {"flint", "gemma2", "gpt_oss", "granite_swa", "granitemoe_swa", "mimo_v2_flash", "vaultgemma"}


def require_supported(model: Any) -> None:
    name = f"{type(model).__name__} (model type {model.config.model_type!r})"
    if not uses_attention_interface(model):
        raise ValueError(f"{name} computes attention itself, so it cannot use {NAME}")
    if not supports_sdpa(model) and model.config.model_type not in NEED_MORE_THAN_SDPA:
        raise ValueError(f"{name} does not declare that a fused attention gives its results, so it cannot use {NAME}")
