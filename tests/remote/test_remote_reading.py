import os
import pickle
import signal
import subprocess
import sys
import threading
import time
import zipfile

import numpy as np
import pytest
import torch
from loopback_server import free_port
from record_writers import (
    EPISODE_COLUMNS,
    assert_same,
    episode,
    write_array_record,
    write_mds,
)
from remote_fixtures import ROWS, epoch_of, write_hdf5, write_npy

import fastloader
from fastloader import ArrayDataset, ChunkShuffleSampler, DataLoader, RecordDataset
from fastloader.readers.storage import io_thread, requests

ORDER = np.random.default_rng(1).permutation(len(ROWS)).tolist()


def shuffled_epoch(array, batch_size=32, **options):
    with DataLoader(ArrayDataset(array), batch_size, sampler=ORDER, **options) as loader:
        return epoch_of(loader)


def write_zarr(path, **options):
    zarr = pytest.importorskip("zarr", "3")
    array = zarr.create_array(path, shape=ROWS.shape, dtype="i4", chunks=(16, 40, 50), **options)
    array[:200] = ROWS[:200]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["npy", "npz", "h5", "zarr2", "zarr3", "sharded"])
def test_arrays_read_as_they_do_locally(remote, kind):
    path, key = remote.folder / f"a b.{kind}", "x" if kind in ("npz", "h5") else None
    {
        "npy": lambda: write_npy(path),
        "npz": lambda: np.savez_compressed(path, x=ROWS),
        "h5": lambda: write_hdf5(path),
        "zarr2": lambda: write_zarr(path, zarr_format=2),
        "zarr3": lambda: write_zarr(path),
        "sharded": lambda: write_zarr(path, shards=(64, 40, 50)),
    }[kind]()
    array = fastloader.open(f"{remote.url}/{path.name}", key)
    assert array.native
    assert_same(shuffled_epoch(array, num_workers=2), fastloader.open(path, key)[:][ORDER])


@pytest.mark.slow
def test_globs_and_folders_are_listed(remote):
    for number in range(11):
        write_npy(remote.folder / f"{number}.npy", ROWS[number : number + 1])
        write_mds(remote.folder / "streams" / str(number), {"id": "int"}, [{"id": number}])
    assert_same(fastloader.open(f"{remote.url}/*.npy")[:], ROWS[:11])
    for sources in ("streams/*", "streams/"):
        dataset = RecordDataset(f"{remote.url}/{sources}")
        assert [sample["id"] for sample in dataset] == list(range(11))


@pytest.mark.parametrize("compression", [None, "zstd"])
def test_mds_windows_are_those_of_the_local_folder(remote, compression):
    samples = [episode(number, 200) for number in range(16)]
    write_mds(
        remote.folder / "a", EPISODE_COLUMNS, samples, compression=compression, size_limit=200_000
    )

    def epoch(source):
        torch.manual_seed(0)
        return list(DataLoader(RecordDataset(source, random_window=16), 4, True, num_workers=2))

    assert_same(epoch(f"{remote.url}/a"), epoch(remote.folder / "a"))
    if compression is None:
        assert remote.server.take_log()["bytes"] < 0.2 * 16 * samples[0]["frames"].nbytes


@pytest.mark.parametrize("options", ["group_size:1,uncompressed", "group_size:8", "group_size:1"])
def test_array_records_read(remote, options):
    write_array_record(remote.folder / "a.array_record", ROWS[:64], options)
    dataset = RecordDataset(f"{remote.url}/a.array_record", dtype="i4", shape=(40, 50))
    assert_same(torch.cat(list(DataLoader(dataset, 16, num_workers=2))).numpy(), ROWS[:64])


def test_the_sampler_fetches_small_records_a_shard_at_a_time(http):
    write_mds(http.folder / "a", {"id": "int"}, [{"id": i} for i in range(4000)], size_limit=5000)
    dataset = RecordDataset(f"{http.url}/a")
    loader = DataLoader(dataset, 50, sampler=ChunkShuffleSampler(dataset), num_workers=2)
    http.server.take_log()
    assert sorted(torch.cat([batch["id"] for batch in loader]).tolist()) == list(range(4000))
    first_record = 2  # Its shapes are read before the pass.
    assert http.server.take_log()["GET"] == len(list(http.folder.glob("a/*.mds"))) + first_record


