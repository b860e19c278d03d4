"""Sets up the process, and acts on the markers that pyproject.toml describes."""

import ast
import asyncio
import ctypes
import gc
import multiprocessing
import os
import platform
import re
import signal
import tempfile

# The idle threads of torch and NumPy would spin, on CPUs that other tests need.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
gc.disable()  # Until the tests are collected. It would take a fifth of the imports' time.

import pytest
import torch
from requirements import is_for_a_missing_library, require

pytest.register_assert_rewrite("loader_kit", "reuse_kit")

# These folders run first, since each library that the others import makes every fork slower.
FORK_MOST = ("gpu", "loader", "resume", "reuse", "stats", "system")
collect_ignore = ["projects"]  # .ci/projects runs those.

os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.setdefault("KERAS_BACKEND", "torch")

# A shell's background job ignores Ctrl-C, and so would the scripts to which tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
if CAN_FORK := "fork" in multiprocessing.get_all_start_methods():
    # Tests that name no start method hand closures to torch's loader. 3.14 has another default.
    multiprocessing.set_start_method("fork", force=True)
    # Workers from a fork server then start in a moment, and take the same path as spawned ones.
    multiprocessing.set_forkserver_preload(
        [
            *("torch", "h5py", "pytest", "psutil", "fastloader.pool.spawned"),
            # Every job has these shortcuts, since pytest loads zarr as a plugin.
            *("fastloader.shortcuts.hdf5.reads", "fastloader.shortcuts.zarr_reads"),
        ]
    )
elif "WINEPREFIX" in os.environ:  # With the usual loop, zarr's writing now and then hangs there.
    asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy())


def pytest_addoption(parser):
    parser.addoption("--slow", action="store_true", help="also run the tests marked slow")
    parser.addoption(
        "--require-libraries", action="store_true", help="fail what skips for a missing library"
    )


def pytest_configure(config):
    keras_home = tempfile.TemporaryDirectory()  # Keras would read and write the user's settings.
    os.environ["KERAS_HOME"] = keras_home.name
    config.add_cleanup(keras_home.cleanup)


def large_imports_of(path):
    """Returns None for a file that is not marked `imports`. The file is read, but not run."""
    if not path.match("test_*.py"):
        return None
    found = re.search(r"(?m)^pytestmark = .*\bimports\((.*?)\)", path.read_text("utf-8"))
    return found and ast.literal_eval(f"[{found[1]}]")


def pytest_ignore_collect(collection_path):
    """Large libraries change the threads, environment and registries of a process for good.

    pytest does not ask about a file that the command names.
    """
    return large_imports_of(collection_path) is not None or None


class Module(pytest.Module):
    def collect(self):
        require(*large_imports_of(self.path) or ())
        return super().collect()


def pytest_pycollect_makemodule(module_path, parent):
    return Module.from_parent(parent, path=module_path)


@pytest.fixture(autouse=True, scope="module")
def no_garbage_from_other_modules():
    """A file that an earlier test left to the collector makes workers fork again when it closes."""
    lighten_forks()


def pytest_collection_finish():
    gc.enable()
    lighten_forks()


def lighten_forks():
    gc.collect()
    gc.freeze()  # Or each collection, here and in every worker, walks all that the tests imported.
    if platform.libc_ver()[0] == "glibc":  # A fork takes time for each page, even a freed one.
        ctypes.CDLL(None).malloc_trim(0)


def pytest_collection_modifyitems(config, items):
    items.sort(key=lambda item: item.path.parent.name not in FORK_MOST)
    if not (config.getoption("slow") or config.getoption("markexpr")):
        config.hook.pytest_deselected(items=[*filter(is_slow_and_unnamed, items)])
        items[:] = [item for item in items if not is_slow_and_unnamed(item)]
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if not CAN_FORK and (item.get_closest_marker("posix") or names_a_fork(item)):
            item.add_marker(pytest.mark.skip(reason="needs fork, or more of POSIX"))


def is_slow_and_unnamed(item):
    return item.get_closest_marker("slow") and not item.session.isinitpath(item.path)


def names_a_fork(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(type(value) is str and value in ("fork", "forkserver") for value in values)


def pytest_runtest_setup(item):
    for marker in item.iter_markers("needs"):
        require(*marker.args)


def failed_if_a_library_is_missing(report, config):
    is_skip = report.skipped and isinstance(report.longrepr, tuple)  # An xfail has no tuple.
    reason = report.longrepr[2] if is_skip else ""
    if config.getoption("require_libraries") and is_for_a_missing_library(reason):
        report.outcome, report.longrepr = "failed", f"--require-libraries forbids this. {reason}"
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return failed_if_a_library_is_missing((yield), collector.config)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return failed_if_a_library_is_missing((yield), item.config)
