"""What the loader asks of our arrays and datasets. It knows them by these classes alone."""

import dataclasses
import itertools
import math
import os
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
from torch.utils import data

from fastloader import _core
from fastloader.indices import as_indices, in_range
from fastloader.wrappers import Nest, as_rows, override, unwrap

_MAX_SEARCHED = 100_000
_FEW_MEMBERS = 64


class Form(NamedTuple):
    """Of one field of a sample."""

    dtype: np.dtype
    shape: tuple[int, ...]

    @property
    def size_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Varying(NamedTuple):
    """A field of bytes, as many as each sample has. A batch has a list of them."""

    decode: Callable[[bytes], Any] | None = None
    is_collated: bool = False  # They decode to numbers, of which a batch has a tensor.


class Transformed(NamedTuple):
    """A field of images, for an `ImagePlanner` to turn into a Form."""

    transform: Any
    pixels: _core.Bitmap | None = None  # None if the source gives each file's bytes.


class Reader:
    """Reads through the extension. Each registers itself, since a dataset may hide it anywhere."""

    def __new__(cls, *_: Any, **__: Any) -> Any:
        reader = super().__new__(cls)
        registered[id(reader), os.getpid()] = reader
        return reader

    def _begin_pass(self) -> None:
        """Notice files that have changed."""

    def _totals(self) -> dict[str, int]:
        """Running totals over all workers."""
        raise NotImplementedError

    def _chunking(self, is_rough: bool = False) -> Any:
        """A `sampling.chunking.Chunking`, if samples share chunks. It may be rough if asked."""

    def _chunking_under(self, length: int, is_rough: bool = False) -> Any:
        """The same for a dataset of that length which holds it. Otherwise whether they match."""
        return len(self) == length and (self._chunking(is_rough) or True)  # type: ignore[arg-type]

    def _chunk_user(self) -> _core.ArraySource | _core.SelectionSource | _core.RecordReader:
        """Given a chunking: who is to be told of the samples that will be read."""
        raise NotImplementedError


# By their id, and the process that made them.
registered: weakref.WeakValueDictionary[tuple[int, int], Reader] = weakref.WeakValueDictionary()


@dataclasses.dataclass
class NativePlan:
    """All that the native lane needs to make a dataset's batches."""

    source: _core.BatchSource
    fields: Sequence[Form | Varying | Transformed]
    length: int
    keys: int | tuple[Any, ...] | None  # None for an array, n for a tuple of n, or a dict's keys.
    remark: str = ""  # For stats().
    translate: Callable[[Any], np.ndarray] | None = None  # To the source's indices, if they differ.
    # For each field, if any has images: their recipe, and whether the source gives it as Varying.
    images: Sequence[_core.ImageField | None] = ()
    is_varying: Sequence[bool] = ()
    images_in_a_group: int = 64  # How many are read before the first of them is decoded.
    takes_turns: bool = False  # See pass_seed.py. C++ counts the turns of all samples or of none.
    dataset: Any = None  # A twin of the user's, from which Python gets the same samples.

    def locate(self, indices: Any) -> np.ndarray:
        return self.translate(indices) if self.translate else as_indices(indices, self.length)

    def assemble(self, columns: Sequence[Any]) -> Any:
        if self.keys is None:
            return columns[0]
        if isinstance(self.keys, int):
            return list(columns)
        return dict(zip(self.keys, columns, strict=True))


class ImagePlanner(Protocol):
    """The shortcut for torchvision. What it cannot plan, it says in words."""

    def knows(self, dataset: Any) -> bool:
        """Whether it is one of the library's that `plan` may cover."""

    def narrowed(self, nest: Nest) -> Nest:
        """A dataset with the same samples, whose leaves may list only those that it has."""

    def plan(self, dataset: Any) -> NativePlan | str: ...

    def bind(self, plan: NativePlan) -> NativePlan | str:
        """The plan with its `images`, and a Form for each Transformed, checked on some samples.

        Its dataset gets copies of those transforms.
        """


class Unfreezable(Exception):
    """The text says why native threads could see what the program changes later."""


class Freezer(Protocol):
    def freeze(
        self, nest: Nest, plans: list[NativePlan], images: ImagePlanner | str
    ) -> tuple[Any, list[NativePlan]]:
        """A twin of the whole dataset, and its leaves' plans, that no later change reaches."""


class NativeDataset(Reader, data.Dataset[Any]):
    """A dataset whose batches C++ threads may be able to make."""

    _OWN_STATE: tuple[str, ...]  # Attributes that only follow from the others.

    def _plan(self) -> NativePlan | str:
        """The plan, or in words why there is none."""
        raise NotImplementedError

    def _has_images(self) -> bool:
        """Whether a field has a torchvision transform."""
        return False

    def _reuse_state(self) -> tuple[object, list[object]]:
        others = {key: value for key, value in vars(self).items() if key not in self._OWN_STATE}
        return [(key, id(value)) for key, value in others.items()], list(others.values())


