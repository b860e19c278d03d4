"""Process-wide settings that a new worker takes from its parent."""

import logging
import os
import sys
import warnings
from typing import Any

import numpy as np
import torch

from fastloader import torch_internals

Settings = dict[str, Any]


def _environment() -> dict[Any, Any]:
    # The undecoded table: copying os.environ itself takes a hundred times as long.
    return dict(getattr(os.environ, "_data", os.environ))


def _directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def _stream(descriptor: int) -> tuple[int, int] | None:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return None
    return status.st_dev, status.st_ino


def _affinity() -> set[int] | None:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else None


def inherited_by_spawn() -> Settings:
    return {
        "the environment": _environment(),
        "the working directory": _directory(),
        "sys.path": list(sys.path),
        "sys.argv": list(getattr(sys, "argv", ())),
        "the standard streams": (_stream(1), _stream(2)),
        "the niceness": os.getpriority(os.PRIO_PROCESS, 0),
        "the CPU affinity": _affinity(),
    }


def inherited_by_fork() -> Settings:
    return {
        **inherited_by_spawn(),
        "sys.stdout or sys.stderr": (sys.stdout, sys.stderr),
        "the grad mode": (torch.is_grad_enabled(), torch.is_inference_mode_enabled()),
        "autocast": (torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")),
        "torch's default dtype": torch.get_default_dtype(),
        "torch's default device or modes": torch_internals.active_modes(),
        "the deterministic mode": torch.are_deterministic_algorithms_enabled(),
        "NumPy's error state": np.geterr(),
        "the logging set-up": (
            (logging.root.level, logging.root.manager.disable),
            [*map(id, logging.root.handlers)],
        ),
        "the warnings that are errors": [rule for rule in warnings.filters if rule[0] == "error"],
    }


def of_pillow() -> Settings:
    """Pillow is configured by assigning to constants of its modules, and by registering plugins."""
    loaded = list(sys.modules) if "PIL" in sys.modules else []
    constants = {
        (module, name): value
        for module in loaded
        if module.startswith("PIL.")
        for name, value in list(getattr(sys.modules.get(module), "__dict__", {}).items())
        if isinstance(value, int | float | str | None) and name.isupper()
    }
    image = sys.modules.get("PIL.Image")
    plugins = [dict(getattr(image, table, {})) for table in ("OPEN", "DECODERS")]
    return {"Pillow's settings": (constants, plugins)}


def first_difference(before: Settings, after: Settings) -> str | None:
    return next((name for name in before if before[name] != after[name]), None)


def restore(saved: Settings) -> str | None:
    """In a worker: put back what `worker_init_fn`s commonly set. Returns what else has changed."""
    now = inherited_by_fork()
    if now == saved:
        return None
    for key in now["the environment"].keys() - saved["the environment"].keys():
        del os.environ[os.fsdecode(key)]
    for key, value in saved["the environment"].items():
        os.environ[os.fsdecode(key)] = os.fsdecode(value)
    if now["the CPU affinity"] != saved["the CPU affinity"]:
        os.sched_setaffinity(0, saved["the CPU affinity"])
    return first_difference(saved, inherited_by_fork())
