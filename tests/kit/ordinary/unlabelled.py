"""Pipelines that learn without class labels: diffusion, and self-supervision."""

import random

import torch

from ordinary import project_data, text
from ordinary.setting import project
from ordinary.vision import crop_size


@project("diffusers, text to image", needs="datasets torchvision transformers")
def text_to_image(setting):
    from datasets import load_from_disk
    from torchvision import transforms as T

    tokenizer, side = text.load_tokenizer(setting), setting.count(32, 512, 512)
    recipe = T.Compose(
        [
            T.Resize(side, interpolation=T.InterpolationMode.LANCZOS),
            T.RandomCrop(side),
            T.RandomHorizontalFlip(),
            T.ToTensor(),
            T.Normalize([0.5], [0.5]),
        ]
    )

    def prepare(rows):
        images = [image.convert("RGB") for image in rows["image"]]
        rows["pixel_values"] = [recipe(image) for image in images]
        captions = [it if isinstance(it, str) else random.choice(it) for it in rows["text"]]
        padding = {"max_length": 77, "padding": "max_length", "truncation": True}
        rows["input_ids"] = tokenizer(captions, **padding, return_tensors="pt").input_ids
        return rows

    def collate(samples):
        pixels = torch.stack([sample["pixel_values"] for sample in samples])
        return {
            "pixel_values": pixels.to(memory_format=torch.contiguous_format).float(),
            "input_ids": torch.stack([sample["input_ids"] for sample in samples]),
        }

    table = load_from_disk(project_data.captioned_images(setting, setting.count(12, 64, 64, 192)))
    dataset = table.with_transform(prepare)
    loader = setting.DataLoader(dataset, setting.count(4, 16, 16), shuffle=True, collate_fn=collate)
    return setting.train(loader)


def _lightly(setting, transform, count, samples_in_a_batch):
    from lightly.data import LightlyDataset

    folder = project_data.image_folder(setting, setting.count(12, count, count))
    dataset = LightlyDataset(str(folder), transform=transform)
    loader = setting.DataLoader(dataset, samples_in_a_batch, shuffle=True, drop_last=True)
    return setting.train(loader)


@project("lightly, SimCLR's two views", needs="lightly")
def two_views(setting):
    from lightly.transforms import SimCLRTransform

    return _lightly(setting, SimCLRTransform(crop_size(setting)), 96, setting.count(4, 16, 16))


@project("lightly, DINO", needs="lightly")
def dino(setting):
    from lightly.transforms import DINOTransform

    crops = setting.count({"global_crop_size": 32, "local_crop_size": 16}, {}, {})
    return _lightly(setting, DINOTransform(**crops), 48, setting.count(4, 8, 8))
