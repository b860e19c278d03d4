"""The other loaders, each over a map-style dataset and a fixed list of batches of indices.

Each function returns something that can be iterated once an epoch. The thread-based ones load a
whole batch in a task, which is faster for all of them than a task a sample.
"""

from functools import partial

import numpy as np
import pytest
import torch
from harness import WORKERS


def shuffled_batches(count, batch_size):
    order = np.random.default_rng(0).permutation(count).tolist()
    return [order[first : first + batch_size] for first in range(0, count, batch_size)]


def _load(dataset, collate, indices):
    if hasattr(dataset, "__getitems__"):
        return collate(dataset.__getitems__(indices))
    return collate([dataset[index] for index in indices])


def torch_loader(dataset, batches, collate=None, workers=WORKERS, persistent=True):
    return torch.utils.data.DataLoader(
        dataset,
        batch_sampler=batches,
        collate_fn=collate,
        num_workers=workers,
        persistent_workers=persistent and workers > 0,
    )


def torchdata_nodes(dataset, batches, collate=np.stack, workers=WORKERS, method="thread"):
    nodes = pytest.importorskip("torchdata.nodes")
    load = partial(_load, dataset, collate)
    return nodes.Loader(
        nodes.ParallelMapper(nodes.IterableWrapper(batches), load, workers, method=method)
    )


class Spdl:
    """`executor` is a process pool, for work that holds the GIL."""

    def __init__(self, dataset, batches, collate=np.stack, workers=WORKERS, executor=None):
        self._builder = pytest.importorskip("spdl.pipeline").PipelineBuilder
        self._load = partial(_load, dataset, collate)
        self._batches, self._workers, self._executor = batches, workers, executor

    def __iter__(self):
        builder = self._builder().add_source(self._batches)
        builder.pipe(
            self._load, concurrency=self._workers, executor=self._executor, output_order="input"
        )
        pipeline = builder.add_sink(2 * self._workers).build(num_threads=self._workers)
        with pipeline.auto_stop():
            yield from pipeline


def grain_threads(dataset, batches, collate=np.stack, workers=WORKERS):
    grain = pytest.importorskip("grain")
    loaded = grain.MapDataset.source(batches).map(partial(_load, dataset, collate))
    return loaded.to_iter_dataset(grain.ReadOptions(workers, prefetch_buffer_size=2 * workers))
