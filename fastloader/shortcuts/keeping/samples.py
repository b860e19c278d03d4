"""Keeps whole samples, for as long as making one is seen to draw nothing and to change nothing."""

import contextlib
import operator
import pickle
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, NamedTuple

import numpy as np
import torch

from fastloader.contract.declined import Declined
from fastloader.pool.failures import short
from fastloader.pool.job import Job
from fastloader.shortcuts.keeping import beginnings, packing
from fastloader.shortcuts.keeping.current import current
from fastloader.shortcuts.keeping.keeper import MISSING, Keeper, Place
from fastloader.shortcuts.keeping.observer import Observer
from fastloader.survey.wrappers import inside_subsets

CHANGED_MEANWHILE = "has changed during the pass"
BY_THE_BATCH = "makes a batch's samples together, and the batches differ from epoch to epoch"


class Plan(NamedTuple):
    """Says under which name a dataset's samples are kept in one pass."""

    group: int
    name: bytes
    repeats_batches: bool


def _name_of(index: Any, repeats_batches: bool) -> bytes:
    """Raises Declined for an index that may never come again."""
    kind = type(index)
    if kind is int or kind is str:
        return ascii(index).encode()
    is_scalar = kind is torch.Tensor and index.ndim == 0 and not index.is_floating_point()
    if is_scalar or issubclass(kind, np.integer):
        return f"{index.dtype} {int(index)}".encode()
    if not repeats_batches:
        raise Declined(f"is given a {kind.__name__} as an index, which may never come again")
    if kind is list or kind is tuple:
        return pickle.dumps((kind, [_name_of(each, True) for each in index]))
    return b"".join(packing.pack(index).parts)


class WholeSamples:
    """Serves one worker or loop while its job lasts. `give_up` is given a clause that says why."""

    def __init__(
        self,
        job: Job,
        keeper: Keeper,
        plan: Plan,
        observer: Observer | None,
        give_up: Callable[[str], None],
    ) -> None:
        """With an observer, it also looks for changes by others before each batch."""
        self._job, self._keeper, self._plan, self._give_up = job, keeper, plan, give_up
        self._dataset, self._subsets = inside_subsets(job.dataset)
        self._observer, self._is_exposed = observer, observer is not None
        self._name = plan.name + beginnings.circumstances()
        self._addresses = beginnings.addresses_in(self._dataset)
        self._unstored: list[tuple[Place, packing.Packed]] = []
        self._has_loaded = False  # Since the last look for changes.
        self._is_first_miss, self.is_on = True, True
        self._passes, self._is_check_due = 0, False
        keeper.note_use(plan.group)

    def begin_pass(self) -> None:
        self._is_check_due, self._passes = self._passes > 0, self._passes + 1

    def fetch(self, indices: Any, as_torch: Callable[..., Any], load: Any) -> Any:
        self._begin_batch()
        if not self._job.batched:
            samples = self._result(lambda _: as_torch(load), False, indices)
        elif not load and getattr(self._dataset, "__getitems__", None):
            samples = self._result(lambda _: as_torch(), True, indices)
        else:
            load = load or partial(operator.getitem, self._job.dataset)
            samples = as_torch(partial(self._result, load, False))
        self._store_if_repeatable()
        return samples

    def unkept(self, indices: Any) -> Any:
        has, group = self._keeper.shelf.has, self._plan.group
        with contextlib.suppress(Declined, LookupError, TypeError):
            if self.is_on and type(indices) is list:
                return [it for it in indices if not has(self._name_for(it, False), group)]
        return indices

    def _begin_batch(self) -> None:
        dataset, self._subsets = inside_subsets(self._job.dataset)
        self._unstored = []  # There are some only if the last batch failed.
        if dataset is not self._dataset:
            self._stop(CHANGED_MEANWHILE)
        elif self._observer:
            self._observer.forget_states()
            self._look_for_changes()
            is_due, self._is_check_due = self._is_check_due, False
            observer = self._observer if self._is_exposed else None
            if observer and (change := observer.change(False, is_due)):
                self._stop(f"{CHANGED_MEANWHILE}, at {change}")

    def _stop(self, why: str) -> None:
        if self._observer and self._observer.is_late:
            self._keeper.shelf.release(self._plan.group, may_be_found=False)
        self.is_on, self._unstored, self._observer = False, [], None
        self._give_up(why)

    def _look_for_changes(self) -> None:
        has_loaded, self._has_loaded = self._has_loaded, False
        if has_loaded and self._observer and (change := self._observer.change()):
            self._stop(f"changes {change}")

    def _store_if_repeatable(self) -> None:
        self._look_for_changes()
        if self._unstored and self._observer and (doubt := self._observer.look_for_draws()):
            self._stop(doubt)
        unstored, self._unstored = self._unstored, []
        for place, packed in unstored:
            self._keeper.put(place, packed)

    def _own_index(self, index: Any) -> Any:
        for subset in self._subsets:
            is_list = isinstance(index, list)
            index = [subset.indices[each] for each in index] if is_list else subset.indices[index]
        return index

    def _name_for(self, index: Any, is_batch: bool) -> bytes:
        own_index = self._own_index(list(index) if is_batch and self._subsets else index)
        if is_batch and not self._plan.repeats_batches:
            raise Declined(BY_THE_BATCH)
        return self._name + b"%d" % is_batch + _name_of(own_index, self._plan.repeats_batches)

    def _result(self, load: Callable[[Any], Any], is_batch: bool, index: Any) -> Any:
        if not self.is_on:
            return load(index)
        try:
            name = self._name_for(index, is_batch)
        except Declined as why:
            self._stop(str(why))
            return load(index)
        except (LookupError, TypeError):  # It is for the dataset to raise.
            name = b""
        if not name:
            return load(index)
        place, again = Place(self._plan.group, name, self._addresses), partial(load, index)
        # A sample that changed something may bear on those after it.
        if self._has_loaded and self._keeper.shelf.has(name, place.group):
            self._look_for_changes()
        if not self.is_on:
            return load(index)
        what = "the samples at indices" if is_batch else "the sample at index"
        kept = self._keeper.take(place, again, lambda: f"{what} {short.repr(index)}")
        return self._observed(place, again) if kept is MISSING else kept

    def _observed(self, place: Place, load: Callable[[], Any]) -> Any:
        if not (self._observer and self._observer.is_thorough):
            self._observer = Observer({"dataset": self._dataset})
        observer, self._has_loaded = self._observer, True
        # The first may turn out to be random, and then its parts are wanted.
        outer, is_first, self._is_first_miss = current.keeper, self._is_first_miss, False
        try:
            current.keeper, started_s = outer if is_first else None, perf_counter()
            result = observer.run(load)
            current.keeper = None
            if observer.doubt:
                self._stop(observer.doubt)
            elif observer.end_result():
                self._pack(place, result, perf_counter() - started_s, observer)
        finally:
            current.keeper = outer
        if is_first:  # Most that change something do so for each sample.
            self._look_for_changes()
        return result

    def _pack(self, place: Place, result: Any, took_s: float, observer: Observer) -> None:
        try:
            packed = packing.pack(result, took_s, place.addresses, is_held=observer.holds)
            self._unstored.append((place, packed))
        except Declined as why:
            self._stop(f"gives a sample that is not kept, since {why}")
