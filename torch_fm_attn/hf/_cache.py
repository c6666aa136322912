"""A transformers cache whose attention layers append in place."""

from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer, DynamicSlidingWindowLayer

from .._arguments import as_stored, autocast, autocast_dtype, integer_at_least
from .._inference_only import depending_on
from .._ring import SPARE_SLOTS
from .._slots import Slots, append_op, grown
from .._store import KVStore, checked_quantize
from ._codes import Codes
from ._masks import OUT_OF_ORDER
from ._opaque import Opaque
from ._support import NAME


class _GrowingLayer(DynamicLayer):
    """Its keys and values are the filled part of larger buffers. The stock methods that replace them still work."""

    keys: Any
    values: Any
    is_initialized: bool
    buffers: tuple[Tensor, ...] = ()
    _filled: Tensor | None = None  # the keys as `update` left them

    def update(self, key_states: Tensor, value_states: Tensor, *ignored: Any, **options: Any) -> tuple[Tensor, Tensor]:
        # A write in place would cut off the gradients of stored rows, and spoil those saved for a query's backward.
        if torch.is_grad_enabled():
            return super().update(key_states, value_states)
        if not self.is_initialized or not self.keys.numel():
            self.dtype, self.device, self.is_initialized = key_states.dtype, key_states.device, True
            self.keys, self.values = (autocast(rows.narrow(2, 0, 0)) for rows in (key_states, value_states))
        if not key_states.dtype == value_states.dtype == self.keys.dtype == self.values.dtype:
            if autocast_dtype(key_states) is None:
                return super().update(key_states, value_states)  # which promotes the dtypes
            self.values = self.values.to(self.keys.dtype)
            key_states, value_states = as_stored(key_states, self.keys), as_stored(value_states, self.keys)
        length = self.keys.shape[2]
        end = length + key_states.shape[2]
        if self.keys is not self._filled or end > self.buffers[0].shape[2]:
            self._make_room(end)
        keys, values = self.buffers
        append_op(key_states, value_states, keys, values, length)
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


class _Private(Opaque):
    """A layer's `keys` and `values`, where its buffers have free slots, a ring's order or codes."""

    offence = "reads a cache layer's keys or values itself, so it cannot use hf.Cache's rings, capacity or quantize"

    def __init__(self, model_type: str) -> None:
        self.model_type = model_type


class _StoreLayer(CacheLayerMixin):
    """A `KVStore`, made when the first keys show its sizes. With a capacity its buffers never move."""

    keys: Any
    values: Any
    is_sliding = False
    is_croppable = True

    def __init__(self, model_type: str, capacity: int | None, quantize: str | None) -> None:
        super().__init__()
        self.model_type, self.capacity, self.quantize = model_type, capacity, quantize
        self.is_compileable = capacity is not None
        self.has_cut_gradients = False

    def _sizes(self) -> dict[str, Any]:
        return {"capacity": self.capacity}

    @torch.compiler.disable(reason="hf.Cache allocates its buffers outside graphs: run the prompt eagerly first")
    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, kv_heads, _, head_dim = key_states.shape
        kind: dict[str, Any] = {"dtype": autocast_dtype(key_states) or key_states.dtype, "device": key_states.device}
        sizes: dict[str, Any] = self._sizes() | {"value_dim": value_states.shape[3]}
        self.store = KVStore(batch, kv_heads, head_dim, quantize=self.quantize, **sizes, **kind)
        with torch.inference_mode(False):
            self.cut_gradients = torch.zeros((), requires_grad=True, **kind)  # stands for the rows that required one
        if self.is_compileable:
            for buffer in self.store.buffers():
                buffer.zero_()  # a mask hides the free slots, but does not keep them from being read
                torch._dynamo.mark_static_address(buffer)
        self.keys = self.values = _Private(self.model_type)
        self.is_initialized = True

    def _receive(self, key_states: Tensor, value_states: Tensor) -> None:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if key_states.requires_grad or value_states.requires_grad:
            self.has_cut_gradients = True

    def update(self, key_states: Tensor, value_states: Tensor, *ignored: Any, **options: Any) -> Any:
        self._receive(key_states, value_states)
        self.store.append(key_states, value_states)
        slots = self.store._slots()
        return self._for_attention(slots if self.store.capacity else slots.first(self._length()))

    def _for_attention(self, slots: Slots) -> tuple[Any, ...]:
        """The keys and the values. Storage cuts gradients off, so a backward that would reach it must raise."""
        stored = [(slots.keys, self.store.head_dim), (slots.values, self.store.value_dim)]
        if slots.exponents is not None:
            like = self.cut_gradients if self.has_cut_gradients else self.store._number
            pairs = zip(stored, slots.exponents, strict=True)
            return tuple(Codes(self.model_type, codes, exponents, size, like) for (codes, size), exponents in pairs)
        unpadded = tuple(rows if rows.shape[3] == size else rows[..., :size] for rows, size in stored)
        if not self.has_cut_gradients:
            return unpadded
        # Aliases, since the graph must not hang on the buffers themselves.
        return tuple(depending_on(rows.detach(), self.cut_gradients) for rows in unpadded)

    @torch.compiler.disable(reason="hf.Cache needs its length on the host, except for one token with a capacity")
    def _length(self) -> int:
        return self.store._known_length() or 0 if self.is_initialized else 0

    def get_seq_length(self) -> int | Tensor:
        """With a capacity it stays on the device, so that one compiled graph serves every step."""
        return self.store.length.clone() if self.is_compileable and self.is_initialized else self._length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.capacity or self._length() + query_length, 0

    def get_max_length(self) -> int:
        return self.capacity or -1

    def reset(self) -> None:
        """Without a capacity, the next batch may have another size."""
        self.is_initialized &= self.is_compileable
        self.has_cut_gradients = False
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
            self.store._use(self.store._slots().each(lambda part: part[indices]))

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.batch_select_indices(torch.arange(len(self.store.keys)).repeat_interleave(repeats))


