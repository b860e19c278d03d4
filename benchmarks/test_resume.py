"""What being ready for a checkpoint costs a loop that takes none, and what a large order costs."""

import itertools
import random
import resource

import numpy as np
import psutil
import torch
from harness import AS_RUN, WORKERS, drain
from torch.utils.data import DistributedSampler, IterableDataset, Sampler, get_worker_info

import fastloader

STATELESS = "limit: fastloader, with no state_dict"


def loader_for(contender):
    return fastloader.DataLoader if "fastloader" in contender else torch.utils.data.DataLoader


class Shuffling(IterableDataset):
    SAMPLES, BUFFERED = 64_000, 20_000

    def __iter__(self):
        self.buffer = []
        for index in range(get_worker_info().id, self.SAMPLES, WORKERS):
            self.buffer.append(np.sin(np.arange(1000, dtype=np.float32) + index))
            if len(self.buffer) == self.BUFFERED:
                yield self.buffer.pop(random.randrange(self.BUFFERED))
        while self.buffer:
            yield self.buffer.pop()


class StatefulShuffling(Shuffling):
    def state_dict(self):
        return {"buffer": list(self.buffer)}

    def load_state_dict(self, state):
        self.buffer = list(state["buffer"])


def test_stream(compare):
    def run(clock, contender):
        dataset = Shuffling() if contender == STATELESS else StatefulShuffling()
        options = {"num_workers": WORKERS, "persistent_workers": "persistent" in contender}
        loader = loader_for(contender)(dataset, 32, **options)
        clock.measure(lambda: drain(loader), samples=dataset.SAMPLES)

    names = ["fastloader", STATELESS, AS_RUN, "torch, persistent workers"]
    compare("A stream whose state_dict holds an 80 MB shuffle buffer", (run, names), rounds=9)


class Ordered(Sampler):
    def __init__(self):
        self.order, self.at = torch.randperm(1_000_000).tolist(), 0

    def __iter__(self):
        for at, index in enumerate(self.order, 1):
            self.at = at
            yield index


class StatefulOrdered(Ordered):
    def state_dict(self):
        return {"order": self.order, "at": self.at}

    def load_state_dict(self, state):
        vars(self).update(state)


def test_sampler(compare):
    def run(clock, contender):
        sampler = Ordered() if contender == STATELESS else StatefulOrdered()
        options = {"num_workers": WORKERS, "persistent_workers": "persistent" in contender}
        options["num_workers"] *= "0 workers" not in contender
        loader = loader_for(contender)(range(1_000_000), 64, sampler=sampler, **options)
        batches = 3000 if options["num_workers"] and "torch" in contender else 15_625
        clock.measure(lambda: drain(itertools.islice(loader, batches)), samples=64 * batches)

    names = ["fastloader", STATELESS, AS_RUN, "torch, persistent workers", "torch, 0 workers"]
    compare("Bare indices from a sampler whose state_dict holds 1M", (run, names), rounds=9)


def test_distributed_sampler(compare):
    def run(clock, contender):
        sampler = DistributedSampler(indices := range(20_000_000), 8, 3)
        loader, process = loader_for(contender)(indices, 64, sampler=sampler), psutil.Process()
        before = process.memory_info().rss
        clock.measure(lambda: next(iter(loader)))
        drain(loader)
        peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        clock.note(f"{(peak_bytes - before) / 2**20:,.0f} MiB at its peak, over a whole epoch")

    names = ["fastloader", AS_RUN, "torch, 0 workers"]
    compare(
        "DistributedSampler over 20M samples, one of 8 ranks: the first batch",
        (run, names),
        rounds=3,
    )
