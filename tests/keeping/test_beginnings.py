"""`cache=` with torchvision, timm, OpenCV and soundfile, against torch."""

import random

import cv2
import numpy as np
import pytest
from image_kit import MEAN, STD, encode, picture, training, write_folder
from keeping_kit import Logged, advice_on, cached_as_torch, hits, misses, noise
from PIL import Image, ImageOps
from requirements import require
from torchvision import transforms as T
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import fastloader

pytestmark = pytest.mark.imports("cv2", "torchvision")

COUNT = 12


def photograph(number, kind, mode="RGB", **options):
    values = noise(number, (10, 12, 3)).mul(255).byte().numpy()
    image = Image.fromarray(values).resize((200 + number, 150), Image.BICUBIC).convert(mode)
    return encode(image, kind, **options)


FILES = {
    "JPEG": [photograph(n, "JPEG", "L" if n == 3 else "RGB") for n in range(COUNT)],
    "PNG": [photograph(n, "PNG") for n in range(COUNT)],
    "mixed": [photograph(n, ["JPEG", "PNG"][n % 4 == 0], progressive=n == 1) for n in range(COUNT)],
}
FINISH = [T.ToTensor(), T.Normalize(MEAN, STD)]
SMALL_BYTES = 64 * 90 * 3  # No less than an image has after Resize(64).


def equalise(image):
    return ImageOps.equalize(image)


def jitter(image):
    return image.rotate(random.uniform(-9, 9))


RECIPES = {
    "validation": lambda: [T.Resize(64), T.CenterCrop(48), *FINISH],
    "validation that pads": lambda: [T.Resize(40), T.CenterCrop(48), *FINISH],
    "training": lambda: training().transforms,
    "diffusion": lambda: [T.Resize(64, T.InterpolationMode.LANCZOS), T.RandomCrop(48), *FINISH],
    "a fixed step of one's own": lambda: [T.Resize(64), equalise, T.RandomCrop(48), *FINISH],
    "a random one": lambda: [T.Resize(64), equalise, jitter, T.RandomCrop(48), *FINISH],
    "v2 on tensors": lambda: [v2.ToImage(), v2.Resize(64), v2.RandomCrop(48), v2.ToPureTensor()],
    "RandAugment": lambda: [T.Resize((48, 48)), T.RandAugment(), *FINISH],
}


class Photographs:
    def __init__(self, root, transform):
        self.paths, self.transform = sorted(root.glob("*/*")), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return self.transform(Image.open(self.paths[index]).convert("RGB"))


@pytest.mark.parametrize("kind", [ImageFolder, Photographs])
@pytest.mark.parametrize("files", FILES)
@pytest.mark.parametrize("recipe", RECIPES)
def test_images_are_decoded_once(tmp_path, recipe, files, kind):
    root = write_folder(tmp_path, FILES[files])
    stats, _ = cached_as_torch(lambda: kind(root, T.Compose(RECIPES[recipe]())), 4, shuffle=True)
    # A step that does not say that it is random is found out by one sample in each worker.
    assert misses(stats)[-1] <= 2 * (recipe == "a random one") and hits(stats)[-1] >= COUNT - 2
    # torchvision 0.19 has its own way to resize a tensor, so there the decoded image is kept.
    is_resized = "Resize runs in Python" not in stats[-1].shortcuts["torchvision"]
    if files == "JPEG" and recipe not in ("training", "a random one") and is_resized:
        # A worker's first two images are also decoded by Pillow, and then have other names.
        assert stats[-1].held_bytes["cache"] <= (COUNT + 4) * SMALL_BYTES


@pytest.mark.parametrize("recipe", ["validation", "training", "diffusion"])
def test_native_threads_keep_them(tmp_path, recipe):
    root = write_folder(tmp_path, FILES["mixed"])
    stats, _ = cached_as_torch(
        lambda: ImageFolder(root, T.Compose(RECIPES[recipe]())), shuffle=True
    )
    assert (stats[-1].lane, stats[-1].shortcuts["cache"]) == ("native", "used")
    assert hits(stats) == [0, COUNT, COUNT] and not stats[-1].native_fallbacks


def test_all_lanes_share_a_decoded_file(tmp_path):
    root, cache = write_folder(tmp_path, FILES["JPEG"]), fastloader.Cache("64MiB")
    ways = [{}, {"worker_mode": "process"}, {"num_workers": 0}]
    found = [
        cached_as_torch(lambda: ImageFolder(root, training()), 1, cache=cache, **it) for it in ways
    ]
    assert [misses(stats) for stats, _ in found] == [[COUNT], [0], [0]]


