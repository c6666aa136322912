"""Kernels compute what Metal says they do, and threads that diverge are reported."""

import os

import pytest
import torch

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("tests the simulator itself: run it under tests/simulate", allow_module_level=True)

from simulator import harness

pytestmark = pytest.mark.mps

KERNEL = """#include <metal_stdlib>
using namespace metal;
{declarations}
kernel void k(device {element}* x [[buffer(0)]], uint3 group [[threadgroup_position_in_grid]],
              uint i [[thread_index_in_threadgroup]], ushort lane [[thread_index_in_simdgroup]]) {{
{body}
}}
"""
ELEMENTS = {torch.float32: "float", torch.float16: "half", torch.bfloat16: "bfloat"}


def run(body, x, declarations="", **options):
    source = KERNEL.format(declarations=declarations, element=ELEMENTS[x.dtype], body=body)
    x = x.to("mps")
    harness.launch(source, "k", [x], **options)
    return x.cpu()


def test_every_thread_of_the_grid_runs_once():
    body = "const uint at = ((group.z * 3 + group.y) * 2 + group.x) * 40 + i; x[at] += at * 100 + lane;"
    at = torch.arange(2 * 3 * 4 * 40.0)
    result = run(body, torch.zeros_like(at), threadgroups=(2, 3, 4), threads=(10, 2, 2))
    assert torch.equal(result, at * 100 + at % 40 % 32)


def test_collectives():
    body = """
    const float mine = x[i];
    const float results[] = {
        simd_sum(mine), simd_max(mine), simd_min(mine), simd_shuffle(mine, 5),
        simd_shuffle_xor(float2(0, mine), 8).y, float(simd_any(i == 40)), float(simd_all(i != 40))};
    for (int row = 0; row < 7; ++row) x[row * 64 + i] = results[row];
    """
    mine = torch.randperm(64).float().view(2, 32)
    second = torch.tensor([[0.0], [1.0]])
    folds = [fold(mine, 1, keepdim=True) for fold in (torch.sum, torch.amax, torch.amin)]
    expected = torch.broadcast_tensors(*folds, mine[:, 5:6], mine[:, torch.arange(32) ^ 8], second, 1 - second)
    assert torch.equal(run(body, mine.repeat(7, 1, 1), threads=(64, 1, 1)), torch.stack(expected))


@pytest.mark.parametrize("layout", ["apple", "other"])
@pytest.mark.parametrize("dtype", ELEMENTS)
def test_matrix_product_and_lane_layout(dtype, layout, monkeypatch):
    monkeypatch.setenv("FM_ATTN_SIMULATED_MATRIX_LAYOUT", layout)
    # The coordinates are computed as in PyTorch's and MLX's kernels, not as in the simulator's header.
    body = f"""
    using T = {ELEMENTS[dtype]};
    simdgroup_matrix<T, 8, 8> a, b;
    simdgroup_load(a, x);
    simdgroup_load(b, x, 8, ulong2(0, 8), true);
    simdgroup_float8x8 product(3);
    simdgroup_multiply_accumulate(product, a, b, product);
    const int quad = lane / 4, row = (quad & 4) + lane / 2 % 4, column = (quad & 2) * 2 + lane % 2 * 2;
    for (int j = 0; j < 2; ++j) x[128 + row * 8 + column + j] = T(product.thread_elements()[j]);
    simdgroup_matrix<T, 8, 8> narrowed;
    for (int j = 0; j < 2; ++j) narrowed.thread_elements()[j] = T(product.thread_elements()[j]);
    simdgroup_store(narrowed, x + 192);
    """
    a, b, by_lane, stored = run(body, torch.randint(-4, 5, (4, 8, 8)).to(dtype)).float()
    assert torch.equal(stored, a @ b.T + 3 * torch.eye(8))
    assert torch.equal(by_lane, stored) == (layout == "apple")


def test_narrowing_rounds_to_even():
    ties = 1 + torch.arange(16) / 2**8
    x = torch.cat([ties, torch.randn(13), torch.tensor([torch.inf, torch.nan, 3.4e38])])
    result = run("x[32 + i] = half(x[i]); x[i] = bfloat(x[i]);", x.repeat(2, 1))
    expected = torch.stack([x.bfloat16().float(), x.half().float()])
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


