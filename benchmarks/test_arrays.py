"""HDF5, .npy and Zarr through fastloader, beside torch, the fastest other peer, and the limit."""

import ctypes
import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import array_inputs as inputs
import h5py
import numpy as np
import pytest
import torch
from harness import WORKERS, drain, measure

import fastloader

SPRITES = "HDF5 sprites, a gzip chunk each, shuffled, batch 128"
PEEK = "HDF5 sprites: repeated next(iter(loader))"
FIRST_BATCH = "737,280 HDF5 sprites: from opening the file to the first batch"
RECORDS = "20 MB .npy records, shuffled, batch 5"
IN_ORDER = "Zarr with 49 MB chunks, in order, batch 32"
SHUFFLED = "Zarr with 49 MB chunks, shuffled, batch 32, cache of a quarter of the data"


def torch_loader(dataset, workers, **options):
    return torch.utils.data.DataLoader(
        dataset, num_workers=workers, persistent_workers=workers > 0, **options
    )


def measure_batches(benchmark, workload, contender, batches, count, batch_size, rounds=3):
    """For peers too slow for whole epochs: `count` batches of a running pass each round."""
    run = lambda: drain(itertools.islice(batches, count))  # noqa: E731
    measure(benchmark, workload, contender, run, samples=count * batch_size, rounds=rounds)


def on_threads(work, items):
    with ThreadPoolExecutor(WORKERS) as threads:
        return list(threads.map(work, items))


def spdl_epoch(fetch, length, batch_size):
    from spdl.pipeline import PipelineBuilder

    batches = np.random.default_rng().permutation(length).reshape(-1, batch_size).tolist()
    builder = PipelineBuilder().add_source(batches).pipe(fetch, concurrency=WORKERS)
    pipeline = builder.add_sink(WORKERS).build(num_threads=WORKERS)
    with pipeline.auto_stop():
        drain(pipeline)


# Sprites


@pytest.mark.parametrize("workers", [0, WORKERS])
def test_sprites_torch(benchmark, workers):
    loader = torch_loader(inputs.Sprites(inputs.sprites()), workers, batch_size=128, shuffle=True)
    measure_batches(benchmark, SPRITES, f"torch, {workers} workers", iter(loader), 150, 128)


def test_sprites_spdl(benchmark):
    pytest.importorskip("spdl")
    dataset = inputs.Sprites(inputs.sprites())

    def epoch():
        spdl_epoch(lambda batch: np.stack([dataset[i] for i in batch]), 12_800, 128)

    measure(benchmark, SPRITES, "SPDL", epoch, samples=12_800, rounds=3)


@pytest.mark.parametrize("form", ["class unchanged", "ArrayDataset"])
def test_sprites_fastloader(benchmark, form):
    path = inputs.sprites()
    dataset = inputs.Sprites(path) if form == "class unchanged" else fastloader.ArrayDataset(path)
    with fastloader.DataLoader(dataset, 128, shuffle=True, num_workers=WORKERS) as loader:
        contender = f"fastloader, {form}"
        measure(benchmark, SPRITES, contender, lambda: drain(loader), samples=len(dataset))


def test_sprites_limit(benchmark, tmp_path):
    source = Path(__file__).with_name("array_limits.cpp")
    subprocess.run(
        ["c++", "-O2", "-shared", "-fPIC", source, "-o", tmp_path / "limits.so"], check=True
    )
    inflate_all = ctypes.CDLL(tmp_path / "limits.so").inflate_all
    library = find_spec("deflate._deflate").origin.encode()
    with h5py.File(inputs.sprites()) as file:
        images = file["images"].id
        chunks = [images.read_direct_chunk((row, 0, 0, 0))[1] for row in range(inputs.SPRITES)]
    packed, offsets = b"".join(chunks), np.cumsum([0, *map(len, chunks)])
    shares = np.array_split(np.random.default_rng(0).permutation(len(chunks)), WORKERS)

    def inflate(order):
        sizes = ctypes.c_int64(len(order)), ctypes.c_size_t(64 * 64)
        assert inflate_all(library, packed, offsets.ctypes, order.ctypes, *sizes) == 0

    contender = "limit: libdeflate on 2 threads"
    measure(benchmark, SPRITES, contender, lambda: on_threads(inflate, shares), samples=len(chunks))


