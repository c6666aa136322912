"""The check on first use, against miscompiles that the simulator plants."""

import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from draws import check_draw
from support import assert_accurate, long_case, make_inputs, on_device, same_bits, uniform
from support.gradients import check_gradients
from support.processes import in_fresh_process

import torch_fm_attn as fa
from torch_fm_attn._extension import first_use
from torch_fm_attn._extension.tuning import tuned

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("plants faults through the simulator: use tests/simulate", allow_module_level=True)

import simulator
from simulator import planting

pytestmark = pytest.mark.mps

ROWS_4_TO_7 = "if (place.first_row % 8 >= 4) {0}.runs[0][0][0] += 0.5f;"

# A statement of each kernel, and what goes wrong after it. None is a fault that the simulator itself would report.
MISCOMPILES = {
    "prefill": ("apply_rules(scores, work, first, place);", ROWS_4_TO_7.format("scores")),
    "decode": ("multiply_add(output, weights, values);", "rescale(output, lane == 5 ? 1.25f : 1.0f);"),
    "reduce": ("state.sum += weight * sums[nth];", "if (nth == 7) state.sum += weight;"),
    "kv_append": ("if (to.slot < 0) return;", "if (token == 5 && lane == 31) return;"),
    "mask_blocks": ("bits_of_any_lane(bits.mixed)};", "bits.mixed &= 0x3fffffffu;"),
    "backward_rows": (
        "record.inverse_sum = is_empty ? 0.0f : precise::exp(-row_log_sum[index]);",
        "if (row == 6) record.inverse_sum *= 1.25f;",
    ),
    "backward_dq": ("ScoreTile biased = scores;", ROWS_4_TO_7.format("biased")),
    "backward_dkv": ("ScoreTile biased = scores;", ROWS_4_TO_7.format("biased")),
}

# What fast math would do, and faults on paths that a kernel chooses at run time. Each is in decode.
SUBTLE_MISCOMPILES = {
    "an empty row": ("#define FM_NO_MAX (-MAXFLOAT)", "\n#undef FM_NO_MAX\n#define FM_NO_MAX (-INFINITY)"),
    "a huge score": ("const float old_max = max_score;", "score = min(score, 0.0f);"),
    "an unused slot": ("Chunk chunk = Chunk(0u);", "if (!present) chunk = Chunk(0x7e007e00u);"),
    "a length on the host": (
        "const device int* entries, int batch) {",
        "if (source.offset > 0) return source.offset - 1;",
    ),
    "a compile error": ("int first = work.first_step();", "undeclared = 1;"),
}


FLEX_MISCOMPILES = {"a captured tensor": ("const T counted = index < 0 ? index + T(size) : index;", "stride = 0;")}


def start(folder, miscompiled=None, fault=None):
    """Turns the check on as an import does, with no pass remembered but those in `folder`."""
    os.environ["FM_ATTN_CACHE"], kept = str(folder), os.environ.get("FM_ATTN_CACHE", "")
    os.environ.pop("FM_ATTN_CHECK_KERNELS")
    first_use.follow_environment()
    os.environ["FM_ATTN_CACHE"] = kept  # the simulator's compiled kernels are there too
    if miscompiled:
        statement, mistake = (MISCOMPILES | SUBTLE_MISCOMPILES | FLEX_MISCOMPILES)[fault or miscompiled]
        planting.filter_kernel_sources(
            lambda source: (
                planting.replace_once(source, statement, f"{statement} {mistake}")
                if f"#define FM_KERNEL {miscompiled}\n" in source
                else source
            )
        )


