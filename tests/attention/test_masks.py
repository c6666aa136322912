"""Bool and float masks, and the skipping of what they hide."""

import itertools
import math

import pytest
import torch
from support import DTYPES, assert_accurate, attend, check_attention, guarded, kernels, make_inputs, means, same_bits

import torch_fm_attn as fa

HEADS = (9, 3, 64)


def as_bias(visible, dtype=torch.float32):
    return torch.zeros(visible.shape, dtype=dtype).masked_fill(~visible, -math.inf)


def blocks(*shape):
    """Runs of 40 keys that are hidden, shown or mixed, for each row of the mask."""
    kinds = torch.randint(3, (*shape[:-1], shape[-1] // 40 + 1)).repeat_interleave(40, dim=-1)[..., : shape[-1]]
    return torch.rand(shape) < kinds / 2


@pytest.mark.parametrize("form", [torch.clone, as_bias])
def test_a_fully_hidden_row_is_zero(any_path, form):
    assert means(any_path, 2, [1, 2], mask=form(torch.tensor([[False, False], [True, True]]))) == [0, 1.5]


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_row_of_the_lowest_number_is_not_hidden(any_path, dtype):
    mask = torch.tensor([[torch.finfo(dtype).min] * 2, [0, 0]], dtype=dtype)
    assert means(any_path, 2, [1, 2], dtype, mask=mask) == [1.5, 1.5]
    assert means(any_path, 2, [1, 2], dtype, mask=mask.T) == [2, 2]


def test_the_last_tile_is_not_read_past_its_end(any_path):
    assert means(any_path, 9, [1] * 33, mask=guarded(torch.zeros(9, 33), any_path)) == [1] * 9


@pytest.mark.parametrize("sizes", list(itertools.product((1, 2), (1, 9), (1, 13), (1, 290))))
def test_every_broadcast(device, sizes):
    q, k, v = make_inputs(HEADS, 13, 290, peaked=True)
    check_attention(device, q, k, v, mask=blocks(*sizes))
    check_attention(device, q[:, :, :1], k, v, mask=blocks(*sizes)[:, :, :1])


@pytest.mark.parametrize(
    "lay_out",
    [
        lambda mask, device: guarded(mask.mT, device).mT,
        lambda mask, device: guarded(mask, device, offset=1),
        lambda mask, device: guarded(mask.permute(1, 2, 0), device).permute(2, 0, 1),
    ],
    ids=["transposed", "odd offset", "heads innermost"],
)
@pytest.mark.parametrize("mask_dtype", [torch.float16, torch.float32])
def test_any_strides(any_path, mask_dtype, lay_out):
    mask = (torch.randn(9, 2, 270) + as_bias(blocks(2, 270))).to(mask_dtype)
    inputs = make_inputs(HEADS, 2, 270, batch=1, dtype=torch.float16, peaked=True)
    check_attention(any_path, *inputs, mask=lay_out(mask, any_path))


@pytest.mark.parametrize("keys", [255, 256, 1025])
def test_both_sides_of_labelling_with_a_start_inside_a_tile(any_path, keys):
    q, k, v = make_inputs((3, 1, 64), 2, keys, peaked=True)
    options = {"mask": blocks(2, 1, 1, keys), "kv_start": torch.tensor([0, 45]), "causal": True}
    k[1, :, :45] = v[1, :, :45] = math.nan
    check_attention(any_path, q, k, v, **options)
    if any_path != "cpu":
        assert ("mask_blocks" in kernels(*(x.to(any_path) for x in (q, k, v)), mask=options["mask"].to(any_path))) == (
            keys >= 256
        )


@pytest.mark.parametrize("form", [torch.clone, as_bias])
def test_hidden_tiles_are_not_read(any_path, form):
    """A value that is read would spread its NaN, even at a weight of 0."""
    q, k, v = make_inputs((3, 1, 64), 2, 2600, batch=1, peaked=True)
    shown = torch.zeros(2600, dtype=torch.bool)
    shown[600:700] = shown[2100:2110] = True
    for start, end in ((0, 512), (768, 2048), (2304, 2600)):
        k[:, :, start:end] = v[:, :, start:end] = math.nan
    check_attention(any_path, q, k, v, mask=form(shown))


@pytest.mark.parametrize("odd_one", [0, 255, 299])
def test_a_single_entry_keeps_a_tile_from_being_clear_or_hidden(any_path, odd_one):
    q, k, v = make_inputs(HEADS, 4, 300, batch=1)
    mask = torch.zeros(9, 4, 300, dtype=torch.bool)
    mask[5, 3, odd_one] = True
    for entries in (mask, mask * 9.0):
        check_attention(any_path, q, k, v, mask=entries)


@pytest.mark.parametrize("kv_len", [1030, torch.tensor([1030, 515])], ids=["known", "on the device"])
@pytest.mark.parametrize("mask_tokens", [1, 12])
def test_labels_cover_the_very_edges_of_a_window(any_path, mask_tokens, kv_len):
    """Only visible keys are labelled. Here the window's edges cross from one word of labels to the next."""
    q, k, v = make_inputs((3, 1, 64), 12, 1100, peaked=True)
    for key in (511, 1024):
        mask = (torch.arange(1100) == key).repeat(mask_tokens, 1)
        check_attention(any_path, q, k, v, mask=mask, kv_len=kv_len, window_size=(510, 2))


def test_nan_in_a_mask_reaches_only_its_row(any_path):
    mask = torch.zeros(2, 300)
    mask[1, 280] = math.nan
    is_nan = attend(any_path, *make_inputs(HEADS, 2, 300, batch=1), mask=mask).cpu().isnan()
    assert is_nan[:, :, 1].all() and not is_nan[:, :, 0].any()


def test_a_masked_call_gives_the_same_bits_in_recycled_memory(any_path):
    q, k, v = (guarded(x, any_path) for x in make_inputs(HEADS, 2, 300, dtype=torch.bfloat16))
    mask = blocks(2, 1, 2, 300).to(any_path)
    first = fa.attention(q, k, v, mask=mask)
    for size in (fa.explain(q, k, v, mask=mask).scratch_bytes // 4, first.numel() // 2):
        torch.full((size,), math.nan, device=any_path)
    assert same_bits(fa.attention(q, k, v, mask=mask), first)


def test_autocast_leaves_the_mask_alone(device):
    q, k, v = (x.to(device) for x in make_inputs(HEADS, 1, 30))
    mask = (1000 + torch.randn(30)).to(device)
    with torch.autocast(device, dtype=torch.float16):
        out = fa.attention(q, k, v.half(), mask=mask)
    assert same_bits(out, fa.attention(q.half(), k.half(), v.half(), mask=mask))
    assert_accurate(out, q.half(), k.half(), v.half(), mask=mask)
