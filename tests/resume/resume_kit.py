"""Samplers and streams that keep their state in every way that users write them."""

import io
import random

import numpy as np
import torch
from torch.utils import data

import fastloader

LENGTH = 22


def seeded(seed):
    return torch.Generator().manual_seed(seed)


class Shuffled(data.Sampler):
    def __len__(self):
        return LENGTH


class GlobalNumpy(Shuffled):
    def __iter__(self):
        return iter(np.random.permutation(LENGTH).tolist())


class OwnGenerators(Shuffled):
    def __init__(self, seed):
        self.numpy, self.python = np.random.default_rng(seed), random.Random(seed)

    def __iter__(self):
        for index in self.numpy.permutation(LENGTH):
            yield (index + self.python.randrange(2)) % LENGTH


class CountsItsEpochs(Shuffled):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return iter(torch.randperm(LENGTH, generator=seeded(self.epoch)).tolist())


class RewindsAtItsEnd(Shuffled):
    def __init__(self, seed):
        self.seed, self.at = seed, 0

    def __iter__(self):
        order = torch.randperm(LENGTH, generator=seeded(self.seed)).tolist()
        while self.at < LENGTH:
            self.at += 1
            yield order[self.at - 1]
        self.seed, self.at = self.seed + 1, 0

    def state_dict(self):
        return {"seed": self.seed, "at": self.at}

    def load_state_dict(self, state):
        vars(self).update(state)


class RewindsAtItsStart(Shuffled):
    """Its state holds its order, as an array."""

    def __init__(self, seed):
        self.order, self.at, self.was_loaded = np.random.default_rng(seed).permutation(LENGTH), 0, 0

    def __iter__(self):
        if not self.was_loaded or self.at == 0:
            self.order, self.at = self.order[self.order], 0
        self.was_loaded = False
        while self.at < LENGTH:
            self.at += 1
            yield self.order[self.at - 1]

    def state_dict(self):
        return {"order": self.order, "at": self.at}

    def load_state_dict(self, state):
        vars(self).update(state, was_loaded=True)


class ReadsAllFirst(Shuffled):
    def __init__(self, sampler):
        self.sampler = sampler

    def __iter__(self):
        return reversed(list(self.sampler))


class EagerBatches:
    def __init__(self, seed):
        self.generator = seeded(seed)

    def __iter__(self):
        return iter([b.tolist() for b in torch.randperm(LENGTH, generator=self.generator).split(4)])


def torchdata_samplers():
    from torchdata.stateful_dataloader import sampler

    return sampler


def shard(kind, rank=1):
    return kind(range(LENGTH), num_replicas=2, rank=rank, seed=3)


# Each takes a seed. The resumed loader gets another, which the state must override.
ORDERS = {
    "in order": lambda seed: {},
    "shuffle": lambda seed: {"shuffle": True},
    "shuffle with a generator": lambda seed: {"shuffle": True, "generator": seeded(seed)},
    "replacement": lambda seed: {
        "sampler": data.RandomSampler(range(LENGTH), True, 70, generator=seeded(seed))
    },
    "weighted": lambda seed: {"sampler": data.WeightedRandomSampler([1.0] * LENGTH, LENGTH)},
    "subset": lambda seed: {"sampler": data.SubsetRandomSampler(range(3, 19))},
    "list": lambda seed: {"sampler": [5, 1, 7, 7, 2, 0, 9]},
    "distributed": lambda seed: {"sampler": shard(data.DistributedSampler)},
    "chunk shuffle": lambda seed: {"sampler": fastloader.ChunkShuffleSampler(range(LENGTH))},
    "global numpy": lambda seed: {"sampler": GlobalNumpy()},
    "own generators": lambda seed: {"sampler": OwnGenerators(seed)},
    "counts its epochs": lambda seed: {"sampler": CountsItsEpochs()},
    "rewinds at its end": lambda seed: {"sampler": RewindsAtItsEnd(seed)},
    "rewinds at its start": lambda seed: {"sampler": RewindsAtItsStart(seed)},
    "stateful, wrapped": lambda seed: {"sampler": ReadsAllFirst(RewindsAtItsEnd(seed))},
    "eager batches": lambda seed: {"batch_sampler": EagerBatches(seed)},
    "torchdata random": lambda seed: {
        "sampler": torchdata_samplers().RandomSampler(range(LENGTH), generator=seeded(seed))
    },
    "torchdata distributed": lambda seed: {
        "sampler": shard(torchdata_samplers().StatefulDistributedSampler)
    },
    "torchdata batches": lambda seed: {
        "batch_sampler": torchdata_samplers().BatchSampler(RewindsAtItsEnd(seed), 4, False)
    },
}


class Stream(data.IterableDataset):
    """Workers get shares of unequal length."""

    def share(self):
        worker = data.get_worker_info().id if data.get_worker_info() else 0
        return range(100 * worker, 100 * worker + (7, 2, 12)[worker])

    def __iter__(self):
        return iter(self.share())


class StatefulStream(Stream):
    def __init__(self):
        self.at = self.start = 0

    def __iter__(self):
        self.at, self.start = self.start, 0
        for value in self.share()[self.at :]:
            self.at += 1
            yield value

    def state_dict(self):
        return {"at": self.at}

    def load_state_dict(self, state):
        self.at = self.start = state["at"]


class StreamIterator:
    def __init__(self, share):
        self.share, self.at = share, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.at == len(self.share):
            raise StopIteration
        self.at += 1
        return self.share[self.at - 1]

    def state_dict(self):
        return {"at": np.int64(self.at)}

    def load_state_dict(self, state):
        self.at = state["at"]


class StreamWithStatefulIterator(Stream):
    def __iter__(self):
        return StreamIterator(self.share())


def through_a_file(state):
    torch.save(state, file := io.BytesIO())
    file.seek(0)
    return torch.load(file, weights_only=True)


def listed(batches):
    return [torch.as_tensor(batch).tolist() for batch in batches]
