"""The readers among each system's paths, open files and memory."""

import ctypes
import io
import os
import shutil
import sys
import tarfile

import h5py
import numpy as np
import pytest
from loader_kit import SPAWN, eventually

import fastloader
from fastloader import _core, system
from fastloader.readers.formats import codecs, hdf5_index

VALUES = np.arange(40 * 3000, dtype=np.int32).reshape(40, 3000)
on_windows = pytest.mark.skipif(sys.platform != "win32", reason="of Windows")


def write_npy(path, values):
    np.save(path, values)


def write_hdf5(path, values):
    with h5py.File(path, "w") as file:
        file.create_dataset("x", data=values, chunks=(3, 1000), compression="gzip", shuffle=True)


def write_zarr(path, values):
    zarr = pytest.importorskip("zarr")
    zarr.open(str(path), mode="w", shape=values.shape, chunks=(3, 1000), dtype="i4")[:] = values


WRITERS = {"a.npy": write_npy, "a.h5": write_hdf5, "a.zarr": write_zarr}


def read_natively(loader):
    values = np.concatenate([batch for (batch,) in loader])
    assert loader.stats().lane == "native"
    return values


@pytest.mark.parametrize("name", WRITERS)
def test_an_idle_reader_lets_its_file_be_replaced_and_its_folder_be_moved(tmp_path, name):
    (folder := tmp_path / "schön 数据 🌍 [v2]").mkdir()
    WRITERS[name](folder / name, VALUES)
    array = fastloader.open(folder / name)
    with fastloader.DataLoader(fastloader.ArrayDataset(array), 8, num_workers=2) as loader:
        np.testing.assert_array_equal(read_natively(loader), VALUES)
        WRITERS[name](tmp_path / name, -VALUES)
        if name.endswith(".zarr"):
            shutil.rmtree(folder / name)
        os.replace(tmp_path / name, folder / name)
        np.testing.assert_array_equal(read_natively(loader), -VALUES)
        np.testing.assert_array_equal(array[5], -VALUES[5])
        shutil.rmtree(folder.rename(tmp_path / "moved"))


def test_an_idle_reader_of_records_lets_its_shard_be_deleted(tmp_path):
    with tarfile.open(tmp_path / "ü.tar", "w") as archive:
        for number in range(6):
            member = tarfile.TarInfo(f"{number}.bin")
            member.size = 1
            archive.addfile(member, io.BytesIO(bytes([number])))
    dataset = fastloader.RecordDataset(tmp_path / "*.tar")
    with fastloader.DataLoader(dataset, 6, num_workers=1, worker_mode="thread") as loader:
        assert b"".join(next(iter(loader))["bin"]) == bytes(range(6))
        (tmp_path / "ü.tar").unlink()


def test_each_way_to_write_a_path(tmp_path, monkeypatch):
    for number, part in enumerate(np.split(VALUES, 2)):
        (tmp_path / f"é {number}").mkdir()
        np.save(tmp_path / f"é {number}" / "x.npy", part)
    monkeypatch.chdir(tmp_path)
    root, top, *rest = tmp_path.parts
    patterns = [os.path.join("*", "x.npy"), "./é {0..1}/x.npy", tmp_path / "**" / "*.npy"]
    patterns += [
        os.path.join(root, top + "*", *rest, "é ?", "x.npy"),
        tmp_path.as_uri() + "/*/x.npy",
    ]
    patterns.append([(tmp_path / f"é {number}" / "x.npy").as_uri() for number in (0, 1)])
    if sys.platform == "win32":
        patterns += [rf"\\?\{tmp_path}\*\x.npy", rf"{tmp_path.drive}*\x.npy"]
        patterns += [
            str(tmp_path)[2:] + r"\*/x.npy",
            tmp_path.as_posix().replace(":", ":/") + "/*/*",
        ]
    for pattern in patterns:
        np.testing.assert_array_equal(fastloader.open(pattern)[:], VALUES, str(pattern))