@pytest.mark.parametrize(
    ("contender", "kind", "workers"),
    [
        ("torch, 0 workers", torch.utils.data.DataLoader, 0),
        ("torch, 2 workers", torch.utils.data.DataLoader, WORKERS),
        ("fastloader, class unchanged", fastloader.DataLoader, WORKERS),
    ],
)
def test_peek(benchmark, contender, kind, workers):
    loader = kind(inputs.Sprites(inputs.sprites()), 128, shuffle=True, num_workers=workers)
    measure(benchmark, PEEK, contender, lambda: next(iter(loader)), rounds=20, warmup=2)


@pytest.mark.parametrize(
    ("contender", "kind", "make_dataset"),
    [
        ("torch, 2 workers", torch.utils.data.DataLoader, inputs.Sprites),
        ("fastloader, class unchanged", fastloader.DataLoader, inputs.Sprites),
        ("fastloader, ArrayDataset", fastloader.DataLoader, fastloader.ArrayDataset),
    ],
)
def test_first_batch(benchmark, contender, kind, make_dataset):
    path, running = inputs.sprites(inputs.ALL_SPRITES), []

    def forget_everything():
        """Untimed. A file with a new time stamp has to be indexed anew."""
        while running:
            loader, batches = running.pop()
            drain(itertools.islice(batches, 100))  # Meanwhile the indexing ends.
            del batches
            getattr(loader, "close", lambda: None)()
        path.touch()

    def first_batch():
        loader = kind(make_dataset(path), 128, shuffle=True, num_workers=WORKERS)
        running.append((loader, iter(loader)))
        next(running[0][1])

    measure(benchmark, FIRST_BATCH, contender, first_batch, setup=forget_everything)
    forget_everything()


# Records


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize("mmap_mode", [None, "r"])
@pytest.mark.parametrize("workers", [0, WORKERS])
def test_records_torch(benchmark, workers, mmap_mode):
    dataset = inputs.NpyFiles(inputs.records(), mmap_mode)
    loader = torch_loader(dataset, workers, batch_size=5, shuffle=True)
    contender = f"torch, {workers} workers, {'memory-mapped' if mmap_mode else 'np.load'}"
    measure(benchmark, RECORDS, contender, lambda: drain(loader), samples=len(dataset), rounds=3)


def test_records_spdl(benchmark):
    pytest.importorskip("spdl")
    dataset = inputs.NpyFiles(inputs.records(), "r")

    def epoch():
        spdl_epoch(lambda batch: np.stack([dataset[i] for i in batch]), len(dataset), 5)

    measure(benchmark, RECORDS, "SPDL, memory-mapped", epoch, samples=len(dataset), rounds=3)


def test_records_fastloader(benchmark):
    dataset = fastloader.FileDataset(inputs.records())
    with fastloader.DataLoader(dataset, 5, shuffle=True, num_workers=WORKERS) as loader:
        contender = "fastloader, FileDataset"
        measure(
            benchmark, RECORDS, contender, lambda: drain(loader), samples=len(dataset), warmup=2
        )


def test_records_limit(benchmark):
    paths = inputs.records()
    batches = np.zeros((WORKERS, 5, paths[0].stat().st_size), np.uint8)

    def read_share(thread):
        for path, into in zip(paths[thread::WORKERS], itertools.cycle(batches[thread])):
            with open(path, "rb", buffering=0) as file:
                file.readinto(into)

    def epoch():
        on_threads(read_share, range(WORKERS))

    measure(benchmark, RECORDS, "limit: readinto on 2 threads", epoch, samples=len(paths))


# Climate

ROWS = inputs.CLIMATE_SHAPE[0]
QUARTER = inputs.CLIMATE_BYTES // 4


def tensorstore_climate(cache_bytes):
    tensorstore = pytest.importorskip("tensorstore")
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(inputs.climate())}}
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    return tensorstore.open(spec, context=context, recheck_cached_data=False).result()


class Rows(torch.utils.data.Dataset):
    """A whole batch in one call, which is the kindest way to use a chunked library."""

    def __init__(self, read):
        self.read = read

    def __len__(self):
        return ROWS

    def __getitems__(self, indices):
        return list(self.read(indices))


