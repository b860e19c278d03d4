"""Random programs that do things with their batches: the same results as under torch's loader, with
no more memory held and no more calls to the user's objects."""

import collections
import contextlib
import copy
import functools
import io
import multiprocessing
import os
import pickle
import random
import sys
from multiprocessing.reduction import ForkingPickler

import numpy as np
import pytest
import torch
from loader_kit import (
    Calls,
    StockLoader,
    describe,
    in_a_fork,
    ring_bytes_mapped,
    same_as_torch,
    seed_all,
)
from torch.utils.data import IterableDataset, Sampler, default_collate, get_worker_info

import fastloader
from fastloader.transport import sharing

ROUNDS = int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))
CALLS = ("sample", "len", "iter", "collate", "init", "sampler iter", "sampler next", "sampler len")
MODES = (contextlib.nullcontext, contextlib.nullcontext, torch.no_grad, torch.inference_mode)
LENGTH = 24


class Counts:
    """In shared memory, a row for each worker and one for the parent."""

    def __init__(self):
        self.table = multiprocessing.RawArray("q", 4 * len(CALLS))

    def add(self, name):
        info = get_worker_info()
        self.table[(info.id + 1 if info else 0) * len(CALLS) + CALLS.index(name)] += 1

    def totals(self):
        columns = np.frombuffer(self.table, np.int64).reshape(4, -1).sum(axis=0)
        return collections.Counter(dict(zip(CALLS, columns.tolist(), strict=True)))


class Samples:
    def __init__(self, counts, sizes):
        self.counts, self.sizes = counts, sizes

    def sample(self, index):
        self.counts.add("sample")
        return [torch.full((size,), float(index)) for size in self.sizes]

    def init(self, worker):
        self.counts.add("init")

    def collate(self, samples):
        self.counts.add("collate")
        stacked = default_collate(samples)
        return [
            {
                "stacked": lambda leaf: leaf,
                "computed": lambda leaf: leaf + 1,
                "array": lambda leaf: leaf.numpy(),
                "computed array": lambda leaf: leaf.numpy() + 1,
                "view": lambda leaf: (leaf + 1)[:, ::5],
            }[kind](leaf)
            for kind, leaf in zip(self.kinds, stacked, strict=True)
        ]


class Indexed(Samples):
    def __len__(self):
        self.counts.add("len")
        return LENGTH

    def __getitem__(self, index):
        return self.sample(index)


class Stream(Samples, IterableDataset):
    def __iter__(self):
        self.counts.add("iter")
        info = get_worker_info()
        return map(self.sample, range(info.id, LENGTH, info.num_workers) if info else range(LENGTH))


class Counted(Sampler):
    def __init__(self, counts):
        self.counts = counts

    def __len__(self):
        self.counts.add("sampler len")
        return LENGTH

    def __iter__(self):
        self.counts.add("sampler iter")
        for index in torch.randperm(LENGTH).tolist():
            self.counts.add("sampler next")
            yield index


def make_loader(kind, rng):
    counts, sizes = Counts(), [rng.choice((3, 5_000, 5_000, 200_000)) for _ in range(3)]
    dataset = rng.choice((Indexed, Indexed, Stream))(counts, sizes)
    dataset.kinds = rng.choices(("stacked", "computed", "array", "computed array", "view"), k=3)
    options = {"num_workers": rng.choice((0, 1, 2, 3)), "worker_init_fn": dataset.init}
    options["collate_fn"] = rng.choice((None, dataset.collate, dataset.collate))
    options["persistent_workers"] = bool(options["num_workers"]) and rng.random() < 0.3
    if isinstance(dataset, Indexed):
        options.update(rng.choice(({}, {"shuffle": True}, {"sampler": Counted(counts)})))
    return kind(dataset, 2, **options), counts


def edit(leaf):
    with torch.inference_mode(torch.is_tensor(leaf) and leaf.is_inference()):
        leaf[...] = 7


def edit_arrays(leaves):
    """A tensor from a worker is shared with a fork under both loaders, and one made here is not."""
    for leaf in leaves:
        if not torch.is_tensor(leaf):
            leaf += 100


def use(loader, rng, checks_training):
    kept = []
    for _ in range(3):
        iterator = iter(loader)
        while True:
            with (mode := rng.choice(MODES))():
                batch = next(iterator, None)
            if batch is None:
                break
            leaf, action = rng.choice(batch), rng.choice(("keep", "keep", "edit", "drop", "drop"))
            # torch's batch has the mode of whichever next() happened to receive it.
            if checks_training and mode is not torch.inference_mode and torch.is_tensor(leaf):
                (torch.ones(1, requires_grad=True) * leaf).sum().backward()
            if action == "edit":
                edit(leaf)
            kept += [leaf] * (action != "drop")
            if rng.random() < 0.04:
                in_a_fork(functools.partial(edit_arrays, kept))
    return kept


