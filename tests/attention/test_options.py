"""Windows, softcap, sinks and ALiBi, on each of a GPU's four paths."""

import itertools
import math

import pytest
import torch
from support import MOSTLY_FLOAT16, attend, check_attention, make_inputs, means, same_bits

HEADS = (9, 3, 64)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"window_size": (0, 0)}, [3, 4, 5]),
        ({"window_size": (2, 0)}, [2, 3, 4]),
        ({"window_size": (2, 5), "causal": True}, [2, 3, 4]),
        ({"window_size": (1, 1)}, [3, 4, 4.5]),
        ({"window_size": (0, -1)}, [4, 4.5, 5]),
        ({"window_size": (-1, 1)}, [2, 2.5, 2.5]),
        ({"window_size": (2**62, 2**62)}, [2.5, 2.5, 2.5]),
        ({"window_size": (2, 0), "kv_start": 3, "kv_len": 5}, [0, 3, 3.5]),
    ],
    ids=str,
)
def test_a_window_counts_from_the_querys_position(any_path, options, expected):
    assert means(any_path, 3, range(6), **options) == expected


def test_keys_behind_every_window_are_not_read(any_path):
    q, k, v = make_inputs(HEADS, 3, 300, peaked=True)
    k[:, :, :257] = v[:, :, :257] = math.nan
    check_attention(any_path, q, k, v, causal=True, window_size=(40, 0))


def test_softcap_levels_huge_scores(any_path):
    q, k = torch.zeros(2, 9, 1, 64), torch.zeros(2, 3, 2, 64)
    q[..., 0], k[..., 0] = 1, torch.tensor([5000.0, 4000.0])
    ramp = torch.arange(2.0).view(2, 1).expand_as(k)
    assert (attend(any_path, q, k, ramp, scale=1.0, softcap=50).cpu() == 0.5).all()


@pytest.mark.parametrize("softcap", [1e-3, 1e4, 1e35])
def test_any_softcap(any_path, softcap):
    check_attention(any_path, *make_inputs(HEADS, 2, 40, peaked=True), softcap=softcap)


def test_a_sink_counts_once_and_has_no_value(any_path):
    assert means(any_path, 1, [6] * 50, sinks=torch.full((9,), math.log(25))) == [4]
    assert means(any_path, 1, [6] * 50, sinks=torch.full((9,), -math.inf)) == [6]
    assert means(any_path, 1, [6] * 50, sinks=torch.full((9,), 3e38)) == [0]


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
def test_a_row_with_only_its_sink(any_path, dtype):
    sinks = torch.arange(18.0, dtype=torch.float32 if any_path == "mps" and dtype == torch.float64 else dtype)
    inputs = make_inputs(HEADS, 3, 40, dtype=torch.float16)
    out, lse = attend(any_path, *inputs, kv_len=0, sinks=sinks.to(any_path)[::2], return_lse=True)
    assert not out.cpu().any()
    assert torch.equal(lse.cpu(), sinks[::2].float().view(9, 1).expand(2, 9, 3))


def test_alibi_weighs_by_distance_on_both_sides(any_path):
    halving = torch.full((9,), math.log(2))
    assert means(any_path, 3, [0, 0, 28], alibi_slopes=halving) == [4, 7, 16]


OPTIONS = {
    "window_size": lambda: (37, 2),
    "softcap": lambda: 4.0,
    "sinks": lambda: torch.randn(9) * 3,
    "alibi_slopes": lambda: torch.rand(2, 9) / 4,
    "mask": lambda: torch.randn(2, 1, 3, 70).masked_fill(torch.rand(70) < 0.3, -math.inf),
}


@pytest.mark.parametrize(
    "names", [*itertools.combinations(OPTIONS, 1), *itertools.combinations(OPTIONS, 2), tuple(OPTIONS)]
)
def test_options_combine(any_path, names):
    options = {name: OPTIONS[name]() for name in names}
    check_attention(any_path, *make_inputs(HEADS, 3, 70, peaked=True), kv_len=torch.tensor([70, 50]), **options)


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
def test_keys_that_a_row_cannot_see_change_no_bit(any_path, dtype):
    q, k, v = make_inputs(HEADS, 3, 70, dtype=dtype)
    options = {name: make() for name, make in OPTIONS.items()}
    hidden = (options["mask"][0, 0, 2] == -math.inf) | (torch.arange(70) < 69 - 37)
    before = attend(any_path, q, k, v, **options)
    k[:, :, hidden], v[:, :, hidden] = torch.finfo(dtype).max, torch.finfo(dtype).min
    assert same_bits(attend(any_path, q, k, v, **options)[:, :, 2], before[:, :, 2])
