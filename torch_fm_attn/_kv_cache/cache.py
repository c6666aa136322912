"""What a cache does. Every call that appends is one `cache_step` op."""

from typing import Any

import torch
from torch import Tensor

from .._compat.pytorch import argument_names, copy_all, is_in_forward_mode, without_wrapper, zero_all
from .._dispatch.arguments import as_stored, flag, integer_in, needs_gradient, require_rank, tensor
from .._dispatch.call import run_public_op
from .._dispatch.inference_only import depending_on, detached
from .._dispatch.kv_view import KVView, head_size_of
from .._dispatch.options import Options, option_arguments, refuse_unknown
from .._extension.limits import MAX_RING_POSITION, MAX_TOKENS
from . import rows
from .padding import padded, padded_size, trimmed
from .state import CacheState

_step_op = torch.ops.fm_attn.cache_step.default
_eager_step_op = without_wrapper(_step_op)
_OPTIONS = {"window_size", "return_lse", *(Options.__annotations__.keys() & argument_names(_step_op))}


def _detached_values(named: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(named, detached(named.values()), strict=True))


def _unpadded(given: Any, size: int) -> Any:
    """`recent` and `view` give rows with the storage's padded head size."""
    is_padded = isinstance(given, Tensor) and given.shape[3:] == (padded_size(size),)
    return given[..., :size] if is_padded else given


