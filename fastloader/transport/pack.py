"""A batch becomes a message: its structure pickled, its tensors and arrays as blocks of bytes.

The body is the pickle of `(blocks, leaves, structure)`:

- a block is `bytes` if small, `Shared` if it is memory that the dataset shares, and otherwise
  `(slot, offset, size_bytes)`;
- a leaf is `(block, dtype, shape, view)`. For a tensor, dtype is torch's name for it, and view is
  None when the tensor is the whole block in order, otherwise `(offset, strides)`. For an array,
  dtype is NumPy's and view is its order, "C" or "F";
- structure is a pickle in which each leaf stands as its number.

A tensor that is not plain, such as one of a subclass, pickles itself down to a bare storage. That
is a leaf of bytes.
"""

import contextlib
import io
import itertools
import mmap
import pickle
import weakref
from collections.abc import Iterator, Sequence
from functools import partial
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import numpy as np
import torch

from fastloader import _core
from fastloader.compat import storage_internals
from fastloader.survey.reachable import path_to
from fastloader.transport import unpack
from fastloader.transport.stacking import Stacker, is_plain

_Storage = torch.UntypedStorage
_ALIGNMENT = mmap.PAGESIZE  # A leaf can be shared in place only if no other is on its pages.
# As in torch. From 5 on, an array keeps a foreign byte order, and stays read-only if it was.
_PROTOCOL = pickle.DEFAULT_PROTOCOL
# A kept leaf holds its whole slot. So large leaves share one only in a batch with more than this.
_MAX_OWN_SLOTS = 128


class _Pickler(pickle.Pickler):
    """For what does not travel by its own pickle. It is slower than the plain one."""

    known: dict[int, int]  # The classes that the consumer sent by value, and so cannot look up.
    handover: unpack.Handover | None
    latest: Any = None

    def reducer_override(self, obj: Any) -> Any:
        self.latest = obj
        if self.handover is not None and isinstance(obj, torch.Tensor) and not obj.is_cpu:
            return self.handover.reduce(obj)  # CUDA's IPC fails within one process.
        number = self.known.get(id(obj))
        return NotImplemented if number is None else (unpack.known_definition, (number,))


class _Block(NamedTuple):
    """A large one, which is yet to be copied into a slot."""

    number: int
    address: int
    size_bytes: int
    owner: Any

    def kind(self) -> tuple[bool, int]:
        return type(self.owner) is np.ndarray, self.size_bytes.bit_length()


class _Bare(NamedTuple):
    """A storage that a pickle has named. How much of it is in use is not known."""

    box: list[_Storage]
    leaves: dict[int, tuple[Any, ...]]  # All that lie on it, each without its block.


