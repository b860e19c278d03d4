"""`cache=` on datasets that draw, of which only the loading calls can be kept."""

import functools
import io
import random

import nibabel
import numpy as np
import pytest
import torch
from keeping_kit import LENGTH, Logged, cached_as_torch, hits, misses, noise, slow_cases
from loader_kit import METHODS, same_as_torch
from PIL import Image, ImageFile, PngImagePlugin
from pillow_kit import encode
from torch.utils.data import IterableDataset


def from_npz(path):
    with np.load(path) as archive:
        return archive["x"]


def with_metadata(path):
    with Image.open(path) as image:
        pixels = np.asarray(image).astype("f4")
        return pixels + len(getattr(image, "text", "")) + len(image.getpalette() or ())


def write_png(mode, path, index):
    texts = PngImagePlugin.PngInfo()
    texts.add_text("caption", str(index))
    values = np.random.default_rng(index).integers(0, 256, (200, 160, 3), "u1")  # Several chunks.
    image = Image.fromarray(values).convert("I" if mode == "I;16" else mode)
    (image.convert(mode) if mode == "I;16" else image).save(path, pnginfo=texts)


def write_jpeg(size, mode, path, index, **options):
    image = Image.fromarray((noise(index, (*size, 3)) * 255).byte().numpy()).convert(mode)
    image.save(path, **options)


def write_volume(path, index):
    voxels = (noise(index, (20, 20, 8)) * 2000).short().numpy()
    nibabel.save(nibabel.Nifti1Image(voxels, np.eye(4)), path)


FORMATS = {
    ".npy": (lambda path, index: np.save(path, noise(index)), lambda path: np.load(path)),
    ".npz": (lambda path, index: np.savez_compressed(path, x=noise(index)), from_npz),
    ".pt": (
        lambda path, index: torch.save({"x": noise(index)}, path),
        lambda path: torch.load(path, map_location="cpu", weights_only=True)["x"],
    ),
    ".nii.gz": (write_volume, lambda path: nibabel.load(path).get_fdata()),
    **{
        f"-{mode[:1]}{len(mode)}.png": (functools.partial(write_png, mode), with_metadata)
        for mode in ("RGB", "RGBA", "L", "P", "1", "I;16")
    },
    ".jpg": (functools.partial(write_jpeg, (150, 140), "RGB"), with_metadata),
    "-grey.jpg": (functools.partial(write_jpeg, (150, 140), "L"), with_metadata),
    "-small.jpg": (functools.partial(write_jpeg, (40, 30), "RGB"), with_metadata),
    "-cmyk.jpg": (functools.partial(write_jpeg, (150, 140), "CMYK"), with_metadata),
    "-scans.jpg": (
        functools.partial(write_jpeg, (150, 140), "RGB", progressive=True),
        with_metadata,
    ),
}


def augmented(self, index):
    values = FORMATS[self.suffix][1](self.folder / f"{index}{self.suffix}")
    values += random.random()  # In place, so a hit must be a copy.
    return values


def files(folder, suffix, length=8):
    for index in range(length):
        FORMATS[suffix][0](folder / f"{index}{suffix}", index)
    return functools.partial(Logged, folder, augmented, length, suffix=suffix, folder=folder)


@pytest.mark.parametrize("suffix", [*list(FORMATS)[:4], *slow_cases(*list(FORMATS)[4:])])
def test_each_file_is_decoded_once(tmp_path, suffix):
    stats, _ = cached_as_torch(files(tmp_path, suffix), shuffle=True, batch_size=2)
    assert misses(stats) == [8, 0, 0] and min(hits(stats)[1:]) == 8
    assert stats[-1].shortcuts["cache"].startswith("used in part")
    assert [start.way for start in stats[-1].pass_starts[1:]] == ["kept"] * 2, stats[-1].refreshes


@pytest.mark.parametrize("suffix", [".npz", ".jpg"])
@pytest.mark.parametrize(
    "options", [{"multiprocessing_context": METHODS[-1]}, {"shortcuts": False}]
)
def test_also_in_a_new_interpreter_or_without_shortcuts(tmp_path, suffix, options):
    stats, _ = cached_as_torch(files(tmp_path, suffix), 2, shuffle=True, **options)
    assert misses(stats) == [8, 0]


