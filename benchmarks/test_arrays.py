"""HDF5, .npy and Zarr through fastloader, beside torch, the fastest other peer, and the limit."""

import ctypes
import itertools
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

import array_inputs as inputs
import h5py
import numpy as np
import peers
import pytest
import torch
from harness import WORKERS, drain, measure
from torch.utils.data import Subset, default_collate

import fastloader
from fastloader.data.native import read_counters

SPRITES = "HDF5 sprites, a gzip chunk each, shuffled, batch 128"
PEEK = "HDF5 sprites: repeated next(iter(loader))"
FIRST_BATCH = "737,280 HDF5 sprites: from opening the file to the first batch"
RECORDS = "20 MB .npy records, shuffled, batch 5"
IN_ORDER = "Zarr with 49 MB chunks, in order, batch 32"
SHUFFLED = "Zarr with 49 MB chunks, shuffled, batch 32, cache of a quarter of the data"


PEERS = [name for name in peers.CONTENDERS if name != "fastloader"]


def measure_peer(benchmark, workload, peer, dataset, batch_size, count, variant=""):
    """An epoch over `count` samples in a random order."""
    shuffled = Subset(dataset, np.random.default_rng(0).permutation(len(dataset))[:count].tolist())
    # On threads, NumPy's stack is much faster than torch's. In workers, torch's saves a copy.
    collate = default_collate if "persistent" in peer or "Stateful" in peer else np.stack
    with peers.loader_of(peer, shuffled, batch_size, collate) as loader:
        peers.check_batches(loader, shuffled, batch_size)
        run = lambda: drain(loader)  # noqa: E731
        measure(benchmark, workload, peer + variant, run, samples=count, rounds=3, warmup=0)


def check_shuffle(loader, plain_dataset, batches=20):
    """Fails unless the loader begins as torch's does over the user's own class."""
    stock = torch.utils.data.DataLoader(plain_dataset, loader.batch_size, shuffle=True)
    begun = []
    for each in (loader, stock):
        torch.manual_seed(0)
        begun.append([b[0] if type(b) is list else b for b in itertools.islice(each, batches)])
    torch.testing.assert_close(*begun, rtol=0, atol=0)


def on_threads(work, items):
    with ThreadPoolExecutor(WORKERS) as threads:
        return list(threads.map(work, items))


# Sprites


@pytest.mark.parametrize("peer", PEERS)
def test_sprites_peer(benchmark, peer):
    measure_peer(benchmark, SPRITES, peer, inputs.Sprites(inputs.sprites()), 128, 12_800)


@pytest.mark.parametrize("form", ["class unchanged", "ArrayDataset"])
def test_sprites_fastloader(benchmark, form):
    path = inputs.sprites()
    dataset = inputs.Sprites(path) if form == "class unchanged" else fastloader.ArrayDataset(path)
    with fastloader.DataLoader(dataset, 128, shuffle=True, num_workers=WORKERS) as loader:
        contender = f"fastloader, {form}"
        measure(benchmark, SPRITES, contender, lambda: drain(loader), samples=len(dataset))
        check_shuffle(loader, inputs.Sprites(path))


def test_sprites_dataset_under_torch(benchmark):
    dataset = fastloader.ArrayDataset(inputs.sprites())
    loader = torch.utils.data.DataLoader(dataset, 128, shuffle=True)
    contender = "fastloader, ArrayDataset under torch's loader, 0 workers"
    measure(benchmark, SPRITES, contender, lambda: drain(loader), samples=len(dataset), rounds=3)
    check_shuffle(loader, inputs.Sprites(inputs.sprites()))


