"""Flash attention for PyTorch on Apple GPUs. It also runs on NVIDIA GPUs and on the CPU."""

from . import _rules, ops, reference  # noqa: F401
from ._attention import attention
from ._cache import KVCache
from ._explain import Launch, Plan, explain

__all__ = ["KVCache", "Launch", "Plan", "attention", "explain", "ops", "reference"]
