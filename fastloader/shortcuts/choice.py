"""Decides all the fast paths of a pass, and applies them where its batches are made.

A shortcut is a module with a row below and `decide(job, survey, where)`. That returns a Decision,
or None if the job has nothing to do with it, or raises Declined.
"""

import contextlib
import dataclasses
import functools
import importlib
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from fastloader.contract.declined import Declined, decline_if
from fastloader.pool.job import Allocate, Job, JobIdentity, Steps, Tell
from fastloader.shortcuts.decision import Decision, Outcome, Reporter, Where, switched_off
from fastloader.stats.recorder import CACHE, SLOW_DRIVE, Recorder
from fastloader.survey.holdings import Survey


class Row(NamedTuple):
    # stats() lists it by this. A row with none only offers a source, whatever `shortcuts=` says.
    name: str
    library: str  # The row applies only in a program that has imported this.
    module: str


# The first that offers a native source ends the search.
ROWS = [
    Row("torchvision", "torchvision", "fastloader.shortcuts.images.shortcut"),
    Row("", "fastloader.readers.datasets", "fastloader.shortcuts.own_datasets"),
    Row("TensorDataset", "torch", "fastloader.shortcuts.tensor_dataset"),
    Row("Pillow", "PIL.Image", "fastloader.shortcuts.pillow.shortcut"),
    # Many projects have a `datasets` of their own, but none with this module.
    Row("datasets", "datasets.arrow_dataset", "fastloader.shortcuts.hugging_face.shortcut"),
    Row("h5py", "h5py", "fastloader.shortcuts.hdf5.reads"),
    Row("zarr", "zarr", "fastloader.shortcuts.zarr_reads"),
    Row(SLOW_DRIVE, "torch", "fastloader.shortcuts.drives.shortcut"),
]
# It has an argument of its own, so `shortcuts=` does not apply. As the last, it sees all patches.
_CACHE_ROW = Row(CACHE, "torch", "fastloader.shortcuts.keeping.shortcut")
_READS_NATIVELY = "native threads read this dataset, and it has no image files to decode"


@dataclasses.dataclass
class Chosen:
    """Carries a job's decisions, by their names, to wherever its batches are made."""

    decisions: dict[str, Decision]

    @contextlib.contextmanager
    def patches(self, tell: Tell) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for name, decision in self.decisions.items():
                stack.enter_context(decision.patches(Reporter(name, tell)))
            yield

    def steps(self, job: Job, tell: Tell, allocate: Allocate) -> Steps:
        """Each step goes to the first decision that offers it."""
        offered: dict[str, Any] = {}
        for name, decision in self.decisions.items():
            reporter = Reporter(name, tell)
            for kind, step in decision.steps(job, reporter, allocate)._asdict().items():
                if step:
                    offered.setdefault(kind, functools.partial(_run_step, step, reporter))
        if "batch" in offered and "keep" in offered and not job.iterable:
            offered["batch"] = functools.partial(_bypass, offered["batch"], Reporter(CACHE, tell))
        return Steps(**offered)


def _bypass(step: Callable[[Any], Any], cache: Reporter, indices: Any) -> Any:
    if (batch := step(indices)) is not NotImplemented:
        cache.gave_way("another shortcut makes whole batches, more quickly")
    return batch


def _run_step(step: Callable[..., Any], reporter: Reporter, *arguments: Any) -> Any:
    try:
        return NotImplemented if reporter.is_off else step(*arguments)
    except Declined as why:
        reporter.gave_way(str(why))
        return NotImplemented


class Chooser:
    """Chooses the shortcuts for one DataLoader, and keeps what they remember between passes."""

    def __init__(self) -> None:
        self._memories: dict[Row, dict[object, Any]] = {}
        self._promised: tuple[object, Chosen | None, str] | None = None
        self._claims: Any = None

    def claims_on(self, shelf: Any) -> Any:
        from fastloader.shortcuts.keeping.claims import Claims

        if self._claims is None or self._claims.shelf is not shelf:
            self._claims = Claims(shelf)
        return self._claims

    def choose(
        self, job: Job, survey: Survey, where: Where, recorder: Recorder, are_wanted: bool
    ) -> str:
        """Gives the job its `source` or its `shortcuts`. Returns why it is not native, if known."""
        refusal = None if are_wanted else "shortcuts=False"
        if are_wanted and os.environ.get("FASTLOADER_SHORTCUTS") == "0":
            refusal = "FASTLOADER_SHORTCUTS=0"
        if refusal:
            recorder.shortcuts = {row.name: f"not used: {refusal}" for row in ROWS if row.name}
        # Under the user's promise, what was found once is not looked for again.
        key = where.is_promised and (JobIdentity(job), where, refusal, len(switched_off))
        if key and self._promised and self._promised[0] == key:
            _, job.shortcuts, not_native = self._promised
            return not_native
        decisions, not_native = {}, ""
        rows = [row for row in ROWS if row.library in sys.modules and not (row.name and refusal)]
        if where.claims:
            where.claims.begin_pass(recorder)
            rows.append(_CACHE_ROW)
        for row in rows:
            reporter = Reporter(row.name, recorder.hear)
            memory = self._memories.setdefault(row, {})
            try:
                here = dataclasses.replace(where, reporter=reporter, memory=memory)
                if (decision := _decide(row, job, survey, here)) is None:
                    continue
            except Declined as why:
                if row.name:
                    _note_anew(recorder, Outcome(row.name, str(why)))
                else:
                    not_native = not_native or str(why)
                continue
            if decision.source:
                job.source = decision.source
                if row.name:
                    _note_anew(recorder, Outcome(row.name))
                if where.claims:
                    _note_anew(
                        recorder, Outcome(CACHE, None if job.source.keeps else _READS_NATIVELY)
                    )
                return ""
            not_native = not_native or decision.not_native
            decisions[row.name] = decision
            if decision.counters is not None:
                recorder.shortcut_reads.add(decision.counters)
        job.shortcuts = chosen = Chosen(decisions) if decisions else None
        self._promised = (key, chosen, not_native) if key else None
        return not_native


def _note_anew(recorder: Recorder, outcome: Outcome) -> None:
    recorder.shortcuts.pop(outcome.name, None)
    recorder.hear(outcome)


def _decide(row: Row, job: Job, survey: Survey, where: Where) -> Decision | None:
    try:
        decide = importlib.import_module(row.module).decide
    except Exception as error:  # It is a stub, or a version far from ours.
        raise Declined(f"{row.library} is not as expected ({error})") from None
    if row.name in switched_off:
        where = dataclasses.replace(where, may_be_native=False)
    try:
        decision: Decision | None = decide(job, survey, where)
    except OSError as error:  # There may be no room for its shared memory.
        raise Declined(f"it cannot be set up here ({error})") from None
    decline_if(switched_off.get(row.name) if decision else None)
    return decision
