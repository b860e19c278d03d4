"""Joined files must mean the same, come in a known order, and all be there."""

import os
import shutil

import h5py
import numpy as np
import pytest
import torch
from array_cases import assert_same

import fastloader
from fastloader import cli

xr = pytest.importorskip("xarray")
zarr = pytest.importorskip("zarr")
pd = pytest.importorskip("pandas")
pytest.importorskip("h5netcdf")
pytestmark = pytest.mark.filterwarnings("ignore:.*(Consolidated|specification|Writing zarr v2)")
FORMATS = ["nc", 2, 3] if zarr.__version__ >= "3" else ["nc", 2]
VALUES = np.arange(18, dtype="f4").reshape(2, 3, 3)


def weather(time=(0, 1), since="days since 2000-01-01", calendar=None, **changes):
    given = {"lat": [10.0, 20, 30], "lon": [0.0, 90, 270], "dims": ("time", "lat", "lon")}
    given |= {"attrs": {"units": "K"}, "lat_units": "degrees_north"} | changes
    dated = {"units": since} | ({"calendar": calendar} if calendar else {})
    coordinates = {
        "time": ("time", list(time), dated),
        "lat": ("lat", given["lat"], {"units": given["lat_units"]}),
        "lon": ("lon", given["lon"], {"units": "degrees_east"}),
    }
    return xr.Dataset({"v": (given["dims"], VALUES + time[0], given["attrs"])}, coordinates)


def write(folder, kind, **datasets):
    for name, data in datasets.items():
        if kind == "nc":
            data.to_netcdf(folder / f"{name}.data", engine="h5netcdf")
        else:
            data.to_zarr(folder / f"{name}.data", **({"zarr_format": kind} if 3 in FORMATS else {}))
    return folder / "*.data"


DIFFERENCES = {
    "reversed": ({"lat": [30.0, 20, 10]}, r"order of 'lat'.*\[10.0, 20.0, 30.0\] against \[30"),
    "reversed tile": ({"lat": [60.0, 50, 40]}, "order of 'lat'"),
    "shuffled": ({"lat": np.float32([20, 10, 30])}, "order of 'lat'"),
    "rolled": ({"lon": [-90.0, 0, 90]}, "order of 'lon'"),
    "swapped": ({"dims": ("time", "lon", "lat")}, "name of axis 1, 'lat' against 'lon'"),
    "units": ({"attrs": {"units": "degC"}}, "their units, 'K' against 'degC'"),
    "axis units": ({"lat_units": "radians"}, "units of axis 1"),
}


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("difference", DIFFERENCES)
def test_a_difference_is_refused_unless_it_is_meant(tmp_path, kind, difference):
    changes, message = DIFFERENCES[difference]
    glob = write(tmp_path, kind, a=weather(), b=weather((2, 3), **changes))
    paths = sorted(tmp_path.glob("*.data"))
    arrays = [fastloader.open(path, "v") for path in paths]
    for source in (glob, paths, arrays, [array.view[1:] for array in arrays]):
        with pytest.raises(ValueError, match=rf"a\.data.* and .*b\.data.*{message}.*check_join"):
            fastloader.open(source, "v")
    meant = fastloader.open(glob, "v", check_join=False)
    assert_same(meant[...], np.concatenate([VALUES, VALUES + 2]))
    assert len(fastloader.open([meant, meant])) == 8


def test_a_view_can_mend_a_difference(tmp_path):
    write(tmp_path, "nc", a=weather(), b=weather(lat=[30.0, 20, 10]))
    a, b = (fastloader.open(tmp_path / f"{name}.data", "v") for name in "ab")
    assert_same(fastloader.open([a, b.view[:, ::-1]])[2:], VALUES[:, ::-1])


@pytest.mark.parametrize("kind", FORMATS)
def test_a_globs_times_must_rise(tmp_path, kind, capsys):
    months = {name: weather((30 * n, 30 * n + 1)) for n, name in enumerate(("jan", "feb", "mar"))}
    glob = write(tmp_path, kind, **months)
    with pytest.raises(ValueError, match=r"feb\.data.* and .*jan\.data.*times do not rise"):
        fastloader.open(glob, "v")
    assert cli.main(["inspect", str(glob), "v"]) and "do not rise" in capsys.readouterr().err
    for named in ("{jan,feb,mar}", "{mar,feb,jan}"):
        assert fastloader.open(tmp_path / f"{named}.data", "v")[2, 0, 0] == 30