def bytes_behind(leaf):
    return leaf.untyped_storage().nbytes() if torch.is_tensor(leaf) else leaf.nbytes


@pytest.mark.parametrize(
    "seed", [*range(6), *(pytest.param(it, marks=pytest.mark.slow) for it in range(6, 24 * ROUNDS))]
)
def test_same_results_with_no_more_memory_or_calls(seed):
    def play(kind):
        seed_all(seed)
        loader, counts = make_loader(kind, rng := random.Random(seed))
        return loader, use(loader, rng, kind is not StockLoader), counts.totals()

    _, expected, torchs_calls = play(StockLoader)
    before = ring_bytes_mapped()
    loader, kept, calls = play(fastloader.DataLoader)
    loader.close()
    assert describe(kept) == describe(expected)
    assert calls - torchs_calls == {} and calls["sample"] == 3 * LENGTH
    assert ring_bytes_mapped() - before <= 2.25 * sum(map(bytes_behind, expected))


# What follows sends batches to other processes, and looks at them through views.

lanes = pytest.mark.parametrize("lane", ["process", "thread", "native"])
in_place = pytest.mark.skipif(sys.platform != "linux", reason="elsewhere torch moves the tensor")


def rows_loader(kind, lane, width, length=8):
    """Batch i is a large or small tensor that is all i, and a label."""
    rows, labels = np.arange(length, dtype="f4").repeat(width).reshape(-1, width), np.arange(length)
    if kind is not StockLoader and lane == "native":
        return kind(fastloader.ArrayDataset(rows, labels), num_workers=1)
    options = {} if kind is StockLoader else {"worker_mode": lane}
    return kind(Calls(lambda i: (rows[i], labels[i]), length), num_workers=1, **options)


def total(tensor):
    return tensor.numpy().sum().item()


def add_one(tensor):
    tensor.numpy()[...] += 1


@pytest.fixture(scope="module")
def pool():
    with multiprocessing.Pool(1) as pool:
        yield pool


@contextlib.contextmanager
def sharing_by(strategy):
    before = torch.multiprocessing.get_sharing_strategy()
    torch.multiprocessing.set_sharing_strategy(strategy)
    try:
        yield
    finally:
        torch.multiprocessing.set_sharing_strategy(before)
        sharing.are_moved = False


