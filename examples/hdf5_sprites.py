"""Shuffled images from an HDF5 file, under spawn. Only the import differs from a torch script.

python examples/hdf5_sprites.py [FILE]    # FILE has an array "imgs", as dSprites does
"""

import sys
import tempfile
import time

import h5py
import numpy as np
import torch
from torch.utils.data import Dataset

from fastloader import DataLoader


class Sprites(Dataset):
    def __init__(self, path):
        self.images = h5py.File(path, "r")["imgs"]  # Each worker opens the file anew.

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return torch.from_numpy(self.images[index]).float()


def make_file(path, count=2000):
    images = np.zeros((count, 64, 64, 1), np.uint8)
    for image, (row, column) in zip(images, np.random.randint(0, 48, (count, 2)), strict=True):
        image[row : row + 16, column : column + 16] = 1
    with h5py.File(path, "w") as file:
        file.create_dataset("imgs", data=images, chunks=(1, 64, 64, 1), compression="gzip")
    return path


def main(path):
    loader = DataLoader(
        Sprites(path), batch_size=128, shuffle=True, num_workers=2, multiprocessing_context="spawn"
    )
    for attempt in range(4):  # Only the first starts the workers.
        started = time.perf_counter()
        batch = next(iter(loader))
        print(f"{attempt}: {tuple(batch.shape)} in {time.perf_counter() - started:.3f} s")
    print(loader.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else make_file(f"{folder}/sprites.h5"))
