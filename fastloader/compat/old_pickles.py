"""Keeps pickles of earlier releases working, which name the modules that classes were in."""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_MOVED = {
    "data": "readers.datasets",
    "data.array": "readers.datasets.opening",  # It has both `Array` and `open`.
    "data.array_dataset": "readers.datasets.array_dataset",
    "data.cache": "readers.storage.cache",
    "data.chunk_shuffle": "readers.sampling.chunk_shuffle",
    "data.chunk_shuffle_layout": "readers.sampling.layout",
    "data.convert": "readers.datasets.convert",
    "data.file_dataset": "readers.datasets.file_dataset",
    "data.record_files": "readers.datasets.record_files",
    "data.record_samples": "readers.datasets.record_samples",
    "data.records": "readers.datasets.records",
    "formats.counters": "readers.storage.counters",
    "formats.remote": "readers.storage.remote",
    "formats.storage": "readers.storage.stores",
    "storage.origin": "readers.storage.url_backend",
}
_MOVED |= {name: f"readers.{name}" for name in ("datasets", "formats", "sampling", "storage")}
_MOVED |= {"packed_list": "handles.packed_list", "patching": "integrations.patching"}
_RENAMED = {"Origin": "UrlBackend"}


def _new_name(old: str) -> str | None:
    package, _, module = old.partition(".")
    folder, _, rest = module.partition(".")
    if package != "fastloader" or folder not in _MOVED:
        return None
    return f"fastloader.{_MOVED.get(module) or f'{_MOVED[folder]}.{rest}'}"


class _Finder:
    """Last in `sys.meta_path`, so it is asked only for modules that do not exist."""

    def find_spec(self, name: str, path: object, target: object = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if _new_name(name) else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, old: ModuleType) -> None:
        new = importlib.import_module(str(_new_name(old.__name__)))
        names: dict[str, Any] = {k: v for k, v in vars(new).items() if not k.startswith("__")}
        vars(old).update(names, **{k: names[v] for k, v in _RENAMED.items() if v in names})


sys.meta_path.append(_Finder())
