"""Tuned profiles: saving, loading, and what a bad file does."""

import dataclasses
import json
import subprocess
import sys
import warnings

import pytest
import torch
import torch.nn.functional as F
from support import ROOT, check_attention, make_inputs
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_fm_attn as fa
from torch_fm_attn._extension import profile as _profile
from torch_fm_attn._extension.profile import Profile, StockWin
from torch_fm_attn._sdpa import fallback as _fallback

# Users have such files. This one must load in every release.
FORMAT_1 = """{
 "format": 1, "hardware": "%s", "decode_rows": [2, 8, 8],
 "rules": [{"kernel": "prefill", "element_bytes": 2, "head_size": 64, "rows": 2147483647, "only_quantised": false,
            "heads_from": 0, "heads_below": 2147483647, "simdgroup_rows": 16, "simdgroups": 1, "keys": 16, "buffers": 2,
            "registers": 128, "min_split_keys": 128, "threadgroups_per_core": 3.2}],
 "stock_wins": [{"dtype": "float16", "head_size": 64, "trains": false, "from_tokens": 20}]
}"""
FORMAT_2 = """{
 "format": 2, "hardware": "%s", "decode_rows": [4, 16, 4],
 "rules": [{"kernel": "prefill", "element_bytes": 2, "head_size": 64, "rows": 2147483647, "only_quantised": false,
            "heads_from": 0, "heads_below": 2147483647, "most_keys": 2048, "uses_wgmma": true, "uses_tensors": false,
            "min_rows": 65, "min_keys": 65, "value_size": 64, "min_head_size": 0, "max_rows_per_core": 128,
            "simdgroup_rows": 16, "simdgroups": 8, "keys": 32, "buffers": 2, "registers": 168, "min_split_keys": 256,
            "threadgroups_per_core": 1}],
 "stock_wins": [{"dtype": "float16", "head_size": 64, "trains": false, "from_tokens": 20}]
}"""


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("FM_ATTN_PROFILES", str(tmp_path))
    yield
    for device in _profile.DEVICES:
        _profile.use(device, None)


@pytest.fixture(params=[pytest.param(name, marks=getattr(pytest.mark, name)) for name in ("mps", "cuda")])
def own_gpu(request):
    """With its own profile, which is what a saved one replaces."""
    if not torch.get_device_module(request.param).is_available():
        pytest.skip(f"no {request.param} device")
    if request.param == "mps" and not torch.ops.fm_attn_internal.why_no_tensors(torch.device("mps")):
        pytest.skip("on an M5, these files' rules stay behind those for tensor products")
    return request.param


def first_launch(device):
    return fa.explain(*(rows.to(device) for rows in make_inputs((3, 1, 64), 1, 40, dtype=torch.float16))).launches[0]


def load(device, text, encoding="utf-8"):
    _profile.path_for(device).write_text(text, encoding=encoding)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        _profile.load_saved()
        launches = [first_launch(device) for _ in range(2 * (device != "cpu"))]
    return launches, [str(warning.message) for warning in caught]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_format_1_file_decides_the_plan(own_gpu, encoding):
    (launch, _), messages = load(own_gpu, (FORMAT_1 % _profile.identity(own_gpu)).replace("\n", "\r\n"), encoding)
    assert (launch.kernel, launch.tile_rows, launch.tile_keys, messages) == ("prefill", 16, 16, [])
    check_attention(own_gpu, *make_inputs((3, 1, 64), 1, 40, dtype=torch.float16, peaked=True))


@pytest.mark.parametrize(("most_keys", "applies"), [(39, False), (40, True)])
def test_a_rule_may_be_for_short_caches_only(own_gpu, most_keys, applies):
    text = FORMAT_1.replace('"heads_from"', f'"most_keys": {most_keys}, "heads_from"')
    (launch, _), messages = load(own_gpu, text % _profile.identity(own_gpu))
    assert ((launch.tile_rows, launch.tile_keys) == (16, 16), messages) == (applies, [])


