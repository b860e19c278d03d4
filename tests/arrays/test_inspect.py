"""`fastloader inspect` says what the libraries say, and the code that it prints works."""

import json
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from array_cases import numbered, write_chunked

import fastloader
from fastloader.cli import main

VALUES = numbered(2000, 256)
PUBLIC = Path(__file__).resolve().parents[3] / "shared/public-files"


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        assert main(["inspect", "--json", *map(str, arguments)]) == 0
        return {entry["key"]: entry for entry in json.loads(capsys.readouterr().out)["arrays"]}

    return run


def loader_of(entry):
    names = {}
    exec(entry["code"], names)
    return names["loader"]


def test_every_array_is_described(tmp_path, inspect, capsys):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("g/x", data=VALUES, chunks=(9, 8), compression="gzip", shuffle=True)
        file.create_dataset("scaled", data=VALUES[:9], scaleoffset=0)
        file["plain"], file["scalar"], file["null"] = np.arange(3.0), 1, h5py.Empty("f")
    found = inspect(tmp_path / "a.h5")
    assert sorted(found) == ["g/x", "null", "plain", "scalar", "scaled"]
    described = [found["g/x"][name] for name in ("shape", "dtype", "chunks", "codecs", "native")]
    assert described == [[2000, 256], "int32", [9, 8], ["shuffle", "gzip"], True]
    assert not found["scaled"]["native"] and "scaleoffset" in found["scaled"]["why_not_native"]
    assert found["plain"]["shuffle"] is found["scalar"]["code"] is None
    assert "null dataspace" in found["null"]["error"]
    assert list(inspect(tmp_path / "a.h5", "plain")) == ["plain"]

    assert main(["inspect", str(tmp_path / "a.h5")]) == 0
    text = capsys.readouterr().out
    assert "no: the filter scaleoffset" in text and "To load 'g/x'" in text


@pytest.mark.filterwarnings("ignore:This shuffle")
@pytest.mark.parametrize("batch_size", [4, 50])
def test_the_cost_of_a_shuffle_is_what_the_loader_then_measures(tmp_path, inspect, batch_size):
    path = write_chunked(tmp_path / "a.h5", VALUES, 50, compression="lzf")
    budget = VALUES.nbytes // 4
    entry = inspect(path, "--cache", budget, "--batch-size", batch_size)["x"]
    dataset = fastloader.ArrayDataset(fastloader.open(path, cache=fastloader.Cache(budget)))
    loader = fastloader.DataLoader(dataset, batch_size, shuffle=True)
    list(loader)
    predicted = entry["shuffle"]["amplification"]
    assert loader.stats().read_amplification == pytest.approx(predicted, rel=0.15)

    with loader_of(entry) as advised:
        assert isinstance(advised.sampler, fastloader.ChunkShuffleSampler)
        assert sum(len(rows) for (rows,) in advised) == len(VALUES)
        assert advised.stats().read_amplification < 1.5


@pytest.mark.parametrize(("rows", "options"), [(1, ["--cache", "1KiB"]), (50, [])])
def test_a_cheap_shuffle_is_left_as_it_is(tmp_path, inspect, rows, options):
    entry = inspect(write_chunked(tmp_path / "it's.h5", VALUES, rows), *options)["x"]
    assert "shuffle=True" in entry["code"]
    assert len(loader_of(entry).dataset) == len(VALUES)


def test_a_glob_is_joined_and_shows_progress(tmp_path, capsys):
    for number in range(120):
        np.save(tmp_path / f"{number}.npy", VALUES[:3])
    assert main(["inspect", "--json", str(tmp_path / "*.npy")]) == 0
    printed = capsys.readouterr()
    (entry,) = json.loads(printed.out)["arrays"]
    assert (entry["files"], entry["shape"]) == (120, [360, 256])
    assert "[2/2]" in printed.err


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public sample files")
def test_files_of_other_programs(inspect):
    stores = [path.parent for path in sorted(PUBLIC.rglob("zarr.json"))[:2]]
    records = [path.parent for path in sorted(PUBLIC.rglob("index.json"))[:1]]
    for path in [*stores, *records, *sorted(PUBLIC.rglob("*.nc"))[:1]]:
        entries = [entry for entry in inspect(path).values() if entry["code"]]
        assert entries, path
        for entry in entries:
            assert len(loader_of(entry).dataset) == entry["shape"][0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["missing.h5"], "No such file"),
        (["notes.txt"], "no known format"),
        (["a.h5", "y"], "no array 'y'. It has: 'x'"),
        (["a.h5", "--cache", "lots"], "--cache must be"),
        (["a.h5", "--batch-size", "0"], "--batch-size must be"),
    ],
)
def test_an_error_is_one_line(tmp_path, monkeypatch, capsys, arguments, message):
    monkeypatch.chdir(tmp_path)
    write_chunked("a.h5", VALUES[:4], 2)
    Path("notes.txt").write_text("hello")
    assert main(["inspect", *arguments]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line


@pytest.mark.slow
def test_an_enormous_array_is_described_from_its_metadata(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (2**40, 8), "f4", chunks=(512, 8), compression="gzip")
    command = [sys.executable, "-m", "fastloader", "inspect", tmp_path / "a.h5"]
    text = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    assert "32 TiB" in text and "ChunkShuffleSampler(dataset)" in text


def test_the_code_for_packed_values_unpacks_them(tmp_path, inspect):
    with h5py.File(tmp_path / "a.nc", "w") as file:
        file["x"] = np.int16([2, 2])
        file["x"].attrs["scale_factor"] = 0.25
    assert next(iter(loader_of(inspect(tmp_path / "a.nc")["x"])))[0].tolist() == [0.5, 0.5]
