"""`flash_attn_with_kvcache`. The cases are built with the heads first, and handed over with the tokens first."""

import math

import pytest
import torch
from support import assert_accurate, backend_for, guarded, make_inputs, on_device, same_bits, uniform
from support.paging import angle_tables, assert_rounded_from, erase, ints, paged, rotated
from torch._inductor import config
from torch.utils._python_dispatch import TorchDispatchMode

from torch_fm_attn.flash_attn import flash_attn_with_kvcache

HEADS = (4, 2, 64)
ROWS = {"dense": [0, 1], "spare rows": [0, 1], "cache_batch_idx": [2, 0]}


class Case:
    """Two rows that hold `used` tokens, and get `new` more. Every other slot holds NaN."""

    def __init__(self, device, storage, used=(30, 7), new=3, queries=3, dtype=torch.float32):
        self.device, self.used, self.ends = device, ints(used), [count + new for count in used]
        self.q, self.k, self.v = make_inputs(HEADS, queries, 37, dtype=dtype, peaked=True)
        self.positions = self.used[:, None].long() + torch.arange(new)
        if storage == "block_table":
            *self.filled, self.table = paged(self.k, self.v, self.ends, 16)
        else:
            self.filled = list(torch.full((2, 2 if storage == "dense" else 3, 2, 37, 64), math.nan, dtype=dtype))
            self.table = ints(ROWS[storage])[:, None]
            for cache, rows in zip(self.filled, (self.k, self.v), strict=True):
                for row, end in enumerate(self.ends):
                    cache[ROWS[storage][row], :, :end] = rows[row, :, :end]
        k_cache, v_cache = erase(self.filled, self.table, used, self.ends)
        rows = {"q": self.q, "k_cache": k_cache, "v_cache": v_cache}
        rows |= {"k": self.new(self.k), "v": self.new(self.v)} if new else {}
        self.arguments = {name: guarded(given.transpose(1, 2), device) for name, given in rows.items()}
        tables = {"block_table": self.table, "cache_batch_idx": self.table[:, 0]}
        self.arguments |= on_device(
            {"cache_seqlens": self.used} | ({storage: tables[storage]} if storage in tables else {}), device
        )

    def new(self, rows):
        return rows.take_along_dim(self.positions[:, None, :, None], dim=2)

    def run(self, function=flash_attn_with_kvcache, **changes):
        return function(**self.arguments | on_device(changes, self.device))

    def caches(self):
        return [self.arguments[name].cpu().transpose(1, 2).clone() for name in ("k_cache", "v_cache")]

    def check(self, out, lse=None, **options):
        assert out.is_contiguous()
        assert_accurate(out.transpose(1, 2), self.q, self.k, self.v, lse, kv_len=ints(self.ends), **options)
        assert all(map(same_bits, self.caches(), self.filled))


STORAGES = [*ROWS, "block_table"]


@pytest.mark.parametrize("storage", STORAGES)
def test_it_appends_in_place_and_attends(any_path, storage):
    case = Case(any_path, storage, dtype=torch.float16)
    case.check(*case.run(causal=True, return_softmax_lse=True), causal=True)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize(("new", "queries"), [(0, 2), (1, 4), (4, 1)])
def test_every_option_with_any_number_of_new_tokens(device, storage, new, queries):
    case = Case(device, storage, new=new, queries=queries)
    shared = {"window_size": (20, 1), "softcap": 6.0, "alibi_slopes": torch.rand(2, 4)}
    results = case.run(softmax_scale=0.2, cache_leftpad=ints([3, 2]), num_splits=2, return_softmax_lse=True, **shared)
    case.check(*results, scale=0.2, kv_start=ints([3, 2]), **shared)


@pytest.mark.parametrize("storage", STORAGES)
def test_cache_seqlens_may_be_an_int(device, storage):
    case = Case(device, storage, used=(15, 15))
    case.check(case.run(cache_seqlens=15))


@pytest.mark.parametrize("storage", STORAGES)
def test_without_cache_seqlens_every_slot_counts(device, storage):
    case = Case(device, storage, used=(32, 32) if storage == "block_table" else (37, 37), new=0)
    case.check(case.run(cache_seqlens=None, **{"block_table": case.table[:, :2]} if storage == "block_table" else {}))


def test_a_query_that_sees_no_key_gives_zeros_and_an_lse_of_plus_infinity(device):
    out, lse = Case(device, "dense", used=(0, 2), new=0).run(causal=True, return_softmax_lse=True)
    empty = torch.tensor([[True, True, True], [True, False, False]])
    assert torch.equal((out.cpu() == 0).all(3).all(2), empty)
    assert torch.equal(lse.cpu() == math.inf, empty[:, None].expand(2, 4, 3))


