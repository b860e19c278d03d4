"""Advice follows from the dataset and the measurements, and its lines can be typed as they are.

The times are made up. test_stats.py checks how they are measured, and benchmarks/test_advice.py
shows that the advice makes programs faster.
"""

import contextlib
import gc
import os
import re
import shlex
import sys
import time
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from loader_kit import Calls, own_pid, run_script
from made_up_times import stats_of
from torch.utils.data import IterableDataset, get_worker_info

import fastloader
from fastloader import cli, system

# These are the seconds of one pass, with two workers on two CPUs.
WAITING = {"wait_s": 0.4, "fetch_s": 0.8, "worker_cpu_s": 0.01}
COMPUTING = {"wait_s": 1.0, "fetch_s": 2.0, "worker_cpu_s": 2.0}
STRAGGLING = {"wait_s": 1.0, "fetch_s": 1.0}
STARTING = {"startup_s": 0.3, "wait_s": 0.001, "fetch_s": 0.001, "worker_cpu_s": 0.001}
DRAWING = Calls(lambda _: torch.rand(1), 40)  # It is not told of cache=.


def lines_of(stats):
    return {remedy.line: remedy for remedy in stats.remedies}


def line_with(stats, text):
    found = [line for line in lines_of(stats) if text in line]
    assert found, stats
    return found[0]


def arguments_in(line, dataset=None):
    return eval(f"dict({line})", {"fastloader": fastloader, "dataset": dataset})


class Rows:
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return np.array(self.array[index])


@pytest.mark.parametrize(
    ("bottleneck", "advice", "length", "times", "options"),
    [
        ("fetch", "waiting.*num_workers=", 40, WAITING, {}),
        ("fetch", "waiting.*num_workers=", 20, {"wait_s": 0.4, "fetch_s": 0.4}, {"num_workers": 0}),
        ("fetch", "waiting.*num_workers=", 40, WAITING, {"worker_mode": "thread"}),
        ("collate", "num_workers=", 80, {"wait_s": 0.8, "collate_s": 1.6}, {}),
        ("transfer", "num_workers=0", 40, {"wait_s": 0.4, "pack_s": 0.8, "fetch_s": 0.001}, {}),
        ("transfer", "Moving batches", 40, {"wait_s": 0.8, "unpack_s": 0.8, "fetch_s": 0.001}, {}),
        ("straggler", "index 30", 40, STRAGGLING, {"slow_samples": {10: 0.4, 30: 0.5}}),
        ("consumer", "keeps up", 20, {"startup_s": 0.05, "consumer_s": 2.0}, {}),
        ("startup", "worker_init_fn", 4, STARTING, {"worker_init_fn": own_pid, "epochs": 2}),
    ],
)
def test_the_bottleneck_is_named(bottleneck, advice, length, times, options):
    options = {"epochs": 1, **options}
    stats = stats_of(Calls(abs, length), times, **options)
    assert stats.bottleneck == bottleneck, stats
    assert re.search(advice, stats.advice)
    assert (stats.wait_fraction < 0.15) == (bottleneck == "consumer")
    assert stats.batches == length * options["epochs"]


def test_a_dataset_that_waits_is_told_of_more_workers():
    dataset = Calls(abs, 40)
    arguments = arguments_in(line_with(stats_of(dataset, WAITING), "num_workers="))
    assert stats_of(dataset, WAITING, **arguments).num_workers > 2
    assert "num_workers" not in str(stats_of(dataset, COMPUTING).remedies)


def test_threads_that_only_spin_do_not_hide_that_workers_would_help():
    times = {"wait_s": 1.0, "fetch_s": 1.0, "loop_cpu_s": 1.0, "loop_library_cpu_s": 1.0}
    stats = stats_of(Calls(abs, 200), times, batch_size=8, num_workers=0)
    assert arguments_in(line_with(stats, "num_workers="))["num_workers"] >= 2


@pytest.mark.parametrize("fills_every_cpu", [True, False])
def test_a_step_that_fills_every_cpu_is_not_told_of_a_worker(fills_every_cpu):
    times = {"wait_s": 0.2, "fetch_s": 0.2, "consumer_s": 0.4, "loop_cpu_s": 0.6}
    times["loop_library_cpu_s"] = 0.6 if fills_every_cpu else 0.0
    stats = stats_of(Calls(abs, 100), times, num_workers=0)
    assert stats.wait_fraction > 0.2
    assert ("num_workers" not in str(stats.remedies)) == fills_every_cpu


