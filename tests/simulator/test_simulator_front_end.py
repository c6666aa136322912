"""The strict front end rejects what Metal 3.1 forbids, and accepts the legal forms next to it."""

import os

import pytest

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("tests the simulator itself: run it under tests/simulate", allow_module_level=True)

from simulator.compiler import CompileError, compile_library

pytestmark = pytest.mark.mps

KERNEL = """#include <metal_stdlib>
using namespace metal;
struct Pair {{ float a, b; float sum() const {{ return a + b; }} }};
constant int n [[function_constant(260)]];
{declarations}
kernel void k(device float* o [[buffer(0)]], constant Pair& pair [[buffer(1)]], device bfloat* b [[buffer(2)]]) {{
{body}
}}
"""

CHANGES_SPACE = "cannot change address space"

ILLEGAL_BODIES = [
    ("thread float* p = o;", CHANGES_SPACE),
    ("thread float& r = reinterpret_cast<thread float&>(o[0]);", CHANGES_SPACE),
    ("const thread Pair& r = pair;", CHANGES_SPACE),
    ("*o = pair.sum();", CHANGES_SPACE),
    ("float x; device float* p = &x;", "cannot initialize"),
    ("*(threadgroup float*)o = 1;", "mismatching address spaces"),
    ("pair.a = 1;", "cannot assign"),
    ("float x; float* p = &x;", "pointer must name an address space"),
    ("float x; *o = *(float*)&x;", "pointer must name an address space"),
    ("device float** p = &o;", "pointer must name an address space"),
    ("float x; const float& r = x;", "reference must name an address space"),
    ("double x;", "no 'double'"),
    ("long long x;", "no 'long long'"),
    ("goto end; end:;", "no 'goto'"),
    ("int fragment;", "keyword in Metal"),
    ("int thread;", "'thread' is a keyword"),
    ("int half = 1;", "cannot be names"),
    ("thread int* p = new int;", "no 'new'"),
    ("throw 1;", "no 'throw'"),
    ("typeid(int);", "no 'typeid'"),
    ("threadgroup float x = 1;", "qualified with an address space"),
    ("*o = int(*o) / n % 3;", r"miscompile \(x / A\) % B"),
    ("const uint row = uint(*o) / 3; *o = long(row) % n;", "miscompile"),
    ("if constexpr (true) {}", r"C\+\+17"),
    ("auto f = [] {};", "lambdas"),
    ("static float x;", "cannot be static"),
    ("float x[n];", "variable length array"),
    ("*o = integral_constant<int, n>::value;", "not a constant expression"),
    ("*b = *o;", "implicitly to bfloat"),
    ("bfloat x = 1;", "implicitly to bfloat"),
    ("*b += *o;", "implicitly to bfloat"),
    ("int x = *b;", "to float only"),
    ("half x = *b;", "cannot initialize"),
    ("*o = *b + half(1);", "to float only"),
    ("float2 x; x = x > 0 ? x : -x;", "not contextually convertible"),
    ("float4 x; thread float2* p = &x.xy;", "address of a temporary"),
    ("float4 x = half4(1);", "no viable conversion"),
    ("vec<float, 8> x;", "2, 3 or 4 components"),
    ("float4 x; thread float& r = x[0];", "has no address"),
    ("float4 x; thread float* p = &x.y;", "has no address"),
    ("*o = as_type<float>(half(1));", "same size"),
    ("*o = max(1, 2u);", "ambiguous"),
    ("*o = expf(1);", "undeclared identifier"),
    ("*b = simd_shuffle(*b, 0);", "no matching function"),
    ("simdgroup_float8x8 m; float2 x = m.thread_elements();", "no viable conversion"),
    ("// \N{MICRO SIGN}", "must be ASCII"),
]

ILLEGAL_DECLARATIONS = [
    ("constexpr int x = 1;", "must be in the constant address space"),
    ("struct S { static constexpr int x = 1; };", "must be in the constant address space"),
    ("int f() { return 1; } constant int x = f();", "needs a constant initializer"),
    ("#include <cmath>", "file not found"),
    ("int main() { return 0; }", "cannot be names"),
    ("void f(int thread) {}", "keyword in Metal"),
    ("struct S { int constant; };", "keyword in Metal"),
    ("struct S { virtual void f(); };", "no 'virtual'"),
    ("struct Triple : Pair { float c; };", "no derived classes"),
    ("template <typename... T> int sum(T... x) { return (x + ...); }", "fold expression"),
    ("template <typename T> void f(T* unused) {}", "pointer must name an address space"),
    ("void f(float x[4]) {}", "array parameter must name an address space"),
    ("void f() { threadgroup float x[4]; }", "qualified with an address space"),
    ("template <typename T> T f(float x) { return x; } bfloat g() { return f<bfloat>(1); }", "implicitly to bfloat"),
    ("template <typename T> void f(thread T* p) {} void g(const device float* p) { f(p); }", CHANGES_SPACE),
    ("template <typename T> void f(const thread T& p) {} void g(constant Pair& p) { f(p); }", CHANGES_SPACE),
    ("thread float& f(thread simdgroup_float8x8& m) { return m.thread_elements()[0]; }", "has no address"),
    ("void f(thread float& x) {} void g(float2 v) { f(v.x); }", "has no address"),
    ("void f(uint i [[thread_position_in_grd]]) {}", "unknown or misplaced attribute"),
]

