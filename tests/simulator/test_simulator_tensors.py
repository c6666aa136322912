"""The simulated M5: Metal 4.0's cooperative tensors compute what they should, and their misuse is reported."""

import os

import pytest
import torch

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("tests the simulator itself: run it under tests/simulate", allow_module_level=True)

from simulator import harness
from simulator.compiler import CompileError, check_source
from simulator.planting import replace_once

pytestmark = pytest.mark.mps

# It asks each tensor where its slots lie, so it is right in every layout.
PRODUCT = """#include <metal_stdlib>
#include <metal_tensor>
#include <MetalPerformancePrimitives/MetalPerformancePrimitives.h>
using namespace metal;
using namespace mpp::tensor_ops;
constant int mistake [[function_constant(0)]];

template <typename Tensor>
int offset(const thread Tensor& x, int slot, int columns) {
  return x.get_multidimensional_index(slot)[1] * columns + x.get_multidimensional_index(slot)[0];
}

template <typename L, typename R, bool Transposed>
void product(device float* x, device int* places, uint lane) {
  constexpr matmul2d_descriptor descriptor(16, 32, 16, false, Transposed, true,
                                           matmul2d_descriptor::mode::multiply_accumulate);
  matmul2d<descriptor, execution_simdgroup> op;
  auto a = op.template get_left_input_cooperative_tensor<L, R, float>();
  auto b = op.template get_right_input_cooperative_tensor<L, R, float>();
  using A = remove_addrspace_t<decltype(a)>;
  using B = remove_addrspace_t<decltype(b)>;
  auto c = op.template get_destination_cooperative_tensor<A, B, float>();
  for (int i = mistake == 1 && lane == 0; i < a.get_capacity(); ++i) a[i] = L(x[offset(a, i, 16)]);
  for (int i = 0; i < b.get_capacity(); ++i) b[i] = R(x[256 + offset(b, i, Transposed ? 16 : 32)]);
  for (int i = 0; i < c.get_capacity(); ++i) c[i] = x[768 + offset(c, i, 32)];
  if (mistake == 2) a[a.get_capacity()] = L(0);
  if (mistake == 3 && lane == 7) return;
  op.run(a, b, c);
  for (int i = 0; i < c.get_capacity(); ++i) {
    if (c.is_valid_element(i)) x[768 + (places[lane * 16 + i] = offset(c, i, 32))] = c[i];
  }
}

constant int form [[function_constant(1)]];
kernel void k(device float* x [[buffer(0)]], device int* places [[buffer(1)]],
              uint lane [[thread_index_in_simdgroup]]) {
  if (form == 0 || (mistake == 4 && lane == 7)) product<half, half, true>(x, places, lane);
  else if (form == 1) product<float, bfloat, false>(x, places, lane);
  else product<bfloat, half, false>(x, places, lane);
}
"""
HALVES_TRANSPOSED, FLOAT_BY_BFLOAT, BFLOAT_BY_HALF = FORMS = range(3)
UNSET_SLOT, SLOT_PAST_THE_END, LANE_RETURNS, LANE_IN_ANOTHER_PRODUCT = range(1, 5)
PLAIN = "#include <metal_stdlib>\nusing namespace metal;\n{}\nkernel void k() {{}}"


@pytest.fixture(autouse=True)
def simulate(monkeypatch):
    """An M5, until it is called with other settings."""

    def change(**settings):
        for name, value in settings.items():
            monkeypatch.setenv(f"FM_ATTN_SIMULATED_{name.upper()}", value)

    change(chip="M5", macos="26.2", tensor_layout="", tensor_header="")
    return change


def multiply(a, b, c, form=FLOAT_BY_BFLOAT, mistake=0, **options):
    """c + a @ b, and for each lane and slot its element's offset in that."""
    x = torch.cat([matrix.flatten() for matrix in (a, b.T if form == HALVES_TRANSPOSED else b, c)]).to("mps")
    places = torch.zeros(32, 16, dtype=torch.int32, device="mps")
    harness.launch(PRODUCT, "k", [x, places], constants={0: mistake, 1: form}, **{"version": 400} | options)
    return x.cpu()[768:].view(16, 32), places.cpu()


def integers():
    return [torch.randint(-8, 9, shape).float() for shape in ((16, 16), (16, 32), (16, 32))]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    ("settings", "columns"),
    [({}, [4, 5, 6, 7]), ({"chip": "M4"}, [2, 3, 10, 11]), ({"tensor_layout": "M1"}, [2, 3, 10, 11])],
)
def test_product_and_lane_layout(simulate, form, settings, columns):
    simulate(**settings)
    a, b, c = integers()
    result, places = multiply(a, b, c, form)
    assert torch.equal(result, c + a @ b)
    assert places[1, :4].tolist() == columns


def test_floats_are_truncated_and_added_in_the_units_order():
    a, b, c = torch.randn(16, 16), torch.randn(16, 32).bfloat16().float(), torch.randn(16, 32)
    terms = (a.view(torch.int32) & -(2**13)).view(torch.float32).T[:, :, None] * b[:, None, :]
    pairs = terms[0::2] + terms[1::2]
    assert torch.equal(multiply(a, b, c)[0], c + sum(pairs[:4] + pairs[4:]))


def test_subnormals_survive():
    a, b = torch.eye(16) * 2.0**-100, torch.full((16, 32), 2.0**-40)
    assert (multiply(a, b, torch.zeros(16, 32))[0].view(torch.int32) == 2**9).all()


