"""Imitation learning: 2 observations and 16 actions inside one episode, padded at its ends.

The data is an HDF5 group for each demonstration, or a Zarr store with `episode_ends`. Each is
loaded by a class as its library's users write it, and as a declared dataset.

Needs zarr.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
import zarr

import fastloader

STEPS = {"image": range(-1, 1), "state": range(-1, 1), "action": range(16)}


def write(folder, demos=12):
    rng, episodes = np.random.default_rng(0), []
    with h5py.File(folder / "demos.h5", "w") as file:
        for number, length in enumerate(rng.integers(40, 160, demos)):
            episode = {
                "image": rng.integers(-1, 2, (length, 64, 64, 3)).cumsum(2).astype("u1"),
                "state": rng.random((length, 9), "f4"),
                "action": rng.random((length, 7), "f4"),
            }
            for name, values in episode.items():
                packing = (
                    {"chunks": (8, 64, 64, 3), "compression": "gzip"} if name == "image" else {}
                )
                file.create_dataset(f"data/demo_{number}/{name}", data=values, **packing)
            episodes.append(episode)
    arrays = {f"data/{name}": np.concatenate([each[name] for each in episodes]) for name in STEPS}
    arrays["meta/episode_ends"] = np.cumsum([len(each["state"]) for each in episodes])
    root = zarr.open_group(folder / "replay.zarr", mode="w")
    for key, values in arrays.items():
        chunks = (8 if "image" in key else 1024, *values.shape[1:])
        root.zeros(name=key, shape=values.shape, chunks=chunks, dtype=values.dtype)[:] = values


def padded(array, time, steps, first, end):
    """The rows at `steps` from `time`, with those outside the episode repeating its ends."""
    rows = np.clip(np.add(time, steps), first, end - 1)
    return array[rows[0] : rows[-1] + 1][rows - rows[0]]


class Demonstrations(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path, self.file = path, None
        with h5py.File(path, "r") as file:
            names = sorted(file["data"], key=lambda name: int(name.removeprefix("demo_")))
            lengths = {name: len(file[f"data/{name}/action"]) for name in names}
        self.samples = [(name, t, n) for name, n in lengths.items() for t in range(n)]

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path, "r")
        demo, time, length = self.samples[index]
        return {
            name: padded(self.file[f"data/{demo}/{name}"], time, steps, 0, length)
            for name, steps in STEPS.items()
        }


class ReplayBuffer(torch.utils.data.Dataset):
    def __init__(self, path):
        root = zarr.open_group(path, mode="r")
        self.arrays = {name: root["data"][name] for name in STEPS}
        self.bounds = np.append(0, root["meta/episode_ends"][:])

    def __len__(self):
        return self.bounds[-1]

    def __getitem__(self, index):
        episode = np.searchsorted(self.bounds, index, "right")
        first, end = self.bounds[episode - 1 : episode + 1]
        return {
            name: padded(self.arrays[name], index, steps, first, end)
            for name, steps in STEPS.items()
        }


def unchanged(path):
    return ReplayBuffer(path) if path.suffix == ".zarr" else Demonstrations(path)


def declared(path, cache=None):
    if path.suffix == ".zarr":
        arrays = {name: fastloader.open(path, f"data/{name}", cache=cache) for name in STEPS}
        ends = fastloader.open(path, "meta/episode_ends")
    else:
        arrays = {name: fastloader.open(path, f"data/demo_*/{name}", cache=cache) for name in STEPS}
        ends = arrays["action"].ends
    return fastloader.ArrayDataset(arrays, steps=STEPS, episode_ends=ends, pad="edge")


def main():
    with tempfile.TemporaryDirectory() as name:
        write(folder := Path(name))
        for path in (folder / "demos.h5", folder / "replay.zarr"):
            epochs = []
            for make in (unchanged, declared):
                torch.manual_seed(0)
                with fastloader.DataLoader(make(path), 64, shuffle=True, num_workers=2) as loader:
                    epochs.append(list(loader))
                    print(path.name, make.__name__, loader.stats().lane, loader.stats().shortcuts)
            torch.testing.assert_close(*epochs, rtol=0, atol=0)
            print("the same batches:", {key: tuple(x.shape) for key, x in epochs[0][0].items()})


if __name__ == "__main__":
    main()
