from typing import Any

import torch
from torch import Tensor, nn

from ._arguments import DTYPES, autocast_dtype, flag, integer, integer_at_least, require_tensors
from ._attention import op_arguments, run_attention
from ._rules import depending_on

_MAX_TOKENS = 1 << 24
_BROKEN_LENGTH = -(1 << 30)  # later appends leave it negative, so that the output stays NaN
_FIRST_CAPACITY = 256  # of a growing cache
_GROWING_IN_GRAPH = "a growing KVCache cannot be compiled, exported or captured: give it a capacity"


class _HostLength:
    """The host's copy of a cache's length, which spares eager calls a wait for the GPU.

    It is a plain object so that torch.export, which restores a module's attributes after tracing, leaves it marked.
    """

    def __init__(self, length: Tensor) -> None:
        self.note(length, 0)
        self.in_graph = False  # a graph may advance the length unseen, at any time from then on

    def read(self, length: Tensor) -> int:
        if self.in_graph or length is not self.tensor or length.is_inference() or length._version != self.version:
            self.note(length, int(length))
        if self.value < 0:
            raise ValueError("the cache's length is negative, as after too long a rollback in a graph: reset() it")
        return self.value

    def note(self, length: Tensor, value: int) -> None:
        self.value = value
        self.tensor = length
        self.version = -1 if length.is_inference() else length._version  # any other write to the tensor changes it