def test_with_room_for_half_the_images_half_are_hits(tmp_path):
    root = write_folder(tmp_path, FILES["JPEG"][4:])
    cache = fastloader.Cache(4 * 212 * 150 * 3)
    stats, _ = cached_as_torch(lambda: ImageFolder(root, training()), cache=cache, shuffle=True)
    assert hits(stats) == [0, 4, 4]


@pytest.mark.parametrize("mode", ["auto", "process"])
@pytest.mark.parametrize("recipe", ["diffusion", "a fixed step of one's own"])
def test_another_size_drops_what_was_resized(tmp_path, recipe, mode):
    root = write_folder(tmp_path, FILES["JPEG"])

    def resize(dataset, epoch):
        dataset.transform.transforms[0].size = 64 if epoch < 2 else 56

    build = lambda: ImageFolder(root, T.Compose(RECIPES[recipe]()))  # noqa: E731
    stats, _ = cached_as_torch(build, 5, resize, worker_mode=mode)
    assert misses(stats)[2] >= COUNT and misses(stats)[-1] == 0
    assert stats[-1].held_bytes["cache"] < stats[1].held_bytes["cache"]


class Stamping:
    def __call__(self, image):
        image.paste(0, (0, 0, 90, 90))
        return image.copy()


class Counting:
    count = 0

    def __call__(self, image):
        self.count += 1
        return image.rotate(self.count)


class BothViews(Photographs):
    def __getitem__(self, index):
        image = Image.open(self.paths[index]).convert("RGB")
        return self.transform(image), T.functional.pil_to_tensor(image.resize((9, 9)))


@pytest.mark.parametrize("files", ["JPEG", "PNG"])
@pytest.mark.parametrize("step", [Stamping, Counting])
def test_a_step_with_a_side_effect_always_runs(tmp_path, step, files):
    root = write_folder(tmp_path, FILES[files])
    stats, _ = cached_as_torch(
        lambda: BothViews(root, T.Compose([step(), T.RandomCrop(48), *FINISH]))
    )
    assert misses(stats)[-1] <= 2


class CroppedFirst(Photographs):
    def __getitem__(self, index):
        left = random.randrange(100)
        return self.transform(Image.open(self.paths[index]).crop((left, 0, left + 80, 80)))


def test_what_follows_a_draw_does_not_fill_the_cache(tmp_path):
    root = write_folder(tmp_path, FILES["PNG"])
    stats, _ = cached_as_torch(lambda: CroppedFirst(root, T.Compose([T.Resize(48), *FINISH])))
    assert misses(stats) == [COUNT, 0, 0]


# OpenCV and soundfile


def with_opencv(self, index):
    path = str(self.paths[index])
    images = cv2.imread(path), cv2.imread(path, cv2.IMREAD_GRAYSCALE)
    decoded = cv2.imdecode(np.fromfile(path, np.uint8), cv2.IMREAD_REDUCED_COLOR_2)
    assert cv2.imread(self.log) is None
    decoded += random.randrange(9)
    return [image[:70, :70] for image in (*images, decoded)]


def test_opencvs_calls_are_kept(tmp_path):
    paths = sorted(write_folder(tmp_path, FILES["mixed"]).glob("*/*"))
    stats, _ = cached_as_torch(lambda: Logged(tmp_path, with_opencv, COUNT, paths=paths))
    assert misses(stats) == [3 * COUNT, 0, 0]


def with_soundfile(self, index):
    import soundfile

    path = self.folder / f"{index}.flac"
    sound, rate = soundfile.read(path)
    sound *= random.random()
    return sound, rate, soundfile.read(path, 100, random.randrange(1000))[0]


def test_sound_is_kept_in_sixteen_bits(tmp_path):
    require("soundfile")
    import soundfile

    for index in range(COUNT):
        soundfile.write(tmp_path / f"{index}.flac", noise(index, (16_000,)).numpy() - 0.5, 16_000)
    stats, _ = cached_as_torch(lambda: Logged(tmp_path, with_soundfile, COUNT, folder=tmp_path))
    assert misses(stats) == [COUNT, 0, 0] and stats[-1].held_bytes["cache"] < COUNT * 33_000


def test_stats_advises_it_for_jpegs(tmp_path):
    large = encode(picture(640, 480))
    root = write_folder(tmp_path / "images", [large] * 24)
    for mode in "auto", "process":  # The pixels take 21.1 MiB.
        remedy = advice_on(ImageFolder(root, training()), num_workers=1, worker_mode=mode)
        assert remedy.line == 'cache="24MiB"'
