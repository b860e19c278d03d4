"""Programs in which a reader or a shortcut could cost more than torch, in memory or in CPU time.

Those that could grow with the data come in two sizes.
"""

import os
from functools import partial

import h5py
import numpy as np
import pytest
import torch
from harness import AS_RUN, WORKERS, data_path, drain, generated
from torch.utils.data import Subset

import fastloader

zarr = pytest.importorskip("zarr")

pytestmark = pytest.mark.filterwarnings("ignore:This shuffle will read")
BOTH = ["fastloader", AS_RUN]
CACHE_BYTES = 64 << 20


def loader_of(name, *args, **options):
    kind = fastloader.DataLoader if name == "fastloader" else torch.utils.data.DataLoader
    return kind(*args, num_workers=WORKERS, **options)


def epochs(make_dataset, batch_size, clock, name, **options):
    clock.measure(partial(drain, loader_of(name, make_dataset(), batch_size, **options)))


class Samples(torch.utils.data.Dataset):
    """Sample i is `read(held, i)`."""

    def __init__(self, held, read, length):
        self.held, self.read, self.length = held, read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.read(self.held, index)


def volume(library, side):
    """All its chunks are one and the same on the disk, or as small as a constant compresses."""
    shape, chunks = (512, side, side), (64, 64, 64)

    def write_zarr(path):
        zarr.open_array(path, mode="w", shape=shape, chunks=chunks, dtype="f4")[:64, :64, :64] = 1
        (first,) = (file for file in path.rglob("0*") if file.is_file())
        for at in list(np.ndindex(8, side // 64, side // 64))[1:]:
            name = (
                path / "c/{}/{}/{}".format(*at)
                if first.name == "0"
                else path / "{}.{}.{}".format(*at)
            )
            name.parent.mkdir(parents=True, exist_ok=True)
            os.link(first, name)

    def write_hdf5(path):
        with h5py.File(path, "w") as file:
            made = file.create_dataset("x", shape, "f4", chunks=chunks, compression="gzip")
            made[:64, :64, :64] = 1
            _, packed = made.id.read_direct_chunk((0, 0, 0))
            for at in np.ndindex(8, side // 64, side // 64):
                made.id.write_direct_chunk([64 * n for n in at], packed)

    if library == "zarr":
        return zarr.open_array(generated(f"volume-{side}.zarr", write_zarr), mode="r")
    return h5py.File(generated(f"volume-{side}.h5", write_hdf5))["x"]


def random_patch(array, _):
    z, y, x = (int(torch.randint(length - 64, ())) for length in array.shape)
    return array[z : z + 64, y : y + 64, x : x + 64]


@pytest.mark.parametrize("side", [640, 2048])
@pytest.mark.parametrize("library", ["zarr", "HDF5"])
def test_random_patches(compare, library, side):
    def run(clock, name):
        os.environ["FASTLOADER_CACHE"] = str(CACHE_BYTES)
        epochs(lambda: Samples(volume(library, side), random_patch, 128), 4, clock, name)

    size = f"{512 * side * side * 4 / 2**30:.1f} GiB"
    compare(f"Random 64³ patches of {size} in {library}, a cache of 64 MiB", (run, BOTH), rounds=2)


def photograph():
    def write(path):
        from PIL import Image

        (path / "class").mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(0).integers(256, size=(30, 40, 3), dtype="u1")
        Image.fromarray(pixels).resize((400, 300)).save(path / "class/0.jpg")

    return generated("one-photograph", write)


def folder(files, *more_steps):
    torchvision = pytest.importorskip("torchvision")
    steps = torchvision.transforms
    recipe = steps.Compose([steps.CenterCrop(224), steps.ToTensor(), *more_steps])
    images = torchvision.datasets.ImageFolder(root := photograph(), recipe)
    images.samples = [(f"{root}/class/0.jpg", n % 1000) for n in range(files)]
    return images


@pytest.mark.parametrize("files", [130_000, 1_300_000])
def test_small_subsets_of_a_large_folder(compare, files):
    def run(clock, name):
        images = folder(files)
        loaders = [loader_of(name, Subset(images, range(n, 32_000, 1000)), 8) for n in range(10)]
        clock.measure(lambda: [*map(drain, loaders)])

    compare(f"Ten Subsets of 32 images, of an ImageFolder of {files:,}", (run, BOTH), rounds=2)


def test_a_mean_image(compare):
    def dataset():
        steps = pytest.importorskip("torchvision").transforms
        return folder(128, steps.Normalize(torch.rand(3, 224, 224), 0.25))

    compare("Normalize with a whole mean image", (partial(epochs, dataset, 8), BOTH), rounds=2)


class Shards(torch.utils.data.IterableDataset):
    """Fetches a shard, reads it and deletes it."""

    def __iter__(self):
        for number in range(20):
            path = data_path(f"shard-{os.getpid()}-{number}.h5")
            with h5py.File(path, "w") as file:
                file.create_dataset("x", data=np.ones((200, 256)), chunks=(1, 256), compression=1)
            with h5py.File(path) as file:
                yield from map(file["x"].__getitem__, range(200))
            path.unlink()


def test_a_stream_of_shards(compare):
    workload = "A stream that reads 40 HDF5 shards and deletes each"
    compare(workload, (partial(epochs, Shards, 50), BOTH), rounds=2)


def groups(count):
    def write(path):
        rng = np.random.default_rng(0)
        with h5py.File(path, "w") as file:
            file.create_dataset("slow/x", data=rng.random((512, 1024)), compression="gzip")
            for number in range(count):
                file.create_dataset(f"{number}/x", data=rng.random((8, 16)), compression="gzip")

    return h5py.File(generated(f"groups-{count}.h5", write))


def read_group(file, index):
    if index < 64 and index % 32 < 2:  # In each worker.
        file["slow/x"][...]
    return file[f"{index}/x"][...]


def read_group_twice(file, index):
    rows = file[f"{index}/x"]
    return rows[:4], rows[4:]


@pytest.mark.parametrize("count", [500, 5000])
@pytest.mark.parametrize(
    ("how", "read"), [("one slow dataset", read_group), ("each dataset", read_group_twice)]
)
def test_a_group_for_each_sample(compare, how, read, count):
    def run(clock, name):  # Kept workers would have described the datasets in an earlier round.
        dataset = Samples(groups(count), read, count)
        clock.measure(lambda: drain(loader_of(name, dataset, 32)))

    workload = f"{count:,} HDF5 groups, {how} read twice: a new loader's epoch"
    compare(workload, (run, BOTH), rounds=2)


def unwritten(chunks):
    def write(path):
        zarr.open_array(path, mode="w", shape=(4 * chunks, 16), chunks=(4, 16), dtype="f4")

    return generated(f"unwritten-{chunks}.zarr", write)


@pytest.mark.parametrize("chunks", [1_000_000, 10_000_000])
def test_the_first_batch_of_many_chunks(compare, chunks):
    def run(clock, name):
        rows = zarr.open_array(unwritten(chunks), mode="r")
        dataset = Samples(rows, lambda rows, index: rows[index], 4 * chunks)
        order = torch.utils.data.RandomSampler(dataset, replacement=True)
        clock.measure(lambda: next(iter(loader_of(name, dataset, 8, sampler=order))))

    compare(f"A shuffled zarr class of {chunks:,} chunks: a new loader's first batch", (run, BOTH))


@pytest.mark.parametrize("chunks", [100_000, 1_000_000])
def test_the_start_of_a_chunk_shuffle(compare, chunks):
    def run(clock, name):
        rows = fastloader.open(unwritten(chunks), cache=fastloader.Cache(16 * chunks))
        dataset = fastloader.ArrayDataset(rows)
        is_ours = name == "fastloader"
        kind = fastloader.ChunkShuffleSampler if is_ours else torch.utils.data.RandomSampler
        sampler = kind(dataset)
        clock.measure(lambda: next(iter(sampler)))

    compare(f"ChunkShuffleSampler over {chunks:,} chunks: a pass's first index", (run, BOTH))


def test_two_chunk_shuffles_on_one_cache(compare):
    def write(path):
        with h5py.File(path, "w") as file:
            for name in "ab":
                values = np.random.default_rng(0).integers(16, size=(4096, 4096), dtype="u1")
                file.create_dataset(name, data=values, chunks=(32, 4096), compression="gzip")

    def run(clock, name):
        path, cache, loaders = generated("two-arrays.h5", write), fastloader.Cache("4MiB"), []
        for key in "ab":
            if name == "fastloader":
                dataset = fastloader.ArrayDataset(fastloader.open(path, key, cache=cache))
                sampler = fastloader.ChunkShuffleSampler(dataset)
                loaders.append(loader_of(name, dataset, 16, sampler=sampler))
            else:
                loaders.append(loader_of(name, h5py.File(path)[key], 16, shuffle=True))

        clock.measure(lambda: drain(zip(*loaders, strict=True)))
        if name == "fastloader":
            mean = sum(loader.stats().read_amplification for loader in loaders) / 2
            clock.note(f"it decodes {mean:.2f}x what it delivers")

    compare("zip of two chunk shuffles on one cache", (run, BOTH), rounds=2)


def test_a_range_of_files_that_do_not_exist(compare):
    def fail():
        with pytest.raises(FileNotFoundError):
            fastloader.RecordDataset(data_path("no{0..9999999}.tar"))

    workload = "no{0..9999999}.tar, none of which exists: the error"
    compare(workload, (lambda clock, _: clock.measure(fail), "fastloader"), rounds=1)
