"""The ImageNet pipelines of timm and torchvision, and two that people build on them."""

import torch
from torch.utils.data import Dataset

from ordinary import data, project_data
from ordinary.setting import project
from ordinary.vision import MEAN, STD, batch_size, crop_size, imagenet_recipe


def _folder(setting):
    return project_data.image_folder(setting, setting.count(12, 256, 256, 1024))


def _timm(setting, **recipe):
    """With the defaults of timm's scripts, whose loaders give uint8 to a prefetcher."""
    from timm.data import create_dataset, create_loader

    with setting.patched():
        prefetcher = create_loader(
            create_dataset("", str(_folder(setting)), is_training=recipe["is_training"]),
            input_size=(3, crop_size(setting), crop_size(setting)),
            batch_size=batch_size(setting),
            device=torch.device("cpu"),
            **recipe,
            **{"persistent_workers": False, **setting.options},
        )
    return setting.train(prefetcher.loader)  # What the prefetcher adds runs on the GPU.


@project("timm, RandAugment and mixup", needs="timm")
def timm_rand_augment(setting):
    from timm.data import FastCollateMixup

    mixup = FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0, label_smoothing=0.1)
    recipe = {"auto_augment": "rand-m9-mstd0.5-inc1", "interpolation": "random"}
    return _timm(setting, is_training=True, collate_fn=mixup, **recipe)


@project("timm, ColorJitter", needs="timm")
def timm_color_jitter(setting):
    return _timm(setting, is_training=True, color_jitter=0.4, interpolation="random")


@project("timm, validation", needs="timm")
def timm_validation(setting):
    return _timm(setting, is_training=False, crop_pct=0.875, interpolation="bicubic")


class Preset:
    """torchvision's reference scripts hide each Compose in a class like this one."""

    def __init__(self, on_pillow, on_floats=()):
        from torchvision import transforms as T

        to_floats = [T.PILToTensor(), T.ConvertImageDtype(torch.float), T.Normalize(MEAN, STD)]
        self.transforms = T.Compose([*on_pillow, *to_floats, *on_floats])

    def __call__(self, image):
        return self.transforms(image)


def over_image_folder(setting, transform, shuffle):
    from torchvision.datasets import ImageFolder

    dataset = ImageFolder(_folder(setting), transform)
    return setting.train(setting.DataLoader(dataset, batch_size(setting), shuffle=shuffle))


@project("torchvision, validation preset", needs="torchvision")
def validation_preset(setting):
    from torchvision import transforms as T

    crop = crop_size(setting)
    preset = Preset([T.Resize(crop * 8 // 7, antialias=True), T.CenterCrop(crop)])
    return over_image_folder(setting, preset, shuffle=False)


@project("torchvision, weights.transforms()", needs="torchvision")
def transforms_of_weights(setting):
    from torchvision.models import ResNet50_Weights

    sizes = setting.count({"crop_size": 32, "resize_size": 34}, {}, {})
    transform = ResNet50_Weights.IMAGENET1K_V2.transforms(**sizes)
    return over_image_folder(setting, transform, shuffle=False)


@project("torchvision, TrivialAugment preset", needs="torchvision")
def training_preset(setting):
    from torchvision import transforms as T

    steps = [
        T.RandomResizedCrop(crop_size(setting), antialias=True),
        T.RandomHorizontalFlip(0.5),
        T.TrivialAugmentWide(interpolation=T.InterpolationMode.BILINEAR),
    ]
    return over_image_folder(setting, Preset(steps, [T.RandomErasing(0.1)]), shuffle=True)


def own_dataset(setting):
    from PIL import Image

    class Photographs(Dataset):
        def __init__(self, paths, transform):
            self.paths, self.transform = paths, transform

        def __len__(self):
            return len(self.paths)

        def __getitem__(self, index):
            image = Image.open(self.paths[index]).convert("RGB")
            return self.transform(image), index % data.CLASSES

    return Photographs(sorted(map(str, _folder(setting).glob("*/*"))), imagenet_recipe(setting))


@project("An own class, ImageNet recipe", needs="torchvision")
def own_class(setting):
    loader = setting.DataLoader(own_dataset(setting), batch_size(setting), shuffle=True)
    return setting.train(loader)


@project("torchdata, StatefulDataLoader", needs="torchdata torchvision")
def stateful(setting):
    from torchdata import stateful_dataloader

    with setting.patched():
        loader = stateful_dataloader.StatefulDataLoader(
            own_dataset(setting), batch_size(setting), shuffle=True, **setting.options
        )
        return setting.train(loader)
