"""Workers that cannot be kept end as torch's do, and spares stand in for new ones."""

import contextlib
import fcntl
import functools
import mmap
import multiprocessing
import multiprocessing.util
import os
import pickle
import random
import signal
import sys
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest
import torch
from loader_kit import LOADERS, Calls, eventually, is_running, own_pid, pids_of, same_as_torch
from reuse_kit import nothing, three_epochs, ways_of
from torch.utils.data import IterableDataset, get_worker_info

import fastloader
from fastloader.pool import base, fork_helper
from fastloader.reuse.leftovers import Baseline

methods = pytest.mark.parametrize(
    "method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)]
)


def write_slowly(path, wait_s=0.05):
    time.sleep(wait_s)
    path.write_text("done")


class SavesInThreads(Calls):
    executor = None

    def __getitem__(self, index):
        path = self.folder / f"{index}"
        if self.function == "thread":
            threading.Thread(target=write_slowly, args=(path,)).start()
        else:
            self.executor = self.executor or ThreadPoolExecutor(1)
            self.executor.submit(write_slowly, path)
        return index


@pytest.mark.parametrize("is_shut_down", [False, True])
def test_the_idle_threads_of_an_executor_that_has_ended_are_waited_for(is_shut_down):
    baseline, executor = Baseline(), ThreadPoolExecutor(1)
    # Its thread is slow to return after the work, as it is on a busy machine.
    release = threading.Event()
    (future := executor.submit(release.wait)).add_done_callback(lambda _: time.sleep(0.1))
    release.set()
    future.result()
    if is_shut_down:
        executor.shutdown(wait=False)
    else:
        del executor
    assert baseline.work_at_exit() is None


@pytest.mark.parametrize("how", ["busy", "busy and dropped", "idle and held"])
def test_an_executors_thread_that_goes_on_is_not_waited_for(how, monkeypatch):
    baseline, executor, release = Baseline(), ThreadPoolExecutor(1), threading.Event()
    future = executor.submit(int if how == "idle and held" else release.wait)
    while not (future.running() or future.done()):
        time.sleep(0.001)
    executor = None if how == "busy and dropped" else executor
    monkeypatch.setattr(threading.Thread, "join", None)
    try:
        assert "left the thread" in baseline.work_at_exit()
    finally:
        release.set()


@methods
@pytest.mark.parametrize("how", ["thread", "executor"])
@pytest.mark.parametrize("reuse_workers", [True, False, "always"])
def test_threads_have_finished_when_a_pass_ends(tmp_path, method, how, reuse_workers):
    dataset = SavesInThreads(how)
    dataset.folder = tmp_path
    options = {"multiprocessing_context": method, "reuse_workers": reuse_workers}
    with fastloader.DataLoader(dataset, num_workers=2, **options) as loader:
        for _ in range(2):
            list(loader)
            assert [path.read_text() for path in tmp_path.iterdir()] == ["done"] * 8
            for path in tmp_path.iterdir():
                path.unlink()


def start_slow_thread(path, worker):
    threading.Thread(target=write_slowly, args=(path, 0.6)).start()


@pytest.mark.parametrize("reuse_workers", [True, False])
def test_work_at_exit_has_more_time_than_a_sample(tmp_path, monkeypatch, reuse_workers):
    monkeypatch.setattr(base, "END_WAIT_S", 0.3)
    init = functools.partial(start_slow_thread, tmp_path / "late")
    options = {"worker_init_fn": init, "reuse_workers": reuse_workers}
    with fastloader.DataLoader(range(2), num_workers=1, **options) as loader:
        list(loader)
        assert (tmp_path / "late").read_text() == "done"


CACHE = {}


def fill_cache(index):
    return CACHE.setdefault(index, index)


def save_cache(folder):
    (folder / f"{get_worker_info().id}").write_text(str(CACHE))


def register_saving(folder, worker):
    multiprocessing.util.Finalize(None, save_cache, (folder,), exitpriority=1)


@methods
def test_an_exit_hook_sees_what_the_worker_made(tmp_path, method):
    init = functools.partial(register_saving, tmp_path)
    options = {"worker_init_fn": init, "multiprocessing_context": method}
    with fastloader.DataLoader(Calls(fill_cache, 4), num_workers=2, **options) as loader:
        for _ in range(3):
            list(loader)
            saved = {path.name: path.read_text() for path in tmp_path.iterdir()}
            assert saved == {"0": "{0: 0, 2: 2}", "1": "{1: 1, 3: 3}"}
        assert ways_of(loader) == ["new", "spares", "spares"]


