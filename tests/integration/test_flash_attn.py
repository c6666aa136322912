"""flash-attn's interface, apart from its cache function."""

import importlib.util
import inspect
import os
import subprocess
import sys

import numpy
import pytest
import torch
from support import ROOT, assert_accurate, backend_for, guarded, make_inputs, next_seed, on_device, same_bits, uniform
from support.gradients import assert_gradients_accurate
from support.packing import batched, packed_inputs, starts_of
from support.paging import ints, paged

import torch_fm_attn as fa
from torch_fm_attn import flash_attn
from torch_fm_attn._selftest.accuracy import expected_gradients
from torch_fm_attn.flash_attn import bert_padding

SCORING = "softmax_scale=None, causal=False, window_size=(-1, -1), softcap=0.0"
TRAINING = f"dropout_p=0.0, {SCORING}, alibi_slopes=None, deterministic=False, return_attn_probs=False"
LENGTHS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
SIGNATURES = {
    "flash_attn_func": f"q, k, v, {TRAINING}",
    "flash_attn_kvpacked_func": f"q, kv, {TRAINING}",
    "flash_attn_qkvpacked_func": f"qkv, {TRAINING}",
    "flash_attn_varlen_func": f"q, k, v, {LENGTHS}, {TRAINING}, block_table=None",
    "flash_attn_varlen_kvpacked_func": f"q, kv, {LENGTHS}, {TRAINING}",
    "flash_attn_varlen_qkvpacked_func": f"qkv, cu_seqlens, max_seqlen, {TRAINING}",
    "flash_attn_with_kvcache": "q, k_cache, v_cache, k=None, v=None, rotary_cos=None, rotary_sin=None, "
    f"cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, block_table=None, {SCORING}, "
    "rotary_interleaved=True, alibi_slopes=None, num_splits=0, return_softmax_lse=False",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_the_signatures_are_flash_attns(name):
    parameters = inspect.signature(getattr(flash_attn, name)).parameters.values()
    assert ", ".join(str(each.replace(annotation=each.empty)) for each in parameters) == SIGNATURES[name]


def every_option():
    """By flash-attn's names, and by the reference's."""
    shared = {"dropout_p": 0.25, "window_size": (6, 2), "softcap": 7.0, "alibi_slopes": torch.rand(2, 4)}
    return shared | {"softmax_scale": 0.2}, shared | {"scale": 0.2}


CONVENTIONS = {
    "defaults": lambda: ({}, {}),
    "every option": every_option,
    "causal closes the right side": lambda: (
        {"causal": 1, "window_size": [3, 5]},
        {"causal": True, "window_size": (3, 0)},
    ),
    "negative is off": lambda: (
        {"window_size": (-7, 1), "softcap": -1, "deterministic": True},
        {"window_size": (-1, 1)},
    ),
}


@pytest.mark.parametrize("convention", CONVENTIONS)
def test_results_and_gradients(device, convention):
    """There are more queries than keys, so some see none."""
    theirs, ours = CONVENTIONS[convention]()
    q, k, v = make_inputs((4, 2, 64), 19, 13, dtype=torch.float16, peaked=True)
    grad_out = uniform(*q.shape, dtype=q.dtype)
    rows = {name: guarded(given.transpose(1, 2), device) for name, given in zip("qkv", (q, k, v), strict=True)}
    ours["dropout_seed"] = next_seed(device)

    leaves = {name: given.requires_grad_() for name, given in rows.items()}
    out = flash_attn.flash_attn_func(**leaves, **on_device(theirs, device))
    gradients = torch.autograd.grad(out, list(leaves.values()), grad_out.transpose(1, 2).to(device))
    assert_accurate(out.transpose(1, 2), q, k, v, **ours)
    by_name = {name: gradient.transpose(1, 2) for name, gradient in zip("qkv", gradients, strict=True)}
    assert_gradients_accurate(by_name, expected_gradients(q, k, v, grad_out, **ours))


def test_the_result_is_contiguous_whatever_the_layout_of_q():
    q, k, v = (rows.transpose(1, 2) for rows in make_inputs((4, 2, 64), 5, 5))
    assert flash_attn.flash_attn_func(q, k, v).is_contiguous()


def results_of(function, inputs, *arguments, **options):
    """The output and the inputs' gradients, under one seed."""
    torch.manual_seed(1)
    leaves = [given.detach().requires_grad_() for given in inputs]
    out = function(*leaves, *arguments, **options)
    return out.detach(), *torch.autograd.grad(out, leaves, uniform(*out.shape).to(out.device))


@pytest.mark.parametrize("causal", [False, True])
def test_varlen_gives_the_bits_of_ours(device, causal):
    theirs, ours = (on_device(options, device) | {"causal": causal} for options in every_option())
    rows = [given.to(device) for given in packed_inputs((4, 2, 64), [3, 11], [9, 12], peaked=True)]
    starts = starts_of([3, 11]).to(device), starts_of([9, 12]).to(device)
    results = results_of(flash_attn.flash_attn_varlen_func, rows, *starts, ints(11), 12, **theirs)
    assert all(map(same_bits, results, results_of(fa.varlen_attention, rows, *starts, 11, 12, **ours)))


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("varlen", ["", "_varlen"])
def test_the_packed_forms_give_the_same_bits(device, varlen, causal):
    plain, kvpacked, qkvpacked = (
        getattr(flash_attn, f"flash_attn{varlen}{form}_func") for form in ("", "_kvpacked", "_qkvpacked")
    )
    options = on_device(every_option()[0], device) | {"causal": causal}
    qkv = uniform(*[20] if varlen else [2, 10], 3, 4, 64).to(device)
    q, k, v = qkv.unbind(-3)
    first, second = ints([0, 9, 20], device), ints([0, 12, 20], device)

    lengths = (first, second, 11, 12) if varlen else ()
    out, grad_q, *others = results_of(plain, (q, k, v), *lengths, **options)
    results = results_of(kvpacked, (q, qkv.narrow(-3, 1, 2)), *lengths, **options)
    assert all(map(same_bits, results, (out, grad_q, torch.stack(others, -3))))

    out, *gradients = results_of(plain, (q, k, v), *(first, first, 11, 11) if varlen else (), **options)
    results = results_of(qkvpacked, [qkv], *(first, 11) if varlen else (), **options)
    assert all(map(same_bits, results, (out, torch.stack(gradients, -3))))


def test_varlen_on_pages(device):
    queries, keys = [2, 19], [40, 21]
    q, (_, k, v) = 24 * uniform(21, 4, 64), make_inputs((4, 2, 64), 0, 40)
    *pools, table = paged(k, v, keys, 16)
    out = flash_attn.flash_attn_varlen_func(
        *(q.to(device), *(guarded(pool.transpose(1, 2), device) for pool in pools)),
        *(starts_of(queries).to(device), starts_of(keys).to(device), 19, 40),
        causal=True,
        block_table=table.to(device),
    )
    for row, (own_out, own_q) in enumerate(zip(out.split(queries), q.split(queries), strict=True)):
        assert_accurate(batched(own_out), batched(own_q), k[row, None], v[row, None], causal=True, kv_len=keys[row])


def test_compiled(device):
    torch.compiler.reset()
    qkv, options = uniform(2, 10, 3, 4, 64).to(device), {"causal": True, "window_size": (4, -1), "softcap": 3.0}
    compiled = torch.compile(flash_attn.flash_attn_qkvpacked_func, backend=backend_for(device), fullgraph=True)
    expected = results_of(flash_attn.flash_attn_qkvpacked_func, [qkv], **options)
    assert all(map(same_bits, results_of(compiled, [qkv], **options), expected))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"return_attn_probs": "yes"}, TypeError, "return_attn_probs is 'yes'"),
        ({"kv": torch.zeros(2, 5, 3, 2, 64)}, ValueError, "dimension 2 must be 2"),
        ({"kv": torch.zeros(2, 5, 2, 64)}, ValueError, "kv has shape"),
        ({"q": torch.zeros(5, 4, 64)}, ValueError, r"q has shape \[5, 4, 64\]"),
        ({"window_size": 4}, TypeError, "window_size is 4"),
        ({"softcap": float("nan")}, ValueError, "softcap is nan"),
        ({"softmax_scale": "1"}, TypeError, "softmax_scale is '1'"),
        ({"deterministic": "yes"}, TypeError, "deterministic is 'yes'"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        flash_attn.flash_attn_kvpacked_func(
            **{"q": torch.zeros(2, 5, 4, 64), "kv": torch.zeros(2, 5, 2, 2, 64)} | changes
        )


def test_varlen_on_pages_needs_a_length_for_each_sequence():
    q, pool = torch.zeros(2, 4, 64), torch.zeros(2, 16, 2, 64)
    with pytest.raises(ValueError, match=r"cu_seqlens_k has shape \[2\]"):
        flash_attn.flash_attn_varlen_func(
            q, pool, pool, ints([0, 1, 2]), ints([0, 5]), 1, 5, block_table=ints([[0], [1]])
        )


def test_unpadding_and_padding_again(device):
    hidden, mask = uniform(3, 4, 2, 5).to(device).requires_grad_(), ints([[0, 1, 1, 0], [0] * 4, [1, 1, 1, 0]], device)
    tokens, indices, starts, longest, used = bert_padding.unpad_input(hidden, mask)
    assert (indices.tolist(), starts.tolist(), longest, used.tolist()) == ([1, 2, 8, 9, 10], [0, 2, 2, 5], 3, [2, 0, 3])
    assert (indices.dtype, starts.dtype, type(longest), used.dtype) == (torch.int64, torch.int32, int, torch.int32)
    padded, real = bert_padding.pad_input(tokens, indices, 3, 4), mask[..., None, None].expand_as(hidden)
    assert torch.equal(tokens, hidden[mask.bool()]) and torch.equal(padded, hidden * real)
    assert torch.equal(torch.autograd.grad(padded.sum(), hidden)[0], real.float())

    _, indices, starts, longest, used = bert_padding.unpad_input(hidden, mask, ints([[0, 0, 0, 1]] * 3, device).bool())
    assert (indices.tolist(), starts.tolist()) == ([1, 2, 3, 7, 8, 9, 10, 11], [0, 3, 4, 8])
    assert (longest, used.tolist()) == (4, [2, 0, 3])
    with pytest.raises(ValueError, match=r"attention_mask has shape \[3, 3\]"):
        bert_padding.unpad_input(hidden, mask[:, :3])


def test_unpadding_rows_of_several_sequences(device):
    hidden, lengths = torch.arange(8.0).view(2, 4, 1).to(device), ints([[1, 2, 0, 0], [4, 0, 0, 0]], device)
    tokens, indices, starts, longest = bert_padding.unpad_input_for_concatenated_sequences(hidden, lengths)
    assert tokens.flatten().tolist() == indices.tolist() == [0, 1, 2, 4, 5, 6, 7]
    assert (starts.tolist(), starts.dtype, longest) == ([0, 1, 3, 7], torch.int32, 4)


def test_a_residual_adds_to_the_gradient():
    rows = torch.arange(3.0).view(3, 1).requires_grad_()
    chosen, residual = bert_padding.index_first_axis_residual(rows, torch.tensor([2]))
    (chosen.sum() + residual.sum()).backward()
    assert (chosen.tolist(), rows.grad.flatten().tolist()) == ([[2]], [1, 1, 2])


@pytest.mark.parametrize("imported", [False, True])
def test_install_leaves_another_flash_attn_alone(monkeypatch, tmp_path, imported):
    (tmp_path / "flash_attn.py").write_text("real = True")
    monkeypatch.syspath_prepend(tmp_path)
    try:
        if imported:
            __import__("flash_attn")
        assert flash_attn.install() is False
        assert __import__("flash_attn").real and "flash_attn.bert_padding" not in sys.modules
    finally:
        sys.modules.pop("flash_attn", None)


INSTALLED = """
import importlib.util, torch, torch_fm_attn as fa
assert fa.flash_attn.install() and fa.flash_attn.install()

import flash_attn.bert_padding
from flash_attn import __version__, flash_attn_func
from flash_attn.flash_attn_interface import flash_attn_with_kvcache
assert flash_attn is fa.flash_attn and flash_attn_with_kvcache is fa.flash_attn.flash_attn_with_kvcache
assert importlib.util.find_spec("flash_attn") and not importlib.util.find_spec("flash_attn.cute")

from transformers import AutoModelForCausalLM, LlamaConfig
from torch_fm_attn import hf
config = LlamaConfig(vocab_size=9, hidden_size=64, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
model, tokens = AutoModelForCausalLM.from_config(config), torch.arange(9)[None]
torch.testing.assert_close(model(tokens).logits, hf.enable(model)(tokens).logits)
"""


def test_after_install_imports_find_ours_and_transformers_still_works():
    if importlib.util.find_spec("flash_attn"):
        pytest.skip("a real flash-attn is installed")
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(ROOT)]))
    subprocess.run([sys.executable, "-c", INSTALLED], env=os.environ | {"PYTHONPATH": path}, check=True)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ({"causal": None, "deterministic": None, "return_attn_probs": None}, {}),
        ({"causal": numpy.True_, "softcap": numpy.float32(2)}, {"causal": True, "softcap": 2.0}),
        ({"causal": torch.tensor(True), "softmax_scale": torch.tensor([0.5])}, {"causal": True, "softmax_scale": 0.5}),
        ({"window_size": torch.tensor([2, 1]), "dropout_p": torch.tensor(0.0)}, {"window_size": (2, 1)}),
        ({"window_size": numpy.array([2, -1])}, {"window_size": (2, -1)}),
        ({"window_size": [torch.tensor(2), numpy.int64(0)]}, {"window_size": (2, 0)}),
    ],
)
def test_scalars_come_as_callers_pass_them(given, meant):
    qkv = torch.randn(3, 1, 7, 2, 8)
    assert torch.equal(flash_attn.flash_attn_func(*qkv, **given), flash_attn.flash_attn_func(*qkv, **meant))
