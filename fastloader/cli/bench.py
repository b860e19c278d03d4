"""Times the user's data under torch's loader and this one, for `fastloader bench`."""

import argparse
import dataclasses
import functools
import hashlib
import importlib.util
import itertools
import multiprocessing
import os
import random
import statistics
import warnings
from collections.abc import Callable, Iterator, Mapping
from time import perf_counter
from typing import Any

import numpy as np
import torch
import torch.utils.data

from fastloader.cli.arguments import at_least, files_and_key
from fastloader.cli.bench_sources import Data, Source, find_source
from fastloader.cli.output import Progress, print_json, table
from fastloader.loader import DataLoader
from fastloader.system import resources

_NEED_WORKERS = ("multiprocessing_context", "prefetch_factor", "persistent_workers", "timeout")
_EQUAL, _DIFFERENT, _RANDOM = "equal", "DIFFERENT", "not repeatable"
MakeLoader = Callable[[], Any]


@dataclasses.dataclass
class Timing:
    batches_per_s: float  # Over all passes, with every start and end.
    first_batch_s: float  # The median wait for a pass's first batch.


@dataclasses.dataclass
class Row:
    workers: int
    batches_per_pass: int
    batches: str
    torch: Timing
    fastloader: Timing
    speedup: float
    lane: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [options] (FILE... [KEY] | MODULE:FUNCTION)"
    add = parser.add_argument
    add(
        "words",
        metavar="FILE [KEY]",
        nargs="+",
        help="paths, a URL or a glob, and which array; or MODULE:FUNCTION, which returns a dataset "
        "or a DataLoader",
    )
    add(
        "--workers",
        "--num-workers",
        type=lambda text: [*map(at_least(0), text.split(","))],
        metavar="N,N",
        help="default: 0, 2 and the number of CPUs",
    )
    add("--batch-size", type=at_least(1), default=32, metavar="N", help="default: 32")
    add("--no-shuffle", action="store_true", help="read in order")
    add("--passes", type=at_least(1), default=3, metavar="N", help="default: 3")
    add("--batches", type=at_least(1), default=200, metavar="N", help="the most a pass (200)")
    add("--seconds", type=at_least(1), default=2, metavar="N", help="cut slow passes here (2)")
    add("--start-method", choices=multiprocessing.get_all_start_methods())
    add("--plot", metavar="IMAGE", help="also draw the result, as .png, .svg or .pdf")


def run(args: argparse.Namespace) -> int:
    if args.plot:
        _check_can_plot(args.plot)
    warnings.filterwarnings("ignore", "This DataLoader will create")
    args.target, key = files_and_key(args.words)
    source = find_source(args.target, key)
    counts = args.workers or sorted({0, 2, resources.cpus_per_rank()})
    with Progress(3 * len(counts)) as progress:
        rows = [_compare(source, workers, args, progress) for workers in counts]
    if args.json:
        found = {"source": args.target, "compared": source.description, "passes": args.passes}
        print_json({**found, "rows": [*map(dataclasses.asdict, rows)]})
    else:
        print(f"{args.target}: {source.description}\n\n{_table(rows)}")
        if any(row.batches == _RANDOM for row in rows):
            print("\nNot checked: with one seed, torch's own batches differ from run to run.")
    if args.plot:
        _plot(rows, str(args.target), args.plot)
    if differing := [row.workers for row in rows if row.batches == _DIFFERENT]:
        raise RuntimeError(f"The batches differ from torch's with num_workers={differing[0]}.")
    return 0


