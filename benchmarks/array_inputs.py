"""The files of the array benchmarks, and the datasets that users write over them today."""

import shutil
import zlib

import h5py
import numpy as np
import torch
from harness import generated

SPRITES, ALL_SPRITES = 100_000, 737_280
RECORDS, RECORD_SHAPE = 100, (100, 500, 99)
CLIMATE_SHAPE, CLIMATE_CHUNK = (12_000, 64, 128), (1500, 64, 128)
CLIMATE_BYTES = 4 * int(np.prod(CLIMATE_SHAPE))


def sprites(count=SPRITES):
    """White shapes on black, a gzip chunk each, as in the dSprites data set."""

    def write(path):
        rng = np.random.default_rng(0)
        y, x = np.mgrid[:64, :64]
        packed = []
        for cy, cx, height, width in rng.uniform((16, 16, 4, 4), (48, 48, 14, 14), (4096, 4)):
            inside = ((y - cy) / height) ** 2 + ((x - cx) / width) ** 2 < 1
            packed.append(zlib.compress((inside * 255).astype(np.uint8).tobytes(), 4))
        with h5py.File(path, "w") as file:
            shape = (64, 64, 1)
            images = file.create_dataset(
                "images", (count, *shape), "u1", chunks=(1, *shape), compression="gzip"
            )
            for row, choice in enumerate(rng.integers(len(packed), size=count)):
                images.id.write_direct_chunk((row, 0, 0, 0), packed[choice])

    return generated(f"array-sprites-{count}.h5", write)


def records():
    def write(folder):
        folder.mkdir(exist_ok=True)
        rng = np.random.default_rng(0)
        for number in range(RECORDS):
            np.save(folder / f"{number}.npy", rng.random(RECORD_SHAPE, np.float32))

    folder = generated("array-records", write)
    return [folder / f"{number}.npy" for number in range(RECORDS)]


def write_climate(path, shape, chunks):
    """A smooth field with noise, kept to two decimals as measurements are."""
    import zarr

    rng = np.random.default_rng(0)
    array = zarr.create_array(
        path, shape=shape, chunks=chunks, dtype="f4", overwrite=True, dimension_names="tyx"
    )
    field = 280 + 20 * np.outer(np.cos(np.linspace(-1.5, 1.5, shape[1])), np.ones(shape[2]))
    for first in range(0, shape[0], chunks[0]):
        noise = rng.standard_normal(chunks, np.float32)
        array[first : first + chunks[0]] = (field.astype("f4") + noise).round(2)


def climate():
    """Zarr v3 with zstd, in 8 chunks of 49 MB."""
    return generated(
        "array-climate.zarr", lambda path: write_climate(path, CLIMATE_SHAPE, CLIMATE_CHUNK)
    )


def tiled(chunks, rows):
    """Zarr with zstd whose chunks are copies of one, with `rows` rows of 32 KiB each."""

    def write(path):
        import zarr

        shape = (rows, *CLIMATE_SHAPE[1:])
        array = zarr.create_array(
            path, shape=(chunks * rows, *shape[1:]), chunks=shape, dtype="f4", overwrite=True
        )
        array[:rows] = np.random.default_rng(0).random((rows, 1, shape[2]), np.float32)
        for number in range(1, chunks):
            shutil.copytree(path / "c/0", path / f"c/{number}")

    return generated(f"array-tiled-{chunks}x{rows}.zarr", write)


def small_files(count):
    def write(folder):
        folder.mkdir(exist_ok=True)
        for number in range(count):
            np.save(folder / f"{number}.npy", np.full((8, 64), number, np.float32))

    return generated(f"array-files-{count}", write)


class ZarrBatches(torch.utils.data.Dataset):
    """Indexed by a whole batch, which is the kindest way to use a chunked library."""

    def __init__(self, path):
        self.path, self.array = path, None

    def __getitem__(self, rows):
        import zarr

        if self.array is None:
            self.array = zarr.open_array(self.path, mode="r")
        return self.array.oindex[rows]


class Sprites(torch.utils.data.Dataset):
    def __init__(self, path):
        self.file = h5py.File(path, "r", libver="latest", swmr=True)
        self.images = self.file["images"]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index]


class NpyFiles(torch.utils.data.Dataset):
    def __init__(self, paths, mmap_mode=None):
        self.paths, self.mmap_mode = paths, mmap_mode

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return np.load(self.paths[index], mmap_mode=self.mmap_mode)
