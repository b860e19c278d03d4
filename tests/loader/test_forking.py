"""The parent forks once, however many workers it needs. And which of them gets the CPU first."""

import multiprocessing
import os
import signal
import threading
import time

import numpy as np
import psutil
import pytest
from loader_kit import Calls, eventually, is_running, own_pid, pids_of, same_as_torch, unwatched

import fastloader
from fastloader.survey import holdings
from fastloader.system import resources

FORKS = []
os.register_at_fork(after_in_parent=lambda: FORKS.append(None))


@pytest.fixture(params=[2, 64], ids=["one helper", "assistants"])
def cpus(request, monkeypatch):
    monkeypatch.setattr(resources, "usual_cpus", lambda: request.param)
    return request.param


def family(index):
    return os.getpid(), os.getppid()


@pytest.mark.slow
def test_the_parent_forks_once_and_nothing_is_left(cpus):
    before = set(psutil.Process().children(recursive=True))
    with fastloader.DataLoader(dataset := Calls(family, 9), None, num_workers=9) as loader:
        for dataset.epoch in range(2):
            FORKS.clear()
            workers, parents = map(set, zip(*loader, strict=True))
            assert (len(FORKS), len(workers), len(parents)) == (1, 9, 1 if cpus == 2 else 2)
    assert eventually(lambda: set(psutil.Process().children(recursive=True)) <= before)


def test_a_worker_knows_its_parent_and_number_as_under_torch():
    def sample(index):
        me, parent = multiprocessing.current_process(), multiprocessing.parent_process()
        return parent.pid, parent.is_alive(), me.daemon, len(me._identity), me.pid == os.getpid()

    same_as_torch(lambda make: list(make(Calls(sample, 3), num_workers=3))).close()


@pytest.mark.slow
@pytest.mark.parametrize("victim", [0, 2, 8])
def test_a_death_is_reported_with_its_signal(cpus, victim):
    dataset = Calls(lambda index: os.kill(os.getpid(), signal.SIGBUS) if index == victim else 0, 9)
    with (
        fastloader.DataLoader(dataset, num_workers=9) as loader,
        pytest.raises(RuntimeError, match=rf"\(SIGBUS\). It was worker {victim},"),
    ):
        list(loader)


def test_workers_go_on_if_the_fork_helper_is_killed_and_their_death_is_still_seen():
    with fastloader.DataLoader(Calls(family, 40), None, num_workers=2) as loader:
        batches = iter(loader)
        (worker, fork_helper), _ = next(batches), next(batches)
        os.kill(fork_helper, signal.SIGKILL)
        assert len([next(batches) for _ in range(20)]) == 20
        os.kill(worker, signal.SIGKILL)
        with pytest.raises(RuntimeError, match=rf"pid {worker}\) is killed by signal"):
            list(batches)
        assert len(list(loader)) == 40


def test_a_fork_that_fails_in_the_fork_helper_is_an_error(monkeypatch):
    parent, fork = os.getpid(), os.fork

    def fork_only_in_the_parent():
        if os.getpid() != parent:
            raise BlockingIOError(11, os.strerror(11))
        return fork()

    monkeypatch.setattr(os, "fork", fork_only_in_the_parent)
    with fastloader.DataLoader(range(4), num_workers=2) as loader:
        with pytest.raises(RuntimeError, match=f"could not be forked: {os.strerror(11)}"):
            list(loader)
        monkeypatch.undo()
        assert len(list(loader)) == 4


def test_outdated_workers_leave_once_their_successors_have_delivered():
    with fastloader.DataLoader(dataset := Calls(own_pid), num_workers=2) as loader:
        first = pids_of(loader)
        dataset.epoch = 1
        next(batches := iter(loader))
        assert eventually(lambda: not any(map(is_running, first)))
        assert not pids_of(batches) & first


def spin(index):
    started, cpu_s = time.monotonic(), time.thread_time()
    while time.thread_time() < cpu_s + 0.05:
        pass
    return started, time.monotonic()


def nap(index):
    started = time.monotonic()
    time.sleep(0.5)
    return started, time.monotonic()


@pytest.mark.parametrize(
    ("sample", "takes_turns", "early_breaks"), [(spin, True, 0), (spin, True, 1), (nap, False, 0)]
)
def test_more_workers_than_cpus_take_turns_only_if_they_compute(
    monkeypatch, sample, takes_turns, early_breaks
):
    monkeypatch.setattr(resources, "usual_cpus", lambda: 1)
    with fastloader.DataLoader(Calls(sample, 4), None, num_workers=4) as loader:
        list(loader)
        for _ in range(early_breaks):
            next(iter(loader))
        starts, ends = zip(*loader, strict=True)
    # The last waits for the three before it, or for as long as they should take.
    assert (starts[3] > min(ends[0], starts[0] + 0.15)) == takes_turns


def cpu_time():
    return time.thread_time()


def spin_once_then_nap(index):
    started = time.monotonic()
    while unwatched(cpu_time) < 0.4:
        pass
    time.sleep(0.3)
    return started


@pytest.mark.slow
def test_workers_that_no_longer_compute_stop_taking_turns(monkeypatch):
    monkeypatch.setattr(resources, "usual_cpus", lambda: 1)
    with fastloader.DataLoader(Calls(spin_once_then_nap, 12), None, num_workers=4) as loader:
        *_, starts = (list(loader) for _ in range(3))
    assert starts[3] < starts[0] + 0.3


def test_native_threads_share_the_first_batch(tmp_path):
    values = np.random.default_rng(0).random((64, 200_000), "f4")
    np.save(tmp_path / "a.npy", values)
    dataset = fastloader.ArrayDataset(fastloader.open(tmp_path / "a.npy"))
    with fastloader.DataLoader(dataset, 64, num_workers=3) as loader:
        for _ in range(500):  # Whether a helper comes in time is up to the scheduler.
            np.testing.assert_array_equal(next(iter(loader))[0], values)
            (pool,) = loader._session.keeper._idle
            if pool.first_batch.helped > 2:
                break
        assert loader.stats().lane == "native" and pool.first_batch.helped > 0


def test_workers_may_fork_while_another_thread_searches_its_dataset(monkeypatch):
    search, searching, done = holdings.reachable, threading.Event(), threading.Event()

    def slowly(*arguments):
        if threading.current_thread() is other:
            searching.set()
            done.wait(10)
        return search(*arguments)

    monkeypatch.setattr(holdings, "reachable", slowly)
    (other := threading.Thread(target=holdings.Survey([]).held)).start()
    searching.wait()
    try:
        assert list(fastloader.DataLoader(range(4), num_workers=2, timeout=3)) == [0, 1, 2, 3]
    finally:
        done.set()
        other.join()
