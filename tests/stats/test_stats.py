"""Each bottleneck is planted, and must be named."""

import json
import re
import time

import pytest
import torch
from loader_kit import Calls, StockLoader
from torch.utils.data import default_collate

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


@pytest.mark.parametrize(
    ("bottleneck", "advice", "dataset", "options"),
    [
        ("fetch", "waiting.*num_workers=", Calls(pausing(0.02), 80), {}),
        ("fetch", "waiting.*num_workers=", Calls(pausing(0.02), 20), {"num_workers": 0}),
        ("fetch", "waiting.*num_workers=", Calls(pausing(0.02), 40), {"worker_mode": "thread"}),
        ("collate", "num_workers=", range(80), {"collate_fn": slow_collate}),
        (
            "transfer",
            "Moving batches|num_workers=0",
            range(40),
            {"collate_fn": lambda _: SlowToArrive()},
        ),
        ("straggler", "index [13]0", Calls(pausing(0.5, {10, 30}.__contains__), 40), {}),
        ("consumer", "keeps up", range(20), {"step_s": 0.1}),
        ("startup", "worker_init_fn", range(4), {"worker_init_fn": pausing(0.3), "epochs": 2}),
    ],
)
def test_a_planted_bottleneck_is_named(bottleneck, advice, dataset, options):
    stats = stats_of(dataset, **options)
    assert stats.bottleneck == bottleneck, stats
    assert re.search(advice, stats.advice)
    assert (stats.wait_fraction < 0.15) == (bottleneck == "consumer")
    assert stats.batches == len(dataset) * options.get("epochs", 1)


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