@pytest.mark.parametrize(
    ("calendar", "last_day", "rises"),
    [(None, 59, True), (None, 60, False), ("noleap", 58, True), ("noleap", 59, False)],
)
def test_times_from_different_dates(tmp_path, calendar, last_day, rises):
    later = weather(since="hours since 2000-3-1 00:00:00", calendar=calendar)
    glob = write(tmp_path, "nc", a=weather((0, last_day), calendar=calendar), b=later)
    with pytest.raises(ValueError, match=r"a\.data.*b\.data.*units, 'days since 2000-01-01'"):
        fastloader.open(glob, "time")
    if rises:
        assert len(fastloader.open(glob, "v")) == 4
    else:
        with pytest.raises(ValueError, match="do not rise"):
            fastloader.open(glob, "v")


@pytest.mark.parametrize("kind", FORMATS)
def test_tiles_and_harmless_differences_join(tmp_path, kind):
    spelled = weather(
        (2, 3), "day since 2000-1-1T00:00:00Z", lat=np.float32([10, 20, 30]), attrs={}
    )
    glob = write(tmp_path, kind, a=weather(), b=weather(lat=[40.0, 50, 60]), c=spelled)
    assert fastloader.open(glob, "v").shape == (6, 3, 3)
    assert fastloader.open(tmp_path / "[ac].data", "time")[...].tolist() == [0, 1, 2, 3]


def table(columns=(1,), name="c", about=None, units="K", time=(0, 1), since=None, **others):
    coordinates = {name: (name, np.asarray(columns), about or {}), **others}
    coordinates["time"] = "time", np.asarray(time), {"units": since} if since else {}
    values = np.ones((len(time), len(columns)), "f4")
    return xr.Dataset({"v": (("time", name), values, {"units": units})}, coordinates)


def dated(year, *columns, **changes):
    return table(*columns, since=f"days since {year}-01-01", **changes)


def both(one, other, **changes):
    return dated(2000, one, **changes), dated(2001, other, **changes)


def months(units):
    return table(since=units % 1), table(since=units % 2)


TENTHS, EAST = np.arange(0, 360, 0.1), {"units": "degrees_east"}
UNLIKE = {
    "tenths of degrees": both(TENTHS, np.arange(-180, 180, 0.1), about=EAST),
    "in float32": both(
        np.float32(TENTHS), np.sort((np.float32(TENTHS) + 180) % 360 - 180), about=EAST
    ),
    "longitudes by name": both(TENTHS, TENTHS - 180, name="lon"),
    "other levels": both([500, 850], [700, 1000], name="level"),
    "long ids": both([50000001, 60000000, 50000002], [50000002, 60000000, 50000001]),
    "labels of bytes": both([b"red", b"green"], [b"green", b"red"]),
    "names beside": (dated(2000, [1, 2], n=("c", [*"ab"])), dated(2001, [1, 2], n=("c", [*"ba"]))),
    "plain times": (table(time=[5, 6]), table(time=[3, 4])),
    "time zones": (
        table(since="hours since 2000-01-01"),
        table(since="hours since 2000-01-01 06:00 +08:00"),
    ),
}
ALIKE = {
    "runs": (table(), table()),
    "members": (dated(2000, member=0), dated(2000, member=1)),
    "kelvin": (dated(2000), dated(2001, units="kelvin")),
    "powers": (dated(2000, units="m/s"), dated(2001, units="m s**-1")),
    "degrees": (dated(2000, about=EAST), dated(2001, about={"units": "degree_E"})),
    "no offset": months("days since 2000-0%d-01 00:00:00.0 0:00"),
    "an offset": months("days since 2000-0%d-01 00:00:00 +08:00"),
    "no day": months("days since 2000-0%d"),
    "durations": (table(since="hours"), table(time=[1, 2], since="days")),
    "1 MHz": [table(since=f"microseconds since 2020-01-01 00:00:00.00000{n}") for n in (0, 2)],
    "dated columns": [dated(year, [1, 2]).transpose() for year in (2000, 2001)],
}


@pytest.mark.parametrize("kind", FORMATS[:2])
@pytest.mark.parametrize("case", [*UNLIKE, *ALIKE])
def test_files_as_people_write_them(tmp_path, kind, case):
    a, b = (UNLIKE | ALIKE)[case]
    glob = write(tmp_path, kind, a=a, b=b)
    if case in ALIKE:
        assert len(fastloader.open(glob, "v")) == 4
    else:
        with pytest.raises(ValueError, match=r"a\.data.*b\.data.*check_join"):
            fastloader.open(glob, "v")