SUBNORMAL = 2.0**-130


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_arithmetic_flushes_float32_subnormals_and_a_copy_keeps_them(dtype):
    body = f"""
    using T = {ELEMENTS[dtype]};
    float subnormal = x[0], large = x[1], small = x[2];
    simdgroup_float8x8 product(0), left(subnormal), right(large);
    simdgroup_multiply_accumulate(product, left, right, product);
    const float results[] = {{subnormal * large, small * small, fast::exp2(float(x[3])), product.thread_elements()[0],
                             float(subnormal > 0), small * large, subnormal}};
    if (i == 0) for (int nth = 0; nth < 7; ++nth) x[4 + nth] = T(results[nth]);
    """
    x = torch.tensor([SUBNORMAL, 2.0**100, 2.0**-65, -130, *[torch.nan] * 7], dtype=dtype)
    assert run(body, x)[4:].tolist() == [0, 0, 0, 0, 0, 2.0**35, SUBNORMAL]


def test_half_keeps_its_subnormals():
    x = torch.tensor([2.0**-20, 0.5, 0, 0], dtype=torch.float16)
    result = run("x[2] = x[0] * x[1]; x[3] = half(float(x[0]) * 3);", x, threads=(1, 1, 1))
    assert result[2:].tolist() == [2.0**-21, 3 * 2.0**-20]


def test_the_host_keeps_its_subnormals_after_a_dispatch_and_after_a_fault():
    run("x[i] *= 2;", torch.ones(32))
    assert (torch.tensor(SUBNORMAL) * 2).item() == 2 * SUBNORMAL
    with pytest.raises(RuntimeError, match="out of bounds"):
        run("x[i] *= 2;", torch.ones(1))
    assert (torch.tensor(SUBNORMAL) * 2).item() == 2 * SUBNORMAL


def test_function_constants_belong_to_the_pipeline():
    declarations = """
    constant int divisor [[function_constant(260)]];
    constant int unused [[function_constant(261)]];
    constant int quotient = 64 / divisor;
    """
    source = KERNEL.format(declarations=declarations, element="float", body="*x = quotient + 100 * divisor;")
    x = torch.zeros(2, device="mps")
    harness.launch(source, "k", [x[0]], constants={260: 2})
    harness.launch(source, "k", [x[1]], constants={260: 4})
    assert x.tolist() == [232, 416]
    with pytest.raises(RuntimeError, match="function constant 260 of k has no value"):
        harness.launch(source, "k", [x], constants={261: 1})


def test_function_constant_needs_its_own_type():
    with pytest.raises(RuntimeError, match="value of another type"):
        run("*x = flag;", torch.zeros(1), "constant bool flag [[function_constant(0)]];", constants={0: 1})


def test_unwritten_thread_memory_is_nan():
    assert run("float local[2]; *x = local[i];", torch.zeros(1), threads=(1, 1, 1)).isnan().all()


@pytest.mark.parametrize(
    ("body", "threads", "report"),
    [
        ("if (i < 16) *x = simd_sum(1.0f);", 32, r"\[divergent collective\].*simd_sum at program_source:6"),
        ("if (i % 2) *x = simd_sum(1.0f);\nelse x[1] = simd_sum(2.0f);", 32, r"\[divergent collective\].*:7, but.*:6"),
        ("*x = simd_sum(1.0f);", 40, r"\[divergent collective\].*only 8 lanes"),
        ("if (i < 32) threadgroup_barrier(mem_flags::mem_none);", 64, r"\[divergent barrier\].*32 has returned"),
        ("simdgroup_float8x8 m; simdgroup_load(m, x + i % 2);", 32, r"\[divergent matrix access\]"),
    ],
)
def test_divergence_is_reported(body, threads, report):
    with pytest.raises(RuntimeError, match=report):
        run(body, torch.zeros(128), threads=(threads, 1, 1))


def test_rejected_source_comes_back_with_the_compilers_message():
    with pytest.raises(RuntimeError, match=r"program_source:6: error: .*undeclared identifier 'y'"):
        run("*x = y;", torch.zeros(1))
