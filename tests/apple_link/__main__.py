"""`make apple-link`"""

import argparse
import itertools
import sys
import time

from . import api_check, declarations, link_check, macho, stubs
from .compilers import NEW, OLD
from .locations import APPLE_HEADERS, WORKSPACE, torch_folder, torch_releases


def builds(thorough):
    """Pairs of a compiler and a release of PyTorch."""
    oldest, newest = releases = torch_releases()
    # A new clang mangles some templates to names that an old torch lacks, and a new torch may need a new clang.
    return list(itertools.product((NEW, OLD), releases)) if thorough else [(NEW, oldest), (OLD, newest)]


def report(subject, faults):
    faults = list(faults)
    print(f"{'FAILED' if faults else 'ok':6}  {subject}", *faults, sep="\n  ", flush=True)
    return not faults


def check_build(clang, release, optimize, sysroot, declared):
    subject, start = f"torch {release} with {clang.name}", time.monotonic()
    directory = WORKSPACE / ("optimized" if optimize else "unoptimized") / f"{clang.name}-torch-{release}"
    files = link_check.product.units_and_headers()
    try:
        bundle = link_check.link(directory, files, clang, torch_folder(release), sysroot, optimize=optimize)
    except ImportError as error:
        return report(subject, [error])
    symbols, selectors = sum(map(len, macho.imports(bundle).values())), len(macho.selectors(bundle))
    subject += f": {symbols} symbols bound, {selectors} selectors sent, {time.monotonic() - start:.0f} s"
    return report(subject, link_check.faults(bundle, release, declared))


def main():
    parser = argparse.ArgumentParser(prog="python -m apple_link")
    parser.add_argument("--thorough", action="store_true", help="every compiler with every PyTorch, and optimized")
    thorough = parser.parse_args().thorough

    declared = declarations.read(APPLE_HEADERS)
    values = sum(len(enum.values) for enum in declared.enums.values())
    counts = f"{len(declared.methods)} methods, {values} enum values and {', '.join(declared.structs)}"
    passed = [report(f"{counts} against metal-cpp and pyobjc", api_check.faults(declared))]
    sysroot = stubs.write_sysroot(WORKSPACE / "sysroot")
    passed += [check_build(clang, release, thorough, sysroot, declared) for clang, release in builds(thorough)]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
