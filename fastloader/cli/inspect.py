"""Shows how a file's arrays are stored, and how to load them well."""

import argparse
import dataclasses
import math
import re
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

from fastloader.cli import inventory, loading_code
from fastloader.cli.arguments import at_least, files_and_key
from fastloader.cli.inventory import Entry, Loading, Shuffle
from fastloader.cli.output import Progress, print_json, table
from fastloader.readers.datasets.agreement import Disagreement
from fastloader.readers.datasets.file_dataset import FileDataset
from fastloader.readers.datasets.records import RecordDataset
from fastloader.readers.formats import array_sources, key_globs
from fastloader.readers.formats.raw import RawLayout
from fastloader.readers.formats.registry import HoldsRecords
from fastloader.readers.storage.names import expand_by_glob
from fastloader.readers.storage.sizes import format_size, parse_size
from fastloader.system.resources import memory_share_bytes

_OPENINGS_A_STEP = 100


class _Findings(NamedTuple):
    arrays: list[Entry]
    folded: list[Entry]
    main: Entry
    code: str | None

    @classmethod
    def of(cls, entry: Entry) -> "_Findings":
        return cls([entry], [entry], entry, entry.code)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] FILE... [KEY]"
    parser.add_argument(
        "words",
        metavar="FILE [KEY]",
        nargs="+",
        help="paths, a URL or a glob; then one array, or a glob (default: all of them)",
    )
    parser.add_argument(
        "--batch-size", type=at_least(0), default=32, metavar="N", help="default: 32"
    )
    parser.add_argument(
        "--cache", metavar="SIZE", help="the budget to assume, such as 4GiB or 25%%"
    )
    parser.add_argument("--dtype", help="for a file of bare numbers: their type, such as uint16")
    parser.add_argument("--shape", metavar="N,N", help="with --dtype: as in --shape=-1,28,28")
    parser.add_argument(
        "--offset", type=int, metavar="BYTES", help="with --dtype: a header to skip"
    )


def run(args: argparse.Namespace) -> int:
    args.file, args.key = files_and_key(args.words)
    if args.batch_size < 1:
        raise ValueError(f"--batch-size must be at least 1, but got {args.batch_size}.")
    if args.cache is not None:
        args.cache = parse_size(args.cache, "--cache", memory_share_bytes)
    if args.dtype is None and (args.shape or args.offset):
        raise ValueError("--shape and --offset are for raw files, so give --dtype too.")
    found = (_raw if args.dtype else _inspect)(args, Loading(args.batch_size, args.cache))
    if args.json:
        arrays, folded = ([*map(dataclasses.asdict, each)] for each in found[:2])
        print_json({"file": args.file, "arrays": arrays, "folded": folded, "code": found.code})
        return 0
    if len(found.folded) > 1:
        header = ["key", "shape", "size", "chunks", "codecs", "native"]
        print(table(header, [*map(_row, found.folded)], len(header)), end="\n\n")
    print(found.main.key or args.file, *(f"  {k:<9}{v}" for k, v in _facts(found.main)), sep="\n")
    if found.code:
        subject = repr(found.main.key) if len(found.folded) > 1 else "it"
        print(f"\nTo load {subject}:\n\n{found.code}")
    return 0


def _raw(args: argparse.Namespace, loading: Loading) -> _Findings:
    if args.key is not None:
        raise ValueError(f"--dtype is for raw files, which have no key, but got {args.key!r}.")
    try:
        args.dtype = re.sub(r"^(np|numpy|torch)\.", "", args.dtype)
        shape = args.shape and tuple(map(int, re.split(r"[,x ]+", args.shape.strip("()[], "))))
        layout = RawLayout.of(args.dtype, shape, args.offset or 0)
    except (TypeError, ValueError) as error:
        raise ValueError(f"--dtype, --shape or --offset is wrong: {error}") from None
    given = {"dtype": args.dtype, "shape": shape, "offset": args.offset}
    options = ", ".join(f"{name}={value!r}" for name, value in given.items() if value)
    parts = array_sources.open_raw_parts(args.file, layout, None)
    array = inventory.describe_parts(None, parts, [None], loading)
    array.entry.code = loading_code.Writer(args.file, args.batch_size, options).for_file([array])
    return _Findings.of(array.entry)


