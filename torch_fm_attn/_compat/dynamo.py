"""Dynamo's private names, for a score or mask function. Import it only while Dynamo traces. Tried with 2.11 to 2.16."""

from typing import Any

from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._dynamo.variables import TensorVariable

# Within a checkpoint, Dynamo otherwise refuses even to enter and leave a mode.
call_with_side_effects = _disable_side_effect_safety_checks_for_current_subtracer


def _abs_as_a_method(tensor: Any, translator: Any) -> Any:
    return tensor.call_method(translator, "abs", [], {})


# From 2.13 on, Dynamo hides the built-in abs() from a TorchFunctionMode, which does see the method.
TensorVariable.nb_absolute_impl = _abs_as_a_method  # type: ignore[method-assign, assignment]