def test_a_lone_surrogate_in_a_name(tmp_path):
    try:
        np.save(path := tmp_path / "\udce9.npy", VALUES)
    except OSError:
        pytest.skip("this file system refuses such a name")
    np.testing.assert_array_equal(fastloader.open(path)[3:5], VALUES[3:5])


def test_reading_apart_leaves_the_owners_offset_alone(tmp_path):
    (tmp_path / "a").write_bytes(b"\r\n\x1a" + bytes(range(100)))
    with open(tmp_path / "a", "rb", buffering=0) as owner:
        owner.seek(13)
        with system.read_apart(owner.fileno()) as apart:
            assert apart.read(4) == b"\r\n\x1a\0"
        assert owner.read(1) == bytes([10])


def test_a_helper_lists_a_large_index(tmp_path, monkeypatch):
    monkeypatch.setattr(hdf5_index, "QUICK_CHUNKS", 1)
    monkeypatch.setattr(hdf5_index, "_SHARED_CHUNKS", 1)
    write_hdf5(tmp_path / "ü.h5", VALUES)
    array = fastloader.open(tmp_path / "ü.h5")
    np.testing.assert_array_equal(array[1], VALUES[1])
    index = array._parts[0].index
    assert index._block and eventually(lambda: index.is_ready and not hdf5_index._helpers, 60)
    np.testing.assert_array_equal(array[:], VALUES)
    (tmp_path / "ü.h5").unlink()


def test_the_codecs_are_native():
    assert codecs.load_libraries()
    assert not codecs.first_missing(codec for codec, it in codecs.TABLE.items() if it.library)


def test_the_jpeg_library_gives_pillows_pixels():
    pytest.importorskip("PIL")
    from fastloader.shortcuts.pillow import traits

    assert traits.libjpeg() is not None and traits.pass_order() is not None


def regions(start, size_bytes):
    """The address, size and whether it is committed, of each part of a view."""
    info = (ctypes.c_uint64 * 6)()
    for _ in range(1000):
        ctypes.windll.kernel32.VirtualQuery(ctypes.c_void_p(start), info, ctypes.sizeof(info))
        size = min(info[3], size_bytes)
        yield start, size, info[4] & 0xFFFFFFFF == 0x1000
        start, size_bytes = start + size, size_bytes - size
        if not size_bytes:
            return


@pytest.mark.slow
def test_workers_share_one_cache_which_commits_only_what_it_uses(tmp_path):
    values = np.arange(12_000 * 32, dtype=np.int32).reshape(12_000, 32)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=values, chunks=(2, 32), compression="gzip")
    cache = fastloader.Cache("4GiB")
    dataset = fastloader.ArrayDataset(fastloader.open(tmp_path / "a.h5", cache=cache))
    options = {"num_workers": 2, "worker_mode": "process", "multiprocessing_context": SPAWN}
    with fastloader.DataLoader(dataset, 101, shuffle=True, **options) as loader:
        rows = np.concatenate([batch for (batch,) in loader])
        assert loader.stats().read_amplification < 1.1
    np.testing.assert_array_equal(rows[rows[:, 0].argsort()], values)
    if sys.platform == "win32":
        block = cache._block.core.words()
        parts = list(regions(block.ctypes.data, block.nbytes))
        assert sum(size for _, size, is_committed in parts if is_committed) < 16 << 20
        # Windows would have crashed where Wine lets a write through.
        for start, size, is_committed in parts:
            address, size = ctypes.c_void_p(start), min(size, 8 << 20)
            if not (is_committed or ctypes.windll.kernel32.IsBadReadPtr(address, size)):
                assert not any(ctypes.string_at(start, size))


@on_windows
def test_a_shortage_of_shared_memory_is_explained():
    with pytest.raises(OSError, match="shared memory"):
        _core.SharedBlock(1 << 52, False)
