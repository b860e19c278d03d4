"""Random windows of pickled episodes in MDS, and large records in ArrayRecord."""

import itertools
import json
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import WORKERS, drain, generated, measure

import fastloader

sys.path.append(str(Path(__file__).parents[1] / "tests" / "records"))
from record_writers import streaming_formats, write_array_record, write_mds

EPISODES = "Windows of 16 from 1,000 MDS streams of pickled 200-step episodes, scaled to float"
STREAMS, EPISODE_SHAPE, WINDOW, EPISODE_BATCH = 1000, (200, 64, 64, 3), 16, 32

BIG_RECORDS = "Uncompressed ArrayRecord, 20 MB records, batch 5"
RECORDS, RECORD_SHAPE, RECORD_BATCH = 100, (100, 500, 99), 5


@pytest.fixture(scope="module")
def streams():
    def write(folder):
        pixels = np.random.default_rng(0).integers(0, 256, EPISODE_SHAPE, np.uint8)
        for number in range(STREAMS):
            samples = [{"frames": pixels + np.uint8(number % 256)}]
            write_mds(folder / str(number), {"frames": "pkl"}, samples, exist_ok=True)

    root = generated("episode-streams", write)
    return [root / str(number) for number in range(STREAMS)]


@pytest.fixture(scope="module")
def big_records():
    def write(path):
        rng = np.random.default_rng(0)
        write_array_record(path, (rng.random(RECORD_SHAPE, np.float32) for _ in range(RECORDS)))

    return generated("big.array_record", write)


class StreamingEpisodes(torch.utils.data.Dataset):
    """streaming's own shard reader, without the bookkeeping of its StreamingDataset."""

    def __init__(self, folders):
        self.shards = [
            streaming_formats().reader_from_json(str(folder), None, entry)
            for folder in folders
            for entry in json.loads((folder / "index.json").read_text())["shards"]
        ]

    def __len__(self):
        return len(self.shards)

    def __getitem__(self, index):
        frames = self.shards[index].get_item(0)["frames"]
        start = np.random.randint(len(frames) - WINDOW + 1)
        return {"frames": frames[start : start + WINDOW] * np.float32(1 / 255)}


def shuffled_batches(count, batch_size):
    order = np.random.default_rng(0).permutation(count).tolist()
    return [order[first : first + batch_size] for first in range(0, count, batch_size)]


def spdl_epoch(load_batch, batches):
    builder = pytest.importorskip("spdl.pipeline").PipelineBuilder()
    builder = builder.add_source(batches).pipe(load_batch, concurrency=WORKERS).add_sink(WORKERS)
    pipeline = builder.build(num_threads=WORKERS)
    with pipeline.auto_stop():
        drain(pipeline)


def in_threads(work, count):
    """`work(indices)` for an equal share of range(count) on each thread."""
    with ThreadPoolExecutor(WORKERS) as threads:
        list(threads.map(work, (range(first, count, WORKERS) for first in range(WORKERS))))


def episode_loader(streams):
    scale = fastloader.Convert(dtype="float32", scale=1 / 255)
    dataset = fastloader.RecordDataset(streams, random_window=WINDOW, transform=scale)
    return fastloader.DataLoader(dataset, EPISODE_BATCH, shuffle=True, num_workers=WORKERS)


def test_episodes_fastloader(benchmark, streams):
    with episode_loader(streams) as loader:
        measure(benchmark, EPISODES, "fastloader", lambda: drain(loader), samples=STREAMS, rounds=15)
        arrivals = [time.perf_counter()]
        arrivals += [time.perf_counter() for _ in range(30) for _ in loader]
    median, tail = np.percentile(np.diff(arrivals), [50, 99])
    benchmark.extra_info.update(
        median_batch_ms=1e3 * median, p99_batch_ms=1e3 * tail, p99_over_median=tail / median
    )


@pytest.mark.parametrize("workers", [0, WORKERS])
def test_episodes_torch(benchmark, streams, workers):
    loader = torch.utils.data.DataLoader(
        StreamingEpisodes(streams),
        EPISODE_BATCH,
        shuffle=True,
        num_workers=workers,
        persistent_workers=workers > 0,
    )
    name = f"torch, {workers} workers"
    measure(benchmark, EPISODES, name, lambda: drain(loader), samples=STREAMS, rounds=3)


