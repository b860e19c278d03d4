"""Image files, datasets and recipes for the tests of the torchvision shortcut."""

import pickle
import random
import struct

import numpy as np
import torch
from loader_kit import describe, same_as_torch, seed_all
from PIL import Image
from pillow_kit import encode, jpegs, picture
from torchvision import datasets, transforms
from torchvision.transforms import v2

from fastloader.randomness.generators import GLOBALS
from fastloader.readers.datasets.encoded_images import Undecoded, load_rgb
from fastloader.shortcuts.decision import Outcome, Reporter
from fastloader.shortcuts.images import checks
from fastloader.shortcuts.images.pipeline import Pipeline
from fastloader.shortcuts.pillow.replacements import content

__all__ = ["encode", "jpegs", "picture"]

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
# Some versions of torchvision do so on some processors, and such a resize is left to them.
RESIZES_BY_FLOATS = not v2.functional._geometry._do_native_uint8_resize_on_cpu(
    v2.InterpolationMode.BILINEAR
)
TORCHS_FAULT = "INTERNAL ASSERT FAILED"  # On resizing a uint8 tensor to one pixel.


def write_folder(root, files):
    for number, file in enumerate(files):
        (root / f"class{number * 3 // len(files)}").mkdir(parents=True, exist_ok=True)
        (root / f"class{number * 3 // len(files)}" / f"{number:04}.jpg").write_bytes(file)
    return root


def training(size=32, *middle, library=transforms):
    geometry = [library.RandomResizedCrop(size), library.RandomHorizontalFlip()]
    finish = [library.ToTensor(), library.Normalize(MEAN, STD)]
    return library.Compose([*geometry, *middle, *finish])


def cifar(root, transform, monkeypatch):
    """Through torchvision's own constructor, from files of the original layout."""
    folder, generator = root / datasets.CIFAR10.base_folder, np.random.default_rng(0)
    folder.mkdir(exist_ok=True)
    for name, _ in datasets.CIFAR10.train_list:
        pixels = generator.integers(0, 256, (30, 3072), np.uint8)
        labels = generator.integers(0, 10, 30).tolist()
        (folder / name).write_bytes(pickle.dumps({"data": pixels, "labels": labels}))
    (folder / "batches.meta").write_bytes(pickle.dumps({"label_names": list("0123456789")}))
    monkeypatch.setattr(datasets.cifar, "check_integrity", lambda *_: True)  # The originals' MD5s.
    return datasets.CIFAR10(root, transform=transform)


def mnist(root, transform, kind=datasets.MNIST):
    folder, generator = root / kind.__name__ / "raw", np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    for part in ("train", "t10k"):
        pixels, labels = (
            generator.bytes(90 * 28 * 28),
            bytes(generator.integers(0, 10, 90).tolist()),
        )
        (folder / f"{part}-images-idx3-ubyte").write_bytes(
            struct.pack(">4I", 2051, 90, 28, 28) + pixels
        )
        (folder / f"{part}-labels-idx1-ubyte").write_bytes(struct.pack(">2I", 2049, 90) + labels)
    return kind(root, transform=transform)


def epochs_like_torch(dataset, batch_size=5, *, ours=None, **options):
    """Compares three shuffled epochs, and returns fastloader's stats."""

    def program(make):
        loader = make(dataset, batch_size, **{"shuffle": True, "num_workers": 2, **options})
        return [list(loader) for _ in range(3)]

    loader = same_as_torch(program, **(ours or {}))
    stats = loader.stats()
    loader.close()
    return stats


def outcome(action, seed):
    """Its result or error, and where it leaves the generators."""
    seed_all(seed)
    try:
        result = action()
        result = (
            content(result) if isinstance(result, torch.Tensor | Image.Image) else describe(result)
        )
    except Exception as error:
        result = TORCHS_FAULT if TORCHS_FAULT in str(error) else type(error)
    return result, GLOBALS.states()


class Trial:
    """Applies transforms as a worker does, but with no check on first samples to hide behind."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(checks, "CHECKED_SAMPLES", 0)

    def compare(self, transform, source, seed=0):
        """`source` is an image or a file's bytes. Returns what stood in the way."""
        notes = []
        pipeline = Pipeline(Reporter("torchvision", notes.append))

        def load():
            return load_rgb(source) if isinstance(source, bytes) else source.copy()

        value = Undecoded(lambda: source, load) if isinstance(source, bytes) else source
        ours = outcome(lambda: pipeline.apply(transform, value), seed)
        theirs = outcome(lambda: transform(load()), seed)
        is_same = ours == theirs or theirs[0] is TORCHS_FAULT
        assert is_same, (transform, seed, notes)
        outcomes = [note for note in notes if isinstance(note, Outcome)]  # The others are timings.
        assert outcomes or isinstance(ours[0], type)
        return [note.obstacle for note in outcomes if note.obstacle]


def next_draws(batch):
    """A collate_fn that shows where the worker's generators are."""

    return torch.utils.data.default_collate(batch), torch.rand(1), random.random()
