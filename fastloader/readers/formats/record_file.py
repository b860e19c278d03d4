"""Defines what every record format provides: shards that know where each field is."""

import sys
import threading
import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple, Protocol

from fastloader import _core
from fastloader.contract.pickles import storable
from fastloader.readers.storage.cache import Cache
from fastloader.readers.storage.stores import Store

_QUIET_S = 3.0  # An opening that takes longer shows its progress.
_LOG_EVERY_S = 30.0


@storable
class StoredColumn(NamedTuple):
    name: str
    encoding: str
    size: int  # It is 0 if it differs between records.


class Shard(Protocol):
    @property
    def name(self) -> str: ...
    @property
    def columns(self) -> tuple[StoredColumn, ...] | None:
        """Is None if a record is one value."""

    @property
    def records(self) -> int: ...
    @property
    def codec(self) -> str:
        """Is a key of `codecs.OF_RECORDS`, or empty."""

    def open(self, file: _core.ShardFile) -> _core.RecordShard: ...


class Opening:
    def __init__(self, cache: Cache | None, count: int) -> None:
        self.cache = cache
        self._count, self._done = count, 0
        self._under_way: dict[str, float] = {}
        self._started_s = time.monotonic()
        self._due_s = self._started_s + _QUIET_S
        self._has_shown = False
        self._lock = threading.Lock()

    def note_progress(self, name: str, share: float) -> None:
        with self._lock:
            self._under_way[name] = share
            self._show(is_last=False)

    def note_done(self, name: str) -> None:
        with self._lock:
            self._under_way.pop(name, None)
            self._done += 1
            self._show(is_last=self._done == self._count)

    def _show(self, is_last: bool) -> None:
        now_s = time.monotonic()
        if sys.stderr is None or not (self._has_shown if is_last else now_s >= self._due_s):
            return
        is_live = sys.stderr.isatty()
        self._has_shown, self._due_s = True, now_s + (0.5 if is_live else _LOG_EVERY_S)
        share = (self._done + sum(self._under_way.values())) / self._count
        line = (
            f"fastloader: indexing records, {share:.0%} ({self._done:,} of {self._count:,} files) "
            f"after {now_s - self._started_s:.0f} s"
        )
        print(line, end="\r" if is_live and not is_last else "\n", file=sys.stderr, flush=True)


@storable
@dataclass(frozen=True)
class RecordFile:
    """Describes one version of a file that holds or lists shards. Each format has a subclass."""

    format: ClassVar[str]
    # An archive may be a mere copy of its neighbours, so a folder's other formats come first.
    is_archive: ClassVar[bool] = False

    store: Store
    index_name: str
    version: int
    shards: list[Shard]

    @classmethod
    def read(cls, store: Store, name: str, version: int, opening: Opening) -> "RecordFile":
        raise NotImplementedError

    @classmethod
    def choose(
        cls, shards: Sequence[Shard], columns: Sequence[str] | None, skip_incomplete: bool
    ) -> Sequence[Shard]:
        """Gives the shards as they are to be read, or refuses those that do not go together."""
        if skip_incomplete:
            raise ValueError(f"skip_incomplete is for tar shards, and these are {cls.format}.")
        return shards


def alternatives(column: str, stored: Collection[str]) -> list[str]:
    """Lists the stored names that a column such as "jpg;png" stands for, the preferred first."""
    return [column] if column in stored else [name for name in column.split(";") if name in stored]
