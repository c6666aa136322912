"""`activate()` and `deactivate()`."""

import contextlib
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from support import SIMULATED, long_if_simulated, same_bits, uniform
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention as imported_by_name

import torch_fm_attn as fa
from torch_fm_attn._sdpa import fallback as _fallback


@pytest.fixture(autouse=True)
def _deactivated_afterwards():
    yield
    fa.deactivate()


def routed(call):
    """The call's result, and whether our op ran."""
    with torch.no_grad(), torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = call()
    return result, any(
        event.name in ("fm_attn::attention", "fm_attn_internal::attention") for event in profile.events()
    )


def encoder():
    layer = nn.TransformerEncoderLayer(128, 2, 32, batch_first=True)
    model = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False).eval()
    return model, lambda x: model(x, src_key_padding_mask=(torch.arange(9) >= torch.tensor([[9], [6]])).to(x.device))


def multihead():
    module = nn.MultiheadAttention(128, 2, batch_first=True).eval()
    return module, lambda x: module(x, x, x, need_weights=False)[0]


def function(attend, **options):
    return lambda: (nn.Identity(), lambda x: attend(*[x.view(2, 9, 2, 64).transpose(1, 2)] * 3, **options))


CALLERS = {
    "F": function(lambda *inputs, **options: F.scaled_dot_product_attention(*inputs, **options), is_causal=True),
    "imported": function(imported_by_name, scale=0.3),
    "MultiheadAttention": multihead,
    "TransformerEncoder": encoder,
}


@pytest.mark.parametrize("caller", CALLERS)
def test_unmodified_code_is_routed_until_deactivated(device, caller):
    module, run = CALLERS[caller]()
    x = uniform(2, 9, 128)
    expected, before = routed(lambda: run(x))
    module.to(device)
    with fa.activate():
        out, during = routed(lambda: run(x.to(device)))
    module.cpu()
    again, after = routed(lambda: run(x))
    assert (before, during, after) == (False, True, False)
    torch.testing.assert_close(out.cpu(), expected, rtol=0, atol=1e-5)
    assert same_bits(again, expected)


