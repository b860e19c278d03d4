"""Random loaders, datasets and user programs for the differential test."""

import collections
import dataclasses
import random

import numpy as np
import torch
from loader_kit import describe, seed_all
from torch.utils.data import (
    BatchSampler,
    Dataset,
    IterableDataset,
    RandomSampler,
    Sampler,
    WeightedRandomSampler,
    default_collate,
    get_worker_info,
)

Point = collections.namedtuple("Point", "x y")
LEAVES = ("int", "float", "bool", "str", "scalar", "array", "tensor", "large", "strided", "bfloat")


def random_structure(rng, depth=0):
    if depth == 2 or rng.random() < 0.3 * (depth + 1):
        return rng.choice(LEAVES)
    kind = rng.choice(("tuple", "list", "dict", "ordered", "point"))
    count = 2 if kind == "point" else rng.randint(1, 3)
    return kind, tuple(random_structure(rng, depth + 1) for _ in range(count))


def build(structure, value):
    if isinstance(structure, tuple):
        kind, parts = structure[0], [build(part, value + 1) for part in structure[1]]
        if kind in ("dict", "ordered"):
            mapping = dict if kind == "dict" else collections.OrderedDict
            return mapping((f"k{place}", part) for place, part in enumerate(parts))
        return Point(*parts) if kind == "point" else tuple(parts) if kind == "tuple" else parts
    return {
        "int": lambda: value,
        "float": lambda: value / 3,
        "bool": lambda: value % 2 == 0,
        "str": lambda: f"s{value}",
        "scalar": lambda: np.int16(value % 1000),
        "array": lambda: np.full((2, 3), value, np.float32),
        "tensor": lambda: torch.arange(4) + value,
        "large": lambda: np.arange(5000, dtype=np.int64) + value,
        "strided": lambda: (torch.arange(12000).reshape(100, 120) + value).T,
        "bfloat": lambda: torch.full((3,), value % 100, dtype=torch.bfloat16),
    }[structure]()


class Source:
    """State of every kind that the parent or a worker can change, all of which shows in samples."""

    def __init__(self, length, structure, bad_index):
        self.length, self.structure, self.bad_index = length, structure, bad_index
        self.offset = 0
        self.nested = {"levels": [1, 2, 3]}
        self.table = np.arange(length + 1)
        self.calls = 0
        self.tickets = list(range(100))
        self.rng = np.random.default_rng(5)
        self.tag = 0

    def sample(self, index):
        if index == self.bad_index:
            raise KeyError(f"no sample {index}")
        self.calls += 1
        info = get_worker_info()
        state = [self.offset, self.nested["levels"][1], int(self.table[index]), self.tag]
        state += [
            self.calls,
            self.tickets.pop() if self.tickets else -1,
            int(self.rng.integers(99)),
        ]
        state += [random.randrange(99), np.random.randint(99), int(torch.randint(99, ()))]
        state += [info.id, info.num_workers, info.seed % 99, info.dataset is self] if info else []
        return build(self.structure, index), torch.tensor(state)


class Indexed(Source, Dataset):
    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


class Batched(Indexed):
    def __getitems__(self, indices):
        return [self.sample(index) for index in reversed(indices)]