@pytest.mark.parametrize("storage", ["cache_batch_idx", "block_table"])
@pytest.mark.parametrize(
    ("options", "advances", "interleaved"),
    [
        ({"causal": True}, True, None),
        ({"window_size": (-1, 1)}, True, False),
        ({}, False, False),
        ({"window_size": (-2, -1)}, False, True),
    ],
)
def test_rotary_positions_count_the_padding_and_advance_only_if_causal_or_local(
    device, storage, options, advances, interleaved
):
    case, (cos, sin) = Case(device, storage), angle_tables(33, 16)
    style = {} if interleaved is None else {"rotary_interleaved": interleaved}
    given = case.arguments["q"].clone(), case.arguments["k"].clone()
    out = case.run(rotary_cos=cos, rotary_sin=sin, cache_leftpad=ints([4, 1]), **style, **options)
    assert all(map(same_bits, given, (case.arguments["q"], case.arguments["k"])))

    keys, page_size = case.caches()[0], case.filled[0].shape[2]
    slots = case.table.gather(1, case.positions // page_size), slice(None), case.positions % page_size
    written = keys[slots].transpose(1, 2)
    assert_rounded_from(written, rotated(case.new(case.k), cos, sin, case.positions, interleaved is not False))
    case.filled[0][slots] = keys[slots]
    case.k.scatter_(2, case.positions[:, None, :, None].expand_as(written), written)
    positions = case.positions if advances else case.positions[:, :1].expand(2, 3)
    case.q = rotated(case.q, cos, sin, positions, interleaved is not False).float()
    case.check(out, kv_start=ints([4, 1]), **options)


ANGLES = dict(zip(["rotary_cos", "rotary_sin"], angle_tables(40, 8), strict=True))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"v": None}, ValueError, "only one of k and v"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens must say where"),
        ({"cache_seqlens": 35}, ValueError, "cache_seqlens, after the append, is 38, but it must be at most 37"),
        ({"cache_seqlens": -1}, ValueError, "cache_seqlens.* is -1"),
        ({"cache_seqlens": ints([1, 2, 3])}, ValueError, r"cache_seqlens.* has shape \[3\]"),
        ({"cache_seqlens": torch.ones(2)}, TypeError, "cache_seqlens has dtype torch.float32"),
        ({"cache_leftpad": ints([1, 2, 3])}, ValueError, r"cache_leftpad has shape \[3\]"),
        ({"cache_batch_idx": ints([0])}, ValueError, r"cache_batch_idx has shape \[1\]"),
        ({"cache_batch_idx": torch.arange(2)}, TypeError, "cache_batch_idx has dtype torch.int64"),
        ({"cache_batch_idx": ints([0, 1]), "block_table": ints([[0], [1]])}, ValueError, "only one may be"),
        ({"q": torch.zeros(2, 3, 3, 64)}, ValueError, "q has 3 heads"),
        ({"k": torch.zeros(2, 3, 2, 64).half()}, TypeError, "k_cache has dtype torch.float32"),
        ({"alibi_slopes": torch.zeros(3)}, ValueError, "alibi_slopes has shape"),
        ({"num_splits": 129}, ValueError, "num_splits is 129"),
        ({"return_softmax_lse": "yes"}, TypeError, "return_softmax_lse is 'yes'"),
        ({"rotary_cos": ANGLES["rotary_cos"]}, TypeError, "rotary_sin is a NoneType"),
        (ANGLES | {"k": None, "v": None}, ValueError, "so k and v must be too"),
        ({name: table[:9] for name, table in ANGLES.items()} | {"cache_seqlens": 7}, ValueError, "cache_seqlens is 7"),
    ],
)
def test_a_refused_call_writes_nothing(device, changes, error, message):
    case = Case(device, "dense")
    before = case.caches()
    with pytest.raises(error, match=message):
        case.run(**changes)
    assert all(map(same_bits, case.caches(), before))


