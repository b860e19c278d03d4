"""Parses Zarr's metadata, versions 2 and 3, as far as C++ can read what it describes."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from fastloader._core import Codec
from fastloader.contract.declined import Declined
from fastloader.contract.pickles import storable
from fastloader.readers.formats.codecs import OF_FILTERS, OF_ZARR, Stage
from fastloader.readers.formats.part import Shape, is_number

_V3_TYPES = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_V3_FIELDS = {
    *("zarr_format", "node_type", "shape", "data_type", "chunk_grid", "chunk_key_encoding"),
    *("fill_value", "codecs", "attributes", "dimension_names", "storage_transformers"),
}


@storable
@dataclass
class Naming:
    prefix: str = ""  # It comes before the coordinates in a chunk's key.
    separator: str = "."
    scalar_key: str = "0"


@storable
@dataclass
class Metadata:
    shape: Shape
    chunks: Shape  # The inner ones, if there are shards.
    dtype: np.dtype
    fill: bytes = b""
    axis_order: Shape = ()
    stages: list[Stage] = field(default_factory=list)  # They are in the order of reading.
    chunks_per_shard: Shape = ()
    index_at_end: bool = True
    index_has_checksum: bool = True


def _one_of(choices: dict[Any, Any], entries: dict[str, Any], key: str, default: Any = None) -> Any:
    value = entries.get(key) or default
    if not isinstance(value, str | int) or value not in choices:
        raise ValueError(f"its {key!r} is {entries.get(key)!r:.40}, not one of {list(choices)}")
    return choices[value]


def _lengths(entries: dict[str, Any], key: str, least: int, rank: int | None = None) -> Shape:
    values = entries[key]
    if not isinstance(values, list) or not all(type(n) is int and n >= least for n in values):
        raise ValueError(f"its {key!r} is {values!r:.80}, which is not a shape")
    if rank not in (None, len(values)):
        raise ValueError(f"its {key!r} is {values!r:.80}, which does not have {rank} axes")
    return tuple(values)


def _chunk_shape(entries: dict[str, Any], key: str, shape: Shape) -> Shape:
    return tuple(max(1, n) for n in _lengths(entries, key, 1 if all(shape) else 0, len(shape)))


def _named(entry: Any) -> tuple[str, dict[str, Any]]:
    if isinstance(entry, str):
        return entry, {}
    return entry["name"], entry.get("configuration") or {}


def _fill_bytes(value: Any, dtype: np.dtype) -> bytes:
    if dtype.kind in "mM" and value in (None, "NaT"):
        return np.array("NaT", dtype).tobytes()
    if value is None:
        return bytes(dtype.itemsize)
    if dtype.kind == "c":
        half = np.dtype(f"{dtype.byteorder}f{dtype.itemsize // 2}")
        real, imaginary = value if isinstance(value, list) else (value, 0)
        return _fill_bytes(real, half) + _fill_bytes(imaginary, half)
    if dtype.kind == "f" and isinstance(value, str) and value.startswith("0x"):
        return np.array(int(value, 16), f"{dtype.byteorder}u{dtype.itemsize}").tobytes()
    if dtype.kind == "f" and value in ("NaN", "Infinity", "-Infinity"):
        value = float(value)
    if not isinstance(value, int | float) or (dtype.kind != "f" and value % 1):
        raise Declined(f"its fill value {value!r:.40} is unusual")
    with np.errstate(over="ignore"):
        return np.array(value, dtype).tobytes()


def _stage(name: str, options: dict[str, Any], item_bytes: int) -> Stage:
    name = name.removeprefix("numcodecs.")
    codec = OF_ZARR.get(name)
    element_bytes = options.get("elementsize", item_bytes) if codec is Codec.SHUFFLE else 0
    is_usual = options.get("cname") != "snappy" and options.get("location") in (None, "end")
    if codec is None or not is_usual or element_bytes not in range(1 << 20):
        raise Declined(f"the codec {name} has no native decoder")
    return codec, int(element_bytes)


def _take_filters(chain: list[tuple[str, Any]], dtype: np.dtype) -> tuple[list[Stage], np.dtype]:
    """Removes those at the start. Gives them in the order of reading, and the type they leave."""
    stages: list[Stage] = []
    while chain and (name := chain[0][0].removeprefix("numcodecs.")) in (*OF_FILTERS, "bitround"):
        options = chain.pop(0)[1]
        if name == "bitround" and dtype.kind == "f":
            continue  # It only clears bits, so there is nothing to undo.
        decoded = np.dtype(options.get("dtype") or dtype)
        stored = np.dtype(options.get("astype") or decoded)
        codec, factors = OF_FILTERS.get(name), (options.get("scale", 1), options.get("offset", 0))
        are_usual = all(
            t.isnative and t.kind in "iuf" and t.char not in "eg" for t in (stored, dtype)
        )
        # NumPy sums mixed types in a third, which gives the same only in these cases.
        are_small_integers = {stored.kind, dtype.kind} <= {"i", "u"} and dtype.itemsize < 8
        sums_alike = codec is not Codec.DELTA or are_small_integers or np.can_cast(stored, dtype)
        if (
            codec is None
            or not (are_usual and sums_alike and decoded == dtype)
            or stored.itemsize > dtype.itemsize
            or not all(type(factor) in (int, float) for factor in factors)
        ):
            raise Declined(f"the filter {name} has no native decoder for these types")
        if codec is not Codec.CAST or stored != dtype:
            scale, offset = map(float, factors)
            stages.insert(0, (codec, (stored.str[1:], dtype.str[1:], scale, offset)))
        dtype = stored
    return stages, dtype


def _v2_codecs(document: dict[str, Any]) -> list[dict[str, Any]]:
    return [*filter(None, (*(document.get("filters") or ()), document.get("compressor")))]


def _parse_v2(document: dict[str, Any]) -> Metadata:
    shape = _lengths(document, "shape", 0)
    chunks = _chunk_shape(document, "chunks", shape)
    dtype = np.dtype(document["dtype"]) if isinstance(document["dtype"], str) else None
    if dtype is None or not is_number(dtype):
        raise Declined(f"its elements ({document['dtype']!s:.60}) are not numbers")
    axes = tuple(range(len(shape)))
    chain = [(entry["id"], entry) for entry in _v2_codecs(document)]
    filters, _ = _take_filters(chain, dtype)
    return Metadata(
        shape,
        chunks,
        dtype,
        _fill_bytes(document.get("fill_value"), dtype),
        _one_of({"C": axes, "F": axes[::-1]}, document, "order"),
        [_stage(name, options, 4) for name, options in chain[::-1]] + filters,
    )


def _enter_shards(metadata: Metadata, options: dict[str, Any]) -> None:
    inner = _lengths(options, "chunk_shape", 1, len(metadata.shape))
    pairs = list(zip(metadata.chunks, inner, strict=True))
    if any(shard % chunk for shard, chunk in pairs):
        raise ValueError("its chunks do not divide its shards")
    index_codecs = [_named(entry) for entry in options["index_codecs"]]
    names = [name for name, _ in index_codecs]
    is_little = index_codecs[0][1].get("endian", "little") == "little"
    if names not in (["bytes"], ["bytes", "crc32c"]) or not is_little or not inner:
        raise Declined("its shard index is encoded in an unusual way")
    metadata.chunks = inner
    metadata.chunks_per_shard = tuple(shard // chunk for shard, chunk in pairs)
    metadata.index_at_end = _one_of({"end": True, "start": False}, options, "index_location", "end")
    metadata.index_has_checksum = len(names) == 2


def _parse_v3(document: dict[str, Any]) -> Metadata:
    shape = _lengths(document, "shape", 0)
    for name, value in document.items():
        is_optional = isinstance(value, dict) and value.get("must_understand") is False
        if name not in _V3_FIELDS and not is_optional:
            raise Declined(f"it uses the extension {name!r}")
    grid_name, grid = _named(document["chunk_grid"])
    if grid_name != "regular" or document.get("storage_transformers"):
        raise Declined("it has an irregular grid or a storage transformer")
    type_name, _ = _named(document["data_type"])
    if type_name not in _V3_TYPES:
        raise Declined(f"its elements ({type_name}) are not plain numbers")
    chunks = _chunk_shape(grid, "chunk_shape", shape)
    metadata = Metadata(shape, chunks, np.dtype(type_name))

    chain = [_named(entry) for entry in document["codecs"]]
    if [name for name, _ in chain] == ["sharding_indexed"]:
        _enter_shards(metadata, chain[0][1])
        chain = [_named(entry) for entry in chain[0][1]["codecs"]]
    metadata.axis_order = tuple(range(len(shape)))
    while chain[0][0] == "transpose":
        order = chain.pop(0)[1]["order"]
        if not isinstance(order, list) or sorted(order) != list(range(len(shape))):
            raise Declined("its transpose codec is unusual")
        metadata.axis_order = tuple(metadata.axis_order[axis] for axis in order)
    filters, stored = _take_filters(chain, metadata.dtype)
    name, options = chain.pop(0)
    if name != "bytes" or (filters and options.get("endian") == "big"):
        raise Declined(f"the codec {name} has no native decoder in this position")
    byte_order: Any = _one_of({"little": "<", "big": ">"}, options, "endian", "little")
    metadata.dtype = metadata.dtype.newbyteorder(byte_order)
    metadata.fill = _fill_bytes(document["fill_value"], metadata.dtype)
    metadata.stages = [_stage(name, options, stored.itemsize) for name, options in chain[::-1]]
    metadata.stages += filters
    return metadata


def parse(document: dict[str, Any]) -> Metadata:
    return _one_of({2: _parse_v2, 3: _parse_v3}, document, "zarr_format")(document)


def naming(document: dict[str, Any]) -> Naming:
    if _one_of({2: True, 3: False}, document, "zarr_format"):
        found = Naming(separator=document.get("dimension_separator") or ".")
    else:
        name, options = _named(document["chunk_key_encoding"])
        if name not in ("default", "v2"):
            raise ValueError(f"the chunk key encoding {name!r} is unknown")
        separator = options.get("separator", "." if name == "v2" else "/")
        found = Naming("", separator) if name == "v2" else Naming(f"c{separator}", separator, "c")
    if found.separator not in (".", "/"):
        raise ValueError(f"{found.separator!r:.40} is not a separator")
    return found


def codec_names(document: dict[str, Any]) -> tuple[str, ...]:
    """Lists them in the order of writing, without the one that only lays out the elements."""
    if document.get("zarr_format") == 2:
        return tuple(str(entry["id"]) for entry in _v2_codecs(document))
    names: list[str] = []
    for name, options in map(_named, document["codecs"]):
        names += (*codec_names(options), "shards") if name == "sharding_indexed" else (str(name),)
    return tuple(name for name in names if name != "bytes")