class Stream(Source, IterableDataset):
    def __iter__(self):
        info = get_worker_info()
        for index in range(self.length // (1 + 2 * info.id if info else 1)):
            yield self.sample(index)


class DrawsLazily(Sampler):
    """Shares the global generator with the training loop, so it shows the exact lookahead."""

    def __init__(self, length):
        self.length = length

    def __iter__(self):
        for _ in range(self.length):
            yield int(torch.randint(self.length, ()))


class DrawsEagerly(DrawsLazily):
    def __iter__(self):
        return iter(torch.randperm(self.length).tolist())


@dataclasses.dataclass
class Wrapped:
    batch: object
    count: int


def wrap(samples):
    return Wrapped(default_collate(samples), len(samples))


def keep(samples):
    return samples


def tag_worker(worker):
    get_worker_info().dataset.tag += 10 + worker + random.randrange(5)


def random_arguments(rng):
    """Returns the dataset and the keywords. Call it with equal generators for equal loaders."""
    length = rng.choice((1, 5, 12, 23))
    kind = rng.choice((Indexed, Indexed, Batched, Stream))
    dataset = kind(length, random_structure(rng), rng.choice((None, None, 3)))
    options = {
        "num_workers": rng.choice((0, 1, 2, 2, 3)),
        "batch_size": rng.choice((None, 1, 2, 5)),
    }
    if rng.random() < 0.3:
        options["generator"] = torch.Generator().manual_seed(7)
    if options["batch_size"]:
        options["drop_last"] = rng.random() < 0.3
        options["collate_fn"] = rng.choice((None, None, wrap, keep))
    if options["num_workers"]:
        options["prefetch_factor"] = rng.choice((None, 1, 3))
        options["worker_init_fn"] = rng.choice((None, tag_worker))
        options["persistent_workers"] = rng.random() < 0.25
    order = rng.choice(("plain", "shuffle", "shuffle", "lazy", "eager", "weighted", "batches"))
    if kind is Stream or order == "plain":
        return dataset, options
    if order == "shuffle":
        options["shuffle"] = True
    elif order == "batches":
        del options["batch_size"]
        options.pop("drop_last", None)
        options["batch_sampler"] = BatchSampler(RandomSampler(dataset), 4, False)
    else:
        options["sampler"] = {
            "lazy": DrawsLazily(length),
            "eager": DrawsEagerly(length),
            "weighted": WeightedRandomSampler([1.0] * length, length),
        }[order]
    return dataset, options


CHANGES = {
    "attribute": lambda dataset: setattr(dataset, "offset", dataset.offset + 1000),
    "nested": lambda dataset: dataset.nested["levels"].insert(1, dataset.nested["levels"][1] + 1),
    "in place": lambda dataset: np.add(dataset.table, 1, out=dataset.table),
    "generator": lambda dataset: dataset.rng.random(),
}


def random_script(rng, options, is_stream):
    # What an abandoned stream of torch's has read, and so its persistent state, depends on timing.
    partial = not (is_stream and options.get("persistent_workers"))
    actions = ["epoch", "epoch", "draw", *CHANGES]
    actions += ["break", "break", "open", "step", "step", "drop"] if partial else []
    return ["epoch", *(rng.choice(actions) for _ in range(7)), "epoch"]


def _step(iterator, log):
    """Batches are described only at the end, so one that was overwritten meanwhile shows."""
    try:
        log.append(next(iterator))
    except KeyError as error:
        log.append(str(error).partition("\n")[0])
    except StopIteration:
        log.append("end")
        return False
    torch.rand(())  # Dropout.
    return True


def play(loader, script):
    """Returns all that the user can see."""
    seed_all(1)
    log, live, dataset = [], [], loader.dataset
    for action in script:
        if action in CHANGES:
            CHANGES[action](dataset)
        elif action == "draw":
            log.append(torch.rand(()))
        elif action == "open":
            live.append(iter(loader))
        elif action == "step":
            for iterator in live:
                _step(iterator, log)
        elif action == "drop":
            live.clear()
        else:
            iterator, steps = iter(loader), 0
            while _step(iterator, log) and (action == "epoch" or steps < 1):
                steps += 1
        iterator = None
        log.append(torch.get_rng_state())
        log.append(loader.generator and loader.generator.get_state())
    return [describe(entry) for entry in [*log, dataset.calls]]


def expected_starts(script, forks, persistent):
    """How often workers must start, where the script never holds two iterators."""
    starts, stale = 0, True
    for action in script:
        if action in CHANGES:
            stale = stale or (forks and not persistent)
        elif action in ("epoch", "break"):
            starts, stale = starts + stale, False
    return starts
