"""One budget for every reader: what is decoded how often, and what a dead reader leaves."""

import contextlib
import gc
import multiprocessing
import os
import signal
import threading
import time
import warnings

import h5py
import numpy as np
import psutil
import pytest
import torch
from array_cases import assert_same, decoded_bytes, numbered, write_chunked
from loader_kit import IS_WINDOWS, read_counters

import fastloader
from fastloader import ArrayDataset, Cache, Convert, system
from fastloader.system.resources import memory_limit_bytes

VALUES = numbered(1200, 2048)
ROWS = 100
CHUNK_BYTES = VALUES[:ROWS].nbytes


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write_chunked(
        tmp_path_factory.mktemp("cache") / "a.h5", VALUES, ROWS, compression="lzf", shuffle=True
    )


def rows_of(loader):
    batches = [batch[0].numpy() for batch in loader]
    rows = np.concatenate(batches)[:, 0] // VALUES.shape[1]
    assert_same(np.concatenate(batches), VALUES[rows])
    return rows.tolist()


@pytest.mark.parametrize(
    ("size", "expected"),
    [
        (1000, 1000),
        (1e6, 10**6),
        ("4GiB", 4 << 30),
        ("4 gb", 4 * 10**9),
        (" 1.5M ", 3 << 19),
        ("512", 512),
        (0, 0),
    ],
)
def test_sizes(size, expected):
    assert Cache(size).memory == expected


@pytest.mark.parametrize(
    "size", ["", "lots", "-1GB", "4 GiBs", "120%", -1, 0.25, float("nan"), None, True]
)
def test_bad_sizes_are_named(size):
    with pytest.raises((ValueError, TypeError), match="memory"):
        Cache(size)


def test_a_percentage_is_divided_among_local_ranks(monkeypatch):
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert Cache("25%").memory == pytest.approx(memory_limit_bytes() / 16, abs=1)


@pytest.mark.parametrize("chunks", [None, 4])
@pytest.mark.parametrize("transform", [None, tuple], ids=["native", "process"])
def test_reading_in_order_decodes_each_chunk_once(path, chunks, transform):
    array = fastloader.open(path, cache=chunks and Cache(chunks * CHUNK_BYTES))
    dataset = ArrayDataset(array, transform=transform)
    assert rows_of(fastloader.DataLoader(dataset, 16, num_workers=2)) == list(range(1200))
    assert decoded_bytes(dataset) == VALUES.nbytes


def test_slices_in_order_are_read_ahead(path):
    array = fastloader.open(path, cache=Cache(4 * CHUNK_BYTES))
    array[:10], array[10:20]
    while decoded_bytes(array) < 3 * CHUNK_BYTES:
        time.sleep(0.01)
    for first in range(20, 1200, 10):
        assert_same(array[first : first + 10], VALUES[first : first + 10])
    assert decoded_bytes(array) == VALUES.nbytes


def test_threads_never_decode_one_chunk_at_once(path):
    array = fastloader.open(path, cache=Cache("1GiB"))
    threads = [
        threading.Thread(target=array.__getitem__, args=(slice(n, None, 7),)) for n in range(6)
    ]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert decoded_bytes(array) == VALUES.nbytes


def test_loaders_and_arrays_that_are_given_one_cache_share_its_chunks(path):
    cache = Cache(VALUES.nbytes)
    first, second = (ArrayDataset(fastloader.open(path, cache=cache)) for _ in range(2))
    rows_of(torch.utils.data.DataLoader(first, 50, shuffle=True, num_workers=2))
    rows_of(fastloader.DataLoader(second, 50, shuffle=True, num_workers=2))
    assert (decoded_bytes(first), decoded_bytes(second)) == (VALUES.nbytes, 0)


@pytest.mark.parametrize("budget", [0, CHUNK_BYTES - 1, CHUNK_BYTES, 3 * CHUNK_BYTES])
@pytest.mark.filterwarnings("ignore:This shuffle")
def test_any_budget_reads_right_and_is_kept(path, budget):
    cache = Cache(budget)
    dataset = ArrayDataset(fastloader.open(path, cache=cache))
    assert sorted(
        rows_of(fastloader.DataLoader(dataset, 200, shuffle=True, num_workers=3))
    ) == list(range(1200))
    if not IS_WINDOWS:  # There it is no file: see tests/system.
        assert os.fstat(cache._block.core.descriptor).st_blocks * 512 <= budget + (256 << 10)


