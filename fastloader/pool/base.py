"""What the pools of all lanes share: a ring, queues, and the protocol of a pass.

begin -> (send, collect)* -> [rewind -> (send, collect)*]* -> end -> begin ... -> close

In place of `begin`, a pass may be begun on a guess, which the next pass confirms or ends.
"""

import itertools
import os
import pickle
import time
import weakref
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import torch

from fastloader import _core
from fastloader._core import Kind
from fastloader.pool.job import Job, PassPlan
from fastloader.reuse.stale_memory import StaleMemory
from fastloader.stats.recorder import FIRST_USE, PassStart, Recorder
from fastloader.transport.delivery import RingReceiver
from fastloader.transport.unpack import NO_SLOTS, Slots, unpack

# Ending a pass waits for the sample in hand. A worker that takes longer is replaced.
END_WAIT_S = 3.0
# For each worker's threads and exit hooks, as in torch.
EXIT_WORK_S = 5.0
# One that is still importing its modules is given this long to get that far.
_START_WAIT_S = 120.0
# Longer than a validation run between two epochs: memory that is given back is slow to get again.
TRIM_AFTER_IDLE_S = 60.0
_PLAIN_INDICES = frozenset({int, type(None)})

open_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


@dataclass(frozen=True)
class Spec:
    """What makes one pool fit for another's pass."""

    lane: str  # "native", "thread", or the start method of worker processes.
    capacity: int
    keeps: bool
    is_promised: bool  # The user has promised that nothing changes between passes.
    pins: bool = field(compare=False)  # It chooses a new pool's ring, but either serves any pass.

    @property
    def has_own_copies(self) -> bool:
        """True if each worker has its own copy of the dataset."""
        return self.lane not in ("native", "thread")

    @property
    def pickles_job(self) -> bool:
        return self.lane in ("spawn", "forkserver")


class StalePass(Exception):
    """A pass's workers turn out to be older than a change, and no others can take it over."""

    def __init__(self, change: str, obstacle: str) -> None:
        super().__init__(
            "This pass cannot give torch's batches. Its workers are older than it, and first ran "
            f"code for which {change}. New workers cannot redo it, since {obstacle}. The next "
            "iter() starts new ones. With reuse_workers=False every pass does."
        )


class Opening(NamedTuple):
    """How a pass starts."""

    plan: PassPlan
    tasks: list[tuple[int, int, Any]]  # Each one's worker, position and indices.


