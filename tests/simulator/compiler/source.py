"""A preprocessed Metal source, and the way back from a place in it to the file and line that its author knows."""

import bisect
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

_LINE_MARKER = re.compile(r'^# (\d+) "(.*)"([ \d]*)$', re.MULTILINE)
_DIRECTIVE_OR_LITERAL = re.compile(r"""^#.*|"(?:\\.|[^"\\\n])*"|(?<!\w)'(?:\\.|[^'\\\n])*'""", re.MULTILINE)
_SYSTEM_HEADER_FLAG = "3"


class CompileError(Exception):
    """The source is rejected; the message is in a compiler's format."""


class Edit(NamedTuple):
    start: int
    end: int
    replacement: str


@dataclass(frozen=True)
class _Region:
    start: int
    first_line: int
    file: str
    is_library: bool


def blank(text: str) -> str:
    """Spaces in place of everything but line breaks, so that offsets and line numbers hold."""
    return "\n".join(" " * len(line) for line in text.split("\n"))


class Source:
    """`text` is the whole translation unit; `code` is the same with all but the author's own tokens blanked."""

    def __init__(self, text: str) -> None:
        self.text = text
        self._line_starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self._regions = [
            _Region(marker.end() + 1, int(marker[1]), marker[2], _SYSTEM_HEADER_FLAG in marker[3].split())
            for marker in _LINE_MARKER.finditer(text)
        ]
        ends = [region.start for region in self._regions[1:]] + [len(text)]
        self.code = blank(text[: self._regions[0].start]) + "".join(
            blank(text[region.start : end])
            if region.is_library
            else _DIRECTIVE_OR_LITERAL.sub(lambda match: blank(match[0]), text[region.start : end])
            for region, end in zip(self._regions, ends, strict=True)
        )

    def find(self, pattern: str, start: int = 0, end: int | None = None) -> Iterator[re.Match[str]]:
        return re.compile(pattern).finditer(self.code, start, len(self.code) if end is None else end)

    def closing(self, opening: int) -> int:
        """The offset of the bracket that closes the one at `opening`."""
        depth = 0
        for bracket in self.find(r"[][(){}]", opening):
            depth += 1 if bracket[0] in "([{" else -1
            if depth == 0:
                return bracket.start()
        raise self.error(opening, "this bracket is never closed")

    def offset(self, line: int, column: int) -> int:
        return self._line_starts[line - 1] + column - 1

    def is_library(self, offset: int) -> bool:
        return self._region(offset).is_library

    def place(self, offset: int) -> tuple[str, int]:
        region = self._region(offset)
        return region.file, region.first_line + self.text.count("\n", region.start, offset)

    def error(self, offset: int, message: str) -> CompileError:
        file, line = self.place(offset)
        line_start = self.text.rfind("\n", 0, offset) + 1
        quoted = self.text[line_start:].partition("\n")[0]
        return CompileError(f"{file}:{line}: error: {message}\n{quoted}\n{' ' * (offset - line_start)}^")

    def edited(self, edits: list[Edit]) -> "Source":
        """A copy with the edits made. Line markers and breaks inside an edit are kept, after its replacement."""
        pieces, position = [], 0
        for start, end, replacement in sorted(edits):
            line_breaks = "".join(re.findall(r"\n(?:# .*)?", self.text[start:end]))
            pieces += [self.text[position:start], replacement, line_breaks]
            position = end
        return Source("".join(pieces) + self.text[position:])

    def _region(self, offset: int) -> _Region:
        return self._regions[max(bisect.bisect_right(self._regions, offset, key=lambda region: region.start) - 1, 0)]
