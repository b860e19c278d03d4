"""Who shares what `cache=` keeps, where it is kept, and what becomes of it."""

import gc
import json
import os
import pickle
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from keeping_kit import LENGTH, MOST_CHECKS, Logged, advice_on, cached_as_torch, hits, noise
from loader_kit import METHODS, describe, run_script

import fastloader

SAMPLE_BYTES = 101_000
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


def large(self, index):
    return noise(index, (25_000,))


def drain(*arguments, **options):
    loader = fastloader.DataLoader(*arguments, **options)
    for _ in loader:
        pass
    return loader


def test_loaders_that_give_one_size_share_it(tmp_path):
    dataset = Logged(tmp_path)
    drain(dataset, 4, num_workers=2, cache="9MiB").close()
    gc.collect()  # The dataset holds the cache now.
    assert dataset.take_loads() == LENGTH
    equal = Logged(tmp_path)
    assert drain(equal, 3, shuffle=True, num_workers=1, cache=9 << 20).stats().cache_hits == LENGTH
    assert drain(equal, 4, num_workers=1, cache="10MiB").stats().cache_hits == 0


def test_other_datasets_get_their_own_samples(tmp_path):
    cache = fastloader.Cache("8MiB")
    datasets = [Logged(tmp_path, lambda self, index: index + self.shift, shift=n) for n in (0, 50)]
    for dataset in datasets * 2:
        (batch,) = fastloader.DataLoader(dataset, LENGTH, cache=cache)
        assert batch.tolist() == [index + dataset.shift for index in range(LENGTH)]


def test_a_loader_that_is_gone_leaves_its_room_to_the_next(tmp_path):
    cache = fastloader.Cache(LENGTH * SAMPLE_BYTES)
    first = drain(Logged(tmp_path, large, version=1), 4, cache=cache)
    second = Logged(tmp_path, large, version=2)
    assert [drain(second, 4, cache=cache).stats().cache_hits for _ in range(2)] == [0, 0]
    del first
    gc.collect()
    assert [drain(second, 4, cache=cache).stats().cache_hits for _ in range(2)] == [0, LENGTH]


def test_chunks_keep_a_share_of_a_cache_that_has_both(tmp_path):
    import h5py

    with h5py.File(tmp_path / "x.h5", "w") as file:
        values = np.random.default_rng(0).random((LENGTH * 4, 25_000), "f4")
        file.create_dataset("x", data=values, chunks=(2, 25_000), compression="gzip")
    cache = fastloader.Cache("4MB")
    array = fastloader.open(tmp_path / "x.h5", "x", cache=cache)
    dataset = Logged(tmp_path, lambda self, index: self.array[index], len(values), array=array)
    loader = fastloader.DataLoader(dataset, 8, cache=cache)
    for _ in range(3):
        assert np.array_equal(torch.cat(list(loader)), values)
    assert 2e6 < loader.stats().held_bytes["cache"] <= 3e6


@on_linux
def test_the_memory_is_given_back(tmp_path):
    script = """
        import gc, os, fastloader, numpy as np

        class Rows:
            def __len__(self): return 64
            def __getitem__(self, index): return np.random.default_rng(index).random(50_000)

        def held_bytes():
            paths = [f"/proc/self/fd/{it}" for it in os.listdir("/proc/self/fd")]
            ours = [it for it in filter(os.path.exists, paths) if "-data" in os.readlink(it)]
            return sum(os.stat(it).st_blocks * 512 for it in ours)

        loader = fastloader.DataLoader(Rows(), 8, num_workers=2, cache="1GiB")
        assert len(list(loader)) == 8 and held_bytes() > 25e6
        del loader
        gc.collect()
        print(held_bytes())
    """
    assert int(run_script(tmp_path, script)) < 1e6


# The disk


@pytest.mark.parametrize("method", METHODS)
def test_what_does_not_fit_goes_to_the_disk_for_this_run(tmp_path, method):
    cache = fastloader.Cache(6 * SAMPLE_BYTES, directory=tmp_path / "new/disk")
    build = lambda: Logged(tmp_path, large)  # noqa: E731
    stats, _ = cached_as_torch(build, cache=cache, shuffle=True, multiprocessing_context=method)
    assert hits(stats) == [0, LENGTH, LENGTH]
    assert stats[-1].held_bytes["cache on disk"] == 3 * stats[-1].held_bytes["cache"]
    assert os.name == "nt" or os.listdir(tmp_path / "new/disk") == []


