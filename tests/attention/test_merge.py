"""`merge_attention`."""

import math

import pytest
import torch
from support import DTYPES, make_inputs, same_bits

import torch_fm_attn as fa


@pytest.mark.parametrize("dtype", DTYPES)
def test_parts_merge_into_the_whole(device, dtype):
    """The second batch row sees no key, and the second part has none."""
    q, k, v = (tensor.to(device) for tensor in make_inputs((9, 3, 64), 2, 90, dtype=dtype, peaked=True))
    mask = torch.tensor([True, False]).view(2, 1, 1, 1).to(device)
    spans = [slice(0, 30), slice(0, 0), slice(30, 90)]
    outs, lses = zip(*(fa.attention(q, k[:, :, s], v[:, :, s], mask=mask, return_lse=True) for s in spans), strict=True)
    out, lse = fa.merge_attention(outs, lses)
    exact, exact_lse = fa.reference.attention(q, k, v, mask=mask)
    assert (out.dtype, lse.dtype) == (dtype, torch.float32)
    torch.testing.assert_close(out.cpu().double(), exact, rtol=0, atol=max(torch.finfo(dtype).eps, 1e-5))
    torch.testing.assert_close(lse.cpu().double(), exact_lse, rtol=1e-6, atol=1e-5)

    packed = fa.merge_attention([part[0].transpose(0, 1) for part in outs], [part[0] for part in lses])
    torch.testing.assert_close([part.cpu() for part in packed], [out[0].transpose(0, 1).cpu(), lse[0].cpu()])


def test_gradients_are_right_and_finite_where_no_key_was_seen():
    outs, lses = torch.randn(3, 1, 2, 4, 5, dtype=torch.float64), torch.randn(3, 1, 2, 4, dtype=torch.float64)
    assert torch.autograd.gradcheck(fa.merge_attention, (outs.requires_grad_(), lses.requires_grad_()))

    with torch.no_grad():
        lses[0, :, 0] = lses[:, :, 1] = -math.inf
    out, lse = fa.merge_attention(list(outs), list(lses))
    gradients = torch.autograd.grad((out, lse), (outs, lses), (torch.ones_like(out), torch.ones_like(lse)))
    assert all(gradient.isfinite().all() and not gradient[:, :, 1].any() for gradient in gradients)


def test_it_compiles():
    outs, lses = list(torch.randn(2, 1, 2, 4, 5)), list(torch.randn(2, 1, 2, 4))
    compiled = torch.compile(fa.merge_attention, backend="aot_eager", fullgraph=True)(outs, lses)
    assert all(map(same_bits, compiled, fa.merge_attention(outs, lses)))


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "one or more"),
        ([torch.ones(1, 2, 3, 4)] * 2, [torch.ones(1, 2, 3)], ValueError, "pair up"),
        ([torch.ones(3, 2, 4)], [torch.ones(3, 2)], ValueError, "pair up"),
        ([torch.ones(3, 2, 4), torch.ones(3, 2, 4).half()], [torch.ones(2, 3)] * 2, ValueError, "all alike"),
        ([torch.ones(3, 2, 4)], [None], TypeError, "sequence of tensors"),
    ],
)
def test_bad_parts(outs, lses, error, message):
    with pytest.raises(error, match=message):
        fa.merge_attention(outs, lses)
