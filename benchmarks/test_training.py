"""Workloads that are mostly the user's own code, which no loader can make faster."""

import contextlib
import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import peers
import pytest
import torch
from harness import WORKERS, drain
from torch import nn
from torch.utils.data import BatchSampler, default_collate

import fastloader

pytest.importorskip("PIL")
import training_inputs as inputs

JPEG = "JPEG decoding and augmentation in Python, batch 32"
TEXT = "Text tokenised in Python, with a padding collate_fn, batch 32"
TRAINING = "A whole training run: 8 short epochs of a small network, each with validation"
BATCH, EPOCHS = 32, 8

_fetch = None  # In a process of `pool_of`.


def _hold(fetch):
    global _fetch
    _fetch = fetch
    torch.set_num_threads(1)


def _fetch_as_numpy(indices):
    """Arrays go through a pipe faster than small tensors through shared memory."""
    batch = _fetch(indices)
    return {name: values.numpy() for name, values in batch.items()}


def _load_and_drop(indices):
    for index in indices:
        _fetch.dataset[index]


def pool_of(dataset, collate):
    context = multiprocessing.get_context("fork")
    return ProcessPoolExecutor(WORKERS, context, _hold, (peers.Fetch(dataset, collate),))


def index_batches(dataset):
    return list(BatchSampler(range(len(dataset)), BATCH, drop_last=False))


@contextlib.contextmanager
def spdl_on_processes(dataset, collate):
    builder = pytest.importorskip("spdl.pipeline").PipelineBuilder

    def one_epoch():
        stages = builder().add_source(index_batches(dataset))
        stages.pipe(_fetch_as_numpy, concurrency=2 * WORKERS, executor=pool, output_order="input")
        pipeline = stages.add_sink(WORKERS).build(num_threads=1)
        with pipeline.auto_stop():
            yield from pipeline

    with pool_of(dataset, collate) as pool:
        yield peers.Epochs(one_epoch)


def loader_of(contender, dataset, collate=None):
    options = {"collate_fn": collate, "num_workers": WORKERS}
    if contender == "SPDL, processes":
        return spdl_on_processes(dataset, collate)
    if contender == "fastloader, threads":
        return fastloader.DataLoader(dataset, BATCH, worker_mode="thread", **options)
    if contender == "fastloader, persistent":
        return fastloader.DataLoader(dataset, BATCH, persistent_workers=True, **options)
    return peers.loader_of(contender, dataset, BATCH, collate)


def epochs(make_dataset, collate, clock, contender):
    with loader_of(contender, dataset := make_dataset(), collate) as loader:
        peers.check_batches(loader, dataset, BATCH, collate or default_collate, count=4)
        clock.measure(lambda: drain(loader), samples=len(dataset))


def limit(make_dataset, load, clock, _):
    batches = index_batches(dataset := make_dataset())
    with pool_of(dataset, inputs.pad) as pool:
        epoch = partial(pool.map, load, batches, chunksize=len(batches) // (4 * WORKERS))
        clock.measure(lambda: drain(epoch()), samples=len(dataset))


OURS = ["fastloader", "fastloader, persistent"]


def test_jpeg(compare):
    def photos():
        return inputs.Photos(inputs.photos()[:384], 224)

    name = "limit: the dataset alone in 2 processes, with no batch made"
    names = [*OURS, "fastloader, threads", *peers.PEERS]
    compare(
        JPEG, (partial(epochs, photos, None), names), (partial(limit, photos, _load_and_drop), name)
    )


def _pad_and_drop(indices):
    _fetch(indices)


def test_text(compare):
    texts = partial(inputs.Texts, 3072)
    name = "limit: the dataset and collate_fn in 2 processes, with nothing sent"
    names = [*OURS, *peers.PLAIN_PEERS, "SPDL, processes"]
    compare(
        TEXT,
        (partial(epochs, texts, inputs.pad), names),
        (partial(limit, texts, _pad_and_drop), name),
    )


def train(training, validation):
    """The last validation loss."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(3, 16, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(1024, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(EPOCHS):
        for images, labels in training:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(images), labels).backward()
            optimizer.step()
        with torch.no_grad():
            loss = sum(nn.functional.cross_entropy(model(x), y).item() for x, y in validation)
    return loss


def make_splits():
    """The model gets one thread, so that it and the loader do not spin for each other's cores."""
    torch.set_num_threads(1)
    paths = inputs.photos((64, 48))
    return inputs.Photos(paths[:640], 32), inputs.Photos(paths[640:], 32)


def training_run(clock, contender):
    """Making the loaders and stopping their workers is part of the run."""
    splits = make_splits()
    expected_loss = train(*(torch.utils.data.DataLoader(split, BATCH) for split in splits))

    def run():
        with (
            loader_of(contender, splits[0]) as training,
            loader_of(contender, splits[1]) as held_out,
        ):
            return train(training, held_out)

    assert clock.measure(run, warmup=0) == pytest.approx(expected_loss)


def training_limit(clock, _):
    """Two cores' worth of the same work, divided evenly."""
    splits = make_splits()
    train(*(torch.utils.data.DataLoader(split, BATCH) for split in splits))  # Its imports.

    def half_of_the_run():
        train(*(torch.utils.data.DataLoader(split, BATCH) for split in halves))

    halves = [inputs.Photos(split.paths[::WORKERS], split.side) for split in splits]

    def run():
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=half_of_the_run) for _ in range(WORKERS)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
            assert process.exitcode == 0

    clock.measure(run, warmup=0)


def test_training(compare):
    name = "limit: half of the run in each of 2 processes"
    compare(TRAINING, (training_run, [*OURS, *peers.PEERS]), (training_limit, name), rounds=3)
