"""The Metal libraries that Apple's two profiles can choose: all of them, or a set that covers them.

python tests/variants.py --all --write DIR        writes each one's source to DIR/310 or DIR/400, by its Metal version
tests/simulate tests/variants.py --all --check    compiles each one with the simulator's strict front end
"""

import argparse
import contextlib
import functools
import itertools
import re
from pathlib import Path

import torch

import torch_fm_attn as fa
from torch_fm_attn._extension.limits import DTYPES, MAX_GRADIENT_HEAD_SIZE
from torch_fm_attn._extension.tuning import tuned
from torch_fm_attn._functional.explain import parse_plan
from torch_fm_attn._kv_cache.rows import empty

internal = torch.ops.fm_attn_internal

HEAD_SIZES = range(16, 577, 16)  # a size between two of these takes the library of the larger
# Those that reach each tiling of the profile, each width of decode, unequal widths and a partial column split.
TELLING_HEAD_SIZES = [(16, 16), (64, 64), (80, 128), (256, 192), (512, 512), (576, 304)]
FORMATS = ("int8", "int4")
ROW_COUNTS = (1, 2, 4, 8, 9, 17)


def _meta(*shape, dtype):
    return torch.empty(shape, dtype=dtype, device="meta")


@functools.cache
def _program():
    """The flex op's arguments after q, k and v, for a program with every operation on every type that it takes."""
    lines = ["score", "key", "to_long 1", "load 0 bfloat16 1 2", "load 1 int64 1", "load 2 float16", "load 3 bool 1"]
    lines += ["integer 0", "real 0", "score_mod 0", "mask_mod 1"]
    rows = _meta(1, 1, 1, 8, dtype=torch.float32)
    captured = [
        _meta(*[4] * rank, dtype=dtype)
        for rank, dtype in ((2, torch.bfloat16), (1, torch.long), (0, torch.half), (1, torch.bool))
    ]

    def arguments(*more, keys=500):
        return (
            None,
            ";".join(["version 1", *lines, *more]),
            [1],
            [1.0],
            rows[..., : -(-keys // 128)],
            [128, 128],
            *captured,
        )

    for name, of, form in itertools.product(internal.operations(), range(3), ("{0}", "{0} {0}", "1 {0} {0}")):
        with contextlib.suppress(ValueError):
            internal.check_flex(rows, rows, rows, *arguments(line := f"{name} {form.format(of)}", keys=1))
            lines.append(line)
    return arguments()


def _plans(head_sizes):
    for profile, splits in itertools.product(("apple", "m5"), (1, 2, 9)):
        with tuned(profile, cores=10, splits=splits):
            for dtype, (dim, value_dim), rows in itertools.product(DTYPES, head_sizes, ROW_COUNTS):
                shapes = ((rows, 1, dim), (1, 500, dim), (1, 500, value_dim))
                inputs, mask = [_meta(1, *shape, dtype=dtype) for shape in shapes], _meta(500, dtype=torch.bool)
                yield fa.explain(*inputs, mask=mask)
                if rows == 1 and max(dim, value_dim) <= MAX_GRADIENT_HEAD_SIZE:
                    yield parse_plan(internal.explain_backward(*inputs, mask=mask))
            for dtype, rows in itertools.product(DTYPES, (1, 17)):
                inputs = [_meta(1, *shape, 64, dtype=dtype) for shape in ((rows, 1), (1, 500), (1, 500))]
                yield from (
                    parse_plan(op(*inputs, *_program()))
                    for op in (internal.explain_flex, internal.explain_flex_backward)
                )
            for dtype, dim, rows, format in itertools.product(DTYPES, (64, 128), (4, 256), FORMATS):
                q = _meta(1, rows, 1, dim, dtype=dtype)  # 256 rows also take the merge for many
                stored, exponents = empty(q, (1, 1, 500, dim), format)
                yield parse_plan(internal.explain(q, stored, stored, k_exponents=exponents, v_exponents=exponents))
    for dtype, format in itertools.product(DTYPES, FORMATS):
        new = _meta(1, 1, 1, 8, dtype=dtype)
        (keys, k_exponents), (values, v_exponents) = (empty(new, (1, 1, 8, 8), format) for _ in "kv")
        yield parse_plan(internal.explain_append(new, new, keys, values, k_exponents, v_exponents))
    for dtype, dim in itertools.product(DTYPES, (5, 64)):
        yield parse_plan(internal.explain_append(*(_meta(1, 1, tokens, dim, dtype=dtype) for tokens in (1, 1, 8, 8))))
    yield parse_plan(internal.explain_probe())


def all_sources(head_sizes=None):
    """Function constants are no part of a source, so one compilation checks it for all their values."""
    variants = {
        launch.variant
        for plan in _plans(head_sizes or list(itertools.product(HEAD_SIZES, repeat=2)))
        for launch in plan.launches
    }
    return sorted({internal.metal_source(variant) for variant in variants})


def macros_of(source):
    return dict(re.findall(r"#define FM_(\w+) (\w+)", source[: source.index("#line")]))


def metal_version_of(source):
    return 400 if macros_of(source)["TENSOR_TILES"] == "1" else 310


def _traits(source):
    """Each value of each macro, in each kernel, and each choice between code paths with each dtype."""
    macros = macros_of(source)
    kernel, element = (macros["KERNEL"], macros["TENSOR_TILES"]), macros["ELEMENT"]
    alone = {(kernel, name, value) for name, value in macros.items() if name != "THREADGROUP_BYTES"}
    paths = ("PARTIAL", "KEY_FORMAT", "VALUE_FORMAT", "MERGE_ROWS", "SHARED_BUFFER", "FETCHES_AHEAD", "SIMDGROUP_ROWS")
    paths += ("ROWS_IN_REGISTERS", "HEAD_SLICES")
    return alone | {(kernel, element, name, macros[name]) for name in paths}


@functools.cache
def covering_sources():
    traits = {source: _traits(source) for source in all_sources(TELLING_HEAD_SIZES)}
    missing, chosen = set().union(*traits.values()), []
    while missing:
        chosen.append(max(traits, key=lambda source: len(traits[source] & missing)))
        missing -= traits[chosen[-1]]
    return chosen


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--all", action="store_true", help="every library, and not just a covering set")
    action = parser.add_mutually_exclusive_group(required=True)
    action.add_argument("--write", type=Path, metavar="DIR", help="write the sources there")
    action.add_argument("--check", action="store_true", help="compile them with the simulator's strict front end")
    options = parser.parse_args()
    sources = all_sources() if options.all else covering_sources()
    for number, source in enumerate(sources):
        if options.check:
            from simulator.compiler import check_source

            check_source(source, metal_version_of(source))
        else:
            folder = options.write / str(metal_version_of(source))
            folder.mkdir(parents=True, exist_ok=True)
            (folder / f"{macros_of(source)['KERNEL']}_{number}.metal").write_text(source)
    print(len(sources), "libraries", "pass" if options.check else "written")


if __name__ == "__main__":
    main()
