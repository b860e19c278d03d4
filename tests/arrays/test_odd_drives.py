"""Drives whose inode numbers or time stamps cannot tell one file, or one write, from another."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("zarr")
import on_odd_drives

pytestmark = [pytest.mark.slow, pytest.mark.posix]


@pytest.fixture(scope="module")
def errors(tmp_path_factory):
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("needs Linux and a C compiler")
    folder, source = tmp_path_factory.mktemp("drives"), Path(__file__).with_name("odd_drives.c")
    subprocess.run(["cc", "-shared", "-fPIC", source, "-o", folder / "odd.so", "-ldl"], check=True)
    environment = {**os.environ, "LD_PRELOAD": str(folder / "odd.so")}
    command = [sys.executable, on_odd_drives.__file__]
    found = json.loads(subprocess.check_output(command, cwd=folder, env=environment, timeout=170))
    return found or pytest.skip("this C library's stat cannot be replaced")


@pytest.mark.parametrize("case", on_odd_drives.CASES)
def test_each_read_gives_the_files_own_data(errors, case):
    assert errors[case] is None, errors[case]
