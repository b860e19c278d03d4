"""HDF5 files that h5py writes, against what h5py reads."""

import ctypes
import pickle
import time

import h5py
import numpy as np
import pytest
from array_cases import (
    assert_loads_like,
    assert_reads_like,
    assert_same,
    numbered,
    pick,
    random_chunks,
    random_dtype,
    random_shape,
    random_values,
    write_chunked,
)
from loader_kit import read_counters

import fastloader
from fastloader.readers.formats import hdf5_index


def plugin(name, *args):
    return dict(getattr(pytest.importorskip("hdf5plugin"), name)(*args))


FILTERS = {
    "none": lambda rng: {},
    "gzip": lambda rng: {"compression": "gzip"},
    "lzf": lambda rng: {"compression": "lzf"},
    "zstd": lambda rng: plugin("Zstd"),
    "lz4": lambda rng: plugin("LZ4", pick(rng, [0, 64])),
    "blosc": lambda rng: plugin(
        "Blosc", pick(rng, ["lz4", "zstd", "zlib", "blosclz"]), 5, int(rng.integers(3))
    ),
    "blosc2": lambda rng: plugin("Blosc2"),
}


def check(path, rng, key="x", native=True):
    array = fastloader.open(path, key)
    assert array.native == native
    with h5py.File(path) as file:
        assert_reads_like(array, file[key][...], rng)


