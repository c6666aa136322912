"""Routes stock SDPA here, by overriding its composite kernel: the one place that eager and compiled calls share."""

import contextlib
import functools
import os
import sys
import warnings
from typing import Any

import torch
from torch import Tensor

from .._compat.pytorch import forget_compiled_graphs, unregister
from .._dispatch.arguments import flag
from .._extension import library_path
from .drop_in import scaled_dot_product_attention
from .fallback import why_slower, why_unsupported

_OP, _KEY = "aten::scaled_dot_product_attention", "CompositeImplicitAutograd"


class _Route:
    """In force from its construction until `remove`."""

    def __init__(self, strict: bool, log: bool) -> None:
        self.strict, self.log = strict, log
        self._logged: set[str] = set()
        self._stock = torch.library.get_kernel(_OP, "CPU")  # the composite kernel, which serves every device
        self._fast_path = torch.backends.mha.get_fastpath_enabled()
        self._cache_tag = torch.compiler.config.cache_key_tag
        self._library = torch.library.Library("aten", "IMPL")
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # PyTorch warns of any override
            self._library.impl(_OP, self._attend, _KEY, with_keyset=True, allow_override=True)
        torch.backends.mha.set_fastpath_enabled(False)  # it goes around SDPA
        _separate_graphs(f"{self._cache_tag}{library_path.stem}{'_strict' * strict}")

    def remove(self) -> None:
        unregister(self._library)
        torch.backends.mha.set_fastpath_enabled(self._fast_path)
        _separate_graphs(self._cache_tag)

    def _attend(
        self,
        keyset: Any,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        reason = why_unsupported(q, k, v, mask)
        if reason and self.strict:
            raise NotImplementedError(f"torch_fm_attn cannot serve this call, as {reason}, and activate() is strict")
        reason = reason or (None if self.strict else why_slower(q, k, v, mask, dropout_p))
        if self.log:
            self._log_once(q, mask, is_causal, f"stock SDPA, as {reason}" if reason else "torch_fm_attn")
        if reason:
            out: Tensor = self._stock.call_boxed(keyset, q, k, v, mask, dropout_p, is_causal, **options)
            return out
        out = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, **options)
        return _laid_out_as_by_stock(out, q, k, mask)

    def _log_once(self, q: Tensor, mask: Tensor | None, is_causal: bool, decision: str) -> None:
        """It leaves out the lengths, or every decode step would be news."""
        size = "nested" if q.is_nested else f"head size {q.shape[-1]}"
        masking = ", causal" * is_causal + ("" if mask is None else f", {mask.dtype} mask")
        line = f"torch_fm_attn: {q.device.type}, {q.dtype}, {size}{masking} -> {decision}"
        if line not in self._logged:
            self._logged.add(line)
            print(line, file=sys.stderr)


def _laid_out_as_by_stock(out: Tensor, q: Tensor, k: Tensor, mask: Tensor | None) -> Tensor:
    """Callers `.view` the result. Stock's fused kernels follow q's order in memory, and its fallback is contiguous."""
    if out.dim() != 4 or q.is_contiguous():
        return out
    is_plain = out.shape == q.shape and k.dim() == 4 and k.shape[0] == q.shape[0] and q.stride(3) == 1
    if not is_plain or (mask is not None and mask.dim() == 3) or not torch.backends.cuda.flash_sdp_enabled():
        return out.contiguous()
    batch_is_outermost = q.shape[0] == 1 or (q.stride(0) >= q.stride(1) and q.stride(0) >= q.stride(2))
    return out if batch_is_outermost else torch.empty_like(q).copy_(out)


def _separate_graphs(tag: str) -> None:
    """Neither Dynamo's guards nor Inductor's disk cache can see an override."""
    torch.compiler.config.cache_key_tag = tag
    forget_compiled_graphs()


_route: _Route | None = None


def activate(*, strict: bool = False, log: bool | None = None) -> contextlib.ExitStack:
    """Routes stock SDPA calls here, in every thread, until `deactivate()`. It also works as a context manager.

    A call that this package does not support, or that stock serves faster on this device, is left to stock. Functions
    that were already compiled are compiled again.

    Args:
        strict: Leave nothing to stock, and raise on a call that is not supported.
        log: Print each distinct decision to stderr. The default is whether FM_ATTN_LOG is 1.
    """
    global _route
    settings = flag("strict", strict), os.environ.get("FM_ATTN_LOG") == "1" if log is None else flag("log", log)
    on_exit = contextlib.ExitStack()
    on_exit.callback(functools.partial(activate, strict=_route.strict, log=_route.log) if _route else deactivate)
    deactivate()
    _route = _Route(*settings)
    return on_exit


def deactivate() -> None:
    """Undoes `activate()`, and drops the graphs compiled under it."""
    global _route
    if _route:
        _route.remove()
    _route = None