def test_an_unset_slot_is_nan():
    result, _ = multiply(*map(torch.zeros_like, integers()), mistake=UNSET_SLOT)
    assert result[0].isnan().all()
    assert not result[1:].any()


@pytest.mark.parametrize(
    ("options", "report"),
    [
        ({"mistake": SLOT_PAST_THE_END}, r"\[out of bounds\].*program_source:26"),
        ({"mistake": LANE_RETURNS}, r"\[divergent collective\].*matmul2d::run at program_source:28.*7 has returned"),
        ({"mistake": LANE_IN_ANOTHER_PRODUCT}, r"\[divergent collective\].*thread 7 .* another descriptor"),
        ({"threads": (16, 1, 1)}, r"\[divergent collective\].*only 16 lanes"),
    ],
)
def test_fault_is_reported(options, report):
    with pytest.raises(RuntimeError, match=report):
        multiply(*integers(), **options)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("(16, 32, 16,", "(16, 16, 16,", "one of m, n and k must be 32"),
        ("(16, 32, 16,", "(8, 32, 16,", "each of m, n and k is 16 or 32"),
        ("(16, 32, 16,", "(16, 32, int(dynamic_extent),", "need a static k"),
        ("(16, 32, 16,", "(32, 32, 16,", r"models the shape \(16, 32, 16\) only"),
        ("16, false,", "16, true,", "does not model a transposed left operand"),
        ("Transposed, true,", "Transposed, false,", "models relaxed precision only"),
        ("multiply_accumulate", "multiply", "models multiply_accumulate only"),
        ("execution_simdgroup>", "execution_simdgroups<2>>", "scope of one SIMD-group"),
        ("<float, bfloat,", "<char, bfloat,", "left operand of half, bfloat or float only"),
        ("<float, bfloat,", "<float, float,", "right operand of half or bfloat only"),
        ("left_input_cooperative_tensor<L, R, float>", "left_input_cooperative_tensor<L, R, half>", "of float only"),
        ("right_input_cooperative_tensor<L,", "right_input_cooperative_tensor<half,", "of the same <L, R, C>"),
        ("<A, B, float>", "<L, R, float>", "left and right cooperative inputs"),
        ("<A, B, float>", "<A, B, half>", "must be the C of its inputs"),
        ("run(a, b, c)", "run(b, a, c)", "left and right cooperative inputs"),
        ("run(a, b, c)", "run(a, b, b)", "made for other operands"),
        ("op.run", "tensor<device half, dextents<int, 2>, tensor_inline> t; op.run", "not tensors in memory"),
    ],
)
def test_illegal_or_unmodelled_product_is_rejected(old, new, message):
    with pytest.raises(CompileError, match=f"error: static assertion failed.*{message}"):
        check_source(replace_once(PRODUCT, old, new), 400)


@pytest.mark.parametrize(
    ("declaration", "illegal_in", "message"),
    [
        ("struct extents {}; void f(extents) {}", 400, "'extents' is ambiguous"),
        ("#include <metal_tensor>", 310, "'metal_tensor' file not found"),
        ("void f() { if constexpr (true) {} }", 310, r"C\+\+17 extension"),
        ("void f() { vec<half, 8> x(0); }", 310, "2, 3 or 4 components"),
    ],
)
def test_the_versions_differ(declaration, illegal_in, message):
    check_source(PLAIN.format(declaration), 310 if illegal_in == 400 else 400)
    with pytest.raises(CompileError, match=message):
        check_source(PLAIN.format(declaration), illegal_in)


@pytest.mark.parametrize(
    ("settings", "message", "version_that_works"),
    [
        ({"macos": "15.7"}, "Metal 4.0 needs macOS 26", 310),
        ({"macos": "26.1"}, "cooperative inputs need macOS 26.2", 400),
        ({"tensor_header": "broken"}, "has broken this header", 400),
    ],
)
def test_a_system_without_tensor_products_fails_their_compile(simulate, settings, message, version_that_works):
    multiply(*integers())  # the cache must not answer for another system
    simulate(**settings)
    with pytest.raises(RuntimeError, match=message):
        multiply(*integers())
    harness.launch(PLAIN.format(""), "k", [], version=version_that_works)
    torch.mps.synchronize()


@pytest.mark.parametrize(
    ("chip", "macos", "name", "expected"),
    [
        ("", "", "Simulated Apple GPU", (7, 15, 0, 0)),
        ("M4", "26.1.2", "Apple M4 (simulated)", (9, 26, 1, 2)),
        ("M5", "", "Apple M5 (simulated)", (10, 26, 2, 0)),
        ("M5", "27", "Apple M5 (simulated)", (10, 27, 0, 0)),
    ],
)
def test_the_host_sees_the_chip_and_the_system(simulate, chip, macos, name, expected):
    simulate(chip=chip, macos=macos)
    family, *version = expected
    assert torch._C._mps_get_name() == name
    assert harness.supports_family(1000 + family)
    assert not harness.supports_family(1001 + family)
    assert harness.macos_version() == version


def test_what_is_not_simulated_is_refused(simulate):
    with pytest.raises(RuntimeError, match=r"\[unknown family\]"):
        harness.supports_family(5002)
    with pytest.raises(RuntimeError, match=r"\[language version\]"):
        multiply(*integers(), version=410)
    simulate(chip="M0", macos="new")
    with pytest.raises(RuntimeError, match=r"\[bad setting\].*M0"):
        harness.supports_family(1010)
    with pytest.raises(RuntimeError, match=r"\[bad setting\].*new"):
        harness.macos_version()