@pytest.mark.parametrize(
    ("name", "bad"),
    [
        ("cache_seqlens", 35),
        ("cache_seqlens", -1),
        ("cache_seqlens", 2**31 - 1),
        ("cache_batch_idx", 3),
        ("cache_leftpad", -1),
    ],
)
def test_a_bad_value_in_a_tensor_raises_or_spoils_only_its_row(device, name, bad):
    case = Case(device, "cache_batch_idx")
    before = case.caches()
    changes = {name: ints([bad, 7 if name == "cache_seqlens" else 0])}
    if device == "cpu":
        with pytest.raises(ValueError, match=f"^{name}"):
            case.run(**changes)
        assert all(map(same_bits, case.caches(), before))
        return
    case.arguments["k_cache"][2], case.arguments["v_cache"][2] = 0, 0  # NaN must come from the guard
    out = case.run(**changes).cpu().transpose(1, 2)
    assert out[0].isnan().all()
    assert_accurate(out[1:], case.q[1:], case.k[1:], case.v[1:], kv_len=10)
    assert all(same_bits(cache[:2], filled[:2]) for cache, filled in zip(case.caches(), case.filled, strict=True))


@pytest.mark.parametrize("name", ["q", "k", "v_cache"])
def test_the_forward_runs_and_a_backward_raises(device, name):
    case = Case(device, "dense")
    case.arguments[name] = case.arguments[name].detach().requires_grad_()
    out = case.run()
    case.check(out)
    with pytest.raises(NotImplementedError, match="for inference only"):
        out.sum().backward()


class Ops(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append((op, args))
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("storage", STORAGES)
def test_it_reads_nothing_back_and_only_views_the_caches(gpu, storage):
    case, options = Case(gpu, storage), on_device(ANGLES | {"cache_leftpad": ints([1, 0])}, gpu)
    with Ops() as ran:
        case.run(**options, num_splits=5)
    others = [(op, arguments) for op, arguments in ran.calls if op.namespace == "aten" and not op.is_view]
    assert {op.overloadpacket.__name__ for op, _ in others} == {"add", "ge", "where"}
    assert all(arguments[0].shape == (2,) for _, arguments in others)
    assert (ran.calls[-2][0], ran.calls[-2][1][-1]) == (torch.ops.fm_attn.attention.default, 5)


@pytest.mark.parametrize("storage", ["spare rows", "cache_batch_idx", "block_table"])
def test_one_compiled_graph_serves_every_length_and_never_copies_the_caches(device, storage):
    torch.compiler.reset()
    compiled = torch.compile(flash_attn_with_kvcache, backend=backend_for(device), fullgraph=True)
    options = ANGLES | {"causal": True, "return_softmax_lse": True}
    for used in ((30, 7), (2, 15)):
        state, case = torch.get_rng_state(), Case(device, storage, used)
        torch.set_rng_state(state)
        twin = Case(device, storage, used)
        case.arguments |= {name: case.arguments[name].clone() for name in ("k_cache", "v_cache")}
        with torch._dynamo.config.patch(error_on_recompile=True), torch.profiler.profile(record_shapes=True) as profile:
            results = case.run(compiled, **options)
        assert all(map(same_bits, (*results, *case.caches()), (*twin.run(**options), *twin.caches())))
    if backend_for(device) == "inductor":  # aot_eager makes every mutation a copy
        copies = [event for event in profile.events() if "copy" in event.name or "clone" in event.name]
        assert not [event for event in copies if math.prod(event.input_shapes[0]) >= 2 * 2 * 37 * 64]


def test_a_call_refused_while_tracing_writes_nothing():
    torch.compiler.reset()
    case = Case("cpu", "dense")
    before = case.caches()
    with pytest.raises(Exception, match="alibi_slopes has shape"):
        case.run(torch.compile(flash_attn_with_kvcache, backend="aot_eager", fullgraph=True), alibi_slopes=uniform(3))
    assert all(map(same_bits, case.caches(), before))


@config.patch(fx_graph_cache=False)
def test_compiled_with_both_caches_in_one_tensor_and_a_changing_int():
    def step(q, kv_cache, k, v, used):
        return flash_attn_with_kvcache(q, kv_cache[:, :, 0], kv_cache[:, :, 1], k, v, cache_seqlens=used, causal=True)

    torch.compiler.reset()
    compiled, kv_cache = torch.compile(step, fullgraph=True, dynamic=True), torch.full((2, 9, 2, 2, 64), math.nan)
    q, k, v = (rows.transpose(1, 2) for rows in make_inputs(HEADS, 6, 6, peaked=True))
    outs = [compiled(q[:, at : at + 2], kv_cache, k[:, at : at + 2], v[:, at : at + 2], at) for at in (0, 2, 4)]
    assert_accurate(*(rows.transpose(1, 2) for rows in (torch.cat(outs, 1), q, k, v)), causal=True)
    assert same_bits(kv_cache[:, :6], torch.stack([k, v], dim=2))
