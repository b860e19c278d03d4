"""How the cost of arrays grows: ten times the files, the chunks and the data."""

import os
import select
import subprocess
import sys
import time
from contextlib import suppress
from functools import partial

import array_inputs as inputs
import psutil
import pytest
from harness import WORKERS, drain

import fastloader

SOURCES = {
    ".npy files, FileDataset": (2_000, inputs.small_files, fastloader.FileDataset),
    ".npy files, joined": (2_000, inputs.small_files, lambda p: fastloader.ArrayDataset(p / "*")),
    "HDF5 chunks": (inputs.ALL_SPRITES // 10, inputs.sprites, fastloader.ArrayDataset),
    "Zarr chunks": (2_000, lambda count: inputs.tiled(count, 1), fastloader.ArrayDataset),
}


def opening(name, clock, contender):
    _, generate, make_dataset = SOURCES[name]
    path, loaders = generate(int(contender.split()[-1].replace(",", ""))), []

    def forget_everything():
        while loaders:
            loaders.pop().close()
        time.sleep(0.7 if name == "HDF5 chunks" else 0)  # Meanwhile the indexing ends.
        path.touch()

    def first_batch():
        dataset = make_dataset(path)
        loaders.append(fastloader.DataLoader(dataset, 128, shuffle=True, num_workers=WORKERS))
        next(iter(loaders[0]))

    clock.measure(first_batch, setup=forget_everything)
    with loaders[0] as loader:
        drain(loader)
        started_s = time.thread_time()
        drain(loader)
        each_s = (time.thread_time() - started_s) / len(loader)
    clock.note(f"then {each_s * 1e6:.0f} µs a batch in the parent")


@pytest.mark.parametrize("name", SOURCES)
def test_first_batch(compare, name):
    names = [f"fastloader, {SOURCES[name][0] * factor:,}" for factor in (1, 10)]
    workload = f"10x the {name}: from opening to the first shuffled batch"
    compare(workload, (partial(opening, name), names), rounds=3)


BUDGET = 256 << 20
CHUNK_ROWS = 512  # 16 MiB.
EPOCH = """
import sys, fastloader
print(flush=True); input()
array = fastloader.open(sys.argv[1], cache=fastloader.Cache({budget}))
dataset = fastloader.ArrayDataset(array, transform={transform})
sampler = fastloader.ChunkShuffleSampler(dataset)
loader = fastloader.DataLoader(dataset, 32, sampler=sampler, num_workers={workers})
assert sum(len(rows) for rows, in loader) == len(array)
print(loader.stats().ring_bytes, flush=True); input()
"""


def tree_bytes(process):
    """Proportional set sizes, so that shared memory counts once."""
    total = 0
    for member in [process, *process.children(recursive=True)]:
        with suppress(psutil.Error):
            total += member.memory_full_info().pss
    return total


def evict(folder):
    os.sync()
    for path in folder.glob("c/*/0/0"):
        with open(path, "rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


CASES = {
    f"fastloader, {lane} lane, data {times}x the cache": (lane, times)
    for lane in ("native", "process")
    for times in (10, 100)
}


def peak_memory(clock, contender):
    lane, times = CASES[contender]
    chunks = times * BUDGET // (CHUNK_ROWS << 15)
    path = inputs.tiled(chunks, CHUNK_ROWS)
    transform = "None" if lane == "native" else "tuple"
    source = EPOCH.format(budget=BUDGET, transform=transform, workers=WORKERS)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    for _ in clock.rounds():
        with psutil.Popen([sys.executable, "-c", source, path], **pipes) as script:
            script.stdout.readline()
            evict(path)
            sizes = [tree_bytes(script)]
            clock.start()
            script.stdin.write(b"\n")
            while not select.select([script.stdout], [], [], 0.1)[0]:
                sizes.append(tree_bytes(script))
            sizes.append(tree_bytes(script))
            clock.stop(chunks * CHUNK_ROWS)
            allowed, grown = BUDGET + int(script.stdout.readline()), max(sizes) - sizes[0]
            script.stdin.write(b"\n")
        assert script.returncode == 0
    clock.note(
        f"{grown >> 20} MiB above the {sizes[0] >> 20} MiB of the imports: "
        f"{grown / allowed:.2f}x cache + ring"
    )


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory accounting")
def test_peak_memory(compare):
    workload = "Zarr far larger than a 256 MiB cache, cold, ChunkShuffleSampler: peak memory"
    compare(workload, (peak_memory, CASES), rounds=1)