def test_bounds_have_the_units_of_their_times(tmp_path):
    a, b = (dated(year, [0, 1]).drop_vars("c") for year in (2000, 2001))
    for each in (a, b):
        each["v"].attrs, each["time"].attrs["bounds"] = {}, "v"
    with pytest.raises(ValueError, match="their units, 'days since 2000"):
        fastloader.open(write(tmp_path, "nc", a=a, b=b), "v")


def test_a_file_that_is_rewritten_is_compared_again(tmp_path):
    glob = write(tmp_path, "nc", a=weather(), b=weather((2, 3)))
    checked, meant = fastloader.open(glob, "v"), fastloader.open(glob, "v", check_join=False)
    write(tmp_path, "nc", b=weather((2, 3), lat=[30.0, 20, 10]))
    with pytest.raises(OSError, match=r"changed.*order of 'lat'"):
        checked[...]
    assert len(meant[...]) == 4


def test_objects_are_compared_too():
    frame = pd.DataFrame({"x": [1.0], "y": [2.0]})
    with pytest.raises(ValueError, match=r"labels of axis 1, \['x', 'y'\] against \['y', 'x'\]"):
        fastloader.open([frame, frame[["y", "x"]]])
    with pytest.raises(ValueError, match="order of 'lat'"):
        fastloader.open([weather()["v"], weather(lat=[30.0, 20, 10])["v"]])
    assert len(fastloader.open([weather()["v"], weather()["v"]])) == 4


def test_hdf5_enums_and_labelled_axes(tmp_path):
    for name, kinds in (("a", ["cat", "dog"]), ("b", ["dog", "cat"])):
        with h5py.File(tmp_path / f"{name}.h5", "w") as file:
            dtype = h5py.enum_dtype({kind: number for number, kind in enumerate(kinds)})
            file.create_dataset("kind", (3,), dtype)
            file["scores"], file["names"] = np.ones((3, 2)), np.array(kinds, "S")
            file["names"].make_scale("kind")
            file["scores"].dims[1].attach_scale(file["names"])
    for key, message in (("kind", "categories"), ("scores", "labels of 'kind'")):
        with pytest.raises(ValueError, match=message):
            fastloader.open(tmp_path / "*.h5", key)


def write_cells(path, genes, kinds):
    anndata, sparse = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    dense = np.arange(6, dtype="f4").reshape(2, 3)
    cells = pd.DataFrame({"kind": pd.Categorical(kinds)}, index=["c0", "c1"])
    data = anndata.AnnData(sparse.csr_matrix(dense), cells, pd.DataFrame(index=[*genes]))
    data.layers["dense"] = dense
    data.write_h5ad(path) if path.suffix == ".h5ad" else data.write_zarr(path)
    return dense


@pytest.mark.parametrize("suffix", ["h5ad", "zarr"])
def test_genes_and_categories_of_anndata(tmp_path, suffix):
    for name, genes, kinds in (("a", "pqr", "BT"), ("b", "pqr", "TB"), ("c", "prq", "KT")):
        dense = write_cells(tmp_path / f"{name}.{suffix}", genes, [*kinds])
    genes = r"labels of axis 1, \['q', 'r'\] against \['r', 'q'\] from position 1"
    for key, message in (("X", genes), ("layers/dense", genes), ("obs/kind/codes", "categories")):
        assert len(fastloader.open(tmp_path / f"[ab].{suffix}", key)) == 4
        with pytest.raises(ValueError, match=rf"a\.{suffix}.* and .*c\.{suffix}.*{message}"):
            fastloader.open(tmp_path / f"*.{suffix}", key)
    a, c = (fastloader.open(tmp_path / f"{name}.{suffix}", "X") for name in "ac")
    assert_same(fastloader.open([a, c.view[:, [0, 2, 1]]])[2:], dense[:, [0, 2, 1]])


def zipped(folder):
    store = zarr.storage.ZipStore(shutil.make_archive(folder, "zip", folder), mode="r")
    return zarr.open_group(store, mode="r")


def test_a_csr_matrix_in_a_zipped_store(tmp_path):
    dense = write_cells(tmp_path / "a.zarr", "pqr", ["B", "T"])
    write_cells(tmp_path / "b.zarr", "rqp", ["B", "T"])
    group = zipped(tmp_path / "a.zarr")
    assert_same(fastloader.open(group, "X")[...], dense)
    assert_same(fastloader.open(group["X"])[...], dense)
    with pytest.raises(ValueError, match=r"a\.zarr\.zip.*b\.zarr\.zip.*labels of axis 1"):
        fastloader.open([group, zipped(tmp_path / "b.zarr")], "X")
    with pytest.raises(OSError, match="zipped Zarr store"):
        fastloader.open(tmp_path / "a.zarr.zip", "X")