@pytest.mark.parametrize("chunks", [2, 5])
@pytest.mark.parametrize("transform", [None, tuple], ids=["native", "process"])
def test_a_chunk_shuffle_decodes_each_chunk_once(path, chunks, transform):
    dataset = ArrayDataset(
        fastloader.open(path, cache=Cache(chunks * CHUNK_BYTES)), transform=transform
    )
    subset = torch.utils.data.Subset(dataset, [row for row in range(1200) if row % 7])
    sampler = fastloader.ChunkShuffleSampler(subset)
    assert (
        sorted(rows_of(fastloader.DataLoader(subset, 8, sampler=sampler, num_workers=2)))
        == subset.indices
    )
    assert decoded_bytes(dataset) == VALUES.nbytes


@pytest.mark.parametrize("chunks", [2, 3])
def test_chunks_left_from_the_last_epoch_do_not_stand_in_the_way(path, chunks):
    dataset = ArrayDataset(fastloader.open(path, cache=Cache(chunks * CHUNK_BYTES)))
    sampler = fastloader.ChunkShuffleSampler(dataset)
    with fastloader.DataLoader(dataset, 8, sampler=sampler, num_workers=2) as loader:
        for epoch in range(6):
            sampler.set_epoch(epoch)
            before = decoded_bytes(dataset)
            assert sorted(rows_of(loader)) == list(range(1200))
            assert decoded_bytes(dataset) - before <= VALUES.nbytes


def test_with_room_for_two_chunks_they_enter_in_pairs_and_resume_on_other_ranks(path):
    def sampler_of(budget, **ranks):
        dataset = ArrayDataset(fastloader.open(path, cache=Cache(budget * CHUNK_BYTES)))
        return fastloader.ChunkShuffleSampler(dataset, **ranks)

    sampler = sampler_of(2)
    order = list(sampler)
    for pair in np.reshape(order, (-1, 2 * ROWS)) // ROWS:
        assert len(set(pair)) == len(set(pair[:20])) == 2
    for consumed in (0, 130, 400, 1198):
        state = sampler._resume_state(consumed)
        same, *halves = sampler_of(9), *(sampler_of(2, num_replicas=2, rank=r) for r in (0, 1))
        for resumed in (same, *halves):
            resumed._resume_from(state)
        assert consumed == 0 or list(same) == order[consumed:]
        assert sorted([*halves[0], *halves[1]]) == sorted(order[consumed:])


@pytest.mark.parametrize("shuffled", [False, True])
def test_chunks_of_several_sizes_are_decoded_once(tmp_path, path, shuffled):
    others = [
        write_chunked(tmp_path / f"{rows}.h5", VALUES[:, :width], rows, compression="lzf")
        for rows, width in [(50, 900), (20, 1500)]
    ]
    cache = Cache(9 * CHUNK_BYTES)
    dataset = ArrayDataset(*(fastloader.open(each, cache=cache) for each in (path, *others)))
    sampler = fastloader.ChunkShuffleSampler(dataset) if shuffled else None
    assert len(rows_of(fastloader.DataLoader(dataset, 8, sampler=sampler, num_workers=2))) == 1200
    assert decoded_bytes(dataset) == sum(array.nbytes for array in dataset.arrays)


def test_a_known_order_is_read_ahead(path):
    dataset = ArrayDataset(fastloader.open(path, cache=Cache(5 * CHUNK_BYTES)))
    order = iter(fastloader.ChunkShuffleSampler(dataset, buffer_chunks=2))
    next(order)
    while decoded_bytes(dataset) < 5 * CHUNK_BYTES:
        time.sleep(0.01)
    time.sleep(0.05)
    assert decoded_bytes(dataset) == 5 * CHUNK_BYTES


def test_a_costly_shuffle_is_warned_of_once(path):
    def warnings_of(cache, **options):
        dataset = ArrayDataset(fastloader.open(path, cache=cache))
        loader = fastloader.DataLoader(
            torch.utils.data.Subset(dataset, range(0, 1200, 99)), 4, **options
        )
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            list(loader), list(loader)
        return [warning for warning in caught if "ChunkShuffleSampler" in str(warning.message)]

    for workers in (0, 2):
        (warning,) = warnings_of(Cache(3 * CHUNK_BYTES), shuffle=True, num_workers=workers)
        assert warning.filename == __file__
    assert not warnings_of(Cache(3 * CHUNK_BYTES))
    assert not warnings_of(Cache(VALUES.nbytes), shuffle=True)


def test_datasets_that_fit_one_by_one_but_not_together_are_warned_of(path):
    cache = Cache(VALUES.nbytes)
    parts = [ArrayDataset(fastloader.open(path, cache=cache)) for _ in range(3)]
    with pytest.warns(UserWarning, match="ChunkShuffleSampler"):
        iter(fastloader.DataLoader(torch.utils.data.ConcatDataset(parts), 4, shuffle=True))