def test_the_disk_has_its_limit(tmp_path):
    cache = fastloader.Cache(6 * SAMPLE_BYTES, directory=tmp_path, disk=10 * SAMPLE_BYTES)
    assert hits(cached_as_torch(lambda: Logged(tmp_path, large), cache=cache)[0]) == [0, 16, 16]


@on_linux
def test_a_full_disk_means_fewer_hits(tmp_path):
    (folder := tmp_path / "small").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", folder]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("cannot mount a small file system")
    try:
        cache = fastloader.Cache(0, directory=folder, disk="1GB")
        stats, _ = cached_as_torch(lambda: Logged(tmp_path, large), cache=cache, num_workers=1)
        assert hits(stats) == [0, 10, 10]
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def test_a_folder_that_cannot_be_made_is_named(tmp_path):
    (tmp_path / "file").touch()
    cache = fastloader.Cache("1MiB", directory=tmp_path / "file/inside")
    with pytest.raises(ValueError, match=r"Cannot keep samples in Cache\(directory=.*inside"):
        drain(Logged(tmp_path), cache=cache)


# Workers that are killed


def huge(self, index):
    return np.full(3_000_000, index, "u1")


@on_linux
@pytest.mark.parametrize("has_disk", [False, True])
def test_a_killed_worker_leaves_no_half_written_entry(tmp_path, has_disk):
    """Nearly all of a worker's time here goes to writing entries."""
    cache = fastloader.Cache(*[0] if has_disk else [], directory=tmp_path if has_disk else None)
    dataset, options = Logged(tmp_path, huge, 96), {"num_workers": 2, "cache": cache}
    loader = fastloader.DataLoader(dataset, 4, collate_fn=len, max_restarts=99, **options)
    batches, is_done = iter(loader), threading.Event()

    def kill():
        for _ in range(8):
            is_done.wait(0.03)
            worker = batches._workers[0]
            if not is_done.is_set() and worker.pid and worker.is_alive():
                os.kill(worker.pid, signal.SIGKILL)

    next(batches)
    (killer := threading.Thread(target=kill)).start()
    assert len(list(batches)) == 23
    is_done.set()
    killer.join()
    assert "a worker died and was replaced" in loader.stats().refreshes
    for _ in range(2):
        checking = fastloader.DataLoader(dataset, 4, **options)
        for number, batch in enumerate(checking):
            assert (batch.numpy() == np.arange(4 * number, 4 * number + 4)[:, None]).all()
    assert checking.stats().cache_hits == 96


# Ranks

RANK = """
    import json, os, sys, torch, fastloader
    import torch.distributed as dist
    from pathlib import Path

    class Rows:
        kinds = {"cat", "dog", "bird"}
        paths = [Path(f"{number}.jpg") for number in range(32)]

        def __len__(self): return 32

        def __getitem__(self, index):
            generator = torch.Generator().manual_seed(index)
            return torch.rand(25_000, generator=generator) + SHIFT, len(self.paths[index].name)

    dist.init_process_group("gloo")
    rank, results = dist.get_rank(), {}
    caches = {
        "memory": "5%",
        "disk": fastloader.Cache("1MB", directory="disk"),
        "differing": "64MiB",
    }
    for name, cache in caches.items():
        SHIFT = rank if name == "differing" else 0
        sampler = torch.utils.data.DistributedSampler(dataset := Rows())
        loader = fastloader.DataLoader(dataset, 4, sampler=sampler, num_workers=1, cache=cache)
        for epoch in range(2):
            sampler.set_epoch(epoch)
            stock = torch.utils.data.DataLoader(dataset, 4, sampler=sampler)
            for ours, theirs in zip(loader, stock):
                assert torch.equal(ours[0], theirs[0])
            dist.barrier()
        stats = loader.stats()
        kept = sum(size for kind, size in stats.held_bytes.items() if "cache" in kind)
        results[name] = stats.cache_hits, kept // 100_000
    Path(f"{rank}.json").write_text(json.dumps(results))
    dist.barrier()
    dist.destroy_process_group()
"""