LEGAL_DECLARATIONS = """
static constant constexpr const int kCount = 2;
constant bool is_large = n > 4;
constexpr int square(int x) { return x * x; }
constant int kArea = square(kCount);
int recursive(int x) { return x > 0 ? recursive(x - 1) : x / 4 % 2; }
template <typename T>
struct Rows {
  static constant constexpr const int kPitch = 2 * kCount;
  using Half = vec<T, 2>;
  const device T* first;
  METAL_FUNC Rows(const device T* first) thread : first(first) {}
  Rows(const thread Rows&) = delete;
  void skip() thread;
  void look() const thread;
  METAL_FUNC Half at(long row) const { return Half(first[row * kPitch], T(0)); }
};
template <typename T> void clear(threadgroup T* p) { *p = T(0); }
template <typename T> T twice(const thread T& x) { return x + x; }
template <typename Pointer> float first(Pointer p) { return p[0]; }
template <typename T> T pick(float2 v, const float2 w) { return T::of(v.x) + twice(w.x); }
float space(const device float*) { return 1; }
float space(const threadgroup float*) { return 2; }
"""

LEGAL_BODY = """
threadgroup Pair pairs[2 * kCount];
threadgroup vec<float, 4> vectors[2];
Pair copy = pair;
pairs[0] = copy;
copy = pairs[1];
clear(vectors);
vectors[1][2] += copy.sum();
float device* thread* indirect = &o;
float2 two(1.0, 2);
float4 four = float4(half4(1)) * 2 + float4(two, vectors[0].zw);
four.xy = twice(two) + twice(two.x);
simdgroup_float8x8 matrix;
reinterpret_cast<thread float2&>(matrix.thread_elements()) = two;
*reinterpret_cast<device float4*>(o) = fma(2.0, four, max(four, 0));
*b = bfloat(Rows<bfloat>(b).at(1).x * 2.0f) + b[1];
*o = *b + first(o) + space(o) + space(&pairs[0].a) + simd_sum(is_large ? pair.a : *o);
static_assert(sizeof(1.0) == 4 && sizeof(uint3) == 16 && __METAL_VERSION__ == 310, "a double literal");
"""


def at_line(line, message):
    """An error inside the standard library names the author's line only in a later note."""
    return f"(?s)(?=.*program_source:{line}:).*{message}"


@pytest.mark.parametrize(("body", "message"), ILLEGAL_BODIES)
def test_illegal_statement_is_rejected(body, message):
    with pytest.raises(CompileError, match=at_line(7, message)):
        compile_library(KERNEL.format(declarations="", body=body))


@pytest.mark.parametrize(("declarations", "message"), ILLEGAL_DECLARATIONS)
def test_illegal_declaration_is_rejected(declarations, message):
    with pytest.raises(CompileError, match=at_line(5, message)):
        compile_library(KERNEL.format(declarations=declarations, body=""))


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ("threadgroup float* x [[buffer(0)]]", "must be a device or constant pointer"),
        ("device float* x [[buffer(31)]]", "no such buffer slot"),
        ("device float* x [[buffer(1)]], device float* y [[buffer(1)]]", "x and y share a slot"),
        ("device float* x [[buffer(1)]], device float* y", "an index on every buffer or on none"),
        ("float x", "must be a device or constant pointer"),
        ("int lane [[thread_index_in_simdgroup]]", "uint or ushort"),
    ],
)
def test_illegal_signature_is_rejected(parameters, message):
    with pytest.raises(CompileError, match=message):
        compile_library(f"kernel void k({parameters}) {{}}")


def test_a_bound_of_one_simdgroup_is_rejected():
    source = "[[kernel, max_total_threads_per_threadgroup({})]] void k() {{}}"
    assert compile_library(source.format(64)).is_file()
    with pytest.raises(CompileError, match="fewer than 64 threads"):
        compile_library(source.format("1 * 32"))


def test_legal_forms_are_accepted():
    assert compile_library(KERNEL.format(declarations=LEGAL_DECLARATIONS, body=LEGAL_BODY)).is_file()


@pytest.mark.parametrize("mistake", ["double x;", "static int x;", "undeclared = 1;"])
def test_errors_follow_line_directives(mistake):
    with pytest.raises(CompileError, match=r"tile\.h:41:"):
        compile_library(f'kernel void k() {{}}\n#line 40 "tile.h"\nvoid f() {{\n{mistake} }}')
