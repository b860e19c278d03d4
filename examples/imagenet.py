"""The standard ImageNet recipes. Only the import differs from a torch script.

python examples/imagenet.py [FOLDER]    # FOLDER has train/ and val/, with a folder for each class
"""

import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torchvision import datasets, transforms

from fastloader import DataLoader


def make_folder(root, count=96):
    for part in ("train", "val"):
        for number in range(count):
            (folder := Path(root, part, f"class{number % 4}")).mkdir(parents=True, exist_ok=True)
            coarse = np.random.randint(0, 256, (30, 40, 3), np.uint8)
            Image.fromarray(coarse).resize((500, 375)).save(folder / f"{number}.jpg", quality=95)
    return root


def main(root):
    finish = [
        transforms.ToTensor(),
        transforms.Normalize(mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225]),
    ]
    recipes = {
        "train": [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), *finish],
        "val": [transforms.Resize(256), transforms.CenterCrop(224), *finish],
    }
    for part, steps in recipes.items():
        dataset = datasets.ImageFolder(Path(root, part), transforms.Compose(steps))
        sums = []
        for kind in (torch.utils.data.DataLoader, DataLoader):
            torch.manual_seed(0)
            loader = kind(dataset, batch_size=32, shuffle=part == "train", num_workers=2)
            started = time.perf_counter()
            sums.append([images[:, :, ::16].sum().item() for images, _ in loader])
            rate = len(dataset) / (time.perf_counter() - started)
            print(f"{part}, {kind.__module__.partition('.')[0]}: {rate:.0f} images a second")
        print(f"the same batches: {sums[0] == sums[1]}")
    print(loader.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(sys.argv[1] if sys.argv[1:] else make_folder(folder))
