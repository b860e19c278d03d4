"""The code in the manual's pages on records, shuffling and URLs runs as it stands."""

import gzip
import re
import sys
import types
from pathlib import Path

import numpy as np
import pytest
from record_writers import (
    EPISODE_COLUMNS,
    assert_same,
    episode,
    write_array_record,
    write_mds,
)
from remote_fixtures import ROWS, epoch_of, write_hdf5

import fastloader
from fastloader.readers.formats import registry


@pytest.fixture
def run_page(tmp_path, monkeypatch):
    def run(name):
        text, names = (Path(__file__).parents[2] / "docs" / name).read_text(), {}
        for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
            exec(block, names)
        return names

    monkeypatch.chdir(tmp_path)
    return run


@pytest.fixture
def add_format(run_page, monkeypatch):
    """Puts the code of architecture.md in a module of formats/, and adds a row for it."""

    def add(module, **row):
        code = types.ModuleType(f"{registry.__package__}.{module}")
        vars(code).update(run_page("architecture.md"))
        monkeypatch.setitem(sys.modules, code.__name__, code)
        added = registry.Format(f"a {module} file", name=module, **row)
        monkeypatch.setattr(registry, "FORMATS", (added, *registry.FORMATS))

    return add


def test_records(tmp_path, run_page):
    for number in range(3):
        write_mds(tmp_path / "episodes" / str(number), EPISODE_COLUMNS, [episode(number)])
    write_array_record(tmp_path / "fields.array_record", [np.ones((2, 500, 99), "f4")])
    (tmp_path / "shards").mkdir()
    pattern = str(tmp_path / "shards" / "%03d.tar")
    with pytest.importorskip("webdataset").ShardWriter(pattern, maxcount=3, verbose=0) as writer:
        for number in range(5):
            writer.write({"__key__": str(number), "jpg": b"?", "cls": number})
    names = run_page("records.md")
    assert len(names["photos"]) == 5
    assert names["episodes"][0]["frames"].shape == (16, 8, 8, 3)
    assert names["fields"][0].shape == (2, 500, 99)


def test_a_format_is_one_class_and_one_line(tmp_path, add_format):
    add_format("sized", records="sized:SizedFile", named_like=r"\.sized$")
    (tmp_path / "a.sized").write_bytes(gzip.compress(b"\2\0\0\0ab\1\0\0\0c"))
    with fastloader.DataLoader(fastloader.RecordDataset(tmp_path), 2, num_workers=1) as loader:
        assert list(loader) == [{"__key__": ["4", "10"], "data": [b"ab", b"c"]}]
        assert loader.stats().lane == "native"


def test_an_array_format_is_too(tmp_path, add_format):
    add_format("idx", magic=b"\0\0\x08", arrays="idx:IdxPart")
    path = tmp_path / "images"
    path.write_bytes(b"\0\0\x08\2" + np.array([2, 3], ">u4").tobytes() + bytes(range(6)))
    with fastloader.DataLoader(fastloader.ArrayDataset(path), 2, num_workers=1) as loader:
        assert [batch.tolist() for (batch,) in loader] == [[[0, 1, 2], [3, 4, 5]]]
        assert loader.stats().lane == "native"
        path.write_bytes(b"\0\0\x08\1\0\0\0\1\7")
        assert [batch.tolist() for (batch,) in loader] == [[7]]
    with pytest.raises(ValueError, match=r"idx file.*fastloader\.open"):
        fastloader.RecordDataset(path)


def test_shuffling(tmp_path, run_page):
    group = pytest.importorskip("zarr", "3").open_group(tmp_path / "climate.zarr", mode="w")
    group.create_array("temperature", data=ROWS, chunks=(16, 40, 50))
    assert run_page("shuffling.md")["batch"].shape == (32, 40, 50)


@pytest.mark.slow
def test_remote(s3, tmp_path, run_page):
    (s3.folder.parent / "bucket").mkdir()
    write_hdf5(s3.folder.parent / "bucket" / "images.h5")
    config = pytest.importorskip("fsspec").config.conf
    loopback = config["s3"]
    names = run_page("remote.md")
    config["s3"] = loopback
    assert_same(np.sort(epoch_of(names["loader"]), axis=0), np.sort(ROWS, axis=0))
    assert (tmp_path / "staging" / "fastloader-staging-1" / "blocks").stat().st_size > 0
