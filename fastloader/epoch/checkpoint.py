"""A pass's Progress as a `state_dict`, and the way back. docs/resume.md describes the format."""

import base64
import inspect
import itertools
import pickle
import warnings
from typing import Any

import numpy as np
import torch.distributed
from torch.utils.data import DataLoader, IterableDataset

from fastloader import torch_internals
from fastloader.epoch.chance import Chance, Dice, sparing_generators
from fastloader.epoch.progress import (
    Order,
    Progress,
    checksum,
    frozen,
    self_resuming_sampler,
    stateful_sampler,
)
from fastloader.pool.job import StreamPosition, derive_seed

FORMAT, VERSION = "fastloader", 1
State = dict[str, Any]


class Misfit(Exception):
    """The state is not of this loader. The text says how."""


def warn_misfit(misfit: Exception) -> None:
    warnings.warn(
        f"The DataLoader's saved position cannot be used, so it starts a new epoch: {misfit}.",
        stacklevel=3,
    )


def _plain(value: Any) -> Any:
    """NumPy's types become ones that `torch.load(weights_only=True)` accepts."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biufcmMSU":
        data = base64.b64encode(value.tobytes()).decode()
        shape = list(value.shape) if isinstance(value, np.ndarray) else None
        return {"__numpy__": value.dtype.str, "shape": shape, "data": data}
    return _map_containers(value, _plain)


def _rich(value: Any) -> Any:
    if type(value) is dict and "__numpy__" in value:
        flat = np.frombuffer(base64.b64decode(value["data"]), value["__numpy__"])
        return flat[0] if value["shape"] is None else flat.reshape(value["shape"]).copy()
    return _map_containers(value, _rich)


def _map_containers(value: Any, change: Any) -> Any:
    if type(value) is dict:
        return {key: change(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        is_flat = {int, float, str}.issuperset(map(type, value))
        return type(value)(value if is_flat else map(change, value))
    return value


def _length(sized: Any) -> int | None:
    try:
        return len(sized)
    except (TypeError, NotImplementedError):
        return None


def _rank_and_world() -> tuple[int, int]:
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return torch.distributed.get_rank(), torch.distributed.get_world_size()
    return 0, 1


def _shape(loader: DataLoader) -> State:
    """What must be the same for a position to mean the same."""
    shape: State = {"dataset length": _length(loader.dataset)}
    shape["sampler"] = type(loader.sampler).__name__
    if self_resuming_sampler(loader) is None:
        shape["batch_size"], shape["drop_last"] = loader.batch_size, loader.drop_last
        shape["number of batches"] = _length(torch_internals.index_sampler(loader))
        shape["number of ranks"] = _rank_and_world()[1]
    return shape


def save(loader: DataLoader, progress: Progress | None) -> State:
    state: State = {"format": FORMAT, "version": VERSION, "rank": _rank_and_world()[0]}
    state["shape"] = _shape(loader)
    if progress is None or progress.finished:
        stateful = stateful_sampler(loader)
        state["between_passes"] = {
            "dice": Dice(loader).capture(with_global=False),
            "sampler": None if stateful is None else frozen(stateful.state_dict()),
            # Persistent workers draw no seed for later passes, so the resumed loader must not.
            "last_seed": progress.pass_seed if progress and loader.persistent_workers else None,
        }
        return _plain(state)
    state["in_pass"] = at = {
        "received": progress.received,
        "also_received": sorted(progress.also_received),
        "base_seed": progress.base_seed,
        "pass_seed": progress.pass_seed,
        "before_iter": progress.before_iter,
        "before_first": progress.before_first,
        "dice": Dice(loader).capture(with_global=False) if progress.before_first is None else {},
        "checksum": checksum(progress.last_indices) if progress.received else None,
        "sampler": progress.sampler_state,
    }
    if (sampler := self_resuming_sampler(loader)) is not None:
        at["sampler"] = sampler._resume_state(progress.received * (loader.batch_size or 1))
        at["batching"] = [loader.batch_size, _rank_and_world()[1]]
    if isinstance(loader.dataset, IterableDataset):
        at["workers"], at["next_worker"] = progress.workers, progress.next_worker
        streams = {0: progress.live_stream.position()} if progress.live_stream else progress.streams
        at["streams"] = [
            [worker, stream.batches, stream.ended, stream.state and pickle.loads(stream.state)]
            for worker, stream in sorted(streams.items())
        ]
    return _plain(state)


class Resume:
    """A state that fits its loader. Raises Misfit otherwise, having changed nothing."""

    def __init__(self, loader: DataLoader, state: State) -> None:
        if not isinstance(state, dict):
            raise TypeError(f"load_state_dict needs a dict, not {type(state).__name__}")
        if state.get("format") != FORMAT:
            raise Misfit("it was not saved by fastloader")
        if state.get("version") != VERSION:
            raise Misfit(f"its version is {state.get('version')}, and this release reads {VERSION}")
        self.state = state
        try:
            rich = _rich(state)
            self._between: State | None = rich.get("between_passes")
            self._at: State = rich["in_pass"] if self._between is None else {}
            self._is_own_rank = rich["rank"] == _rank_and_world()[0]
            self._saved_shape = rich["shape"]
            self.check(loader)
            self._progress = self._read_progress()
        except (KeyError, TypeError, ValueError, AttributeError) as error:
            raise Misfit(f"it is damaged ({error!r})") from error

    def check(self, loader: DataLoader) -> None:
        for name, value in _shape(loader).items():
            if (saved := self._saved_shape.get(name)) != value:
                raise Misfit(f"its {name} is {saved}, and this loader's is {value}")
        at = self._at
        if "streams" in at and at["workers"] != loader.num_workers:
            raise Misfit(
                f"its streams are those of num_workers={at['workers']}, not {loader.num_workers}"
            )
        if self._is_own_rank:
            return
        if "streams" in at or at.get("also_received"):
            raise Misfit(f"it is the position of rank {self.state['rank']} in a stream of its own")
        dice = Dice(loader)
        for chance in (self._between or at)["dice"], at.get("before_iter"), at.get("before_first"):
            if chance and not dice.is_seeded_alike(chance):
                raise Misfit(f"it holds the generators of rank {self.state['rank']}")

    def _read_progress(self) -> Progress:
        at = self._at
        if self._between is not None:
            seed = next_pass_seed(self._between["last_seed"] or 0)
            return Progress(seed, seed)
        return Progress(
            base_seed=at["base_seed"],
            pass_seed=at["pass_seed"],
            received=at["received"],
            also_received=set(at["also_received"]),
            before_iter=at["before_iter"],
            before_first=at["before_first"],
            sampler_state=at["sampler"],
            next_worker=at.get("next_worker", at["received"]),
            streams={
                worker: StreamPosition(batches, ended, pickle.dumps(state) if state else None)
                for worker, batches, ended, state in at.get("streams", ())
            },
        )

    def apply_now(self, loader: DataLoader) -> bool:
        """Do what need not wait for iter(). Returns whether anything is left for it."""
        if self._between is None:
            if any(s.batches and not (s.state or s.ended) for s in self._progress.streams.values()):
                warnings.warn(
                    f"{type(loader.dataset).__name__} has no state_dict and load_state_dict, so "
                    "the DataLoader resumes by reading and skipping the batches already received.",
                    stacklevel=3,
                )
            return True
        # Now, so that a set_epoch() between here and iter() has the last word.
        Dice(loader).restore(self._between["dice"])
        sampler = stateful_sampler(loader)
        if sampler is not None and self._between["sampler"] is not None:
            sampler.load_state_dict(self._between["sampler"])
            if type(sampler).__module__.startswith("torchdata."):
                iter(
                    sampler
                )  # Its next iterator is the rest of the finished epoch, which is empty.
        return self._between["last_seed"] is not None

    def progress(self) -> Progress:
        return self._progress

    def order(self, loader: DataLoader) -> Order:
        """The rest of the saved pass's order, or a new pass's if that cannot be had."""
        dice, progress = Dice(loader), self._progress
        if self._between is not None:
            return new_order(loader, progress)
        untouched = dice.capture(with_global=False)
        try:
            with sparing_generators():
                return Order(loader, progress, dice, self._rest(loader, dice))
        except Misfit as misfit:
            warn_misfit(misfit)
        dice.restore(untouched)
        seed = next_pass_seed(progress.pass_seed)
        vars(progress).update(vars(Progress(seed, seed, progress.workers)))
        return new_order(loader, progress)

    def _rest(self, loader: DataLoader, dice: Dice) -> Any:
        at, progress, source = self._at, self._progress, torch_internals.index_sampler(loader)
        dice.restore(at["dice"])
        if "streams" in at:
            return iter(source)
        if (sampler := self_resuming_sampler(loader)) is not None:
            try:
                sampler._resume_from(at["sampler"])
            except ValueError as error:
                raise Misfit(str(error)) from error
            # It counts from where it resumes, and so does this pass.
            is_alike = at["batching"] == [loader.batch_size, _rank_and_world()[1]]
            ahead = {position - progress.received for position in progress.also_received}
            progress.received, progress.also_received = 0, ahead if is_alike else set()
            saved = progress.before_first or {}
            dice.restore({name: saved[name] for name in saved.keys() & {"generator"}})
            return _with_first_drawn(iter(source))
        dice.restore(progress.before_iter)
        stateful = stateful_sampler(loader)
        if stateful is not None and at["sampler"] is not None:
            dice.restore(progress.before_first or {})
            stateful.load_state_dict(frozen(at["sampler"]))
            return _with_first_drawn(iter(source))
        iterator = iter(source)
        if progress.before_first is None:
            return iterator
        dice.restore(progress.before_first)
        if progress.received:
            last = list(itertools.islice(iterator, progress.received - 1, progress.received))
            if not last or (self._is_own_rank and checksum(last[0]) != at["checksum"]):
                raise Misfit(
                    "the sampler does not repeat its order; seed it, or give it a state_dict"
                )
            progress.last_indices = last[0]
        return _with_first_drawn(iterator)


def _with_first_drawn(iterator: Any) -> Any:
    """A sampler does its shuffling on the first draw, which must see the restored generators."""
    return itertools.chain(list(itertools.islice(iterator, 1)), iterator)


def next_pass_seed(seed: int) -> int:
    return derive_seed(seed, -2)


def dice_before_iter(loader: DataLoader, dice: Dice) -> Chance:
    is_lazy = inspect.isgeneratorfunction(
        getattr(torch_internals.index_sampler(loader), "__iter__", None)
    )
    return {} if is_lazy else dice.capture()


def new_order(loader: DataLoader, progress: Progress) -> Order:
    dice = Dice(loader)
    before = dice_before_iter(loader, dice)
    iterator = iter(torch_internals.index_sampler(loader))
    progress.before_iter = before and dice.in_play(before)
    return Order(loader, progress, dice, iterator)