def test_cheap_samples_are_told_of_no_workers():
    times = {"wait_s": 0.02, "fetch_s": 0.001, "collate_s": 0.002, "pack_s": 0.004}
    stats = stats_of(Calls(abs, 200), times, num_workers=1)
    arguments = arguments_in(line_with(stats, "num_workers=0"))
    assert stats_of(Calls(abs), times, **arguments).lane == "inline"


def test_where_nothing_would_help_it_says_so():
    times = {"wait_s": 0.004, "fetch_s": 0.001, "collate_s": 0.002, "loop_cpu_s": 0.004}
    stats = stats_of(Calls(abs, 200), times, num_workers=0)
    assert "knows no remedy" in stats.advice and not stats.remedies


@pytest.mark.parametrize(
    ("times", "options"),
    [
        ({"fetch_s": 2.0, "worker_cpu_s": 0.6, "worker_queued_s": 1.4}, {}),
        ({"fetch_s": 1.0, "loop_cpu_s": 0.3, "loop_queued_s": 0.7}, {"num_workers": 0}),
        (
            {"fetch_s": 2.0, "loop_library_cpu_s": 0.3, "worker_queued_s": 0.7},
            {"worker_mode": "thread"},
        ),
    ],
)
def test_a_wait_for_a_cpu_is_not_taken_for_a_wait_for_storage(times, options):
    stats = stats_of(DRAWING, {"wait_s": 1.0, **times}, **options)
    assert stats.advice.startswith("The CPUs are busy") and "storage" not in str(stats)
    assert not any(remedy.stated_gain for remedy in stats.remedies)


def test_threads_that_wait_for_the_gil_are_not_told_of_more():
    times = {"wait_s": 1.0, "fetch_s": 4.0, "loop_library_cpu_s": 1.0}
    stats = stats_of(Calls(abs, 40), times, worker_mode="thread", num_workers=4)
    assert "num_workers" not in str(stats.remedies)


@pytest.mark.parametrize("queued_s", [0.0, 1.5])
def test_a_few_slow_samples_are_told_of_prefetching_first(queued_s):
    slow = dict.fromkeys([20, 71, 120, 171, 220, 271], 0.4)
    times = {"wait_s": 3.0, "fetch_s": 3.6, "worker_cpu_s": 3.6 - queued_s}
    stats = stats_of(Calls(abs, 300), {**times, "worker_queued_s": queued_s}, slow_samples=slow)
    assert stats.remedies[0].line.startswith("prefetch_factor=")
    assert "num_workers" not in str(stats.remedies)
    assert queued_s or 1.3 < stats.remedies[0].stated_gain < 3.0 / 1.8


def test_a_gain_that_may_be_far_off_is_not_stated():
    stats = stats_of(Calls(abs, 40), WAITING)
    assert stats.remedies[0].gain > 2 and stats.advice.endswith("to the loader.")
    times = {"wait_s": 1.0, "fetch_s": 1.0, "loop_cpu_s": 1.0}
    assert stats_of(Calls(abs, 40), times, num_workers=0).advice.endswith("about 2.0x as fast.")


def test_no_figure_is_given_for_a_cache_that_would_also_end_the_wait_for_slow_samples():
    times = {"wait_s": 1.0, "fetch_s": 1.2, "worker_cpu_s": 1.2}
    stats = stats_of(Calls(abs, 40), times)
    assert lines_of(stats)[line_with(stats, "cache=")].stated_gain is None


def test_a_pass_that_draws_a_small_part_of_the_dataset_is_not_told_of_a_cache():
    sampler = torch.utils.data.RandomSampler(dataset := Calls(abs, 400), True, 40)
    assert 'cache="' not in str(stats_of(dataset, COMPUTING, sampler=sampler).remedies)


class FortyRows(Rows):
    def __len__(self):
        return 40


def test_workers_are_not_told_to_keep_samples_of_an_array_that_changes_as_it_is_read(tmp_path):
    array = pytest.importorskip("zarr").open(tmp_path / "a.zarr", mode="w", shape=(40, 2))
    assert 'cache="' not in str(stats_of(FortyRows(array), COMPUTING).remedies)


def test_looking_at_a_batch_for_advice_never_fails():
    loader = fastloader.DataLoader(Calls(float, 12), 4)
    slope = torch.func.grad(lambda weight: sum((batch * weight).sum() for batch in loader))
    assert slope(torch.tensor(1.0)) == sum(range(12))


class Caching(Rows):
    def __init__(self):
        self.array, self.cache = range(3000), {}

    def __getitem__(self, index):
        return self.cache.setdefault(index, [index / 2])[0]


