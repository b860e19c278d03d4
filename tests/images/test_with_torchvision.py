"""The tests in isolated/ import torchvision, so each file gets an interpreter of its own."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from isolation import run_isolated

FILES = sorted(Path(__file__).with_name("isolated").glob("*.py"))


@pytest.mark.skipif(find_spec("torchvision") is None, reason="needs torchvision")
@pytest.mark.timeout(420)
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_isolated(file, tmp_path):
    run_isolated(file, tmp_path, {"HF_HUB_OFFLINE": "1"})
