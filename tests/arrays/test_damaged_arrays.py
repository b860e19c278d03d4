"""Damaged, outsize and changing files: an OSError that names them, or the right values."""

import json
import os
import struct
import subprocess
import sys
import zlib

import h5py
import numpy as np
import pytest
from array_cases import assert_same, numbered, pick, write_chunked

import fastloader

VALUES = np.random.default_rng(0).integers(0, 9, (12, 50)).astype("i4")


def flip(path, offset):
    contents = bytearray(path.read_bytes())
    contents[offset] ^= 0x10
    path.write_bytes(contents)


def write_zarr_metadata(folder, **changes):
    metadata = {"zarr_format": 2, "shape": [8], "chunks": [8], "dtype": "|u1", "order": "C"}
    metadata |= {"compressor": {"id": "zlib"}, "filters": None, "fill_value": 0}
    (folder / ".zarray").write_text(json.dumps(metadata | changes))


@pytest.mark.parametrize("options", [{}, {"compression": None, "fletcher32": True}], ids=str)
def test_a_damaged_hdf5_chunk_is_named_and_the_others_read(tmp_path, options):
    path = write_chunked(tmp_path / "a.h5", VALUES, 4, **options)
    with h5py.File(path) as file:
        flip(path, file["x"].id.get_chunk_info(1).byte_offset + 40)
    array = fastloader.open(path)
    dataset = fastloader.ArrayDataset(array)
    for read in (lambda: array[5], lambda: list(fastloader.DataLoader(dataset, 3, num_workers=2))):
        with pytest.raises(OSError, match=r"chunk \(1, 0\).*a\.h5.*damaged"):
            read()
    assert_same(array[8:], VALUES[8:])


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_the_checksum_of_an_archive_member_is_checked(tmp_path, save):
    save(tmp_path / "a.npz", np.frombuffer(np.random.default_rng(0).bytes(99_999), "u1"))
    flip(tmp_path / "a.npz", 90_000)
    with pytest.raises(OSError, match=r"a\.npz.*damaged"):
        fastloader.open(tmp_path / "a.npz")[0]


@pytest.mark.parametrize(
    ("offset", "message"), [(5, "its CRC-32C"), (-9, "index fails its CRC-32C")]
)
def test_the_checksums_of_a_shard_are_checked(tmp_path, offset, message):
    zarr = pytest.importorskip("zarr", "3")
    checksum = zarr.codecs.Crc32cCodec()
    zarr.create_array(tmp_path, data=VALUES, chunks=(4, 50), shards=(12, 50), compressors=checksum)
    flip(tmp_path / "c/0/0", offset)
    with pytest.raises(OSError, match=rf"chunk \(0, 0\).*c/0/0.*{message}"):
        fastloader.open(tmp_path)[0]


@pytest.mark.parametrize(
    ("compressor", "chunk"),
    [
        (None, bytes(7)),
        (None, bytes(9)),
        ({"id": "zlib"}, b""),
        ({"id": "zlib"}, zlib.compress(bytes(7))),
        ({"id": "zlib"}, zlib.compress(bytes(10**7))),
        ({"id": "zlib"}, bytes(10**6)),
        ({"id": "lz4"}, struct.pack("<I", 2**31) + bytes(9)),
        ({"id": "blosc"}, b"\2\1\0\1" + struct.pack("<III", 2**30, 2**30, 20) + bytes(4)),
    ],
    ids=lambda value: len(value) if isinstance(value, bytes) else str(value),
)
def test_a_chunk_of_the_wrong_size_is_refused(tmp_path, compressor, chunk):
    write_zarr_metadata(tmp_path, compressor=compressor)
    (tmp_path / "0").write_bytes(chunk)
    with pytest.raises(OSError, match=r"chunk \(0\)"):
        fastloader.open(tmp_path)[0]


