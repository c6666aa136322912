"""The cuda back end. Compiling needs only NVRTC, so that part runs with no GPU."""

import ctypes
import os
import re
import resource
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import ROOT, assert_accurate, long_case, make_inputs, same_bits

import torch_fm_attn as fa
from torch_fm_attn._extension.build import cache_directory
from torch_fm_attn._extension.tuning import tuned
from torch_fm_attn._functional.explain import parse_plan


def needs_a_gpu(test):
    return pytest.mark.cuda(pytest.mark.skipif(not torch.cuda.is_available(), reason="no NVIDIA GPU")(test))


@pytest.fixture(scope="module")
def compile_for_cuda():
    if sys.platform != "linux":
        pytest.skip("the cuda back end is built only on Linux")
    if torch.version.cuda is None:  # a CUDA build of PyTorch loads NVRTC itself
        for pattern in ("libnvrtc-builtins.so.*", "libnvrtc.so.*"):
            ctypes.CDLL(next(Path(sysconfig.get_path("purelib")).glob(f"nvidia/*/lib/{pattern}")))
    return torch.ops.fm_attn_internal.compile_for_cuda


def meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


def spilled_bytes(report):
    assert "warning" not in report and "serialized" not in report
    return int(re.search(r"(\d+) bytes spill stores", report)[1])


@pytest.mark.parametrize(
    ("profile", "architecture", "dtype", "heads", "tokens", "batch"),
    [
        ("nvidia", 90, torch.bfloat16, (32, 8, 128), 1, 1),
        long_case("nvidia", 90, torch.float16, (16, 2, 256), 4096, 1),
        ("nvidia", 80, torch.bfloat16, (16, 2, 96), 2, 1),
        long_case("nvidia", 120, torch.float32, (16, 2, 256), 1, 1),
        ("nvidia", 89, torch.float32, (64, 8, 64), 4096, 1),
        ("nvidia", 90, torch.float16, (64, 8, 64), 1, 16),
        long_case("nvidia", 90, torch.float16, (32, 8, 128), 1, 16),
        ("hopper", 90, torch.bfloat16, (32, 8, 128), 4096, 1),
        long_case("hopper", 90, torch.float16, (64, 8, 64), 4096, 1),
        long_case("hopper", 90, torch.float16, (16, 2, 256), 4096, 1),
        long_case("apple", 90, torch.float16, (16, 2, 256), 1, 1),
        ("apple", 90, torch.bfloat16, (64, 8, 64), 4096, 1),
    ],
)
def test_attention_variants_compile_without_spills(
    compile_for_cuda, profile, architecture, dtype, heads, tokens, batch
):
    q, k = meta(batch, heads[0], tokens, heads[2], dtype=dtype), meta(batch, heads[1], 4096, heads[2], dtype=dtype)
    with tuned(profile, cores=132):
        launches = fa.explain(q, k, k, causal=True).launches
    assert {spilled_bytes(compile_for_cuda(launch.variant, architecture)) for launch in launches} == {0}


@pytest.mark.parametrize("heads", [(32, 8, 128), long_case((64, 8, 64)), long_case((16, 2, 256))], ids=str)
def test_a_caches_decode_step_compiles_without_spills(compile_for_cuda, heads):
    q, k = meta(1, heads[0], 1, heads[2], dtype=torch.half), meta(1, heads[1], 4096, heads[2], dtype=torch.half)
    with tuned("hopper", cores=132):
        *others, commits_length, has_counts = fa.explain(q, k, k, causal=True).launches[0].variant
    assert (commits_length, has_counts) == (0, 0)
    assert spilled_bytes(compile_for_cuda([*others, 1, 1], 90)) == 0


SPILLS_UNDER_13_2 = pytest.mark.xfail(torch.version.cuda == "13.2", reason="NVRTC 13.2 spills 16 bytes", strict=True)


@pytest.mark.parametrize(
    ("profile", "dtype", "dim"),
    [
        pytest.param("nvidia", torch.float16, 64, marks=SPILLS_UNDER_13_2),
        ("hopper", torch.bfloat16, 128),
        long_case("apple", torch.bfloat16, 128),
    ],
)
def test_backward_variants_compile_without_spills(compile_for_cuda, profile, dtype, dim):
    q, k = meta(1, 32, 4096, dim, dtype=dtype), meta(1, 8, 4096, dim, dtype=dtype)
    with tuned(profile, cores=132):
        launches = parse_plan(torch.ops.fm_attn_internal.explain_backward(q, k, k, True)).launches
    allowed = 8 if profile == "hopper" else 0  # its loaders have 40 registers, and spill one address for each tile
    assert max(spilled_bytes(compile_for_cuda(launch.variant, 90)) for launch in launches) <= allowed