def seed_by_pid(worker):
    np.random.seed(os.getpid())


def seed_by_name(worker):
    np.random.seed(int(multiprocessing.current_process().name.rpartition("-")[2]))


def seed_by_proc(worker):
    with open("/proc/self/stat") as file:
        np.random.seed(int(file.read().split()[0]))


def seed_by_link(worker):
    np.random.seed(int(os.readlink("/proc/self")))


def draw(index):
    return np.random.rand()


@methods
@pytest.mark.parametrize("init", [seed_by_pid, seed_by_name, seed_by_proc, seed_by_link])
def test_a_seed_from_the_process_is_new_in_each_epoch(method, init):
    if init in (seed_by_proc, seed_by_link) and sys.platform != "linux":
        pytest.skip("needs /proc")
    options = {"worker_init_fn": init, "multiprocessing_context": method}
    with fastloader.DataLoader(Calls(draw, 2), None, num_workers=2, **options) as loader:
        assert len({number for _ in range(4) for number in loader}) == 8
        assert ways_of(loader) == ["new", "spares", "spares", "spares"]
        assert "tells of the process" in loader.stats().pass_starts[-1].why


def test_so_is_one_that_a_handler_of_forks_draws():
    dataset = Calls(lambda index: get_worker_info().dataset.generator.random(), 2)
    dataset.generator = random.Random(0)
    multiprocessing.util.register_after_fork(dataset, lambda it: it.generator.seed())
    with fastloader.DataLoader(dataset, None, num_workers=2) as loader:
        assert len({number for _ in range(3) for number in loader}) == 6
        assert ways_of(loader) == ["new", "spares", "spares"]


class Scratch:
    def __init__(self, path):
        self.path = path
        path.touch()

    def __del__(self):
        self.path.unlink()


@pytest.mark.parametrize("kind", LOADERS)
def test_what_a_forked_worker_holds_is_never_dropped(tmp_path, kind):
    held = []
    dataset = Calls(lambda index: held.append(Scratch(tmp_path / str(index))) or index, 4)
    list(kind(dataset, num_workers=2))
    assert len(list(tmp_path.iterdir())) == 4


class Finalized(Calls):
    def __getitem__(self, index):
        self.held = held = threading.Event()
        finalizer = weakref.finalize(held, print, end="")
        if self.function == "is done":
            finalizer()
        return index


@methods
@pytest.mark.parametrize(("finalizer", "way"), [("is done", "kept"), ("is due", "spares")])
def test_only_a_finalizer_that_is_still_due_ends_a_worker(method, finalizer, way):
    options = {"num_workers": 1, "multiprocessing_context": method}
    with fastloader.DataLoader(Finalized(finalizer, 1), None, **options) as loader:
        assert list(loader) == list(loader) == [0]
        assert ways_of(loader) == ["new", way], loader.stats().pass_starts


def descend(depth):
    return depth and 1 + descend(depth - 1)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="there each call takes C stack anyway")
def test_a_deep_recursion_does_not_overflow_the_stack():
    def sample(index):
        sys.setrecursionlimit(200_000)
        return descend(100_000)

    with fastloader.DataLoader(Calls(sample, 1), None, num_workers=1) as loader:
        assert list(loader) == list(loader) == [100_000]


def test_a_pass_is_redone_if_late_code_would_act_on_old_state():
    def program(make_loader):
        order, dataset = [0, 0, 0, 0], Calls(lambda i: (random.random(), i and str(np.ones(1) / 3)))
        loader = make_loader(dataset, None, sampler=order, num_workers=2)
        epochs = [list(loader), list(loader)]
        order += [0] * 8 + [1, 0, 1]
        with np.printoptions(precision=2):
            return [*epochs, list(loader)]

    with same_as_torch(program) as loader:
        assert ways_of(loader) == ["new", "kept", "new"]


class Late(IterableDataset):
    """It formats an array only once `folder` has a file "late"."""

    def __init__(self, folder, draw):
        self.folder, self.draw = folder, draw

    def __iter__(self):
        yield from (self.draw(self.folder) for _ in range(40))
        yield (self.folder / "late").exists() and str(np.ones(1) / 3)
        yield self.draw(self.folder)


