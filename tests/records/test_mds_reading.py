import json
import pickle
import shutil
from decimal import Decimal
from io import BytesIO
from pathlib import Path

import numpy as np
import pytest
from loader_kit import read_counters
from record_writers import assert_same, edit_index, read_mds, write_mds

import fastloader
from fastloader import RecordDataset

PUBLIC = Path(__file__).parents[2].parent / "shared" / "public-files" / "mds"
NUMBERS = [f"{u}int{bits}" for u in ("", "u") for bits in (8, 16, 32, 64)]
NUMBERS += ["float16", "float32", "float64"]
TEXT = {"id": "int", "text": "str"}


def texts(count, first=0):
    return [{"id": i, "text": "é" * (i % 7) + str(i)} for i in range(first, first + count)]


def ids(dataset):
    return [sample["id"] for sample in dataset]


def every_encoding(number):
    image_module = pytest.importorskip("PIL.Image")
    rng = np.random.default_rng(number)
    image = image_module.fromarray(rng.integers(0, 256, (5, 7 + number, 3), np.uint8))
    jpeg = BytesIO()
    image.save(jpeg, "JPEG")
    values = {
        "bytes": rng.bytes(number),
        "str": "ü" * number,
        "int": -(2**40) * number,
        "str_int": 10**30 + number,
        "str_float": number / 3,
        "str_decimal": Decimal(number) / 7,
        "json": {"a": [number, None]},
        "pil": image.convert("1") if number % 2 else image,
        "jpeg": image,
        "png": image,
        "list[pil]": [image] * number,
        "list[jpeg]": [image] * 2,
        "list[png]": [image],
        "jpeg_array": [jpeg.getvalue()] * 2,
        "pkl": rng.random((number, 2)),
        "ndarray": rng.integers(0, 100, (1 + number, 300)).astype(NUMBERS[number]),
        "ndarray:int16": rng.integers(-99, 99, (2, 1, 70000 if number == 1 else 3), np.int16),
        "ndarray:float32:2,3": rng.random((2, 3), np.float32),
    }
    return values | {name: np.dtype(name).type(number + 1) for name in NUMBERS}


def test_every_standard_encoding_reads_as_in_streaming(tmp_path):
    samples = [every_encoding(number) for number in range(len(NUMBERS))]
    folder = write_mds(tmp_path, {name: name for name in samples[0]}, samples, size_limit=40_000)
    assert_same(list(RecordDataset(folder)), read_mds(folder))


@pytest.mark.parametrize("compression", [None, "zstd", "zstd:9", "gz", "br:3", "bz2", "snappy"])
def test_shards_of_each_compression_read_in_any_order(tmp_path, compression):
    samples = texts(300)
    dataset = RecordDataset(
        write_mds(tmp_path, TEXT, samples, compression=compression, size_limit=1500)
    )
    order = np.random.default_rng(0).integers(-300, 300, 500).tolist()
    assert dataset.__getitems__(order) == [samples[i] for i in order]


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public files")
@pytest.mark.parametrize("name", ["mosaic-mix/data", "streaming/x", "streaming/naive_MDSdataset"])
def test_public_files_read_as_in_streaming(name):
    assert_same(list(RecordDataset(PUBLIC / name)), read_mds(PUBLIC / name))


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public files")
def test_public_compressed_shards_read_without_their_raw_copies(tmp_path):
    folder = PUBLIC / "mosaic-mix/data"
    for file in [folder / "index.json", *folder.glob("*.zstd")]:
        (tmp_path / file.name).symlink_to(file)
    assert list(RecordDataset(tmp_path)) == read_mds(folder)


