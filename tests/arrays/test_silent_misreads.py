"""Files and objects whose values are easy to get wrong with no error. Their libraries judge."""

import contextlib
import json
import os
import time
import warnings

import h5py
import numpy as np
import pytest
import torch
from array_cases import assert_loads_like, assert_same, numbered, write_chunked
from loader_kit import run_script

import fastloader
from fastloader import ArrayDataset, ChunkShuffleSampler, Convert, DataLoader


@pytest.fixture
def netcdf():
    return pytest.importorskip("netCDF4").Dataset


def test_a_scaled_netcdf_variable_gives_its_values(tmp_path, netcdf):
    with netcdf(tmp_path / "a.nc", "w") as file:
        file.createDimension("t", 4)
        packed, plain = (file.createVariable(name, "i2", "t") for name in "xy")
        packed.scale_factor, packed.add_offset = 0.001, 50_000.0
        packed[:3], plain[:3] = [50_000.25, 50_000.5, 50_001.75], [1, 2, 3]
    with netcdf(tmp_path / "a.nc") as file:
        wanted = file["x"][:].filled(np.nan)
        assert_same(fastloader.open(file["x"])[:], wanted)
        assert_same(np.ravel(ArrayDataset(file["x"]).__getitems__([3, 0])), wanted[[3, 0]])
        assert_same(fastloader.open(file["y"])[:3], np.int16([1, 2, 3]))
        with pytest.raises(ValueError, match="int16 values are masked"):
            fastloader.open(file["y"])[3]


def test_a_scaled_nibabel_image_gives_its_values(tmp_path):
    nibabel = pytest.importorskip("nibabel")
    image = nibabel.Nifti1Image(numbered(3, 4, 5, dtype="f4") / 7, np.eye(4), dtype="i2")
    nibabel.save(image, tmp_path / "a.nii")
    values = nibabel.load(tmp_path / "a.nii").dataobj
    assert values.dtype == "i2"
    assert_same(fastloader.open(values)[1], values[1])


def test_a_masked_dask_array_has_nan():
    dask = pytest.importorskip("dask.array")
    masked = dask.ma.masked_greater(dask.arange(6.0, chunks=2), 3)
    assert_same(fastloader.open(masked)[:], masked.compute().filled(np.nan))


@pytest.mark.parametrize(("later", "is_exact"), [(2.0, True), (2.5, False), (1e9, False)])
def test_values_are_cast_only_exactly(later, is_exact):
    class Changing:
        shape, dtype = (2,), np.dtype("i2")

        def __getitem__(self, key):
            return np.array([later]) if key[0].start else np.int16([1])

    array = fastloader.open(Changing())
    if is_exact:
        return assert_same(array[1], np.int16(2))
    with pytest.raises(ValueError, match="opened as int16, but gave values of float64"):
        array[1]


def test_sparse_matrices_and_fields_read_or_are_refused_at_once(tmp_path):
    sparse, values = pytest.importorskip("scipy.sparse"), np.eye(4)
    for kind in (sparse.csr_matrix, sparse.csr_array):
        assert_same(fastloader.open(kind(values))[[2, 0]], values[[2, 0]])
    with pytest.raises(TypeError, match="coo_matrix"):
        fastloader.open(sparse.coo_matrix(values))
    with h5py.File(tmp_path / "a.h5", "w") as file:
        table = file.create_dataset("t", data=np.array([(1, 2.5), (3, 4.5)], "i4,f8"))
        if hasattr(field := table.fields("f1"), "shape"):
            assert_same(fastloader.open(field)[::-1], np.array([4.5, 2.5]))
        else:  # As in h5py 3.12.
            with pytest.raises(TypeError, match="Cannot open a FieldsWrapper"):
                fastloader.open(field)


