"""Decides which elements of its arrays each sample of an ArrayDataset has."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastloader import _core
from fastloader.contract.pickles import storable
from fastloader.readers.datasets.array import Array
from fastloader.readers.formats.part import Shape
from fastloader.readers.sampling.timeline import Timeline

MAX_STEP = 1 << 60


@storable
class Declared(NamedTuple):
    steps: Any = None
    episode_ends: np.ndarray | None = None
    pad: Any = None
    random_window: Any = None


class Settings(NamedTuple):
    """Holds an ArrayDataset's arguments as they are now. Users may assign to some of them."""

    arrays: tuple[Array, ...]
    keys: tuple[Any, ...] | None
    window: Any
    stride: Any
    transform: Any
    declared: Declared


def _positive(value: Any, argument: str) -> Shape:
    entries = value if isinstance(value, tuple | list) else (value,)
    if not entries or not all(hasattr(n, "__index__") and not isinstance(n, bool) for n in entries):
        raise TypeError(f"{argument} must be an integer or a tuple of them, but got {value!r}.")
    if min(entries) < 1:
        raise ValueError(f"{argument} must be at least 1, but got {value!r}.")
    return tuple(map(operator.index, entries))


def as_episode_ends(given: Any) -> np.ndarray:
    ends = np.asarray(given[...] if hasattr(given, "dtype") and np.ndim(given) else given)
    if ends.ndim != 1 or not len(ends) or ends.dtype.kind not in "iu":
        raise TypeError(
            f"episode_ends must be a list of integers, but is {ends.dtype} of shape {ends.shape}."
        )
    return ends.astype(np.int64)


def _steps_by_field(steps: Any, names: Sequence[Any]) -> list[np.ndarray]:
    """A field with one step, and no axis for it, gets an array with no axis."""
    if isinstance(steps, Mapping):
        if unknown := [name for name in steps if name not in names]:
            raise ValueError(f"steps names {unknown}, but the fields are {list(names)}.")
        steps = [steps.get(name) for name in names]
    # A flat list could mean one step for each field as well as all of them for every field.
    elif not isinstance(steps, tuple | list) or all(
        hasattr(s, "__index__") and not np.ndim(s) for s in steps
    ):
        raise TypeError(
            f"steps must say which field has which, as in {{{names[0]!r}: [-1, 0]}}, "
            f"but is {steps!r:.80}."
        )
    elif len(steps) != len(names):
        raise ValueError(f"steps has {len(steps)} entries for the fields {list(names)}.")
    found = [np.asarray(0 if entry is None else entry) for entry in steps]
    for name, entry in zip(names, found, strict=True):
        if not entry.size:
            raise ValueError(f"steps has no step for field {name!r}.")
        if entry.ndim > 1 or entry.dtype.kind not in "iu":
            raise TypeError(
                f"steps must be integers, but field {name!r} has {entry.tolist()!r:.80}."
            )
        if max(-int(entry.min()), int(entry.max())) > MAX_STEP:
            raise ValueError(f"steps for field {name!r} are over the limit of 2**60.")
    return [entry.astype(np.int64) for entry in found]


