"""What readers and their shortcuts hold, ask and decode, against the library or a budget."""

import contextlib
import glob
import os

import h5py
import numpy as np
import psutil
import pytest
import torch
from array_cases import assert_same, decoded_bytes, numbered, write_chunked
from loader_kit import Calls, eventually, peak_bytes, run_script

import fastloader
from fastloader import ArrayDataset, Cache, ChunkShuffleSampler, DataLoader
from fastloader.readers.formats import hdf5_listing
from fastloader.readers.sampling import read_ahead
from fastloader.shortcuts.decision import Reporter
from fastloader.shortcuts.hdf5.reads import Indexes

# In a program of its own, since the default cache lasts as long as anything holds it. A row of its
# chunks is 4 MiB, and the default cache begins at 2 MiB.
OVER_A_VOLUME = """
import os, warnings, h5py, numpy as np, torch, fastloader
from fastloader.readers.storage import cache
warnings.simplefilter("ignore")
cache._DEFAULT_BYTES, MIB = 2 << 20, 1 << 20
with h5py.File("a.h5", "w") as file:
    values = np.ones((128, 512, 512), "u1")
    file.create_dataset("x", data=values, chunks=(16, 64, 64), compression="lzf")

class Reads(torch.utils.data.Dataset):
    def __init__(self, read, is_ours=False):
        self.read = read
        self.volume = fastloader.open("a.h5") if is_ours else h5py.File("a.h5")["x"]
    def __len__(self):
        return len(self.volume)
    def __getitem__(self, index):
        return self.read(self.volume, index).max()

def patch(volume, _):
    z, y, x = (int(torch.randint(length - 16, ())) for length in volume.shape)
    return volume[z : z + 16, y : y + 16, x : x + 16]

def row(volume, index):
    return volume[index]

def epoch(dataset, **options):
    loader = fastloader.DataLoader(dataset, 8, num_workers=2, **options)
    list(loader)
    return loader

def held():  # With up to 2 MiB of its table.
    descriptor = cache._default[None]._block.core.descriptor
    return os.fstat(descriptor).st_blocks * 512 / MIB
"""
VOLUME_CASES = {
    "random patches": "loader = epoch(Reads(patch)); assert 1 < held() < 4, held()",
    "random patches of ours": "loader = epoch(Reads(patch, True)); assert 1 < held() < 4, held()",
    "shuffled rows": "loader = epoch(Reads(row), shuffle=True); assert held() < 4, held()",
    "a size that is set": """
os.environ["FASTLOADER_CACHE"] = "3MiB"
dataset = Reads(row)
loaders = epoch(dataset), epoch(Reads(row, True))
loaders += (epoch(dataset, sampler=fastloader.ChunkShuffleSampler(dataset)),)
assert 2 < held() < 3.5, held()""",
    "rows in order": """
loader = epoch(Reads(row))
assert 8 <= held() < 20 and loader.stats().read_amplification < 1.6, loader.stats()""",
    "declared patches in order": """
patches = fastloader.ArrayDataset(fastloader.open("a.h5"), window=(1, 64, 64), stride=(1, 64, 64))
assert epoch(patches).stats().read_amplification < 2""",
    "a chunk shuffle": """
dataset = Reads(row)
loader = epoch(dataset, sampler=fastloader.ChunkShuffleSampler(dataset))
assert 8 <= held() < 20, held()""",
    "two chunk shuffles": """
os.environ["FASTLOADER_CACHE"] = "4MiB"
with h5py.File("small.h5", "w") as file:
    for name in "ab":
        file.create_dataset(name, data=np.ones((8192, 2048), "u1"), chunks=(4, 2048), compression=1)
loaders = []
for name in "ab":
    dataset = Reads(row)
    dataset.volume = h5py.File("small.h5")[name]
    sampler = fastloader.ChunkShuffleSampler(dataset)
    loaders.append(fastloader.DataLoader(dataset, 8, sampler=sampler, num_workers=2))
misses = []
for _ in range(2):  # In its first pass, the first sampler does not know that it will have company.
    list(zip(*loaders))
    misses.append(sum(each.stats().cache_misses for each in loaders))
assert misses[1] - misses[0] < 1.3 * 2 * 2048, misses""",
    "the last user": """
other = epoch(range(8))  # Its workers have the cache mapped.
loader = epoch(Reads(row))
assert held() > 8
del loader
assert held() < 2 and cache._default[None].memory == 2 * MIB, held()""",
}


@pytest.mark.posix
@pytest.mark.slow
@pytest.mark.parametrize("case", VOLUME_CASES)
def test_the_default_cache_grows_only_for_reads_in_order(tmp_path, case):
    if not os.path.exists("/proc/self/fd"):
        pytest.skip("only Linux gives shared memory back")
    run_script(tmp_path, OVER_A_VOLUME + "torch.manual_seed(0)\n" + VOLUME_CASES[case])