def _inspect(args: argparse.Namespace, loading: Loading) -> _Findings:
    by_glob, writer = [*expand_by_glob(args.file)], loading_code.Writer(args.file, args.batch_size)
    files = [file for some in by_glob for file in some]
    try:
        keys = [args.key] if args.key is not None else array_sources.list_keys(*files[0])
    except OSError as not_arrays:
        return _Findings.of(_samples(args.file, loading, writer, not_arrays))
    if not keys:
        raise ValueError(f"{files[0][1]!r} holds no array.")
    with ExitStack() as stack:
        steps = math.ceil(len(keys) * len(files) / _OPENINGS_A_STEP)
        progress = stack.enter_context(Progress(steps)) if steps > 1 else None
        opened = 0

        def on_opening(name: str) -> None:
            nonlocal opened
            if progress and opened % _OPENINGS_A_STEP == 0 and opened < steps * _OPENINGS_A_STEP:
                progress.step(f"reading the metadata of {name}")
            opened += 1

        arrays = inventory.Inventory(by_glob, loading, on_opening)
        describe = arrays.describe if len(keys) == 1 else arrays.describe_or_blame
        try:
            folded = [*map(describe, keys if args.key else arrays.folded(keys))]
        except ValueError as unjoinable:
            if keys != [None] or len(files) == 1 or isinstance(unjoinable, Disagreement):
                raise
            return _Findings.of(_samples(args.file, loading, writer, unjoinable))
        each = [*map(describe, keys)] if args.json else []
    for array in (*each, *folded):
        array.entry.code = writer.for_rows(array)
    main, code = loading_code.main_array(folded).entry, writer.for_file(folded)
    return _Findings([it.entry for it in each], [it.entry for it in folded], main, code)


def _samples(
    file: Any, loading: Loading, writer: loading_code.Writer, not_arrays: Exception
) -> Entry:
    try:
        records = RecordDataset(file)
    except (OSError, ValueError) as not_records:
        with suppress(OSError, ValueError):
            entry = inventory.describe_sample_files(dataset := FileDataset(file))
            can_stack = entry.native and isinstance(not_arrays, OSError)
            entry.code = writer.for_samples(dataset, None, can_stack)
            return entry
        error = not_records if isinstance(not_arrays, HoldsRecords) else not_arrays
        if "pass dtype=" in str(error):
            raise OSError(str(error).replace("pass dtype=", "give --dtype")) from None
        raise error from None
    entry = inventory.describe_records(records, loading)
    entry.code = writer.for_samples(records, entry.shuffle)
    return entry


def _shape_in_words(entry: Entry) -> str:
    if entry.least_shape is None:
        joined = f", joined from {entry.matches:,}" if key_globs.is_glob(entry.key) else ""
        return f"{entry.shape} {entry.dtype}{joined}"
    pairs = zip(entry.least_shape, entry.shape, strict=True)
    extents = (f"{least}..{most}" if least < most else str(most) for least, most in pairs)
    return f"{entry.matches:,} of ({', '.join(extents)}) {entry.dtype}"


def _native_in_words(entry: Entry) -> str:
    return "yes" if entry.native else f"no: {entry.why_not_native}"


def _row(entry: Entry) -> list[Any]:
    if entry.error:
        return [entry.key, "", "", "", "", f"error: {entry.error}"]
    shape = _shape_in_words(entry)
    shape = shape if len(shape) < 60 else f"{shape[:56]}..."  # A compound type can fill a screen.
    sizes = format_size(entry.size_bytes or 0), entry.chunks or "-"
    return [entry.key, shape, *sizes, ", ".join(entry.codecs) or "-", _native_in_words(entry)]


def _facts(entry: Entry) -> list[tuple[str, Any]]:
    if entry.error:
        return [("error", entry.error)]
    facts = [("format", entry.format + (f", {entry.files:,} files" if entry.files > 1 else ""))]
    if entry.size_bytes is None:
        facts += [("samples", f"{entry.shape[0]:,}, {entry.dtype}")]
    else:
        chunks = "stored in one piece"
        if entry.chunks and entry.chunk_bytes:
            chunks = f"{entry.chunks}, {format_size(entry.chunk_bytes)} each"
        elif "CSR" in entry.format:
            chunks = "sparse: the size above is that of its dense rows"
        facts += [
            ("shape", f"{_shape_in_words(entry)}, {format_size(entry.size_bytes)}"),
            ("chunks", chunks),
            ("codecs", ", ".join(entry.codecs) or "none"),
        ]
    facts += [("native", _native_in_words(entry))]
    return [*facts, ("shuffled", _cost_in_words(entry.shuffle))] if entry.code else facts


def _cost_in_words(shuffle: Shuffle | None) -> str:
    if shuffle is None:
        return "a batch costs only its own bytes"
    cache = f"a cache of {format_size(shuffle.cache_bytes)}"
    if not shuffle.decoded_bytes:
        return f"it all fits in {cache}, so each chunk is decoded once"
    advice = ": use ChunkShuffleSampler" if shuffle.needs_sampler else ""
    return (
        f"with {cache}, a batch of {shuffle.batch_size} decodes "
        f"{format_size(shuffle.decoded_bytes)}, {shuffle.amplification:,g}x what it delivers"
        + advice
    )
