"""Datasets over one kind of file, whose row i holds i."""

import h5py
import numpy as np
import torch

import fastloader

ROWS, WIDTH = 1600, 512
STORED_BYTES = ROWS * WIDTH * 8


def write_rows(path, chunk_rows, rows=ROWS):
    values = np.arange(rows).repeat(WIDTH).reshape(rows, WIDTH)
    if path.suffix == ".zarr":
        import zarr

        form = {"shape": values.shape, "chunks": (chunk_rows, WIDTH), "dtype": values.dtype}
        zarr.open_array(path, mode="w", **form)[:] = values
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=values, chunks=(chunk_rows, WIDTH), compression=1)
    return path


class SixAhead(torch.utils.data.Dataset):
    def __init__(self, rows):
        self.rows = rows

    def __len__(self):
        return self.rows.shape[0] - 6

    def __getitem__(self, index):
        return np.asarray(self.rows[index]), np.asarray(self.rows[index + 6])


def regrouped_since_the_first_release(folder):
    path = write_rows(folder / "a.h5", 4, rows=400)
    array = fastloader.open(path, cache=fastloader.Cache(200 * WIDTH * 8))
    return {
        "windows": fastloader.ArrayDataset(array, window=3),
        "a class over an Array": SixAhead(array),
        "a class over h5py": SixAhead(h5py.File(path)["x"]),
    }
