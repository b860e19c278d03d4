"""A later epoch's first batch under spawn. It stands alone, since harness.py forks."""

import platform
import statistics
import tempfile
import time
import zlib
from pathlib import Path

import h5py
import numpy as np
import torch

import fastloader

SPRITES, ROUNDS = 737_280, 5
AS_RUN = "torch, as people run it"


class Sprites(torch.utils.data.Dataset):
    """torch cannot send an open file to its workers, so for torch it opens on first use."""

    def __init__(self, path, is_open):
        self.path, self.images = path, h5py.File(path)["images"] if is_open else None

    def __len__(self):
        return SPRITES

    def __getitem__(self, index):
        if self.images is None:
            self.images = h5py.File(self.path)["images"]
        return torch.from_numpy(self.images[index])


def write(path):
    squares = []
    for top, left, size in np.random.default_rng(0).integers(4, 32, (1000, 3)):
        sprite = np.zeros((64, 64, 1), np.uint8)
        sprite[top : top + size, left : left + size] = 255
        squares.append(zlib.compress(sprite.tobytes()))
    with h5py.File(path, "w") as file:
        options = {"chunks": (1, 64, 64, 1), "compression": "gzip"}
        images = file.create_dataset("images", (SPRITES, 64, 64, 1), np.uint8, **options).id
        for index in range(SPRITES):
            images.write_direct_chunk((index, 0, 0, 0), squares[index % len(squares)])


def measure(path):
    stock, workers = torch.utils.data.DataLoader, {"num_workers": 2}
    workers["multiprocessing_context"] = "spawn"
    loaders = {
        "fastloader": fastloader.DataLoader(Sprites(path, True), 128, True, **workers),
        AS_RUN: stock(Sprites(path, False), 128, True, **workers),
        "torch, persistent workers": stock(
            Sprites(path, False), 128, True, persistent_workers=True, **workers
        ),
        "torch, 0 workers": stock(Sprites(path, True), 128, True),
    }
    times = {name: [] for name in loaders}
    for seed in range(1 + ROUNDS):
        batches = {}
        for name, loader in loaders.items():
            time.sleep(0.5)  # For persistent workers to finish what they prefetch.
            torch.manual_seed(seed)
            started = time.perf_counter()
            iterator = iter(loader)
            batches[name] = next(iterator)
            times[name].append(time.perf_counter() - started)
            del iterator
        assert torch.equal(batches["fastloader"], batches[AS_RUN])
    assert loaders["fastloader"].stats().worker_starts == 1
    return {name: each[1:] for name, each in times.items()}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
        write(path := Path(folder, "sprites.h5"))
        times = measure(path)
    print(platform.platform(), "Python", platform.python_version(), "torch", torch.__version__)
    for name, each in times.items():
        ratio = statistics.median(np.divide(each, times["fastloader"]))
        print(f"{name:28}{statistics.median(each) * 1e3:10,.1f} ms {ratio:8.2f}x")
