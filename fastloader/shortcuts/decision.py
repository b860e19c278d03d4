"""Defines what a shortcut is given, what it may offer, and how it reports."""

import contextlib
import inspect
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from fastloader.compat.first_calls import Listening
from fastloader.contract.source import NativeSource
from fastloader.pool.job import Allocate, Job, Steps, Tell
from fastloader.shortcuts.keeping.current import using
from fastloader.stats.recorder import Recorder

T = TypeVar("T")

USED = "used"
_SPAN_WORTH_A_NOTE_NS = 10_000_000

# By name, those that have given another result than their library in this process, and how.
switched_off: dict[str, str] = {}


class PythonStep(NamedTuple):
    name: str
    is_optional: bool  # It is foreign to the shortcut, and gave the type and size that it got.


def name_of(step: object) -> str:
    return step.__name__ if inspect.isroutine(step) else type(step).__name__


class Outcome(NamedTuple):
    """Tells the loader what became of a shortcut, from wherever that runs."""

    name: str
    obstacle: str | None = None
    is_wrong: bool = False

    def deliver(self, recorder: Recorder) -> None:
        text = USED if self.obstacle is None else f"not used: {self.obstacle}"
        before = recorder.shortcuts.get(self.name, text)
        if self.name in switched_off:
            text = f"not used: {switched_off[self.name]}"
        elif not self.is_wrong and (before.startswith(USED) or text == USED) and before != text:
            obstacle = self.obstacle or before.partition(": ")[2]
            text = f"{USED} in part: {obstacle}"
        recorder.shortcuts[self.name] = text
        if self.is_wrong and self.name not in switched_off:
            switched_off[self.name] = str(self.obstacle)
            warnings.warn(
                f"fastloader's shortcut for {self.name} is switched off, since {self.obstacle}. "
                "The batches are right, and take longer. Please report this.",
                stacklevel=2,
            )


class Span(NamedTuple):
    """Tells the loader of time that a shortcut had to leave to the user's own step."""

    step: PythonStep
    took_ns: int

    def deliver(self, recorder: Recorder) -> None:
        recorder.totals.spans[self.step] += self.took_ns


class Reporter:
    """Lets a running shortcut say what became of it. It says each thing once."""

    def __init__(self, name: str, tell: Tell) -> None:
        self._name, self._tell = name, tell
        self._told: set[Any] = set()
        self._used = Outcome(name)
        self._untold_ns: Counter[PythonStep] = Counter()
        self.is_off = False

    def used(self) -> None:
        self.say(self._used)

    def gave_way(self, obstacle: str) -> None:
        if obstacle:
            self.say(Outcome(self._name, obstacle))

    def differed(self, where: str) -> None:
        self.is_off = True
        self.say(Outcome(self._name, f"its result differed from the library's {where}", True))

    def spent(self, step: PythonStep, seconds: float) -> None:
        self._untold_ns[step] += int(seconds * 1e9)
        if self._untold_ns[step] >= _SPAN_WORTH_A_NOTE_NS:
            self._tell(Span(step, self._untold_ns.pop(step)))

    def forget(self) -> None:
        """Lets it say again what it has said."""
        self._told.clear()

    def say(self, note: Any) -> None:
        """Sends the loader a note, whose `deliver(recorder)` is called there."""
        if note not in self._told:
            self._told.add(note)
            self._tell(note)


@dataclass
class Where:
    """Tells a shortcut where the batches of a pass will be made."""

    lane: Literal["inline", "thread", "process"]  # The native lane takes the place of processes.
    is_promised: bool  # The user has promised that nothing changes between passes.
    may_be_native: bool = False
    would_fork: bool = False
    repeats_batches: bool = False  # Each pass has the same indices in each batch.
    claims: Any = None  # With `cache=`, these are the loader's Claims.
    reporter: Reporter = field(default=Reporter("", lambda note: None), compare=False)
    memory: dict[object, Any] = field(default_factory=dict, compare=False)

    def remembered(self, make: Callable[..., T], *arguments: Any) -> T:
        """Returns what `make` gave when this shortcut first asked for it, for this loader."""
        if make not in self.memory:
            self.memory[make] = make(*arguments)
        return self.memory[make]


@dataclass(kw_only=True)
class Decision:
    """Holds what a shortcut offers for a job. Forked workers are kept only while it stays equal.

    Unless it has a source it travels with the job, so it must pickle. Before it first gives a
    result it must pass `passes_fixed_cases`, and then give the user's first samples both ways,
    without drawing from any generator.
    """

    source: NativeSource | None = None  # With one, native threads make the batches.
    not_native: str = field(default="", compare=False)  # It says why it has no source.
    counters: Any = None  # These are the SharedCounters of the arrays that it reads, if it does.

    def patches(self, reporter: Reporter) -> AbstractContextManager[Any]:
        """Only a worker process enters this, for one pass."""
        return contextlib.nullcontext()

    def steps(self, job: Job, reporter: Reporter, allocate: Allocate) -> Steps:
        """It is asked in any lane, after `worker_init_fn`. A step may raise Declined."""
        return Steps()


@dataclass
class Patching(Decision):
    """Does a library's work in the place of its code."""

    # A kept worker has not run the code whose work it does, so it would not know that a patch to
    # that matters. With other patches the decision is another, and so are the workers.
    patched: object


@contextlib.contextmanager
def replacing(owner: object, members: Mapping[str, object]) -> Iterator[None]:
    originals = {name: vars(owner)[name] for name in members if name in vars(owner)}
    try:
        for name, member in members.items():
            setattr(owner, name, member)
        yield
    finally:
        for name in members:
            if name in originals:
                setattr(owner, name, originals[name])
            elif name in vars(owner):
                delattr(owner, name)


_verdicts: dict[Callable[[], bool], bool] = {}


def passes_fixed_cases(agrees: Callable[[], bool], reporter: Reporter) -> bool:
    """Runs a shortcut's check against the installed library, once in each process."""
    if agrees not in _verdicts:
        try:
            with Listening(False), using(None):  # It is none of the dataset's doing.
                _verdicts[agrees] = agrees()
        except OSError as error:
            reporter.gave_way(f"its self-check cannot run here: {error}")
            return False
        except Exception:
            _verdicts[agrees] = False
    if not _verdicts[agrees]:
        reporter.differed("on fixed cases")
    return _verdicts[agrees]


class StandIn:
    """Is another object in all but some attributes."""

    def __init__(self, original: Any, **attributes: Any) -> None:
        vars(self).update(attributes, _original=original)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._original, name, value)
