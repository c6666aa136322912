"""Attention through a block table, alone and after `append_kv`."""

import pytest
import torch
from support import (
    assert_accurate,
    attend,
    backend_for,
    guarded,
    make_inputs,
    on_device,
    same_bits,
    uniform,
)
from support.packing import assert_accurate_packed, starts_of
from support.paging import erase, ints, paged, tokens_outside

import torch_fm_attn as fa

HEADS = (4, 2, 64)


def check_paged(device, q, k, v, lengths, page_size=16, place=guarded, **options):
    *pools, table = paged(k, v, lengths, page_size)
    given = on_device(options | {"block_table": table, "kv_len": ints(lengths)}, device, guard=True)
    out, lse = fa.attention(guarded(q, device), *(place(pool, device) for pool in pools), return_lse=True, **given)
    if "mask" in options:
        options["mask"] = options["mask"][..., : k.shape[2]]
    assert_accurate(out, q, k, v, lse, kv_len=ints(lengths), **options)


@pytest.mark.parametrize(("page_size", "tokens"), [(16, 1), (16, 19), (48, 3), (256, 3)])
def test_each_row_has_its_own_length(any_path, page_size, tokens):
    lengths = [page_size + 37, 0, page_size, 1, page_size + 1]
    inputs = make_inputs(HEADS, tokens, lengths[0], batch=5, peaked=True)
    check_paged(any_path, *inputs, lengths, page_size, causal=tokens > 1)


@pytest.mark.parametrize(("dtype", "dim"), [(torch.float16, 64), (torch.bfloat16, 59)])
def test_pools_in_flash_attns_layout(any_path, dtype, dim):
    inputs = make_inputs((4, 2, dim), 3, 70, dtype=dtype, peaked=True)
    check_paged(any_path, *inputs, [33, 70], place=tokens_outside, causal=True)


def test_halves_of_one_pool_and_a_strided_table_are_read_in_place(any_path):
    q, k, v = make_inputs(HEADS, 3, 40, peaked=True)
    *pools, table = paged(k, v, [40, 17], 16)
    halves = guarded(torch.stack(pools, dim=3), any_path).unbind(3)
    options = {"block_table": table.T.contiguous().to(any_path).T, "kv_len": ints([40, 17], any_path)}
    assert fa.explain(q.to(any_path), *halves, **options).copies == ()
    assert_accurate(fa.attention(q.to(any_path), *halves, **options), q, k, v, kv_len=ints([40, 17]))