def test_workers_that_fill_a_cache_are_told_to_persist():
    times = {**COMPUTING, "wait_s": 0.8, "startup_s": 0.7}
    stats = stats_of(Caching(), times, batch_size=100)
    assert list(lines_of(stats)) == ["persistent_workers=True"] and "cache" in stats.advice
    assert not stats_of(Caching(), times, batch_size=100, persistent_workers=True).remedies
    stats = stats_of(Rows(range(3000)), times, batch_size=100)
    assert "persistent" not in str(stats), str(stats)


def bind_to_one_cpu(worker):
    os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})


@pytest.mark.skipif(len(system.affinity()) < 2 or sys.platform != "linux", reason="needs two CPUs")
@pytest.mark.parametrize("place", ["statement", "worker"])
def test_workers_that_were_left_on_one_cpu_are_told_to_spread(place):
    times = {"wait_s": 1.0, "fetch_s": 2.0, "worker_cpu_s": 1.0, "worker_queued_s": 1.0}
    cpus, init = os.sched_getaffinity(0), bind_to_one_cpu if place == "worker" else None
    try:
        if place == "statement":
            bind_to_one_cpu(0)
        stats = stats_of(DRAWING, times, worker_init_fn=init)
        (remedy,) = stats.remedies
        assert remedy.place == place and "only 1 of" in remedy.finding
        exec(remedy.line, {})
        assert "affinity" not in str(stats_of(Calls(abs, 40), times))
    finally:
        os.sched_setaffinity(0, cpus)


def test_the_collectors_pauses_are_told_of_rarer_collections():
    times = {"wait_s": 0.002, "fetch_s": 0.001, "loop_gc_s": 0.5, "loop_cpu_s": 0.5}
    stats = stats_of(Calls(abs, 60), times, num_workers=0, batch_size=2)
    assert stats.bottleneck == "gc"
    thresholds = gc.get_threshold()
    try:
        exec(line_with(stats, "gc."), {})
        assert gc.get_threshold()[0] > thresholds[0]
    finally:
        gc.set_threshold(*thresholds)


class Stream(IterableDataset):
    def __iter__(self):
        yield from range(20)


class OneShard(IterableDataset):
    def __iter__(self):
        yield from range(0 if get_worker_info().id else 20)


def test_a_stream_with_too_few_shards_is_told_so():
    times = {"wait_s": 1.0, "fetch_s": 1.0, "opening_s": 0.05, "worker_cpu_s": 0.1}
    stats = stats_of(OneShard(), times)
    assert "Only 1 of 2 workers" in stats.advice and list(lines_of(stats)) == ["num_workers=1"]
    assert "shards" not in str(stats_of(Stream(), times, epochs=1, num_workers=1))


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_start_is_not_a_slow_sample(workers):
    times = {"wait_s": 0.41, "first_batch_s": 0.4, "fetch_s": 0.401, "opening_s": 0.4}
    stats = stats_of(Stream(), times, num_workers=workers)
    assert stats.bottleneck == "startup" and "slow samples" not in str(stats.remedies)
    assert "while the stream starts" in stats.advice


def test_a_dataset_that_was_seen_to_change_is_not_told_to_promise_otherwise():
    dataset = Calls(abs, 4)
    stats = stats_of(
        dataset, STARTING, epochs=4, before_epoch=lambda: setattr(dataset, "now", object())
    )
    assert stats.refreshes and not any("always" in it or "persist" in it for it in lines_of(stats))


@pytest.mark.slow
@pytest.mark.posix
def test_a_dataset_too_large_to_compare_is_told_of_the_promise():
    dataset = Calls(abs, 4)
    dataset.table = np.ones(2 << 30, np.uint8)
    stats = stats_of(dataset, STARTING, epochs=4)
    assert stats.worker_starts == 4
    promise = arguments_in(line_with(stats, "always"))
    assert stats_of(dataset, STARTING, epochs=4, **promise).worker_starts == 1


def slow_collate(samples):
    time.sleep(0.005)
    return len(samples)


class Annotations:
    def __init__(self):
        self.items = [{"path": f"{n:0200}", "boxes": [float(n)] * 4} for n in range(150_000)]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return len(self.items[index]["path"]) + len(self.items[index]["boxes"])


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize(("batch_size", "collate_fn"), [(256, None), (4096, slow_collate)])
def test_workers_that_copy_a_list_are_told_to_pack_it(batch_size, collate_fn):
    dataset, options = Annotations(), {"num_workers": 1, "epochs": 1}
    options |= {"batch_size": batch_size, "collate_fn": collate_fn}
    line = line_with(stats_of(dataset, COMPUTING, **options), "PackedList")
    exec(line, {"dataset": dataset, "fastloader": fastloader})
    assert type(dataset.items) is fastloader.PackedList
    assert "PackedList" not in str(stats_of(dataset, COMPUTING, **options))


