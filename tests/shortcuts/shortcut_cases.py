"""A row for each shortcut, in each place where it runs. A new shortcut is one more class here."""

import functools
import io
import os
import tarfile

import datasets as hugging_face
import h5py
import numpy as np
import pytest
import text_kit
import torch
import zarr
from image_kit import cifar, encode, jpegs, picture, training, write_folder
from loader_kit import Calls
from PIL import Image, ImageFile, ImageFilter
from torch.utils.data import ConcatDataset, Subset, TensorDataset
from torchvision import datasets, transforms

import fastloader
import fastloader.readers.datasets

LENGTH = 48
BAD = 21  # The sample that `damage` spoils.
VALUES = np.arange(LENGTH * 64, dtype="f4").reshape(LENGTH, 8, 8)
FILES = jpegs(LENGTH)


def after(change):
    """Makes a patch that changes what a function returns."""

    def patch(function):
        return functools.wraps(function)(lambda *args, **named: change(function(*args, **named)))

    return patch


def shuffle_together(*sequences):
    order = np.random.default_rng(0).permutation(len(sequences[0])).tolist()
    for each in sequences:
        each[:] = [each[at] for at in order] if type(each) is list else each[order]


class Case:
    """Makes its files and its `dataset`, as a program that knows nothing of shortcuts would."""

    shortcut = None  # Its name in stats().shortcuts.
    lane, workers = "process", 2
    library = None  # Whose code it spares.
    is_random = False

    def __init__(self, folder):
        self.folder = folder
        self.indices = list(range(LENGTH))
        self.dataset = Subset(self.make(), self.indices)

    def damage(self):
        self.indices[BAD] = 10**6

    def change(self):
        """Changes, in place, all that the samples come from but files."""
        shuffle_together(self.indices)

    def patches(self):
        """The owner and name of each function that it does the work of, with a patch for it."""
        return []


class Call(Case):
    """The shortcut is for a call, `read`, that any code of the user's may make."""

    def make(self):
        return Calls(self.read, LENGTH)

    def edit(self, index):
        """Reads a sample, and spoils all that the library has handed out for it."""
        self.read(index)[...] = 0


class H5py(Call):
    shortcut, library = "h5py", h5py

    def make(self):
        with h5py.File(self.folder / "a.h5", "w") as file:
            file.create_dataset("x", data=VALUES, chunks=(1, 8, 8), compression="gzip")
        made = super().make()
        made.values = self.values = h5py.File(self.folder / "a.h5")["x"]
        return made

    def read(self, index):
        return self.values[index]

    def damage(self):
        with open(self.folder / "a.h5", "r+b") as file:
            file.seek(self.values.id.get_chunk_info(BAD).byte_offset + 8)
            file.write(bytes(16))

    def patches(self):
        return [(h5py.Dataset, "__getitem__", after(np.negative))]


class Zarr(Call):
    shortcut, library = "zarr", zarr

    def make(self):
        group = zarr.open_group(self.folder, mode="w").create_group("a")
        array = group.zeros(name="x", shape=VALUES.shape, chunks=(1, 8, 8), dtype="f4")
        array[:], array.attrs["tokens"], group.attrs["more"] = VALUES, [1], {"tokens": [2]}
        self.root = zarr.open_group(self.folder, mode="r")
        return super().make()

    def read(self, index):
        group = self.root["a"]
        array = group["x"]
        marks = len(array.attrs["tokens"] + group.attrs["more"]["tokens"]) + hasattr(array, "mark")
        return array[index] + marks

    def edit(self, index):
        self.root["a"]["x"].attrs["tokens"].append(0)
        self.root["a"].attrs["more"]["tokens"].append(0)
        vars(self.root["a"]["x"])["mark"] = True
        self.root["a/x"][index][...] = 0

    def damage(self):
        names = (self.folder / "a/x" / name for name in (f"c/{BAD}/0/0", f"{BAD}.0.0"))
        next(filter(os.path.exists, names)).write_bytes(b"damaged")

    def patches(self):
        names = "__getitem__", "get_basic_selection", "get_orthogonal_selection"
        return [(zarr.Array, name, after(np.negative)) for name in names]


