"""`fastloader inspect`: how a file's arrays are stored, and how to load them well."""

import argparse
import dataclasses
import math
import os
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any

from fastloader.cli.output import Progress, print_json
from fastloader.datasets.array import check_joinable
from fastloader.datasets.records import RecordDataset
from fastloader.formats import detect
from fastloader.formats.part import Part, native_order
from fastloader.readers import plan_native
from fastloader.sampling.chunking import chunk_row_bytes, need_in_order
from fastloader.sampling.shuffle_cost import WASTEFUL, shuffle_cost
from fastloader.storage.cache import default_bytes
from fastloader.storage.names import expand
from fastloader.storage.sizes import format_size, memory_share_bytes, parse_size
from fastloader.storage.stores import Store

_STEPS_WITHOUT_PROGRESS = 100
_LEAST_CHUNKS_TO_MIX = 4


@dataclasses.dataclass
class Shuffle:
    """One batch of a true shuffle."""

    batch_size: int
    cache_bytes: int
    chunks_touched: float
    decoded_bytes: int
    amplification: float
    needs_sampler: bool
    cache_bytes_wanted: int | None  # If the default is not the best choice.


@dataclasses.dataclass
class Entry:
    key: str | None
    format: str = ""
    files: int = 0
    shape: tuple[int, ...] = ()
    dtype: str = ""
    size_bytes: int | None = None
    chunks: tuple[int, ...] | None = None
    chunk_bytes: int | None = None
    codecs: tuple[str, ...] = ()
    native: bool = False
    why_not_native: str | None = None
    shuffle: Shuffle | None = None
    code: str | None = None
    error: str | None = None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE", help="a path, a URL, or a glob in quotes")
    parser.add_argument("key", metavar="KEY", nargs="?", help="one array (default: all of them)")
    parser.add_argument("--batch-size", type=int, default=32, metavar="N", help="default: 32")
    parser.add_argument(
        "--cache", metavar="SIZE", help="the budget to assume, such as 4GiB or 25%%"
    )


def run(args: argparse.Namespace) -> int:
    if args.batch_size < 1:
        raise ValueError(f"--batch-size must be at least 1, but got {args.batch_size}.")
    if args.cache is not None:
        args.cache = parse_size(args.cache, "--cache", memory_share_bytes)
    entries = _inspect(args)
    if args.json:
        print_json({"file": args.file, "arrays": list(map(dataclasses.asdict, entries))})
        return 0
    # A file's coordinates and labels are of less interest than its data.
    largest = max(entries, key=lambda entry: (entry.code is not None, entry.size_bytes or 0))
    for entry in entries:
        print(entry.key or args.file, *(f"  {k:<9}{v}" for k, v in _facts(entry)), "", sep="\n")
    if largest.code:
        print(f"To load {largest.key!r}:" if len(entries) > 1 else "To load it:", end="\n\n")
        print(largest.code)
    return 0


def _inspect(args: argparse.Namespace) -> list[Entry]:
    files = expand(args.file)
    try:
        keys = [args.key] if args.key is not None else detect.list_keys(*files[0])
    except OSError as not_arrays:
        return [_records(args, not_arrays)]
    if not keys:
        raise ValueError(f"{files[0][1]!r} holds no array.")
    entries = []
    with ExitStack() as stack:
        steps = len(keys) * len(files)
        is_long = steps > _STEPS_WITHOUT_PROGRESS
        progress = stack.enter_context(Progress(math.ceil(steps / 100))) if is_long else None
        opened = 0

        def open_part(store: Store, name: str, key: str | None) -> Part:
            nonlocal opened
            if progress and opened % 100 == 0:
                progress.step(f"reading the metadata of {key or name}")
            opened += 1
            return detect.open_file(store, name, key)

        for key in keys:
            try:
                entries.append(_array([open_part(*file, key) for file in files], key, args))
            except (OSError, ValueError, KeyError, ImportError) as error:
                if len(keys) == 1:
                    raise
                entries.append(Entry(key, error=str(error)))
    return entries


def _array(parts: Sequence[Part], key: str | None, args: argparse.Namespace) -> Entry:
    files, parts = len(parts), [part for part in parts if part.shape[:1] != (0,)] or parts[:1]
    check_joinable(parts)
    first = parts[0]
    for part in parts:
        part.check_limits()
    shape = (sum(part.shape[0] for part in parts), *first.shape[1:]) if first.shape else ()
    obstacle = next((part.obstacle for part in parts if part.obstacle), None)
    entry = Entry(
        key,
        first.format,
        files,
        shape,
        str(native_order(first.dtype)),
        math.prod(shape) * first.dtype.itemsize,
        first.chunks,
        first.chunk_bytes if first.chunks or first.is_decoded else None,
        first.codecs,
        obstacle is None,
        obstacle,
    )
    if not shape or not entry.size_bytes:
        return entry
    if decoded := [part for part in parts if part.is_cached]:
        entry.shuffle = _shuffle(
            sum(part.grid[0] for part in decoded),
            max(map(chunk_row_bytes, decoded)),
            entry.size_bytes // shape[0],
            default_bytes(need_in_order(parts)),
            args,
        )
    source = f"{args.file!r}, {key!r}" if key else repr(args.file)
    source += ", decode=True" * any(part.is_packed for part in parts)
    opening = f"array = fastloader.open({source}{_cache_argument(entry.shuffle)})"
    entry.code = _code(f"{opening}\ndataset = fastloader.ArrayDataset(array)", entry.shuffle, args)
    return entry


