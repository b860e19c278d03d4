"""Shuffled epochs over a server that takes 20 ms to answer, and shares the loader's cores."""

import asyncio
from functools import partial

import numpy as np
import peers
import pytest
from harness import AS_RUN, WORKERS, drain, generated
from loopback_server import Server
from torch.utils.data import Subset

import fastloader

fsspec = pytest.importorskip("fsspec")
aiohttp = pytest.importorskip("aiohttp")

FIRST = "HTTP with 20 ms of latency, 48 KB samples, batch 32: first epoch"
SECOND = "HTTP with 20 ms of latency, 48 KB samples, batch 32: second epoch"
ROWS, ROW_SHAPE, BATCH = 8192, (128, 128, 3), 32
ROW_BYTES, HEADER_BYTES = int(np.prod(ROW_SHAPE)), 128
ORDER = np.random.default_rng(0).permutation(ROWS).tolist()
SOME = ORDER[: 48 * BATCH]
MORE_WORKERS = 6  # They wait for the network, so there may be more of them than cores.
BATCHED = {
    f"{peer.partition(',')[0]}, {workers} workers, a batch's requests at once": (peer, workers)
    for peer, workers in [
        (peers.PERSISTENT, WORKERS),
        *((peer, MORE_WORKERS) for peer in [peers.PERSISTENT, *peers.ON_THREADS]),
    ]
}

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


def measure_epochs(clock, loader, path):
    """The pass that checks the data is the warm-up."""
    rows, samples = np.load(path, mmap_mode="r"), 0
    for batch in loader:
        indices = ORDER[samples : samples + BATCH]
        assert np.array_equal(batch[0] if isinstance(batch, list) else batch, rows[indices])
        samples += len(indices)
    clock.measure(partial(drain, loader), samples=samples, warmup=0)


def loader_of(source, order, workers=WORKERS, cache=None):
    dataset = fastloader.ArrayDataset(fastloader.open(source, cache=cache))
    return fastloader.DataLoader(dataset, BATCH, sampler=order, num_workers=workers)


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


def bare_requests(url, clock, _):
    async def fetch_all():
        async def fetch_share(share):
            for index in share:
                start = HEADER_BYTES + index * ROW_BYTES
                span = {"Range": f"bytes={start}-{start + ROW_BYTES - 1}"}
                async with session.get(url, headers=span) as response:
                    await response.read()

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            await asyncio.gather(*(fetch_share(SOME[first::128]) for first in range(128)))

    clock.measure(lambda: asyncio.run(fetch_all()), samples=len(SOME))


def test_first_epoch(compare, url, path):
    def ours(clock, contender):
        with loader_of(url, SOME, int(contender.split()[1])) as loader:
            measure_epochs(clock, loader, path)

    def one_at_a_time(clock, contender):
        with peers.loader_of(
            contender, Subset(FsspecRows(url), ORDER[: 2 * BATCH]), BATCH
        ) as loader:
            measure_epochs(clock, loader, path)

    def batched(clock, contender):
        peer, workers = BATCHED[contender]
        dataset = Subset(FsspecBatches(url), SOME)
        with peers.loader_of(peer, dataset, BATCH, workers=workers) as loader:
            measure_epochs(clock, loader, path)

    compare(
        FIRST,
        (ours, [f"fastloader, {workers} workers" for workers in (WORKERS, MORE_WORKERS)]),
        (one_at_a_time, f"{AS_RUN}, a request at a time"),
        (batched, BATCHED),
        (partial(bare_requests, url), "limit: aiohttp alone, 128 requests in flight"),
    )


def test_second_epoch(compare, url, path, tmp_path):
    def ours(clock, contender):
        cache = fastloader.Cache(directory=tmp_path, disk="1GiB") if "staged" in contender else None
        with loader_of(url if cache else path, ORDER, cache=cache) as loader:
            measure_epochs(clock, loader, path)

    def local(clock, contender):
        """torch has no staging, so this is what copying the file by hand gives."""
        with peers.loader_of(
            contender, Subset(np.load(path, mmap_mode="c"), ORDER), BATCH
        ) as loader:
            measure_epochs(clock, loader, path)

    names = [f"{name}, on a local copy" for name in peers.PEERS if name.startswith("torch,")]
    ours_names = ["fastloader, staged", "limit: fastloader on the local file"]
    compare(SECOND, (ours, ours_names), (local, names), rounds=9)