class KVCache(CacheState):
    """The keys and values of one attention layer, appended in place. For inference.

    `cache(q, k, v)` appends k and v [B, Hkv, T, D], then attends causally. All batch rows advance together: pad on the
    left and pass `kv_start`. A call that raises or is interrupted happens whole or not at all.

    Args:
        capacity: With None the cache grows as needed, in eager mode only. With a number no step moves the buffers,
            so one compiled graph or CUDA graph serves every step. An eager append past it raises. Inside a graph the
            excess tokens are dropped but counted, and the output is NaN until a `rollback` or `reset`.
        value_dim: The values' head size, if it is not `head_dim`.
        sliding_window: Makes the cache a ring, in which each query sees itself and the `sliding_window - 1` tokens
            before it, at any length. `capacity` then defaults to 16 more, and bounds how far back `rollback` and
            `attend` can go.
        quantize: With "int8" or "int4", keys and values are stored in 8 or 4 bits, which the kernels read directly. A
            pair such as ("int8", "int4") is for the keys and the values. q, k, v and the output still have `dtype`.
    """

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """Appends k and v, then attends q with `attend`'s options."""
        if not self._takes_as_they_are(q, k, v):
            q, k, v = self._as_stored("q", q), self._as_stored("k", k), self._as_stored("v", v)
        return self._step(q, k, v, options)

    def append(self, k: Tensor, v: Tensor) -> None:
        """Appends k [B, Hkv, T, D] and v [B, Hkv, T, Dv]."""
        if not self._takes_as_they_are(k, k, v):
            k, v = self._as_stored("k", k), self._as_stored("v", v)
        self._step(None, k, v, {})

    def attend(self, q: Tensor, **options: Any) -> Any:
        """Attends q [B, H, T, D], the last T tokens appended.

        The options are `attention`'s `scale`, `softcap`, `sinks`, `alibi_slopes`, `kv_start` and `return_lse`. Without
        a ring there are also `window_size`, and a `mask` whose last dimension covers at least the tokens so far.
        """
        q, window = self._as_stored("q", q), self.sliding_window or 0
        # Attending dense storage needs no length, which is not worth a wait for the GPU.
        length = None if self._host_length.in_graph and not window else self._known_length()
        if length is not None and self._may_refuse(q, length, 0, options):
            length = self.num_tokens
        is_held = self._holds_window_of(q.shape[2], length, 0) if window else None
        wants_lse, named = self._arguments(q, options)
        state = (*detached([q]), *map(self._buffer_table().get, (*rows.NAMES, "length")), length, window)
        result = run_public_op(torch.ops.fm_attn.cache_attend.default, state, _detached_values(named), wants_lse)
        out, lse = result if wants_lse else (result, None)
        return depending_on(self._finished(out, lse, is_held), q, *named.values())

    def rollback(self, n: int) -> None:
        """Forgets the last n tokens."""
        n, length, counter = integer_in("n", n, 0), self._known_length(exact=True), self._counter()
        ring = self._ring(length) if self.sliding_window else None
        if length is None:
            is_possible = counter >= n
            if ring:
                is_possible = is_possible & ring.holds_window_of(counter - n)
                self._oldest.clamp_(min=counter - ring.slots)
            counter.copy_((counter - n).where(is_possible, -1))
            return
        if n > length:
            raise ValueError(f"n is {n}, but the cache holds only {length} tokens")
        if ring:
            if not ring.holds_window_of(length - n):
                longest = length - ring.first_held() - ring.window + 1
                raise ValueError(
                    f"n is {n}, but the ring's capacity of {ring.slots} allows a rollback of only {longest} here"
                )
            self._host_oldest.note(self._oldest.fill_(ring.first_held()), ring.first_held())
        self._host_length.note(counter.sub_(n), length - n)

    def reset(self) -> None:
        """Forgets every token, and keeps the buffers."""
        counter = self._counter()
        is_eager = not self._joins_graph(counter)
        zero_all([counter, self._oldest] if self.sliding_window else [counter])
        if is_eager:
            self._note(0, 0)

    def reorder(self, indices: Tensor | list[int]) -> None:
        """Makes batch row i what row `indices[i]` was, as in beam search. Repeats are allowed.

        Another number of indices becomes the batch size. That moves the buffers, so a graph cannot do it.
        """
        indices, batch, is_eager = torch.as_tensor(indices), self.keys.shape[0], not self._joins_graph(self._counter())
        if indices.dtype not in (torch.int32, torch.int64):
            raise TypeError(f"indices has dtype {indices.dtype}, but it must be int32 or int64")
        require_rank("indices", indices, "rows")
        is_valid = (indices >= 0) & (indices < batch)
        if is_eager and indices.is_cpu and not is_valid.all():
            raise ValueError(f"indices is {indices.tolist()}, but each must be from 0 to {batch - 1}")
        # Indices on a GPU are not read back, so there a bad one makes its row NaN.
        choice = indices.clamp(0, batch - 1).to(self.keys.device), is_valid.to(self.keys.device)
        if len(indices) == batch:
            # Copying the free slots too costs less than a wait for the length.
            length = self._host_length.current(self._counter(), exact=True) if is_eager else None
            live = [part[:, :, :length] for part in self._rows().values()]
            copy_all(live, [rows.selected(part, *choice) for part in live])
        elif not is_eager:
            raise ValueError(f"indices has {len(indices)} entries, but a graph must keep the batch size, {batch}")
        else:
            with torch.inference_mode(False):
                self._use({name: rows.selected(part, *choice) for name, part in self._rows().items()})

    def reserve(self, capacity: int) -> None:
        """Makes room for at least this many tokens, and keeps those that it holds. The buffers move if they grow."""
        slots, length = integer_in("capacity", capacity, 0, MAX_TOKENS), self.num_tokens
        self._resize(max(slots, self._slots()), length)

    def view(self) -> KVView:
        """The cache's own buffers and length, to be read. Head sizes are padded with zeros to a multiple of 8."""
        buffers, is_ring = self._buffer_table(), bool(self.sliding_window)
        exponents = buffers["key_exponents"], buffers["value_exponents"]
        return KVView(buffers["keys"], buffers["values"], buffers["length"], None, is_ring, *exponents)

    def recent(self, n: int | None = None, k: Tensor | None = None, v: Tensor | None = None) -> KVView:
        """A dense copy of the last n tokens, oldest first. Any k and v follow them, as the cache would store them.

        Without n it has all that the cache holds. Inside a graph the cache may hold fewer than n, and the copy's
        `kv_len` then says how many of its slots count.
        """
        held, counter, slots = self._tokens_held(), self._counter(), self._slots()
        limit = slots if held is None else held
        n = limit if n is None else integer_in("n", n, 0, limit)
        new = () if k is v is None else self._new_rows(k, v)
        tokens = new[0].shape[2] if new else 0
        past: Any = n if held is not None else (counter - self._buffer_table().get("_oldest", 0)).clamp(0, n)
        places = torch.arange(n + tokens, device=counter.device) + (counter - past)
        parts: Any = {name: part.index_select(2, places % slots) for name, part in self._rows().items()}
        keys, values, *exponents = map(parts.get, rows.NAMES)
        if new:
            position = (0, past) if held is None else (n, None)
            torch.ops.fm_attn.cache_append.default(*new, keys, values, *position, False, None, *exponents)
        return KVView(keys, values, past + tokens if held is None else None, None, False, *exponents)

    def overwrite(self, k: Tensor, v: Tensor) -> None:
        """Replaces the keys and values of the last T tokens with k [B, Hkv, T, D] and v [B, Hkv, T, Dv]."""
        if needs_gradient(k, v):
            raise ValueError("k or v requires a gradient, but a KVCache is for inference only: detach() them")
        k, v = _unpadded(k, self.head_dim), _unpadded(v, self.value_dim)
        (k, v), held = self._new_rows(k, v), self._tokens_held()
        if held is not None and k.shape[2] > held:
            raise ValueError(f"k has {k.shape[2]} tokens, but the cache holds only {held}")
        keys, values, *exponents = map(self._buffer_table().get, rows.NAMES)
        first, is_ring = self._counter() - k.shape[2], bool(self.sliding_window)
        torch.ops.fm_attn.cache_append.default(k, v, keys, values, 0, first, is_ring, None, *exponents)

    def _tokens_held(self) -> int | None:
        """None in a graph."""
        length = self._known_length(exact=True)
        if length is None:
            return None
        if self.sliding_window:
            return length - self._ring(length).first_held()
        if length > self._slots():
            raise ValueError(f"the cache has dropped the tokens past its {self._slots()} slots: roll them back first")
        return length

    def _new_rows(self, k: Any, v: Any) -> tuple[Tensor, ...]:
        """For `cache_append`, whose own messages would name a `k_cache` that the caller never passed."""
        k, v = detached([self._as_stored("k", k), self._as_stored("v", v)])
        for name, given, stored in (("k", k, self.keys), ("v", v, self.values)):
            sizes = {"batch size": stored.shape[0], "head count": stored.shape[1], "head size": head_size_of(stored)}
            for dim, (what, size) in zip((0, 1, 3), sizes.items(), strict=True):
                if given.shape[dim] != size:
                    raise ValueError(f"{name} has {what} {given.shape[dim]}, but it must match the cache's, {size}")
            if given.device != stored.device:
                raise ValueError(f"{name} is on {given.device}, but it must be on the cache's device, {stored.device}")
        return k, v

    def _takes_as_they_are(self, q: Any, k: Any, v: Any) -> bool:
        """Whether `_as_stored` has nothing to do that the op does not. It takes a fraction of the time."""
        if not type(q) is type(k) is type(v) is Tensor or self._is_padded or is_in_forward_mode():
            return False
        return q.ndim == k.ndim == 4 and q.dtype == k.dtype == v.dtype == self._buffer_table()["_number"].dtype

    def _as_stored(self, name: str, given: Any) -> Tensor:
        """q, k or v in the storage's form. Under autocast that includes its dtype, which autocast never changes."""
        require_rank(name, tensor(name, given), "B", "heads", "T", "D")
        given = as_stored(given, self._number)
        if given.dtype != self._number.dtype:
            raise TypeError(
                f"{name} has dtype {given.dtype}, but it must match the cache's, {self._number.dtype}: convert it, or "
                "make the cache with that dtype="
            )
        return padded(name, given, self.value_dim if name == "v" else self.head_dim)

    def _step(self, q: Any, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        """Without q it only appends."""
        buffers, window = self._buffer_table(), self.sliding_window or 0
        keys, counter, tokens = buffers["keys"], buffers["length"], k.shape[2]
        length = None if self._joins_graph(counter) else self._host_length.current(counter) or self._known_length()
        if length is not None and length + tokens > (MAX_RING_POSITION if window else keys.shape[2]):
            return self._make_room_and_step(q, k, v, options)
        is_held = None
        if (window and q is not None and q.shape[2] > tokens) or "mask" in options:
            if length is not None and self._may_refuse(q, length, tokens, options):
                length = self.num_tokens
            is_held = self._holds_window_of(q.shape[2], length, tokens) if window else None
        wants_lse, named = self._arguments(q, options) if options or self._is_padded else (False, options)
        lse = q.new_empty(q.shape[:3], dtype=torch.float32) if wants_lse else None

        inputs = (q, k, v, *named.values()) if named else (q, k, v)
        has_gradient = needs_gradient(*inputs)
        if has_gradient:
            (q, k, v), named = detached(inputs[:3]), _detached_values(named)
        values, k_exponents, v_exponents = buffers["values"], buffers["key_exponents"], buffers["value_exponents"]
        op, next_length = _step_op if length is None else _eager_step_op, buffers["_next_length"]
        out = op(q, keys, values, k_exponents, v_exponents, counter, length, window, k, v, next_length, lse, **named)
        if length is not None:
            self._host_length.note(counter, length + tokens)
        if q is None:
            return None
        result = self._finished(out, lse, is_held) if wants_lse or self._is_padded or is_held is not None else out
        return depending_on(result, *inputs) if has_gradient else result

    def _arguments(self, q: Any, given: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
        """Whether the lse is wanted, and the op's options."""
        refuse_unknown(given, _OPTIONS)
        wants_lse = "return_lse" in given and flag("return_lse", given.pop("return_lse"))
        if self._is_padded and given.get("scale") is None and padded_size(self.head_dim) != self.head_dim:
            given["scale"] = self.head_dim**-0.5  # not the padded size's
        return wants_lse, option_arguments(given, q)

    def _finished(self, out: Tensor, lse: Tensor | None, is_held: Tensor | None) -> Any:
        out = trimmed(out, self.value_dim) if self._is_padded else out
        if is_held is not None:
            out, lse = out.where(is_held, torch.nan), None if lse is None else lse.where(is_held, torch.nan)
        return out if lse is None else (out, lse)

    def _may_refuse(self, q: Tensor, length: int, tokens: int, options: dict[str, Any]) -> bool:
        """Whether the call could be refused for that length, in which case the device must have the last word."""
        if self.sliding_window:
            return not self._ring(length, tokens).holds_window_of(length + tokens - q.shape[2])
        mask = options.get("mask")
        return isinstance(mask, Tensor) and mask.dim() > 0 and 1 != mask.shape[-1] < length + tokens

    def _holds_window_of(self, queries: int, length: int | None, tokens: int) -> Tensor | None:
        """Refuses queries whose keys the ring has overwritten. A graph cannot raise, so there it gives a flag."""
        if queries <= tokens:
            return None
        ring = self._ring(length, tokens)
        is_held = ring.holds_window_of(ring.length - queries)
        if length is not None and not is_held:
            raise ValueError(
                f"q has {queries} tokens, but a ring of capacity {ring.slots} no longer holds the first one's window: "
                "attend as you append, with cache(q, k, v), or raise the capacity"
            )
        return is_held if length is None else None

    def _make_room_and_step(self, q: Any, k: Tensor, v: Tensor, options: dict[str, Any]) -> Any:
        """Growing comes first and keeps every token, so the cache is whole wherever this stops."""
        before, tokens, length = self._rows(), k.shape[2], self._host_length.last
        limit = MAX_RING_POSITION if self.sliding_window else self.capacity or MAX_TOKENS
        if length + tokens > limit:
            length = self._read_length()  # the device has the last word
            if length + tokens > limit:
                bound = limit if self.sliding_window else f"its capacity of {limit}"
                raise ValueError(f"the cache holds {length} tokens, so {tokens} more would pass {bound}")
        if self._grows:
            self._resize(rows.grown_capacity(length + tokens), length)
        try:
            return self._step(q, k, v, options)
        except (TypeError, ValueError):  # the op refuses before it writes
            self._use(before)
            raise
