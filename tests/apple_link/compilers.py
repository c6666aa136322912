"""Commands that take the place of a Mac's `c++`, and accept the same flags.

Each is the plain clang driver inside a ziglang wheel, with that wheel's libc++ and Darwin libc headers.
"""

import shutil
from dataclasses import dataclass

from .locations import APPLE_HEADERS, PACKAGES


@dataclass(frozen=True)
class Clang:
    name: str
    libc_folders: tuple[str, ...]
    libcxx_configuration: tuple[str, ...]  # the wheels have no __config_site

    @property
    def folder(self):
        return PACKAGES / self.name / "ziglang"

    def front_end(self, apple_headers=APPLE_HEADERS):
        library = self.folder / "lib"
        folders = [
            apple_headers,
            library / "libcxx" / "include",
            library / "libcxxabi" / "include",
            library / "include",
            *(library / "libc" / "include" / name for name in self.libc_folders),
        ]
        return (
            *(str(self.folder / "zig"), "clang", "--driver-mode=g++", "--target=arm64-apple-darwin"),
            *("--start-no-unused-arguments", "-nostdinc", "--end-no-unused-arguments"),
            *(f"-isystem{folder}" for folder in folders),
            *(f"-D_LIBCPP_{setting}" for setting in ("ABI_VERSION=1", "ABI_NAMESPACE=__1", *self.libcxx_configuration)),
        )

    def command(self, sysroot, apple_headers, optimize):
        linker = shutil.which("ld64.lld-19")
        # -Xclang puts a flag after those of the recipe, so that it wins.
        compiling = ("-Xclang", "-sys-header-deps", *(() if optimize else ("-Xclang", "-O0")))
        linking = ("-isysroot", str(sysroot), "-fuse-ld=lld", f"--ld-path={linker}", "-mlinker-version=900")
        return (
            *self.front_end(apple_headers),
            *("--start-no-unused-arguments", *compiling, *linking, "-Wl,-fatal_warnings", "--end-no-unused-arguments"),
        )


OLD = Clang("clang-15", ("aarch64-macos.13-none", "any-macos.13-any", "any-macos-any"), ())
NEW = Clang(
    "clang-22",
    ("any-darwin-any",),
    (
        # As in Apple's copy: what the libc++ of the deployment target lacks is an error, or is avoided.
        "HAS_VENDOR_AVAILABILITY_ANNOTATIONS=1",
        *(f"HAS_{part}=1" for part in ("THREADS", "MONOTONIC_CLOCK", "TERMINAL", "FILESYSTEM", "RANDOM_DEVICE")),
        *(f"HAS_{part}=1" for part in ("LOCALIZATION", "UNICODE", "WIDE_CHARACTERS")),
        "PSTL_BACKEND_SERIAL",
        "HARDENING_MODE_DEFAULT=_LIBCPP_HARDENING_MODE_NONE",
        "ASSERTION_SEMANTIC_DEFAULT=_LIBCPP_ASSERTION_SEMANTIC_IGNORE",
    ),
)
