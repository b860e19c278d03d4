"""How the cost of arrays grows: ten times the files, the chunks and the data."""

import os
import select
import subprocess
import sys
import time
from contextlib import suppress

import array_inputs as inputs
import psutil
import pytest
from harness import WORKERS, drain, measure

import fastloader

SOURCES = {
    ".npy files, FileDataset": (2_000, inputs.small_files, fastloader.FileDataset),
    ".npy files, joined": (2_000, inputs.small_files, lambda p: fastloader.ArrayDataset(p / "*")),
    "HDF5 chunks": (inputs.ALL_SPRITES // 10, inputs.sprites, fastloader.ArrayDataset),
    "Zarr chunks": (2_000, lambda count: inputs.tiled(count, 1), fastloader.ArrayDataset),
}


@pytest.mark.parametrize("factor", [1, 10])
@pytest.mark.parametrize("name", SOURCES)
def test_first_batch(benchmark, name, factor):
    count, generate, make_dataset = SOURCES[name]
    path, loaders = generate(count * factor), []

    def forget_everything():
        while loaders:
            loaders.pop().close()
        time.sleep(0.7 if name == "HDF5 chunks" else 0)  # Meanwhile the indexing ends.
        path.touch()

    def first_batch():
        dataset = make_dataset(path)
        loaders.append(fastloader.DataLoader(dataset, 128, shuffle=True, num_workers=WORKERS))
        next(iter(loaders[0]))

    workload = f"10x the {name}: from opening to the first shuffled batch"
    contender = f"fastloader, {count * factor:,}"
    measure(benchmark, workload, contender, first_batch, setup=forget_everything, rounds=3)
    with loaders[0] as loader:
        drain(loader)
        started_s = time.thread_time()
        drain(loader)
        each_s = (time.thread_time() - started_s) / len(loader)
    benchmark.extra_info["notes"] = f"then {each_s * 1e6:.0f} µs a batch in the parent"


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


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's memory accounting")
@pytest.mark.parametrize("times", [10, 100])
@pytest.mark.parametrize("lane", ["native", "process"])
def test_peak_memory(benchmark, lane, times):
    chunks = times * BUDGET // (CHUNK_ROWS << 15)
    path = inputs.tiled(chunks, CHUNK_ROWS)
    evict(path)
    transform = "None" if lane == "native" else "tuple"
    source = EPOCH.format(budget=BUDGET, transform=transform, workers=WORKERS)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with psutil.Popen([sys.executable, "-c", source, path], **pipes) as script:
        script.stdout.readline()
        sizes = [tree_bytes(script)]

        def epoch():
            script.stdin.write(b"\n")
            while not select.select([script.stdout], [], [], 0.1)[0]:
                sizes.append(tree_bytes(script))

        workload = "Zarr far larger than a 256 MiB cache, cold, ChunkShuffleSampler: peak memory"
        contender = f"fastloader, {lane} lane, data {times}x the cache"
        samples = chunks * CHUNK_ROWS
        measure(benchmark, workload, contender, epoch, samples=samples, rounds=1, warmup=0)
        allowed = BUDGET + int(script.stdout.readline())
        grown = max(*sizes, tree_bytes(script)) - sizes[0]
        script.stdin.write(b"\n")
    assert script.returncode == 0
    benchmark.extra_info["notes"] = (
        f"{grown >> 20} MiB above the {sizes[0] >> 20} MiB of the imports: "
        f"{grown / allowed:.2f}x cache + ring"
    )
