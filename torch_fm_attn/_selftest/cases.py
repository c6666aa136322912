"""The calls that `check` makes. Between them they reach every kernel."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import ops, reference
from .._flex.attention import flex_attention
from .._flex.block_mask import create_block_mask
from .._functional.attention import attention, varlen_attention
from .._kv_cache.cache import KVCache


def _through_a_cache(
    q: Tensor, k: Tensor, v: Tensor, causal: bool, window_size: tuple[int, int] | None = None, **kind: Any
) -> Tensor:
    """A prompt, a chunk, and then one token at a time. With a window, the cache is a ring that wraps."""
    batch, kv_heads, tokens, dim = k.shape
    capacity, window = (None, window_size[0] + 1) if window_size else (tokens, None)
    cache = KVCache(batch, kv_heads, dim, capacity, sliding_window=window, dtype=k.dtype, device=k.device, **kind)
    steps = zip(*(rows.split([tokens - 8, 6, 1, 1], dim=2) for rows in (q, k, v)), strict=True)
    return torch.cat([cache(*step) for step in steps], dim=2)


def _at_unequal_paces(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """The two rows take different numbers of tokens in each step. What follows a row's count is never stored."""
    batch, kv_heads, tokens, dim = k.shape
    cache, out = KVCache(batch, kv_heads, dim, tokens, dtype=k.dtype, device=k.device), torch.empty_like(q)
    for spans in (((0, tokens - 1), (0, 3)), ((tokens - 1, tokens), (3, 3)), ((tokens, tokens), (3, tokens))):
        counts = [end - start for start, end in spans]
        step = (torch.stack([rows[row].roll(-start, 1) for row, (start, _) in enumerate(spans)]) for rows in (q, k, v))
        result = cache(*(rows[:, :, : max(counts)] for rows in step), counts=counts)
        for row, (start, end) in enumerate(spans):
            out[row, :, start:end] = result[row, :, : end - start]
    return out


def _quantized(q: Tensor, k: Tensor, v: Tensor, causal: bool, format: str, **options: Any) -> Tensor:
    cache = KVCache(k.shape[0], k.shape[1], k.shape[3], quantize=format, dtype=k.dtype, device=k.device)
    cache.append(k, v)
    out: Tensor = cache.attend(q, **options)
    return out


def _as_quantized(arguments: dict[str, Any], format: str = "int8") -> dict[str, Any]:
    return arguments | {name: reference.dequantize(*reference.quantize(arguments[name], format)) for name in "kv"}


