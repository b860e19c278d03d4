"""Makes one native source of a whole dataset, given a way to describe each one that it wraps."""

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch.utils.data import default_collate

from fastloader import _core
from fastloader.compat import torch_internals
from fastloader.contract.declined import Declined, decline_if
from fastloader.contract.indices import in_range
from fastloader.contract.source import Form, Freeze, NativeSource, Transformed
from fastloader.pool.job import Job
from fastloader.reuse.origin import only_seeds
from fastloader.shortcuts.decision import Where
from fastloader.shortcuts.native.frozen import Freezer
from fastloader.survey.holdings import Survey
from fastloader.survey.wrappers import Nest, as_rows, override, unwrap
from fastloader.transport.structure import numpy_collate

INIT_IS_PYTHON = "worker_init_fn is Python code"

# Describes one unwrapped dataset. Given a Freeze, that is its own twin, and is to read copies.
Describe = Callable[[Any, Freeze | None], NativeSource]
# Gives the final source, from the joined one and its parts.
Finish = Callable[[NativeSource, list[Any]], NativeSource]


def native_source(
    job: Job,
    where: Where,
    describe: Describe,
    finish: Finish = lambda whole, _: whole,
    narrow: Callable[[Nest], Nest] = lambda nest: nest,
) -> NativeSource:
    """Describes a twin of the job's dataset that no later change reaches, or raises Declined.

    Args:
        narrow: Gives a dataset with the same samples that is cheaper to describe.
    """
    _check_job(job)
    dataset = job.dataset  # The job will hold `renew`, which must not hold the job in turn.
    decline_if((nest := unwrap(dataset)).override())
    nest = narrow(nest)
    parts = _parts(nest, describe)
    nest, parts = where.remembered(Freezer).freeze(nest, parts, describe, where)

    def whole(parts: list[NativeSource]) -> NativeSource:
        return finish(_joined(nest, parts) if nest.members else parts[0], parts)

    def renew() -> NativeSource:
        for reader in Survey(dataset).readers + Survey(nest.dataset).readers:
            reader._begin_pass()
        return whole(_parts(nest, describe))

    has_files = any(hasattr(part.dataset, "_begin_pass") for part in parts)
    return dataclasses.replace(whole(parts), renew=renew if has_files else None)


def own_source(dataset: Any, freeze: Freeze | None) -> NativeSource:
    """Describes one of fastloader's datasets."""
    if freeze:
        dataset._freeze_arrays(freeze)
    base = next(k for k in type(dataset).__mro__ if k.__module__.partition(".")[0] == "fastloader")
    decline_if(override(dataset, base))
    return dataclasses.replace(dataset._native_source(), dataset=twin_of(dataset, base))


def twin_of(dataset: Any, kind: type) -> Any:
    """Makes a shallow copy that is a `kind`, so that no code of a user's subclass runs for it."""
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(dataset))
    transform = dataset.transform
    if not callable(transform) and isinstance(transform, Mapping | list):
        transform = dict(transform) if isinstance(transform, Mapping) else tuple(transform)
    twin.transform = transform
    for name in ("arrays", "paths", "window", "stride"):  # Our own datasets have these.
        if type(value := getattr(dataset, name, None)) is list:
            setattr(twin, name, value.copy())
    return twin


def _check_job(job: Job) -> None:
    if not job.batched:
        raise Declined("batch_size is None")
    if job.collate_fn not in (default_collate, numpy_collate):
        raise Declined("collate_fn is Python code")
    if not torch_internals.collates_arrays_as_stock():
        raise Declined("default_collate_fn_map has been changed")
    if job.worker_init_fn is not None and not only_seeds(job.worker_init_fn):
        raise Declined(INIT_IS_PYTHON)


def _parts(nest: Nest, describe: Describe) -> list[NativeSource]:
    parts: list[NativeSource] = []
    for leaf in nest.leaves():
        parts.append(part := describe(leaf, None))
        for field in part.fields:
            if isinstance(field, Transformed):
                raise Declined("the shortcut for torchvision is not used")
            if isinstance(field, Form) and (
                field.dtype.kind not in "biufc" or field.dtype.char in "gG"
            ):
                raise Declined(f"torch has no tensors of {field.dtype}")
        if part.layout() != parts[0].layout():
            raise Declined(
                "the samples of the concatenated datasets differ in shape, dtype or fields"
            )
        if part.takes_turns != parts[0].takes_turns:
            raise Declined("only some of the concatenated datasets have a random_window")
    return parts


def _joined(nest: Nest, parts: list[NativeSource]) -> NativeSource:
    """Puts the leaves' sources end to end."""
    firsts = [0, *itertools.accumulate(part.length for part in parts)]
    ranges = dict(zip(map(id, nest.leaves()), itertools.pairwise(firsts), strict=True))

    def translate(indices: Any) -> np.ndarray:
        rows = as_rows(indices)
        located = np.empty_like(rows)
        for leaf, own_rows, places in nest.split(rows):
            first, end = ranges[id(leaf)]
            located[... if places is None else places] = first + in_range(own_rows, end - first)
        return located

    is_flat = nest.firsts is not None and not any(member.members for member in nest.members)
    is_direct = is_flat and np.array_equal(nest.firsts, firsts)  # type: ignore[arg-type]
    cores = [part.core for part in parts]
    return dataclasses.replace(
        parts[0],
        core=_core.ConcatSource(cores, firsts[1:]) if len(parts) > 1 else cores[0],
        length=firsts[-1],
        remark=next(filter(None, (part.remark for part in parts)), ""),
        translate=None if is_direct else translate,
        dataset=nest.dataset,
    )
