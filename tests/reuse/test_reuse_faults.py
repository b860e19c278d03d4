"""Ways in which kept workers could differ from fresh ones that no attribute of a dataset shows."""

import abc
import functools
import os
import pickle
import resource
import sys
import time
import zipfile
from collections.abc import Sequence

import numpy as np
import psutil
import pytest
import torch
from loader_kit import Calls, eventually, is_running, own_pid, pids_of, run_script
from reuse_kit import (
    CHANGED,
    KEPT,
    SPARES,
    changed_in_parent,
    changed_in_worker,
    nothing,
    three_epochs,
)

import fastloader
from fastloader.reuse import origin, stale_memory

methods = pytest.mark.parametrize("method", ["fork", "forkserver"])

load = functools.lru_cache(16)(np.load)


def sample_loaded(path, index):
    return load(path)


@methods
def test_a_cache_around_a_librarys_function_is_the_users(tmp_path, method):
    def case():
        np.save(path := tmp_path / "a.npy", [1])
        return functools.partial(sample_loaded, path), lambda: np.save(path, [2])

    three_epochs(case, KEPT, multiprocessing_context=method)


def test_a_wrapper_does_not_pass_for_the_seeding_function_that_it_wraps():
    def seed_worker(worker):
        pass

    seed_worker.__module__, seed_worker.__qualname__ = "transformers.trainer_utils", "seed_worker"
    assert not origin.only_seeds(seed_worker)


SCALES = [1]


class Record:
    scale = 1

    def value(self):
        return self.scale * SCALES[0]

    def count(self):
        Record.scale += 1
        return self.scale


@pytest.mark.slow
@pytest.mark.parametrize(
    "change",
    [lambda patch: patch.setattr(Record, "scale", 5), lambda patch: SCALES.insert(0, 7)],
    ids=["attribute", "global"],
)
def test_a_class_that_only_a_pickle_names_is_watched(monkeypatch, change):
    stored = pickle.dumps(Record())

    def case():
        monkeypatch.undo()
        SCALES[:] = [1]
        return (lambda index: pickle.loads(stored).value()), lambda: change(monkeypatch)

    assert "changed" in three_epochs(case, CHANGED)


def test_a_class_that_a_later_epoch_is_the_first_to_unpickle_is_current(tmp_path, monkeypatch):
    def case():
        monkeypatch.undo()
        (path := tmp_path / "sample").write_bytes(pickle.dumps(np.ones(1)))

        def change():
            monkeypatch.setattr(Record, "scale", 5)
            path.write_bytes(pickle.dumps(Record()))

        return (lambda index: getattr(pickle.loads(path.read_bytes()), "scale", 0)), change

    assert "Record changed" in three_epochs(case, CHANGED)


def count_in_unpickled_class(stored, index):
    return pickle.loads(stored).count()


@pytest.mark.slow
@methods
def test_what_a_worker_leaves_in_an_unpickled_class_is_gone(method):
    sample = functools.partial(count_in_unpickled_class, pickle.dumps(Record()))
    three_epochs(lambda: (sample, nothing), KEPT, multiprocessing_context=method)


MAPS = {
    "from_file": lambda path, shared: torch.from_file(str(path), shared, 2**15, dtype=torch.int32),
    "memmap": lambda path, shared: np.memmap(path, "i4", "r+" if shared else "c"),
    "tensor on a memmap": lambda *how: torch.from_numpy(MAPS["memmap"](*how)),
    "array on a tensor": lambda *how: MAPS["from_file"](*how).numpy(),
}


@pytest.mark.slow
@pytest.mark.parametrize("shared", [False, True])
@pytest.mark.parametrize("name", MAPS)
def test_edits_of_a_mapped_file_last_only_if_the_map_is_shared(tmp_path, name, shared):
    def case():
        np.zeros(2**15, "i4").tofile(path := tmp_path / "map")
        values = MAPS[name](path, shared)
        return (lambda index: int(values[index : index + 1].__iadd__(1)[0])), nothing

    three_epochs(case, KEPT if shared else SPARES)


SIGNALLED = """
    import os, signal, fastloader

    state = {"epoch": 0}

    def save_checkpoint(*_):
        print("saved", state["epoch"], os.getpid() == parent, flush=True)

    parent = os.getpid()
    os.setpgid(0, 0)
    loader = fastloader.DataLoader(range(40), num_workers=2, multiprocessing_context="fork")
    next(iter(loader))
    signal.signal(signal.SIGUSR1, save_checkpoint)
    for state["epoch"] in range(5):
        seen = []
        for batch in loader:
            seen.append(int(batch))
            if len(seen) == 3 and state["epoch"] in (0, 4):
                os.killpg(0, signal.SIGUSR1)
        assert seen == list(range(40))
    print(loader.stats().refreshes)
"""


def test_a_signal_to_the_group_neither_kills_workers_nor_runs_a_handler_on_old_state(tmp_path):
    assert run_script(tmp_path, SIGNALLED).splitlines() == [
        "saved 0 True",
        "saved 4 True",
        "{'the handling of a signal changed': 1}",
    ]


def test_a_dataset_that_sets_a_timer_gets_the_parents_current_handler(tmp_path):
    source = """
        import signal, time, fastloader

        class Timed:
            __len__ = lambda _: 2
            def __getitem__(self, index):
                try:
                    signal.setitimer(signal.ITIMER_REAL, 0.01)
                    time.sleep(5)
                except TimeoutError as error:
                    return error.args[0]

        def on_alarm(*_):
            raise TimeoutError(epoch)

        signal.signal(signal.SIGALRM, on_alarm)
        loader = fastloader.DataLoader(Timed(), None, num_workers=2, multiprocessing_context="fork")
        for epoch in (0, 0, 1):
            print(*loader)
        print(*(start.way for start in loader.stats().pass_starts))
    """
    assert run_script(tmp_path, source).split() == [*"000011", "new", "spares", "new"]


