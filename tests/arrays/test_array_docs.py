"""The code in the manual's pages on arrays runs."""

import re
from pathlib import Path

import h5py
import numpy as np
import pytest
from array_cases import numbered

DOCS = Path(__file__).resolve().parents[2] / "docs"


@pytest.mark.parametrize("page", ["arrays.md", "cache.md", "samples.md"])
def test_code_blocks(tmp_path, monkeypatch, page):
    monkeypatch.chdir(tmp_path)
    for name in ("train.h5", "valid.h5"):
        with h5py.File(name, "w") as file:
            images = numbered(200, 8, 8, 3, dtype="u1")
            file.create_dataset("images", data=images, chunks=(20, 8, 8, 3), compression="gzip")
            file["labels"] = numbered(200)
    Path("years").mkdir()
    for year in range(3):
        np.save(f"years/{year}.npy", numbered(10, 4, 4) + year)
    Path("months").mkdir()
    for month in range(2):
        with h5py.File(f"months/{month}.nc", "w") as file:
            file["wind"] = file["temperature"] = numbered(6, 6, 48, 4)
    with h5py.File("demos.h5", "w") as demos, h5py.File("subjects.h5", "w") as subjects:
        for number, name in enumerate("ab"):
            demos[f"data/demo_{number}/actions"] = numbered(9, 7)
            subjects[f"{name}/image"] = numbered(2, 9, 9 + number, 9)
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
