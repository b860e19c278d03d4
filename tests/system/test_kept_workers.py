"""Spawned workers and the ring, on every system. Tests share workers, which take long to start."""

import multiprocessing
import os
import shutil
import socket
import sqlite3
import sys
import time
from functools import partial

import h5py
import numpy as np
import psutil
import pytest
import torch
from loader_kit import (
    OWN_CONSOLE,
    SPAWN,
    Calls,
    eventually,
    is_running,
    own_pid,
    run_script,
    start_script,
)
from torch.utils.data import get_worker_info

import fastloader
from fastloader import _core, system
from fastloader.pool import base

context = multiprocessing.get_context(SPAWN)


@pytest.fixture(scope="module")
def loader():
    with fastloader.DataLoader(
        Calls(int), None, num_workers=2, multiprocessing_context=SPAWN
    ) as it:
        yield it


def load(loader, function, length=4):
    """One pass, which must not need new workers."""
    os.environ["PYTEST_CURRENT_TEST"] = "the same for all"
    loader.dataset.function, loader.dataset.length = function, length
    starts = max(1, loader.stats().worker_starts)
    try:
        return list(loader)
    finally:
        loader.dataset.function = None
        assert loader.stats().worker_starts == starts, loader.stats().refreshes


def changing_size(index):
    return torch.full((9000 + index % 13 * 30_011,), index), str(index) * (index % 3 * 40_000)


@pytest.mark.slow
def test_batches_of_any_size_are_the_users_for_good(loader):
    kept = load(loader, changing_size, 60)
    assert len(load(loader, lambda index: torch.zeros(50_000), 200)) == 200
    for index, (tensor, text) in enumerate(kept):
        assert torch.equal(tensor, changing_size(index)[0]) and text == changing_size(index)[1]


def test_slots_are_used_again(loader):
    load(loader, int)
    before, loader.dataset.function = loader.stats().ring_bytes, lambda i: torch.full((10**6,), i)
    loader.dataset.length = 100
    assert [int(batch[-1]) for batch in loader] == list(range(100))
    assert loader.stats().ring_bytes - before < 10 * 8 * 10**6


def use_all(counter, lock, queue, told, theirs, marks, words, large, index):
    with lock:
        counter.value += 1
        told.send(index)
    queue.put(index)
    theirs.sendall(b"x")
    marks[get_worker_info().id] += 1
    large[index] += 1  # In the worker's own copy.
    return words[-1 - index], int(large[index])


def test_what_is_shared_reaches_every_worker_in_every_pass(loader):
    counter, lock, queue = context.Value("i", 0), context.Lock(), context.SimpleQueue()
    (heard, told), (ours, theirs) = context.Pipe(duplex=False), socket.socketpair()
    marks = torch.zeros(2).share_memory_()
    words = fastloader.PackedList(f"word {n}" for n in range(200_000))
    large = np.arange(300_000)

    sample = partial(use_all, counter, lock, queue, told, theirs, marks, words, large)
    with ours, theirs:
        for _ in range(3):
            assert load(loader, sample) == [[f"word {199_999 - n}", n + 1] for n in range(4)]
            assert (
                {heard.recv() for _ in range(4)} == {queue.get() for _ in range(4)} == {0, 1, 2, 3}
            )
        assert counter.value == 12 and marks.tolist() == [6, 6] and ours.recv(99) == b"x" * 12


@pytest.mark.slow
def test_a_tensor_that_is_shared_by_name_outlives_many_passes(tmp_path):
    source = f"""
        import torch, fastloader
        if __name__ == "__main__":
            torch.multiprocessing.set_sharing_strategy("file_system")
            dataset = torch.utils.data.TensorDataset(torch.arange(6))
            options = dict(num_workers=2, multiprocessing_context={SPAWN!r}, shortcuts=False)
            with fastloader.DataLoader(dataset, **options) as loader:
                sums = [sum(int(x) for (x,) in loader) for _ in range(4)]
                print(sums, loader.stats().worker_starts)
    """
    assert run_script(tmp_path, source).strip() == "[15, 15, 15, 15] 1"


class OpensOnFirstUse:
    def __init__(self, folder):
        self.folder, self.files = folder, None

    def __call__(self, index):
        self.files = self.files or (
            h5py.File(self.folder / "a.h5")["x"],
            np.load(self.folder / "a.npy", mmap_mode="r"),
            sqlite3.connect(self.folder / "a.db"),
            open(self.folder / "a.txt"),  # noqa: SIM115
        )
        hdf5, mapped, database, text = self.files
        text.seek(0)
        (stored,) = database.execute("select x from t").fetchone()
        return {int(hdf5[index, 0]), int(mapped[index]), stored, int(text.read())}


def write_files(folder, value):
    folder.mkdir()
    with h5py.File(folder / "a.h5", "w") as file:
        file.create_dataset("x", data=np.full((4, 900), value), chunks=(1, 900), compression="gzip")
    np.save(folder / "a.npy", np.full(4, value))
    (folder / "a.txt").write_text(str(value))
    database = sqlite3.connect(folder / "a.db")
    database.executescript(f"create table t(x); insert into t values ({value})")
    database.close()


def test_files_can_be_replaced_between_passes(loader, tmp_path):
    folder = tmp_path / "data"
    write_files(folder, 0)
    for value in (1, 2):
        assert load(loader, OpensOnFirstUse(folder)) == [{value - 1}] * 4
        write_files(tmp_path / "new", value)
        for path in (tmp_path / "new").iterdir():
            os.replace(path, folder / path.name)
        shutil.rmtree(tmp_path / "new")
    shutil.rmtree(folder)


