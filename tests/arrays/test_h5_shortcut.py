"""Unchanged h5py code in workers: h5py's results, without h5py's reading."""

import os
import subprocess
import sys

import h5py
import numpy as np
import pytest
import torch
from array_cases import (
    assert_same,
    assert_same_outcomes,
    numbered,
    outcome,
    pick,
    random_chunks,
    random_dtype,
    random_key,
    random_shape,
    random_values,
    random_view_key,
    write_chunked,
)
from loader_kit import SPAWN, run_script

import fastloader
from fastloader.readers.formats import hdf5_index, hdf5_listing
from fastloader.shortcuts.decision import Reporter
from fastloader.shortcuts.hdf5.reads import Indexes

VALUES = numbered(300, 4, 3)


@pytest.fixture
def library_reads(monkeypatch):
    """The keys that reached h5py."""
    keys, original = [], h5py.Dataset.__getitem__

    def getitem(dataset, key, *more, **options):
        if not dataset.file.filename.endswith("check.h5"):  # The shortcut's own fixed cases.
            keys.append(key)
        return original(dataset, key, *more, **options)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", getitem)
    return keys


def shortcut_for(handles):
    """As in a worker, but also over the fixture's patch. A difference from h5py fails the test."""

    def tell(outcome):
        assert not outcome.is_wrong, outcome

    return Indexes().prepare(handles).replacing_getitem(Reporter("h5py", tell))


@pytest.mark.parametrize("seed", range(20))
def test_every_key_gives_what_h5py_gives(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    options = pick(rng, [{}, {"chunks": random_chunks(rng, shape), "compression": "gzip"}])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=random_values(rng, shape, random_dtype(rng)), **options)
    keys = [make(rng, shape) for make in (random_key, random_view_key) for _ in range(30)]
    keys += [0, -1, shape[0], np.int8(0), True, (0, ...), (0, slice(None)), slice(1.0, 2), (), "a"]
    corner, rising = (0,) * len(shape), np.unique(rng.integers(shape[-1], size=3))
    keys += [corner, (*corner, ...), (..., rising), (..., rising.tolist()), [0, 0], (..., ...)]
    with h5py.File(tmp_path / "a.h5") as file:
        dataset = file["x"]
        expected = [outcome(dataset.__getitem__, key) for key in keys]
        with shortcut_for([dataset]):
            for _ in range(2):  # The first of a kind is h5py's own.
                assert_same_outcomes([outcome(dataset.__getitem__, key) for key in keys], expected)


@pytest.mark.parametrize("names", ["ab", "abs"])
def test_rows_of_a_table(tmp_path, library_reads, names):
    table = np.zeros(9, [(name, {"a": ">i2", "b": "3f4", "s": "S2"}[name]) for name in names])
    table["a"], table["b"] = range(9), numbered(9, 3)
    with h5py.File(write_chunked(tmp_path / "a.h5", table, 4)) as file:
        dataset, keys = file["x"], [0, 1, 2, slice(2, 7), slice(None, None, 3), [1, 8]]
        expected = [dataset[key] for key in keys]
        library_reads.clear()
        with shortcut_for([dataset]):
            assert_same_outcomes([dataset[key] for key in keys], expected)
    assert len(library_reads) == (len(keys) if "s" in names else 3)


def test_a_file_that_is_opened_for_each_sample(tmp_path, library_reads):
    path = write_chunked(tmp_path / "a.h5", VALUES, 7)
    with shortcut_for([]):
        for values in (VALUES, -VALUES):
            for row in range(100):
                with h5py.File(path) as file:
                    assert_same(file["x"][row::90, 1:, [0, 2]], values[row::90, 1:, [0, 2]])
            write_chunked(path, -VALUES, 5)  # Which a lock of the shortcut's would refuse.
    assert len(library_reads) < 40


def test_a_file_that_the_dataset_rewrites_between_its_reads(tmp_path):
    path = write_chunked(tmp_path / "a.h5", VALUES, 7)
    with shortcut_for([]):
        for value in range(20):
            with h5py.File(path, "r+") as file:
                file["x"][0, 0, 0] = value
            with h5py.File(path) as file:
                rows = file["x"]
                assert {rows[0, 0, 0] for _ in range(20)} == {value}


