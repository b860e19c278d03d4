"""Reads Zarr stores. The zarr library is needed only for what is not native."""

import base64
import json
import math
import os
import posixpath
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from fastloader import _core
from fastloader.contract.declined import Declined, decline_if
from fastloader.readers.formats import codecs, meaning, registry, zarr_metadata
from fastloader.readers.formats.foreign import ForeignPart
from fastloader.readers.formats.part import Box, Part, choose_key, import_extra, no_such_key
from fastloader.readers.storage.names import is_litter, natural_key
from fastloader.readers.storage.secrets import masked
from fastloader.readers.storage.stores import Locate, Store

METADATA_FILES = registry.ZARR.marks
MAX_METADATA_BYTES = 64 << 20
MAX_GROUP_DEPTH = 32
MAX_CHUNKS_PER_SHARD = 1 << 24

_PARSING_ERRORS = (ValueError, LookupError, TypeError, AttributeError, SyntaxError)
Document = dict[str, Any]


@contextmanager
def _parsing(file: str) -> Iterator[None]:
    try:
        yield
    except (*_PARSING_ERRORS, OverflowError, RecursionError) as error:
        cause = f"it has no entry {error}" if type(error) is KeyError else error
        raise OSError(f"Cannot read {file!r}: this Zarr metadata is damaged ({cause}).") from error


def _read_json(store: Store, file: str) -> Document | None:
    if store.is_local and store.kind(file) != "file":
        return None
    try:
        with store.open(file) as opened:
            text = opened.read(1 << 16)
            if len(text) == 1 << 16:
                text += opened.read(MAX_METADATA_BYTES)
    except FileNotFoundError:
        return None
    if len(text) > MAX_METADATA_BYTES:
        raise OSError(f"Cannot read {file!r}: it is over the limit of 64 MiB for Zarr metadata.")
    if registry.LFS.begins(text):
        raise OSError(registry.LFS.refusal(file))
    with _parsing(file):
        document = json.loads(text)
        if not isinstance(document, dict):
            raise ValueError("it is not a JSON object")
    return document


class Node:
    """Holds an array's or group's metadata, and its version from before that was read."""

    def __init__(
        self, store: Store, folder: str, file: str, version: int, document: Document
    ) -> None:
        self.store, self.folder, self.file = store, folder, file
        self.version, self.document = version, document
        self.is_array = file.endswith(".zarray") or document.get("node_type") == "array"


def find_node(store: Store, folder: str) -> Node | None:
    for base in METADATA_FILES:
        file = f"{folder}/{base}"
        version = store.version(file)
        if version and (document := _read_json(store, file)) is not None:
            return Node(store, folder, file, version, document)
    return None


def _attributes(node: Node | None) -> Document:
    if node is None:
        return {}
    if node.file.endswith("zarr.json"):
        return dict(node.document.get("attributes") or {})
    return _read_json(node.store, f"{node.folder}/.zattrs") or {}


def _consolidated_keys(group: Node) -> list[str]:
    with _parsing(group.file):
        entries = (group.document.get("consolidated_metadata") or {}).get("metadata", {})
        found = [key for key, entry in entries.items() if entry.get("node_type") == "array"]
        entries = (_read_json(group.store, f"{group.folder}/.zmetadata") or {}).get("metadata", {})
        return found + [key.removesuffix("/.zarray") for key in entries if key.endswith("/.zarray")]


def keys(group: Node, depth: int = 0) -> list[str]:
    if depth > MAX_GROUP_DEPTH:
        raise OSError(f"Cannot list {group.folder!r}: groups nest over the limit of 32 deep.")
    # A web server may not list folders.
    if not group.store.is_local and (found := _consolidated_keys(group)):
        return sorted(found, key=natural_key)
    found = []
    for child in sorted(group.store.children(group.folder), key=natural_key):
        is_candidate = not is_litter(child) and child not in METADATA_FILES
        node = find_node(group.store, f"{group.folder}/{child}") if is_candidate else None
        if node is not None:
            found += [child] if node.is_array else [f"{child}/{k}" for k in keys(node, depth + 1)]
    return found


