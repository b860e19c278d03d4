"""Turns a result into bytes for the shelf, and those into a copy of it.

It is a pickle whose arrays and tensors come after it, in their smallest form. A copy has their
strides, and shares memory between them where they did, since later code may go by either.
"""

import io
import pickle
import struct
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch

from fastloader import _core
from fastloader.compat import torch_internals
from fastloader.contract.declined import Declined
from fastloader.reuse.buffers import byte_bounds, byte_reach
from fastloader.shortcuts.keeping import leaves
from fastloader.survey.holdings import types_in
from fastloader.transport.pack import span_bytes
from fastloader.transport.stacking import is_plain

_HEADER = struct.Struct(
    "<dQ"
)  # The seconds that the result took to make, and how many parts it has.
_OWN_PART_BYTES = 1024
_MOST_SPREAD = 8  # A view that spans this many times its size is made dense.
_RAW: dict[int, np.dtype] = {size: np.dtype(f"V{size}") for size in (1, 2, 4, 8, 16)}
_FLOATS: dict[torch.dtype, np.dtype] = {
    torch.float32: np.dtype("f4"),
    torch.float64: np.dtype("f8"),
}
_EQUALITY_AND_REDUCING = ("__eq__", "__reduce__", "__reduce_ex__")
_PICKLING = ("__reduce_ex__", "__getstate__", "__setstate__", "__torch_dispatch__", "__slots__")


class Packed(NamedTuple):
    parts: list[Any]
    size_bytes: int
    held: list[Any]  # Some parts are views of these, which must not change until they are stored.


class _Block(NamedTuple):
    """Holds the memory that several leaves share."""

    address: int
    memory: np.ndarray


def _raw_dtype(dtype: torch.dtype) -> np.dtype:
    return _FLOATS.get(dtype) or _RAW[dtype.itemsize]


def _raw_view(tensor: torch.Tensor) -> np.ndarray:
    """Unlike `numpy()`, it takes any dtype and leaves the tensor resizable."""
    memory = _core.view_at(tensor.data_ptr(), span_bytes(tensor))
    strides = [step * tensor.itemsize for step in tensor.stride()]
    return np.ndarray(tensor.shape, _raw_dtype(tensor.dtype), memory, strides=strides)


def _fill(out: np.ndarray, content: Any, way: Any, order: list[int] | None) -> None:
    """`order` is that of the axes in the content. It has none if that is the memory's own."""
    dense = out if order is None else np.empty([out.shape[axis] for axis in order], out.dtype)
    leaves.expand(content, way, dense.__array_interface__["data"][0], out.nbytes, out.dtype)
    if order is not None:
        out.transpose(order)[...] = dense


def _array(dtype: np.dtype, shape: Any, strides: Any, writeable: bool, *stored: Any) -> np.ndarray:
    if strides is None:
        array = np.empty(shape, dtype)
    else:
        before_bytes, size_bytes = byte_reach(shape, strides, dtype.itemsize)
        array = np.ndarray(shape, dtype, np.empty(size_bytes, np.uint8), before_bytes, strides)
    _fill(array, *stored)
    array.flags.writeable = writeable
    return array


def _tensor(
    name: str, shape: Any, strides: Any, content: Any, way: Any, order: Any
) -> torch.Tensor:
    dtype = getattr(torch, name)
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if order is None:
        leaves.expand(content, way, tensor.data_ptr(), tensor.nbytes, _raw_dtype(dtype))
    else:
        _fill(_raw_view(tensor), content, way, order)
    return tensor


def _array_in(
    memory: Any, offset: int, dtype: Any, shape: Any, strides: Any, writeable: bool
) -> Any:
    array = np.ndarray(shape, dtype, memory, offset, strides)
    array.flags.writeable = writeable
    return array


def _tensor_in(memory: Any, offset: int, name: str, shape: Any, strides: Any) -> torch.Tensor:
    dtype = getattr(torch, name)
    count = (len(memory) - offset) // dtype.itemsize
    return torch.frombuffer(memory, dtype=dtype, count=count, offset=offset).as_strided(
        shape, strides
    )


def _dressed(tensor: torch.Tensor, kind: type[torch.Tensor], members: dict[str, Any]) -> Any:
    dressed = tensor if kind is torch.Tensor else tensor.as_subclass(kind)
    vars(dressed).update(members)
    return dressed