def test_datasets_that_are_read_once_are_not_indexed(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for number in range(100):
            file.create_dataset(f"{number}/x", data=VALUES[number], compression="gzip")
    listed = []
    monkeypatch.setattr(hdf5_listing, "list_chunks", lambda *arguments: listed.append(1))
    with h5py.File(tmp_path / "a.h5") as file, shortcut_for([file]):
        for number in range(100):
            assert_same(file[f"{number}/x"][()], VALUES[number])
    assert not listed


@pytest.mark.parametrize("swmr", [False, True])
@pytest.mark.parametrize("held", ["dataset", "file", "nothing"])
def test_simple_reads_do_not_reach_h5py(tmp_path, library_reads, swmr, held):
    with h5py.File(write_chunked(tmp_path / "a.h5", VALUES, 1), swmr=swmr) as file:
        handles = {"dataset": [file["x"]], "file": [file], "nothing": []}[held]
        with shortcut_for(handles):
            for row in range(300):
                assert_same(file["x"][row], VALUES[row])
            assert_same(file["x"][5:9], VALUES[5:9])
        # The first read of each form is made both ways.
        assert len(library_reads) < 30 if held == "nothing" else library_reads == [0, slice(5, 9)]
        file["x"][-5]
        assert library_reads[-1] == -5


def test_the_index_is_built_once_for_each_version_of_the_file(tmp_path):
    path, shortcut = write_chunked(tmp_path / "a.h5", VALUES, 1), Indexes()
    with h5py.File(path) as file:
        first, second = (shortcut.prepare([file["x"]]) for _ in range(2))
    assert first == second
    assert list(map(id, first.parts.values())) == list(map(id, second.parts.values())) != []
    with h5py.File(write_chunked(path, VALUES + 1, 1)) as file:
        assert shortcut.prepare([file["x"]]) != first


@pytest.mark.posix
def test_writable_closed_and_replaced_files_give_what_h5py_gives(tmp_path, library_reads):
    path = write_chunked(tmp_path / "a.h5", VALUES, 1)
    with h5py.File(path, "r+") as file, shortcut_for([file["x"]]):
        for value in range(40):
            file["x"][0] = value
            assert file["x"][0].max() == value
    with h5py.File(path) as file:
        dataset = file["x"]
        with shortcut_for([dataset]):
            assert_same(dataset[1], VALUES[1])
            os.replace(write_chunked(tmp_path / "new.h5", VALUES + 1, 2), path)
            assert_same(dataset[2], VALUES[2])  # An open file stays the old one, as in h5py.
            assert 2 not in library_reads  # It is read through h5py's own descriptor.
    with h5py.File(path) as file:
        dataset = file["x"]
        with shortcut_for([dataset]):
            assert_same(dataset[1], VALUES[1] + 1)
            file.close()
            assert outcome(dataset.__getitem__, 1)[0] in (ValueError, RuntimeError)


def through_h5py(images):
    return "_fast_reader" in images._cache_props  # h5py makes this at its own first read.


class Sprites(torch.utils.data.Dataset):
    def __init__(self, path, swmr=True):
        self.images = h5py.File(path, "r", swmr=swmr)["x"]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.images[index], through_h5py(self.images)


class LazySprites(torch.utils.data.Dataset):
    def __init__(self, path):
        self.path, self.images = path, None

    def __len__(self):
        with h5py.File(self.path) as file:
            return len(file["x"])

    def __getitem__(self, index):
        if self.images is None:
            self.images = h5py.File(self.path)["x"]
        self.images._cache_props.clear()
        return self.images[index], through_h5py(self.images)


def epoch(loader):
    """The values, and for each whether h5py had to read."""
    return [torch.cat(column).numpy() for column in zip(*loader, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("start_method", "swmr"),
    [("fork", False), ("fork", True), ("forkserver", False), ("spawn", True)],
)
def test_workers_use_it_and_are_kept(tmp_path, monkeypatch, start_method, swmr):
    listed, list_chunks = [], hdf5_listing.list_chunks
    monkeypatch.setattr(hdf5_listing, "list_chunks", lambda *a: listed.append(list_chunks(*a)))
    dataset = Sprites(write_chunked(tmp_path / "a.h5", VALUES, 1), swmr)
    options = {"multiprocessing_context": start_method}
    with fastloader.DataLoader(dataset, 16, num_workers=2, **options) as loader:
        for _ in range(3):
            values, used_h5py = epoch(loader)
            assert_same(values, VALUES)
            assert not used_h5py.any()
        assert (loader.stats().worker_starts, len(listed)) == (1, 1), loader.stats().refreshes
    assert dataset[0][1]  # The parent's h5py is as it was.


def replace(path, values):
    os.replace(write_chunked(path.with_name("new.h5"), values, 3), path)


def rewrite(path, values):
    with h5py.File(path, "r+") as file:
        file["x"].resize(len(values), 0)
        file["x"][...] = values


@pytest.mark.slow
@pytest.mark.parametrize("kind", [Sprites, LazySprites])
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_a_file_that_changes_between_epochs_is_indexed_anew(tmp_path, start_method, kind):
    path = write_chunked(tmp_path / "a.h5", VALUES, 1, maxshape=(None, 4, 3))
    dataset, noise = (
        kind(path),
        np.random.default_rng(0).integers(2**30, size=(400, 4, 3), dtype="i4"),
    )
    options = {"num_workers": 2, "multiprocessing_context": start_method}
    with fastloader.DataLoader(dataset, 16, **options) as loader:
        assert_same(epoch(loader)[0], VALUES)
        for change, expected in [(rewrite, noise[:300]), (rewrite, noise), (replace, -VALUES)]:
            if kind is Sprites:
                dataset.images.file.close()
            change(path, expected)
            dataset.__init__(path)
            values, used_h5py = epoch(loader)
            assert_same(values, expected)
            assert not used_h5py[-100:].any()


@pytest.mark.posix
def test_a_forked_worker_keeps_reading_the_file_that_was_opened_as_under_torch(tmp_path):
    dataset = Sprites(write_chunked(tmp_path / "a.h5", VALUES, 1))
    with fastloader.DataLoader(
        dataset, 16, num_workers=2, multiprocessing_context="fork"
    ) as loader:
        epoch(loader)
        replace(tmp_path / "a.h5", -VALUES)
        assert_same(epoch(loader)[0], VALUES)


WRITER = """
import sys, h5py
with h5py.File(sys.argv[1], "w", libver="latest") as file:
    rows = file.create_dataset("x", (0, 2), "i4", maxshape=(None, 2), chunks=(4, 2), compression=1)
    file.swmr_mode = True
    for line in sys.stdin:
        for row in range(len(rows), int(line)):
            rows.resize(row + 1, 0)
            rows[row] = row
        rows.flush()
        print(flush=True)
"""


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "forkserver"])
def test_a_file_that_a_live_writer_grows(tmp_path, start_method):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([sys.executable, "-c", WRITER, tmp_path / "a.h5"], **pipes) as writer:

        def grow(rows):
            writer.stdin.write(b"%d\n" % rows)
            assert writer.stdout.readline()

        grow(1)
        dataset = Sprites(tmp_path / "a.h5")
        options = {"num_workers": 2, "multiprocessing_context": start_method}
        with fastloader.DataLoader(dataset, 16, **options) as loader:
            for rows in (70, 75, 130):  # Each ends inside a chunk, which the next then moves.
                grow(rows)
                dataset.images.refresh()
                assert epoch(loader)[0][:, 1].tolist() == list(range(rows))


