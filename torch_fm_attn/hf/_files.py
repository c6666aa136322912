"""Turns the layers of `hf.Cache` into those of a saved file, and back."""

from typing import Any

import torch

from .._kv_cache.cache import KVCache
from .._kv_cache.files import FilePath, SavedLayer, restored, saved_layer
from ._growing_layer import GrowingLayer
from ._ring_layer import RingLayer
from ._store_layers import StoreLayer

# The fields of a config that decide the shapes of its cached rows.
_SIZES = (
    "hidden_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "v_head_dim",
    "kv_lora_rank",
    "qk_rope_head_dim",
)


def shape_of(config: Any, layers: list[Any]) -> dict[str, Any]:
    windows = [getattr(layer, "sliding_window", None) for layer in layers]
    fields = config.to_dict()
    sizes = {name: fields.get(config.attribute_map.get(name, name)) for name in _SIZES}
    if isinstance(heads := sizes["num_attention_heads"], int):  # a config may leave these two to be implied
        sizes["num_key_value_heads"] = sizes["num_key_value_heads"] or heads
        sizes["head_dim"] = sizes["head_dim"] or (sizes["hidden_size"] or 0) // heads
    return {"num_layers": len(layers), **sizes, "sliding_windows": windows}


def require_storable(layers: list[Any]) -> None:
    for index, layer in enumerate(layers):
        if not isinstance(layer, (GrowingLayer, StoreLayer)):
            raise ValueError(f"layer {index} is a {type(layer).__name__}, which a saved hf.Cache cannot hold")


def saved(layer: GrowingLayer | StoreLayer) -> SavedLayer | None:
    store = layer.current_store()
    return None if store is None else saved_layer(store)


def restore(
    layer: GrowingLayer | StoreLayer, contents: SavedLayer, device: Any, dtype: torch.dtype | None, path: FilePath
) -> None:
    capacity = ... if isinstance(layer, RingLayer) else getattr(layer, "capacity", None)
    store = restored(KVCache, contents, device, capacity).to(dtype=dtype)
    kind = getattr(layer, "sliding_window", None), getattr(layer, "quantize", None)
    if len(set(contents.settings["lengths"])) > 1 or (store.sliding_window, store.quantize) != kind:
        raise ValueError(f"{path} has a layer that does not fit its own description, or whose rows differ in length")
    layer.adopt(store)
