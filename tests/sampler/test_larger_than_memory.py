"""With data eight times the cache, an epoch decodes little more than it needs."""

import json
import warnings
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from loader_kit import read_counters, run_script
from sampler_cases import (
    ROWS,
    STORED_BYTES,
    WIDTH,
    SixAhead,
    regrouped_since_the_first_release,
    write_rows,
)

import fastloader
from fastloader import ArrayDataset, Cache, ChunkShuffleSampler, DataLoader, stack
from fastloader.readers.sampling import read_ahead

SHUFFLED = np.random.default_rng(0).permutation(ROWS)
DATASETS = {
    "windows": lambda a: ArrayDataset(a, window=8),
    "steps": lambda a: ArrayDataset(a, a, steps=([-1, 0], 6)),
    "episodes": lambda a: ArrayDataset(
        a, steps={0: range(-1, 8)}, episode_ends=[*range(130, ROWS, 130), ROWS], pad="edge"
    ),
    "shifted views": lambda a: ArrayDataset(a.view[:-6], a.view[6:]),
    "a stack": lambda a: ArrayDataset(stack([a.view[::-1, 3], a.view[::-1, 9]], 1), window=3),
    "a join of views": lambda a: ArrayDataset(fastloader.open([a.view[803:], a.view[:803]])),
    "a shuffled list": lambda a: ArrayDataset(a.view[SHUFFLED]),
    "random windows": lambda a: ArrayDataset(a, steps={0: [0, 1]}, random_window=16),
    "a class": SixAhead,
    "a class over a view": lambda a: SixAhead(a.view[:, :8]),
}


def first_numbers(loader):
    return sorted(n for batch in loader for n in batch[0].reshape(len(batch[0]), -1)[:, 0].tolist())


