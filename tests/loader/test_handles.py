"""Open files in an unchanged dataset, and LazyHandle."""

import pickle
import sqlite3
import threading
import zipfile

import h5py
import numpy as np
import pytest
import torch
from loader_kit import Calls, own_pid
from torch.utils.data import Dataset

import fastloader
from fastloader import LazyHandle

DATA = np.arange(40 * 64, dtype=np.int32).reshape(40, 64)
methods = pytest.mark.parametrize("method", ["fork", "forkserver"])


def write_hdf5(path, data=DATA, **options):
    with h5py.File(path, "w", **options) as file:
        file.create_dataset("group/x", data=data, chunks=(1, 64), compression="gzip")
    return path


def load(dataset, method, **options):
    return fastloader.DataLoader(
        dataset, 4, num_workers=2, multiprocessing_context=method, **options
    )


def epoch(loader):
    return torch.cat(list(loader)).numpy()


class Holds(Dataset):
    def __init__(self, handle, key=None):
        self.handle, self.key, self.kind = handle, key, type(handle)

    def __len__(self):
        return len(self.array())

    def array(self):
        return self.handle[self.key] if self.key else self.handle

    def __getitem__(self, index):
        assert type(self.handle) is self.kind
        return np.array(self.array()[index])


class Opens(Dataset):
    def __init__(self, path):
        self.path, self.file = path, None

    def __len__(self):
        return len(DATA)

    def __getitem__(self, index):
        if self.file is None:
            self.file = h5py.File(self.path)
        return self.file["group/x"][index]


def saved(folder, suffix):
    path = folder / f"data{suffix}"
    np.savez_compressed(path, x=DATA) if suffix == ".npz" else np.save(path, DATA)
    return path


HELD = {
    "file": lambda folder: (h5py.File(write_hdf5(folder / "a.h5")), "group/x"),
    "swmr": lambda folder: (h5py.File(write_hdf5(folder / "a.h5"), swmr=True), "group/x"),
    "group": lambda folder: (h5py.File(write_hdf5(folder / "a.h5"))["group"], "x"),
    "dataset": lambda folder: (h5py.File(write_hdf5(folder / "a.h5"))["group/x"], None),
    "memmap": lambda folder: (np.load(saved(folder, ".npy"), mmap_mode="r"), None),
    "sliced memmap": lambda folder: (np.load(saved(folder, ".npy"), "r")[30:3:-2, 5:], None),
    "npz": lambda folder: (np.load(saved(folder, ".npz")), "x"),
}


@pytest.mark.slow
@methods
@pytest.mark.parametrize("name", HELD)
def test_an_open_handle_works_in_kept_workers(tmp_path, name, method):
    dataset = Holds(*HELD[name](tmp_path))
    with load(dataset, method) as loader:
        for _ in range(3):
            np.testing.assert_array_equal(epoch(loader), dataset.array()[:])
        assert loader.stats().worker_starts == 1, loader.stats().refreshes


def test_a_memmap_is_sent_by_name_unless_the_file_would_differ(tmp_path):
    def origin(array):
        dataset = Calls(lambda index: (str(array.filename), int(array[0, 0])), 1)
        with load(dataset, "forkserver") as loader:
            (name,), value = next(iter(loader))
        return name, int(value)

    path = saved(tmp_path, ".npy")
    shared, private = np.load(path, "r"), np.load(path, "c")
    private[0, 0] = 9
    assert origin(shared) == (str(path), 0)
    assert origin(private)[1] == 9
    path.unlink()
    np.save(path, DATA + 1)
    assert origin(shared)[1] == 0


def test_a_relative_name_survives_a_change_of_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    dataset = Holds(h5py.File(write_hdf5("a.h5")), "group/x")
    monkeypatch.chdir("/")
    with load(dataset, "forkserver") as loader:
        np.testing.assert_array_equal(epoch(loader), DATA)


@pytest.mark.slow
@methods
@pytest.mark.parametrize("stop_early", [False, True])
def test_a_file_that_workers_opened_can_be_rewritten_between_passes(tmp_path, method, stop_early):
    path = write_hdf5(tmp_path / "a.h5")
    with load(Opens(path), method) as loader:
        for step in range(8):
            write_hdf5(path, DATA + step)
            found = next(iter(loader)).numpy() if stop_early else epoch(loader)
            np.testing.assert_array_equal(found, (DATA + step)[: len(found)])
        assert loader.stats().worker_starts == 1, loader.stats().refreshes


@pytest.mark.slow
@methods
def test_a_held_file_can_be_dropped_rewritten_and_opened_again(tmp_path, method):
    dataset = Holds(h5py.File(write_hdf5(tmp_path / "a.h5")), "group/x")
    with load(dataset, method) as loader:
        epoch(loader)
        dataset.handle = None  # Not close(): nothing of ours may keep it open.
        dataset.handle = h5py.File(write_hdf5(tmp_path / "a.h5", -DATA))
        np.testing.assert_array_equal(epoch(loader), -DATA)


def test_a_file_that_was_open_at_the_fork_is_not_read_from_a_stale_cache(tmp_path):
    path = write_hdf5(tmp_path / "a.h5")
    with load(Opens(path), "fork") as loader:
        with h5py.File(path) as unrelated:
            unrelated["group/x"][0]
            epoch(loader)
        write_hdf5(path, -DATA)
        np.testing.assert_array_equal(epoch(loader), -DATA)


