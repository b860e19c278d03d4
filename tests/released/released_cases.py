"""One of each kind of thing that users can pickle. Every dataset's samples hold `ROWS`."""

import io
from pathlib import Path

import numpy as np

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
    labelled = ArrayDataset(ROWS, ROWS[:, 0:1].astype("i8"), transform=Convert(dtype="i4", scale=1))
    return {
        "stored": ArrayDataset(fastloader.open(path, "packed")),
        "decoded": ArrayDataset(fastloader.open(path, "doubled", decode=True)),
        "masked": ArrayDataset(
            fastloader.open(FILES / "v2.zarr", decode=True), transform=Convert(fill_nan=0)
        ),
        "disagreeing": ArrayDataset(fastloader.open(path, "half_*")),
        "labelled": labelled,
        "stack": ArrayDataset(fastloader.stack(columns, axis=1)),
        "join": ArrayDataset(fastloader.open([rows.view[:2], rows.view[2:]])),
        "raw": ArrayDataset(fastloader.open(FILES / "a.npy", dtype="i4", shape=(6, 2), offset=128)),
        "csr": ArrayDataset(fastloader.open(path, "matrix")),
        "steps": ArrayDataset(rows, steps={0: 0}, episode_ends=[2, 6], pad="edge"),
        "tar": RecordDataset(FILES / "a.tar", columns=["npy"], transform=from_npy),
        "loader": fastloader.DataLoader(ArrayDataset(rows), len(ROWS), num_workers=1),
    }


def from_npy(sample):
    return np.load(io.BytesIO(sample["npy"]))


def versions():
    storage, files = fastloader._core.local_storage(), sorted(FILES.rglob("*"))
    return {str(path.relative_to(FILES)): storage.version(bytes(path)) for path in files}