@pytest.mark.parametrize(("caller", "backend"), [("imported", "inductor"), ("TransformerEncoder", "aot_eager")])
def test_no_stale_graph_is_served_either_way(caller, backend):
    """With Inductor, its cache on disk could serve one too."""
    _, run = CALLERS[caller]()
    compiled, x = torch.compile(run, backend=backend, fullgraph=True), uniform(2, 9, 128)

    def compile_then_observe():
        with torch.no_grad():
            compiled(x)
        return routed(lambda: compiled(x))

    expected, before = compile_then_observe()
    fa.activate()
    out, during = compile_then_observe()
    fa.deactivate()
    assert (before, during, compile_then_observe()[1]) == (False, True, False)
    torch.testing.assert_close(out, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("compiled", [False, True], ids=["eager", "compiled"])
def test_an_unmodified_model_trains_here(device, compiled):
    layer, x = nn.TransformerEncoderLayer(128, 2, 32, dropout=0.0, batch_first=True), uniform(2, 9, 128)
    weights = uniform(2, 9, 128)

    def gradients(run, device):
        loss = (run(x.to(device)) * weights.to(device)).sum()
        return [gradient.cpu() for gradient in torch.autograd.grad(loss, list(layer.parameters()))]

    expected = gradients(layer, "cpu")
    layer.to(device)
    with fa.activate(strict=True):
        run = torch.compile(layer, backend="aot_eager", fullgraph=True) if compiled else layer
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            torch.testing.assert_close(gradients(run, device), expected, rtol=0, atol=1e-4)
    assert "fm_attn::attention_backward" in {event.name for event in profile.events()}


def test_dropout_is_served_here():
    q = uniform(1, 2, 9, 64)
    torch.manual_seed(0)
    expected = fa.attention(q, q, q, dropout_p=0.5)
    torch.manual_seed(0)
    with fa.activate(strict=True):
        assert same_bits(F.scaled_dot_product_attention(q, q, q, dropout_p=0.5), expected)


def test_settings_are_restored_and_activations_nest():
    def settings():
        return torch.backends.mha.get_fastpath_enabled(), torch.compiler.config.cache_key_tag

    before, q = settings(), uniform(1, 2, 8).double()
    with fa.activate(strict=True):
        with fa.activate():
            F.scaled_dot_product_attention(q, q, q)
        with pytest.raises(NotImplementedError, match="strict"):
            F.scaled_dot_product_attention(q, q, q)
    assert settings() == before
    fa.deactivate()


def is_active():
    return routed(lambda: F.scaled_dot_product_attention(*[uniform(1, 2, 8)] * 3))[1]


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("was_active", [False, True])
def test_blocks_may_overlap(threads, was_active):
    """One thread stands for asyncio's tasks."""

    def enter():
        stack = contextlib.ExitStack()
        stack.enter_context(fa.activate())
        return stack

    if was_active:
        fa.activate()
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as other:
        other = other if threads == 2 else one
        first, second = one.submit(enter).result(), other.submit(enter).result()
        one.submit(first.close).result()
        assert is_active()
        other.submit(second.close).result()
    assert is_active() == was_active == (not torch.backends.mha.get_fastpath_enabled())


def test_a_block_undoes_the_switches_inside_it():
    with fa.activate():
        with fa.activate():
            fa.deactivate()
            assert not is_active()
        assert is_active()
        fa.activate(strict=True)
    assert not is_active()


def test_an_activation_can_be_entered_twice_and_plain_ones_do_not_pile_up():
    activation = fa.activate()
    with activation:
        with activation:
            pass
        assert is_active()
    assert not is_active()
    first = weakref.ref(fa.activate())
    fa.activate(), fa.activate()
    assert first() is None


def test_math_that_is_put_first_runs_on_nvidia(cuda):
    q = uniform(1, 2, 3, 8).to(cuda)
    with fa.activate(), sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        assert not routed(lambda: F.scaled_dot_product_attention(q, q, q))[1]


def test_every_thread_keeps_its_graphs_apart_on_disk():
    def tag():
        return torch.compiler.config.cache_key_tag

    with ThreadPoolExecutor(1) as pool:
        before = pool.submit(tag).result()
        with fa.activate():
            assert pool.submit(tag).result() == tag() != before
        assert pool.submit(tag).result() == before


def test_a_block_that_changes_nothing_keeps_the_compiled_graphs():
    graphs = []
    compiled = torch.compile(lambda x: x + 1, backend=lambda graph, _: graphs.append(graph) or graph)
    fa.activate()
    for _ in range(2):
        with fa.activate():
            compiled(uniform(2))
    assert len(graphs) == 1


@pytest.mark.parametrize("chosen", [[SDPBackend.MATH], [SDPBackend.MATH, SDPBackend.EFFICIENT_ATTENTION]])
def test_a_gradient_penalty_gets_the_math_that_it_chose(chosen):
    q = uniform(1, 2, 3, 8).requires_grad_()

    def penalty():
        with sdpa_kernel(chosen):
            (gradient,) = torch.autograd.grad(F.scaled_dot_product_attention(q, q, q).sum(), q, create_graph=True)
        return torch.autograd.grad(gradient.square().sum(), q)[0]

    expected = penalty()
    with fa.activate():
        assert same_bits(penalty(), expected)
        with sdpa_kernel([*chosen, SDPBackend.FLASH_ATTENTION]):
            assert is_active()


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("strict", [False, True])
def test_vmap_runs_here_if_strict(strict):
    q = uniform(3, 1, 2, 3, 8)
    expected = F.scaled_dot_product_attention(q, q, q)
    with fa.activate(strict=strict):
        out, was_ours = routed(lambda: torch.vmap(F.scaled_dot_product_attention)(q, q, q))
    assert was_ours == strict
    torch.testing.assert_close(out, expected)


def test_a_causal_bias_runs_here_if_strict(device):
    q, k = (uniform(1, 2, tokens, 64, dtype=torch.float16).to(device) for tokens in (3, 7))
    with fa.activate(strict=True):
        out, was_ours = routed(lambda: F.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 7)))
    assert was_ours
    torch.testing.assert_close(out, fa.attention(q, k, k, causal=True))


def jagged(q):
    return torch.nested.nested_tensor([q[0].transpose(0, 1)] * 2, layout=torch.jagged).transpose(1, 2)


