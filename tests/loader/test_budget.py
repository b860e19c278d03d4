"""Idle loaders share one budget, so a job that fits under torch's loader fits under ours."""

import sys
import weakref

import numpy as np
import psutil
import pytest
import torch
from loader_kit import Calls, eventually, is_running, own_pid, pids_of, run_script, unwatched

import fastloader
from fastloader import DataLoader, system
from fastloader.pool import idle
from fastloader.system import resources

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def ways_of(loader):
    return [start.way for start in loader.stats().pass_starts]


def test_the_longest_unused_goes_first():
    loaders = [DataLoader(Calls(own_pid), num_workers=3) for _ in range(5)]
    pids = [pids_of(loader) for loader in [*loaders[:4], loaders[0], loaders[4]]]
    assert eventually(lambda: not any(map(is_running, pids[1])))
    assert [all(map(is_running, each)) for each in pids] == [True, False, True, True, True, True]
    assert not pids_of(loaders[1]) & pids[1]
    assert loaders[1].stats().pass_starts[-1] == ("new", idle.TOO_MANY)


def test_workers_that_would_be_kept_in_vain_exit_until_a_loader_comes_back():
    loaders = [DataLoader(Calls(own_pid), num_workers=4) for _ in range(6)]
    pids = [*map(pids_of, loaders)]
    assert not any(map(is_running, pids[4] | pids[5]))
    assert eventually(lambda: not any(map(is_running, pids[0] | pids[1])))
    with DataLoader(Calls(own_pid), num_workers=1, persistent_workers=True) as persistent:
        assert pids_of(persistent) == pids_of(persistent)
    assert pids_of(loaders[5]) == pids_of(loaders[5])
    assert loaders[5].stats().pass_starts[1] == ("new", idle.IN_VAIN)


def test_the_three_latest_stay_however_many_workers_they_have():
    loaders = [DataLoader(range(6), num_workers=6) for _ in range(3)]
    for loader in loaders * 2:
        list(loader)
    assert [*map(ways_of, loaders)] == [["new", "kept"]] * 3


@pytest.mark.slow
def test_a_thousand_live_loaders_run_with_few_descriptors(tmp_path):
    script = """
        import numpy, psutil, resource, fastloader
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        arrays = fastloader.ArrayDataset(numpy.arange(4))
        loaders = [
            fastloader.DataLoader(range(4) if number % 25 == 0 else arrays, 4, num_workers=2)
            for number in range(1000)
        ]
        assert all(len(list(loader)) == 1 for loader in loaders)
        print(psutil.Process().num_fds(), psutil.Process().num_threads())
    """
    descriptors, threads = map(int, run_script(tmp_path, script).split())
    assert descriptors < 64 and threads < 48


def block(index):
    return torch.full((1 << 20,), index, dtype=torch.uint8)


def test_loaders_that_take_turns_share_their_slots():
    with (
        DataLoader(Calls(block, 16), num_workers=1) as first,
        DataLoader(Calls(block, 16), num_workers=1) as second,
    ):
        for loader in (first, second) * 2:
            assert [int(batch[0, -1]) for batch in loader] == [*range(16)]
        assert first.stats().ring_bytes == second.stats().ring_bytes <= 6 << 20
        held = next(iter(first))
        first.close()
        assert [int(batch[0, -1]) for batch in second] == [*range(16)] and not held.any()


class Rows:
    def __init__(self):
        self.rows = [[row] for row in range(4000)]

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.rows[index][0]


def test_loaders_over_one_dataset_share_its_snapshot_and_each_sees_a_change():
    dataset = Rows()
    loaders = [DataLoader(dataset, 4, num_workers=1) for _ in range(3)]
    list(loaders[0])
    alone_bytes = loaders[0].stats().held_bytes["snapshot"]
    for first in (0, 0, 7, 7):
        dataset.rows[0][0] = first
        assert [next(iter(loader)).tolist() for loader in loaders] == [[first, 1, 2, 3]] * 3
        assert sum(it.stats().held_bytes["snapshot"] for it in loaders) < 1.5 * alone_bytes
    assert [ways_of(loader)[-4:] for loader in loaders[1:]] == [["new", "kept"] * 2] * 2


