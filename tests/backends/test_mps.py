"""The Objective-C++ back end's housekeeping, which only the simulator can count."""

import pytest
import torch
from support import SIMULATED, make_inputs

import torch_fm_attn as fa

pytestmark = [pytest.mark.mps, pytest.mark.skipif(not SIMULATED, reason="needs the simulator: use tests/simulate")]


def settled_counters():
    import simulator

    torch.mps.synchronize()
    return simulator.counters()


def test_ten_thousand_lengths_take_few_pipelines_and_no_memory():
    q, k, v = (tensor.to("mps") for tensor in make_inputs((1, 1, 32), 1, 10000, batch=1))

    def decode(lengths):
        for length in lengths:
            fa.attention(q, k, v, kv_len=length, kv_start=length - length % 200)
        return settled_counters()

    before, warm, after = settled_counters(), decode(range(200)), decode(range(200, 10000, 23))
    assert warm.pipelines - before.pipelines <= 4
    assert after._replace(dispatches=0, synchronizations=0) == warm._replace(dispatches=0, synchronizations=0)


@pytest.mark.parametrize("tokens", [1, 20])
def test_a_call_encodes_its_plan_and_never_waits(tokens):
    import simulator

    q, k, v = (tensor.to("mps") for tensor in make_inputs((9, 3, 64), tokens, 300))
    kv_len = torch.tensor([300, 70]).to("mps")
    fa.attention(q, k, v)  # the first prefill probes the GPU
    before = settled_counters()
    fa.attention(q, k, v, kv_len=kv_len)
    after = simulator.counters()
    assert after.dispatches - before.dispatches == len(fa.explain(q, k, v, kv_len=kv_len).launches)
    assert after.synchronizations == before.synchronizations