class KVCache(nn.Module):
    """The keys and values of one attention layer, appended in place. For inference.

    `cache(q, k, v)` appends k and v [B, Hkv, T, D], then attends causally. All batch rows advance together: pad on the
    left and pass `kv_start`.

    Args:
        capacity: With None the cache grows as needed, in eager mode only. With a number its buffers never move, so one
            compiled graph or CUDA graph serves every step. An eager append past it raises. Inside a graph the excess
            tokens are dropped but counted, and the output is NaN until a `rollback` or `reset`.
        value_dim: The values' head size, if it is not `head_dim`.

    Attributes:
        length: An int32 scalar on the device: the tokens appended so far.
    """

    keys: Tensor
    values: Tensor
    length: Tensor

    def __init__(
        self,
        batch: int,
        kv_heads: int,
        head_dim: int,
        capacity: int | None = None,
        *,
        value_dim: int | None = None,
        dtype: torch.dtype | None = None,
        device: torch.device | str | None = None,
    ) -> None:
        super().__init__()
        rows = (integer_at_least("batch", batch, 0), integer_at_least("kv_heads", kv_heads, 1))
        value_dim = head_dim if value_dim is None else value_dim
        for name, size in (("head_dim", head_dim), ("value_dim", value_dim)):
            torch.ops.fm_attn_internal.check_head_size(name, integer(name, size))
        self.capacity = None if capacity is None else integer_at_least("capacity", capacity, 1)
        slots = self.capacity or _FIRST_CAPACITY
        if slots > _MAX_TOKENS:
            raise ValueError(f"capacity is {slots}, but it must be at most {_MAX_TOKENS}")
        dtype = dtype or torch.get_default_dtype()
        if dtype not in DTYPES:
            raise TypeError(f"dtype is {dtype}, but it must be float32, float16 or bfloat16")
        # Inference tensors could not be written outside inference mode.
        with torch.inference_mode(False):
            for name, dim in (("keys", head_dim), ("values", value_dim)):
                self.register_buffer(name, torch.empty(*rows, slots, dim, dtype=dtype, device=device), persistent=False)
            self.register_buffer("length", torch.zeros((), dtype=torch.int32, device=device), persistent=False)
        self._host_length = _HostLength(self.length)

    def extra_repr(self) -> str:
        batch, kv_heads, _, head_dim = self.keys.shape
        return f"batch={batch}, kv_heads={kv_heads}, head_dim={head_dim}, capacity={self.capacity}"

    def forward(self, q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Any:
        """Appends k and v, then attends q with `attend`'s options. A refused call leaves the cache unchanged."""
        length = self._known_length()
        if length is not None:
            torch.ops.fm_attn_internal.check_attention.default(*self._attention_arguments(q, None, **options))
        tokens = self._write(k, v, length)
        result = self._attend(q, (self.length if length is None else length) + tokens, **options)
        self._advance(length, tokens)
        if isinstance(result, Tensor):
            return depending_on(result, k, v)
        return tuple(depending_on(part, k, v) for part in result)

    def append(self, k: Tensor, v: Tensor) -> None:
        """Appends k [B, Hkv, T, D] and v [B, Hkv, T, Dv]."""
        length = self._known_length()
        self._advance(length, self._write(k, v, length))

    def attend(self, q: Tensor, **options: Any) -> Any:
        """Attends q [B, H, T, D], the last T tokens appended. The options are `scale`, `kv_start` and `return_lse`."""
        length = None if self._host_length.in_graph else self._known_length()
        return self._attend(q, self.length if length is None or length > self.keys.shape[2] else length, **options)

    def rollback(self, n: int) -> None:
        """Forgets the last n tokens."""
        n = integer_at_least("n", n, 0)
        length = self._known_length()
        if length is None:
            self.length.copy_((self.length - n).where(self.length >= n, _BROKEN_LENGTH))
        elif n > length:
            raise ValueError(f"n is {n}, but the cache holds only {length} tokens")
        else:
            self._advance(length, -n)

    def reset(self) -> None:
        """Forgets every token, and keeps the buffers."""
        self.length.zero_()
        if not self._joins_graph():
            self._host_length.note(self.length, 0)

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
        self._host_length.in_graph = True
        return True

    def _known_length(self) -> int | None:
        return None if self._joins_graph() else self._host_length.read(self.length)

    def _stored(self, tensor: Tensor) -> Tensor:
        """Under autocast an input takes the storage's dtype, which autocast never changes."""
        return tensor if autocast_dtype(tensor) is None else tensor.to(self.keys.dtype)

    def _write(self, k: Tensor, v: Tensor, length: int | None) -> int:
        """Puts k and v in the free slots, where they count for nothing until `_advance`. Returns their token count."""
        require_tensors(k=k, v=v)
        if k.dim() != 4:
            raise ValueError(f"k has shape {list(k.shape)}, but it must have the 4 dimensions [B, Hkv, T, D]")
        tokens = k.shape[2]
        grows = length is not None and length + tokens > self.keys.shape[2]
        keys, values = self._grown(length or 0, tokens) if grows else (self.keys, self.values)
        k, v = (self._stored(rows.detach() if rows.requires_grad else rows) for rows in (k, v))
        torch.ops.fm_attn.cache_append.default(k, v, keys, values, self.length)
        if grows:
            self.keys, self.values = keys, values
        return tokens

    def _grown(self, length: int, tokens: int) -> list[Tensor]:
        limit = self.capacity or _MAX_TOKENS
        if length + tokens > limit:
            raise ValueError(f"the cache holds {length} tokens, so {tokens} more would pass its capacity of {limit}")
        slots = min(max(length + tokens, 2 * self.keys.shape[2]), limit)
        with torch.inference_mode(False):
            grown = [old.new_empty(*old.shape[:2], slots, old.shape[3]) for old in (self.keys, self.values)]
        for new, old in zip(grown, (self.keys, self.values), strict=True):
            new[:, :, :length] = old[:, :, :length]
        return grown

    def _advance(self, length: int | None, tokens: int) -> None:
        self.length.add_(tokens)
        if length is not None:
            self._host_length.note(self.length, length + tokens)

    def _attention_arguments(
        self,
        q: Tensor,
        length: int | Tensor | None,
        *,
        scale: float | None = None,
        kv_start: int | Tensor | None = None,
        return_lse: bool = False,
    ) -> tuple[Any, ...]:
        require_tensors(q=q)
        flag("return_lse", return_lse)
        return op_arguments(self._stored(q), self.keys, self.values, True, scale, length, kv_start)

    def _attend(self, q: Tensor, length: int | Tensor, **options: Any) -> Any:
        check_kv_len = False  # an overfull cache gives NaN on every device
        arguments = (*self._attention_arguments(q, length, **options), check_kv_len)
        return run_attention(arguments, options.get("return_lse", False))
