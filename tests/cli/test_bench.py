import json
import sys

import h5py
import numpy as np
import pytest

from fastloader.cli import main

VALUES = np.arange(40 * 6, dtype=">f4").reshape(40, 2, 3)
MODULE = """
import random, time
import torch
from torch.utils import data

class Noisy(data.Dataset):
    def __len__(self):
        return 10
    def __getitem__(self, index):
        return {"x": torch.rand(2), "name": str(index)}

class Unseeded(Noisy):
    def __getitem__(self, index):
        return random.SystemRandom().random()

class Slow(Noisy):
    def __getitem__(self, index):
        time.sleep(0.3)
        return index

class Broken(Noisy):
    def __getitem__(self, index):
        raise OSError("bad sample")

class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(5))

class Telling(Noisy):
    def __getitem__(self, index):
        import sys
        return sys._getframe(1).f_globals["__name__"].partition(".")[0]

def loader():
    return data.DataLoader(Noisy(), 5, True, num_workers=1, collate_fn=list, prefetch_factor=1)

def number():
    return 5
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "my_data.py").write_text(MODULE)
    yield
    sys.modules.pop("my_data", None)


def bench(capsys, *words, status=0):
    usual = ["--json", "--workers=0,1", "--batch-size=4", "--passes=2"]
    assert main(["bench", *usual, *words]) == status
    return json.loads(capsys.readouterr().out)["rows"]


def write(name):
    if name == "a.h5":
        with h5py.File(name, "w") as file:
            file.create_dataset("x", data=VALUES, chunks=(4, 2, 3), compression="gzip")
            file["other"] = [1]
    elif name == "a.npz":
        np.savez_compressed(name, x=VALUES)
    elif name == "a.zarr":
        pytest.importorskip("zarr").save_group(name, x=VALUES.astype("f4"))
    else:
        for number, part in enumerate(np.split(VALUES, 2) if "*" in name else VALUES):
            np.save(f"{number}.npy", part)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["a.h5", "a.npz", "a.zarr", "*.npy", "."])
def test_files_give_equal_batches_in_the_native_lane(name, capsys):
    write(name)
    rows = bench(capsys, name, *["x"] * name.startswith("a"))
    assert [(row["workers"], row["batches"], row["batches_per_pass"]) for row in rows] == [
        (0, "equal", 10),
        (1, "equal", 10),
    ]
    assert rows[1]["lane"] == "native"
    rates = [rows[1][loader]["batches_per_s"] for loader in ("fastloader", "torch")]
    assert rows[1]["speedup"] == pytest.approx(rates[0] / rates[1])


def test_records(capsys):
    module = pytest.importorskip("array_record.python.array_record_module")
    writer = module.ArrayRecordWriter("a.array_record", "group_size:1")
    for row in VALUES:
        writer.write(row.tobytes())
    writer.close()
    assert [row["batches"] for row in bench(capsys, "a.array_record")] == ["equal"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "verdict", "count"),
    [
        ("my_data:Noisy", "equal", 3),
        ("my_data.py:loader", "equal", 2),
        ("my_data:Stream", "equal", 2),
        ("my_data:Unseeded", "not repeatable", 3),
    ],
)
def test_functions(target, verdict, count, capsys):
    rows = bench(capsys, target)
    assert [(row["batches"], row["batches_per_pass"]) for row in rows] == [(verdict, count)] * 2


def test_a_difference_is_a_failure(capsys):
    assert {row["batches"] for row in bench(capsys, "my_data:Telling", status=1)} == {"DIFFERENT"}


@pytest.mark.slow
def test_slow_passes_are_cut_short(capsys):
    words = ["--workers=0", "--passes=1", "--batch-size=1", "--seconds=1"]
    assert bench(capsys, "my_data:Slow", *words)[0]["batches_per_pass"] <= 5


@pytest.mark.slow
def test_the_table_the_progress_and_the_plot(capsys, tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["bench", "my_data:Noisy", "--workers=0", "--plot=out.svg"]) == 0
    out, errors = capsys.readouterr()
    assert "speed-up" in out and out.split()[-2:] == ["inline", "equal"]
    assert "[3/3] 0 workers: timing fastloader" in errors
    assert "num_workers" in (tmp_path / "out.svg").read_text()


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["missing.h5"], "missing.h5"),
        (["a.h5"], "several arrays"),
        (["a.h5", "y"], "no array 'y'"),
        (["my_data.py"], "no known format"),
        (["no_such:f"], "no_such"),
        (["my_data:absent"], "absent"),
        (["my_data:number"], "must return a dataset"),
        (["my_data:Broken", "--workers=1"], "bad sample"),
        (["my_data:Noisy", "--plot=out.txt"], "--plot needs"),
    ],
)
def test_errors_are_one_line(words, cause, capsys):
    write("a.h5")
    assert main(["bench", *words]) == 1
    (line,) = [line for line in capsys.readouterr().err.splitlines() if not line.startswith("[")]
    assert cause in line


@pytest.mark.parametrize("command", ["demo", "run", "inspect", "bench"])
def test_every_command_has_help_and_json(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert "--json" in capsys.readouterr().out
