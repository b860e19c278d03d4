"""ImageFolder's files are opened ahead on a real mount with latency."""

import pytest
from drive_kit import counts_of, slow_drive
from image_kit import jpegs, training, write_folder
from loader_kit import StockLoader, eventually, same_as_torch
from torch.utils.data import ConcatDataset, Subset
from torchvision.datasets import ImageFolder

import fastloader

pytestmark = [pytest.mark.imports("torchvision"), pytest.mark.posix]

FILES = 96


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_folder(tmp_path_factory.mktemp("images"), jpegs(8) * (FILES // 8))


def halves(root):
    whole = ImageFolder(root, training())
    return ConcatDataset([Subset(whole, range(first, FILES, 2)) for first in range(2)])


@pytest.mark.parametrize(
    ("lane", "slow", "options"),
    [
        ("native", "opens", {}),
        ("native", "reads", {}),
        ("process", "opens", {"worker_mode": "process"}),
        ("inline", "opens", {}),
        ("inline", "reads", {}),
    ],
)
def test_the_batches_are_torchs_and_no_file_stays_open(lane, slow, options, folder):
    def program(make):
        dataset = halves(folder if make is StockLoader else drive)
        loader = make(dataset, 16, shuffle=True, num_workers=0 if lane == "inline" else 1)
        return [*loader, *loader, next(iter(loader))]

    with slow_drive(folder, 5, slow) as drive, same_as_torch(program, **options) as loader:
        stats = loader.stats()
        assert (stats.lane, stats.shortcuts["slow drive"]) == (lane, "used")
        assert not stats.refreshes and counts_of(drive).most_at_once > 4
        assert eventually(lambda: counts_of(drive).open_now == 0)


def test_a_missing_file_fails_its_own_batch(tmp_path):
    write_folder(tmp_path, jpegs(8) * (FILES // 8))
    with slow_drive(tmp_path, 5) as drive:
        dataset = ImageFolder(drive, training())
        dataset.samples[70] = f"{drive}/gone.jpg", 0
        with fastloader.DataLoader(dataset, 16, num_workers=2) as loader:
            batches = iter(loader)
            assert all(next(batches) for _ in range(4))
            with pytest.raises(FileNotFoundError, match="gone"):
                next(batches)
            assert len([*batches]) == 1 and loader.stats().shortcuts["slow drive"] == "used"


def test_a_fast_drive_is_left_alone(folder):
    with fastloader.DataLoader(halves(folder), 16, num_workers=2) as loader:
        assert len([*loader]) == 6 and "slow drive" not in loader.stats().shortcuts
