"""Decoding and attributes against xarray, and Zarr's filters against zarr."""

import os

import h5py
import numpy as np
import pytest
from array_cases import assert_loads_like, assert_reads_like, assert_same, pick, random_chunks

import fastloader

xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")
numcodecs = pytest.importorskip("numcodecs")
pytest.importorskip("h5netcdf")
pytestmark = pytest.mark.filterwarnings("ignore:.*(fill value|_Unsigned|Numcodecs|Consolidated)")
FORMATS = [2, 3] if zarr.__version__ >= "3" else [2]


def random_variable(rng):
    dtype = np.dtype(pick(rng, ["i1", "u1", "i2", "i2", "u2", "i4", "i8", "f4", "f8"]))
    values = rng.integers(-100 * (dtype.kind != "u"), 100, (9, 4, 5)).astype(dtype)
    attributes = {}
    for name in ("scale_factor", "add_offset"):
        if rng.random() < 0.7:
            attributes[name] = pick(rng, [np.float32, np.float32, np.float64])(rng.normal(0, 30))
    for name in ("_FillValue", "missing_value"):
        if rng.random() < 0.5:
            is_nan = dtype.kind == "f" and rng.random() < 0.5
            attributes[name] = dtype.type(np.nan) if is_nan else rng.choice(values.ravel())
    if dtype.kind == "i" and rng.random() < 0.2:
        attributes["_Unsigned"] = "true"
    return values, attributes


def write_netcdf(path, values, attributes, **options):
    import h5netcdf

    with h5netcdf.File(path, "w") as file:
        file.dimensions = dict(zip("tyx", values.shape, strict=True))
        fill = attributes.get("_FillValue")
        variable = file.create_variable(
            "v", ("t", "y", "x"), data=values, fillvalue=fill, **options
        )
        variable.attrs.update({k: v for k, v in attributes.items() if k != "_FillValue"})
    return path


def by_xarray(path):
    with xr.open_dataset(path, engine="zarr" if os.path.isdir(path) else "h5netcdf") as data:
        return data["v"].values