def test_a_variable_with_the_name_of_a_dimension_is_found(tmp_path, netcdf):
    with netcdf(tmp_path / "a.nc", "w") as file:
        file.createDimension("time", 2), file.createDimension("depth", 3)
        file.createVariable("depth", "i4", ("time", "depth"))[:] = numbered(2, 3)
    for key in ("depth", None):
        assert_same(fastloader.open(tmp_path / "a.nc", key)[:], numbered(2, 3))
    with pytest.raises(KeyError, match=r"no array 'time'. It has: 'depth'"):
        fastloader.open(tmp_path / "a.nc", "time")


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"])
@pytest.mark.parametrize("options", [{}, {"fill_value": 9, "zlib": True}, {"fill_value": False}])
def test_variables_on_an_unlimited_dimension_stay_in_step(tmp_path, netcdf, dtype, options):
    wanted = {"long": [], "short": [], "t": [], "empty": []}
    for number in range(2):
        with netcdf(tmp_path / f"{number}.nc", "w") as file:
            file.createDimension("t"), file.createDimension("x", 2)
            file.createVariable("long", "i4", "t")[:] = [1, 2, 3]
            file.createVariable("short", dtype, ("t", "x"), **options)[:] = numbered(2, 2) + number
            file.createVariable("t", dtype, "t", **options)[:] = [5]
            file.createVariable("empty", dtype, "t", **options)
        with netcdf(tmp_path / f"{number}.nc") as file:
            file.set_auto_mask(False)
            for name, parts in wanted.items():
                parts.append(np.stack([file[name][row] for row in range(3)]))
    for name, parts in wanted.items():
        array = fastloader.open(tmp_path / "*.nc", name, decode=False)
        assert_same(array[:], np.concatenate(parts))
        assert array.native == (name == "long")
    with h5py.File(tmp_path / "0.nc") as file:
        assert fastloader.open(file["short"]).shape == file["short"].shape


def write_virtual(folder, kind="fixed"):
    """Six rows, of sources with two each."""
    for number in range(3):
        with h5py.File(folder / f"part{number}.h5", "w") as file:
            file.create_dataset("x", data=numbered(6, 2)[2 * number :][:2], maxshape=(None, 2))
    with h5py.File(folder / "all.h5", "w", libver="latest") as file:
        if kind == "fixed":
            layout = h5py.VirtualLayout((6, 2), "i4")
            for n in range(3):
                layout[2 * n : 2 * n + 2] = h5py.VirtualSource(f"part{n}.h5", "x", (2, 2))
            file.create_virtual_dataset("x", layout)
        else:
            unlimited, properties = h5py.h5s.UNLIMITED, h5py.h5p.create(h5py.h5p.DATASET_CREATE)
            space, source = (h5py.h5s.create_simple((n, 2), (unlimited, 2)) for n in (0, 2))
            if kind == "numbered":
                space.select_hyperslab((0, 0), (unlimited, 1), (2, 1), (2, 2))
                properties.set_virtual(space, b"part%b.h5", b"x", source)
            else:
                with h5py.File(folder / "grown.h5", "w") as grown:
                    grown.create_dataset("x", data=numbered(6, 2), maxshape=(None, 2))
                for each in (space, source):
                    each.select_hyperslab((0, 0), (1, 1), block=(unlimited, 2))
                properties.set_virtual(space, b"grown.h5", b"x", source)
            h5py.h5d.create(file.id, b"x", h5py.h5t.NATIVE_INT32, space, properties)
    return folder / "all.h5"


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["unlimited", "numbered"])
@pytest.mark.posix
def test_a_virtual_dataset_with_an_unlimited_axis_reads(tmp_path, kind):
    path = write_virtual(tmp_path, kind)
    source = f"""
        import signal, h5py, fastloader, numpy as np
        signal.alarm(30)
        wanted = np.arange(12).reshape(6, 2).tolist()
        assert fastloader.open({str(path)!r})[:].tolist() == wanted
        class Unchanged:
            def __init__(self): self.rows = h5py.File({str(path)!r})["x"]
            def __len__(self): return 60
            def __getitem__(self, index): return self.rows[index % 6]
        options = dict(num_workers=1, multiprocessing_context="fork")
        loader = fastloader.DataLoader(Unchanged(), 6, **options)
        assert [batch.tolist() for batch in loader] == [wanted] * 10
    """
    run_script(tmp_path, source)


@pytest.mark.parametrize("name", ["all.h5", "part1.h5"])
def test_a_virtual_dataset_is_read_beside_the_users_own_handles(tmp_path, name):
    array = fastloader.open(write_virtual(tmp_path))
    assert_same(array[:], numbered(6, 2))
    with h5py.File(tmp_path / name) as file:
        assert file["x"][0].any()
    del array
    for locking in (None, False):
        is_too_old = (name, locking) == ("part1.h5", False) and h5py.version.hdf5_version_tuple < (
            1,
            14,
            4,
        )
        outcome = (
            pytest.raises(OSError, match=r"part1\.h5") if is_too_old else contextlib.nullcontext()
        )
        with h5py.File(tmp_path / name, locking=locking), outcome:
            assert_same(fastloader.open(tmp_path / "all.h5")[:], numbered(6, 2))


