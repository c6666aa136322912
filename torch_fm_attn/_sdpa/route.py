"""Routes stock SDPA here, by overriding its composite kernel: the one place that eager and compiled calls share."""

import contextlib
import sys
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._compat import sdpa as stock
from .._compat.pytorch import unregister
from .._dispatch.arguments import needs_gradient
from .._dispatch.stats import count_call, counting
from .._extension import library_path
from .drop_in import scaled_dot_product_attention
from .fallback import refuse, why_slower, why_stock_is_wanted, why_unsupported
from .layout import laid_out_as_by_sdpa
from .stock_flex import flex_attention_routed
from .stock_varlen import add_varlen_kernels

_OP = "aten::scaled_dot_product_attention"
_KEYS = ("CompositeImplicitAutograd", "FuncTorchVmapMode")  # the second is vmap's way in


class Settings(NamedTuple):
    strict: bool
    log: bool


class Route:
    """In force from its construction until `remove`."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self._printed: set[str] = set()
        self._has_warned = False
        self._stock = torch.library.get_kernel(_OP, "CPU")  # the composite kernel, which serves every device
        with contextlib.ExitStack() as undo:
            # Neither Dynamo's guards nor Inductor's disk cache can see an override.
            undo.callback(stock.forget_compiled_graphs)
            undo.enter_context(stock.compiled_graphs_tagged(library_path.stem + "_strict" * settings.strict))
            library = torch.library.Library("aten", "IMPL")
            undo.callback(unregister, library)
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # PyTorch warns of any override
                for key in _KEYS:
                    library.impl(_OP, self._attend, key, with_keyset=True, allow_override=True)
                add_varlen_kernels(library, settings.strict)
            undo.enter_context(flex_attention_routed(settings.strict))
            undo.enter_context(counting())
            undo.callback(torch.backends.mha.set_fastpath_enabled, torch.backends.mha.get_fastpath_enabled())
            torch.backends.mha.set_fastpath_enabled(False)  # it goes around SDPA
            if settings.strict:
                undo.enter_context(stock.jagged_calls_sent_to(lambda *_, **__: refuse("a tensor is nested")))
                undo.enter_context(stock.causal_bias_kept_to_sdpa())
            stock.forget_compiled_graphs()
            self.remove = undo.pop_all().close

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
        arguments, strict = (q, k, v, mask, dropout_p, is_causal), self.settings.strict
        reason = why_unsupported(q, k, v, mask)
        if reason and strict:
            refuse(reason)
        if not strict:
            reason = reason or why_stock_is_wanted(q) or why_slower(q, k, v, mask, dropout_p, is_causal)
        if not reason:
            if mask is not None and mask.is_inference() and needs_gradient(q, k, v):
                mask = mask.clone()  # our backward saves the mask, which autograd refuses for an inference tensor
            try:
                out = scaled_dot_product_attention(q, k, v, mask, dropout_p, is_causal, **options)
                out = laid_out_as_by_sdpa(out, *arguments, **options)
            except NotImplementedError as fault:
                if strict or "no working kernel" not in str(fault):  # the words of the check on first use
                    raise
                reason = "our kernel does not work on this GPU"
                self._warn_once(fault)
        if self.settings.log:
            self._log_once(q, mask, is_causal, f"stock SDPA, as {reason}" if reason else "torch_fm_attn")
        if not reason:
            return out
        count_call(reason)
        return self._stock.call_boxed(keyset, *arguments, **options)

    def _warn_once(self, fault: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(f"activate() leaves such calls to stock SDPA. {fault}", stacklevel=3)

    def _log_once(self, q: Tensor, mask: Tensor | None, is_causal: bool, decision: str) -> None:
        """It leaves out the lengths, or every decode step would be news."""
        size = "nested" if q.is_nested else f"head size {q.shape[-1]}"
        masking = ", causal" * is_causal + ("" if mask is None else f", {mask.dtype} mask")
        line = f"torch_fm_attn: {q.device.type}, {q.dtype}, {size}{masking} -> {decision}"
        if line not in self._printed:
            self._printed.add(line)
            print(line, file=sys.stderr)
