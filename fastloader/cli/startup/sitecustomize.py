"""Python imports this at start under `fastloader run`. It patches torch once that is imported.

Not sooner: a script may set OMP_NUM_THREADS first, and other programs that it starts need no torch.
"""

import importlib.machinery
import importlib.util
import os
import sys
from types import ModuleType


class _AfterTorch:
    def __init__(self) -> None:
        self._is_finding = False

    def find_spec(self, name: str, *place: object) -> "importlib.machinery.ModuleSpec | None":
        # fastloader imports torch, and cannot be used while it is half imported.
        if name not in ("torch", "fastloader") or self._is_finding:
            return None
        self._is_finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec is None or not isinstance(spec.loader, importlib.machinery.SourceFileLoader):
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: ModuleType) -> None:
            is_outermost = self in sys.meta_path
            if is_outermost:
                sys.meta_path.remove(self)
            execute(module)
            if is_outermost and importlib.util.find_spec("fastloader"):
                importlib.import_module("fastloader.cli.run_report").begin()

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


def _import_the_one_this_hides() -> None:
    here = os.path.dirname(__file__)
    sys.path[:] = [folder for folder in sys.path if folder != here]
    if importlib.machinery.PathFinder.find_spec("sitecustomize"):
        del sys.modules["sitecustomize"]
        importlib.import_module("sitecustomize")


if __name__ == "sitecustomize":
    os.environ.setdefault("FASTLOADER_RUN_SCRIPT", str(os.getpid()))
    sys.meta_path.insert(0, _AfterTorch())
    _import_the_one_this_hides()