def limits(index):
    os.umask(umask := os.umask(0))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0], umask


@pytest.mark.parametrize("lifted", ["limit", "umask"])
def test_workers_follow_the_parents_limits(lifted):
    usual, (usual_files, usual_umask) = resource.getrlimit(resource.RLIMIT_NOFILE), limits(0)
    resource.setrlimit(resource.RLIMIT_NOFILE, (usual_files - 1, usual[1]))
    os.umask(usual_umask ^ 1)
    try:
        with fastloader.DataLoader(Calls(limits, 2), None, num_workers=2) as loader:
            list(loader)
            if lifted == "limit":
                resource.setrlimit(resource.RLIMIT_NOFILE, usual)
            else:
                os.umask(usual_umask)
            assert list(loader) == [list(limits(0))] * 2
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, usual)
        os.umask(usual_umask)


def ballast():
    return [
        bytes([1]) * (64 << 20) for _ in range(max(4, psutil.Process().memory_info().rss >> 27))
    ]


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
@pytest.mark.parametrize("reuse_workers", [True, "always"])
def test_memory_that_the_parent_frees_is_given_back(reuse_workers):
    held = ballast()
    with fastloader.DataLoader(
        Calls(own_pid), num_workers=2, reuse_workers=reuse_workers
    ) as loader:
        first = pids_of(loader)
        assert pids_of(loader) == first
        held.clear()
        assert not pids_of(loader) & first
        assert eventually(lambda: not any(map(is_running, first)))
        assert loader.stats().refreshes == {stale_memory.REASON: 1}


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_so_is_memory_that_it_replaces_with_as_much(monkeypatch):
    monkeypatch.setattr(stale_memory, "_REPLACED_BYTES", 64 << 20)
    held = [*ballast(), *ballast()]
    with fastloader.DataLoader(Calls(own_pid), num_workers=2) as loader:
        first = pids_of(loader)
        for place, block in enumerate(held):
            held[place] = bytes([2]) * len(block)
        pids_of(loader)
        assert not pids_of(loader) & first
        assert loader.stats().refreshes == {stale_memory.REASON: 1}


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_and_by_idle_workers(monkeypatch):
    monkeypatch.setattr("fastloader.pool.worker._IDLE_CHECK_S", 0.02)
    held = ballast()
    with fastloader.DataLoader(Calls(own_pid), num_workers=2) as loader:
        first = pids_of(loader)
        time.sleep(0.1)
        assert all(map(is_running, first))
        held.clear()
        assert eventually(lambda: not any(map(is_running, first)))


def test_a_held_file_starts_each_pass_where_the_parent_has_it(tmp_path):
    (tmp_path / "a").write_bytes(bytes(range(256)) * 99)
    with open(tmp_path / "a", "rb") as file:
        dataset = Calls(lambda index: file.read(5000)[0], 4)
        with fastloader.DataLoader(dataset, None, num_workers=2) as loader:
            assert list(loader) == list(loader) == [0, 0, 5000 % 256, 5000 % 256]
            file.read(1)
            assert list(loader)[:2] == [1, 1]
            assert loader.stats().worker_starts == 2


def read_block(file, index):
    file.seek(index * 10_000)
    time.sleep(0.002)  # In which the other worker seeks.
    return file.read(10_000) == bytes([index]) * 10_000


def read_member(archive, index):
    time.sleep(0.001)
    return archive.read(str(index)) == bytes([index]) * 100_000


@pytest.mark.parametrize("reuse_workers", [True, False, "always"])
@pytest.mark.parametrize("mode", ["r+b", "a+b", "zip"])
def test_each_fork_has_its_own_place_in_a_file_that_is_open_for_update(
    tmp_path, mode, reuse_workers
):
    path = tmp_path / "data"
    if mode == "zip":
        with zipfile.ZipFile(path, "w") as archive:
            for index in range(32):
                archive.writestr(str(index), bytes([index]) * 100_000)
    else:
        path.write_bytes(b"".join(bytes([index]) * 10_000 for index in range(32)))
    with zipfile.ZipFile(path, "a") if mode == "zip" else open(path, mode) as file:
        dataset = Calls(functools.partial(read_member if mode == "zip" else read_block, file), 32)
        with fastloader.DataLoader(
            dataset, None, num_workers=2, reuse_workers=reuse_workers
        ) as ours:
            assert [list(ours), list(ours)] == [[True] * 32] * 2


def test_a_zarr_zip_store_that_is_open_for_appending(tmp_path):
    zarr = pytest.importorskip("zarr", "3")
    values = np.random.default_rng(0).random((32, 20_000))
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="w") as store:
        zarr.create_array(store, data=values, chunks=(1, 20_000))
    with zarr.storage.ZipStore(tmp_path / "a.zip", mode="a") as store:
        dataset = Calls(zarr.open_array(store).__getitem__, 32)
        with fastloader.DataLoader(dataset, 4, num_workers=2) as loader:
            np.testing.assert_array_equal(torch.cat(list(loader)), values)


def test_a_set_gives_its_members_in_the_same_order_again():
    def rotate(members):
        members.add(member := members.pop())
        return member

    changed_in_worker(lambda: set(range(7)), rotate, len, SPARES)
    changed_in_parent(lambda: set(range(7)), lambda it: [*it][:1], rotate)


@pytest.mark.parametrize("base", [Sequence, abc.ABCMeta("Base", (), {})])
def test_a_class_that_the_parent_registers_with_an_abstract_one(base):
    changed_in_parent(
        lambda: type("Late", (), {}), lambda kind: issubclass(kind, base), base.register
    )
