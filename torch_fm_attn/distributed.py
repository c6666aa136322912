"""Importing this module registers the sharding rules that let attention take DTensors.

The public functions do so when they first meet a DTensor. Code that calls `torch.ops.fm_attn` itself, as an exported
program does, must import it.
"""

from ._dispatch.sharding import in_declared_order, sharded_backward

__all__ = ["in_declared_order", "sharded_backward"]