WRITERS = {
    "chunked": lambda path, values: write_chunked(path, values, 4),
    "library": lambda path, values: write_chunked(path, values, 4, scaleoffset=0),
    "npy": lambda path, values: (
        np.save(path.with_suffix(".npy"), values),
        path.with_suffix(".npy").replace(path),
    ),
    "npz": lambda path, values: np.savez_compressed(path, values),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_a_file_cut_short_before_or_while_it_is_open(tmp_path, kind):
    path = tmp_path / "a.npz"
    WRITERS[kind](path, VALUES)
    array = fastloader.open(path)
    assert_same(array[0], VALUES[0])
    os.truncate(path, path.stat().st_size - 100)
    with pytest.raises(
        OSError, match=r"a\.npz" if kind == "library" else r"chunk \(\d, 0\).*a\.npz"
    ):
        array[11]
    with pytest.raises(OSError, match=r"a\.npz"):
        fastloader.open(path)


@pytest.mark.slow
@pytest.mark.parametrize("kind", WRITERS)
@pytest.mark.parametrize("transform", [None, tuple], ids=["plain", "transform"])
def test_a_file_rewritten_between_epochs_is_read_anew(tmp_path, kind, transform):
    path = tmp_path / "a.npz"
    WRITERS[kind](path, VALUES)
    dataset = fastloader.ArrayDataset(path, transform=transform)
    with fastloader.DataLoader(dataset, 5, num_workers=2) as loader:
        for values in (VALUES + 1, np.tile(VALUES, (2, 1)), VALUES[:7]):
            list(loader)
            WRITERS[kind](path, values)
            assert_same(np.concatenate([batch for (batch,) in loader]), values)


def test_zarr_chunks_and_metadata_that_change_are_read_anew(tmp_path):
    write_zarr_metadata(tmp_path, fill_value=3)
    array = fastloader.open(tmp_path)
    assert array[0] == 3
    for value in (1, 2):
        (tmp_path / "new").write_bytes(zlib.compress(bytes([value] * 8)))
        (tmp_path / "new").replace(tmp_path / "0")
        assert array[0] == value
    write_zarr_metadata(tmp_path, shape=[10], fill_value=4)
    assert array[7:].tolist() == [2, 4, 4]


def npy_with_header(text):
    return b"\x93NUMPY\2\0" + struct.pack("<I", len(text)) + text.encode()


@pytest.mark.slow
@pytest.mark.posix
def test_outsize_files_are_refused_under_a_cap_on_memory(tmp_path):
    stores = {
        "large-chunk": {"shape": [2**40], "chunks": [2**40]},
        "large-shape": {"shape": [2**62, 2**62], "chunks": [1, 1]},
        "many-axes": {"shape": [1] * 99, "chunks": [1] * 99},
        "negative": {"shape": [-1]},
        "zero-chunk": {"chunks": [0]},
        "separator": {"dimension_separator": "/../"},
    }
    for name, changes in stores.items():
        (tmp_path / name).mkdir()
        write_zarr_metadata(tmp_path / name, **changes)
    (tmp_path / "nested").mkdir()
    (tmp_path / "nested/zarr.json").write_text("[" * 10**6)
    (tmp_path / "loop").mkdir()
    (tmp_path / "loop/.zgroup").write_text('{"zarr_format": 2}')
    (tmp_path / "loop/self").symlink_to(".")
    (tmp_path / "long-header").write_bytes(b"\x93NUMPY\2\0\xff\xff\xff\xff")
    (tmp_path / "deep-header").write_bytes(npy_with_header("(" * 10**5))
    header = f"{{'descr': '<f8', 'fortran_order': False, 'shape': ({2**50},)}}"
    (tmp_path / "no-data").write_bytes(npy_with_header(header))
    os.mkfifo(tmp_path / "pipe")
    with h5py.File(tmp_path / "sparse", "w") as file:
        file.create_dataset("x", (2**40,), "u1", chunks=(1,), fillvalue=7)
    with h5py.File(tmp_path / "sparse-index", "w") as file:
        file.create_dataset("x", (2**27,), "u1", chunks=(1,), fillvalue=7)
    script = """
import os, resource, sys, fastloader, h5py, psutil
limit = psutil.Process().memory_info().vms + (1 << 30)
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
assert fastloader.open("sparse")[2**39] == 7
assert fastloader.open("sparse-index")[2**26] == 7
for name in set(os.listdir()) - {"sparse", "sparse-index"}:
    try:
        fastloader.open(name)
    except OSError as error:
        assert name in str(error), error
    else:
        sys.exit(name + " was not refused")
"""
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True, timeout=60)


def mutated(rng, contents):
    contents = bytearray(contents)
    for _ in range(rng.integers(1, 4)):
        at = int(rng.integers(len(contents)))
        contents[at : at + pick(rng, [1, 1, 1, 4])] = pick(
            rng, [rng.bytes(1), b"\xff" * 4, b"9", b""]
        )
    return bytes(contents)


def fuzz(source, file, rounds):
    """Whatever the bytes, opening and reading either work or raise a clear error."""
    rng, original, refused = np.random.default_rng(0), file.read_bytes(), 0
    for _ in range(rounds * int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))):
        file.write_bytes(mutated(rng, original))
        try:
            array = fastloader.open(source)
            array[tuple(slice(20) for _ in array.shape)]
        except (OSError, ValueError, ImportError) as error:
            assert source.name in str(error), repr(error)
            refused += 1
    assert refused


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("save", [np.save, np.savez, np.savez_compressed])
def test_fuzzed_numpy_files(tmp_path, save):
    with open(tmp_path / "fuzzed", "wb") as file:
        save(file, numbered(3, 2))
    fuzz(tmp_path / "fuzzed", tmp_path / "fuzzed", 300)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("target", ["zarr.json", "c/0/0"])
def test_fuzzed_shards(tmp_path, target):
    zarr = pytest.importorskip("zarr", "3")
    inner = [zarr.codecs.BytesCodec(), zarr.codecs.ZstdCodec()]
    unchecked = zarr.codecs.ShardingCodec(chunk_shape=(2, 2), codecs=inner, index_codecs=inner[:1])
    store = tmp_path / "fuzzed"
    zarr.create_array(
        store, data=numbered(4, 4), chunks=(4, 4), serializer=unchecked, compressors=None
    )
    (store / "zarr.json").write_text(json.dumps(json.loads((store / "zarr.json").read_text())))
    fuzz(store, store / target, 300)


def test_fuzzed_lzf_agrees_with_h5py(tmp_path):
    rng = np.random.default_rng(0)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (300, 50), "i4", chunks=(1, 50), compression="lzf")
        dataset[0] = VALUES[0]
        mask, packed = dataset.id.read_direct_chunk((0, 0))
        assert mask == 0
        for row in range(1, 300):
            dataset.id.write_direct_chunk((row, 0), mutated(rng, packed))
    array, refused = fastloader.open(tmp_path / "a.h5"), 0
    with h5py.File(tmp_path / "a.h5") as file:
        for row in range(300):
            try:
                values = array[row]
            except OSError:
                refused += 1
            else:
                assert_same(values, file["x"][row])
    assert 0 < refused < 299
