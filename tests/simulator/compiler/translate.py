"""Rewrites the few Metal constructs that macros cannot turn into C++. Every other token stays where it was."""

import re
from collections.abc import Iterator

from .entry_point import POSITION_ATTRIBUTES, KernelDefinition, entry_point, find_kernels
from .source import CompileError, Edit, Source, blank

ENTRY_POINT_FILE = "entry point"

_FUNCTION_CONSTANT = (
    r"(?:\b(?:static|const)\s+)*\bconstant\s+(?:const\s+)?(?P<type>\w+)\s+(?P<name>\w+)\s*"
    r"\[\[\s*function_constant\s*\((?P<index>[^;]*)\)\s*\]\]\s*;"
)
# A declaration that starts with `threadgroup` and declares no pointer or reference. Array bounds may multiply.
_THREADGROUP_VARIABLE = r"(?<=[;{}])\s*(?P<start>)threadgroup\s(?:<[^;]*>|\[[^;]*\]|[^;*&=(<[])+(?P<end>);"
_THREADGROUP_STORAGE = '__attribute__((used, loader_uninitialized, section("threadgroup_memory"))) static '
METAL_ATTRIBUTES = {"kernel", "buffer", "function_constant", "max_total_threads_per_threadgroup", *POSITION_ATTRIBUTES}
_CXX_ATTRIBUTES = {"maybe_unused", "deprecated", "noreturn"}


def translate(source: Source) -> Source:
    kernels = list(find_kernels(source))
    entries = [kernel for kernel in kernels if not kernel.is_template]
    if len(entries) != 1:
        raise CompileError(f"error: the simulator needs one non-template kernel in a library, not {len(entries)}")
    edits = [*_function_constants(source), _append_entry_point(source, entries[0])]
    for kernel in kernels:
        edits += _threadgroup_variables(source, kernel)
        keywords = source.find(r"\[\[.*?\]\]|(?P<bare>\bkernel\b)", kernel.attributes.start, kernel.attributes.stop)
        edits += [Edit(*keyword.span(), "") for keyword in keywords if keyword["bare"]]
    source = source.edited(edits)
    return source.edited(list(_attributes(source)))


def without_unroll_pragmas(source: Source) -> str:
    """Unrolling a kernel in full would multiply its compile time and change no result."""
    return re.sub(
        r"^ *#pragma (?:clang loop unroll|unroll).*",
        lambda pragma: pragma[0] if source.is_library(pragma.start()) else blank(pragma[0]),
        source.text,
        flags=re.MULTILINE,
    )


def _function_constants(source: Source) -> Iterator[Edit]:
    # As references to variables they are no constant expressions, and one compile serves every pipeline.
    for match in source.find(_FUNCTION_CONSTANT):
        variable = f"simulator::function_constant<({match['index']}), {match['type']}>.value"
        declaration = f"static constant volatile {match['type']}& {match['name']} = {variable};"
        yield Edit(*match.span(), " ".join(declaration.split()))


def _threadgroup_variables(source: Source, kernel: KernelDefinition) -> Iterator[Edit]:
    for match in source.find(_THREADGROUP_VARIABLE, kernel.body.start, kernel.body.stop):
        yield Edit(match.start("start"), match.start("start"), _THREADGROUP_STORAGE)


def _attributes(source: Source) -> Iterator[Edit]:
    for opening in source.find(r"\[\["):
        end = source.closing(opening.start()) + 1
        names = re.findall(
            r"(?:^\[\[|,)\s*([\w:]+)", re.sub(r"(?s)\(.*?\)(?=\s*[,\]])", "", source.code[opening.start() : end])
        )
        for name in names:
            if name not in METAL_ATTRIBUTES | _CXX_ATTRIBUTES or name == "function_constant":  # the valid ones are gone
                raise source.error(opening.start(), f"unknown or misplaced attribute '{name}'")
        yield Edit(opening.start(), end, "")


def _append_entry_point(source: Source, kernel: KernelDefinition) -> Edit:
    file, line = source.place(kernel.body.stop)
    code = f'\n# 1 "{ENTRY_POINT_FILE}" 3\n{entry_point(source, kernel)}\n# {line} "{file}"\n'
    return Edit(kernel.body.stop, kernel.body.stop, code)
