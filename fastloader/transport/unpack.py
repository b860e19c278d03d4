"""A message becomes a batch again. pack.py describes the format."""

import itertools
import pickle
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch

from fastloader import _core
from fastloader.transport import compact
from fastloader.transport.sharing import new_tensor
from fastloader.transport.stacking import tensor_on

_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_unpacking = threading.local()

View = Callable[[_core.Lease], Any]


class Shared(NamedTuple):
    """A block that stays where it is, in shared memory that the worker goes on holding."""

    storage: bytes  # Pickled as for a queue.


def leaf(number: int) -> Any:
    return _unpacking.leaves[number]


def storage_of(number: int) -> torch.UntypedStorage:
    return leaf(number).untyped_storage()


def known_definition(number: int) -> Any:
    return _unpacking.known_definitions[number]


def handed_over(handover: int, key: int) -> Any:
    return Handover.by_number[handover].pop(key)


class Handover(dict[int, Any]):
    """Objects on their way from a pool's worker threads to its consumer, as they are."""

    by_number: ClassVar["weakref.WeakValueDictionary[int, Handover]"] = (
        weakref.WeakValueDictionary()
    )

    def __init__(self) -> None:
        self.by_number[id(self)] = self
        self._keys = itertools.count()

    def reduce(self, value: Any) -> Any:
        self[key := next(self._keys)] = value
        return handed_over, (id(self), key)


class Slots:
    """A message's slots as writable buffers, each of which lives as long as a leaf on it.

    Arrays get a private view. Unlike torch's tensors they are not shared with a later fork, and
    they are never pinned.
    """

    __slots__ = ("_for_arrays", "_for_tensors", "_leases", "_views")

    def __init__(
        self,
        leases: Sequence[_core.Lease],
        for_tensors: View | None = None,
        for_arrays: View = _core.Lease.private_view,
    ) -> None:
        self._leases, self._for_tensors, self._for_arrays = leases, for_tensors, for_arrays
        self._views: dict[int, Any] = {}  # No slot holds leaves of both kinds.

    def for_tensor(self, number: int) -> Any:
        return self._view(number, self._for_tensors) if self._for_tensors else self._leases[number]

    def for_array(self, number: int) -> Any:
        return self._view(number, self._for_arrays)

    def for_copying(self, number: int) -> memoryview:
        return memoryview(self._leases[number])  # type: ignore[arg-type]

    def _view(self, number: int, make: View) -> Any:
        if number not in self._views:
            self._views[number] = make(self._leases[number])
        return self._views[number]


NO_SLOTS = Slots(())


def unpack(body: bytes, slots: Slots, known_definitions: Sequence[Any]) -> Any:
    if body.startswith(compact.MARK):
        return compact.expand(body, slots.for_tensor)
    blocks, leaves, structure = pickle.loads(body)
    storages: dict[int, torch.UntypedStorage] = {}
    built: list[Any] = []
    for number, dtype, shape, view in leaves:
        block = blocks[number]
        if type(dtype) is not str:
            buffer, offset = (
                (bytearray(block), 0)
                if type(block) is bytes
                else (slots.for_array(block[0]), block[1])
            )
            built.append(np.ndarray(shape, dtype, buffer, offset, order=view))
        elif view is None:
            built.append(_whole(block, slots, _DTYPES[dtype], shape))
        else:
            if number not in storages and type(block) is Shared:
                storages[number] = pickle.loads(block.storage)
            elif number not in storages:
                size_bytes = len(block) if type(block) is bytes else block[2]
                storages[number] = _whole(block, slots, torch.uint8, [size_bytes]).untyped_storage()
            empty = torch.empty(0, dtype=_DTYPES[dtype], device="cpu")
            built.append(empty.set_(storages[number], view[0], shape, view[1]))
    _unpacking.leaves, _unpacking.known_definitions = built, known_definitions
    try:
        return pickle.loads(structure)
    finally:
        _unpacking.leaves = _unpacking.known_definitions = None


def _whole(block: Any, slots: Slots, dtype: torch.dtype, shape: Any) -> torch.Tensor:
    if type(block) is not bytes:
        return tensor_on(slots.for_tensor(block[0]), block[1], dtype, shape)
    tensor = new_tensor(dtype, shape)
    _core.view_at(tensor.data_ptr(), tensor.nbytes)[:] = block
    return tensor
