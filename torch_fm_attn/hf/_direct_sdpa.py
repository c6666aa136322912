"""Layers, such as SAM's image encoder's, that bypass the attention interface and have a class that calls stock SDPA."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from .._compat.hf import attention_of, attention_tables, is_collecting_attention_weights
from .._sdpa.drop_in import scaled_dot_product_attention


class _DropIn(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        is_stock = function == functional.scaled_dot_product_attention  # under Dynamo, `is` would miss it
        return (scaled_dot_product_attention if is_stock else function)(*arguments, **(keywords or {}))


def _forward(name: str, config: Any, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
    if attention_of(config) != name:
        return forward(*arguments, **keywords)
    if is_collecting_attention_weights():
        raise ValueError(f'{name} does not support output_attentions: load the model with attn_implementation="eager"')
    with _DropIn():
        return forward(*arguments, **keywords)


def sdpa_class_of(layer: nn.Module) -> type | None:
    for table in attention_tables(type(layer)):
        eager, sdpa = table["eager"], table.get("sdpa", table["eager"])
        # One class for both would test the attention's name. A hook on `forward` would keep the eager class's.
        if sdpa is not eager and (type(layer) is sdpa or (type(layer) is eager and "forward" not in vars(layer))):
            return sdpa
    return None


def _is_rerouted(layer: nn.Module) -> bool:
    return getattr(vars(layer).get("forward"), "func", None) is _forward


def reroute(layer: nn.Module, config: Any, name: str) -> None:
    """The layer's SDPA calls come here for as long as `config` names this attention."""
    if not _is_rerouted(layer):
        layer.__class__ = sdpa_class_of(layer) or type(layer)
        layer.forward = functools.partial(_forward, name, config, layer.forward)


def restore(layer: nn.Module, attention: str) -> None:
    """Undoes `reroute`. The layer gets the class that its model would build for that attention."""
    if not _is_rerouted(layer):
        return
    forward = vars(layer).pop("forward").args[-1]
    if getattr(forward, "__func__", None) is not type(layer).forward:  # someone's hook, which calls this class
        layer.forward = forward
        return
    for table in attention_tables(type(layer)):
        if table.get("sdpa") is type(layer):
            layer.__class__ = table.get(attention, type(layer))
