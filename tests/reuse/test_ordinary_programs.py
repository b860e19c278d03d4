"""Each ordinary program gives torch's batches, and keeps its workers."""

import functools
import os

import numpy as np
import pytest
import torch
from loader_kit import Calls, StockLoader, describe, seed_all
from ordinary import PROGRAMS, Setting, Watcher
from requirements import require

import fastloader

pytestmark = pytest.mark.imports()  # Each case asks for its own libraries.

EPOCHS = 4
BUILD_THEIR_LOADER = ("timm's create_loader", "Hugging Face Trainer")


class Recording(Watcher):
    def __init__(self):
        self.batches = []

    def epochs(self):
        yield from range(EPOCHS)

    def step(self, batch):
        self.batches.append(batch)
        return True


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


def compare(name, folder, kind=fastloader.DataLoader):
    """Returns the stats of fastloader's training loader."""
    require(*PROGRAMS[name].needs)
    results, loaders = [], []
    for each in (StockLoader, kind):
        seed_all(0)
        setting = Setting(each, folder, Recording(), {"num_workers": 2})
        loaders.append(PROGRAMS[name].run(setting))
        results.append([describe(setting.watcher.batches), describe(torch.get_rng_state())])
        assert len(setting.watcher.batches) >= 3 * EPOCHS
    assert results[1] == results[0]
    stats = loaders[1].stats()
    loaders[1].close()
    return stats


@pytest.mark.parametrize("name", PROGRAMS)
def test_with_default_arguments(name, folder, recwarn):
    stats = compare(name, folder)
    repeats = [each for each in recwarn if "Each worker of this DataLoader" in str(each.message)]
    assert len(repeats) == ("albumentations" in name)  # The next test shows that it is true.
    lane = "native" if name == "ImageFolder, v1 transforms" else "process"
    ways = {start.way for start in stats.pass_starts[1:]}
    assert (stats.lane, ways) == (lane, {"kept"}), stats.refreshes


def test_albumentations_repeats_its_augmentations_in_torchs_forked_workers():
    os.environ.setdefault("NO_ALBUMENTATIONS_UPDATE", "1")
    library = pytest.importorskip("albumentations")
    crop, image = library.Compose([library.RandomCrop(4, 4)], seed=137), np.random.rand(99, 99, 3)
    dataset = Calls(lambda _: crop(image=image.astype("f4"))["image"])
    first, second, third, _ = StockLoader(dataset, 2, num_workers=2)
    assert torch.equal(first, second) and not torch.equal(first, third)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in BUILD_THEIR_LOADER])
def test_under_the_promise(name, folder):
    stats = compare(name, folder, functools.partial(fastloader.DataLoader, reuse_workers="always"))
    assert stats.worker_starts == 1, stats.refreshes
    if name == "Streaming Parquet":
        assert "set_epoch" in stats.lookahead
    else:
        assert stats.passes_loaded_ahead >= EPOCHS - 3, stats.lookahead