@pytest.mark.parametrize("seed", range(80))
def test_netcdf_values_and_types_are_xarrays(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values, attributes = random_variable(rng)
    options = pick(rng, [{}, {"chunks": random_chunks(rng, values.shape), "compression": "gzip"}])
    path = write_netcdf(tmp_path / "a.nc", values, attributes, **options)
    array = fastloader.open(path, "v")
    assert_reads_like(array, by_xarray(path), rng, selections=3)
    assert array.native
    assert_same(fastloader.open(path, "v", decode=False)[...], values)


@pytest.mark.parametrize("zarr_format", FORMATS)
@pytest.mark.parametrize(
    "encoding",
    [
        {},
        {"dtype": "i2", "scale_factor": 0.01, "add_offset": 280.0, "_FillValue": -999},
        {"dtype": "i4", "_FillValue": -1},
        {"_FillValue": -9999.5},
        {"scale_factor": 0.3},
    ],
)
def test_zarr_values_and_types_are_xarrays(tmp_path, zarr_format, encoding):
    values = np.random.default_rng(0).normal(280, 9, (9, 4, 5)).astype("f4")
    values[2:4], values[5, 1] = np.nan, np.nan
    data = xr.Dataset({"v": (("t", "y", "x"), values, {"units": "K"})})
    versions = {"zarr_format": zarr_format} if len(FORMATS) > 1 else {}
    data.to_zarr(tmp_path / "a", encoding={"v": {"chunks": (2, 4, 5), **encoding}}, **versions)
    array = fastloader.open(tmp_path / "a", "v")
    assert_same(array[...], by_xarray(tmp_path / "a"))
    assert array.native and array.attrs["units"] == "K" and "scale_factor" not in array.attrs


def write_months(folder):
    """288 K is 8000 in one, and -3500 in the next. The last is not packed."""
    cases = [("i2", 8000, 0.001, 280), ("i2", -3500, 0.002, 295), ("f8", 288, None, None)]
    for month, (dtype, stored, scale, offset) in enumerate(cases):
        packing = {"scale_factor": np.float32(scale), "add_offset": np.float32(offset)}
        attributes = {"units": "K", **(packing if scale else {})}
        write_netcdf(folder / f"{month}.nc", np.full((4, 2, 3), stored, dtype), attributes)


@pytest.mark.parametrize("pattern", ["[01].nc", "*.nc"])
def test_each_file_has_its_own_packing(tmp_path, pattern):
    write_months(tmp_path)
    expected = np.concatenate([by_xarray(path) for path in sorted(tmp_path.glob(pattern))])
    array = fastloader.open(tmp_path / pattern, "v")
    assert np.allclose(expected, 288) and array.attrs == {"units": "K"}
    dataset = fastloader.ArrayDataset(array, window=3, transform=fastloader.Convert(offset=-288))
    windows = [(expected[t : t + 3] - 288,) for t in range(len(expected) - 2)]
    assert_loads_like(dataset, windows, "native")
    both = fastloader.stack([array, np.zeros(expected.shape)])
    assert_same(both[0], expected.astype("f8"))


def test_a_rewritten_file_is_unpacked_by_its_new_attributes(tmp_path):
    write_months(tmp_path)
    array = fastloader.open(tmp_path / "0.nc", "v")
    before = array[0]
    os.replace(tmp_path / "1.nc", tmp_path / "0.nc")
    assert np.allclose([before, array[0]], 288)


def test_an_array_stays_as_it_was_opened(tmp_path):
    write_months(tmp_path)
    stored = fastloader.open(tmp_path / "[01].nc", "v", decode=False)
    for array in (fastloader.open([stored]), fastloader.ArrayDataset(stored).arrays[0]):
        assert array[[0, 4], 0, 0].tolist() == [8000, -3500]
    assert stored.attrs == {"units": "K", "scale_factor": np.float32(0.001), "add_offset": 280}
    decoded = fastloader.open(stored, decode=True)
    assert np.allclose(fastloader.open(decoded, decode=True)[...], 288)
    assert_same(fastloader.open(decoded, decode=False)[...], stored[...])
    for is_scaled, value in ((True, 288), (False, 8000)):
        with xr.open_dataset(
            tmp_path / "0.nc", engine="h5netcdf", mask_and_scale=is_scaled
        ) as data:
            assert np.allclose(fastloader.open(data["v"])[...], value)


def test_all_that_opens_files_decodes_them(tmp_path):
    values = np.float32([[[1, 1e20]]])
    path = write_netcdf(tmp_path / "a.nc", values, {"_FillValue": np.float32(1e20)})
    with h5py.File(path) as file:
        arrays = [fastloader.open(file["v"]), fastloader.ArrayDataset(path).arrays[0]]
    for array in (*arrays, fastloader.stack([path]).view[0]):
        assert_same(array[...], np.float32([[[1, np.nan]]]))
        assert array.native


def test_a_file_that_becomes_packed_is_unpacked(tmp_path):
    write_months(tmp_path)
    array = fastloader.open(tmp_path / "2.nc", "v")
    os.replace(tmp_path / "1.nc", tmp_path / "2.nc")
    assert np.allclose(array[...], 288)


@pytest.mark.parametrize(
    ("dtype", "attributes"),
    [
        ("i1", {"_Unsigned": np.bytes_("true"), "add_offset": [-128.0]}),
        ("i1", {"_Unsigned": np.array(["true"], "S")}),
        ("i2", {"missing_value": "-100"}),
        (
            "i2",
            {"missing_value": np.bytes_("none"), "_FillValue": np.int16(5), "scale_factor": 2.0},
        ),
        ("f4", {"missing_value": "none", "scale_factor": 0.1}),
        ("f4", {"_FillValue": np.float32("nan"), "scale_factor": 0.1, "add_offset": 0.7}),
    ],
)
@pytest.mark.filterwarnings("ignore:.*multiple fill values")
def test_attributes_that_other_writers_leave(tmp_path, dtype, attributes):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["v"] = np.arange(-100, 100).astype(dtype)
        file["v"].attrs.update(attributes)
    array = fastloader.open(tmp_path / "a.h5")
    with xr.open_dataset(tmp_path / "a.h5", engine="h5netcdf", phony_dims="sort") as data:
        assert_same(array[...], data["v"].values)
    assert array.native


def test_new_attributes_of_a_zarr_array_show_in_the_next_pass(tmp_path):
    form = {"zarr_format": 2} if len(FORMATS) > 1 else {}
    written = zarr.open_array(tmp_path, mode="w", shape=(1,), dtype="f4", fill_value=3, **form)
    with fastloader.DataLoader(fastloader.ArrayDataset(tmp_path)) as loader:
        for scale in (2, 4):
            written.attrs["scale_factor"] = float(scale)
            assert [batch.item() for (batch,) in loader] == [3 * scale]


def test_the_fill_value_of_a_plain_zarr_array_is_a_number(tmp_path):
    form = {"zarr_format": 2} if len(FORMATS) > 1 else {}
    zarr.open_array(tmp_path, mode="w", shape=(3,), dtype="u1", fill_value=0, **form)[1] = 9
    assert_same(fastloader.open(tmp_path)[...], np.uint8([0, 9, 0]))


def test_attributes_of_plain_files_and_a_scale_that_is_no_number(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["x"] = [1, 2]
        file["x"].attrs.update(names=[1, 2], scale_factor="ten")
    array = fastloader.open(tmp_path / "a.h5", decode=False)
    assert array.view[1:].attrs["names"].tolist() == [1, 2]
    assert fastloader.open(np.ones(2)).attrs == {}
    with pytest.raises(ValueError, match=r"a\.h5'.*scale_factor is 'ten'.*decode=False"):
        fastloader.open(tmp_path / "a.h5")


FILTERS = [
    ("f4", [("bitround", {"keepbits": 7})], True),
    ("f8", [("quantize", {"digits": 2, "dtype": "<f8"})], True),
    ("f8", [("quantize", {"digits": 1, "dtype": "<f8", "astype": "<f4"})], True),
    ("i8", [("delta", {"dtype": "<i8"})], True),
    ("u1", [("delta", {"dtype": "|u1"})], True),
    ("i4", [("delta", {"dtype": "<i4", "astype": "|i1"})], True),
    ("f4", [("delta", {"dtype": "<f4"})], True),
    ("f8", [("delta", {"dtype": "<f8", "astype": "<f4"})], True),
    (
        "f4",
        [("fixedscaleoffset", {"offset": 50.5, "scale": 30, "dtype": "<f4", "astype": "<i2"})],
        True,
    ),
    (
        "f8",
        [("fixedscaleoffset", {"offset": 3, "scale": 0.7, "dtype": "<f8", "astype": "<f4"})],
        True,
    ),
    (
        "i4",
        [("fixedscaleoffset", {"offset": -7, "scale": 0.3, "dtype": "<i4", "astype": "|u1"})],
        True,
    ),
    (
        "f8",
        [
            ("fixedscaleoffset", {"offset": 0, "scale": 100, "dtype": "<f8", "astype": "<i4"}),
            ("delta", {"dtype": "<i4"}),
        ],
        True,
    ),
    ("f4", [("quantize", {"digits": 1, "dtype": "<f4", "astype": "<f2"})], False),
]


@pytest.mark.parametrize(
    ("dtype", "filters", "is_native", "layout"),
    [
        (*case, layout)
        for case in FILTERS
        for layout in ["2C", "2F", "3", "3 sharded"][: 2 * len(FORMATS)]
        # In format 3, zarr itself cannot read back what Quantize has narrowed.
        if layout[0] == "2" or not {"digits", "astype"} <= {*case[1][0][1]}
    ],
)
def test_zarr_filters(tmp_path, dtype, filters, is_native, layout):
    rng = np.random.default_rng(0)
    form = {"shape": (16, 7), "chunks": (4, 5), "dtype": dtype, "fill_value": 3}
    if layout[0] == "2":
        codecs = [numcodecs.get_codec({"id": name, **options}) for name, options in filters]
        form |= {"zarr_format": 2} if len(FORMATS) > 1 else {}
        written = zarr.open_array(tmp_path, mode="w", filters=codecs, order=layout[1], **form)
    else:
        codecs = [{"name": f"numcodecs.{name}", "configuration": given} for name, given in filters]
        shards = (8, 10) if "sharded" in layout else None
        written = zarr.create_array(tmp_path, filters=codecs, shards=shards, **form)
    written[:12] = rng.uniform(0, 100, (12, 7)).astype(dtype)
    array = fastloader.open(tmp_path)
    assert array.native == is_native
    assert_reads_like(array, written[...], rng, selections=3)


def test_a_missing_label_does_not_become_class_0(tmp_path):
    labels = xr.Dataset({"v": (("n", "x"), np.uint8([[1, 2, 255]]), {"_FillValue": 255})})
    labels.to_netcdf(path := tmp_path / "a.nc", engine="h5netcdf")

    def converted(array, **more):
        convert = fastloader.Convert(dtype="int64", **more)
        return fastloader.ArrayDataset(array, transform=convert)[0][0].tolist()

    for array in (fastloader.open(path, "v"), fastloader.open(path, "v").view[:, :]):
        with pytest.raises(ValueError, match=r"a\.nc.*decode=False.*fill_nan"):
            converted(array)
    assert converted(fastloader.open(path, "v"), fill_nan=-1) == [1, 2, -1]
    assert converted(fastloader.open(path, "v", decode=False)) == [1, 2, 255]


@pytest.mark.parametrize(
    ("image", "shape", "label", "settings"),
    [
        ("u1", (6, 6, 1), "u1", {"scale": 1 / 255}),
        ("f4", (6, 6), "f4", {"scale": 1 / 255}),
        ("f4", (2,), "i8", {"dtype": "float16"}),
    ],
)
def test_one_convert_changes_no_labels(image, shape, label, settings):
    arrays = np.ones((2, 6, 6, 3), image), np.ones((2, *shape), label)
    with pytest.raises(ValueError, match=r"field 1.*looks like labels"):
        fastloader.ArrayDataset(*arrays, transform=fastloader.Convert(**settings))
