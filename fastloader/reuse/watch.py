"""In a worker process: watches what runs, and decides whether a pass has left anything behind.

Just before a function first runs, all that it names is recorded. So whatever the pass can change
was recorded before it changed. The parent is told the names, and compares them too.
"""

import contextlib
import dataclasses
import re
import sys
import threading
from collections.abc import Callable, Collection, Iterator
from functools import partial
from types import CodeType
from typing import Any, NamedTuple

from fastloader import _core
from fastloader._core import Aspect, Tape
from fastloader.compat import first_calls, frames
from fastloader.reuse import names, origin, settings
from fastloader.reuse.code import add_name
from fastloader.reuse.imports import UsersImports
from fastloader.reuse.leftovers import Baseline, new_finalizer
from fastloader.reuse.libraries import HOUSEKEEPING, ignored_in
from fastloader.reuse.names import WHOLE, Namespace
from fastloader.reuse.origin import CodeOwner
from fastloader.reuse.snapshot import Snapshot
from fastloader.reuse.walk import take_snapshot, walk_on

Name = tuple[str, str]  # The title of a namespace, and a key.

_BUDGET_S = 0.5  # For one comparison of what the functions name. A spare costs more than that.
_LOCK_WAIT_S = 2.0
_NEAR_FRAMES = 3  # The one that imports, and those for which a lazy module does.
_NOT_WATCHED = "under a debugger, a compiler or a deep recursion, what runs cannot be seen"
_OWN_FILES = re.compile(r"(b')?/proc/(self|thread-self|\d)")
_SEEKS = frozenset({"seek", "lseek"})
# In a new interpreter these give other numbers.
_SALTED = frozenset({"hash", "id"})
_THREADS_OWN = frozenset({"current_thread", "main_thread"})


class Findings(NamedTuple):
    """A worker's note of what it has seen since its last."""

    names: dict[Name, bool]  # Each with whether other code than a known library's names it.
    functions: list[int]
    unseen: str | None  # Why the parent cannot be compared.
    is_doubtful: bool  # The worker will probably not be kept.
    needs_audit: bool