@pytest.fixture
def chunked(tmp_path):
    """8 MiB in 32 chunks."""
    with h5py.File(path := tmp_path / "rows.h5", "w") as file:
        rows = np.random.default_rng(0).integers(9, size=(2048, 4096), dtype="u1")
        file.create_dataset("rows", data=rows, chunks=(64, 4096), compression="gzip")
    return path


@pytest.mark.filterwarnings("ignore:This shuffle will read")
def test_a_cache_that_is_too_small_is_told_its_size(chunked):
    def stats_with(cache):
        dataset = fastloader.ArrayDataset(fastloader.open(chunked, cache=cache))
        return stats_of(dataset, COMPUTING, batch_size=64, shuffle=True, epochs=1)

    before = stats_with(fastloader.Cache("2MiB"))
    after = stats_with(**arguments_in(line_with(before, "cache=")))
    assert before.read_amplification > 10 and after.read_amplification < 1.1
    assert "ArrayDataset" not in str(before) + str(after) and "cache=" not in str(after)


HALF_CHUNKS = """
import os, sys, h5py, fastloader
sys.path.append({folder!r})
from made_up_times import stats_with_times
os.environ["FASTLOADER_CACHE"] = "1MiB"

class Halves:
    def __init__(self):
        self.rows = h5py.File({path!r})["rows"]
    def __len__(self):
        return 1024
    def __getitem__(self, index):
        start = index % 64 * 32
        return self.rows[start : start + 32][0]

if __name__ == "__main__":
    with fastloader.DataLoader(Halves(), 16, shuffle=True, num_workers=2) as loader:
        list(loader), list(loader)
        stats = stats_with_times(loader, dict(wait_s=1.0, fetch_s=2.0, worker_cpu_s=2.0))
    assert 1.5 < stats.read_amplification < 2.1, stats
    assert any(it.line.startswith("FASTLOADER_CACHE=") for it in stats.remedies), stats
    # An ArrayDataset would have to decode as much.
    (rewrite,) = [it for it in stats.remedies if it.place == "shell"]
    assert rewrite.gain < 15, stats
"""


def test_a_class_that_mostly_decodes_is_told_of_the_cache_and_not_promised_much(chunked, tmp_path):
    run_script(tmp_path, HALF_CHUNKS.format(path=str(chunked), folder=str(Path(__file__).parent)))


@pytest.mark.parametrize("kind", ["hdf5", "npy", "raw"])
def test_a_class_that_slices_is_told_of_a_command_that_runs(kind, chunked, tmp_path, capsys):
    with contextlib.ExitStack() as stack:
        if kind == "hdf5":
            array = stack.enter_context(h5py.File(chunked))["rows"]
        elif kind == "npy":
            np.save(tmp_path / "my rows.npy", np.ones((2048, 64), "f4"))
            array = np.load(tmp_path / "my rows.npy", mmap_mode="r")
        else:
            np.ones(2048, "u2").tofile(tmp_path / "tokens.bin")
            array = np.memmap(tmp_path / "tokens.bin", "u2", "r")
        stats = stats_of(Rows(array), COMPUTING, batch_size=64, shuffle=True)
    assert kind == "hdf5" or "chunk" not in str(stats.remedies)
    assert cli.main(shlex.split(line_with(stats, "fastloader inspect"))[1:]) == 0
    made = {}
    exec(capsys.readouterr().out.partition("To load it:")[2], made)
    with made["loader"] as loader:
        assert sum(len(rows) for (rows,) in loader) == 2048 and loader.stats().lane == "native"


class Clips:
    """It holds an array and the name of an array's file, but its samples come from neither."""

    def __init__(self, path, lengths):
        self.path, self.lengths, self.lengths_from = path, lengths, path.with_name("lengths.h5")

    def __len__(self):
        return len(self.lengths)

    def __getitem__(self, index):
        return torch.frombuffer(bytearray(self.path.read_bytes()), dtype=torch.int16)


def test_a_class_that_decodes_files_is_not_told_of_arrays(tmp_path):
    (path := tmp_path / "clip.wav").write_bytes(os.urandom(100_000))
    clips = Clips(path, np.full(400, 50_000))
    assert "ArrayDataset" not in str(stats_of(clips, COMPUTING, batch_size=8))
    # The same times do call for one, once the class holds an array that lies in a file.
    np.save(tmp_path / "lengths.npy", clips.lengths)
    rows = Rows(np.load(tmp_path / "lengths.npy", mmap_mode="r"))
    assert "ArrayDataset" in str(stats_of(rows, COMPUTING, batch_size=8))
