"""JAX on one .npy file a record: NumPy batches in a seeded order, stopped and resumed.

python examples/jax_records.py [FOLDER]

For ArrayRecord files, the dataset is fastloader.RecordDataset(files, dtype="float32", shape=...).
"""

import itertools
import json
import sys
import tempfile

import jax
import jax.numpy as jnp
import numpy as np
import torch

import fastloader


def make_loader(folder):
    return fastloader.DataLoader(
        fastloader.FileDataset(folder),
        batch_size=5,
        shuffle=True,
        generator=torch.Generator().manual_seed(0),
        num_workers=2,  # C++ threads here, so JAX's process is never forked.
        collate_fn=fastloader.numpy_collate,
    )


@jax.jit
def step(mean, batch):
    gradient = jax.grad(lambda mean: jnp.square(batch - mean).mean())(mean)
    return mean - 0.1 * gradient


def train(mean, batches):
    for batch in batches:
        mean = step(mean, batch)
    return mean


def make_files(folder):
    for number in range(60):
        np.save(f"{folder}/{number}.npy", np.random.normal(3, 1, (10, 50, 99)).astype(np.float32))
    return folder


def main(folder):
    print(f"in one go: {train(0.0, make_loader(folder)):.6f}")

    loader = make_loader(folder)
    mean = train(0.0, itertools.islice(loader, 5))
    checkpoint = json.dumps(loader.state_dict())

    loader = make_loader(folder)
    loader.load_state_dict(json.loads(checkpoint))
    print(f"resumed:   {train(mean, loader):.6f}")
    print(loader.stats())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1] if sys.argv[1:] else make_files(scratch))