@pytest.mark.slow
@pytest.mark.parametrize("name", FILTERS)
def test_chunked_datasets(tmp_path, name):
    for seed in range(25):
        rng = np.random.default_rng(seed)
        shape, dtype, path = random_shape(rng), random_dtype(rng), tmp_path / f"{seed}.h5"
        options = {
            "libver": pick(rng, ["earliest", "latest"]),
            "userblock_size": pick(rng, [0, 1024]),
        }
        with h5py.File(path, "w", **options) as file:
            dataset = file.create_dataset(
                "x",
                shape,
                dtype,
                chunks=random_chunks(rng, shape),
                maxshape=pick(rng, [None, (None, *shape[1:]), (None,) * len(shape)]),
                shuffle=name != "blosc2" and rng.random() < 0.5,
                fletcher32=rng.random() < 0.3,
                fillvalue=pick(rng, [None, dtype.type(1)]),
                **FILTERS[name](rng),
            )
            written = slice(pick(rng, [None, shape[0] // 2]))
            dataset[written] = random_values(rng, shape, dtype)[written]
        check(path, rng)


@pytest.mark.parametrize("layout", ["contiguous", "compact", "unwritten", "scalar", "empty"])
def test_other_layouts(tmp_path, layout):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        shape = {"scalar": (), "empty": (0, 3)}.get(layout, random_shape(rng, 7))
        dtype, path = random_dtype(rng), tmp_path / f"{seed}.h5"
        properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
        if layout == "compact":
            properties.set_layout(h5py.h5d.COMPACT)
        with h5py.File(path, "w", userblock_size=pick(rng, [0, 1024])) as file:
            dataset = file.create_dataset(
                "x", shape, dtype, fillvalue=dtype.type(1), dcpl=properties
            )
            if layout != "unwritten":
                dataset[...] = random_values(rng, shape, dtype)
        check(path, rng)


def write_virtual(file, folder):
    write_chunked(folder / "source.h5", numbered(6, 4), 2)
    layout = h5py.VirtualLayout((8, 4), "i4")
    layout[:6] = h5py.VirtualSource("source.h5", "x", (6, 4))
    file.create_virtual_dataset("x", layout, fillvalue=-1)


def write_narrow_integers(file, folder):
    narrow = h5py.h5t.STD_I16LE.copy()
    narrow.set_precision(12)
    h5py.h5d.create(file.id, b"x", narrow, h5py.h5s.create_simple((9,)))
    file["x"][...] = np.arange(-4, 5)


def write_unfiltered_edges(file, folder):
    properties = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    properties.set_chunk((4,))
    properties.set_shuffle()
    address = fastloader._core.library_symbol(h5py.defs.__file__.encode(), "H5Pset_chunk_opts")
    assert (
        ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_int64, ctypes.c_uint)(address)(properties.id, 2)
        >= 0
    )
    h5py.h5d.create(file.id, b"x", h5py.h5t.STD_I32LE, h5py.h5s.create_simple((10,)), properties)
    file["x"][...] = np.arange(10)


def creating(values, **options):
    return lambda file, folder: file.create_dataset("x", data=values, **options)


RECORDS = np.array([(n, n / 2) for n in range(9)], [("a", "i2"), ("b", ">f8")])
THROUGH_THE_LIBRARY = {
    "virtual": write_virtual,
    "12-bit integers": write_narrow_integers,
    "unfiltered edges": write_unfiltered_edges,
    "scaleoffset": creating(numbered(9, 5), chunks=(4, 2), scaleoffset=0),
    "compound": creating(RECORDS),
    "compound, compressed": creating(RECORDS, chunks=(4,), compression="gzip"),
    "fixed strings": creating(np.array([b"ab", b"c", b""])),
    "strings": creating(np.array(["ab", "c", "", "é"], object), dtype=h5py.string_dtype()),
    "later axis unlimited": creating(numbered(4, 9), chunks=(2, 2), maxshape=(4, None)),
    "array elements": lambda file, _: file.create_dataset("x", (5,), np.dtype(("i4", (3,)))),
    "external storage": lambda file, folder: file.create_dataset(
        "x", data=numbered(5, 2), external=str(folder / "raw.bin")
    ),
}


@pytest.mark.parametrize("kind", THROUGH_THE_LIBRARY)
def test_what_is_not_native_has_the_same_values(tmp_path, kind):
    with h5py.File(tmp_path / "a.h5", "w", libver="latest") as file:
        THROUGH_THE_LIBRARY[kind](file, tmp_path)
    check(tmp_path / "a.h5", np.random.default_rng(0), native=False)


def test_links_are_followed(tmp_path):
    write_chunked(tmp_path / "other.h5", numbered(6, 4), 2)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = np.zeros(3)
        file["soft"] = h5py.SoftLink("/x")
        file["outside"] = h5py.ExternalLink("other.h5", "/x")
    for key in ("soft", "outside"):
        check(tmp_path / "a.h5", np.random.default_rng(0), key)


@pytest.mark.parametrize("options", [{}, {"swmr": True}, {"locking": False}])
def test_an_open_dataset_is_native_and_outlives_its_file_object(tmp_path, options):
    path = write_chunked(tmp_path / "a.h5", numbered(6, 4), 2)
    with h5py.File(path, "r", **options) as file:
        arrays = [fastloader.open(file["x"]), fastloader.open(file, "x"), fastloader.open(path)]
    for array in arrays:
        assert array.native
        assert_same(array[...], numbered(6, 4))


@pytest.mark.parametrize("options", [{}, {"driver": "core", "backing_store": False}])
def test_a_dataset_being_written_shows_its_changes(tmp_path, options):
    with h5py.File(tmp_path / "a.h5", "w", **options) as file:
        dataset = file.create_dataset("x", data=numbered(6), maxshape=(None,), compression="gzip")
        array = fastloader.open(dataset)
        assert array[2] == 2 and not array.native
        dataset.resize((7,))
        dataset[2] = 9
        assert array[:].tolist() == [0, 1, 9, 3, 4, 5, 0]


def test_an_open_array_holds_no_lock(tmp_path):
    path = write_chunked(tmp_path / "a.h5", numbered(6, 4), 2)
    array = fastloader.open(path)
    assert array[0, 1] == 1
    with h5py.File(path, "r+") as file:
        file["x"][0, 1] = 7
    assert array[0, 1] == 7


@pytest.mark.parametrize("helper_works", [True, False])
def test_a_large_index_comes_from_a_helper_and_reads_are_right_meanwhile(
    tmp_path, monkeypatch, helper_works
):
    monkeypatch.setattr(hdf5_index, "QUICK_CHUNKS", 10)
    monkeypatch.setattr(hdf5_index, "_SHARED_CHUNKS", 10)
    if not helper_works:
        monkeypatch.setattr(hdf5_index, "_RUN_HELPER", "raise SystemExit(1)")
    values = numbered(200, 3)
    array = fastloader.open(write_chunked(tmp_path / "a.h5", values, 1))
    index = array._parts[0].index
    early_copy = pickle.dumps(array)
    assert_same(array[::3], values[::3])
    assert_loads_like(fastloader.ArrayDataset(array), [(row,) for row in values], None)

    while not (index.is_ready or index.has_failed):
        time.sleep(0.01)
    assert index.is_ready == array.native == helper_works
    before = read_counters(array)["bytes_read"]
    assert_same(array[...], values)
    assert (read_counters(array)["bytes_read"] > before) == helper_works
    assert_same(pickle.loads(early_copy)[...], values)
    with h5py.File(tmp_path / "a.h5", "r+"):  # No handle of the fallback is left open.
        pass