@pytest.mark.parametrize("dim", [64, 5])
def test_append_variants_compile(compile_for_cuda, dim):
    tensors = [meta(1, 2, tokens, dim, dtype=torch.float16) for tokens in (1, 1, 8, 8)]
    (launch,) = parse_plan(torch.ops.fm_attn_internal.explain_append(*tensors)).launches
    assert spilled_bytes(compile_for_cuda(launch.variant, 90)) == 0


def test_the_probe_compiles(compile_for_cuda):
    assert spilled_bytes(compile_for_cuda(probe_variant(), 90)) == 0


def test_a_variant_that_does_not_compile_gives_the_compilers_message(compile_for_cuda):
    q = meta(1, 2, 64, 64, dtype=torch.float16)
    with tuned("nvidia", cores=1, simdgroup_rows=8), pytest.raises(RuntimeError, match="an mma takes 16 rows"):
        compile_for_cuda(fa.explain(q, q, q).launches[0].variant, 90)


@pytest.fixture
def kernel_cache(compile_for_cuda, tmp_path):
    torch.ops.fm_attn_internal.set_cuda_cache(str(tmp_path))
    yield tmp_path
    torch.ops.fm_attn_internal.set_cuda_cache(str(cache_directory() / "cuda"))


def probe_variant():
    return parse_plan(torch.ops.fm_attn_internal.explain_probe()).launches[0].variant


@pytest.mark.parametrize(("architecture", "oldest", "newest"), [(990, 90, 980), (95, 90, 90)])
def test_a_gpu_that_nvrtc_does_not_know_gets_ptx(compile_for_cuda, kernel_cache, architecture, oldest, newest):
    compile_for_cuda(probe_variant(), architecture)
    (entry,) = kernel_cache.iterdir()
    ptx = entry.read_text()
    assert ".entry entry(" in ptx
    assert oldest <= int(re.search(r"(?m)^\.target sm_(\d+)$", ptx)[1]) <= newest


@pytest.fixture
def warned(capfd, recwarn):
    """Gives the extension's warnings, which an older PyTorch prints. Otherwise each comes only once in a process."""
    before = torch.is_warn_always_enabled()
    torch.set_warn_always(True)
    yield lambda: capfd.readouterr().err + "".join(str(warning.message) for warning in recwarn)
    torch.set_warn_always(before)


def test_a_short_write_leaves_nothing_in_the_cache_and_warns(compile_for_cuda, kernel_cache, warned):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1024, limits[1]))
    try:
        compile_for_cuda(probe_variant(), 90)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(kernel_cache.iterdir()) == []
    assert re.search(r"cannot be kept in .* \(File too large\).* FM_ATTN_CACHE", warned())


def test_writers_with_one_process_id_do_not_share_a_draft(compile_for_cuda, kernel_cache, warned):
    compile_for_cuda(probe_variant(), 90)
    (entry,) = kernel_cache.iterdir()
    whole, draft_of_another = entry.read_bytes(), entry.with_suffix(f".{os.getpid()}")
    entry.unlink()
    draft_of_another.write_text("unfinished")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(compile_for_cuda, [probe_variant()] * 2, [90] * 2))
    found = {path: path.read_bytes() for path in kernel_cache.iterdir()}
    assert found == {entry: whole, draft_of_another: b"unfinished"}
    assert "cannot be kept" not in warned()


def test_one_cuda_graph_serves_every_step(cuda):
    """No call with this head size precedes the capture, so it is also compiled and loaded during it."""
    whole = [tensor.to(cuda) for tensor in make_inputs((10, 2, 96), 300, 300, dtype=torch.float16, peaked=True)]
    cache = fa.KVCache(2, 2, 96, 512, dtype=torch.float16, device=cuda)
    inputs = [tensor[:, :, :1].clone() for tensor in whole]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = cache(*inputs)
    outs = []
    for token in range(299):
        for static, tensor in zip(inputs, whole, strict=True):
            static.copy_(tensor[:, :, token : token + 1])
        graph.replay()
        outs.append(out.clone())
    outs.append(cache(*(tensor[:, :, 299:] for tensor in whole)))
    assert_accurate(torch.cat(outs, dim=2), *whole, causal=True)


def test_work_goes_on_the_current_stream(cuda):
    q, k, v = (tensor.to(cuda) for tensor in make_inputs((9, 3, 64), 1, 500))
    expected = fa.attention(q, k, v)
    late_q = torch.zeros_like(q)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        out = fa.attention(late_q.copy_(q), k, v)
    torch.cuda.synchronize()
    assert same_bits(out, expected)