def deleted_and_open(folder, pid="self"):
    links = []
    for path in glob.glob(f"/proc/{pid}/fd/*"):
        with contextlib.suppress(OSError):
            links.append(os.readlink(path))
    return sum(link.startswith(str(folder)) and link.endswith("(deleted)") for link in links)


ROWS = numbered(40, 8)


def hdf5_shard(path, _):
    with h5py.File(write_chunked(path, ROWS, 1)) as file:
        assert_same(np.stack([file["x"][row] for row in range(40)]), ROWS)
    path.unlink()


def zarr_shard(path, _):
    import zarr

    bare = {"compressor": None, **({"zarr_format": 2} if zarr.__version__ >= "3" else {})}
    form = {"shape": ROWS.shape, "chunks": ROWS.shape, "dtype": ROWS.dtype}
    zarr.open_array(path.parent / "written", mode="w", **form, **bare)
    (path.parent / "written/0.0").write_bytes(ROWS.tobytes())
    os.rename(path.parent / "written", path)
    assert_same(zarr.open_array(path, mode="r")[3:], ROWS[3:])
    (path / "0.0").unlink()


def our_shard(path, kept):
    kept.append(fastloader.open(write_chunked(path, ROWS, 1)))
    assert_same(kept[-1][3:], ROWS[3:])
    path.unlink()


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="it lists open files in /proc")
@pytest.mark.parametrize(("read", "most"), [(hdf5_shard, 0), (zarr_shard, 0), (our_shard, 1)])
def test_a_stream_that_deletes_its_shards_holds_none_open(tmp_path, read, most):
    """An Array that the stream keeps is an open file, until the next is opened or the pass ends."""
    pytest.importorskip("zarr") if read is zarr_shard else None
    kept = []

    def shard(index):
        read(tmp_path / str(index), kept)
        return deleted_and_open(tmp_path)

    options = {"num_workers": 1, "multiprocessing_context": "fork"}
    with DataLoader(Calls(shard, 6), None, **options) as loader:
        assert max(loader) <= most
        if name := {hdf5_shard: "h5py", zarr_shard: "zarr"}.get(read):
            assert loader.stats().shortcuts[name] == "used"


@pytest.mark.skipif(not os.path.exists("/proc/self/fd"), reason="it lists open files in /proc")
@pytest.mark.parametrize("worker_mode", ["auto", "process"])
def test_nobody_holds_a_file_that_is_deleted_between_passes(tmp_path, worker_mode):
    dataset = ArrayDataset(write_chunked(tmp_path / "a.h5", ROWS, 1))
    dataset[0]
    with DataLoader(dataset, 8, num_workers=2, worker_mode=worker_mode) as loader:
        list(loader)
        (tmp_path / "a.h5").unlink()
        children = psutil.Process().children(recursive=True)
        pids = [child.pid for child in children] if worker_mode == "process" else ["self"]
        assert eventually(lambda: not any(deleted_and_open(tmp_path, pid) for pid in pids), 5)


@pytest.mark.parametrize("reads_of_each", [1, 2])
def test_few_datasets_are_indexed_on_a_guess(tmp_path, monkeypatch, reads_of_each):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("slow/x", data=np.random.default_rng(0).random(1 << 17), compression=1)
        for number in range(200):
            file.create_dataset(f"{number}/x", data=ROWS, compression="gzip")
    listed, list_chunks = [], hdf5_listing.list_chunks
    monkeypatch.setattr(hdf5_listing, "list_chunks", lambda *a: listed.append(list_chunks(*a)))
    plan = Indexes().prepare([])
    with h5py.File(tmp_path / "a.h5") as file, plan.patches(Reporter("h5py", lambda _: None)):
        for name in ["slow", "slow", *np.repeat(range(200), reads_of_each)]:
            file[f"{name}/x"][...]
    assert len(listed) <= (6 if reads_of_each == 1 else 13)  # Two are its self-check's.


def test_a_dataset_is_served_once_it_is_read_often_whatever_the_guesses_cost(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=numbered(400, 8), chunks=(1, 8), compression="gzip")
        for number in range(40):
            file[str(number)] = ROWS
    plan = Indexes().prepare([])
    with h5py.File(tmp_path / "a.h5") as file, plan.patches(Reporter("h5py", lambda _: None)):
        for number in np.repeat(range(40), 2):
            file[str(number)][0]
        for row in range(100):
            file["x"][row]
    assert plan.counters.totals()["cache_misses"] >= 75


def unwritten(path, chunks):
    zarr = pytest.importorskip("zarr")
    zarr.open_array(path, mode="w", shape=(16 * chunks, 64), chunks=(16, 64), dtype="f4")
    return zarr.open_array(path, mode="r")


