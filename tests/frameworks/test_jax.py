"""JAX takes NumPy batches, and on the CPU may go on reading their memory."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from loader_kit import Calls

import fastloader

pytestmark = pytest.mark.imports("jax")

VALUES = np.random.default_rng(0).normal(size=(40, 64, 512)).astype(np.float32)


def sample(index):
    return {"x": VALUES[index], "index": index}


@pytest.mark.parametrize("lane", ["inline", "process", "thread", "native"])
def test_batches_reach_jax_and_stay_valid_there(lane):
    dataset = Calls(sample, len(VALUES))
    if lane == "native":
        dataset = fastloader.ArrayDataset({"x": VALUES, "index": np.arange(len(VALUES))})
    loader = fastloader.DataLoader(
        dataset,
        batch_size=4,
        shuffle=True,
        num_workers=0 if lane == "inline" else 2,
        worker_mode="thread" if lane == "thread" else "auto",
        collate_fn=fastloader.numpy_collate,
    )
    largest, held = jax.jit(lambda batch: jnp.max(batch["x"], axis=(1, 2))), []
    for _ in range(3):
        for batch in loader:
            assert type(batch["x"]) is type(batch["index"]) is np.ndarray
            assert not batch["x"].flags.owndata
            held.append((jax.device_put(batch), largest(batch)))
    assert loader.stats().lane == lane
    loader.close()
    del batch, loader
    gc.collect()
    for on_device, result in held:
        expected = VALUES[np.asarray(on_device["index"])]
        np.testing.assert_array_equal(on_device["x"], expected)
        np.testing.assert_array_equal(result, expected.max(axis=(1, 2)))


def test_a_collection_in_a_worker_does_not_end_it():
    dataset = Calls(lambda _: len([[] for _ in range(20_000)]), 2)
    with fastloader.DataLoader(dataset, num_workers=1) as loader:
        assert list(loader) == list(loader)
        assert loader.stats().pass_starts[-1].way == "kept"
