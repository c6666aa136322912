"""What a cache does. Every call that appends is one `cache_step` op."""

from collections.abc import Sequence
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor

from .._compat.pytorch import argument_names, is_in_forward_mode, without_wrapper
from .._dispatch.arguments import as_stored, flag, integer_in, needs_gradient, require_rank, tensor
from .._dispatch.call import run_public_op
from .._dispatch.inference_only import depending_on, detached
from .._dispatch.kv_view import KVView, head_size_of
from .._dispatch.options import Options, option_arguments, refuse_unknown
from .._dispatch.prepared_mask import mask_tensor
from .._dispatch.stats import count_call
from .._extension.limits import MAX_RING_POSITION, MAX_TOKENS
from . import files, rows
from .batch import CacheBatch
from .host_copy import Known
from .padding import padded, padded_size, trimmed
from .per_row import Integers, for_each_row, on_device
from .ring import Ring

_step_op = torch.ops.fm_attn.cache_step.default
_eager_step_op = without_wrapper(_step_op)
_ROTARY = {"rotary_cos": tensor, "rotary_sin": tensor, "rotary_interleaved": flag}
_OPTIONS = {
    "window_size",
    "return_lse",
    "counts",
    *_ROTARY,
    *(Options.__annotations__.keys() & argument_names(_step_op)),
}


def _detached_values(named: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(named, detached(named.values()), strict=True))


def _unpadded(given: Any, size: int) -> Any:
    """`recent` and `view` give rows with the storage's padded head size."""
    is_padded = isinstance(given, Tensor) and given.shape[3:] == (padded_size(size),)
    return given[..., :size] if is_padded else given


