"""Unchanged zarr and xarray code in workers: the library's results, without its reading."""

import contextlib
import os
import shutil

import numpy as np
import pytest
import torch
from array_cases import (
    assert_same,
    assert_same_batch,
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
)
from loader_kit import SPAWN

import fastloader
from fastloader.shortcuts.array_reads import SharedReads
from fastloader.shortcuts.decision import Reporter

zarr = pytest.importorskip("zarr")
from fastloader.shortcuts.zarr_reads import ZarrDecision  # noqa: E402

IS_ZARR_3 = zarr.__version__ >= "3"
VALUES = numbered(120, 4, 3)


@contextlib.contextmanager
def shortcut():
    """As in a worker. Gives the bytes that it has delivered, and what it has said."""
    shared, said = SharedReads(), []
    with ZarrDecision(shared).patches(Reporter("zarr", said.append)):
        yield lambda: shared.counters.totals()["bytes_delivered"], said
    assert not any(note.is_wrong for note in said), said


def write(path, values=VALUES, chunks=(8, 4, 3), **options):
    form = {"shape": values.shape, "chunks": chunks, "dtype": values.dtype}
    zarr.open_array(path, mode="w", **form, **options)[...] = values
    return zarr.open_array(path, mode="r")


@pytest.mark.parametrize("seed", range(16))
def test_every_key_gives_what_zarr_gives(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = random_shape(rng, 6)
    options = {"zarr_format": 2} if IS_ZARR_3 and seed % 2 else {}
    options |= {"order": pick(rng, "CF")} if seed % 2 else {}
    array = write(
        tmp_path, random_values(rng, shape, random_dtype(rng)), random_chunks(rng, shape), **options
    )
    keys = [make(rng, shape) for make in (random_key, random_view_key) for _ in range(10)]
    corner = (0,) * len(shape)
    keys += [
        0,
        -1,
        shape[0],
        np.int8(0),
        True,
        corner,
        (*corner, ...),
        slice(1.0, 2),
        (),
        "a",
        [0, 0],
    ]
    ways = [
        lambda key: array[key],
        lambda key: array.oindex[key],
        lambda key: array.get_basic_selection(key),
    ]
    expected = [outcome(way, key) for way in ways for key in keys]
    with shortcut() as (delivered, _):
        for _ in range(2):  # The first of a kind is zarr's own.
            assert_same_outcomes([outcome(way, key) for way in ways for key in keys], expected)
        assert delivered() > 0


def test_reads_and_look_ups_do_not_reach_the_store(tmp_path, monkeypatch):
    root = zarr.open_group(tmp_path, mode="w")
    root.zeros(name="a/x", shape=VALUES.shape, chunks=(8, 4, 3), dtype="i4")[:] = VALUES
    root, original = zarr.open_group(tmp_path, mode="r"), zarr.Array.__getitem__

    def read(row):
        assert_same(root["a"]["x"][row : row + 9, [1, 3], :], VALUES[row : row + 9, [1, 3]])
        assert_same(root["a/x"].oindex[[row, 2], 1, [2, 0]], VALUES[[row, 2], 1][:, [2, 0]])

    with shortcut() as (_, said):
        read(0)
        monkeypatch.setattr(type(root.store), "get" if IS_ZARR_3 else "__getitem__", None)
        for row in range(100):
            read(row)
    assert [note.obstacle for note in said] == [None] and zarr.Array.__getitem__ is original


def test_changes_in_the_middle_of_a_pass_show_as_under_zarr(tmp_path):
    path = tmp_path / "group"
    zarr.open_group(path, mode="w")
    array, root = write(path / "x"), zarr.open_group(path, mode="r")
    write(tmp_path / "negated", -VALUES), write(tmp_path / "longer", numbered(130, 4, 3), (5, 4, 3))
    chunk = "c/0/0/0" if IS_ZARR_3 else "0.0.0"
    with shortcut():
        assert_same(array[1], root["x"][1])
        os.replace(tmp_path / "negated" / chunk, path / "x" / chunk)
        assert_same(array[1], -VALUES[1])
        (path / "x" / chunk).write_bytes(b"damaged")
        damaged = outcome(array.__getitem__, 1)
        shutil.rmtree(path / "x")
        os.rename(tmp_path / "longer", path / "x")
        assert_same(root["x"][125], numbered(130, 4, 3)[125])
    write(path / "x")
    (path / "x" / chunk).write_bytes(b"damaged")
    assert damaged == outcome(array.__getitem__, 1) and issubclass(damaged[0], Exception)


def test_what_is_left_to_zarr_says_why(tmp_path):
    stale = write(tmp_path / "stale", fill_value=0)
    write(tmp_path / "stale", np.ones_like(VALUES), fill_value=1)
    written = write(tmp_path / "written") and zarr.open_array(tmp_path / "written", mode="a")
    in_memory, expected = zarr.array(VALUES), stale[3]
    with shortcut() as (_, said):
        assert_same(stale[3], expected)
        assert_same(in_memory[3], VALUES[3])
        for value in range(20):
            written[0] = value
            assert written[0].max() == value
    reasons = " ".join(note.obstacle for note in said)
    assert all(words in reasons for words in ("has changed", "Store", "writes"))


class Windows(torch.utils.data.Dataset):
    def __init__(self, path, library):
        self.path, self.library = path, library
        self.data = None if library == "zarr, opened for each sample" else self.open()

    def open(self):
        if self.library.startswith("zarr"):
            return zarr.open_group(self.path, mode="r")
        import xarray

        return xarray.open_dataset(self.path, engine=self.library.split()[-1], cache=False)

    def __len__(self):
        return len(VALUES) - 3

    def __getitem__(self, index):
        data = self.open() if self.data is None else self.data
        return np.asarray(data["x"][index : index + 3, [0, 2], 1:])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Consolidated")
@pytest.mark.parametrize(
    ("library", "start_method"),
    [
        ("zarr", "fork"),
        ("zarr", SPAWN),
        ("zarr, opened for each sample", "fork"),
        ("xarray over zarr", "fork"),
        ("xarray over h5netcdf", "fork"),
    ],
)
def test_workers_share_one_cache(tmp_path, library, start_method):
    data = pytest.importorskip("xarray").Dataset({"x": (("t", "y", "z"), VALUES)})
    name = "h5py" if "h5netcdf" in library else "zarr"
    if name == "h5py":
        pytest.importorskip("h5netcdf")
        encoding = {"x": {"chunksizes": (8, 4, 3), "zlib": True}}
        data.to_netcdf(tmp_path / "a", engine="h5netcdf", encoding=encoding)
    else:
        data.to_zarr(tmp_path / "a", encoding={"x": {"chunks": (8, 4, 3)}})
    dataset = Windows(tmp_path / "a", library)
    expected = [VALUES[t : t + 3, [0, 2], 1:] for t in range(len(dataset))]
    options = {"num_workers": 2, "multiprocessing_context": start_method}
    with fastloader.DataLoader(dataset, 4, **options) as loader:
        for _ in range(3):
            assert_same_batch(list(loader), list(torch.utils.data.DataLoader(expected, 4)))
    stats = loader.stats()
    assert stats.shortcuts[name].startswith("used") and stats.read_amplification < 1
    assert stats.cache_misses == len(VALUES) // 8 and stats.cache_hits > 2 * len(dataset)


def test_without_workers_it_says_why_not(tmp_path):
    loader = fastloader.DataLoader(torch.utils.data.Subset(write(tmp_path), range(8)), 4)
    assert_same(next(iter(loader)).numpy(), VALUES[:4])
    assert "only in worker processes" in loader.stats().shortcuts["zarr"]
