"""Holds our declarations of Apple's API to metal-cpp and pyobjc."""

from . import metal_cpp, pyobjc

_ENCODINGS = {
    "void": "v",
    "bool": "Z",
    "int": "i",
    "float": "f",
    "double": "d",
    "uint32_t": "I",
    "uint64_t": "Q",
    "NSInteger": "q",
    "NSUInteger": "Q",
    "void*": "^v",
    "char*": "^t",
    "block": "@?",
}


def faults(declared):
    for method in declared.methods:
        yield from _method_faults(method, declared)
    for name, enum in declared.enums.items():
        yield from _enum_faults(name, enum)
    for name, fields in declared.structs.items():
        ours, theirs = (_encoding(name, declared), [field for _, field in fields]), pyobjc.structs().get(name)
        if ours != theirs:
            yield f"{name} is laid out as {ours}, but pyobjc has {theirs}"


def _encoding(spelling, declared):
    if spelling in _ENCODINGS:
        return _ENCODINGS[spelling]
    if enum := declared.enums.get(spelling):
        return _encoding(enum.underlying_type, declared)
    if fields := declared.structs.get(spelling):
        return f"{{{spelling}={''.join(_encoding(field_type, declared) for field_type, _ in fields)}}}"
    if not spelling.endswith("*"):
        return f"<{spelling}>"  # matches nothing, so an unknown type is reported
    is_object = spelling.count("*") == 1 and spelling[:-1] not in {*_ENCODINGS, *declared.enums, *declared.structs}
    return "@" if is_object else "^" + _encoding(spelling[:-1], declared)


def _method_faults(method, declared):
    wrappers = metal_cpp.methods(method.owner, method.selector)
    if wrappers and not any((other.on_class, other.types) == (method.on_class, method.types) for other in wrappers):
        yield f"{method} has the types {method.types}, but metal-cpp has {wrappers[0]} with {wrappers[0].types}"

    signatures = pyobjc.signatures(method.owner, method.selector)
    ours = dict(enumerate(_encoding(spelling, declared) for spelling in method.types))
    if signatures and not any(signature.items() <= ours.items() for signature in signatures):
        yield f"{method} is encoded as {ours}, but pyobjc has {signatures[0]}"

    # metal-cpp wraps all of Metal and only a little of Foundation. pyobjc cannot tell one protocol from another.
    if not wrappers and not (method.owner.startswith("NS") and signatures):
        yield f"{method} is not in Apple's API"


def _enum_faults(name, enum):
    wrapped = metal_cpp.enums().get(name)
    if wrapped is None:
        yield f"{name} is not in metal-cpp"
        return
    if enum.underlying_type != wrapped.underlying_type:
        yield f"{name} is based on {enum.underlying_type}, but metal-cpp has {wrapped.underlying_type}"
    for constant, value in enum.values.items():
        for reference, values in (("metal-cpp", wrapped.values), ("pyobjc", pyobjc.enum_values())):
            if values.get(constant) != value:
                yield f"{constant} is {value}, but {reference} has {values.get(constant)}"
