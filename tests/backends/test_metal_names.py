"""Our kernels name nothing that Apple's library may lack, and declare nothing that it may already have.

The simulator's library is our own writing, so compiling against it shows neither.
"""

import os
import re
from pathlib import Path

import pytest
import torch
from support import ROOT
from support.metal_names import ATTESTED, IN_METAL_NAMESPACE
from variants import all_sources, macros_of, metal_version_of

if not os.environ.get("FM_ATTN_SIMULATED"):
    pytest.skip("needs the simulator's front end: use tests/simulate", allow_module_level=True)

from simulator.compiler.names import global_names, library_names

pytestmark = pytest.mark.mps

TORCH_METAL_FOLDERS = ("c10/metal", "ATen/native/mps/kernels")


def code_in(paths):
    """Without comments, and without strings other than pragmas."""
    text = "\n".join(path.read_text(encoding="utf-8") for path in paths)
    pragma_or_prose = r'(_Pragma\(".*?")|"(?:\\.|[^"\\\n])*"|//.*|/\*[\s\S]*?\*/|\\\n'
    return re.sub(pragma_or_prose, lambda match: match[1] or " ", text)


def names_in(code):
    """Spelt as in `library_names`. This reads tokens, so that it covers every branch of every #if and template."""
    attributes = ",".join(re.sub(r"\(.*?\)+", "", inside) for inside in re.findall(r"\[\[(.*?)\]\]", code))
    return {
        *re.findall(r"\b(?:(?:fast|precise|mem_flags)::)?\w+", code),
        *(f".{name}" for name in re.findall(r"(?:\.|->)(\w+)\(", code)),
        *(f"[[{name}]]" for name in re.findall(r"\w+", attributes)),
        *re.findall(r"#include <metal_\w+>", code),
        *(f"#pragma {pragma}" for pragma in re.findall(r'(?:_Pragma\("|#pragma )([^"\n]+)', code)),
    }


@pytest.fixture(scope="module")
def torch_code():
    include = Path(torch.__file__).parent / "include"
    if not (include / TORCH_METAL_FOLDERS[1] / "PrefillAttention.h").exists():
        pytest.skip(f"torch {torch.__version__} does not install its Metal attention kernels")
    return code_in(path for folder in TORCH_METAL_FOLDERS for path in sorted((include / folder).glob("*.h")))


@pytest.fixture(scope="module")
def offered():
    return library_names()


@pytest.fixture(scope="module")
def unattested(torch_code, offered):
    known = names_in(torch_code) | set(ATTESTED)
    # Beside the library, clang would let a kernel reach its built-ins and the simulator's own workings.
    foreign = re.compile(r"__|(?i:simulator)|#")
    return lambda code: {name for name in names_in(code) - known if name in offered or foreign.match(name)}


@pytest.fixture(scope="module")
def collisions(torch_code, offered):
    taken = {*re.findall(r"(?<!c10::)\bmetal::(\w+)", torch_code), *offered, *IN_METAL_NAMESPACE}
    return lambda source: global_names(source) & taken


def test_every_name_that_we_use_is_attested(unattested):
    names = unattested(code_in(sorted((ROOT / "mps_ops" / "kernels").glob("*/*"))))
    assert not names, "find each in Metal that is known to compile, and add it to ATTESTED in metal_names.py"


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("x = fast::rint(x);", "fast::rint"),
        ("x = M_E_F;", "M_E_F"),
        ("simdgroup_bfloat8x8 block;", "simdgroup_bfloat8x8"),
        ("uint n [[threads_per_simdgroup]]", "[[threads_per_simdgroup]]"),
        ("x = __builtin_expf(x);", "__builtin_expf"),
        ("x = simulator::lane();", "simulator"),
        ('_Pragma("clang loop vectorize(enable)")', "#pragma clang loop vectorize(enable)"),
    ],
)
def test_an_unattested_name_is_found(unattested, code, name):
    assert unattested(f"float x = precise::log(simd_sum(y)); {code}") == {name}


def test_the_table_names_only_what_the_simulator_offers(offered):
    assert set(ATTESTED) <= offered


def test_no_global_of_ours_is_also_metals(collisions):
    kinds = {(macros_of(source)["KERNEL"], metal_version_of(source)): source for source in all_sources([(64, 64)])}
    for kernel, source in kinds.items():
        assert not collisions(source), kernel


def test_a_collision_is_found(collisions):
    source = """#include <metal_stdlib>
    constant int bias [[function_constant(0)]];
    namespace fm { template <typename T> T select(T x) { return x; } enum { step }; }
    struct uniform { int length; };
    kernel void k() { int level; }
    """
    assert collisions(source) == {"bias", "select", "step", "uniform"}