class Deadly:
    """An array whose reader is killed in the middle of a chunk, unless it is the parent."""

    shape, dtype, chunks = (20,), np.dtype("i8"), ((10, 10),)

    def __init__(self):
        self.parent = os.getpid()

    def __getitem__(self, box):
        if os.getpid() != self.parent:
            psutil.Process().kill()
        return np.arange(20)[box]


@pytest.mark.parametrize("row", [3, 13], ids=["its chunk", "its room"])
@pytest.mark.posix
def test_a_reader_that_dies_holding_an_entry_blocks_nobody(row):
    array = fastloader.open(Deadly(), cache=Cache(80))
    reader = multiprocessing.get_context("fork").Process(target=array.__getitem__, args=(3,))
    reader.start()
    assert multiprocessing.connection.wait([reader.sentinel], 30)
    assert [array[row], array[row + 1]] == [row, row + 1]
    assert read_counters(array)["cache_hits"] == 1
    reader.join()
    assert reader.exitcode == -signal.SIGKILL


class DeadlyOnce(Deadly):
    def __init__(self, marker):
        self.marker = marker

    def __getitem__(self, box):
        with contextlib.suppress(FileExistsError):
            self.marker.touch(exist_ok=False)
            psutil.Process().kill()
        return np.arange(20)[box]


@pytest.mark.parametrize("max_restarts", [0, 1])
def test_a_worker_that_dies_holding_an_entry_costs_no_batch(tmp_path, max_restarts):
    dataset = ArrayDataset(fastloader.open(DeadlyOnce(tmp_path / "died"), cache=Cache(80)))
    with fastloader.DataLoader(dataset, 2, num_workers=2, max_restarts=max_restarts) as loader:
        if not max_restarts:
            with pytest.raises(RuntimeError, match="exit code 15" if IS_WINDOWS else "SIGKILL"):
                list(loader)
        assert torch.cat([batch for (batch,) in loader]).tolist() == list(range(20))
    assert (tmp_path / "died").exists()


class Holder(torch.utils.data.Dataset):
    def __init__(self, array):
        self.array = array

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        return self.array[index]


@pytest.mark.parametrize(
    ("make_dataset", "options", "visits"),
    [
        (ArrayDataset, {}, 24),
        (ArrayDataset, {"num_workers": 2}, 24),
        (lambda array: ArrayDataset(array, transform=Convert(dtype="f8")), {"num_workers": 2}, 24),
        (ArrayDataset, {"num_workers": 2, "worker_mode": "process"}, 24),
        (ArrayDataset, {"num_workers": 2, "worker_mode": "thread"}, 24),
        (Holder, {"num_workers": 2}, 1200),
    ],
    ids=["inline", "native", "converted", "process", "thread", "held"],
)
def test_stats_count_each_visit_to_a_chunk(path, make_dataset, options, visits):
    dataset = make_dataset(fastloader.open(path, cache=Cache(VALUES.nbytes)))
    with fastloader.DataLoader(dataset, 50, sampler=range(1199, -1, -1), **options) as loader:
        for epochs in (1, 2):
            list(loader)
            stats = loader.stats()
            shared = stats.lane == "native"  # Both threads visit the first batch's chunk.
            assert (stats.cache_misses, stats.cache_hits) == (12, epochs * (visits + shared) - 12)
            assert stats.read_amplification == 1 / epochs


@pytest.mark.parametrize("options", [{"compression": None}, {"scaleoffset": 0}], ids=str)
def test_stats_show_no_amplification_where_a_sample_costs_its_own_bytes(tmp_path, options):
    with h5py.File(write_chunked(tmp_path / "a.h5", VALUES[:20], 1, **options), "r+") as writable:
        loader = fastloader.DataLoader(ArrayDataset(writable["x"]), 5, shuffle=True)
        list(loader)
        assert loader.stats().read_amplification == 1
    loader = fastloader.DataLoader(ArrayDataset(tmp_path / "a.h5"), 5, shuffle=True)
    list(loader)
    assert loader.stats().read_amplification == pytest.approx(1, abs=0.01)


def open_count():
    if IS_WINDOWS:
        return sum(map(fastloader._core.is_own_descriptor, range(1 << 16))) + len(
            system.open_files()
        )
    return psutil.Process().num_fds()


def test_arrays_that_are_dropped_leave_nothing_open(path):
    def use():
        dataset = ArrayDataset(fastloader.open(path, cache=Cache("8MiB")), fastloader.open(path))
        dataset[0]

    use()
    gc.collect()
    before = open_count()
    for _ in range(20):
        use()
    assert open_count() <= before