@pytest.mark.parametrize("as_graph", [False, True])
@pytest.mark.parametrize("writer", ["kernel", "copy", "other stream"])
def test_a_launch_that_starts_early_sees_the_writes_before_it(cuda, writer, as_graph):
    """The inputs are the last bytes of a long write, and NaN until it gets there."""
    q, k, v = (tensor.to(cuda) for tensor in make_inputs((9, 3, 64), 1, 500))
    source = torch.cat([q.new_zeros(1 << 26), q.flatten()])
    written = torch.empty_like(source)
    late_q = written[-q.numel() :].view_as(q)
    expected, other = fa.attention(q, k, v), torch.cuda.Stream()

    def step():
        own = torch.cuda.current_stream()
        written.fill_(torch.nan)
        if writer == "kernel":
            torch.mul(source, 1, out=written)
        elif writer == "copy":
            written.copy_(source)
        else:
            other.wait_stream(own)
            with torch.cuda.stream(other):
                torch.mul(source, 1, out=written)
            fa.attention(q, k, v)  # lets the next launch start at once
            own.wait_stream(other)
        return fa.attention(late_q, k, v)

    out = step()
    if as_graph:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            out = step()
        graph.replay()
    assert same_bits(out, expected)


@needs_a_gpu
def test_compiled_variants_are_kept_on_disk_and_a_damaged_one_is_replaced(tmp_path):
    script = f"""
import torch, torch_fm_attn
torch.ops.fm_attn_internal.set_cuda_cache({str(tmp_path)!r})
ones = torch.ones(1, 1, 1, 32, device="cuda")
assert torch.equal(torch_fm_attn.attention(ones, ones, ones), ones)
"""

    def run():
        run_alone(script)
        (entry,) = tmp_path.iterdir()
        return entry, os.stat(entry).st_mtime_ns

    entry, written = run()
    assert run() == (entry, written)
    size = entry.stat().st_size
    entry.write_bytes(entry.read_bytes()[: size // 2])
    assert run()[0].stat().st_size == size


def run_alone(script):
    result = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


@needs_a_gpu
def test_ptx_runs(tmp_path):
    """No GPU has compute capability x.5 from 8.0 on, so that gets PTX. It is put in the place of this GPU's cubin."""
    run_alone(f"""
import pathlib, torch, torch_fm_attn as fa
internal, folder = torch.ops.fm_attn_internal, pathlib.Path({str(tmp_path)!r})
q, k, v = torch.randn(3, 1, 2, 60, 64, dtype=torch.float16, device="cuda")  # too few for wgmma, which has no PTX
major, minor = torch.cuda.get_device_capability()
(launch,) = fa.explain(q, k, v).launches
for name, architecture in ("ptx", 10 * major + 5), ("own", 10 * major + minor):
    internal.set_cuda_cache(str(folder / name))
    internal.compile_for_cuda(launch.variant, architecture)
(ptx,), (own,) = (folder / "ptx").iterdir(), (folder / "own").iterdir()
own.write_bytes(ptx.read_bytes())
out = fa.attention(q, k, v)
assert own.read_bytes() == ptx.read_bytes(), "it was compiled again"
torch.testing.assert_close(out.cpu(), fa.attention(q.cpu(), k.cpu(), v.cpu()), rtol=2e-3, atol=2e-3)
""")


WITH_THE_DRIVER = """
import ctypes, torch, torch_fm_attn as fa
driver = ctypes.CDLL("libcuda.so.1")

def current_context():
    context = ctypes.c_void_p()
    assert driver.cuCtxGetCurrent(ctypes.byref(context)) == 0
    return context.value

q, k, v = torch.randn(3, 1, 2, 40, 64)
inputs = q.cuda(), k.cuda(), v.cuda()
expected, primary = fa.attention(*inputs).cpu(), current_context()
"""


@needs_a_gpu
def test_a_call_runs_in_the_threads_own_context_and_leaves_it_current(monkeypatch):
    monkeypatch.setenv("PYTORCH_NO_CUDA_MEMORY_CACHING", "1")  # cached memory belongs to the primary context
    run_alone(f"""{WITH_THE_DRIVER}
own = ctypes.c_void_p()
assert driver.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
own_inputs = q.cuda(), k.cuda(), v.cuda()
assert current_context() == own.value != primary
out = fa.attention(*own_inputs)
assert current_context() == own.value
assert torch.equal(out.cpu(), expected)
del out, own_inputs
assert driver.cuCtxDestroy_v2(own) == 0
assert current_context() == primary
assert torch.equal(fa.attention(*inputs).cpu(), expected)
""")


@needs_a_gpu
def test_a_thread_with_no_context_gets_the_primary_one():
    """The output's memory is cached, so PyTorch itself has no cause to set a context."""
    run_alone(f"""{WITH_THE_DRIVER}
assert driver.cuCtxSetCurrent(None) == 0
out = fa.attention(*inputs)
assert current_context() == primary
assert torch.equal(out.cpu(), expected)
""")
