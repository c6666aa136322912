"""Flash attention for PyTorch on Apple GPUs. It also runs on NVIDIA GPUs and on the CPU."""

from . import _old_pickles, flash_attn, ops, reference, xformers
from ._dispatch.kv_view import KVView
from ._dispatch.prepared_mask import PreparedMask, prepare_mask
from ._dispatch.stats import Stats, stats
from ._extension import first_use as _first_use
from ._extension import profile as _profile
from ._flex.attention import flex_attention
from ._flex.block_mask import create_block_mask
from ._functional.append import append_kv
from ._functional.attention import attention, varlen_attention
from ._functional.explain import Launch, Plan, explain
from ._functional.merge import merge_attention
from ._kv_cache.cache import KVCache
from ._sdpa.activate import activate, deactivate
from ._sdpa.drop_in import scaled_dot_product_attention

__all__ = [
    "KVCache",
    "KVView",
    "Launch",
    "Plan",
    "PreparedMask",
    "Stats",
    "activate",
    "append_kv",
    "attention",
    "create_block_mask",
    "deactivate",
    "explain",
    "flash_attn",
    "flex_attention",
    "merge_attention",
    "ops",
    "prepare_mask",
    "reference",
    "scaled_dot_product_attention",
    "stats",
    "varlen_attention",
    "xformers",
]

_profile.load_saved()
_first_use.follow_environment()
_old_pickles.answer_for_old_modules({name: globals()[name] for name in __all__})