def churn(index):
    np.concatenate([np.ones(1 << 20, "u1") for _ in range(16)])
    return own_pid(index)


@pytest.mark.parametrize("persistent", [False, True])
def test_idle_workers_give_their_heaps_back_while_another_loader_runs(persistent):
    with DataLoader(Calls(churn, 2), num_workers=1, persistent_workers=persistent) as first:
        (pid,) = pids_of(first) | pids_of(first) | pids_of(first)
        before = system.private_bytes(pid)
        list(DataLoader(range(2), num_workers=1))
        assert eventually(lambda: system.private_bytes(pid) < before - (16 << 20))
        assert pids_of(first) == {pid}  # They now expect the other loader, and do not wait for it.
        assert eventually(lambda: system.private_bytes(pid) < before - (16 << 20))


PAGES = np.zeros(1, "u1")


def copy_the_parents_pages(index):
    unwatched(lambda: globals()["PAGES"].fill(1))
    return own_pid(index)


def rest(loader):
    """Runs another loader until this one's workers have been heard."""
    with DataLoader(range(2), num_workers=1) as other:
        assert eventually(lambda: list(other) and not idle.resting)


def test_one_that_has_copied_much_of_the_parent_gives_way_to_a_spare(monkeypatch):
    size_bytes = (32 << 20) + psutil.Process().memory_info().rss // 16
    monkeypatch.setitem(globals(), "PAGES", np.ones(size_bytes, "u1"))
    with DataLoader(Calls(copy_the_parents_pages, 2), num_workers=1) as loader:
        (pid,) = pids_of(loader)
        assert pids_of(loader) == {pid}
        rest(loader)
        assert eventually(lambda: not is_running(pid)) and pids_of(loader) != {pid}
        assert loader.stats().pass_starts[-1].way == "spares"
        assert "copied much" in loader.stats().pass_starts[-1].why


def test_a_shared_snapshot_keeps_nothing_alive_and_undoes_a_pass():
    class Counting(Rows):
        def __getitem__(self, index):
            self.rows[0][0] += 1
            return self.rows[0][0]

    dataset = Counting()
    dataset.part = Rows()
    part = weakref.ref(dataset.part)
    loaders = [DataLoader(dataset, 4, num_workers=1) for _ in range(2)]
    assert [batch.tolist() for loader in loaders * 2 for batch in loader] == [[1, 2, 3, 4]] * 4
    assert [*map(ways_of, loaders)] == [["new", "kept"]] * 2
    del dataset.part
    assert part() is None


def test_stats_say_what_is_held_and_too_much_of_it_goes(monkeypatch):
    with DataLoader(Calls(block, 2), num_workers=2) as loader:
        list(loader)
        rest(loader)
        held = loader.stats().held_bytes
        assert {*held} == {"ring", "workers", "snapshot"} and held["workers"] > 2 << 20
        assert "workers" in str(loader.stats()).partition("also holds")[2].splitlines()[0]
        monkeypatch.setattr(resources, "memory_share_bytes", lambda: 4 * held["workers"])
        rest(loader)
        assert loader.stats().held_bytes == {}
        list(loader)
        assert loader.stats().pass_starts[-1] == ("new", idle.TOO_LARGE)


def test_when_memory_is_short_everything_goes(monkeypatch):
    with DataLoader(Calls(own_pid), num_workers=1) as first:
        (pid,) = pids_of(first)
        monkeypatch.setattr(resources, "is_memory_short", lambda: True)
        with DataLoader(fastloader.ArrayDataset(np.arange(2)), num_workers=1) as second:
            assert len([*second, *second]) == 4
            assert second.stats().pass_starts[-1] == ("new", idle.MEMORY_IS_SHORT)
        assert eventually(lambda: not is_running(pid))


