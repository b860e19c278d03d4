"""Unchanged h5py code in workers: h5py's results, without h5py's reading."""

import os

import h5py
import numpy as np
import pytest
import torch
from array_cases import (
    assert_loads_like,
    assert_same,
    numbered,
    pick,
    random_chunks,
    random_dtype,
    random_key,
    random_shape,
    random_values,
    write_chunked,
)

from fastloader.data.h5_shortcut import H5Shortcut

VALUES = numbered(300, 4, 3)


@pytest.fixture
def library_reads(monkeypatch):
    """The keys that reached h5py."""
    keys, original = [], h5py.Dataset.__getitem__

    def getitem(dataset, key, *more, **options):
        keys.append(key)
        return original(dataset, key, *more, **options)

    monkeypatch.setattr(h5py.Dataset, "__getitem__", getitem)
    return keys


def outcome(dataset, key):
    try:
        return dataset[key]
    except Exception as error:
        return type(error)


@pytest.mark.parametrize("seed", range(20))
def test_every_key_gives_what_h5py_gives(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng)
    options = pick(rng, [{}, {"chunks": random_chunks(rng, shape), "compression": "gzip"}])
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=random_values(rng, shape, random_dtype(rng)), **options)
    keys = [random_key(rng, shape) for _ in range(30)]
    keys += [0, -1, shape[0], np.int8(0), True, (0, ...), (0, slice(None)), slice(1.0, 2), (), "a"]
    with h5py.File(tmp_path / "a.h5") as file:
        dataset = file["x"]
        expected = [outcome(dataset, key) for key in keys]
        with H5Shortcut().prepare([dataset]):
            for key, wanted in zip(keys, expected, strict=True):
                got = outcome(dataset, key)
                assert type(got) is type(wanted), key
                assert getattr(got, "dtype", None) == getattr(wanted, "dtype", None)
                np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("swmr", [False, True])
@pytest.mark.parametrize("held", ["dataset", "file", "nothing"])
def test_simple_reads_do_not_reach_h5py(tmp_path, library_reads, swmr, held):
    with h5py.File(write_chunked(tmp_path / "a.h5", VALUES, 1), swmr=swmr) as file:
        handles = {"dataset": [file["x"]], "file": [file], "nothing": []}[held]
        with H5Shortcut().prepare(handles):
            for row in range(300):
                assert_same(file["x"][row], VALUES[row])
            assert_same(file["x"][5:9], VALUES[5:9])
        assert len(library_reads) < (30 if held == "nothing" else 1)
        file["x"][-5]
        assert library_reads[-1] == -5


def test_the_index_is_built_once_for_each_version_of_the_file(tmp_path):
    path, shortcut = write_chunked(tmp_path / "a.h5", VALUES, 1), H5Shortcut()
    with h5py.File(path) as file:
        first, second = (shortcut.prepare([file["x"]]) for _ in range(2))
    assert first == second
    assert list(map(id, first._parts.values())) == list(map(id, second._parts.values())) != []
    with h5py.File(write_chunked(path, VALUES + 1, 1)) as file:
        assert shortcut.prepare([file["x"]]) != first


def test_writable_closed_replaced_and_changed_files_are_left_to_h5py(tmp_path, library_reads):
    path = write_chunked(tmp_path / "a.h5", VALUES, 1)
    with h5py.File(path, "r+") as file, H5Shortcut().prepare([file["x"]]):
        for value in range(40):
            file["x"][0] = value
            assert file["x"][0].max() == value
    with h5py.File(path) as file:
        dataset = file["x"]
        with H5Shortcut().prepare([dataset]):
            assert_same(dataset[1], VALUES[1])
            os.replace(write_chunked(tmp_path / "new.h5", VALUES + 1, 2), path)
            assert_same(dataset[2], VALUES[2])  # An open file stays the old one, as in h5py.
            assert library_reads[-1] == 2
    with h5py.File(path) as file:
        dataset = file["x"]
        with H5Shortcut().prepare([dataset]):
            assert_same(dataset[1], VALUES[1] + 1)
            file.close()
            assert outcome(dataset, 1) in (ValueError, RuntimeError)


class Sprites(torch.utils.data.Dataset):
    def __init__(self, path):
        self.images = h5py.File(path, "r", swmr=True)["x"]

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        values = self.images[index]
        # h5py makes this on the first read that it does itself.
        return values, "_fast_reader" in self.images._cache_props


@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_workers_use_it(tmp_path, start_method):
    path = write_chunked(tmp_path / "a.h5", VALUES, 1)
    probe = Sprites(path)
    assert probe[0][1]
    del probe
    expected = [(row, False) for row in VALUES]
    assert_loads_like(Sprites(path), expected, "process", multiprocessing_context=start_method)
