"""Shuffled epochs over a server that takes 20 ms to answer, and shares the loader's cores."""

import asyncio
import sys
from functools import partial
from pathlib import Path

import numpy as np
import peers
import pytest
from harness import WORKERS, drain, generated, measure
from torch.utils.data import Subset, default_collate

import fastloader

sys.path.append(str(Path(__file__).parents[1] / "tests" / "remote"))
from loopback_server import Server

fsspec = pytest.importorskip("fsspec")
aiohttp = pytest.importorskip("aiohttp")

FIRST = "HTTP with 20 ms of latency, 48 KB samples, batch 32: first epoch"
SECOND = "HTTP with 20 ms of latency, 48 KB samples, batch 32: second epoch"
ROWS, ROW_SHAPE, BATCH = 8192, (128, 128, 3), 32
ROW_BYTES, HEADER_BYTES = int(np.prod(ROW_SHAPE)), 128
ORDER = np.random.default_rng(0).permutation(ROWS).tolist()
SOME = ORDER[: 48 * BATCH]
MORE_WORKERS = 6  # They wait for the network, so there may be more of them than cores.

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


@pytest.fixture(scope="module")
def path():
    def write(path):
        np.save(path, np.random.default_rng(0).integers(0, 256, (ROWS, *ROW_SHAPE), np.uint8))

    return generated("remote-images.npy", write)


@pytest.fixture(scope="module")
def url(path):
    server = Server(path.parent)
    server.behave(latency_s=0.02)
    yield f"{server.url}/{path.name}"
    server.close()


def measure_epochs(benchmark, workload, contender, loader, path, rounds=3):
    """The pass that checks the data is the warm-up."""
    rows, samples = np.load(path, mmap_mode="r"), 0
    for batch in loader:
        indices = ORDER[samples : samples + BATCH]
        assert np.array_equal(batch[0] if isinstance(batch, list) else batch, rows[indices])
        samples += len(indices)
    epoch = partial(drain, loader)
    measure(benchmark, workload, contender, epoch, samples=samples, rounds=rounds, warmup=0)


def loader_of(source, order, workers=WORKERS, cache=None):
    dataset = fastloader.ArrayDataset(fastloader.open(source, cache=cache))
    return fastloader.DataLoader(dataset, BATCH, sampler=order, num_workers=workers)


@pytest.mark.parametrize("workers", [WORKERS, MORE_WORKERS])
def test_first_epoch_fastloader(benchmark, url, path, workers):
    with loader_of(url, SOME, workers) as loader:
        measure_epochs(benchmark, FIRST, f"fastloader, {workers} workers", loader, path, rounds=5)


class FsspecRows:
    """One request a sample."""

    def __init__(self, url):
        self.url = url

    def __getitem__(self, index):
        start = HEADER_BYTES + index * ROW_BYTES
        data = fsspec.filesystem("http").cat_file(self.url, start, start + ROW_BYTES)
        return np.frombuffer(bytearray(data), np.uint8).reshape(ROW_SHAPE)


class FsspecBatches(FsspecRows):
    """What a user who knows `__getitems__` and `cat_ranges` can write."""

    def __getitems__(self, indices):
        starts = [HEADER_BYTES + index * ROW_BYTES for index in indices]
        ends = [start + ROW_BYTES for start in starts]
        parts = fsspec.filesystem("http").cat_ranges([self.url] * len(starts), starts, ends)
        return [np.frombuffer(bytearray(part), np.uint8).reshape(ROW_SHAPE) for part in parts]


def test_first_epoch_torch(benchmark, url, path):
    peer, dataset = "torch, 2 persistent workers", Subset(FsspecRows(url), ORDER[: 4 * BATCH])
    with peers.loader_of(peer, dataset, BATCH) as loader:
        measure_epochs(benchmark, FIRST, f"{peer}, a request at a time", loader, path)


@pytest.mark.parametrize(
    ("name", "peer", "workers"),
    [
        ("torch", "torch, 2 persistent workers", WORKERS),
        ("torch", "torch, 2 persistent workers", MORE_WORKERS),
        ("torchdata", "torchdata, nodes on threads", MORE_WORKERS),
        ("SPDL", "SPDL", MORE_WORKERS),
        ("Grain", "Grain, threads", MORE_WORKERS),
    ],
)
def test_first_epoch_peer(benchmark, url, path, name, peer, workers):
    dataset, collate = Subset(FsspecBatches(url), SOME), np.stack
    if name == "torch":
        collate = default_collate
    contender = f"{name}, {workers} workers, a batch's requests at once"
    with peers.loader_of(peer, dataset, BATCH, collate, workers) as loader:
        measure_epochs(benchmark, FIRST, contender, loader, path)


def test_first_epoch_limit(benchmark, url):
    async def fetch_all():
        async def fetch_share(share):
            for index in share:
                start = HEADER_BYTES + index * ROW_BYTES
                span = {"Range": f"bytes={start}-{start + ROW_BYTES - 1}"}
                async with session.get(url, headers=span) as response:
                    await response.read()

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(fetch_share(SOME[first::128]) for first in range(128)))

    name = "limit: aiohttp alone, 128 requests in flight"
    measure(benchmark, FIRST, name, lambda: asyncio.run(fetch_all()), samples=len(SOME))


def test_second_epoch_fastloader(benchmark, url, path, tmp_path):
    cache = fastloader.Cache(directory=tmp_path, disk="1GiB")
    with loader_of(url, ORDER, cache=cache) as loader:
        measure_epochs(benchmark, SECOND, "fastloader, staged", loader, path, rounds=15)


def test_second_epoch_local_torch(benchmark, path):
    """torch has no staging, so this is what copying the file by hand gives."""
    peer, dataset = "torch, 0 workers", Subset(np.load(path, mmap_mode="c"), ORDER)
    with peers.loader_of(peer, dataset, BATCH) as loader:
        measure_epochs(benchmark, SECOND, f"{peer}, on a local copy", loader, path, rounds=5)


def test_second_epoch_limit(benchmark, path):
    with loader_of(path, ORDER) as loader:
        name = "limit: fastloader on the local file"
        measure_epochs(benchmark, SECOND, name, loader, path, rounds=15)
