"""Each cost is planted, and must be counted in its place. test_advice.py has the verdicts."""

import gc
import json
import os
import subprocess
import threading
import time

import pytest
import torch
from loader_kit import Calls, StockLoader
from torch.utils.data import IterableDataset, default_collate

import fastloader


def pausing(seconds, when=lambda index: True):
    return lambda index: time.sleep(seconds * when(index)) or index


def slow_collate(samples):
    time.sleep(0.02)
    return default_collate(samples)


class SlowToArrive:
    def __reduce__(self):
        return time.sleep, (0.02,)


def stats_of(dataset, *, epochs=1, step_s=0, **options):
    with fastloader.DataLoader(dataset, **{"num_workers": 2, **options}) as loader:
        for _ in range(epochs):
            for _ in loader:
                time.sleep(step_s)
        return loader.stats()


def totals_of(dataset, **options):
    with fastloader.DataLoader(dataset, **options) as loader:
        list(loader)
        return loader._session.totals(loader)


@pytest.mark.parametrize(
    ("part", "planted_s", "dataset", "options"),
    [
        ("fetch", 0.2, Calls(pausing(0.02), 10), {}),
        ("fetch", 0.2, Calls(pausing(0.02), 10), {"num_workers": 0}),
        ("fetch", 0.2, Calls(pausing(0.02), 10), {"worker_mode": "thread"}),
        ("collate", 0.4, range(20), {"collate_fn": slow_collate}),
        ("transfer", 0.2, range(10), {"collate_fn": lambda _: SlowToArrive()}),
        ("consumer", 0.2, range(10), {"step_s": 0.02}),
        ("startup", 0.6, range(4), {"worker_init_fn": pausing(0.3), "epochs": 2}),
    ],
)
def test_a_planted_cost_is_counted_in_its_place(part, planted_s, dataset, options):
    stats = stats_of(dataset, **options)
    assert stats.seconds[part] >= 0.8 * planted_s, stats
    others = {"fetch", "collate", "transfer", "consumer"} - {part}
    assert all(stats.seconds[other] < stats.seconds[part] for other in others), stats
    assert stats.batches == len(dataset) * options.get("epochs", 1)


def test_the_work_of_each_batch_is_remembered():
    with fastloader.DataLoader(Calls(pausing(0.2, {5}.__contains__), 10), num_workers=2) as loader:
        list(loader)
        recent_s = loader._session.recorder.recent_work_s
    assert len(recent_s) == 8 and sum(took_s >= 0.2 for took_s in recent_s) == 1


def computing(index):
    end_s = time.thread_time() + 0.02
    while time.thread_time() < end_s:
        pass
    return index


def computing_in_a_thread(index):
    (thread := threading.Thread(target=computing, args=[index])).start()
    thread.join()
    return index


@pytest.mark.parametrize("num_workers", [0, 1])
@pytest.mark.parametrize("load", [pausing(0.02), computing, computing_in_a_thread])
def test_cpu_time_is_counted_for_the_thread_that_used_it(load, num_workers):
    totals = totals_of(Calls(load, 10), num_workers=num_workers)
    place = "worker" if num_workers else "loop"
    own_s, others_s = (getattr(totals, f"{place}_{kind}_s") for kind in ("cpu", "library_cpu"))
    assert (own_s > 0.1, others_s > 0.1) == (load is computing, load is computing_in_a_thread)


@pytest.mark.skipif(not os.path.exists("/proc/self/schedstat"), reason="only Linux tells it")
@pytest.mark.parametrize("options", [{"num_workers": 0}, {}, {"worker_mode": "thread"}])
def test_the_wait_for_a_cpu_is_counted(options):
    cpus = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {min(cpus)})
    rival = subprocess.Popen(["sh", "-c", "while :; do :; done"])
    try:
        totals = totals_of(Calls(computing, 5), **{"num_workers": 1, **options})
    finally:
        rival.kill()
        rival.wait()
        os.sched_setaffinity(0, cpus)
    assert (totals.loop_queued_s if "num_workers" in options else totals.worker_queued_s) > 0.02


