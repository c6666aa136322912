"""Reads the kernel's signature, and writes the code through which the runner calls it."""

import itertools
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from .source import Source

BUFFER_SLOTS = 31
DEFAULT_MAX_THREADS = "1024"
MIN_MAX_THREADS = 64

# The fields of ThreadState in runner/kernel_abi.h.
POSITION_ATTRIBUTES = (
    "thread_position_in_grid",
    "thread_position_in_threadgroup",
    "threadgroup_position_in_grid",
    "threadgroups_per_grid",
    "threads_per_grid",
    "threads_per_threadgroup",
    "thread_index_in_threadgroup",
    "thread_index_in_simdgroup",
    "simdgroup_index_in_threadgroup",
    "simdgroups_per_threadgroup",
    "threads_per_simdgroup",
)

_KERNEL = r"(?P<attributes>(?:\[\[[^;{}]*?\]\]\s*|\bkernel\s+)+)void\s+(?P<name>\w+)\s*\("
_PARAMETER = re.compile(
    r"(?P<type>.*?)\s*\b(?P<name>\w+)\s*(?:\[\[\s*(?P<attribute>\w+)\s*(?:\((?P<index>.*)\))?\s*\]\])?", re.DOTALL
)


@dataclass(frozen=True)
class Parameter:
    type: str
    name: str
    attribute: str
    index: str | None  # a constant expression, for buffers


@dataclass(frozen=True)
class KernelDefinition:
    name: str
    is_template: bool
    attributes: range
    parameters: range
    body: range


def find_kernels(source: Source) -> Iterator[KernelDefinition]:
    for head in source.find(_KERNEL):
        if not re.search(r"\bkernel\b", head["attributes"]):
            continue
        parameters_end = source.closing(head.end() - 1)
        body_start = next(source.find(r"\S|$", parameters_end + 1))
        if body_start[0] == "{":
            yield KernelDefinition(
                name=head["name"],
                is_template=source.code[: head.start()].rstrip().endswith(">"),
                attributes=range(*head.span("attributes")),
                parameters=range(head.end(), parameters_end),
                body=range(body_start.start(), source.closing(body_start.start()) + 1),
            )


def entry_point(source: Source, kernel: KernelDefinition) -> str:
    """C++ that exports the kernel as a `simulator::Kernel`. It belongs right after the kernel, in its namespace."""
    parameters = [_parse_parameter(source, span) for span in _split_parameters(source, kernel.parameters)]
    parameters = _with_buffers_numbered(source, kernel, parameters)
    buffers = [parameter for parameter in parameters if parameter.attribute == "buffer"]

    checks = [
        f'static_assert(unsigned({buffer.index}) < {BUFFER_SLOTS}, "{buffer.name}: there is no such buffer slot");'
        for buffer in buffers
    ] + [
        f'static_assert(int({buffer.index}) != int({other.index}), "{other.name} and {buffer.name} share a slot");'
        for position, buffer in enumerate(buffers)
        for other in buffers[:position]
    ]
    reason = f"a bound of fewer than {MIN_MAX_THREADS} threads is reported to miscompile"
    checks.append(f'static_assert({_max_threads(source, kernel)} >= {MIN_MAX_THREADS}, "{reason}");')
    descriptions = "".join(
        f'simulator::Buffer<{buffer.type}>::describe("{buffer.name}", {buffer.index}, '
        f"{int('constant' in _words(buffer.type))}),\n"
        for buffer in buffers
    )
    arguments = ",\n".join(
        f"simulator::Buffer<{parameter.type}>::bind(simulator_buffers[{parameter.index}])"
        if parameter.attribute == "buffer"
        else f"simulator::Position<__remove_cv({parameter.type})>::bind("
        f"simulator::machine->running->{parameter.attribute})"
        for parameter in parameters
    )
    return "\n".join(
        [
            *checks,
            f"static constexpr simulator::BufferArgument simulator_arguments[] = {{{descriptions} {{}}}};",
            f"static void simulator_run_thread(void* const* simulator_buffers) {{ {kernel.name}({arguments}); }}",
            'extern "C" __attribute__((visibility("default"))) constexpr simulator::Kernel simulator_kernel = {',
            f'"{kernel.name}", {_max_threads(source, kernel)}, simulator_arguments, simulator_run_thread,',
            "&simulator::machine, {simulator_threadgroup_begin, simulator_threadgroup_end},",
            "{simulator_variables_begin, simulator_variables_end}, {__ehdr_start, _end},",
            "{simulator_constants_begin, simulator_constants_end},",
            "{simulator_initializers_begin, simulator_initializers_end}};",
        ]
    )


def _with_buffers_numbered(source: Source, kernel: KernelDefinition, parameters: list[Parameter]) -> list[Parameter]:
    """Metal gives a buffer that has no index the first free one."""
    if len({parameter.index is None for parameter in parameters if parameter.attribute == "buffer"}) > 1:
        raise source.error(kernel.parameters.start, "the simulator needs an index on every buffer or on none")
    indices = map(str, itertools.count())
    return [
        replace(parameter, index=parameter.index or next(indices)) if parameter.attribute == "buffer" else parameter
        for parameter in parameters
    ]


def _words(text: str) -> set[str]:
    return set(re.findall(r"\w+", text))


def _max_threads(source: Source, kernel: KernelDefinition) -> str:
    for call in source.find(r"max_total_threads_per_threadgroup\s*\(", kernel.attributes.start, kernel.attributes.stop):
        return " ".join(source.code[call.end() - 1 : source.closing(call.end() - 1) + 1].split())
    return DEFAULT_MAX_THREADS


def _split_parameters(source: Source, parameters: range) -> Iterator[range]:
    start, brackets, angles = parameters.start, 0, 0
    for token in source.find(r"[][()<>,]", parameters.start, parameters.stop):
        brackets += (token[0] in "([") - (token[0] in ")]")
        if brackets == 0:
            angles += (token[0] == "<") - (token[0] == ">")
            if token[0] == "," and angles == 0:
                yield range(start, token.start())
                start = token.end()
    if source.code[start : parameters.stop].strip():
        yield range(start, parameters.stop)


def _parse_parameter(source: Source, span: range) -> Parameter:
    start = next(source.find(r"\S", span.start)).start()
    match = _PARAMETER.fullmatch(" ".join(source.code[span.start : span.stop].split()))
    if not match or (match["attribute"] == "buffer") != bool(match["index"]):
        raise source.error(start, "the simulator needs a name, and at most one attribute, on a parameter")
    parameter = Parameter(**match.groupdict() | {"attribute": match["attribute"] or "buffer"})
    if parameter.attribute == "buffer":
        if not _words(parameter.type) & {"device", "constant"} or not re.search(r"[*&]", parameter.type):
            raise source.error(start, "a buffer argument must be a device or constant pointer or reference")
    elif parameter.attribute not in POSITION_ATTRIBUTES:
        raise source.error(start, f"unknown attribute '{parameter.attribute}'")
    return parameter