def test_the_sampler_fetches_a_shard_of_very_many_records_at_once(http):
    write_mds(http.folder / "a", {"id": "uint8"}, [{"id": b"\7"}] * 70_000)
    dataset = RecordDataset(f"{http.url}/a")
    loader = DataLoader(dataset, 500, sampler=ChunkShuffleSampler(dataset), num_workers=2)
    assert next(iter(loader))["id"].tolist() == [7] * 500
    assert http.server.take_log()["GET"] < 8


@pytest.mark.filterwarnings("error:This shuffle")
def test_a_true_shuffle_of_plain_shards_reads_only_its_records_and_does_not_warn(http):
    samples = [{"x": np.full(5000, number, "u1")} for number in range(200)]
    write_mds(http.folder / "a", {"x": "ndarray"}, samples, size_limit=101_000)
    dataset = RecordDataset(f"{http.url}/a", cache=fastloader.Cache(300_000))
    assert len(list(DataLoader(dataset, 10, shuffle=True))) == 20
    assert http.server.take_log()["bytes"] < 1.1 * 200 * 5000


@pytest.mark.slow
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_worker_processes_read_after_the_parent_has(http, start_method):
    write_hdf5(http.folder / "a.h5")
    array = fastloader.open(f"{http.url}/a.h5", "x")
    assert_same(pickle.loads(pickle.dumps(array))[3], array[3])
    options = {"num_workers": 1, "multiprocessing_context": start_method}
    assert_same(shuffled_epoch(array, worker_mode="process", **options), ROWS[ORDER])
    assert_same(array[4], ROWS[4])


@pytest.mark.slow
def test_a_batch_has_its_ranges_in_flight_at_once(remote):
    rows = np.tile(ROWS, (5, 1, 1))
    write_npy(remote.folder / "a.npy", rows)
    array = fastloader.open(f"{remote.url}/a.npy")
    remote.server.behave(latency_s=0.3)
    assert_same(array[::40], rows[::40])
    log = remote.server.take_log()
    assert (log["in_flight"], log["bytes"]) == (32, rows[::40].nbytes)


@pytest.mark.slow
def test_dropped_connections_and_busy_servers_are_retried(remote):
    write_hdf5(remote.folder / "a.h5")
    remote.server.behave(drop=0.15, busy=0.1, latency_s=0.002)
    array = fastloader.open(f"{remote.url}/a.h5", "x")
    assert_same(shuffled_epoch(array, 4, num_workers=4), ROWS[ORDER])
    assert remote.server.take_log()["faults"] > 10


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault", "error", "words"),
    [
        ({"drop": 1}, ConnectionError, "tried 3 times"),
        ({"status": 500}, ConnectionError, "answered 500"),
        ({"status": 403}, PermissionError, "answered 403"),
        ({"stall": True}, TimeoutError, "timed out 3 times"),
    ],
)
def test_a_server_that_keeps_failing_is_an_error_that_passes(
    remote, monkeypatch, fault, error, words
):
    monkeypatch.setattr(requests, "_MAX_FAILURES", 3)
    write_npy(remote.folder / "a.npy")
    array = fastloader.open(f"{remote.url}/a.npy")
    with monkeypatch.context() as patch:
        patch.setenv("FASTLOADER_REMOTE_TIMEOUT", "0.2" if "stall" in fault else "10")
        io_thread.stop()
        remote.server.behave(**fault)
        with pytest.raises(error, match=rf"a\.npy.*{words}") as raised:
            array[::64]
    assert "Signature" not in str(raised.value)
    io_thread.stop()
    remote.server.behave()
    assert_same(array[::64], ROWS[::64])


@pytest.mark.slow
def test_what_is_not_there_is_not_found(remote):
    for opener in (fastloader.open, RecordDataset):
        for name in ("absent.npy", "absent", "*.npy"):
            with pytest.raises(FileNotFoundError, match=name.replace("*", r"\*")):
                opener(f"{remote.url}/{name}")


def test_a_closed_port_is_an_error(monkeypatch):
    pytest.importorskip("aiohttp")
    monkeypatch.setattr(requests, "_MAX_FAILURES", 2)
    with pytest.raises(ConnectionError, match=r"127\.0\.0\.1.*tried 2 times"):
        fastloader.open(f"http://127.0.0.1:{free_port()}/a.npy")


