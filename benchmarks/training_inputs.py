"""Datasets whose time goes to the user's own Python. Each sample's randomness follows its index."""

import itertools
import random
import re

import numpy as np
import torch
from harness import generated
from PIL import Image

PHOTOS, PHOTO_SIZE = 768, (500, 375)
MEAN, STD = np.float32([[124, 116, 104], [58, 57, 57]])[:, :, None, None]
WORD = re.compile(r"\w+|[^\w\s]")


def photos(size=PHOTO_SIZE):
    def write(folder):
        folder.mkdir(exist_ok=True)
        rng = np.random.default_rng(0)
        for number in range(PHOTOS):
            coarse = Image.fromarray(rng.integers(0, 216, (12, 16, 3), np.uint8))
            grain = rng.integers(0, 40, (size[1], size[0], 1), np.uint8)
            pixels = np.asarray(coarse.resize(size, Image.BILINEAR)) + grain
            Image.fromarray(pixels).save(folder / f"{number}.jpg", quality=90)

    folder = generated(f"photos-{size[0]}x{size[1]}", write)
    return [str(folder / f"{number}.jpg") for number in range(PHOTOS)]


class Photos:
    """A random resized crop, a flip and a normalisation, as for ImageNet."""

    def __init__(self, paths, side):
        self.paths, self.side = paths, side

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        luck = random.Random(index)
        with Image.open(self.paths[index]) as image:
            width, height = (round(extent * luck.uniform(0.4, 1)) for extent in image.size)
            left, top = luck.randint(0, image.width - width), luck.randint(0, image.height - height)
            box = left, top, left + width, top + height
            crop = image.resize((self.side, self.side), Image.BILINEAR, box)
        if luck.random() < 0.5:
            crop = crop.transpose(Image.FLIP_LEFT_RIGHT)
        pixels = np.asarray(crop).transpose(2, 0, 1).astype(np.float32, order="C")
        pixels -= MEAN
        pixels /= STD
        return pixels, index % 10


class Texts:
    """Documents of 20 to 500 words, tokenised when they are read."""

    def __init__(self, count):
        luck = random.Random(0)
        words = ["".join(letters) for letters in itertools.product("etaoinshrdlu", repeat=4)]
        self.vocabulary = {word: number for number, word in enumerate(words, 2)}
        lengths = (luck.randint(20, 500) for _ in range(count))
        self.texts = [" ".join(luck.choices(words, k=length)).title() + "." for length in lengths]

    def __len__(self):
        return len(self.texts)

    def __getitem__(self, index):
        words = WORD.findall(self.texts[index].lower())
        return [self.vocabulary.get(word, 1) for word in words], index % 2


def pad(samples):
    tokens = np.zeros((len(samples), max(len(ids) for ids, _ in samples)), np.int64)
    for row, (ids, _) in zip(tokens, samples, strict=True):
        row[: len(ids)] = ids
    batch = {"input_ids": tokens, "mask": tokens > 0, "labels": np.array([y for _, y in samples])}
    return {name: torch.from_numpy(values) for name, values in batch.items()}
