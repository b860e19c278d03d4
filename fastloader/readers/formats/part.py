"""Defines what every array format provides: one stored array, described for reading."""

from __future__ import annotations

import copy
import functools
import importlib
import math
import os
from collections.abc import Mapping, Sequence
from types import ModuleType
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from fastloader import _core
from fastloader.contract.pickles import storable
from fastloader.readers.formats import key_globs
from fastloader.readers.formats.codecs import Stage
from fastloader.readers.formats.meaning import Meaning
from fastloader.readers.storage.cache import Cache
from fastloader.readers.storage.stores import Store

MAX_AXES = 32
MAX_CHUNK_BYTES = 4 << 30
MAX_ARRAY_BYTES = 1 << 60

Shape = tuple[int, ...]
Box = tuple[slice, ...]
AnyPart = TypeVar("AnyPart", bound="Part")


def native_order(dtype: np.dtype) -> np.dtype:
    """Gives the dtype that reads deliver. Records stay as they are stored."""
    if dtype.kind in "OVST":
        return dtype
    return np.dtype(dtype.newbyteorder("=").str)


def numpy_dtype(dtype: Any) -> np.dtype:
    """Takes torch's too."""
    if not isinstance(dtype, torch.dtype):
        return np.dtype(dtype)
    try:
        return torch.empty(0, dtype=dtype, device="cpu").numpy().dtype
    except TypeError:
        raise TypeError(f"dtype must be one that NumPy has too, but is {dtype}.") from None


def cut(values: np.ndarray, box: Box) -> np.ndarray:
    key: Any = (*box, ...)
    return values[key]


def is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biufcmM"