def _is_read(image: Any) -> bool:
    state = vars(image)
    return not state.get("tile") and state.get("n_frames", state.get("_n_frames", 1)) == 1


def _is_known_by_identity(obj: object) -> bool:
    """Classes, functions and what has a pickle of its own may come back as the same object."""
    kind = type(obj)
    inherits = (getattr(kind, it) is getattr(object, it) for it in _EQUALITY_AND_REDUCING)
    return not isinstance(obj, type | FunctionType) and all(inherits)


class _Packer(pickle.Pickler):
    places: dict[int, int]
    is_held: Callable[[object], bool] | None

    def __init__(self, stream: io.BytesIO, blocks: list[_Block], compacts: bool) -> None:
        self.parts: list[Any] = []
        self.views: list[np.ndarray] = []
        self.held: list[Any] = []
        self._blocks, self._compacts = blocks, compacts
        self._image_files = types_in("PIL.ImageFile", "ImageFile")
        apart = self._apart = set[int]()
        # Another library's buffers stay in the stream, or its copies would be views of the shelf.
        super().__init__(stream, 5, buffer_callback=lambda buffer: id(buffer) not in apart)

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is np.ndarray and obj.size and obj.itemsize and not obj.dtype.hasobject:
            return self._reduce_array(obj)
        # Its pickle is the present frame, decoded, without what the format's class has read.
        if issubclass(kind, self._image_files) and (self._compacts or not _is_read(obj)):
            raise Declined("it has an image that stands for its file")
        is_array = issubclass(kind, np.ndarray) and kind not in (np.memmap, np.matrix)
        if is_array and kind.__reduce__ is np.ndarray.__reduce__ and getattr(obj, "__dict__", None):
            raise Declined(f"a pickle would lose the attributes of a {kind.__name__}")
        if self.is_held and _is_known_by_identity(obj) and self.is_held(obj):
            raise Declined(f"no copy would equal a {kind.__name__} that the dataset holds")
        if not issubclass(kind, torch.Tensor):
            return NotImplemented
        with torch_internals.without_subclass_hooks():
            if not obj.is_cpu or obj.requires_grad:
                raise Declined("it has a tensor on a device, or one that needs gradients")
            if kind is torch.Tensor and not vars(obj):
                has_memory = is_plain(obj) and obj.numel() and obj.data_ptr()
                return self._reduce_tensor(obj) if has_memory else NotImplemented
            if any(getattr(kind, it, None) != getattr(torch.Tensor, it, None) for it in _PICKLING):
                return NotImplemented
            return _dressed, (torch.Tensor.as_subclass(obj, torch.Tensor), kind, vars(obj))

    def _place_in_block(self, view: np.ndarray) -> tuple[np.ndarray, int] | None:
        start, end = byte_bounds(view) if self._blocks else (0, 0)
        for address, memory in self._blocks:
            if address <= start and end <= address + len(memory) and view is not memory:
                return memory, view.__array_interface__["data"][0] - address
        return None

    def _reduce_array(self, array: np.ndarray) -> Any:
        form, writeable = (array.dtype, array.shape), array.flags.writeable
        if place := self._place_in_block(array):
            return _array_in, (*place, *form, array.strides, writeable)
        strides, stored = self._store(array)
        return _array, (*form, None if array.flags.c_contiguous else strides, writeable, *stored)

    def _reduce_tensor(self, tensor: torch.Tensor) -> Any:
        self.held.append(tensor)
        view, form = (
            _raw_view(tensor),
            (str(tensor.dtype).removeprefix("torch."), tuple(tensor.shape)),
        )
        if place := self._place_in_block(view):
            return _tensor_in, (*place, *form, tensor.stride())
        strides, stored = self._store(view)
        return _tensor, (*form, [step // view.itemsize for step in strides], *stored)

    def _store(self, view: np.ndarray) -> tuple[Sequence[int], tuple[Any, ...]]:
        """Gives the strides for the copy, and the last arguments of the function that makes it."""
        self.views.append(view)
        strides = list(view.strides)
        order = sorted(range(view.ndim), key=lambda axis: -abs(strides[axis]))
        values = view.transpose(order)
        if not (is_dense := values.flags.c_contiguous):
            values = values.copy()
            if byte_reach(view.shape, strides, view.itemsize)[1] > _MOST_SPREAD * view.nbytes:
                is_dense = True
                for axis, stride in zip(order, values.strides, strict=True):
                    strides[axis] = stride
        coded = (
            leaves.smallest_form(values)
            if self._compacts
            else (values.reshape(-1).view("u1"), None)
        )
        content: Any
        content, way = coded
        if len(content) < _OWN_PART_BYTES:
            content = bytes(content)
        else:
            self.parts.append(content)
            self.held.append(content := pickle.PickleBuffer(content))
            self._apart.add(id(content))
        return strides, (content, way, None if is_dense else order)


class _TranslatingPacker(_Packer):
    def persistent_id(self, obj: Any) -> int | None:
        return self.places.get(obj) if type(obj) is int else None


class _TranslatingUnpickler(pickle.Unpickler):
    addresses: Sequence[int]

    def persistent_load(self, place: int) -> int:
        return self.addresses[place]


def _blocks_of(views: list[np.ndarray]) -> list[_Block]:
    groups: list[tuple[list[int], list[np.ndarray]]] = []
    for (start, end), view in sorted(((byte_bounds(it), it) for it in views), key=lambda it: it[0]):
        if not groups or start >= groups[-1][0][1]:
            groups.append(([start, end], []))
        groups[-1][0][1] = max(groups[-1][0][1], end)
        groups[-1][1].append(view)
    blocks = []
    for (start, end), members in groups:
        if len(members) > 1 and end - start <= _MOST_SPREAD * sum(it.nbytes for it in members):
            blocks.append(_Block(start, np.frombuffer(_core.view_at(start, end - start), np.uint8)))
        elif any(np.shares_memory(a, b) for at, a in enumerate(members) for b in members[:at]):
            raise Declined("its arrays are overlapping views of a far larger one")
    return blocks


def _has_a_set(packer: Any, head: bytes) -> bool:
    """A pickler asks nothing about a set, but remembers each."""
    if pickle.EMPTY_SET not in head and pickle.FROZENSET not in head:
        return False
    return any(type(it) in (set, frozenset) and it for _, it in packer.memo.copy().values())


def pack(
    result: Any,
    took_s: float = 0.0,
    addresses: Sequence[int] = (),
    compacts: bool = True,
    is_held: Callable[[object], bool] | None = None,
) -> Packed:
    """Raises Declined for a result that cannot be copied.

    Args:
        addresses: The ids of objects that every process has a copy of, in one order. Where the
            result has such a number, its copy has that of the process which unpacks it.
        is_held: It tells whether an object outlasts the result.
    """

    def dump(blocks: list[_Block]) -> tuple[_Packer, bytes]:
        packer = (_TranslatingPacker if addresses else _Packer)(
            stream := io.BytesIO(), blocks, compacts
        )
        packer.is_held = is_held
        if addresses:
            packer.places = {address: place for place, address in enumerate(addresses)}
        try:
            packer.dump(result)
        except Declined:
            raise
        except Exception as error:
            raise Declined(f"it cannot be pickled ({error})") from None
        return packer, stream.getvalue()

    packer, head = dump([])
    if compacts and _has_a_set(packer, head):
        raise Declined("a copy of a set may have its members in another order")
    if len(packer.views) > 1 and (blocks := _blocks_of(packer.views)):
        held, (packer, head) = packer.held, dump(blocks)
        packer.held += held
    sizes = [len(head), *map(len, packer.parts)]
    opening = _HEADER.pack(took_s, len(sizes)) + struct.pack(f"<{len(sizes)}Q", *sizes) + head
    return Packed([opening, *packer.parts], len(opening) + sum(sizes[1:]), packer.held)


def seconds_of(entry: memoryview) -> float:
    return float(_HEADER.unpack_from(entry)[0])


def unpack(entry: memoryview, addresses: Sequence[int] = ()) -> Any:
    _, count = _HEADER.unpack_from(entry)
    start, parts = _HEADER.size + 8 * count, []
    for size_bytes in struct.unpack_from(f"<{count}Q", entry, _HEADER.size):
        parts.append(entry[start : (start := start + size_bytes)])
    if not addresses:
        return pickle.loads(parts[0], buffers=parts[1:])
    unpickler = _TranslatingUnpickler(io.BytesIO(parts[0]), buffers=parts[1:])
    unpickler.addresses = addresses
    return unpickler.load()
