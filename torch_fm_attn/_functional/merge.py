import math
from collections.abc import Sequence

import torch
from torch import Tensor


def _stacked(name: str, parts: Sequence[Tensor]) -> Tensor:
    if not isinstance(parts, (Sequence, Tensor)) or not all(isinstance(part, Tensor) for part in parts):
        raise TypeError(f"{name} is a {type(parts).__name__}, but it must be a sequence of tensors")
    kinds = [(list(part.shape), part.dtype, part.device) for part in parts]
    if not kinds or any(kind != kinds[0] for kind in kinds):
        raise ValueError(f"{name} holds {kinds}, but it must hold one or more tensors that are all alike")
    if not parts[0].is_floating_point():
        raise TypeError(f"{name} has dtype {parts[0].dtype}, but it must be floating-point")
    return torch.stack(list(parts))


def merge_attention(outs: Sequence[Tensor], lses: Sequence[Tensor]) -> tuple[Tensor, Tensor]:
    """Combines the results of attending the same queries to disjoint sets of keys, giving (out, lse).

    The parts are batched (outs [B, H, T, Dv], lses [B, H, T]) or packed (outs [tokens, H, Dv], lses [H, tokens]).
    Positions are local to each call, and sinks must go to one part only. It is differentiable. A row whose every key
    has a bias of -1e9 or less is wrong, since its float32 lse has lost the parts' weights.
    """
    out, lse = _stacked("outs", outs), _stacked("lses", lses)
    packed = out.dim() == 4 and lse.dim() == 3
    by_row = lse.mT if packed else lse
    if out.dim() not in (4, 5) or by_row.shape != out.shape[:-1] or out.device != lse.device:
        raise ValueError(
            f"outs is {len(out)} x {list(out.shape[1:])} on {out.device} and lses {len(lse)} x {list(lse.shape[1:])} "
            f"on {lse.device}, but they must pair up as [B, H, T, Dv] and [B, H, T], or [tokens, H, Dv] and [H, tokens]"
        )

    # A row that no part saw would subtract -inf from -inf and divide by 0, in the gradient too.
    row_max = by_row.detach().amax(dim=0)
    unseen = row_max == -math.inf
    weights = (by_row.to(torch.promote_types(lse.dtype, torch.float32)) - row_max.masked_fill(unseen, 0)).exp()
    total = weights.sum(dim=0).masked_fill(unseen, 1)
    merged, merged_lse = (out * (weights / total).unsqueeze(-1)).sum(dim=0), row_max + total.log()
    return merged.to(out.dtype), merged_lse.T.contiguous() if packed else merged_lse
