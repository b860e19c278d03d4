"""Open files and odd arrays in a dataset that is pickled for its workers."""

import functools
import io
import pickle
import tarfile
import zipfile

import numpy as np
import pytest
import torch
from loader_kit import Calls, describe, run_script

import fastloader

CONTENT = b"one\r\ntwo\nthree\rfour"


def in_workers(function, handle, length=4):
    """Two epochs, for which the workers must be kept."""
    dataset = Calls(functools.partial(function, handle), length)
    options = {"num_workers": 2, "multiprocessing_context": "forkserver", "collate_fn": list}
    with fastloader.DataLoader(dataset, **options) as loader:
        epochs = [[sample for (sample,) in loader] for _ in range(2)]
        assert loader.stats().worker_starts == 1, loader.stats().refreshes
    assert describe(epochs[0]) == describe(epochs[1])
    return epochs[0]


def read_on(file, index):
    start = file.tell()
    rest = file.readlines()
    file.seek(start)
    return type(file).__name__, rest


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [{"mode": "rb"}, {"mode": "rb", "buffering": 0}, {"encoding": "latin-1"}]
    + [{"newline": newline} for newline in ("", "\n", "\r", "\r\n")],
)
def test_a_plain_file_arrives_as_it_was_opened_and_where_it_was(tmp_path, monkeypatch, options):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_bytes(CONTENT)
    with open("a", **options) as file:
        monkeypatch.chdir("/")
        file.read(2)
        assert in_workers(read_on, file) == [read_on(file, 0)] * 4


def test_a_file_that_is_written_or_was_replaced_is_refused(tmp_path):
    (path := tmp_path / "a").write_bytes(CONTENT)
    with open(path, "r+b") as written, open(path, "rb") as replaced:
        path.unlink()
        path.write_bytes(b"other")
        for file in (written, replaced):
            with pytest.raises((TypeError, pickle.PicklingError), match="cannot pickle"):
                in_workers(read_on, file)


def read_zipped(archive, index):
    return archive.read(str(index))


def read_tarred(archive, index):
    return archive.extractfile(str(index)).read()


MEMBERS = [CONTENT * (index + 1) for index in range(4)]


def test_a_zip_file(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for index, member in enumerate(MEMBERS):
            archive.writestr(str(index), member)
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert in_workers(read_zipped, archive) == MEMBERS


@pytest.mark.parametrize("compression", ["", "gz", "bz2", "xz"])
def test_a_tar_file(tmp_path, compression):
    with tarfile.open(tmp_path / "a.tar", f"w:{compression}") as archive:
        for index, member in enumerate(MEMBERS):
            info = tarfile.TarInfo(str(index))
            info.size = len(member)
            archive.addfile(info, io.BytesIO(member))
    with tarfile.open(tmp_path / "a.tar") as archive:
        assert in_workers(read_tarred, archive) == MEMBERS


NETCDF = """
    import multiprocessing, netCDF4, numpy as np, fastloader

    class Rows:
        def __init__(self):
            self.file = netCDF4.Dataset("a.nc")
            self.raw = self.file["inner/raw"]
            self.raw.set_auto_scale(False)
        def __len__(self):
            return 3
        def __getitem__(self, index):
            return float(self.file["scaled"][index]), float(self.raw[index])

    if __name__ == "__main__":
        with netCDF4.Dataset("a.nc", "w") as file:
            file.createDimension("t", 3)
            for name in ("scaled", "inner/raw"):
                variable = file.createVariable(name, "i2", "t")
                variable.scale_factor = 0.5
                variable[:] = [1, 2, 3]
        options = dict(num_workers=1, multiprocessing_context="spawn")
        with fastloader.DataLoader(rows := Rows(), None, **options) as loader:
            assert list(loader) == list(loader) == [list(rows[index]) for index in range(3)]
            print(rows[0], *(start.way for start in loader.stats().pass_starts))
"""


@pytest.mark.slow
@pytest.mark.needs("netCDF4")
def test_netcdf4s_objects(tmp_path):
    # Apart, since netCDF4 brings an HDF5 library of its own. It is not a trusted library.
    assert run_script(tmp_path, NETCDF) == "(1.0, 2.0) new spares\n"


def read_lmdb(env, index):
    with env.begin() as txn:
        return txn.get(b"%d" % index)


@pytest.mark.parametrize("method", ["fork", "forkserver"])
@pytest.mark.parametrize("lock", [False, True])
def test_lmdb_through_a_lazy_handle(tmp_path, method, lock):
    lmdb = pytest.importorskip("lmdb")
    with lmdb.open(str(tmp_path)) as env, env.begin(write=True) as txn:
        for index, member in enumerate(MEMBERS):
            txn.put(b"%d" % index, member)
    handle = fastloader.LazyHandle(lmdb.open, str(tmp_path), readonly=True, lock=lock)
    dataset = Calls(functools.partial(read_lmdb, handle), 4)
    with fastloader.DataLoader(
        dataset, None, num_workers=2, multiprocessing_context=method
    ) as ours:
        assert list(ours) == list(ours) == MEMBERS
        assert ours.stats().worker_starts == 1, ours.stats().refreshes


def row_of(array, index):
    return array[index : index + 1]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(4, dtype=">f4"),
        np.arange(8, dtype=">i2").reshape(4, 2, order="F"),
        np.ma.masked_array(np.arange(4, dtype=">f4")),
        np.arange(4, dtype=">f4").view(np.recarray),
    ],
)
def test_a_big_endian_array_arrives_as_it_does_in_torchs_workers(array):
    dataset = Calls(functools.partial(row_of, array), 4)
    options = {"batch_size": 2, "num_workers": 1, "multiprocessing_context": "forkserver"}

    def outcome(loader):
        try:
            return describe(list(loader))
        except ValueError as error:  # From Python 3.14 on, pickle keeps the byte order.
            return str(error).splitlines()[-1]

    with fastloader.DataLoader(dataset, **options) as loader:
        assert outcome(loader) == outcome(torch.utils.data.DataLoader(dataset, **options))