def test_variables_of_netcdf4_must_agree_to_be_joined(tmp_path, netcdf):
    with netcdf(tmp_path / "a.nc", "w") as a, netcdf(tmp_path / "b.nc", "w") as b:
        for file, latitudes in ((a, [1, 2]), (b, [2, 1])):
            file.createDimension("t", 1), file.createDimension("lat", 2)
            file.createVariable("lat", "f4", "lat")[:] = latitudes
            file.createVariable("v", "f4", ("t", "lat"))[:] = 0
        assert len(fastloader.open([a["v"], a["v"]])) == 2
        with pytest.raises(ValueError, match=r"a\.nc.*b\.nc.*order of 'lat'"):
            fastloader.open([a["v"], b["v"]])


def test_a_virtual_dataset_names_its_missing_sources(tmp_path):
    path = write_virtual(tmp_path)
    (tmp_path / "part1.h5").unlink()
    with pytest.raises(FileNotFoundError, match=r"all\.h5.*fill value.*part1\.h5"):
        fastloader.open(path)


def test_chunks_behind_a_user_block_are_found(tmp_path):
    values = numbered(40, 64) + 1
    values[:10] = values[-10:] = 0
    with h5py.File(tmp_path / "a.h5", "w", userblock_size=512) as file:
        file.create_dataset("x", data=values, chunks=(10, 64))
    array = fastloader.open(tmp_path / "a.h5")
    assert_same(array[:], values)
    assert array.native == (h5py.version.hdf5_version_tuple >= (1, 14, 4))


def test_a_chunked_dataset_is_native_with_this_build_of_h5py(tmp_path):
    array = fastloader.open(write_chunked(tmp_path / "a.h5", numbered(9, 2), 2))
    assert_same(array[:], numbered(9, 2))
    assert array.native


def test_a_blosc2_frame_with_the_older_metalayer_is_blocked(tmp_path):
    blosc2, hdf5plugin = pytest.importorskip("blosc2"), pytest.importorskip("hdf5plugin")
    values = numbered(8, 8)
    blocked = blosc2.asarray(values, chunks=(8, 8), blocks=(4, 4))
    frame = blocked.to_cframe()
    # The same description of the blocks, under the other name, in a frame of the same chunk.
    at = frame.index(b"\xc6", frame.index(b"b2nd") + 9)
    layer = frame[at + 5 :][: int.from_bytes(frame[at + 1 : at + 5], "big")]
    stand_in = b"?" * (len(layer) - 2)
    older = blosc2.SChunk(values.nbytes, cparams={"typesize": 4}, meta={"caterva": stand_in})
    older.insert_chunk(0, blocked.schunk.get_chunk(0))
    frame = older.to_cframe().replace(bytes([0xC4, len(stand_in)]) + stand_in, layer)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        dataset = file.create_dataset("x", (8, 8), "i4", chunks=(8, 8), **hdf5plugin.Blosc2())
        dataset.id.write_direct_chunk((0, 0), frame)
    with h5py.File(tmp_path / "a.h5") as file:
        assert_same(file["x"][:], values)
    assert_same(fastloader.open(tmp_path / "a.h5")[:], values)


def test_small_half_floats_survive_the_flushing_of_denormals():
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    wanted = halves.astype("f4")
    torch.set_flush_denormal(True)
    try:
        converted = Convert(dtype="f4")(halves)
    finally:
        torch.set_flush_denormal(False)
    assert_same(converted, wanted)


@pytest.mark.parametrize("channels_first", [False, True])
@pytest.mark.parametrize("scale_shape", [(4, 1, 1), (1, 4, 1), (4, 1), (1, 1, 4), ()])
@pytest.mark.parametrize("offset_shape", [(4, 1, 1), (4,), ()])
def test_factors_are_broadcast_as_numpy_does(scale_shape, offset_shape, channels_first):
    rng, values = np.random.default_rng(0), numbered(9, 4, 4, 4, dtype="i2")
    scale, offset = (rng.normal(size=shape).astype("f4") for shape in (scale_shape, offset_shape))
    convert = Convert(scale=scale, offset=offset, channels_first=channels_first)
    wanted = values.astype("f4") * scale + offset
    wanted = np.moveaxis(wanted, -1, 1) if channels_first else wanted
    assert_same(convert(values[0]), wanted[0])
    assert_same(eval(repr(convert))(values[0]), wanted[0])
    assert_loads_like(ArrayDataset(values, transform=convert), [(x,) for x in wanted], "native")


