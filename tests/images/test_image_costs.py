"""The shortcut for torchvision describes no more than a loader uses."""

import pytest
import torch
from image_kit import jpegs, training, write_folder
from loader_kit import peak_bytes, same_as_torch
from torch.utils.data import ConcatDataset, Subset
from torchvision import datasets, transforms

import fastloader

pytestmark = pytest.mark.imports("torchvision")

FILES = 200_000


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    images = datasets.ImageFolder(
        write_folder(tmp_path_factory.mktemp("few"), jpegs(7)), training(16)
    )
    images.samples = [(images.samples[n % 7][0], n) for n in range(FILES)]
    return images


@pytest.mark.parametrize(("length", "lists"), [(16, 0), (FILES // 10, 1)])
def test_subsets_list_only_their_files_or_share_one_list(folder, length, lists):
    subsets = [Subset(folder, range(n, FILES, FILES // length)) for n in range(6)]
    loaders = [fastloader.DataLoader(subset, 8, num_workers=1) for subset in subsets]
    with fastloader.DataLoader(Subset(folder, [0]), num_workers=1) as first:
        list(first)  # For its imports.
    held_bytes = peak_bytes(lambda: [next(iter(loader)) for loader in loaders])
    assert held_bytes < (lists + 0.7) * 8 * FILES
    assert {loader.stats().lane for loader in loaders} == {"native"}


NESTS = {
    "negative indices": lambda images: Subset(images, [5, -1, 5, -FILES, 70_001]),
    "a subset of one": lambda images: Subset(Subset(images, range(9, FILES, 2)), torch.arange(9)),
    "joined": lambda images: ConcatDataset([Subset(images, [n, 3, -n]) for n in (1, 20)]),
    "of a join": lambda images: Subset(ConcatDataset([images, images]), [FILES + 1, 2, -1, 0]),
}


@pytest.mark.parametrize("nest", NESTS)
def test_a_small_part_of_a_large_folder_gives_what_torch_gives(folder, nest):
    def program(make):
        return list(make(NESTS[nest](folder), 2, shuffle=True, num_workers=2))

    with same_as_torch(program) as loader:
        assert loader.stats().lane == "native"


@pytest.mark.parametrize(("indices", "order"), [([0, FILES], [0, 1]), ([0, 1], [0, 2])])
def test_a_bad_index_fails_in_its_own_batch(folder, indices, order):
    with fastloader.DataLoader(Subset(folder, indices), sampler=order, num_workers=1) as loader:
        batches = iter(loader)
        assert next(batches)[1] == 0
        with pytest.raises(IndexError):
            next(batches)


@pytest.mark.parametrize("shape", [(3, 256, 256), (3, 2, 256)])
def test_a_mean_image_is_not_taken_apart_for_each_sample(tmp_path, shape):
    """The second has the shape of the ramp that a recipe's table is made from."""
    steps = transforms.Resize(shape[1:]), transforms.ToTensor()
    recipe = transforms.Compose([*steps, transforms.Normalize(torch.rand(shape), 0.5)])
    images = datasets.ImageFolder(write_folder(tmp_path, jpegs(4)), recipe)
    loader = same_as_torch(lambda make: list(make(images, 2)))
    assert "used in part: Normalize runs in Python" in loader.stats().shortcuts["torchvision"]
    assert peak_bytes(lambda: list(loader)) < 2 << 20
