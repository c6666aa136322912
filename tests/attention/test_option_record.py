"""An option that is declared anywhere is declared everywhere, and acts on every path. A new one needs a sample here."""

import inspect

import pytest
import torch
from support import assert_accurate, long_if_simulated, make_inputs, next_seed, on_device, same_bits

import torch_fm_attn as fa
from torch_fm_attn import reference
from torch_fm_attn._compat.pytorch import argument_names
from torch_fm_attn._dispatch.options import Options
from torch_fm_attn._selftest.accuracy import expected_gradients

TOKENS, KEYS = 3, 40
SAMPLES = {
    "causal": True,
    "scale": 0.3,
    "mask": torch.arange(KEYS) % 3 != 1,
    "window_size": (7, 0),
    "softcap": 2.0,
    "sinks": torch.linspace(5, 9, 9),
    "alibi_slopes": torch.linspace(0.1, 0.9, 9),
    "kv_start": 11,
    "dropout_p": 0.3,
}
NOT_IN_ATTENTION = {"dropout_seed", "num_splits"}  # it draws the one, and only flash-attn's interface takes the other
NOT_IN_VARLEN = {"mask", "kv_start"}
NOT_IN_CACHE = {"causal", "dropout_p"}
ONLY_IN_CACHE = {"counts", "rotary_cos", "rotary_sin", "rotary_interleaved"}

# Where a schema spells a field as several arguments. `check_kv_len` serves only programs that were exported earlier.
SPELLINGS = {
    "window_left": "window_size",
    "window_right": "window_size",
    "kv_start_tensor": "kv_start",
    "kv_len_tensor": "kv_len",
    "check_kv_len": "kv_len",
}


def keywords_of(function):
    return {name for name, given in inspect.signature(function).parameters.items() if given.kind is given.KEYWORD_ONLY}


def options_of(op, after):
    names = argument_names(op.default)
    return {SPELLINGS.get(name, name) for name in names[names.index(after) + 1 :]} - set(fa.KVView._fields)


def test_the_record_the_functions_the_schemas_and_the_reference_list_the_same_options():
    ops, others = torch.ops.fm_attn, {*fa.KVView._fields, "return_lse"}
    assert Options.__annotations__.keys() == SAMPLES.keys() | NOT_IN_ATTENTION == options_of(ops.attention, "v")
    assert keywords_of(fa.attention) - others == SAMPLES.keys()
    assert keywords_of(fa.varlen_attention) - others == SAMPLES.keys() - NOT_IN_VARLEN
    assert options_of(ops.varlen_attention, "max_seqlen_k") - NOT_IN_ATTENTION == SAMPLES.keys() - NOT_IN_VARLEN
    assert (
        options_of(ops.cache_step, "lse")
        == options_of(ops.cache_attend, "sliding_window")
        == SAMPLES.keys() - NOT_IN_CACHE | ONLY_IN_CACHE
    )
    assert keywords_of(reference.evaluate) | keywords_of(reference.visibility) >= SAMPLES.keys()


def packed(q, k, v, **options):
    starts = [(torch.arange(3) * rows.shape[2]).to(q.device) for rows in (q, k)]
    rows = (rows.transpose(1, 2).flatten(0, 1) for rows in (q, k, v))
    return fa.varlen_attention(*rows, *starts, TOKENS, KEYS, **options).unflatten(0, (2, TOKENS)).transpose(1, 2)


def cached(q, k, v, causal, **options):
    return fa.KVCache(2, 3, 64, device=q.device)(q, k, v, **options)


@pytest.mark.parametrize(
    ("run", "name"),
    [
        (run, name)
        for run, lacking in ((fa.attention, ()), (packed, NOT_IN_VARLEN), (cached, NOT_IN_CACHE))
        for name in SAMPLES
        if name not in lacking
    ],
)
def test_each_option_acts_as_the_reference_says(device, run, name):
    inputs, grad_out = make_inputs((9, 3, 64), TOKENS, KEYS, peaked=True), torch.randn(2, 9, TOKENS, 64)
    usual, trains = {"causal": run is cached}, run is not cached
    options, leaves = usual | {name: SAMPLES[name]}, [rows.to(device, copy=True).requires_grad_() for rows in inputs]
    seed = {"dropout_seed": next_seed(device)}
    out = run(*leaves, **on_device(options, device))
    assert_accurate(out, *inputs, **options, **seed)
    assert not same_bits(out, run(*leaves, **usual))
    if trains:
        expected = expected_gradients(*inputs, grad_out, **options, **seed)
        for of, gradient in zip("qkv", torch.autograd.grad(out, leaves, grad_out.to(device)), strict=True):
            assert expected[of].error_of(gradient) <= expected[of].bound


@pytest.mark.parametrize(("side", "tokens"), [(0, 1), (1, 9), long_if_simulated(1, 1), long_if_simulated(0, 9)])
def test_keys_and_values_each_have_their_own_number_format(device, side, tokens):
    q, *rows = make_inputs((9, 3, 64), tokens, KEYS, dtype=torch.float16, peaked=True)
    quantized, exponents = reference.quantize(rows[side])
    caches = [torch.zeros_like(quantized if nth == side else rows[nth]).to(device) for nth in range(2)]
    named = {f"{'kv'[side]}_exponents": torch.zeros_like(exponents).to(device)}
    torch.ops.fm_attn.cache_append(*(new.to(device) for new in rows), *caches, **named)
    rows[side] = reference.dequantize(quantized, exponents)
    assert_accurate(torch.ops.fm_attn.attention(q.to(device), *caches, True, **named)[0], q, *rows, causal=True)
