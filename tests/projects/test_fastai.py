"""fastai builds torch's iterator itself, so `fastloader run` can only say so."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.imports("fastai")


def test_it_runs_unchanged_and_is_named(tmp_path):
    (tmp_path / "fit.py").write_text(
        "from fastai.data.load import DataLoader\n"
        "print([batch.tolist() for batch in DataLoader(range(4), 2, num_workers=2)])\n"
    )
    command = [sys.executable, "-m", "fastloader", "run", "--json", "fit.py"]
    batches, report = subprocess.check_output(command, cwd=tmp_path, text=True).splitlines()
    (missed,) = json.loads(report)["not_reached"]
    assert batches == "[[0, 1], [2, 3]]"
    assert missed["loader"].startswith("fastai.") and missed["used_at"] == "fit.py:2"
