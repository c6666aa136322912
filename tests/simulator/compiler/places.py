"""Reads LLVM's debug locations back into the files and lines that a kernel's author knows."""

import re
from collections.abc import Iterator

from .. import toolchain
from .translate import ENTRY_POINT_FILE

_LOCATION = re.compile(r"^(!\d+) = .*!DILocation\(line: (\d+),.*? scope: (!\d+)(?:, inlinedAt: (!\d+))?", re.MULTILINE)
_SCOPE = re.compile(r"^(!\d+) = .*!DI(?:Subprogram|LexicalBlock\w*)\(.*?\bfile: (!\d+)", re.MULTILINE)
_FILE = re.compile(r'^(!\d+) = !DIFile\(filename: "(.*?)"', re.MULTILINE)


class Places:
    def __init__(self, module: str) -> None:
        self._locations = {name: rest for name, *rest in _LOCATION.findall(module)}
        files = dict(_FILE.findall(module))
        self._files = {scope: files[file] for scope, file in _SCOPE.findall(module)}

    def of(self, instruction: str) -> str:
        """The instruction's line, then those of the calls that it was inlined through. The library's are left out."""
        location = re.search(r"!dbg (!\d+)", instruction)
        return " in ".join(dict.fromkeys(self._frames(location[1] if location else ""))) or "an unknown line"

    def _frames(self, location: str) -> Iterator[str]:
        while location:
            line, scope, location = self._locations[location]
            file = self._files[scope]
            if line != "0" and file != ENTRY_POINT_FILE and not file.startswith(str(toolchain.SIMULATOR)):
                yield f"{file}:{line}"
