"""Photographs on a FUSE mount that has no cache, and takes 10 ms for each open.

The target is 80% of the same job on a local disk. The mount's own work runs on the same CPUs, and
its row without a wait shows what that costs.
"""

from functools import partial

import image_inputs
import pytest
import torch
from drive_kit import slow_drive
from harness import WORKERS, drain
from image_peers import BATCH, Files
from peers import PERSISTENT
from PIL import Image
from test_images import recipe, torchvision

import fastloader

WAIT_MS = 10
LOCAL, NO_WAIT = "limit: fastloader on a local disk", "limit: fastloader on the mount with no wait"


def image_folder(root):
    return torchvision.datasets.ImageFolder(root, recipe("training"))


def own_class(root):
    transform = recipe("training")
    return Files(image_folder(root).samples, lambda it: transform(Image.open(it).convert("RGB")))


JOBS = {
    "ImageFolder": (image_folder, "auto"),
    "ImageFolder in processes": (image_folder, "process"),
    "An own class": (own_class, "auto"),
}


def epochs(job, roots, clock, name):
    make, mode = JOBS[job]
    dataset, options = make(roots[name]), {"shuffle": True, "num_workers": WORKERS}
    if name == PERSISTENT:
        # Its rate is the same over a third of the files, which takes long enough.
        dataset = torch.utils.data.Subset(dataset, range(0, len(dataset), 3))
        loader = torch.utils.data.DataLoader(dataset, BATCH, persistent_workers=True, **options)
        next(iter(loader))  # A whole epoch would warm nothing more.
    else:
        drain(loader := fastloader.DataLoader(dataset, BATCH, worker_mode=mode, **options))
    clock.measure(partial(drain, loader), samples=len(dataset), warmup=0)
    if name == "fastloader":
        stats = loader.stats()
        assert stats.shortcuts["slow drive"] == "used" and stats.worker_starts == 1, stats
        clock.note(f"the {stats.lane} lane")


@pytest.mark.parametrize("job", JOBS)
def test_slow_opens(compare, job):
    folder = image_inputs.image_folder()
    with slow_drive(folder, WAIT_MS) as slow, slow_drive(folder, 0) as quick:
        roots = {"fastloader": slow, PERSISTENT: slow, LOCAL: folder, NO_WAIT: quick}
        title = f"{job}, on a mount that takes {WAIT_MS} ms for each open"
        compare(title, (partial(epochs, job, roots), list(roots)), rounds=3)