def plan_native(
    dataset: object,
    images: ImagePlanner | str = "",
    image_obstacle: str | None = None,
    freezer: Freezer | None = None,
) -> NativePlan | str:
    """How C++ threads can make this dataset's batches, or in words why they cannot.

    There are no words for a dataset that has nothing to do with our readers or with `images`.
    """
    nest = unwrap(dataset)
    leaves = nest.leaves()
    for leaf in leaves:
        is_known = not isinstance(images, str) and images.knows(leaf)
        if not (is_known or isinstance(leaf, NativeDataset)):
            is_ours = bool(readers_in(dataset))
            return f"{type(leaf).__name__} is not one of fastloader's datasets" * is_ours
    if obstacle := nest.override():
        return obstacle
    if freezer is not None and not isinstance(images, str):
        nest = images.narrowed(nest)
    plans: list[NativePlan] = []
    for leaf in nest.leaves():
        if isinstance(plan := _plan_leaf(leaf, image_obstacle or images), str):
            return plan
        if plans and _layout(plan) != _layout(plans[0]):
            return "the samples of the concatenated datasets differ in shape, dtype or fields"
        if plans and plan.takes_turns != plans[0].takes_turns:
            return "only some of the concatenated datasets have a random_window"
        plans.append(plan)
    if freezer is not None:
        try:
            frozen, plans = freezer.freeze(nest, plans, images)
        except Unfreezable as why:
            return str(why)
        nest = unwrap(frozen)
    whole = _plan_nest(nest, plans) if nest.members else plans[0]
    if whole.images:
        whole = dataclasses.replace(whole, source=image_source(whole.source, plans))
    return whole


def image_source(joined: _core.BatchSource, plans: list[NativePlan]) -> _core.ImageSource:
    """Around the plans' sources end to end."""
    ends = itertools.accumulate(plan.length for plan in plans)
    parts = [_core.ImagePart(end, plan.images) for end, plan in zip(ends, plans, strict=True)]
    return _core.ImageSource(joined, plans[0].is_varying, parts, plans[0].images_in_a_group)


def _layout(plan: NativePlan) -> object:
    stored = plan.source.field_bytes, plan.is_varying, [*map(bool, plan.images)]
    return plan.fields, plan.keys, stored


def twin_of(dataset: Any, kind: type) -> Any:
    """A shallow copy as an instance of `kind`, so that no code of a user's subclass runs for it."""
    twin: Any = object.__new__(kind)
    vars(twin).update(vars(dataset))
    transform = dataset.transform
    if not callable(transform) and isinstance(transform, Mapping | list):
        transform = dict(transform) if isinstance(transform, Mapping) else tuple(transform)
    twin.transform = transform
    for name in ("arrays", "paths", "window", "stride"):  # Of our own datasets.
        if type(value := getattr(dataset, name, None)) is list:
            setattr(twin, name, value.copy())
    return twin


def _plan_leaf(dataset: Any, images: ImagePlanner | str) -> NativePlan | str:
    plan: NativePlan | str
    if isinstance(dataset, NativeDataset):
        base = next(k for k in type(dataset).__mro__ if k.__module__.startswith("fastloader."))
        plan = override(dataset, base) or dataset._plan()
        if not isinstance(plan, str):
            plan = dataclasses.replace(plan, dataset=twin_of(dataset, base))
    else:
        plan = images if isinstance(images, str) else images.plan(dataset)
    if not isinstance(plan, str) and any(isinstance(field, Transformed) for field in plan.fields):
        plan = images if isinstance(images, str) else images.bind(plan)
    for form in () if isinstance(plan, str) else plan.fields:
        if isinstance(form, Form) and (form.dtype.kind not in "biufc" or form.dtype.char in "gG"):
            return f"torch has no tensors of {form.dtype}"
    return plan


def _plan_nest(nest: Nest, plans: list[NativePlan]) -> NativePlan:
    """The source is the leaves' sources end to end."""
    firsts = [0, *itertools.accumulate(plan.length for plan in plans)]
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
    sources = [plan.source for plan in plans]
    return dataclasses.replace(
        plans[0],
        source=_core.ConcatSource(sources, firsts[1:]) if len(plans) > 1 else sources[0],
        length=firsts[-1],
        remark=next(filter(None, (plan.remark for plan in plans)), ""),
        translate=None if is_direct else translate,
        dataset=nest.dataset,
    )


def held_values(dataset: object) -> Iterator[Any]:
    """Its attributes, with the members of a short list, tuple or dict in place of that."""
    for value in list(getattr(dataset, "__dict__", {}).values()):
        is_few = type(value) in (list, tuple, dict) and len(value) <= _FEW_MEMBERS
        yield from (value.values() if type(value) is dict else value) if is_few else [value]


def readers_in(dataset: object) -> list[Reader]:
    """Those in torch's wrappers, or in the attributes of a user's class. It may use others too."""
    found: list[Reader] = []
    seen: set[int] = set()
    pending = [dataset]
    while pending and len(seen) < _MAX_SEARCHED:
        for leaf in unwrap(pending.pop()).leaves():
            if id(leaf) in seen:
                continue
            seen.add(id(leaf))
            if isinstance(leaf, Reader):
                found.append(leaf)
                continue
            pending += [v for v in held_values(leaf) if issubclass(type(v), (data.Dataset, Reader))]
    return found


def read_counters(dataset: object) -> dict[str, int] | None:
    """The totals of its readers, or None if it has none."""
    totals = [reader._totals() for reader in readers_in(dataset)]
    return {name: sum(total[name] for total in totals) for name in totals[0]} if totals else None
