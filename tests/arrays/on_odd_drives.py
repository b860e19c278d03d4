"""Run by test_odd_drives.py, with odd_drives.c preloaded. Prints what each case raised."""

import gzip
import io
import itertools
import json
import multiprocessing
import os
import sys
import tarfile
import traceback
import warnings
from pathlib import Path

import h5py
import numpy as np
import zarr
from torch.utils.data import ConcatDataset

import fastloader

ROWS = 8


def write_hdf5(path, number):
    with h5py.File(path, "w") as file:
        values = np.full((ROWS, 4), number, "u1")
        file.create_dataset("x", data=values, chunks=(2, 4), fletcher32=True)


def write_zarr(path, number):
    path.mkdir(exist_ok=True)
    if not (path / ".zarray").exists():
        form = {"shape": [ROWS, 4], "chunks": [2, 4], "dtype": "|u1", "order": "C"}
        rest = {"zarr_format": 2, "compressor": {"id": "gzip"}, "fill_value": 0, "filters": None}
        (path / ".zarray").write_text(json.dumps(form | rest))
    for chunk in range(ROWS // 2):
        (path / f"{chunk}.0").write_bytes(gzip.compress(bytes([number]) * 8, compresslevel=0))


def write_npy(path, number):
    """At one size, with a header that changes too."""
    with open(path, "wb") as file:
        np.save(file, np.full((ROWS, 4), number, ("<i4", "<f4")[number % 2]))


def write_tar(path, number):
    """At one size, with members that move."""
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as archive:
        for row in range(ROWS):
            member = tarfile.TarInfo(f"{row}.cls")
            data = b"%d" % number + b" " * 600 * (row == number % 2)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


def array(path, cache=None):
    return fastloader.ArrayDataset(fastloader.open(path, cache=cache))


def records(path, cache=None):
    return fastloader.RecordDataset(path, transform={"cls": int}, cache=cache)


class OwnClass:
    library = "h5py"

    def __init__(self, path, cache=None):
        self.path = path

    def __len__(self):
        return 10 * ROWS

    def __getitem__(self, index):
        with h5py.File(self.path, "r") as file:
            return (file["x"][index % ROWS],)


class OwnZarrClass(OwnClass):
    library = "zarr"

    def __init__(self, path, cache=None):
        self.array = zarr.open_array(path, mode="r")

    def __getitem__(self, index):
        return (self.array[index % ROWS],)


READERS = {
    "hdf5": (write_hdf5, array),
    "zarr": (write_zarr, array),
    "npy": (write_npy, array),
    "tar": (write_tar, records),
    "h5py": (write_hdf5, OwnClass),
    "zarr-python": (write_zarr, OwnZarrClass),
}


def numbers_in(batches):
    fields = (batch["cls"] if type(batch) is dict else batch[0] for batch in batches)
    values = (int(value) for field in fields for value in np.ravel(field))
    return [value for value, _ in itertools.groupby(values)]


def epoch(loader, is_quick=True):
    found, stats = numbers_in(loader), loader.stats()
    dataset = getattr(loader.dataset, "datasets", [loader.dataset])[0]
    if not isinstance(dataset, OwnClass):
        assert stats.lane == "native" and not stats.native_fallbacks, stats
    elif is_quick:
        assert stats.shortcuts[dataset.library] == "used", stats.shortcuts
    return found


def staged(folder):
    return fastloader.Cache("4MiB", directory=folder.parents[1] / "staging", disk="8MiB")


def files_keep_apart(folder, write, read, cache=None):
    for number in (2, 4):
        write(folder / f"{number}.data", number)
    both = ConcatDataset(read(folder / f"{number}.data", cache) for number in (2, 4))
    with fastloader.DataLoader(both, 4, num_workers=1) as loader:
        for _ in range(2):
            assert epoch(loader) == [2, 4]


def chunks_keep_apart(folder, write, read):
    """They are stored raw, and so are read through the table of open files."""
    write(folder, 0)
    form = json.loads((folder / ".zarray").read_text())
    (folder / ".zarray").write_text(json.dumps(form | {"compressor": None}))
    for chunk in range(ROWS // 2):
        (folder / f"{chunk}.0").write_bytes(bytes([chunk]) * 8)
    with fastloader.DataLoader(read(folder), 2, num_workers=1) as loader:
        assert epoch(loader) == [0, 1, 2, 3] * (len(loader.dataset) // ROWS)


def staged_files_keep_apart(folder, write, read):
    files_keep_apart(folder, write, read, staged(folder))


def rewrites_show(folder, write, read, cache=None, order=lambda dataset: None):
    write(path := folder / "a.data", 1)
    dataset = read(path, cache)
    with fastloader.DataLoader(dataset, 4, sampler=order(dataset), num_workers=1) as loader:
        for number in (1, 2, 3, 4):
            write(path, number)
            assert epoch(loader, is_quick=False) == [number]


def rewrites_show_to_a_sampler(folder, write, read):
    rewrites_show(folder, write, read, order=fastloader.ChunkShuffleSampler)


def staged_rewrites_show(folder, write, read):
    rewrites_show(folder, write, read, staged(folder))


def rewrites_show_at_the_next_read(folder, write, read):
    write(path := folder / "a.data", 1)
    dataset = read(path)
    for number in range(1, 12):
        write(path, number)
        assert numbers_in([dataset[0]]) == [number]


def swaps_show(folder, write, read):
    for number in (2, 4):
        write(folder / f"{number}.data", number)
    (link := folder / "latest.data").symlink_to("2.data")
    dataset = read(link)
    for number in (2, 4) * 3:
        link.unlink()
        link.symlink_to(f"{number}.data")
        assert numbers_in([dataset[0]]) == [number]


class HoldsItsFile:
    def __init__(self, path, cache=None):
        self.file = open(path, "rb")  # noqa: SIM115

    def __len__(self):
        return 1

    def __getitem__(self, index):
        return (os.pread(self.file.fileno(), 1, 0)[0],)


def rewrites_of_an_open_file_end_the_workers(folder, write, read):
    (path := folder / "a.data").write_bytes(b"1")
    with fastloader.DataLoader(HoldsItsFile(path), num_workers=1) as loader:
        for number in range(4):
            path.write_bytes(bytes([number]))
            assert numbers_in(loader) == [number]
            assert loader.stats().pass_starts[-1].way == "new"


def edits_of_a_module_show(folder, write, read):
    sys.path.append(str(folder))
    os.environ["PYTHONDONTWRITEBYTECODE"] = "1"  # Python's own cache goes by whole seconds too.
    sys.dont_write_bytecode = True
    multiprocessing.set_forkserver_preload(["torch", "h5py", "zarr", "fastloader.pool.spawned"])
    source = "def collate(batch): return [{}]"
    (path := folder / "edited.py").write_text(source.format(0))
    options = {"collate_fn": __import__("edited").collate, "multiprocessing_context": "forkserver"}
    with fastloader.DataLoader(range(1), num_workers=1, **options) as loader:
        for number in range(6):
            path.write_text(source.format(number))
            assert numbers_in(loader) == [number]


CASES = {
    f"{drive} {case.__name__} {reader}": (drive, case, *READERS[reader])
    for drive, case, readers in [
        ("no-inodes", files_keep_apart, ["hdf5", "npy", "tar", "h5py"]),
        ("no-inodes", chunks_keep_apart, ["zarr", "zarr-python"]),
        ("whole-seconds", rewrites_show_to_a_sampler, ["hdf5", "zarr"]),
        ("no-inodes", staged_files_keep_apart, ["hdf5", "tar"]),
        ("varying-inodes", files_keep_apart, READERS),
        ("varying-inodes", staged_rewrites_show, ["hdf5"]),
        ("whole-seconds", rewrites_show, READERS),
        ("whole-seconds", staged_rewrites_show, ["hdf5", "zarr", "tar"]),
        ("whole-seconds", rewrites_show_at_the_next_read, ["hdf5", "zarr", "npy"]),
        ("whole-seconds", rewrites_of_an_open_file_end_the_workers, ["npy"]),
        ("whole-seconds", edits_of_a_module_show, ["npy"]),
        ("hundredths", rewrites_show_at_the_next_read, ["zarr", "npy"]),
        ("equal-stamps", swaps_show, ["hdf5", "zarr", "npy"]),
    ]
    for reader in readers
}

if __name__ == "__main__":
    warnings.filterwarnings("error", "A batch could not be read natively")
    errors = {}
    for name, (drive, case, write, read) in CASES.items():
        (folder := Path.cwd() / drive / name.partition(" ")[2]).mkdir(parents=True)
        if drive == "no-inodes" and os.stat(folder).st_ino:
            sys.exit(print("null"))
        try:
            errors[name] = case(folder, write, read)
        except Exception:
            errors[name] = traceback.format_exc()
    print(json.dumps(errors))
