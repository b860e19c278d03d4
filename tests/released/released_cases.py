"""One of each kind of thing that users can pickle. Every dataset's samples hold `ROWS`."""

import inspect
import io
from pathlib import Path

import numpy as np
import torch

import fastloader
from fastloader import ArrayDataset, Cache, Convert, FileDataset, RecordDataset

FILES = Path(__file__).with_name("files")
ROWS = np.arange(12, dtype="i4").reshape(6, 2)


class OwnFiles(FileDataset):
    """Its pickle names a store before it names any class of ours."""

    def __len__(self):
        return len(ROWS)

    def __getitem__(self, index):
        return super().__getitem__(0)[index]


class Sliceable:
    shape, dtype, chunks = ROWS.shape, ROWS.dtype, ((3, 3), (2,))

    def __getitem__(self, key):
        return ROWS[key]


def cases(url, staging):
    hdf5 = fastloader.open(FILES / "a.h5", "x", cache=Cache("1MiB"))
    staged = Cache("1MiB", directory=staging, disk="1MiB")
    return {
        "hdf5": ArrayDataset(hdf5, transform=Convert(dtype="f4", scale=[1, 1])),
        "through h5py": fastloader.open(FILES / "a.h5", "odd"),
        "npy": ArrayDataset({"x": FILES / "a.npy"}),
        "npz": ArrayDataset(FILES / "a.npz"),
        "zarr": ArrayDataset(FILES / "a.zarr"),
        "memory": ArrayDataset(ROWS),
        "foreign": ArrayDataset(Sliceable()),
        "url": ArrayDataset(fastloader.open(f"{url}/a.h5", "x", cache=staged)),
        "files": OwnFiles([FILES / "a.npy"]),
        "mds": RecordDataset(FILES / "mds"),
        "array_record": RecordDataset(FILES / "a.array_record", dtype="i4", shape=2),
        "sampler": fastloader.ChunkShuffleSampler(ArrayDataset(hdf5), seed=3),
    }


def later_cases():
    """What 77ba8b3 added, or warned of. Each gives `ROWS`, though its file says otherwise."""
    path, rows = FILES / "cf.h5", fastloader.open(FILES / "a.npy")
    columns = [rows.view[:, 0], fastloader.open(FILES / "a.zarr").view[:, 1]]
    found = {"decoded": ArrayDataset(fastloader.open(path, "doubled", decode=True))}
    if "check_join" not in inspect.signature(fastloader.open).parameters:  # Later, these differ.
        masked, labels = fastloader.open(FILES / "v2.zarr", decode=True), ROWS[:, 0:1].astype("i8")
        found |= {
            "stored": ArrayDataset(fastloader.open(path, "packed")),
            "masked": ArrayDataset(masked, transform=Convert(fill_nan=0)),
            "disagreeing": ArrayDataset(fastloader.open(path, "half_*")),
            "labelled": ArrayDataset(ROWS, labels, transform=Convert(dtype="i4", scale=1)),
        }
    return found | {
        "stack": ArrayDataset(fastloader.stack(columns, axis=1)),
        "join": ArrayDataset(fastloader.open([rows.view[:2], rows.view[2:]])),
        "raw": ArrayDataset(fastloader.open(FILES / "a.npy", dtype="i4", shape=(6, 2), offset=128)),
        "csr": ArrayDataset(fastloader.open(path, "matrix")),
        "steps": ArrayDataset(rows, steps={0: 0}, episode_ends=[2, 6], pad="edge"),
        "tar": RecordDataset(FILES / "a.tar", columns=["npy"], transform=from_npy),
        "loader": fastloader.DataLoader(ArrayDataset(rows), len(ROWS), num_workers=1),
    }


class OwnLoader(torch.utils.data.DataLoader):
    pass


class OwnList(fastloader.PackedList):
    pass


class OwnHandle(fastloader.LazyHandle):
    pass


class OwnConvert(Convert):
    pass


class OwnCache(Cache):
    pass


class OwnSampler(fastloader.ChunkShuffleSampler):
    pass


def other_cases(url):
    """What is not a dataset, and what only an unusual one holds. Every release has them all."""
    fastloader.patch()
    try:
        patched = OwnLoader(ROWS, len(ROWS))
    finally:
        fastloader.unpatch()
    options = {"num_workers": "auto", "collate_fn": fastloader.numpy_collate}
    sampler = OwnSampler(ArrayDataset(fastloader.open(FILES / "a.h5", "x")), seed=3)
    with fastloader.DataLoader(ROWS, sampler=sampler) as loader:
        next(iter(loader))
    return {
        "auto": fastloader.DataLoader(ROWS, len(ROWS), **options),
        "patched": patched,
        "lists": [kind(ROWS.tolist()) for kind in (fastloader.PackedList, OwnList)],
        "handles": [kind(fastloader.open, ROWS) for kind in (fastloader.LazyHandle, OwnHandle)],
        "subclasses": (OwnConvert(scale=2), OwnCache("1MiB")),
        "used sampler": sampler,
        "stats": loader.stats(),
        "signed url": fastloader.open(f"{url}/a.npy?token=abc"),
        "public names": {name: getattr(fastloader, name) for name in fastloader.__all__},
    }


def keras_case():
    from keras_dataset import Batches

    from fastloader.integrations.keras import from_pydataset

    return from_pydataset(Batches(), num_workers=0)


def from_npy(sample):
    return np.load(io.BytesIO(sample["npy"]))


def versions():
    storage, files = fastloader._core.local_storage(), sorted(FILES.rglob("*"))
    return {str(path.relative_to(FILES)): storage.version(bytes(path)) for path in files}
