"""Of flash-attn's layers, the rotary embedding alone."""

from . import rotary

__all__ = ["rotary"]