def test_factors_for_channels_that_will_be_first_still_apply():
    values, scale = numbered(5, 6, 3, dtype="f4"), np.float32([1, 2, 3]).reshape(3, 1, 1)
    assert_same(
        Convert(scale=scale, channels_first=True)(values), values.transpose(2, 0, 1) * scale
    )


@pytest.mark.parametrize(
    ("images", "labels", "options"),
    [
        ("u1", numbered(6), {"scale": 1 / 255}),
        ("u1", numbered(6, 4, 4, dtype="u1"), {"offset": -1}),
        ("u1", numbered(6, 4, dtype="f4"), {"scale": 1 / 255}),
        ("f4", numbered(6, dtype="f4"), {"scale": 2}),
        ("f4", numbered(6, 4, 4), {"channels_first": True}),
    ],
)
def test_converting_what_may_be_labels_is_refused(images, labels, options):
    images, convert = numbered(6, 4, 4, 3, dtype=images), Convert(**options)
    with pytest.raises(ValueError, match=rf"would also \w+ the field 'y', {labels.dtype} \(2,"):
        ArrayDataset({"x": images, "y": labels}, window=2, transform=convert)
    chosen = ArrayDataset(images, labels, window=2, transform=(convert, None))
    assert_same(chosen[2][1], labels[2:4])
    assert ArrayDataset(images, images, numbered(6), transform=convert)[2][2] == 2


def write_zarr(path, values, **options):
    zarr = pytest.importorskip("zarr", "3")
    zarr.create_array(path, shape=values.shape, dtype=values.dtype, **options)[:] = values
    return zarr


def edit_json(path, edit):
    document = json.loads(path.read_text())
    edit(document)
    path.write_text(json.dumps(document))


@pytest.mark.parametrize("first_row", [0, 2])
def test_nested_chunks_are_found_where_the_metadata_does_not_say_so(tmp_path, first_row):
    values = numbered(4, 4) + 1
    values[:first_row] = 0
    nested = {"name": "v2", "separator": "/"}
    write_zarr(tmp_path, values, chunks=(2, 2), zarr_format=2, chunk_key_encoding=nested)
    edit_json(tmp_path / ".zarray", lambda document: document.pop("dimension_separator"))
    assert_same(fastloader.open(tmp_path)[:], values)


def test_zarr_2_objects_give_their_own_values(tmp_path):
    zarr, numcodecs = pytest.importorskip("zarr"), pytest.importorskip("numcodecs")
    if not zarr.__version__.startswith("2."):
        pytest.skip("needs zarr 2")
    store = zarr.NestedDirectoryStore(tmp_path)
    array = zarr.array(numbered(4, 4), chunks=(2, 2), store=store)
    edit_json(tmp_path / ".zarray", lambda document: document.pop("dimension_separator"))
    array = zarr.open(store)
    view = array.view(filters=[numcodecs.FixedScaleOffset(10, 2, "i4")])
    for source in (array, view, array.astype("f8")):
        assert_same(fastloader.open(source)[:], source[:])


def test_a_shuffle_with_no_element_size_takes_that_of_the_items(tmp_path):
    values, shuffle = numbered(50, dtype="i8"), {"name": "numcodecs.shuffle", "configuration": {}}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        zarr = write_zarr(tmp_path, values, compressors=[shuffle])
        edit_json(
            tmp_path / "zarr.json", lambda document: document["codecs"].__setitem__(1, shuffle)
        )
        assert_same(zarr.open(tmp_path)[:], values)
    assert_same(fastloader.open(tmp_path)[:], values)


@pytest.mark.parametrize("dtype", ["M8[s]", "m8[ns]"])
def test_times_that_were_never_written_are_not_a_time(tmp_path, dtype):
    zarr = pytest.importorskip("zarr", "3")
    zarr.create_array(tmp_path, shape=4, chunks=2, dtype=dtype, zarr_format=2, fill_value=None)
    assert_same(fastloader.open(tmp_path)[:], zarr.open(tmp_path)[:])


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"zarr_format": "3"}, "'zarr_format' is '3'"), ({"shape": ["4"]}, r"'shape' is \['4'\]")],
)
def test_a_number_written_as_text_is_named(tmp_path, change, cause):
    write_zarr(tmp_path, numbered(4))
    edit_json(tmp_path / "zarr.json", lambda document: document.update(change))
    with pytest.raises(OSError, match=rf"zarr\.json.*{cause}"):
        fastloader.open(tmp_path)


