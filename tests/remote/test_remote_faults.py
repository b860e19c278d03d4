"""Servers as they really behave. A failure never passes for a file that is not there."""

import copy
import os
import time
import traceback

import h5py
import numpy as np
import pytest
from record_writers import write_mds
from remote_fixtures import ROWS, write_hdf5, write_npy

import fastloader


def write_years(folder):
    for year in range(3):
        (folder / f"year{year}").mkdir()
        write_npy(folder / f"year{year}" / "x.npy", ROWS[year : year + 1])


def write_sparse_zarr(path):
    zarr = pytest.importorskip("zarr", "3")
    zarr.create_array(path, shape=ROWS.shape, dtype="i4", chunks=(16, 40, 50))[:200] = ROWS[:200]


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["*/x.npy", "**/*.npy"])
@pytest.mark.parametrize("fault", [{"status": 503}, {"stall": True}, {"status": 403}], ids=str)
def test_a_folder_that_cannot_be_listed_is_not_left_out(remote, impatient, fault, pattern):
    write_years(remote.folder)
    if fault != {"status": 403}:
        remote.server.behave(only="year1", times=1, **fault)
        np.testing.assert_array_equal(fastloader.open(f"{remote.url}/{pattern}"), ROWS[:3])
    remote.server.behave(only="year1", **fault)
    with pytest.raises(OSError, match="year1"):
        fastloader.open(f"{remote.url}/{pattern}")


@pytest.mark.parametrize("fault", [{"status": 404}, {"redirect": "/login/"}], ids=str)
def test_nor_is_one_that_is_listed_and_then_denied(http, fault):
    write_years(http.folder)
    (http.folder.parent / "login").mkdir(exist_ok=True)
    http.server.behave(only="year1", **fault)
    with pytest.raises(OSError, match="year1"):
        fastloader.open(f"{http.url}/*/x.npy")


@pytest.mark.parametrize("fault", [{"redirect": "/login/"}, {"status": 404}], ids=str)
def test_chunks_behind_an_expired_login_are_not_fill_values(http, fault):
    write_sparse_zarr(http.folder / "a.zarr")
    (http.folder.parent / "login").mkdir(exist_ok=True)
    array = fastloader.open(f"{http.url}/a.zarr")
    assert (array[0] == ROWS[0]).all() and not array[-1].any()
    http.server.behave(**fault)
    for _ in range(2):
        with pytest.raises(OSError, match=r"a\.zarr"):
            array[100]
    http.server.behave()
    np.testing.assert_array_equal(array[100], ROWS[100])


def test_a_bucket_that_is_gone_is_not_fill_values(s3):
    write_sparse_zarr(s3.folder / "a.zarr")
    array = fastloader.open(f"{s3.url}/a.zarr")
    array[0]
    s3.server.behave(status=404)
    with pytest.raises(OSError, match=r"a\.zarr"):
        array[100]


@pytest.mark.slow
def test_a_server_that_asks_to_wait_is_waited_for(remote, impatient):
    write_npy(remote.folder / "a.npy")
    remote.server.behave(status=429, times=2, headers={"Retry-After": 1})
    started_s = time.monotonic()
    assert fastloader.open(f"{remote.url}/a.npy").shape == ROWS.shape
    assert time.monotonic() - started_s >= 1
    remote.server.behave(status=429, headers={"Retry-After": 3600})
    with pytest.raises(ConnectionError, match="asks to wait 3600 s"):
        fastloader.open(f"{remote.url}/a.npy")


@pytest.mark.parametrize(
    "habit",
    [
        {"most_bytes": 5000},
        {"headers": {"Content-Encoding": ""}},
        {"head": False, "head_status": 404},
    ],
    ids=str,
)
def test_a_server_with_a_habit_is_read(http, habit):
    write_hdf5(http.folder / "a.h5")
    write_sparse_zarr(http.folder / "a.zarr")
    http.server.behave(**habit)
    for name in ("a.h5", "a.zarr"):
        np.testing.assert_array_equal(fastloader.open(f"{http.url}/{name}")[:40], ROWS[:40])


@pytest.mark.parametrize(
    "form", ["http://user:SECRET@{}", "http://SECRET@{}", "http://{}?v=1&X-Goog-Signature=SECRET"]
)
def test_secrets_in_a_url_are_sent_and_never_shown(http, impatient, form):
    write_npy(http.folder / "a.npy")
    url = form.format(f"{http.url.removeprefix('http://')}/a.npy")
    array = fastloader.open(url)
    np.testing.assert_array_equal(copy.deepcopy(array)[3], ROWS[3])
    assert bool(http.server.take_log()["authorized"]) == ("@" in form)
    shown = [repr(array), repr(fastloader.FileDataset([url]))]
    attempts = [
        lambda: array[9],
        lambda: fastloader.open(url),
        lambda: fastloader.RecordDataset(url),
    ]
    for fault in ({"status": 403}, {"status": 404}, {"drop": 1.0}, {"redirect": "{}"}):
        http.server.behave(**fault)
        for attempt in attempts:
            with pytest.raises(OSError, match=r"a\.npy") as caught:
                attempt()
            shown += traceback.format_exception(caught.value)
    assert "SECRET" not in "".join(shown)


def test_files_below_a_url_with_a_password_are_found(http):
    write_mds(http.folder / "a" / "b", {"x": "int"}, [{"x": 7}])
    url = http.url.replace("//", "//user:SECRET@")
    assert fastloader.RecordDataset(f"{url}/*")[0] == {"x": 7}
    log = http.server.take_log()
    assert log["authorized"] == log["GET"] + log["HEAD"]


@pytest.mark.parametrize("name", ["index", "blocks"])
def test_a_link_in_place_of_a_staging_file_is_not_followed(http, tmp_path, name):
    write_npy(http.folder / "a.npy")
    (target := tmp_path / "thesis.txt").write_text("years of work")
    (tmp_path / "fastloader-staging-1").mkdir()
    os.symlink(target, tmp_path / "fastloader-staging-1" / name)
    cache = fastloader.Cache(0, directory=tmp_path, disk="8MiB")
    with pytest.warns(UserWarning, match="a link stands in place of a file"):
        np.testing.assert_array_equal(fastloader.open(f"{http.url}/a.npy", cache=cache), ROWS)
    assert target.read_text() == "years of work"


@pytest.mark.parametrize("kind", ["virtual", "external"])
def test_values_that_lie_in_other_files_are_refused_by_url(http, kind):
    with h5py.File(http.folder / "a.h5", "w") as file:
        if kind == "external":
            file.create_dataset("x", data=ROWS, external=str(http.folder / "raw"))
        else:
            layout = h5py.VirtualLayout(ROWS.shape, ROWS.dtype)
            layout[:] = h5py.VirtualSource(write_hdf5(http.folder / "b.h5"), "x", ROWS.shape)
            file.create_virtual_dataset("x", layout)
    with pytest.raises(OSError, match=r"'/x' in .*a\.h5.*in other files"):
        fastloader.open(f"{http.url}/a.h5")


def test_remote_files_of_one_sample_each_are_native(remote):
    for number in range(12):
        write_npy(remote.folder / f"{number}.npy", ROWS[number])
    with fastloader.DataLoader(fastloader.FileDataset(remote.url), 12, num_workers=2) as loader:
        np.testing.assert_array_equal(next(iter(loader)), ROWS[:12])
        assert loader.stats().lane == "native"
