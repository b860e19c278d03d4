"""Runs the iterators of torchdata's StatefulDataLoader on other workers.

Those iterators still draw the indices, pick each task's worker, and write and read the checkpoints.
So all of that is torchdata's own, and only its processes and queues are exchanged.
"""

import inspect
import operator
import sys
import threading
from os import getpid
from typing import Any, NamedTuple, Protocol

from fastloader.compat.checks import Unexpected, find, foreign_part, require, self_check
from fastloader.compat.torch_internals import ExceptionWrapper, LoaderView

_PACKAGE = "torchdata.stateful_dataloader"
_LOADER, _WORKER = f"{_PACKAGE}.stateful_dataloader", f"{_PACKAGE}.worker"
_WITH_WORKERS = "_StatefulMultiProcessingDataLoaderIter"
_WITHOUT_WORKERS = "_StatefulSingleProcessDataLoaderIter"
_TESTED_RELEASE = "0.11."
_OF_WORKER = (
    *("_worker_loop", "_make_state_dict", "_AckStartup", "_IncrementalWorkerState"),
    *("_IterableDatasetStopIteration", "Stateful", "try_to_deserialize"),
)


def loader_class() -> Any:
    """Returns None in a program that has not imported it."""
    return getattr(sys.modules.get(_LOADER), "StatefulDataLoader", None)


def _of_worker(name: str) -> Any:
    return getattr(sys.modules.get(_WORKER), name, None) or find(_WORKER, name)


@self_check("torchdata", "StatefulDataLoader runs its own workers")
def _version_obstacle() -> None:
    if not (version := str(find("torchdata", "__version__"))).startswith(_TESTED_RELEASE):
        raise Unexpected(f"it is {version}, and not {_TESTED_RELEASE}x")
    require(**{name: find(_LOADER, name) for name in (_WITH_WORKERS, _WITHOUT_WORKERS)})
    require(**{name: _of_worker(name) for name in _OF_WORKER})


def obstacle() -> str | None:
    return (
        _version_obstacle()
        or foreign_part(_LOADER, _WITH_WORKERS, _WITHOUT_WORKERS, "_worker_loop")
        or foreign_part(_LOADER, "_StatefulBaseDataLoaderIter")
    )


def has_state(dataset: Any) -> bool:
    return isinstance(dataset, _of_worker("Stateful"))


def is_holding_first_pass(loader: Any) -> bool:
    """Tells whether `state_dict()` has made an iterator, which the next `iter()` is to return."""
    return bool(loader._initial_iter_for_state_dict)


class Names:
    """Gives an iterator that holds torchdata's as `inner` what its loader asks of it."""

    inner: Any = None
    _finished = property(operator.attrgetter("inner._finished"))

    def state_dict(self) -> Any:
        return self.inner.state_dict()


# In the consumer


class Opening(NamedTuple):
    """Asks a worker to begin reading the dataset, from a saved state if there is one."""

    worker: int
    saved: Any


class Unreported(NamedTuple):
    """Holds the indices of a batch after which no state is wanted."""

    indices: Any


class Report(NamedTuple):
    """Goes with each answer of a worker."""

    state: Any = None
    has_ended: bool = False  # The stream has, so there is no batch.
    is_idle: bool = False  # It had ended before, and torchdata expects no answer.


class Workers(Protocol):
    def begin(self, base_seed: int) -> None: ...

    def send(self, worker: int, request: Any, tag: Any) -> None: ...

    def receive(self) -> tuple[int, Any, Any, Exception | None, Report]:
        """Returns the worker, tag, batch, error and report of the next answer to arrive."""


class _Raising(ExceptionWrapper or object):  # type: ignore[misc]
    def __init__(self, error: Exception) -> None:
        self._errors = [error]

    def reraise(self) -> None:
        raise self._errors.pop()  # Or its traceback and this would hold each other.


