"""The layer of `hf.Cache` for a sliding window."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._dispatch.kv_view import KVView
from .._kv_cache.ring import SPARE_SLOTS
from .._kv_cache.rows import Quantize
from ._masks import OUT_OF_ORDER, RingSlots
from ._store_layers import StoreLayer


class RingLayer(StoreLayer):
    """One token attends the ring where it lies. Several get an ordered copy of their window, which suits any mask.

    While `record_past` is set, the ring widens to keep every token since the last `crop`, as the stock layer does.
    """

    is_sliding = True
    record_past = False
    recorded_from: int | None = None  # the length at the first eager update since the last crop
    pads_window = False  # the next chunk's mask covers a whole window, and hides the slots that no token fills

    def __init__(self, model_type: str, capacity: int | None, quantize: Quantize, window: int) -> None:
        super().__init__(model_type, capacity, quantize)
        self.sliding_window = window
        self.spare_slots = SPARE_SLOTS

    cumulative_length_int = property(lambda layer: layer._length())

    def _first_sizes(self) -> dict[str, Any]:
        return {"capacity": self.sliding_window + self.spare_slots, "sliding_window": self.sliding_window}

    def _slots(self) -> int:
        slots: int = self.store.capacity if self.is_initialized else self._first_sizes()["capacity"]
        return slots

    def _recorded(self) -> int:
        return 0 if self.recorded_from is None else max(self._length() - self.recorded_from, 0)

    def slots_for(self, new_tokens: int) -> int:
        """The slots that the ring needs to append `new_tokens` and still allow the crop that may follow."""
        spare = self._recorded() + new_tokens if self.record_past else 0
        return self.sliding_window + (self.spare_slots if spare <= self.spare_slots else 1 << spare.bit_length())

    def resize(self, slots: int) -> None:
        if self.is_initialized and slots != self._slots():
            self.write_back()
            self.store.capacity = slots
            self._mark_static()

    def activate_past_recording(self, recurrent_states_to_keep: int = 0, **others: Any) -> None:
        """Newer releases of generate() say here how many drafted tokens they may take back."""
        self.spare_slots, self.record_past = max(self.spare_slots, recurrent_states_to_keep or 0), True

    def _tokens_shown(self) -> int:
        return self.sliding_window - 1 + self._recorded()

    def _receive(self, key_states: Tensor, value_states: Tensor) -> None:
        super()._receive(key_states, value_states)
        if torch.compiler.is_compiling():
            return
        if not self.record_past:
            self.recorded_from = None
            return
        if self.recorded_from is None or self.recorded_from > self._length():  # a crop may have been interrupted
            self.recorded_from = self._length()
        if (slots := self.slots_for(key_states.shape[2])) > self._slots():
            self.resize(slots)

    def update(self, key_states: Tensor, value_states: Tensor, *ignored: Any, **options: Any) -> Any:
        if key_states.shape[2] == 1:
            ring = super().update(key_states, value_states)
            if not torch.compiler.is_compiling():
                setattr(ring[0], OUT_OF_ORDER, True)
            return ring
        self._receive(key_states, value_states)
        window = self._window(key_states, value_states)
        self.store.append(key_states, value_states)
        self.pads_window = False
        return window

    def _window(self, key_states: Tensor, value_states: Tensor) -> tuple[Any, ...]:
        """Padded, its size does not depend on the length, so that one graph serves every chunk of a prompt."""
        whole, is_padded = self.sliding_window - 1, self.pads_window
        past = whole if is_padded and torch.compiler.is_compiling() else min(self._length(), whole)
        if not (past or self.quantize or is_padded):
            return key_states, value_states
        view = self.store.recent(past, key_states, value_states)
        if is_padded and past < whole:
            free = (0, 0, 0, whole - past)
            view = KVView(*(F.pad(part, free) if isinstance(part, Tensor) else part for part in view))  # type: ignore[arg-type]
        return self._for_attention(view)

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        if query_length == 1:
            return self._slots(), RingSlots(self.model_type, self.sliding_window)
        whole = self.sliding_window - 1
        if self.pads_window:  # an offset that is a tensor tells `describe_mask` so
            return whole + query_length, (torch.as_tensor(self.get_seq_length()) - whole).clamp(min=0)
        length = self._length()
        return min(length, whole) + query_length, max(length - whole, 0)

    def get_max_length(self) -> int:
        return min(self.sliding_window, self.capacity or self.sliding_window)

    def reset(self) -> None:
        super().reset()
        self.recorded_from, self.pads_window = None, False

    def crop(self, tokens_to_remove: int) -> None:
        self.write_back()  # even a crop by 0 drops the recorded tokens from `keys` and `values`
        super().crop(tokens_to_remove)
        self.recorded_from = None

    def _forget(self, tokens: int) -> None:
        try:
            super()._forget(tokens)
        except ValueError as error:
            raise ValueError(
                f"crop cannot remove {tokens} tokens from a sliding layer ({error}): call the cache's "
                "activate_past_recording() before the tokens that you may crop"
            ) from None


def prepare_rings(layers: list[Any], window: int, new_tokens: int) -> None:
    """Rings of one window share a mask, so they agree on their slots and their padding before it is made."""
    rings = [layer for layer in layers if isinstance(layer, RingLayer) and layer.sliding_window == window]
    # generate() makes a compiled chunk's mask eagerly, so any chunk that could be compiled is padded.
    may_be_compiled = new_tokens > 1 and rings[0].is_compileable and rings[0].is_initialized
    for ring in rings:
        ring.pads_window = bool(may_be_compiled)
    if not torch.compiler.is_compiling():
        slots = max(ring.slots_for(new_tokens) for ring in rings)
        for ring in rings:
            ring.resize(slots)
