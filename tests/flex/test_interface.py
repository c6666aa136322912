"""`flex_attention`'s arguments and refusals, and its place among PyTorch's other tools."""

import inspect
import io
import math

import pytest
import torch
from support import assert_accurate, backend_for, long_case, make_inputs, same_bits
from support.flex_functions import ALL, operands
from torch.autograd import forward_ad
from torch.nn.attention import flex_attention as stock
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import torch_fm_attn as fa
from torch_fm_attn._flex.attention import op_arguments
from torch_fm_attn._functional.explain import parse_plan

TOKENS, KEYS = 5, 40


def inputs_on(device, heads=(2, 2, 16)):
    return [rows.to(device) for rows in make_inputs(heads, TOKENS, KEYS, peaked=True)]


def biased(table, offset=2, factor=0.5):
    return lambda score, b, h, q_idx, kv_idx: score * factor + table[h, q_idx - kv_idx + offset]


def causal(b, h, q_idx, kv_idx):
    return kv_idx <= q_idx + KEYS - TOKENS


def test_the_signatures_are_stock_s():
    def parameters(function):
        return [(given.name, given.kind, given.default) for given in inspect.signature(function).parameters.values()]

    assert parameters(fa.flex_attention) == parameters(stock.flex_attention)
    assert parameters(fa.create_block_mask) == parameters(stock.create_block_mask)[:8]


def test_with_no_function_it_is_attention(device):
    inputs = inputs_on(device)
    assert same_bits(
        fa.flex_attention(*inputs, scale=0.3, kernel_options={"BLOCK_M": 16}), fa.attention(*inputs, scale=0.3)
    )


def test_the_statistics_are_natural_and_an_empty_row_gives_zeros():
    q, k, v = inputs_on("cpu")
    request = stock.AuxRequest(lse=True, max_scores=True)
    out, aux = fa.flex_attention(q, k, v, lambda s, b, h, i, j: s.where(i > 0, -math.inf), return_aux=request)
    scores = (q @ k.mT / 4).where(torch.arange(TOKENS)[:, None] > 0, -math.inf)
    torch.testing.assert_close(tuple(aux), (scores.logsumexp(-1), scores.amax(-1)))
    assert not out[:, :, 0].any()
    assert fa.flex_attention(q, k, v, return_aux=stock.AuxRequest())[1] == (None, None)


def test_keys_of_one_batch_row_serve_all():
    q, k, v = inputs_on("cpu")
    assert_accurate(fa.flex_attention(q, k[:1], v[:1]), q, k[[0, 0]], v[[0, 0]])


def test_new_numbers_and_tensors_take_the_same_kernels_and_are_never_stale(gpu):
    inputs, variants = inputs_on(gpu), set()
    for offset, factor, width in ((2, 0.5, 50), (0, 1.0, 41), (1, 3, 90)):
        table = torch.randn(2, width)
        score_mod = biased(table.to(gpu), offset, factor)
        assert_accurate(fa.flex_attention(*inputs, score_mod), *inputs, score_mod=biased(table, offset, factor))
        plan = parse_plan(torch.ops.fm_attn_internal.explain_flex(*op_arguments(*inputs, score_mod, None, None)))
        variants.add(tuple(launch.variant for launch in plan.launches))
    assert len(variants) == 1


def test_a_scalar_on_the_cpu_and_chained_indices_work(device):
    inputs, table = inputs_on(device), torch.randn(2, 50)
    on_device, offset, factor = table.to(device), torch.tensor(2), torch.tensor(0.5)
    out = fa.flex_attention(*inputs, lambda score, b, h, i, j: factor * score + on_device[h][offset + i - j])
    assert_accurate(out, *inputs, score_mod=biased(table))