@functools.lru_cache(maxsize=64)
def element_of(dtype: np.dtype) -> _core.Element:
    scalar = _core.Scalar.__members__.get(dtype.name.upper(), _core.Scalar.OPAQUE)
    swap_bytes = 0
    if dtype.kind in "iufcmMU" and not dtype.isnative:
        swap_bytes = {"c": dtype.itemsize // 2, "U": 4}.get(dtype.kind, dtype.itemsize)
    return _core.Element(scalar, dtype.itemsize, swap_bytes)


def import_extra(module: str, purpose: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{purpose} needs {module}, which is not installed. Run `pip install {module}`.",
            name=module,
        ) from error


def _listed(keys: list[str]) -> str:
    return ", ".join(map(repr, keys[:50])) + (", ..." if len(keys) > 50 else "")


def no_such_key(keys: list[str], key: str | None, name: str) -> KeyError:
    return KeyError(f"{name!r} has no array {key!r}. It has: {_listed(keys) or 'none'}.")


def choose_key(keys: list[str], key: str | None, name: str) -> str:
    """Gives a file's only array. `key` is one that was asked for and not found, if any."""
    if key is not None:
        raise no_such_key(keys, key, name)
    if len(keys) > 1:
        raise ValueError(f"{name!r} holds several arrays, so pass one as the key: {_listed(keys)}.")
    if not keys:
        raise ValueError(f"{name!r} holds no array.")
    return keys[0]


class Slabs(NamedTuple):
    """Cuts an array along one axis, where other chunks begin."""

    starts: np.ndarray
    # These count the decoded bytes before each slab's chunks, and up to their end.
    before: np.ndarray
    through: np.ndarray


@storable
class Part:
    """Describes one array of one file, or one that is already open.

    A part pickles, and holds nothing of the engine. It describes one version of its file.
    """

    label: str
    format: str
    shape: Shape
    dtype: np.dtype  # It is the stored one.
    chunks: Shape | None = None
    codecs: tuple[str, ...] = ()  # They are in the order of writing.
    obstacle: str | None = None  # It says why the part is not native.
    # If true, reads go to read_box() and not through chunk_map() and the cache.
    is_direct = False
    # If true, reading some of a chunk costs the whole of it.
    is_decoded = False
    is_stored_form = True  # It is false if its library has already applied its attributes.
    # If true, it is unpacked once its file asks for that. See converted.unpacked.
    awaits_packing = False
    has_even_slabs = True  # If true, `slabs` follows from the grid alone.
    continues_last = False  # If true, the user sees it and the part before as one array.

    _members: Sequence[Part] = ()  # It reads through these, if it has no file of its own.
    store: Store | None = None
    file = ""  # This file's version stands for the description.
    version = 0

    @classmethod
    def from_file(cls, store: Store, name: str, key: str | None) -> Part:
        """Opens a file of its format. By default that has one array, for `cls(store, name)`."""
        if key and key.strip("/"):
            raise KeyError(f"{name!r} is a file with one array, so it has no key {key!r}.")
        return cls(store, name)  # type: ignore[call-arg]

    @classmethod
    def keys_in(cls, store: Store, name: str) -> Sequence[str | None]:
        """Lists a file's arrays. None stands for a file that is itself an array."""
        return [None]

    @classmethod
    def keys_like(cls, store: Store, name: str, pattern: str) -> list[str]:
        children = key_globs.children_in_list(cls.keys_in(store, name))
        return key_globs.matching_keys(pattern, children, repr(name))

    def chunk_map(self) -> _core.ChunkMap:
        raise NotImplementedError

    def read_box(self, box: Box) -> np.ndarray:
        """Reads through the format's library."""
        raise NotImplementedError

    def read_any_box(self, box: Box) -> np.ndarray:
        """Reads through C++ if that can, and caches nothing."""
        if self.is_direct:
            return self.read_box(box)
        values = np.empty([side.stop - side.start for side in box], native_order(self.dtype))
        if values.size:
            array = _core.JoinedArray([self.chunk_map()], Cache(0)._core, False)
            picks = [range(side.start, side.stop) for side in box]
            tiled(array, self.shape, self.dtype).read(picks, values, _core.Counters.private())
        return values

    def attributes(self) -> dict[str, Any]:
        return {}

    def cf_attributes(self) -> dict[str, Any]:
        """Gives the attributes as xarray sees them before it decodes."""
        return self.attributes()

    def watch_attributes(self) -> None:
        """Makes `is_current` notice a change of its attributes too."""

    def group_attributes(self) -> dict[str, Any]:
        return {}

    def meaning(self, of_group: bool = False) -> Meaning:
        """May read coordinates. With `of_group`, it describes the matrix that holds this."""
        return Meaning()

    def for_field(self, name: str) -> Part:
        return self

    @property
    def stored(self) -> Part:
        return self

    def slabs(self, axis: int) -> Slabs:
        size_bytes = float(self.chunk_bytes * math.prod(self.grid) // self.grid[axis])
        numbers = np.arange(self.grid[axis])
        before = numbers * size_bytes
        return Slabs(numbers * self.chunk_shape[axis], before, before + size_bytes)

    def replace(self: AnyPart, **changes: Any) -> AnyPart:
        """Changes a copy, since another array may have this part too."""
        other = copy.copy(self)
        vars(other).update(changes)
        return other

    def reopen(self) -> Part:
        return self

    def prepare(self) -> None:
        """Does the slow part of opening, which a mere description does not need."""
        for part in self._members:
            part.check_limits()
            part.prepare()

    def begin_pass(self) -> None:
        """Stops trusting cached chunks whose source may have changed unseen."""
        for part in self._members:
            part.begin_pass()

    def after_read(self) -> None:
        """Gives up what only the last read needed."""
        for part in self._members:
            part.after_read()

    def held(self) -> list[object]:
        """Lists the user's objects that reads depend on."""
        return [held for part in self._members for held in part.held()]

    def is_current(self) -> bool:
        if self._members:
            return all(part.is_current() for part in self._members)
        return self.store is None or self.store.version(self.file) == self.version

    @property
    def is_settled(self) -> bool:
        """Is false if its file was so new at opening that a rewrite may not show."""
        return self.store is None or not self.store.is_local or _core.is_settled(self.version)

    @property
    def is_indexed(self) -> bool:
        """Is false while the library stands in for a chunk index that is being built."""
        return all(part.is_indexed for part in self._members)

    @property
    def is_cached(self) -> bool:
        is_far = self.store is not None and self.store.core.is_slow
        return not self.is_direct and (self.is_decoded or (is_far and self.chunks is not None))

    @property
    def chunk_shape(self) -> Shape:
        """It has at least one axis and no empty one, as C++ needs."""
        return tuple(max(1, length) for length in self.chunks or self.shape) or (1,)

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunk_shape) * self.dtype.itemsize

    @property
    def grid(self) -> Shape:
        return tuple(-(-n // c) for n, c in zip(self.shape or (1,), self.chunk_shape, strict=True))

    def check_limits(self) -> None:
        problem, size_bytes = None, math.prod(max(1, n) for n in self.shape) * self.dtype.itemsize
        if len(self.shape) > MAX_AXES:
            problem = f"it has {len(self.shape)} axes, over the limit of {MAX_AXES}"
        elif max(size_bytes, self.chunk_bytes) > MAX_ARRAY_BYTES:
            problem = f"its shape {self.shape} is over the limit of 2**60 bytes"
        elif self.is_decoded and self.chunk_bytes > MAX_CHUNK_BYTES:
            problem = (
                f"one chunk decodes to {self.chunk_bytes:,} bytes, over the limit of 4 GiB. "
                "Store it in smaller chunks, or uncompressed"
            )
        if problem:
            raise OSError(f"Cannot read {self.label}: {problem}.")

    def layout(
        self,
        stages: list[Stage] | None = None,
        *,
        fill: bytes | None = None,
        axis_order: Shape | None = None,
        strides: Shape | None = None,
        header_bytes: int = 0,
        identity: str = "",
    ) -> _core.Layout:
        """`axis_order` lists a chunk's axes from outermost to innermost, if not in C order."""
        chunk_shape = self.chunk_shape
        if strides is None:
            by_axis, stride = {}, self.dtype.itemsize
            for axis in reversed(axis_order or range(len(chunk_shape))):
                by_axis[axis] = stride
                stride *= chunk_shape[axis]
            strides = tuple(by_axis[axis] for axis in range(len(chunk_shape)))
        described = (self.label, self.version, identity, self.shape, chunk_shape, self.dtype.str)
        return _core.Layout(
            name=os.fsencode(self.label),
            identity=ascii(described).encode(),
            shape=self.shape or (1,),
            chunk_shape=chunk_shape,
            strides=strides,
            header_bytes=header_bytes,
            element=element_of(self.dtype),
            fill=fill or bytes(self.dtype.itemsize),
            stages=stages or [],
        )

    def read_chunk(self, number: int) -> np.ndarray:
        """Reads a whole chunk through the library, padded at the array's edges."""
        chunk_shape = self.chunk_shape
        box: list[slice] = []
        axes = zip(self.grid[::-1], chunk_shape[::-1], self.shape[::-1], strict=False)
        for count, step, length in axes:
            number, position = divmod(number, count)
            box.insert(0, slice(position * step, min(length, (position + 1) * step)))
        values = np.ascontiguousarray(self.read_box(tuple(box)), self.dtype)
        if values.shape == chunk_shape:
            return values
        padded = np.zeros(chunk_shape, self.dtype)
        padded[tuple(slice(length) for length in values.shape)] = values
        return padded


def tiled(array: _core.JoinedArray, shape: Shape, dtype: np.dtype) -> _core.TiledArray:
    """Wraps all of an array that has elements, so that any selection can be read."""
    runs = [_core.runs_of(range(length)) for length in shape]
    whole = _core.Tile(array, [0] * max(1, len(shape)), range(len(shape)), runs)
    return _core.TiledArray(shape, dtype.itemsize, [whole], False)


def one_chunk_table(offset: int, size_bytes: int) -> np.ndarray:
    """Makes a ready chunk table (see chunk_map.h) for an array that is stored in one piece."""
    return np.array([1, 0, offset, size_bytes], np.uint64)


class MemoryPart(Part):
    """Reads a NumPy array, read where it lies. Changes to it show at once."""

    format = "memory"
    given_attributes: Mapping[str, Any] = {}
    given_meaning = Meaning()

    def __init__(self, values: np.ndarray, label: str = "an array in memory") -> None:
        self.values = values
        self.label = label
        self.shape, self.dtype = values.shape, values.dtype
        self.is_direct = values.dtype.hasobject or values.dtype.itemsize == 0
        if not is_number(values.dtype):
            self.obstacle = f"its elements ({values.dtype}) are not numbers"

    def chunk_map(self) -> _core.ChunkMap:
        view = self.values.view()  # Keeps its shape, whatever is done to the user's array.
        return _core.memory_map(self.layout(strides=view.strides or (0,)), view.ctypes.data, view)

    def read_box(self, box: Box) -> np.ndarray:
        return np.array(cut(self.values, box))

    def attributes(self) -> dict[str, Any]:
        return dict(self.given_attributes)

    def meaning(self, of_group: bool = False) -> Meaning:
        return self.given_meaning

    def for_field(self, name: str) -> Part:
        return self.replace(obstacle=None) if not self.is_direct else self

    def is_current(self) -> bool:
        same_form = (self.values.shape, self.values.dtype) == (self.shape, self.dtype)
        return same_form and self._moved_values() is None and super().is_current()

    def _moved_values(self) -> np.ndarray | None:
        """torch frees a tensor's bytes when it moves them into shared memory."""
        tensor: Any = self.values.base
        has_bytes = hasattr(tensor, "data_ptr") and self.values.size
        has_moved = has_bytes and tensor.data_ptr() != self.values.ctypes.data
        return tensor.numpy() if has_moved else None

    def __getstate__(self) -> dict[str, Any]:
        moved = self._moved_values()
        return vars(self) if moved is None else {**vars(self), "values": moved}

    def reopen(self) -> Part:
        moved = self._moved_values()
        return MemoryPart(self.values if moved is None else moved, self.label)

    def held(self) -> list[object]:
        return [self.values]