def two_passes_and_a_late_one(loader):
    (late := loader.dataset.folder / "late").unlink(missing_ok=True)
    epochs = [list(loader), list(loader)]
    late.touch()
    with np.printoptions(precision=2):
        return [*epochs, list(loader)]


def test_so_is_a_stream(tmp_path):
    def program(make_loader):
        stream = Late(tmp_path, lambda _: random.random())
        return two_passes_and_a_late_one(make_loader(stream, None, num_workers=2))

    with same_as_torch(program) as loader:
        assert ways_of(loader) == ["new", "kept", "new"]


def count_in_a_file(folder):
    with open(folder / "count", "ab") as file:
        file.write(b".")
        return file.tell()


@pytest.mark.parametrize("draw", [count_in_a_file, lambda _: os.urandom(4)])
def test_a_redone_stream_that_gives_other_batches_is_refused(tmp_path, draw):
    with fastloader.DataLoader(Late(tmp_path, draw), None, num_workers=1) as loader:
        with pytest.raises(RuntimeError, match=r"other batches.*reuse_workers=False"):
            two_passes_and_a_late_one(loader)
        with np.printoptions(precision=2):
            assert list(loader)[-2] == "[0.33]"


def test_a_pass_is_refused_if_no_fork_would_have_the_dataset_as_it_began():
    order, dataset = [0, 0], Calls(lambda index: index and str(np.ones(1) / 3))
    with fastloader.DataLoader(dataset, None, sampler=order, num_workers=1) as loader:
        list(loader)
        order += [0] * 8 + [1]
        with np.printoptions(precision=2):
            with pytest.raises(RuntimeError, match=r"first ran code.*reuse_workers=False"):
                for _ in loader:
                    dataset.length += 1
            assert list(loader)[-1] == "[0.33]"


def test_a_pass_too_long_to_redo_is_followed_by_new_workers(monkeypatch):
    monkeypatch.setattr("fastloader.pool.forked._MOST_REDONE_TASKS", 8)
    for length, way in [(7, "kept"), (8, "new")]:
        with fastloader.DataLoader(range(length), None, num_workers=1) as loader:
            assert list(loader) == list(loader) == list(range(length))
            assert ways_of(loader) == ["new", way]


@methods
@pytest.mark.parametrize("function", ["see_out", "_start_over", "_prepare_worker", "_take_on"])
def test_ctrl_c_between_two_sets_of_workers_does_not_harm_the_next_pass(method, function):
    def interrupt(frame, event, _):
        if event == "call" and frame.f_code.co_name == function:
            sys.setprofile(None)
            raise KeyboardInterrupt

    options = {"num_workers": 2, "multiprocessing_context": method}
    with fastloader.DataLoader(Calls(real_pid, 2), **options) as loader:
        batches = iter(loader)
        sys.setprofile(interrupt)
        with pytest.raises(KeyboardInterrupt):
            list(batches)
        del batches
        assert len(pids_of(loader) | pids_of(loader)) == 4


def set_interop_threads(worker):
    torch.set_num_interop_threads(1)


def start_session(worker):
    os.setsid()


def double_sizes(worker):
    np.size = lambda value, inner=np.size: 2 * inner(value)


def size_of_pair(index):
    return np.size([1, 2])


@methods
@pytest.mark.parametrize(
    ("init", "way"),
    [(set_interop_threads, "spares"), (start_session, "spares"), (double_sizes, "kept")],
)
def test_what_a_process_can_do_only_once_works_in_every_epoch(method, init, way):
    def program(make_loader):
        options = {"worker_init_fn": init, "multiprocessing_context": method}
        loader = make_loader(Calls(size_of_pair, 2), num_workers=2, **options)
        return [list(loader) for _ in range(3)]

    with same_as_torch(program) as loader:
        assert ways_of(loader) == ["new", way, way]


def fail_while(path, index):
    return 1 // (not path.exists())