OPTIONS = {
    "kv_start": lambda: {"kv_start": ints([37, 16]), "causal": True},
    "window": lambda: {"window_size": (20, 1), "sinks": uniform(4), "alibi_slopes": torch.rand(2, 4), "softcap": 5.0},
    "bool mask": lambda: {"mask": (torch.rand(2, 1, 5, 96) < 0.7) & (torch.arange(96) // 32 != 1)},
    "float mask": lambda: {"mask": 3 * uniform(4, 5, 96)},
}


@pytest.mark.parametrize("options", OPTIONS)
def test_the_options_count_positions_and_not_slots(any_path, options):
    check_paged(any_path, *make_inputs(HEADS, 5, 75, peaked=True), [75, 50], **OPTIONS[options]())


def test_rows_share_the_pages_of_a_prefix(any_path):
    q, k, v = make_inputs(HEADS, 3, 50, batch=3, peaked=True)
    k[1:, :, :32], v[1:, :, :32] = k[0, :, :32], v[0, :, :32]
    *pools, table = paged(k, v, [50, 32, 41], 16)
    pools = erase(pools, table, [0, 0, 0], [0, 32, 32])
    table[1:, :2] = table[0, :2]
    options = {"kv_len": ints([50, 32, 41]), "causal": True}
    assert_accurate(attend(any_path, q, *pools, block_table=table, **options), q, k, v, **options)


def test_pages_before_kv_start_may_be_given_back(any_path):
    q, k, v = make_inputs(HEADS, 3, 50, peaked=True)
    *pools, table = paged(k, v, [50, 50], 16)
    table[0, :2] = -1
    options = {"kv_start": ints([32, 0]), "kv_len": 50}
    assert_accurate(attend(any_path, q, *pools, block_table=table, **options), q, k, v, **options)


def test_a_table_of_one_column_takes_any_page_size(any_path):
    q, k, v = make_inputs(HEADS, 3, 21, batch=3, peaked=True)
    out = attend(any_path, q, k, v, block_table=ints([[2], [0], [2]]), kv_len=ints([21, 5, 20]))
    assert_accurate(out, q, k[[2, 0, 2]], v[[2, 0, 2]], kv_len=ints([21, 5, 20]))


@pytest.mark.parametrize("page_size", [16, 48, 256])
def test_packed_queries_on_pages(any_path, page_size):
    queries, keys = [1, 19, 0, 3, 2], [page_size + 20, 19, 5, page_size, 0]
    _, k, v = make_inputs(HEADS, 0, keys[0], batch=5)
    q = 24 * uniform(sum(queries) + 2, 4, 64)
    *pools, table = paged(k, v, keys, page_size)
    options = {"causal": True, "alibi_slopes": torch.rand(5, 4) / 8, "window_size": (page_size + 9, -1)}
    results = fa.varlen_attention(
        *(guarded(q, any_path), *(tokens_outside(pool, any_path) for pool in pools)),
        *(starts_of(queries).to(any_path), None, max(queries), max(keys)),
        **on_device(options | {"block_table": table, "kv_len": ints(keys), "return_lse": True}, any_path),
    )
    packed = (torch.cat([row[:, :count].transpose(0, 1) for row, count in zip(x, keys, strict=True)]) for x in (k, v))
    assert_accurate_packed(*results, q, *packed, queries, keys, **options)


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(("page", "length"), [(-1, 40), (12, 40), (0, 65), (0, -1)])
def test_a_bad_page_or_length_raises_or_spoils_only_its_row(any_path, packed, page, length):
    q, k, v = make_inputs(HEADS, 3, 40, batch=3, peaked=True)
    *pools, table = paged(k, v, [40] * 3, 16)
    table[1, 1] = page
    pools = [guarded(pool.nan_to_num(), any_path) for pool in pools]  # NaN must come from the guard
    options = on_device({"block_table": table, "kv_len": ints([40, length, 40])}, any_path)

    def run():
        if not packed:
            return fa.attention(q.to(any_path), *pools, **options)
        rows, starts = q.transpose(1, 2).flatten(0, 1).to(any_path), ints([0, 3, 6, 9], any_path)
        return fa.varlen_attention(rows, *pools, starts, None, 3, 64, **options).view(3, 3, 4, 64).transpose(1, 2)

    if any_path == "cpu":
        with pytest.raises(ValueError, match=rf"block_table\[1, 1\] is {page}," if page else f"kv_len is {length},"):
            run()
        return
    out = run().cpu()
    assert out[1].isnan().all()
    assert_accurate(out[::2], q[::2], k[::2], v[::2])


BAD_FOR_BOTH = [
    ({"block_table": torch.zeros(2, 2, dtype=torch.int64)}, TypeError, "block_table has dtype torch.int64"),
    ({"block_table": ints([0, 1])}, ValueError, r"block_table has shape \[2\]"),
    ({"block_table": ints([[0, 1]])}, ValueError, r"it must be \[2, pages per row\]"),
    ({"block_table": [[0], [1]]}, TypeError, "block_table is a list"),
    ({"page_size": 24}, ValueError, "pages of 24 tokens, but that must be a multiple of 16"),
]


def pools_and_options(device, changes):
    options = on_device({"block_table": ints([[0, 1], [2, 3]])} | changes, device)
    return torch.zeros(2, 4, 2, options.pop("page_size", 16), 64).to(device), options


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [*BAD_FOR_BOTH, ({"kv_len": None}, ValueError, "kv_len must be too"), ({"kv_len": 33}, ValueError, "at most 32")],
)
def test_bad_arguments_of_attention(device, changes, error, message):
    pools, options = pools_and_options(device, {"kv_len": 5} | changes)
    with pytest.raises(error, match=message):
        fa.attention(uniform(2, 4, 1, 64).to(device), *pools, **options)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        *BAD_FOR_BOTH,
        ({"position": 30}, ValueError, "position is 30, but it must be at most 29"),
        ({"position": 1.0}, TypeError, "position is 1.0"),
        ({"position": ints([0, 0, 0])}, ValueError, r"position has shape \[3\]"),
        ({"block_table": None, "position": ints([0, 0])}, ValueError, "k has batch size 2"),
        ({"rotary_cos": torch.ones(9, 4)}, ValueError, "they go together"),
        (dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(9, 33)), ValueError, "from 1 to 32 pairs"),
        (dict.fromkeys(["rotary_cos", "rotary_sin"], torch.ones(7, 4)), ValueError, "every token's position"),
    ],
)
def test_bad_arguments_of_an_append_write_nothing(device, changes, error, message):
    pools, options = pools_and_options(device, {"position": 5} | changes)
    with pytest.raises(error, match=message):
        fa.append_kv(*pools, *uniform(2, 2, 2, 3, 64).to(device), **options)
    assert not pools.any()


