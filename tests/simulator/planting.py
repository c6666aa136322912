"""Plants faults in the extension's real source. A fault stays for the life of the process, so use a fresh one."""

import ctypes
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

from . import build, stand_in, toolchain

EXTENSION = toolchain.CHECKOUT / "mps_ops"

_SourceFilter = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_char_p)
_kept_alive: list[object] = []


def replace_once(text: str, old: str, new: str) -> str:
    assert text.count(old) == 1, f"the patch no longer applies: {old!r} occurs {text.count(old)} times"
    return text.replace(old, new)


def filter_kernel_sources(change: Callable[[str], str]) -> None:
    """Passes each source given to newLibraryWithSource through `change`. Only this thread may compile from now on."""

    def call(source: bytes) -> int:
        _kept_alive.append(ctypes.create_string_buffer(change(source.decode()).encode()))
        return ctypes.addressof(_kept_alive[-1])

    _kept_alive.append(_SourceFilter(call))
    stand_in.library().simulator_set_source_filter(_kept_alive[-1])


def patch_kernels(file: str, line: int, old: str, new: str) -> None:
    """Replaces `old` on that line of a file of kernels/, in every library that includes the file."""
    original = next(EXTENSION.glob(f"kernels/*/{file}")).read_text().splitlines()[line - 1]
    patched = replace_once(original, old, new)

    def change(source: str) -> str:
        lines, place = source.split("\n"), ("", 0)
        for index, text in enumerate(lines):
            if place == (file, line) and text == original:
                lines[index] = patched
            marker = re.fullmatch(r'#line (\d+) "(.*)"', text)
            place = (marker[2], int(marker[1])) if marker else (place[0], place[1] + 1)
        return "\n".join(lines)

    filter_kernel_sources(change)


def patch_back_end(file: str, old: str, new: str) -> None:
    """Loads the Metal back end again, with `old` replaced in one file of metal/. It takes the first one's place."""
    from torch_fm_attn._extension import library_path

    others = [path for path in EXTENSION.glob("metal/*.mm") if path.name != file]
    with tempfile.TemporaryDirectory() as folder:
        patched = Path(folder) / file
        patched.write_text(replace_once((EXTENSION / "metal" / file).read_text(), old, new))
        ctypes.CDLL(str(build.client([patched, *others], EXTENSION, [library_path])))
