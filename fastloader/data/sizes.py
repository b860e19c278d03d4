"""Sizes as people write them: 1048576, "4GiB", "4 gb" or "25%"."""

from __future__ import annotations

import math
import numbers
import os
import re
from collections.abc import Callable
from pathlib import Path

_SIZE = re.compile(r"((?:\d[\d_]*\.?\d*|\.\d+)(?:e\+?\d{1,2})?)\s*(%|b|bytes?|([kmgtp])(i?)b?)?")
# Set by torchrun, Open MPI, MPICH and Slurm.
_LOCAL_RANK_COUNTS = (
    "LOCAL_WORLD_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "SLURM_NTASKS_PER_NODE",
    "SLURM_STEP_TASKS_PER_NODE",
)


def _cgroup_limits(root: Path, membership: Path) -> list[int]:
    """The memory limits of this process's control group and of those above it, v1 and v2."""
    try:
        lines = membership.read_text().splitlines()
    except OSError:
        return []
    limits = []
    for _, controllers, group in (line.split(":", 2) for line in lines if line.count(":") >= 2):
        if controllers and "memory" not in controllers.split(","):
            continue
        file_name = "memory.limit_in_bytes" if controllers else "memory.max"
        inner = Path(group.lstrip("/"))
        for folder in (inner, *inner.parents):
            try:
                limits.append(int((root / controllers / folder / file_name).read_text()))
            except (OSError, ValueError):  # Not visible from this container, or "max".
                continue
    return limits


def memory_limit_bytes(
    root: Path = Path("/sys/fs/cgroup"), membership: Path = Path("/proc/self/cgroup")
) -> int:
    physical = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([physical, *_cgroup_limits(root, membership)])


def local_ranks() -> int:
    for name in _LOCAL_RANK_COUNTS:
        if count := re.match(r"[1-9]\d*", os.environ.get(name, "")):
            return int(count[0])
    # Lightning's own launcher sets only these.
    world, nodes = os.environ.get("WORLD_SIZE", ""), os.environ.get("NODE_RANK")
    if world.isdigit() and nodes is not None:
        import torch

        return max(1, min(int(world), torch.cuda.device_count() or int(world)))
    return 1


def memory_share_bytes() -> int:
    """This rank's share of the memory that the container allows."""
    return memory_limit_bytes() // local_ranks()


def parse_size(size: object, argument: str, whole_bytes: Callable[[], int]) -> int:
    """Bytes. A percentage is of `whole_bytes()`. "GB" is 10**9 bytes; "GiB" and "G" are 2**30."""
    forms = 'a number of bytes, or a string such as "4GiB", "500 MB" or "25%"'
    if isinstance(size, bool) or not isinstance(size, str | numbers.Real):
        raise TypeError(f"{argument} must be {forms}, but got {size!r}.")
    if not isinstance(size, str):
        amount = float(size)
    elif match := _SIZE.fullmatch(size.strip().lower()):
        number, unit, prefix, is_binary = match.groups()
        amount = float(number.replace("_", ""))
        if unit == "%":
            if amount > 100:
                raise ValueError(f"{argument} cannot be over 100%, but got {size!r}.")
            amount *= whole_bytes() / 100
        elif prefix:
            amount *= (1024 if is_binary or unit == prefix else 1000) ** ("kmgtp".index(prefix) + 1)
    else:
        amount = math.nan
    if not (amount == 0 or 1 <= amount < 2**62):
        raise ValueError(f"{argument} must be {forms}, but got {size!r}.")
    return round(amount)


def format_size(size_bytes: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size_bytes < 1024:
            return f"{size_bytes:.4g} {unit}"
        size_bytes /= 1024
    return f"{size_bytes:.4g} TiB"
