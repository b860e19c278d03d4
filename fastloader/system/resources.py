"""Finds out which CPUs and how much memory this process may count on."""

import functools
import itertools
import math
import os
import re
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from fastloader import system
from fastloader.system.words import number_after, words_in

_SHORT_BELOW_SHARE = 1 / 16


def _cgroup_folders(root: Path, controller: str) -> Iterator[Path]:
    """Gives this process's group and its ancestors, which all limit it, in both cgroup versions."""
    for line in words_in(root / "proc/self/cgroup"):
        _, controllers, group = [*line.split(":", 2), "", ""][:3]
        if controllers == "" or controller in controllers.split(","):
            mount = root / "sys/fs/cgroup" / controllers
            relative = Path(group.lstrip("/"))
            yield from (mount / folder for folder in (relative, *relative.parents))


def _cpu_quota(root: Path) -> float:
    cpus = math.inf
    for folder in _cgroup_folders(root, "cpu"):
        quota = words_in(folder / "cpu.max")
        quota = quota or words_in(folder / "cpu.cfs_quota_us") + words_in(
            folder / "cpu.cfs_period_us"
        )
        if len(quota) == 2 and quota[0].isdigit():
            cpus = min(cpus, int(quota[0]) / int(quota[1]))
    return cpus


def _memory_groups(root: Path) -> Iterator[tuple[Path, int]]:
    for folder in _cgroup_folders(root, "memory"):
        limit = words_in(folder / "memory.max") or words_in(folder / "memory.limit_in_bytes")
        if limit and limit[0].isdigit():
            yield folder, int(limit[0])


def memory_limit_bytes(root: Path = Path("/")) -> int:
    return min([system.physical_bytes(), *(limit for _, limit in _memory_groups(root))])


def free_memory_bytes(root: Path = Path("/")) -> int:
    """Tells what could still be allocated. Cached files do not count as used."""
    available = system.available_bytes()
    free = memory_limit_bytes(root) // 2 if available is None else available
    for folder, limit in _memory_groups(root):
        used = number_after(folder / "memory.stat", "anon", "total_rss") or 0
        used += number_after(folder / "memory.stat", "shmem", "total_shmem") or 0
        free = min(free, limit - used)
    return max(free, 0)


_usual_limit_bytes = functools.cache(memory_limit_bytes)


def memory_share_bytes() -> int:
    """Gives this rank's share of the limit."""
    return _usual_limit_bytes() // local_ranks()


def is_memory_short() -> bool:
    """The answer may be a second old, since finding it takes most of a millisecond."""
    return _is_memory_short(int(time.monotonic()))


@functools.lru_cache(1)
def _is_memory_short(second: int) -> bool:
    return free_memory_bytes() < _usual_limit_bytes() * _SHORT_BELOW_SHARE


def anonymous_bytes(pid: int) -> int | None:
    """Gives a process's resident memory that is no file's, which is what a fork shares with it."""
    pages = words_in(f"/proc/{pid}/statm")
    return (int(pages[1]) - int(pages[2])) * os.sysconf("SC_PAGE_SIZE") if pages else None


def shared_anonymous_bytes(pid: int) -> int | None:
    """Gives the most that a process still shares with a fork. It takes about 5 ms for each GiB."""
    words = words_in(f"/proc/{pid}/smaps_rollup")
    kib = {name: int(size) for name, size in itertools.pairwise(words) if size.isdigit()}
    if "Anonymous:" not in kib:
        return None
    # Both figures also count shared-memory files, such as the ring.
    private_kib = kib["Private_Dirty:"] - kib.get("Pss_Shmem:", 0)
    return 1024 * min(kib["Shared_Dirty:"], kib["Anonymous:"] - private_kib)


def page_faults(pid: int) -> int:
    """Counts a process's page faults that read no disk."""
    words = " ".join(words_in(f"/proc/{pid}/stat")).rpartition(")")[2].split()
    return int(words[7]) if words else 0


def _address_bounds(is_wanted: Callable[[bytes, bytes], bool]) -> list[int] | None:
    """Lists the bounds of mappings in order. They are chosen by their access and their path."""
    try:
        with open("/proc/self/maps", "rb") as file:
            rows = [line.rstrip().split(None, 5) for line in file]
    except OSError:
        return None
    return [
        int(bound, 16)
        for bounds, access, _, _, inode, *path in rows
        if is_wanted(access, b"".join(path) if inode != b"0" else b"")
        for bound in bounds.split(b"-")
    ]


def shared_address_bounds() -> list[int] | None:
    """Lists the bounds of each mapping that is shared, or a file's and read-only."""
    return _address_bounds(
        lambda access, path: access.endswith(b"s") or (b"w" not in access and bool(path))
    )


def file_address_bounds() -> list[int] | None:
    """Lists the bounds of each mapping of a file that has a name and is not shm_open's."""
    return _address_bounds(
        lambda _, path: (
            path.startswith(b"/")
            and not path.endswith(b" (deleted)")
            and os.path.dirname(path) != b"/dev/shm"
        )
    )


def local_ranks() -> int:
    """Counts the training processes on this machine, as their launcher tells."""
    for name in ("LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"):
        if os.environ.get(name, "").isdigit():
            return max(1, int(os.environ[name]))
    if _slurm_tasks() > 1:
        return _slurm_tasks()
    # Lightning's own launcher tells only the world's size, and mp.spawn nothing.
    world = os.environ.get("WORLD_SIZE", "") if "LOCAL_RANK" in os.environ else ""
    torch = sys.modules.get("torch")
    if torch and torch.distributed.is_available() and torch.distributed.is_initialized():
        world = str(torch.distributed.get_world_size())
    if not (torch and world.isdigit()):
        return 1
    return max(1, min(int(world), torch.cuda.device_count() or int(world)))


def _cpus_of_all_ranks() -> int:
    """A launcher may bind each rank to CPUs of its own, which are then its share already."""
    for name, tasks in (("SLURM_CPUS_PER_TASK", _slurm_tasks()), ("SLURM_CPUS_ON_NODE", 1)):
        # Under torchrun one task holds all the ranks, and its CPUs are what they share.
        if os.environ.get(name, "").isdigit() and "LOCAL_WORLD_SIZE" not in os.environ:
            return int(os.environ[name]) * tasks
    is_launched = "LOCAL_WORLD_SIZE" in os.environ or "OMPI_COMM_WORLD_LOCAL_SIZE" in os.environ
    return len(
        system.affinity() | system.affinity(os.getppid()) if is_launched else system.affinity()
    )


def _slurm_tasks() -> int:
    """Counts this node's tasks. Of several nodes' counts, as in "8(x2),4", the first will do."""
    counts = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_NTASKS_PER_NODE")
    first = re.match(r"\d+", counts or "")
    return max(1, int(first[0])) if first else 1


def rank_cpus(root: Path = Path("/")) -> float:
    """Gives this rank's share of the CPUs."""
    shared = min(_cpus_of_all_ranks(), _cpu_quota(root))
    return min(len(system.affinity()), shared / local_ranks())


def cpus_per_rank() -> int:
    return max(1, math.ceil(rank_cpus()))


@functools.cache
def usual_cpus() -> int:
    """Remembers the first answer of `cpus_per_rank`, for a hint on a path where time counts."""
    return cpus_per_rank()
