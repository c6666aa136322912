"""Apple's API as metal-cpp, Apple's own C++ wrapper, records it: every wrapper function sends one selector."""

import functools
import re
from collections import defaultdict

from .declarations import Enum, Method, plain_type
from .locations import REFERENCES

_FUNCTION = re.compile(r"^_\w+_INLINE ([^\n(]*?) ?(MTL|NS)::(\w+)::\w+\(([^\n]*)\)[ \w]*\n\{\n(.*?)^\}", re.S | re.M)


@functools.cache
def _headers():
    """Each header's text, with the prefix that its names have in Objective-C."""
    root = REFERENCES / "mlx" / "include" / "metal_cpp"
    return [
        (prefix, path.read_text())
        for prefix, folder in (("MTL", "Metal"), ("NS", "Foundation"))
        for path in sorted((root / folder).glob("*.hpp"))
    ]


def _find(pattern):
    return [(prefix, match) for prefix, text in _headers() for match in re.findall(pattern, text)]


def classes():
    return {name for _, name in _find(r"_PRIVATE_DEF_CLS\((\w+)\);")}


def _qualified(spelling, prefix):
    """Inside its namespace, metal-cpp leaves the prefix out."""
    return re.sub(r"(?<![\w:])(?!MTL|NS)(?=[A-Z])", prefix, spelling)


@functools.cache
def _methods():
    selectors = dict(match for _, match in _find(r'_PRIVATE_DEF_SEL\((\w+),\s*"(.+)"\)'))
    methods = defaultdict(list)
    for _, (result, prefix, name, parameters, body) in _find(_FUNCTION):
        # A comma inside parentheses belongs to a block's type.
        declarators = re.findall(r"(?:\([^)]*\)|[^,])+", parameters)
        spellings = [result, *(re.sub(r"\w+$", "", declarator) for declarator in declarators)]
        owner = prefix + name
        types = tuple(plain_type(_qualified(spelling, prefix), owner) for spelling in spellings)
        for key in re.findall(r"_PRIVATE_SEL\((\w+)\)", body)[:1]:
            if key in selectors:
                methods[owner, selectors[key]].append(Method(owner, selectors[key], "_PRIVATE_CLS" in body, types))
    return methods


@functools.cache
def _bases():
    found = _find(r"class (\w+) : public [\w:]+<\w+, ([\w:]+)>")
    return {prefix + name: _qualified(base, prefix).replace("::", "") for prefix, (name, base) in found}


def methods(owner, selector):
    """The wrappers that send `selector` to `owner` or to what it inherits from."""
    inherited = methods(_bases()[owner], selector) if owner in _bases() else []
    return _methods().get((owner, selector), []) + inherited


@functools.cache
def enums():
    return {
        prefix + name: Enum(
            plain_type(_qualified(underlying, prefix), None),
            {prefix + constant: _integer(value) for constant, value in re.findall(r"(\w+) = ([-\w <]+),", body)},
        )
        for prefix, (underlying, name, body) in _find(r"_(?:ENUM|OPTIONS)\(([\w:]+), (\w+)\) *\{([^}]*)\}")
    }


def _integer(expression):
    match = re.fullmatch(r"(-?\d+)[UL]*(?: << (\d+))?", expression)
    return int(match[1]) << int(match[2] or 0) if match else expression
