"""Every loader over one map-style dataset, in order. Each can be iterated once for each epoch."""

import contextlib
import itertools

import pytest
import torch
from harness import WORKERS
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


CONTENDERS = {
    "fastloader": _like_torch(fastloader.DataLoader),
    "torch, 0 workers": _like_torch(torch.utils.data.DataLoader, num_workers=0),
    "torch, 2 persistent workers": _like_torch(
        torch.utils.data.DataLoader, persistent_workers=True
    ),
    "torchdata, StatefulDataLoader": _stateful,
    "torchdata, nodes on threads": _nodes,
    "SPDL": _spdl,
    "Grain, threads": _grain,
}


@contextlib.contextmanager
def loader_of(contender, dataset, batch_size, collate=default_collate, workers=WORKERS):
    loader = CONTENDERS[contender](dataset, batch_size, collate, workers)
    try:
        yield loader
    finally:
        getattr(loader, "close", lambda: None)()


def check_batches(loader, dataset, batch_size, collate=default_collate, count=None):
    """Fails unless an epoch, or its first `count` batches, holds the dataset's samples in order."""
    expected = map(Fetch(dataset, collate), _index_batches(dataset, batch_size))
    for batch, wanted in itertools.islice(zip(loader, expected, strict=True), count):
        torch.testing.assert_close(torch.utils.data.default_convert(batch), wanted, rtol=0, atol=0)
