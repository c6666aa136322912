"""What users stored with a release still opens, and what they wrote against its ops still runs."""

import dataclasses
import gzip
import io

import pytest
import torch
from released import stored
from support import ROOT, assert_accurate, same_bits
from support.caches import as_stored

import torch_fm_attn as fa
from torch_fm_attn import hf
from torch_fm_attn._extension import profile

RELEASES = sorted(path.parent for path in (ROOT / "tests" / "released").glob("*/schemas.txt"))
TOKENS = stored.STORED_TOKENS

pytestmark = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


def opened(release, name):
    return io.BytesIO(gzip.decompress((release / f"{name.replace(' ', '_')}.gz").read_bytes()))


def unpickled(release, name):
    return torch.load(opened(release, name), weights_only=False)


def program(release, name):
    if torch.__version__ < "2.13":
        pytest.skip("the programs were exported with torch 2.13, which an older one cannot read")
    return torch.export.load(opened(release, name)).module()


def assert_continues(step, kind, dim=8, device="cpu"):
    """`step` takes over from a cache that holds the first TOKENS tokens."""
    q, k, v = stored.sequence(0, TOKENS + 9, dim)
    spans = [(TOKENS, TOKENS + 2), (TOKENS + 2, TOKENS + 9)]
    outs = [step(*(rows.to(device) for rows in stored.sequence(*span, dim))) for span in spans]
    window = {"window_size": (stored.WINDOW - 1, 0)} if "ring" in kind else {}
    kept = as_stored(stored.filled_cache(kind, dim), k, v)
    assert_accurate(torch.cat(outs, dim=2), q[:, :, TOKENS:], *kept, causal=True, **window)


@pytest.mark.parametrize("kind", stored.KINDS)
def test_a_pickled_cache_continues(release, device, kind):
    caches = unpickled(release, "caches.pt")
    for dim in (8, 5):
        cache = caches[kind, dim].to(device)
        assert (type(cache), cache.capacity) == (fa.KVCache, stored.KINDS[kind].get("capacity"))
        assert vars(cache).keys() == vars(stored.filled_cache(kind, dim)).keys()
        assert_continues(cache, kind, dim, device)


def test_a_pickled_ring_remembers_what_it_has_overwritten(release):
    ring = unpickled(release, "caches.pt")["ring", 8]
    with pytest.raises(ValueError, match="a rollback of only 2"):
        ring.rollback(3)


@pytest.mark.parametrize("kind", stored.HF_KINDS)
def test_a_pickled_transformers_cache_continues(release, kind):
    def attended(cache, layer, span):
        q, k, v = stored.sequence(*span)
        sizes = dict(zip(("kv_length", "kv_offset"), cache.get_mask_sizes(q.shape[2], layer), strict=True))
        mask = hf.describe_mask(batch_size=2, q_length=q.shape[2], q_offset=span[0], config=cache._config, **sizes)
        return hf.attend(torch.nn.Identity(), q, *cache.update(k, v, layer), mask)[0]

    old, new = unpickled(release, "hf_caches.pt")[kind], stored.filled_hf_cache(kind)
    assert old.get_seq_length() == TOKENS
    assert not {"buffers", "_filled"} & vars(old.layers[1]).keys()
    with torch.no_grad():
        for span in ((TOKENS, TOKENS + 1), (TOKENS + 1, TOKENS + 5)):
            for layer in range(2):
                assert same_bits(attended(old, layer, span), attended(new, layer, span))


def test_pickled_functions_and_classes_are_todays(release):
    for named in unpickled(release, "names.pt"):
        assert named is getattr(fa, named.__name__, None) or named is getattr(hf, named.__name__)


def test_an_exported_program_of_every_op_runs(release):
    inputs = stored.sequence(7, 12)
    results, expected = program(release, "every_op.pt2")(*inputs), stored.EveryOp()(*inputs)
    assert [same_bits(*pair) for pair in zip(results, expected, strict=True)] == [True] * 6


@pytest.mark.parametrize("kind", ["fixed", "int8 ring"])
def test_an_exported_cache_continues(release, kind):
    assert_continues(program(release, f"{kind}.pt2"), kind)


def test_a_schema_only_grows_by_arguments_with_defaults(release):
    for old in map(torch._C.parse_schema, (release / "schemas.txt").read_text().splitlines()):
        new = getattr(torch.ops.fm_attn, old.name.removeprefix("fm_attn::")).default._schema
        (old_arguments, old_results), (arguments, results) = (str(schema).split(") -> ") for schema in (old, new))
        assert (arguments + ",").startswith(old_arguments + ",")
        assert all(added.has_default_value() for added in new.arguments[len(old.arguments) :])
        assert results == old_results


@pytest.mark.mps
@pytest.mark.skipif(not torch.backends.mps.is_available(), reason="no Apple GPU; tests/simulate provides one")
def test_a_saved_profile_decides_the_plan(release):
    saved = profile.parse((release / "profile-mps.json").read_bytes())
    q, k = (torch.zeros(1, heads, tokens, 64, dtype=torch.float16, device="mps") for heads, tokens in ((3, 1), (1, 40)))
    try:
        profile.use("mps", dataclasses.replace(saved, hardware=profile.identity("mps")))
        launch = fa.explain(q, k, k).launches[0]
    finally:
        profile.use("mps", None)
    assert (launch.kernel, launch.tile_rows, launch.tile_keys) == ("prefill", 16, 32)
