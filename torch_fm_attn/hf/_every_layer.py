"""Changes every layer of a cache, or none. Layers that disagreed on a crop or a reorder would be silently wrong."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._compat.pytorch import leaves_of, version_of
from .._kv_cache.lengths import counter_of
from ._growing_layer import GrowingLayer
from ._ring_layer import RingLayer
from ._store_layers import StoreLayer


def _fingerprint(layer: Any) -> list[Any]:
    """It differs once the layer has changed. It holds no tensor, which would keep the old ones in memory."""
    if isinstance(layer, StoreLayer):
        state = [layer.store.keys, counter_of(layer.store)] if layer.is_initialized else []
    else:
        state = leaves_of(vars(layer))
    return [(id(part), version_of(part)) if isinstance(part, Tensor) else id(part) for part in state]


def _refusers_first(layer: Any) -> tuple[int, int]:
    """A stock layer may refuse anything, and the narrowest ring is the first to refuse a crop."""
    if isinstance(layer, RingLayer):
        return 1, layer.sliding_window
    return (2 if isinstance(layer, (GrowingLayer, StoreLayer)) else 0), 0


def change_every_layer(cache: Any, change: Callable[[Any], object]) -> None:
    """Once one layer has changed, an exception waits until the others have too.

    Undoing would take a second copy of the cache. `cache.layers_disagree` stays set if the others fail again.
    """
    layers = sorted(cache.layers, key=_refusers_first)
    for layer in layers:
        if isinstance(layer, StoreLayer):
            layer.write_back()  # now, so that only `change` can alter a fingerprint
    fingerprints, nth = [_fingerprint(layer) for layer in layers], 0
    try:
        for nth in range(len(layers)):
            change(layers[nth])
    except BaseException:
        has_changed = [_fingerprint(layer) != old for layer, old in zip(layers, fingerprints, strict=True)]
        if any(has_changed):
            disagreed, cache.layers_disagree = cache.layers_disagree, True
            for layer in layers[nth + has_changed[nth] :]:
                change(layer)
            cache.layers_disagree = disagreed
        raise
