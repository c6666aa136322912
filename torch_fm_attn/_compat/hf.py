"""transformers' private names, and the insides of its mask functions. Tried with 5.17 and 5.27."""

import functools
import inspect
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from transformers import PreTrainedConfig, PreTrainedModel, masking_utils
from transformers.generation.continuous_batching import ContinuousBatchingManager
from transformers.utils.output_capturing import _active_collector

_SLIDING: Any = masking_utils.sliding_window_causal_mask_function(1)
_BIDIRECTIONAL_SLIDING: Any = masking_utils.sliding_window_bidirectional_mask_function(1)

# Before it, a model with sparse attention left its `indices` for any attention but eager and SDPA to apply.
FOLDS_INDICES_INTO_MASK = hasattr(masking_utils, "build_attention_mask_from_topk")


def attention_of(config: Any) -> str:
    name: str = config._attn_implementation
    return name


def set_attention(model: nn.Module, name: str) -> None:
    """`set_attn_implementation` passes over a class with no source file, and the copies of a config that T5 makes."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig):
            config._attn_implementation = name


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def has_interface_in_source(model: Any) -> bool:
    """transformers' own guess, from the source file of the class, at whether it takes an attention function."""
    return bool(model._can_set_attn_implementation())


def is_collecting_attention_weights() -> bool:
    """Whether the running model was asked for `output_attentions`. Many do not tell their layers."""
    collected = _active_collector.global_var if is_dynamo_compiling() else _active_collector.get()
    return bool(collected) and any(name.endswith("attentions") for name in collected)


@functools.lru_cache(maxsize=1024)
def names_used_by(layer_class: type) -> frozenset[str]:
    """The globals and attributes in its `forward`, and in the methods and the functions beside it that this calls."""
    names: set[str] = set()
    pending, seen = [inspect.getattr_static(layer_class, "forward")], set()  # a TorchScript class raises on getattr
    while pending:
        function = inspect.unwrap(pending.pop())
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        seen.add(function)
        codes = [function.__code__]
        for code in codes:
            codes += [inner for inner in code.co_consts if isinstance(inner, types.CodeType)]
            names.update(code.co_names)
            for name in code.co_names:
                bases = layer_class.__mro__ if name != "forward" or "super" in code.co_names else ()
                pending += [vars(base)[name] for base in bases if name in vars(base) and base is not nn.Module]
                if getattr(beside := function.__globals__.get(name), "__module__", None) == function.__module__:
                    pending.append(beside)
    return frozenset(names)


def uses_attention_interface(layer_class: type) -> bool:
    return not names_used_by(layer_class).isdisjoint(("ALL_ATTENTION_FUNCTIONS", "get_interface"))


def attention_tables(defined: type) -> list[dict[str, type]]:
    """The tables beside a class or its bases from which older models pick a layer class by the attention's name."""
    return [table for base in defined.__mro__ for table in _attention_tables_in(base.__module__)]


@functools.cache
def _attention_tables_in(module_name: str) -> list[dict[str, type]]:
    members = getattr(sys.modules.get(module_name), "__dict__", {})
    return [table for name, table in members.items() if name.endswith("ATTENTION_CLASSES") and "eager" in table]