class HoldsRows:
    def __init__(self, rows):
        self.rows = rows

    def __call__(self, index):
        return self.rows[index % 4], self.rows.file.filename


def test_an_open_hdf5_file_travels_by_its_name_and_takes_the_shortcut(loader, tmp_path):
    write_files(tmp_path / "данные 🌍", 7)
    with h5py.File(tmp_path / "данные 🌍" / "a.h5") as file:
        for row, name in load(loader, HoldsRows(file["x"]), 40):
            assert (row == 7).all() and name == file.filename
    assert loader.stats().shortcuts["h5py"].startswith("used"), loader.stats().shortcuts
    shutil.rmtree(tmp_path / "данные 🌍")


def test_a_worker_that_leaves_a_file_open_is_gone_when_the_pass_ends(loader, tmp_path):
    load(loader, int)
    (path := tmp_path / "left.txt").write_text("x")
    loader.dataset.function = lambda _: os.open(path, os.O_RDONLY) and own_pid(0)
    pids = set(loader)
    path.unlink()
    assert eventually(lambda: not any(map(is_running, pids)))
    loader.dataset.function = int
    assert len(list(loader)) and "left.txt" in " ".join(loader.stats().refreshes)


def test_workers_use_is_known(loader):
    pid = load(loader, own_pid)[0]
    times = psutil.Process(pid).cpu_times()
    if sys.platform == "linux":  # Wine does not tell of another process.
        assert system.cpu_s(pid) == pytest.approx(times.user + times.system, abs=0.1)
    assert system.cpu_s(os.getpid()) > 0 or sys.platform == "darwin"
    assert system.physical_bytes() == pytest.approx(psutil.virtual_memory().total, rel=0.01)
    assert _core.process_alive(pid) and len(system.affinity()) >= 1


ENDS = """
    import ctypes, multiprocessing, os, signal, sys, threading, time, fastloader
    from fastloader.compat.first_calls import Listening

    def press_ctrl_c():
        if sys.platform == "win32":
            ctypes.windll.kernel32.GenerateConsoleCtrlEvent(signal.CTRL_C_EVENT, 0)
        else:
            os.killpg(0, signal.SIGINT)

    class Stuck:
        is_mended = False

        def __len__(self):
            return 8

        def __getitem__(self, index):
            while index > 1 and not self.is_mended and not os.path.exists("go"):
                time.sleep(0.01)
            if index > 1 and self.is_mended:  # In C, and holding the GIL.
                is_windows = sys.platform == "win32"
                sleep = ctypes.PyDLL("kernel32").Sleep if is_windows else ctypes.PyDLL(None).sleep
                sleep(600_000)
            with Listening(False):  # A worker that is seen to ask is not kept.
                return pid()

    def pid():
        return os.getpid()

    if __name__ == "__main__":
        if sys.platform == "win32":
            ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
        multiprocessing.set_start_method("spawn")
        loader = fastloader.DataLoader(Stuck(), None, num_workers=2)
        iterator = iter(loader)
        pids = {next(iterator), next(iterator)}
        try:
            threading.Timer(0.2, press_ctrl_c).start()
            next(iterator)
        except KeyboardInterrupt:
            open("go", "w").close()
        print(set(iterator) == pids, *pids, flush=True)
        loader.dataset.is_mended = True
        iterator = iter(loader)
        print({next(iterator), next(iterator)} == pids, flush=True)
        next(iterator)
"""


@pytest.mark.slow
def test_ctrl_c_spares_the_workers_and_nothing_outlives_a_killed_parent(tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    variables = {**os.environ, "TMP": str(scratch), "TEMP": str(scratch)}
    with start_script(tmp_path, ENDS, env=variables, **OWN_CONSOLE) as parent:
        try:
            goes_on, *pids = parent.stdout.readline().split() or [parent.stderr.read()]
            assert goes_on == "True" and parent.stdout.readline().strip() == "True"
        finally:
            parent.kill()
        assert eventually(lambda: not any(is_running(int(pid)) for pid in pids))
        assert "Traceback" not in parent.stderr.read()
    assert eventually(lambda: not list(scratch.glob("fastloader*")))


class SlowToArrive(Calls):
    """In all workers but the first to get it."""

    def __setstate__(self, state):
        vars(self).update(state)
        try:
            self.marker.touch(exist_ok=False)
        except FileExistsError:
            time.sleep(2)


@pytest.mark.slow
def test_a_worker_that_is_still_starting_is_not_taken_for_stuck(tmp_path, monkeypatch):
    monkeypatch.setattr(base, "END_WAIT_S", 1.0)
    dataset = SlowToArrive(int)
    dataset.marker = tmp_path / "marker"
    with fastloader.DataLoader(dataset, num_workers=2, multiprocessing_context=SPAWN) as loader:
        iter(loader)
        assert len(list(loader)) == 8 and not loader.stats().refreshes


def note_exit(folder, worker):
    multiprocessing.util.Finalize(None, (folder / str(os.getpid())).touch, exitpriority=1)


@pytest.mark.slow
def test_workers_that_cannot_be_kept_end_in_full_and_spares_follow(tmp_path):
    options = {"worker_init_fn": partial(note_exit, tmp_path), "multiprocessing_context": SPAWN}
    with fastloader.DataLoader(Calls(own_pid, 2), None, num_workers=2, **options) as loader:
        pids = set()
        for epoch in (1, 2, 3):
            pids.update(map(str, loader))
            assert len(pids) == 2 * epoch and pids == set(os.listdir(tmp_path))
        assert [start.way for start in loader.stats().pass_starts] == ["new", "spares", "spares"]