@pytest.mark.parametrize("decoder", ["libdeflate", "zlib-ng"])
def test_sprites_limit(benchmark, tmp_path, decoder):
    source = Path(__file__).with_name("array_limits.cpp")
    archive = next(Path(pytest.importorskip("blosc2").__file__).parent.glob("lib*/libblosc2.a"))
    built = tmp_path / "limits.so"
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, archive, "-o", built], check=True)
    inflate_all = ctypes.CDLL(built).inflate_all
    library = find_spec("deflate._deflate").origin.encode() if decoder == "libdeflate" else None
    with h5py.File(inputs.sprites()) as file:
        images = file["images"].id
        chunks = [images.read_direct_chunk((row, 0, 0, 0))[1] for row in range(inputs.SPRITES)]
    packed, offsets = b"".join(chunks), np.cumsum([0, *map(len, chunks)])
    shares = np.array_split(np.random.default_rng(0).permutation(len(chunks)), WORKERS)

    def inflate(order):
        sizes = ctypes.c_int64(len(order)), ctypes.c_size_t(64 * 64)
        assert inflate_all(library, packed, offsets.ctypes, order.ctypes, *sizes) == 0

    contender = f"limit: {decoder} on 2 threads"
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
    measure(benchmark, PEEK, contender, lambda: next(iter(loader)), rounds=30, warmup=2)
    check_shuffle(loader, loader.dataset, 1)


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
            del batches
            getattr(loader, "close", lambda: None)()
        time.sleep(1)  # Meanwhile the indexing ends.
        path.touch()

    def first_batch():
        loader = kind(make_dataset(path), 128, shuffle=True, num_workers=WORKERS)
        running.append((loader, iter(loader)))
        next(running[0][1])

    measure(benchmark, FIRST_BATCH, contender, first_batch, setup=forget_everything)
    check_shuffle(running[0][0], inputs.Sprites(path), 1)
    forget_everything()


# Records


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
@pytest.mark.parametrize(
    ("peer", "mmap_mode"), [*((peer, "r") for peer in PEERS), *((peer, None) for peer in PEERS[:2])]
)
def test_records_peer(benchmark, peer, mmap_mode):
    dataset = inputs.NpyFiles(inputs.records(), mmap_mode)
    variant = ", memory-mapped" if mmap_mode else ", np.load"
    measure_peer(benchmark, RECORDS, peer, dataset, 5, len(dataset), variant)


def test_records_fastloader(benchmark):
    dataset = fastloader.FileDataset(inputs.records())
    with fastloader.DataLoader(dataset, 5, shuffle=True, num_workers=WORKERS) as loader:
        contender = "fastloader, FileDataset"
        measure(
            benchmark, RECORDS, contender, lambda: drain(loader), samples=len(dataset), warmup=2
        )
        check_shuffle(loader, inputs.NpyFiles(inputs.records()), 3)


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
SLACK = 1 << 20  # For tensorstore, in case its cache counts its own overhead too.
SLICES = [slice(first, first + 32) for first in range(0, ROWS, 32)]
PERMUTED = np.random.default_rng(0).permutation(ROWS).reshape(-1, 32)


def tensorstore_climate(cache_bytes):
    tensorstore = pytest.importorskip("tensorstore")
    spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(inputs.climate())}}
    context = tensorstore.Context({"cache_pool": {"total_bytes_limit": cache_bytes}})
    return tensorstore.open(spec, context=context, recheck_cached_data=False).result()


@pytest.fixture(scope="module")
def climate():
    return pytest.importorskip("zarr").open_array(inputs.climate(), mode="r")[...]


def measure_rows(benchmark, workload, contender, read, order, climate, rounds=3):
    """`read(rows)` gives a whole batch, which is the kindest way to use a chunked library."""
    np.testing.assert_array_equal(read(order[0]), climate[order[0]])
    run = lambda: drain(map(read, order))  # noqa: E731
    measure(benchmark, workload, contender, run, samples=32 * len(order), rounds=rounds, warmup=0)


def share_read(dataset):
    """Below 1 if chunks stay in the cache from one epoch to the next."""
    totals = read_counters(dataset)
    epochs = totals["bytes_delivered"] / inputs.CLIMATE_BYTES
    stored_bytes = sum(path.stat().st_size for path in inputs.climate().glob("c/*/0/0"))
    return f"reads {totals['bytes_read'] / epochs / stored_bytes:.2f}x the store an epoch"


