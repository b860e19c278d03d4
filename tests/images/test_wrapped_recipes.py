"""Recipes that hide in a wrapper, in a preset, or in calls of torchvision's functions."""

import random

import pytest
import torch
from image_kit import MEAN, STD, epochs_like_torch, jpegs, picture, training, write_folder
from loader_kit import Calls
from torchvision import datasets, transforms
from torchvision.models import ResNet50_Weights
from torchvision.transforms import functional as F

from fastloader.shortcuts.decision import Reporter
from fastloader.shortcuts.images import shortcut
from fastloader.shortcuts.pillow import replacements

pytestmark = pytest.mark.imports("torchvision")


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"), jpegs(9))


class Preset:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, img):
        """As torchvision's reference scripts have it."""
        return self.inner(img)


class AsModule(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.steps = inner

    def forward(self, x):
        x = self.steps(x)
        return x


class Doubling(Preset):
    def __call__(self, img):
        return self.inner(img) * 2


class Choosing(Preset):
    inner = property(lambda self: training(8 + 4 * (random.random() < 2)), lambda self, _: None)


class Intercepting(Preset):
    def __getattribute__(self, name):
        return training(12) if name == "inner" else super().__getattribute__(name)


def hooked(module):
    module.register_forward_hook(lambda _, __, result: -result)
    return module


def of_weights(**options):
    return ResNet50_Weights.IMAGENET1K_V2.transforms(crop_size=24, resize_size=30, **options)


def lane_for(root, transform, **options):
    stats = epochs_like_torch(datasets.ImageFolder(root, transform), **options)
    return stats.lane, stats.shortcuts.get("torchvision")


@pytest.mark.parametrize(
    "transform",
    [Preset(training()), AsModule(training()), Preset(AsModule(of_weights())), of_weights()],
    ids=["plain", "module", "nested", "weights"],
)
def test_what_only_passes_an_image_on_is_looked_through(root, transform):
    assert lane_for(root, transform) == ("native", "used")
    assert lane_for(root, transform, num_workers=0) == ("inline", "used")


@pytest.mark.parametrize(
    "transform",
    [
        Doubling(training()),
        Choosing(training()),
        Intercepting(training()),
        hooked(AsModule(training())),
        hooked(of_weights()),
        transforms.Compose([transforms.PILToTensor(), of_weights()]),
    ],
    ids=lambda transform: type(transform).__name__,
)
def test_what_does_more_runs_as_written(root, transform):
    assert lane_for(root, transform)[0] == "process"


def test_a_preset_in_the_users_own_class_and_a_change_to_it():
    preset = of_weights()
    for size in (24, 20):
        preset.crop_size = [size]
        stats = epochs_like_torch(Calls(lambda index: preset(picture(50, 40, index)), 6))
        assert stats.shortcuts["torchvision"] == "used"


def test_a_patched_class_does_not_reach_a_preset(root, monkeypatch):
    monkeypatch.setattr(transforms.CenterCrop, "forward", lambda self, image: image.rotate(9))
    assert lane_for(root, of_weights())[0] == "process"


def random_call(dice):
    shape = dice.choice([1, 3, 3, 4]), dice.randint(1, 40), dice.randint(1, 40)
    pixels = torch.randint(256, shape, generator=torch.manual_seed(0), dtype=torch.uint8)
    interleaved = pixels.permute(1, 2, 0).contiguous().permute(2, 0, 1)
    pixels = dice.choice([pixels, interleaved, interleaved, pixels[:, ::2], pixels[None]])
    mean = dice.choice([MEAN, [0.5], [1, 2, 3], torch.tensor(MEAN), 0.5, torch.rand(shape)])
    std, inplace = dice.choice([STD, STD, [0.3], (1, 0, 1), torch.tensor(STD)]), dice.random() < 0.1
    image = picture(*shape[1:]).convert(dice.choice(["RGB", "RGB", "L", "P", "F"]))
    dtype = dice.choice([torch.float32, torch.float32, torch.float64, torch.uint8])
    return dice.choice(
        [
            lambda: F.normalize(pixels.to(dtype) / 1, mean, std, inplace),
            lambda: F.convert_image_dtype(pixels, dtype),
            lambda: F.to_tensor(image),
        ]
    )


def test_torchvisions_functions_give_its_bits_and_strides(monkeypatch):
    monkeypatch.setattr(replacements, "CHECKED_CALLS", 0)

    def outcome(call):
        try:
            return replacements.content(result := call()), result.stride()
        except Exception as error:
            return type(error)

    dice, used = random.Random(0), 0
    for case in range(400):
        theirs, notes = outcome(call := random_call(dice)), []
        with shortcut._Patching(None).patches(Reporter("torchvision", notes.append)):
            assert outcome(call) == theirs, case
        used += any(note.obstacle is None for note in notes)
    assert used > 60


@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_worker_can_still_script_a_transform():
    with shortcut._Patching(None).patches(Reporter("torchvision", lambda _: None)):
        scripted = torch.jit.script(transforms.Normalize(MEAN, STD))
    assert torch.equal(scripted(ones := torch.ones(3, 2, 2)), F.normalize(ones, MEAN, STD))
