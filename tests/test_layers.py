"""Imports go one way, in Python and in C++."""

import ast
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]

# A layer may import only from those before it.
PYTHON_LAYERS = [
    {"_core"},
    {"compat", "generator_states", "indices", "moved_modules"},
    {"system"},
    {"pass_hooks", "pass_seed", "reachable", "resources", "wrappers"},
    {"handles", "packed_list", "readers", "stats", "storage", "transport"},
    {"formats", "reuse"},
    {"pool", "sampling"},
    {"datasets"},
    {"shortcuts"},
    {"epoch"},
    {"advice"},
    {"loader"},
    {"integrations", "patching"},
    {"cli"},
    {"__init__", "__main__"},
]
READERS = {"storage", "formats", "sampling", "datasets"}
MACHINERY = {"handles", "transport", "reuse", "pool"}
CPP_LAYERS = [
    {"os"},
    {"random", "ring", "storage"},
    {"pool", "codecs", "cache", "ops"},
    {"sources"},
    {"bindings"},
]


def depth(layers, name):
    return next(number for number, layer in enumerate(layers) if name in layer)


def imports(node):
    """Those that run: an annotation may name a type from above."""
    if isinstance(node, ast.ImportFrom):
        yield from (f"{node.module}.{alias.name}" for alias in node.names)
    elif isinstance(node, ast.Import):
        yield from (alias.name for alias in node.names)
    elif not (isinstance(node, ast.If) and ast.unparse(node.test) == "TYPE_CHECKING"):
        for child in ast.iter_child_nodes(node):
            yield from imports(child)


def python_edges():
    for path in (ROOT / "fastloader").rglob("*.py"):
        importer = path.relative_to(ROOT).parts[1].removesuffix(".py")
        for name in imports(ast.parse(path.read_text())):
            if name.startswith("fastloader."):
                yield importer, name.split(".")[1]


def cpp_files():
    return [(path, path.relative_to(ROOT).parts[1]) for path in (ROOT / "csrc").rglob("*.*")]


def cpp_edges():
    for path, layer in cpp_files():
        for folder in re.findall(r'#include "(\w+)/', path.read_text()):
            yield layer, folder


@pytest.mark.parametrize(
    ("edges", "layers"), [(python_edges, PYTHON_LAYERS), (cpp_edges, CPP_LAYERS)]
)
def test_nothing_imports_from_its_own_layer_or_above(edges, layers):
    across = {(user, used) for user, used in edges() if user != used}
    assert len(across) > 5
    assert [edge for edge in across if depth(layers, edge[0]) <= depth(layers, edge[1])] == []


def test_the_readers_and_the_workers_machinery_do_not_know_each_other():
    sides = [{*edge} for edge in python_edges()]
    assert [edge for edge in sides if edge & READERS and edge & MACHINERY] == []


def test_only_the_platform_files_know_the_system_or_the_compiler():
    in_cpp = re.compile(
        r"_WIN32|_MSC_VER|__linux__|__APPLE__|__builtin_[a-z]|__attribute__|<\w+/?\w*\.h>"
    )
    allowed = re.compile(
        r"<(\w+intrin|arm_acle|structmember|frameobject|internal/pycore_frame|"
        r"b2nd|blosc2|nanobind/\w+|tsl/\w+)\.h>"
    )
    sources = [path for path, layer in cpp_files() if layer != "os"]
    for path in sources:
        assert not in_cpp.search(allowed.sub("", path.read_text())), path
        assert "thread_local" not in path.read_text(), path
    in_python = re.compile(r"sys\.platform|os\.name\b|import (resource|msvcrt|_winapi)\b").search
    modules = [path for path in (ROOT / "fastloader").rglob("*.py") if path.parent.name != "system"]
    assert modules and [path for path in modules if in_python(path.read_text("utf-8"))] == []


def test_only_the_bindings_know_python():
    sources = [path for path, layer in cpp_files() if layer != "bindings"]
    knows_python = re.compile(r"#include <(nanobind|Python)").search
    assert sources and [path for path in sources if knows_python(path.read_text())] == []
