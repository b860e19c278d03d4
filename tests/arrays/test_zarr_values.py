"""Zarr stores and xarray objects, against what those libraries read."""

import sys

import numpy as np
import pytest
from array_cases import (
    DTYPES,
    assert_loads_like,
    assert_reads_like,
    assert_same,
    decoded_bytes,
    numbered,
    pick,
    random_chunks,
    random_dtype,
    random_shape,
    random_values,
)

import fastloader

zarr = pytest.importorskip("zarr")
numcodecs = pytest.importorskip("numcodecs")
needs_zarr_3 = pytest.mark.skipif(zarr.__version__ < "3", reason="zarr 2 cannot write this")
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")


def create_v2(path, **options):
    version = {"zarr_format": 2} if zarr.__version__ >= "3" else {}
    return zarr.open_array(str(path), mode="w", **options, **version)


def fill_and_check(stored, path, rng, native=True):
    written = slice(pick(rng, [None, stored.shape[0] // 2]))
    stored[written] = random_values(rng, stored.shape, stored.dtype)[written]
    array = fastloader.open(pick(rng, [path, stored]))
    assert (array.native, array.chunks) == (native, stored.chunks)
    assert_reads_like(array, stored[...], rng)


def few_chunks(rng, shape):
    return tuple(
        max(chunk, -(-n // 3)) for chunk, n in zip(random_chunks(rng, shape), shape, strict=True)
    )


def random_fill(rng, dtype):
    return pick(rng, {"f": [0, np.nan, -np.inf, 1.5], "c": [0, 1 - 2j]}.get(dtype.kind, [0, 1]))


@pytest.mark.parametrize("seed", range(40))
def test_version_2(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape, dtype = random_shape(rng), random_dtype(rng)
    compressors = [None, numcodecs.Zlib(), numcodecs.GZip(), numcodecs.Zstd(), numcodecs.LZ4()]
    compressors += [numcodecs.Blosc(name, shuffle=int(rng.integers(3))) for name in ("lz4", "zstd")]
    stored = create_v2(
        tmp_path,
        shape=shape,
        chunks=few_chunks(rng, shape),
        dtype=dtype,
        compressor=compressors[seed % len(compressors)],
        filters=pick(rng, [None, None, [numcodecs.Shuffle(dtype.itemsize)]]),
        order=pick(rng, "CF"),
        fill_value=dtype.type(random_fill(rng, dtype)),
        dimension_separator=pick(rng, "./"),
    )
    fill_and_check(stored, tmp_path, rng)


@needs_zarr_3
@pytest.mark.parametrize("seed", range(40))
def test_version_3(tmp_path, seed):
    from zarr import codecs

    rng = np.random.default_rng(seed)
    shape, dtype = random_shape(rng), np.dtype(pick(rng, DTYPES))
    chunks = few_chunks(rng, shape)
    compressors = [
        [],
        [codecs.GzipCodec()],
        [codecs.ZstdCodec(checksum=True)],
        [codecs.BloscCodec()],
    ]
    compressors += [
        [codecs.ZstdCodec(), codecs.Crc32cCodec()],
        [codecs.Crc32cCodec(), codecs.GzipCodec()],
    ]
    shards = {
        "shape": tuple(length * int(rng.integers(1, 3)) for length in chunks),
        "index_location": pick(rng, ["start", "end"]),
    }
    orders = [rng.permutation(len(shape)).tolist() for _ in range(rng.integers(3))]
    stored = zarr.create_array(
        tmp_path,
        shape=shape,
        chunks=chunks,
        shards=pick(rng, [None, shards]),
        dtype=dtype,
        filters=[codecs.TransposeCodec(order=order) for order in orders],
        serializer=codecs.BytesCodec(endian=pick(rng, ["little", "big"])),
        compressors=compressors[seed % len(compressors)],
        fill_value=dtype.type(random_fill(rng, dtype)),
        chunk_key_encoding={"name": pick(rng, ["default", "v2"]), "separator": pick(rng, "./")},
    )
    fill_and_check(stored, tmp_path, rng)


@needs_zarr_3
@pytest.mark.parametrize("shards", [None, (600, 2048)])
def test_large_zstd_chunks_are_decoded_as_they_are_read(tmp_path, shards):
    values = np.random.default_rng(0).random((700, 2048), np.float32)
    zarr.create_array(tmp_path, data=values, chunks=(300, 2048), shards=shards)
    assert_same(fastloader.open(tmp_path)[...], values)
    file = tmp_path / "c/0/0"
    file.write_bytes(file.read_bytes()[:-999])
    with pytest.raises(OSError, match=r"chunk \(0, 0\).*c/0/0"):
        fastloader.open(tmp_path)[0]


@needs_zarr_3
@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize(
    "values",
    [np.array(2.5), np.zeros((0, 3)), np.array(["a", "bcd"]), numbered(5, dtype="M8[s]")],
    ids=str,
)
def test_unusual_arrays(tmp_path, zarr_format, values):
    chunks = tuple(max(1, length // 2) for length in values.shape)
    zarr.create_array(tmp_path, data=values, chunks=chunks, zarr_format=zarr_format)
    assert_reads_like(fastloader.open(tmp_path), values, np.random.default_rng(0))


def test_a_codec_that_is_not_native_goes_through_zarr_and_is_never_stale(tmp_path):
    stored = create_v2(tmp_path, shape=(20,), chunks=(8,), dtype="i4", filters=[numcodecs.Base64()])
    fill_and_check(stored, tmp_path, np.random.default_rng(0), native=False)
    array = fastloader.open(tmp_path)
    for value in (5, 6):
        stored[3] = value
        assert array[3] == value


def test_zarr_is_needed_only_for_what_is_not_native(tmp_path, monkeypatch):
    create_v2(tmp_path / "plain", shape=(4,), dtype="i4")[:] = 7
    create_v2(tmp_path / "odd", shape=(4,), dtype="i4", filters=[numcodecs.Base64()])
    monkeypatch.setitem(sys.modules, "zarr", None)
    assert fastloader.open(tmp_path / "plain")[0] == 7
    with pytest.raises(ImportError, match="pip install zarr"):
        fastloader.open(tmp_path / "odd")


def test_an_array_in_memory_shows_its_changes():
    stored = zarr.zeros(shape=(9,), chunks=(4,), dtype="i4")
    array = fastloader.open(stored)
    assert array[5] == 0
    stored[5] = 1
    assert array[5] == 1


@pytest.fixture(params=["netcdf", "zarr"])
def packed(request, tmp_path):
    """A file with scaled and masked values, and the options to open it in xarray."""
    xarray = pytest.importorskip("xarray")
    values = np.random.default_rng(0).integers(0, 100, (40, 6, 5)) / 4
    values[values < 2] = np.nan
    dataset = xarray.Dataset({"t": (("time", "y", "x"), values)}, {"time": np.arange(40)})
    encoding = {"dtype": "i2", "scale_factor": 0.25, "add_offset": 1, "_FillValue": -99}
    if request.param == "zarr":
        dataset.to_zarr(tmp_path / "a", encoding={"t": {**encoding, "chunks": (8, 6, 5)}})
        return tmp_path / "a", "zarr"
    pytest.importorskip("h5netcdf")
    encoding |= {"zlib": True, "chunksizes": (8, 6, 5)}
    dataset.to_netcdf(tmp_path / "a", engine="h5netcdf", encoding={"t": encoding})
    return tmp_path / "a", "h5netcdf"


@pytest.mark.parametrize("chunks", [None, {}], ids=["lazy", "dask"])
def test_an_xarray_object_and_its_path_give_xarrays_values(packed, chunks):
    import xarray

    if chunks is not None:
        pytest.importorskip("dask")
    path, engine = packed
    rng = np.random.default_rng(0)
    with xarray.open_dataset(path, engine=engine, chunks=chunks) as dataset:
        whole = dataset["t"]
        for view in (whole, whole[3:37, 1], whole.transpose("x", "time", "y"), whole[::-3] * 2):
            assert_reads_like(fastloader.open(view), view.copy().values, rng, selections=4)
        assert_same(fastloader.open(dataset)[...], whole.values)
        assert_same(fastloader.open(path, "t")[...], whole.values)
    with xarray.open_dataset(path, engine=engine, mask_and_scale=False) as raw:
        assert_reads_like(fastloader.open(path, "t", decode=False), raw["t"].values, rng)


def test_workers_decode_each_dask_block_once(packed):
    import xarray

    pytest.importorskip("dask")
    with xarray.open_dataset(packed[0], engine=packed[1], chunks={}) as opened:
        view = opened["t"][3:]
        expected = view.compute().values
        dataset = fastloader.ArrayDataset(view)
        assert_loads_like(dataset, [(row,) for row in expected], "process", shuffle=False)
    assert decoded_bytes(dataset) == 2 * expected.nbytes  # In each of two epochs.
