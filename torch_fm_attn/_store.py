"""The state of a cache: its buffers, its length, and every call that changes them."""

from typing import Any

import torch
from torch import Tensor, nn

from ._arguments import DTYPES, MAX_TOKENS, as_stored, integer, integer_at_least, require_rank, require_tensors
from ._counter import HostCopy
from ._inference_only import detached
from ._padding import padded, padded_size
from ._ring import LAST_POSITION, SPARE_SLOTS, Ring
from ._slots import Slots, grown

_BROKEN_LENGTH = -(1 << 30)  # later appends leave it negative, so that the output stays NaN
_FIRST_CAPACITY = 256  # of a growing cache
_GROWING_IN_GRAPH = "a growing KVCache cannot be compiled, exported or captured: give it a capacity"


def checked_quantize(quantize: str | None) -> str | None:
    if quantize not in (None, "int8"):
        raise ValueError(f"quantize is {quantize!r}, but it must be 'int8' or None")
    return quantize


def _is_capturing(buffer: Tensor) -> bool:
    return buffer.is_cuda and torch.cuda.is_current_stream_capturing()


class KVStore(nn.Module):
    """A `KVCache` without the attention.

    What runs on every step reads `_buffers`, since a module takes a microsecond to find a buffer as an attribute. It
    passes a `length` of None in a graph, where only the device knows it.
    """

    _buffers: dict[str, Any]
    keys: Tensor
    values: Tensor
    key_exponents: Tensor | None
    value_exponents: Tensor | None
    length: Tensor
    _oldest: Tensor  # only a ring has it; see Ring
    _number: Tensor  # has the dtype of q, k and v, which codes do not show, and follows `to` and `half`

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
        rows = (integer_at_least("batch", batch, 0), integer_at_least("kv_heads", kv_heads, 1))
        value_dim = head_dim if value_dim is None else value_dim
        for name, size in (("head_dim", head_dim), ("value_dim", value_dim)):
            torch.ops.fm_attn_internal.check_head_size(name, integer(name, size))
        self.head_dim, self.value_dim = head_dim, value_dim
        self.capacity = None if capacity is None else integer_at_least("capacity", capacity, 1)
        self.sliding_window, self._ring = sliding_window, None
        if sliding_window is not None:
            window = integer_at_least("sliding_window", sliding_window, 1)
            self.capacity = integer_at_least("capacity", self.capacity or window + SPARE_SLOTS, window)
            self._ring = Ring(window, self.capacity)
        slots = self.capacity or _FIRST_CAPACITY
        if slots > MAX_TOKENS:
            raise ValueError(f"capacity is {slots}, but it must be at most {MAX_TOKENS}")
        dtype = dtype or torch.get_default_dtype()
        if dtype not in DTYPES:
            raise TypeError(f"dtype is {dtype}, but it must be float32, float16 or bfloat16")
        self.quantize = checked_quantize(quantize)
        # Inference tensors could not be written outside inference mode.
        with torch.inference_mode(False):
            sizes = [padded_size(head_dim), padded_size(value_dim)]
            self._use(Slots.empty((*rows, slots), sizes, torch.int8 if quantize else dtype, device))
            self.register_buffer("_number", torch.zeros((), dtype=dtype, device=device), persistent=False)
            for name in ("length", "_oldest") if self._ring else ("length",):
                self.register_buffer(name, torch.zeros((), dtype=torch.int32, device=device), persistent=False)
        self._host_length = HostCopy(self.length)
        self._host_oldest = HostCopy(self._oldest if self._ring else self.length)

    def extra_repr(self) -> str:
        batch, kv_heads, _, _ = self.keys.shape
        sizes = f"batch={batch}, kv_heads={kv_heads}, head_dim={self.head_dim}, capacity={self.capacity}"
        kinds = {"sliding_window": self.sliding_window, "quantize": self.quantize}
        return ", ".join([sizes, *(f"{name}={kind!r}" for name, kind in kinds.items() if kind)])

    def append(self, k: Tensor, v: Tensor) -> None:
        """Appends k [B, Hkv, T, D] and v [B, Hkv, T, Dv]."""
        length = self._known_length()
        k, v = self._new_rows(k, v)
        self._write(self._with_room(length, k.shape[2]), k, v, length)
        self._advance(length, k.shape[2])

    def rollback(self, n: int) -> None:
        """Forgets the last n tokens."""
        n = integer_at_least("n", n, 0)
        length, ring = self._known_length(), self._ring
        if length is None:
            possible = self.length >= n
            if ring:
                possible = possible & ring.holds_window_of(self.length - n, self.length, self._oldest)
                self._oldest.clamp_(min=self.length - ring.slots)
            self.length.copy_((self.length - n).where(possible, _BROKEN_LENGTH))
            return
        if n > length:
            raise ValueError(f"n is {n}, but the cache holds only {length} tokens")
        if ring:
            oldest = max(self._host_oldest.read(self._oldest), length - ring.slots)
            if not ring.holds_window_of(length - n, length, oldest):
                most = length - oldest - ring.window + 1
                raise ValueError(
                    f"n is {n}, but the ring's capacity of {ring.slots} allows a rollback of only {most} here"
                )
            self._host_oldest.note(self._oldest.fill_(oldest), oldest)
        self._host_length.note(self.length.fill_(length - n), length - n)

    def reset(self) -> None:
        """Forgets every token, and keeps the buffers."""
        eager = not self._joins_graph()
        for counter, copy in (
            (self.length, self._host_length),
            *([(self._oldest, self._host_oldest)] if self._ring else []),
        ):
            counter.zero_()
            if eager:
                copy.note(counter, 0)

    def reorder(self, indices: Tensor | list[int]) -> None:
        """Makes batch row i what row `indices[i]` was, as in beam search. Repeats are allowed."""
        indices = torch.as_tensor(indices)
        batch = self.keys.shape[0]
        if indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"indices has dtype {indices.dtype}, but it must be int32 or int64")
        if indices.shape != (batch,):
            raise ValueError(f"indices has shape {list(indices.shape)}, but it must be [{batch}]")
        length = self._known_length()
        in_range = (indices >= 0) & (indices < batch)
        if length is not None and indices.is_cpu and not in_range.all():
            raise ValueError(f"indices is {indices.tolist()}, but each must be from 0 to {batch - 1}")
        # Indices on a GPU are not read back, so there a bad one makes its row NaN.
        rows, in_range = indices.clamp(0, batch - 1).to(self.keys.device), in_range.to(self.keys.device)
        self._slots().each(lambda part: part[:, :, :length]).reorder(rows, in_range)

    def _joins_graph(self) -> bool:
        """Whether this call is being traced or captured."""
        if not (torch.compiler.is_compiling() or _is_capturing(self._buffers["length"])):
            return False
        if self.capacity is None:
            if torch.compiler.is_dynamo_compiling():
                # Dynamo answers an exception by running the function eagerly, but not from past a graph break.
                torch._dynamo.graph_break(msg=_GROWING_IN_GRAPH)
            raise ValueError(_GROWING_IN_GRAPH)
        self._host_length.in_graph = self._host_oldest.in_graph = True
        return True

    def _known_length(self) -> int | None:
        if self._joins_graph():
            return None
        length = self._host_length.read(self._buffers["length"])
        if length < 0:
            raise ValueError("the cache's length is negative, as after too long a rollback in a graph: reset() it")
        return length

    def _slots(self) -> Slots:
        buffers = self._buffers
        return Slots(buffers["keys"], buffers["values"], buffers["key_exponents"], buffers["value_exponents"])

    def _use(self, slots: Slots) -> None:
        for name, buffer in zip(Slots._fields, slots, strict=True):
            self.register_buffer(name, buffer, persistent=False)

    def _stored(self, name: str, rows: Tensor) -> Tensor:
        """q, k or v in the storage's form. Under autocast that includes its dtype, which autocast never changes."""
        require_tensors(**{name: rows})
        require_rank(name, rows, "B", "heads", "T", "D")
        number = self._buffers["_number"]
        rows = as_stored(rows, number)
        if rows.dtype != number.dtype:
            raise TypeError(f"{name} has dtype {rows.dtype}, but it must match the cache's, {number.dtype}")
        return padded(name, rows, self.value_dim if name == "v" else self.head_dim)

    def _new_rows(self, k: Tensor, v: Tensor) -> tuple[Tensor, ...]:
        return detached((self._stored("k", k), self._stored("v", v)))

    def _with_room(self, length: int | None, tokens: int) -> Slots:
        """The slots, or a larger copy that `_write` will adopt."""
        slots = self._slots()
        if length is None:
            return slots
        if length + tokens > LAST_POSITION:
            raise ValueError(f"the cache has counted {length} tokens, so {tokens} more would pass {LAST_POSITION}")
        if self._ring or length + tokens <= slots.keys.shape[2]:
            return slots
        limit = self.capacity or MAX_TOKENS
        if length + tokens > limit:
            raise ValueError(f"the cache holds {length} tokens, so {tokens} more would pass its capacity of {limit}")
        return slots.first(length).each(lambda part: grown(part, length + tokens))

    def _write(self, slots: Slots, k: Tensor, v: Tensor, length: int | None) -> None:
        """Puts k and v in the next slots. `_advance` must follow."""
        counter, is_ring = self._buffers["length"], self._ring is not None
        if length is None:
            slots.write(k, v, counter, is_ring)
            return
        slots.write(k, v, length, is_ring, counter)
        if slots.keys is not self._buffers["keys"]:
            self._use(slots)

    def _advance(self, length: int | None, tokens: int) -> None:
        """An eager write has already counted its tokens on the device."""
        if length is None:
            self.length.add_(tokens)
        else:
            self._host_length.note(self._buffers["length"], length + tokens)

    def _last_in_order(self, count: int, spare: int = 0) -> Slots:
        """A copy of a ring's last positions. Those before position 0 hold anything, as do the spare slots after."""
        places = (self.length - count + torch.arange(count + spare, device=self.length.device)) % self.keys.shape[2]
        return self._slots().each(lambda part: part.index_select(2, places))

    def _last_followed_by(self, count: int, k: Tensor, v: Tensor) -> Slots:
        copy = self._last_in_order(count, k.shape[2])
        copy.write(k, v, count)
        return copy

    def _widen(self, capacity: int) -> None:
        """Moves a ring's tokens into more slots. Eager only."""
        length = self._known_length()
        assert self._ring and length is not None
        oldest = max(self._host_oldest.read(self._oldest), length - self._ring.slots)
        kept = self._last_in_order(length - oldest)
        places = torch.arange(oldest, length, device=self.length.device) % capacity

        def widened(part: Tensor) -> Tensor:
            with torch.inference_mode(False):
                buffer = part.new_zeros(*part.shape[:2], capacity, part.shape[3])
            buffer[:, :, places] = part
            return buffer

        self._use(kept.each(widened))
        self.capacity, self._ring = capacity, Ring(self._ring.window, capacity)
        self._host_oldest.note(self._oldest.fill_(oldest), oldest)
