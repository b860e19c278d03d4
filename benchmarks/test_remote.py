"""A shuffled epoch over a server that takes 20 ms to answer. It shares the cores with the loader."""

import asyncio
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import WORKERS, drain, generated, measure

import fastloader

sys.path.append(str(Path(__file__).parents[1] / "tests" / "remote"))
from loopback_server import Server

fsspec = pytest.importorskip("fsspec")
aiohttp = pytest.importorskip("aiohttp")

FIRST = "HTTP with 20 ms of latency, 48 KB samples, batch 32: first epoch"
SECOND = "HTTP with 20 ms of latency, 48 KB samples, batch 32: second epoch"
ROWS, ROW_SHAPE, BATCH = 16384, (128, 128, 3), 32
ROW_BYTES, HEADER_BYTES = int(np.prod(ROW_SHAPE)), 128
ORDER = np.random.default_rng(0).permutation(ROWS).tolist()


@pytest.fixture(scope="module")
def path():
    def write(path):
        np.save(path, np.random.default_rng(0).integers(0, 256, (ROWS, *ROW_SHAPE), np.uint8))

    return generated("images.npy", write)


@pytest.fixture(scope="module")
def url(path):
    server = Server(path.parent)
    server.behave(latency_s=0.02)
    yield f"{server.url}/{path.name}"
    server.close()


def loader_of(source, order, cache=None):
    dataset = fastloader.ArrayDataset(fastloader.open(source, cache=cache))
    return fastloader.DataLoader(dataset, BATCH, sampler=order, num_workers=WORKERS)


def test_first_epoch_fastloader(benchmark, url):
    with loader_of(url, ORDER[:2048]) as loader:
        measure(benchmark, FIRST, "fastloader", lambda: drain(loader), samples=2048, rounds=3)


class FsspecRows(torch.utils.data.Dataset):
    """One request a sample."""

    def __init__(self, url):
        self.url = url

    def __len__(self):
        return ROWS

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


@pytest.mark.parametrize(
    ("kind", "name", "samples"),
    [(FsspecRows, "a request at a time", 128), (FsspecBatches, "a batch's requests at once", 2048)],
    ids=["rows", "batches"],
)
def test_first_epoch_torch(benchmark, url, kind, name, samples):
    loader = torch.utils.data.DataLoader(
        kind(url), BATCH, sampler=ORDER[:samples], num_workers=WORKERS, persistent_workers=True
    )
    name = f"torch, {WORKERS} workers, fsspec, {name}"
    measure(benchmark, FIRST, name, lambda: drain(loader), samples=samples, rounds=3)


def test_first_epoch_limit(benchmark, url):
    async def fetch_all():
        async def fetch(index):
            start = HEADER_BYTES + index * ROW_BYTES
            span = {"Range": f"bytes={start}-{start + ROW_BYTES - 1}"}
            async with session.get(url, headers=span) as response:
                await response.read()

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=128)) as session:
            await asyncio.gather(*map(fetch, ORDER[:2048]))

    name = "limit: aiohttp alone, 128 requests in flight"
    measure(benchmark, FIRST, name, lambda: asyncio.run(fetch_all()), samples=2048, rounds=3)


def test_second_epoch_fastloader(benchmark, url, tmp_path):
    cache = fastloader.Cache(directory=tmp_path, disk="2GiB")
    with loader_of(url, ORDER, cache) as loader:
        measure(benchmark, SECOND, "fastloader, staged", lambda: drain(loader), samples=ROWS)


def test_second_epoch_limit(benchmark, path):
    with loader_of(path, ORDER) as loader:
        name = "limit: fastloader on the local file"
        measure(benchmark, SECOND, name, lambda: drain(loader), samples=ROWS)
