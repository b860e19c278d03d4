"""What every record format provides: shards that can tell where the fields of a record are."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from fastloader import _core
from fastloader.storage.cache import Cache
from fastloader.storage.stores import Store

START_BYTES = 512


class StoredColumn(NamedTuple):
    name: str
    encoding: str  # See mds_encodings.py.
    size: int  # 0 if it differs between records.


class Shard(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def columns(self) -> tuple[StoredColumn, ...] | None:
        """None if a record is one value."""

    @property
    def records(self) -> int: ...
    @property
    def codec(self) -> str:
        """A key of `codecs.OF_RECORDS`, or empty."""

    def open(self, file: _core.ShardFile) -> _core.RecordShard: ...


@dataclass(frozen=True)
class RecordFile:
    """One version of a file that holds or lists shards. Each format has a subclass."""

    format: ClassVar[str]
    named_like: ClassVar[str]  # A pattern for the names that such files have as a rule.

    store: Store
    index_name: str
    version: int
    shards: list[Shard]

    @staticmethod
    def has_signature(start: bytes) -> bool:
        """Of a file's first `START_BYTES`."""
        return False

    @classmethod
    def read(cls, store: Store, name: str, version: int, cache: Cache | None) -> "RecordFile":
        raise NotImplementedError
