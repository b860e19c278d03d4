"""Runs a file of tests in an interpreter of its own.

Large libraries change a process when they are imported: its threads, environment and registries.
"""

import os
import subprocess
import sys


def run_isolated(path, tmp_path, variables=None):
    options = ["-q", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    ended = subprocess.run(
        [sys.executable, "-m", "pytest", *options, f"--basetemp={tmp_path}/inner", path],
        env={**os.environ, **(variables or {})},
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr
