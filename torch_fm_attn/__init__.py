"""Flash attention for PyTorch on Apple GPUs. It also runs on NVIDIA GPUs and on the CPU."""

from . import _profile, _rules, flash_attn, ops, reference  # noqa: F401
from ._activate import activate, deactivate
from ._attention import attention
from ._cache import KVCache
from ._drop_in import scaled_dot_product_attention
from ._explain import Launch, Plan, explain
from ._merge import merge_attention
from ._paged import append_kv
from ._varlen import varlen_attention

__all__ = [
    "KVCache",
    "Launch",
    "Plan",
    "activate",
    "append_kv",
    "attention",
    "deactivate",
    "explain",
    "flash_attn",
    "merge_attention",
    "ops",
    "reference",
    "scaled_dot_product_attention",
    "varlen_attention",
]

_profile.load_saved()