class KVCache(CacheBatch):
    """The keys and values of one attention layer, appended in place. For inference.

    `cache(q, k, v)` appends k and v [B, Hkv, T, D], then attends causally. Each batch row has its own length, and
    behaves as a cache of batch 1 would. A call that raises or is interrupted happens whole or not at all.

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

    def append(
        self,
        k: Tensor,
        v: Tensor,
        *,
        counts: Sequence[int] | Tensor | None = None,
        rotary_cos: Tensor | None = None,
        rotary_sin: Tensor | None = None,
        rotary_interleaved: bool = False,
    ) -> None:
        """Appends k [B, Hkv, T, D] and v [B, Hkv, T, Dv].

        Args:
            counts: Only the first `counts[b]` tokens of row b are real, and the others are not stored.
            rotary_cos, rotary_sin, rotary_interleaved: As in `append_kv`. They rotate k by each row's own positions.
        """
        if not self._takes_as_they_are(k, k, v):
            k, v = self._as_stored("k", k), self._as_stored("v", v)
        options: dict[str, Any] = {} if counts is None else {"counts": counts}
        if rotary_cos is not None or rotary_sin is not None or rotary_interleaved is not False:
            options |= {"rotary_cos": rotary_cos, "rotary_sin": rotary_sin, "rotary_interleaved": rotary_interleaved}
        self._step(None, k, v, options)

    def attend(self, q: Tensor, **options: Any) -> Any:
        """Attends q [B, H, T, D], the last T tokens appended.

        The options are `attention`'s `scale`, `softcap`, `sinks`, `alibi_slopes`, `kv_start` and `return_lse`. Without
        a ring there are also `window_size`, and a `mask` whose last dimension covers at least the tokens so far.
        With `counts`, only the first `counts[b]` queries of row b are real, and the others give zeros. `rotary_cos`,
        `rotary_sin` and `rotary_interleaved` rotate q.
        """
        q, window = self._as_stored("q", q), self.sliding_window or 0
        counts = self._counts_in(options, q.shape[2])
        queries = q.shape[2] if counts is None else counts
        # Attending dense storage needs no length, which is not worth a wait for the GPU.
        known = None if self._host.in_graph and not window else self._known()
        if known and self._may_refuse(queries if window else None, known, options):
            known = self._read_valid()
        is_held = self._holds_windows(queries, known, 0) if window else None
        wants_lse, named = self._arguments(q, options, counts)
        view, longest = self.view(), None if known is None else known.longest
        state = (*detached([q]), view.k, view.v, view.k_exponents, view.v_exponents, view.kv_len, longest, window)
        result = run_public_op(torch.ops.fm_attn.cache_attend.default, state, _detached_values(named), wants_lse)
        out, lse = result if wants_lse else (result, None)
        return depending_on(self._finished(out, lse, is_held), q, *named.values())

    def reserve(self, capacity: int) -> None:
        """Makes room for at least this many tokens, and keeps those that it holds. The buffers move if they grow."""
        slots = integer_in("capacity", capacity, 0, MAX_TOKENS)
        self._resize(max(slots, self._slots()), self._known_outside_graph())

    def save(self, path: files.FilePath) -> None:
        """Writes the live tokens as a safetensors file. A failed write leaves any earlier file whole."""
        files.write(path, [files.saved_layer(self)])

    @classmethod
    def load(
        cls,
        path: files.FilePath,
        *,
        device: torch.device | str | None = None,
        capacity: int | EllipsisType | None = ...,
    ) -> "KVCache":
        """Reads what `save` wrote, onto `device` or else the default one. `capacity` defaults to the saved one."""
        layers, model = files.read(path)
        if model is not None or len(layers) != 1 or layers[0] is None:
            raise ValueError(f"{path} holds a whole model's cache: load it with hf.Cache.load")
        return files.restored(cls, layers[0], device, capacity)

    def view(self) -> KVView:
        """The cache's own buffers, to be read. Head sizes are padded with zeros to a multiple of 8."""
        buffers, is_ring = self._buffer_table(), bool(self.sliding_window)
        exponents = buffers["key_exponents"], buffers["value_exponents"]
        kv_len = buffers["length"] if self._has_equal_rows() else self.lengths
        return KVView(buffers["keys"], buffers["values"], kv_len, None, is_ring, *exponents)

    def recent(self, n: int | None = None, k: Tensor | None = None, v: Tensor | None = None) -> KVView:
        """A dense copy of each row's last n tokens, oldest first. Any k and v follow them, as they would be stored.

        Without n it has all that the cache holds. Where rows differ, or inside a graph, a row may hold fewer than n.
        The copy's `kv_len` then says how many of its slots count.
        """
        held = self._tokens_held()
        limit = self._slots() if held is None else max(held, default=0)
        n = limit if n is None else integer_in("n", n, 0, limit)
        new = () if k is v is None else self._new_rows(k, v)
        tokens = new[0].shape[2] if new else 0
        are_equal = held is not None and self._host.last.are_equal
        ends = self._counter() if are_equal else self.lengths
        past: Any = n if are_equal else (ends - self._oldest).clamp(0, n).where(ends >= 0, -1)
        positions = torch.arange(n + tokens, device=ends.device) + (ends - past)[..., None]
        parts: Any = {name: rows.at_positions(part, positions) for name, part in self._rows().items()}
        keys, values, *exponents = map(parts.get, rows.NAMES)
        if new:
            position = (n, None) if are_equal else (0, past)
            torch.ops.fm_attn.cache_append.default(*new, keys, values, *position, False, None, *exponents)
        kv_len = None if are_equal else (past + tokens).where(past >= 0, -1)
        return KVView(keys, values, kv_len, None, False, *exponents)

    def overwrite(self, k: Tensor, v: Tensor) -> None:
        """Replaces the keys and values of each row's last T tokens with k [B, Hkv, T, D] and v [B, Hkv, T, Dv]."""
        if needs_gradient(k, v):
            raise ValueError("k or v requires a gradient, but a KVCache is for inference only: detach() them")
        k, v = _unpadded(k, self.head_dim), _unpadded(v, self.value_dim)
        (k, v), held = self._new_rows(k, v), self._tokens_held()
        if held and k.shape[2] > min(held):
            holder = self._name_of_row(held.index(min(held)))
            raise ValueError(f"k has {k.shape[2]} tokens, but {holder} holds only {min(held)}")
        keys, values, *exponents = map(self._buffer_table().get, rows.NAMES)
        first, is_ring = self.lengths - k.shape[2], bool(self.sliding_window)
        torch.ops.fm_attn.cache_append.default(k, v, keys, values, 0, first, is_ring, None, *exponents)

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
        buffers, window, tokens = self._buffer_table(), self.sliding_window, k.shape[2]
        counts = self._counts_in(options, tokens) if "counts" in options else None
        known = self._known()
        if known is None:
            return self._run_step(q, k, v, options, counts, None)
        after = known.after(tokens, counts)
        queries = q.shape[2] if window and q is not None and q.shape[2] > tokens else None
        may_refuse = (options or queries) and self._may_refuse(queries, after, options)
        if may_refuse or after.longest > (MAX_RING_POSITION if window else buffers["keys"].shape[2]):
            return self._make_room_and_step(q, k, v, options, counts, bool(may_refuse))
        return self._run_step(q, k, v, options, counts, after)

    def _run_step(
        self, q: Any, k: Tensor, v: Tensor, options: dict[str, Any], counts: Integers | None, after: Known | None
    ) -> Any:
        """`after` is what the host will know once the step is done."""
        buffers, window, is_held = self._buffer_table(), self.sliding_window or 0, None
        if window and q is not None and q.shape[2] > k.shape[2]:
            is_held = self._holds_windows(q.shape[2], after, k.shape[2])
        has_options = options or counts is not None or self._is_padded
        wants_lse, named = self._arguments(q, options, counts) if has_options else (False, options)
        lse = q.new_empty(q.shape[:3], dtype=torch.float32) if wants_lse else None

        inputs = (q, k, v, *named.values()) if named else (q, k, v)
        has_gradient = needs_gradient(*inputs)
        if has_gradient:
            (q, k, v), named = detached(inputs[:3]), _detached_values(named)
        stored = buffers["keys"], buffers["values"], buffers["key_exponents"], buffers["value_exponents"]
        op, longest = (_step_op, None) if after is None else (_eager_step_op, after.longest)
        counter, row_counters = buffers["length"], (buffers["_lags"], buffers["_oldest"], buffers["_next_length"])
        out = op(q, *stored, counter, longest, window, k, v, *row_counters, lse, **named)
        if after is not None:
            self._host.note(counter, after)
        if q is None:
            return None
        count_call()
        result = self._finished(out, lse, is_held) if wants_lse or self._is_padded or is_held is not None else out
        return depending_on(result, *inputs) if has_gradient else result

    def _counts_in(self, options: dict[str, Any], tokens: int) -> Integers | None:
        """Takes them out of the options."""
        given = options.pop("counts", None)
        return None if given is None else for_each_row("counts", given, self._batch(), self._is_eager(), tokens)

    def _arguments(self, q: Any, given: dict[str, Any], counts: Integers | None) -> tuple[bool, dict[str, Any]]:
        """Whether the lse is wanted, and the op's options."""
        refuse_unknown(given, _OPTIONS)
        wants_lse = "return_lse" in given and flag("return_lse", given.pop("return_lse"))
        if self._is_padded and given.get("scale") is None and padded_size(self.head_dim) != self.head_dim:
            given["scale"] = self.head_dim**-0.5  # not the padded size's
        own = {} if counts is None else {"counts": on_device(counts, self._buffer_table()["_lags"].device)}
        if "rotary_cos" in given or "rotary_sin" in given or "rotary_interleaved" in given:
            own |= self._rotary_in(given)
        named = option_arguments(given, q)
        return wants_lse, named | own if own else named

    def _rotary_in(self, options: dict[str, Any]) -> dict[str, Any]:
        """Takes them out of the options."""
        given = {name: options.pop(name, None) for name in _ROTARY}
        rotary: dict[str, Any] = {
            name: _ROTARY[name](name, value) for name, value in given.items() if value is not None
        }
        table = rotary.get("rotary_cos")
        if self._is_padded and table is not None and table.dim() == 2 and 2 * table.shape[1] > self.head_dim:
            raise ValueError(f"rotary_cos has {table.shape[1]} pairs, but the head size is only {self.head_dim}")
        return rotary

    def _finished(self, out: Tensor, lse: Tensor | None, is_held: Tensor | None) -> Any:
        out = trimmed(out, self.value_dim) if self._is_padded else out
        if is_held is not None:
            out = out.where(is_held.view(-1, 1, 1, 1), torch.nan)
            lse = None if lse is None else lse.where(is_held.view(-1, 1, 1), torch.nan)
        return out if lse is None else (out, lse)

    def _may_refuse(self, ring_queries: int | Integers | None, after: Known, options: dict[str, Any]) -> bool:
        """Whether the call could be refused at those lengths, in which case the device must have the last word."""
        mask, table = options.get("mask"), options.get("rotary_cos")
        mask = None if mask is None else mask_tensor("mask", mask)
        if mask is not None and mask.dim() > 0 and 1 != mask.shape[-1] < after.longest:
            return True
        if table is not None and isinstance(table, Tensor) and table.dim() > 0 and table.shape[0] < after.longest:
            return True
        return ring_queries is not None and self._has_lost_a_window(ring_queries, after) is True

    def _has_lost_a_window(self, queries: int | Integers, after: Known | None) -> bool | None:
        """Whether the ring has overwritten keys that a row's last queries see. None if only the device knows."""
        if after is None or after.lags is None or isinstance(queries, Tensor):
            return None
        pairs = zip(
            self._rings(after), queries if isinstance(queries, list) else [queries] * self._batch(), strict=True
        )
        return any(ring.length >= 0 and not ring.holds_window_of(ring.length - count) for ring, count in pairs)

    def _holds_windows(self, queries: int | Integers, after: Known | None, new_tokens: int) -> Tensor | None:
        """Refuses queries whose keys the ring has overwritten. If the host cannot tell, it gives flags [B]."""
        assert self.sliding_window
        has_lost = self._has_lost_a_window(queries, after)
        if has_lost:
            most = max(queries) if isinstance(queries, list) else queries
            raise ValueError(
                f"q has {most} tokens, but a ring of capacity {self._slots()} no longer holds the first one's window: "
                "attend as you append, with cache(q, k, v), or raise the capacity"
            )
        if has_lost is not None:
            return None
        ring = Ring(self.sliding_window, self._slots(), self.lengths + new_tokens, self._oldest)
        counts = on_device(queries, self._lags.device) if isinstance(queries, (list, Tensor)) else queries
        is_held: Tensor = ring.holds_window_of(ring.length - counts)
        return is_held

    def _make_room_and_step(
        self, q: Any, k: Tensor, v: Tensor, options: dict[str, Any], counts: Integers | None, may_refuse: bool
    ) -> Any:
        """Growing comes first and keeps every token, so the cache is whole wherever this stops."""
        before, tokens, known = self._rows(), k.shape[2], self._host.last
        limit = MAX_RING_POSITION if self.sliding_window else self.capacity or MAX_TOKENS
        after = known.after(tokens, counts)
        if may_refuse or known.lags is None or after.longest > limit:  # the device has the last word
            known = self._read_valid()
            after = known.after(tokens, counts.tolist() if isinstance(counts, Tensor) else counts)
        if after.longest > limit:
            row = after.lengths.index(after.longest) if after.lags else 0
            length = known.lengths[row] if known.lags else known.longest
            bound = limit if self.sliding_window else f"its capacity of {limit}"
            if length > limit:
                raise ValueError(
                    f"{self._name_of_row(row)} holds {length} tokens, past {bound}: roll it back or reset it"
                )
            raise ValueError(
                f"{self._name_of_row(row)} holds {length} tokens, so {after.longest - length} more would pass {bound}"
            )
        # For counts on a GPU this is their bound, so that the next step need not read them.
        needed = known.after(tokens, counts).longest
        if self._grows and needed > self._slots():
            self._resize(rows.grown_capacity(needed), known)
        try:
            return self._run_step(q, k, v, options, counts, after)
        except (TypeError, ValueError):  # the op refuses before it writes
            self._use(before)
            raise
