"""Plans, made for meta tensors, so that every profile is checked with no GPU."""

import itertools

import pytest
import torch
from support import DTYPES

import torch_fm_attn as fa
from torch_fm_attn._extension.tuning import tuned
from torch_fm_attn._functional.explain import parse_plan


def explain_backward(*inputs, **options):
    return parse_plan(torch.ops.fm_attn_internal.explain_backward(*inputs, **options))


def plan(heads, tokens, keys, dtype=torch.float16, batch=1, value_dim=None, explain=fa.explain, **options):
    query_heads, kv_heads, dim = heads
    shapes = ((query_heads, tokens, dim), (kv_heads, keys, dim), (kv_heads, keys, value_dim or dim))
    return explain(*(torch.empty(batch, *shape, dtype=dtype, device="meta") for shape in shapes), **options)


@pytest.mark.parametrize(
    ("profile", "threadgroup_bytes"), [("apple", 32 * 1024), ("nvidia", 99 * 1024), ("hopper", 227 * 1024)]
)
def test_every_plan_is_within_the_gpus_limits(profile, threadgroup_bytes):
    sizes = [1, 33, 64, 65, 128, 129, 256, 257, 512, 513, 576]
    with tuned(profile, cores=10):
        for dtype, dim, value_dim, rows in itertools.product(DTYPES, sizes, sizes, [1, 2, 4, 8, 9, 17, 33, 65, 300]):
            for launch in plan((rows, 1, dim), 1, 5000, dtype, value_dim=value_dim).launches:
                assert launch.threads <= (512 if launch.lowering == "wgmma" else 256)
                assert launch.threadgroup_bytes <= threadgroup_bytes


@pytest.mark.parametrize(
    ("profile", "threadgroup_bytes"), [("apple", 32 * 1024), ("nvidia", 99 * 1024), ("hopper", 227 * 1024)]
)
def test_every_backward_is_within_the_gpus_limits(profile, threadgroup_bytes):
    sizes = [1, 33, 64, 65, 128, 129, 200, 256]
    with tuned(profile, cores=10):
        for dtype, dim, value_dim in itertools.product(DTYPES, sizes, sizes):
            for launch in plan((4, 1, dim), 99, 500, dtype, value_dim=value_dim, explain=explain_backward).launches:
                assert launch.threads <= (512 if launch.lowering == "wgmma" else 256)
                assert launch.threadgroup_bytes <= threadgroup_bytes


@pytest.mark.parametrize("heads", [(64, 8, 64), (32, 8, 128)])
def test_a_large_batch_has_its_own_tiling_on_nvidia(heads):
    with tuned("nvidia", cores=132, splits=1):
        one, few, many = (plan(heads, 1, 600, batch=batch).launches[0].variant for batch in (1, 7, 16))
    assert one == few != many


def test_a_cache_too_short_to_split_takes_longer_steps_on_nvidia():
    with tuned("nvidia", cores=132):
        short, longer = (plan((32, 8, 128), 1, keys) for keys in (128, 129))
    assert short.splits == 1 < longer.splits
    assert short.launches[0].tile_keys == 2 * longer.launches[0].tile_keys


@pytest.mark.parametrize(
    ("heads", "batch", "keys", "splits"),
    [
        ((32, 8, 128), 12, 1024, 1),  # most of one wave
        ((32, 8, 128), 17, 4096, 3),  # 4 or 5 would just overflow one
        ((32, 8, 128), 50, 4096, 1),  # past the split target, but all resident
        ((32, 8, 128), 67, 8192, 8),  # unsplit, the second wave would be of 8
        ((64, 8, 64), 67, 1024, 1),  # a core holds more of these
    ],
)
def test_splits_leave_no_thin_last_wave(heads, batch, keys, splits):
    """Each count was the fastest on an H100."""
    with tuned("nvidia", cores=132):
        assert plan(heads, 1, keys, batch=batch).splits == splits


def test_rows_with_lengths_of_their_own_take_two_waves():
    lengths = torch.empty(16, dtype=torch.int32, device="meta")
    with tuned("nvidia", cores=132):
        cases = (8192, lengths), (8192, lengths[0]), (1000, lengths)
        assert [plan((32, 8, 128), 1, keys, batch=16, kv_len=given).splits for keys, given in cases] == [6, 1, 1]


def test_apple_fills_every_wave_to_its_split_target():
    with tuned("apple", cores=10):
        assert plan((32, 8, 128), 1, 4096, batch=5).launches[0].grid == (8, 3, 5)


