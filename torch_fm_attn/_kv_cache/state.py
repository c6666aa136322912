"""The state of a cache: its buffers and its length, and how they are made, resized, converted and copied."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._compat.pytorch import BufferModule, break_graph, is_jit_traced
from .._dispatch.arguments import integer_in
from .._extension.limits import DTYPES, MAX_HEAD_SIZE, MAX_TOKENS
from . import rows
from .host_copy import HostCopy
from .padding import padded_size
from .ring import SPARE_SLOTS, Ring

_PICKLE_FORMAT = 2
_COUNTERS = ("length", "_next_length", "_oldest")
_JIT_TRACED = "torch.jit.trace would freeze a cache's length: use torch.export or torch.compile"
_GROWING_IN_GRAPH = "a growing KVCache cannot be compiled, exported or captured: give it a capacity"


class CacheState(BufferModule):
    """The length on the device is the truth. The batch size and the capacity are read off the buffers.

    No buffer is made under inference mode, since it could then not be written outside it.
    """

    keys: Tensor
    values: Tensor
    key_exponents: Tensor | None
    value_exponents: Tensor | None
    _oldest: Tensor  # only a ring has it; see Ring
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
            raise ValueError(_JIT_TRACED)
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
        buffers |= {name: number.new_zeros((), dtype=torch.int32) for name in _COUNTERS if window or name != "_oldest"}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self._derive_attributes()
        self._note(0, 0)

    def _derive_attributes(self) -> None:
        """Those that a pickle need not hold."""
        self._is_padded = padded_size(self.head_dim) + padded_size(self.value_dim) > self.head_dim + self.value_dim
        self._host_length, self._host_oldest = HostCopy(), HostCopy()

    @property
    def length(self) -> Tensor:
        """The tokens appended so far, as an int32 scalar on the device."""
        if "length" not in self._buffer_table():
            raise AttributeError("length")  # as `register_buffer` expects of a new name
        self._host_length.is_handed_out = True
        return self._counter()

    @property
    def num_tokens(self) -> int:
        """`length` as an int. It waits for the GPU only if `length` was used, or the cache has been part of a graph."""
        length = self._known_length(exact=True)
        if length is None:
            raise ValueError("num_tokens is not known inside a graph: use the tensor `length`")
        return length

    @property
    def capacity(self) -> int | None:
        """The number of slots, or None if the cache grows. Setting another number moves the buffers."""
        return None if self._grows else self._slots()

    @capacity.setter
    def capacity(self, capacity: int | None) -> None:
        if capacity is not None or self.sliding_window:
            self._resize(integer_in("capacity", capacity, self.sliding_window or 1, MAX_TOKENS), self.num_tokens)
        self._grows = capacity is None

    def __setattr__(self, name: str, value: Any) -> None:
        if name in (*rows.NAMES, *_COUNTERS) and isinstance(value, Tensor) and not is_compiling():
            value = self._as_buffer(name, value)
        super().__setattr__(name, value)

    def _as_buffer(self, name: str, given: Tensor) -> Tensor:
        """A tensor that is assigned to the cache. It is adopted as it is wherever it can be."""
        if given.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires a gradient, but a KVCache is for inference only: detach() it")
        if name == "length":
            if given.dim() or given.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"length is {given.dtype} of shape {list(given.shape)}, but it must be an int32 scalar")
            self._host_length.is_handed_out = True
        with torch.inference_mode(False):
            if name in _COUNTERS and self._buffer_table()[name].is_meta and not given.is_meta:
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
            if name in (*rows.NAMES, *_COUNTERS) and not drops_contents:
                dtype = result.dtype if buffer.is_floating_point() else buffer.dtype
                if (result.dtype, result.stride()) != (dtype, buffer.stride()):
                    result = buffer.to(result.device, dtype)
            new[name] = result
        length = self._host_length.current(old["length"])
        oldest = self._host_oldest.current(old["_oldest"]) if self.sliding_window else 0
        if drops_contents:
            new |= {name: torch.zeros_like(new[name]) for name in _COUNTERS if name in new}
            length = oldest = 0
        self._use(new)
        if length is not None and oldest is not None:
            self._note(length, oldest)

    def _on_assigning_load(self) -> None:
        """The rest of the model has just left the meta device, and `to` could not take a meta cache along."""
        if self._counter().is_meta:
            self.to_empty(device=torch.get_default_device(), recurse=False)

    def __copy__(self) -> "CacheState":
        """A copy that shared the buffers would overwrite the original's tokens."""
        return copy.deepcopy(self)

    def __getstate__(self) -> dict[str, Any]:
        """`last_length` lets the copy notice a write to the length that the original has yet to."""
        state = {name: part for name, part in super().__getstate__().items() if not isinstance(part, HostCopy)}
        last_length = 0 if self._host_length.in_graph else self._host_length.last
        return state | {"format": _PICKLE_FORMAT, "last_length": last_length}

    @torch.inference_mode(False)
    def __setstate__(self, state: dict[str, Any]) -> None:
        if (version := state.pop("format", 1)) > _PICKLE_FORMAT:
            raise ValueError(f"the cache was saved in format {version}, and this release reads up to {_PICKLE_FORMAT}")
        if "capacity" in state:
            state["_grows"] = state.pop("capacity") is None
        last_length = state.pop("last_length", 0)
        super().__setstate__({name: state[name] for name in state if name not in ("_ring", "_usual_step")})
        self._derive_attributes()
        self._host_length.noted = None, None, last_length
        if version == 1:
            self.register_buffer("_next_length", torch.zeros_like(self._counter()), persistent=False)
        self._use({name: buffer.clone() for name, buffer in self.named_buffers() if buffer.is_inference()})

    def _counter(self) -> Tensor:
        """`length`, for the cache's own use."""
        counter: Tensor = self._buffer_table()["length"]
        return counter

    def _slots(self) -> int:
        slots: int = self._buffer_table()["keys"].shape[2]
        return slots

    def _rows(self) -> dict[str, Tensor]:
        buffers = self._buffer_table()
        return {name: buffers[name] for name in rows.NAMES if buffers[name] is not None}

    def _use(self, buffers: dict[str, Tensor]) -> None:
        """Adopts them all in one step, which no interrupt can divide."""
        self._buffer_table().update(buffers)

    def _resize(self, slots: int, length: int) -> None:
        """Dense storage keeps every token, and a ring as many of its latest as fit."""
        if slots == self._slots():
            return
        held = None
        if self.sliding_window:
            first_held = self._ring(length).first_held()
            self._host_oldest.note(self._oldest.fill_(first_held), first_held)
            held = range(max(first_held, length - slots), length)
        elif length > (had := min(part.shape[2] for part in self._rows().values())):
            raise ValueError(f"the cache has dropped the tokens past its {had} slots: roll them back first")
        elif length > slots:
            raise ValueError(f"capacity is {slots}, but the cache holds {length} tokens: roll some back first")
        with torch.inference_mode(False):
            self._use({name: rows.with_slots(part, slots, held) for name, part in self._rows().items()})

    def _known_length(self, exact: bool = False) -> int | None:
        """None while the call is being traced or captured, where only the device knows it.

        Unless it is `exact`, it may miss an uncounted write on a GPU. That is enough to size a step, whose kernels read
        the true length.
        """
        counter = self._buffer_table()["length"]
        if self._joins_graph(counter):
            return None
        length = self._host_length.current(counter, exact)
        return self._read_length() if length is None else length

    def _read_length(self) -> int:
        """Waits for the device, and brings `_oldest` in line if someone else has set a ring's length back."""
        host = self._host_length
        length = host.fetch(self._counter())
        if length < 0:
            raise ValueError("the cache's length is negative, as after too long a rollback in a graph: reset() it")
        if self.sliding_window and length < host.last:
            # It counts as a rollback if it could be one. Otherwise the writer vouches for the slots.
            ring = self._ring(length if host.in_graph else host.last)
            oldest = ring.first_held() if ring.holds_window_of(length) else 0
            self._host_oldest.note(self._oldest.fill_(oldest), oldest)
        return host.note(self._counter(), length)

    def _joins_graph(self, counter: Tensor) -> bool:
        if not (is_compiling() or (counter.is_cuda and torch.cuda.is_current_stream_capturing())):
            if is_jit_traced():
                raise ValueError(_JIT_TRACED)
            return False
        if self._grows:
            if torch.compiler.is_dynamo_compiling():
                # Dynamo answers an exception by running the function eagerly, but not from past a graph break.
                break_graph(_GROWING_IN_GRAPH)
            raise ValueError(_GROWING_IN_GRAPH)
        self._host_length.in_graph = self._host_oldest.in_graph = True
        return True

    def _note(self, length: int, oldest: int) -> None:
        self._host_length.note(self._counter(), length)
        if self.sliding_window:
            self._host_oldest.note(self._oldest, oldest)

    def _ring(self, length: int | None, new_tokens: int = 0) -> Ring:
        """As it is, or will be after the new tokens."""
        assert self.sliding_window
        if length is None:
            return Ring(self.sliding_window, self._slots(), self._counter() + new_tokens, self._oldest)
        return Ring(self.sliding_window, self._slots(), length + new_tokens, self._host_oldest.read(self._oldest))


def length_for_a_step(cache: CacheState) -> int | None:
    """Unlike `num_tokens`, it waits for the GPU only where an eager step would. It is None in a graph."""
    return cache._known_length()
