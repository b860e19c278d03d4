"""Decides whether a job's samples may be kept whole, and sets up the keeping in a worker."""

import contextlib
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.utils.data import TensorDataset, default_collate, default_convert, get_worker_info

from fastloader.contract.declined import Declined
from fastloader.pool.job import Allocate, Job, Steps
from fastloader.readers.storage.shelf import Shelf
from fastloader.reuse.fingerprint import Fingerprint
from fastloader.reuse.origin import only_seeds
from fastloader.reuse.snapshot import Uncomparable
from fastloader.shortcuts.decision import Decision, Reporter, Where
from fastloader.shortcuts.keeping import beginnings, calls
from fastloader.shortcuts.keeping.current import current, using
from fastloader.shortcuts.keeping.keeper import Keeper, group_named
from fastloader.shortcuts.keeping.observer import Observer
from fastloader.shortcuts.keeping.samples import (
    BY_THE_BATCH,
    CHANGED_MEANWHILE,
    Plan,
    WholeSamples,
)
from fastloader.stats.recorder import Recorder
from fastloader.survey.holdings import Survey
from fastloader.survey.wrappers import inside_subsets


class Doubt(NamedTuple):
    """Tells the loader why the samples of a group are not worth trying again."""

    group: int
    why: str

    def deliver(self, recorder: Recorder) -> None:
        recorder.doubts_of_samples[self.group] = self.why


def _runs_init(job: Job) -> bool:
    return job.worker_init_fn is not None and not only_seeds(job.worker_init_fn)


def _roots_of(dataset: Any) -> dict[str, object]:
    """Subsets are left out, so that all those of a dataset share its samples."""
    return {"dataset": inside_subsets(dataset)[0]}


@dataclass
class _Keeping(Decision):
    shelf: Shelf
    owner: int
    lane: str
    runs_init: bool
    runs_collate: bool  # One of the user's may change the dataset.
    plan: Plan | None
    # What the dataset has in shared memory, which a worker sees change. None if it can have none.
    shared: frozenset[object] | None
    # It says why samples are not kept whole. A worker that is kept remembers what it has found.
    doubt: str | None = field(compare=False)
    _observer: Observer | None = field(default=None, compare=False)

    def _keeper(self, reporter: Reporter) -> Keeper:
        return Keeper(self.shelf.core(self.counters), self.owner, reporter)

    @contextlib.contextmanager
    def patches(self, reporter: Reporter) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(calls.patched())
            stack.enter_context(beginnings.in_monai())
            if "PIL.Image" in sys.modules:
                from fastloader.shortcuts.keeping import decoders

                stack.enter_context(decoders.patched())
            stack.enter_context(using(self._keeper(reporter)))
            if self.runs_init and not self.doubt and (worker := get_worker_info()):
                stack.callback(setattr, self, "_observer", None)
                self._observer = Observer(_roots_of(worker.dataset))
            yield

    def steps(self, job: Job, reporter: Reporter, allocate: Allocate) -> Steps:
        keeper = (self.lane == "process" and current.keeper) or self._keeper(reporter)

        def give_up(why: str) -> None:
            reporter.gave_way(f"samples are not kept whole, since the dataset {why}")
            # On a thread, it may have been another that drew.
            if self.plan and self.lane != "thread" and not why.startswith(CHANGED_MEANWHILE):
                self.doubt = why
                reporter.say(Doubt(self.plan.group, why))

        whole = None
        try:
            whole = WholeSamples(job, keeper, *self._plan_and_observer(job), give_up)
        except Declined as why:
            give_up(str(why))

        def keep(indices: Any, as_torch: Callable[..., Any], load: Any = None) -> Any:
            with using(keeper):
                return (
                    whole.fetch(indices, as_torch, load)
                    if whole and whole.is_on
                    else as_torch(load)
                )

        def begin() -> None:
            keeper.begin_pass()
            if whole:
                whole.begin_pass()

        return Steps(begin=begin, keep=keep, unkept=whole.unkept if whole else None)

    def _plan_and_observer(self, job: Job) -> tuple[Plan, Observer | None]:
        if self.doubt or self.plan is None:
            raise Declined(self.doubt)
        observer = self._observer
        if observer and (change := observer.change()):
            raise Declined(f"is changed by worker_init_fn, at {change}")
        if self.shared is not None:
            observer = observer or Observer(_roots_of(job.dataset))
            if self.lane == "process" and not self.shared <= observer.shared_values():
                raise Declined(f"{CHANGED_MEANWHILE}, in shared memory")
        if self.runs_collate and not observer:
            observer = Observer.of_the_near(_roots_of(job.dataset))
        return self.plan, observer


