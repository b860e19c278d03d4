"""How many workers to use, how many one loader can feed, and what they cost in memory."""

import gc
import statistics
import time
import timeit

import loader_inputs as inputs
import psutil
import pytest
import torch
from harness import WORKERS, drain, measure

import fastloader
from fastloader import _core
from fastloader.epoch.base import Iterator
from fastloader.epoch.progress import Progress
from fastloader.epoch.session import Session
from fastloader.stats.recorder import Recorder

DATASETS = {
    "CPU-bound": (lambda: inputs.Costly(2048, loops=8000), [1, 2, 4]),
    "latency-bound": (lambda: inputs.Costly(8192, latency_s=0.005), [32, 64]),
    "trivial": (lambda: inputs.Costly(100_000), [0, 1, 2]),
}


@pytest.mark.parametrize(
    ("name", "workers"),
    [(name, count) for name, (_, counts) in DATASETS.items() for count in ["auto", *counts]],
)
def test_auto(benchmark, name, workers):
    dataset = DATASETS[name][0]()
    with fastloader.DataLoader(dataset, 16, num_workers=workers) as loader:
        tuned_by = time.monotonic() + 3 * (workers == "auto")
        while time.monotonic() < tuned_by:
            drain(loader)
        contender = "fastloader, auto" if workers == "auto" else f"a fixed count of {workers}"
        workload = f'num_workers="auto" after 3 s, on a {name} dataset'
        measure(
            benchmark, workload, contender, lambda: drain(loader), samples=len(dataset), rounds=3
        )
        if workers == "auto":
            benchmark.extra_info["notes"] = f"chose {loader.stats().num_workers}"


@pytest.mark.parametrize("kind", ["fastloader", "torch"])
@pytest.mark.parametrize(
    ("samples", "workers"), [(100_000, WORKERS), (1_000_000, WORKERS), (100_000, 10 * WORKERS)]
)
def test_growth(benchmark, kind, samples, workers):
    """The time is that to the first batch of a later epoch. The note is the consumer's CPU time."""
    make = fastloader.DataLoader if kind == "fastloader" else torch.utils.data.DataLoader
    dataset = inputs.Repeated(list(torch.rand(64, 3, 32, 32)), samples)
    loader = make(
        dataset, 64, shuffle=True, num_workers=workers, persistent_workers=kind == "torch"
    )
    workload = f"Growth: next(iter(loader)) with {samples:,} samples and {workers} workers"
    contender = kind if kind == "fastloader" else "torch, persistent workers"
    measure(benchmark, workload, contender, lambda: next(iter(loader)), rounds=7)
    batches = iter(loader)
    drain(zip(range(200), batches, strict=False))
    started = time.process_time()
    drain(zip(range(800), batches, strict=False))
    each_s = (time.process_time() - started) / 800
    benchmark.extra_info["notes"] = f"{each_s * 1e6:.0f} µs of the parent's CPU a batch"


def test_the_cost_of_stats(benchmark):
    """The bookkeeping of one batch, timed alone, against the cheapest real batch."""
    dataset, timing, indices = inputs.small_dicts(), _core.Timing(), list(range(64))

    class Bare(Iterator):
        def __init__(self):
            self._recorder, self._returned_at, self._yielded = Recorder(), None, 1
            self._reported_length, self._session, self._progress = None, Session(), Progress()

        def _next_batch(self):
            self._recorder.add_work(timing, indices)

    per_batch_s = min(timeit.repeat(Bare().__next__, number=10_000)) / 10_000

    def extra_s(samples=range(64)):
        timed = timeit.timeit(
            lambda: _core.fetch_samples(samples, indices, timing, None), number=99
        )
        return (timed - timeit.timeit(lambda: [*map(samples.__getitem__, indices)], number=99)) / 99

    per_batch_s += max(0, statistics.median(extra_s() for _ in range(99)))
    with fastloader.DataLoader(dataset, 64, num_workers=WORKERS) as loader:
        workload = "The cost of stats(), on dicts of six 16-float tensors, batch 64"
        measure(benchmark, workload, "fastloader", lambda: drain(loader), samples=len(dataset))
        share = per_batch_s * len(loader) / (benchmark.stats["median"] * WORKERS)
    benchmark.extra_info["notes"] = (
        f"{per_batch_s * 1e6:.1f} µs a batch, {share:.1%} of its CPU time"
    )


def tree_bytes():
    """Proportional set size, which counts a shared page once in all."""
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children()]
    return sum(process.memory_full_info().pss for process in family)


@pytest.mark.parametrize(
    "contender", ["fastloader, PackedList", "fastloader, a list", "torch, a list"]
)
def test_memory_of_five_million_paths(benchmark, contender):
    make = fastloader.DataLoader if "fastloader" in contender else torch.utils.data.DataLoader
    hold = fastloader.PackedList if "Packed" in contender else list

    def with_workers(dataset, run):
        loader = make(dataset, 4096, num_workers=4, persistent_workers=True)
        run(lambda: drain(loader))
        return tree_bytes()

    workers_bytes = with_workers(inputs.Paths(["x"] * 100_000), lambda epoch: epoch())
    time.sleep(0.3)
    before = tree_bytes()
    dataset = inputs.Paths(hold(map(inputs.path_of, range(5_000_000))))
    one_copy = tree_bytes() - before
    if hold is not list:  # Shared pages count once they are mapped, and the parent only wrote them.
        drain(dataset.paths)
        one_copy = tree_bytes() - before
    workload = "An epoch over 5M paths with 4 workers"
    options = {"samples": len(dataset), "rounds": 1, "warmup": 0}
    after = with_workers(
        dataset, lambda run: measure(benchmark, workload, contender, run, **options)
    )
    used = after - workers_bytes
    note = f"{used / 2**20:,.0f} MiB, {used / one_copy:.2f}x one copy"
    benchmark.extra_info["notes"] = note
