"""Apple GPUs and the simulator flush float32 subnormals to zero, which may change a result by no more than that."""

import pytest
import torch
from support import check_attention, make_inputs
from support.gradients import check_gradients, upstream_for

import torch_fm_attn as fa

HEADS, SUBNORMAL = (9, 3, 64), 1e-40
pytestmark = pytest.mark.long_if_simulated

OPTIONS = {
    "scale": {"scale": SUBNORMAL},
    "least normal scale": {"scale": 1.2e-38},
    "softcap": {"softcap": SUBNORMAL},
    "softcap whose inverse is one": {"softcap": 3e38},
    "mask, sinks and slopes": {
        "mask": torch.tensor([SUBNORMAL, -SUBNORMAL, -torch.inf, 0]).repeat(10),
        "sinks": torch.full((9,), SUBNORMAL),
        "alibi_slopes": torch.full((9,), SUBNORMAL),
    },
    "weights": {"mask": torch.tensor([0.0, -90, -95, -100]).repeat(10)},
    "weights of whole splits": {"mask": torch.tensor([-95.0, 0]).repeat_interleave(20)},
}


@pytest.mark.parametrize("options", OPTIONS.values(), ids=OPTIONS)
def test_a_subnormal_in_the_scores_changes_no_result(any_path, options):
    check_attention(any_path, *make_inputs(HEADS, 3, 40, batch=1, peaked=True), causal=True, **options)


def test_small_normal_gradients_keep_their_accuracy(device):
    q, k, v = make_inputs(HEADS, 9, 40, batch=1, peaked=True)
    check_gradients(device, q, k, v, [1e-28 * gradient for gradient in upstream_for(q, v)], causal=True)


def test_an_int8_cache_reads_its_smallest_steps_exactly(device):
    """The least exponent makes a step the least normal number. One key gives its value a weight of exactly 1."""
    q, k, _ = make_inputs((1, 1, 64), 1, 1, batch=1)
    v = torch.arange(-32.0, 32).view_as(k) * 2.0**-126
    cache = fa.KVCache(1, 1, 64, 8, quantize="int8", device=device)
    assert torch.equal(cache(q.to(device), k.to(device), v.to(device)).cpu(), v)
