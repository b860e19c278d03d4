"""What a shortcut is. mechanism.py is the one way in which they are all chosen and applied."""

import contextlib
import inspect
import warnings
from collections import Counter
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, ClassVar, NamedTuple

from fastloader.compat.first_calls import Listening
from fastloader.pool.job import BatchMaker, Job
from fastloader.readers import ImagePlanner
from fastloader.stats.recorder import Recorder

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
    """A note to the loader, from wherever a shortcut runs."""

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
    """A note to the loader: time that a shortcut had to leave to the user's own step."""

    step: PythonStep
    took_ns: int

    def deliver(self, recorder: Recorder) -> None:
        recorder.totals.spans[self.step] += self.took_ns


class Witness:
    """How a running shortcut says what became of it. It says each thing once."""

    def __init__(self, name: str, tell: Callable[[Any], None]) -> None:
        self._name, self._tell = name, tell
        self._told: set[Any] = set()
        self._used = Outcome(name)
        self._untold_ns: Counter[PythonStep] = Counter()
        self.is_off = False

    def used(self) -> None:
        self.say(self._used)

    def gave_way(self, obstacle: str) -> None:
        self.say(Outcome(self._name, obstacle))

    def differed(self, where: str) -> None:
        self.is_off = True
        self.say(Outcome(self._name, f"its result differed from the library's {where}", True))

    def spent(self, step: PythonStep, seconds: float) -> None:
        self._untold_ns[step] += int(seconds * 1e9)
        if self._untold_ns[step] >= _SPAN_WORTH_A_NOTE_NS:
            self._tell(Span(step, self._untold_ns.pop(step)))

    def forget(self) -> None:
        """Let it say again what it has said."""
        self._told.clear()

    def say(self, note: Any) -> None:
        """The loader calls its `deliver(recorder)`."""
        if note not in self._told:
            self._told.add(note)
            self._tell(note)


class Plan:
    """A shortcut as recognised for one job. It travels with the job, so it pickles and compares.

    Before it first gives a result it must pass `passes_fixed_cases`, and then give the user's first
    samples both ways, without drawing from any generator.
    """

    name: ClassVar[str]
    counters: Any = None  # The SharedCounters of the arrays that it reads, if it does.

    def patches(self, witness: Witness) -> AbstractContextManager[Any]:
        """Entered only in a worker process, for one pass."""
        return contextlib.nullcontext()

    def batch_maker(
        self, job: Job, witness: Witness, allocate: Callable[..., Any] | None
    ) -> BatchMaker | None:
        return None

    def stand_in(self, job: Job, witness: Witness) -> Any:
        """Without workers: what to take the samples from in place of the dataset, if anything."""


class Shortcut:
    """One loader's. It may remember what it found from one pass to the next."""

    def recognise(self, job: Job, in_processes: bool) -> Plan | str | None:
        """A plan, or what stands in the way, or None if the job has nothing to do with it."""
        raise NotImplementedError

    def image_planner(self, witness: Witness) -> ImagePlanner | str:
        """For one pass of the native lane, if this shortcut has one."""
        return ""


_verdicts: dict[Callable[[], bool], bool] = {}


def passes_fixed_cases(agrees: Callable[[], bool], witness: Witness) -> bool:
    """Run a shortcut's check against the installed library, once in each process."""
    if agrees not in _verdicts:
        try:
            with Listening(False):  # It is none of the dataset's doing.
                _verdicts[agrees] = agrees()
        except OSError as error:
            witness.gave_way(f"its self-check cannot run here: {error}")
            return False
        except Exception:
            _verdicts[agrees] = False
    if not _verdicts[agrees]:
        witness.differed("on fixed cases")
    return _verdicts[agrees]