def close_the_file(worker):
    dataset = torch.utils.data.get_worker_info().dataset
    dataset.handle.flush()
    if dataset.closes:
        dataset.handle.close()


@pytest.mark.slow
@pytest.mark.parametrize("libver", ["earliest", "latest"])
@methods
def test_a_file_that_the_parent_is_writing_is_read_and_left_intact(tmp_path, method, libver):
    with h5py.File(tmp_path / "replay.h5", "w", libver=libver) as file:
        rows = file.create_dataset("x", data=DATA[:8], maxshape=(None, 64), compression="gzip")
        dataset = Holds(file, "x")
        dataset.closes = method == "fork"
        with load(dataset, method, worker_init_fn=close_the_file) as loader:
            if h5py.version.hdf5_version_tuple < (1, 14, 5) and (method, libver) == (
                "forkserver",
                "latest",
            ):
                with pytest.raises(OSError, match=r"replay\.h5.*Upgrade h5py"):
                    epoch(loader)
                return
            for length in (16, 24, 40):
                rows.resize(length, 0)
                rows[:] = DATA[:length]
                np.testing.assert_array_equal(epoch(loader), DATA[:length])
    with h5py.File(tmp_path / "replay.h5") as file:
        np.testing.assert_array_equal(file["x"], DATA)


def test_a_closed_handle_may_stay_in_the_dataset(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "a.h5")) as file, np.load(saved(tmp_path, ".npz")) as npz:
        kept = [file, file["group"], file["group/x"]]
    with load(Calls(lambda index: any(kept) or bool(npz.zip), 1), "forkserver") as loader:
        assert not epoch(loader).any()


class Noting:
    """A handle that records who opened and closed it."""

    def __init__(self, log):
        self.log, self.owner = log, (own_pid(0), threading.get_ident())
        self._note("open")

    def close(self):
        self._note("close")

    def _note(self, what):
        with open(self.log, "a") as log:
            log.write(what + "\n")


@pytest.mark.parametrize(
    "options",
    [{}, {"multiprocessing_context": "forkserver"}, {"worker_mode": "thread"}],
)
def test_each_worker_opens_its_own_lazy_handle_and_closes_it(tmp_path, options):
    handle = LazyHandle(Noting, tmp_path / "log")
    assert not (tmp_path / "log").exists()
    parents = handle.get()
    dataset = Calls(lambda index: handle.owner == (own_pid(0), threading.get_ident()))
    with fastloader.DataLoader(dataset, num_workers=2, **options) as loader:
        assert epoch(loader).all() and epoch(loader).all()
        assert loader.stats().worker_starts == 1, loader.stats().refreshes
    lines = (tmp_path / "log").read_text().split()
    assert (lines.count("open"), lines.count("close")) == (5, 4)
    assert handle.get() is parents


@pytest.mark.parametrize("options", [{}, {"worker_mode": "thread"}])
def test_lazy_sqlite_and_zip(tmp_path, options):
    database = LazyHandle(sqlite3.connect, tmp_path / "a.db")
    database.executescript("create table t(x); insert into t values (5), (6);")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("n", "10")
    zipped = LazyHandle(zipfile.ZipFile, tmp_path / "a.zip", mode="r")

    def sample(index):
        return database.execute("select x from t").fetchall()[index][0] + int(zipped.read("n"))

    with fastloader.DataLoader(Calls(sample, 2), num_workers=2, **options) as loader:
        assert epoch(loader).tolist() == [15, 16]


@pytest.mark.parametrize("mode", ["process", "thread"])
def test_lazy_lmdb_that_the_parent_has_opened(tmp_path, mode):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open(str(tmp_path)) as env, env.begin(write=True) as transaction:
        transaction.put(b"k", b"7")
    handle = LazyHandle(lmdb.open, str(tmp_path), readonly=True, lock=False)
    assert handle.stat()["entries"] == 1
    with load(
        Calls(lambda index: int(handle.begin().get(b"k")), 8), "fork", worker_mode=mode
    ) as loader:
        assert epoch(loader).tolist() == [7] * 8
    assert handle.stat()["entries"] == 1


def test_lazy_handle_forwards_and_pickles(tmp_path):
    handle = LazyHandle(h5py.File, write_hdf5(tmp_path / "a.h5"), "r")
    assert (len(handle), list(handle), "group" in handle) == (1, ["group"], True)
    copy = pickle.loads(pickle.dumps(handle))
    assert copy.mode == "r" and copy["group/x"].shape == DATA.shape
    assert copy.get() is not handle.get()
    with pytest.raises(TypeError, match="needs a function"):
        LazyHandle(handle.get())


def test_another_thread_may_close_its_file_while_a_pass_starts(tmp_path, monkeypatch):
    file, look_up = h5py.File(write_hdf5(tmp_path / "a.h5")), h5py.h5i.get_file_id
    closer = threading.Thread(target=file.close)

    def interrupted(opened):
        if closer.ident is None:
            closer.start()
            closer.join(0.1)
        return look_up(opened)

    monkeypatch.setattr(h5py.h5i, "get_file_id", interrupted)
    assert list(fastloader.DataLoader(range(2), num_workers=1)) == [0, 1]
    closer.join()