@pytest.mark.parametrize(
    "habit", [{"ranges": False}, {"head": False}, {"listing": False}, {"validators": []}], ids=str
)
def test_plain_web_servers_do(http, habit):
    write_npy(http.folder / "a.npy")
    write_mds(http.folder / "v1.0", {"id": "int"}, [{"id": 7}])
    http.server.behave(**habit)
    assert_same(fastloader.open(f"{http.url}/a.npy?token=1")[5:200:90], ROWS[5:200:90])
    assert list(RecordDataset(f"{http.url}/v1.0")) == [{"id": 7}]


def test_a_server_without_ranges_gives_a_warning_where_that_is_costly(http):
    write_npy(http.folder / "a.npy", np.ones((20, 1 << 20), "u1"))
    http.server.behave(ranges=False)
    with pytest.warns(UserWarning, match="ignores range requests"):
        assert fastloader.open(f"{http.url}/a.npy")[19].all()


@pytest.mark.slow
def test_s3_reads_through_signed_urls_and_where_they_are_refused(s3):
    write_npy(s3.folder / "a.npy")
    assert_same(fastloader.open(f"{s3.url}/a.npy")[::4], ROWS[::4])
    log = s3.server.take_log()
    assert log["signed"] == log["GET"] + log["HEAD"]
    s3.server.behave(refuse_signed_urls=True, drop=0.1)
    assert_same(fastloader.open(f"{s3.url}/a.npy")[::4], ROWS[::4])


def test_s3_refuses_a_wrong_secret(s3, monkeypatch):
    write_npy(s3.folder / "a.npy")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "another")
    with pytest.raises(PermissionError, match=r"a\.npy.*403"):
        fastloader.open(f"{s3.url}/a.npy")


def test_a_file_replaced_during_a_pass_is_never_mixed_with_the_old(remote):
    write_hdf5(remote.folder / "a.h5")
    array = fastloader.open(f"{remote.url}/a.h5", "x")
    assert_same(array[0], ROWS[0])
    write_hdf5(remote.folder / "a.h5", ROWS[::-1] // 9)
    assert_same(array[100], ROWS[-101] // 9)


def test_other_fsspec_file_systems_read(tmp_path):
    fsspec = pytest.importorskip("fsspec")
    folder = write_mds(tmp_path / "a", {"id": "int"}, [{"id": 7}])
    memory = fsspec.filesystem("memory")
    memory.put(str(folder), f"/{tmp_path.name}/a", recursive=True)
    assert list(RecordDataset(f"memory://{tmp_path.name}/*")) == [{"id": 7}]
    memory.rm(f"/{tmp_path.name}", recursive=True)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.write(write_npy(tmp_path / "a.npy"), "a.npy")
    assert_same(fastloader.open(f"zip://a.npy::{tmp_path}/a.zip")[9], ROWS[9])


def test_the_thread_ends_when_idle(http, monkeypatch):
    io_thread.stop()
    monkeypatch.setattr(io_thread, "_IDLE_S", 0.05)
    write_npy(http.folder / "a.npy")
    array = fastloader.open(f"{http.url}/a.npy")
    for thread in threading.enumerate():
        if thread.name == "fastloader-io":
            thread.join(30)
            assert not thread.is_alive()
    assert_same(array[1], ROWS[1])


@pytest.mark.slow
def test_ctrl_c_and_exit_do_not_wait_for_a_stalled_server(http):
    write_npy(http.folder / "a.npy")
    script = (
        "import sys, fastloader as f\n"
        "rows = f.ArrayDataset(f.open(sys.argv[1]))\n"
        "print(flush=True); input()\n"
        "list(f.DataLoader(rows, 8, shuffle=True, num_workers=2))"
    )
    command = [sys.executable, "-c", script, f"{http.url}/a.npy"]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    environment = os.environ | {"FASTLOADER_REMOTE_TIMEOUT": "600"}
    with subprocess.Popen(command, env=environment, **pipes) as process:
        try:
            process.stdout.readline()
            http.server.behave(stall="GET")
            os.write(process.stdin.fileno(), b"\n")
            while not http.server.take_log()["GET"]:
                time.sleep(0.02)
            process.send_signal(signal.SIGINT)
            errors = process.communicate(timeout=30)[1].decode()
        finally:
            process.kill()
    assert errors.count("Traceback") == 1
    assert errors.rstrip().endswith("KeyboardInterrupt")
