"""Process-wide settings that a new worker takes from its parent."""

import logging
import os
import signal
import sys
import warnings
from typing import Any

import numpy as np
import torch

from fastloader import system
from fastloader.compat import cpython, torch_internals

Settings = dict[str, Any]

_INHERITED_SIGNALS = sorted(map(int, signal.valid_signals() - system.WORKERS_OWN_SIGNALS))


def _directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def handled_signals() -> set[int]:
    """Those with a handler that is written in Python."""
    return {number for number in _INHERITED_SIGNALS if callable(cpython.handler_of(number))}


def _signal_actions() -> list[Any]:
    """Which handler does not matter: a worker runs none that its snapshot does not cover."""
    return [callable(action) or action for action in map(cpython.handler_of, _INHERITED_SIGNALS)]


def inherited_by_spawn() -> Settings:
    return {
        "the environment": cpython.environment(),
        "the working directory": _directory(),
        "sys.path": list(sys.path),
        "sys.argv": list(getattr(sys, "argv", ())),
        "the CPU affinity": system.affinity(),
        **system.inherited_settings(),
    }


def inherited_by_fork() -> Settings:
    return {
        **inherited_by_spawn(),
        "sys.stdout or sys.stderr": (sys.stdout, sys.stderr),
        "the handling of a signal": _signal_actions(),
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
        system.set_affinity(saved["the CPU affinity"])
    return first_difference(saved, inherited_by_fork())
