"""Keras between two epochs: from the last batch of one to the first batch of the next."""

import contextlib
import os
import zlib

import numpy as np
import pytest
import torch
from harness import AS_RUN, WORKERS, generated

os.environ.setdefault("KERAS_BACKEND", "torch")
keras = pytest.importorskip("keras")
xr = pytest.importorskip("xarray")
dask = pytest.importorskip("dask")

from keras.src.backend.torch.trainer import TorchEpochIterator  # noqa: E402

from fastloader.integrations.keras import from_pydataset  # noqa: E402

WORKLOAD = "Keras PyDataset on xarray, pause between epochs"
BATCHES, BATCH_SIZE = 12, 32


class Maps(keras.utils.PyDataset):
    def __init__(self, maps, **options):
        super().__init__(**options)
        self.maps, self.starts = maps, np.arange(BATCHES) * BATCH_SIZE

    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        start = self.starts[index]
        values = (self.maps[start : start + BATCH_SIZE].fillna(0).values - 280) / 10
        return values[:, :-1], values[:, -1]

    def on_epoch_end(self):
        np.random.shuffle(self.starts)


def write_store(path):
    shape = BATCHES * BATCH_SIZE, 5, 128, 128
    values = np.random.default_rng(0).normal(280, 10, shape).round(1).astype(np.float32)
    values[..., 0] = np.nan
    fields = xr.Dataset({"maps": (("time", "level", "y", "x"), values)})
    fields.chunk(time=16).to_zarr(path, mode="w", consolidated=False)


def open_maps():
    return xr.open_zarr(generated("keras-maps.zarr", write_store), consolidated=False)["maps"]


def checksums(batches):
    return sorted(zlib.crc32(np.ascontiguousarray(x)) for x, _ in batches)


def stock_loader(maps, **options):
    return torch.utils.data.DataLoader(Maps(maps), None, True, num_workers=WORKERS, **options)


CONTENDERS = {
    "fastloader, fork": lambda maps: from_pydataset(Maps(maps), num_workers=WORKERS),
    "fastloader, spawn": lambda maps: from_pydataset(
        Maps(maps), num_workers=WORKERS, multiprocessing_context="spawn"
    ),
    "fastloader, threads": lambda maps: from_pydataset(
        Maps(maps), num_workers=WORKERS, worker_mode="thread"
    ),
    "Keras, threads": lambda maps: Maps(maps, workers=WORKERS),
    "Keras, processes": lambda maps: Maps(maps, workers=WORKERS, use_multiprocessing=True),
    # These call no hook, so they have less to do.
    AS_RUN: lambda maps: stock_loader(maps, persistent_workers=False),
    "torch, persistent workers": lambda maps: stock_loader(maps, persistent_workers=True),
}


def between_epochs(clock, contender):
    maps, is_torch = open_maps(), contender.startswith("torch")
    # Their forks hang on dask's threads, so they must do without them.
    forks = is_torch or contender == "Keras, processes"
    with dask.config.set(scheduler="synchronous") if forks else contextlib.nullcontext():
        expected = checksums(Maps(maps))
        data = CONTENDERS[contender](maps)
        epochs = TorchEpochIterator(data, shuffle=not is_torch)  # What fit() loops over.
        assert checksums([steps[0] for _, _, steps in epochs]) == expected
        next(iter(epochs))

        def rest_of_epoch():
            for _ in range(BATCHES - 1):
                next(epochs)

        def pause():
            assert next(epochs, None) is None
            next(iter(epochs))

        clock.measure(pause, setup=rest_of_epoch)
        epochs.reset()
    if contender.startswith("fastloader"):
        clock.note(f"{data.stats().worker_starts} worker starts")
        data.close()


def one_batch(clock, _):
    dataset = Maps(open_maps())
    clock.measure(lambda: dataset[3])


def test_pause_between_epochs(compare):
    compare(
        WORKLOAD, (between_epochs, CONTENDERS), (one_batch, "limit: loading one batch"), rounds=7
    )
