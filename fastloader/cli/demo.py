"""Compares torch's loader with this one on an ordinary h5py dataset."""

import argparse
import hashlib
import itertools
import tempfile
import warnings
import zlib
from dataclasses import asdict, dataclass
from pathlib import Path
from time import perf_counter
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import Dataset

import fastloader
from fastloader.cli.arguments import at_least
from fastloader.cli.output import Progress, print_json, table

_BATCH_SIZE, _SIDE = 128, 64


class Sprites(Dataset[tuple[np.ndarray, int]]):
    """Opens its file on each worker's first sample, as torch's loader needs."""

    def __init__(self, path: Path, length: int) -> None:
        self.path, self.length = path, length
        self.images: Any = None

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> tuple[np.ndarray, int]:
        if self.images is None:
            self.images = h5py.File(self.path, "r")["images"]
        return self.images[index], index


@dataclass
class _Times:
    first_batch_s: float
    next_first_batch_s: float
    samples_per_s: float
    teardown_s: float


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--samples", type=at_least(1), default=30_000, help="default: 30000")
    parser.add_argument(
        "--workers", "--num-workers", type=at_least(1), default=2, help="default: 2"
    )
    parser.add_argument(
        "--start-method",
        choices=["spawn", "fork", "forkserver"],
        default="spawn",
        help="default: spawn, as on macOS",
    )


def run(args: argparse.Namespace) -> int:
    warnings.filterwarnings("ignore", "This DataLoader will create")
    loaders = {"torch": torch.utils.data.DataLoader, "fastloader": fastloader.DataLoader}
    times, digests = {}, set()
    with tempfile.TemporaryDirectory() as folder, Progress(1 + 4 * len(loaders)) as progress:
        progress.step(f"writing {args.samples:,} sprites")
        path = Path(folder, "sprites.h5")
        write_sprites(path, args.samples)
        for name, kind in loaders.items():
            times[name], digest = _measure(name, kind, Sprites(path, args.samples), args, progress)
            digests.add(digest)
    if len(digests) != 1:
        raise RuntimeError("the two loaders gave different batches, which is a bug in fastloader")
    if args.json:
        print_json({"batches_equal": True, **{name: asdict(each) for name, each in times.items()}})
    else:
        print(
            f"{args.samples:,} gzipped sprites in HDF5, batches of {_BATCH_SIZE}, shuffled, "
            f"{args.workers} workers, {args.start_method}\n"
        )
        print(_comparison(times["torch"], times["fastloader"]))
        print("\nThe batches are equal.")
    return 0


def write_sprites(path: Path, count: int) -> None:
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        shape = (_SIDE, _SIDE, 1)
        images = file.create_dataset(
            "images", (count, *shape), np.uint8, chunks=(1, *shape), compression="gzip"
        )
        for index, (top, left, size) in enumerate(rng.integers(4, _SIDE // 2, (count, 3))):
            sprite = np.zeros(shape, np.uint8)
            sprite[top : top + size, left : left + size] = 1 + index % 255
            images.id.write_direct_chunk((index, 0, 0, 0), zlib.compress(sprite.tobytes()))


def _measure(
    name: str, kind: Any, dataset: Sprites, args: argparse.Namespace, progress: Progress
) -> tuple[_Times, bytes]:
    torch.manual_seed(0)
    options = {"num_workers": args.workers, "multiprocessing_context": args.start_method}
    loader = kind(dataset, _BATCH_SIZE, shuffle=True, **options)

    progress.step(f"{name}: the first batch")
    started = perf_counter()
    batches = [next(iter(loader))]
    first_batch_s = perf_counter() - started

    progress.step(f"{name}: the first batch again")
    started = perf_counter()
    batches.append(next(iter(loader)))
    next_first_batch_s = perf_counter() - started

    progress.step(f"{name}: an epoch to compare")
    digest = hashlib.sha256()
    for batch in itertools.chain(batches, loader):
        for leaf in batch:
            digest.update(f"{leaf.dtype}{leaf.shape}".encode() + leaf.numpy().tobytes())

    progress.step(f"{name}: an epoch to time")
    iterator = iter(loader)
    next(iterator)  # So that the rate leaves out starting and stopping.
    started = perf_counter()
    count = sum(len(labels) for _, labels in itertools.islice(iterator, len(loader) - 1))
    samples_per_s = count / (perf_counter() - started)

    started = perf_counter()
    del iterator
    if kind is fastloader.DataLoader:
        loader.close()
    teardown_s = perf_counter() - started
    return _Times(first_batch_s, next_first_batch_s, samples_per_s, teardown_s), digest.digest()


def _comparison(stock: _Times, ours: _Times) -> str:
    def in_ms(label: str, theirs_s: float, ours_s: float) -> list[str]:
        return [label, f"{theirs_s * 1e3:,.0f} ms", f"{ours_s * 1e3:,.0f} ms", _x(theirs_s, ours_s)]

    rates = stock.samples_per_s, ours.samples_per_s
    rows = [
        in_ms("first next(iter(loader))", stock.first_batch_s, ours.first_batch_s),
        in_ms("each later one", stock.next_first_batch_s, ours.next_first_batch_s),
        ["samples a second", *(f"{rate:,.0f}" for rate in rates), _x(*reversed(rates))],
        in_ms("teardown", stock.teardown_s, ours.teardown_s),
    ]
    return table(["", "torch", "fastloader", "gain"], rows)


def _x(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:,.1f}x" if denominator else "-"