def _loader(kind: Any, make: Callable[[], Data], workers: int, args: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    np.random.seed(0)
    random.seed(0)
    data = make()
    is_map = not isinstance(data.dataset, torch.utils.data.IterableDataset)
    if is_map and not data.options and len(data.dataset) == 0:
        raise ValueError(f"{args.target!r} holds no samples.")
    shuffle = is_map and not args.no_shuffle
    options = dict(data.options or {"batch_size": args.batch_size, "shuffle": shuffle})
    if args.start_method:
        options["multiprocessing_context"] = args.start_method
    if not workers:
        options = {name: value for name, value in options.items() if name not in _NEED_WORKERS}
    return kind(data.dataset, num_workers=workers, **options)


def _compare(source: Source, workers: int, args: argparse.Namespace, progress: Progress) -> Row:
    make = functools.partial(_loader, workers=workers, args=args)
    theirs = functools.partial(make, torch.utils.data.DataLoader, source.for_torch)
    ours = functools.partial(make, DataLoader, source.for_fastloader)
    # The check reads all that the timings will, so both find the same in the page cache.
    progress.step(f"{workers} workers: checking the batches")
    count = _affordable_batches(theirs, args.batches, args.seconds)
    expected = _digests(theirs, args.passes, count)
    verdict = _EQUAL
    if _digests(ours, args.passes, count) != expected:
        verdict = _DIFFERENT if _digests(theirs, args.passes, count) == expected else _RANDOM

    progress.step(f"{workers} workers: timing torch")
    stock = _time(theirs(), args.passes, count)
    progress.step(f"{workers} workers: timing fastloader")
    with ours() as loader:
        fast = _time(loader, args.passes, count)
    speedup = fast.batches_per_s / stock.batches_per_s
    return Row(workers, count, verdict, stock, fast, speedup, loader.stats().lane)


def _affordable_batches(make: MakeLoader, most: int, limit_s: float) -> int:
    count, deadline = 0, None
    for count, _ in enumerate(itertools.islice(make(), most), 1):  # noqa: B007
        deadline = deadline or perf_counter() + limit_s
        if perf_counter() > deadline:
            break
    if not count:
        raise ValueError("The loader gives no batch.")
    return count


def _digests(make: MakeLoader, passes: int, count: int) -> list[bytes]:
    loader, digests = make(), []
    for _ in range(passes):
        for batch in itertools.islice(loader, count):
            digest = hashlib.blake2b()
            for piece in _contents(batch, set()):
                digest.update(piece)
            digests.append(digest.digest())
    return digests


def _contents(value: Any, above: set[int]) -> Iterator[bytes]:
    """Yields bytes that are equal for batches of equal structure, types and values."""
    yield type(value).__name__.encode()
    members: Any = ()
    if isinstance(value, torch.Tensor) and not value.is_nested:
        flat = value.detach().to_dense().resolve_conj().reshape(-1).cpu()
        yield f"{value.dtype}{tuple(value.shape)}".encode()
        yield flat.contiguous().view(torch.uint8).numpy().tobytes() if len(flat) else b""
    elif isinstance(value, torch.Tensor):
        members = value.unbind()
    elif isinstance(value, Mapping):
        members = [member for pair in value.items() for member in pair]
    elif isinstance(value, list | tuple):
        members = value
    elif hasattr(value, "__array_interface__"):
        array = np.asarray(value)
        members = array.flat if array.dtype.hasobject else ()
        yield f"{array.dtype}{array.shape}".encode() + (b"" if members else array.tobytes())
    elif hasattr(value, "__dict__") and not callable(value):
        members = [] if id(value) in above else [vars(value)]
    elif type(value).__repr__ is not object.__repr__:
        yield repr(value).encode()
    for member in members:
        yield from _contents(member, above | {id(value)})


def _time(loader: Any, passes: int, count: int) -> Timing:
    started, batches, first_waits_s = perf_counter(), 0, []
    for _ in range(passes):
        began = perf_counter()
        for position, _ in enumerate(itertools.islice(loader, count)):
            batches += 1
            if position == 0:
                first_waits_s.append(perf_counter() - began)
    return Timing(batches / (perf_counter() - started), statistics.median(first_waits_s))


def _table(rows: list[Row]) -> str:
    header = ["workers", "torch", "fastloader", "speed-up", "torch", "fastloader"]
    units = ["", "batches/s", "batches/s", "", "first batch", "first batch", "", ""]
    cells = [
        [
            row.workers,
            *(f"{each.batches_per_s:,.1f}" for each in (row.torch, row.fastloader)),
            f"{row.speedup:.2f}x",
            *(f"{each.first_batch_s * 1e3:,.1f} ms" for each in (row.torch, row.fastloader)),
            row.lane,
            row.batches,
        ]
        for row in rows
    ]
    return table([*header, "lane", "batches"], [units, *cells], text_columns=0)


def _check_can_plot(path: str) -> None:
    if importlib.util.find_spec("matplotlib") is None:
        raise RuntimeError("--plot needs matplotlib. Run `pip install matplotlib`.")
    if not path.lower().endswith((".png", ".svg", ".pdf")):
        raise ValueError(f"--plot needs a name that ends in .png, .svg or .pdf, not {path!r}.")
    os.stat(os.path.dirname(path) or ".")


def _plot(rows: list[Row], title: str, path: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes, places = figure.subplots(), np.arange(len(rows))
    for name, shift, color in (("torch", -0.2, "#999999"), ("fastloader", 0.2, "#1f77b4")):
        rates = [getattr(row, name).batches_per_s for row in rows]
        axes.bar_label(axes.bar(places + shift, rates, 0.4, label=name, color=color), fmt="%.4g")
    axes.set_xticks(places, [str(row.workers) for row in rows])
    axes.set(xlabel="num_workers", ylabel="batches a second", title=title)
    axes.legend()
    figure.savefig(path)
