"""Lightning on a store with large chunks along time: each is decoded once an epoch, in a budget.

python examples/lightning_time_chunks.py [STORE]    # a Zarr store with "pressure" (time, station)
"""

import sys
import tempfile

import lightning.pytorch as pl
import numpy as np
import torch
import xarray as xr
from torch.utils.data import Subset

import fastloader
from fastloader.integrations.lightning import DataModule, StatsCallback

WINDOW = 8


class Forecaster(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weigh = torch.nn.Linear(WINDOW - 1, 1)

    def loss(self, batch):
        series = batch[0].flatten(2).transpose(1, 2)  # Batch, station, time.
        return torch.nn.functional.mse_loss(self.weigh(series[..., :-1]), series[..., -1:])

    def training_step(self, batch):
        return self.loss(batch)

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch), batch_size=len(batch[0]), prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=0.02)


def make_store(path):
    values = np.sin(np.arange(9000)[:, None] / 5 + np.arange(64)).astype(np.float32)
    xr.Dataset({"pressure": (("time", "station"), values)}).chunk(time=1500).to_zarr(path)
    return path


def main(path):
    pressure = fastloader.open(path, "pressure", cache=fastloader.Cache("64MiB"))
    windows = fastloader.ArrayDataset(
        pressure, window=WINDOW, transform=fastloader.Convert(fill_nan=0)
    )
    cut = len(windows) * 5 // 6
    train, val = Subset(windows, range(cut)), Subset(windows, range(cut + WINDOW, len(windows)))
    data = DataModule(train, val, batch_size=128, sampler=fastloader.ChunkShuffleSampler(train))
    trainer = pl.Trainer(
        max_epochs=2, callbacks=[StatsCallback()], logger=False, enable_checkpointing=False
    )
    trainer.fit(Forecaster(), data)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else make_store(f"{folder}/stations.zarr"))