@pytest.mark.slow
@on_linux
def test_the_ranks_of_a_machine_have_one_copy(tmp_path):
    (tmp_path / "rank.py").write_text("if True:" + RANK)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        address = ["--master-addr=127.0.0.1", f"--master-port={listener.getsockname()[1]}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *address]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    subprocess.run([*command, "rank.py"], cwd=tmp_path, env=environment, check=True, timeout=150)
    for rank in range(2):
        results = json.loads((tmp_path / f"{rank}.json").read_text())
        assert results["memory"] == results["disk"] == [16, 32]
        assert 0 < results["differing"][0] < 16 and results["differing"][1] > 32


# The ways to ask for it


@pytest.mark.parametrize(
    ("given", "error"),
    [("lots", ValueError), ("150%", ValueError), (True, TypeError), ({}, TypeError)],
)
def test_a_bad_size_is_refused_at_once(given, error):
    with pytest.raises(error, match=r"^cache "):
        fastloader.DataLoader([1], cache=given)
    with pytest.raises(error, match=r"^cache "):
        fastloader.patch(cache=given)


def test_a_size_beyond_the_machine_is_no_error(tmp_path):
    assert hits(cached_as_torch(lambda: Logged(tmp_path), 2, cache="900TiB")[0]) == [0, LENGTH]


def test_patch_gives_its_defaults_to_the_loaders_that_have_none(tmp_path):
    class Own(torch.utils.data.DataLoader):
        cache = "its own"

    fastloader.patch(cache="7MiB", max_restarts=2)
    try:
        fastloader.patch()
        with pytest.raises(TypeError, match="not 'batch_size'"):
            fastloader.patch(batch_size=2)
        loaders = [kind(Logged(tmp_path), 4) for kind in (torch.utils.data.DataLoader, Own)]
        without = fastloader.DataLoader([1], cache=None)
    finally:
        fastloader.unpatch()
    assert [it.cache for it in (*loaders, without)] == ["7MiB", "its own", None]
    assert without.max_restarts == 2 and fastloader.DataLoader([1]).cache is None
    for loader in loaders:
        assert describe(list(loader)) == describe(list(loader))
        assert loader.stats().cache_hits >= LENGTH


def test_a_subclass_may_have_a_cache_of_its_own(tmp_path):
    class Remembering(fastloader.DataLoader):
        def __init__(self, *arguments, **options):
            self.cache = {"before": 1}
            super().__init__(*arguments, **options)

    for options in {}, {"cache": fastloader.Cache("1MiB")}:
        loader = Remembering(Logged(tmp_path), 4, **options)
        assert len([*loader, *loader]) == 12 and loader.cache == {"before": 1}
        assert loader.stats().cache_hits == (LENGTH if options else None)


def test_it_can_be_set_later_and_is_pickled(tmp_path):
    loader = fastloader.DataLoader(dataset := Logged(tmp_path), 4)
    loader.cache = "6MiB"
    copy = pickle.loads(pickle.dumps(loader))
    assert len([*loader, *copy]) == 12 and dataset.take_loads() <= LENGTH + MOST_CHECKS


def test_what_native_threads_read_is_left_to_them():
    for dataset in (
        fastloader.ArrayDataset(np.ones((8, 2))),
        torch.utils.data.TensorDataset(torch.ones(8)),
    ):
        outcome = drain(dataset, 4, num_workers=1, cache="1MiB").stats().shortcuts["cache"]
        assert outcome.startswith(
            ("not used: native threads", "not used: the samples are in memory")
        )


@pytest.mark.slow
def test_the_command_passes_it_to_every_loader(tmp_path):
    Path(tmp_path / "train.py").write_text(
        "import torch\nloader = torch.utils.data.DataLoader([*'abcdefgh'])\n[*loader, *loader]"
    )
    command = [sys.executable, "-m", "fastloader", "run", "--json", "--cache"]
    done = subprocess.run(
        [*command, "10%", "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert json.loads(done.stdout)["loaders"][0]["stats"]["cache_hits"] == 8, done.stderr
    done = subprocess.run(
        [*command, "ten", "train.py"], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.returncode == 1 and "--cache must be a number of bytes" in done.stderr


# Advice


def slow(self, index):
    time.sleep(0.004)
    return self.image


def slow_and_random(self, index):
    return slow(self, index) + torch.rand(1)


def test_stats_says_how_large_a_cache_would_help(tmp_path):
    image = (noise(0, (3, 200, 200)) * 255).round() / 255
    assert advice_on(Logged(tmp_path, slow_and_random, image=image)) is None
    assert advice_on(Logged(tmp_path, slow, image=image, rng=np.random.default_rng())) is None
    dataset = Logged(tmp_path, slow, image=image)
    remedy = advice_on(dataset)  # A byte for each value is 2.75 MiB.
    assert remedy.line == 'cache="4MiB"' and "files do not change" in str(remedy)
    assert advice_on(dataset, cache="4MiB") is None
    larger = advice_on(dataset, cache="1MiB")
    assert larger.line == 'cache="4MiB"' and "The cache is full, and has 33%" in larger.finding
