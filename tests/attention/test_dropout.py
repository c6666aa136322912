"""Dropout's pattern, its statistics and its seed."""

import math

import pytest
import torch
from support import MOSTLY_FLOAT16, assert_accurate, attend, make_inputs, next_seed, same_bits
from support.packing import attend_packed

import torch_fm_attn as fa
from torch_fm_attn import reference

KEYS = 64


def revealing_inputs(device, heads, tokens, batch=2):
    """Equal scores and one-hot values: output column j is positive exactly if key j was kept."""
    v = torch.eye(KEYS).repeat(batch, 1, 1, 1)
    return [rows.to(device) for rows in (torch.zeros(batch, heads, tokens, KEYS), torch.zeros_like(v), v)]


def test_one_key_is_dropped_or_doubled(any_path):
    q, k = torch.zeros(2, 1, 64, 64), torch.zeros(2, 1, 1, 64)
    out = attend(any_path, q, k, torch.ones_like(k), dropout_p=0.5).cpu()
    assert (out == out[..., :1]).all()
    assert [rows.unique().tolist() for rows in out] == [[0, 2]] * 2


@pytest.mark.parametrize("tokens", [1, 19, 70])
def test_every_path_draws_the_references_pattern(any_path, tokens):
    inputs = revealing_inputs(any_path, 3, tokens)
    expected = reference.kept_by_dropout((2, 3, tokens, KEYS), 0.4, next_seed(any_path))
    assert torch.equal(fa.attention(*inputs, dropout_p=0.4).cpu() > 0, expected)


def test_packed_sequences_draw_the_pattern_of_batch_rows(any_path):
    inputs = [rows.transpose(1, 2).flatten(0, 1) for rows in revealing_inputs(any_path, 3, 9)]
    expected = reference.kept_by_dropout((2, 3, 9, KEYS), 0.4, next_seed(any_path))
    out, _ = attend_packed(*inputs, [9, 9], [KEYS, KEYS], dropout_p=0.4)
    assert torch.equal(out.cpu().view(2, 9, 3, KEYS).transpose(1, 2) > 0, expected)


@pytest.mark.parametrize("dtype", MOSTLY_FLOAT16)
@pytest.mark.parametrize("tokens", [1, 9])
def test_the_output_is_accurate_and_the_lse_is_taken_before_dropout(any_path, tokens, dtype):
    inputs = make_inputs((6, 2, 64), tokens, 150, dtype=dtype, peaked=True)
    options = {"causal": True, "sinks": torch.randn(6), "kv_len": torch.tensor([150, 40]), "dropout_p": 0.3}
    seed = next_seed(any_path)
    out, lse = attend(any_path, *inputs, return_lse=True, **options)
    assert_accurate(out, *inputs, lse, dropout_seed=seed, **options)


@pytest.mark.parametrize("chance", [0.01, 0.1, 0.5, 0.9])
def test_draws_are_fair_and_independent(chance):
    """Each statistic is a sum of terms that should be uncorrelated, with variance 1, so 5 is five deviations."""
    inputs = revealing_inputs("cpu", 8, 256, batch=4)
    kept = torch.stack([fa.attention(*inputs, dropout_p=chance) > 0 for _ in range(4)])
    draws = (kept.double() - (1 - chance)) / math.sqrt(chance * (1 - chance))  # [seeds, B, H, T, S]

    def deviations(terms):
        return terms.sum().abs().item() / math.sqrt(terms.numel())

    def pairs(terms, dim, lag):
        return terms.narrow(dim, lag, terms.shape[dim] - lag) * terms.narrow(dim, 0, terms.shape[dim] - lag)

    square = draws[..., -KEYS:, :]
    assert deviations(draws) < 5
    assert max(deviations(pairs(draws, dim, lag)) for dim in range(5) for lag in (1, 2, 3)) < 5
    assert deviations(pairs(pairs(draws, 3, 1), 4, 1)) < 5, "a row's word and a key's are only added"
    assert deviations((square * square.mT).triu(1)) < 5, "positions and keys share their words"
    for dim in (3, 4):
        totals = draws.sum(dim) / math.sqrt(draws.shape[dim])
        assert totals.var().item() == pytest.approx(1, abs=0.1)


def test_manual_seed_repeats_a_run_of_different_patterns(device):
    inputs = revealing_inputs(device, 3, 9)

    def run(seed):
        torch.manual_seed(seed)
        return [fa.attention(*inputs, dropout_p=0.5) for _ in range(2)]

    first = run(1)
    assert all(map(same_bits, run(1), first))
    assert not same_bits(*first) and not same_bits(run(2)[0], first[0])


def test_only_a_call_with_dropout_advances_the_generator():
    inputs, state = revealing_inputs("cpu", 3, 9), torch.get_rng_state()
    fa.attention(*inputs, dropout_p=0)
    fa.explain(*inputs, dropout_p=0.5)
    assert torch.equal(torch.get_rng_state(), state)


def test_each_replay_of_a_cuda_graph_draws_afresh(cuda):
    inputs = revealing_inputs(cuda, 3, 9)
    fa.attention(*inputs, dropout_p=0.5)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = fa.attention(*inputs, dropout_p=0.5)
    graph.replay()
    first = out.clone()
    graph.replay()
    assert 0.4 < ((out > 0) == (first > 0)).float().mean().item() < 0.6


@pytest.mark.parametrize("function", [fa.attention, fa.explain])
@pytest.mark.parametrize(
    ("chance", "error"),
    [(-0.1, ValueError), (1, ValueError), (math.nan, ValueError), (None, TypeError), (True, TypeError)],
)
def test_a_bad_chance(function, chance, error):
    with pytest.raises(error, match="dropout_p is"):
        function(*revealing_inputs("cpu", 1, 1), dropout_p=chance)
