"""Unchanged torchvision programs on photographs."""

import itertools
from functools import partial

import image_inputs
import pytest
import torch
from harness import AS_RUN, WORKERS, drain
from image_inputs import IMAGES, SMALL_IMAGES
from image_peers import BATCH, CROP, MEAN, PEERS, RESIZE, STD, Files, entropy_decoding
from peers import PERSISTENT
from PIL import Image

import fastloader

torchvision = pytest.importorskip("torchvision")
transforms = torchvision.transforms

LOADERS = ["fastloader", AS_RUN, PERSISTENT]
LIMIT = "limit: libjpeg's entropy decoding alone"


def recipe(name):
    steps = [transforms.RandomResizedCrop(CROP), transforms.RandomHorizontalFlip()]
    if name == "validation":
        steps = [transforms.Resize(RESIZE), transforms.CenterCrop(CROP)]
    steps += [transforms.RandAugment()] * (name == "RandAugment")
    return transforms.Compose([*steps, transforms.ToTensor(), transforms.Normalize(MEAN, STD)])


def folder(name):
    return torchvision.datasets.ImageFolder(image_inputs.image_folder(), recipe(name))


def own_class():
    transform = recipe("training")
    return Files(
        folder("training").samples, lambda path: transform(Image.open(path).convert("RGB"))
    )


def small_images():
    kind = torchvision.datasets.CIFAR10
    steps = [transforms.RandomCrop(32, padding=4), transforms.RandomHorizontalFlip()]
    steps += [transforms.ToTensor(), transforms.Normalize(MEAN, STD)]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torchvision.datasets.cifar, "check_integrity", lambda *_: True)
        return kind(image_inputs.cifar_folder(kind), transform=transforms.Compose(steps))


def loader_of(name, dataset, batch_size):
    kind = fastloader.DataLoader if name == "fastloader" else torch.utils.data.DataLoader
    options = {"shuffle": True, "num_workers": WORKERS, "persistent_workers": name == PERSISTENT}
    loader = kind(dataset, batch_size, **options)
    if name == "fastloader":
        firsts = []
        for each in (loader, loader_of(AS_RUN, dataset, batch_size)):
            torch.manual_seed(0)
            firsts.append(
                [batch["jpg" if type(batch) is dict else 0] for batch in itertools.islice(each, 4)]
            )
        torch.testing.assert_close(*firsts, rtol=0, atol=0)
    return loader


def note_lane(clock, loader):
    if stats := getattr(loader, "stats", lambda: None)():
        assert stats.shortcuts["torchvision"].startswith("used") and not stats.native_fallbacks
        clock.note(f"the {stats.lane} lane")


def epochs(dataset, batch_size, clock, name):
    loader = loader_of(name, dataset, batch_size)
    clock.measure(partial(drain, loader), samples=len(dataset))
    note_lane(clock, loader)


def first_batch(dataset, batch_size, clock, name):
    """After a whole epoch. The rest of each is taken untimed."""
    loader = loader_of(name, torch.utils.data.Subset(dataset, range(6 * batch_size)), batch_size)
    drain(loader)
    for _ in clock.rounds():
        clock.start()
        next(batches := iter(loader))
        clock.stop()
        drain(batches)
    note_lane(clock, loader)


def peer(samples, is_training, clock, name):
    batches = PEERS[name](samples, is_training)
    assert sum(len(images) for images, _ in batches) == IMAGES
    clock.measure(partial(drain, batches), samples=IMAGES, warmup=0)


def limit(samples, clock, _):
    clock.measure(entropy_decoding(samples), samples=IMAGES)


@pytest.mark.parametrize("name", ["training", "validation"])
def test_image_folder(compare, name):
    dataset = folder(name)
    compare(
        f"ImageFolder of photographs, the {name} recipe",
        (partial(epochs, dataset, BATCH), LOADERS),
        (partial(peer, dataset.samples, name == "training"), list(PEERS)),
        (partial(limit, dataset.samples), LIMIT),
    )


PROGRAMS = {
    "ImageFolder of photographs, with RandAugment": (partial(folder, "RandAugment"), BATCH),
    "The user's own class of photographs, the training recipe": (own_class, BATCH),
    f"{SMALL_IMAGES:,} CIFAR-sized images: crop, flip and normalise": (small_images, 128),
}


@pytest.mark.parametrize("workload", PROGRAMS)
def test_other_programs(compare, workload):
    make, batch_size = PROGRAMS[workload]
    compare(workload, (partial(epochs, make(), batch_size), LOADERS))


FIRST_BATCHES = {
    f"ImageFolder of photographs, the {name} recipe": (partial(folder, name), BATCH)
    for name in ("training", "validation")
} | PROGRAMS


@pytest.mark.parametrize("workload", FIRST_BATCHES)
def test_first_batch(compare, workload):
    make, batch_size = FIRST_BATCHES[workload]
    timed = partial(first_batch, make(), batch_size)
    compare(f"{workload}: a later epoch's first batch", (timed, LOADERS), rounds=9)


def tar_ours(shards, clock, name):
    dataset = fastloader.RecordDataset(shards, transform={"jpg": recipe("training"), "cls": int})
    epochs(dataset, BATCH, clock, name)


def tar_webdataset(shards, clock, name):
    import webdataset

    samples = webdataset.WebDataset(shards, shardshuffle=len(shards)).shuffle(100)
    samples = samples.decode("pil").to_tuple("jpg", "cls").map_tuple(recipe("training"), int)
    options = {"num_workers": WORKERS, "persistent_workers": "persistent" in name}
    loader = torch.utils.data.DataLoader(samples, BATCH, **options)
    assert sum(len(images) for images, _ in loader) == IMAGES
    clock.note("a shuffle buffer of 100")
    clock.measure(partial(drain, loader), samples=IMAGES, warmup=0)


def test_tar(compare):
    shards, theirs = (
        image_inputs.tar_shards(),
        [f"{AS_RUN}, over webdataset", "webdataset, persistent"],
    )
    compare(
        "The photographs in tar shards through RecordDataset, the training recipe; "
        "different orders: a full shuffle against webdataset's buffer of 100",
        (partial(tar_ours, shards), "fastloader"),
        (partial(tar_webdataset, shards), theirs),
        (partial(limit, folder("training").samples), LIMIT),
    )
