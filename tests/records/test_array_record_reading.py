import pickle
from pathlib import Path

import numpy as np
import pytest
import torch
from record_writers import array_record_module, assert_same, write_array_record, write_mds

from fastloader import Cache, RecordDataset

PUBLIC = Path(__file__).parents[2].parent / "shared" / "public-files" / "arrayrecord"
CODECS = ["uncompressed", "zstd:1", "brotli:1", "snappy"]


def records_across_blocks():
    rng = np.random.default_rng(0)
    sizes = [*range(70), 0, 0, 65_400, 200_000, 1_500_000, *rng.integers(0, 9000, 60)]
    return [rng.integers(0, 7, size, np.uint8).tobytes() for size in sizes]


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("group_size", [1, 3, 65536])
def test_records_read_as_written(tmp_path, codec, group_size):
    records = records_across_blocks()
    path = write_array_record(tmp_path / "a", records, f"group_size:{group_size},{codec}")
    order = np.random.default_rng(1).permutation(len(records)).tolist()
    assert RecordDataset(path).__getitems__(order) == [records[i] for i in order]


@pytest.mark.parametrize("codec", ["uncompressed", "zstd"])
def test_chunks_may_start_anywhere_near_the_header_of_a_block(tmp_path, codec):
    rng = np.random.default_rng(0)
    for first_bytes in range(65_360, 65_440, 1 if codec == "uncompressed" else 3):
        records = [rng.bytes(first_bytes), b"second", b"third"]
        path = write_array_record(tmp_path / "a", records, f"group_size:1,{codec}")
        assert list(RecordDataset(path)) == records


@pytest.mark.parametrize(
    "options",
    [
        "",
        "group_size:2,pad_to_block_boundary:true",
        "group_size:1,uncompressed,pad_to_block_boundary:true",
        "group_size:4,zstd:3,window_log:27",
        "group_size:5,max_parallelism:2",
    ],
)
def test_the_writers_other_options_read(tmp_path, options):
    records = records_across_blocks()[60:80]
    assert list(RecordDataset(write_array_record(tmp_path / "a", records, options))) == records


def test_a_group_may_have_more_records_than_bytes(tmp_path):
    path = write_array_record(tmp_path / "a", [b""] * 70_000 + [b"x"], "group_size:65536,zstd")
    dataset = RecordDataset(path)
    assert (len(dataset), dataset[65_535], dataset[-1]) == (70_001, b"", b"x")


@pytest.mark.skipif(not PUBLIC.exists(), reason="needs the public files")
def test_the_public_file_reads_as_in_its_library():
    (path,) = PUBLIC.glob("*/*")
    assert (
        list(RecordDataset(path)) == array_record_module().ArrayRecordReader(str(path)).read_all()
    )


@pytest.mark.parametrize("dtype", ["f4", ">i2", "u1", "?", [("a", "i4"), ("b", "f2")]])
def test_records_are_arrays_given_a_dtype(tmp_path, dtype):
    arrays = [np.arange(12 * n).reshape(n, 4, 3).astype(dtype) for n in (2, 2, 5)]
    path = write_array_record(tmp_path / "a", arrays)
    assert_same(RecordDataset(path, dtype=dtype, shape=(2, 4, 3))[1], arrays[1])
    assert_same(list(RecordDataset(path, dtype=dtype, shape=(-1, 4, 3))), arrays)
    assert_same(RecordDataset(path, dtype=dtype)[2], arrays[2].ravel())
    assert RecordDataset(path, dtype=dtype)[0].flags.writeable


def test_a_record_of_another_size_is_named(tmp_path):
    path = write_array_record(tmp_path / "a", [bytes(8), bytes(10)])
    with pytest.raises(ValueError, match=r"record 1 of '.*/a': it has 10 bytes.* need 8\."):
        RecordDataset(path, dtype=torch.float32, shape=2)[1]
    with pytest.raises(ValueError, match="need a multiple of 4"):
        RecordDataset(path, dtype="f4")[1]


def test_a_folder_or_a_glob_of_files_joins_them(tmp_path):
    for number in range(11):
        records = [b"%d" % number] * (number != 4)
        write_array_record(tmp_path / f"train.ARRAY_RECORD-{number}", records)
    (tmp_path / "dataset_info.json").write_text("{}")
    (tmp_path / "._train.ARRAY_RECORD-1").write_bytes(b"\0\5\x16\7")
    expected = [b"%d" % number for number in range(11) if number != 4]
    assert list(RecordDataset(tmp_path)) == expected
    assert list(RecordDataset(tmp_path / "*RECORD-*")) == expected


@pytest.mark.parametrize("codec", ["uncompressed", "zstd"])
def test_a_rewritten_file_is_read_anew(tmp_path, codec):
    path = write_array_record(tmp_path / "a", [b"old", b"older"], f"group_size:2,{codec}")
    dataset = RecordDataset(path, cache=Cache("1MiB"))
    assert dataset[0] == b"old"
    write_array_record(path, [b"new", b"newer"], f"group_size:2,{codec}")
    assert list(dataset) == [b"new", b"newer"]


def test_a_group_larger_than_the_cache_reads(tmp_path):
    records = [bytes([i]) * 300_000 for i in range(8)]
    dataset = RecordDataset(
        write_array_record(tmp_path / "a", records, "group_size:8"), cache=Cache("1MiB")
    )
    assert list(pickle.loads(pickle.dumps(dataset))) == records


def test_what_does_not_apply_is_refused(tmp_path):
    path = write_array_record(tmp_path / "a", [b"x"], "group_size:1,transpose")
    with pytest.raises(ValueError, match="'transpose' option"):
        RecordDataset(path)[0]
    with pytest.raises(ValueError, match="no columns"):
        RecordDataset(path, columns=["x"])
    with pytest.raises(ValueError, match="needs the records' dtype"):
        RecordDataset(path, random_window=2)
    with pytest.raises(ValueError, match=r"cannot mix ArrayRecord .* and MDS"):
        RecordDataset([path, write_mds(tmp_path / "b", {"x": "int"}, [{"x": 1}])])


def test_brotli_with_a_large_window_reads(tmp_path):
    records = [bytes([number]) * 1000 for number in range(5)]
    path = write_array_record(tmp_path / "a", records, "group_size:5,brotli:6,window_log:26")
    assert RecordDataset(path).__getitems__(range(5)) == records