@pytest.mark.parametrize("kind", ["library's", "held", "dataset"])
def test_the_warning_of_a_costly_shuffle_lists_no_chunks(tmp_path, kind):
    def first_batch(chunks):
        rows = unwritten(tmp_path / str(chunks), chunks)
        rows = rows if kind == "library's" else fastloader.open(rows)
        dataset = Calls(lambda index: rows[index], 16 * chunks)
        dataset.rows = rows
        dataset = ArrayDataset(rows) if kind == "dataset" else dataset
        order = torch.utils.data.RandomSampler(dataset, replacement=True)
        with DataLoader(dataset, sampler=order, num_workers=1) as loader:
            next(iter(loader))

    first_batch(1)  # For its imports.
    with pytest.warns(UserWarning, match="about 15 times"):
        assert peak_bytes(lambda: first_batch(10**6)) < 6 << 20


def test_a_chunk_shuffle_of_small_chunks_begins_with_little(tmp_path, monkeypatch):
    dataset = ArrayDataset(fastloader.open(unwritten(tmp_path, 50_000), cache=Cache("64MiB")))
    sampler, told = ChunkShuffleSampler(dataset), []
    monkeypatch.setattr(read_ahead, "_announce", lambda *it: told.append(len(it[2])) or [])
    next(iter(sampler))
    assert sum(told) < 50_000


@pytest.mark.parametrize(
    "opener", [fastloader.RecordDataset, fastloader.FileDataset, fastloader.open]
)
def test_a_long_range_of_missing_files_is_not_listed(tmp_path, opener):
    def fail():
        with pytest.raises(FileNotFoundError, match=r"no\d+\.tar"):
            opener(tmp_path / "no{0..999999}.tar")

    assert peak_bytes(fail) < 6 << 20


VALUES = numbered(2400, 256)


def chunk_shuffled(path, cache, batch_size=8, **options):
    dataset = ArrayDataset(fastloader.open(path, cache=cache))
    sampler = ChunkShuffleSampler(dataset)
    return DataLoader(dataset, batch_size, sampler=sampler, num_workers=2, **options)


@pytest.mark.parametrize("worker_mode", ["auto", "process"])
@pytest.mark.parametrize(("rows", "held"), [(50, 8), (4, 128)])
def test_two_chunk_shuffles_share_the_room_of_one_cache(tmp_path, rows, held, worker_mode):
    cache = Cache(held * VALUES[:rows].nbytes)
    paths = [write_chunked(tmp_path / name, VALUES, rows, compression="lzf") for name in "ab"]
    loaders = [chunk_shuffled(path, cache, worker_mode=worker_mode) for path in paths]
    for _ in range(2):
        pairs = [(a[:, 0], b[:, 0]) for (a,), (b,) in zip(*loaders, strict=True)]
        for firsts in zip(*pairs, strict=True):
            assert_same(np.sort(np.concatenate(firsts)), VALUES[:, 0])
    for loader in loaders:
        assert decoded_bytes(loader.dataset) <= 2 * 1.3 * VALUES.nbytes
        loader.close()


@pytest.mark.parametrize("is_persistent", [False, True])
def test_a_sampler_has_all_the_room_once_the_other_has_left_its_pass(tmp_path, is_persistent):
    path, cache = write_chunked(tmp_path / "a.h5", VALUES, 50), Cache(8 * VALUES[:50].nbytes)
    ours, other = (chunk_shuffled(path, cache, persistent_workers=is_persistent) for _ in "ab")
    ours.sampler.set_epoch(0)
    alone = list(ours.sampler)
    next(batches := iter(other))
    assert list(ours.sampler) != alone
    del batches
    for _ in range(2):  # Persistent workers keep their pass, but it is seen to stand still.
        assert list(ours.sampler) == alone
        next(iter(other))
    other.close()


def test_a_narrowed_pass_resumes_alone(tmp_path):
    path, cache = write_chunked(tmp_path / "a.h5", VALUES, 50), Cache(8 * VALUES[:50].nbytes)
    first, second, resumed = (chunk_shuffled(path, cache).sampler for _ in range(3))
    next(running := iter(first))
    order = list(second)
    del running
    resumed._resume_from(second._resume_state(700))
    assert list(resumed) == order[700:]


@pytest.mark.parametrize("worker_mode", ["auto", "process"])
@pytest.mark.parametrize("held", [2, 4, 12])
def test_a_batch_as_large_as_the_cache_waits_for_no_room_in_vain(tmp_path, held, worker_mode):
    path = write_chunked(tmp_path / "a.h5", VALUES, 25, compression="lzf")
    cache = Cache(held * VALUES[:25].nbytes)
    with chunk_shuffled(path, cache, 25 * held + 3, worker_mode=worker_mode) as loader:
        for _ in range(3):
            firsts = np.concatenate([batch[:, 0] for (batch,) in loader])
            assert_same(np.sort(firsts), VALUES[:, 0])
        assert cache._core.waits_given_up == 0
        assert decoded_bytes(loader.dataset) <= 3 * 2 * VALUES.nbytes
