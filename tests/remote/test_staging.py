import contextlib
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import pytest
from record_writers import assert_same, write_mds
from remote_fixtures import ROWS, aged, epoch_of, write_hdf5, write_npy

import fastloader
from fastloader import ArrayDataset, Cache, DataLoader, RecordDataset


def staged(url, directory, key=None, disk="64MiB"):
    return fastloader.open(url, key, cache=Cache("1MiB", directory=directory, disk=disk))


def disk_use(directory):
    sizes = (path.stat() for path in directory.rglob("*") if path.is_file())
    return sum(max(size.st_size, getattr(size, "st_blocks", 0) * 512) for size in sizes)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["auto", "process"])
def test_the_second_epoch_and_the_next_job_download_nothing(remote, tmp_path, mode):
    write_hdf5(remote.folder / "a.h5")
    dataset = ArrayDataset(staged(f"{remote.url}/a.h5", tmp_path, "x"))
    with DataLoader(dataset, 32, num_workers=2, worker_mode=mode) as loader:
        assert_same(epoch_of(loader), ROWS)
        assert remote.server.take_log()["bytes"] < 1.5 * (remote.folder / "a.h5").stat().st_size
        assert_same(epoch_of(loader), ROWS)
    assert_same(staged(f"{remote.url}/a.h5", tmp_path, "x")[:], ROWS)
    assert remote.server.take_log()["GET"] == 0


@pytest.mark.parametrize(
    "options",
    [{}, {"num_workers": 1}, {"num_workers": 1, "worker_mode": "process"}],
    ids=str,
)
def test_a_changed_source_is_never_served(remote, tmp_path, options):
    write_npy(remote.folder / "a.npy", ROWS[:8])
    with DataLoader(ArrayDataset(staged(f"{remote.url}/a.npy", tmp_path)), 4, **options) as loader:
        assert_same(epoch_of(loader), ROWS[:8])
        write_npy(remote.folder / "a.npy", ROWS[8:16])
        assert_same(epoch_of(loader), ROWS[8:16])
        write_npy(remote.folder / "a.npy", ROWS[16:24])
        assert_same(staged(f"{remote.url}/a.npy", tmp_path)[:], ROWS[16:24])


@pytest.mark.parametrize("options", [{}, {"num_workers": 1, "persistent_workers": True}], ids=str)
def test_a_shard_that_changes_without_its_index_is_never_served(http, tmp_path, options):
    def write(number):
        source = write_mds(tmp_path / str(number), {"text": "str"}, [{"text": str(number)}])
        shutil.copy(source / "shard.00000.mds", http.folder)
        aged(http.folder / "shard.00000.mds")
        return source

    aged(Path(shutil.copy(write(1) / "index.json", http.folder)))
    dataset = RecordDataset(http.url, cache=Cache(directory=tmp_path / "staged"))
    with DataLoader(dataset, **options) as loader:
        assert list(loader) == [{"text": ["1"]}]
        write(2)
        assert list(loader) == [{"text": ["2"]}]


@pytest.mark.parametrize("validators", [["Last-Modified"], []])
def test_a_change_within_a_second_shows_without_an_etag(http, tmp_path, validators):
    http.server.behave(validators=validators)
    arrays = []
    for rows in (ROWS[:4], ROWS[4:8]):
        np.save(http.folder / "a.npy", rows)
        arrays.append(staged(f"{http.url}/a.npy", tmp_path))
        assert_same(arrays[-1][:], rows)


@pytest.mark.parametrize("disk", [1000, 70_000, 1_000_000])
def test_the_limit_holds_also_when_it_shrinks(http, tmp_path, disk):
    write_npy(http.folder / "a.npy")
    if disk > 1000:
        staged(f"{http.url}/a.npy", tmp_path)[:]
        assert disk_use(tmp_path) > ROWS.nbytes
    array = staged(f"{http.url}/a.npy", tmp_path, disk=disk)
    for _ in range(2):
        assert_same(array[:], ROWS)
    assert disk_use(tmp_path) <= disk


