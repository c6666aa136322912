"""Single-sequence building blocks, for engines that own their buffers.

Caches are [Hkv, max_seq, D]. `scale` defaults to 1 / sqrt(D). A position or length is an int or an integer tensor on
the caches' device, which is never read back from a GPU. Given `out=`, a function allocates nothing.
"""

import torch
from torch import Tensor

from ._dispatch.arguments import int_or_tensor, integer_in, optional_number, require_rank, require_tensors
from ._extension.limits import MAX_TOKENS, SPLIT_ALIGNMENT

__all__ = ["decode_plan", "decode_scratch_floats", "flash_decode", "flash_decode_reduce", "flash_prefill", "kv_append"]

_DEFAULT_WORKGROUPS = 32


def _ceil_div(value: int, divisor: int) -> int:
    return (value + divisor - 1) // divisor


def decode_plan(seq_len: int, n_head_kv: int, target_workgroups: int = 0) -> tuple[int, int]:
    """Gives (n_splits, split_len) for about `target_workgroups` workgroups in all (0 selects 32), none empty."""
    seq_len = integer_in("seq_len", seq_len, 1)
    n_head_kv = integer_in("n_head_kv", n_head_kv, 1)
    target = integer_in("target_workgroups", target_workgroups, 0) or _DEFAULT_WORKGROUPS
    keys_per_split = _ceil_div(seq_len, _ceil_div(target, n_head_kv))
    split_len = _ceil_div(keys_per_split, SPLIT_ALIGNMENT) * SPLIT_ALIGNMENT
    return _ceil_div(seq_len, split_len), split_len


def decode_scratch_floats(n_head: int, head_dim: int, n_splits: int) -> tuple[int, int]:
    """Gives the element counts of `flash_decode`'s m (which l shares) and acc."""
    states = integer_in("n_head", n_head, 1) * integer_in("n_splits", n_splits, 1)
    return states, states * integer_in("head_dim", head_dim, 1)


def kv_append(k_new: Tensor, v_new: Tensor, k_cache: Tensor, v_cache: Tensor, pos0: int | Tensor) -> None:
    """Writes row t of k_new and v_new [n, Hkv, D] to slot (pos0 + t) % max_seq. If n > max_seq the latest rows win."""
    require_tensors(k_new=k_new, v_new=v_new, k_cache=k_cache, v_cache=v_cache)
    torch.ops.fm_attn.kv_append.default(k_new, v_new, k_cache, v_cache, *int_or_tensor("pos0", pos0))


def flash_decode(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    seq_len: int | Tensor,
    n_splits: int,
    split_len: int,
    scale: float | None = None,
    *,
    out: tuple[Tensor, Tensor, Tensor] | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Attends q [H, D] to each split of the first `seq_len` keys, and gives the splits' float32 states (m, l, acc).

    Split i covers keys [i * split_len, (i + 1) * split_len). m [H, n_splits] is its largest scaled score, l the sum of
    exp(score - m), and acc [H, n_splits, Dv] the values weighted by those. An empty split gives -inf, 0 and zeros.
    `out` is three contiguous tensors of those shapes.
    """
    require_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    require_rank("q", q, "H", "D")
    require_rank("v_cache", v_cache, "Hkv", "max_seq", "Dv")
    n_splits = integer_in("n_splits", n_splits, 1, MAX_TOKENS)
    plan = (n_splits, integer_in("split_len", split_len, 1))
    if out is None:
        m = q.new_empty((q.shape[0], n_splits), dtype=torch.float32)
        out = (m, torch.empty_like(m), m.new_empty((*m.shape, v_cache.shape[2])))
    elif not (isinstance(out, (tuple, list)) and len(out) == 3 and all(isinstance(part, Tensor) for part in out)):
        raise TypeError(f"out is a {type(out).__name__}, but it must be the three tensors (m, l, acc)")
    length = int_or_tensor("seq_len", seq_len)
    scale = optional_number("scale", scale)
    torch.ops.fm_attn.flash_decode.default(q, k_cache, v_cache, *out, *plan, *length, scale)
    return out[0], out[1], out[2]


def flash_decode_reduce(m: Tensor, l: Tensor, acc: Tensor, *, out: Tensor | None = None) -> Tensor:  # noqa: E741
    """Merges `flash_decode`'s splits into float32 [H, Dv]. A head whose splits are all empty gives zeros."""
    require_tensors(m=m, l=l, acc=acc)
    require_rank("acc", acc, "H", "n_splits", "Dv")
    if out is None:
        out = acc.new_empty((acc.shape[0], acc.shape[2]), dtype=torch.float32)
    require_tensors(out=out)
    torch.ops.fm_attn.flash_decode_reduce.default(m, l, acc, out)
    return out


def flash_prefill(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    pos0: int | Tensor,
    scale: float | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    """Attends row t of q [n, H, D] to slots 0 to pos0 + t, giving [n, H, Dv]. Later slots are never read.

    It never splits the keys, since that takes scratch memory. For a few tokens on a long cache, `attention` is faster.
    """
    require_tensors(q=q, k_cache=k_cache, v_cache=v_cache)
    require_rank("q", q, "n", "H", "D")
    require_rank("v_cache", v_cache, "Hkv", "max_seq", "Dv")
    if out is None:
        out = q.new_empty((q.shape[0], q.shape[1], v_cache.shape[2]))
    require_tensors(out=out)
    position = int_or_tensor("pos0", pos0)
    torch.ops.fm_attn.flash_prefill.default(q, k_cache, v_cache, out, *position, optional_number("scale", scale))
    return out
