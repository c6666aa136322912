"""PyTorch's private names. Tried with 2.11, 2.13 and 2.16."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _get_tracing_state, _len_torch_dispatch_stack
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

Function = TypeVar("Function", bound=Callable[..., Any])

_HAS_EXPORTING_FLAG = hasattr(torch.compiler, "_is_exporting_flag")

any_requires_grad = torch._C._any_requires_grad
below_autograd = torch._C._AutoDispatchBelowAutograd
is_autocast_on_outside_mps = torch._C._is_any_autocast_enabled
is_transformed = torch._C._are_functorch_transforms_active
leaves_of = torch.utils._pytree.tree_leaves
map_leaves = torch.utils._pytree.tree_map
unregister = torch.library.Library._destroy


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    """It is one native call, so no interrupt can fall between two of the tensors."""
    torch._foreach_copy_(targets, sources)
    _count_writes(targets)


def zero_all(targets: list[Tensor]) -> None:
    torch._foreach_zero_(targets)
    _count_writes(targets)


def _count_writes(targets: list[Tensor]) -> None:
    """Under a dispatch mode, the foreach ops leave the versions as they were."""
    if not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(targets)


def is_in_forward_mode() -> bool:
    return forward_ad._current_level >= 0


def _transforms() -> set[str]:
    return {interpreter.key().name for interpreter in torch._C._functorch.get_interpreter_stack() or ()}


def is_in_gradient_transform() -> bool:
    """Whether torch.func's grad, vjp or jacrev is around the call."""
    return "Grad" in _transforms()


def is_only_mapped() -> bool:
    """Whether vmap is around the call, and no other transform."""
    return _transforms() == {"Vmap"}


def is_jit_traced() -> bool:
    return not is_dynamo_compiling() and _get_tracing_state() is not None


def is_exporting() -> bool:
    """The Dynamo of torch 2.11 takes the public function to be True under `torch.compile` too."""
    return torch.compiler._is_exporting_flag if _HAS_EXPORTING_FLAG else torch.compiler.is_exporting()


def is_traced() -> bool:
    """Whether anything may record or transform the ops that are called on real tensors."""
    return bool(is_dynamo_compiling() or _len_torch_dispatch_stack() or _get_tracing_state() or is_transformed())


def argument_names(op: Any) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


def without_wrapper(op: Any) -> Any:
    """What calling the op calls. Dynamo cannot trace it."""
    return op._op


def is_view(tensor: Tensor) -> bool:
    return tensor._base is not None


def version_of(tensor: Tensor) -> int | None:
    """A count of the writes to the tensor, or None for one that keeps none."""
    try:
        return tensor._version
    except RuntimeError:  # it was made under inference mode
        return None


def count_tensors_sharing(tensor: Tensor) -> int:
    """How many tensors have its storage, itself included."""
    storage = tensor.untyped_storage()
    return torch._C._storage_Use_Count(storage._cdata) - 1  # `storage` holds it too


def example_of(symbolic: torch.SymInt | torch.SymFloat) -> Any:
    """The value that it is being traced with, or None if it depends on data. This adds no guard."""
    return symbolic.node.hint


def run_while_tracing(function: Function) -> Function:
    """Dynamo calls it once, and leaves it out of the graph. The public decorator would import all of Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


def break_graph(reason: str) -> None:
    torch._dynamo.graph_break(msg=reason)


def mark_static_address(tensor: Tensor) -> None:
    torch._dynamo.mark_static_address(tensor)


@functools.cache
def teach_inductor_storage_offsets() -> None:
    """Inductor 2.13 takes a symbolic storage offset for 0, so a write to `caches[1]` would land in `caches[0]`."""
    from torch._inductor.lowering import register_lowering
    from torch._inductor.virtualized import V

    @register_lowering(torch.ops.aten.sym_storage_offset.default, type_promotion_kind=None)
    def _(view: object) -> object:
        offset = V.graph.current_node.meta["val"]
        return offset.node.expr if isinstance(offset, torch.SymInt) else offset


class BufferModule(nn.Module):
    """A module with direct access to its buffers, and a say in how `to` and its kin convert them."""

    _convert_buffers: Callable[..., None]  # given what would convert each, and whether that drops the contents
    _on_assigning_load: Callable[..., None]  # `load_state_dict(assign=True)` passes over non-persistent buffers

    def _buffer_table(self) -> dict[str, Any]:
        """The module's own table. Finding a buffer as an attribute takes a microsecond."""
        return self._buffers

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        self._convert_buffers(fn, getattr(fn, "__qualname__", "").startswith("Module.to_empty."))
        done = {id(buffer) for buffer in self._buffers.values()}
        return super()._apply(lambda tensor: tensor if id(tensor) in done else fn(tensor), recurse)

    def _load_from_state_dict(self, state: Any, prefix: str, metadata: dict[str, Any], *others: Any) -> None:
        super()._load_from_state_dict(state, prefix, metadata, *others)
        if metadata.get("assign_to_params_buffers"):
            self._on_assigning_load()
