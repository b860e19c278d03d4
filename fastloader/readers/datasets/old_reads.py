"""Makes every reader in the process forget, between passes, what may be out of date.

A read notices by itself that a local file has changed. But what is known of a URL, and the cached
chunks of another library's array, last until the next pass. No search could find all the readers
that a dataset uses, so all that have registered are told. That reads nothing, and asks no server.
"""

import os

from fastloader.contract.reader import Reader, registered
from fastloader.readers.datasets.row_reader import RowReader
from fastloader.readers.formats.part import Part
from fastloader.readers.storage.stores import LocalStore, Store


def _parts_and_stores(reader: Reader) -> tuple[list[Part], set[Store]]:
    members = vars(reader)
    if isinstance(reader, RowReader):  # A view has none. Its members have registered too.
        parts = members.get("_parts", [])
        stores = {part.store for part in parts}
        return [part for part in parts if part.store is None], stores - {None}
    sources = getattr(members.get("_files"), "sources", ())
    return [], {*members.get("_stores", ()), *(source.store for source in sources)}


def forget_old_reads(only_own: bool) -> None:
    """`only_own` leaves out the readers that a worker has got from its parent."""
    for reference in registered.valuerefs():
        reader, key = reference(), reference.key
        # It has none while another thread is making it, or if that has failed.
        if reader is None or (counters := vars(reader).get("_counters")) is None:
            continue
        if only_own and (key[1] != os.getpid() or counters.is_received):
            continue
        parts, stores = _parts_and_stores(reader)
        for part in parts:
            part.begin_pass()
        for store in stores:
            store.refresh()
        if stores and not parts and all(type(store) is LocalStore for store in stores):
            registered.pop(key, None)  # It never has anything to forget.