def test_many_folders_join_in_natural_order_however_they_are_named(tmp_path):
    folders = [write_mds(tmp_path / f"s{i}", TEXT, texts(2, 2 * i)) for i in range(12)]
    (tmp_path / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    for sources in (folders, map(str, folders), str(tmp_path / "*"), tmp_path, f"{tmp_path}/"):
        assert ids(RecordDataset(sources)) == list(range(24))
    assert ids(RecordDataset([folders[3] / "index.json", folders[0]])) == [6, 7, 0, 1]


def test_columns_are_chosen_by_name_in_each_folder(tmp_path):
    write_mds(tmp_path / "a", TEXT, texts(1))
    write_mds(tmp_path / "b", {"b": "pkl", **TEXT}, [{"b": {1}, "id": 9, "text": "x"}])
    dataset = RecordDataset(tmp_path, columns=["text", "id"])
    assert_same(list(dataset), [{"text": "0", "id": 0}, {"text": "x", "id": 9}])
    with pytest.raises(ValueError, match=r"a/index.json.*no column 'b', only \['id', 'text'\]"):
        RecordDataset(tmp_path, columns=["b"])


def test_a_custom_encoding_matters_only_if_its_column_is_read(tmp_path):
    write_mds(tmp_path, TEXT, texts(3))
    edit_index(tmp_path, lambda index: index["shards"][0].update(column_encodings=["int", "ogg"]))
    assert ids(RecordDataset(tmp_path, columns="id")) == [0, 1, 2]
    with pytest.raises(ValueError, match="'ogg', which is not standard"):
        RecordDataset(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_an_index_saved_on_windows_reads(tmp_path, encoding):
    index = write_mds(tmp_path, TEXT, texts(3)) / "index.json"
    text = json.dumps(json.loads(index.read_text()), indent=2).replace("\n", "\r\n")
    index.write_bytes(text.encode(encoding))
    assert list(RecordDataset(tmp_path)) == texts(3)


def test_empty_folders_and_shards_add_nothing(tmp_path):
    write_mds(tmp_path / "a", TEXT, [])
    folder = write_mds(tmp_path / "b", TEXT, texts(3))
    (folder / "empty.mds").touch()
    empty = {"samples": 0, "raw_data": {"basename": "empty.mds", "bytes": 0}}
    edit_index(folder, lambda index: index["shards"].insert(0, index["shards"][0] | empty))
    assert len(RecordDataset(tmp_path / "a")) == 0
    assert list(RecordDataset(tmp_path)) == texts(3)


def test_links_and_relative_paths_outlast_a_change_of_folder(tmp_path, monkeypatch):
    folder = write_mds(tmp_path / "real", TEXT, texts(3))
    shutil.move(folder / "shard.00000.mds", tmp_path / "blob")
    (folder / "shard.00000.mds").symlink_to("../blob")
    (tmp_path / "link [1]").symlink_to(folder)
    monkeypatch.chdir(tmp_path)
    dataset = RecordDataset("link [1]/")
    monkeypatch.chdir("/")
    assert list(dataset) == texts(3)


def test_a_partly_decompressed_shard_gives_way_to_the_compressed_one(tmp_path):
    write_mds(tmp_path, TEXT, texts(30), compression="zstd")
    (tmp_path / "shard.00000.mds").write_bytes(b"\x1e\0\0\0")
    assert list(RecordDataset(tmp_path)) == texts(30)


def test_a_rewritten_folder_is_read_anew(tmp_path):
    dataset = RecordDataset(write_mds(tmp_path / "a", TEXT, texts(5), compression="zstd"))
    assert dataset[1]["id"] == 1
    shutil.rmtree(tmp_path / "a")
    write_mds(tmp_path / "a", TEXT, texts(8, 50), compression="zstd")
    assert dataset[1]["id"] == 51
    assert len(dataset) == 8


def test_a_dataset_pickles(tmp_path):
    dataset = RecordDataset(write_mds(tmp_path, TEXT, texts(9), compression="gz"))
    assert list(pickle.loads(pickle.dumps(dataset))) == texts(9)


def test_reading_in_order_decodes_each_shard_once(tmp_path):
    write_mds(tmp_path, TEXT, texts(300), compression="zstd", size_limit=1500)
    stored_bytes = sum(path.stat().st_size for path in tmp_path.glob("*.zstd"))
    with fastloader.DataLoader(RecordDataset(tmp_path), batch_size=7, num_workers=2) as loader:
        assert len(list(loader)) == 43
    assert read_counters(loader.dataset)["bytes_read"] == stored_bytes


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        ({"columns": []}, ValueError, "at least one column"),
        ({"random_window": 0}, ValueError, "must be positive"),
        ({"random_window": 1.5}, TypeError, "an integer or a dict"),
        ({"random_window": 2}, ValueError, "needs an array column"),
        ({"random_window": {"id": 2}}, ValueError, "no axis"),
        ({"random_window": {"id": 2}, "columns": ["text"]}, ValueError, "leaves out"),
        ({"dtype": "f4"}, ValueError, "are for ArrayRecord"),
        ({"shape": (2,)}, ValueError, "needs a dtype"),
        ({"allow_pickle": "no"}, TypeError, "True or False"),
        ({"cache": "2GiB"}, TypeError, "fastloader.Cache"),
    ],
)
def test_bad_arguments_are_refused_at_once(tmp_path, arguments, error, words):
    with pytest.raises(error, match=words):
        RecordDataset(write_mds(tmp_path, TEXT, texts(1)), **arguments)


def test_a_bad_index_is_refused(tmp_path):
    dataset = RecordDataset(write_mds(tmp_path, TEXT, texts(2)))
    with pytest.raises(IndexError, match="out of range for 2"):
        dataset[-3]
    with pytest.raises(TypeError, match="one integer"):
        dataset[:1]
