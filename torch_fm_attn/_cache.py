from typing import Any

import torch
from torch import Tensor, nn

from ._arguments import (
    DTYPES,
    MAX_TOKENS,
    autocast_dtype,
    flag,
    integer,
    integer_at_least,
    require_rank,
    require_tensors,
)
from ._attention import attention_op, needs_gradient, op_arguments, run_op
from ._counter import HostCopy
from ._inference_only import depending_on, detached
from ._padding import padded, padded_size, trimmed
from ._ring import LAST_POSITION, SPARE_SLOTS, Ring, counted_from

_BROKEN_LENGTH = -(1 << 30)  # later appends leave it negative, so that the output stays NaN
_FIRST_CAPACITY = 256  # of a growing cache
_GROWING_IN_GRAPH = "a growing KVCache cannot be compiled, exported or captured: give it a capacity"
_OPTIONS = ("scale", "softcap", "sinks", "alibi_slopes", "kv_start", "return_lse", "window_size", "mask")


class KVCache(nn.Module):
    """The keys and values of one attention layer, appended in place. For inference.

    `cache(q, k, v)` appends k and v [B, Hkv, T, D], then attends causally. All batch rows advance together: pad on the
    left and pass `kv_start`.

    Args:
        capacity: With None the cache grows as needed, in eager mode only. With a number its buffers never move, so one
            compiled graph or CUDA graph serves every step. An eager append past it raises. Inside a graph the excess
            tokens are dropped but counted, and the output is NaN until a `rollback` or `reset`.
        value_dim: The values' head size, if it is not `head_dim`.
        sliding_window: Makes the cache a ring, in which each query sees itself and the `sliding_window - 1` tokens
            before it, at any length. `capacity` then defaults to 16 more, and bounds how far back `rollback` and
            `attend` can reach.

    Attributes:
        length: An int32 scalar on the device: the tokens appended so far.
    """

    keys: Tensor
    values: Tensor
    length: Tensor
    _oldest: Tensor  # only a ring has it; see Ring

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        capacity: int | None = None,
        *,
        value_dim: int | None = None,
        sliding_window: int | None = None,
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
        # Inference tensors could not be written outside inference mode.
        with torch.inference_mode(False):
            for name, dim in (("keys", head_dim), ("values", value_dim)):
                buffer = torch.empty(*rows, slots, padded_size(dim), dtype=dtype, device=device)
                self.register_buffer(name, buffer, persistent=False)
            for name in ("length", "_oldest") if self._ring else ("length",):
                self.register_buffer(name, torch.zeros((), dtype=torch.int32, device=device), persistent=False)
        self._host_length = HostCopy(self.length)
        self._host_oldest = HostCopy(self._oldest if self._ring else self.length)

    def extra_repr(self) -> str:
        batch, kv_heads, _, _ = self.keys.shape
        window = f", sliding_window={self.sliding_window}" if self._ring else ""
        return f"batch={batch}, kv_heads={kv_heads}, head_dim={self.head_dim}, capacity={self.capacity}{window}"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """Appends k and v, then attends q with `attend`'s options. A refused call leaves the cache unchanged."""
        queries, tokens = _tokens_of("q", q), _tokens_of("k", k)
        length = self._known_length()
        if length is not None:
            self._check_attention(q, length + tokens, options)
        if self._ring and queries <= tokens and self._ring.may_overwrite_own_keys(length, tokens, queries):
            result = self._append_and_attend_a_copy(self._ring, q, k, v, length, options)
        else:
            kv_len = (self.length if length is None else length) + tokens
            if queries > tokens:
                kv_len = self._within_reach(kv_len, queries)
            self._write(k, v, length)
            result = self._attend(q, kv_len, options)
        self._advance(length, tokens)
        return depending_on(result, k, v) if k.requires_grad or v.requires_grad else result

    def append(self, k: Tensor, v: Tensor) -> None:
        """Appends k [B, Hkv, T, D] and v [B, Hkv, T, Dv]."""
        tokens, length = _tokens_of("k", k), self._known_length()
        self._write(k, v, length)
        self._advance(length, tokens)

    def attend(self, q: Tensor, **options: Any) -> Any:
        """Attends q [B, H, T, D], the last T tokens appended.

        The options are `attention`'s `scale`, `softcap`, `sinks`, `alibi_slopes`, `kv_start` and `return_lse`. Without
        a ring there are also `window_size`, and a `mask` whose last dimension covers at least the tokens so far.
        """
        queries = _tokens_of("q", q)
        length = None if self._host_length.in_graph and not self._ring else self._known_length()
        overfull = length is not None and length > self.keys.shape[2] and not self._ring
        return self._attend(
            q, self._within_reach(self.length if length is None or overfull else length, queries), options
        )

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
        self._advance(length, -n)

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
        for buffer in (self.keys, self.values):
            live = buffer[:, :, :length]
            live.copy_(live.index_select(0, rows).where(in_range.view(-1, 1, 1, 1), torch.nan))

    def _joins_graph(self) -> bool:
        """Whether this call is being traced or captured."""
        if not (torch.compiler.is_compiling() or (self.length.is_cuda and torch.cuda.is_current_stream_capturing())):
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
        length = self._host_length.read(self.length)
        if length < 0:
            raise ValueError("the cache's length is negative, as after too long a rollback in a graph: reset() it")
        return length

    def _stored(self, name: str, rows: Tensor) -> Tensor:
        """q, k or v in the storage's form. Under autocast that includes its dtype, which autocast never changes."""
        rows = rows if autocast_dtype(rows) is None else rows.to(self.keys.dtype)
        return padded(name, rows, self.value_dim if name == "v" else self.head_dim)

    def _write(self, k: Tensor, v: Tensor, length: int | None) -> None:
        """Puts k and v in the next slots, where they count for nothing until `_advance`."""
        require_tensors(v=v)
        tokens = k.shape[2]
        if length is not None and length + tokens > LAST_POSITION:
            raise ValueError(f"the cache has counted {length} tokens, so {tokens} more would pass {LAST_POSITION}")
        grows = length is not None and length + tokens > self.keys.shape[2] and not self._ring
        keys, values = self._grown(length or 0, tokens) if grows else (self.keys, self.values)
        k, v = (
            self._stored(name, rows.detach() if rows.requires_grad else rows) for name, rows in (("k", k), ("v", v))
        )
        torch.ops.fm_attn.cache_append.default(k, v, keys, values, 0, self.length, self._ring is not None)
        if grows:
            self.keys, self.values = keys, values

    def _grown(self, length: int, tokens: int) -> list[Tensor]:
        limit = self.capacity or MAX_TOKENS
        if length + tokens > limit:
            raise ValueError(f"the cache holds {length} tokens, so {tokens} more would pass its capacity of {limit}")
        return [grown(buffer[:, :, :length], length + tokens) for buffer in (self.keys, self.values)]

    def _advance(self, length: int | None, tokens: int) -> None:
        self.length.add_(tokens)
        if length is not None:
            self._host_length.note(self.length, length + tokens)

    def _within_reach(self, kv_len: int | Tensor, queries: int) -> int | Tensor:
        """Refuses queries whose keys a ring has overwritten: by raising, or in a graph with an invalid length."""
        if not self._ring:
            return kv_len
        if isinstance(kv_len, Tensor):
            return kv_len.where(self._ring.holds_window_of(kv_len - queries, kv_len, self._oldest), -1)
        if not self._ring.holds_window_of(kv_len - queries, kv_len, self._host_oldest.read(self._oldest)):
            raise ValueError(
                f"q has {queries} tokens, but a ring of capacity {self._ring.slots} no longer holds the first one's "
                "window: attend as you append, with cache(q, k, v), or raise the capacity"
            )
        return kv_len

    def _options(self, options: dict[str, Any]) -> dict[str, Any]:
        """What `op_arguments` takes, apart from the tensors and the length."""
        for name, value in options.items():
            if name not in _OPTIONS:
                raise TypeError(f"{name} is given, but a cache's options are {', '.join(_OPTIONS)}")
            if self._ring and name in ("mask", "window_size") and value is not None:
                raise ValueError(f"{name} is given, but a cache with a sliding_window takes none")
        taken = {name: value for name, value in options.items() if name != "return_lse"}
        if taken.get("scale") is None:
            taken["scale"] = self.head_dim**-0.5  # not the padded size's
        if self._ring:
            taken["window_size"] = (self._ring.window - 1, 0)
        return taken | {"causal": True}

    def _arguments(self, q: Tensor, kv_len: int | Tensor, options: dict[str, Any]) -> tuple[Any, ...]:
        keys, values, options = self.keys, self.values, self._options(options)
        if isinstance(mask := options.get("mask"), Tensor) and mask.dim() > 0 and mask.shape[-1] != 1:
            if not isinstance(kv_len, Tensor) and mask.shape[-1] < kv_len:
                raise ValueError(f"mask covers {mask.shape[-1]} keys, but it must cover the {kv_len} tokens so far")
            covered = min(mask.shape[-1], keys.shape[2])
            keys, values, options["mask"] = keys[:, :, :covered], values[:, :, :covered], mask[..., :covered]
        options |= {"check_kv_len": False, "ring": self._ring is not None}  # an overfull cache gives NaN on the CPU too
        return op_arguments(self._stored("q", q), keys, values, kv_len=kv_len, **options)

    def _check_attention(self, q: Tensor, kv_len: int, options: dict[str, Any]) -> None:
        """Raises now what attending would raise after the write. The slots may still have to grow."""
        flag("return_lse", options.get("return_lse", False))
        arguments = self._arguments(q, kv_len, options)
        torch.ops.fm_attn_internal.check_attention.default(*arguments[:5], None, *arguments[6:])

    def _attend(self, q: Tensor, kv_len: int | Tensor, options: dict[str, Any]) -> Any:
        return self._run(self._arguments(q, kv_len, options), options)

    def _run(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if needs_gradient(arguments):
            return depending_on(self._run(detached(arguments), options), *arguments)
        result = run_op(attention_op, arguments, options.get("return_lse", False))
        if isinstance(result, Tensor):
            return trimmed(result, self.value_dim)
        return trimmed(result[0], self.value_dim), result[1]

    def _last_in_order(self, count: int) -> tuple[Tensor, Tensor]:
        """Copies of a ring's last positions. Those before position 0 hold anything."""
        slots = (self.length - count + torch.arange(count, device=self.length.device)) % self.keys.shape[2]
        return self.keys.index_select(2, slots), self.values.index_select(2, slots)

    def _widen(self, capacity: int) -> None:
        """Moves a ring's tokens into more slots. Eager only."""
        length = self._known_length()
        assert self._ring and length is not None
        oldest = max(self._host_oldest.read(self._oldest), length - self._ring.slots)
        kept = self._last_in_order(length - oldest)
        with torch.inference_mode(False):
            self.keys, self.values = (rows.new_zeros(*rows.shape[:2], capacity, rows.shape[3]) for rows in kept)
        self.capacity, self._ring = capacity, Ring(self._ring.window, capacity)
        self._host_oldest.note(self._oldest.fill_(oldest), oldest)
        torch.ops.fm_attn.cache_append.default(*kept, self.keys, self.values, oldest, None, True)

    def _append_and_attend_a_copy(
        self, ring: Ring, q: Tensor, k: Tensor, v: Tensor, length: int | None, options: dict[str, Any]
    ) -> Any:
        """For a chunk so long that writing it overwrites keys that its first queries see."""
        past = ring.window - 1 if length is None else min(ring.window - 1, length)
        old_keys, old_values = self._last_in_order(past)
        self._write(k, v, length)
        keys = torch.cat([old_keys, self._stored("k", k)], dim=2)
        values = torch.cat([old_values, self._stored("v", v)], dim=2)
        lengths: dict[str, Any] = {
            "kv_len": torch.where(self.length >= 0, keys.shape[2], -1),
            "kv_start": counted_from(self.length - past, options.get("kv_start")),
        }
        arguments = op_arguments(
            self._stored("q", q), keys, values, check_kv_len=False, **self._options(options) | lengths
        )
        return self._run(arguments, options)


def grown(rows: Tensor, tokens: int) -> Tensor:
    """A buffer that starts with `rows` and has room for `tokens`.

    An eighth to spare keeps the copying per token small, where doubling would waste gigabytes.
    """
    with torch.inference_mode(False):
        buffer = rows.new_empty(*rows.shape[:2], min(tokens + tokens // 8 + 32, MAX_TOKENS), rows.shape[3])
    if rows.shape[2]:
        buffer[:, :, : rows.shape[2]] = rows
    return buffer


def _tokens_of(name: str, rows: Tensor) -> int:
    require_tensors(**{name: rows})
    require_rank(name, rows, "B", "heads", "T", "D")
    return rows.shape[2]