@pytest.mark.parametrize(("batch", "tokens", "keys"), [(0, 9, 300), (1, 0, 300), (1, 300, 0)])
def test_an_empty_backward_has_no_plan(batch, tokens, keys):
    with tuned("apple", cores=10), pytest.raises(ValueError, match="has no plan"):
        plan((4, 2, 64), tokens, keys, batch=batch, explain=explain_backward)


def test_few_keys_under_many_queries_still_fill_the_gpu_in_the_backward():
    with tuned("apple", cores=40):
        x, y, z = plan((8, 8, 64), 4096, 77, explain=explain_backward).launches[-1].grid
    assert x * y * z >= 80


def test_a_long_backward_is_cut_into_command_buffers():
    with tuned("apple", cores=8):
        _, dq, dkv = plan((32, 8, 128), 16384, 16384, explain=explain_backward).launches
    assert min(dq.command_buffers, dkv.command_buffers) > 16


@pytest.mark.parametrize(("cores", "keys", "splits"), [(10, 32, 1), (10, 128, 4), (10, 3840, 30), (40, 3840, 120)])
def test_apples_decode_aims_at_24_simdgroups_a_core(cores, keys, splits):
    with tuned("apple", cores=cores):
        launch = plan((8, 2, 256), 1, keys).launches[0]
    assert (launch.kernel, launch.grid, launch.threads) == ("decode", (2, splits, 1), 128)


@pytest.mark.parametrize(("dtype", "most_rows"), [(torch.float16, 4), (torch.float32, 8)])
@pytest.mark.parametrize("dim", [64, 128, 256, 512, 576])
def test_apple_takes_tiles_where_decode_would_wait_for_the_alus(dtype, most_rows, dim):
    with tuned("apple", cores=10):
        kernels = [plan((rows, 1, dim), 1, 4096, dtype).launches[0].kernel for rows in (most_rows, most_rows + 1)]
    assert kernels == ["decode", "prefill"]


@pytest.mark.parametrize("dtype", DTYPES)
def test_an_m1_core_holds_12_simdgroups_of_every_tiled_kernel(dtype):
    """It has 60 KiB of threadgroup memory, and registers for 12 SIMD-groups that use 128 each."""
    sizes = [1, 64, 65, 128, 129, 192, 256, 257, 512, 576]
    with tuned("apple", cores=8, decode_rows=0):
        for dim, value_dim, rows in itertools.product(sizes, sizes, [8, 16, 4096]):
            explains = (fa.explain, explain_backward) if max(dim, value_dim) <= 256 else (fa.explain,)
            plans = [plan((1, 1, dim), rows, 4096, dtype, value_dim=value_dim, explain=each) for each in explains]
            tiled = [launch for each in plans for launch in each.launches if launch.lowering]
            assert len(tiled) == 2 * len(explains) - 1
            for launch in tiled:
                simdgroups = launch.threads // 32
                assert min(60 * 1024 // launch.threadgroup_bytes, 12 // simdgroups) * simdgroups == 12, launch


@pytest.mark.parametrize("profile", ["apple", "m5"])
def test_a_backwards_partial_gradients_do_not_outgrow_the_length(profile):
    """Splits keep threadgroups short. A launch holds one of them, and so one float32 term of each gradient."""
    with tuned(profile, cores=8):
        usual, longest = (plan((32, 8, 128), size, size, explain=explain_backward) for size in (2**12, 2**22))
    for short, long in zip(usual.launches, longest.launches, strict=True):
        assert long.grid[1] == 2**10 * short.grid[1]
    assert longest.splits > 1


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "tokens"), [((16, 2, 256), 1), ((32, 1, 128), 1), ((32, 8, 128), 8), ((64, 8, 64), 4)]
)
@pytest.mark.parametrize("profile", ["apple", "m5"])
def test_apple_reads_keys_once_for_a_query_group(profile, heads, tokens, dtype):
    with tuned(profile, cores=10):
        chosen = plan(heads, tokens, 4096, dtype)
    assert chosen.launches[0].grid == (heads[1], chosen.splits, 1)


def test_a_full_gpu_is_not_split():
    with tuned("apple", cores=10):
        for chosen in (plan((32, 8, 128), 1, 4096, batch=15), plan((32, 8, 128), 4096, 4096, causal=True)):
            assert (chosen.splits, chosen.scratch_bytes, len(chosen.launches)) == (1, 0, 1)