class Collecting:
    def __len__(self):
        return 60

    def __getitem__(self, index):
        if index % 20 == 7:
            for _ in range(3):
                gc.collect()
        return index


def test_the_collectors_pauses_are_not_blamed_on_samples():
    _to_walk = [[] for _ in range(1_000_000)]  # What the tests imported is frozen, and not walked.
    stats = stats_of(Collecting(), num_workers=0, batch_size=2, epochs=2)
    assert stats.seconds["loop_gc"] > 10 * stats.seconds["fetch"]
    assert all(took_s < stats.seconds["loop_gc"] / 60 for _, took_s in stats.slowest_samples)


class SlowToStart(IterableDataset):
    def __iter__(self):
        time.sleep(0.2)
        yield from range(20)


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_streams_start_is_counted_apart(num_workers):
    totals = totals_of(SlowToStart(), num_workers=num_workers)
    assert totals.opening_batches == 1 and totals.opening_s >= 0.2
    assert totals.with_stream_start_apart(num_workers).startup_s >= 0.15


def test_the_parts_add_up_to_the_loop():
    with fastloader.DataLoader(Calls(pausing(0.02), 20), num_workers=1) as loader:
        started = time.perf_counter()
        for _ in loader:
            time.sleep(0.01)
        loop_s, seconds = time.perf_counter() - started, loader.stats().seconds
    assert 0.8 * loop_s < seconds["startup"] + seconds["wait"] + seconds["consumer"] <= loop_s
    assert seconds["fetch"] >= 0.4 and seconds["consumer"] >= 0.2


@pytest.mark.parametrize("num_workers", [0, 2])
def test_the_slowest_samples_are_listed_by_dataset_index(num_workers):
    dataset = Calls(lambda index: time.sleep({13: 0.4, 77: 0.2}.get(index, 0)) or index, 100)
    generator = torch.Generator().manual_seed(0)
    stats = stats_of(
        dataset, batch_size=4, shuffle=True, generator=generator, num_workers=num_workers
    )
    assert [index for index, _ in stats.slowest_samples[:2]] == [13, 77]


def test_refreshes_name_the_attribute_that_changed():
    dataset = Calls(abs)
    with fastloader.DataLoader(dataset, num_workers=1) as loader:
        for epoch in range(3):
            dataset.options = {"scale": epoch}
            list(loader)
        stats = loader.stats()
    assert stats.worker_starts == 3
    assert stats.refreshes == {"dataset.options changed": 2}
    assert "2x: dataset.options changed" in str(stats)


def test_the_renderings_hold_the_same_facts():
    stats = stats_of(Calls(lambda index: torch.ones(10_000)), pin_memory=False)
    as_dict = json.loads(json.dumps(stats.as_dict()))
    assert (as_dict["batches"], as_dict["lane"], as_dict["pinning"]) == (8, "process", "off")
    assert as_dict["ring_bytes"] >= 40_000 and stats["bottleneck"] == stats.bottleneck
    assert str(stats).splitlines()[-1] == stats.advice and len(str(stats).splitlines()) < 12
    assert f">{stats.bottleneck} (waiting" in stats._repr_html_()


def test_stats_before_any_batch():
    stats = fastloader.DataLoader(range(4)).stats()
    assert (stats.batches, stats.wait_fraction, stats.advice[:8]) == (0, 0, "No batch")


@pytest.mark.parametrize("num_workers", [0, 1])
def test_waits_show_in_the_profiler_as_torchs_do(num_workers):
    def waits(make):
        loader = make(Calls(pausing(0.02), 4), num_workers=num_workers)
        with torch.profiler.profile() as profile:
            list(loader)
        (event,) = [e for e in profile.key_averages() if e.key.startswith("enumerate(DataLoader)#")]
        return event.count, event.cpu_time_total > 20_000

    assert waits(fastloader.DataLoader) == waits(StockLoader) == (5, True)
