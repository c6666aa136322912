"""Of flash-attn's ops, the rotary embedding alone."""

from . import triton

__all__ = ["triton"]
