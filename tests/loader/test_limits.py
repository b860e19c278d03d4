"""Tight containers, and use that goes on for long."""

import gc
import os
import pathlib
import pickle
import shutil
import subprocess
import sys
import textwrap
import threading

import psutil
import pytest
import torch
from loader_kit import Calls, StockLoader, eventually, own_pid, run_script

import fastloader
from fastloader import PackedList, system
from fastloader.system import resources

SCALE = int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))
PRELUDE = """
import os, resource, torch, fastloader
torch.multiprocessing.set_start_method("fork")
class Filled:
    def __init__(self, length, size):
        self.length, self.size = length, size
    def __len__(self):
        return self.length
    def __getitem__(self, index):
        return torch.full((self.size,), index, dtype=torch.int32)
"""


def script(body):
    return PRELUDE + textwrap.dedent(body)


@pytest.mark.slow
def test_thousands_of_kept_batches_with_64_descriptors_in_a_read_only_folder(tmp_path):
    body = """
        os.chdir("/proc")
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        loader = fastloader.DataLoader(Filled(9000, 9000), num_workers=2)
        for _ in range(2):
            kept = list(loader)
            print(all(batch[0, -1] == index for index, batch in enumerate(kept)))
        print(fastloader._core.held_leases() < 9000)
    """
    assert run_script(tmp_path, script(body)).split() == ["True"] * 3


@pytest.mark.slow
def test_running_out_of_descriptors_raises_and_passes(tmp_path):
    body = """
        loader = fastloader.DataLoader(Filled(8, 9000), num_workers=2)
        list(loader)
        loader.close()
        soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        outcomes = set()
        for limit in [*range(4, 30), soft]:
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            try:
                outcomes.add(len(list(loader)))
            except (OSError, RuntimeError) as error:
                outcomes.add("open files" in str(error) or str(error))
            resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))
            loader.close()
        print(sorted(map(str, outcomes)))
    """
    assert run_script(tmp_path, script(body)) == "['8', 'True']\n"


def test_a_failed_allocation_raises_with_the_cause(tmp_path):
    body = """
        resource.setrlimit(resource.RLIMIT_FSIZE, (32 << 20, 32 << 20))
        try:
            list(fastloader.DataLoader(Filled(4, 10 << 20), num_workers=1))
        except OSError as error:
            print(str(error).splitlines()[-1])
    """
    assert "cannot allocate 41943040 bytes of shared memory" in run_script(tmp_path, script(body))


@pytest.mark.slow
def test_a_small_dev_shm_is_no_limit(tmp_path):
    mount = [
        "unshare",
        "-rm",
        "sh",
        "-c",
        'mount -t tmpfs -o size=1m none /dev/shm && exec "$@"',
        "-",
    ]
    if (
        not shutil.which("unshare")
        or subprocess.run([*mount, "true"], capture_output=True).returncode
    ):
        pytest.skip("cannot make a mount namespace")
    body = "print(len(list(fastloader.DataLoader(Filled(10, 2 << 20), num_workers=2))))"
    done = subprocess.run(
        [*mount, sys.executable, "-c", script(body)], capture_output=True, text=True
    )
    assert done.stdout == "10\n", done.stderr


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/job/step",
            "sys/fs/cgroup/job/step/cpu.max": "max 100000",
            "sys/fs/cgroup/job/cpu.max": "50000 100000",
            "sys/fs/cgroup/job/memory.max": "1000000",
            "sys/fs/cgroup/job/memory.stat": "anon 300000\nfile 600000\nshmem 100000",
        },
        {
            "proc/self/cgroup": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "50000",
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us": "100000",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "1000000",
            "sys/fs/cgroup/memory/memory.stat": "total_rss 400000",
        },
    ],
)
def test_cgroup_limits_are_read(tmp_path, files):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert resources.rank_cpus(tmp_path) == 0.5
    assert resources.memory_limit_bytes(tmp_path) == 1_000_000
    assert resources.free_memory_bytes(tmp_path) == 600_000


def footprint(pids=()):
    gc.collect()
    assert eventually(lambda: all(t.name != "fastloader-reaper" for t in threading.enumerate()))
    processes = [psutil.Process(pid) for pid in (os.getpid(), *pids)]
    counts = [(process.num_fds(), process.num_threads()) for process in processes]
    return counts, sum(process.memory_info().rss for process in processes)


def pid_and_block(index):
    return own_pid(index), torch.zeros(10_000)


@pytest.mark.slow
@pytest.mark.parametrize(
    "options", [{}, {"multiprocessing_context": "forkserver"}, {"worker_mode": "thread"}]
)
def test_nothing_creeps_over_many_passes(options):
    with fastloader.DataLoader(Calls(pid_and_block, 4), num_workers=2, **options) as loader:

        def run(passes):
            for _ in range(passes):
                next(iter(loader))
                pids = {int(pid) for pid, _ in loader}
            return footprint(sorted(pids))

        (counts, memory), (later_counts, later_memory) = run(50), run(150 * SCALE)
        assert loader.stats().worker_starts == 1
    assert later_counts == counts and later_memory < memory + (8 << 20)


@pytest.mark.slow
def test_nothing_creeps_over_many_loaders():
    def run(loaders):
        for _ in range(loaders):
            next(iter(fastloader.DataLoader(Calls(pid_and_block), num_workers=2)))
        return footprint(), len(psutil.Process().children())

    ((counts, memory), children), ((later_counts, later_memory), later_children) = (
        run(5),
        run(25 * SCALE),
    )
    assert (later_counts, later_children) == (counts, children) and later_memory < memory + (
        8 << 20
    )


