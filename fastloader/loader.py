"""The drop-in DataLoader."""

import operator
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any, Literal, TypeVar

import torch
import torch.utils.data
from torch.utils.data import IterableDataset

from fastloader.advice.diagnosis import diagnose
from fastloader.advice.evidence import Evidence
from fastloader.compat import accelerate_internals, constructor, torch_internals
from fastloader.compat.lightning_internals import calling_fit
from fastloader.epoch import checkpoint, lightning_fit, rehearsal, resume
from fastloader.epoch.autotune import AutoWorkers
from fastloader.epoch.inline import InlineIterator
from fastloader.epoch.lanes import WORKER_MODES, left_to_torch
from fastloader.epoch.pooled import PooledIterator
from fastloader.epoch.session import Session
from fastloader.stats.report import Stats, report

T_co = TypeVar("T_co", covariant=True)
_StockLoader: Any = torch.utils.data.dataloader.DataLoader
Self = TypeVar("Self", bound="DataLoader[Any]")


class DataLoader(torch.utils.data.dataloader.DataLoader[T_co]):
    """`torch.utils.data.DataLoader`, with workers that outlast a pass and batches in shared memory.

    torch's arguments mean what they mean there, and the same seed gives the same batches.

    Args:
        num_workers: Also "auto", which finds the count while running and seeds each batch by its
            place in the epoch.
        reuse_workers: Keep workers between passes, wherever that cannot show in the results.
            False gives torch's worker lifetimes. "always" is your promise that the dataset, its
            code and its files do not change: nothing is compared, and each pass is begun early.
        worker_mode: "process", "thread" (for map-style datasets that wait on I/O or release the
            GIL), or "auto": C++ threads for fastloader's own datasets, else processes.
        device: Batches arrive on this device. For CUDA they are copied ahead on a side stream.
        max_restarts: How many dead workers a pass may replace, redoing their batches.
        shortcuts: Give the exact result of code that is recognised, such as a TensorDataset or an
            h5py read, by a faster way. False runs all of it as written.
    """

    shortcuts = True  # For a loader that an earlier release pickled.

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        reuse_workers: bool | Literal["always"] = True,
        worker_mode: Literal["auto", "process", "thread"] = "auto",
        device: torch.device | str | int | None = None,
        max_restarts: int = 0,
        shortcuts: bool = True,
    ) -> None:
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=_checked_num_workers(num_workers),
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **({"in_order": in_order} if torch_internals.HAS_IN_ORDER else {}),
        )
        # Plain attributes under the arguments' names: that is how Lightning rebuilds a loader.
        self.in_order = in_order
        self.reuse_workers = reuse_workers
        self.worker_mode = worker_mode
        self.device = device
        self.max_restarts = max_restarts
        self.shortcuts = shortcuts
        self._session = Session()
        if obstacle := torch_internals.hook_obstacle():
            self._session.leave_to_torch(self, obstacle)

    @property
    def multiprocessing_context(self) -> Any:
        if accelerate_internals.is_calling():  # It is about to build torch's loader from this one.
            constructor.wrap()
        return super().multiprocessing_context

    @multiprocessing_context.setter
    def multiprocessing_context(self, context: Any) -> None:
        _StockLoader.multiprocessing_context.fset(self, context)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "num_workers":
            value = _checked_num_workers(value)
        elif name in _CHECKS:
            _CHECKS[name](self, value)
        elif (
            name == torch_internals.PERSISTENT_ITERATOR
            and value is None
            and "_session" in vars(self)
        ):
            self._session.keeper.release()
        super().__setattr__(name, value)

    def __iter__(self) -> Any:
        session = self._session
        lightning_fit.before_iter(session, lambda loader: isinstance(loader, DataLoader))
        make, session.first_pass = session.first_pass, None
        start = partial(rehearsal.start_pass, self, session, super().__iter__)
        return make(start) if make else start()

    def _get_iterator(self) -> Any:
        session = self._session
        session.note_reads(self)
        if reason := left_to_torch(self):
            session.leave_to_torch(self, reason)
            return super()._get_iterator()
        if self.num_workers == 0:
            return InlineIterator(self, session)
        self.check_worker_number_rationality()
        return PooledIterator(self, session)

    def start(self: Self) -> Self:
        """Start the workers now, so that the first pass need not. It draws no random number."""
        self._start(wait=True)
        return self

    def _start(self, wait: bool) -> None:
        session = self._session
        if self.num_workers and not left_to_torch(self) and not session.keeper.is_in_use():
            lane = session.lane(self)
            session.keeper.start(lane.spec, lane.job, session.worker_count(self), wait)

    def close(self) -> None:
        """Stop all workers. Batches stay valid, and the next `iter()` starts new workers."""
        self._session.close()
        setattr(self, torch_internals.PERSISTENT_ITERATOR, None)

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def stats(self) -> Stats:
        """Where the time has gone so far, the bottleneck, and what to do about it."""
        session = self._session
        recorder, totals = session.recorder, session.totals(self)
        diagnosis = diagnose(Evidence(self, recorder, totals))
        return report(recorder, totals, session.keeper.held_bytes(), diagnosis)

    def state_dict(self) -> dict[str, Any]:
        """The position of the latest pass: just after the last batch that it handed out."""
        if accelerate_internals.is_calling():  # After every batch, whether or not anybody wants it.
            return accelerate_internals.with_keys_it_adjusts(self._saved_position(exact=False))
        return self._saved_position(exact=True)

    def _saved_position(self, exact: bool) -> dict[str, Any]:
        session = self._session
        if session.resume is not None:
            return dict(session.resume.state)
        if session.recorder.lane == "torch":
            return {**checkpoint.save(self, None), "unknown": session.recorder.lane_detail}
        if fit := calling_fit():
            return lightning_fit.save(fit, self, session.progress)
        return checkpoint.save(self, session.progress, exact=exact)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next `iter()` continue from there. A state that does not fit gets a warning."""
        session = self._session
        if fit := calling_fit():
            lightning_fit.load(fit, self, session, state_dict)
        else:
            session.resume = resume.load(self, state_dict)
        session.progress = None


def _checked_num_workers(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    if value != "auto":
        raise ValueError(f'num_workers must be a number or "auto", not {value!r}')
    return AutoWorkers.first_guess()


def _check_worker_mode(loader: DataLoader[Any], value: Any) -> None:
    if value not in WORKER_MODES:
        raise ValueError(f"worker_mode must be one of {WORKER_MODES}, not {value!r}")
    if value == "thread" and isinstance(loader.dataset, IterableDataset):
        raise ValueError(
            'worker_mode="thread" needs a map-style dataset: threads share one dataset, and each '
            'worker of an IterableDataset needs its own copy. Use worker_mode="process".'
        )


def _check_reuse_workers(loader: DataLoader[Any], value: Any) -> None:
    if isinstance(value, str) and value != "always":
        raise ValueError(f'reuse_workers must be True, False or "always", not {value!r}')


def _check_max_restarts(loader: DataLoader[Any], value: Any) -> None:
    if not hasattr(value, "__index__") or operator.index(value) < 0:
        raise ValueError(f"max_restarts must be a whole number, 0 or more, not {value!r}")


def _check_device(loader: DataLoader[Any], value: Any) -> None:
    try:
        if value is not None and not isinstance(value, int):
            torch.device(value)
    except (RuntimeError, TypeError) as error:
        raise ValueError(f"device={value!r} is not a torch device: {error}") from None


_CHECKS = {
    "reuse_workers": _check_reuse_workers,
    "worker_mode": _check_worker_mode,
    "max_restarts": _check_max_restarts,
    "device": _check_device,
}