@pytest.mark.slow
@pytest.mark.parametrize("chunk_rows", [1, 8])
@pytest.mark.parametrize("name", DATASETS)
def test_an_epoch_decodes_each_chunk_about_once(tmp_path, name, chunk_rows):
    path = write_rows(tmp_path / "a.h5", chunk_rows)
    dataset = DATASETS[name](fastloader.open(path, cache=Cache(STORED_BYTES // 8)))
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        sampler = ChunkShuffleSampler(dataset)
    with DataLoader(dataset, 8, sampler=sampler, num_workers=2) as loader:
        numbers = first_numbers(loader)
    assert STORED_BYTES <= read_counters(dataset)["bytes_decoded"] <= 1.2 * STORED_BYTES
    assert numbers == first_numbers(DataLoader(dataset, 200))
    assert abs(np.corrcoef(list(sampler), range(len(dataset)))[0, 1]) < 0.6


def test_the_cache_is_told_of_little_more_than_it_holds(tmp_path, monkeypatch):
    """Or chunks that a far later window reaches into would fill it."""
    announce, told = read_ahead._announce, []
    monkeypatch.setattr(read_ahead, "_announce", lambda *it: told.extend(it[2]) or announce(*it))
    array = fastloader.open(write_rows(tmp_path / "a.h5", 8), cache=Cache(STORED_BYTES // 8))
    next(iter(ChunkShuffleSampler(DATASETS["windows"](array))))
    assert ROWS // 8 <= len(told) <= 2 * ROWS // 8


def test_the_rows_of_a_sparse_matrix(tmp_path):
    counts = np.random.default_rng(0).integers(0, 200, ROWS)
    with h5py.File(tmp_path / "a.h5ad", "w") as file:
        file["X/indptr"] = np.append(0, counts.cumsum())
        for name in ("data", "indices"):
            values = np.concatenate([*map(np.arange, counts)])
            file.create_dataset(f"X/{name}", data=values, chunks=(900,), compression=1)
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": (ROWS, 200)})
    array = fastloader.open(tmp_path / "a.h5ad", "X", cache=Cache(2 * values.nbytes // 8))
    dataset = ArrayDataset(array)
    with DataLoader(dataset, 8, sampler=ChunkShuffleSampler(dataset), num_workers=2) as loader:
        assert sum(rows.sum() for (rows,) in loader) == values.sum()
    assert read_counters(dataset)["bytes_decoded"] <= 1.2 * 2 * values.nbytes


# In a program of its own, since the default cache lasts as long as anything holds it.
OVER_A_LIBRARY = """
import os, sys, warnings
sys.path.insert(0, {tests!r})
import h5py, xarray, zarr
from sampler_cases import *
os.environ["FASTLOADER_CACHE"] = str(STORED_BYTES // 8)
h5, store = write_rows(Path("a.h5"), 8), write_rows(Path("a.zarr"), 8)
data = xarray.Dataset({{"x": (("t", "w"), h5py.File(h5)["x"][:])}})
data.to_zarr("b.zarr", encoding={{"x": {{"chunks": (8, WIDTH)}}}})

class Lazy(SixAhead):
    def __len__(self):
        return ROWS - 6
    def __getitem__(self, index):
        with h5py.File(self.rows) as file:
            return file["x"][index]

def epoch(dataset, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        options["multiprocessing_context"] = "fork"
        with fastloader.DataLoader(dataset, 8, num_workers=2, **options) as loader:
            assert len(list(loader)) == len(loader)
    warned = sum("FASTLOADER_CACHE" in str(warning.message) for warning in caught)
    return loader.stats().read_amplification, warned

lazy = xarray.open_zarr("b.zarr", chunks=None)["x"]
for rows in (h5py.File(h5)["x"], zarr.open_array(store), lazy, fastloader.open(h5)):
    dataset = SixAhead(rows)
    amplification, warned = epoch(dataset, sampler=fastloader.ChunkShuffleSampler(dataset))
    assert 0.5 <= amplification <= 0.6 and not warned, (rows, amplification)  # Rows come twice.
    if not isinstance(rows, fastloader.Array):
        amplification, warned = epoch(dataset, shuffle=True)
        assert amplification > 4 and warned == 1, (rows, amplification, warned)
assert epoch(Lazy(h5), shuffle=True)[1] == 1 and epoch(Lazy(h5))[1] == 0
"""


@pytest.mark.slow
def test_classes_over_h5py_zarr_and_xarray(tmp_path):
    for library in ("zarr", "xarray"):
        pytest.importorskip(library)
    source = OVER_A_LIBRARY.format(tests=str(Path(__file__).parent))
    run_script(tmp_path, f"from pathlib import Path\n{source}")


def test_a_plain_shuffle_gets_a_warning_unless_it_is_known_to_cost_nothing(tmp_path):
    class Unrelated(SixAhead):
        def __len__(self):
            return 10

    array = fastloader.open(write_rows(tmp_path / "a.h5", 8))
    for dataset in (list(range(9)), Unrelated(array), torch.utils.data.Subset(range(9), [1, 2])):
        with pytest.warns(UserWarning, match="only give a plain shuffle") as caught:
            assert sorted(ChunkShuffleSampler(dataset)) == list(range(len(dataset)))
        assert len(caught) == 1 and caught[0].filename == __file__
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ChunkShuffleSampler(ArrayDataset(np.zeros((9, WIDTH))))


def test_checkpoints_of_the_first_release_go_on_in_its_order(tmp_path):
    """The file has, from commit 81ac4f8, the state after 5 batches of 8 and the indices left."""
    saved = json.loads(Path(__file__).with_name("samplers-81ac4f8.json").read_text())
    for name, dataset in regrouped_since_the_first_release(tmp_path).items():
        state, rest = saved[name]
        sampler = ChunkShuffleSampler(dataset)
        assert sampler._resume_state(0)["layout_checksum"] != state["layout_checksum"]
        sampler._resume_from(state)
        assert list(sampler) == rest


def test_windows_resume_under_another_cache(tmp_path):
    path = write_rows(tmp_path / "a.h5", 8)
    datasets = [
        ArrayDataset(fastloader.open(path, cache=Cache(STORED_BYTES // n)), window=4)
        for n in (8, 0.5)
    ]
    for before, after in (datasets, datasets[::-1]):
        first, second = (DataLoader(d, 8, sampler=ChunkShuffleSampler(d)) for d in (before, after))
        next(batches := iter(first))
        second.load_state_dict(first.state_dict())
        assert all(torch.equal(a, b) for (a,), (b,) in zip(batches, second, strict=True))
