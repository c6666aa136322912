"""A mask whose tiles are labeled once. mps_ops/host/runtime/prepared_masks.h keeps the labels."""

import weakref

import torch
from torch import Tensor

from .arguments import is_causal_bias, is_recorded, needs_gradient, outside_inference_mode, tensor

_set_prepared = torch.ops.fm_attn_internal.set_prepared.default


class PreparedMask:
    """What `prepare_mask` returns. Pass it as `mask`. Its labels last as long as it does."""

    def __init__(self, unchanging: Tensor) -> None:
        self._tensor = unchanging
        # A graph writes the memory anew, and other kinds of tensor may have none.
        if not is_recorded(unchanging.device) and type(unchanging) is Tensor:
            _set_prepared(unchanging, True)
            weakref.finalize(self, _set_prepared, unchanging.detach(), False).atexit = False

    def __reduce__(self) -> tuple[object, ...]:
        return prepare_mask, (self._tensor,)

    def __repr__(self) -> str:
        mask = self._tensor
        return f"PreparedMask(shape={list(mask.shape)}, dtype={mask.dtype}, device='{mask.device}')"


def mask_tensor(name: str, mask: object) -> Tensor:
    if type(mask) is PreparedMask:
        return tensor(name, mask._tensor)
    if is_causal_bias(mask):
        raise TypeError(f"{name} is a CausalBias, which holds no data: pass causal=True")
    if type(mask).__name__ == "BlockMask":
        raise TypeError(f"{name} is a BlockMask, which only flex_attention takes")
    return tensor(name, mask)


def prepare_mask(mask: Tensor) -> PreparedMask:
    """For a mask that several calls share, such as a model's layers. Pass the result as their `mask`.

    The first call finds the mask's hidden and clear tiles, and later ones skip that pass. Results have the same bits as
    with the mask itself. The result owns a copy, so later writes to `mask` have no effect. A gradient flows to `mask`.
    """
    given = mask_tensor("mask", mask)
    if given.dtype != torch.bool and not given.is_floating_point():
        raise TypeError(f"mask has dtype {given.dtype}, but it must be bool or floating-point")
    if needs_gradient(given):
        return PreparedMask(given.clone())
    distinct = given[tuple([slice(0, 1) if stride == 0 else slice(None) for stride in given.stride()])]
    with outside_inference_mode():
        return PreparedMask(distinct.detach().clone().expand(given.shape))