class _Queue:
    """Is the queue of all results, or of one worker's tasks."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        self.opening = Opening(0, None)

    def put(self, message: Any) -> None:
        worker = self.opening.worker
        if type(message) is tuple:
            position, (indices, wants_state) = message
            self._workers.send(worker, indices if wants_state else Unreported(indices), position)
        elif message is not None:
            opening, self.opening = self.opening, Opening(worker, None)
            self._workers.send(worker, opening, (message, opening.saved is not None))

    def get(self, timeout: float) -> tuple[Any, Any]:
        while (answer := self._workers.receive())[-1].is_idle:
            pass
        worker, tag, batch, error, report = answer
        failure = None if error is None else _Raising(error)
        if type(tag) is tuple:
            return tag[0], _of_worker("_AckStartup")(worker, failure or report.state, tag[1])
        if report.has_ended:
            batch = _of_worker("_IterableDatasetStopIteration")(worker)
        return tag, (failure or batch, worker, report.state)

    def close(self) -> None:
        pass

    cancel_join_thread = close


class _Process:
    def __init__(self, workers: Workers, target: Any, args: tuple[Any, ...]) -> None:
        self._workers = workers
        self.pid = getpid()  # torch watches children by their ids, and this is no child's.
        given = dict(zip(inspect.signature(target).parameters, args, strict=True))
        given["index_queue"].opening = Opening(given["worker_id"], given["worker_state"])
        is_last = given["worker_id"] == given["num_workers"] - 1
        self._base_seed = given["base_seed"] if is_last else None

    def start(self) -> None:
        if self._base_seed is not None:
            self._workers.begin(self._base_seed)

    def is_alive(self) -> bool:
        return True  # `receive` reports deaths.

    def join(self, timeout: float | None = None) -> None:
        pass

    terminate = join


class _Context:
    Event = threading.Event

    def __init__(self, workers: Workers) -> None:
        self._workers = workers

    def Queue(self) -> _Queue:
        return _Queue(self._workers)

    def Process(self, target: Any, args: tuple[Any, ...]) -> _Process:
        return _Process(self._workers, target, args)


def make_iterator(loader: Any, workers: Workers | None) -> Any:
    """Makes torchdata's iterator, with any state that the loader has loaded. It pins nothing."""
    context = None if workers is None else _Context(workers)
    view = LoaderView(loader, pin_memory=False, multiprocessing_context=context)
    kind = find(_LOADER, _WITHOUT_WORKERS if workers is None else _WITH_WORKERS)
    iterator, loader.next_iter_state = kind(view, loader.next_iter_state), None
    return iterator


def fetch_with(iterator: Any, fetch: Any) -> None:
    """Has an iterator without workers get each batch as `fetch(indices)`."""
    iterator._dataset_fetcher.fetch = fetch


def next_of_map(iterator: Any) -> Any:
    """Is `next()` without the mark for the profiler, which costs more than a quick batch does."""
    try:
        batch = iterator._next_data()
    except StopIteration:
        iterator._finished = True
        raise
    iterator._num_yielded += 1
    return batch


# In a worker


class _StreamAsTorchs(NamedTuple):
    dataset: Any
    dataset_iter: Any
    ended: bool


def whole_state(worker: int, dataset: Any, stream: tuple[Any, bool] | None = None) -> Any:
    """`stream` is an iterable dataset's iterator, and whether that has ended."""
    fetcher = stream and _StreamAsTorchs(dataset, *stream)
    return _of_worker("_make_state_dict")(worker, int(stream is not None), fetcher, dataset)


class WorkerState:
    """Loads a worker's saved state, and then tells what has changed since it last told."""

    def __init__(self, opening: Opening, dataset: Any) -> None:
        (self._worker, self._saved), self._dataset = opening, dataset
        self._told = self._saved and _of_worker("_IncrementalWorkerState")(self._saved)
        self._load(dataset, self._saved and self._saved["dataset_state"])

    def load_iterator(self, iterator: Any) -> None:
        of_stream = self._saved and self._saved["fetcher_state"]
        self._load(iterator, of_stream and of_stream["dataset_iter_state"])

    def _load(self, holder: Any, state: Any) -> None:
        if state is not None:
            _of_worker("try_to_deserialize")(holder, state)

    def news(self, stream: tuple[Any, bool] | None) -> Any:
        state, self._saved = whole_state(self._worker, self._dataset, stream), None
        if self._told is not None:
            return self._told.generate_delta(state)
        self._told = _of_worker("_IncrementalWorkerState")(state)
        return state