def _has_undeclared_folders(node: Node) -> bool:
    """Before zarr 2.8 only the store's class knew that chunks are in folders, not the metadata."""
    document = node.document
    if document["zarr_format"] != 2 or document.get("dimension_separator"):
        return False
    if not isinstance(shape := document["shape"], list) or len(shape) < 2:
        return False
    first = ["0"] * len(shape)
    for separator in "./":
        if node.store.version(f"{node.folder}/{separator.join(first)}"):
            return separator == "/"
    try:
        children = node.store.children(node.folder)
    except (FileNotFoundError, PermissionError):  # A server need not list folders.
        return False
    return any(name.isdigit() and kind == "folder" for name, kind in children.items())


def native_metadata(node: Node) -> zarr_metadata.Metadata:
    """Parses it without the zarr library. Raises Declined if C++ cannot read the array."""
    with _parsing(node.file):
        metadata = zarr_metadata.parse(node.document)
        decline_if(codecs.first_missing(codec for codec, _ in metadata.stages))
    return metadata


def _with_fill(
    attributes: Document, dtype: np.dtype, is_v2: bool, fill: Any, is_xarrays: bool = False
) -> Document:
    """Gives `_FillValue` as xarray reads it. In other arrays, a fill value is a number like any."""
    if is_v2:
        is_xarrays |= bool({"_array_dimensions", "_nczarr_array"} & {*map(str.lower, attributes)})
        if is_xarrays and fill is not None and dtype.kind in "iuf":
            return {**attributes, "_FillValue": dtype.type(fill)}
    elif dtype.kind == "f" and isinstance(text := attributes.get("_FillValue"), str):
        # xarray writes the bytes of a double, as JSON has no NaN. Others spell that out.
        is_word = text in ("NaN", "Infinity", "-Infinity")
        number = float(text) if is_word else np.frombuffer(base64.b64decode(text), "<f8").item()
        return {**attributes, "_FillValue": number}
    return attributes


def _meaning_of(
    path: str, attributes: Document, names: Any, find: meaning.Find, of_group: bool
) -> meaning.Meaning:
    folder = posixpath.dirname(path)
    if of_group:
        return meaning.with_labels(meaning.Meaning(), folder, find)
    axes = {}
    for number, name in enumerate(names or attributes.get("_ARRAY_DIMENSIONS") or ()):
        if isinstance(name, str):
            found = find(posixpath.join(folder, name))
            axes[number] = meaning.axis_of(number, name, found if hasattr(found, "dtype") else None)
    stated = meaning.Meaning(meaning.facts_in(attributes), axes)
    stated = meaning.with_coordinates(stated, path, attributes, find, _first_axis_of)
    return meaning.with_labels(stated, path, find)


def _first_axis_of(array: Any) -> Any:
    names = getattr(getattr(array, "metadata", array), "dimension_names", None)
    return (names or array.attrs.get("_ARRAY_DIMENSIONS") or [None])[0]


class _Group:
    def __init__(self, node: Node) -> None:
        self.attrs = _attributes(node)


class _Coordinate(_Group):
    def __init__(self, node: Node) -> None:
        super().__init__(node)
        self._part = ZarrPart(node)
        self.shape, self.dtype = self._part.shape, self._part.dtype
        self.dimension_names = node.document.get("dimension_names")

    def __getitem__(self, rows: Any) -> np.ndarray:
        box = [slice(0, length) for length in self.shape]
        if box:
            box[0] = slice(*rows.indices(self.shape[0])[:2])
        return self._part.read_any_box(tuple(box))


