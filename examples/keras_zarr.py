"""A Keras PyDataset over an xarray store, unchanged, on fastloader's workers.

python examples/keras_zarr.py [STORE]    # a Zarr store with "temperature" (time, y, x)
"""

import os
import sys
import tempfile

os.environ.setdefault("KERAS_BACKEND", "torch")

import keras
import numpy as np
import xarray as xr

from fastloader.integrations.keras import from_pydataset


class NextStep(keras.utils.PyDataset):
    """Each item is a whole batch of maps, and the maps one step later."""

    def __init__(self, maps, batch_size=16):
        super().__init__()
        self.maps, self.batch_size = maps, batch_size
        self.mean, self.std = float(maps.mean()), float(maps.std())
        self.starts = np.arange(0, len(maps) - batch_size, batch_size)

    def __len__(self):
        return len(self.starts)

    def __getitem__(self, index):
        start = self.starts[index]
        maps = self.maps[start : start + self.batch_size + 1].fillna(self.mean).values
        scaled = (maps[..., None] - self.mean) / self.std
        return scaled[:-1], scaled[1:]

    def on_epoch_end(self):
        np.random.shuffle(self.starts)


def make_store(path):
    values = 280 + np.random.randn(200, 16, 16).cumsum(axis=0).astype(np.float32)
    values[:, 0, 0] = np.nan
    xr.Dataset({"temperature": (("time", "y", "x"), values)}).chunk(time=50).to_zarr(path)
    return path


def main(path):
    dataset = NextStep(xr.open_zarr(path)["temperature"])
    model = keras.Sequential([keras.layers.Conv2D(1, 3, padding="same")])
    model.compile(keras.optimizers.Adam(0.02), "mse")
    with from_pydataset(dataset, num_workers=2) as loader:
        model.fit(loader, epochs=3, verbose=2)
        print(loader.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else make_store(f"{folder}/weather.zarr"))
