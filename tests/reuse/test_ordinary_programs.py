"""Each ordinary program gives torch's batches, and keeps its workers."""

import functools

import numpy as np
import pytest
import torch
from loader_kit import Calls, StockLoader
from ordinary import PROGRAMS, PROJECTS
from program_kit import EPOCHS, LARGE_PROJECTS, compare, later_ways, run

import fastloader

pytestmark = pytest.mark.imports()  # Each case asks for its own libraries.

BUILD_THEIR_LOADER = ("timm's create_loader", "Hugging Face Trainer")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("data")


@pytest.fixture(autouse=True)
def short_sleeps(request, monkeypatch):
    """After each pass over Parquet files, `datasets` gives Arrow's threads 5 s to end."""
    if "Parquet" in request.node.name:
        config = pytest.importorskip("datasets").config
        monkeypatch.setattr(config, "SLEEP_TIME_ON_THREADS_SHUTDOWN", 0.2, raising=False)


@pytest.fixture(scope="module")
def under_torch(folder):
    return functools.cache(lambda name: run(PROGRAMS[name], folder, StockLoader)[1])


@pytest.mark.parametrize("name", PROGRAMS)
def test_with_default_arguments(name, folder, under_torch, recwarn):
    stats = compare(PROGRAMS[name], folder, expected=under_torch(name))
    repeats = [each for each in recwarn if "Each worker of this DataLoader" in str(each.message)]
    assert len(repeats) == ("albumentations" in name)  # The next test shows that it is true.
    lane = "native" if name == "ImageFolder, v1 transforms" else "process"
    assert (stats.lane, {*later_ways(stats)}) == (lane, {"kept"}), stats.refreshes


@pytest.mark.parametrize(
    "name", [name for name, it in PROJECTS.items() if LARGE_PROJECTS.isdisjoint(it.needs)]
)
def test_a_projects_pipeline(name, folder):
    stats = compare(PROJECTS[name], folder)
    assert later_ways(stats) == ["kept"] * (EPOCHS - 1), stats.refreshes


def test_albumentations_repeats_its_augmentations_in_torchs_forked_workers():
    library = pytest.importorskip("albumentations")
    crop, image = library.Compose([library.RandomCrop(4, 4)], seed=137), np.random.rand(99, 99, 3)
    dataset = Calls(lambda _: crop(image=image.astype("f4"))["image"])
    first, second, third, _ = StockLoader(dataset, 2, num_workers=2)
    assert torch.equal(first, second) and not torch.equal(first, third)


@pytest.mark.parametrize("name", [name for name in PROGRAMS if name not in BUILD_THEIR_LOADER])
def test_under_the_promise(name, folder, under_torch):
    promising = functools.partial(fastloader.DataLoader, reuse_workers="always")
    stats = compare(PROGRAMS[name], folder, promising, under_torch(name))
    assert stats.worker_starts == 1, stats.refreshes
    if name == "Streaming Parquet":
        assert "set_epoch" in stats.lookahead
    else:
        assert stats.passes_loaded_ahead >= EPOCHS - 3, stats.lookahead
