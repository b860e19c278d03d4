"""The scientific jobs of examples/, as unchanged classes and as declared datasets."""

import itertools
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
import torch
from harness import AS_RUN, WORKERS, drain, generated, in_threads
from peers import PERSISTENT
from torch.utils.data import RandomSampler

import fastloader

zarr = pytest.importorskip("zarr")
pytest.importorskip("xarray")
sys.path.insert(0, str(Path(__file__).parents[1] / "examples"))

import robotics  # noqa: E402
import segmentation  # noqa: E402
import tokens_and_tables  # noqa: E402
import weather  # noqa: E402

UNCHANGED, DECLARED = "fastloader, class unchanged", "fastloader, declared"
NO_WORKERS, LIMIT = "torch, 0 workers", "limit: copying the batches"
ROOMY_BYTES = 1 << 30


def folder_of(example, **size):
    def write(folder):
        folder.mkdir(exist_ok=True)
        example.write(folder, **size)

    return generated(example.__name__, write)


def weather_data(name):
    return folder_of(weather, months=12, steps=120) / name


def robotics_data(name):
    return folder_of(robotics, demos=100) / name


def other_data(name):
    return folder_of(tokens_and_tables, tokens=50_000_000, rows=1_000_000, cells=20_000) / name


def subjects():
    return generated("subjects.h5", partial(segmentation.write, subjects=12, extents=(128, 160)))


class ForecastsOverZarr(torch.utils.data.Dataset):
    def __init__(self, path):
        self.root = zarr.open_group(path, mode="r")
        self.arrays = [self.root[name] for name in weather.VARIABLES]

    def __len__(self):
        return self.arrays[0].shape[0] - weather.LEAD - 1

    def __getitem__(self, index):
        chosen = [index, index + 1, index + 1 + weather.LEAD], weather.LEVELS
        region = weather.REGION["lat"], weather.REGION["lon"]
        channels = np.concatenate([a.oindex[(*chosen, *region)] for a in self.arrays], axis=1)
        channels = channels * weather.SCALE + weather.OFFSET
        return {"x": channels[:2], "y": channels[2]}


class Job(NamedTuple):
    source: Callable
    unchanged: Callable
    declared: Callable | None
    batch_size: int
    samples: int  # In a round.
    shortcut: str | None


FORECASTS = partial(weather_data, "all.zarr")
JOBS = {
    "Forecasts, a class over zarr": Job(FORECASTS, ForecastsOverZarr, None, 16, 256, "zarr"),
    "Forecasts, a class over xarray and Zarr": Job(
        FORECASTS, weather.unchanged, weather.declared, 16, 256, "zarr"
    ),
    "Forecasts, a class over xarray, dask and packed NetCDF files": Job(
        partial(weather_data, "month-*.nc"), weather.unchanged, weather.declared, 16, 64, "h5py"
    ),
    "Random 96³ patches of compressed HDF5 volumes": Job(
        subjects, segmentation.Patches, segmentation.declared, 2, 32, "h5py"
    ),
    "Robot episodes in HDF5 groups": Job(
        partial(robotics_data, "demos.h5"), robotics.unchanged, robotics.declared, 64, 2048, "h5py"
    ),
    "Robot episodes in Zarr": Job(
        partial(robotics_data, "replay.zarr"),
        robotics.unchanged,
        robotics.declared,
        64,
        1024,
        "zarr",
    ),
}
for title, file, samples, shortcut in [
    ("Windows of 256 tokens in a raw file", "tokens.bin", 65_536, None),
    ("Five columns of a compound HDF5 table", "events.h5", 8192, "h5py"),
    ("Dense rows of an .h5ad file's CSR matrix", "cells.h5ad", 4096, "h5py"),
]:
    JOBS[title] = Job(
        partial(other_data, file), *tokens_and_tables.JOBS[file], 128, samples, shortcut
    )
LARGER_THAN_THE_CACHE = [t for t, job in JOBS.items() if job.source in (FORECASTS, subjects)]


def loader_of(job, name, **advised):
    dataset = (job.declared if name == DECLARED else job.unchanged)(job.source())
    kind = fastloader.DataLoader if name.startswith("fastloader") else torch.utils.data.DataLoader
    options = {
        "sampler": RandomSampler(dataset, replacement=True, num_samples=job.samples),
        "num_workers": 0 if name == NO_WORKERS else WORKERS,
        "persistent_workers": name == PERSISTENT,
    }
    return kind(dataset, job.batch_size, **options | advised)


def check(job, loader):
    firsts = []
    for each in (loader, loader_of(job, AS_RUN)):
        torch.manual_seed(0)
        firsts.append(list(itertools.islice(each, 2)))
    if job.declared is segmentation.declared and loader.stats().lane == "native":
        assert all(torch.equal(label.bool(), image[:, 0] > 8) for image, label in firsts[0])
    else:
        torch.testing.assert_close(*firsts, rtol=0, atol=0)


def warm_epochs(job, loader):
    """Enough to have met each chunk, as the first epoch of a training run does."""
    return 1 + min(8, 2 * len(loader.dataset) // job.samples + 2)


def epochs(job, cache_bytes, clock, name):
    os.environ["FASTLOADER_CACHE"] = str(cache_bytes)
    loader, is_ours = loader_of(job, name), name.startswith("fastloader")
    warmup = warm_epochs(job, loader) if is_ours else 1
    clock.measure(partial(drain, loader), samples=job.samples, warmup=warmup)
    if is_ours:
        stats = loader.stats()
        if name == DECLARED:
            assert stats.lane == "native" and not stats.native_fallbacks
        elif job.shortcut:
            assert stats.shortcuts[job.shortcut] == "used", stats.shortcuts
        if cache_bytes < ROOMY_BYTES:
            clock.note(f"it decodes {stats.read_amplification:.1f}x what it delivers")
        check(job, loader)


def limit(job, clock, _):
    batch = next(iter(loader_of(job, NO_WORKERS)))
    size_bytes = sum(x.nbytes for x in (batch.values() if type(batch) is dict else batch))
    source = np.ones(max(256 << 20, size_bytes), np.uint8)

    def copy(numbers):
        into = np.empty(size_bytes, np.uint8)
        for number in numbers:
            start = number * size_bytes % (len(source) - size_bytes + 1)
            np.copyto(into, source[start : start + size_bytes])

    clock.measure(partial(in_threads, copy, job.samples // job.batch_size), samples=job.samples)


@pytest.mark.parametrize("title", JOBS)
def test_in_the_cache(compare, title):
    job = JOBS[title]
    job.source()
    ours = [UNCHANGED, DECLARED] if job.declared else [UNCHANGED]
    compare(
        title,
        (partial(epochs, job, ROOMY_BYTES), [*ours, AS_RUN, PERSISTENT, NO_WORKERS]),
        (partial(limit, job), LIMIT),
    )


def decoded_bytes(job):
    if job.source is subjects:
        return sum(
            fastloader.open(subjects(), f"subject_{n}/{name}").nbytes
            for n in range(12)
            for name in ("image", "label")
        )
    return sum(fastloader.open(job.source(), name).nbytes for name in weather.VARIABLES)


@pytest.mark.filterwarnings("ignore:This shuffle will read")
@pytest.mark.parametrize("title", LARGER_THAN_THE_CACHE)
def test_eight_times_the_cache(compare, title):
    job = JOBS[title]
    contenders = [UNCHANGED, AS_RUN, PERSISTENT, NO_WORKERS]
    compare(
        f"{title}, eight times the cache",
        (partial(epochs, job, decoded_bytes(job) // 8), contenders),
    )
