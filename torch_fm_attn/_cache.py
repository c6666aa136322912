from typing import Any

import torch
from torch import Tensor

from ._arguments import are_plain, flag
from ._attention import is_traced, needs_gradient, op_arguments, run_attention
from ._inference_only import depending_on, detached
from ._padding import trimmed
from ._ring import LAST_POSITION, Ring, counted_from
from ._slots import Slots
from ._store import KVStore
from ._usual_step import UsualStep, kind_of

_OPTIONS = ("scale", "softcap", "sinks", "alibi_slopes", "kv_start", "return_lse", "window_size", "mask")


class KVCache(KVStore):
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
        quantize: With "int8", keys and values are stored as 8-bit codes, which the kernels read directly. q, k, v and
            the output still have `dtype`.

    Attributes:
        length: An int32 scalar on the device: the tokens appended so far.
    """

    _usual_step = UsualStep()

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """Appends k and v, then attends q with `attend`'s options. A refused call leaves the cache unchanged."""
        length = self._known_length()
        if length is None or options or not are_plain(q, k, v) or q.requires_grad or k.requires_grad or v.requires_grad:
            return self._checked_step(q, k, v, length, options)
        usual, buffers = self._usual_step, self._buffers
        kind = kind_of(q, k, buffers)
        if kind != usual.kind or length > usual.last_start or is_traced():
            return self._checked_step(q, k, v, length, options, kind)
        out = usual.repeat(q, k, v, buffers, length)
        self._host_length.note(buffers["length"], length + usual.tokens)
        return out

    def attend(self, q: Tensor, **options: Any) -> Any:
        """Attends q [B, H, T, D], the last T tokens appended.

        The options are `attention`'s `scale`, `softcap`, `sinks`, `alibi_slopes`, `kv_start` and `return_lse`. Without
        a ring there are also `window_size`, and a `mask` whose last dimension covers at least the tokens so far.
        """
        q = self._stored("q", q)
        length = None if self._host_length.in_graph and not self._ring else self._known_length()
        slots = self._slots()
        overfull = length is not None and length > slots.keys.shape[2] and not self._ring
        kv_len = self._within_reach(self.length if length is None or overfull else length, q.shape[2])
        return self._run(self._arguments(q, slots, kv_len, options), options)

    def _checked_step(
        self, q: Tensor, k: Tensor, v: Tensor, length: int | None, options: dict[str, Any], kind: Any = None
    ) -> Any:
        """With a `kind`, `forward` may repeat it unchecked."""
        sources = k, v
        q, (k, v) = self._stored("q", q), self._new_rows(k, v)
        queries, tokens, ring = q.shape[2], k.shape[2], self._ring
        slots = self._with_room(length, tokens)
        if ring and queries <= tokens and ring.may_overwrite_own_keys(length, tokens, queries):
            arguments = self._arguments_for_a_copy(ring, q, k, v, length, options)
        else:
            kv_len = (self.length if length is None else length) + tokens
            kv_len = self._within_reach(kv_len, queries) if queries > tokens else kv_len
            arguments = self._arguments(q, slots, kv_len, options)
        flag("return_lse", options.get("return_lse", False))
        if length is not None:  # while a graph is traced, the op's fake does this
            torch.ops.fm_attn_internal.check_attention.default(*arguments)
        self._write(slots, k, v, length)
        result = self._run(arguments, options)
        self._advance(length, tokens)
        if kind and self._can_repeat(queries, tokens):
            room = LAST_POSITION if ring else slots.keys.shape[2]
            self._usual_step = UsualStep.of(kind, room, ring is not None, arguments)
        return depending_on(result, *sources)

    def _can_repeat(self, queries: int, tokens: int) -> bool:
        """Whether such a step takes no padding, copy or check of a ring's reach, at any length."""
        is_unpadded = (self.head_dim, self.value_dim) == (self.keys.shape[3], self.values.shape[3])
        ring = self._ring
        return is_unpadded and not (ring and (queries > tokens or ring.may_overwrite_own_keys(None, tokens, queries)))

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

    def _arguments(self, q: Tensor, slots: Slots, kv_len: int | Tensor, options: dict[str, Any]) -> tuple[Any, ...]:
        taken = self._options(options)
        if (mask := taken.get("mask")) is not None and isinstance(mask, Tensor) and mask.dim() and mask.shape[-1] != 1:
            if not isinstance(kv_len, Tensor) and mask.shape[-1] < kv_len:
                raise ValueError(f"mask covers {mask.shape[-1]} keys, but it must cover the {kv_len} tokens so far")
            covered = min(mask.shape[-1], slots.keys.shape[2])
            slots, taken["mask"] = slots.first(covered), mask[..., :covered]
        return _op_arguments(q, slots, kv_len, taken | {"ring": self._ring is not None})

    def _arguments_for_a_copy(
        self, ring: Ring, q: Tensor, k: Tensor, v: Tensor, length: int | None, options: dict[str, Any]
    ) -> tuple[Any, ...]:
        """For a chunk so long that writing it overwrites keys that its first queries see."""
        past = ring.window - 1 if length is None else min(ring.window - 1, length)
        kv_len = torch.where(self.length >= 0, past + k.shape[2], -1)
        taken = self._options(options) | {"kv_start": counted_from(self.length - past, options.get("kv_start"))}
        return _op_arguments(q, self._last_followed_by(past, k, v), kv_len, taken)

    def _run(self, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        if needs_gradient(arguments):
            return depending_on(self._run(detached(arguments), options), *arguments)
        result = run_attention(arguments, options.get("return_lse", False))
        if isinstance(result, Tensor):
            return trimmed(result, self.value_dim)
        return trimmed(result[0], self.value_dim), result[1]


def _op_arguments(q: Tensor, slots: Slots, kv_len: int | Tensor, options: dict[str, Any]) -> tuple[Any, ...]:
    """A length on the device goes unchecked, so that an overfull cache gives NaN on the CPU too."""
    options = options | {"exponents": slots.exponents, "check_kv_len": type(kv_len) is int}
    return op_arguments(q, slots.keys, slots.values, kv_len=kv_len, **options)
