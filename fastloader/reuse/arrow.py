"""Snapshots of Arrow's data. Arrow never changes it, but borrows numbers from NumPy and pandas."""

from typing import Any

from fastloader.reuse import buffers
from fastloader.reuse.snapshot import Identity, Spot

_CHUNK_S = 5e-6


def _holds_numbers(kind: Any) -> bool:
    kind = getattr(kind, "storage_type", kind)
    if kind.num_fields:
        return any(_holds_numbers(kind.field(at).type) for at in range(kind.num_fields))
    return not str(kind).endswith(("string", "binary"))


def _columns(data: Any) -> list[Any]:
    return data.columns if hasattr(data, "schema") else [data]


def _buffers(column: Any) -> list[Any]:
    return [it for chunk in getattr(column, "chunks", [column]) for it in chunk.buffers() if it]


def _is_compared(spot: Spot, column: Any) -> bool:
    """It goes by the first chunk, since a mapped file may have millions."""
    if not (len(column) and _holds_numbers(column.type)):
        return False
    first = _buffers(column.chunk(0) if hasattr(column, "num_chunks") else column)
    return not first or buffers.may_change_unseen(spot, first[-1].address)


def visit_data(spot: Spot, data: Any) -> None:
    """Of an array or a table."""
    spot.probe(Identity)
    if spot.scope.is_spawned:  # A pickle has made copies.
        return
    columns = _columns(data)
    places = [at for at, column in enumerate(columns) if _is_compared(spot, column)]
    spot.spend(_CHUNK_S * sum(getattr(columns[at], "num_chunks", 1) for at in places))

    def digests(it: Any) -> list[object]:
        columns = _columns(it)
        return [buffers.digest_buffer(each) for at in places for each in _buffers(columns[at])]

    if places:
        size_bytes = sum(columns[at].get_total_buffer_size() for at in places)
        buffers.probe_content(spot, size_bytes, digests)