def test_the_defaults_survive_saving_and_loading(own_gpu):
    profile = dataclasses.replace(_profile.built_in(own_gpu), stock_wins=(StockWin("float32", 64, True, None),))
    path = _profile.save(own_gpu, profile)
    assert _profile.parse(path.read_bytes()) == profile
    before = first_launch(own_gpu)
    assert load(own_gpu, path.read_text()) == ([before, before], [])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"format": 1', '"format": 3', "its format is 3"),
        ('"keys": 16', '"keys": 16, "uses_wgmma": true', "out of range in simdgroups"),
        ('"format": 1,', "", "it has no 'format'"),
        ("20}]\n}", "", "Expecting value"),
        ('"keys": 16', '"keys": 12', "out of range in keys"),
        ('"keys": 16', '"keys": "many"', "keys is 'many'"),
        ('"keys": 16,', "", "keys"),
        ('"keys": 16', '"keys": 16, "head_slices": 2', "out of range in head_slices"),
        ("3.2", "NaN", "its split target"),
        ('"prefill"', '"refill"', "no kernel 'refill'"),
        ('64, "rows": 2147483647', '576, "rows": 9', "its threadgroup memory"),
        ("[2, 8, 8]", "[2]", "decode_rows has 1 entries"),
        ("[2, 8, 8]", '"999"', "cannot be interpreted as an integer"),
    ],
)
def test_a_bad_file_gives_one_warning_and_the_defaults(own_gpu, old, new, cause):
    before = first_launch(own_gpu)
    text = FORMAT_1.replace(old, new) % _profile.identity(own_gpu)
    text = text.replace('"simdgroups": 1', '"simdgroups": 8') if "memory" in cause else text
    launches, (message,) = load(own_gpu, text)
    assert launches == [before, before]
    assert cause in message
    assert str(_profile.path_for(own_gpu)) in message
    assert _profile.in_use(torch.device(own_gpu)) is None


def test_a_rule_must_fit_the_widest_slab_of_values(own_gpu):
    """Values of the rule's own head size are cut into narrower column splits than those of 256 columns."""
    head_size, simdgroups = {"mps": (272, 2), "cuda": (576, 4)}[own_gpu]
    text = FORMAT_1.replace('64, "rows"', f'{head_size}, "rows"').replace('groups": 1', f'groups": {simdgroups}')
    _, (message,) = load(own_gpu, text % _profile.identity(own_gpu))
    assert "its threadgroup memory" in message


@pytest.mark.mps
@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no mps device")
def test_a_mac_refuses_a_rule_that_prefetches():
    _, (message,) = load("mps", FORMAT_1.replace('"buffers": 2', '"buffers": 4') % _profile.identity("mps"))
    assert "out of range in buffers" in message


def test_another_gpus_file_gives_one_warning_and_the_defaults(own_gpu, capfd):
    """The extension prints it, at the first call."""
    before = first_launch(own_gpu)
    launches, messages = load(own_gpu, FORMAT_1 % "Apple M1, 8 cores")
    assert launches == [before, before]
    assert "".join([*messages, capfd.readouterr().err]).count("it was made for Apple M1, 8 cores") == 1
    assert _profile.in_use(torch.device(own_gpu)) is None


@pytest.fixture(params=[pytest.param("mps", marks=pytest.mark.mps)])
def goes_to_stock(request, monkeypatch):
    """Asks about a call, as on a Mac with the given chip and release of PyTorch."""
    if not torch.backends.mps.is_available():
        pytest.skip("no mps device")

    def ask(chip, release, tokens=20, keys=20, dims=(64, 64), mask=None, trains=None, batches=(1, 1), causal=False):
        monkeypatch.setattr(torch, "__version__", release)
        has_units = _fallback.uses_matrix_units(f"Apple {chip}", "26.2", release)
        monkeypatch.setattr(_fallback, "_stock_has_matrix_units", lambda: has_units)
        shapes = {"q": (batches[0], 1, tokens, dims[0]), "k": (batches[1], 1, keys, dims[0])}
        shapes |= {"v": (batches[1], 1, keys, dims[1]), "mask": (1, keys)}
        dtypes = dict.fromkeys("qkv", torch.float16) | {"mask": mask}
        tensors = [
            dtype and torch.empty(shapes[name], dtype=dtype, device="mps", requires_grad=name == trains)
            for name, dtype in dtypes.items()
        ]
        return _fallback.why_slower(*tensors, 0.0, causal) is not None

    return ask


