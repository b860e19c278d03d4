"""Probes the readers, and the shortcuts that lead to them."""

from collections import defaultdict
from pathlib import Path
from typing import Any

import h5py
import numpy as np
import torch
from torch.utils.data import Dataset, TensorDataset

from fastloader import _core
from fastloader.cli.demo import Sprites, write_sprites
from fastloader.cli.probes.comparing import Slower, compared, library, require_shortcut
from fastloader.readers.datasets.array_dataset import ArrayDataset
from fastloader.readers.datasets.opening import open as open_array
from fastloader.readers.formats import codecs

_VALUES = np.arange(64 * 300, dtype=np.int32).reshape(64, 300) // 7


class _Rows(Dataset[Any]):
    def __init__(self, array: Any) -> None:
        self.array = array

    def __len__(self) -> int:
        return int(self.array.shape[0])

    def __getitem__(self, index: int) -> Any:
        return self.array[index]


class _Views(Dataset[Any]):
    def __init__(self, path: Path) -> None:
        self.path = path

    def __len__(self) -> int:
        return 16

    def __getitem__(self, index: int) -> Any:
        from PIL import Image, ImageFilter

        view = (
            Image.open(self.path)
            .crop((index, 9, 150, 120))
            .resize((80, 80), Image.Resampling.LANCZOS)
        )
        return np.array(view.filter(ImageFilter.GaussianBlur(1)))


def native_codecs(_: Path) -> str:
    lacking, by_decoder = defaultdict(set), defaultdict(set)
    for codec, known in codecs.TABLE.items():
        if needed := codecs.missing_library(codec):
            lacking[needed].add(known.name)
        by_decoder[_core.codec_is_available(codec)].add(known.name)
    if lacking:
        needs = (f"{', '.join(sorted(names))} need {needed}" for needed, names in lacking.items())
        raise Slower("; ".join(needs))
    return f"{len(by_decoder[True])} in C++, and in Python {', '.join(sorted(by_decoder[False]))}"


def arrays(folder: Path) -> str:
    path, names = folder / "rows.h5", ("gzip", "lzf")
    with h5py.File(path, "w") as file:
        for name in names:
            file.create_dataset(name, data=_VALUES, chunks=(5, 128), compression=name, shuffle=True)
    dataset = ArrayDataset(*(open_array(path, name) for name in names))
    stats = compared(dataset, TensorDataset(*(torch.from_numpy(_VALUES) for _ in names)))
    if stats.lane != "native":
        raise Slower(stats.lane_detail)
    return f"ArrayDataset reads HDF5 {h5py.version.hdf5_version} on C++ threads"


def h5py_reads(folder: Path) -> str:
    write_sprites(path := folder / "sprites.h5", 64)
    require_shortcut(compared(Sprites(path, 64)), "h5py")
    return "an unchanged class reads through C++"


def zarr_reads(folder: Path) -> str:
    zarr, path = library("zarr"), str(folder / "rows.zarr")
    zarr.open_array(path, mode="w", shape=_VALUES.shape, chunks=(5, 128), dtype="i4")[:] = _VALUES
    dataset = _Rows(zarr.open_array(path, mode="r"))
    require_shortcut(compared(dataset, _Rows(_VALUES)), "zarr")
    return "an unchanged class reads through C++"


def pillows_calls(folder: Path) -> str:
    library("PIL")
    from fastloader.shortcuts.pillow import traits

    traits.noise(160, 130).save(path := folder / "noise.jpg")
    require_shortcut(compared(_Views(path)), "Pillow")
    return "a crop is decoded, resized and blurred in C++, to the same bits"


def image_folder(folder: Path) -> str:
    torchvision = library("torchvision")
    from fastloader.shortcuts.pillow import traits

    (folder / "class").mkdir()
    for number in range(16):
        traits.noise(90 + number, 70).save(folder / "class" / f"{number}.jpg")
    steps = torchvision.transforms
    recipe = [steps.RandomResizedCrop(32), steps.RandomHorizontalFlip(), steps.ToTensor()]
    recipe += [steps.Normalize([0.5] * 3, [0.25] * 3)]
    dataset = torchvision.datasets.ImageFolder(folder, steps.Compose(recipe))
    require_shortcut(compared(dataset), "torchvision")
    if traits.libjpeg() is None:
        raise Slower("Pillow decodes whole images: its libjpeg-turbo cannot be called from C++")
    return "ImageFolder's JPEGs are decoded and transformed in C++, to the same bits"
