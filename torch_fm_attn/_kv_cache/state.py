"""The state of a cache: its buffers and its lengths, and how they are made, resized, converted and copied."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._compat.pytorch import BufferModule, break_graph, copy_all, is_jit_traced
from .._dispatch.arguments import integer_in
from .._extension.limits import DTYPES, MAX_HEAD_SIZE, MAX_RING_POSITION, MAX_TOKENS
from . import rows
from .host_copy import HostCopy, Known
from .padding import padded_size
from .per_row import uploaded
from .ring import SPARE_SLOTS, Ring

_PICKLE_FORMAT = 2
_DROPPED_FROM_FORMAT_1 = ("_ring", "_usual_step", "_host_length", "_host_oldest")
_ROW_COUNTERS = ("_lags", "_oldest", "_next_length")
_COUNTERS = ("length", *_ROW_COUNTERS)
_JIT_TRACED = "torch.jit.trace would freeze a cache's length: use torch.export or torch.compile"
_GROWING_IN_GRAPH = "a growing KVCache cannot be compiled, exported or captured: give it a capacity"


class CacheState(BufferModule):
    """The lengths on the device are the truth. The batch size and the capacity are read off the buffers.

    `length` is the longest row's, and `_lags` says how far each row is behind it. So a write to `length` moves all.

    No buffer is made under inference mode, since it could then not be written outside it.
    """

    keys: Tensor
    values: Tensor
    key_exponents: Tensor | None
    value_exponents: Tensor | None
    _lags: Tensor
    _oldest: Tensor  # see Ring; zeros in any other cache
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
        buffers |= {name: number.new_zeros(() if name == "length" else batch, dtype=torch.int32) for name in _COUNTERS}
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer, persistent=False)
        self._derive_attributes()
        self._note_empty()

    def _derive_attributes(self) -> None:
        """Those that a pickle need not hold."""
        self._is_padded = padded_size(self.head_dim) + padded_size(self.value_dim) > self.head_dim + self.value_dim
        self._host = HostCopy()

    @property
    def length(self) -> Tensor:
        """The tokens appended so far to the longest row, as an int32 scalar on the device."""
        if "length" not in self._buffer_table():
            raise AttributeError("length")  # as `register_buffer` expects of a new name
        self._host.is_handed_out = True
        return self._counter()

    @property
    def lengths(self) -> Tensor:
        """A snapshot of each row's tokens, as int32 [B] on the device. It is negative for a row that gives NaN."""
        return self._counter() - self._lags

    @property
    def num_tokens(self) -> int:
        """`length` as an int. It waits for the GPU only if the host cannot know it, as after a graph."""
        known = self._known_rows()
        if known is None:
            raise ValueError("num_tokens is not known inside a graph: use the tensor `length`")
        return known.longest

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
        if name in (*rows.NAMES, *_COUNTERS) and isinstance(value, Tensor) and not is_compiling():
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
        known = self._host.current(old["length"])
        if drops_contents:
            new |= {name: torch.zeros_like(new[name]) for name in _COUNTERS}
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
            for name in _ROW_COUNTERS:
                self.register_buffer(name, self._buffer_table().get(name, zero).repeat(self._batch()), persistent=False)
            self._use({"_oldest": self._lengths_and_oldest(None)[1].int()})
        self._use({name: buffer.clone() for name, buffer in self.named_buffers() if buffer.is_inference()})

    def _counter(self) -> Tensor:
        """`length`, for the cache's own use."""
        counter: Tensor = self._buffer_table()["length"]
        return counter

    def _batch(self) -> int:
        batch: int = self._buffer_table()["keys"].shape[0]
        return batch

    def _kind(self) -> dict[str, Any]:
        """The constructor's arguments that two caches must share to exchange rows."""
        sizes = {"kv_heads": self.keys.shape[1], "head_dim": self.head_dim, "value_dim": self.value_dim}
        return sizes | {"sliding_window": self.sliding_window, "quantize": self.quantize, "dtype": self._number.dtype}

    def _name_of_row(self, row: int) -> str:
        return "the cache" if self._host.last.are_equal else f"row {row} of the cache"

    def _slots(self) -> int:
        slots: int = self._buffer_table()["keys"].shape[2]
        return slots

    def _rows(self) -> dict[str, Tensor]:
        buffers = self._buffer_table()
        return {name: buffers[name] for name in rows.NAMES if buffers[name] is not None}

    def _use(self, buffers: dict[str, Tensor]) -> None:
        """Adopts them all in one step, which no interrupt can divide."""
        self._buffer_table().update(buffers)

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

    def _known(self, exact: bool = False) -> Known | None:
        """None while the call is being traced or captured, where only the device knows the lengths.

        Unless it is `exact`, it may miss an uncounted write on a GPU. That is enough to size a step, whose kernels read
        the true lengths. Either way it may be only a bound.
        """
        counter = self._buffer_table()["length"]
        if self._joins_graph(counter):
            return None
        known = self._host.current(counter, exact)
        return known if known and known.longest >= 0 else self._read_valid()

    def _known_rows(self) -> Known | None:
        """Every row's length, at the price of any wait."""
        known = self._known(exact=True)
        return self._read_valid() if known and known.lags is None else known

    def _known_outside_graph(self) -> Known:
        if (known := self._known_rows()) is None:
            raise ValueError("the cache's buffers cannot move inside a graph")
        return known

    def _known_without_waiting(self) -> Known | None:
        """For a call that refuses no length. It waits only once after a write to `length`, which a ring must notice."""
        if not self._is_eager() or self._host.in_graph:
            return None
        known = self._host.current(self._counter()) or self._read()
        return self._host.current(self._counter(), exact=True) or Known(known.longest)

    def _has_equal_rows(self) -> bool:
        """As far as the host knows without a wait. An uncounted write to `length` leaves them equal."""
        known = None if is_compiling() else self._host.current(self._counter())
        return known is not None and known.are_equal

    def _read_valid(self) -> Known:
        if (known := self._read()).longest < 0:
            raise ValueError("the cache's length is negative, as after a bad count, index or rollback: reset() it")
        return known

    def _read(self) -> Known:
        """Waits for the device. A caller who set a ring's length back past its window vouches for its slots."""
        known = self._host.fetch(self._counter(), self._lags, self._oldest)
        if self.sliding_window:
            oldest = tuple(ring.oldest if ring.holds_window_of(ring.length) else 0 for ring in self._rings(known))
            if oldest != known.oldest:
                self._oldest.copy_(torch.tensor(oldest, device="cpu"))
                known = known._replace(oldest=oldest)
        return self._host.note(self._counter(), known)

    def _rings(self, known: Known) -> list[Ring]:
        assert self.sliding_window
        return [Ring(self.sliding_window, self._slots(), *row) for row in zip(known.lengths, known.oldest, strict=True)]

    def _tokens_held(self) -> list[int] | None:
        """For each row. None in a graph."""
        if (known := self._known_rows()) is None:
            return None
        if self.sliding_window:
            return [max(ring.length - ring.first_held(), 0) for ring in self._rings(known)]
        if known.longest > self._slots():
            raise ValueError(f"the cache has dropped the tokens past its {self._slots()} slots: roll them back first")
        return [max(length, 0) for length in known.lengths]

    def _lengths_and_oldest(self, known: Known | None) -> tuple[Tensor, Tensor]:
        """As int64 [B]: on the CPU from what is known, or else from the device."""
        if known is None:
            lengths, oldest = self._counter() - self._lags.long(), self._oldest.long()
        else:
            lengths, oldest = torch.tensor([known.lengths, known.oldest], dtype=torch.int64, device="cpu")
        return lengths, oldest.maximum(lengths - self._slots()) if self.sliding_window else oldest

    def _counters_for(self, lengths: Tensor, oldest: Tensor) -> tuple[Tensor, ...]:
        """`length`, `_lags` and `_oldest`, on the cache's device."""
        lengths = lengths.clamp(min=-1)
        longest = lengths.amax(0, keepdim=True) if len(lengths) else lengths.new_zeros(1)
        joined = torch.cat([longest, (longest - lengths).clamp(max=MAX_RING_POSITION), oldest]).int()
        length, *others = uploaded(joined, self.keys.device).split([1, len(lengths), len(lengths)])
        return length[0], *others

    def _set_lengths(
        self,
        lengths: Tensor,
        oldest: Tensor,
        bound: Known | None,
        targets: Sequence[Tensor] = (),
        sources: Sequence[Tensor] = (),
    ) -> None:
        """Writes them in one step with the other `targets`. `bound`, if any, holds for the new lengths too."""
        counters = self._counters_for(lengths, oldest)
        copy_all([self._counter(), self._lags, self._oldest, *targets], [*counters, *sources])
        self._note_lengths(lengths, oldest, bound)

    def _set_batch(self, lengths: Tensor, oldest: Tensor, bound: Known | None, buffers: dict[str, Tensor]) -> None:
        """Likewise, for `buffers` of another batch size."""
        length, lags, new_oldest = self._counters_for(lengths, oldest)
        counters = {name: part.clone() for name, part in zip(_COUNTERS, (length, lags, new_oldest, lags), strict=True)}
        self._use(buffers | counters)
        self._note_lengths(lengths, oldest, bound)

    def _note_lengths(self, lengths: Tensor, oldest: Tensor, bound: Known | None) -> None:
        if self._is_eager() and lengths.is_cpu:
            self._host.note(self._counter(), Known.of(lengths.tolist(), oldest.tolist()))
        elif bound:
            self._host.note(self._counter(), Known(bound.longest))

    @torch.inference_mode(False)
    def _resize_equal_batch(self, batch: int, buffers: dict[str, Tensor]) -> None:
        """It keeps `length` itself, which a caller may hold."""
        known, counter = self._host.last, self._counter()
        oldest = self._rings(known)[0].first_held() if self.sliding_window and known.oldest else 0
        counters = {name: counter.new_full((batch,), oldest if name == "_oldest" else 0) for name in _ROW_COUNTERS}
        self._host.note(counter, Known(known.longest))  # wherever this stops, the host's copy is right
        self._use(buffers | counters)
        self._host.note(counter, Known(known.longest, (0,) * batch, (oldest,) * batch))

    def _is_eager(self) -> bool:
        return not self._joins_graph(self._counter())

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
        self._host.in_graph = True
        return True

    def _note_empty(self) -> None:
        self._host.note(self._counter(), Known(0, (0,) * self._batch(), (0,) * self._batch()))


def length_for_a_step(cache: CacheState) -> int | None:
    """Unlike `num_tokens`, it waits for the GPU only where an eager step would. It is None in a graph."""
    known = cache._known()
    return None if known is None else known.longest


def counter_of(cache: CacheState) -> Tensor:
    """`length`, for a caller that never writes it through `.data` or NumPy."""
    return cache._counter()


def dtype_of(cache: CacheState) -> torch.dtype:
    """That of q, k and v, which quantized buffers do not show."""
    return cache._number.dtype