@pytest.mark.parametrize(
    ("call", "first_release"),
    [
        ({}, 14),
        ({"tokens": 9}, 14),
        ({"tokens": 8}, None),
        ({"mask": torch.bool}, 14),
        ({"mask": torch.float16}, 14),
        ({"mask": torch.float32}, 16),
        ({"causal": True}, 14),
        ({"causal": True, "mask": torch.bool}, None),
        ({"dims": (96, 96)}, 14),
        ({"dims": (256, 256)}, 14),
        ({"dims": (40, 40)}, 16),
        ({"dims": (512, 512)}, 16),
        ({"dims": (192, 128)}, 16),
        ({"dims": (192, 192)}, None),
        ({"dims": (64, 129)}, None),
        ({"trains": "k"}, None),
        ({"mask": torch.float16, "trains": "mask"}, None),
        ({"batches": (2, 1)}, None),
    ],
    ids=str,
)
def test_an_m5_hands_over_what_stock_runs_on_its_matrix_units(goes_to_stock, call, first_release):
    releases = [minor for minor in range(11, 18) if goes_to_stock("M5", f"2.{minor}.0", **call)]
    assert releases == list(range(first_release or 18, 18))
    assert not goes_to_stock("M4 Max", "2.16.0", **call)


@pytest.mark.parametrize(
    ("chip", "release", "call", "expected"),
    [
        ("M1", "2.12.0", {}, True),
        ("M1", "2.12.0", {"tokens": 2048, "keys": 2049}, False),
        ("M1", "2.13.0", {"tokens": 8192, "keys": 8192}, True),
        ("M1", "2.16.0", {"tokens": 19}, False),
        ("M1", "2.16.0", {"dims": (40, 40)}, False),
        ("M1", "2.16.0", {"mask": torch.bool}, False),
        ("M5", "2.14.0", {"tokens": 8192, "keys": 8192, "mask": torch.bool}, True),
        ("M5", "2.14.0", {"dims": (40, 40)}, False),
        ("M5", "2.16.0", {"dims": (36, 36)}, True),
        ("M5", "2.16.0", {"dims": (512, 512)}, True),
        ("M5", "2.16.0", {"tokens": 19}, False),
        ("M5", "2.16.0", {"tokens": 19, "mask": torch.bool}, False),
    ],
    ids=str,
)
def test_a_tuned_mac_hands_over_what_stock_won_unless_it_would_hold_the_scores(
    goes_to_stock, chip, release, call, expected
):
    load("mps", FORMAT_1 % _profile.identity("mps"))
    assert goes_to_stock(chip, release, **call) == expected


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ('"float16"', '"fp16"', "dtype is 'fp16', but it must be one of float32, float16, bfloat16"),
        ('"float16"', '"float64"', "dtype is 'float64'"),
        ('64, "trains"', '0, "trains"', "head_size is 0"),
        ('"from_tokens": 20', '"from_tokens": -1', "from_tokens is -1"),
    ],
)
def test_a_measurement_that_makes_no_sense_gives_one_warning(old, new, cause):
    _, (message,) = load("cpu", FORMAT_1.replace(old, new) % _profile.identity("cpu"))
    assert cause in message


@pytest.mark.parametrize("text", ["", "[]", "null", "\x00", FORMAT_1 % "another CPU"], ids=range(5))
def test_a_bad_file_for_the_cpu_gives_one_warning(text):
    assert len(load("cpu", text)[1]) == 1
    assert _profile.in_use(torch.device("cpu")) is None


def test_a_failed_save_keeps_the_old_file(monkeypatch):
    path = _profile.save("cpu", Profile("the old one"))

    def write_a_part(draft, text):
        draft.write_bytes(text[:9].encode())
        raise OSError("the disk is full")

    monkeypatch.setattr(type(path), "write_text", write_a_part)
    with pytest.raises(OSError, match="full"):
        _profile.save("cpu", Profile("the new one"))
    assert json.loads(path.read_bytes())["hardware"] == "the old one"
    assert list(path.parent.iterdir()) == [path]


