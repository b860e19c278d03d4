"""Keeps pickles of earlier releases working, which name the modules that classes were in."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "data": "datasets",
    "data.array": "datasets.opening",  # It has both `Array` and `open`.
    "data.array_dataset": "datasets.array_dataset",
    "data.cache": "storage.cache",
    "data.chunk_shuffle": "sampling.chunk_shuffle",
    "data.chunk_shuffle_layout": "sampling.layout",
    "data.convert": "datasets.convert",
    "data.file_dataset": "datasets.file_dataset",
    "data.record_files": "datasets.record_files",
    "data.record_samples": "datasets.record_samples",
    "data.records": "datasets.records",
    "formats.counters": "storage.counters",
    "formats.remote": "storage.remote",
    "formats.storage": "storage.stores",
    "storage.origin": "storage.url_backend",
}
_RENAMED = {"Origin": "UrlBackend"}


class _Finder:
    """Last in `sys.meta_path`, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        package, _, module = name.partition(".")
        is_moved = package == "fastloader" and module in _MOVED
        return ModuleSpec(name, self, is_package=module == "data") if is_moved else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, old: ModuleType) -> None:
        new = importlib.import_module(f"fastloader.{_MOVED[old.__name__.partition('.')[2]]}")
        names: dict[str, Any] = {k: v for k, v in vars(new).items() if not k.startswith("__")}
        vars(old).update(names, **{k: names[v] for k, v in _RENAMED.items() if v in names})


sys.meta_path.append(_Finder())
