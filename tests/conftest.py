import asyncio
import gc
import multiprocessing
import os
import signal

import pytest
import torch

pytest.register_assert_rewrite("loader_kit", "reuse_kit", "isolation")

# A shell's background job ignores Ctrl-C, and so would the scripts to which tests send it.
signal.signal(signal.SIGINT, signal.default_int_handler)
if CAN_FORK := "fork" in multiprocessing.get_all_start_methods():
    # Tests that name no start method hand closures to torch's loader. 3.14 has another default.
    multiprocessing.set_start_method("fork", force=True)
    # Workers from a fork server then start in a moment, and take the same path as spawned ones.
    multiprocessing.set_forkserver_preload(["torch", "h5py", "fastloader.pool.spawned"])
elif "WINEPREFIX" in os.environ:  # With the usual loop, zarr's writing now and then hangs there.
    asyncio.set_event_loop_policy(asyncio.WindowsSelectorEventLoopPolicy())


@pytest.fixture(autouse=True, scope="module")
def no_garbage_from_other_modules():
    """A file that an earlier test left to the collector makes workers fork again when it closes."""
    gc.collect()


def pytest_collection_finish():
    """Or each collection, here and in every forked worker, walks all that the tests imported."""
    gc.collect()
    gc.freeze()


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("cuda") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))
        if not CAN_FORK and (item.get_closest_marker("posix") or names_a_fork(item)):
            item.add_marker(pytest.mark.skip(reason="needs fork, or more of POSIX"))


def names_a_fork(item):
    values = item.callspec.params.values() if hasattr(item, "callspec") else ()
    return any(type(value) is str and value in ("fork", "forkserver") for value in values)
