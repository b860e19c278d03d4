"""Decides whether a job has a Hugging Face dataset, and makes its batches or its samples."""

import contextlib
import functools
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import pyarrow as pa
from datasets import Dataset, IterableDataset
from torch.utils.data import default_collate

from fastloader.compat.checks import PatchWatch
from fastloader.contract.declined import Declined, decline_if
from fastloader.pool.job import Allocate, Job, KeyedStream, Steps
from fastloader.shortcuts.decision import Decision, Reporter, Where, name_of
from fastloader.shortcuts.hugging_face import checks, collators, formats, streams
from fastloader.shortcuts.hugging_face.collators import TRANSFORMERS_COLLATORS, Counterpart
from fastloader.shortcuts.hugging_face.rows import ReadySamples, Rows, Source, samples_of
from fastloader.shortcuts.hugging_face.tables import TableRows
from fastloader.survey.holdings import Survey, types_in

T = TypeVar("T")

_PATIENCE_BATCHES = 16


def _giving_way(function: Callable[..., T]) -> Callable[..., T]:
    """Lets a function that reads the libraries' insides decline if those are not as expected."""

    @functools.wraps(function)
    def call(*arguments: Any) -> T:
        try:
            return function(*arguments)
        except (AttributeError, TypeError) as error:
            raise Declined(f"datasets or transformers is not as expected ({error})") from None

    return call


def _backing_off(step: Callable[..., Any]) -> Callable[..., Any]:
    """Tries a step that keeps declining only now and then, since a try takes about 10 µs."""
    misses = 0

    def call(*arguments: Any) -> Any:
        nonlocal misses
        misses += 1
        if misses > _PATIENCE_BATCHES and misses % _PATIENCE_BATCHES:
            return NotImplemented
        result, misses = step(*arguments), 0
        return result

    return call


@_giving_way
def _counterpart_of(collator: Any, watch: PatchWatch) -> Counterpart:
    kind, library = type(collator), sys.modules.get(TRANSFORMERS_COLLATORS)
    decline_if(formats.find_torch_patch(watch))
    if collator is default_collate:
        return collators.TorchDefault(collator, watch)
    if kind in types_in("transformers.trainer_utils", "RemoveColumnsCollator"):
        watch.add(collator, "data_collator")
        inner = _counterpart_of(collator.data_collator, watch)
        return collators.WithoutUnusedColumns(collator, watch, inner)
    if library and (
        collator is library.default_data_collator or kind is library.DefaultDataCollator
    ):
        return collators.TransformersDefault(collator, watch)
    if library and kind.__module__ == library.__name__:
        from fastloader.shortcuts.hugging_face import padding  # It imports transformers.

        if counterpart := padding.COUNTERPARTS.get(kind.__qualname__):
            return counterpart(collator, watch)
    raise Declined(f"the collator {name_of(collator)} runs as it is written")


class _Maker:
    """Has the steps of one pass in one worker."""

    def __init__(self, dataset: Any, collator: Any, reporter: Reporter, allocate: Allocate) -> None:
        self._dataset, self._collator = dataset, collator
        self._reporter, self._allocate = reporter, allocate
        self._source: Any = TableRows(dataset)
        self._ready = ReadySamples()
        self._recognise_collator()

    def _recognise_collator(self) -> None:
        self._watch, self._checked, self._obstacle = PatchWatch(), set[object](), ""
        try:
            self._counterpart = _counterpart_of(self._collator, self._watch)
        except Declined as why:
            self._obstacle = str(why)

    @_giving_way
    def stream(self, version_obstacle: str | None) -> KeyedStream:
        decline_if(version_obstacle)
        self._source = source = streams.StreamRows(self._dataset)

        def samples(keys: list[Any]) -> list[Any]:
            with contextlib.suppress(Declined):
                if not self._reporter.is_off:
                    return self.fetch(keys)
            return source.librarys_samples(keys)

        return KeyedStream(source.keys, samples)

    def batch(self, keys: Any) -> Any:
        return self._collated(self._source, keys)

    def collate(self, samples: Any) -> Any:
        try:
            return self._collated(self._ready, samples)
        except Declined:
            # It gets only what `batch` or `stream` has declined, for a reason nearer to the cause.
            raise Declined from None

    def fetch(self, keys: Any, as_torch: object = None) -> list[Any]:
        formats.require_no_mode()
        samples = samples_of(self._checked_rows(self._source, keys), self._source.stands_alone)
        self._reporter.used()
        return samples

    def _collated(self, source: Source, keys: Any) -> Any:
        if self._watch.has_changed():
            self._recognise_collator()
        decline_if(self._obstacle)
        formats.require_no_mode()
        counterpart = self._counterpart
        rows = self._checked_rows(source, keys, counterpart)
        batch = counterpart.finish(counterpart.gather(rows, self._allocate))
        self._reporter.used()
        return batch

    @_giving_way
    def _checked_rows(self, source: Source, keys: Any, way: Counterpart | None = None) -> Rows:
        """Gives the rows, once those of their layout have given what they do in the library.

        The library's own code thus runs in each pass, and that is how the loader learns what to
        compare before it keeps this worker for the next.
        """
        rows = source.rows(keys)
        if (way, source.layout) not in self._checked:
            checks.require_agreement(source, keys, way, self._reporter)
            self._checked.add((way, source.layout))
        return rows


@dataclass
class _Gathering(Decision):
    # A worker thread's job has a function of ours in the place of default_collate.
    collates_by_default: bool
    stream_obstacle: str | None

    def steps(self, job: Job, reporter: Reporter, allocate: Allocate) -> Steps:
        collator = default_collate if self.collates_by_default else job.collate_fn
        maker = _Maker(job.dataset, collator, reporter, allocate)
        return Steps(
            batch=_backing_off(maker.batch),
            fetch=_backing_off(maker.fetch),
            # Workers do default_collate well.
            collate=None if self.collates_by_default else _backing_off(maker.collate),
            stream=functools.partial(maker.stream, self.stream_obstacle),
        )


@_giving_way
def decide(job: Job, survey: Survey, where: Where) -> Decision | None:
    shards = types_in("accelerate.data_loader", "IterableDatasetShard")
    leaves = [leaf.dataset if type(leaf) in shards else leaf for leaf in survey.leaves]
    if not any(isinstance(leaf, Dataset | IterableDataset) for leaf in leaves):
        return None
    if not job.batched:
        raise Declined("batch_size is None")
    if int(pa.__version__.partition(".")[0]) < 14:  # It does not export its buffers to C++.
        raise Declined("pyarrow is older than version 14")
    with contextlib.suppress(Declined):
        _counterpart_of(job.collate_fn, PatchWatch())  # Forked workers then have its imports.
    obstacle = streams.version_obstacle() if job.iterable else None
    return _Gathering(job.collate_fn is default_collate, obstacle)
