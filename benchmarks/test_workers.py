"""How many workers to use, how many one loader can feed, and what they cost in memory."""

import gc
import re
import statistics
import time
import timeit
from functools import partial
from pathlib import Path

import loader_inputs as inputs
import psutil
import pytest
import torch
from harness import AS_RUN, WORKERS, drain

import fastloader
from fastloader import _core
from fastloader.epoch.base import Iterator
from fastloader.epoch.session import Session
from fastloader.resume.progress import Progress
from fastloader.stats.clocks import CpuLaps
from fastloader.stats.recorder import Recorder

DATASETS = {
    "CPU-bound": (lambda: inputs.Costly(2048, loops=8000), [1, 2, 4]),
    "latency-bound": (lambda: inputs.Costly(8192, latency_s=0.005), [32, 64]),
    "trivial": (lambda: inputs.Costly(100_000), [0, 1, 2]),
}


@pytest.mark.parametrize("name", DATASETS)
def test_auto(compare, name):
    def run(clock, contender):
        dataset = DATASETS[name][0]()
        workers = "auto" if "auto" in contender else int(contender.split()[-1])
        with fastloader.DataLoader(dataset, 16, num_workers=workers) as loader:
            tuned_by = time.monotonic() + 3 * (workers == "auto")
            while time.monotonic() < tuned_by:
                drain(loader)
            clock.measure(lambda: drain(loader), samples=len(dataset))
            clock.note(f"chose {loader.stats().num_workers}" * (workers == "auto"))

    names = ["fastloader, auto", *(f"a fixed count of {count}" for count in DATASETS[name][1])]
    compare(f'num_workers="auto" after 3 s, on a {name} dataset', (run, names), rounds=3)


@pytest.mark.parametrize(
    ("samples", "workers"), [(100_000, WORKERS), (1_000_000, WORKERS), (100_000, 10 * WORKERS)]
)
def test_growth(compare, samples, workers):
    """The time is that to the first batch of a later epoch. The note is the consumer's CPU time."""

    def run(clock, contender):
        make = fastloader.DataLoader if contender == "fastloader" else torch.utils.data.DataLoader
        dataset = inputs.Repeated(list(torch.rand(64, 3, 32, 32)), samples)
        options = {"num_workers": workers, "persistent_workers": "persistent" in contender}
        loader = make(dataset, 64, shuffle=True, **options)
        clock.measure(lambda: next(iter(loader)))
        batches = iter(loader)
        drain(zip(range(200), batches, strict=False))
        started = time.process_time()
        drain(zip(range(800), batches, strict=False))
        clock.note(f"{(time.process_time() - started) / 800e-6:.0f} µs of the parent's CPU a batch")

    workload = f"Growth: next(iter(loader)) with {samples:,} samples and {workers} workers"
    compare(workload, (run, ["fastloader", AS_RUN, "torch, persistent workers"]), rounds=7)


def cost_of_stats(clock, _):
    """The bookkeeping of one batch, timed alone, against the cheapest real batch."""
    dataset, timing, indices = inputs.small_dicts(320_000), _core.Timing(), list(range(64))

    class Bare(Iterator):
        _has_marks = False

        def __init__(self):
            self._recorder, self._returned_at, self._yielded = Recorder(), None, 1
            self._reported_length, self._session, self._progress = None, Session(), Progress()
            self._cpu, self._cpu_due_at, self._worker_cpu = CpuLaps(), 0.0, CpuLaps()

        def _next_batch(self):
            self._recorder.add_work(timing, indices, False)
            self._recorder.add_overheads(timing)
            self._recorder.totals.unpack_s += self._recorder.clock() - self._recorder.clock()
            self._worker_cpu.lap_if_due()

    per_batch_s = min(timeit.repeat(Bare().__next__, number=10_000)) / 10_000

    def extra_s(samples=range(64)):
        timed = timeit.timeit(
            lambda: _core.fetch_samples(samples, indices, [], timing, None), number=99
        )
        return (timed - timeit.timeit(lambda: [*map(samples.__getitem__, indices)], number=99)) / 99

    per_batch_s += max(0, statistics.median(extra_s() for _ in range(99)))
    with fastloader.DataLoader(dataset, 64, num_workers=WORKERS) as loader:
        clock.measure(lambda: drain(loader), samples=len(dataset))
        share = per_batch_s * len(loader) / statistics.median(clock.row["cpu_s"])
    clock.note(f"{per_batch_s * 1e6:.1f} µs a batch, {share:.1%} of its CPU time")


def test_the_cost_of_stats(compare):
    workload = "The cost of stats(), on dicts of six 16-float tensors, batch 64"
    compare(workload, (cost_of_stats, "fastloader"))


def tree_bytes():
    """Proportional set size of what is no file's, which counts a shared page once in all."""
    gc.collect()
    family = [psutil.Process(), *psutil.Process().children(recursive=True)]
    rollups = "".join(Path(f"/proc/{each.pid}/smaps_rollup").read_text() for each in family)
    return 1024 * sum(map(int, re.findall(r"Pss_(?:Anon|Shmem):\s+(\d+)", rollups)))


def five_million_paths(clock, contender):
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
    after = with_workers(dataset, partial(clock.measure, samples=len(dataset), warmup=0))
    used = after - workers_bytes
    clock.note(f"{used / 2**20:,.0f} MiB, {used / one_copy:.2f}x one copy")


def test_memory_of_five_million_paths(compare):
    names = ["fastloader, PackedList", "fastloader, a list", "torch, persistent workers, a list"]
    compare("An epoch over 5M paths with 4 workers", (five_million_paths, names), rounds=3)
