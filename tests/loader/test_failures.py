"""Workers that raise, die or hang, and parents that do."""

import faulthandler
import functools
import os
import pickle
import random
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import torch
from loader_kit import (
    IS_WINDOWS,
    METHODS,
    Calls,
    StockLoader,
    describe,
    eventually,
    is_running,
    own_pid,
    pids_of,
    run_script,
    same_as_torch,
    start_script,
)
from torch.utils.data import IterableDataset

import fastloader
from fastloader.epoch import pooled

methods = pytest.mark.parametrize("method", METHODS)
KILLED = "exit code 15" if IS_WINDOWS else "SIGKILL"
CRASHED = "an access violation" if IS_WINDOWS else "SIGSEGV"


class NeedsTwo(Exception):
    def __init__(self, first, second):
        super().__init__(first, second)


def steps(loader, count):
    iterator, seen = iter(loader), []
    for _ in range(count):
        try:
            seen.append(next(iterator))
        except Exception as error:
            seen.append((type(error).__name__, str(error).partition("\n")[0]))
    if hasattr(iterator, "_shutdown_workers"):
        iterator._shutdown_workers()  # Left to the collector, torch takes 5 seconds a worker.
    return seen


def raising(error, at=1):
    return functools.partial(raise_at, error, at)


def raise_at(error, at, index):
    if index == at:
        raise error
    return index


@pytest.mark.parametrize("num_workers", [0, 2])
@pytest.mark.parametrize("error", [KeyError("k"), NeedsTwo(1, 2), StopIteration(), OSError(2, "x")])
def test_an_exception_arrives_at_its_turn_and_the_pass_goes_on(error, num_workers):
    same_as_torch(
        lambda make: steps(make(Calls(raising(error), 4), num_workers=num_workers), 5)
    ).close()


class FailsMidway(IterableDataset):
    def __iter__(self):
        yield from range(3)
        raise ValueError("broken")


def test_a_stream_that_raises_is_finished():
    same_as_torch(lambda make: steps(make(FailsMidway(), 2, num_workers=2), 6)).close()


@pytest.mark.parametrize("dataset", [range(4), FailsMidway()])
def test_a_failed_worker_init_fn_surfaces_at_that_workers_batch(dataset):
    init = raising(ValueError("no"))
    same_as_torch(lambda make: steps(make(dataset, num_workers=2, worker_init_fn=init), 2)).close()


def test_an_exception_of_a_local_class_arrives_as_its_base():
    class Local(KeyError):
        pass

    with pytest.raises(KeyError, match=r"Local: \\?'why"):
        list(fastloader.DataLoader(Calls(raising(Local("why"))), num_workers=1, collate_fn=list))


@pytest.mark.parametrize("mode", ["process", "thread"])
def test_an_unpicklable_batch_raises(mode):
    dataset = Calls(lambda index: threading.Lock() if index == 0 else index, 2)
    with fastloader.DataLoader(dataset, None, num_workers=1, worker_mode=mode) as loader:
        iterator = iter(loader)
        with pytest.raises(pickle.PicklingError, match="lock"):
            next(iterator)
        assert list(iterator) == [1]


def test_system_exit_in_a_thread_raises():
    loader = fastloader.DataLoader(
        Calls(raising(SystemExit(3))), num_workers=1, worker_mode="thread"
    )
    with loader, pytest.raises(RuntimeError, match="SystemExit: 3"):
        list(loader)


class Dies:
    """At sample 5, as often as there are lives in the folder."""

    def __init__(self, folder, how, times=1):
        self.folder, self.how = folder, how
        for life in range(times):
            (folder / f"life{life}").touch()

    def __call__(self, index):
        if index == 5 and (lives := sorted(self.folder.glob("life*"))):
            lives[0].unlink()
            if self.how == "segfault":
                faulthandler._read_null()
            os._exit(3) if self.how == "exit" else psutil.Process().kill()
        return torch.full((10_000,), index)