def through_a_file(tensor):
    torch.save(tensor, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def grown(tensor):
    try:
        tensor.untyped_storage().resize_(1 << 20)
    except RuntimeError as error:
        return str(error).partition("\n")[0]


def shared_with_a_fork(tensor):
    in_a_fork(functools.partial(add_one, tensor.share_memory_()))
    return tensor.is_shared()


VIEWS = (
    torch.Tensor.numpy,
    torch.from_dlpack,
    lambda tensor: np.asarray(memoryview(tensor.numpy())),
    lambda tensor: tensor[0],
    lambda tensor: torch.empty(0, dtype=tensor.dtype).set_(tensor),
)
USES = (
    copy.deepcopy,
    through_a_file,
    lambda tensor: pickle.loads(pickle.dumps(tensor)),
    lambda tensor: pickle.loads(ForkingPickler.dumps(tensor[0])).add_(1),
    lambda tensor: tensor.mul_(2).clone(),
    lambda tensor: tensor.detach().resize_(1).clone(),
    lambda tensor: tensor.detach().set_(),
    torch.Tensor.share_memory_,
    grown,
)


def ours_and_torchs(program, lane, width):
    expected = describe(program(rows_loader(StockLoader, lane, width)))
    with rows_loader(fastloader.DataLoader, lane, width) as loader:
        got = describe(program(loader))
        assert loader.stats().lane == lane and not loader.stats().copied_batches
    return got, expected


@in_place
@lanes
@pytest.mark.parametrize("width", [4_000, 20_000])
@pytest.mark.parametrize("seed", range(ROUNDS))
def test_views_and_other_processes_see_one_batch(pool, lane, width, seed):
    def program(loader):
        rng, seen = random.Random(f"{seed} {lane} {width}"), []
        sends = [functools.partial(pool.apply, function) for function in (total, add_one)]
        uses = [*USES, shared_with_a_fork, *(lambda it, send=send: send((it,)) for send in sends)]
        for batch in loader:
            for tensor in batch:
                views = [view(tensor) for view in rng.sample(VIEWS, 2)]
                results = [use(tensor) for use in rng.sample(uses, 4)]
                seen += [describe([tensor, views, results]), *views[: rng.randrange(2)]]
        return seen

    got, expected = ours_and_torchs(program, lane, width)
    assert got == expected


@lanes
@pytest.mark.parametrize("width", [4_000, 20_000])
@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
def test_a_view_outlives_the_sending_of_its_batch(lane, width, strategy):
    kept = []
    with rows_loader(fastloader.DataLoader, lane, width) as loader, sharing_by(strategy):
        for batch in loader:
            kept.append([view(tensor) for view in VIEWS[:2] for tensor in batch])
            pickle.loads(ForkingPickler.dumps(batch))
            kept[-1] += [torch.full_like(tensor, len(kept) - 1) for tensor in batch]
    assert all((view == index).all() for index, views in enumerate(kept) for view in views)


@in_place
@pytest.mark.parametrize("width", [4_000, 30_000])
def test_a_batch_is_used_and_edited_while_a_queue_sends_it(width):
    queue, weights = multiprocessing.Queue(), torch.ones(width)
    with rows_loader(fastloader.DataLoader, "native", width, 60) as loader:
        for index, (x, _) in enumerate(loader):
            queue.put(x)
            for step in range(20):
                assert x @ weights == (index + step) * width
                x += 1
            assert (queue.get(timeout=20) == index + 20).all()
    queue.close(), queue.join_thread()


@in_place
def test_a_batch_that_was_sent_stays_the_receivers_when_its_memory_is_used_again():
    parent, child = multiprocessing.Pipe()
    with rows_loader(fastloader.DataLoader, "process", 20_000, 24) as loader:
        for batch in loader:
            parent.send(batch)
        assert loader.stats().ring_bytes < 8 * 80_000
    assert all((x == y).all() and y == i for i in range(24) for x, y in [child.recv()])


def test_a_batch_that_torch_has_moved_to_send_it_holds_no_slot_once_it_is_gone():
    parent, child = multiprocessing.Pipe()
    loader = rows_loader(fastloader.DataLoader, "process", 20_000, 40)
    with sharing_by("file_system"), loader:
        for batch in loader:
            parent.send(batch)
            child.recv()
        assert loader.stats().ring_bytes < 16 * 80_000


@pytest.mark.parametrize("mode", ["process", "thread"])
@pytest.mark.parametrize("width", [3, 20_000])
@pytest.mark.parametrize("strategy", sorted(torch.multiprocessing.get_all_sharing_strategies()))
def test_writes_reach_a_tensor_that_the_dataset_shares(mode, width, strategy):
    def program(make):
        table = torch.zeros(6, width).share_memory_()

        def rows(indices):
            return table[indices[0] : indices[-1] + 1], table[indices[0], ::2], table[indices]

        for both, first, copied in make(range(6), 2, num_workers=1, collate_fn=rows):
            both += 1
            first += 2
            copied += 4
        return table

    with sharing_by(strategy):
        same_as_torch(program, worker_mode=mode).close()


def test_shared_memory_that_is_made_for_one_batch_costs_no_descriptor():
    def collate(indices):
        return torch.tensor(indices).share_memory_()

    with fastloader.DataLoader(range(4), 2, num_workers=1, collate_fn=collate) as loader:
        assert [batch.is_shared() for batch in loader] == [False, False]


@pytest.mark.parametrize("width", [500, 20_000])
def test_a_workers_own_view_outlives_the_sharing_of_what_it_stacked(width):
    def collate(samples):
        stacked = default_collate(samples)
        view = stacked.numpy()
        stacked.share_memory_()
        return view, torch.full_like(stacked, -1), default_collate([-it for it in samples])

    dataset = Calls(lambda index: torch.full((width,), index), 4)
    same_as_torch(lambda make: list(make(dataset, 2, num_workers=1, collate_fn=collate))).close()


@in_place
def test_once_a_batch_has_been_sent_by_name_later_ones_are_shared_when_they_come():
    with sharing_by("file_system"), rows_loader(fastloader.DataLoader, "process", 40_000) as loader:
        queue = torch.multiprocessing.Queue()
        for number, (rows, _) in enumerate(loader):
            assert rows.is_shared() == (number > 0)
            queue.put(rows)
            rows.add_(1).mul_(2)
            assert bool((queue.get() == 2 * number + 2).all() and (rows == 2 * number + 2).all())
        assert loader.stats().copied_batches == {"the program sends batches to other processes": 7}


@in_place
@pytest.mark.parametrize("view", [torch.Tensor.detach, torch.Tensor.numpy])
def test_kept_workers_follow_a_batch_that_their_dataset_holds_into_shared_memory(view):
    with rows_loader(fastloader.DataLoader, "process", 400_000) as first:
        rows, _ = next(iter(first))
    held, seen = view(rows), []
    with fastloader.DataLoader(Calls(lambda _: held[0, 0].item(), 1), num_workers=1) as loader:
        for epoch in range(5):
            rows.share_memory_() if epoch == 2 else None
            seen += loader
            rows += 1
    assert seen == [*range(5)]