@pytest.mark.long_if_simulated
@pytest.mark.parametrize("dynamic", [False, True])
def test_it_compiles_whole_with_gradients(device, dynamic):
    def run(q, k, v, table, offset):
        blocks = fa.create_block_mask(causal, None, None, TOKENS, KEYS, q.device, 16) if not dynamic else made
        out, aux = fa.flex_attention(q, k, v, biased(table, offset), blocks, return_aux=stock.AuxRequest(lse=True))
        return out * aux.lse[..., None]

    torch.compiler.reset()
    made = fa.create_block_mask(causal, None, None, TOKENS, KEYS, device, 16)
    compiled = torch.compile(
        run, fullgraph=True, dynamic=dynamic, backend=backend_for(device) if dynamic else "aot_eager"
    )
    for offset in (2, 7)[: 1 + dynamic]:
        leaves = [tensor.requires_grad_() for tensor in (*inputs_on(device), torch.randn(2, 50).to(device))]
        found, expected = (
            (out := f(*leaves, offset), *torch.autograd.grad(out.sum(), leaves)) for f in (compiled, run)
        )
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("names", [list(ALL)[::3], long_case(list(ALL)[1::3]), long_case(list(ALL)[2::3])])
def test_a_function_means_the_same_when_compiled(names):
    inputs = inputs_on("cpu")
    for name in names:
        torch.compiler.reset()

        def run(*rows, function=ALL[name]):
            return fa.flex_attention(*rows, lambda *given: function(*operands(*given)))

        torch.testing.assert_close(torch.compile(run, fullgraph=True, backend="eager")(*inputs), run(*inputs))


def test_symbolic_numbers_compare_and_divide_without_recompiling():
    def run(rows, window):
        tokens = rows.shape[2]
        last = tokens - 1
        blocks = fa.create_block_mask(
            lambda b, h, i, j: (window >= i - j) & (i >= j) | (j == last), 1, 1, tokens, tokens, "cpu"
        )
        return fa.flex_attention(
            rows, rows, rows, lambda s, b, h, i, j: s / tokens - (j != last) * abs(i - j) / tokens, blocks
        )

    torch.compiler.reset()
    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="aot_eager")
    for nth, (tokens, window) in enumerate([(40, 8), (24, 5), (33, 11)]):
        rows = torch.randn(1, 2, tokens, 16)
        with torch.compiler.set_stance("fail_on_recompile" if nth else "default"):
            torch.testing.assert_close(compiled(rows, window), run(rows, window))


def test_it_compiles_within_a_checkpoint():
    embedding, blocks = torch.nn.Embedding(50, 2), fa.create_block_mask(causal, None, None, TOKENS, KEYS, "cpu")

    def layer(q, k, v):
        return fa.flex_attention(q, k, v, lambda s, b, h, i, j: s + embedding(j - i + TOKENS)[h], blocks)

    leaves = [rows.requires_grad_() for rows in inputs_on("cpu")]
    compiled = torch.compile(
        lambda *rows: checkpoint(layer, *rows, use_reentrant=False), fullgraph=True, backend="aot_eager"
    )
    found, expected = (
        torch.autograd.grad(f(*leaves).square().sum(), [*leaves, embedding.weight]) for f in (compiled, layer)
    )
    assert expected[3].any() and all(map(same_bits, found, expected))


def test_a_tangent_of_a_captured_tensor_is_refused():
    with forward_ad.dual_level():
        for shape in ((), (2,)):
            dual = forward_ad.make_dual(torch.ones(shape), torch.ones(shape))
            with pytest.raises(NotImplementedError, match="a captured tensor has a tangent"):
                fa.flex_attention(*inputs_on("cpu"), lambda s, b, h, i, j, t=dual: s * (t[h] if t.dim() else t))


