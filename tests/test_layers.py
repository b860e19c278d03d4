"""Imports go one way, in Python and in C++."""

import ast
import graphlib
import itertools
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PACKAGE, ENDS = "fastloader.__init__", ("", ".__init__")

# A layer may import only from those before it.
PYTHON_LAYERS = [
    {"_core"},
    {"compat"},
    {"contract", "randomness", "system"},
    {"stats", "survey"},
    {"handles", "readers.storage", "resume", "transport"},
    {"readers.formats", "reuse"},
    {"pool", "readers.sampling"},
    {"readers.datasets"},
    {"shortcuts"},
    {"epoch"},
    {"advice"},
    {"loader"},
    {"integrations"},
    {"cli"},
    {"__init__", "__main__"},
]
READERS = {f"readers.{name}" for name in ("storage", "formats", "sampling", "datasets")}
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


def python_imports():
    """Each module with those that it imports, in a function or for an annotation too."""
    paths = {
        ".".join(path.relative_to(ROOT).with_suffix("").parts): path
        for path in (ROOT / "fastloader").rglob("*.py*")
        if path.suffix in (".py", ".pyi")
    }
    found = {name: set() for name in paths}
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                whole = f"{getattr(node, 'module', '')}.{alias.name}".lstrip(".")
                ways = (way + end for way in (whole, whole.rpartition(".")[0]) for end in ENDS)
                found[name].update(itertools.islice(filter(paths.__contains__, ways), 1))
    return found


def layer_of(module):
    return re.match(r"fastloader\.((readers\.)?\w+)", module)[1]


def python_edges():
    for importer, imported in python_imports().items():
        yield from ((layer_of(importer), layer_of(name)) for name in imported - {PACKAGE})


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


def test_no_files_import_each_other_in_a_circle():
    graphlib.TopologicalSorter(python_imports()).prepare()  # Its error names the circle.


def test_the_root_holds_only_the_loader():
    names = {path.name for path in (ROOT / "fastloader").glob("*.py")}
    assert names == {"__init__.py", "__main__.py", "loader.py"}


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


def test_windows_has_every_name_that_the_package_asks_of_the_system():
    def defined(platform):
        text = (ROOT / "fastloader/system" / platform).read_text("utf-8")
        return set(re.findall(r"(?m)^(?:def |class )?(\w+)(?:[(:]| =)", text))

    sources = (path.read_text("utf-8") for path in (ROOT / "fastloader").rglob("*.py"))
    asked = {name for text in sources for name in re.findall(r"(?<![\w.])system\.(\w+)", text)}
    assert len(asked) > 40 and asked - defined("posix.py") == asked - defined("windows.py") == set()


def test_only_the_bindings_know_python():
    sources = [path for path, layer in cpp_files() if layer != "bindings"]
    knows_python = re.compile(r"#include <(nanobind|Python)").search
    assert sources and [path for path in sources if knows_python(path.read_text())] == []


def test_no_module_uses_cached_property():
    """Before Python 3.12 it has one lock for all instances, which a fork may copy while held."""
    paths = (ROOT / "fastloader").rglob("*.py")
    assert not [
        p.name for p in paths if re.search(r"@(functools\.)?cached_property", p.read_text())
    ]
