"""Maps a stock `scaled_dot_product_attention` call onto `attention`."""

from typing import Any

import torch
from torch import Tensor

from .._dispatch.arguments import (
    are_plain,
    autocast,
    flag,
    is_causal_bias,
    number,
    optional_number,
    optional_tensor,
    require_tensors,
)
from .._dispatch.call import run_attention
from .._dispatch.options import option_arguments
from .._functional.attention import attention


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for `torch.nn.functional.scaled_dot_product_attention`.

    As there, `is_causal` aligns the first query with the first key, leading dimensions broadcast, and a call that does
    not add up raises RuntimeError. A mask and `is_causal` combine.
    """
    if torch.jit.is_tracing():
        return _traced(query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa)
    if attn_mask is None and _needs_no_translation(query, key, value, dropout_p, is_causal, enable_gqa):
        try:
            return run_attention(query, key, value, option_arguments({"causal": is_causal, "scale": scale}, query))
        except (TypeError, ValueError):
            pass  # it needs broadcasting or conversion, or it is refused below
    require_tensors(query=query, key=key, value=value)
    chance = float(dropout_p) if isinstance(dropout_p, Tensor) else number("dropout_p", dropout_p)
    if not 0 <= chance <= 1:
        raise RuntimeError(f"dropout_p is {chance}, but it must be from 0 to 1")
    for name, tensor in (("query", query), ("key", key), ("value", value)):
        if tensor.dim() < (3 if flag("enable_gqa", enable_gqa) else 2):
            raise RuntimeError(
                f"{name} has shape {list(tensor.shape)}, but it must have at least {2 + enable_gqa} dimensions"
            )
    tokens, keys = query.shape[-2], key.shape[-2]
    options: dict[str, Any] = {"scale": float(scale) if isinstance(scale, Tensor) else optional_number("scale", scale)}
    if chance < 1:
        options["dropout_p"] = chance
    top_left = flag("is_causal", is_causal)
    if is_causal_bias(attn_mask):
        lower_right = _is_lower_right(attn_mask, tokens, keys)
        options["causal"], top_left, attn_mask = lower_right, top_left or not lower_right, None
    if top_left:
        options |= top_left_causal(tokens, keys)

    rank = max(query.dim(), key.dim(), value.dim())
    mask = optional_tensor("attn_mask", attn_mask)
    if mask is not None and mask.dim() > rank:
        raise RuntimeError(f"attn_mask has shape {list(mask.shape)}, but the scores have only {rank} dimensions")
    q, k, v = (_with_rank(autocast(tensor), max(rank, 4)) for tensor in (query, key, value))
    q, k, v = _broadcast(q, k, v, enable_gqa)
    if mask is not None:
        mask = _with_rank(autocast(mask), q.dim())
        if q.dim() > 4:  # `attention` broadcasts the rest, where a DTensor would copy an expanded mask to shard it
            mask = mask.expand(*q.shape[:-1], keys)
    try:
        out = _attend(q, k, v, mask, options)
    except (TypeError, ValueError) as refusal:
        raise RuntimeError(str(refusal)) from None
    if chance == 1:
        out = out * 0  # it stays in the graph, so that the gradients are zeros and not absent
    return out if rank == 4 else out.view(out.shape[-rank:]).contiguous()


# `torch.jit.trace` would record the decisions for one shape. It records this op whole, which decides at each call.
_TRACED = "fm_attn::scaled_dot_product_attention"
torch.library.define(
    _TRACED,
    "(Tensor query, Tensor key, Tensor value, Tensor? attn_mask=None, float dropout_p=0., bool is_causal=False, "
    "float? scale=None, bool enable_gqa=False) -> Tensor",
)
torch.library.impl(_TRACED, "CompositeImplicitAutograd", scaled_dot_product_attention)


def _traced(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, *options: Any) -> Tensor:
    if is_causal_bias(mask):
        raise NotImplementedError("torch.jit.trace cannot record a CausalBias: use torch.export, or pass a tensor")
    out: Tensor = torch.ops.fm_attn.scaled_dot_product_attention.default(query, key, value, mask, *options)
    return out


def _needs_no_translation(
    q: Tensor, k: Tensor, v: Tensor, dropout_p: object, is_causal: object, enable_gqa: object
) -> bool:
    """Whether the call means what `attention` does, if that accepts it. Finding out the rest would triple its time."""
    if torch.compiler.is_compiling() or not are_plain(q, k, v) or not q.dim() == k.dim() == 4:
        return False
    heads_agree = enable_gqa is True or (enable_gqa is False and q.shape[1] == k.shape[1])
    return (
        heads_agree and type(dropout_p) is float and dropout_p == 0 and (is_causal is False or q.shape[2] == k.shape[2])
    )


def top_left_causal(tokens: int, keys: int) -> dict[str, Any]:
    """`attention` aligns the last query with the last key. Dropping keys, or looking ahead, aligns the first ones."""
    # Neither adds a guard where it is used, and the Dynamo of torch 2.11 cannot trace sym_min on plain ints.
    seen = min(tokens, keys) if torch.compiler.is_dynamo_compiling() else torch.sym_min(tokens, keys)
    return {"kv_len": seen, "window_size": (-1, tokens - seen)}


def _is_lower_right(bias: Any, tokens: int, keys: int) -> bool:
    """As in stock, a square bias of any size means `is_causal`."""
    if bias.variant.name != "LOWER_RIGHT" or bias.seq_len_q == bias.seq_len_kv:
        return False
    if (bias.seq_len_q, bias.seq_len_kv) != (tokens, keys):
        sizes = f"{bias.seq_len_q} queries and {bias.seq_len_kv} keys"
        raise RuntimeError(f"attn_mask is a causal bias for {sizes}, but there are {tokens} and {keys}")
    return True


def _with_rank(tensor: Tensor, rank: int) -> Tensor:
    return tensor if tensor.dim() == rank else tensor[(None,) * (rank - tensor.dim())]


def _with_heads(tensor: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """A view, except where keys and values have different head counts above 1."""
    if tensor.shape[-3] not in (1, heads):
        tensor = tensor.repeat_interleave(heads // tensor.shape[-3], dim=-3)
    return tensor if tensor.shape[:-2] == (*batch, heads) else tensor.expand(*batch, heads, -1, -1)


def _broadcast(q: Tensor, k: Tensor, v: Tensor, enable_gqa: bool) -> tuple[Tensor, Tensor, Tensor]:
    """Gives all three the same batch dimensions, and k and v one head count that divides q's."""
    batch = q.shape[:-3]
    if not batch == k.shape[:-3] == v.shape[:-3]:
        batch = torch.broadcast_shapes(batch, k.shape[:-3], v.shape[:-3])
    heads, key_heads, value_heads = q.shape[-3], k.shape[-3], v.shape[-3]
    if not enable_gqa:
        if not heads == key_heads == value_heads:
            (heads,) = torch.broadcast_shapes((heads,), (key_heads,), (value_heads,))
    elif heads and (key_heads == 0 or value_heads == 0 or heads % key_heads or heads % value_heads):
        counts = f"key and value have {key_heads} and {value_heads} heads"
        raise RuntimeError(f"{counts}, but each count must divide query's, {heads}")
    if heads == 0:  # nothing is read, but `attention` wants a key/value head
        k, v = (rows.new_empty(*batch, 1, *rows.shape[-2:]) for rows in (k, v))
        return q.expand(*batch, 0, -1, -1), k, v
    kv_heads = key_heads if value_heads == key_heads or value_heads == 1 else value_heads if key_heads == 1 else heads
    return _with_heads(q, batch, heads), _with_heads(k, batch, kv_heads), _with_heads(v, batch, kv_heads)


def _attend(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, options: dict[str, Any]) -> Tensor:
    """Takes any number of batch dimensions. Where two do not merge into one view, it loops rather than copy."""
    if q.dim() == 4:
        return attention(q, k, v, mask=mask, **options)
    tensors = [q, k, v] if mask is None else [q, k, v, mask]

    def attend_inner(inner: list[Tensor]) -> Tensor:
        return _attend(inner[0], inner[1], inner[2], None if mask is None else inner[3], options)

    if min(q.shape[:2]) <= 1 or all(tensor.stride(0) == tensor.stride(1) * tensor.shape[1] for tensor in tensors):
        return attend_inner([tensor.flatten(0, 1) for tensor in tensors]).unflatten(0, q.shape[:2])
    # Indexing would give each part a gradient of the whole tensor's size, and a DTensor cannot unbind its shards.
    shorter = 0 if q.shape[0] <= q.shape[1] else 1
    parts = zip(*(tensor.split(1, shorter) for tensor in tensors), strict=True)
    return torch.stack([attend_inner([each.squeeze(shorter) for each in part]) for part in parts], shorter)
