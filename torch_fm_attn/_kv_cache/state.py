"""The state of a cache: its buffers and its length, and how they are made, converted, copied and pickled."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._compat.pytorch import BufferModule, break_graph
from .._dispatch.arguments import integer_in
from .._extension.limits import DTYPES, MAX_HEAD_SIZE, MAX_TOKENS
from . import rows
from .host_copy import HostCopy
from .padding import padded_size
from .ring import SPARE_SLOTS, Ring

_PICKLE_FORMAT = 2
_GROWING_IN_GRAPH = "a growing KVCache cannot be compiled, exported or captured: give it a capacity"


class CacheState(BufferModule):
    """The length on the device is the truth, and every size is read off the buffers, so nothing can fall out of step.

    No buffer is made under inference mode, since it could then not be written outside it.
    """

    keys: Tensor
    values: Tensor
    key_exponents: Tensor | None
    value_exponents: Tensor | None
    length: Tensor
    _oldest: Tensor  # only a ring has it; see Ring
    _number: Tensor  # has the dtype of q, k and v, which int8 storage does not show, and follows `to` and `half`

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
        quantize: str | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        heads = integer_in("batch", batch, 0), integer_in("kv_heads", kv_heads, 1)
        self.head_dim = integer_in("head_dim", head_dim, 1, MAX_HEAD_SIZE)
        self.value_dim = integer_in("value_dim", head_dim if value_dim is None else value_dim, 1, MAX_HEAD_SIZE)
        window = None if sliding_window is None else integer_in("sliding_window", sliding_window, 1)
        if capacity is None and window:
            capacity = window + SPARE_SLOTS
        self.capacity = None if capacity is None else integer_in("capacity", capacity, window or 1, MAX_TOKENS)
        self.sliding_window, slots = window, self.capacity or rows.grown_capacity(0)
        self.quantize = rows.checked_quantize(quantize)
        dtype = dtype or torch.get_default_dtype()
        if dtype not in DTYPES:
            raise TypeError(f"dtype is {dtype}, but it must be float32, float16 or bfloat16")

        number = torch.zeros((), dtype=dtype, device=device)
        keys, key_exponents = rows.empty(number, (*heads, slots, padded_size(self.head_dim)), quantize)
        values, value_exponents = rows.empty(number, (*heads, slots, padded_size(self.value_dim)), quantize)
        buffers = dict(zip(rows.NAMES, (keys, values, key_exponents, value_exponents), strict=True), _number=number)
        counters = ("length", "_next_length", "_oldest") if window else ("length", "_next_length")
        for name, buffer in (buffers | {name: number.new_zeros((), dtype=torch.int32) for name in counters}).items():
            self.register_buffer(name, buffer, persistent=False)
        self._is_padded = keys.shape[3] + values.shape[3] > self.head_dim + self.value_dim
        self._host_length, self._host_oldest = HostCopy(), HostCopy()
        self._note_empty()

    @property
    def num_tokens(self) -> int:
        """`length` as an int. It does not wait for the GPU unless the cache has been part of a graph."""
        length = self._known_length()
        if length is None:
            raise ValueError("num_tokens is not known inside a graph: use the tensor `length`")
        return length

    def extra_repr(self) -> str:
        batch, kv_heads = self.keys.shape[:2]
        sizes = f"batch={batch}, kv_heads={kv_heads}, head_dim={self.head_dim}, capacity={self.capacity}"
        kinds = {"sliding_window": self.sliding_window, "quantize": self.quantize}
        return ", ".join([sizes, *(f"{name}={kind!r}" for name, kind in kinds.items() if kind)])

    @torch.inference_mode(False)
    def _converted(self, buffer: Tensor, convert: Callable[[Tensor], Tensor]) -> Tensor:
        """Rows stay dense under `channels_last`, and `to_empty` leaves no length at random."""
        result = convert(buffer).contiguous()
        if result is buffer or buffer.dim() > 0:
            return result
        return result.zero_() if buffer.is_meta else result.copy_(buffer)

    def __copy__(self) -> "CacheState":
        """A copy that shared the buffers would overwrite the original's tokens."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"format": _PICKLE_FORMAT, "_host_length": None, "_host_oldest": None}

    @torch.inference_mode(False)
    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("format", 1)) > _PICKLE_FORMAT:
            raise ValueError(f"the cache was saved in format {version}, and this release reads up to {_PICKLE_FORMAT}")
        super().__setstate__(state | {"_host_length": HostCopy(), "_host_oldest": HostCopy()})
        if version == 1:
            self._is_padded = self.keys.shape[3] + self.values.shape[3] > self.head_dim + self.value_dim
            self.register_buffer("_next_length", torch.zeros_like(self.length), persistent=False)
            vars(self).pop("_ring"), vars(self).pop("_usual_step", None)
        self._use({name: buffer.clone() for name, buffer in self.named_buffers() if buffer.is_inference()})

    def _rows(self) -> dict[str, Tensor]:
        buffers = self._buffer_table()
        return {name: buffers[name] for name in rows.NAMES if buffers[name] is not None}

    def _use(self, buffers: dict[str, Tensor]) -> None:
        """Adopts them all in one step, which no interrupt can divide."""
        self._buffer_table().update(buffers)

    def _known_length(self) -> int | None:
        """None while the call is being traced or captured, where only the device knows it."""
        counter = self._buffer_table()["length"]
        if self._joins_graph(counter):
            return None
        length = self._host_length.read(counter)
        if length < 0:
            raise ValueError("the cache's length is negative, as after too long a rollback in a graph: reset() it")
        return length

    def _joins_graph(self, counter: Tensor) -> bool:
        if not (torch.compiler.is_compiling() or (counter.is_cuda and torch.cuda.is_current_stream_capturing())):
            return False
        if self.capacity is None:
            if torch.compiler.is_dynamo_compiling():
                # Dynamo answers an exception by running the function eagerly, but not from past a graph break.
                break_graph(_GROWING_IN_GRAPH)
            raise ValueError(_GROWING_IN_GRAPH)
        self._host_length.in_graph = self._host_oldest.in_graph = True
        return True

    def _note_empty(self) -> None:
        self._host_length.note(self.length, 0)
        if self.sliding_window:
            self._host_oldest.note(self._oldest, 0)

    def _ring(self, length: int | None, new_tokens: int = 0) -> Ring:
        """As it is, or will be after the new tokens."""
        assert self.sliding_window
        if length is None:
            return Ring(self.sliding_window, self.keys.shape[2], self.length + new_tokens, self._oldest)
        return Ring(self.sliding_window, self.keys.shape[2], length + new_tokens, self._host_oldest.read(self._oldest))