def test_episodes_spdl(benchmark, streams):
    dataset, batches = StreamingEpisodes(streams), shuffled_batches(STREAMS, EPISODE_BATCH)

    def epoch():
        spdl_epoch(lambda indices: np.stack([dataset[i]["frames"] for i in indices]), batches)

    measure(benchmark, EPISODES, "SPDL", epoch, samples=STREAMS, rounds=3)


def test_episodes_limit(benchmark, streams):
    paths = [folder / "shard.00000.mds" for folder in streams]
    window_bytes = WINDOW * int(np.prod(EPISODE_SHAPE[1:]))
    stored = np.zeros((WORKERS, window_bytes), np.uint8)
    scaled = np.zeros((WORKERS, EPISODE_BATCH, window_bytes), np.float32)

    def work(indices):
        source, batch = stored[indices.start], scaled[indices.start]
        for index, row in zip(indices, itertools.cycle(batch)):
            with open(paths[index], "rb", 0) as file:
                os.preadv(file.fileno(), [source], index % 180 * window_bytes // WINDOW)
            np.multiply(source, np.float32(1 / 255), out=row)

    name = "limit: read only the window, scale with NumPy"
    measure(benchmark, EPISODES, name, lambda: in_threads(work, STREAMS), samples=STREAMS)


def as_array(record):
    return np.frombuffer(record, np.float32).reshape(RECORD_SHAPE)


def test_big_records_fastloader(benchmark, big_records):
    dataset = fastloader.RecordDataset(big_records, dtype="float32", shape=RECORD_SHAPE)
    with fastloader.DataLoader(dataset, RECORD_BATCH, shuffle=True, num_workers=WORKERS) as loader:
        measure(benchmark, BIG_RECORDS, "fastloader", lambda: drain(loader), samples=RECORDS)


def test_big_records_grain(benchmark, big_records):
    grain = pytest.importorskip("grain")
    source = grain.sources.ArrayRecordDataSource(str(big_records))
    batches = grain.MapDataset.source(source).shuffle(seed=0).map(as_array).batch(RECORD_BATCH)
    dataset = batches.to_iter_dataset(grain.ReadOptions(WORKERS, prefetch_buffer_size=2 * WORKERS))
    name = f"Grain, {WORKERS} threads"
    measure(benchmark, BIG_RECORDS, name, lambda: drain(dataset), samples=RECORDS, rounds=3)


class LibraryRecords(torch.utils.data.Dataset):
    def __init__(self, path):
        sources = pytest.importorskip("array_record.python.array_record_data_source")
        self.source = sources.ArrayRecordDataSource(str(path))

    def __len__(self):
        return len(self.source)

    def __getitem__(self, index):
        return as_array(self.source[index])


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_big_records_torch(benchmark, big_records):
    loader = torch.utils.data.DataLoader(
        LibraryRecords(big_records), RECORD_BATCH, True, num_workers=WORKERS, persistent_workers=True
    )
    name = f"torch, {WORKERS} workers"
    measure(benchmark, BIG_RECORDS, name, lambda: drain(loader), samples=RECORDS, rounds=1)


def test_big_records_spdl(benchmark, big_records):
    dataset, batches = LibraryRecords(big_records), shuffled_batches(RECORDS, RECORD_BATCH)

    def epoch():
        spdl_epoch(lambda indices: np.stack([dataset[index] for index in indices]), batches)

    measure(benchmark, BIG_RECORDS, "SPDL", epoch, samples=RECORDS, rounds=2)


def test_big_records_limit(benchmark, big_records):
    batches = np.ones((WORKERS, RECORD_BATCH, *RECORD_SHAPE), np.float32)

    def work(indices):
        with open(big_records, "rb", 0) as file:
            for index, row in zip(indices, itertools.cycle(batches[indices.start])):
                os.preadv(file.fileno(), [row], index * row.nbytes)

    name = "limit: read into a reused batch, with no checksum"
    measure(benchmark, BIG_RECORDS, name, lambda: in_threads(work, RECORDS), samples=RECORDS)
