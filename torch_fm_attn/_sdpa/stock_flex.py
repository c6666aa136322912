"""Routes stock's `flex_attention` here. It has no dispatcher op to override, so its module's attribute is replaced."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import flex_attention as stock_module

from .._compat.pytorch import is_exporting
from .._compat.sdpa import replaced
from .._dispatch.stats import count_call
from .._flex.attention import flex_attention
from .fallback import refuse, why_unsupported
from .layout import laid_out_as_query

_stock = stock_module.flex_attention
_is_strict: bool | None = None  # None outside `activate()`, where a name that was imported inside it may still be used


def _why_stock(q: Tensor, k: Tensor, v: Tensor) -> str | None:
    reason = why_unsupported(q, k, v, None)
    if reason and _is_strict:
        refuse(reason)
    if reason or _is_strict:
        return reason
    if is_exporting():
        return "flex_attention is being exported"
    return "stock compiles flex_attention on NVIDIA" if q.is_cuda and torch.compiler.is_compiling() else None


@functools.wraps(_stock)
def _attend(query: Tensor, key: Tensor, value: Tensor, *others: Any, **options: Any) -> Any:
    if _is_strict is None:
        return _stock(query, key, value, *others, **options)
    if reason := _why_stock(query, key, value):
        count_call(reason)
        return _stock(query, key, value, *others, **options)
    try:
        result = flex_attention(query, key, value, *others, **options)
    except Exception as error:  # the caller's functions met stand-ins for tensors, and may have raised anything
        if _is_strict or isinstance(error, torch.OutOfMemoryError):
            raise
        count_call("our flex_attention refuses the call (strict mode says why)")
        return _stock(query, key, value, *others, **options)
    if isinstance(result, tuple):
        return laid_out_as_query(result[0], query), result[1]
    return laid_out_as_query(result, query)


@contextmanager
def flex_attention_routed(strict: bool) -> Iterator[None]:
    global _is_strict
    _is_strict = strict
    try:
        with replaced(stock_module, "flex_attention", _attend):
            yield
    finally:
        _is_strict = None
