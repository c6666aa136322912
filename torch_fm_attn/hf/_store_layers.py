"""The layers of `hf.Cache` whose buffers are not plain keys and values: fixed, quantized, or a ring."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin

from .._compat.pytorch import mark_static_address
from .._dispatch.arguments import autocast_dtype
from .._dispatch.inference_only import depending_on
from .._dispatch.kv_view import KVView
from .._kv_cache.cache import KVCache
from .._kv_cache.ring import SPARE_SLOTS
from ._masks import OUT_OF_ORDER, RingSlots
from ._opaque import Opaque
from ._quantized import Quantized


class Unreadable(Opaque):
    """A layer's `keys` and `values`, where its buffers have free slots, a ring's order or int8 values."""

    offence = "or its caller reads the keys or values of a fixed, quantized or ring layer: use a stock cache"


class StoreLayer(CacheLayerMixin):
    """A `KVCache`, made when the first keys show its sizes. With a capacity its buffers never move."""

    is_sliding = False
    is_croppable = True

    def __init__(self, model_type: str, capacity: int | None, quantize: str | None) -> None:
        super().__init__()
        self.model_type, self.capacity, self.quantize = model_type, capacity, quantize
        self.is_compileable = capacity is not None
        self.has_cut_gradients = False

    def _unreadable(self) -> Unreadable | None:
        return Unreadable(self.model_type) if self.is_initialized else None

    def _refuse_rows(self, rows: object) -> None:
        if rows is not None:
            raise ValueError("the keys and values of a fixed, quantized or ring layer cannot be set: use a stock cache")

    keys = values = property(_unreadable, _refuse_rows)

    @torch.compiler.disable(reason="hf.Cache allocates its buffers outside graphs: run the prompt eagerly first")
    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, kv_heads, _, head_dim = key_states.shape
        kind: dict[str, Any] = {"dtype": autocast_dtype(key_states) or key_states.dtype, "device": key_states.device}
        sizes: dict[str, Any] = {"value_dim": value_states.shape[3], "capacity": self.capacity}
        if self.is_sliding:
            sizes |= {"capacity": self._slots(), "sliding_window": self.sliding_window}
        self.store = KVCache(batch, kv_heads, head_dim, quantize=self.quantize, **sizes, **kind)
        with torch.inference_mode(False):
            self.cut_gradients = torch.zeros((), requires_grad=True, **kind)  # stands for the rows that required one
        if self.is_compileable:
            for buffer in self.store.buffers():
                buffer.zero_()  # a mask hides the free slots, but does not keep them from being read
                mark_static_address(buffer)
        self.is_initialized = True

    def _receive(self, key_states: Tensor, value_states: Tensor) -> None:
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if key_states.requires_grad or value_states.requires_grad:
            self.has_cut_gradients = True

    def update(self, key_states: Tensor, value_states: Tensor, *ignored: Any, **options: Any) -> Any:
        self._receive(key_states, value_states)
        self.store.append(key_states, value_states)
        return self._for_attention(self.store.view(), None if self.store.capacity else self._length())

    def _for_attention(self, view: KVView, tokens: int | None = None) -> tuple[Any, ...]:
        """The keys and the values. Storage cuts gradients off, so a backward that would reach it must raise."""
        like = self.cut_gradients if self.has_cut_gradients else self.cut_gradients.detach()

        def side(rows: Tensor, exponents: Tensor | None, size: int) -> Any:
            if exponents is not None:
                return Quantized(self.model_type, rows[:, :, :tokens], exponents[:, :, :tokens], size, like)
            # A new alias, since neither a graph nor a mark may hang on the buffer itself.
            return depending_on((rows if rows.shape[3] == size else rows[..., :size]).detach(), like)

        return side(view.k, view.k_exponents, self.store.head_dim), side(view.v, view.v_exponents, self.store.value_dim)

    @torch.compiler.disable(reason="hf.Cache needs its length on the host, except for one token with a capacity")
    def _length(self) -> int:
        return self.store.num_tokens if self.is_initialized else 0

    def get_seq_length(self) -> int | Tensor:
        """With a capacity it stays on the device, so that one compiled graph serves every step."""
        return self.store.length.clone() if self.is_compileable and self.is_initialized else self._length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        return self.capacity or self._length() + query_length, 0

    def get_max_length(self) -> int:
        return self.capacity or -1

    def reset(self) -> None:
        """Without a capacity, the next batch may have another size."""
        self.is_initialized &= self.is_compileable
        if self.is_initialized:
            self.store.reset()
        self.has_cut_gradients = False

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
            self.store.reorder(torch.arange(len(self.store.keys), device=self.store.length.device)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.store.reorder(torch.arange(len(self.store.keys)).repeat_interleave(repeats))

    def __copy__(self) -> "StoreLayer":
        """A copy that shared the store would overwrite the original's tokens."""
        return copy.deepcopy(self)


class RingLayer(StoreLayer):
    """One token attends the ring where it lies. Several get an ordered copy of their window, which suits any mask."""

    is_sliding = True

    def __init__(self, model_type: str, capacity: int | None, quantize: str | None, window: int) -> None:
        super().__init__(model_type, capacity, quantize)
        self.sliding_window = window
        self.spare_slots = SPARE_SLOTS

    def _slots(self) -> int:
        return self.store.keys.shape[2] if self.is_initialized else self.sliding_window + self.spare_slots

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **others: Any) -> None:
        """generate() says here how many drafted tokens it may take back."""
        self.spare_slots = max(self.spare_slots, recurrent_states_to_keep or 0)
        if self.is_initialized:
            self.store.reserve(self.sliding_window + self.spare_slots)

    def _past(self) -> int:
        return min(self._length(), self.sliding_window - 1)

    def update(self, key_states: Tensor, value_states: Tensor, *ignored: Any, **options: Any) -> Any:
        if key_states.shape[2] == 1:
            ring = super().update(key_states, value_states)
            if not torch.compiler.is_compiling():
                setattr(ring[0], OUT_OF_ORDER, True)
            return ring
        self._receive(key_states, value_states)
        window: tuple[Any, ...] = key_states, value_states
        if (past := self._past()) or self.quantize:
            window = self._for_attention(self.store.recent(past, key_states, value_states))
        self.store.append(key_states, value_states)
        return window

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        if query_length == 1:
            return self._slots(), RingSlots(self.model_type, self.sliding_window)
        return self._past() + query_length, self._length() - self._past()

    def get_max_length(self) -> int:
        return self.sliding_window
