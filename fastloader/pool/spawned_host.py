"""A spawned worker's side of its pool. It imports none of the user's code until a pass begins."""

import contextlib
import gc
import importlib
import io
import signal
import sys
import traceback
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

from fastloader import system
from fastloader.compat import cpython, torch_internals
from fastloader.compat.first_calls import Listening
from fastloader.pool.job import Job, Tell
from fastloader.pool.shipment import unship
from fastloader.pool.watched_host import WatchedHost
from fastloader.reuse import imports, origin, settings
from fastloader.reuse.snapshot import Scope
from fastloader.reuse.walk import take_snapshot
from fastloader.reuse.watch import Name, Watch


class Extras(NamedTuple):
    """What comes with a pass."""

    extents: Sequence[tuple[int, int]]
    descriptor_count: int
    own_part: bytes
    named: list[Name]  # What the pickle refers to: a module, and a qualified name in it or nothing.
    main: dict[str, Any]  # Where the program's main module is, for a worker's first pass.


class Started(NamedTuple):
    """A worker's note that it has its first job."""

    worker: int


class Imported(NamedTuple):
    """A worker's note of what it has imported since its last."""

    libraries: list[str]
    sources: dict[str, imports.Stamp]


class SpawnedHost(WatchedHost):
    def __init__(
        self,
        worker: int,
        libraries: list[str],
        doubt: str | None,
        is_promised: bool,
        link: system.WorkersEnd,
    ) -> None:
        self._link, self._is_promised = link, is_promised
        self._news: Started | None = Started(worker)
        self._named: list[Name] | None = None
        self._sources: dict[str, imports.Stamp] = {}
        self._by_value: list[weakref.ref[Any]] = []
        scope = Scope(1.0, is_lenient=is_promised, is_spawned=True)
        self._watch = Watch(take_snapshot({}, scope), doubt)
        for name in libraries:
            with contextlib.suppress(Exception):  # The user's import will raise it, or mend it.
                importlib.import_module(name)
        self._watch.libraries.clear()
        gc.freeze()

    def enter(self, extras: Extras, tell: Tell) -> tuple[Job, Sequence[Any]]:
        numbers, watch = list(self._link.receive(extras.descriptor_count)), self._watch
        if self._named is None or any(name[0] not in sys.modules for name in extras.named):
            with watch.accepting(0):
                self._import_users_modules(extras)
        if self._named is None:
            if not (watch.doubt or self._is_promised):
                watch.start(reports=False)
            watch.hold(torch_internals.collate_registry, "default_collate_fn_map")
        # Unpickling runs the user's code too, so what it starts from is recorded before.
        for name in extras.named if extras.named != self._named else ():
            if name[1] or self._is_promised:
                watch.hold(_import(name), ".".join(name))
        self._named = extras.named
        watch.begin_pass()
        try:
            with Listening(True):
                job, by_value = unship(extras.extents, numbers, extras.own_part)
        finally:
            if self._news:
                tell(self._news)
                self._news = None
        self._by_value = [weakref.ref(each) for each in by_value if isinstance(each, type)]
        return job, by_value

    def _import_users_modules(self, extras: Extras) -> None:
        watch = self._watch
        watch.users_imports = users = imports.UsersImports(self._is_promised, watch.give_up)
        if watch.doubt:
            users.stop()
        ours = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        try:
            with users.watching():
                users.run(partial(cpython.import_main, extras.main), "the main module")
                for name in extras.named:
                    _import(name)
        except Exception:  # torch's worker dies of it, before it can say anything.
            traceback.print_exc()
            raise SystemExit(1) from None
        finally:
            watch.users_imports = None
        for number, handler in ours.items():
            signal.signal(number, handler)
        self._sources |= users.sources
        watch.baseline.settings = settings.inherited_by_fork()

    def report(self, tell: Tell, looks_closely: bool = False) -> None:
        if self._watch.libraries or self._sources:
            tell(Imported(self._watch.libraries, self._sources))
            self._watch.libraries, self._sources = [], {}
        super().report(tell, looks_closely)

    def leave(self, close_pass: Callable[[], str | None]) -> str | None:
        problem = super().leave(close_pass) or self._watch.audit()
        # cloudpickle would hand out the same class again, with all that the pass has left on it.
        if not problem and (alive := [kind for ref in self._by_value if (kind := ref())]):
            problem = f"a worker still holds the class {alive[0].__qualname__}"
        if not problem:
            gc.freeze()  # What the pass imported, so that the next collection need not walk it.
        return problem

    def _finalize(self) -> None:
        """Drop the user's modules, whose objects may save their work as they go."""
        self._watch.forget()
        for name in list(sys.modules):
            if origin.is_users_file(name):
                del sys.modules[name]
        gc.collect()
        for held in gc.get_objects():
            if issubclass(type(held), io.IOBase):
                with contextlib.suppress(Exception):
                    held.flush()


def _import(name: Name) -> Any:
    if name[0] not in sys.modules:
        with contextlib.suppress(Exception):  # Unpickling will raise it again, where torch does.
            importlib.import_module(name[0])
    found: Any = sys.modules.get(name[0])
    for part in filter(None, name[1].split(".")):
        found = getattr(found, part, None)
    return found
