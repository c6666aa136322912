"""Puts the calls of include/checks.h into a kernel's LLVM IR.

The IR is inlined and has its scalars in registers, but is not yet optimized. So every access that the author wrote is
still there, with the alignment of its type, and none has been invented or moved across a condition.
"""

import re
from collections.abc import Iterator

from .places import Places
from .source import CompileError

# Clang's own checks cover what the IR no longer shows, such as the bounds of an array inside a struct.
CLANG_FLAGS = [
    "-fsanitize=array-bounds,signed-integer-overflow,integer-divide-by-zero,shift-exponent",
    *("-fsanitize-minimal-runtime", "-fno-sanitize-recover=all", "-fstrict-flex-arrays=3"),
    *("-gline-tables-only", "-fdebug-compilation-dir=/", "-Xclang", "-disable-llvm-passes"),
    *("-Xclang", "-disable-lifetime-markers"),  # no check reads them
]
# Bounds come before SROA, which silently drops an access at a constant offset outside its variable.
# The first mem2reg only leaves less to inline.
PASSES = "function(mem2reg),always-inline,function(mem2reg,bounds-checking,sroa)"

_OUT_OF_BOUNDS = ("out of bounds", "indexes outside an array, a vector or a variable")
_OVERFLOW = ("undefined arithmetic", "overflows a signed integer")
_FAILED_CHECKS = {
    "trap": _OUT_OF_BOUNDS,
    "out_of_bounds": _OUT_OF_BOUNDS,
    **{f"{operation}_overflow": _OVERFLOW for operation in ("add", "sub", "mul", "negate")},
    "divrem_overflow": ("undefined arithmetic", "divides an integer by zero, or the lowest one by -1"),
    "shift_out_of_bounds": ("undefined arithmetic", "shifts by a count that Metal would wrap and CUDA would not"),
}

_NAME = r'[%@](?:"[^"]*"|[-\w.$]+)'
_POINTER = rf"(?:{_NAME}|null|undef|poison|(?:getelementptr|inttoptr) [a-z ]*\((?:[^()]|\([^()]*\))*\))"
_TYPE = rf"(?:<.*?>|\{{.*?\}}|\[.*?\]+|{_NAME}|\w+)"
_FUNCTION = re.compile(rf"^(define [^@]*({_NAME}).*\n)((?:.*\n)*?)(?=^\}})", re.MULTILINE)
_DEFINITION = re.compile(rf"^  ({_NAME}) = (.*)", re.MULTILINE)
_CHECKED_LINE = re.compile(rf"^  (?:{_NAME} = )?(?P<instruction>(?:load|store|call void|[su]rem) .*)", re.MULTILINE)
_LOAD_OR_STORE = re.compile(
    rf"(?P<verb>load|store) (?:volatile )?(?P<type>{_TYPE}).*?, ptr (?P<pointer>{_POINTER}), align (?P<align>\d+)"
)
_BLOCK_OPERAND = re.compile(rf"ptr (?:align (\d+) )?({_POINTER}), ")
_ALLOCA = re.compile(r"alloca (.*), align \d+")
_ARITHMETIC = re.compile(r"(?P<verb>\w+) (?:exact )?(?P<type>i\d+) (?P<left>\S+), (?P<right>[^\s,]+)")
_FAILED_CHECK = re.compile(r"call void @(?:llvm\.(trap)|__ubsan_handle_(\w+)_minimal_abort)\(")
_THREADGROUP_VARIABLE = re.compile(
    rf'^({_NAME}) = (.*?)global (.*) undef(, (?:.*, )?section "threadgroup_memory")', re.MULTILINE
)
_GAP_BYTES = 4096  # around threadgroup variables, so that an overrun of one does not land in the next
_SCALAR_BITS = {"half": 16, "bfloat": 16, "float": 32, "ptr": 64}
_MACHINE = "@_ZN9simulator7machineE"
_OWN_FUNCTIONS = ("@simulator_", "@_ZN9simulator")


def instrument(module: str) -> str:
    """Raises CompileError for arithmetic that Apple's compiler is known to get wrong."""
    shared = _Module(module)
    module = _FUNCTION.sub(
        lambda match: (
            match[0] if match[2].startswith(_OWN_FUNCTIONS) else match[1] + _Function(shared, match[3]).text()
        ),
        module,
    )
    module = _FAILED_CHECK.sub("call void @llvm.trap(", module)  # each now follows a report, and is never reached
    module = _THREADGROUP_VARIABLE.sub(rf"\1 = \2global {{ \3, [{_GAP_BYTES} x i8] }} undef\4", module)
    if "declare void @llvm.trap(" not in module:
        module += "declare void @llvm.trap()\n"
    # Without this flag LLVM drops the debug locations, which have served their purpose.
    return module.replace('"Debug Info Version"', '"unused"') + "\n".join(shared.new_globals())


