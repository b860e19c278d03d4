import json
import pickle
import random
import struct
import subprocess
import sys
import textwrap

import numpy as np
import pytest
from record_writers import (
    EPISODE_COLUMNS,
    edit_index,
    episode,
    write_array_record,
    write_mds,
)

from fastloader import DataLoader, RecordDataset

LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 5\n"


def small_mds(folder, **options):
    return write_mds(folder, EPISODE_COLUMNS, [episode(i, 4, (2,)) for i in range(3)], **options)


def edit_shard(folder, **fields):
    edit_index(folder, lambda index: index["shards"][0].update(fields))


@pytest.mark.parametrize("key", ["raw_data", "zip_data"])
@pytest.mark.parametrize("path", ["../x", "a/../../x", "/x", "..\\x", "%2e%2e/x", "zip::x"])
def test_an_index_cannot_lead_outside_its_folder(tmp_path, key, path):
    edit_shard(small_mds(tmp_path, compression="gz"), **{key: {"basename": path, "bytes": 999}})
    with pytest.raises(ValueError, match=r"index\.json.*outside its folder"):
        RecordDataset(tmp_path)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"samples": 2**40}, "'samples' is 1099511627776, outside the limit"),
        ({"samples": -1}, "outside the limit"),
        ({"samples": "3"}, "not of type int"),
        ({"raw_data": {"basename": "x", "bytes": 2**32}}, "outside the limit"),
        ({"raw_data": {"basename": "a\0b", "bytes": 999}}, "not the name of a file"),
        ({"format": "csv"}, "format 'csv'"),
        ({"column_sizes": [None]}, "equally many"),
        ({"column_sizes": [None, None, 4]}, "'int', but a size of 4"),
        ({"column_names": ["a", "a", "b"]}, "bad name"),
        ({"compression": "lz5", "zip_data": {}}, "unknown compression 'lz5'"),
        (
            {"column_encodings": ["ndarray:uint8:" + "9999999999," * 3 + "1", "pkl", "int"]},
            "larger",
        ),
    ],
)
def test_a_bad_index_is_refused_when_it_is_opened(tmp_path, fields, words):
    edit_shard(small_mds(tmp_path), **fields)
    with pytest.raises(ValueError, match=rf"index\.json.*{words}"):
        RecordDataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("index.json", b"", "empty"),
        ("index.json", b"[" * 100_000, "not valid JSON"),
        ("index.json", b'{"weight_map": {}}', "not an MDS index"),
        ("index.json", b'{"shards": [], "version": 3}', "version 3"),
        ("index.json", LFS_POINTER, "Git LFS pointer"),
        ("index.json", None, "shards but no index.json"),
        ("shard.00000.mds", LFS_POINTER, "Git LFS pointer"),
        ("shard.00000.mds", b"\3\0\0\0", "it has 4 bytes, but"),
        ("shard.00000.mds", None, "no such file, though"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_folder_that_is_not_whole_says_why(tmp_path, name, contents, words):
    (small_mds(tmp_path) / name).unlink()
    if contents is not None:
        (tmp_path / name).write_bytes(contents)
    with pytest.raises((ValueError, OSError), match=words):
        RecordDataset(tmp_path)


def test_an_outsize_index_is_refused_unread(tmp_path):
    with open(tmp_path / "index.json", "wb") as file:
        file.truncate(2**40)
    with pytest.raises(ValueError, match="over the limit of 512 MiB"):
        RecordDataset(tmp_path)


@pytest.mark.parametrize(
    ("name", "contents", "words"),
    [
        ("a.array_record", b"", "it is empty"),
        ("a.array_record", LFS_POINTER, "Git LFS pointer"),
        ("a.h5", b"\x89HDF\r\n", "HDF5 file"),
        ("shard.00000.mds", b"\1\0\0\0", "Give the folder"),
        ("notes.txt", b"hello", "no record format"),
    ],
)
def test_a_file_of_another_kind_says_what_it_is(tmp_path, name, contents, words):
    (tmp_path / name).write_bytes(contents)
    with pytest.raises(ValueError, match=f"{name}.*{words}"):
        RecordDataset(tmp_path / name)


def test_sources_that_hold_nothing_are_refused(tmp_path):
    (tmp_path / "loop").symlink_to(tmp_path)
    for sources in (tmp_path, tmp_path / "absent", tmp_path / "*.array_record"):
        with pytest.raises(FileNotFoundError, match=tmp_path.name):
            RecordDataset(sources)


@pytest.mark.parametrize("kept_bytes", [100, 65536, 2 * 65536, -1])
def test_a_truncated_array_record_is_refused(tmp_path, kept_bytes):
    path = write_array_record(tmp_path / "a", [bytes(150_000)])
    path.write_bytes(path.read_bytes()[:kept_bytes])
    with pytest.raises(OSError, match=r"/a': .*damaged"):
        RecordDataset(path)


@pytest.mark.parametrize("workers", [0, 2])
def test_a_flipped_bit_in_a_large_record_fails_its_checksum(tmp_path, workers):
    path = write_array_record(tmp_path / "a", [bytes(2_000_000)] * 2)
    with open(path, "r+b") as file:
        file.seek(3_000_000)
        file.write(b"\1")
    batches = iter(DataLoader(RecordDataset(path, dtype="u1"), num_workers=workers))
    assert not next(batches).any()
    with pytest.raises(OSError, match=r"record 1 of .*fails its checksum"):
        next(batches)


@pytest.mark.parametrize("damaged", range(7))
def test_each_record_of_a_batch_is_checked(tmp_path, damaged):
    records = [bytes([number + 1]) * (150_001 * (number % 4) + 9) for number in range(7)]
    path = write_array_record(tmp_path / "a", records)
    assert RecordDataset(path).__getitems__(range(7)) == records
    data = bytearray(path.read_bytes())
    data[data.rindex(records[damaged][:9]) + 8] ^= 0x40
    path.write_bytes(data)
    with pytest.raises(OSError, match=rf"record {damaged} of .*fails its checksum"):
        RecordDataset(path).__getitems__(range(7))


def test_a_shard_that_shrinks_after_it_was_opened_is_an_error(tmp_path):
    dataset = RecordDataset(small_mds(tmp_path))
    assert dataset[2]["id"] == 2
    shard = tmp_path / "shard.00000.mds"
    shard.write_bytes(shard.read_bytes()[:-50])
    with pytest.raises(OSError, match=r"shard\.00000\.mds"):
        dataset[2]


def mutated(data, luck, span):
    data = bytearray(data)
    for _ in range(luck.choice([1, 1, 3])):
        data[luck.choice(span)] = luck.choice([0, 1, 0x7F, 0x80, 0xFF, luck.randrange(256)])
    return bytes(data)


def read_or_refuse(source, **options):
    try:
        return list(RecordDataset(source, **options))
    except (OSError, ValueError) as error:
        assert source.name in str(error)
        return None


@pytest.mark.parametrize("options", ["group_size:1,uncompressed", "group_size:3,brotli", ""])
def test_a_mutated_array_record_is_refused_or_unchanged(tmp_path, options):
    records = [b"%d" % i * 20 for i in range(6)]
    path = write_array_record(tmp_path / "a", records, options)
    intact, luck = path.read_bytes(), random.Random(0)
    results = []
    for _ in range(300):
        path.write_bytes(mutated(intact, luck, [*range(700), *range(65536, 65650)]))
        results.append(read_or_refuse(path))
    assert all(result in (None, records) for result in results)
    assert results.count(None) > 100


@pytest.mark.parametrize("compression", [None, "zstd", "gz", "br", "bz2", "snappy"])
def test_a_mutated_shard_reads_or_is_refused(tmp_path, compression):
    (shard,) = small_mds(tmp_path, compression=compression).glob("shard*")
    intact, luck, refused = shard.read_bytes(), random.Random(0), 0
    for attempt in range(200):
        shard.write_bytes(mutated(intact, luck, range(len(intact))))
        refused += read_or_refuse(tmp_path, random_window=attempt % 2 or None) is None
    assert refused > 40


@pytest.mark.slow
def test_a_mutated_index_reads_or_is_refused(tmp_path):
    path = small_mds(tmp_path, compression="zstd") / "index.json"
    intact, luck = path.read_text(), random.Random(0)
    values = [None, True, -1, 0, 7, 2**31, 2**70, 1.5, "", "pkl", "\ud800", [], [[]], {}]
    refused = 0
    for _ in range(300):
        index = holder = json.loads(intact)
        while True:
            key = luck.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not holder[key] or not isinstance(holder[key], dict | list) or luck.random() < 0.1:
                break
            holder = holder[key]
        holder[key] = luck.choice(values)
        path.write_text(json.dumps(index))
        refused += read_or_refuse(tmp_path) is None
    assert refused > 150


@pytest.mark.parametrize("protocol", [2, 4, 5])
def test_a_mutated_pickle_is_refused_or_gives_its_stored_bytes(tmp_path, protocol):
    array = np.arange(1, 13, dtype="<u2").reshape(3, 4)
    intact, luck = pickle.dumps(array, protocol), random.Random(0)
    at = intact.index(array.tobytes())
    around_elements = [*range(at), *range(at + array.nbytes, len(intact))]
    pickles = [mutated(intact, luck, around_elements) for _ in range(2000)]
    dataset = RecordDataset(write_mds(tmp_path, {"x": "pkl"}, [{"x": data} for data in pickles]))
    refused = 0
    for index in range(len(dataset)):
        try:
            assert sorted(dataset[index]["x"].tobytes()) == sorted(array.tobytes())
        except ValueError as error:
            assert f"record {index} of" in str(error)
            refused += 1
    assert 1000 < refused < 2000


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="needs a cap on memory")
def test_outsize_claims_are_refused_under_a_cap_on_memory(tmp_path):
    huge = struct.pack("<Q", 2**40)
    claims = {
        "ndarray": b"\x22\x0b" + huge * 2,
        "pkl": b"\x80\x05\x96" + huge,
        "pil": struct.pack("<3I", 60_000, 60_000, 3) + b"RGB",
        "list[png]": struct.pack("<2I", 0, 2**32 - 1),
    }
    for number, (encoding, value) in enumerate(claims.items()):
        write_mds(tmp_path / f"claim{number}", {"x": encoding}, [{"x": value}])
    for codec in ("zstd", "gz:1", "bz2:1", "br:1", "snappy"):  # Each decodes to more than is said.
        folder = write_mds(
            tmp_path / codec, {"x": "bytes"}, [{"x": bytes(8 << 20)}], compression=codec
        )
        edit_shard(folder, raw_data={"basename": "shard.00000.mds", "bytes": 500_000})
    script = """
        import pathlib, resource, sys, psutil
        from fastloader import RecordDataset
        datasets = [RecordDataset(folder) for folder in pathlib.Path(sys.argv[1]).iterdir()]
        cap = psutil.Process().memory_info().vms + (200 << 20)
        resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
        for dataset in datasets:
            try:
                dataset[0]
            except (OSError, ValueError):
                print("refused")
    """
    command = [sys.executable, "-c", textwrap.dedent(script), tmp_path]
    assert subprocess.check_output(command, text=True, timeout=60).split() == ["refused"] * 9
