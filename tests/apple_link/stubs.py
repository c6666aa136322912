"""Link stubs for the system's libraries, in place of Apple's SDK.

No export is listed by hand. A stub exports what binaries built with the real SDK import from that library: those of
PyTorch, MLX and pyobjc, all of which load on macOS 14. So a real symbol that none of them uses is refused too.
libSystem's stub comes with ziglang, and is that of macOS 13.
"""

import json
import shutil
from collections import defaultdict

from . import macho, metal_cpp
from .compilers import OLD
from .locations import REFERENCES, output_of, torch_folder, torch_releases

INSTALL_NAMES = {
    "libc++": "/usr/lib/libc++.1.dylib",
    "libobjc": "/usr/lib/libobjc.A.dylib",
    "Foundation": "/System/Library/Frameworks/Foundation.framework/Versions/C/Foundation",
    "Metal": "/System/Library/Frameworks/Metal.framework/Versions/A/Metal",
}


# Optimized binaries inline much of these parts of libc++, and so do not import all that our -O0 objects call.
_LIBCXX_SOURCES = ("ios", "ios.instantiations", "memory", "new", "string")


def _libcxx_exports():
    """What libc++ 15, which is older than that of macOS 14, defines in `_LIBCXX_SOURCES`."""
    sources = OLD.folder / "lib" / "libcxx" / "src"
    flags = ("-std=c++20", "-fvisibility=hidden", "-D_LIBCPP_BUILDING_LIBRARY", f"-I{sources}", "-w")
    for name in _LIBCXX_SOURCES:
        compiled = sources / f"{name}.o"  # goes when the package is fetched anew
        if not compiled.exists():
            output_of(
                *OLD.front_end(), *flags, "-mmacosx-version-min=14.0", "-c", sources / f"{name}.cpp", "-o", compiled
            )
        yield from macho.exports(compiled)


def _known_exports():
    binaries = [*REFERENCES.glob("*/*.so"), REFERENCES / "mlx" / "lib" / "libmlx.dylib"]
    for release in torch_releases():
        binaries += (torch_folder(release) / "lib").glob("*.dylib")
    exports = defaultdict(set)
    for binary in binaries:
        for library, symbols in macho.imports(binary).items():
            exports[library] |= symbols
    # metal-cpp looks its classes up by name, so they are not among MLX's imports.
    exports["Metal"] |= {f"_OBJC_CLASS_$_{name}" for name in metal_cpp.classes() if name.startswith("MTL")}
    exports["libc++"].update(_libcxx_exports())
    return exports


def write_sysroot(sysroot):
    exports = _known_exports()
    for library, install_name in INSTALL_NAMES.items():
        folder = "usr/lib" if library.startswith("lib") else f"System/Library/Frameworks/{library}.framework"
        stub = sysroot / folder / f"{library}.tbd"
        stub.parent.mkdir(parents=True, exist_ok=True)
        stub.write_text(
            f"--- !tapi-tbd\ntbd-version: 4\ntargets: [arm64-macos]\ninstall-name: {install_name}\n"
            f"exports:\n  - targets: [arm64-macos]\n    symbols: {json.dumps(sorted(exports[library]))}\n...\n"
        )
    shutil.copy(OLD.folder / "lib/libc/darwin/libSystem.13.tbd", sysroot / "usr/lib/libSystem.tbd")
    return sysroot
