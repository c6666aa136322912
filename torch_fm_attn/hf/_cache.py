"""A transformers cache whose attention layers append in place."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from .._arguments import integer_at_least
from .._inference_only import depending_on, detached
from .._ring import SPARE_SLOTS
from .._slots import grown
from .._store import KVStore
from ._masks import OUT_OF_ORDER
from ._support import NAME

_append = torch.ops.fm_attn.cache_append.default


def _as_stored(stored: tuple[Tensor, Tensor], keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
    """Storage cuts the gradients off, so a backward that would reach it must raise."""
    return depending_on(detached(stored), keys, values) if keys.requires_grad or values.requires_grad else stored


class _GrowingLayer(DynamicLayer):
    """Its keys and values are the filled part of larger buffers. The stock methods that replace them still work."""

    keys: Any
    values: Any
    is_initialized: bool
    buffers: tuple[Tensor, ...] = ()
    _filled: Tensor | None = None  # the keys as `update` left them

    def update(self, key_states: Tensor, value_states: Tensor, *ignored: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if key_states.requires_grad or value_states.requires_grad:  # a write in place would cut off their gradients
            return super().update(key_states, value_states)
        if not self.is_initialized or not self.keys.numel():
            self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
            self.keys, self.values = key_states.narrow(2, 0, 0), value_states.narrow(2, 0, 0)
        length = self.keys.shape[2]
        end = length + key_states.shape[2]
        if self.keys is not self._filled or end > self.buffers[0].shape[2]:
            self._make_room(end)
        keys, values = self.buffers
        _append(key_states, value_states, keys, values, length)
        self._filled = self.keys = keys.narrow(2, 0, end)
        self.values = values.narrow(2, 0, end)
        return self.keys, self.values

    def reset(self) -> None:
        self.keys = self.values = self._filled = None
        self.buffers, self.is_initialized = (), False

    def _make_room(self, tokens: int) -> None:
        """After a crop the buffers still serve."""
        old = self.buffers[0] if self.buffers else None
        starts_them = old is not None and (self.keys.data_ptr(), len(self.keys)) == (old.data_ptr(), len(old))
        if not starts_them or tokens > self.buffers[0].shape[2]:
            self.buffers = grown(self.keys.detach(), tokens), grown(self.values.detach(), tokens)


class _FixedLayer(CacheLayerMixin):
    """A `KVStore` whose buffers never move, made when the first keys show its sizes."""

    is_sliding = False
    is_croppable = True

    def __init__(self, capacity: int | None) -> None:
        super().__init__()
        self.capacity = capacity
        self.is_compileable = capacity is not None

    def _sizes(self) -> dict[str, Any]:
        return {"capacity": self.capacity}

    @torch.compiler.disable(reason="hf.Cache allocates its buffers outside graphs: run the prompt eagerly first")
    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, kv_heads, _, head_dim = key_states.shape
        kind: dict[str, Any] = {
            "value_dim": value_states.shape[3],
            "dtype": key_states.dtype,
            "device": key_states.device,
        }
        self.store = KVStore(batch, kv_heads, head_dim, **self._sizes(), **kind)
        if self.is_compileable:
            for buffer in self.store.buffers():
                buffer.zero_()  # a mask hides the free slots, but does not keep them from being read
                torch._dynamo.mark_static_address(buffer)
        self.is_initialized = True

    def update(self, key_states: Tensor, value_states: Tensor, *ignored: Any, **options: Any) -> tuple[Tensor, Tensor]:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        self.store.append(key_states, value_states)
        return _as_stored(self._without_padding(self.store.keys, self.store.values), key_states, value_states)

    def _without_padding(self, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        sizes = self.store.head_dim, self.store.value_dim
        return (
            (keys, values)
            if (keys.shape[3], values.shape[3]) == sizes
            else (keys[..., : sizes[0]], values[..., : sizes[1]])
        )

    @torch.compiler.disable(reason="hf.Cache needs its length on the host, except for one token with a capacity")
    def _length(self) -> int:
        return self.store._known_length() or 0 if self.is_initialized else 0

    def get_seq_length(self) -> int | Tensor:
        """With a capacity it stays on the device, so that one compiled graph serves every step."""
        return self.store.length.clone() if self.is_compileable and self.is_initialized else self._length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_max_length(self) -> int:
        return self.capacity or -1

    def reset(self) -> None:
        """Without a capacity, the next batch may have another size."""
        self.is_initialized &= self.is_compileable
        if self.is_initialized:
            self.store.reset()

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(f"tokens_to_remove is {tokens_to_remove}, but it must be minus the number to remove")
        if tokens_to_remove and self.is_initialized:
            self.store.rollback(-int(tokens_to_remove))

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized:
            self.store.reorder(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            self.store.keys, self.store.values = self.store.keys[indices], self.store.values[indices]

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(len(self.store.keys)).repeat_interleave(repeats))


class _RingLayer(_FixedLayer):
    """One token attends the ring where it lies. Several get an ordered copy of their window, which suits any mask."""

    is_sliding = True

    def __init__(self, capacity: int | None, window: int) -> None:
        super().__init__(capacity)
        self.sliding_window = window
        self.spare_slots = SPARE_SLOTS

    def _sizes(self) -> dict[str, Any]:
        return {"capacity": self.sliding_window + self.spare_slots, "sliding_window": self.sliding_window}

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **others: Any) -> None:
        """generate() says here how many drafted tokens it may take back."""
        if (recurrent_states_to_keep or 0) > self.spare_slots:
            self.spare_slots = recurrent_states_to_keep
            if self.is_initialized:
                self.store._widen(self.sliding_window + self.spare_slots)

    def _past(self) -> int:
        return min(self._length(), self.sliding_window - 1)

    def update(self, key_states: Tensor, value_states: Tensor, *ignored: Any, **options: Any) -> tuple[Tensor, Tensor]:
        past = 0 if key_states.shape[2] == 1 else self._past()
        old = self._without_padding(*self.store._last_in_order(past)[:2]) if past else None
        ring = super().update(key_states, value_states)
        if key_states.shape[2] == 1:
            if not torch.compiler.is_compiling():
                setattr(ring[0], OUT_OF_ORDER, True)
            return ring
        if old is None:
            return key_states, value_states
        old = _as_stored(old, key_states, value_states)
        return torch.cat([old[0], key_states], dim=2), torch.cat([old[1], value_states], dim=2)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        if query_length == 1:
            return self.sliding_window + self.spare_slots, -self.sliding_window  # see describe_mask
        return self._past() + query_length, self._length() - self._past()

    def get_max_length(self) -> int:
        return self.sliding_window


class Cache(transformers.Cache):
    """For `past_key_values=`. Attention layers append in place, and those with a sliding window are rings.

    Layers of other kinds, such as linear attention, keep their stock caches.

    Args:
        config: That of a decoder-only model which uses this package's attention.
        capacity: With None the cache grows as needed. With a number of tokens its buffers never move, and `generate`
            compiles the decode step as it does for a static cache.
    """

    def __init__(self, config: Any, capacity: int | None = None, quantize: None = None) -> None:
        if quantize is not None:
            raise ValueError(f"quantize is {quantize!r}, but it must be None: there is no quantised cache")
        if config.is_encoder_decoder:
            raise ValueError(
                f"model type {config.model_type!r} has an encoder, but hf.Cache is for decoder-only models"
            )
        capacity = None if capacity is None else integer_at_least("capacity", capacity, 1)
        self._config = config.get_text_config(decoder=True)
        has_chunks = getattr(self._config, "attention_chunk_size", None) is not None  # their layers look like windows

        def replacement(stock: Any) -> Any:
            if type(stock) is DynamicSlidingWindowLayer and not has_chunks:
                return _RingLayer(capacity, stock.sliding_window)
            if type(stock) is DynamicLayer:
                return _GrowingLayer() if capacity is None else _FixedLayer(capacity)
            return stock

        super().__init__(layers=[replacement(layer) for layer in transformers.DynamicCache(config=config).layers])

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if (used := self._config._attn_implementation) != NAME:
            raise ValueError(f"the model's attention is {used!r}, but hf.Cache needs {NAME!r}: call hf.enable(model)")
        sizes: tuple[int, int] = super().get_mask_sizes(query_length, layer_idx)
        return sizes