def nested(q):
    return torch.nested.nested_tensor([q[0], q[0, :, :2]])


@torch.enable_grad()
def gradient_of_self_attention(q):
    x = q.clone().requires_grad_()
    return torch.autograd.grad(F.scaled_dot_product_attention(x, q, q).sum(), x)[0]


UNSUPPORTED = {
    "torch.float64": lambda q: F.scaled_dot_product_attention(*[q.double()] * 3),
    "head size": lambda q: F.scaled_dot_product_attention(*[q.repeat(1, 1, 1, 80)] * 3),
    "transform": lambda q: torch.func.jvp(F.scaled_dot_product_attention, *[(q[0], q[0], q[0, ..., :4])] * 2)[1],
    "meta": lambda q: torch.zeros(F.scaled_dot_product_attention(*[q.to("meta")] * 3).shape),
    "nested": lambda q: F.scaled_dot_product_attention(*[nested(q)] * 3).unbind()[1],
    "is nested": lambda q: F.scaled_dot_product_attention(*[jagged(q)] * 3).unbind()[1],
    "gradient at a head size above 256": lambda q: gradient_of_self_attention(q.repeat(1, 1, 1, 33)),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("reason", UNSUPPORTED)
def test_an_unsupported_call_goes_to_stock_or_raises_if_strict(reason):
    q = uniform(1, 2, 3, 8)

    def call():
        torch.manual_seed(0)
        return UNSUPPORTED[reason](q)

    expected = call()
    with fa.activate():
        out, was_ours = routed(call)
    assert torch.equal(out, expected) and not was_ours
    with fa.activate(strict=True), pytest.raises(NotImplementedError, match=reason):
        call()


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 1, 3), (2, 0, 1, 3)], ids=["BHTD", "BTHD", "TBHD"])
@pytest.mark.parametrize(
    "kind", ["plain", *map(long_if_simulated, ("narrow values", "shared keys", "mask", "3-D mask", "math", "float32"))]
)
def test_the_result_has_stocks_strides(device, order, kind):
    dtype = torch.float32 if kind == "float32" else torch.float16
    q = uniform(2, 3, 5, 64, dtype=dtype).permute(order).contiguous().to(device)
    q, k = q.permute([order.index(dim) for dim in range(4)]), uniform(2, 3, 8, 64, dtype=dtype).to(device)
    k = k[:1] if kind == "shared keys" else k
    mask = {"3-D mask": uniform(3, 5, 8), "mask": uniform(5, 8)}[kind].to(device, dtype) if "mask" in kind else None
    arguments = q, k, k[..., :32] if kind == "narrow values" else k, mask
    with sdpa_kernel(SDPBackend.MATH) if kind == "math" else contextlib.nullcontext():
        expected = F.scaled_dot_product_attention(*arguments)
        with fa.activate(strict=True):
            out = F.scaled_dot_product_attention(*arguments)
    # Stock's result on a Mac is contiguous. The simulator has only the CPU's kernels for it.
    expected = expected.contiguous() if device == "mps" and SIMULATED else expected
    torch.testing.assert_close(out, expected, check_stride=True, rtol=0, atol=2e-3 if dtype == torch.float16 else 1e-5)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_an_encoder_that_would_nest_its_input_agrees_at_the_real_positions():
    model = nn.TransformerEncoder(nn.TransformerEncoderLayer(128, 2, 32, batch_first=True), 1).eval()
    x, padding = uniform(2, 9, 128), torch.arange(9) >= torch.tensor([[9], [6]])
    expected, _ = routed(lambda: model(x, src_key_padding_mask=padding))
    with fa.activate():
        out, was_ours = routed(lambda: model(x, src_key_padding_mask=padding))
    assert was_ours
    torch.testing.assert_close(out[~padding], expected[~padding])


def test_export_takes_an_unbounded_length():
    class Attend(nn.Module):
        def forward(self, x):
            return F.scaled_dot_product_attention(x, x, x, is_causal=True)

    with fa.activate():
        program = torch.export.export(Attend(), (uniform(2, 2, 5, 64),), dynamic_shapes=[{2: torch.export.Dim("t")}])
        decomposed = program.run_decompositions().module()
    x = uniform(2, 2, 9, 64)
    out, was_ours = routed(lambda: decomposed(x))
    assert was_ours
    torch.testing.assert_close(out, Attend()(x))


