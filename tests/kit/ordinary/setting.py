import contextlib
import functools
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import fastloader


class Watcher:
    """Stands for the training step."""

    def epochs(self):
        """Yields each epoch's number, when it is to start."""
        raise NotImplementedError

    def step(self, batch):
        """Returns whether the epoch goes on."""
        return True

    def end_epoch(self):
        pass


@dataclass
class Setting:
    loader_class: type
    folder: Path  # Generated data is kept here.
    watcher: Watcher
    options: dict = field(default_factory=dict)
    # "tiny" for tests. "epoch" for timing whole epochs, "real" for a real dataset's number of rows.
    # "long" is for epochs from a cache, which would be over in a moment.
    size: str = "tiny"
    defaults: dict = field(default_factory=dict)  # fastloader's own arguments.
    is_cached_by_its_library: bool = False

    def count(self, tiny, epoch, real, long=None):
        return {"tiny": tiny, "epoch": epoch, "real": real, "long": long or epoch}[self.size]

    def DataLoader(self, *args, **kwargs):
        return self.loader_class(*args, **kwargs, **self.options, **self.defaults)

    @contextlib.contextmanager
    def patched(self):
        """For a library that builds the loader itself, the changed import is a call to patch()."""
        if self.loader_class is fastloader.DataLoader:
            fastloader.patch(**self.defaults)
        try:
            yield
        finally:
            fastloader.unpatch()

    def train(self, loader, before_epoch=lambda epoch: None):
        for epoch in self.watcher.epochs():
            before_epoch(epoch)
            for batch in loader:
                if not self.watcher.step(batch):
                    break
            self.watcher.end_epoch()
        return loader


@dataclass
class Program:
    run: Callable  # Takes a Setting, and returns the training loader.
    needs: list

    def missing(self):
        return [name for name in self.needs if importlib.util.find_spec(name) is None]


PROGRAMS = {}  # As tutorials write them.
PROJECTS = {}  # The pipelines that other projects train with.
REPEATING = {}  # More jobs for `cache=`.


def program(name, needs="", group=PROGRAMS):
    def register(run):
        group[name] = Program(run, needs.split())
        return run

    return register


project = functools.partial(program, group=PROJECTS)