class _Memory:
    """Follows one loader's dataset from pass to pass."""

    def __init__(self) -> None:
        self.fingerprint: Fingerprint | None = None
        self.changes_on_end = 0

    def renew(self, roots: dict[str, object]) -> Fingerprint:
        before = self.fingerprint
        if before and before.snapshot.is_unchanged(roots):
            self.changes_on_end = 0
            return before
        self.fingerprint = None
        self.fingerprint = now = Fingerprint(roots)
        now.snapshot.release()
        self.changes_on_end = (self.changes_on_end + 1) * bool(before and before.name != now.name)
        return now


def _plan(job: Job, where: Where) -> tuple[Plan, frozenset[object]]:
    """Raises Declined with what it is about the dataset that stands in the way."""
    roots = _roots_of(job.dataset)
    if job.iterable:
        raise Declined("is a stream")
    is_by_the_batch = job.batched and hasattr(type(roots["dataset"]), "__getitems__")
    if is_by_the_batch and not where.repeats_batches:
        raise Declined(BY_THE_BATCH)
    if where.lane == "thread" and _runs_init(job):
        raise Declined("may be changed by worker_init_fn, on another thread")
    memory = where.remembered(_Memory)
    # It may say which file the dataset opens. A method's object may hold the whole training.
    if where.lane == "process" and _runs_init(job) and not inspect.ismethod(job.worker_init_fn):
        roots["worker_init_fn"] = job.worker_init_fn
    try:
        fingerprint = memory.renew(roots)
    except Uncomparable as why:
        raise Declined(f"cannot be compared: {why}") from None
    if memory.changes_on_end > 1:
        raise Declined("changes from each pass to the next")
    # A new interpreter has the globals that an import gives, and not those of this process.
    is_spawned = where.lane == "process" and not where.would_fork
    init = (
        getattr(job.worker_init_fn, "func", job.worker_init_fn) if where.lane != "inline" else None
    )
    name = fingerprint.name + ascii((is_spawned, getattr(init, "__qualname__", None))).encode()
    plan = Plan(group_named(name), name, where.repeats_batches)
    return plan, frozenset(fingerprint.snapshot.shared_values)


def decide(job: Job, survey: Survey, where: Where) -> Decision | None:
    if (claims := where.claims) is None:
        return None
    if all(type(leaf) is TensorDataset for leaf in survey.leaves):
        raise Declined("the samples are in memory already")
    plan, shared, doubt = None, frozenset[object](), None
    try:
        plan, shared = _plan(job, where)
        doubt = claims.doubts.get(plan.group)
    except Declined as why:
        doubt = str(why)
    last = where.memory.get(Plan)
    where.memory[Plan] = plan
    if last and last != plan:
        claims.release({last.group})
    # Sending a dataset to a new interpreter moves its tensors to shared memory.
    is_exposed = where.lane != "process" or shared or not where.would_fork
    return _Keeping(
        claims.shelf,
        claims.owner,
        where.lane,
        _runs_init(job),
        job.collate_fn is not default_collate and job.collate_fn is not default_convert,
        plan,
        shared if is_exposed else None,
        doubt,
        counters=claims.counters,
    )