class Watch:
    def __init__(self, snapshot: Snapshot, doubt: str | None) -> None:
        """With a `doubt`, the worker is not to be kept, so nothing is recorded."""
        self.snapshot, self.baseline = snapshot, Baseline()
        self.doubt = doubt or snapshot.doubt
        self.has_sought = False
        self.known: Collection[int] = ()  # Functions of which the parent has been told before.
        self.libraries: list[str] = []  # Those that were imported, in order.
        self.users_imports: UsersImports | None = None  # While those are expected.
        snapshot.scope = dataclasses.replace(snapshot.scope, reads_code=snapshot.scope.is_lenient)
        snapshot.tape.allow(_BUDGET_S)
        self._is_on = self._reports = False
        self._has_news = bool(self.doubt)
        self._lock, self._thread = threading.RLock(), threading.local()
        self._told: dict[Name, bool] = {}
        self._findings = Findings({}, [], None, False, False)
        self._others_functions: list[tuple[CodeType, Namespace]] = []
        self._unpickled: set[tuple[str, str]] = set()
        self._held: set[int] = set()
        self._failed_imports: set[str] = set()
        self._unwatched_packages: set[str] = set()
        self._first_entry_of_pass = 0
        _core.pause_call_listener(True)
        first_calls.wrap_imports(self._import)

    def start(self, reports: bool) -> None:
        """`reports`: the parent needs to know the names, whether or not the worker is kept."""
        self._is_on, self._reports = True, reports
        sys.addaudithook(self._hear)
        if not first_calls.start(self._on_first_call):
            self._cannot_see(_NOT_WATCHED)

    def give_up(self, reason: str) -> None:
        self._has_news |= not self.doubt
        self.doubt = self.doubt or reason

    def take_findings(self, looks_closely: bool) -> Findings | None:
        """`looks_closely`: also for what would show only when the pass ends, which takes longer."""
        is_suspect = looks_closely and not self.doubt and self._suspect()
        if self._is_on and not first_calls.is_running() and not self._findings.unseen:
            self._is_on = False
            self._cannot_see(_NOT_WATCHED)
        if not (self._has_news or is_suspect):
            return None
        with self._lock:
            findings, self._findings = self._findings, Findings({}, [], None, False, False)
            self._has_news = False
        is_doubtful, needs_audit = is_suspect or bool(self.doubt), self.snapshot.has_slow_entries
        return findings._replace(is_doubtful=is_doubtful, needs_audit=needs_audit)

    # Recording

    def hold(self, definition: Any, title: str) -> None:
        """Record something that no code need name, such as a class that came with the job."""
        if not self.doubt and id(definition) not in self._held:
            self._held.add(id(definition))
            space = {"__name__": "the job", title: definition}
            with self._recording():
                self._record([(space, title)], is_strict=True)

    @contextlib.contextmanager
    def _recording(self) -> Iterator[None]:
        """Any thread may get here. The one that records may wait for a lock that it holds."""
        was_paused = _core.pause_call_listener(True)
        if not (is_locked := self._lock.acquire(timeout=_LOCK_WAIT_S)):
            self.give_up("two threads of a worker held each other up")
        was_busy, self._thread.is_busy = getattr(self._thread, "is_busy", False), True
        try:
            yield
        except Exception as error:
            self._cannot_see(f"what ran cannot be seen ({error!r})")
        finally:
            self._thread.is_busy = was_busy
            if is_locked:
                self._lock.release()
            _core.pause_call_listener(was_paused)

    def _on_first_call(self, code: CodeType, namespace: Namespace) -> None:
        title = names.title_of(namespace)
        if _is_ignored(title) or (title, code.co_name) in HOUSEKEEPING:
            return
        self.has_sought |= not _SEEKS.isdisjoint(code.co_names)
        key = hash((code.co_filename, code.co_firstlineno, code.co_names))
        if self.doubt and (key in self.known or not self._reports):
            return
        with self._recording():
            if unseen := names.reflection(code, namespace):
                self._cannot_see(unseen)
            self._doubt_the_process(code, title)
            if origin.of_module(title) is not CodeOwner.TRUSTED and names.is_a_modules(namespace):
                self._others_functions.append((code, namespace))
            self._meet(code, namespace)
            self._findings.functions.append(key)

    def _doubt_the_process(self, code: CodeType, title: str) -> None:
        if origin.of_module(title) is CodeOwner.USER:
            salted = _SALTED & names.globals_of(code) if self.snapshot.scope.is_spawned else set()
            for name in salted | _THREADS_OWN.intersection(code.co_names):
                self.give_up(f"{title}.{code.co_name} calls {name}(), which tells of the process")
            for path in code.co_consts:  # No audit event tells of `readlink` or `stat`.
                if type(path) is str and _OWN_FILES.match(path):
                    self.give_up(f"{title}.{code.co_name} names {path}, which tells of the process")
        elif (
            self.snapshot.scope.is_spawned
            and origin.package_of(title) in self._unwatched_packages
            and not _is_asked_as_a_finder(code)
        ):
            self.give_up(f"a worker ran {title}, whose import was not watched")

    def _meet(self, code: CodeType, namespace: Namespace) -> None:
        is_strict = names.owner_of(namespace) is not CodeOwner.TRUSTED
        self._name(list(names.mentioned(code, namespace, self.snapshot)), is_strict)

    def _name(self, places: list[tuple[Namespace, str]], is_strict: bool) -> None:
        for space, key in places if self._reports else ():
            title = names.title_of(space)
            if self._told.get((title, key), -1) >= is_strict:
                continue
            if names.namespace_of(title) is space:
                self._told[title, key] = self._findings.names[title, key] = is_strict
                self._has_news = True
            elif origin.of_module(title) is not CodeOwner.TRUSTED:
                self._name_detached(space, key)
        if not self.doubt:
            self._record(places, is_strict)

    def _name_detached(self, namespace: Namespace, key: str) -> None:
        """The parent cannot look up a module that is not in sys.modules, but may have met it."""
        if (entry := self.snapshot.names.get((id(namespace), key))) is None:
            self._cannot_see(f"{names.title_of(namespace)}, outside sys.modules, cannot be seen")
        else:
            self.snapshot.reach(entry)
            if self.snapshot.unseen:
                self._cannot_see(self.snapshot.unseen)

    def _record(self, places: list[tuple[Namespace, str]], is_strict: bool) -> None:
        snapshot = self.snapshot
        snapshot.is_for_user = is_strict
        entries = [add_name(snapshot, space, key) for space, key in places]
        walk_on(snapshot)
        for entry in () if snapshot.scope.is_lenient else entries:
            snapshot.reach(entry, is_strict)
        if snapshot.doubt:
            self.give_up(snapshot.doubt)

    def _cannot_see(self, reason: str) -> None:
        self.give_up(reason)
        self._findings, self._has_news = self._findings._replace(unseen=reason), True

    def _hear(self, event: str, arguments: Any) -> None:
        if event == "open":
            if _OWN_FILES.match(path := str(arguments[0])) and not first_calls.is_paused():
                ((opener, _),) = frames.callers(1)
                if not _is_ignored(opener):
                    self.give_up(f"a worker read {path}, which tells of the process")
        elif event == "sqlite3.connect" and re.search("cache=shared|vfs=memdb", str(arguments[0])):
            self._cannot_see("a database that connections share in memory cannot be seen")
        elif event == "pickle.find_class" and arguments not in self._unpickled:
            if first_calls.is_paused():
                return
            self._unpickled.add(arguments)
            with self._recording():
                place = names.namespace_of(arguments[0]), arguments[1].partition(".")[0]
                self._name([place if place[0] else (sys.modules, arguments[0])], is_strict=True)

    # Changes that are not the pass's

    @contextlib.contextmanager
    def accepting(self, start: int) -> Iterator[None]:
        """What changes meanwhile, from this entry on, is how the worker is to stay."""
        snapshot, before = self.snapshot, {}
        is_wanted = not self.doubt and not getattr(self._thread, "is_busy", False)
        if is_wanted:
            with self._recording():
                before = {entry: snapshot.tape.glance(entry) for entry in snapshot.changes(start)}
        try:
            yield
        finally:
            if is_wanted and not self.doubt:
                with self._recording():
                    self._accept(start, before)

    def _accept(self, start: int, changed_before: dict[int, int]) -> None:
        snapshot = self.snapshot
        for entry in list(snapshot.changes(start)):
            if entry not in changed_before:
                snapshot.renew(entry)
            elif changed_before[entry] != snapshot.tape.glance(entry):
                self.give_up(f"a worker changed {snapshot.entry_label(entry)}")
        walk_on(snapshot)

    def accept_the_fork(self) -> None:
        """Handlers of a fork may have changed what was recorded. The user's must run anew."""
        with self._recording():
            for entry in () if self.doubt else list(self.snapshot.changes()):
                if not _is_a_librarys(self.snapshot, entry):
                    self.give_up(f"a handler of forks changes {self.snapshot.entry_label(entry)}")
                self.snapshot.renew(entry)
            walk_on(self.snapshot)

    def _import(self, load: Callable[[], Any], name: str) -> Any:
        if getattr(self._thread, "is_importing", False):
            return load()
        if name in sys.modules or name in self._failed_imports:
            return self._import_again(load, name)
        if self.users_imports:
            return self.users_imports.apart(partial(self._import_new, load, name))
        return self._import_new(load, name)

    def _import_new(self, load: Callable[[], Any], name: str) -> Any:
        was_paused = _core.pause_call_listener(True)
        try:
            owner = origin.of_import(name)
            if owner is not CodeOwner.USER:
                return self._import_library(load, name, owner)
            if self.users_imports:
                return self.users_imports.run(load, name)
            _core.pause_call_listener(was_paused)
            return self._import_again(load, name)
        except ImportError:
            self._failed_imports.add(name)  # Some libraries try again for each sample.
            raise
        finally:
            _core.pause_call_listener(was_paused)

    def _import_again(self, load: Callable[[], Any], name: str) -> Any:
        is_new, module = name not in sys.modules, load()
        if is_new:
            self.give_up(f"a worker imported {name}")
        if not first_calls.is_paused():
            with self._recording():  # `import_module` hands it over as a value.
                is_users = origin.of_module(name) is CodeOwner.USER
                self._name([(sys.modules, name + WHOLE * is_users)], is_users)
        return module

    def _import_library(self, load: Callable[[], Any], name: str, owner: CodeOwner) -> Any:
        count, self._thread.is_importing = len(sys.modules), True
        try:
            with self.baseline.accepting(), self.accepting(self.snapshot.data_entries):
                module = load()
        finally:
            self._thread.is_importing = False
        self.libraries.append(name)
        running = frames.importing_code(_NEAR_FRAMES)
        if owner is CodeOwner.LIBRARY and not _is_asked_for_by_a_known_library(running):
            self._unwatched_packages.update(
                package
                for package in list(sys.modules)[count:]
                if "." not in package and origin.of_module(package) is CodeOwner.LIBRARY
            )
            if not self.snapshot.scope.is_spawned and not self.snapshot.scope.is_lenient:
                self.give_up(f"a worker imported {name}")
        if self._is_on and not self.users_imports and not getattr(self._thread, "is_busy", False):
            with self._recording():  # They can now get at more than when they were first met.
                for code, namespace in [*running, *self._others_functions]:
                    if not _is_ignored(names.title_of(namespace)):
                        self._meet(code, namespace)
        return module

    # The verdict

    def forget(self) -> None:
        """Let go of every object, in a worker that exits."""
        self.snapshot = take_snapshot({}, self.snapshot.scope)
        self._others_functions.clear()

    def begin_pass(self) -> None:
        self._first_entry_of_pass = len(self.snapshot.tape)

    def _suspect(self) -> bool:
        with self._recording():
            return bool(self.objection() or self.snapshot.irreversible([*self.snapshot.changes()]))
        return True

    def objection(self) -> str | None:
        """Says why the worker must exit, with all that the pass has left in it."""
        is_forked = not self.snapshot.scope.is_spawned
        return self.doubt or self.baseline.work_at_exit() or (is_forked and new_finalizer()) or None

    def undo(self, close_pass: Callable[[], str | None]) -> str | None:
        """Make the worker as new, now that nothing runs at its exit. Returns why that failed."""
        with self.accepting(self._first_entry_of_pass):  # These were recorded with our patches on.
            problem = close_pass()
        with self._recording():
            if problem := problem or self.doubt:
                return problem
            if changed := self.snapshot.restore() or settings.restore(self.baseline.settings):
                return f"a worker changed {changed}"
            return self.baseline.file_left_open()
        return self.doubt

    def audit(self) -> str | None:
        """The slow rest of `undo`, which compares large buffers."""
        changes = self.snapshot.changes(0, Tape.SLOW) if self.snapshot.has_slow_entries else ()
        return next((f"a worker changed {self.snapshot.entry_label(at)}" for at in changes), None)


def _is_a_librarys(snapshot: Snapshot, entry: int) -> bool:
    """Whether the entry is a part of a library's object or class, and not a generator's state."""
    for holder in () if snapshot.tape.aspect_of(entry) is Aspect.VALUE else snapshot.holders(entry):
        kind = holder if isinstance(holder, type) else type(holder)
        if kind.__module__ != "builtins":
            return origin.of_class(kind) is not CodeOwner.USER
    return False


def _is_ignored(title: str) -> bool:
    return WHOLE in ignored_in(title) and origin.of_module(title) is CodeOwner.TRUSTED


def _is_asked_as_a_finder(code: CodeType) -> bool:
    """Every finder is asked about a module that is missing. One that it finds counts by itself."""
    return code.co_name == "find_spec"


def _is_asked_for_by_a_known_library(running: list[tuple[CodeType, Namespace]]) -> bool:
    """The pool imports only on behalf of the job."""
    title = names.title_of(running[0][1]) if running else ""
    return origin.of_module(title) is CodeOwner.TRUSTED and not title.startswith("fastloader.pool")
