"""Runs the product's own build with a cross compiler, and inspects the bundle that comes out."""

import os
import runpy
from types import SimpleNamespace
from unittest import mock

from . import macho
from .locations import APPLE_HEADERS, CHECKOUT, torch_folder

# Importing the package would build and load the extension for this machine.
product = SimpleNamespace(**runpy.run_path(str(CHECKOUT / "torch_fm_attn" / "_extension" / "build.py")))


def link(directory, files, clang, torch, sysroot, *, apple_headers=APPLE_HEADERS, optimize=False):
    """`torch` is its folder. Returns the bundle, or raises ImportError with the compiler's or the linker's message."""
    toolchain = product.Toolchain(clang.command(sysroot, apple_headers, optimize), "darwin", torch)
    (directory / "extension.so").unlink(missing_ok=True)  # ninja does not see a library change
    with mock.patch.dict(os.environ, FM_ATTN_WERROR="1"):
        return product.compile_in(directory, files, toolchain)


def faults(bundle, release, declared):
    imports = macho.imports(bundle)
    for symbol in sorted(imports["dynamically looked up"]):
        yield f"{symbol} is left undefined until the bundle is loaded"
    if "___kmpc_fork_call" not in imports["libomp"]:
        yield "nothing starts a parallel region in libomp, so the CPU back end is serial"

    shipped = {macho.install_name(library) for library in (torch_folder(release) / "lib").glob("*.dylib")}
    for library in macho.libraries_loaded(bundle):
        if library not in shipped and not library.startswith(("/usr/lib/", "/System/Library/")):
            yield f"{library} comes with neither macOS nor PyTorch"

    sent = macho.selectors(bundle)
    if not sent:
        yield "no selector is sent, so the Metal back end is missing"
    for selector in sorted(sent - declared.root_selectors - {method.selector for method in declared.methods}):
        yield f"the selector {selector} is sent, but our Apple headers do not declare it"
