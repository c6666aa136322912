"""xformers' attention. Each mask is drawn here as xformers defines it."""

import sys

import pytest
import torch
from support import assert_accurate, guarded, make_inputs, next_seed, same_bits, uniform
from support.gradients import assert_gradients_accurate

import torch_fm_attn as fa
from torch_fm_attn._selftest.accuracy import expected_gradients
from torch_fm_attn.xformers import ops
from torch_fm_attn.xformers.ops.fmha import attn_bias as masks

attend = ops.memory_efficient_attention


def blocks(queries=(2, 2), keys=(2, 3)):
    return masks.BlockDiagonalMask.from_seqlens(queries, keys)


PADDED = (2, 1), 4, (3, 2)

MASKS = {
    "causal": (masks.LowerTriangularMask, "1... 11.."),
    "causal, more queries": (masks.LowerTriangularMask, "1. 11 11"),
    "bottom right": (masks.LowerTriangularFromBottomRightMask, "111. 1111"),
    "bottom right, local": (lambda: masks.LowerTriangularFromBottomRightMask().make_local_attention(2), ".11. ..11"),
    "local": (lambda: masks.LocalAttentionFromBottomRightMask(0, 1), ".11. ..11 ...1"),
    "blocks": (blocks, "11... 11... ..111 ..111"),
    "equal causal blocks": (lambda: masks.BlockDiagonalCausalMask.from_seqlens([1, 2]), "1.. .1. .11"),
    "causal blocks": (lambda: blocks().make_causal(), "1.... 11... ..1.. ..11."),
    "causal blocks, more queries": (lambda: blocks((3, 1), (2, 2)).make_causal(), "1... 11.. 11.. ..1."),
    "local blocks": (lambda: blocks((3, 1), (4, 1)).make_local_attention(2), "1.... 11... .11.. ....1"),
    "bottom right blocks": (lambda: blocks().make_causal_from_bottomright(), "1.... 11... ..11. ..111"),
    "bottom right local blocks": (lambda: blocks().make_local_attention_from_bottomright(2), "1.... 11... ..11. ...11"),
    "padded": (lambda: masks.BlockDiagonalPaddedKeysMask.from_seqlens(*PADDED), "111..... 111..... ....11.."),
    "padded, causal": (
        lambda: masks.BlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(*PADDED),
        "11...... 111..... ....11..",
    ),
    "padded, local": (
        lambda: masks.BlockDiagonalLocalAttentionPaddedKeysMask.from_seqlens_local(*PADDED, 0, 1),
        ".11..... ..1..... .....1..",
    ),
    "padded, causal and local": (
        lambda: masks.BlockDiagonalCausalLocalAttentionPaddedKeysMask.from_seqlens_local(*PADDED, 2),
        "11...... .11..... ....11..",
    ),
}
ALSO_SIMULATED = ("causal", "causal blocks")


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=() if name in ALSO_SIMULATED else pytest.mark.long_if_simulated) for name in MASKS],
)
def test_results_and_gradients(device, name):
    make, drawing = MASKS[name]
    visible = torch.tensor([[mark == "1" for mark in row] for row in drawing.split()])
    assert torch.equal(make().to(device).materialize((2, *visible.shape)), visible.float().log().expand(2, -1, -1))

    q, k, v = make_inputs((2, 2, 64), *visible.shape, batch=1, dtype=torch.float16, peaked=True)
    grad_out, unseen = uniform(*q.shape, dtype=q.dtype), ~visible.any(0)[:, None]
    spoiled = q, k.masked_fill(unseen, torch.nan), v.masked_fill(unseen, torch.nan)
    rows = [
        guarded(given.transpose(1, 2), device).requires_grad_()
        for given in (spoiled if "padded" in name else (q, k, v))
    ]
    out = attend(*rows, make(), scale=0.2)
    gradients = torch.autograd.grad(out, rows, grad_out.transpose(1, 2).to(device))
    assert out.is_contiguous()
    assert_accurate(out.transpose(1, 2), q, k, v, mask=visible, scale=0.2)
    by_name = {name: gradient.transpose(1, 2) for name, gradient in zip("qkv", gradients, strict=True)}
    assert_gradients_accurate(by_name, expected_gradients(q, k, v, grad_out, mask=visible, scale=0.2))


@pytest.mark.parametrize("trains", [False, True])
@pytest.mark.parametrize("heads", [(), (3,), (2, 3)])
def test_each_layout_with_a_causal_bias_or_dropout(heads, trains):
    q, bias = uniform(2, 5, *heads, 16), uniform(2, *heads, 5, 7).requires_grad_(trains)
    k, v = (uniform(2, 7, *heads[:-1], *[1] * bool(heads), size).requires_grad_(trains) for size in (16, 8))
    k, v = (rows.expand(2, 7, *heads, -1) for rows in (k, v))
    mask = (bias + torch.ones(5, 7).tril().log()).reshape(2, -1, 5, 7)
    for given, chance in (masks.LowerTriangularMask().add_bias(bias), 0), (mask.view(bias.shape), 0.25):
        seed = next_seed("cpu")
        out = attend(q, k, v, given, chance)
        assert out.shape == (2, 5, *heads, 8) and out.requires_grad == trains
        rows = (each.reshape(*each.shape[:2], -1, each.shape[-1]).transpose(1, 2) for each in (out, q, k, v))
        assert_accurate(*rows, mask=mask, dropout_p=chance, dropout_seed=seed)