def outcome_of(workload):
    """What it raised, or else the warnings of two calls."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            workload(), workload()
        except NotImplementedError as error:
            return str(error)
    return [str(warning.message) for warning in caught if "torch_fm_attn" in str(warning.message)]


def run(folder, miscompiled, workload, fault=None):
    start(folder, miscompiled, fault)
    return outcome_of(workload)


def inputs_for(tokens, keys=40):
    return make_inputs((9, 3, 64), tokens, keys, dtype=torch.float16, peaked=True)


def attend(tokens, keys=40, splits=1, call=fa.attention, **options):
    inputs = inputs_for(tokens, keys)
    with tuned(splits=splits):
        out = call(*(given.to("mps") for given in inputs), **{name: given.to("mps") for name, given in options.items()})
    assert_accurate(out, *inputs, **options)


def prompt():
    attend(20)


def decode_step():
    attend(1)


def split_decode():
    attend(1, splits=3)


def masked_decode():
    attend(1, 300, mask=uniform(300) > 0)


def training():
    with tuned(splits=1):
        check_gradients("mps", *inputs_for(20))


def cache_prompt():
    cache, inputs = fa.KVCache(2, 3, 64, 40, dtype=torch.float16, device="mps"), inputs_for(20, 20)
    cache.keys.zero_()
    try:
        out = cache(*(given.to("mps") for given in inputs))
    except NotImplementedError:
        assert (cache.num_tokens, cache.length.item(), cache.keys.any()) == (0, 0, False)
        raise
    assert cache.length.item() == 20
    assert_accurate(out, *inputs, causal=True)


def compiled_prompt():
    attend(20, call=torch.compile(fa.attention, backend="aot_eager", fullgraph=True))


def explained_prompt():
    prompt()
    with tuned(splits=1):
        assert fa.explain(*(given.to("mps") for given in inputs_for(20))).launches[0].kernel == "decode"


@pytest.mark.parametrize("workload", [explained_prompt, cache_prompt, compiled_prompt, long_case(training)])
def test_faulty_tiles_step_down_with_one_warning(tmp_path, workload):
    (warning,) = in_fresh_process(run, tmp_path, "prefill", workload)
    assert "slower decode kernel" in warning and "prefill<half" in warning and "Please report" in warning


@pytest.mark.parametrize(
    ("kernel", "workload"),
    [
        ("decode", decode_step),
        ("reduce", split_decode),
        ("kv_append", cache_prompt),
        ("mask_blocks", masked_decode),
        ("backward_dkv", training),
        *(long_case(f"backward_{part}", training) for part in ("rows", "dq")),
    ],
)
def test_a_kernel_with_no_simpler_one_is_refused_in_every_process(tmp_path, kernel, workload):
    for _ in range(2):
        message = in_fresh_process(run, tmp_path, kernel, workload)
        assert "no working kernel" in message and f"{kernel}<" in message and "Please report" in message
        assert "wrong in the trial" in message  # and the planted fault did not merely fail to compile


@pytest.mark.parametrize(
    "fault", ["a huge score", *map(long_case, sorted(SUBTLE_MISCOMPILES.keys() - {"a huge score"}))]
)
def test_a_subtle_fault_is_caught(tmp_path, fault):
    assert "no working kernel" in in_fresh_process(run, tmp_path, "decode", decode_step, fault)


def flex_step():
    inputs = [given.to("mps") for given in inputs_for(1)]
    fa.flex_attention(*inputs, lambda score, b, h, q_idx, kv_idx: score + kv_idx.log().floor(), enable_gqa=True)


@pytest.mark.long
def test_a_sample_program_stands_in_for_a_user_s(tmp_path):
    assert "no working kernel" in in_fresh_process(run, tmp_path, "decode", flex_step, "a captured tensor")
    assert in_fresh_process(run, tmp_path, None, flex_step) == []


def test_tiles_that_do_not_compile_step_down(tmp_path):
    (warning,) = in_fresh_process(run, tmp_path, "prefill", prompt, "a compile error")
    assert "slower decode kernel" in warning and "undeclared" in warning


def masked_decode_from_large_pages():
    q, pool, mask = inputs_for(1)[0], uniform(2, 3, 2048, 64, dtype=torch.float16), uniform(4096) > 0
    options = {"block_table": torch.tensor([[1, 0], [0, 1]], dtype=torch.int32), "mask": mask}
    out = fa.attention(*(given.to("mps") for given in (q, pool, pool)), kv_len=2100, **on_device(options, "mps"))
    dense = pool[options["block_table"]].transpose(1, 2).flatten(2, 3)
    assert_accurate(out, q, dense, dense, kv_len=2100, mask=mask)


@pytest.mark.long
def test_a_sample_may_be_longer_than_a_large_page(tmp_path):
    assert in_fresh_process(run, tmp_path, None, masked_decode_from_large_pages) == []


def test_every_kernel_has_a_planted_miscompile():
    """The probe's is the other lane layout, in test_defences.py."""
    assert {*MISCOMPILES, "probe"} == {path.stem for path in planting.EXTENSION.glob("kernels/*/*.metal")}