def test_idle_workers_see_that_by_themselves(monkeypatch, tmp_path):
    monkeypatch.setattr("fastloader.pool.worker._IDLE_CHECK_S", 0.02)
    monkeypatch.setattr(resources, "is_memory_short", (tmp_path / "short").exists)
    with DataLoader(Calls(own_pid), num_workers=1) as loader:
        (pid,) = pids_of(loader)
        assert not eventually(lambda: not is_running(pid), 0.1)
        (tmp_path / "short").touch()
        assert eventually(lambda: not is_running(pid))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("job", "scale"), [("annotations", 0.25), ("many_dicts", 0.25), ("rewritten_weights", 0.25)]
)
def test_a_job_with_several_loaders_peaks_near_torchs(tmp_path, job, scale):
    script = f"""
        import sys
        sys.path[:] = {sys.path!r}
        import costly_jobs, torch
        from fastloader import DataLoader
        for kind in (torch.utils.data.DataLoader, DataLoader):
            print(costly_jobs.peak_bytes(costly_jobs.{job}, kind, {scale}))
    """
    torchs, ours = map(int, run_script(tmp_path, script, fresh=True).split())
    assert ours <= 1.25 * torchs


def test_ranks_that_no_launcher_tells_of_share_the_memory(tmp_path):
    script = f"""
        import torch, torch.distributed as ranks
        from fastloader.system import resources

        def main(rank):
            ranks.init_process_group("gloo", "file://{tmp_path}/meeting", rank=rank, world_size=2)
            if rank == 0:
                sharers = resources.memory_limit_bytes() // resources.memory_share_bytes()
                open("sharers", "w").write(str(sharers))  # Gloo may print.
            ranks.barrier()

        torch.multiprocessing.start_processes(main, nprocs=2, start_method="fork")
    """
    run_script(tmp_path, script)
    assert int((tmp_path / "sharers").read_text()) == min(2, torch.cuda.device_count() or 2)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "process", "thread"])
def test_a_daemon_thread_that_is_iterating_ends_in_silence(tmp_path, mode):
    script = f"""
        import atexit, numpy, sys, threading, time
        atexit.register(time.sleep, 0.3)
        import fastloader
        sys.stderr = sys.stdout
        dataset, has_begun = fastloader.ArrayDataset(numpy.arange(999)), threading.Event()
        def prefetch():
            while True:
                for _ in fastloader.DataLoader(dataset, num_workers=1, worker_mode={mode!r}):
                    has_begun.set()
        threading.Thread(target=prefetch, daemon=True).start()
        has_begun.wait()
    """
    assert run_script(tmp_path, script, fresh=True) == ""


NOTEBOOK = """
    from jupyter_client.manager import start_new_kernel

    manager, client = start_new_kernel()
    cells = [
        "import fastloader\\n"
        "class Loud:\\n"
        "    def __len__(self): return 1\\n"
        "    def __getitem__(self, index): return print('loading', flush=True) or index\\n"
        "loader = fastloader.DataLoader(Loud(), num_workers=1, multiprocessing_context='fork')",
        *["list(loader); __import__('time').sleep(0.3)"] * 3,
    ]
    try:
        for cell in cells:
            texts = []
            client.execute_interactive(
                cell, timeout=60, output_hook=lambda it: texts.append(it["content"].get("text", ""))
            )
            print("".join(texts).strip())
    finally:
        manager.shutdown_kernel(now=True)
"""


@pytest.mark.slow
@pytest.mark.needs("ipykernel")
def test_in_a_notebook_workers_print_under_the_cell_that_runs(tmp_path):
    printed = run_script(tmp_path, NOTEBOOK, fresh=True)
    assert printed.splitlines() == ["", *["loading"] * 3]