def check_rows(loader, order, climate):
    for (batch,), rows in zip(loader, np.reshape(order, (-1, 32)), strict=True):
        assert np.array_equal(batch, climate[rows])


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
def test_climate_torch(benchmark, workload, climate):
    dataset = inputs.ZarrBatches(inputs.climate())
    order = PERMUTED[:2] if workload == SHUFFLED else SLICES[:8]
    options = {"num_workers": WORKERS, "persistent_workers": True}
    loader = torch.utils.data.DataLoader(dataset, None, sampler=order, **options)
    assert all(np.array_equal(b, climate[rows]) for b, rows in zip(loader, order, strict=True))
    contender = "torch, 2 workers over zarr" + ", full shuffle" * (workload == SHUFFLED)
    run = lambda: drain(loader)  # noqa: E731
    measure(benchmark, workload, contender, run, samples=32 * len(order), rounds=3, warmup=0)


def test_climate_in_order_tensorstore(benchmark, climate):
    array = tensorstore_climate(QUARTER + SLACK)
    read = lambda rows: array[rows].read().result()  # noqa: E731
    measure_rows(benchmark, IN_ORDER, "tensorstore, 25% cache", read, SLICES, climate)


def test_climate_in_order_tensorstore_by_chunks(benchmark, climate):
    array, step = tensorstore_climate(0), inputs.CLIMATE_CHUNK[0]

    def chunks():
        reads = (array[first : first + step].read() for first in range(0, ROWS, step))
        return (read.result() for read, _ in itertools.pairwise(itertools.chain(reads, [None])))

    assert np.array_equal(np.concatenate(list(chunks())), climate)
    contender = "tensorstore, whole chunks, one read ahead"
    measure(benchmark, IN_ORDER, contender, lambda: drain(chunks()), samples=ROWS, warmup=0)


@pytest.mark.parametrize("budget", [None, QUARTER], ids=["default", "quarter"])
def test_climate_in_order_fastloader(benchmark, budget, climate):
    dataset = climate_dataset(budget and fastloader.Cache(budget))
    contender = f"fastloader, {'25%' if budget else 'default'} cache"
    with fastloader.DataLoader(dataset, 32, num_workers=WORKERS) as loader:
        measure(benchmark, IN_ORDER, contender, lambda: drain(loader), samples=ROWS, rounds=7)
        benchmark.extra_info["notes"] = share_read(dataset)
        check_rows(loader, range(ROWS), climate)


@pytest.mark.parametrize("order", ["full shuffle", "in ChunkShuffleSampler's order"])
def test_climate_shuffled_tensorstore(benchmark, order, climate):
    batches = PERMUTED[:2]
    if order != "full shuffle":
        sampler = fastloader.ChunkShuffleSampler(climate_dataset(fastloader.Cache(QUARTER)))
        batches = np.reshape(list(sampler), (-1, 32))
        del sampler
    array = tensorstore_climate(QUARTER + SLACK)
    read = lambda rows: array[rows].read().result()  # noqa: E731
    measure_rows(benchmark, SHUFFLED, f"tensorstore, {order}", read, batches, climate)


def test_climate_shuffled_fastloader(benchmark, climate):
    dataset = climate_dataset(fastloader.Cache(QUARTER))
    sampler = fastloader.ChunkShuffleSampler(dataset)
    epochs = itertools.count()
    with fastloader.DataLoader(dataset, 32, sampler=sampler, num_workers=WORKERS) as loader:

        def epoch():
            sampler.set_epoch(next(epochs))
            drain(loader)

        contender = "fastloader, ChunkShuffleSampler"
        measure(benchmark, SHUFFLED, contender, epoch, samples=ROWS, rounds=7)
        benchmark.extra_info["notes"] = (
            f"{share_read(dataset)}; mixes {sampler.buffer_chunks} chunks at a time, so not the "
            "order of a full shuffle"
        )
        check_rows(loader, list(sampler), climate)
