"""The layer of `hf.Cache` that is fixed or quantized, on which the ring builds."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import CacheLayerMixin, DynamicLayer

from .._compat.pytorch import mark_static_address
from .._dispatch.arguments import autocast_dtype
from .._dispatch.inference_only import depending_on
from .._dispatch.kv_view import KVView
from .._extension.limits import MAX_HEAD_SIZE
from .._kv_cache.batch import reorder_beams
from .._kv_cache.cache import KVCache
from .._kv_cache.lengths import counter_of
from .._kv_cache.rows import Quantize, dequantized
from .._kv_cache.state import dtype_of
from ._quantized import Quantized

_SIDES = ("keys", "values")


def _removed_by_crop(argument: int, length: int) -> int:
    """A positive one is the length to keep in transformers 5.17, and an error later, so a stock layer decides."""
    if argument <= 0:
        return min(-argument, length)
    stock, rows = DynamicLayer(), torch.empty(1, 1, length, 1, device="meta")
    stock.is_initialized, stock.keys, stock.values = True, rows, rows
    stock.crop(argument)
    return length - stock.get_seq_length()


def _layout(rows: Any) -> str:
    return f"{rows.dtype} {list(rows.shape)} on {rows.device}" if isinstance(rows, Tensor) else repr(rows)


def _side(name: str) -> Any:
    return property(lambda layer: layer._copies_shown().get(name), lambda layer, rows: layer._replace(name, rows))


class StoreLayer(CacheLayerMixin):
    """A `KVCache`, made when the first keys show its sizes. With a capacity no step moves its buffers.

    `keys` and `values` are ordered copies, made when they are first read. The layer's next change writes them back, so
    that an edit takes effect as on a stock layer.
    """

    is_sliding = False
    is_croppable = True
    store: Any = None  # a KVCache while `is_initialized`
    cut_gradients: Tensor  # stands for the rows that required a gradient
    copies: dict[str, Tensor] | None = None
    copied_at = 0  # the length when they were made
    has_seen_tokens = False
    keys, values = _side("keys"), _side("values")

    def __init__(self, model_type: str, capacity: int | None, quantize: Quantize) -> None:
        super().__init__()
        self.model_type, self.capacity, self.quantize = model_type, capacity, quantize
        self.is_compileable = capacity is not None
        self.has_cut_gradients = False

    @torch.compiler.disable(reason="hf.Cache allocates outside graphs: call early_initialization, or run eagerly first")
    def lazy_initialization(self, key_states: Tensor, value_states: Tensor) -> None:
        batch, kv_heads, _, head_dim = key_states.shape
        if (size := max(head_dim, value_states.shape[3])) > MAX_HEAD_SIZE:
            raise ValueError(
                f"model type {self.model_type!r} caches rows of size {size}, but the fixed, quantized and ring layers "
                f"of hf.Cache take at most {MAX_HEAD_SIZE}: use a stock cache"
            )
        kind: dict[str, Any] = {"dtype": autocast_dtype(key_states) or key_states.dtype, "device": key_states.device}
        sizes = {"value_dim": value_states.shape[3], **self._first_sizes()}
        store = KVCache(batch, kv_heads, head_dim, quantize=self.quantize, **sizes, **kind)
        if self.is_compileable:
            for buffer in store.buffers():
                buffer.zero_()  # a mask hides the free slots, but does not keep them from being read
        self.adopt(store)

    def adopt(self, store: KVCache) -> None:
        with torch.inference_mode(False):
            cut_gradients = torch.zeros((), dtype=dtype_of(store), device=store.keys.device, requires_grad=True)
        new = {"store": store, "cut_gradients": cut_gradients, "copies": None, "has_seen_tokens": False}
        self.__dict__.update(new, is_initialized=True)  # at once
        self._mark_static()

    def _first_sizes(self) -> dict[str, Any]:
        return {"capacity": self.capacity}

    def _mark_static(self) -> None:
        """CUDA graphs write only to buffers with this mark, which new buffers lack."""
        if self.is_compileable and not torch.compiler.is_compiling():
            for buffer in self.store.buffers():
                mark_static_address(buffer)

    def _receive(self, key_states: Tensor, value_states: Tensor) -> None:
        self.write_back()
        if not (self.is_initialized and (self.is_compileable or self.has_seen_tokens)):
            # Without a capacity the first tokens decide the sizes, as on a stock layer after `early_initialization`.
            if self.is_initialized and self._length():
                self.has_seen_tokens = True
            else:
                self.lazy_initialization(key_states, value_states)
        if key_states.requires_grad or value_states.requires_grad:
            self.has_cut_gradients = True

    def update(self, key_states: Tensor, value_states: Tensor, *ignored: Any, **options: Any) -> Any:
        self._receive(key_states, value_states)
        self.store.append(key_states, value_states)
        return self._for_attention(self.store.view(), None if self.store.capacity else self._length())

    def _gradient_marker(self) -> Tensor:
        """Storage cuts gradients off, so a backward that would reach it must raise."""
        return self.cut_gradients if self.has_cut_gradients else self.cut_gradients.detach()

    def _sides_of(self, view: KVView) -> tuple[tuple[Tensor, Tensor | None, int], ...]:
        return (view.k, view.k_exponents, self.store.head_dim), (view.v, view.v_exponents, self.store.value_dim)

    def _for_attention(self, view: KVView, tokens: int | None = None) -> tuple[Any, ...]:
        like = self._gradient_marker()

        def side(rows: Tensor, exponents: Tensor | None, size: int) -> Any:
            if self.quantize:
                exponents = None if exponents is None else exponents[:, :, :tokens]
                return Quantized(self.model_type, rows[:, :, :tokens], exponents, size, like)
            # A new alias, since neither a graph nor a mark may hang on the buffer itself.
            return depending_on((rows if rows.shape[3] == size else rows[..., :size]).detach(), like)

        keys, values = self._sides_of(view)
        return side(*keys), side(*values)

    @torch.compiler.disable(reason="the keys and values of a fixed, quantized or ring layer are read outside graphs")
    def _copies_shown(self) -> dict[str, Tensor]:
        if self.copies is not None and self.copied_at != self._length():
            self.write_back()
        if self.copies is None and self.is_initialized:
            with torch.inference_mode(False):
                view, copies = self.store.recent(), {}
                first = max(view.k.shape[2] - self._tokens_shown(), 0)
                for name, (rows, exponents, size) in zip(_SIDES, self._sides_of(view), strict=True):
                    numbers = rows if exponents is None else dequantized(rows, exponents).to(self.dtype)
                    copies[name] = depending_on(numbers[:, :, first:, :size].clone(), self._gradient_marker())
            self.copied_at, self.copies = self._length(), copies
        return self.copies or {}

    def _tokens_shown(self) -> int:
        return self._length()

    def _replace(self, name: str, rows: Any) -> None:
        if rows is None and self.store is None:
            return
        copies = self._copies_shown()
        if not copies:
            raise ValueError(
                f"{name} cannot be set on an empty fixed, quantized or ring layer: fill it with update(keys, values)"
            )
        if _layout(rows) != _layout(copies.get(name)):
            raise ValueError(
                f"{name} is set to {_layout(rows)}, but a fixed, quantized or ring layer must keep its "
                f"{_layout(copies.get(name))}: use the cache's own methods, or a stock cache"
            )
        self.copies = copies | {name: rows}

    def write_back(self) -> None:
        if self.copies is not None:
            self._store_copies(*self.copies.values())
            self.copies = None

    def _store_copies(self, keys: Tensor, values: Tensor) -> None:
        self.has_cut_gradients |= keys.requires_grad or values.requires_grad
        if not torch.compiler.is_compiling() and self.copied_at == self._length():
            self.store.overwrite(keys.detach(), values.detach())
            return
        # `cumulative_length` may have been written since, and the copies belong where they came from.
        counter = counter_of(self.store)
        length = counter.clone()
        try:
            counter.fill_(self.copied_at)
            self.store.overwrite(keys.detach(), values.detach())
        finally:
            counter.copy_(length)

    @torch.compiler.disable(reason="hf.Cache needs its length on the host, unless it has a capacity")
    def _length(self) -> int:
        return self.store.num_tokens if self.is_initialized else 0

    def get_seq_length(self) -> int | Tensor:
        """With a capacity it stays on the device, so that one compiled graph serves every step."""
        if self.is_compileable and self.is_initialized:
            return counter_of(self.store).to(self.device, copy=True)
        return self._length()

    def get_mask_sizes(self, query_length: int) -> tuple[int, Any]:
        return self.capacity or self._length() + query_length, 0

    def get_max_length(self) -> int:
        return self.capacity or -1

    def _if_static(self) -> Any:
        """For the attributes that only a stock static layer has, and only once it is initialized."""
        if not (self.is_compileable and self.is_initialized):
            raise AttributeError("only a layer with a capacity has this, from its first keys on")
        return self.store

    batch_size = property(lambda layer: layer._if_static().keys.shape[0])
    num_heads = property(lambda layer: layer._if_static().keys.shape[1])
    k_head_dim = property(lambda layer: layer._if_static().head_dim)
    v_head_dim = property(lambda layer: layer._if_static().value_dim)
    max_cache_len = property(lambda layer: layer.get_max_length())
    dtype: Any = property(lambda layer: layer.cut_gradients.dtype)
    device: Any = property(lambda layer: layer.cut_gradients.device)  # where it belongs, also while offloaded

    @property
    def cumulative_length(self) -> Any:
        """With a capacity it is the counter itself, which a caller may write, as on a stock static layer."""
        return self.store.length if self.is_compileable and self.is_initialized else self._length()

    @cumulative_length.setter
    def cumulative_length(self, length: int | Tensor) -> None:
        self._if_static().length.copy_(torch.as_tensor(length))

    def reset(self) -> None:
        """Without a capacity, the next batch may have another size."""
        if self.is_compileable and self.is_initialized:
            self.write_back()
            self.store.reset()
        else:
            self.__dict__.update(store=None, copies=None, is_initialized=False)
        self.has_cut_gradients = False

    def crop(self, tokens_to_remove: int) -> None:
        if argument := int(tokens_to_remove):  # generate() crops by 0 on each step, and must not wait for the length
            self.write_back()
            if removed := _removed_by_crop(argument, self._length()):
                self._forget(removed)

    def _forget(self, tokens: int) -> None:
        self.store.rollback(tokens)

    def reorder_cache(self, beam_idx: Tensor) -> None:
        if self.is_initialized:
            self.write_back()
            keys = self.store.keys
            reorder_beams(self.store, beam_idx)
            if self.store.keys is not keys:
                self._mark_static()

    def batch_select_indices(self, indices: Tensor) -> None:
        if self.is_initialized:
            device = indices.device if isinstance(indices, Tensor) else None
            self.reorder_cache(torch.arange(len(self.store.keys), device=device)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        if self.is_initialized:
            self.reorder_cache(torch.arange(len(self.store.keys)).repeat_interleave(repeats))

    def offload(self) -> None:
        if self.is_initialized:
            self.write_back()
            self.store.cpu()

    def prefetch(self) -> None:
        if self.is_initialized:
            self.write_back()
            self.store.to(self.device)
            self._mark_static()

    def __copy__(self) -> "StoreLayer":
        """A copy that shared the store would overwrite the original's tokens."""
        return copy.deepcopy(self)

    def current_store(self) -> KVCache | None:
        """With any edits. The layer keeps its copies, since a caller may still hold and edit them."""
        if self.copies is not None:
            self._store_copies(*self.copies.values())
        store: KVCache | None = self.store
        return store

    def __getstate__(self) -> dict[str, Any]:
        self.current_store()
        return self.__dict__ | {"copies": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update({name: state[name] for name in state if name not in _SIDES})  # the first release had those
        if not self.is_initialized:
            self.store = None
            return
        with torch.inference_mode(False):
            self.cut_gradients = self.cut_gradients.new_zeros(()).requires_grad_()
        self._mark_static()