class Tensors(Case):
    shortcut, library = "TensorDataset", torch.utils.data

    def make(self):
        self.tensors = TensorDataset(torch.tensor(VALUES), torch.arange(LENGTH))
        return self.tensors

    def change(self):
        super().change()
        self.tensors.tensors[0].mul_(2)

    def patches(self):
        return [
            (TensorDataset, "__getitem__", after(lambda sample: sample[::-1])),
            (Subset, "__getitems__", after(lambda samples: samples[::-1])),
        ]


class TensorsWithoutWorkers(Tensors):
    lane, workers = "inline", 0


class Text(Case):
    shortcut, library = "datasets", hugging_face

    def make(self):
        columns = {"x": VALUES.reshape(LENGTH, -1).tolist(), "label": range(LENGTH)}
        self.table = text_kit.on_disk(self.folder / "a.arrow", columns).with_format("torch")
        return self.table

    def change(self):
        super().change()
        self.table.set_format("torch", ["x"] if len(self.table[0]) == 2 else None)

    def patches(self):
        backwards = after(lambda samples: samples[::-1])
        return [
            (hugging_face.formatting.TorchFormatter, "_tensorize", after(torch.neg)),
            (hugging_face.Dataset, "__getitems__", backwards),
            (Subset, "__getitems__", backwards),
        ]


class TextWithoutWorkers(Text):
    lane, workers = "inline", 0


class Images(Case):
    shortcut, library, is_random = "torchvision", transforms, True

    def __init__(self, folder):
        self.recipe = training(16)
        super().__init__(folder)

    def write_files(self):
        self.paths = sorted(write_folder(self.folder, FILES).rglob("*.jpg"))
        return self.folder

    def damage(self):
        self.paths[BAD].write_bytes(FILES[BAD][:-400])

    def change(self):
        super().change()
        self.recipe.transforms[1].p = 1 - self.recipe.transforms[1].p / 4
        self.recipe.transforms[3].mean = [mean + 1 for mean in self.recipe.transforms[3].mean]

    def patches(self):
        functional = transforms.functional
        return [
            (functional, "hflip", lambda _: functional.vflip),
            (functional.F_pil, "resize", after(lambda image: image.rotate(90))),
            (transforms.Normalize, "forward", after(torch.neg)),
            (transforms.Compose, "__call__", after(torch.neg)),
            (torch, "rand", after(torch.zeros_like)),
        ]


class OwnImages(Images, Call):
    def make(self):
        self.write_files()
        return super().make()

    def read(self, index):
        return self.recipe(Image.open(self.paths[index]))


class Pillow(Call):
    shortcut, library = "Pillow", Image

    def make(self):
        files = [encode(picture(140, 120, index), quality=20) for index in range(LENGTH)]
        self.paths = sorted(write_folder(self.folder, files).rglob("*.jpg"))
        return super().make()

    def view(self, index):
        image = Image.open(self.paths[index]).convert("RGB").crop((9, 9, 120, 100))
        return image, image.resize((70, 70), Image.LANCZOS)

    def read(self, index):
        return np.array(self.view(index)[1].filter(ImageFilter.GaussianBlur(1)))

    def edit(self, index):
        for image in self.view(index):
            image.paste("red", (0, 0, 50, 50))

    def damage(self):
        os.truncate(self.paths[BAD], self.paths[BAD].stat().st_size - 400)

    def patches(self):
        turned = after(lambda image: image.rotate(90))
        return [
            (Image.Image, "resize", turned),
            (Image.Image, "copy", turned),
            (Image.Image, "_crop", after(lambda core: core.transpose(0))),
            (
                ImageFile.ImageFile,
                "load",
                lambda load: lambda it: (load(it), it.im.paste(9, (0, 0, 60, 60)))[0],
            ),
            (ImageFilter.GaussianBlur, "filter", lambda _: lambda self, core: core.copy()),
        ]


