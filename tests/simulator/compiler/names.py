"""The names that the simulator's standard library offers, and those that a source declares beside them."""

import json
import re
from collections.abc import Iterator
from typing import Any

from . import _METAL_AS_CXX, _clang, _preprocessed, translated
from .translate import METAL_ATTRIBUTES

_VERSION = 400  # its library contains that of 3.1
_HEADERS = ("metal_stdlib", "metal_tensor", "MetalPerformancePrimitives/MetalPerformancePrimitives.h")
_INCLUDES = [f"#include <{header}>" for header in _HEADERS]
_LIBRARY = "\n".join(_INCLUDES)
_UNWRITTEN_NAMESPACES = {"metal", "mpp", "tensor_ops"}  # their members are listed without a prefix
_NAMESPACES = {"NamespaceDecl", "LinkageSpecDecl"}
_METHODS = {"CXXMethodDecl", "FunctionTemplateDecl"}
_NOT_NAMES = {"UsingDirectiveDecl", "ClassTemplateSpecializationDecl", "AccessSpecDecl"}

Node = dict[str, Any]


def library_names() -> set[str]:
    """Everything of Metal's that a kernel can name, as `exp2`, `fast::exp2`, `.thread_elements` or `[[buffer]]`."""
    macros = re.findall(r"#define (\w+)", _preprocessed(_LIBRARY, _VERSION, "-dM"))
    declarations = _declarations(_preprocessed(_LIBRARY, _VERSION))
    names = {*_INCLUDES, *macros, *_offered(declarations, ""), *(f"[[{name}]]" for name in METAL_ATTRIBUTES)}
    return {name for name in names if not re.match(r"(?i)_|simulator", name)}


def global_names(text: str) -> set[str]:
    """What the source declares outside functions and classes, in any namespace but the library's."""
    source = translated(text, _VERSION)
    return {
        node["name"]
        for node in _namespace_members(_declarations(source.text))
        if not source.is_library(node["loc"].get("expansionLoc", node["loc"])["offset"])
    }


def _declarations(preprocessed: str) -> list[Node]:
    flags = [*_METAL_AS_CXX, "-fsyntax-only", "-Xclang", "-ast-dump=json"]
    return json.loads(_clang(_VERSION, flags, preprocessed))["inner"]


def _is_named(node: Node) -> bool:
    return bool(node.get("name")) and not node.get("isImplicit") and node["kind"] not in _NOT_NAMES


def _namespace_members(nodes: list[Node]) -> Iterator[Node]:
    for node in nodes:
        if _is_named(node) and node["kind"].endswith("Decl") and "parentDeclContextId" not in node:
            yield node
        if node["kind"] in _NAMESPACES or (node["kind"] == "EnumDecl" and "scopedEnumTag" not in node):
            yield from _namespace_members(node.get("inner", []))


def _offered(nodes: list[Node], prefix: str) -> Iterator[str]:
    for node in filter(_is_named, nodes):
        name, inner = node["name"], node.get("inner", [])
        if name == "simulator" or not name.isidentifier():
            continue
        if name in _UNWRITTEN_NAMESPACES:
            yield from _offered(inner, "")
            continue
        yield prefix + name
        if node["kind"] in {"NamespaceDecl", "EnumDecl"}:
            yield from _offered(inner, f"{name}::")
        elif node["kind"] == "ClassTemplateDecl":
            record = next(child for child in inner if child["kind"] == "CXXRecordDecl")
            methods = (member["name"] for member in record.get("inner", []) if member["kind"] in _METHODS)
            yield from (f".{method}" for method in methods if method.isidentifier())
