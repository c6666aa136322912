"""Imports run one way, and other libraries' private names stay in `_compat`."""

import ast
import graphlib
import subprocess
import sys

import pytest
from support import ROOT

PACKAGE = ROOT / "torch_fm_attn"

# From the bottom up. A part may import only those on earlier lines.
LAYERS = [
    {"_compat", "reference", "_old_pickles", "_stand_ins"},
    {"_extension"},
    {"_dispatch"},
    {"_flex", "_functional", "ops", "distributed"},
    {"_kv_cache", "flash_attn"},
    {"_sdpa"},
    {"hf", "xformers", "_tuner"},
    {"_selftest", "_run"},
    {"__main__", "__init__"},
]
LAYER_OF = {part: height for height, parts in enumerate(LAYERS) for part in parts}

# The rules for DTensors are loaded when the first one arrives, since importing them takes a second.
LOADED_LATE = {"_dispatch.sharding"}


def name_of(path):
    return ".".join(path.relative_to(PACKAGE).with_suffix("").parts)


MODULES = {name_of(path): ast.parse(path.read_text()) for path in sorted(PACKAGE.rglob("*.py"))}


def own_imports(name, tree):
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and node.level:
            base = name.split(".")[: -node.level] + (node.module.split(".") if node.module else [])
            for alias in node.names:
                candidates = [*base, alias.name], [*base, alias.name, "__init__"], base, [*base, "__init__"]
                yield next(found for found in map(".".join, candidates) if found in MODULES)


def upward_imports(modules):
    def part(name):
        return name.partition(".")[0]

    pairs = [(name, imported) for name, tree in modules.items() for imported in own_imports(name, tree)]
    return [(a, b) for a, b in pairs if part(a) != part(b) and LAYER_OF[part(b)] >= LAYER_OF[part(a)]]


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def foreign_private_names(modules):
    """A private attribute is ours if the package defines a function or assigns to an attribute of that name."""
    nodes = [node for tree in MODULES.values() for node in ast.walk(tree)]
    ours = {node.name for node in nodes if isinstance(node, ast.FunctionDef)} - {"_apply"}
    ours |= {node.attr for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)}
    members = [line for node in nodes if isinstance(node, ast.ClassDef) for line in node.body]
    fields = [part for line in members for part in ast.iter_child_nodes(line)]
    ours |= {field.id for field in fields if isinstance(field, ast.Name) and isinstance(field.ctx, ast.Store)}
    for name, tree in modules.items():
        for node in ast.walk(tree):
            if isinstance(node, ast.Attribute):
                if (is_private(node.attr) and node.attr not in ours) or node.attr in ("__code__", "__closure__"):
                    yield name, node.attr
            elif isinstance(node, ast.Import) or (isinstance(node, ast.ImportFrom) and not node.level):
                words = ".".join([getattr(node, "module", ""), *(alias.name for alias in node.names)]).split(".")
                yield from ((name, word) for word in words if is_private(word))


def test_no_part_imports_one_above_or_beside_it():
    assert upward_imports(MODULES) == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {name: set(own_imports(name, tree)) - LOADED_LATE for name, tree in MODULES.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == MODULES.keys()


def test_private_names_of_other_libraries_are_in_compat_alone():
    outside = {name: tree for name, tree in MODULES.items() if not name.startswith("_compat.")}
    assert list(foreign_private_names(outside)) == []


@pytest.mark.parametrize(
    ("check", "code"),
    [
        (upward_imports, "from .._kv_cache.cache import KVCache"),
        (upward_imports, "def late():\n from .. import ops"),
        (foreign_private_names, "torch._C.anything"),
        (foreign_private_names, "tensor._version"),
        (foreign_private_names, "from torch.utils._pytree import tree_map"),
    ],
)
def test_a_planted_breach_is_found(check, code):
    assert len(list(check({"_dispatch.planted": ast.parse(code)}))) == 1


def test_importing_changes_only_what_the_docs_say():
    script = """
import os, sys, torch
def state():
    return dict(os.environ), torch.get_rng_state().tolist(), torch.nn.functional.scaled_dot_product_attention
before, loaded = state(), set(sys.modules)
import torch_fm_attn
assert state() == before
slow = ("torch._dynamo", "torch._inductor", "torch.distributed.tensor", "transformers")
assert not [name for name in sys.modules.keys() - loaded if name.startswith(slow)]
assert not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True)
