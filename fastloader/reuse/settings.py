"""Process-wide settings that a new worker takes from its parent."""

import abc
import functools
import gc
import locale
import logging
import os
import signal
import sys
import time
import warnings
from typing import Any

import numpy as np
import torch

from fastloader import system
from fastloader.compat import cpython, torch_internals
from fastloader.reuse import origin
from fastloader.reuse.libraries import STANDARD, TRUSTED
from fastloader.transport.pack import registered_reducers

Settings = dict[str, Any]

_INHERITED_SIGNALS = sorted(map(int, signal.valid_signals() - system.WORKERS_OWN_SIGNALS))
_ACCESSORS = {
    f"{module}.{getter}()": (module, setter, getter)
    for library in (*STANDARD.values(), *TRUSTED.values())
    for module, setter, getter in library.accessors()
}


def _directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:
        return None


def handled_signals() -> set[int]:
    """Those with a handler that is written in Python."""
    return {number for number in _INHERITED_SIGNALS if callable(cpython.handler_of(number))}


def _signal_actions() -> list[Any]:
    """A handler's code, since libraries register the same one again and again."""
    actions = map(cpython.handler_of, _INHERITED_SIGNALS)
    return [getattr(action, "__code__", callable(action) or action) for action in actions]


def _is_the_users(definition: object) -> bool:
    module_name = getattr(definition, "__module__", None)
    return isinstance(module_name, str) and origin.of_module(module_name) is origin.CodeOwner.USER


@functools.lru_cache(1)
def _has_user_registered(token: object) -> bool:
    return any(any(map(_is_the_users, pair)) for pair in cpython.virtual_subclasses())


class _Registrations:
    """Imports register classes all the time, so a change counts only if one is the user's."""

    def __init__(self) -> None:
        self.token = abc.get_cache_token()

    def __eq__(self, other: Any) -> bool:
        return self.token == other.token or not _has_user_registered(abc.get_cache_token())


def of_libraries() -> Settings:
    """What only compiled code reads, as far as it is imported. libraries.py has most rows."""
    # Libraries add filters and reducers of their own whenever the parent imports one.
    raises = any(action == "error" and text is None for action, text, *_ in warnings.filters)
    filters = [
        it
        for it in warnings.filters
        if raises or it[0] == "error" or it[1:] == (None, Warning, None, 0)
    ]
    reducers = [it for it in registered_reducers().values() if _is_the_users(it)]
    found: Settings = {"the filters of warnings": filters, "the ways to pickle": reducers}
    found["what is registered with an abstract class"] = _Registrations()
    for name, (module, _, getter) in _ACCESSORS.items():
        if read := getattr(sys.modules.get(module), getter, None):
            try:
                found[name] = read()
            except RuntimeError:  # torch refuses some once their successors have been set.
                found[name] = None
    if decimal := sys.modules.get("_decimal"):
        context = decimal.getcontext()
        limits = context.prec, context.rounding, context.Emin, context.Emax, context.clamp
        found["the decimal context"] = limits, dict(context.traps)
    if csv := sys.modules.get("_csv"):
        found["the dialects of CSV"] = [*map(csv.get_dialect, csv.list_dialects())]
    if sqlite := sys.modules.get("_sqlite3"):
        found["SQLite's converters"] = dict(sqlite.adapters), dict(sqlite.converters)
    if h5 := sys.modules.get("h5py.h5"):
        config = h5.get_config()
        found["h5py's configuration"] = config.track_order, config.complex_names, config.bool_names
    return found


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
        "torch's default device or modes": torch_internals.active_modes(),
        "torch's float32 precision": torch_internals.float32_precisions(),
        "the flushing of denormal numbers": sys.float_info.min / 2 == 0,
        "NumPy's error state": (np.geterr(), np.geterrcall(), np.getbufsize()),
        "the collector": gc.isenabled(),
        "the locale": locale.setlocale(locale.LC_ALL),
        "the time zone": (time.tzname, time.timezone),
        "the logging set-up": (
            (logging.root.level, logging.root.manager.disable),
            [*map(id, logging.root.handlers)],
        ),
        **of_libraries(),
    }


def first_difference(before: Settings, after: Settings) -> str | None:
    return next((name for name in before if before[name] != after.get(name)), None)


def restore(saved: Settings) -> str | None:
    """In a worker: put back what `worker_init_fn`s commonly set. Returns what else has changed."""
    now = inherited_by_fork()
    if not first_difference(saved, now):
        return None
    for name, (module, setter, _) in _ACCESSORS.items():
        if name in saved and saved[name] != now[name]:
            getattr(sys.modules[module], setter)(saved[name])
    for key in now["the environment"].keys() - saved["the environment"].keys():
        del os.environ[os.fsdecode(key)]
    for key, value in saved["the environment"].items():
        os.environ[os.fsdecode(key)] = os.fsdecode(value)
    if now["the CPU affinity"] != saved["the CPU affinity"]:
        system.set_affinity(saved["the CPU affinity"])
    return first_difference(saved, inherited_by_fork())
