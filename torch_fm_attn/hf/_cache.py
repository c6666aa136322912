"""A transformers cache whose attention layers append in place."""

import copy
from collections.abc import Iterator
from types import EllipsisType, SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from .._compat.hf import attention_of
from .._dispatch.arguments import flag, integer_in
from .._kv_cache import files
from .._kv_cache.lengths import length_for_a_step
from .._kv_cache.rows import Quantize, checked_quantize
from . import _files
from ._every_layer import change_every_layer
from ._growing_layer import GrowingLayer
from ._ring_layer import RingLayer, prepare_rings
from ._store_layers import StoreLayer
from ._support import LAYERS_DIFFER, NAME

# The first release's pickles name these.
_GrowingLayer, _StoreLayer, _RingLayer, _Private = GrowingLayer, StoreLayer, RingLayer, SimpleNamespace

# A stock layer that was copied under inference mode could not be written outside it.
_deep_copy = torch.inference_mode(False)(copy.deepcopy)


def _length_of(layer: GrowingLayer | StoreLayer) -> int | None:
    if isinstance(layer, GrowingLayer):
        return int(layer.get_seq_length())
    return length_for_a_step(layer.store) if layer.is_initialized else 0


class Cache(transformers.Cache):
    """For `past_key_values=`. Attention layers append in place, and those with a sliding window are rings.

    Layers of other kinds, such as linear attention, keep their stock caches.

    Args:
        config: That of a decoder-only model which uses this package's attention.
        capacity: With None the cache grows as needed. With a number of tokens no step moves the buffers, and
            `generate` compiles the decode step as it does for a static cache.
        quantize: As in `KVCache`: "int8", "int4", or a pair for the keys and the values. A model that computes with
            its cached keys or values itself is refused.
        offloading, offload_only_non_sliding: As in `DynamicCache`, whose offloading needs CUDA.
    """

    layers_disagree = False  # a change has reached only some of the layers
    _reached: int | None = None  # the last layer that this eager forward updated: -1 before any, None outside one
    _reached_before = 0  # the same for the forward before it

    def __init__(
        self,
        config: Any,
        capacity: int | None = None,
        quantize: Quantize = None,
        *,
        offloading: bool = False,
        offload_only_non_sliding: bool = False,
    ) -> None:
        if isinstance(config, torch.nn.Module):
            raise TypeError(f"config is a {type(config).__name__}, but it must be a config: pass model.config")
        if config.is_encoder_decoder:
            raise ValueError(
                f"model type {config.model_type!r} has an encoder, but hf.Cache is for decoder-only models"
            )
        capacity = None if capacity is None else integer_in("capacity", capacity, 1)
        self._config = config.get_text_config(decoder=True)
        has_chunks = getattr(self._config, "attention_chunk_size", None) is not None  # their layers look like windows

        quantize = checked_quantize(quantize)
        kind = self._config.model_type, capacity, quantize

        def replacement(index: int, stock: Any) -> Any:
            if index in (getattr(self._config, "cross_attention_layers", None) or ()):
                return stock  # no mask would hide its free slots
            if type(stock) is DynamicSlidingWindowLayer and not has_chunks:
                return RingLayer(*kind, stock.sliding_window)
            if type(stock) is DynamicLayer:
                return GrowingLayer() if capacity is quantize is None else StoreLayer(*kind)
            if quantize and isinstance(stock, CacheLayerMixin):
                raise ValueError(
                    f"model type {kind[0]!r} keeps keys in a {type(stock).__name__}, which hf.Cache cannot quantize"
                )
            return stock

        stock_layers = transformers.DynamicCache(config=config).layers
        super().__init__(
            layers=[replacement(index, layer) for index, layer in enumerate(stock_layers)],
            offloading=flag("offloading", offloading),
            offload_only_non_sliding=flag("offload_only_non_sliding", offload_only_non_sliding),
        )

    def save(self, path: files.FilePath) -> None:
        """Writes the live tokens as a safetensors file. A failed write leaves any earlier file whole."""
        _files.require_storable(self.layers)
        self._require_agreement()
        stores = [layer for layer in self.layers if isinstance(layer, StoreLayer)]
        kind = {name: getattr(stores[0], name) if stores else None for name in ("capacity", "quantize")}
        model = {"shape": _files.shape_of(self._config, self.layers), **kind}
        files.write(path, [_files.saved(layer) for layer in self.layers], model)

    @classmethod
    def load(
        cls,
        path: files.FilePath,
        config: Any,
        *,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        capacity: int | EllipsisType | None = ...,
    ) -> "Cache":
        """Reads what `save` wrote, onto `device` or else the default one. The other two default to the saved ones."""
        layers, model = files.read(path)
        if model is None:
            raise ValueError(f"{path} holds one layer's cache: load it with KVCache.load")
        cache = cls(config, model["capacity"] if capacity is ... else capacity, model["quantize"])
        for name, size in _files.shape_of(cache._config, cache.layers).items():
            if (saved := model["shape"].get(name)) != size:
                raise ValueError(f"{path} is for a model with {name}={saved}, but this one has {size}")
        _files.require_storable(cache.layers)
        for layer, contents in zip(cache.layers, layers, strict=True):
            if contents is not None:
                _files.restore(layer, contents, device, dtype, path)
        return cache

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if (used := attention_of(self._config)) != NAME:
            raise ValueError(f"the model's attention is {used!r}, but hf.Cache needs {NAME!r}: call hf.enable(model)")
        self._require_agreement()
        layer = self.layers[layer_idx] if layer_idx < len(self.layers) else None
        if isinstance(layer, RingLayer):
            prepare_rings(self.layers, layer.sliding_window, query_length)
        if not torch.compiler.is_compiling() and self._reached != -1:  # a forward starts by making its masks
            self._reached_before, self._reached = self._reached or 0, -1
        sizes: tuple[int, int] = super().get_mask_sizes(query_length, layer_idx)
        return sizes

    def _require_agreement(self) -> None:
        if self.layers_disagree:
            raise ValueError("a crop or reorder of the cache failed after it had changed some layers: reset() it")

    def update(self, key_states: Tensor, value_states: Tensor, layer_idx: int, *others: Any, **options: Any) -> Any:
        if torch.compiler.is_compiling() or not isinstance(self.layers[layer_idx], (GrowingLayer, StoreLayer)):
            return super().update(key_states, value_states, layer_idx, *others, **options)
        # A forward updates its layers in order. Other callers may fill them in any way.
        is_in_forward = self._reached is not None and self._reached < layer_idx
        if is_in_forward and layer_idx > self._reached_before:
            self._require_in_step(layer_idx, key_states.shape[2])
        result = super().update(key_states, value_states, layer_idx, *others, **options)
        self._reached = layer_idx if is_in_forward else None
        return result

    def _require_in_step(self, index: int, new_tokens: int) -> None:
        """For a layer that the forward before did not reach. Any other may be short because a caller dropped tokens."""
        if (last := self._reached) is None or last < 0:
            return
        length, expected = _length_of(self.layers[index]), _length_of(self.layers[last])
        if length is not None and expected is not None and length + new_tokens < expected:
            raise ValueError(
                f"layer {index} of hf.Cache has {length} tokens and layer {last} had {expected - new_tokens}: "
                f"{LAYERS_DIFFER}"
            )

    @property
    def max_cache_len(self) -> int:
        """peft asks this of every cache but a `DynamicCache`."""
        return max((getattr(layer, "capacity", None) or -1 for layer in self.layers), default=-1)

    def __iter__(self) -> Iterator[tuple[Any, Any, Tensor | None]]:
        """Each layer's keys, values and any sliding window, as `DynamicCache` gives and takes them."""
        for layer in self.layers:
            window = getattr(layer, "sliding_window", None)
            yield layer.keys, layer.values, None if window is None else torch.tensor(window)

    def __copy__(self) -> "Cache":
        """Layers are written in place, so a copy shares none. Those that concatenate keep their gradients."""
        concatenating = GrowingLayer, DynamicLayer, DynamicSlidingWindowLayer
        shallow = {id(layer): copy.copy(layer) for layer in self.layers if type(layer) in concatenating}
        return self._with(layers=_deep_copy(self.layers, shallow))

    def __deepcopy__(self, memo: dict[int, Any]) -> "Cache":
        twin = memo[id(self)] = self._with()
        twin.__dict__.update(_deep_copy(self.__dict__, memo))
        return twin

    def _with(self, **attributes: Any) -> "Cache":
        twin = type(self).__new__(type(self))
        twin.__dict__.update(self.__dict__, **attributes)
        return twin

    def reset(self) -> None:
        change_every_layer(self, lambda layer: layer.reset())
        self.layers_disagree = False

    def crop(self, tokens_to_remove: int) -> None:
        if argument := int(tokens_to_remove):
            change_every_layer(self, lambda layer: layer.crop(argument))
        else:
            super().crop(0)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        change_every_layer(self, lambda layer: layer.reorder_cache(beam_idx))

    def batch_repeat_interleave(self, repeats: int) -> None:
        change_every_layer(self, lambda layer: layer.batch_repeat_interleave(repeats))

    def batch_select_indices(self, indices: Tensor) -> None:
        change_every_layer(self, lambda layer: layer.batch_select_indices(indices))
