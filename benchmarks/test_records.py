"""Random windows of pickled episodes in MDS, large records in ArrayRecord, and tar shards."""

import itertools
import json
import os
import time
from functools import partial

import numpy as np
import peers
import pytest
import torch
from harness import AS_RUN, WORKERS, drain, generated, in_threads, warm
from record_writers import streaming_formats, write_array_record, write_mds
from torch.utils.data import Subset

import fastloader

EPISODES = "Windows of 16 from 1,000 MDS streams of pickled 200-step episodes, scaled to float"
STREAMS, EPISODE_SHAPE, WINDOW, EPISODE_BATCH = 1000, (200, 64, 64, 3), 16, 32
EPISODE_ORDER = np.random.default_rng(0).permutation(STREAMS).tolist()
SCALE = np.float32(1 / 255)

BIG_RECORDS = "Uncompressed ArrayRecord, 20 MB records, batch 5"
RECORDS, RECORD_SHAPE, RECORD_BATCH = 100, (100, 500, 99), 5
RECORD_ORDER = np.random.default_rng(0).permutation(RECORDS).tolist()

TAR = (
    "WebDataset tar shards, undecoded 100 KB samples, batch 64; different orders: "
    "a full shuffle against webdataset's file order"
)
TAR_SAMPLES, TAR_BATCH = 10_000, 64

PEERS = [name for name in peers.PEERS if "Stateful" not in name]


# Episodes


def first_episode():
    """Episode n is this one plus n."""
    return np.random.default_rng(0).integers(0, 256, EPISODE_SHAPE, np.uint8)


@pytest.fixture
def streams():
    def write(folder):
        pixels = first_episode()
        for number in range(STREAMS):
            samples = [{"frames": pixels + np.uint8(number % 256)}]
            write_mds(folder / str(number), {"frames": "pkl"}, samples, exist_ok=True)

    root = generated("episode-streams", write)
    warm(root.glob("*/*"))
    return [root / str(number) for number in range(STREAMS)]


def check_windows(batch):
    pixels = first_episode()
    for number, window in zip(EPISODE_ORDER[:EPISODE_BATCH], np.asarray(batch), strict=True):
        frames = (pixels + np.uint8(number % 256)) * SCALE
        (start,) = np.flatnonzero((frames[:, 0] == window[0, 0]).all(axis=(1, 2)))
        np.testing.assert_array_equal(window, frames[start : start + WINDOW], strict=True)


class StreamingEpisodes:
    """streaming's own shard reader, without the bookkeeping of its StreamingDataset."""

    def __init__(self, folders):
        self.shards = [
            streaming_formats().reader_from_json(str(folder), None, entry)
            for folder in folders
            for entry in json.loads((folder / "index.json").read_text())["shards"]
        ]

    def __getitem__(self, index):
        frames = self.shards[index].get_item(0)["frames"]
        start = np.random.randint(len(frames) - WINDOW + 1)
        return frames[start : start + WINDOW] * SCALE


def tail_of_waits(loader, epochs):
    """The waits at the start of an epoch are included.

    Workers that keep in step finish their batches together, so a consumer that does nothing
    waits for every other batch only. The second figure is free of that.
    """
    arrivals = [time.perf_counter()]
    arrivals += [time.perf_counter() for _ in range(epochs) for _ in loader]
    one, one_tail = np.percentile(np.diff(arrivals), [50, 99])
    turn, turn_tail = np.percentile(np.diff(arrivals[::WORKERS]), [50, 99])
    return (
        f"99th percentile: {1e3 * one_tail:.1f} ms for a batch, {one_tail / one:.1f}x the median; "
        f"{turn_tail / turn:.1f}x for a batch from each worker"
    )


def episodes_ours(streams, clock, _):
    scale = fastloader.Convert(dtype="float32", scale=1 / 255)
    dataset = fastloader.RecordDataset(streams, random_window=WINDOW, transform=scale)
    with fastloader.DataLoader(
        dataset, EPISODE_BATCH, sampler=EPISODE_ORDER, num_workers=WORKERS
    ) as loader:
        check_windows(next(iter(loader))["frames"])
        clock.measure(partial(drain, loader), samples=STREAMS, warmup=2)
        clock.note(tail_of_waits(loader, 30))


def episodes_peer(streams, clock, peer):
    dataset = Subset(StreamingEpisodes(streams), EPISODE_ORDER)
    with peers.loader_of(peer, dataset, EPISODE_BATCH) as loader:
        check_windows(next(iter(loader)))
        clock.measure(lambda: drain(loader), samples=STREAMS)


