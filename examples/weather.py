"""A forecast: two past steps of some variables and levels, in a region, and the step six ahead.

The data is monthly NetCDF files, each packed as int16 with a scale of its own, or one Zarr store.
Each is loaded by a class as xarray's users write it, and as a declared dataset.

Needs xarray, dask, h5netcdf and zarr.
"""

import tempfile
from pathlib import Path

import dask
import numpy as np
import torch
import xarray as xr

import fastloader

VARIABLES = ["temperature", "wind"]
LEVELS = [1, 2, 5]
REGION = {"lat": slice(8, 40), "lon": slice(16, 80)}
LEAD = 6
# For each channel, so that it has a mean of about 0 and a deviation of about 1.
SCALE = np.float32([1 / 12] * 3 + [1 / 8] * 3).reshape(-1, 1, 1)
OFFSET = np.float32([-23] * 3 + [0] * 3).reshape(-1, 1, 1)


def write(folder, months=3, steps=24):
    rng, axes = np.random.default_rng(0), ("time", "level", "lat", "lon")
    for month in range(months):
        waves = np.sin(rng.normal(0, 0.1, (2, steps, 6, 48, 96)).cumsum(-1), dtype="f4")
        fields = {"temperature": 276 + month + 17 * waves[0], "wind": (11 + month) * waves[1]}
        data = xr.Dataset({name: (axes, values) for name, values in fields.items()})
        packing = {
            name: {
                "scale_factor": np.float32(np.ptp(values) / 65000),
                "add_offset": np.float32((values.min() + values.max()) / 2),
                "_FillValue": -32768,
                "dtype": "int16",
                "zlib": True,
                "chunksizes": (4, 6, 48, 96),
            }
            for name, values in fields.items()
        }
        data.to_netcdf(folder / f"month-{month + 1:02}.nc", engine="h5netcdf", encoding=packing)
        first = {"encoding": {name: {"chunks": (4, 6, 48, 96)} for name in fields}}
        data.to_zarr(
            folder / "all.zarr", consolidated=False, **({"append_dim": "time"} if month else first)
        )


class Forecasts(torch.utils.data.Dataset):
    def __init__(self, data):
        self.data = data[VARIABLES]

    def __len__(self):
        return self.data.sizes["time"] - LEAD - 1

    def __getitem__(self, index):
        now = index + 1
        chosen = self.data.isel(time=[now - 1, now, now + LEAD], level=LEVELS, **REGION)
        channels = np.concatenate([chosen[name].values for name in VARIABLES], axis=1)
        channels = channels * SCALE + OFFSET
        return {"x": channels[:2], "y": channels[2]}


def unchanged(source):
    if source.suffix == ".zarr":
        return Forecasts(xr.open_zarr(source, chunks=None, consolidated=False))
    dask.config.set(scheduler="synchronous")  # Its threads do not survive a fork.
    joining = {"combine": "nested", "concat_dim": "time", "engine": "h5netcdf"}
    return Forecasts(xr.open_mfdataset(str(source), **joining))


def declared(source, cache=None):
    variables = [fastloader.open(source, name, cache=cache) for name in VARIABLES]
    channels = fastloader.stack(
        [a.view[:, level, REGION["lat"], REGION["lon"]] for a in variables for level in LEVELS],
        axis=1,
    )
    return fastloader.ArrayDataset(
        {"x": channels, "y": channels},
        steps={"x": [-1, 0], "y": LEAD},
        transform=fastloader.Convert(scale=SCALE, offset=OFFSET),
    )


def main():
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name))
        for source in (folder / "month-*.nc", folder / "all.zarr"):
            epochs = []
            for make in (unchanged, declared):
                torch.manual_seed(0)
                with fastloader.DataLoader(make(source), 16, shuffle=True, num_workers=2) as loader:
                    epochs.append(list(loader))
                    print(source.name, make.__name__, loader.stats().lane, loader.stats().shortcuts)
            torch.testing.assert_close(*epochs, rtol=0, atol=0)
            print("the same batches:", {key: tuple(x.shape) for key, x in epochs[0][0].items()})


if __name__ == "__main__":
    main()
