"""Everything that a score function may call, alone and in random expressions, forward and backward."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from support import DTYPES, long_case, long_if_simulated
from support.flex import check_flex, exact_inputs
from support.flex_functions import ALL, JUMPING, SMOOTH, operands

import torch_fm_attn as fa
from torch_fm_attn._flex.operations import FUNCTIONS

NAMES = list(ALL)
GROUPS = [NAMES[first::9] for first in range(9)]


@pytest.mark.parametrize("names", [GROUPS[0], *map(long_if_simulated, GROUPS[1:])], ids="-".join)
def test_each_function(device, names):
    """Each head has one of them."""

    def score_mod(score, b, h, q_idx, kv_idx):
        given = operands(score, b, h, q_idx, kv_idx)
        return sum((ALL[name](*given) * (h == nth) for nth, name in enumerate(names)), start=score / 2)

    check_flex(device, exact_inputs((4, 2, 16), 9, 40), lambda: (score_mod, None))


def test_the_cases_call_every_function(monkeypatch):
    called = set()
    emit = fa._flex.trace.Trace.emit
    monkeypatch.setattr(
        fa._flex.trace.Trace, "emit", lambda trace, line, kind: called.add(line.split()[0]) or emit(trace, line, kind)
    )
    for function in ALL.values():
        fa.flex_attention(*exact_inputs((1, 1, 16), 1, 1), lambda *given, f=function: f(*operands(*given)))
    assert set(torch.ops.fm_attn_internal.operations()) - called == {"chain"}  # which only derivatives take


def test_every_name_is_one_of_pytorch_s():
    assert [
        name
        for name in FUNCTIONS
        if not any(hasattr(owner, name) for owner in (torch, torch.Tensor, F, torch.ops.aten))
    ] == []


def random_functions(seed):
    """Jumps come first and smooth functions after them, so that no rounding error is magnified."""
    draw = random.Random(seed)
    jumping, smooth = draw.sample(list(JUMPING.values()), 2), draw.sample(list(SMOOTH.values()), 2)
    shift, period = draw.randrange(-9, 9), draw.randrange(2, 7)

    def make(table, labels):
        def score_mod(score, b, h, q_idx, kv_idx):
            x, y, i, j = operands(score + table[h, (q_idx - kv_idx + shift) % 8], b, h, q_idx, kv_idx)
            for function in jumping:
                x = function(x, y, i, j) / 2 + score / 2
            for function in smooth:
                x = function(x.tanh() * 3, x.sigmoid() * 4 + 1, i, j)
            return x + table[h, 0] * score

        def mask_mod(b, h, q_idx, kv_idx):
            return (labels[b, q_idx] <= labels[b, kv_idx]) & ((kv_idx + shift) // period % 5 != h)

        return score_mod, mask_mod

    return make, draw


# On Hopper, the kernels of seed 4 take five minutes to compile.
@pytest.mark.parametrize("seed", [0, *map(long_if_simulated, (1, 2, 3, 5, 6, 7)), *map(long_case, (4, *range(8, 48)))])
def test_random_expressions(device, seed):
    make, draw = random_functions(seed)
    heads, tokens, keys = draw.choice([(6, 2, 64), (2, 2, 16)]), draw.choice([1, 5, 70]), draw.choice([70, 300])
    table = (torch.randint(-8, 9, (heads[0], 8)) / 4).requires_grad_()
    tensors = table, torch.randint(3, (2, keys)).sort(descending=True).values
    inputs = exact_inputs(heads, tokens, keys, dtype=DTYPES[(seed + 1) % 3])
    check_flex(device, inputs, make, tensors, block_size=draw.choice([128, 32, (5, 24)]))


def values_of(device, function, count):
    """With one key, a row's lse is its score."""
    rows = torch.zeros(1, 1, count, 16, device=device)
    return fa.flex_attention(rows, rows[:, :, :1], rows[:, :, :1], function, return_lse=True)[1].flatten().tolist()


@pytest.mark.parametrize("dtype", [torch.int32, long_if_simulated(torch.int64)])
def test_integers_at_their_limits_divide_as_in_pytorch(device, dtype):
    limits = torch.iinfo(dtype)
    numbers = torch.tensor([limits.min, limits.min + 1, -7, -1, 1, 2, 7, limits.max], dtype=dtype)
    a, b = torch.cartesian_prod(numbers, numbers).unbind(1)
    b = b.where((a != limits.min) | (b != -1), 3)  # that quotient overflows
    a, b, quotient, rest = (column.to(device) for column in (a, b, a // b, a % b))

    def is_right(score, batch, h, i, kv_idx):
        return (a[i] // b[i] == quotient[i]) & (a[i] % b[i] == rest[i]) & (a[i] // (b[i] - b[i]) == a[i])

    assert values_of(device, is_right, 64) == [1] * 64


@pytest.mark.parametrize(
    "dtype",
    [
        torch.bfloat16,
        *map(long_if_simulated, (torch.float16, torch.float64, torch.bool, torch.uint8, torch.int8, torch.int64)),
    ],
)
def test_a_negative_index_counts_from_the_end_and_any_other_is_clamped(device, dtype):
    if (device, dtype) == ("mps", torch.float64):
        pytest.skip("mps has no float64")
    table = torch.tensor([[9, 1], [9, 0], [9, 3]]).to(dtype).to(device)[:, 1]
    indices = torch.tensor([-(2**63), -4, -3, -1, 0, 1, 3, 2**32 + 1]).to(device)
    first, middle, last = table.tolist()
    expected = [first, first, first, last, first, middle, last, last]
    assert values_of(device, lambda score, b, h, i, kv_idx: table[indices[i]], 8) == expected


def test_an_infinite_derivative_in_a_branch_that_is_not_taken_does_no_harm(device):
    def score_mod(score, b, h, q_idx, kv_idx):
        return torch.where(kv_idx % 3 == 0, -math.inf, (score.relu() * 0 + score.relu()).sqrt() * (score > 1))

    q, k, v = (rows.to(device).requires_grad_() for rows in exact_inputs((2, 2, 16), 9, 40))
    gradients = torch.autograd.grad(fa.flex_attention(q, k, v, score_mod).square().sum(), (q, k, v))
    assert all(gradient.isfinite().all() and gradient.any() for gradient in gradients)