class _RingLayer(_StoreLayer):
    """One token attends the ring where it lies. Several get an ordered copy of their window, which suits any mask."""

    is_sliding = True

    def __init__(self, model_type: str, capacity: int | None, quantize: str | None, window: int) -> None:
        super().__init__(model_type, capacity, quantize)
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

    def update(self, key_states: Tensor, value_states: Tensor, *ignored: Any, **options: Any) -> Any:
        if key_states.shape[2] == 1:
            ring = super().update(key_states, value_states)
            if not torch.compiler.is_compiling():
                setattr(ring[0], OUT_OF_ORDER, True)
            return ring
        self._receive(key_states, value_states)
        past = self._past()
        window: tuple[Any, ...] = key_states, value_states
        if past or self.quantize:
            copy = self.store._last_followed_by(past, *self.store._new_rows(key_states, value_states))
            window = self._for_attention(copy)
        self.store.append(key_states, value_states)
        return window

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
        quantize: With "int8", keys and values are stored as 8-bit codes, which the kernels read directly. A model that
            computes with its cached keys or values itself is refused.
    """

    def __init__(self, config: Any, capacity: int | None = None, quantize: str | None = None) -> None:
        if config.is_encoder_decoder:
            raise ValueError(
                f"model type {config.model_type!r} has an encoder, but hf.Cache is for decoder-only models"
            )
        capacity = None if capacity is None else integer_at_least("capacity", capacity, 1)
        self._config = config.get_text_config(decoder=True)
        has_chunks = getattr(self._config, "attention_chunk_size", None) is not None  # their layers look like windows

        kind = self._config.model_type, capacity, checked_quantize(quantize)

        def replacement(stock: Any) -> Any:
            if type(stock) is DynamicSlidingWindowLayer and not has_chunks:
                return _RingLayer(*kind, stock.sliding_window)
            if type(stock) is DynamicLayer:
                return _GrowingLayer() if capacity is quantize is None else _StoreLayer(*kind)
            if quantize and isinstance(stock, CacheLayerMixin):
                raise ValueError(
                    f"model type {kind[0]!r} keeps keys in a {type(stock).__name__}, which hf.Cache cannot quantise"
                )
            return stock

        super().__init__(layers=[replacement(layer) for layer in transformers.DynamicCache(config=config).layers])

    def get_mask_sizes(self, query_length: int, layer_idx: int) -> tuple[int, int]:
        if (used := self._config._attn_implementation) != NAME:
            raise ValueError(f"the model's attention is {used!r}, but hf.Cache needs {NAME!r}: call hf.enable(model)")
        sizes: tuple[int, int] = super().get_mask_sizes(query_length, layer_idx)
        return sizes
