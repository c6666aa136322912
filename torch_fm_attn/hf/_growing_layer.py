"""The layer of `hf.Cache` for full attention with no capacity. It behaves as the stock one does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.cache_utils import DynamicLayer

from .._compat.pytorch import count_tensors_sharing, is_jit_traced
from .._dispatch.arguments import autocast_dtype
from .._extension.limits import MAX_HEAD_SIZE
from .._kv_cache.cache import KVCache


def _starts(rows: Tensor, buffer: Tensor) -> bool:
    """Whether `rows` is a view of the first tokens of every batch row and head."""
    return (rows.data_ptr(), rows.stride(), rows.shape[:2]) == (buffer.data_ptr(), buffer.stride(), buffer.shape[:2])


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
        if not self._can_store(key_states, value_states):
            self.store = None
            return self._concatenate(key_states, value_states)
        store = self._store_to_append_to() or self._new_store(key_states, value_states)
        store.append(key_states, value_states)
        view, shape = store.view(), (*key_states.shape[:2], store.num_tokens)
        keys = view.k.as_strided((*shape, store.head_dim), view.k.stride())
        values = view.v.as_strided((*shape, store.value_dim), view.v.stride())
        new = {"keys": keys, "values": values, "store": store, "dtype": keys.dtype, "device": keys.device}
        self.__dict__.update(new, is_initialized=True)  # at once
        return keys, values

    def reset(self) -> None:
        self.is_initialized, self.keys, self.values, self.store = False, None, None, None

    def offload(self) -> None:
        self._offload()
        self.store = None

    def _can_store(self, k: Tensor, v: Tensor) -> bool:
        # A write in place would cut off the gradients of stored rows, and spoil those saved for a query's backward.
        if torch.is_grad_enabled() or torch.compiler.is_compiling() or is_jit_traced():
            return False
        if max(k.shape[3], v.shape[3]) > MAX_HEAD_SIZE:
            return False
        held = (self.keys, self.values) if self.get_seq_length() else ()
        return all(rows.dtype == k.dtype for rows in (v, *held)) or autocast_dtype(k) is not None  # stock promotes

    def _store_to_append_to(self) -> KVCache | None:
        store, tokens = self.store, self.get_seq_length()
        if store is None or not tokens:
            return None
        view, sizes = store.view(), ((tokens, store.head_dim), (tokens, store.value_dim))
        if not (_starts(self.keys, view.k) and _starts(self.values, view.v)):
            return None
        if (self.keys.shape[2:], self.values.shape[2:]) != sizes:
            return None
        if cropped := store.num_tokens - tokens:
            # Their slots are about to be written, and any third tensor on a buffer may still show them to someone.
            if cropped < 0 or count_tensors_sharing(view.k) > 2 or count_tensors_sharing(view.v) > 2:
                return None
            store.rollback(cropped)
        return store

    def _new_store(self, k: Tensor, v: Tensor) -> KVCache:
        has_tokens = self.get_seq_length() > 0
        keys, values = (self.keys, self.values) if has_tokens else (k, v)
        dtype = keys.dtype if has_tokens else autocast_dtype(k) or k.dtype
        batch, kv_heads, _, head_dim = keys.shape
        store = KVCache(batch, kv_heads, head_dim, value_dim=values.shape[3], dtype=dtype, device=keys.device)
        if has_tokens:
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
