"""The datasets of the loader's own benchmarks. Spawned workers import this, so it stays light."""

import os
import time

import h5py
import numpy as np
import torch


class Repeated:
    """Ready-made samples, so that only the loader costs time."""

    def __init__(self, samples, length):
        self.samples, self.length = samples, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.samples[index % len(self.samples)]


def images(length=12_800):
    return Repeated(list(torch.rand(256, 3, 224, 224)), length)


def small_dicts(length=640_000):
    return Repeated([{key: torch.rand(16) for key in "abcdef"} for _ in range(512)], length)


class LazySprites:
    """torch cannot pickle an open file, so under spawn its users open it on first use."""

    def __init__(self, path):
        self.path, self.images = path, None
        with h5py.File(path, "r") as file:
            self.length = len(file["images"])

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.images is None:
            self.images = h5py.File(self.path, "r", libver="latest", swmr=True)["images"]
        return self.images[index]


class Rows:
    def __init__(self, size_bytes):
        self.rows, self.epoch = np.ones((size_bytes // 4096, 1024), np.float32), 0

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return self.rows[index] + self.epoch


def path_of(index):
    return f"/data/imagenet/train/n{index % 1000:08}/image_{index:09}.jpeg"


class Paths:
    def __init__(self, paths):
        self.paths = paths

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return len(self.paths[index])


class Costly:
    def __init__(self, length, loops=0, latency_s=0.0):
        self.length, self.loops, self.latency_s = length, loops, latency_s

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if self.latency_s:
            time.sleep(self.latency_s)
        return index + sum(step & 1 for step in range(self.loops))


def seed_by_pid(worker):
    """No worker that runs this can be kept."""
    np.random.seed(os.getpid())
