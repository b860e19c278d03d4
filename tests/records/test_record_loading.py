import shutil

import numpy as np
import pytest
import torch
from loader_kit import read_counters
from record_writers import EPISODE_COLUMNS, assert_same, episode, write_array_record, write_mds
from torch.utils.data import ConcatDataset, Subset

from fastloader import Cache, ChunkShuffleSampler, Convert, DataLoader, RecordDataset
from fastloader.shortcuts.own_datasets import why_not_native


def assert_as_torch(dataset, **options):
    def batches(loader_type, **more):
        torch.manual_seed(0)
        return list(loader_type(dataset, batch_size=4, shuffle=True, **more))

    assert_same(batches(DataLoader, num_workers=2, **options), batches(torch.utils.data.DataLoader))


def is_native(dataset):
    return why_not_native(dataset) is None


@pytest.mark.parametrize("compression", [None, "zstd", "bz2"])
def test_numeric_columns_load_natively_as_torch_collates_them(tmp_path, compression):
    columns = EPISODE_COLUMNS | {"half": "float16", "pair": "ndarray:int8:2", "unit": "pkl"}
    more = {"half": 0.5, "pair": np.int8([1, -2]), "unit": np.array(1j)}
    samples = [episode(number) | more for number in range(22)]
    write_mds(tmp_path, columns, samples, compression=compression, size_limit=40_000)
    dataset = RecordDataset(tmp_path)
    assert is_native(dataset)
    assert_as_torch(dataset)
    assert_as_torch(ConcatDataset([Subset(dataset, [5, 3, -1]), dataset]))


@pytest.mark.parametrize("options", ["group_size:1,uncompressed", "group_size:1", "group_size:4"])
@pytest.mark.parametrize("transform", [None, Convert(dtype="f4", scale=0.5, channels_first=True)])
def test_array_records_load_natively(tmp_path, options, transform):
    arrays = np.random.default_rng(0).integers(0, 256, (10, 500, 400, 3), np.uint8)
    path = write_array_record(tmp_path / "a", arrays, options)
    dataset = RecordDataset(path, dtype="u1", shape=arrays.shape[1:], transform=transform)
    assert is_native(dataset)
    assert_as_torch(dataset)


def test_convert_scales_windows_natively(tmp_path):
    write_mds(tmp_path, EPISODE_COLUMNS, map(episode, range(6)))
    transform = {"frames": Convert(dtype="float32", scale=1 / 255)}
    dataset = RecordDataset(tmp_path, random_window=8, transform=transform)
    assert is_native(dataset)
    (batch,) = DataLoader(dataset, batch_size=6, num_workers=1)
    for number, start in enumerate(batch["action"][:, 0, 1].int()):
        pixels = episode(number)["frames"][start : start + 8]
        assert_same(batch["frames"][number].numpy(), pixels.astype("f4") * np.float32(1 / 255))


class Labelled(RecordDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)["id"] * 2


def take_id(sample):
    return sample["id"]


def test_python_is_used_where_it_is_needed(tmp_path):
    samples = [{"id": number, "text": str(number)} for number in range(9)]
    write_mds(tmp_path, {"id": "int", "text": "json"}, samples, compression="zstd")
    assert "'text' is decoded in Python" in why_not_native(RecordDataset(tmp_path))
    assert_as_torch(RecordDataset(tmp_path))
    assert_as_torch(RecordDataset(tmp_path, columns=["id"], transform=take_id))
    assert next(
        iter(DataLoader(Labelled(tmp_path, columns=["id"]), 3, num_workers=1))
    ).tolist() == [0, 2, 4]


def test_spawned_workers_share_the_cache(tmp_path):
    write_array_record(tmp_path / "a", [bytes([i]) * 999 for i in range(40)], "group_size:20")
    dataset = RecordDataset(tmp_path / "a")
    assert dataset[0] == bytes(999)
    assert_as_torch(dataset, multiprocessing_context="spawn")
    assert read_counters(dataset)["cache_misses"] == 2


