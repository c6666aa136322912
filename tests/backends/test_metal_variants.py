"""Every kind of library that Apple's profile can choose is legal Metal."""

import pytest
from support import ROOT, SIMULATED, long_case
from variants import covering_sources, macros_of, metal_version_of

SHARDS = 4  # so that test workers share the compilations


@pytest.fixture(scope="module")
def sources():
    return covering_sources()


def test_the_covering_set_has_every_kernel(sources):
    kernels = {path.stem for path in (ROOT / "mps_ops" / "kernels").glob("*/*.metal")}
    assert {macros_of(source)["KERNEL"] for source in sources} == kernels


@pytest.mark.mps
@pytest.mark.skipif(not SIMULATED, reason="needs the simulator's front end: use tests/simulate")
@pytest.mark.parametrize("shard", range(SHARDS))
@pytest.mark.parametrize("version", [310, long_case(400)])
def test_the_covering_set_passes_the_strict_front_end(sources, version, shard):
    from simulator.compiler import CompileError, check_source

    for source in [source for source in sources if metal_version_of(source) == version][shard::SHARDS]:
        check_source(source, version)
    with pytest.raises(CompileError, match="static"):
        check_source(source + "void planted() { static int x; }", version)