def test_a_spare_does_not_take_back_a_descriptor_that_it_closed_as_it_started(tmp_path):
    (path := tmp_path / "broken").touch()
    ours, theirs = multiprocessing.Pipe()
    multiprocessing.util.register_after_fork(theirs, type(theirs).close)
    number, inode = theirs.fileno(), os.fstat(theirs.fileno()).st_ino

    def has_it(index):
        fail_while(path, index)
        with contextlib.suppress(OSError):
            return os.fstat(number).st_ino == inode
        return False

    with ours, theirs, fastloader.DataLoader(Calls(has_it, 1), None, num_workers=1) as loader:
        with pytest.raises(ZeroDivisionError):
            list(loader)
        path.unlink()
        assert list(loader) == list(loader) == [False]
        assert ways_of(loader) == ["new", "spares", "kept"]


@methods
def test_a_failed_pass_gets_spares_and_those_are_kept(tmp_path, method):
    (path := tmp_path / "broken").touch()
    dataset = Calls(functools.partial(fail_while, path), 2)
    with fastloader.DataLoader(dataset, num_workers=2, multiprocessing_context=method) as loader:
        with pytest.raises(ZeroDivisionError):
            list(loader)
        path.unlink()
        assert len(list(loader) + list(loader)) == 4
        assert loader.stats().pass_starts[1:] == [
            ("spares", "the last pass failed"),
            ("kept", "the last pass left nothing"),
        ]


def die_while(path, index):
    return path.exists() and os._exit(3)


@methods
def test_so_does_a_pass_in_which_a_worker_died(tmp_path, method):
    (path := tmp_path / "broken").touch()
    dataset = Calls(functools.partial(die_while, path), 2)
    with fastloader.DataLoader(dataset, num_workers=2, multiprocessing_context=method) as loader:
        with pytest.raises(RuntimeError, match="exit code 3"):
            list(loader)
        path.unlink()
        assert len(list(loader)) == 2 and ways_of(loader) == ["new", "spares"]


class Saved:
    pass


def test_the_remedy_for_a_failed_pass_works(tmp_path):
    torch.save(Saved(), path := tmp_path / "saved.pt")
    dataset = Calls(lambda _: type(torch.load(path, weights_only=True)).__name__, 2)
    with fastloader.DataLoader(dataset, None, num_workers=2) as loader:
        with pytest.raises(pickle.UnpicklingError, match="safe_globals"):
            list(loader)
        with torch.serialization.safe_globals([Saved]):
            assert list(loader) == ["Saved"] * 2


def real_pid(index):
    return os.getpid()


def descendants():
    return {child.pid for child in psutil.Process().children(recursive=True)}


@methods
def test_spares_are_there_before_the_pass_ends_and_go_with_the_loader(method):
    options = {"num_workers": 2, "multiprocessing_context": method}
    list(fastloader.DataLoader(range(1), **options, reuse_workers=False))  # Starts a fork server.
    before = descendants()
    with fastloader.DataLoader(Calls(real_pid, 40), None, **options) as loader:
        batches = iter(loader)
        first = {next(batches) for _ in range(10)}
        assert eventually(lambda: len(descendants() - before - first) >= 2 + (method == "fork"))
        ready = descendants() - before - first
        assert set(batches) == first and set(loader) <= ready
    assert eventually(lambda: not any(map(is_running, descendants() - before)))


def test_spares_need_no_fork_on_the_training_thread():
    forks = []
    os.register_at_fork(after_in_parent=lambda: forks.append(1))
    with fastloader.DataLoader(Calls(real_pid), num_workers=3) as loader:
        assert len(set().union(*(pids_of(loader) for _ in range(5)))) == 15
    assert len(forks) == 1


def test_spares_have_a_parent_and_names_as_torchs_workers_do():
    def sample(index):
        return multiprocessing.parent_process().pid, multiprocessing.current_process().daemon

    assert "tells of the process" in three_epochs(lambda: (sample, nothing), "spares spares")


def test_a_change_in_the_parent_is_not_left_to_spares():
    dataset = Calls(lambda _: (os.getpid(), get_worker_info().dataset.length)[1], 1)
    with fastloader.DataLoader(dataset, None, num_workers=2) as loader:
        assert [list(loader) for dataset.length in (1, 1, 2, 2)] == [[1], [1], [2, 2], [2, 2]]
        assert ways_of(loader) == ["new", "spares", "new", "spares"]