def climate_dataset(cache):
    return fastloader.ArrayDataset(fastloader.open(inputs.climate(), cache=cache))


@pytest.mark.parametrize("workload", [IN_ORDER, SHUFFLED], ids=["in_order", "shuffled"])
def test_climate_limit(benchmark, workload):
    numcodecs = pytest.importorskip("numcodecs")
    packed = [path.read_bytes() for path in inputs.climate().glob("c/*/0/0")]
    decoded = np.zeros((WORKERS, *inputs.CLIMATE_CHUNK), np.float32)

    def decode_share(thread):
        for chunk in packed[thread::WORKERS]:
            numcodecs.Zstd().decode(chunk, out=decoded[thread])

    def epoch():
        on_threads(decode_share, range(WORKERS))

    measure(benchmark, workload, "limit: each chunk decoded once on 2 threads", epoch, samples=ROWS)


@pytest.mark.parametrize("workload", [IN_ORDER, SHUFFLED], ids=["in_order", "shuffled"])
def test_climate_torch(benchmark, workload):
    array = pytest.importorskip("zarr").open_array(inputs.climate(), mode="r")
    dataset = Rows(lambda indices: array.oindex[indices])
    batches = iter(torch_loader(dataset, 0, batch_size=32, shuffle=workload == SHUFFLED))
    order = ", full shuffle" if workload == SHUFFLED else ""
    measure_batches(benchmark, workload, f"torch over zarr{order}", batches, 2, 32)


def test_climate_in_order_tensorstore(benchmark):
    array = tensorstore_climate(QUARTER)

    def epoch():
        drain(array[first : first + 32].read().result() for first in range(0, ROWS, 32))

    measure(benchmark, IN_ORDER, "tensorstore, 25% cache", epoch, samples=ROWS, rounds=3)


@pytest.mark.parametrize("budget", [None, QUARTER], ids=["default", "quarter"])
def test_climate_in_order_fastloader(benchmark, budget):
    dataset = climate_dataset(budget and fastloader.Cache(budget))
    contender = f"fastloader, {'25%' if budget else 'default'} cache"
    with fastloader.DataLoader(dataset, 32, num_workers=WORKERS) as loader:
        measure(benchmark, IN_ORDER, contender, lambda: drain(loader), samples=ROWS)


def test_climate_full_shuffle_tensorstore(benchmark):
    array = tensorstore_climate(QUARTER)
    order = np.random.default_rng(0).permutation(ROWS).reshape(-1, 32)
    batches = (array[batch].read().result() for batch in order)
    measure_batches(benchmark, SHUFFLED, "tensorstore, full shuffle", batches, 2, 32)


def test_climate_chunk_shuffle_tensorstore(benchmark):
    sampler = fastloader.ChunkShuffleSampler(climate_dataset(fastloader.Cache(QUARTER)))
    order = np.reshape(list(sampler), (-1, 32))
    del sampler
    # A little more than a quarter, in case its cache counts its own overhead too.
    array = tensorstore_climate(QUARTER + (1 << 20))

    def epoch():
        drain(array[batch].read().result() for batch in order)

    contender = "tensorstore, in ChunkShuffleSampler's order"
    measure(benchmark, SHUFFLED, contender, epoch, samples=ROWS, rounds=3)


def test_climate_chunk_shuffle_fastloader(benchmark):
    dataset = climate_dataset(fastloader.Cache(QUARTER))
    sampler = fastloader.ChunkShuffleSampler(dataset)
    epochs = itertools.count()
    with fastloader.DataLoader(dataset, 32, sampler=sampler, num_workers=WORKERS) as loader:

        def epoch():
            sampler.set_epoch(next(epochs))
            drain(loader)

        measure(benchmark, SHUFFLED, "fastloader, ChunkShuffleSampler", epoch, samples=ROWS)
    stored_bytes = sum(path.stat().st_size for path in inputs.climate().glob("c/*/0/0"))
    read_bytes = dataset._counters.totals()["bytes_read"] / next(epochs)
    benchmark.extra_info["bytes read / store"] = round(read_bytes / stored_bytes, 3)
    assert read_bytes <= 1.05 * stored_bytes
