"""A cache's buffers, and how they are made, resized, converted and copied."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._compat.pytorch import is_jit_traced
from .._dispatch.arguments import integer_in
from .._extension.limits import DTYPES, MAX_HEAD_SIZE, MAX_TOKENS
from . import rows
from .host_copy import HostCopy, Known
from .lengths import COUNTERS, JIT_TRACED, ROW_COUNTERS, CacheLengths
from .padding import padded_size
from .ring import SPARE_SLOTS

_PICKLE_FORMAT = 2
_DROPPED_FROM_FORMAT_1 = ("_ring", "_usual_step", "_host_length", "_host_oldest")


class CacheState(CacheLengths):
    """No buffer is made under inference mode, since it could then not be written outside it."""

    values: Tensor
    key_exponents: Tensor | None
    value_exponents: Tensor | None
    _number: Tensor  # has the dtype of q, k and v, which quantized storage does not show, and follows `to` and `half`

    @torch.inference_mode(False)
    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        capacity: int | None = None,
        *,
        value_dim: int | None = None,
        sliding_window: int | None = None,
        quantize: rows.Quantize = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        if is_jit_traced():
            raise ValueError(JIT_TRACED)
        heads = integer_in("batch", batch, 0), integer_in("kv_heads", kv_heads, 1)
        self.head_dim = integer_in("head_dim", head_dim, 1, MAX_HEAD_SIZE)
        self.value_dim = integer_in("value_dim", head_dim if value_dim is None else value_dim, 1, MAX_HEAD_SIZE)
        window = None if sliding_window is None else integer_in("sliding_window", sliding_window, 1)
        if capacity is None and window:
            capacity = window + SPARE_SLOTS
        self.sliding_window, self._grows = window, capacity is None
        slots = rows.grown_capacity(0) if self._grows else integer_in("capacity", capacity, window or 1, MAX_TOKENS)
        self.quantize = rows.checked_quantize(quantize)
        dtype = dtype or torch.get_default_dtype()
        if dtype not in DTYPES:
            raise TypeError(f"dtype is {dtype}, but it must be float32, float16 or bfloat16")

        number = torch.zeros((), dtype=dtype, device=device)
        key_format, value_format = rows.formats_of(self.quantize)
        keys, key_exponents = rows.empty(number, (*heads, slots, padded_size(self.head_dim)), key_format)
        values, value_exponents = rows.empty(number, (*heads, slots, padded_size(self.value_dim)), value_format)
        buffers = dict(zip(rows.NAMES, (keys, values, key_exponents, value_exponents), strict=True), _number=number)
        buffers |= {name: number.new_zeros(() if name == "length" else batch, dtype=torch.int32) for name in COUNTERS}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self._derive_attributes()
        self._note_empty()

    def _derive_attributes(self) -> None:
        """Those that a pickle need not hold."""
        self._is_padded = padded_size(self.head_dim) + padded_size(self.value_dim) > self.head_dim + self.value_dim
        self._host = HostCopy()

    @property
    def capacity(self) -> int | None:
        """The number of slots, or None if the cache grows. Setting another number moves the buffers."""
        return None if self._grows else self._slots()

    @capacity.setter
    def capacity(self, capacity: int | None) -> None:
        if capacity is not None or self.sliding_window:
            self._resize(
                integer_in("capacity", capacity, self.sliding_window or 1, MAX_TOKENS), self._known_outside_graph()
            )
        self._grows = capacity is None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*rows.NAMES, *COUNTERS) and isinstance(value, Tensor) and not is_compiling():
            value = self._as_buffer(name, value)
            if name == "keys" and value.dim() == 4 and len(value) != len(self._lags):
                if not self._known_outside_graph().are_equal:
                    raise ValueError("keys has another batch size, but the rows' lengths differ: use reorder()")
                return self._resize_equal_batch(len(value), {name: value})
        super().__setattr__(name, value)

    def _as_buffer(self, name: str, given: Tensor) -> Tensor:
        """A tensor that is assigned to the cache. It is adopted as it is wherever it can be."""
        if given.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but a KVCache is for inference only: detach() it")
        if name == "length":
            if given.dim() or given.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"length is {given.dtype} of shape {list(given.shape)}, but it must be an int32 scalar")
            self._host.is_handed_out = True
        with torch.inference_mode(False):
            if name in COUNTERS and self._buffer_table()[name].is_meta and not given.is_meta:
                return torch.zeros_like(given, dtype=torch.int32)  # loaders replace meta buffers with random bytes
            given = given.int() if name == "length" else given.detach() if given.requires_grad else given
            return given.clone() if given.is_inference() else given

    def extra_repr(self) -> str:
        batch, kv_heads = self.keys.shape[:2]
        sizes = f"batch={batch}, kv_heads={kv_heads}, head_dim={self.head_dim}, capacity={self.capacity}"
        kinds = {"sliding_window": self.sliding_window, "quantize": self.quantize}
        return ", ".join([sizes, *(f"{name}={kind!r}" for name, kind in kinds.items() if kind)])

    @torch.inference_mode(False)
    def _convert_buffers(self, convert: Callable[[Tensor], Tensor], drops_contents: bool) -> None:
        """Strides stay under `channels_last`, integers keep their dtype under `type`, and `to_empty` empties."""
        old, new = self._buffer_table(), {}
        for name, buffer in self.named_buffers(recurse=False, remove_duplicate=False):
            result = convert(buffer)
            if name in (*rows.NAMES, *COUNTERS) and not drops_contents:
                dtype = result.dtype if buffer.is_floating_point() else buffer.dtype
                if (result.dtype, result.stride()) != (dtype, buffer.stride()):
                    result = buffer.to(result.device, dtype)
            new[name] = result
        known = self._host.current(old["length"])
        if drops_contents:
            new |= {name: torch.zeros_like(new[name]) for name in COUNTERS}
        self._use(new)
        if drops_contents:
            self._note_empty()
        elif known:
            self._host.note(self._counter(), known)

    def _on_assigning_load(self) -> None:
        """The rest of the model has just left the meta device, and `to` could not take a meta cache along."""
        if self._counter().is_meta:
            self.to_empty(device=torch.get_default_device(), recurse=False)

    def __copy__(self) -> "CacheState":
        """A copy that shared the buffers would overwrite the original's tokens."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        state = {name: part for name, part in super().__getstate__().items() if not isinstance(part, HostCopy)}
        return state | {"format": _PICKLE_FORMAT}

    @torch.inference_mode(False)
    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("format", 1)) > _PICKLE_FORMAT:
            raise ValueError(f"the cache was saved in format {version}, and this release reads up to {_PICKLE_FORMAT}")
        if "capacity" in state:
            state["_grows"] = state.pop("capacity") is None
        super().__setstate__({name: state[name] for name in state if name not in _DROPPED_FROM_FORMAT_1})
        self._derive_attributes()
        if version == 1:  # its rows were equal, and only a ring had `_oldest`
            zero = torch.zeros_like(self._counter())
            for name in ROW_COUNTERS:
                self.register_buffer(name, self._buffer_table().get(name, zero).repeat(self._batch()), persistent=False)
            self._use({"_oldest": self._lengths_and_oldest(None)[1].int()})
        self._use({name: buffer.clone() for name, buffer in self.named_buffers() if buffer.is_inference()})

    def _kind(self) -> dict[str, Any]:
        """The constructor's arguments that two caches must share to exchange rows."""
        sizes = {"kv_heads": self.keys.shape[1], "head_dim": self.head_dim, "value_dim": self.value_dim}
        return sizes | {"sliding_window": self.sliding_window, "quantize": self.quantize, "dtype": self._number.dtype}

    def _rows(self) -> dict[str, Tensor]:
        buffers = self._buffer_table()
        return {name: buffers[name] for name in rows.NAMES if buffers[name] is not None}

    def _resize(self, slots: int, known: Known) -> None:
        """Dense storage keeps every token, and a ring as many of its latest as fit."""
        if slots == self._slots():
            return
        if self.sliding_window:
            self._note_lengths(*self._lengths_and_oldest(known), None)  # with what the ring has lost at its old size
        elif known.longest > (had := min(part.shape[2] for part in self._rows().values())):
            raise ValueError(f"the cache has dropped the tokens past its {had} slots: roll them back first")
        elif known.longest > slots:
            raise ValueError(f"capacity is {slots}, but the cache holds {known.longest} tokens: roll some back first")
        with torch.inference_mode(False):
            parts = self._rows().items()
            if self.sliding_window:
                lengths, oldest = self._lengths_and_oldest(None)
                resized = {name: rows.in_ring_of(slots, part, lengths, oldest) for name, part in parts}
                self._use(resized | {"_oldest": oldest.maximum(lengths - slots).int()})
            else:
                self._use({name: rows.with_slots(part, slots) for name, part in parts})


def dtype_of(cache: CacheState) -> torch.dtype:
    """That of q, k and v, which quantized buffers do not show."""
    return cache._number.dtype
