"""NumPy's formats, joined files, and files and names as people really make them."""

import copy
import pickle
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from array_cases import (
    assert_reads_like,
    assert_same,
    numbered,
    pick,
    random_dtype,
    random_shape,
    random_values,
    write_chunked,
)
from loader_kit import read_counters

import fastloader

VALUES = numbered(6, 4)


@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_numpy_files(tmp_path, save):
    for seed in range(40):
        rng = np.random.default_rng(seed)
        shape = pick(rng, [(), (0, 2), (700, 3, 2), (3, 40, 900), *[random_shape(rng)] * 4])
        values = np.asarray(random_values(rng, shape, random_dtype(rng)), order=pick(rng, "CF"))
        with open(tmp_path / str(seed), "wb") as file:
            save(file, values)
        array = fastloader.open(tmp_path / str(seed))
        assert array.native
        assert_reads_like(array, values, rng)


@pytest.mark.filterwarnings("ignore:Stored array in format")
@pytest.mark.parametrize("dtype", [">U3", "S2", "M8[s]", [("é€", ">i2"), ("b", "f4", 2)]], ids=str)
def test_numpy_files_of_other_things_than_numbers(tmp_path, dtype):
    values = VALUES.astype(dtype)
    np.save(tmp_path / "a.npy", values)
    assert_reads_like(fastloader.open(tmp_path / "a.npy"), values, np.random.default_rng(0))


def test_an_archive_with_another_compression(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_LZMA) as archive,
        archive.open("x.npy", "w") as file,
    ):
        np.save(file, np.asfortranarray(VALUES))
    array = fastloader.open(tmp_path / "a.npz")
    assert not array.native
    assert_reads_like(array, VALUES, np.random.default_rng(0))


def test_only_the_needed_bytes_of_a_plain_file_are_read(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((50, 20, 4096), "u1"))
    array = fastloader.open(tmp_path / "a.npy")
    assert array[[3, 40], 5].nbytes + array[:, 2:4].nbytes == read_counters(array)["bytes_read"]


def test_arrays_in_memory_are_read_where_they_lie():
    rng = np.random.default_rng(0)
    base = random_values(rng, (9, 8, 7), ">f4")
    for view in (base, base[::-2, :, 1], base.T, np.broadcast_to(base[0], (3, 8, 7))):
        array = fastloader.open(view)
        base += 1
        assert_reads_like(array, view, rng)
    assert_same(fastloader.open(torch.arange(5))[...], np.arange(5))


def test_files_of_any_format_join_in_natural_order(tmp_path):
    parts = [numbered(rows, 4) + 100 * rows for rows in (3, 0, 5, 7, 2)]
    np.save(tmp_path / "part1.npy", parts[0].astype(">i4"))
    np.save(tmp_path / "part2.npy", np.array([]))
    write_chunked(tmp_path / "part9.H5", parts[2], 2)
    np.savez_compressed(tmp_path / "part10.npz", parts[3])
    write_chunked(tmp_path / "part100.h5", parts[4], 2, scaleoffset=0)
    (tmp_path / ".DS_Store").write_bytes(b"\0\0\0\1Bud1")
    (tmp_path / "._part1.npy").write_bytes(b"\0\5\26\7")
    rng = np.random.default_rng(0)
    assert_reads_like(fastloader.open(tmp_path / "*"), np.concatenate(parts), rng, 40)
    listed = [tmp_path / "part10.npz", fastloader.open(tmp_path / "part1.npy")]
    assert_reads_like(fastloader.open(listed), np.concatenate([parts[3], parts[0]]), rng)


def test_parts_that_do_not_agree_are_named(tmp_path):
    np.save(tmp_path / "a.npy", VALUES)
    for other in (VALUES[:, :2], VALUES.astype("f4")):
        np.save(tmp_path / "b.npy", other)
        with pytest.raises(ValueError, match=r"a\.npy.*b\.npy"):
            fastloader.open(tmp_path / "*.npy")


@pytest.mark.posix
def test_paths_as_people_write_them(tmp_path, monkeypatch):
    folder = tmp_path / "mes données [1]"
    folder.mkdir()
    path = write_chunked(folder / "été.NPY", VALUES, 2)
    (folder / "link").symlink_to(path)
    monkeypatch.setenv("HOME", str(folder))
    monkeypatch.chdir(folder)
    sources = [path, str(path), bytes(path), "~/été.NPY", "link", "*.NPY", f"file://{path}"]
    arrays = [fastloader.open(source, key) for source in sources for key in (None, "x", "/x")]
    monkeypatch.chdir(tmp_path)
    for array in arrays:
        assert_same(array[...], VALUES)


def write_zarr(folder):
    folder.mkdir(parents=True)
    metadata = (
        '{"zarr_format": 2, "shape": [6, 4], "chunks": [6, 4], "dtype": "<i4",\r\n'
        '"compressor": null, "filters": null, "order": "C", "fill_value": 0}\r\n'
    )
    (folder / ".zarray").write_bytes(metadata.encode("utf-8-sig"))
    (folder / "0.0").write_bytes(VALUES.tobytes())


