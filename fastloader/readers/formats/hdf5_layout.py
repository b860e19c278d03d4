"""Asks h5py how a dataset is stored, and decides whether the engine can read that."""

import ctypes
import math
import os
from dataclasses import dataclass, field
from typing import Any

import h5py
import numpy as np

from fastloader import _core
from fastloader._core import Codec
from fastloader.contract.pickles import storable
from fastloader.readers.formats import codecs
from fastloader.readers.formats.hdf5_file import uses_other_files
from fastloader.readers.formats.hdf5_index import MAX_CHUNKS

_BLOSC_SNAPPY = 3
_MAX_FILTERS = 16
_SPARSE_CHUNKS = 1 << 22
_OTHER_FILTERS = {4: "szip", 5: "nbit", 6: "scaleoffset", 307: "bzip2", 32008: "bitshuffle"}


@storable
@dataclass
class Storage:
    filter_ids: list[int] = field(default_factory=list)
    filter_names: list[str] = field(default_factory=list)
    stages: list[codecs.Stage] = field(default_factory=list)  # They are in the order of reading.
    fill: bytes = b""
    is_compact: bool = False
    uses_other_files: bool = False
    obstacle: str | None = None
    native_fields: frozenset[str] = frozenset()  # Records are native only field by field.


def _ask_library(function: str, object_id: int) -> int | None:
    answer = ctypes.c_uint()
    if not (address := _core.library_symbol(os.fsencode(h5py.defs.__file__), function)):
        return None
    call = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_void_p)(address)
    with h5py._objects.phil:
        status = call(object_id, ctypes.byref(answer))
    return answer.value if status >= 0 else None


def _is_plain(dtype: np.dtype, stored: Any) -> bool:
    """Is true if the stored bytes are the dtype's. HDF5 also has odd widths and paddings."""
    if dtype.kind not in "biufc" or dtype.itemsize > (16 if dtype.kind == "c" else 8):
        return False
    if stored.get_class() == h5py.h5t.ENUM:
        stored = stored.get_super()
    if stored.get_class() == h5py.h5t.INTEGER:
        return bool(stored.get_size() == dtype.itemsize == stored.get_precision() / 8)
    return bool(stored.equal(h5py.h5t.py_create(dtype)))


def _plain_fields(dtype: np.dtype, stored: Any, fill: bytes) -> frozenset[str]:
    found = set()
    for number, name in enumerate(dtype.names or ()):
        field, offset = dtype.fields[name][:2]  # type: ignore[index]
        member = stored.get_member_type(number)
        if field.shape and any(fill):
            continue  # The engine has one fill value for all of an array's elements.
        is_in_place = offset == stored.get_member_offset(number)
        if is_in_place and _is_plain(field.base, member.get_super() if field.shape else member):
            found.add(name)
    return frozenset(found)


def _chunking_obstacle(dataset: Any, properties: Any) -> str | None:
    extensible_array = 4
    pairs = list(zip(dataset.shape, dataset.chunks, strict=True))
    chunk_count = math.prod(-(-length // step) for length, step in pairs)
    if chunk_count > MAX_CHUNKS:
        return f"it has more than {MAX_CHUNKS:,} chunks"
    # The index takes 16 bytes a chunk, so a small file must not be able to ask for gigabytes.
    if chunk_count > _SPARSE_CHUNKS and chunk_count > dataset.file.id.get_filesize() // 8:
        return f"most of its {chunk_count:,} chunks were never written"
    if dataset.file.userblock_size and h5py.version.hdf5_version_tuple < (1, 14, 4):
        return "HDF5 before 1.14.4 lists chunks wrongly behind a user block"
    is_unlimited = [length is None for length in dataset.maxshape]
    grows_sideways = sum(is_unlimited) == 1 and not is_unlimited[0]
    index_type = _ask_library("H5Dget_chunk_index_type", dataset.id.id) if grows_sideways else 0
    if index_type in (extensible_array, None):
        return "HDF5 lists chunks wrongly when only a later axis is unlimited"
    has_filtered_edges = properties.get_nfilters() and any(length % step for length, step in pairs)
    if has_filtered_edges and _ask_library("H5Pget_chunk_opts", properties.id) != 0:
        return "the chunks at its edges are stored without its filters"
    return None


def _fill_bytes(dataset: Any, properties: Any) -> bytes:
    fill = np.zeros(1, dataset.dtype)
    is_set = properties.fill_value_defined() == h5py.h5d.FILL_VALUE_USER_DEFINED
    if is_set and properties.get_fill_time() != h5py.h5d.FILL_TIME_NEVER:
        properties.get_fill_value(fill)
    return fill.tobytes()


def storage_of(dataset: Any) -> Storage:
    properties = dataset.id.get_create_plist()
    storage = Storage(is_compact=properties.get_layout() == h5py.h5d.COMPACT)
    obstacles = []
    for position in range(properties.get_nfilters()):
        number, _, options, stored_name = properties.get_filter(position)
        other_name = _OTHER_FILTERS.get(number) or stored_name.decode(errors="replace")
        other_name = other_name.split(";")[0] or f"number {number}"
        name, codec = codecs.OF_HDF5.get(number, (other_name, None))
        if codec is Codec.BLOSC and options[6:7] == (_BLOSC_SNAPPY,):
            name, codec = "blosc with snappy", None
        storage.filter_ids.append(number)
        storage.filter_names.append(name)
        if codec is None or position >= _MAX_FILTERS or (codec is Codec.SHUFFLE and not options):
            obstacles.append(f"the filter {name} has no native decoder")
        else:
            storage.stages.insert(0, (codec, options[0] if codec is Codec.SHUFFLE else 0))

    if uses_other_files(dataset):
        storage.uses_other_files = True
        storage.obstacle = (
            f"it is {'a virtual dataset' if dataset.is_virtual else 'stored externally'}"
        )
        return storage
    dtype, stored = dataset.dtype, dataset.id.get_type()
    # With values of varying length, a record in the file is not the size that HDF5 reports.
    are_records = dtype.names and not dtype.hasobject and stored.get_size() == dtype.itemsize
    not_plain = f"its elements ({dtype}) are not plain numbers"
    if not (are_records or _is_plain(dtype, stored)):
        storage.obstacle = not_plain
    elif obstacles:
        storage.obstacle = obstacles[0]
    else:
        storage.fill = _fill_bytes(dataset, properties)
        storage.obstacle = codecs.first_missing(codec for codec, _ in storage.stages)
        if dataset.chunks and not storage.obstacle:
            storage.obstacle = _chunking_obstacle(dataset, properties)
        if are_records and not storage.obstacle:
            storage.obstacle = not_plain
            storage.native_fields = _plain_fields(dtype, stored, storage.fill)
    return storage