@pytest.mark.parametrize("victim", ["helper", "spare"])
def test_a_pass_does_without_spares_that_were_killed(victim):
    before = descendants()
    with fastloader.DataLoader(Calls(real_pid), num_workers=2) as loader:
        first = pids_of(loader)
        (helper,) = {child.pid for child in psutil.Process().children()} - before
        assert eventually(lambda: len(descendants() - before - first) == 3)
        os.kill(helper if victim == "helper" else max(descendants()), signal.SIGKILL)
        assert [len(pids_of(loader) - first) for _ in range(3)] == [2, 2, 2]


def test_a_fork_helper_with_no_row_left_gives_way_to_another(monkeypatch):
    monkeypatch.setattr(fork_helper, "_MOST_WORKERS", 4)
    with fastloader.DataLoader(Calls(real_pid), num_workers=2) as loader:
        assert len(set().union(*(pids_of(loader) for _ in range(4)))) == 8
        assert ways_of(loader) == ["new", "spares", "new", "spares"]


class DrawsWhenPickled(Calls):
    def __getstate__(self):
        return {**vars(self), "seed": random.random()}

    def __getitem__(self, index):
        return self.seed


def test_pickling_code_runs_once_for_each_worker():
    def program(make_loader):
        options = {"num_workers": 2, "multiprocessing_context": "forkserver"}
        loader = make_loader(DrawsWhenPickled(None, 2), **options)
        return [list(loader), list(loader), random.random()]

    with same_as_torch(program) as loader:
        assert ways_of(loader) == ["new", "kept"]


def put(queue, index):
    queue.put(index)
    return index


@methods
def test_a_queue_gets_everything_and_holds_nobody_up(method):
    queue = multiprocessing.get_context(method).Queue()
    dataset = Calls(functools.partial(put, queue), 4)
    with fastloader.DataLoader(dataset, num_workers=2, multiprocessing_context=method) as loader:
        for _ in range(3):
            list(loader)
            assert sorted(queue.get(timeout=20) for _ in range(4)) == [0, 1, 2, 3]
        assert ways_of(loader) == ["new", "spares", "spares"]
        assert all("left the thread" in why for why in loader.stats().refreshes)


@pytest.mark.parametrize("ours", [{}, {"reuse_workers": False}])
@pytest.mark.parametrize("workers", [1, 2])
def test_one_worker_reads_on_in_a_file_of_the_parents(tmp_path, workers, ours):
    (tmp_path / "a").write_bytes(bytes(range(99)))

    def program(make_loader):
        with open(tmp_path / "a", "rb", buffering=0) as file:
            dataset = Calls(lambda index: 0 if index % workers else file.read(1)[0], 4)
            loader = make_loader(dataset, None, num_workers=workers)
            return [list(loader) for _ in range(3)], file.tell()

    same_as_torch(program, **ours).close()


class Stoppable(IterableDataset):
    is_stopped = False

    def stop(self, *_):
        self.is_stopped = True

    def __iter__(self):
        yield own_pid(0)
        deadline = time.monotonic() + 20
        while not self.is_stopped and time.monotonic() < deadline:
            time.sleep(0.005)
        yield self.is_stopped


@pytest.mark.parametrize("kind", LOADERS)
def test_a_handler_that_concerns_the_dataset_runs_in_the_workers(kind):
    dataset = Stoppable()
    usual = signal.signal(signal.SIGUSR1, dataset.stop)
    try:
        loader = kind(dataset, None, num_workers=1)
        for _ in range(3):
            batches = iter(loader)
            os.kill(next(batches), signal.SIGUSR1)
            assert list(batches) == [True]
        assert kind is LOADERS[0] or ways_of(loader) == ["new", "kept", "kept"]
    finally:
        signal.signal(signal.SIGUSR1, usual)


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("sample", [own_pid, real_pid])
def test_idle_forks_keep_no_lock_through_a_mapping(tmp_path, sample):
    def is_free():
        with open(tmp_path / "a", "rb") as other:
            try:
                return fcntl.flock(other, fcntl.LOCK_EX | fcntl.LOCK_NB) is None
            except BlockingIOError:
                return False

    (tmp_path / "a").write_bytes(bytes(9999))
    with fastloader.DataLoader(Calls(sample), num_workers=2) as loader:
        with open(tmp_path / "a", "r+b") as file, mmap.mmap(file.fileno(), 0):
            fcntl.flock(file, fcntl.LOCK_EX)
            list(loader)
            assert not is_free()
        assert eventually(is_free, timeout_s=4)