@pytest.mark.slow
@methods
@pytest.mark.parametrize(
    ("how", "cause"), [("segfault", CRASHED), ("kill", KILLED), ("exit", "exit code 3")]
)
@pytest.mark.parametrize("persistent", [False, True])
def test_a_death_is_explained_and_the_next_pass_works(tmp_path, method, how, cause, persistent):
    options = {"multiprocessing_context": method, "persistent_workers": persistent}
    with fastloader.DataLoader(
        Calls(Dies(tmp_path, how), 12), 2, num_workers=2, **options
    ) as loader:
        iterator = iter(loader)
        with pytest.raises(RuntimeError) as raised:
            list(iterator)
        text = str(raised.value)
        assert cause in text and "worker 0" in text and "sample 5 of the batch [4, 5]" in text
        assert how != "segfault" or "in __call__" in text
        with pytest.raises(RuntimeError, match=cause):
            next(iterator)  # Never a silent gap.
        assert torch.cat(list(loader))[:, 0].tolist() == list(range(12))


@pytest.mark.slow
@methods
def test_max_restarts_redoes_the_batches(tmp_path, method):
    options = {"num_workers": 2, "multiprocessing_context": method, "max_restarts": 2}
    with fastloader.DataLoader(Calls(Dies(tmp_path, "kill", 2), 30), 2, **options) as loader:
        assert torch.cat(list(loader))[:, 0].tolist() == list(range(30))
        Dies(tmp_path, "kill", 3)
        with pytest.raises(RuntimeError, match="max_restarts is used up"):
            list(loader)


@methods
@pytest.mark.parametrize("noticed", [False, True])
def test_a_worker_that_dies_idle_is_replaced_silently(method, noticed):
    with fastloader.DataLoader(
        Calls(own_pid), num_workers=2, multiprocessing_context=method
    ) as loader:
        victim = pids_of(loader).pop()
        process = psutil.Process(victim)
        process.kill() if noticed else process.suspend()
        assert not noticed or eventually(lambda: not is_running(victim))
        iterator = iter(loader)
        if not noticed:
            process.kill()
        assert len(list(iterator)) == 8


def test_a_persistent_worker_that_dies_idle_is_reported():
    with fastloader.DataLoader(Calls(own_pid), num_workers=2, persistent_workers=True) as loader:
        psutil.Process(pids_of(loader).pop()).kill()
        with pytest.raises(RuntimeError, match=f"{KILLED}.*persistent_workers"):
            list(loader)
        assert len(list(loader)) == 8


def mixed_sample(index):
    time.sleep(0.0005)
    return torch.full((3000 + index % 7 * 2000,), index), str(index) * (index % 3 * 20_000)


@pytest.mark.slow
@methods
def test_chaos(method):
    """FASTLOADER_CHAOS_KILLS sets the count for a long run."""
    goal, kills = int(os.environ.get("FASTLOADER_CHAOS_KILLS", 5 if IS_WINDOWS else 25)), []
    options = {"batch_size": None, "sampler": list(range(150)), "num_workers": 2}
    expected = [describe(batch) for batch in StockLoader(Calls(mixed_sample), **options)]
    loader = fastloader.DataLoader(
        Calls(mixed_sample), **options, max_restarts=10**9, multiprocessing_context=method
    )
    rng, stop = random.Random(0), threading.Event()

    def kill_at_random():
        progress = [-1, -1]
        while not stop.wait(rng.uniform(0, 0.04)) and len(kills) < goal:
            keeper, batches = loader._session.keeper, loader._session.recorder.totals.batches
            if batches == progress[-2]:
                continue  # Workers that are killed faster than they can start never finish.
            workers = [
                w for pool in [*keeper._idle, *keeper._leased] for w in list(pool._workers.values())
            ]
            try:
                victim = rng.choice(workers).process
                if victim.pid not in kills[-4:] and is_running(victim.pid):
                    victim.kill()
                    kills.append(victim.pid)
                    progress.append(batches)
            except (IndexError, ValueError):
                continue

    with loader, ThreadPoolExecutor(1) as killer:
        killing = killer.submit(kill_at_random)
        try:
            while len(kills) < goal and not killing.done():
                assert [describe(batch) for batch in loader] == expected
        finally:
            stop.set()
        killing.result()
        assert loader.stats().ring_bytes < 4 << 20 or not fastloader._core.CAN_DISCARD
    print(f"{len(kills)} kills, {loader.stats().batches} batches")


