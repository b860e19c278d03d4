"""Windows of a raw token file, columns of a compound HDF5 table, and dense rows of an .h5ad file.

Each is loaded by a class as its users write it, and as a declared dataset.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch

import fastloader

CONTEXT = 256
FEATURES = ["energy", "mass", "angle", "speed"]


def write(folder, tokens=200_000, rows=2000, cells=300):
    rng = np.random.default_rng(0)
    rng.integers(50_257, size=tokens).astype(np.uint16).tofile(folder / "tokens.bin")

    columns = [(name, "f4") for name in ("time", *FEATURES, "charge", "weight")]
    table = np.zeros(rows, [("id", "i8"), *columns, ("label", "i8")])
    for name in table.dtype.names:
        table[name] = rng.normal(0, 3, rows).round(2)
    with h5py.File(folder / "events.h5", "w") as file:
        file.create_dataset("events", data=table, chunks=(1024,), compression="gzip")

    genes, counts = 8000, rng.integers(200, 1000, cells)
    members = {
        "data": np.float32(rng.geometric(0.4, counts.sum())),
        "indices": np.int32(np.concatenate([np.sort(rng.choice(genes, n, False)) for n in counts])),
        "indptr": np.int32(np.append(0, counts.cumsum())),
    }
    with h5py.File(folder / "cells.h5ad", "w") as file:  # The matrix, as AnnData writes it.
        matrix = file.create_group("X")
        matrix.attrs.update({"encoding-type": "csr_matrix", "encoding-version": "0.1.0"})
        matrix.attrs["shape"] = cells, genes
        for name, values in members.items():
            matrix.create_dataset(name, data=values, compression="gzip")


class Tokens(torch.utils.data.Dataset):
    def __init__(self, path):
        self.tokens = np.memmap(path, np.uint16, "r")

    def __len__(self):
        return (len(self.tokens) - 1) // CONTEXT

    def __getitem__(self, index):
        window = self.tokens[index * CONTEXT : (index + 1) * CONTEXT + 1].astype(np.int64)
        return window[:-1], window[1:]


def declared_tokens(path):
    tokens = fastloader.open(path, dtype=np.uint16)
    return fastloader.ArrayDataset(
        tokens.view[:-1],
        tokens.view[1:],
        window=CONTEXT,
        stride=CONTEXT,
        transform=fastloader.Convert(dtype=np.int64),
    )


class Events(torch.utils.data.Dataset):
    def __init__(self, path):
        self.table = h5py.File(path, "r")["events"]

    def __len__(self):
        return len(self.table)

    def __getitem__(self, index):
        row = self.table[index]
        return np.array([row[name] for name in FEATURES]), row["label"]


def declared_events(path):
    table = fastloader.open(path, "events")
    features = fastloader.stack([table.view[name] for name in FEATURES], axis=1)
    return fastloader.ArrayDataset(features, table.view["label"])


class Cells(torch.utils.data.Dataset):
    def __init__(self, path):
        matrix = h5py.File(path, "r")["X"]
        self.data, self.indices, self.indptr = (
            matrix["data"],
            matrix["indices"],
            matrix["indptr"][:],
        )
        self.genes = matrix.attrs["shape"][1]

    def __len__(self):
        return len(self.indptr) - 1

    def __getitem__(self, index):
        entries = slice(self.indptr[index], self.indptr[index + 1])
        row = np.zeros(self.genes, np.float32)
        row[self.indices[entries]] = self.data[entries]
        return (row,)


def declared_cells(path):
    return fastloader.ArrayDataset(fastloader.open(path, "X"))


JOBS = {
    "tokens.bin": (Tokens, declared_tokens),
    "events.h5": (Events, declared_events),
    "cells.h5ad": (Cells, declared_cells),
}


def main():
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder))
        for name, ways in JOBS.items():
            epochs = []
            for make in ways:
                torch.manual_seed(0)
                dataset = make(Path(folder, name))
                with fastloader.DataLoader(dataset, 64, shuffle=True, num_workers=2) as loader:
                    epochs.append(list(loader))
                    print(name, make.__name__, loader.stats().lane, loader.stats().shortcuts)
            torch.testing.assert_close(*epochs, rtol=0, atol=0)
            print("the same batches:", [tuple(field.shape) for field in epochs[0][0]])


if __name__ == "__main__":
    main()
