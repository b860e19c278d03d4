"""The tests in isolated/ import torchvision, so each file gets an interpreter of its own."""

from importlib.util import find_spec
from pathlib import Path

import pytest
from isolation import run_isolated
from loader_kit import run_script

FILES = sorted(Path(__file__).with_name("isolated").glob("*.py"))


@pytest.mark.skipif(find_spec("torchvision") is None, reason="needs torchvision")
@pytest.mark.timeout(420)
@pytest.mark.parametrize("file", FILES, ids=lambda file: file.name)
def test_isolated(file, tmp_path):
    run_isolated(file, tmp_path, {"HF_HUB_OFFLINE": "1"})


def test_neither_library_is_imported_and_a_stub_does_no_harm(tmp_path):
    script = """
        import sys, types, fastloader
        loader = fastloader.DataLoader(range(4), 4, num_workers=1, multiprocessing_context="fork")
        print(*loader, {"PIL", "torchvision"} & sys.modules.keys())
        sys.modules["torchvision"] = types.ModuleType("torchvision")
        print(*loader, loader.stats().shortcuts["torchvision"].partition(" (")[0])
    """
    assert run_script(tmp_path, script).splitlines() == [
        "tensor([0, 1, 2, 3]) set()",
        "tensor([0, 1, 2, 3]) not used: torchvision is not as expected",
    ]
