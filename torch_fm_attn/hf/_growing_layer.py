"""The layer of `hf.Cache` for full attention with no capacity. It behaves as the stock one does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .._compat.pytorch import count_tensors_sharing, is_jit_traced
from .._dispatch.arguments import autocast_dtype
from .._extension.limits import DTYPES, MAX_HEAD_SIZE
from .._kv_cache.cache import KVCache
from .._kv_cache.rows import grown_capacity


def _starts(rows: Tensor, buffer: Tensor, tokens: int, columns: int) -> bool:
    """Whether `rows` is a view of the first tokens of every batch row and head."""
    batch, heads, _, _ = buffer.shape
    is_in_place = rows.data_ptr() == buffer.data_ptr() and rows.stride() == buffer.stride()
    return is_in_place and rows.shape == (batch, heads, tokens, columns)


def _at_once(change: Callable[..., Any]) -> Callable[..., Any]:
    """A stock method replaces the keys and then the values, and an interrupt could fall between."""

    def change_both(layer: Any, *arguments: Any, **keywords: Any) -> Any:
        if torch.compiler.is_compiling():
            return change(layer, *arguments, **keywords)
        draft = GrowingLayer()
        draft.__dict__.update(vars(layer))
        result = change(draft, *arguments, **keywords)
        layer.__dict__.update(vars(draft))
        return result

    return change_both


class GrowingLayer(DynamicLayer):
    """`keys` and `values` are the truth, so anyone may replace or crop them, as the stock methods do.

    They are usually views of `store`, which then appends in place. Otherwise a new store starts from them.
    """

    keys: Any
    values: Any
    is_initialized: bool
    store: KVCache | None = None

    _concatenate = _at_once(DynamicLayer.update)
    _offload = _at_once(DynamicLayer.offload)
    prefetch = _at_once(DynamicLayer.prefetch)
    crop = _at_once(DynamicLayer.crop)
    reorder_cache = _at_once(DynamicLayer.reorder_cache)
    batch_select_indices = _at_once(DynamicLayer.batch_select_indices)
    batch_repeat_interleave = _at_once(DynamicLayer.batch_repeat_interleave)

    def update(self, key_states: Tensor, value_states: Tensor, *ignored: Any, **options: Any) -> tuple[Tensor, Tensor]:
        tokens = self.get_seq_length()
        if not self._can_store(key_states, value_states, tokens):
            self.store = None
            return self._concatenate(key_states, value_states)
        store = self._store_to_append_to(tokens) or self._new_store(key_states, value_states, tokens)
        store.append(key_states, value_states)
        self.adopt(store, tokens + key_states.shape[2])
        return self.keys, self.values

    def adopt(self, store: KVCache, tokens: int | None = None) -> None:
        view = store.view()
        shape = (*view.k.shape[:2], store.num_tokens if tokens is None else tokens)
        keys = view.k.as_strided((*shape, store.head_dim), view.k.stride())
        values = view.v.as_strided((*shape, store.value_dim), view.v.stride())
        new = {"keys": keys, "values": values, "store": store, "dtype": keys.dtype, "device": keys.device}
        self.__dict__.update(new, is_initialized=True)  # at once

    @torch.no_grad()
    def current_store(self) -> KVCache | None:
        """A new one that holds `keys` and `values`."""
        if not (tokens := self.get_seq_length()):
            return None
        if self.keys.dtype not in DTYPES or self.values.dtype != self.keys.dtype:
            dtypes = f"{self.keys.dtype} and {self.values.dtype}"
            raise ValueError(f"keys and values are {dtypes}, but a saved layer has one dtype, of 16 or 32 bits")
        return self._new_store(self.keys[:, :, :0], self.values[:, :, :0], tokens)

    def reset(self) -> None:
        self.is_initialized, self.keys, self.values, self.store = False, None, None, None

    def offload(self) -> None:
        self._offload()
        self.store = None

    def _can_store(self, k: Tensor, v: Tensor, tokens: int) -> bool:
        # A write in place would cut off the gradients of stored rows, and spoil those saved for a query's backward.
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or is_jit_traced():
            return False
        if max(k.shape[3], v.shape[3]) > MAX_HEAD_SIZE:
            return False
        is_one_dtype = k.dtype == v.dtype and (not tokens or k.dtype == self.keys.dtype == self.values.dtype)
        return is_one_dtype or autocast_dtype(k) is not None  # stock promotes

    def _store_to_append_to(self, tokens: int) -> KVCache | None:
        if (store := self.store) is None or not tokens:
            return None
        view = store.view()
        if not (
            _starts(self.keys, view.k, tokens, store.head_dim) and _starts(self.values, view.v, tokens, store.value_dim)
        ):
            return None
        if cropped := store.num_tokens - tokens:
            # Their slots are about to be written, and any third tensor on a buffer may still show them to someone.
            if cropped < 0 or count_tensors_sharing(view.k) > 2 or count_tensors_sharing(view.v) > 2:
                return None
            store.rollback(cropped)
        return store

    def _new_store(self, k: Tensor, v: Tensor, tokens: int) -> KVCache:
        keys, values = (self.keys, self.values) if tokens else (k, v)
        dtype = keys.dtype if tokens else autocast_dtype(k) or k.dtype
        (batch, kv_heads, _, head_dim), slots = keys.shape, grown_capacity(tokens + k.shape[2])
        store = KVCache(batch, kv_heads, head_dim, slots, value_dim=values.shape[3], dtype=dtype, device=keys.device)
        store.capacity = None  # it grows from there
        if tokens:
            store.append(keys, values)
        return store

    def __copy__(self) -> "GrowingLayer":
        """An edit in place would reach a copy that shared the buffers, even after either had appended."""
        twin = type(self).__new__(type(self))
        twin.__setstate__(self.__getstate__())
        if self.is_initialized:
            twin.keys, twin.values = self.keys.clone(), self.values.clone()
        return twin

    def __getstate__(self) -> dict[str, Any]:
        """A copy gets a store of its own when it first appends."""
        return vars(self) | {"store": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """The first release's `buffers` and `_filled` would keep its storage alive."""
        self.__dict__.update({name: state[name] for name in state if name not in ("buffers", "_filled")})