def _is_being_built_as_a_part(model: Any, name: str) -> bool:
    """A part has no link to its model, so only the call stack shows that one is building it."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "__init__":
            outer = frame.f_locals.get("self")
            is_model = isinstance(outer, PreTrainedModel) and outer is not model and "config" in vars(outer)
            if is_model and attention_of(outer.config) == name:  # type: ignore[union-attr]
                return True
    return False


def _calls_post_init(model_class: type) -> bool:
    codes = (getattr(inspect.unwrap(vars(base).get("__init__", id)), "__code__", None) for base in model_class.__mro__)
    return any(code and "post_init" in code.co_names for code in codes)


def _outermost_with(module: nn.Module, name: str) -> Iterator[nn.Module]:
    if isinstance(module, PreTrainedModel) and attention_of(module.config) == name:
        yield module
    else:
        for child in module.children():
            yield from _outermost_with(child, name)


def _finish_leaving(model: Any, name: str, wanted: str) -> None:
    """Switches the configs that `set_attention` reaches and `set_attn_implementation` passes over."""
    for module in model.modules():
        if isinstance(config := getattr(module, "config", None), PreTrainedConfig) and attention_of(config) == name:
            # A part that transformers cannot switch may have no code for any attention but eager.
            can_take = module is model or (wanted == "sdpa" and getattr(module, "_supports_sdpa", False))
            chosen = model._check_and_adjust_attn_implementation(wanted) if can_take else "eager"
            config._attn_implementation_internal = chosen


def on_choosing_attention(
    name: str, check: Callable[[Any, bool], None], check_class: Callable[[Any], None], adapt: Callable[[Any], None]
) -> None:
    """For a model that is loaded with this attention or switched to it. transformers has no hook for either.

    `check(model, every_part)` sees the whole model, with its layers built. `check_class(model)` stands in for it where
    nothing tells when they are. `adapt(model)` sees the model and each of its parts afterwards, and after any switch.
    """
    choose, finish = PreTrainedModel.get_correct_attn_implementation, PreTrainedModel.post_init
    switch = PreTrainedModel.set_attn_implementation

    @functools.wraps(choose)
    def choose_checked(model: Any, *arguments: Any, **keywords: Any) -> str:
        chosen: str = choose(model, *arguments, **keywords)
        if chosen == name and not any(True for _ in model.children()):  # it is about to build its layers
            if not (_calls_post_init(type(model)) or _is_being_built_as_a_part(model, name)):
                check_class(model)
            for table in attention_tables(type(model)):
                table.setdefault(name, table.get("sdpa", table["eager"]))
        return chosen

    @functools.wraps(finish)
    def finish_checked(model: Any) -> None:
        if attention_of(model.config) == name:
            if not _is_being_built_as_a_part(model, name):
                check(model, False)
            adapt(model)
        finish(model)

    @functools.wraps(switch)
    def switch_checked(model: Any, attn_implementation: Any, *arguments: Any, **keywords: Any) -> None:
        if attn_implementation == name:
            check(model, True)
            set_attention(model, name)
        elif isinstance(attn_implementation, dict):  # one for each part
            parts = [part for part in model.modules() if isinstance(part, PreTrainedModel)]
            before = [attention_of(part.config) for part in parts]
            switch(model, attn_implementation, *arguments, **keywords)
            try:
                for part in _outermost_with(model, name):
                    check(part, False)
            except ValueError:
                for part, attention in zip(parts, before, strict=True):
                    part.config._attn_implementation_internal = attention
                raise
        else:
            switch(model, attn_implementation, *arguments, **keywords)
            _finish_leaving(model, name, attn_implementation)
        adapt(model)

    PreTrainedModel.get_correct_attn_implementation = choose_checked
    PreTrainedModel.post_init, PreTrainedModel.set_attn_implementation = finish_checked, switch_checked


def keep_in_continuous_batching(name: str) -> None:
    """`generate_batch` would refuse this attention, or swap it for another. For ours it then builds no mask."""
    switch = ContinuousBatchingManager.switch_to_cb_friendly_attn

    @functools.wraps(switch)
    def switch_unless_ours(manager: Any, model: Any, *arguments: Any, **keywords: Any) -> None:
        if attention_of(model.config) != name:
            switch(manager, model, *arguments, **keywords)

    ContinuousBatchingManager.switch_to_cb_friendly_attn = switch_unless_ours


def may_be_sliding(mask_function: Any) -> bool:
    """Masks with chunks, packing or image blocks share this code. Dynamo can see no further."""
    return bool(getattr(mask_function, "__code__", None) is _SLIDING.__code__)


def _is_made_like(mask_function: Any, known: Any) -> bool:
    if not may_be_sliding(mask_function):
        return False
    parts, known_parts = mask_function.__closure__[0].cell_contents, known.__closure__[0].cell_contents
    is_window = len(parts) == 2 and getattr(parts[0], "__code__", None) is known_parts[0].__code__
    return is_window and parts[1] is known_parts[1]


def is_sliding(mask_function: Any) -> bool:
    """Whether it is a causal sliding window and nothing else."""
    return _is_made_like(mask_function, _SLIDING)


def is_bidirectional_sliding(mask_function: Any) -> bool:
    return _is_made_like(mask_function, _BIDIRECTIONAL_SLIDING)


def _captured_by(mask_function: Any, maker: str) -> dict[str, Any]:
    """A closure's variables, if the function of that name made it."""
    is_its = getattr(mask_function, "__qualname__", "").startswith(f"{maker}.<locals>.")
    return dict(inspect.getclosurevars(mask_function).nonlocals) if is_its else {}


def packing_in(mask_function: Any) -> tuple[Tensor, Any] | None:
    """For a mask that `position_ids` cut into sequences: each token's sequence, and the mask within a sequence."""
    parts = _captured_by(mask_function, "and_masks").get("mask_functions", ())
    labels = _captured_by(parts[1], "packed_sequence_mask_function") if len(parts) == 2 else {}
    if not labels:
        return None
    within = _captured_by(parts[0], "remap_positions_for_packed_sequence").get("mask_function", parts[0])
    return labels["packed_sequence_mask"], within