@pytest.mark.parametrize("suffix", [".npy", ".npz", ".pt", ".nii.gz", "-R3.png", ".jpg"])
@pytest.mark.slow
def test_a_file_that_is_rewritten_is_loaded_again(tmp_path, suffix):
    def build():
        return files(tmp_path, suffix)()

    def rewrite(dataset, epoch):
        FORMATS[suffix][0](tmp_path / f"3{suffix}", 100 + epoch)

    stats, _ = cached_as_torch(build, 3, rewrite)
    assert misses(stats)[1:] == [1, 1]


def by_its_arguments(self, index):
    path = self.folder / "0.nii.gz"
    volumes = [nibabel.load(path).get_fdata(dtype=dtype) for dtype in ("f4", "f8")]
    part = nibabel.load(path).dataobj[random.randrange(10)]
    mapped = np.load(self.folder / "0.npy", mmap_mode="r")
    with open(self.folder / "0.npy", "rb") as file:
        read = np.load(file), file.tell()
    return volumes, part, type(mapped).__name__, read


def test_the_arguments_count(tmp_path):
    files(tmp_path, ".nii.gz", 1), files(tmp_path, ".npy", 1)
    build = functools.partial(Logged, tmp_path, by_its_arguments, 4, folder=tmp_path)
    stats, _ = cached_as_torch(build, num_workers=1)
    assert misses(stats) == [2, 0, 0]


def from_bytes(self, index):
    return np.array(Image.open(io.BytesIO(self.files[index]))), random.random()


@pytest.mark.posix
def test_pngs_that_begin_alike_or_are_cut_short_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.setattr(ImageFile, "LOAD_TRUNCATED_IMAGES", True)
    values = np.random.default_rng(0).integers(0, 256, (400, 300, 3), "u1")
    whole = encode(Image.fromarray(values), "PNG")
    values[-1] = 0
    contents = [whole, encode(Image.fromarray(values), "PNG"), whole[:200_000], whole[:131_200]]
    build = functools.partial(Logged, tmp_path, from_bytes, 4, files=contents)
    stats, _ = cached_as_torch(build, num_workers=1)
    assert hits(stats)[-1] == 4


def cropped(self, index):
    image = Image.open(self.folder / f"{index}.jpg").convert("RGB")
    left = random.randrange(40)
    views = image.crop((left, 0, left + 90, 90)).resize((70, 70)), image.resize((80, 80))
    return [np.frombuffer(view.tobytes("raw", "RGBX"), "u1") for view in views]


def test_crops_of_a_kept_jpeg_are_pillows(tmp_path):
    files(tmp_path, ".jpg")
    stats, _ = cached_as_torch(functools.partial(Logged, tmp_path, cropped, 8, folder=tmp_path))
    assert misses(stats)[1:] == [0, 0] and min(hits(stats)[1:]) >= 8


class Stream(IterableDataset):
    def __init__(self, folder):
        self.folder = folder

    def __iter__(self):
        return (np.load(self.folder / f"{index}.npy") for index in range(8))


def test_a_streams_files_are_kept(tmp_path):
    files(tmp_path, ".npy")
    stats, _ = cached_as_torch(lambda: Stream(tmp_path), num_workers=1)
    assert hits(stats) == [0, 8, 8] and "is a stream" in stats[-1].shortcuts["cache"]


def test_whole_samples_do_not_keep_their_files_too(tmp_path):
    files(tmp_path, ".npy", LENGTH)
    dataset = Logged(tmp_path, loaded, folder=tmp_path)
    stats, _ = cached_as_torch(lambda: dataset)
    assert misses(stats)[0] <= LENGTH + 2 and hits(stats)[-1] == LENGTH


def loaded(self, index):
    return np.load(self.folder / f"{index}.npy")


@pytest.mark.posix
def test_the_users_own_function_in_a_calls_place_runs_each_time(tmp_path, monkeypatch):
    build, real = files(tmp_path, ".npy"), np.load
    monkeypatch.setattr(np, "load", lambda path: real(path) * random.random())
    assert hits(cached_as_torch(build)[0]) == [0, 0, 0]


def test_a_missing_file_raises_as_ever(tmp_path):
    def program(make):
        batches = iter(make(Logged(tmp_path, loaded, length=1, folder=tmp_path), num_workers=1))
        with pytest.raises(FileNotFoundError, match=r"0\.npy"):
            next(batches)
        assert not [*batches]  # Left to the collector, torch takes 5 seconds a worker.

    same_as_torch(program, cache="8MiB")


def test_without_workers_no_library_is_patched(tmp_path):
    stats, _ = cached_as_torch(files(tmp_path, ".npy"), num_workers=0)
    assert stats[-1].shortcuts["cache"].startswith("not used: samples are not kept whole")