@pytest.mark.parametrize(
    "damage", ["scribble", "truncate", pytest.param("remove", marks=pytest.mark.posix)]
)
def test_damaged_staging_files_are_only_misses(http, tmp_path, damage):
    write_npy(http.folder / "a.npy")
    array = staged(f"{http.url}/a.npy", tmp_path)
    array[:]
    luck = random.Random(0)
    for path in tmp_path.glob("*/*"):
        with open(path, "r+b") as file:
            size = file.seek(0, os.SEEK_END)
            for _ in range(300 * (damage == "scribble" and size > 0)):  # A lock is empty.
                file.seek(luck.randrange(size - 8))
                file.write(luck.randbytes(8))
            file.truncate(size // 2 if damage == "truncate" else size)
    if damage == "remove":
        shutil.rmtree(next(tmp_path.iterdir()))
    assert_same(array[:], ROWS)
    for _ in range(2):
        http.server.take_log()
        assert_same(staged(f"{http.url}/a.npy", tmp_path)[:], ROWS)
    assert http.server.take_log()["GET"] == 0


@pytest.mark.posix
def test_jobs_that_share_a_directory_and_are_killed_read_only_right_bytes(http, tmp_path):
    write_npy(http.folder / "a.npy")

    def start_job():
        if pid := os.fork():
            return pid
        try:
            array, luck = staged(f"{http.url}/a.npy", tmp_path, disk=600_000), random.Random()
            while True:
                rows = slice(first := luck.randrange(256), first + 20)
                assert_same(array[rows], ROWS[rows])
        finally:
            os._exit(1)

    jobs = [start_job(), start_job()]
    for round_ in range(12):
        while http.server.take_log()["GET"] < 3:
            time.sleep(0.05)
        os.kill(jobs[0], signal.SIGKILL)
        assert os.waitpid(jobs.pop(0), 0)[1] == signal.SIGKILL
        jobs += [start_job()] if round_ < 10 else []
    assert_same(staged(f"{http.url}/a.npy", tmp_path, disk=600_000)[:], ROWS)
    assert 400_000 < disk_use(tmp_path) <= 600_000


@pytest.mark.slow
@pytest.mark.posix
def test_a_full_disk_gives_one_warning_and_the_right_bytes(http, tmp_path):
    write_npy(http.folder / "a.npy")
    # A limit on the size of files fails a write as a full disk does, and needs no privilege.
    script = (
        "import resource, sys, fastloader as f, numpy as np\n"
        "array = f.open(sys.argv[1], cache=f.Cache(1, directory=sys.argv[2], disk='8MiB'))\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))\n"
        "print([int(array[:].sum()) for _ in range(3)])"
    )
    command = [sys.executable, "-c", script, f"{http.url}/a.npy", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60)
    assert result.stdout.strip() == str([int(ROWS.sum())] * 3)
    assert result.stderr.count("UserWarning: Cannot stage more") == 1


def test_a_directory_that_cannot_be_made_is_an_error(http, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"Cannot stage files in Cache\(directory=.*file"):
        staged(f"{http.url}/a.npy", tmp_path / "file")


@pytest.fixture
def other_drive(tmp_path):
    with contextlib.suppress(OSError), tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        if os.stat(folder).st_dev != tmp_path.stat().st_dev:
            yield Path(folder)
            return
    pytest.skip("needs a second file system")


def test_a_file_on_another_drive_is_staged_and_one_on_the_same_is_not(other_drive, tmp_path):
    assert_same(staged(write_npy(tmp_path / "a.npy"), tmp_path / "staged")[:], ROWS)
    assert not (tmp_path / "staged").exists()
    array = staged(write_hdf5(other_drive / "a.h5"), tmp_path / "staged", "x")
    assert_same(array[:], ROWS)
    assert disk_use(tmp_path / "staged") > (other_drive / "a.h5").stat().st_size
    write_hdf5(other_drive / "a.h5", ROWS + 1)
    assert_same(array[:], ROWS + 1)