class Packer:
    """Packs one worker's batches: `take(batch)`, drop the batch, then `finish()`."""

    def __init__(
        self,
        port: _core.Port,
        known_definitions: Sequence[Any] = (),
        handover: unpack.Handover | None = None,
    ) -> None:
        self.stacker = Stacker(port)
        self._port = port
        self._known = {id(known): number for number, known in enumerate(known_definitions)}
        self._handover = handover
        self._clear()

    def _clear(self) -> None:
        self._objects: list[Any] = []
        self._leaves: list[Any] = []
        self._blocks: list[Any] = []
        self._slots: list[_core.Lease] = []
        self._stacked: dict[int, int] = {}  # The block of each stacker's slot that the batch uses.
        self._to_copy: list[_Block] = []
        # Storages in shared memory, with the offset and strides of each leaf on them.
        self._shared: list[tuple[weakref.ref[Any], dict[int, Any]]] = []
        self._bare: dict[int, _Bare] = {}  # By the storage's id.
        self._structure = b""

    def take(self, batch: Any) -> None:
        self._clear()
        stream = io.BytesIO()
        self._pickler(stream, bool(self._known) or self._handover is not None).dump(batch)
        self._structure = stream.getvalue()
        objects, self._objects = self._objects, []
        self._leaves = [None] * len(objects)
        by_storage: dict[int, list[int]] = {}
        for number, leaf in enumerate(objects):
            if type(leaf) is np.ndarray:
                self._place_array(number, leaf)
            elif self._bare and (bare := self._bare.get(id(leaf.untyped_storage()))):
                view = leaf.storage_offset(), leaf.stride()
                bare.leaves[number] = str(leaf.dtype), tuple(leaf.shape), view
            elif leaf.numel() == 0:
                self._place_tensors({number: leaf}, leaf.data_ptr(), 0)
            else:
                by_storage.setdefault(leaf.untyped_storage().data_ptr(), []).append(number)
        for address, numbers in by_storage.items():
            self._place_storage(address, {number: objects[number] for number in numbers})
        self._copy_large_blocks()

    def name_unpicklable(self, batch: Any) -> str:
        """After `take` has failed."""
        pickler: Any = self._pickler(io.BytesIO(), is_watchful=True)
        with contextlib.suppress(Exception):
            pickler.dump(batch)
        return path_to(pickler.latest, {"batch": batch})

    def finish(self) -> tuple[bytes, list[_core.Lease]]:
        for storage, views in self._shared:
            self._share_if_kept(storage(), views)
        self._place_bare_storages()
        for address, block in self._stacked.items():
            lease, buffer = self.stacker.slots[address]
            if buffer() is not None:
                # The worker's code kept this tensor, so the consumer must not free its slot.
                lease = self._port.acquire(lease.size_bytes)
                _core.gather(lease.address, [address], lease.size_bytes)
            self._blocks[block] = (len(self._slots), 0, lease.size_bytes)
            self._slots.append(lease)
        message = pickle.dumps((self._blocks, self._leaves, self._structure), 5), self._slots
        self.discard()
        return message

    def _share_if_kept(self, storage: Any, views: dict[int, Any]) -> None:
        """Writes must reach one that outlives its batch. Any other is quicker as a copy."""
        if storage is None:
            return
        block = self._shared_block(storage)
        for number, view in views.items():
            self._leaves[number] = (block, *self._leaves[number][1:3], view)

    def _shared_block(self, storage: _Storage) -> int:
        self._blocks.append(unpack.Shared(bytes(ForkingPickler.dumps(storage))))
        return len(self._blocks) - 1

    def _place_bare_storages(self) -> None:
        """One that outlives its batch may be a whole dataset, which torch's way moves only once."""
        while self._bare:
            box, leaves = self._bare.popitem()[1]
            if storage_internals.is_only_in(box):
                block = self._block(box[0].data_ptr(), box[0].nbytes(), box[0])
            else:
                block = self._shared_block(box[0])
            for number, rest in leaves.items():
                self._leaves[number] = (block, *rest)
        self._copy_large_blocks()

    def discard(self) -> None:
        self.stacker.slots.clear()
        self._clear()

    def _pickler(self, stream: io.BytesIO, is_watchful: bool) -> pickle.Pickler:
        pickler = (_Pickler if is_watchful else pickle.Pickler)(stream, _PROTOCOL)
        if isinstance(pickler, _Pickler):
            pickler.known, pickler.handover = self._known, self._handover
        reducers = registered_reducers()  # Anew each time: MONAI registers while it collates.
        reducers[torch.Tensor] = partial(self._reduce_tensor, reducers[torch.Tensor])
        reducers[_Storage] = partial(self._reduce_storage, reducers[_Storage])
        reducers.setdefault(np.ndarray, self._reduce_array)
        pickler.dispatch_table = reducers
        return pickler

    def _reduce_tensor(self, torchs_way: Any, tensor: torch.Tensor) -> Any:
        return self._as_leaf(tensor) if is_plain(tensor) else torchs_way(tensor)

    def _reduce_storage(self, torchs_way: Any, storage: _Storage) -> Any:
        if storage.device.type != "cpu" or not storage.nbytes():
            return torchs_way(storage)
        self._bare[id(storage)] = _Bare([storage], {})
        _, number = self._as_leaf(torch.empty(0, dtype=torch.uint8, device="cpu").set_(storage))
        return unpack.storage_of, number

    def _reduce_array(self, array: np.ndarray) -> Any:
        is_plain_numbers = array.dtype.kind in "biufc" and array.dtype.isnative
        if is_plain_numbers and (array.flags.writeable or _PROTOCOL < 5):
            return self._as_leaf(array)
        return array.__reduce_ex__(_PROTOCOL)

    def _as_leaf(self, leaf: Any) -> Any:
        self._objects.append(leaf)
        return unpack.leaf, (len(self._objects) - 1,)

    def _place_array(self, number: int, array: np.ndarray) -> None:
        if not array.flags.forc:
            array = np.ascontiguousarray(array)
        block = self._block(array.ctypes.data, array.nbytes, array)
        order = "C" if array.flags.c_contiguous else "F"
        self._leaves[number] = (block, array.dtype, array.shape, order)

    def _place_storage(self, address: int, tensors: dict[int, torch.Tensor]) -> None:
        """Send a storage whole, or only the parts in use where those are few."""
        size_bytes = used_bytes = 0
        for tensor in tensors.values():
            size_bytes = max(size_bytes, (storage := tensor.untyped_storage()).nbytes())
            used_bytes += tensor.nbytes
        if storage.nbytes() == size_bytes and storage_internals.is_sendable(storage):
            views = {number: (it.storage_offset(), it.stride()) for number, it in tensors.items()}
            self._shared.append((weakref.ref(storage), views))
        if size_bytes <= 2 * used_bytes or address in self.stacker.slots:
            self._place_tensors(tensors, address, size_bytes)
            return
        for start, end, group in _overlapping(tensors):
            (number, tensor), *others = group.items()
            if others or end - start <= tensor.nbytes:
                self._place_tensors(group, start, end - start)
            else:
                compact = tensor.clone()  # Its axes keep their order in memory.
                self._place_tensors({number: compact}, compact.data_ptr(), compact.nbytes)

    def _place_tensors(self, tensors: dict[int, torch.Tensor], start: int, size_bytes: int) -> None:
        block = self._block(start, size_bytes, tensors)
        for number, tensor in tensors.items():
            view = None
            if len(tensors) > 1 or tensor.nbytes != size_bytes or not tensor.is_contiguous():
                view = (tensor.data_ptr() - start) // tensor.element_size(), tensor.stride()
            self._leaves[number] = (block, str(tensor.dtype), tuple(tensor.shape), view)

    def _block(self, address: int, size_bytes: int, owner: Any) -> int:
        block = len(self._blocks)
        if size_bytes < _core.SMALL_LEAF_BYTES:
            self._blocks.append(bytes(_core.view_at(address, size_bytes)))
            return block
        self._blocks.append(None)
        slot = self.stacker.slots.get(address)
        if slot and slot[0].size_bytes == size_bytes and address not in self._stacked:
            self._stacked[address] = block
        else:
            self._to_copy.append(_Block(block, address, size_bytes, owner))
        return block

    def _copy_large_blocks(self) -> None:
        blocks, self._to_copy = sorted(self._to_copy, key=_Block.kind), []
        share = -(-len(blocks) // _MAX_OWN_SLOTS)
        for _, alike in itertools.groupby(blocks, _Block.kind):
            while group := list(itertools.islice(alike, share)):
                self._copy_into_one_slot(group)

    def _copy_into_one_slot(self, blocks: list[_Block]) -> None:
        padded = [-(-block.size_bytes // _ALIGNMENT) * _ALIGNMENT for block in blocks]
        lease = self._port.acquire(sum(padded))
        offset = 0
        for block, step in zip(blocks, padded, strict=True):
            _core.gather(lease.address + offset, [block.address], block.size_bytes)
            self._blocks[block.number] = (len(self._slots), offset, block.size_bytes)
            offset += step
        self._slots.append(lease)


def registered_reducers() -> dict[type, Any]:
    """A copy of those that multiprocessing's queues use."""
    return ForkingPickler(io.BytesIO()).dispatch_table


def span_bytes(tensor: torch.Tensor) -> int:
    """From a tensor's first byte to its last."""
    if tensor.numel() == 0:
        return 0
    steps = zip(tensor.shape, tensor.stride(), strict=True)
    return (1 + sum((size - 1) * stride for size, stride in steps)) * tensor.element_size()


def _overlapping(
    tensors: dict[int, torch.Tensor],
) -> Iterator[tuple[int, int, dict[int, torch.Tensor]]]:
    """Group views of one storage whose spans overlap: these must stay aliased."""
    groups: list[tuple[int, dict[int, torch.Tensor]]] = []
    for number, tensor in sorted(tensors.items(), key=lambda item: item[1].data_ptr()):
        end = tensor.data_ptr() + span_bytes(tensor)
        group: dict[int, torch.Tensor] = {}
        if groups and tensor.data_ptr() < groups[-1][0]:
            earlier_end, group = groups.pop()
            end = max(end, earlier_end)
        group[number] = tensor
        groups.append((end, group))
    for end, group in groups:
        first = next(iter(group.values()))
        widest = max(tensor.element_size() for tensor in group.values())
        offset = first.data_ptr() - first.untyped_storage().data_ptr()
        yield first.data_ptr() - offset % widest, end, group
