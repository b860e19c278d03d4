import ctypes
import os
import sys

import pytest
from loader_kit import Calls, own_pid, pids_of

import fastloader

IO_URING_SETUP = 425


@pytest.mark.skipif(sys.platform != "linux", reason="io_uring is Linux's")
def test_forks_are_kept_beside_an_io_uring():
    """torch.distributed's store holds one, and Linux refuses to send it to another process."""
    ring = ctypes.CDLL(None).syscall(IO_URING_SETUP, 1, ctypes.create_string_buffer(120))
    if ring < 0:
        pytest.skip("io_uring is turned off here")
    try:
        with fastloader.DataLoader(Calls(own_pid), num_workers=1) as loader:
            assert pids_of(loader) == pids_of(loader)
    finally:
        os.close(ring)
