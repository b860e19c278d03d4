"""The tests in isolated/ import large libraries, so each file gets an interpreter of its own."""

from pathlib import Path

import pytest
from isolation import run_isolated


@pytest.mark.timeout(420)
@pytest.mark.parametrize("file", ["ordinary_programs.py", "libraries.py"])
def test_isolated(file, tmp_path):
    run_isolated(Path(__file__).with_name("isolated") / file, tmp_path, {"HF_HUB_OFFLINE": "1"})