def test_an_episode_shorter_than_the_window_is_named(tmp_path):
    path = write_chunked(tmp_path / "a.h5", numbered(3, 2), 1)
    with pytest.raises(ValueError, match=r"window=4 does not fit .*'/x' in .*a\.h5"):
        ArrayDataset(path, window=4)


class OwnRows:
    def __init__(self, array, work_s):
        self.array, self.work_s = array, work_s

    def __len__(self):
        return len(self.array)

    def __getitem__(self, index):
        time.sleep(self.work_s * (torch.utils.data.get_worker_info().id == 0))
        return self.array[index][0]


def decodes_of_32_chunks_in_a_cache_of_8(folder, batch_size, work_s):
    path = write_chunked(folder / "a.h5", numbered(1024, 1024), 32)
    dataset = OwnRows(fastloader.open(path, cache=fastloader.Cache("1MiB")), work_s)
    with DataLoader(
        dataset, batch_size, sampler=ChunkShuffleSampler(dataset), num_workers=2
    ) as loader:
        assert sorted(torch.cat(list(loader)).tolist()) == list(range(0, 1 << 20, 1024))
        return loader.stats().cache_misses


@pytest.mark.slow
@pytest.mark.parametrize(("batch_size", "work_s"), [(16, 0), (16, 0.002), (64, 0.01)])
@pytest.mark.posix  # Spawned workers start too far apart.
def test_an_own_class_decodes_each_chunk_once_whatever_the_timing(tmp_path, batch_size, work_s):
    assert decodes_of_32_chunks_in_a_cache_of_8(tmp_path, batch_size, work_s) == 32


@pytest.mark.slow
@pytest.mark.posix
def test_batches_as_large_as_the_cache_cost_far_less_than_a_decode_a_sample(tmp_path):
    """Two workers may then be amid more chunks than it holds, so some are decoded again."""
    assert 32 <= decodes_of_32_chunks_in_a_cache_of_8(tmp_path, 256, 0.003) <= 256


@pytest.mark.parametrize("kind", ["array", "series"])
def test_an_array_of_file_names_warns(tmp_path, kind):
    names = np.array([str(write_chunked(tmp_path / "a.h5", numbered(2, 2), 1))] * 2)
    source = names if kind == "array" else pytest.importorskip("pandas").Series(names)
    with pytest.warns(UserWarning, match=r"pass list\(\.\.\.\)"):
        fastloader.open(source)
    assert fastloader.open(list(source)).shape == (4, 2)


@pytest.mark.parametrize("folder", ["set [v2]", "100%20 é", "{a,b}"])
def test_files_open_however_their_place_is_spelt(tmp_path, folder):
    (folder := tmp_path / folder).mkdir()
    np.save(path := folder / "a b.npy", numbered(3))
    quoted = path.as_uri().removeprefix("file://")
    spellings = [f"{start}{quoted}" for start in ("file://", "file://localhost", "file:")]
    spellings += [f"file://{path}", f"{folder.as_uri()}/*.npy", folder / "*.npy"]
    for source in (*spellings, f"{folder}/../*/a*"):
        assert_same(fastloader.open(source)[:], numbered(3))


def test_a_mistyped_folder_is_refused_at_once(tmp_path):
    with pytest.raises(FileNotFoundError, match="trian"):
        fastloader.FileDataset(tmp_path / "trian")


@pytest.mark.posix
def test_a_local_folder_that_cannot_be_listed_is_not_left_out(tmp_path):
    for year in ("2020", "2021", "lost+found"):
        (tmp_path / year).mkdir()
        np.save(tmp_path / year / "x.npy", numbered(2))
    os.symlink(tmp_path, tmp_path / "2020" / "back")
    for pattern in ("*/x.npy", "**/x.npy"):
        assert len(fastloader.open(tmp_path / pattern)) == 4
    source = f"""
        import os, pytest, fastloader.readers.formats.array_sources
        open_array = fastloader.open
        os.chdir({str(tmp_path)!r})
        os.chmod("2021", 0)
        os.getcwd = lambda: "."  # The folders above are closed to other users.
        os.geteuid() or os.seteuid(65534)
        with pytest.raises(PermissionError, match="2021"):
            open_array("202[01]/*.npy")
    """
    tmp_path.chmod(0o755)
    try:
        run_script(tmp_path, source)
    finally:
        (tmp_path / "2021").chmod(0o755)
