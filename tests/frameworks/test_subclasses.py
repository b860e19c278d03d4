"""The loaders of PyG and MONAI, which subclass torch's."""

import numpy as np
import pytest
import torch
from loader_kit import describe, seed_all

import fastloader

if not hasattr(torch.jit, "script"):
    pytest.skip("neither imports beside a torch without TorchScript", allow_module_level=True)

import monai
import torch_geometric
from monai import transforms

pytestmark = pytest.mark.imports("monai", "torch_geometric")


def graphs():
    edges = torch.tensor([[0, 1], [1, 0]])
    return [
        torch_geometric.data.Data(x=torch.full((2 + i, 300), i), edge_index=edges, y=i / 2)
        for i in range(7)
    ]


def images():
    noise = transforms.RandGaussianNoised("image", prob=1)
    steps = transforms.Compose([transforms.EnsureTyped("image"), noise]).set_random_state(0)
    return monai.data.Dataset([{"image": np.full((1, 64, 64), i, "f")} for i in range(7)], steps)


def of_graphs(batch):
    return type(batch).__name__, describe(batch.to_dict()), batch.num_graphs


def of_images(batch):
    image = batch["image"]
    return type(image), image.tolist(), image.is_batch, len(monai.data.decollate_batch(batch))


CASES = {
    "pyg": (torch_geometric.loader.DataLoader, graphs, of_graphs),
    "monai": (monai.data.DataLoader, images, of_images),
    "monai with a thread": (monai.data.ThreadDataLoader, images, of_images),
}


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("name", CASES)
def test_patched_or_mixed_in_they_give_their_own_batches(name, workers):
    theirs, make_dataset, summary = CASES[name]

    def epochs(kind, **options):
        seed_all(0)
        loader = kind(make_dataset(), batch_size=2, shuffle=True, num_workers=workers, **options)
        return loader, [[summary(batch) for batch in loader] for _ in range(2)]

    class Mixed(theirs, fastloader.DataLoader):
        pass

    _, expected = epochs(theirs)
    mixed, found = epochs(Mixed, max_restarts=1)
    assert found == expected and mixed.max_restarts == 1
    fastloader.patch()
    try:
        patched, found = epochs(theirs)
    finally:
        fastloader.unpatch()
    assert found == expected and isinstance(patched, theirs)
    assert patched.stats().batches == mixed.stats().batches == 8