def wait_for_file(path):
    while not path.exists():
        time.sleep(0.01)


@pytest.mark.parametrize("mode", ["process", "thread"])
def test_a_timeout_shows_the_stack_and_loses_nothing(tmp_path, mode):
    dataset = Calls(lambda index: (index == 1 and wait_for_file(tmp_path / "go")) or index, 4)
    with fastloader.DataLoader(dataset, num_workers=1, worker_mode=mode) as loader:
        (tmp_path / "go").touch()
        assert len(list(loader)) == 4  # A spawned worker has imported all by now.
        (tmp_path / "go").unlink()
        loader.timeout = 1
        iterator = iter(loader)
        assert next(iterator) == 0
        pattern = r"(?s)^DataLoader timed out after 1 seconds.*sample 1 .*wait_for_file"
        with pytest.raises(RuntimeError, match=pattern):
            next(iterator)
        (tmp_path / "go").touch()
        assert list(iterator) == [1, 2, 3]


@pytest.mark.posix
def test_a_long_wait_warns_once_with_the_remedy(monkeypatch):
    monkeypatch.setattr(pooled, "LONG_WAIT_S", 0.5)
    held = threading.Lock()
    dataset = Calls(lambda index: held.acquire(timeout=1.5), 1)
    with held, pytest.warns(UserWarning, match=r"(?s)no batch.*<lambda>.*spawn") as caught:
        assert len(list(fastloader.DataLoader(dataset, num_workers=1))) == 1
    assert [warning.category for warning in caught].count(UserWarning) == 1


@pytest.mark.posix
def test_a_thread_pool_that_the_parent_has_used_works_in_workers():
    with ThreadPoolExecutor(1) as threads:
        dataset = Calls(lambda index: threads.submit(abs, -index).result(), 4)
        assert dataset[1] == 1
        assert list(fastloader.DataLoader(dataset, None, num_workers=2, timeout=20)) == [0, 1, 2, 3]


def test_an_abandoned_pass_stops_between_samples(tmp_path):
    def sample(index):
        (tmp_path / str(index)).touch()
        time.sleep(0.05 if index >= 100 else 0)
        return index

    with fastloader.DataLoader(Calls(sample, 1000), 100, num_workers=1) as loader:
        next(iter(loader))
        loaded = len(list(tmp_path.iterdir()))
        assert loaded < 150
        assert next(iter(loader)).tolist() == list(range(100))
        assert loader.stats().worker_starts == 1


def test_close_ends_stuck_workers_and_a_live_iterator_says_so():
    dataset = Calls(lambda index: time.sleep(600) if index > 1 else os.getpid())
    loader = fastloader.DataLoader(dataset, num_workers=2)
    iterator = iter(loader)
    pids = [int(next(iterator)) for _ in range(2)]
    threading.Timer(0.2, loader.close).start()
    with pytest.raises(RuntimeError, match="closed"):
        next(iterator)
    assert eventually(lambda: not any(map(psutil.pid_exists, pids)))


@pytest.mark.parametrize("persistent", [False, True])
def test_dropping_the_loader_ends_its_workers(persistent):
    pids = pids_of(
        fastloader.DataLoader(Calls(own_pid), num_workers=2, persistent_workers=persistent)
    )
    assert eventually(lambda: not any(map(psutil.pid_exists, pids)))


def test_no_loader_needs_the_collector_to_be_dropped(tmp_path):
    """The first of a process runs the self-checks."""
    script = """
        import gc, weakref, numpy as np, fastloader
        gc.disable()
        arrays = fastloader.ArrayDataset(np.arange(4))
        for dataset, options in [
            (range(4), {"num_workers": 1}),
            (range(4), {"num_workers": 1, "worker_mode": "thread"}),
            (range(4), {"num_workers": 1, "reuse_workers": "always"}),
            (range(4), {}),
            (arrays, {"num_workers": 1}),
            (arrays, {}),
        ] * (__name__ == "__main__"):
            list(loader := fastloader.DataLoader(dataset, 2, True, **options))
            loader = weakref.ref(loader)
            print(loader() is None)
    """
    assert run_script(tmp_path, script).split() == ["True"] * 6