def test_a_large_index_does_not_hold_up_the_first_epoch(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_index, "QUICK_CHUNKS", 10)
    monkeypatch.setattr(hdf5_index, "_SHARED_CHUNKS", 10)
    gate = tmp_path / "gate"
    waiting = f"import os, time\nwhile not os.path.exists({str(gate)!r}): time.sleep(0.01)\n"
    monkeypatch.setattr(hdf5_index, "_RUN_HELPER", waiting + hdf5_index._RUN_HELPER)
    dataset = Sprites(write_chunked(tmp_path / "a.h5", VALUES, 1))
    options = {"num_workers": 2, "multiprocessing_context": SPAWN}
    with fastloader.DataLoader(dataset, 16, **options) as loader:
        try:
            values, used_h5py = epoch(loader)
        finally:
            gate.touch()
        assert used_h5py.all()
        while used_h5py.any():
            assert_same(values, VALUES)
            values, used_h5py = epoch(loader)
        assert_same(values, VALUES)


def test_members_of_a_held_file_are_indexed_only_up_to_a_total(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        for name in "abcdef":
            file.create_dataset(name, (60_000,), "u1", chunks=(1,))
    with h5py.File(tmp_path / "a.h5") as file:
        assert 0 < len(Indexes().prepare([file]).parts) < 6


@pytest.mark.posix
def test_its_cache_leaves_a_limited_address_space_to_the_program(tmp_path):
    source = """
        import resource, h5py, psutil, fastloader
        from fastloader.system.resources import memory_limit_bytes
        used = psutil.Process().memory_info().vms
        resource.setrlimit(resource.RLIMIT_AS, (limit := used + memory_limit_bytes() // 3, limit))
        loader = fastloader.DataLoader(range(4), num_workers=1, multiprocessing_context="fork")
        assert len(list(loader)) == 4
        assert psutil.Process().memory_info().vms - used < limit // 16 + (limit - used) // 2
    """
    run_script(tmp_path, source)