def episodes_limit(streams, clock, _):
    paths = [str(folder / "shard.00000.mds") for folder in streams]
    window_bytes = WINDOW * int(np.prod(EPISODE_SHAPE[1:]))
    stored = np.zeros((WORKERS, window_bytes), np.uint8)
    scaled = np.zeros((WORKERS, EPISODE_BATCH, window_bytes), np.float32)
    luck = np.random.default_rng(0)

    def work(indices):
        source, batch = stored[indices.start], scaled[indices.start]
        starts = luck.integers(EPISODE_SHAPE[0] - WINDOW, size=len(indices)).tolist()
        for index, start, row in zip(indices, starts, itertools.cycle(batch)):
            file = os.open(paths[index], os.O_RDONLY)
            os.preadv(file, [source], start * window_bytes // WINDOW)
            os.close(file)
            np.multiply(source, SCALE, out=row)

    clock.measure(lambda: in_threads(work, STREAMS), samples=STREAMS)


def test_episodes(compare, streams):
    compare(
        EPISODES,
        (partial(episodes_ours, streams), "fastloader"),
        (partial(episodes_peer, streams), PEERS),
        (partial(episodes_limit, streams), "limit: read only the window, scale with NumPy"),
    )


# Large records


@pytest.fixture
def big_records():
    def write(path):
        rng = np.random.default_rng(0)
        write_array_record(path, (rng.random(RECORD_SHAPE, np.float32) for _ in range(RECORDS)))

    path = generated("big.array_record", write)
    warm([path])
    return path


class LibraryRecords:
    """Through the data source that Grain uses."""

    def __init__(self, path):
        sources = pytest.importorskip("array_record.python.array_record_data_source")
        self.source = sources.ArrayRecordDataSource(str(path))

    def __getitem__(self, index):
        return np.frombuffer(self.source[index], np.float32).reshape(RECORD_SHAPE)


def check_records(batch, path):
    records = LibraryRecords(path)
    assert np.array_equal(batch, [records[index] for index in RECORD_ORDER[:RECORD_BATCH]])


def records_ours(big_records, clock, _):
    dataset = fastloader.RecordDataset(big_records, dtype="float32", shape=RECORD_SHAPE)
    with fastloader.DataLoader(
        dataset, RECORD_BATCH, sampler=RECORD_ORDER, num_workers=WORKERS
    ) as loader:
        check_records(next(iter(loader)).numpy(), big_records)
        clock.measure(partial(drain, loader), samples=RECORDS, warmup=2)


def records_peer(big_records, clock, peer):
    dataset = Subset(LibraryRecords(big_records), RECORD_ORDER[:40])
    with peers.loader_of(peer, dataset, RECORD_BATCH) as loader:
        batches = iter(loader)
        check_records(np.asarray(next(batches)), big_records)
        drain(batches)
        clock.measure(partial(drain, loader), samples=len(dataset), warmup=0)


def records_limit(big_records, clock, _):
    batches = np.ones((WORKERS, RECORD_BATCH, *RECORD_SHAPE), np.float32)

    def work(indices):
        with open(big_records, "rb", 0) as file:
            for index, row in zip(indices, itertools.cycle(batches[indices.start])):
                os.preadv(file.fileno(), [row], index * row.nbytes)

    clock.measure(lambda: in_threads(work, RECORDS), samples=RECORDS)


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_big_records(compare, big_records):
    compare(
        BIG_RECORDS,
        (partial(records_ours, big_records), "fastloader"),
        (partial(records_peer, big_records), PEERS),
        (partial(records_limit, big_records), "limit: read into a reused batch, with no checksum"),
        rounds=3,
    )


# Tar shards


@pytest.fixture
def tar_shards():
    webdataset = pytest.importorskip("webdataset")

    def write(folder):
        folder.mkdir(exist_ok=True)
        rng = np.random.default_rng(0)
        with webdataset.ShardWriter(f"{folder}/%03d.tar", maxcount=1000, verbose=0) as writer:
            for number in range(TAR_SAMPLES):
                data = rng.bytes(int(rng.integers(80_000, 120_000)))
                writer.write({"__key__": f"{number:05d}", "jpg": data, "cls": number % 1000})

    paths = sorted(generated("tar-shards", write).glob("*.tar"))
    warm(paths)
    return [str(path) for path in paths]


def check_tar_epoch(loader):
    found = {k: c for batch in loader for k, c in zip(batch["__key__"], batch["cls"], strict=True)}
    assert found == {f"{n:05d}": b"%d" % (n % 1000) for n in range(TAR_SAMPLES)}


def tar_ours(shards, clock, _):
    started = time.perf_counter()
    dataset = fastloader.RecordDataset(shards)
    clock.note(f"a true shuffle; indexing took {time.perf_counter() - started:.2f} s, once")
    with fastloader.DataLoader(dataset, TAR_BATCH, shuffle=True, num_workers=WORKERS) as loader:
        check_tar_epoch(loader)
        clock.measure(partial(drain, loader), samples=TAR_SAMPLES)


def tar_webdataset(shards, clock, name):
    import webdataset

    samples = webdataset.WebDataset(shards, shardshuffle=False)
    workers = 0 if "no workers" in name else WORKERS
    loader = torch.utils.data.DataLoader(
        samples, TAR_BATCH, num_workers=workers, persistent_workers="persistent" in name
    )
    check_tar_epoch(loader)
    clock.note("in order")
    clock.measure(partial(drain, loader), samples=TAR_SAMPLES, warmup=0)


def tar_limit(shards, clock, _):
    size = 100_000

    def work(numbers):
        for number in numbers:
            with open(shards[number], "rb", 0) as file:
                for offset in range(0, 1000 * size, size):
                    os.pread(file.fileno(), size, offset)

    clock.measure(lambda: in_threads(work, len(shards)), samples=TAR_SAMPLES)


def test_tar(compare, tar_shards):
    theirs = [f"{AS_RUN}, over webdataset", "webdataset, persistent", "webdataset, no workers"]
    compare(
        TAR,
        (partial(tar_ours, tar_shards), "fastloader"),
        (partial(tar_webdataset, tar_shards), theirs),
        (partial(tar_limit, tar_shards), "limit: read each sample into bytes that are dropped"),
    )
