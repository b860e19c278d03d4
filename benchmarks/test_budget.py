"""Jobs with several loaders: their time and memory, and how soon loaders that take turns begin."""

import pytest
import torch
from costly_jobs import JOBS, Pictures
from harness import AS_RUN, drain

import fastloader


def kind_of(contender):
    return fastloader.DataLoader if "fastloader" in contender else torch.utils.data.DataLoader


@pytest.mark.parametrize("job", JOBS, ids=lambda job: job.__name__)
def test_several_loaders(compare, job):
    def run(clock, contender):
        clock.measure(lambda: job(kind_of(contender), 1), warmup=0)

    compare(job.__doc__, (run, ["fastloader", AS_RUN]), rounds=1)


@pytest.mark.parametrize("side", [32, 224])
def test_taking_turns(compare, side):
    def run(clock, contender):
        options = {"num_workers": 8, "persistent_workers": "persistent" in contender}
        loaders = [kind_of(contender)(Pictures(64 * 16, side), 64, **options) for _ in range(2)]
        running = [()]

        def rest_of_pass():
            drain(running.pop())
            loaders.reverse()

        def first_batch():
            running.append(iter(loaders[0]))
            next(running[0])

        clock.measure(first_batch, setup=rest_of_pass, warmup=3)

    workload = f"Two loaders take turns, 8 workers, batches of 64x3x{side}x{side}: the first batch"
    compare(workload, (run, ["fastloader", AS_RUN, "torch, persistent workers"]), rounds=9)