class Folder(Images):
    lane = "native"

    def make(self):
        self.images = datasets.ImageFolder(self.write_files(), self.recipe)
        return self.images

    def change(self):
        super().change()
        self.images.samples.reverse()

    def patches(self):
        loader = datasets.folder, "pil_loader", after(lambda image: image.rotate(90))
        return [*super().patches(), loader, (Subset, "__getitems__", after(lambda it: it[::-1]))]


class FolderWithoutWorkers(Folder):
    lane, workers = "inline", 0


class FolderInProcesses(Folder):
    lane = "process"

    def make(self):
        super().make().target_transform = abs
        return self.images

    def patches(self):
        return super().patches()[-2:]  # OwnImages has the others.


class Cifar(Images):
    lane = "native"

    def make(self):
        with pytest.MonkeyPatch.context() as patch:
            self.images = cifar(self.folder, self.recipe, patch)
        return self.images

    damage = Case.damage

    def patches(self):
        return [(datasets.CIFAR10, "__getitem__", after(lambda sample: sample[::-1]))]

    def change(self):
        super().change()
        shuffle_together(self.images.data, self.images.targets)


class Arrays(Case):
    lane, library = "native", fastloader.readers.datasets

    def make(self):
        np.save(self.folder / "x.npy", VALUES)
        self.values, self.labels = VALUES.copy(), torch.arange(LENGTH)
        self.converts = [fastloader.Convert(scale=2), None, None]
        viewed = fastloader.open(self.values).view[:, 1:]
        arrays = self.folder / "x.npy", viewed, self.labels
        self.joined = ConcatDataset([fastloader.ArrayDataset(*arrays, transform=self.converts)])
        return self.joined

    def change(self):
        super().change()
        shuffle_together(self.values, self.labels)
        self.joined.datasets[0].transform = (fastloader.Convert(scale=3), None, None)

    def patches(self):
        backwards = after(lambda sample: sample[::-1])
        return [
            (kind, "__getitem__", backwards) for kind in (ConcatDataset, fastloader.ArrayDataset)
        ]


class Files(Case):
    lane, library = "native", fastloader.readers.datasets

    def make(self):
        for index, values in enumerate(VALUES):
            np.save(self.folder / f"{index}.npy", values)
        self.files = fastloader.FileDataset(self.folder)
        self.files.paths = list(self.files.paths)
        return self.files

    def damage(self):
        os.truncate(self.folder / f"{BAD}.npy", 140)

    def change(self):
        super().change()
        self.files.paths.reverse()

    def patches(self):
        return [(fastloader.FileDataset, "__getitems__", after(lambda samples: samples[::-1]))]


class Records(Images):
    lane = "native"

    def make(self):
        self.write([b"%d" % index for index in range(LENGTH)])
        transform = {"jpg": self.recipe, "cls": int}
        return fastloader.RecordDataset(self.folder / "a.tar", transform=transform)

    def write(self, labels):
        with tarfile.open(self.folder / "a.tar", "w") as shard:
            for index, values in enumerate(zip(FILES, labels, strict=True)):
                for field, value in zip(("jpg", "cls"), values, strict=True):
                    member = tarfile.TarInfo(f"{index}.{field}")
                    member.size = len(value)
                    shard.addfile(member, io.BytesIO(value))

    def patches(self):
        return super().patches()[:1]

    def damage(self):
        super(Images, self).damage()
        self.write([b"cat" if index == 9 else b"1" for index in range(LENGTH)])


CASES = [H5py, Zarr, Tensors, TensorsWithoutWorkers, OwnImages, Folder, FolderWithoutWorkers]
CASES += [FolderInProcesses, Cifar, Arrays, Files, Records, Text, TextWithoutWorkers, Pillow]
