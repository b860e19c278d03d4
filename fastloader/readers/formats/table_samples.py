"""Decides which records of a table are samples, and which field each column is."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from fastloader.readers.formats.record_file import alternatives

KEY = "__key__"
_NOTES = {"md", "rst"}
_MOST_SHOWN = 12

Table = Any


class _Found(NamedTuple):
    shard: Table
    held: np.ndarray
    picks: np.ndarray  # It gives each record's field for each column, or 0.

    @classmethod
    def of(cls, shard: Table, columns: Sequence[str]) -> "_Found":
        held = shard.spans[:, :, 0] != 0
        picks = np.zeros((len(held), len(columns)), np.int16)
        for number, column in enumerate(columns):
            for position in map(shard.fields.index, reversed(alternatives(column, shard.fields))):
                picks[held[:, position], number] = position
        return cls(shard, held, picks)

    def fields_of(self, record: int) -> list[str]:
        return [self.shard.fields[at] for at in np.flatnonzero(self.held[record])[1:]]

    def describe(self, record: int) -> str:
        fields = self.fields_of(record)[:_MOST_SHOWN]
        return f"{self.shard.key(record)!r} in {self.shard.name!r} has {fields}"


def choose(
    shards: Sequence[Table], chosen: Sequence[str] | None, skip_incomplete: bool, advice: str
) -> list[Table]:
    """Cuts the shards to their samples. `advice` is for a sample whose fields lie apart."""
    if not shards:
        return []
    stored = sorted({field for shard in shards for field in shard.fields} - {KEY})
    columns = [it for it in chosen or _without_strays(shards, stored, skip_incomplete) if it != KEY]
    tables = [_Found.of(shard, columns) for shard in shards]
    for column in columns:
        if not alternatives(column, stored):
            raise ValueError(
                f"Cannot read {shards[0].name!r}: it has no column {column!r}, only "
                f"{stored[:_MOST_SHOWN]}.{dotted_key(shards[0].key(0), tables[0].fields_of(0))}"
            )
    complete = [np.asarray(table.picks.all(axis=1)) for table in tables]
    if not all(each.all() for each in complete):
        _check_the_rest(tables, complete, columns, skip_incomplete, advice)
    return [_cut(*pair, columns) for pair in zip(tables, complete, strict=True)]


def _without_strays(shards: Sequence[Table], fields: list[str], skips: bool) -> list[str]:
    """Drops fields that only stand alone among samples of several. Unless `skips`, only notes."""
    paired = set[str]()
    for shard in shards if skips or _NOTES & {*fields} else ():
        held = shard.spans[:, :, 0] != 0
        in_samples = held[held.sum(axis=1) > 2].any(axis=0)
        paired.update(shard.fields[at] for at in np.flatnonzero(in_samples))
    return [it for it in fields if it in paired or not (paired and (skips or it in _NOTES))]


def _cut(table: _Found, complete: np.ndarray, columns: Sequence[str]) -> Table:
    shard = table.shard
    if complete.all() and set(columns) <= set(shard.fields):
        return shard
    records = np.flatnonzero(complete)
    positions = np.insert(table.picks[records], 0, 0, axis=1)
    spans = np.ascontiguousarray(shard.spans[records[:, None], positions])
    return shard._replace(fields=(KEY, *columns), spans=spans)


def _check_the_rest(
    tables: list[_Found], complete: list[np.ndarray], columns: list[str], skips: bool, advice: str
) -> None:
    """Refuses to leave out a sample unasked. A lone file that no column names is not one."""
    usual = {
        table.shard.fields[position]
        for table in tables
        for position in np.flatnonzero(table.held[table.picks.any(axis=1)].any(axis=0))[1:]
    }
    lacking = None
    for table, is_complete in zip(tables, complete, strict=True):
        is_usual = np.array([field in usual for field in table.shard.fields])
        is_like_one = (table.held.sum(axis=1) > 2) & table.held[:, is_usual].any(axis=1)
        is_dotted = np.array([field.rpartition(".")[2] in usual for field in table.shard.fields])
        is_like_one |= table.held[:, is_dotted & ~is_usual].any(axis=1)
        incomplete = np.flatnonzero(~is_complete & (table.picks.any(axis=1) | is_like_one))
        if len(incomplete):
            lacking = lacking or (table, int(incomplete[0]))
            keys = Counter(map(table.shard.key, range(len(is_complete))))
            for record in incomplete.tolist():
                if keys[table.shard.key(record)] > 1:
                    raise ValueError(f"{table.describe(record)}, and more elsewhere.{advice}")
    if lacking is None or (skips and any(each.any() for each in complete)):
        return
    table, record = lacking
    missing = int(table.picks[record].argmin())
    having = next(other for other in tables if other.picks[:, missing].any())
    example = int((having.picks[:, missing] != 0).argmax())
    start = f"No sample has all of {columns}" if skips else "The samples differ in their fields"
    fields = table.fields_of(record)
    way_out = dotted_key(table.shard.key(record), fields, not table.picks[record].any())
    raise ValueError(
        f"{start}: {having.describe(example)}, but {table.describe(record)}."
        f"{way_out or _way_out(tables, columns)}"
    )


def _way_out(tables: list[_Found], columns: list[str]) -> str:
    """Suggests arguments. Fields that no sample has together are taken for alternatives."""
    kinds = Counter[frozenset[str]]()
    for table in tables:
        _, records, counts = np.unique(table.held, axis=0, return_index=True, return_counts=True)
        for record, count in zip(records, counts.tolist(), strict=True):
            kinds[frozenset(table.fields_of(record))] += count
    commonest = max(kinds, key=lambda kind: (kinds[kind], len(kind)))
    stored = sorted(set().union(*kinds))
    # A field that only ever stands alone, among samples of several, is a stray file's.
    is_paired = len(commonest) > 1
    fields = [f for f in stored if any(f in kind and len(kind) > is_paired for kind in kinds)]
    groups = [group for column in columns if (group := alternatives(column, fields))]
    for group in groups:
        for field in fields:
            if not any(field in kind and not kind.isdisjoint(group) for kind in kinds):
                group.append(field)
    unique = list({frozenset(group): group for group in reversed(groups)}.values())[::-1]
    unique = unique or [alternatives(column, stored) for column in columns]
    had = {kind: [not kind.isdisjoint(group) for group in unique] for kind in kinds}
    lost = sum(kinds[k] for k, has in had.items() if not all(has) and (any(has) or len(k) > 1))
    arguments = f"columns={[';'.join(group) for group in unique]}"
    if not lost:
        return f" Pass {arguments} to read them all."
    return f" Pass {arguments}, skip_incomplete=True to leave out {lost:,}, or name fewer columns."


def dotted_key(key: str, fields: Iterable[str], is_alone: bool = False) -> str:
    """Explains the cause, if one of these fields looks like a part of the key.

    `is_alone`: none of them is a column, so any dot may be the cause.
    """
    dotted = (it for it in fields if re.search(r"\d[^.]*\.", it) or (is_alone and "." in it))
    field = next(dotted, None)
    if field is None:
        return ""
    return (
        f" The file {f'{key}.{field}'!r} is the field {field!r} of the sample {key!r}, since a key "
        "ends at its first dot, as in webdataset. Pack the files with no dot in their keys."
    )
