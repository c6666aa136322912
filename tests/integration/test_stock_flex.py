"""Stock's `flex_attention` under `activate()`."""

import pytest
import torch
from support import backend_for, counted, make_inputs
from support.gradients import check_gradients
from torch.nn.attention import flex_attention as stock

import torch_fm_attn as fa

pytestmark = pytest.mark.filterwarnings("ignore:flex_attention called without", "ignore:return_lse is deprecated")


def softcap(score, b, h, q_idx, kv_idx):
    return 5 * torch.tanh(score / 5)


def unlisted(score, b, h, q_idx, kv_idx):
    return torch.erf(score)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=pytest.mark.long_if_simulated)])
def test_it_trains(device, compiles):
    blocks = fa.create_block_mask(lambda b, h, q_idx, kv_idx: kv_idx <= q_idx, None, None, 40, 40, device)
    with counted(strict=device == "cuda" and compiles) as calls:
        attend = stock.flex_attention
        attend = torch.compile(attend, backend=backend_for(device), fullgraph=True) if compiles else attend

        def call(q, k, v, **_):
            return attend(q, k, v, softcap, blocks, enable_gqa=True, return_lse=True)

        inputs = make_inputs((4, 2, 64), 40, 40, dtype=torch.float16, peaked=True)
        check_gradients(device, *inputs, call=call, softcap=5.0, causal=True)
    assert calls.served and not calls.fallbacks


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize(
    ("dtype", "score_mod", "reason"), [(torch.float32, unlisted, "refuses"), (torch.float64, softcap, "float64")]
)
def test_what_we_refuse_goes_to_stock(dtype, score_mod, reason, compiles):
    q, k, v = make_inputs((2, 2, 16), 9, 9, dtype=dtype)
    expected = score_mod(q @ k.mT / 4, *[None] * 4).softmax(-1) @ v
    with counted() as calls:
        attend = stock.flex_attention
        attend = torch.compile(attend, backend="eager", fullgraph=True) if compiles else attend
        torch.testing.assert_close(attend(q, k, v, score_mod), expected)
    assert calls.served == 0 and [reason in given for given in calls.fallbacks] == [True]
    with fa.activate(strict=True), pytest.raises(NotImplementedError, match=r"erf|float64"):
        stock.flex_attention(q, k, v, score_mod)


@pytest.mark.parametrize("strict", [False, True])
def test_an_export_records_stocks_op(strict):
    class Model(torch.nn.Module):
        def forward(self, q):
            return stock.flex_attention(q, q, q, softcap)

    with fa.activate():
        graph = str(torch.export.export(Model(), (torch.zeros(1, 1, 4, 16),), strict=strict).graph)
    assert "higher_order.flex_attention" in graph and "fm_attn" not in graph


@pytest.mark.parametrize("compiles", [False, True])
@pytest.mark.parametrize("order", [(1, 2, 0, 3), (0, 2, 1, 3), (1, 0, 2, 3)])
def test_the_result_is_laid_out_as_the_query(order, compiles):
    q = torch.randn(2, 3, 5, 16).permute(order)
    with fa.activate(strict=True):
        attend = stock.flex_attention
        attend = torch.compile(attend, backend="eager", fullgraph=True, dynamic=True) if compiles else attend
        assert attend(q, q, q).stride() == attend(q, q, q, return_lse=True)[0].stride() == q.stride()


def test_a_name_imported_inside_the_block_is_stocks_after_it():
    before, q = stock.flex_attention, torch.zeros(1, 1, 4, 16, requires_grad=True)
    with fa.activate():
        inside = stock.flex_attention
    assert stock.flex_attention is before is not inside
    with pytest.raises(NotImplementedError, match="does not support backward"):
        inside(q, q, q)


def test_stock_keeps_a_compiled_call_on_nvidia(cuda):
    q = torch.zeros(1, 1, 128, 64, device=cuda)
    with counted() as calls:
        torch.compile(stock.flex_attention, backend="eager", fullgraph=True)(q, q, q)
    assert (calls.served, list(calls.fallbacks)) == (0, ["stock compiles flex_attention on NVIDIA"])