class Pool(ABC):
    lane: str
    has_state = True  # Whether workers can differ from new ones, so that persistence matters.
    why_kept = "these workers hold nothing of the dataset's"
    old_pages: StaleMemory | None = None  # Of the parent's, if the workers are forks.
    sees_a_copy = False  # Whether persistent workers miss changes to the dataset.

    def __init__(self, spec: Spec, recorder: Recorder) -> None:
        self.capacity = spec.capacity
        self.receiver = RingReceiver.open(id(self), spec.pins)
        self.inbox: list[_core.Message] = []
        self.size = 0  # Workers 0 to size - 1 exist.
        self.closed = False
        self.was_interrupted = False  # While beginning a pass, so that it may be in any state.
        self.guess: Opening | None = None
        self.pass_start = PassStart("new", FIRST_USE)  # How the latest pass came by its workers.
        self.has_unused_workers = False
        self.known_definitions: Sequence[Any] = ()
        self._pid = os.getpid()
        self._recorder = recorder
        self.start_reason = FIRST_USE  # Why the next workers are needed.
        self._starting: set[int] = set()  # Those yet to unpickle their first job.
        self._exit_wait_s = 0.0  # How much longer the workers may take to answer, as they exit.
        self._dispatcher = self._new_dispatcher()
        self._tokens = itertools.count(1)
        self._job: Job | None = None
        self._plan: PassPlan | None = None
        open_pools.add(self)

    # What a lane provides

    @abstractmethod
    def _launch(self, worker: int) -> None: ...

    @abstractmethod
    def _begin_worker(self, worker: int, plan: PassPlan) -> None: ...

    @abstractmethod
    def _stop_workers(self, wait_s: float) -> None:
        """The dispatcher is closed by now, which tells them to exit."""

    def _take_job(self, job: Job, size: int) -> None:
        """Called before the workers begin. May dismiss those that do not fit the job."""
        self._job = job

    def _drop_job(self) -> None:
        self._job = self._plan = None

    def pause(self) -> None:  # noqa: B027
        """Called once a guess's tasks are sent."""

    def resume(self, job: Job) -> bool:
        """Goes on with a pass that was begun on a guess, if it fits the job as it is now."""
        return False

    def _hear(self, note: Any) -> None:
        self._recorder.hear(note)

    def prepare_next_pass(self) -> None:  # noqa: B027
        """Called after `end`, if the pool is kept."""

    def may_redo(self) -> bool:
        """Whether this pass may yet start over with new workers, which answer every task again."""
        return False

    def describe_death(self, worker: int) -> str:
        raise NotImplementedError(f"a worker of the {self.lane} lane cannot die alone")

    def pid_of(self, worker: int) -> int | None:
        """A worker that is a thread has none."""
        return None

    def exit_code_of(self, worker: int) -> int | None:
        return None

    def stack(self, worker: int) -> str:
        """Where the worker is now, if that can be told."""
        return ""

    def cpu_s(self) -> float:
        """A clock of the CPU time that this process and the workers use."""
        return time.process_time()

    def worker_bytes(self) -> int:
        """About what one more worker would cost in memory."""
        return 0

    def processes(self) -> int:
        """Counts its processes for the budget of idle pools, in which threads count as one."""
        return 1

    def held_bytes(self) -> dict[str, int]:
        """The memory that it holds besides the ring, by kind, as far as that is known."""
        return {}

    def ask_to_rest(self) -> bool:
        """Any thread may call this. Returns whether the workers will say what they hold."""
        return False

    def note_last_task(self) -> None:  # noqa: B027
        """Called at each batch, once the pass has no more to send."""

    def hear_of_rest(self) -> bool:
        """Takes in an idle pool's notes. Returns whether its workers have said what they hold."""
        return True

    # A pass

    def start(self, job: Job, size: int, wait: bool) -> None:
        """Have workers ready for a pass that is yet to come."""
        self._launch_up_to(size)
        if wait and (problem := self._handshake(Kind.END, b"", None)):
            self.dismiss(problem)
            raise RuntimeError(problem)

    def begin(self, job: Job, plan: PassPlan, size: int) -> None:
        self._take_job(job, size)
        self._plan = plan
        self._dispatcher.set_cancelled(False)
        self._launch_up_to(size)
        if not self.has_unused_workers:
            self.pass_start = PassStart("kept", self.why_kept)
        elif self.pass_start.way == "spares":
            self._recorder.note_start(self.pass_start.why)
        self.has_unused_workers = False
        for worker in range(self.size):
            self._begin_worker(worker, plan)

    def open(self, job: Job, opening: Opening) -> None:
        """Begin a pass and send its first tasks."""
        self.receiver.recycle()  # Or new workers would find the last pass's slots still taken.
        try:
            self.begin(job, opening.plan, opening.plan.num_workers)
        except KeyboardInterrupt:
            self.was_interrupted = True
            raise
        for task in opening.tasks:
            self.send(*task)

    def grow(self, size: int) -> None:
        for worker in range(self.size, size):
            self.replace(worker)
            self.size = worker + 1

    def replace(self, worker: int) -> None:
        """Put a new worker in the place of a dead one, in the middle of a pass."""
        assert self._plan is not None
        self._launch(worker)
        self._begin_worker(worker, self._plan)

    def rewind(self, plan: PassPlan, timeout_s: float | None) -> str | None:
        """Let persistent workers finish their tasks and start over. Returns what went wrong."""
        self._plan = plan
        self._dispatcher.set_cancelled(False)
        return self._handshake(Kind.REWIND, pickle.dumps(plan), timeout_s)

    def send(self, worker: int, position: int, indices: Any) -> None:
        if type(indices) is list and _PLAIN_INDICES.issuperset(map(type, indices)):
            body = pickle.dumps(indices)
        else:
            body = dumps_indices(indices)
        self._send_task(worker, position, body)

    def _send_task(self, worker: int, position: int, body: bytes) -> None:
        self._dispatcher.send(worker, Kind.TASK, position, body)

    def collect(self, timeout_s: float) -> list[int]:
        """Wait for something to arrive in `inbox`. Returns the workers found dead."""
        inbox = self.inbox
        dead = self._dispatcher.collect(inbox, timeout_s)
        for note in [message for message in inbox if message.kind is Kind.NOTE]:
            inbox.remove(note)
            self._hear(pickle.loads(note.body))
        return dead

    def unpack(self, body: bytes, indices: Any, slots: Slots) -> Any:
        return unpack(body, slots, self.known_definitions)

    def recover(self, message: _core.Message, indices: Any) -> Any:
        """Raise the error that a worker reported, or return the batch after all."""
        unpack(message.body, NO_SLOTS, self.known_definitions).reraise()

    def cause_of(self, message: _core.Message) -> str:
        """Says why the native worker failed on a batch that Python then loaded."""
        raise NotImplementedError

    def has_begun(self, worker: int) -> bool:
        return self._dispatcher.began(worker)

    def sample_at(self, worker: int) -> int:
        return self._dispatcher.sample_at(worker)

    def end(self, is_last: bool = False) -> None:
        """Returns when the workers have dropped their tasks and closed their files.

        Args:
            is_last: The caller closes the pool next, and waits for them to be gone.
        """
        problem: str | None = "ending a pass was interrupted"
        self.guess = self._plan = None
        try:
            self._dispatcher.set_cancelled(True)
            problem = self._handshake(Kind.END, b"", END_WAIT_S)
        finally:
            if problem and not is_last:
                self.dismiss(problem)
            self._drop_job()

    # Lifetime

    def give_up_pass(self, reason: str) -> None:
        self.dismiss(reason)
        self._drop_job()

    def dismiss(self, reason: str) -> None:
        """Let all workers go. The next pass starts others, on the same ring."""
        if self.size and not self.closed:
            self._dismiss(wait_s=0)
            self._start_over(reason)

    def _start_over(self, reason: str) -> None:
        self.size, self.start_reason, self._dispatcher = 0, reason, self._new_dispatcher()

    def _new_dispatcher(self) -> _core.Dispatcher:
        dispatcher = _core.Dispatcher(self.capacity, self.receiver.ring)
        dispatcher.trim_ring_after(TRIM_AFTER_IDLE_S)
        return dispatcher

    def abort(self, reason: str) -> None:
        """Dismiss workers that will not go by themselves."""
        if not self.closed:
            self._give_up_on(set(range(self.size)))
            self.dismiss(reason)

    def close(self, wait_s: float = 0.06) -> None:
        if self.closed or not self.is_ours():
            return
        self.closed = True
        self._dismiss(wait_s)
        self._drop_job()
        self.receiver.leave(id(self))

    def is_ours(self) -> bool:
        """False in a forked child, which must leave its parent's workers alone."""
        return self._pid == os.getpid()

    def _dismiss(self, wait_s: float) -> None:
        self._dispatcher.close()
        self._stop_workers(wait_s)
        self.inbox.clear()
        self.size, self.guess = 0, None

    def _launch_up_to(self, size: int) -> None:
        if self.size == 0:
            self._recorder.note_start(self.start_reason)
            self.pass_start, self.has_unused_workers = PassStart("new", self.start_reason), True
        self._launch_more(size)

    def _launch_more(self, size: int) -> None:
        while self.size < size:
            self._launch(self.size)
            self.size += 1

    def _handshake(self, kind: Kind, body: bytes, timeout_s: float | None) -> str | None:
        """Send every worker a message, and discard all that comes before their answers."""
        token, waiting, problem = next(self._tokens), set(range(self.size)), None
        for worker in waiting:
            self._dispatcher.send(worker, kind, token, body)
        began_at = counted_from = time.monotonic()
        was_starting, self._exit_wait_s = False, 0.0
        while waiting and not self.closed:
            now = time.monotonic()
            is_starting = bool(waiting & self._starting) and now < began_at + _START_WAIT_S
            if is_starting or was_starting:
                counted_from, was_starting = now, is_starting
            left_s = counted_from + (timeout_s or float("inf")) + self._exit_wait_s - now
            if left_s <= 0:
                self._give_up_on(waiting)
                return f"worker {min(waiting)} did not finish its work in {timeout_s:g} seconds"
            dead = self.collect(min(left_s, 60))
            for message in self.inbox:
                if message.kind is Kind.DONE and message.position == token:
                    waiting.discard(message.worker)
                    problem = problem or message.body.decode()
            self.inbox.clear()
            for worker in waiting.intersection(dead):
                waiting.remove(worker)
                problem = self.describe_death(worker)
        return problem or None

    def _give_up_on(self, workers: set[int]) -> None:  # noqa: B027
        """Stop workers that are stuck, where the lane can."""


def dumps_indices(indices: Any) -> bytes:
    """Tensors go by value: sharing one, as torch's queue would, costs a descriptor each."""
    try:
        return pickle.dumps(_compact(indices))
    except Exception:
        return bytes(ForkingPickler.dumps(indices))


def _compact(indices: Any) -> Any:
    # A view pickles with its whole storage, which for a sampler is the epoch's permutation.
    if type(indices) is torch.Tensor:
        return indices.clone()
    if type(indices) is list and any(type(index) is torch.Tensor for index in indices):
        return [_compact(index) for index in indices]
    return indices