def _records(args: argparse.Namespace, not_arrays: OSError) -> Entry:
    try:
        dataset = RecordDataset(args.file)
    except (OSError, ValueError) as not_records:
        is_mds = os.path.exists(os.path.join(os.path.expanduser(args.file), "index.json"))
        raise (not_records if is_mds else not_arrays) from None
    maker, plan = dataset._files.makers[:1], plan_native(dataset)
    is_dict, sources = bool(maker) and maker[0].is_dict, dataset._files.sources
    entry = Entry(None, sources[0].format, len(sources))
    entry.shape = (len(dataset),)
    entry.dtype = f"columns {', '.join(c.name for c in maker[0].columns)}" if is_dict else "bytes"
    entry.native, entry.why_not_native = (False, plan) if isinstance(plan, str) else (True, None)
    if chunking := dataset._chunking():
        entry.chunk_bytes = chunking.chunk_bytes
        sizes = chunking.chunk_bytes, chunking.sample_bytes, chunking.budget_bytes
        entry.shuffle = _shuffle(len(chunking.starts) - 1, *sizes, args)
    opening = f"dataset = fastloader.RecordDataset({args.file!r}{_cache_argument(entry.shuffle)})"
    entry.code = _code(opening, entry.shuffle, args)
    return entry


def _shuffle(
    chunks: int, chunk_bytes: int, sample_bytes: int, default_bytes: int, args: argparse.Namespace
) -> Shuffle:
    budget_bytes = default_bytes if args.cache is None else args.cache
    cost = shuffle_cost(
        chunks=chunks,
        chunk_bytes=chunk_bytes,
        budget_bytes=budget_bytes,
        sample_bytes=sample_bytes,
        batch_size=args.batch_size,
    )
    is_wasteful, wanted_bytes = cost.amplification >= WASTEFUL, args.cache
    if is_wasteful and args.cache is None:  # More chunks at a time mix better.
        wanted_bytes = max(_LEAST_CHUNKS_TO_MIX * chunk_bytes, min(chunks * chunk_bytes, 2 << 30))
    return Shuffle(
        args.batch_size,
        budget_bytes,
        round(cost.chunks, 1),
        round(cost.decoded_bytes),
        round(cost.amplification, 1),
        is_wasteful,
        wanted_bytes,
    )


def _cache_argument(shuffle: Shuffle | None) -> str:
    if shuffle is None or shuffle.cache_bytes_wanted is None:
        return ""
    mebibytes = math.ceil(shuffle.cache_bytes_wanted / 2**20)
    size = f"{mebibytes // 1024}GiB" if mebibytes % 1024 == 0 else f"{mebibytes}MiB"
    return f", cache=fastloader.Cache({size!r})"


def _code(opening: str, shuffle: Shuffle | None, args: argparse.Namespace) -> str:
    lines, order = ["import fastloader", "", opening], "shuffle=True"
    if shuffle and shuffle.needs_sampler:
        lines += ["sampler = fastloader.ChunkShuffleSampler(dataset)  # set_epoch() each epoch."]
        order = "sampler=sampler"
    options = f"batch_size={args.batch_size}, {order}, num_workers='auto'"
    return "\n".join([*lines, f"loader = fastloader.DataLoader(dataset, {options})"])


def _facts(entry: Entry) -> list[tuple[str, Any]]:
    if entry.error:
        return [("error", entry.error)]
    facts = [("format", entry.format + f", {entry.files:,} files joined" * (entry.files > 1))]
    if entry.size_bytes is None:
        facts += [("records", f"{entry.shape[0]:,}, {entry.dtype}")]
    else:
        chunks = "stored in one piece"
        if entry.chunks and entry.chunk_bytes:
            chunks = f"{entry.chunks}, {format_size(entry.chunk_bytes)} each"
        facts += [
            ("shape", f"{entry.shape} {entry.dtype}, {format_size(entry.size_bytes)}"),
            ("chunks", chunks),
            ("codecs", ", ".join(entry.codecs) or "none"),
        ]
    facts += [("native", "yes" if entry.native else f"no: {entry.why_not_native}")]
    return [*facts, ("shuffled", _cost_in_words(entry.shuffle))] if entry.code else facts


def _cost_in_words(shuffle: Shuffle | None) -> str:
    if shuffle is None:
        return "a batch costs only its own bytes"
    cache = f"a cache of {format_size(shuffle.cache_bytes)}"
    if not shuffle.decoded_bytes:
        return f"it all fits in {cache}, so each chunk is decoded once"
    return (
        f"with {cache}, a batch of {shuffle.batch_size} decodes "
        f"{format_size(shuffle.decoded_bytes)}, {shuffle.amplification:,g}x what it delivers"
        + ": use ChunkShuffleSampler"
        * shuffle.needs_sampler
    )