@pytest.mark.parametrize("kind", FORMATS[1:])
def test_a_zipped_store_is_decoded(tmp_path, kind):
    data = weather().where(VALUES.sum(0) != 9)
    data["v"].encoding["_FillValue"] = -999.0
    write(tmp_path, kind, a=data)
    assert_same(fastloader.open(zipped(tmp_path / "a.data"), "v")[...], data["v"].values)


READERS = {
    "open": lambda files: fastloader.open(files)[...],
    "raw": lambda files: fastloader.open(files, dtype=torch.int64, offset=128)[...],
    "stack": lambda files: fastloader.stack(files)[...],
    "ArrayDataset": lambda files: fastloader.ArrayDataset(files)[:],
    "FileDataset": lambda files: list(fastloader.FileDataset(files)),
}


@pytest.mark.parametrize("reader", READERS)
def test_files_in_no_fixed_order(tmp_path, reader):
    paths = [tmp_path / f"{number}.npy" for number in range(12)]
    for number, path in enumerate(paths):
        np.save(path, np.int64([number]))
    numbers, read = [*range(12)], READERS[reader]
    assert np.ravel(read(set(paths))).tolist() == np.ravel(read(iter(paths))).tolist() == numbers
    assert np.ravel(read(paths[::-1])).tolist() == numbers[::-1]
    listings = [tmp_path.glob("*.npy"), map(str, tmp_path.iterdir())]
    for listing in [reversed(paths), *listings * ([*tmp_path.iterdir()] != paths)]:
        with pytest.raises(ValueError, match=r"sort them: pass sorted\(\.\.\.\)"):
            read(listing)


@pytest.mark.posix
@pytest.mark.parametrize("pattern", ["*/x.npy", "**/x.npy", "a/*.npy"])
def test_a_link_that_leads_nowhere_is_an_error(tmp_path, pattern):
    (tmp_path / "a").mkdir()
    np.save(tmp_path / "a/x.npy", [1])
    os.symlink("gone", tmp_path / ("a/y.npy" if pattern[0] == "a" else "b"))
    for reader in (fastloader.open, fastloader.FileDataset, fastloader.RecordDataset):
        with pytest.raises(FileNotFoundError, match=r"(b|y\.npy)' is a link that leads nowhere"):
            reader(tmp_path / pattern)


@pytest.mark.posix
@pytest.mark.parametrize("link", ["1", "1/0"])
def test_a_chunk_behind_such_a_link_is_no_fill_value(tmp_path, link):
    form = {"zarr_format": 2} if 3 in FORMATS else {}
    written = zarr.open_array(
        tmp_path, mode="w", shape=(3, 2), chunks=(1, 2), dtype="i4", dimension_separator="/", **form
    )
    written[0] = 7
    (tmp_path / link).parent.mkdir(exist_ok=True)
    os.symlink("gone", tmp_path / link)
    array = fastloader.open(tmp_path)
    assert array[[0, 2], 0].tolist() == [7, 0]
    with pytest.raises(OSError, match=r"chunk \(1, 0\).*link that leads nowhere"):
        array[1]


def test_a_virtual_dataset_needs_all_its_sources(tmp_path):
    layout = h5py.VirtualLayout((2, 3), "i4")
    for row in range(2):
        with h5py.File(tmp_path / f"{row}.h5", "w") as file:
            layout[row] = h5py.VirtualSource(file.create_dataset("x", data=np.int32([1, 2, 3])))
    with h5py.File(tmp_path / "all.h5", "w") as file:
        file.create_virtual_dataset("x", layout)
    opened = fastloader.open(tmp_path / "all.h5")
    h5py.File(tmp_path / "1.h5", "w").close()
    with pytest.raises(FileNotFoundError, match=r"all\.h5.*missing sources.*/x in .*1\.h5"):
        fastloader.open(tmp_path / "all.h5")
    (tmp_path / "1.h5").unlink()
    for read in (lambda: fastloader.open(tmp_path / "all.h5"), lambda: opened[1]):
        with pytest.raises(FileNotFoundError, match=r"all\.h5.*missing sources.*1\.h5"):
            read()
