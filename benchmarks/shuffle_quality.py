"""What ChunkShuffleSampler costs a model on its worst input: data that is sorted by class.

Run `python benchmarks/shuffle_quality.py`. It prints the table of docs/shuffling.md.
"""

import tempfile
from pathlib import Path

import h5py
import numpy as np
import torch
from torch import nn

import fastloader

CLASSES, CLUSTERS, FEATURES = 10, 4, 32
SAMPLES, CHUNK, BATCH = 40_000, 200, 64
EPOCHS, SEEDS = 2, range(5)
BUDGETS = 0.005, 0.02, 0.05, 0.1, 0.25, 0.5


def sorted_by_class(count, seed):
    """A class is several Gaussian clusters, so that no linear model will do."""
    centres = np.random.default_rng(0).normal(0, 0.6, (CLASSES, CLUSTERS, FEATURES))
    rng = np.random.default_rng(seed)
    labels = np.arange(count) * CLASSES // count
    points = centres[labels, rng.integers(CLUSTERS, size=count)] + rng.normal(
        size=(count, FEATURES)
    )
    return torch.tensor(points, dtype=torch.float32), torch.tensor(labels)


def accuracy(batches, train, test, seed, decays):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(FEATURES, 128), nn.ReLU(), nn.Linear(128, CLASSES))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9)
    for step, batch in enumerate(batches):
        if decays:
            optimizer.param_groups[0]["lr"] = 0.03 * (1 - step / len(batches))
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(train[0][batch]), train[1][batch]).backward()
        optimizer.step()
    return 100 * (model(test[0]).argmax(1) == test[1]).float().mean().item()


def row(name, mixed, order_of, train, test):
    """`order_of(seed, epoch)` gives the indices of an epoch."""
    runs = [
        [b for e in range(EPOCHS) for b in torch.as_tensor(order_of(seed, e)).split(BATCH)]
        for seed in SEEDS
    ]
    classes = np.mean([len(train[1][batch].unique()) for batches in runs for batch in batches])
    cells = [name, mixed, f"{classes:.1f}"]
    for decays in (True, False):
        scores = [accuracy(runs[seed], train, test, seed, decays) for seed in SEEDS]
        cells.append(f"{np.mean(scores):.1f} ± {np.std(scores, ddof=1):.1f}")
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def chunk_order(dataset):
    def order_of(seed, epoch):
        sampler = fastloader.ChunkShuffleSampler(dataset, seed=seed)
        sampler.set_epoch(epoch)
        return list(sampler)

    return order_of


def main():
    torch.set_num_threads(1)
    train, test = sorted_by_class(SAMPLES, 1), sorted_by_class(10_000, 2)
    print("| order | chunks mixed | classes in a batch | accuracy, decaying rate | constant rate |")
    print("| --- | --: | --: | --: | --: |")
    row("as stored", 1, lambda *_: range(SAMPLES), train, test)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "sorted.h5")
        with h5py.File(path, "w") as file:
            file.create_dataset("x", data=train[0], chunks=(CHUNK, FEATURES), compression=1)
        for share in BUDGETS:
            cache = fastloader.Cache(round(share * train[0].nbytes))
            dataset = fastloader.ArrayDataset(fastloader.open(path, "x", cache=cache))
            mixed = fastloader.ChunkShuffleSampler(dataset).buffer_chunks
            row(f"cache of {100 * share:g}% of the data", mixed, chunk_order(dataset), train, test)

    def true_shuffle(seed, epoch):
        return np.random.default_rng([seed, epoch]).permutation(SAMPLES)

    row("true shuffle", SAMPLES // CHUNK, true_shuffle, train, test)


if __name__ == "__main__":
    main()
