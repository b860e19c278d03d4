"""`fastloader inspect` knows the usual layouts. Each test runs the code that it prints."""

import io
import json
import tarfile
import uuid

import h5py
import numpy as np
import pytest
import torch

from fastloader.cli import main
from fastloader.cli.folding import fold


@pytest.fixture
def inspect(capsys):
    def run(*arguments):
        """The printed text, and all the batches of the program at its end."""
        assert main(["inspect", *map(str, arguments)]) == 0
        text, names = capsys.readouterr().out, {}
        exec(text[text.index("import fastloader") :], names)
        with names["loader"] as loader:
            return text, list(loader), loader.stats().lane

    return run


def write(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for key, values in arrays.items():
            file.create_dataset(key, data=values, **options)
    return path


def joined(batches, field):
    return torch.cat([batch[field] for batch in batches])


@pytest.mark.parametrize(
    ("keys", "folded"),
    [
        ([f"d/e_{n}/{k}" for n in range(12) for k in ("a", "o/b")], ["d/e_*/a", "d/e_*/o/b"]),
        ([*(f"e_{n}/a" for n in range(5)), "e_mean/a"], ["e_[0-9]*/a", "e_mean/a"]),
        ([f"s{n}/run{m}/x" for n in range(4) for m in range(4)], ["s*/run*/x"]),
        ([f"{name}/x" for name in ("ann", "bo", "cy", "di")] + ["meta/y"], ["*/x", "meta/y"]),
        ([f"a[1]_{n}/x" for n in range(4)], ["a[[]*]_*/x"]),
        ([f"img{n:03}" for n in range(20)], ["img*"]),
        (["train/x", "val/x", "test/x"], None),
        (["u10", "u100", "u200", "u500", "u850", *"abcdefghijklmnopq"], None),
    ],
)
def test_only_what_repeats_is_folded(keys, folded):
    assert fold(keys) == (folded or keys)


@pytest.mark.slow
def test_episodes_in_groups_take_a_line_for_each_field(tmp_path, inspect, capsys):
    lengths = {number: 3 + number % 5 for number in range(200)}
    arrays = {"mask/train": np.arange(5)}
    for number, length in lengths.items():
        arrays[f"data/demo_{number}/actions"] = np.full((length, 7), number, "f4")
        arrays[f"data/demo_{number}/obs/image"] = np.full((length, 8, 8, 3), number, "u1")
        arrays[f"data/demo_{number}/note"] = "text"
    text, batches, lane = inspect(path := write(tmp_path / "demos.h5", arrays))
    assert len(text.splitlines()) < 30 and "data/demo_*/actions" in text and lane == "native"
    actions, images = joined(batches, "actions"), joined(batches, "image")
    assert actions.shape == (sum(lengths.values()), 4, 7)
    assert (actions[:, :, 0] == images[:, :1, 0, 0, 0]).all()  # No sample leaves its episode.

    assert main(["inspect", "--json", str(path)]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (len(report["arrays"]), len(report["folded"])) == (601, 4)
    assert len(joined(inspect(path, "data/demo_1?/actions")[1], "actions")) == 50


def test_episode_ends_of_a_zarr_store_are_used(tmp_path, inspect):
    root = pytest.importorskip("zarr").open_group(tmp_path / "a.zarr", mode="w")
    episode = np.repeat([0, 1, 2], [5, 2, 9])
    arrays = {"data/state": np.tile(episode[:, None], 3), "data/action": episode}
    for key, values in {**arrays, "meta/episode_ends": np.array([5, 7, 16])}.items():
        root.zeros(name=key, shape=values.shape, dtype=values.dtype)[:] = values
    actions = joined(inspect(tmp_path / "a.zarr")[1], "action")
    assert actions.shape == (16, 4) and (actions == actions[:, :1]).all()


@pytest.mark.parametrize(
    "name_of",
    [
        "subject_{}".format,
        lambda n: f"all/case{n + 8:03}",
        lambda n: f"scan{n * n}",
        lambda n: str(uuid.uuid5(uuid.NAMESPACE_OID, str(n))),
    ],
)
def test_volumes_of_differing_shapes_give_patches(tmp_path, inspect, name_of):
    rng, arrays = np.random.default_rng(0), {}
    for number in range(5):
        image = rng.random((2, 6 + number, 9 - number, 7), "f4")
        name = name_of(number)
        arrays |= {f"{name}/image": image, f"{name}/label": np.uint8(image[0] > 0.5)}
        arrays[f"{name}/spacing"] = np.ones(3)
    text, (batch,), lane = inspect(write(tmp_path / "a.h5", arrays, compression="gzip"))
    assert "5 of (2, 6..10, 5..9, 7) float32" in text and lane == "native"
    assert batch["image"].shape == (5, 2, 6, 5, 7)
    assert torch.equal(batch["label"].bool(), batch["image"][:, 0] > 0.5)


def test_groups_with_unrelated_names_are_listed_by_h5py(tmp_path, inspect):
    arrays = {f"scan{n * n}/image": np.zeros((6 + n, 9 - n, 7)) for n in range(5)}
    text, (batch,), _ = inspect(write(tmp_path / "a.h5", arrays))
    assert "h5py.File(" in text and "scan16" not in text and len(batch["image"]) == 5


def test_an_array_for_each_sample_is_not_cut_into_rows(tmp_path, inspect):
    arrays = {f"img_{number}": np.full((4, 5), number) for number in range(20)}
    images = joined(inspect(write(tmp_path / "a.h5", arrays))[1], "x")
    assert images.shape == (20, 4, 5) and sorted(images[:, 0, 0].tolist()) == [*range(20)]


def test_arrays_of_one_length_are_loaded_together(tmp_path, inspect):
    rows = np.arange(50)
    arrays = {"train/x": np.tile(rows[:, None], 9), "train/y": rows, "test/y": -rows}
    batches = inspect(write(tmp_path / "a.h5", {**arrays, "train/name": rows.astype("S4")}))[1]
    assert [*batches[0]] == ["x", "y"]
    assert torch.equal(joined(batches, "x")[:, 0], joined(batches, "y"))


def test_a_compound_table_gives_its_numeric_columns(tmp_path, inspect):
    table = np.zeros(40, [("name", "S5"), ("mass", "f4"), ("place", "i2", 3)])
    table["mass"] = range(40)
    _, batches, lane = inspect(write(tmp_path / "a.h5", {"events": table}))
    assert sorted(joined(batches, "mass").tolist()) == [*range(40)] and lane == "native"
    assert [*batches[0]] == ["mass", "place"]


@pytest.mark.parametrize("dtype", ["S3", "U3", "M8[s]", "g", "c8", "?", ">u2", "f2"])
def test_the_code_runs_for_any_type(tmp_path, inspect, dtype):
    np.save(tmp_path / "a.npy", np.ones((5, 2), int).astype(dtype))
    (batch,) = inspect(tmp_path / "a.npy")[1]
    assert 5 in (len(batch), len(batch[0]))


def test_a_sparse_matrix_is_one_array(tmp_path, inspect):
    members = {"data": np.float32([5, 6]), "indices": [3, 0], "indptr": [0, 1, 1, 2]}
    path = write(tmp_path / "a.h5ad", {f"X/{k}": v for k, v in members.items()}, compression="gzip")
    with h5py.File(path, "a") as file:
        file["X"].attrs.update({"encoding-type": "csr_matrix", "shape": (3, 4)})
    for arguments in ([path], [path, "X"]):
        text, ((rows,),), _ = inspect(*arguments)
        assert "CSR" in text and "indptr" not in text
        assert sorted(rows.tolist()) == [[0, 0, 0, 0], [0, 0, 0, 5], [6, 0, 0, 0]]


def test_raw_files(tmp_path, inspect, capsys):
    np.arange(5000, dtype="u2").tofile(path := tmp_path / "tokens.bin")
    ((inputs, targets),) = inspect(path, "--dtype", "uint16")[1]
    assert inputs.shape == (4, 1024) and torch.equal(inputs + 1, targets)
    ((rows,),) = inspect(path, "--dtype", "int16", "--shape=-1,499", "--offset", 20)[1]
    assert rows.shape == (10, 499) and rows.min() == 10
    for arguments, message in [
        ([], "give --dtype"),
        (["--dtype", "words"], "'words'"),
        (["--shape", "3"], "give --dtype too"),
    ]:
        assert main(["inspect", str(path), *arguments]) == 1
        assert message in capsys.readouterr().err


def test_tar_shards(tmp_path, inspect):
    for shard in range(2):
        with tarfile.open(tmp_path / f"{shard}.tar", "w") as tar:
            for name in (f"{shard}{n}.{kind}" for n in range(3) for kind in ("jpg", "cls")):
                (member := tarfile.TarInfo(name)).size = len(name)
                tar.addfile(member, io.BytesIO(name.encode()))
    (batch,) = inspect(tmp_path / "{0..1}.tar")[1]
    assert batch["jpg"] == [f"{key}.jpg".encode() for key in batch["__key__"]]
    assert len(batch["jpg"]) == 6


@pytest.mark.parametrize(("pattern", "growth"), [("", 0), ("", 1), ("*.npy", 1)])
def test_a_file_for_each_sample(tmp_path, inspect, pattern, growth):
    for number in range(6):
        np.save(tmp_path / f"{number}.npy", np.ones((2, 3 + growth * number)))
    text, (batch,), _ = inspect(tmp_path / pattern)
    assert "FileDataset" in text and len(batch) == 6