def test_workers_outlive_the_thread_that_started_them():
    with fastloader.DataLoader(Calls(own_pid), num_workers=2) as loader:
        with ThreadPoolExecutor(1) as thread:
            pids = thread.submit(pids_of, loader).result()
        time.sleep(0.1)
        assert pids_of(loader) == pids


@pytest.mark.slow
def test_loaders_in_several_threads():
    shared = fastloader.DataLoader(range(50), 5, num_workers=2)

    def read(number):
        loader = shared if number % 2 else fastloader.DataLoader(range(50), 5, num_workers=2)
        return [torch.cat(list(loader)).tolist() for _ in range(5)]

    with shared, ThreadPoolExecutor(4) as threads:
        assert list(threads.map(read, range(4))) == [[list(range(50))] * 5] * 4


STUCK = """
    import ctypes, os, sys, fastloader
    class Stuck:
        def __len__(self):
            return 8
        def __getitem__(self, index):
            if index > 1 and not os.path.exists("mended"):
                ctypes.PyDLL(None).sleep(600)  # In C, and holding the GIL.
            return os.getpid()
    if __name__ == "__main__":
        loader = fastloader.DataLoader(Stuck(), num_workers=2, multiprocessing_context={method!r})
        try:
            for batch in loader:
                print(int(batch), flush=True)
        except {caught}:
            open("mended", "w").close()
            print(len(list(loader)))
"""


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_nothing_outlives_a_killed_parent(tmp_path, method):
    with start_script(tmp_path, STUCK.format(method=method, caught="()")) as parent:
        workers = {int(parent.stdout.readline()) for _ in range(2)}
        family = {child.pid for child in psutil.Process(parent.pid).children(recursive=True)}
        assert workers <= family
        assert not any("/dev/shm" in area.path for area in psutil.Process(parent.pid).memory_maps())
        parent.kill()
        assert eventually(lambda: not any(map(is_running, family)))


@pytest.mark.slow
@pytest.mark.posix
@pytest.mark.parametrize("caught", ["()", "KeyboardInterrupt"])
def test_ctrl_c(tmp_path, caught):
    source = STUCK.format(method="fork", caught=caught)
    with start_script(tmp_path, source, start_new_session=True) as parent:
        workers = [int(parent.stdout.readline()) for _ in range(2)]
        for sent in (signal.SIGSTOP, signal.SIGCONT, signal.SIGINT):
            time.sleep(0.2)
            os.killpg(parent.pid, sent)
        out, errors = parent.communicate(timeout=60)
    assert (out, errors.count("Traceback")) == (("", 1) if caught == "()" else ("8\n", 0)), errors
    assert eventually(lambda: not any(map(is_running, workers)))


@pytest.mark.slow
@pytest.mark.posix
def test_a_forked_child_leaves_its_parents_workers_alone(tmp_path):
    source = """
        import os, sys, torch, fastloader
        torch.multiprocessing.set_start_method("fork")
        loader = fastloader.DataLoader(torch.arange(20.0).repeat(10_000, 1).T, num_workers=2)
        iterator = iter(loader)
        first = next(iterator)
        if os.fork() == 0:
            try:
                list(iterator)
            except RuntimeError as error:
                print("process that made it" in str(error), len(list(loader)), flush=True)
            del iterator, first
            loader.close()
            sys.exit()
        os.wait()
        print([int(batch[0, 0]) for batch in [first, *iterator]] == list(range(20)))
    """
    assert run_script(tmp_path, source).split() == ["True", "20", "True"]


@pytest.mark.slow
def test_a_script_without_a_main_guard_is_told_so(tmp_path):
    source = """
        import fastloader
        list(fastloader.DataLoader(range(4), num_workers=1, multiprocessing_context="spawn"))
    """
    with start_script(tmp_path, source) as script:
        last_line = script.communicate(timeout=120)[1].splitlines()[-1]
    assert "was starting" in last_line and "__main__" in last_line
