"""Callers `.view` a result, and each of stock's kernels orders its dimensions in memory in its own way."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend

from .._compat.pytorch import is_transformed
from .._compat.sdpa import stock_back_end


def laid_out_as_query(out: Tensor, q: Tensor) -> Tensor:
    if q.shape[0] == 1 or (q.stride(0) >= q.stride(1) and q.stride(0) >= q.stride(2)):
        return out  # it follows q already
    order = [0, 1, 2, 3]
    for place in (0, 1, 0):  # Dynamo cannot trace sorted() on symbolic strides
        if q.stride(order[place]) < q.stride(order[place + 1]):
            order[place], order[place + 1] = order[place + 1], order[place]
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def _as_from_math(out: Tensor) -> Tensor:
    """That back end does not save its result, so callers may also write to it."""
    return out.clone(memory_format=torch.contiguous_format) if out.requires_grad else out.contiguous()


def laid_out_as_by_sdpa(out: Tensor, q: Tensor, *others: Any, **options: Any) -> Tensor:
    if q.is_mps or out.dim() != 4 or q.dim() != 4:
        return _as_from_math(out)
    if q.is_contiguous() and (q.is_cpu or q.shape[2] == 1) and not out.requires_grad:
        return out.contiguous()
    # Without its math back end, stock may have no kernel to choose.
    can_ask = torch.backends.cuda.math_sdp_enabled() and not is_transformed()
    back_end = stock_back_end(q, *others, **options) if can_ask else SDPBackend.FLASH_ATTENTION
    if back_end == SDPBackend.MATH:
        return _as_from_math(out)
    if back_end == SDPBackend.EFFICIENT_ATTENTION:
        return out.transpose(1, 2).contiguous().transpose(1, 2)
    return laid_out_as_query(out, q)