def test_splits_follow_a_known_length_and_otherwise_the_capacity():
    with tuned("apple", cores=10):
        assert plan((8, 2, 256), 1, 3840, kv_len=64).splits == 2
        assert plan((8, 2, 256), 1, 3840, kv_start=3776).splits == 2
        assert plan((8, 2, 256), 1, 3840, kv_len=torch.empty(1, dtype=torch.int32, device="meta")).splits == 30


@pytest.mark.parametrize("profile", ["apple", "nvidia", "hopper"])
@pytest.mark.parametrize("heads", [(16, 2, 256), (32, 8, 128)])
def test_all_lengths_share_a_few_variants(profile, heads):
    with tuned(profile, cores=40):
        variants = {launch.variant for keys in range(1, 10001, 7) for launch in plan(heads, 1, keys).launches}
    assert len(variants) <= 4


def test_a_mask_is_labelled_at_two_bits_a_tile_and_only_once_for_what_it_broadcasts_over():
    def label_launch_and_bytes(*shape):
        chosen = plan((32, 8, 128), 4096, 4096, batch=2, mask=torch.empty(shape, dtype=torch.bool, device="meta"))
        return chosen.launches[0].kernel, chosen.launches[0].grid, chosen.scratch_bytes

    with tuned("apple", cores=10):  # tiles of 8 tokens by 16 keys
        assert label_launch_and_bytes(2, 32, 4096, 4096) == ("mask_blocks", (8, 512, 16), 16 * 512 * 256 // 4)
        assert label_launch_and_bytes(4096, 4096) == ("mask_blocks", (8, 512, 1), 512 * 256 // 4)
        assert label_launch_and_bytes(2, 1, 1, 4096) == ("mask_blocks", (8, 1, 2), 2 * 256 // 4)
        assert label_launch_and_bytes(4096, 1) == ("prefill", (8, 512, 2), 0)


def test_a_window_bounds_the_splits():
    with tuned("apple", cores=10):
        assert plan((8, 2, 256), 1, 4096, causal=True, window_size=(63, 0)).splits == 2


@pytest.mark.parametrize("profile", ["apple", "nvidia", "hopper"])
@pytest.mark.parametrize("tokens", [2, 3, 8, 9, 16, 33, 64])
def test_a_few_tokens_on_a_long_cache_fill_the_gpu(profile, tokens):
    with tuned(profile, cores=132):
        x, y, z = plan((32, 8, 128), tokens, 32768, causal=True).launches[0].grid
    assert x * y * z >= (128 if profile == "hopper" else 132)  # there a core holds one, and 136 would take two waves


def test_a_plan_prints():
    with tuned("apple", cores=10):
        assert str(plan((8, 2, 256), 1, 3840)).splitlines() == [
            "apple profile: splits 30, scratch 247680 bytes",
            "  decode: tile 4 rows x 8 keys, grid 2 x 30 x 1, 128 threads, 8320 bytes of threadgroup memory",
            "  reduce: grid 8 x 8 x 1, 256 threads, 1088 bytes of threadgroup memory",
            "  copied first: nothing",
        ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"profile": "amd"}, "not 'amd'"), ({"tiles": 2}, "'tiles'"), ({"splits": 0}, "'splits'")],
)
def test_bad_tuning_is_refused(arguments, message):
    with pytest.raises(ValueError, match=message), tuned(**arguments):
        pass


def test_a_tiling_beyond_the_memory_limit_is_refused():
    with tuned("apple", cores=10, keys=128), pytest.raises(RuntimeError, match="allows 32768"):
        plan((32, 8, 128), 64, 64)


def test_long_work_is_cut_into_command_buffers_of_half_a_second_on_apple_gpus():
    def command_buffers(profile, cores, *problem):
        with tuned(profile, cores=cores):
            return plan(*problem).launches[0].command_buffers

    long_prefill = ((32, 32, 128), 2048, 131072)  # 4.4 TFLOP, or 7 s at a quarter of an 8-core M1's peak
    assert command_buffers("apple", 8, *long_prefill) == 16
    assert command_buffers("apple", 80, *long_prefill) == 2
    assert command_buffers("nvidia", 132, *long_prefill) == 1
    assert command_buffers("apple", 8, (32, 8, 128), 1, 131072) == 1


def test_labelling_a_huge_mask_is_cut_too():
    mask = torch.empty(65536, 65536, dtype=torch.bool, device="meta")
    with tuned("apple", cores=8):
        assert plan((32, 8, 128), 65536, 65536, mask=mask).launches[0].command_buffers > 1


def test_no_threadgroup_outlasts_a_command_buffer():
    with tuned("apple", cores=8):
        assert plan((32, 8, 128), 512, 2**24).splits == 28
