"""flash-attn's rotary embeddings, against a product of complex numbers in float64."""

import functools

import pytest
import torch
from support import guarded, uniform
from support.packing import starts_of

from torch_fm_attn.flash_attn.layers import rotary
from torch_fm_attn.flash_attn.ops.triton.rotary import apply_rotary

ANGLES = torch.arange(40.0).double()[:, None] * 100 ** -(torch.arange(12) / 12)
TABLES = ANGLES.cos().float(), ANGLES.sin().float()


def rotated(x, positions, interleaved=False, growth=1):
    """x is [..., T, H, D], and `positions` [..., T]."""
    first = torch.arange(12) * (2 if interleaved else 1)
    second, out = first + (1 if interleaved else 12), x.double().clone()
    turns = (growth * (1j * ANGLES).exp()[: len(growth) if torch.is_tensor(growth) else None])[positions].unsqueeze(-2)
    turned = torch.complex(out[..., first], out[..., second]) * turns
    out[..., first], out[..., second] = turned.real, turned.imag
    return out


def check(device, function, definition, x, roundings=4):
    """Results and gradients. Also gives what the input holds afterwards."""
    exact, given = x.double().requires_grad_(), guarded(x, device).requires_grad_()
    out, expected, upstream = function(given), definition(exact), uniform(*x.shape, dtype=x.dtype)
    (gradient,) = torch.autograd.grad(out, given, upstream.to(device))
    tolerance = {"atol": roundings * torch.finfo(x.dtype).eps, "rtol": 0, "check_dtype": False}
    torch.testing.assert_close(out.cpu(), expected, **tolerance)
    torch.testing.assert_close(gradient.cpu(), torch.autograd.grad(expected, exact, upstream)[0], **tolerance)
    with torch.no_grad():
        assert torch.equal(function(guarded(x, device)), out)
    return given.detach().cpu(), out.detach().cpu()


@pytest.mark.parametrize(("interleaved", "inplace"), [(False, True), (True, False)])
def test_batched_rows_each_with_an_offset(device, interleaved, inplace):
    x, offsets, tables = (
        uniform(2, 9, 3, 32, dtype=torch.float16),
        torch.tensor([0, 31]),
        [t.to(device) for t in TABLES],
    )
    after, out = check(
        device,
        lambda x: rotary.apply_rotary_emb(x, *tables, interleaved, inplace, offsets.to(device)),
        lambda x: rotated(x, offsets[:, None] + torch.arange(9), interleaved),
        x,
    )
    assert torch.equal(after, out if inplace else x)


@pytest.mark.parametrize("offsets", [5, torch.tensor([1, 7, 20])], ids=["int", "tensor"])
def test_packed_sequences_and_the_conjugate(offsets):
    positions = torch.cat(
        [torch.arange(n) + start for n, start in zip([4, 0, 6], torch.zeros(3).long() + offsets, strict=True)]
    )
    options = {"cu_seqlens": starts_of([4, 0, 6]), "max_seqlen": 6, "seqlen_offsets": offsets}
    x = uniform(10, 2, 24)
    _, out = check("cpu", lambda x: apply_rotary(x, *TABLES, **options), lambda x: rotated(x, positions), x)
    torch.testing.assert_close(apply_rotary(out, *TABLES, conjugate=True, **options), x)


@pytest.mark.parametrize("interleaved", [False, True])
def test_the_plain_pytorch_form(interleaved):
    tables = [table[:9] for table in TABLES]
    plain = rotary.apply_rotary_emb_torch
    check(
        "cpu",
        lambda x: plain(x, *tables, interleaved),
        lambda x: rotated(x, torch.arange(9), interleaved),
        uniform(2, 9, 3, 32),
    )


@pytest.mark.parametrize("scale_base", [None, 16])
@pytest.mark.parametrize("form", ["qkv", "grouped", "q and kv"])
def test_the_module_rotates_q_and_k_alone(form, scale_base):
    module, positions = rotary.RotaryEmbedding(24, 100, scale_base=scale_base), torch.arange(3, 12)
    with torch.inference_mode():
        module(torch.zeros(1, 12, 3, 1, 24))
    decay = (torch.arange(0, 24, 2) + 0.4 * 24) / (1.4 * 24)
    growth = 1 if scale_base is None else decay.double() ** ((torch.arange(12)[:, None] - 6) / scale_base)
    sizes = (4, 1, 1) if form == "grouped" else (2, 2, 2)

    def function(x):
        if form == "grouped":
            return module(x, seqlen_offset=3, num_heads_q=4)
        if form == "qkv":
            return module(x.unflatten(2, (3, 2)), seqlen_offset=3).flatten(2, 3)
        q, kv = module(x[:, :, :2], x[:, :, 2:].unflatten(2, (2, 2)), torch.tensor([3, 3]))
        return torch.cat([q, kv.flatten(2, 3)], 2)

    def definition(x):
        q, k, v = x.split(sizes, 2)
        return torch.cat([rotated(q, positions, growth=growth), rotated(k, positions, growth=1 / growth), v], 2)

    # The module rounds its angles, which reach 11, to float32.
    assert torch.equal(*check("cpu", function, definition, uniform(2, 9, 6, 32), roundings=4 + 11))


def test_a_caller_may_ignore_the_result_of_a_write_to_an_ordinary_tensor():
    def function(x):
        rotary.apply_rotary_emb(x := x * 1, *TABLES, inplace=True)
        return x

    check("cpu", function, lambda x: rotated(x, torch.arange(9)), uniform(2, 9, 3, 32))


def test_rotating_one_part_of_a_packed_tensor_does_not_spoil_another():
    def function(x, rotate):
        q, k = (packed := x * 1)[:, :, :1], packed[:, :, 1:]
        return torch.cat([rotate(q).sin(), rotate(k)], 2)

    ours = functools.partial(rotary.apply_rotary_emb, cos=TABLES[0], sin=TABLES[1], inplace=True)
    exact = functools.partial(rotated, positions=torch.arange(9))
    check("cpu", lambda x: function(x, ours), lambda x: function(x, exact), uniform(2, 9, 3, 32))


def test_a_module_in_16_bits_keeps_exact_angles():
    x = uniform(1, 40, 3, 1, 24)
    out = rotary.RotaryEmbedding(24, 100).bfloat16()(x.clone())
    torch.testing.assert_close(out[:, :, 0], rotated(x[:, :, 0], torch.arange(40)).float())


@pytest.mark.parametrize("inplace", [False, True])
def test_compiled(inplace):
    def function(x):
        return rotary.apply_rotary_emb(x * 1, *TABLES, inplace=inplace, seqlen_offsets=2)

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    check("cpu", compiled, lambda x: rotated(x, torch.arange(2, 11)), uniform(2, 9, 3, 32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: apply_rotary(x, *TABLES, 32), "seqlen_offsets is 32"),
        (lambda x: apply_rotary(x[..., :16], *TABLES), "^cos "),
        (lambda x: apply_rotary(x[0], *TABLES), "x has shape"),
        (lambda x: rotary.apply_rotary_emb_qkv_(x, *TABLES), r"must be \[B, T, 3, H, D\]"),
        (lambda x: rotary.apply_rotary_emb_qkv_(x, *TABLES, num_heads_q=2), "qkv has 3 heads"),
        (lambda x: rotary.RotaryEmbedding(8)(x, seqlen_offset=torch.tensor([0, 0])), "max_seqlen must say"),
    ],
)
def test_errors(call, message):
    with pytest.raises(ValueError, match=message):
        call(uniform(2, 9, 3, 32))