def _size_of(type_name: str) -> str:
    """An i64 operand: the bytes that an access to the type touches."""
    if simple := re.fullmatch(r"(?:<(\d+) x )?(\w+)>?", type_name):
        bits = _SCALAR_BITS.get(simple[2]) or int(simple[2].removeprefix("i"))
        return str((int(simple[1] or 1) * bits + 7) // 8)
    return f"ptrtoint (ptr getelementptr ({type_name}, ptr null, i32 1) to i64)"


class _Module:
    def __init__(self, text: str) -> None:
        self.places = Places(text)
        self.threadgroup_types = {match[1]: match[3] for match in _THREADGROUP_VARIABLE.finditer(text)}
        self._strings: dict[str, str] = {}

    def string(self, text: str) -> str:
        return "ptr " + self._strings.setdefault(text, f"@simulator.string.{len(self._strings)}")

    def new_globals(self) -> Iterator[str]:
        for text, name in self._strings.items():
            yield f'{name} = private constant [{len(text) + 1} x i8] c"{text}\\00"'
        for number, (name, type_name) in enumerate(self.threadgroup_types.items()):
            variable = f"{{ ptr, i64 }} {{ ptr {name}, i64 {_size_of(type_name)} }}"
            yield f'@simulator.variable.{number} = hidden global {variable}, section "threadgroup_variables", align 8'


class _Function:
    def __init__(self, module: _Module, body: str) -> None:
        self._module = module
        self._body = body
        self._definitions = dict(_DEFINITION.findall(body))

    def text(self) -> str:
        return _CHECKED_LINE.sub(lambda line: "".join(self._checks(line["instruction"])) + line[0], self._body)

    def _checks(self, instruction: str) -> Iterator[str]:
        if instruction.startswith(("load ", "store ")):
            if not (access := _LOAD_OR_STORE.match(instruction)):
                raise RuntimeError(f"the simulator cannot check this access: {instruction}")
            size, writes = _size_of(access["type"]), access["verb"] == "store"
            yield from self._check_access(instruction, access["pointer"], size, access["align"], writes)
        elif instruction.startswith("call void @llvm.mem"):
            size = re.search(r"i64 (\S+), i1 ", instruction)[1]
            for position, (align, pointer) in reversed(list(enumerate(_BLOCK_OPERAND.findall(instruction)))):
                yield from self._check_access(instruction, pointer, size, align or "1", writes=position == 0)
        elif failed := _FAILED_CHECK.match(instruction):
            yield self._call("report", instruction, *map(self._module.string, _FAILED_CHECKS[failed[1] or failed[2]]))
        elif instruction.startswith(("srem i", "urem i")):
            yield from self._check_remainder(instruction)

    def _check_access(self, instruction: str, pointer: str, size: str, align: str, writes: bool) -> Iterator[str]:
        root, is_indexed = self._root(pointer)
        access = f"ptr {pointer}, i64 {size}, i64 {align}"
        if local := _ALLOCA.match(self._definitions.get(root, "")):
            if is_indexed:
                yield self._call("check_local", instruction, access, f"ptr {root}, i64 {_size_of(local[1])}")
        elif not root.startswith("@") or root in self._module.threadgroup_types:
            yield self._call("check_write" if writes else "check_read", instruction, access)

    def _root(self, pointer: str) -> tuple[str, bool]:
        """What a pointer is an offset from, and whether the offset varies. The runner's data all counts as one."""
        definition = self._definitions.get(pointer, pointer)
        if definition.startswith("getelementptr "):
            base = re.search(rf", ptr ({_POINTER})(.*)", definition)
            root, is_indexed = self._root(base[1])
            return root, is_indexed or "%" in base[2]
        if (
            definition.startswith("load ptr,")
            and self._root(_LOAD_OR_STORE.match(definition)["pointer"])[0] == _MACHINE
        ):
            return _MACHINE, False
        return pointer, False

    def _check_remainder(self, instruction: str) -> Iterator[str]:
        remainder = _ARITHMETIC.match(instruction)
        left = self._definitions.get(remainder["left"], "")
        while conversion := re.match(r"(?:sext|zext|trunc) .*?(%\S+) to ", left):
            left = self._definitions.get(conversion[1], "")
        # With two literal divisors the form is in PyTorch's own attention kernels, so that much is taken to work.
        if re.match(r"[su]div ", left) and "%" in _ARITHMETIC.match(left)["right"] + remainder["right"]:
            place = self._module.places.of(instruction)
            raise CompileError(f"{place}: error: Apple's compiler can miscompile (x / A) % B; subtract instead")
        if remainder["verb"] == "srem":
            operands = (f"{remainder['type']} {remainder[side]}" for side in ("left", "right"))
            yield self._call(f"check_remainder_{remainder['type']}", instruction, *operands)

    def _call(self, check: str, instruction: str, *arguments: str) -> str:
        place = self._module.string(self._module.places.of(instruction))
        return f"  call void @simulator_{check}({', '.join(arguments)}, {place})\n"
