"""The drop-in DataLoader."""

import inspect
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, TypeVar

import torch

from fastloader.advice.diagnosis import diagnose
from fastloader.advice.evidence import Evidence
from fastloader.compat import torch_internals
from fastloader.compat.once import once
from fastloader.contract.pickles import storable
from fastloader.epoch import hooks
from fastloader.epoch.arguments import Loader, Options, checked
from fastloader.epoch.inline import InlineIterator
from fastloader.epoch.lanes import left_to_torch
from fastloader.epoch.pooled import PooledIterator
from fastloader.epoch.session import Session
from fastloader.stats.report import Stats, report
from fastloader.survey.holdings import Survey

if TYPE_CHECKING:
    from fastloader.readers.storage.cache import Cache

T_co = TypeVar("T_co", covariant=True)
Self = TypeVar("Self", bound="DataLoader[Any]")


@storable
class DataLoader(Loader[T_co]):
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
        cache: A size such as "50%", or a Cache, in which to keep what is the same in every epoch.
            It is your promise that the files do not change during the run.
        **newer: Keywords that the installed torch has gained. Unless they have their defaults,
            torch's own iterator runs each pass.
    """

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
        cache: "Cache | int | str | None" = None,
        **newer: Any,
    ) -> None:
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=checked(self, "num_workers", num_workers),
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
            **newer,
        )
        self.in_order = in_order
        if newer:
            self._newer_arguments = newer
        options = Options(reuse_workers, worker_mode, device, max_restarts, shortcuts, cache)
        DataLoader._take_options(self, options)

    def _take_options(self, options: Options) -> None:
        """Does all that our constructor adds to torch's."""
        for name, value in options._asdict().items():
            if name not in self._options_apart:
                setattr(self, name, value)
            elif value != Options._field_defaults[name]:
                self._options_apart = {**self._options_apart, name: checked(self, name, value)}
                if value != DEFAULT_ARGUMENTS[name]:  # Lightning rebuilds the loader from it.
                    vars(self).setdefault(name, value)
        vars(self)["_session"] = Session()
        self._session.take_cache(self)  # Now, while the loader that this replaces still has it.
        hooks.current.note_loader()
        if obstacle := torch_internals.hook_obstacle():
            self._session.leave_to_torch(self, obstacle)

    @once
    def _session(self) -> Session:
        """A subclass may call torch's constructor by name, or none, and so pass ours by."""
        return Session()

    def __setstate__(self, state: Any) -> None:
        hooks.current.note_loader()
        if inherited := getattr(super(), "__setstate__", None):  # A user's mixin may have one.
            return inherited(state)
        members, slots = state if type(state) is tuple else (state, {})
        vars(self).update(members)
        for name, value in slots.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._options_apart:
            value = checked(self, name, value)
        if "_session" in vars(self):
            if name == torch_internals.PERSISTENT_ITERATOR and value is None:
                self._session.keeper.release()
            elif name in _NEWER:
                self._newer_arguments = {**self._newer_arguments, name: value}
        super().__setattr__(name, value)

    def __iter__(self) -> Any:
        return hooks.start_pass(self, self._session, super().__iter__)

    def _get_iterator(self) -> Any:
        # A subclass's own __iter__ may come straight here.
        return hooks.start_pass(self, self._session, self._fastloader_iterator)

    def _fastloader_iterator(self) -> Any:
        session = self._session
        survey = session.survey(self)
        if reason := left_to_torch(self):
            session.leave_to_torch(self, reason)
            return super()._get_iterator()
        if self.num_workers == 0:
            return InlineIterator(self, session, survey)
        self.check_worker_number_rationality()
        return PooledIterator(self, session, survey)

    def start(self: Self) -> Self:
        """Start the workers now, so that the first pass need not. It draws no random number."""
        self._start(wait=True)
        return self

    def _start(self, wait: bool) -> None:
        session = self._session
        if self.num_workers and not left_to_torch(self) and not session.keeper.is_in_use():
            lane = session.lane(self, Survey(self.dataset))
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
        """Tells where the time has gone so far, the bottleneck, and what to do about it."""
        session = self._session
        recorder, totals = session.recorder, session.totals(self)
        kept = session.kept_bytes()
        evidence = Evidence(self, recorder, totals, session.keeper.ring_bytes(), sum(kept.values()))
        return report(recorder, totals, session.keeper.held_bytes() | kept, diagnose(evidence))

    def state_dict(self) -> dict[str, Any]:
        """Returns the position of the latest pass: just after the last batch that it handed out."""
        return hooks.current.save(self, self._session)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next `iter()` continue from there. A state that does not fit gets a warning."""
        hooks.current.load(self, self._session, state_dict)


# patch() changes these, so that an argument that is passed still counts.
DEFAULT_ARGUMENTS: dict[str, Any] = DataLoader.__init__.__kwdefaults__  # type: ignore[assignment]
_NEWER = torch_internals.DEFAULTS.keys() - inspect.signature(DataLoader.__init__).parameters.keys()