class SampleLayout:
    """Lays samples over the arrays, and refuses arguments that do not fit."""

    def __init__(self, given: Settings) -> None:
        self._arrays, self._declared = given.arrays, given.declared
        self._names = given.keys or range(len(given.arrays))
        lengths = self._lay_grid(given)
        self._take_rows(given)
        self._span = min(self.reaches)[0], max(high for _, high in self.reaches)
        self.timeline = self._timeline(lengths[0])
        inner = zip(lengths[1:], self.window[1:], self.stride[1:], strict=True)
        self.counts = (self.timeline.count, *((n - w) // stride + 1 for n, w, stride in inner))
        self.length = math.prod(self.counts)

        rank = len(self.window)
        self._whole_boxes = [
            (len(rows), *self.window[1:], *array.shape[rank:])
            for rows, array in zip(self._rows, self._arrays, strict=True)
        ]
        self.boxes = list(self._whole_boxes)
        self.random_window: Shape = ()
        self._is_cropped = [False] * len(self._arrays)
        if self._declared.random_window is not None:
            self._crop(_positive(self._declared.random_window, "random_window"))
        self.shapes = [
            b if has else b[1:] for b, has in zip(self.boxes, self._has_axis, strict=True)
        ]
        # In a grid, each field of sample i is the one box at the i-th point.
        self.is_grid = all(setting is None for setting in self._declared)

    def _field(self, number: int) -> str:
        return f"field {self._names[number]!r} ({self._arrays[number]._label})"

    def _lay_grid(self, given: Settings) -> Shape:
        has_window = given.window is not None
        self.window = _positive(given.window, "window") if has_window else (1,)
        self.stride = _positive(given.stride, "stride")
        rank = len(self.window)
        if not isinstance(given.stride, tuple | list):
            self.stride *= rank
        if len(self.stride) != rank:
            raise ValueError(f"stride={given.stride} does not match window={given.window}.")
        first, lengths = self._arrays[0], self._arrays[0].shape[:rank]
        if any(array.shape[:rank] != lengths or array.ndim < rank for array in self._arrays):
            shared = "length" if rank == 1 else f"first {rank} axes"
            found = ", ".join(f"{a.shape} for {self._field(n)}" for n, a in enumerate(self._arrays))
            raise ValueError(f"The arrays must all have the same {shared}, but have {found}.")
        unpadded = 0 if self._declared.pad is None else 1
        if has_window and any(map(operator.gt, self.window[unpadded:], lengths[unpadded:])):
            found = f"{first.shape}: {first._label}"
            raise ValueError(f"window={given.window} does not fit in an array of shape {found}.")
        return lengths

    def _take_rows(self, given: Settings) -> None:
        count = len(self._arrays)
        self._rows: Sequence[Any] = [range(self.window[0])] * count
        self._has_axis = [given.window is not None] * count
        self.reaches = [(0, self.window[0] - 1)] * count
        if self._declared.steps is None:
            return
        if given.window is not None:
            raise ValueError(
                "Pass steps or window, not both. For a window of one field, give it steps such as "
                f"{{{self._names[0]!r}: range({self.window[0]})}}."
            )
        steps = _steps_by_field(self._declared.steps, self._names)
        self._rows = [entry.ravel() for entry in steps]
        self._has_axis = [entry.ndim == 1 for entry in steps]
        self.reaches = [(int(entry.min()), int(entry.max())) for entry in steps]

    def _timeline(self, rows: int) -> Timeline:
        pad, ends = self._declared.pad, self._declared.episode_ends
        if not (pad is None or (isinstance(pad, str) and pad == "edge")):
            raise ValueError(f'pad must be None or "edge", but is {pad!r}.')
        ends = np.array([rows]) if ends is None else ends
        lengths = np.diff(ends, prepend=0)
        if lengths.min() < 0:
            at = int(np.argmax(lengths < 0))
            raise ValueError(f"episode_ends must rise from 0, but entry {at} is {ends[at]:,}.")
        if ends[-1] != rows:
            raise ValueError(
                f"The last of episode_ends is {ends[-1]:,}, but {self._field(0)} has {rows:,} rows."
            )
        if pad is not None:
            return Timeline.within(ends, 0, 0, self.stride[0])
        earliest, latest = self._span
        timeline = Timeline.within(ends, earliest, latest, self.stride[0])
        if rows and not timeline.count:
            fields = [n for n, reach in enumerate(self.reaches) if {earliest, latest} & {*reach}]
            raise ValueError(
                f"No sample fits: {' and '.join(map(self._field, fields[:2]))} need rows "
                f"{earliest} to {latest} from its time, and the longest episode has "
                f'{lengths.max():,} rows. pad="edge" would repeat the rows at the ends.'
            )
        return timeline

    def _crop(self, window: Shape) -> None:
        self.random_window, rank = window, len(window)
        lead: int | None = None
        for number, box in enumerate(self._whole_boxes):
            shape = box if self._has_axis[number] else box[1:]
            if len(shape) < rank and len(box) == 1:
                continue
            if len(shape) < rank or any(map(operator.gt, window, shape[-rank:])):
                raise ValueError(
                    f"random_window={window} does not fit in {self._field(number)}, whose samples "
                    f"have shape {shape}."
                )
            lead = number if lead is None else lead
            if box[-rank:] != (extents := self._whole_boxes[lead][-rank:]):
                raise ValueError(
                    f"random_window is at one place in every field, but the last axes are "
                    f"{extents} in {self._field(lead)} and {box[-rank:]} in "
                    f"{self._field(number)}."
                )
            self.boxes[number], self._is_cropped[number] = (*box[:-rank], *window), True
        if lead is None:
            raise ValueError(
                f"random_window={window} does not fit in {self._field(0)}, which has one number "
                "for each row. For windows of rows, pass window=."
            )

    @property
    def has_overlap(self) -> bool:
        """Is true if samples, or turns of one sample, have elements in common."""
        earliest, latest = self._span
        window = (latest - earliest + 1, *self.window[1:])
        return bool(self.random_window) or any(map(operator.gt, window, self.stride))

    def places(self) -> _core.SamplePlaces:
        runs = [
            [_core.runs_of(rows), *(_core.runs_of(range(extent)) for extent in box[1:])]
            for rows, box in zip(self._rows, self._whole_boxes, strict=True)
        ]
        return _core.SamplePlaces(
            self.timeline.episodes,
            self.counts[1:],
            self.stride,
            runs,
            self._is_cropped,
            self.random_window,
        )
