"""Arguments as people type them."""

import json
import warnings
from pathlib import PureWindowsPath

import h5py
import numpy as np
import pytest
from record_writers import write_mds

from fastloader import Cache
from fastloader.cli import main
from fastloader.readers.storage.cache import nearest_existing


@pytest.fixture
def inspected(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for number in (1, 2, 10):
        with h5py.File(f"part{number}.h5", "w") as file:
            file.create_dataset("x", data=np.full((number, 4), number), chunks=(1, 4))
        write_mds(tmp_path / "streams" / f"s{number}", {"x": "int"}, [{"x": 1}] * number)
    (tmp_path / "x").mkdir()  # It must not be taken for one more file.
    np.arange(12, dtype="u2").tofile("a.bin")

    def run(line):
        assert main(line.split()) == 0
        return json.loads(capsys.readouterr().out)

    return run


@pytest.mark.parametrize("option", ["--batch_size 1000", "--batch_size=1000"])
def test_an_option_may_have_underscores(inspected, option):
    line = "inspect part1.h5 x --json"
    assert (
        inspected(f"{line} {option}") == inspected(f"{line} --batch-size 1000") != inspected(line)
    )


@pytest.mark.parametrize("shape", ["-1,2,3", "(-1,2,3)", "[-1,2,3]", "-1x2x3"])
def test_a_shape_may_be_written_as_python_prints_it(inspected, shape):
    wanted = inspected("inspect a.bin --json --dtype uint16 --shape=-1,2,3")
    assert inspected(f"inspect a.bin --json --dtype np.uint16 --shape={shape}") == wanted


@pytest.mark.parametrize(
    ("expanded", "quoted"),
    [
        ("part1.h5 part10.h5 part2.h5", "part*.h5"),
        ("part1.h5 part10.h5 part2.h5 x", "part*.h5 x"),
        ("streams/s1 streams/s10 streams/s2", "streams/s*"),
    ],
)
def test_a_glob_that_the_shell_expanded_is_that_glob(inspected, expanded, quoted):
    assert inspected(f"inspect --json {expanded}") == inspected(f"inspect --json {quoted}")


def test_other_lists_of_files_keep_their_order(inspected):
    assert "['part2.h5', 'part1.h5']" in inspected("inspect --json part2.h5 part1.h5")["code"]
    assert inspected("inspect --json streams/s1 streams/s2")["arrays"][0]["shape"] == [3]


def test_bench_takes_them_too(inspected):
    found = inspected("bench part1.h5 part2.h5 x --json --num_workers 0 --batch_size 1 --passes 1")
    assert [(row["batches_per_pass"], row["batches"]) for row in found["rows"]] == [(3, "equal")]


@pytest.mark.parametrize("size", [8, 8.0, "8", 4096])
def test_a_small_size_without_a_unit_gets_a_message(tmp_path, size):
    with pytest.warns(UserWarning, match=r'memory.*bytes.*"\d+GiB"') as caught:
        Cache(size)
    assert caught[0].filename == __file__
    with pytest.warns(UserWarning, match="disk.*bytes"):
        Cache(directory=tmp_path, disk=size)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert [Cache(size).memory for size in (0, "8B", 10**6)] == [0, 8, 10**6]


def test_a_drive_that_is_absent_is_an_error():
    with pytest.raises(FileNotFoundError, match="no drive Q:"):
        nearest_existing(PureWindowsPath("Q:/staging/a"))