def test_gradients_are_refused(device):
    pools, options = pools_and_options(device, {})
    q, k, v = (rows.to(device).requires_grad_() for rows in make_inputs(HEADS, 3, 3))
    with pytest.raises(NotImplementedError, match="append_kv is for inference only"):
        fa.append_kv(*pools, k, v, 0, **options)
    with torch.no_grad():
        fa.append_kv(*pools, k, v, 0, **options)
    packed = q[0].transpose(0, 1), *pools, ints([0, 1, 3], device), None, 2, 3
    for out in (fa.attention(q, *pools, kv_len=3, **options), fa.varlen_attention(*packed, kv_len=3, **options)):
        with pytest.raises(NotImplementedError, match=r"no gradients through .* a paged cache"):
            out.sum().backward()


def test_autocast_leaves_the_pools_as_they_are(device):
    q, k, v = make_inputs(HEADS, 3, 3, dtype=torch.float16)
    pools, options = pools_and_options(device, {})
    pools = pools.half()
    with torch.autocast(device, torch.bfloat16):
        fa.append_kv(*pools, k.float().to(device), v.float().to(device), 0, **options)
        assert_accurate(fa.attention(q.float().to(device), *pools, kv_len=3, **options), q, k, v)


class Step(torch.nn.Module):
    def forward(self, q, k, v, keys, values, lengths, table):
        fa.append_kv(keys, values, k, v, lengths, block_table=table)
        return fa.attention(q, keys, values, block_table=table, kv_len=lengths + k.shape[2], causal=True)


def check_steps(device, traced):
    """The second step has other lengths, and crosses into a new page."""
    q, k, v = make_inputs(HEADS, 3, 36, peaked=True)
    *full, table = paged(k, v, [36, 18], 16)
    pools, step = [pool.to(device) for pool in erase(full, table, [30, 12], [36, 18])], None
    for starts in (ints([30, 12]), ints([33, 15])):
        new = [torch.stack([rows[row, :, start : start + 3] for row, start in enumerate(starts)]) for rows in (k, v)]
        arguments = tuple(given.to(device) for given in (q, *new, *pools, starts, table))
        step = traced(arguments) if step is None else step
        assert_accurate(step(*arguments), q, k, v, causal=True, kv_len=starts + 3)
    assert all(map(same_bits, pools, full))


def test_a_compiled_step(device):
    torch.compiler.reset()
    with torch._dynamo.config.patch(error_on_recompile=True):
        check_steps(device, lambda _: torch.compile(Step(), backend=backend_for(device), fullgraph=True, dynamic=True))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_step(strict, tmp_path):
    def exported(arguments):
        torch.export.save(torch.export.export(Step(), arguments, strict=strict), tmp_path / "step.pt2")
        return torch.export.load(tmp_path / "step.pt2").module()

    check_steps("cpu", exported)


@pytest.mark.skipif(not torch.distributed.is_available(), reason="this PyTorch was built without torch.distributed")
def test_dtensors_split_the_table_by_batch_or_the_pools_by_heads():
    """As the second of two ranks. The group is a fake, so a result that needed the other rank would be wrong."""
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
    from torch.testing._internal.distributed.fake_pg import FakeStore

    q, k, v = make_inputs(HEADS, 3, 40, peaked=True)
    *pools, table = paged(k, v, [17, 40], 16)
    torch.distributed.init_process_group("fake", store=FakeStore(), rank=1, world_size=2)
    try:
        mesh = init_device_mesh("cpu", (2,))

        def spread(tensor, placement):
            return distribute_tensor(tensor, mesh, [placement], src_data_rank=None)

        for axis, of_pools, of_rows in ((0, Replicate(), Shard(0)), (1, Shard(1), Replicate())):
            given = spread(q, Shard(axis)), *(spread(pool, of_pools) for pool in pools)
            options = {"block_table": spread(table, of_rows), "kv_len": spread(ints([17, 40]), of_rows)}
            out = fa.attention(*given, **options)
            assert out.placements == (Shard(axis),)
            own = (rows.chunk(2, axis)[1] for rows in (q, k, v))
            assert_accurate(out.to_local(), *own, kv_len=options["kv_len"].to_local())
        with pytest.raises(NotImplementedError, match="cache_append"):
            fa.append_kv(*given[1:], spread(k, Shard(1)), spread(v, Shard(1)), 0, block_table=options["block_table"])
    finally:
        torch.distributed.destroy_process_group()
