"""transformers' private names, and the insides of its mask functions. Tried with 5.17 and 5.27."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor
from transformers import PreTrainedModel
from transformers.masking_utils import causal_mask_function, sliding_window_causal_mask_function

_SLIDING: Any = sliding_window_causal_mask_function(1)


def attention_of(config: Any) -> str:
    name: str = config._attn_implementation
    return name


def uses_attention_interface(model: Any) -> bool:
    return bool(model._can_set_attn_implementation())


def supports_sdpa(model: Any) -> bool:
    return bool(model._supports_sdpa)


def on_choosing_attention(check: Callable[[Any, str], None]) -> None:
    """Has every model call `check(model, name)` as it loads. transformers has no hook for that."""
    choose = PreTrainedModel.get_correct_attn_implementation

    @functools.wraps(choose)
    def choose_checked(model: Any, *arguments: Any, **keywords: Any) -> str:
        chosen: str = choose(model, *arguments, **keywords)
        check(model, chosen)
        return chosen

    PreTrainedModel.get_correct_attn_implementation = choose_checked


def may_be_sliding(mask_function: Any) -> bool:
    """Masks with chunks, packing or image blocks share this code. Dynamo can see no further."""
    return bool(mask_function.__code__ is _SLIDING.__code__)


def is_sliding(mask_function: Any) -> bool:
    """Whether it is a causal sliding window and nothing else."""
    if not may_be_sliding(mask_function):
        return False
    parts, known_parts = mask_function.__closure__[0].cell_contents, _SLIDING.__closure__[0].cell_contents
    return len(parts) == 2 and parts[0].__code__ is known_parts[0].__code__ and parts[1] is causal_mask_function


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
