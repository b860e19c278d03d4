"""Advice follows from the dataset and the measurements, and its lines can be typed as they are.

That they also make programs faster is for benchmarks/test_advice.py to show.
"""

import contextlib
import gc
import os
import shlex
import time

import h5py
import numpy as np
import pytest
import torch
from loader_kit import Calls, run_script
from torch.utils.data import IterableDataset

import fastloader
from fastloader import cli, resources


def stats_of(dataset, *, epochs=2, before_epoch=lambda: None, **options):
    with fastloader.DataLoader(dataset, **{"num_workers": 2, **options}) as loader:
        for _ in range(epochs):
            before_epoch()
            for _ in loader:
                pass
        return loader.stats()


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


def test_a_dataset_that_waits_is_told_of_more_workers():
    dataset = Calls(lambda index: time.sleep(0.02) or index, 40)
    arguments = arguments_in(line_with(stats_of(dataset), "num_workers="))
    assert stats_of(dataset, **arguments).num_workers > 2


@pytest.mark.skipif(resources.usual_cpus() < 2, reason="needs a second CPU")
def test_threads_that_only_spin_do_not_hide_that_workers_would_help():
    def load(index):
        torch.ones(200_000).mul_(2)  # Large enough to wake torch's threads, which then spin.
        return sum(range(50_000))

    stats = stats_of(Calls(load, 200), batch_size=8, num_workers=0)
    assert arguments_in(line_with(stats, "num_workers="))["num_workers"] >= 2


@pytest.mark.skipif(resources.usual_cpus() < 2, reason="needs a second CPU")
def test_a_step_that_fills_every_cpu_is_not_told_of_a_worker():
    def load(index):
        end_s = time.perf_counter() + 0.002
        while time.perf_counter() < end_s:
            pass
        return index

    weights, loader = torch.rand(200, 200), fastloader.DataLoader(Calls(load, 100))
    start_s, start_cpu_s = time.perf_counter(), time.process_time()
    for _ in loader:
        end_s = time.perf_counter() + 0.004
        while time.perf_counter() < end_s:
            weights @ weights
    busy_cpus = (time.process_time() - start_cpu_s) / (time.perf_counter() - start_s)
    if busy_cpus < 0.95 * resources.usual_cpus():
        pytest.skip("torch's threads did not get every CPU")
    stats = loader.stats()
    assert stats.wait_fraction > 0.2 and "num_workers" not in str(stats.remedies)


def test_cheap_samples_are_told_of_no_workers():
    stats = stats_of(Calls(abs, 2000), num_workers=1)
    assert stats_of(Calls(abs), **arguments_in(line_with(stats, "num_workers="))).lane == "inline"


def test_where_nothing_would_help_it_says_so():
    stats = stats_of(Calls(abs, 2000), num_workers=0)
    assert "knows no remedy" in stats.advice and not stats.remedies


class Collecting:
    def __len__(self):
        return 60

    def __getitem__(self, index):
        if index % 20 == 7:
            for _ in range(3):
                gc.collect()
        return index


def test_the_collectors_pauses_are_not_blamed_on_samples():
    stats = stats_of(Collecting(), num_workers=0, batch_size=2)
    assert stats.bottleneck == "gc" and stats.seconds["loop_gc"] > 10 * stats.seconds["fetch"]
    assert all(took_s < stats.seconds["loop_gc"] / 60 for _, took_s in stats.slowest_samples)
    thresholds = gc.get_threshold()
    try:
        exec(line_with(stats, "gc."), {})
        assert gc.get_threshold()[0] > thresholds[0]
    finally:
        gc.set_threshold(*thresholds)


class SlowToStart(IterableDataset):
    def __iter__(self):
        time.sleep(0.4)
        yield from range(20)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_streams_start_is_not_a_slow_sample(workers):
    stats = stats_of(SlowToStart(), num_workers=workers)
    assert stats.bottleneck == "startup" and "slow samples" not in str(stats.remedies)
    assert "while the stream starts" in stats.advice


def test_a_dataset_that_was_seen_to_change_is_not_told_to_promise_otherwise():
    dataset = Calls(abs, 4)
    stats = stats_of(dataset, epochs=4, before_epoch=lambda: setattr(dataset, "now", object()))
    assert stats.refreshes and not any("always" in it or "persist" in it for it in lines_of(stats))


@pytest.mark.posix
def test_a_dataset_too_large_to_compare_is_told_of_the_promise():
    dataset = Calls(abs, 4)
    dataset.table = np.ones(2 << 30, np.uint8)
    stats = stats_of(dataset, epochs=4)
    assert stats.worker_starts == 4
    assert (
        stats_of(dataset, epochs=4, **arguments_in(line_with(stats, "always"))).worker_starts == 1
    )


class Annotations:
    def __init__(self):
        self.items = [{"path": f"{n:0200}", "boxes": [float(n)] * 4} for n in range(150_000)]

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        return len(self.items[index]["path"]) + len(self.items[index]["boxes"])


@pytest.mark.posix
def test_workers_that_copy_a_list_are_told_to_pack_it():
    dataset, options = Annotations(), {"batch_size": 256, "num_workers": 1, "epochs": 1}
    line = line_with(stats_of(dataset, **options), "PackedList")
    exec(line, {"dataset": dataset, "fastloader": fastloader})
    assert type(dataset.items) is fastloader.PackedList
    assert "PackedList" not in str(stats_of(dataset, **options))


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
        return stats_of(dataset, batch_size=64, shuffle=True, epochs=1)

    before = stats_with(fastloader.Cache("2MiB"))
    after = stats_with(**arguments_in(line_with(before, "cache=")))
    assert before.read_amplification > 10 and after.read_amplification < 1.1
    assert "ArrayDataset" not in str(before) + str(after) and "cache=" not in str(after)


HALF_CHUNKS = """
import os, h5py, fastloader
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
        stats = loader.stats()
    assert 1.5 < stats.read_amplification < 2.1, stats
    assert any(it.line.startswith("FASTLOADER_CACHE=") for it in stats.remedies), stats
    # An ArrayDataset would have to decode as much.
    assert all(it.gain < 15 for it in stats.remedies if it.place == "shell"), stats
"""


def test_a_class_that_mostly_decodes_is_told_of_the_cache_and_not_promised_much(chunked, tmp_path):
    run_script(tmp_path, HALF_CHUNKS.format(path=str(chunked)))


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
        stats = stats_of(Rows(array), batch_size=64, shuffle=True)
    assert kind == "hdf5" or "chunk" not in str(stats.remedies)
    assert cli.main(shlex.split(line_with(stats, "fastloader inspect"))[1:]) == 0
    made = {}
    exec(capsys.readouterr().out.partition("To load it:")[2], made)
    with made["loader"] as loader:
        assert sum(len(rows) for (rows,) in loader) == 2048 and loader.stats().lane == "native"


def test_a_class_that_decodes_files_is_not_told_of_arrays(tmp_path):
    (path := tmp_path / "clip.wav").write_bytes(os.urandom(100_000))
    dataset = Calls(
        lambda index: torch.frombuffer(bytearray(path.read_bytes()), dtype=torch.int16), 400
    )
    assert "ArrayDataset" not in str(stats_of(dataset, batch_size=8))
