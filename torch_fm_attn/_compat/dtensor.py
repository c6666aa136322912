"""DTensor's private names. Tried with torch 2.11 and 2.13. Importing this is slow, and some builds cannot."""

from typing import Any

from torch.distributed.tensor import DTensor
from torch.distributed.tensor._op_schema import OpSchema, OpSpec, OpStrategy, RuntimeSchemaInfo
from torch.distributed.tensor._ops.utils import expand_to_full_mesh_op_strategy

__all__ = ["OpSchema", "OpSpec", "OpStrategy", "expand_to_full_mesh_op_strategy", "register_strategy"]


def register_strategy(op: Any, strategy: Any) -> None:
    """The public `register_sharding` cannot refuse a combination, such as two mesh axes that together cut a group."""
    # DTensor caches its decisions. Were absent arguments left out of the key, a mask could pass for sinks of its shape.
    keyed_by_every_argument = RuntimeSchemaInfo(static_argnum=0)
    DTensor._op_dispatcher.sharding_propagator.register_op_strategy(op, strategy, keyed_by_every_argument)