def test_a_later_process_leaves_to_stock_what_the_profile_says():
    _profile.path_for("cpu").write_text(FORMAT_1 % _profile.identity("cpu"))
    script = """if True:
        import torch, torch_fm_attn as fa
        fa.activate(log=True)
        for tokens, dtype in (20, torch.float16), (19, torch.float16), (20, torch.float32):
            torch.nn.functional.scaled_dot_product_attention(*[torch.ones(1, 1, tokens, 32, dtype=dtype)] * 3)
    """
    log = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=True).stderr
    decisions = [line.partition(" -> ")[2] for line in log.splitlines() if " -> " in line]
    assert decisions == ["stock SDPA, as the device's profile says that it is faster", *["torch_fm_attn"] * 2]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU")
def test_long_float32_training_stays_here_on_nvidia():
    """With grouped heads, stock would hold every score."""

    def goes_to_stock(tokens):
        q, k = (torch.empty(1, heads, tokens, 256, device="cuda", requires_grad=True) for heads in (2, 1))
        return _fallback.why_slower(q, k, k, None, 0.0) is not None

    assert [goes_to_stock(tokens) for tokens in (127, 128, 4096, 4097)] == [False, True, True, False]


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU")
def test_long_plain_prefill_goes_to_stock_on_nvidia_unless_it_has_wgmma(monkeypatch):
    q = torch.randn(1, 2, 512, 64, dtype=torch.float16, device="cuda")
    monkeypatch.setattr(_fallback, "_has_wgmma", lambda device: True)
    assert not _fallback.why_slower(q, q, q, None, 0.0)
    monkeypatch.setattr(_fallback, "_has_wgmma", lambda device: False)
    assert _fallback.why_slower(q, q, q, None, 0.0)
    assert not _fallback.why_slower(q[:, :, :1], q, q, None, 0.0)
    assert not _fallback.why_slower(q, q, q, q[..., :1] > 0, 0.0)
    expected = F.scaled_dot_product_attention(q, q, q)
    with fa.activate():
        assert torch.equal(F.scaled_dot_product_attention(q, q, q), expected)


@pytest.mark.parametrize(
    ("dtype", "dim", "causal", "trains", "to_stock"),
    [
        (torch.float16, 64, False, False, False),
        (torch.bfloat16, 128, True, True, False),
        (torch.bfloat16, 128, False, True, True),
        (torch.bfloat16, 64, True, True, True),
        (torch.float16, 128, True, True, True),
    ],
)
def test_hopper_leaves_only_some_training_to_stock(monkeypatch, dtype, dim, causal, trains, to_stock):
    monkeypatch.setattr(_fallback, "_has_wgmma", lambda device: True)
    with FakeTensorMode():
        q = torch.empty(1, 2, 512, dim, dtype=dtype, device="cuda", requires_grad=trains)
    assert bool(_fallback.why_slower(q, q, q, None, 0.0, causal)) == to_stock


def test_a_format_2_file_loads_without_starting_the_gpu():
    profile = _profile.parse((FORMAT_2 % "NVIDIA H200, 132 cores").encode())
    _profile.use("cuda", profile)
    assert profile.knows_wgmma


@pytest.mark.cuda
@pytest.mark.skipif(not torch.cuda.is_available() or torch.cuda.get_device_capability() != (9, 0), reason="no Hopper")
def test_only_a_file_that_was_measured_with_wgmma_decides_its_calls():
    q = torch.empty(1, 1, 300, 64, dtype=torch.float16, device="cuda")
    load("cuda", FORMAT_1 % _profile.identity("cuda"))
    long, short = (fa.explain(q, keys, keys).launches[0] for keys in (q, q[:, :, :40]))
    assert (long.lowering, short.lowering, short.tile_keys) == ("wgmma", "mma.sync", 16)
    assert not _fallback.why_slower(q, q, q, None, 0.0)
    load("cuda", FORMAT_2 % _profile.identity("cuda"))
    long = fa.explain(q, q, q).launches[0]
    assert (long.lowering, long.tile_rows, long.tile_keys) == ("wgmma", 128, 32)
    assert _fallback.why_slower(q, q, q, None, 0.0)
