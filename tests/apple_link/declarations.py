"""What our Apple headers declare, as clang parses them."""

import json
import re
from dataclasses import dataclass, field

from .compilers import NEW
from .locations import output_of


@dataclass(frozen=True)
class Method:
    owner: str
    selector: str
    on_class: bool
    types: tuple[str, ...]  # the result's, then each parameter's

    def __str__(self):
        return f"{'+' if self.on_class else '-'}[{self.owner} {self.selector}]"


@dataclass(frozen=True)
class Enum:
    underlying_type: str
    values: dict[str, int]


@dataclass
class Declarations:
    methods: list[Method] = field(default_factory=list)
    enums: dict[str, Enum] = field(default_factory=dict)
    structs: dict[str, list[tuple[str, str]]] = field(default_factory=dict)  # each field's type and name
    root_selectors: set[str] = field(default_factory=set)  # of NSObject, whose header is the Objective-C runtime's own


def plain_type(spelling, owner):
    """One spelling for Objective-C's and metal-cpp's: `id<MTLBuffer>` and `const MTL::Buffer*` are `MTLBuffer*`."""
    if "^" in spelling or spelling.endswith("Handler"):
        return "block"
    spelling = re.sub(r"\b(const|class|_Nullable|_Nonnull)\b|::|\s", "", spelling)
    spelling = re.sub(r"\bid<(\w+)>", r"\1*", spelling)
    return {"BOOL": "bool", "instancetype": f"{owner}*"}.get(spelling, spelling)


def _children(node, kind):
    return [child for child in node.get("inner", []) if child.get("kind") == kind]


def _methods(container):
    owner = container.get("interface", container)["name"]  # a category adds to its interface
    for node in _children(container, "ObjCMethodDecl"):
        types = [node["returnType"], *(parameter["type"] for parameter in _children(node, "ParmVarDecl"))]
        yield Method(owner, node["name"], not node["instance"], tuple(plain_type(t["qualType"], owner) for t in types))


def _evaluated(node):
    if node["kind"] == "ConstantExpr":
        return int(node["value"])
    return next((value for child in node.get("inner", []) if (value := _evaluated(child)) is not None), None)


def _enum(node):
    values, value = {}, -1
    for constant in _children(node, "EnumConstantDecl"):
        given = _evaluated(constant)
        values[constant["name"]] = value = value + 1 if given is None else given
    return Enum(node.get("fixedUnderlyingType", {}).get("qualType", "int"), values)


def _top_level(node):
    for child in node["inner"]:
        yield from _top_level(child) if child["kind"] == "LinkageSpecDecl" and "inner" in child else [child]


def _parse(apple_headers, headers):
    command = (*NEW.front_end(apple_headers), "-mmacosx-version-min=14.0", "-xobjective-c++", "-std=c++20")
    includes = (f"-include{header}" for header in headers)
    dump = output_of(*command, *includes, "-fsyntax-only", "-Xclang", "-ast-dump=json", "/dev/null")
    return list(_top_level(json.loads(dump)))


def read(apple_headers):
    headers = sorted(apple_headers.glob("*/*.h"))
    named = set(re.findall(r"\b(?:NS|MTL|MPS)\w+", "".join(header.read_text() for header in headers)))
    declared, fields = Declarations(), []
    for node in _parse(apple_headers, headers):
        kind, name = node["kind"], node.get("name")
        if kind in {"ObjCInterfaceDecl", "ObjCProtocolDecl"} and name == "NSObject":
            declared.root_selectors |= {method.selector for method in _methods(node)}
        elif kind in {"ObjCInterfaceDecl", "ObjCProtocolDecl", "ObjCCategoryDecl"}:
            if node.get("interface", node)["name"] in named:
                declared.methods += _methods(node)
        elif kind == "EnumDecl" and name in named and "inner" in node:
            declared.enums[name] = _enum(node)
        elif kind == "TypedefDecl" and fields and name in named:
            declared.structs[name] = fields
        # An unnamed struct gets its name from the typedef that follows it.
        fields = [(member["type"]["qualType"], member.get("name")) for member in _children(node, "FieldDecl")]
        if fields and name in named:
            declared.structs[name] = fields
    return declared