def through_stock_sdpa(strict=False):
    with fa.activate(strict=strict):
        attend(1, call=lambda *inputs: F.scaled_dot_product_attention(*inputs, enable_gqa=True))


def activated(folder):
    start(folder, "decode")
    with fa.activate():
        return outcome_of(through_stock_sdpa), outcome_of(lambda: through_stock_sdpa(strict=True))


def test_activate_gives_the_call_to_stock_unless_it_is_strict(tmp_path):
    (warning,), refusal = in_fresh_process(activated, tmp_path)
    assert "leaves such calls to stock" in warning and "no working kernel" in refusal


def costs(folder, macos="15"):
    """The pipelines, dispatches and waits of a first call and a second."""
    os.environ["FM_ATTN_SIMULATED_MACOS"] = macos
    start(folder)
    inputs, found = [given.to("mps") for given in inputs_for(1)], []
    states = torch.get_rng_state(), torch.mps.get_rng_state()
    for _ in range(2):
        before = simulator.counters()
        with tuned(splits=3):
            fa.attention(*inputs)
        after = simulator.counters()
        names = "pipelines", "dispatches", "synchronizations"
        found.append(tuple(getattr(after, name) - getattr(before, name) for name in names))
    assert all(map(torch.equal, states, (torch.get_rng_state(), torch.mps.get_rng_state())))
    return found


def test_a_pass_is_remembered_until_macos_changes(tmp_path):
    first, second = in_fresh_process(costs, tmp_path)
    assert first[0] == 2 and first[1] > 2 and first[2] > 0 and second == (0, 2, 0)
    assert in_fresh_process(costs, tmp_path) == [(2, 2, 0), second]
    assert in_fresh_process(costs, tmp_path, "14") == [first, second]


def test_a_cache_that_cannot_be_written_only_repeats_the_check(tmp_path):
    (tmp_path / "file").touch()
    assert in_fresh_process(costs, tmp_path / "file") == in_fresh_process(costs, tmp_path)


def first_call_in_four_threads(folder):
    start(folder)
    inputs = inputs_for(20)
    on_gpu = [given.to("mps") for given in inputs]
    with tuned(splits=1), ThreadPoolExecutor(4) as pool:
        outs = list(pool.map(lambda _: fa.attention(*on_gpu), range(4)))
    assert_accurate(outs[0], *inputs)
    assert all(same_bits(out, outs[0]) for out in outs) and all(map(same_bits, on_gpu, inputs))
    return simulator.counters().dispatches


def test_threads_share_one_trial(tmp_path):
    assert in_fresh_process(first_call_in_four_threads, tmp_path) == 1 + 2 + 4  # the probe, the trial, the calls


def unchecked_prompt(folder):
    start(folder, "prefill")
    os.environ["FM_ATTN_CHECK_KERNELS"] = "0"
    first_use.follow_environment()
    prompt()


def test_the_switch_turns_it_off(tmp_path):
    with pytest.raises(AssertionError):
        in_fresh_process(unchecked_prompt, tmp_path)


@pytest.mark.long
def test_an_import_refuses_another_value_of_the_switch():
    command, environment = [sys.executable, "-c", "import torch_fm_attn"], os.environ | {"FM_ATTN_CHECK_KERNELS": "off"}
    assert "must be 0, 1 or unset" in subprocess.run(command, env=environment, capture_output=True, text=True).stderr


def draws_with_the_check(folder, seeds):
    start(folder)
    return outcome_of(lambda: [check_draw(seed, "mps", small=True, gradients=seed % 4 == 3) for seed in seeds])


@pytest.mark.parametrize("seeds", [range(3), pytest.param(range(3, 80), marks=pytest.mark.long)])
def test_sound_kernels_pass(tmp_path, seeds):
    assert in_fresh_process(draws_with_the_check, tmp_path, seeds) == []
    assert any(path.is_file() for path in tmp_path.rglob("*"))
