"""It has flash-attn's name, and runs no Triton."""

from . import rotary

__all__ = ["rotary"]