class Biased(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter(torch.randn(2, 50))

    def forward(self, q, k, v):
        return fa.flex_attention(q, k, v, biased(self.table))


def test_an_exported_program_loads_and_trains():
    module, inputs, file = Biased(), tuple(inputs_on("cpu")), io.BytesIO()
    torch.export.save(torch.export.export(module, inputs), file)
    loaded = torch.export.load(io.BytesIO(file.getvalue())).module()
    for model in (module, loaded):
        model(*inputs).square().sum().backward()
    assert same_bits(loaded.table.grad, module.table.grad)


def test_the_op_passes_opcheck():
    leaves = [tensor.requires_grad_() for tensor in (*inputs_on("cpu"), torch.randn(2, 50))]
    blocks = fa.create_block_mask(causal, None, None, TOKENS, KEYS, "cpu", 16)
    torch.library.opcheck(torch.ops.fm_attn.flex_attention, op_arguments(*leaves[:3], biased(leaves[3]), blocks, None))


def test_vmap_autocast_and_flop_counts():
    (q, k, v), tables = inputs_on("cpu"), torch.randn(3, 2, 50)
    each = [fa.flex_attention(q, k, v, biased(table)) for table in tables]
    assert same_bits(torch.vmap(lambda table: fa.flex_attention(q, k, v, biased(table)))(tables), torch.stack(each))
    with torch.autocast("cpu"), FlopCounterMode(display=False) as counter:
        assert fa.flex_attention(q, k, v, biased(tables[0])).dtype == torch.bfloat16
    assert counter.get_total_flops() == 4 * q.numel() * KEYS


def test_a_cuda_graph_sees_later_writes(cuda):
    inputs, table = inputs_on(cuda), torch.zeros(2, 50, device=cuda)
    blocks, graph = fa.create_block_mask(causal, None, None, TOKENS, KEYS, cuda, 16), torch.cuda.CUDAGraph()
    fa.flex_attention(*inputs, biased(table), blocks)
    with torch.cuda.graph(graph):
        out = fa.flex_attention(*inputs, biased(table), blocks)
    table.normal_()
    blocks.kv_num_blocks.fill_(1)
    graph.replay()
    assert same_bits(out, fa.flex_attention(*inputs, biased(table), blocks))


TABLE, LEARNED = torch.zeros(3, 3), torch.zeros(3, requires_grad=True)


def endless(score, *indices):
    while True:
        score = score.tanh()


@pytest.mark.parametrize(
    ("score_mod", "error", "message"),
    [
        (lambda s, b, h, i, j: torch.erf(s), NotImplementedError, "calls erf"),
        (lambda s, b, h, i, j: s.lgamma(), NotImplementedError, "calls lgamma"),
        (lambda s, b, h, i, j: s if i > j else -s, NotImplementedError, "Python's if"),
        (lambda s, b, h, i, j: s + math.log(i), NotImplementedError, "into a Python number"),
        (lambda s, b, h, i, j: s + [1, 2][h], NotImplementedError, "into a Python number"),
        (lambda s, b, h, i, j: s + TABLE, NotImplementedError, r"whole tensor of shape \[3, 3\]"),
        (lambda s, b, h, i, j: s + TABLE[h], NotImplementedError, "only 1 of its indices"),
        (lambda s, b, h, i, j: s + TABLE[:, h], NotImplementedError, "with a slice"),
        (lambda s, b, h, i, j: s + TABLE[h, s], NotImplementedError, "but an integer"),
        (lambda s, b, h, i, j: s + TABLE[b, h, i], IndexError, "is given 3 indices"),
        (lambda s, b, h, i, j: s + TABLE[:0][b, h], ValueError, "no index is in range"),
        (lambda s, b, h, i, j: s + TABLE.to("meta")[b, h], ValueError, "one device"),
        (lambda s, b, h, i, j: s + TABLE[None, None, None][b, b, b, b, b], ValueError, "the limit is 4"),
        (lambda s, b, h, i, j: s + LEARNED[s.long()], NotImplementedError, "index from the score"),
        (lambda s, b, h, i, j: s.type(torch.LongTensor), NotImplementedError, "no dtype or device"),
        (lambda s, b, h, i, j: torch.no_grad()(torch.sin)(s), NotImplementedError, "uses no_grad"),
        (lambda s, b, h, i, j: torch.as_tensor(i), NotImplementedError, "as_tensor"),
        (lambda s, b, h, i, j: sum(TABLE[h]), NotImplementedError, "unpacks a tensor"),
        (lambda s, b, h, i, j: i.add_(s), TypeError, "writes torch.float32 into torch.int32"),
        (lambda s, b, h, i, j: s & i, TypeError, "only integers"),
        (lambda s, b, h, i, j: s + i // 0, ZeroDivisionError, "by 0"),
        (lambda s, b, h, i, j: None, TypeError, "returns a NoneType"),
        (lambda s, b, h, i, j: sum(TABLE.clone()[b, h] for _ in range(9)), ValueError, "over 8 tensors"),
        (lambda s, b, h, i, j: sum(range(70), start=s), ValueError, "over 64 times"),
        (endless, ValueError, "over 256 operations"),
    ],
)
def test_a_function_that_cannot_run_is_refused(score_mod, error, message):
    with pytest.raises(error, match=message):
        fa.flex_attention(*inputs_on("cpu"), score_mod)


def test_bad_arguments_are_refused():
    inputs, blocks = inputs_on("cpu"), fa.create_block_mask(causal, 2, 3, TOKENS, KEYS, "cpu")
    with pytest.raises(ValueError, match="enable_gqa must be True"):
        fa.flex_attention(*inputs_on("cpu", (4, 2, 16)))
    with pytest.raises(ValueError, match="for 5 queries and 40 keys, but there are 4 and 40"):
        fa.flex_attention(inputs[0][:, :, :4], *inputs[1:], block_mask=blocks)
    with pytest.raises(ValueError, match=r"\[2, 3, 1, 1\] blocks, but they must broadcast to .*\[2, 2, 1, 1\]"):
        fa.flex_attention(*inputs, block_mask=blocks)
    with pytest.raises(TypeError, match="must be a BlockMask"):
        fa.flex_attention(*inputs, block_mask=torch.ones(TOKENS, KEYS, dtype=torch.bool))
    with pytest.raises(TypeError, match=r"returns torch\.int32, but it must return torch\.bool"):
        fa.create_block_mask(lambda b, h, i, j: i - j, None, None, TOKENS, KEYS, "cpu")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version 2;score", "only version 1"),
        ("version 1;key", "the score on its first line"),
        ("version 1;score;erf 0", "no such operation"),
        ("version 1;score;neg 1", "out of range"),
        ("version 1;score;neg 0)", "out of range"),
        ("version 1;score;key;add 0 1", "types differ"),
        ("version 1;score;key;tanh 1", "does not take that type"),
        ("version 1;score;key;score_mod 1", "type is wrong"),
        ("version 1;score;load 0 float32 0", "index is no integer"),
        ("version 1;score;load 0 float32", "reads 1 captured tensors"),
        ("version 1;score;real 0", "takes 0 and 1"),
        ("version 1;score;key;mask_mod 1", "blocks must be given"),
    ],
)
def test_the_op_checks_a_program_itself(text, message):
    with pytest.raises(ValueError, match=message):
        torch.ops.fm_attn.flex_attention(*inputs_on("cpu"), None, text, [], [], None, [0, 0])


def test_a_program_of_version_1_keeps_its_meaning():
    """Exported programs hold such texts."""
    text = (
        "version 1;score;batch;head;query;key;real 0;mul 0 5;sub 3 4;integer 0;add 7 8;load 0 float32 2 9;add 6 10;"
        "le 4 3;score_mod 11;mask_mod 12"
    )
    inputs, table, blocks = inputs_on("cpu"), torch.randn(2, 50), torch.tensor([[[[1.0, 0, -math.inf]]]])
    out = torch.ops.fm_attn.flex_attention(*inputs, None, text, [2], [0.5], blocks, [8, 16], table)[0]
    key = torch.arange(KEYS)
    assert_accurate(
        out, *inputs, score_mod=biased(table), mask=(key <= torch.arange(TOKENS)[:, None]) | (key // 16 == 1)
    )
