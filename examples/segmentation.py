"""3-D segmentation: a random patch of a subject's image, and the same patch of its label.

The file has a group for each subject, and they differ in shape. It is loaded by a class as h5py's
users write it, and as a declared dataset.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from torch.utils.data import ConcatDataset, RandomSampler

import fastloader

PATCH = (96, 96, 96)


def write(path, subjects=3, extents=(100, 116)):
    rng = np.random.default_rng(0)
    with h5py.File(path, "w") as file:
        for subject in range(subjects):
            noise = rng.integers(-3, 4, (2, *rng.integers(*extents, 3)))
            image = noise.cumsum(-1).astype("f4")
            options = {"compression": "gzip", "compression_opts": 1}
            group = file.create_group(f"subject_{subject}")
            group.create_dataset("image", data=image, chunks=(1, 32, 32, 32), **options)
            group.create_dataset("label", data=np.uint8(image[0] > 8), chunks=(32,) * 3, **options)


class Patches(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path, self.file = path, None
        with h5py.File(path, "r") as file:
            self.subjects = list(file)

    def __len__(self):
        return len(self.subjects)

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path, "r")
        subject = self.file[self.subjects[index]]
        extents = zip(subject["label"].shape, PATCH, strict=True)
        starts = [np.random.randint(extent - size + 1) for extent, size in extents]
        patch = tuple(slice(start, start + size) for start, size in zip(starts, PATCH, strict=True))
        return subject["image"][(slice(None), *patch)], subject["label"][patch]


def declared(path, cache=None):
    """`view[None]` makes a subject's volumes into a dataset of one sample."""
    with h5py.File(path, "r") as file:
        subjects = list(file)
    volumes = [
        [fastloader.open(path, f"{subject}/{name}", cache=cache) for name in ("image", "label")]
        for subject in subjects
    ]
    return ConcatDataset(
        fastloader.ArrayDataset(image.view[None], label.view[None], random_window=PATCH)
        for image, label in volumes
    )


def main():
    with tempfile.TemporaryDirectory() as folder:
        write(path := Path(folder, "subjects.h5"))
        for make in (Patches, declared):
            dataset = make(path)
            turns = RandomSampler(dataset, replacement=True, num_samples=12)
            with fastloader.DataLoader(dataset, 2, sampler=turns, num_workers=2) as loader:
                for image, label in loader:
                    assert image.shape == (2, 2, *PATCH)
                    assert torch.equal(label.bool(), image[:, 0] > 8)
                print(make.__name__, loader.stats().lane, loader.stats().shortcuts)


if __name__ == "__main__":
    main()