def test_records_of_other_shapes_leave_the_native_lane(tmp_path):
    arrays = [np.ones(2, "f4"), np.ones((1, 2), "f4"), np.ones(2, "i4"), np.ones(5, "f4")]
    dataset = RecordDataset(write_mds(tmp_path, {"x": "ndarray"}, [{"x": a} for a in arrays]))
    loader = DataLoader(dataset, num_workers=2)
    with pytest.warns(UserWarning, match="record . of .*differs from the first") as caught:
        assert_same([batch["x"][0].numpy() for batch in loader], arrays)
    assert len([w for w in caught if "natively" in str(w.message)]) == 1
    assert sum(loader.stats().native_fallbacks.values()) == 3
    assert "1 batches: Cannot read record 3" in str(loader.stats())


def test_a_persistent_worker_reads_records_that_were_added(tmp_path):
    path = write_array_record(tmp_path / "a", [b"old"])
    loader = DataLoader(
        RecordDataset(path), None, sampler=[0], num_workers=1, persistent_workers=True
    )
    assert list(loader) == [b"old"]
    write_array_record(path, [b"new", b"added"])
    loader.sampler[:] = [1]
    assert list(loader) == [b"added"]


@pytest.mark.parametrize("options", [{}, {"worker_mode": "process"}, {"persistent_workers": True}])
def test_files_replaced_between_epochs_are_read_anew(tmp_path, options):
    def write(ids):
        shutil.rmtree(tmp_path / "a", ignore_errors=True)
        return write_mds(tmp_path / "a", {"id": "int"}, [{"id": i} for i in ids], compression="gz")

    with DataLoader(RecordDataset(write([1, 2])), 8, num_workers=1, **options) as loader:
        assert [batch["id"].tolist() for batch in loader] == [[1, 2]]
        write([7, 8, 9])
        assert [batch["id"].tolist() for batch in loader] == [[7, 8, 9]]


@pytest.mark.parametrize("mode", ["auto", "process"])
def test_the_sampler_decodes_each_shard_once_in_a_small_cache(tmp_path, mode):
    samples = [episode(number, steps=100) for number in range(480)]
    write_mds(tmp_path, EPISODE_COLUMNS, samples, compression="zstd", size_limit=410_000)
    dataset = RecordDataset(tmp_path, cache=Cache("3.5MB"))
    sampler = ChunkShuffleSampler(dataset)
    assert 4 <= sampler.buffer_chunks <= 8
    with DataLoader(dataset, 4, sampler=sampler, num_workers=2, worker_mode=mode) as loader:
        assert sorted(int(i) for batch in loader for i in batch["id"]) == list(range(480))
    stored_bytes = sum(path.stat().st_size for path in tmp_path.glob("*.zstd"))
    assert stored_bytes <= read_counters(dataset)["bytes_read"] <= 1.05 * stored_bytes
    with pytest.warns(UserWarning, match="ChunkShuffleSampler"):
        iter(DataLoader(dataset, 4, shuffle=True))


@pytest.mark.parametrize("dtype", ["u1", "u2", "i2"])
@pytest.mark.parametrize("channels", [1, 3, 11])
def test_large_samples_convert_exactly_at_any_alignment(tmp_path, dtype, channels):
    rng = np.random.default_rng(0)
    arrays = rng.integers(-(2**15), 2**15, (8, 16_387, channels)).astype(dtype)
    scale, offset = rng.normal(size=(2, channels)).astype("f4")
    path = write_array_record(tmp_path / "a", arrays)
    for transform, expected in [
        (Convert(dtype="f4"), arrays.astype("f4")),
        (Convert(scale=scale, offset=offset), arrays.astype("f4") * scale + offset),
    ]:
        dataset = RecordDataset(path, dtype=dtype, shape=arrays.shape[1:], transform=transform)
        assert_same(next(iter(DataLoader(dataset, 8, num_workers=1))).numpy(), expected)
