"""A transformers cache whose attention layers append in place."""

from typing import Any

import transformers
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from .._compat.hf import attention_of
from .._dispatch.arguments import integer_in
from .._kv_cache.rows import checked_quantize
from ._growing_layer import GrowingLayer
from ._store_layers import RingLayer, StoreLayer, Unreadable
from ._support import NAME

# The first release's pickles name these.
_GrowingLayer, _StoreLayer, _RingLayer, _Private = GrowingLayer, StoreLayer, RingLayer, Unreadable


class Cache(transformers.Cache):
    """For `past_key_values=`. Attention layers append in place, and those with a sliding window are rings.

    Layers of other kinds, such as linear attention, keep their stock caches.

    Args:
        config: That of a decoder-only model which uses this package's attention.
        capacity: With None the cache grows as needed. With a number of tokens its buffers never move, and `generate`
            compiles the decode step as it does for a static cache.
        quantize: With "int8", keys and values are stored in 8 bits, which the kernels read directly. A model that
            computes with its cached keys or values itself is refused.
    """

    def __init__(self, config: Any, capacity: int | None = None, quantize: str | None = None) -> None:
        if config.is_encoder_decoder:
            raise ValueError(
                f"model type {config.model_type!r} has an encoder, but hf.Cache is for decoder-only models"
            )
        capacity = None if capacity is None else integer_in("capacity", capacity, 1)
        self._config = config.get_text_config(decoder=True)
        has_chunks = getattr(self._config, "attention_chunk_size", None) is not None  # their layers look like windows

        kind = self._config.model_type, capacity, checked_quantize(quantize)

        def replacement(stock: Any) -> Any:
            if type(stock) is DynamicSlidingWindowLayer and not has_chunks:
                return RingLayer(*kind, stock.sliding_window)
            if type(stock) is DynamicLayer:
                return GrowingLayer() if capacity is quantize is None else StoreLayer(*kind)
            if quantize and isinstance(stock, CacheLayerMixin):
                raise ValueError(
                    f"model type {kind[0]!r} keeps keys in a {type(stock).__name__}, which hf.Cache cannot quantize"
                )
            return stock

        super().__init__(layers=[replacement(layer) for layer in transformers.DynamicCache(config=config).layers])

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if (used := attention_of(self._config)) != NAME:
            raise ValueError(f"the model's attention is {used!r}, but hf.Cache needs {NAME!r}: call hf.enable(model)")
        sizes: tuple[int, int] = super().get_mask_sizes(query_length, layer_idx)
        return sizes