def _paged(q: Tensor, k: Tensor, v: Tensor, page_size: int, **options: Any) -> Tensor:
    """The rows' pages alternate in the pool, last first, and the pool's own first page is free."""
    batch, kv_heads, keys, dim = k.shape
    pages = batch * -(-keys // page_size)
    table = torch.arange(pages, 0, -1).view(-1, batch).T.contiguous().int().to(k.device)
    pools = [k.new_full((pages + 1, kv_heads, page_size, dim), torch.nan) for _ in "kv"]
    torch.ops.fm_attn.cache_append(k, v, *pools, block_table=table)
    options.setdefault("kv_len", keys)
    out: Tensor = attention(q, pools[0], pools[1], block_table=table, **options)
    return out


def _rotated(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """The angles are right angles, so that nothing is rounded, and the keys are first turned back by as much."""
    quarters = torch.randint(4, (k.shape[2], k.shape[3] // 2), generator=torch.Generator().manual_seed(0))
    cos, sin = (torch.tensor(table).to(k.dtype)[quarters].to(k.device) for table in ([1, 0, -1, 0], [0, 1, 0, -1]))
    first, second = k.chunk(2, dim=3)
    turned_back = torch.cat([first * cos + second * sin, second * cos - first * sin], dim=3)
    keys, values = torch.empty_like(k), torch.empty_like(v)
    torch.ops.fm_attn.cache_append(turned_back, v, keys, values, rotary_cos=cos, rotary_sin=sin)
    return attention(q, keys, values, causal=causal)


def _packed(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
    batch, _, tokens, _ = q.shape
    starts = [(torch.arange(batch + 1) * rows.shape[2]).int().to(q.device) for rows in (q, k)]
    q, k, v = (rows.transpose(1, 2).flatten(0, 1) for rows in (q, k, v))
    out: Tensor = varlen_attention(q, k, v, starts[0], starts[1], tokens, len(k) // batch, **options)
    return out.unflatten(0, (batch, tokens)).transpose(1, 2)


def _as_functions(q: Tensor, k: Tensor, v: Tensor, causal: bool, softcap: float, alibi_slopes: Tensor) -> Tensor:
    past = k.shape[2] - q.shape[2]

    def score_mod(score: Tensor, b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return softcap * torch.tanh(score / softcap) - alibi_slopes[h] * (query + past - key)

    def mask_mod(b: Tensor, h: Tensor, query: Tensor, key: Tensor) -> Tensor:
        return key <= query + past

    blocks = create_block_mask(mask_mod, None, None, q.shape[2], k.shape[2], q.device, (5, 128))
    out: Tensor = flex_attention(q, k, v, score_mod, blocks, enable_gqa=True)
    return out


def _through_the_ops(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
    """The building blocks, with an append that wraps. One query sees every key, in whatever order they lie."""
    keys, outs = k.shape[2], []
    for query, new_keys, new_values in zip(q[:, :, 0], k, v, strict=True):
        k_cache, v_cache = torch.empty_like(new_keys), torch.empty_like(new_values)
        ops.kv_append(new_keys.transpose(0, 1), new_values.transpose(0, 1), k_cache, v_cache, keys // 3)
        states = ops.flash_decode(query, k_cache, v_cache, keys, *ops.decode_plan(keys, k.shape[1]))
        outs.append(ops.flash_decode_reduce(*states))
    return torch.stack(outs).unsqueeze(2).to(q.dtype)


@dataclass(frozen=True)
class Case:
    """`run` must give `attention(q, k, v, causal=True, **options)` for a batch of two. `heads` is (H, Hkv, D).

    `splits` overrides the planner's choice, and `as_stored` turns the arguments into those that the result is held to.
    """

    name: str
    run: Callable[..., Tensor]
    heads: tuple[int, int, int]
    tokens: int
    keys: int
    options: dict[str, Any] = field(default_factory=dict)
    splits: int | None = None
    trains: bool = False  # the gradients are checked too
    as_stored: Callable[[dict[str, Any]], dict[str, Any]] = dict


_int8, _int4 = (partial(_quantized, format=format) for format in ("int8", "int4"))
_as_int4 = partial(_as_quantized, format="int4")
_through_an_int8_cache = partial(_through_a_cache, quantize="int8")
_KEYS = torch.arange(600)
_HOLES = (_KEYS > 70) & ((_KEYS < 200) | (_KEYS > 450)) & (_KEYS != 500)  # tiles that are hidden, clear and mixed
_BIASES = {"softcap": 9.0, "sinks": torch.linspace(-3, 9, 9), "alibi_slopes": torch.linspace(0.01, 0.1, 9)}

_FUNCTIONS = {name: _BIASES[name] for name in ("softcap", "alibi_slopes")}

CASES = (
    Case("decode", attention, (8, 2, 128), 1, 77, splits=1),
    Case("split decode", attention, (8, 2, 256), 1, 500, {"kv_len": torch.tensor([500, 40])}, splits=11),
    Case("eight-row decode", attention, (16, 2, 256), 1, 100, {"kv_len": torch.tensor([100, 40])}, splits=3),
    Case("prefill", attention, (4, 1, 128), 50, 80, {"kv_start": torch.tensor([0, 45])}, splits=1),
    Case("wide prefill", attention, (2, 1, 256), 20, 40, splits=1),
    Case("split prefill", attention, (9, 3, 64), 6, 600, splits=11),
    Case("masked decode", attention, (9, 3, 64), 1, 600, {"mask": _HOLES, **_BIASES}, splits=11),
    Case("masked prefill", attention, (9, 3, 64), 12, 600, {"mask": (_HOLES * _KEYS).log(), **_BIASES}, splits=1),
    Case("odd head size", attention, (3, 1, 59), 12, 50, {"window_size": (20, 0)}, splits=1),
    Case("widest decode", attention, (3, 1, 576), 1, 50, splits=11),
    Case("widest prefill", attention, (10, 1, 576), 1, 50, splits=3),
    Case("packed", _packed, (9, 3, 64), 13, 40),
    Case("cache", _through_a_cache, (9, 3, 64), 43, 43),
    Case("unequal rows", _at_unequal_paces, (9, 3, 64), 43, 43),
    Case("ring cache", _through_a_cache, (9, 3, 64), 43, 43, {"window_size": (9, 0)}),
    Case("paged decode", partial(_paged, page_size=16), (9, 3, 64), 1, 150, {"kv_len": torch.tensor([150, 40])}),
    Case("paged prefill", partial(_paged, page_size=48), (9, 3, 64), 13, 100),
    Case("one-page decode", partial(_paged, page_size=45), (9, 3, 64), 1, 40),
    Case("one-page prefill", partial(_paged, page_size=45), (9, 3, 64), 13, 40),
    Case("rotary append", _rotated, (9, 3, 64), 1, 40),
    Case("int8 decode", _int8, (9, 3, 64), 1, 300, as_stored=_as_quantized),
    Case("int8 prefill", _int8, (9, 3, 64), 13, 80, as_stored=_as_quantized),
    Case("int8 ring", _through_an_int8_cache, (9, 3, 64), 43, 43, {"window_size": (9, 0)}, as_stored=_as_quantized),
    Case("int4 decode", _int4, (9, 3, 64), 1, 300, as_stored=_as_int4),
    Case("int4 prefill", _int4, (9, 3, 64), 13, 80, as_stored=_as_int4),
    Case("flex decode", _as_functions, (9, 3, 64), 1, 300, _FUNCTIONS, splits=3),
    Case("ops", _through_the_ops, (16, 2, 256), 1, 200),
)

_RAMP = (_HOLES * _KEYS).log() * torch.linspace(0.5, 1.5, 12)[:, None]

GRADIENT_CASES = (
    Case("backward", attention, (4, 1, 128), 37, 70, {"kv_start": torch.tensor([0, 45])}, splits=1, trains=True),
    Case("split backward", attention, (9, 3, 64), 37, 70, {"kv_len": torch.tensor([70, 30])}, splits=3, trains=True),
    Case("wide backward", attention, (2, 1, 256), 20, 40, {"window_size": (25, 0)}, splits=2, trains=True),
    Case("masked backward", attention, (9, 3, 64), 12, 600, {"mask": _RAMP, **_BIASES}, splits=1, trains=True),
    Case("flex backward", _as_functions, (9, 3, 64), 12, 270, _FUNCTIONS, splits=1, trains=True),
    Case("packed backward", _packed, (9, 3, 64), 13, 40, {"dropout_p": 0.25}, splits=3, trains=True),
    Case("decode dropout", attention, (9, 3, 64), 1, 77, {"dropout_p": 0.25}, splits=3, trains=True),
    Case("prefill dropout", attention, (9, 3, 64), 37, 70, {"dropout_p": 0.25}, splits=1, trains=True),
)