def test_idle_workers_use_no_cpu():
    with fastloader.DataLoader(Calls(pid_and_block), num_workers=1) as loader:
        worker = psutil.Process(int(next(iter(loader))[0]))
        assert eventually(lambda: worker.status() == psutil.STATUS_SLEEPING)
        before = worker.num_ctx_switches().voluntary
        threading.Event().wait(0.5)
        assert worker.num_ctx_switches().voluntary <= before + 1 or not fastloader._core.CAN_DISCARD


@pytest.mark.slow
def test_a_collection_in_a_worker_copies_no_pages_of_the_parents():
    rows = [[index] for index in range(1_000_000)]

    def sample(index):
        before = system.private_bytes(os.getpid())
        gc.collect()
        return system.private_bytes(os.getpid()) - before, len(rows)

    copied, _ = next(iter(fastloader.DataLoader(Calls(sample, 1), None, num_workers=1)))
    assert copied < 4 << 20


ITEMS = ["", "a/é\udcff", b"\x80", 3, None, ("path", 1), pathlib.Path("x"), {"k": [1.5]}]


@pytest.mark.parametrize("repeats", [0, 1, 20_000])
def test_a_packed_list_reads_as_the_list(repeats):
    items = ITEMS * repeats
    packed = PackedList(iter(items))
    assert len(packed) == len(items) and packed == items and packed[-3::-2] == items[-3::-2]
    assert pickle.loads(pickle.dumps(packed))[:20] == items[:20]
    for index in (len(items), -len(items) - 1):
        with pytest.raises(IndexError):
            packed[index]
    with pytest.raises(TypeError):
        packed[0] = 1


def test_a_packed_list_names_what_it_cannot_hold():
    with pytest.raises(TypeError, match="lock"):
        PackedList([threading.Lock()])


@pytest.mark.slow
def test_a_packed_list_works_under_torchs_loader():
    paths = PackedList(f"{index:0100}" for index in range(20_000))
    options = {"batch_size": 5000, "num_workers": 1, "multiprocessing_context": "forkserver"}
    assert [path for batch in StockLoader(paths, **options) for path in batch] == list(paths)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_workers_share_a_packed_list(method):
    paths = PackedList(f"{index:0400}" for index in range(100_000))

    def read_all(index):
        before = system.private_bytes(own_pid(0))
        return sum(map(len, paths)), system.private_bytes(own_pid(0)) - before

    assert len(list(paths)) == 100_000  # Pages that only one process has touched count as its own.
    with fastloader.DataLoader(
        Calls(read_all, 2), None, num_workers=2, multiprocessing_context=method
    ) as loader:
        for length, copied in [*loader, *loader]:
            assert length == 40_000_000 and copied < 4_000_000
        assert loader.stats().worker_starts == 1


@pytest.mark.parametrize(
    ("variables", "own", "launchers", "expected"),
    [
        ("SLURM_NTASKS_PER_NODE=8 SLURM_CPUS_PER_TASK=8", 8, 64, 8),
        ("SLURM_NTASKS_PER_NODE=8 SLURM_CPUS_PER_TASK=8", 64, 64, 8),
        ("SLURM_STEP_TASKS_PER_NODE=8(x2) SLURM_CPUS_ON_NODE=64", 8, 128, 8),
        ("SLURM_NTASKS_PER_NODE=8 SLURM_CPUS_ON_NODE=16", 16, 128, 2),
        ("SLURM_NTASKS_PER_NODE=1 SLURM_CPUS_PER_TASK=32 LOCAL_WORLD_SIZE=4", 32, 32, 8),
        ("OMPI_COMM_WORLD_LOCAL_SIZE=4", 8, 32, 8),
        ("LOCAL_WORLD_SIZE=4", 16, 32, 8),
        ("", 4, 32, 4),
    ],
)
def test_a_rank_counts_its_share_of_the_cpus(monkeypatch, variables, own, launchers, expected):
    for variable in variables.split():
        monkeypatch.setenv(*variable.split("="))
    affinity = lambda pid: set(range(launchers if pid else own))  # noqa: E731
    monkeypatch.setattr(os, "sched_getaffinity", affinity, raising=False)
    monkeypatch.setattr(resources, "_cpu_quota", lambda root: float("inf"))
    assert resources.cpus_per_rank() == expected


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "process", "thread"])
def test_workers_end_when_a_loader_is_collected_together_with_its_iterator(mode, tmp_path):
    script = f"""
        import gc, multiprocessing, numpy, psutil, signal, time, fastloader
        signal.alarm(60)
        multiprocessing.set_start_method("fork")
        dataset = fastloader.ArrayDataset(numpy.arange(100))
        process = psutil.Process()
        def count():
            return process.num_threads() + len(process.children(recursive=True))
        before = count()
        cycle = [fastloader.DataLoader(dataset, 2, num_workers=2, worker_mode={mode!r})]
        cycle += [iter(cycle[0]), cycle]
        next(cycle[1])
        del cycle
        gc.collect()
        while count() > before:
            time.sleep(0.01)
    """
    run_script(tmp_path, script)


@pytest.mark.posix
def test_a_descriptor_beyond_the_limit_does_not_crash_workers(capfd):
    """A shell may leave one open, and then lower `ulimit -n`."""
    import resource

    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    beyond = os.dup2(1, min(limits[0], 1024) - 1)
    resource.setrlimit(resource.RLIMIT_NOFILE, (beyond, limits[1]))
    try:
        with fastloader.DataLoader(range(2), None, num_workers=1) as loader:
            assert [*loader, *loader] == [0, 1, 0, 1]
            assert "unexpectedly" not in str(loader.stats().refreshes)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        os.close(beyond)
    assert "Traceback" not in capfd.readouterr().err