class ZarrPart(Part):
    format = "Zarr"
    store: Store
    _zattrs_version: int | None = None  # Once its attributes have decided how it is read.

    def __init__(self, node: Node) -> None:
        self.store, self.file, self.version = node.store, node.file, node.version
        self.folder, self.label = node.folder, repr(node.folder)
        self._array: tuple[int, Any] | None = None
        with _parsing(node.file):
            self.format = f"Zarr v{node.document['zarr_format']}"
            self.naming = zarr_metadata.naming(node.document)
            self.codecs = zarr_metadata.codec_names(node.document)
            if is_nested := _has_undeclared_folders(node):
                self.naming.separator = "/"
        try:
            self.metadata = native_metadata(node)
        except Declined as why:
            self.obstacle = str(why)
        if self.obstacle:
            if is_nested:
                raise OSError(
                    f"Cannot read {self.label}: its chunks are in folders, and zarr would not find "
                    f'them. Add "dimension_separator": "/" to {node.file!r}.'
                )
            array = self._library_array()
            shards = getattr(array, "shards", None) or ()
            self.metadata = zarr_metadata.Metadata(array.shape, array.chunks, np.dtype(array.dtype))
            pairs = zip(shards, array.chunks, strict=False)
            self.metadata.chunks_per_shard = tuple(shard // chunk for shard, chunk in pairs)
        self.shape, self.dtype = self.metadata.shape, self.metadata.dtype
        self.chunks = self.metadata.chunks
        self.is_direct = self.dtype.hasobject or self.dtype.itemsize == 0
        self.is_decoded = bool(self.metadata.stages or self.obstacle)
        if math.prod(self.metadata.chunks_per_shard) > MAX_CHUNKS_PER_SHARD:
            raise OSError(f"Cannot read {self.label}: a shard has over 2**24 chunks, the limit.")

    @classmethod
    def from_file(cls, store: Store, folder: str, key: str | None) -> Part:
        key = key and key.strip("/")
        node = find_node(store, f"{folder}/{key}" if key else folder)
        if node is None:
            if (root := find_node(store, folder)) is None:
                raise FileNotFoundError(f"There is no Zarr array at {folder!r}.")
            if root.is_array:
                raise KeyError(f"{folder!r} is itself an array, so it has no key {key!r}.")
            raise no_such_key(keys(root), key, folder)
        if node.is_array:
            return cls(node)
        return cls.from_file(store, node.folder, choose_key(keys(node), None, node.folder))

    @classmethod
    def keys_in(cls, store: Store, name: str) -> list[str | None]:
        root = find_node(store, name)
        return [None] if root is None or root.is_array else [*keys(root)]

    def attributes(self) -> dict[str, Any]:
        return _attributes(find_node(self.store, self.folder))

    def group_attributes(self) -> dict[str, Any]:
        return _attributes(find_node(self.store, self.folder.rpartition("/")[0]))

    def watch_attributes(self) -> None:
        if self.format == "Zarr v2" and self.store.is_local and self._zattrs_version is None:
            self._zattrs_version = self.store.version(f"{self.folder}/.zattrs")

    def cf_attributes(self, masks_any_fill: bool = False) -> dict[str, Any]:
        is_v2 = self.format == "Zarr v2"
        node = find_node(self.store, self.folder)
        found, document = _attributes(node), node.document if node else {}
        with _parsing(self.file):
            is_xarrays = masks_any_fill or "_nczarr_array" in map(str.lower, document)
            return _with_fill(found, self.dtype, is_v2, document.get("fill_value"), is_xarrays)

    def meaning(self, of_group: bool = False) -> meaning.Meaning:
        def find(path: str) -> _Group | None:
            try:
                node = find_node(self.store, path)
            except PermissionError:  # S3 says this of a missing key, if it may not list.
                if self.store.is_local:
                    raise
                return None
            return None if node is None else (_Coordinate if node.is_array else _Group)(node)

        node = find_node(self.store, self.folder)
        names = node.document.get("dimension_names") if node else None
        return _meaning_of(self.folder, _attributes(node), names, find, of_group)

    def _library_array(self) -> Any:
        opened = self._array
        if opened is None or opened[0] != os.getpid():
            zarr = import_extra("zarr", f"Reading {self.label} ({self.obstacle})")
            try:
                address, options = self.store.for_library(self.folder)
                array = zarr.open_array(address, mode="r", storage_options=options or None)
            except Exception as error:
                cause = masked(repr(error))
                raise OSError(f"Cannot read {self.label}: zarr says: {cause}") from None
            opened = self._array = os.getpid(), array
        return opened[1]

    def chunk_map(self, storage: _core.Storage | None = None) -> _core.ChunkMap:
        metadata = self.metadata
        codecs.load_libraries()
        prefix = self.naming.prefix if self.shape else self.naming.scalar_key
        return _core.zarr_map(
            layout=self.layout(metadata.stages, fill=metadata.fill, axis_order=metadata.axis_order),
            storage=storage or self.store.core,
            metadata_file=os.fsencode(self.file),
            version=self.version,
            prefix=os.fsencode(f"{self.folder}/{prefix}"),
            separator=self.naming.separator,
            is_scalar=not self.shape,
            chunks_per_shard=metadata.chunks_per_shard,
            index_at_end=metadata.index_at_end,
            index_has_checksum=metadata.index_has_checksum,
            read=self.read_chunk if self.obstacle else None,
        )

    def read_box(self, box: Box) -> np.ndarray:
        array = self._library_array()
        try:
            return np.asarray(array[box], self.dtype)
        except Exception as error:  # Each codec has errors of its own.
            first = tuple(part.start // n for part, n in zip(box, self.chunk_shape, strict=False))
            cause = masked(repr(error))
            raise OSError(f"Cannot read chunk {first} of {self.label}: {cause}") from None

    def is_current(self) -> bool:
        known = self._zattrs_version
        has_attributes = known is None or known == self.store.version(f"{self.folder}/.zattrs")
        return has_attributes and super().is_current()

    def reopen(self) -> Part:
        return ZarrPart.from_file(self.store, self.folder, None)

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_array": None}


def folder_of(member: Any) -> str | None:
    """Finds the folder of an open zarr Array or Group, if its files there are all of it."""
    store, kind = member.store, type(member.store).__name__
    if getattr(member, "is_view", False):  # zarr 2 gives a view other filters or another dtype.
        return None
    if kind == "LocalStore":
        return os.path.join(store.root, member.path)
    if kind == "ConsolidatedMetadataStore":  # zarr 2 keeps a copy of the metadata there.
        store, kind = member.chunk_store, type(member.chunk_store).__name__
    is_folder = kind in ("DirectoryStore", "NestedDirectoryStore") and member.chunk_store is store
    return os.path.join(store.path, member.path) if is_folder else None


class ZarrObjectPart(ForeignPart):
    def _find(self, path: str) -> Any:
        zarr, array = import_extra("zarr", f"Reading {self.label}"), self.array
        try:
            return zarr.open(store=array.store, path=path, mode="r")
        except (FileNotFoundError, KeyError, ValueError):
            return None

    def group_attributes(self) -> dict[str, Any]:
        group = self._find(posixpath.dirname(self.array.path))
        return {} if group is None else dict(group.attrs)

    def cf_attributes(self) -> dict[str, Any]:
        is_v2 = getattr(getattr(self.array, "metadata", None), "zarr_format", 2) == 2
        with _parsing(self.label):
            return _with_fill(self.attributes(), self.dtype, is_v2, self.array.fill_value)

    def meaning(self, of_group: bool = False) -> meaning.Meaning:
        names = getattr(getattr(self.array, "metadata", None), "dimension_names", None)
        return _meaning_of(self.array.path, self.attributes(), names, self._find, of_group)


def from_object(source: Any, key: str | None, locate: Locate) -> Part:
    """Takes an open zarr Array or Group. `locate` gives a path's store and name."""
    if not hasattr(source, "dtype"):
        if key is None:
            key = choose_key(sorted(source.array_keys()), None, str(source.store))
        return from_object(source[key.strip("/")], None, locate)
    if (folder := folder_of(source)) is not None:
        return ZarrPart.from_file(*locate(folder), None)
    kind, is_view = type(source.store).__name__, getattr(source, "is_view", False)
    is_in_memory = kind in ("MemoryStore", "KVStore")
    place = getattr(source.store, "path", None)
    return ZarrObjectPart(
        source,
        label=f"the zarr array {source.path!r} of "
        + (masked(repr(str(place))) if place else f"a {kind}"),
        chunks=source.chunks,
        obstacle="it is a view" if is_view else f"it is in a {kind}, not a folder",
        is_cached=not is_in_memory,
    )
