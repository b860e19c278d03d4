"""The code in the manual's pages on records, shuffling and URLs runs as it stands."""

import re
from pathlib import Path

import numpy as np
import pytest
from remote_fixtures import ROWS, epoch_of, write_hdf5

from record_writers import (  # isort: skip
    EPISODE_COLUMNS,
    assert_same,
    episode,
    write_array_record,
    write_mds,
)


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    def run(name):
        text, names = (Path(__file__).parents[2] / "docs" / name).read_text(), {}
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(block, names)
        return names

    monkeypatch.chdir(tmp_path)
    return run


def test_records(tmp_path, run_page):
    for number in range(3):
        write_mds(tmp_path / "episodes" / str(number), EPISODE_COLUMNS, [episode(number)])
    write_array_record(tmp_path / "fields.array_record", [np.ones((2, 500, 99), "f4")])
    names = run_page("records.md")
    assert names["batch"]["frames"].shape == (3, 16, 8, 8, 3)
    assert names["fields"][0].shape == (2, 500, 99)


def test_shuffling(tmp_path, run_page):
    group = pytest.importorskip("zarr", "3").open_group(tmp_path / "climate.zarr", mode="w")
    group.create_array("temperature", data=ROWS, chunks=(16, 40, 50))
    assert run_page("shuffling.md")["batch"].shape == (32, 40, 50)


def test_remote(s3, tmp_path, run_page):
    (s3.folder.parent / "bucket").mkdir()
    write_hdf5(s3.folder.parent / "bucket" / "images.h5")
    config = pytest.importorskip("fsspec").config.conf
    loopback = config["s3"]
    names = run_page("remote.md")
    config["s3"] = loopback
    assert_same(np.sort(epoch_of(names["loader"]), axis=0), np.sort(ROWS, axis=0))
    assert (tmp_path / "staging" / "fastloader-staging-1" / "blocks").stat().st_size > 0