def test_zarr_with_a_byte_order_mark_and_litter(tmp_path):
    write_zarr(tmp_path / "a.zarr/x")
    (tmp_path / "a.zarr/.zgroup").write_text('{"zarr_format": 2}')
    (tmp_path / "a.zarr/.DS_Store").write_bytes(b"\0")
    (tmp_path / "a.zarr/notes.txt").write_text("hello")
    for name, key in [("a.zarr/", None), ("a.zarr", "/x"), ("a.zarr/x/", None), ("*.zarr/", "x/")]:
        assert_same(fastloader.open(f"{tmp_path}/{name}", key)[...], VALUES)


@pytest.mark.parametrize("kind", ["hdf5", "npz", "zarr"])
def test_several_arrays_are_listed(tmp_path, kind):
    path = tmp_path / "a.npz"
    if kind == "npz":
        np.savez(path, first=VALUES, second=VALUES)
    elif kind == "hdf5":
        with h5py.File(path, "w") as file:
            file["first"] = file["group/second"] = VALUES
    else:
        write_zarr(path / "first")
        write_zarr(path / "second")
        (path / ".zgroup").write_text('{"zarr_format": 2}')
    with pytest.raises(ValueError, match=r"'first', '(group/)?second'"):
        fastloader.open(path)
    with pytest.raises(KeyError, match=r"no array 'third'.*'first'"):
        fastloader.open(path, "third")


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"", "empty"),
        (b"hello, world", "no known format"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS"),
        (b"CDF\x01" + bytes(28), "NetCDF-3"),
        (b"MATLAB 5.0 MAT-file" + bytes(200), "older than version 7.3"),
    ],
)
def test_other_files_are_called_what_they_are(tmp_path, contents, message):
    (tmp_path / "data.h5").write_bytes(contents)
    with pytest.raises(OSError, match=rf"data\.h5.*{message}"):
        fastloader.open(tmp_path / "data.h5")


@pytest.mark.parametrize(
    ("name", "what", "reader"),
    [
        ("a.tar", "a tar file", "RecordDataset"),
        ("a.array_record", "an ArrayRecord file", "RecordDataset"),
        ("mds", "an MDS dataset", "RecordDataset"),
        ("mds/index.json", "an MDS dataset", "RecordDataset"),
        ("a.h5", "an HDF5 file", "open"),
        ("a.npy", r"a \.npy file", "open"),
        ("a.npz", r"a \.npz", "open"),
        ("a.zarr", "a Zarr store", "open"),
    ],
)
def test_the_wrong_reader_names_the_format_and_the_right_one(name, what, reader):
    wrong = fastloader.RecordDataset if reader == "open" else fastloader.open
    with pytest.raises(OSError, match=rf"it is {what}.*fastloader\.{reader}"):
        wrong(Path(__file__).parents[1] / "released" / "files" / name)


def test_sources_that_are_not_there(tmp_path):
    for name in ("missing.h5", "*.h5"):
        with pytest.raises(FileNotFoundError, match=r"\.h5"):
            fastloader.open(tmp_path / name)
    with pytest.raises(OSError, match="not a Zarr store"):
        fastloader.open(tmp_path)
    with pytest.raises(ValueError, match="empty"):
        fastloader.open([])
    with pytest.raises(TypeError, match="Cannot open a int"):
        fastloader.open(3)


def test_pickles_in_numpy_files_are_not_run(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    with pytest.raises(ValueError, match="pickled"):
        fastloader.open(tmp_path / "a.npy")


def test_a_missing_plugin_is_named_with_its_install_command(tmp_path, monkeypatch):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", (4,), "i4", compression=32099, allow_unknown_filter=True)
    monkeypatch.setitem(sys.modules, "hdf5plugin", None)
    with pytest.raises(ImportError, match="pip install hdf5plugin"):
        fastloader.open(tmp_path / "a.h5")


def test_an_array_can_be_copied_and_used_as_numpy_does(tmp_path):
    array = fastloader.open(
        write_chunked(tmp_path / "a.h5", VALUES, 2), cache=fastloader.Cache("1MB")
    )
    for same in (array, copy.deepcopy(array), pickle.loads(pickle.dumps(array))):
        assert (len(same), same.shape, same.chunks, same.dtype) == (6, (6, 4), (2, 4), "i4")
        assert_same(np.asarray(same), VALUES)
        assert_same(np.stack(list(same)), VALUES)
        assert_same(same[torch.tensor([4, 1])], VALUES[[4, 1]])
    for key in (6, -7, 2**70, [6], (0, 4), (0, 0, 0), 1.5, "x"):
        with pytest.raises(IndexError):
            array[key]
