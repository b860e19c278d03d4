"""Every loader over one map-style dataset, in order. Each can be iterated once for each epoch."""

import contextlib
import itertools

import numpy as np
import pytest
import torch
from harness import AS_RUN, WORKERS
from torch.utils.data import BatchSampler, default_collate

import fastloader


class Fetch:
    """A whole batch in one task, which is the fastest way to use the pipeline libraries."""

    def __init__(self, dataset, collate):
        self.dataset, self.collate = dataset, collate

    def __call__(self, indices):
        if hasattr(self.dataset, "__getitems__"):
            return self.collate(self.dataset.__getitems__(indices))
        return self.collate([self.dataset[index] for index in indices])


class Epochs:
    def __init__(self, one_epoch):
        self._one_epoch = one_epoch

    def __iter__(self):
        return iter(self._one_epoch())


def _index_batches(dataset, batch_size):
    return list(BatchSampler(range(len(dataset)), batch_size, drop_last=False))


def _like_torch(kind, **options):
    return lambda dataset, batch_size, collate, workers: kind(
        dataset, batch_size, collate_fn=collate, **{"num_workers": workers, **options}
    )


def stack_with_numpy(samples):
    """Faster than default_collate on large samples: it gets huge pages, and starts no threads."""
    first = samples[0]
    if isinstance(first, dict):
        return {key: stack_with_numpy([sample[key] for sample in samples]) for key in first}
    if isinstance(first, tuple):
        return [stack_with_numpy(column) for column in zip(*samples, strict=True)]
    return torch.from_numpy(
        np.stack([s.numpy() for s in samples] if torch.is_tensor(first) else samples)
    )


def _stateful(dataset, batch_size, collate, workers):
    kind = pytest.importorskip("torchdata.stateful_dataloader").StatefulDataLoader
    options = {"num_workers": workers, "persistent_workers": True}
    return kind(dataset, batch_size, collate_fn=collate, **options)


def _nodes(dataset, batch_size, collate, workers):
    nodes = pytest.importorskip("torchdata.nodes")
    source = nodes.IterableWrapper(_index_batches(dataset, batch_size))
    return nodes.Loader(nodes.ParallelMapper(source, Fetch(dataset, collate), num_workers=workers))


def _spdl(dataset, batch_size, collate, workers):
    builder = pytest.importorskip("spdl.pipeline").PipelineBuilder

    def one_epoch():
        stages = builder().add_source(_index_batches(dataset, batch_size))
        stages = stages.pipe(Fetch(dataset, collate), concurrency=workers, output_order="input")
        pipeline = stages.add_sink(workers).build(num_threads=workers)
        with pipeline.auto_stop():
            yield from pipeline

    return Epochs(one_epoch)


def _grain(dataset, batch_size, collate, workers):
    grain = pytest.importorskip("grain")
    batches = grain.MapDataset.source(_index_batches(dataset, batch_size))
    options = grain.ReadOptions(num_threads=workers, prefetch_buffer_size=2 * workers)
    return batches.map(Fetch(dataset, collate)).to_iter_dataset(options)


PERSISTENT = "torch, 2 persistent workers"
STACKING = ", np.stack"
_LOADERS = {
    "fastloader": _like_torch(fastloader.DataLoader),
    AS_RUN: _like_torch(torch.utils.data.DataLoader),
    "torch, 0 workers": _like_torch(torch.utils.data.DataLoader, num_workers=0),
    PERSISTENT: _like_torch(torch.utils.data.DataLoader, persistent_workers=True),
    "torchdata, StatefulDataLoader": _stateful,
    "torchdata, nodes on threads": _nodes,
    "SPDL": _spdl,
    "Grain, threads": _grain,
}
ON_THREADS = ["torchdata, nodes on threads", "SPDL", "Grain, threads"]
# For a workload with a collate_fn of its own, and for one where that is the loader's to choose.
PLAIN_PEERS = [name for name in _LOADERS if name != "fastloader"]
PEERS = [*PLAIN_PEERS, "torch, 0 workers" + STACKING, PERSISTENT + STACKING]


@contextlib.contextmanager
def loader_of(contender, dataset, batch_size, collate=None, workers=WORKERS):
    """The contender's name may go on after one of those above."""
    if collate is None:
        stacks = STACKING in contender or contender.startswith(tuple(ON_THREADS))
        collate = stack_with_numpy if stacks else default_collate
    make = next(make for name, make in _LOADERS.items() if contender.startswith(name))
    loader = make(dataset, batch_size, collate, workers)
    try:
        yield loader
    finally:
        getattr(loader, "close", lambda: None)()


def check_batches(loader, dataset, batch_size, collate=default_collate, count=None):
    """Fails unless an epoch, or its first `count` batches, holds the dataset's samples in order."""
    expected = map(Fetch(dataset, collate), _index_batches(dataset, batch_size))
    for batch, wanted in itertools.islice(zip(loader, expected, strict=True), count):
        torch.testing.assert_close(torch.utils.data.default_convert(batch), wanted, rtol=0, atol=0)