def test_batches_of_several_lengths_go_in_and_come_out():
    batches = [uniform(2, 5, 3, 2, 16), uniform(3, 4, 3, 2, 16)]
    mask, qkv = masks.BlockDiagonalMask.from_tensor_list(batches)
    expected = [attend(*ops.unbind(batch, 2)) for batch in batches]
    torch.testing.assert_close(mask.split(attend(*ops.unbind(qkv, 2), mask)), expected)
    mask, *rows = masks.BlockDiagonalMask.from_tensor_lists_qkv(
        *zip(*(each.unbind(2) for each in batches), strict=True)
    )
    torch.testing.assert_close(mask.split_queries(attend(*rows, mask)), expected)


def test_a_length_that_is_advanced_in_place_counts():
    q, k, mask = uniform(1, 2, 1, 8), uniform(1, 8, 1, 8), masks.BlockDiagonalPaddedKeysMask.from_seqlens
    advanced = mask([1, 1], 4, [1, 2])
    advanced.k_seqinfo.seqlen.add_(2)
    assert same_bits(attend(q, k, k, advanced), attend(q, k, k, mask([1, 1], 4, [3, 4])))


def test_a_mask_from_inference_mode_and_from_tensors_trains():
    with torch.inference_mode():
        mask = masks.BlockDiagonalMask.from_seqlens(list(torch.tensor([1, 3])))
    x = uniform(1, 4, 2, 8).requires_grad_()
    gradients = [torch.autograd.grad(attend(x, x, x, each).sum(), x)[0] for each in (mask, blocks((1, 3), None))]
    assert same_bits(*gradients)


@pytest.mark.parametrize("base", [masks.AttentionBias, masks.LowerTriangularMask])
def test_a_callers_own_mask_and_an_output_dtype(base):
    class OnlyTheFirst(base):
        def materialize(self, shape, dtype, device):
            return (torch.arange(shape[-1]) == 0).to(dtype).log()

    x = uniform(1, 4, 8)
    assert same_bits(attend(x, x, x, OnlyTheFirst(), output_dtype=torch.float16), x[:, :1].expand(1, 4, 8).half())


def test_compiled_with_blocks():
    q, k = uniform(1, 4, 2, 16), uniform(1, 5, 2, 16)
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True)
    assert same_bits(compiled(q, k, k, blocks().make_causal()), attend(q, k, k, blocks().make_causal()))


def test_the_indexing_functions():
    x, source, scaling, index = uniform(4, 2, 3), uniform(2, 2, 3), uniform(3), torch.tensor([3, 1])
    expected = x.clone()
    expected[index] += 2 * source * scaling
    torch.testing.assert_close(ops.scaled_index_add(x, index, source, scaling, 2), expected)
    assert torch.equal(
        ops.index_select_cat([x[:, 0], x[:, 1]], [index, index[:1]]), torch.cat([x[3, 0], x[1, 0], x[3, 1]])
    )


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: attend(x, x, x, blocks()), ValueError, "key has a batch of 1 and 4 tokens"),
        (lambda x: attend(*[x.view(2, 2, 2, 8)] * 3, blocks()), ValueError, "query has a batch of 2"),
        (lambda x: attend(x, x[:, :, :1], x[:, :, :1]), ValueError, "the same heads"),
        (lambda x: attend(x, x, x, torch.ones(1, 2, 4, 4, dtype=torch.bool)), TypeError, "must be a float"),
        (lambda x: attend(x, x, x, "causal"), TypeError, "attn_bias is a str"),
        (lambda x: attend(x, x, x, op=(object, None)), NotImplementedError, "pass None"),
        (lambda x: blocks().make_local_attention(0), ValueError, "window_size is 0"),
        (lambda x: masks.LocalAttentionFromBottomRightMask(-1, 0), ValueError, "window_left is -1"),
        (lambda x: blocks((1,), (1, 2)), ValueError, "kv_seqlen has 2 entries"),
        (lambda x: masks.BlockDiagonalPaddedKeysMask.from_seqlens([1], 4, [5]), ValueError, "at most 4"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call(uniform(1, 4, 2, 8))


def test_install_gives_every_module_its_other_name_and_hides_nothing(monkeypatch, tmp_path):
    try:
        with monkeypatch.context() as elsewhere:
            (tmp_path / "xformers.py").touch()
            elsewhere.syspath_prepend(tmp_path)
            assert fa.xformers.install() is False
        assert fa.xformers.install()
        from xformers.ops.fmha.attn_bias import BlockDiagonalMask

        assert BlockDiagonalMask is masks.BlockDiagonalMask
    finally:
        for name in [name for name in sys.modules if name.partition(".")[0] == "xformers"]:
            del sys.modules[name]