def test_a_call_that_does_not_add_up_still_raises():
    with fa.activate(), pytest.raises(RuntimeError, match="head size"):
        F.scaled_dot_product_attention(uniform(1, 2, 8), uniform(1, 2, 7), uniform(1, 2, 8))


def test_causal_bias_autocast_and_inference_mode():
    q, k = uniform(1, 2, 3, 64), uniform(1, 2, 7, 64)
    with fa.activate(strict=True), torch.inference_mode(), torch.autocast("cpu", torch.bfloat16):
        out = F.scaled_dot_product_attention(q, k, k, causal_lower_right(3, 7))
    assert same_bits(out, fa.attention(q.bfloat16(), k.bfloat16(), k.bfloat16(), causal=True))


@pytest.mark.parametrize("by_variable", [False, True])
def test_the_log_shows_each_distinct_decision_once(monkeypatch, capsys, by_variable):
    monkeypatch.setenv("FM_ATTN_LOG", str(int(by_variable)))
    with fa.activate(log=None if by_variable else True):
        for q in (uniform(1, 2, 8), uniform(1, 3, 8), uniform(1, 3, 8).double()):
            F.scaled_dot_product_attention(q, q, q, is_causal=True)
    assert capsys.readouterr().err.splitlines() == [
        "torch_fm_attn: cpu, torch.float32, head size 8, causal -> torch_fm_attn",
        "torch_fm_attn: cpu, torch.float64, head size 8, causal -> stock SDPA, as the dtype is torch.float64",
    ]


@pytest.mark.parametrize(
    ("chip", "macos", "version", "expected"),
    [
        ("Apple M5 Pro", "26.2", "2.16.0", True),
        ("Apple M10", "27.0.1", "3.0.0", True),
        ("Apple M4 Max", "26.2", "2.16.0", False),
        ("Apple M5", "26.1", "2.16.0", False),
        ("Apple M5", "26.2", "2.14.0", True),
        ("Apple M5", "26.2", "2.13.0", False),
        ("Apple Paravirtual device", "26.2", "2.16.0", False),
    ],
)
def test_where_stock_reaches_the_matrix_units(chip, macos, version, expected):
    assert _fallback.uses_matrix_units(chip, macos, version) == expected


@pytest.mark.mps
@pytest.mark.skipif(not SIMULATED, reason="needs the simulator: use tests/simulate")
def test_an_m5_leaves_only_16_bit_prefill_to_stock(monkeypatch):
    monkeypatch.setattr(_fallback, "_stock_has_matrix_units", lambda: True)
    q, mask = uniform(1, 1, 9, 64, dtype=torch.float16).to("mps"), torch.ones(9, 9, dtype=torch.bool).to("mps")

    def is_ours(*arguments, strict=False):
        with fa.activate(strict=strict):
            return routed(lambda: F.scaled_dot_product_attention(*arguments))[1]

    assert not is_ours(q, q, q) and not is_ours(q, q, q, mask)
    assert is_ours(q, q, q, strict=True) and is_ours(q[:, :, :1], q, q)
    assert is_ours(*[q.float()] * 3) and is_ours(q, q, q, None, 0.5)
    assert _fallback.why_slower(q.clone().requires_grad_(), q, q, None, 0.0) is None


@pytest.mark.parametrize(("shape", "dropout_p"), [((2, 9, 64), 0.0), ((1, 2, 9, 64), 0.5)])
def test_training_takes_a_mask_from_inference_mode_and_a_write_to_the_result(shape, dropout_p):
    """Stock serves these with its math back end, which saves neither."""
    with torch.inference_mode():
        mask = torch.ones(9, 9, dtype=torch.bool).tril()
    q, gradients = uniform(*shape).requires_grad_(), []
    with fa.activate(strict=True):
        for double in (torch.Tensor.mul_, torch.mul):
            torch.manual_seed(0)
            out = F.scaled_dot_product_attention(q, q, q, mask, dropout_p)
            gradients += torch.autograd.grad(double(out, 2).sum(), q)
    assert same_bits(*gradients)
