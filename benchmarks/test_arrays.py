"""HDF5, .npy and Zarr through fastloader, beside torch, the fastest other peer, and the limit."""

import ctypes
import itertools
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import array_inputs as inputs
import h5py
import numpy as np
import peers
import pytest
import torch
from harness import AS_RUN, WORKERS, drain, generated, settle
from loader_kit import read_counters
from torch.utils.data import Subset

import fastloader

SPRITES = "HDF5 sprites, a gzip chunk each, shuffled, batch 128"
PEEK = "HDF5 sprites: repeated next(iter(loader))"
FIRST_BATCH = "737,280 HDF5 sprites: from opening the file to the first batch"
RECORDS = "20 MB .npy records, shuffled, batch 5"
IN_ORDER = "Zarr with 49 MB chunks, in order, batch 32"
SHUFFLED = (
    "Zarr with 49 MB chunks, batch 32, cache of a quarter of the data; different orders: "
    "ChunkShuffleSampler against torch's full shuffle"
)


def measure_peer(clock, peer, dataset, batch_size, count):
    """An epoch over `count` samples in a random order."""
    shuffled = Subset(dataset, np.random.default_rng(0).permutation(len(dataset))[:count].tolist())
    with peers.loader_of(peer, shuffled, batch_size) as loader:
        peers.check_batches(loader, shuffled, batch_size)
        clock.measure(lambda: drain(loader), samples=count, warmup=0)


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


def sprites_peer(clock, peer):
    measure_peer(clock, peer, inputs.Sprites(inputs.sprites()), 128, 12_800)


def sprites_ours(clock, contender):
    path = inputs.sprites()
    dataset = inputs.Sprites(path) if "unchanged" in contender else fastloader.ArrayDataset(path)
    if "torch's loader" in contender:
        loader = torch.utils.data.DataLoader(dataset, 128, shuffle=True)
    else:
        loader = fastloader.DataLoader(dataset, 128, shuffle=True, num_workers=WORKERS)
    clock.measure(lambda: drain(loader), samples=len(dataset))
    check_shuffle(loader, inputs.Sprites(path))


def sprites_limit(tmp_path, clock, contender):
    source = Path(__file__).with_name("array_limits.cpp")
    archive = next(Path(pytest.importorskip("blosc2").__file__).parent.glob("lib*/libblosc2.a"))
    built = tmp_path / "limits.so"
    subprocess.run(["c++", "-O2", "-shared", "-fPIC", source, archive, "-o", built], check=True)
    inflate_all = ctypes.CDLL(built).inflate_all
    library = find_spec("deflate._deflate").origin.encode() if "libdeflate" in contender else None
    with h5py.File(inputs.sprites()) as file:
        images = file["images"].id
        chunks = [images.read_direct_chunk((row, 0, 0, 0))[1] for row in range(inputs.SPRITES)]
    packed, offsets = b"".join(chunks), np.cumsum([0, *map(len, chunks)])
    shares = np.array_split(np.random.default_rng(0).permutation(len(chunks)), WORKERS)

    def inflate(order):
        sizes = ctypes.c_int64(len(order)), ctypes.c_size_t(64 * 64)
        assert inflate_all(library, packed, offsets.ctypes, order.ctypes, *sizes) == 0

    clock.measure(lambda: on_threads(inflate, shares), samples=len(chunks))


def test_sprites(compare, tmp_path):
    forms = ["class unchanged", "ArrayDataset", "ArrayDataset under torch's loader, 0 workers"]
    limits = [f"limit: {decoder} on 2 threads" for decoder in ("libdeflate", "zlib-ng")]
    compare(
        SPRITES,
        (sprites_ours, [f"fastloader, {form}" for form in forms]),
        (sprites_peer, peers.PEERS),
        (partial(sprites_limit, tmp_path), limits),
    )


def shuffling_loader(contender, path):
    kind = fastloader.DataLoader if "fastloader" in contender else torch.utils.data.DataLoader
    dataset = fastloader.ArrayDataset(path) if "ArrayDataset" in contender else inputs.Sprites(path)
    options = {"persistent_workers": "persistent" in contender}
    return kind(dataset, 128, True, num_workers=WORKERS * ("0 workers" not in contender), **options)


TORCHS = [AS_RUN, "torch, 0 workers", peers.PERSISTENT]


def test_peek(compare):
    def run(clock, contender):
        loader = shuffling_loader(contender, inputs.sprites())
        clock.measure(lambda: next(iter(loader)), warmup=2)
        if "persistent" not in contender:  # They draw one number fewer.
            check_shuffle(loader, loader.dataset, 1)

    compare(PEEK, (run, ["fastloader, class unchanged", *TORCHS]), rounds=21)


def opening(clock, contender):
    path, running = inputs.sprites(inputs.ALL_SPRITES), []

    def forget_everything():
        """Untimed. A file with a new time stamp has to be indexed anew."""
        while running:
            loader, batches = running.pop()
            del batches
            getattr(loader, "close", lambda: None)()
        settle()  # Meanwhile the indexing ends.
        path.touch()

    def first_batch():
        loader = shuffling_loader(contender, path)
        running.append((loader, iter(loader)))
        next(running[0][1])

    clock.measure(first_batch, setup=forget_everything)
    forget_everything()
    check_shuffle(shuffling_loader(contender, path), inputs.Sprites(path), 1)


def test_first_batch(compare):
    ours = ["fastloader, class unchanged", "fastloader, ArrayDataset"]
    compare(FIRST_BATCH, (opening, [*ours, *TORCHS]), rounds=3)


# Records


def records_peer(clock, peer):
    dataset = inputs.NpyFiles(inputs.records(), "r" if "memory-mapped" in peer else None)
    measure_peer(clock, peer, dataset, 5, 50)


def records_ours(clock, _):
    dataset = fastloader.FileDataset(inputs.records())
    with fastloader.DataLoader(dataset, 5, shuffle=True, num_workers=WORKERS) as loader:
        clock.measure(lambda: drain(loader), samples=len(dataset), warmup=2)
        check_shuffle(loader, inputs.NpyFiles(inputs.records()), 3)


def records_limit(clock, _):
    paths = inputs.records()
    batches = np.zeros((WORKERS, 5, paths[0].stat().st_size), np.uint8)

    def read_share(thread):
        for path, into in zip(paths[thread::WORKERS], itertools.cycle(batches[thread])):
            with open(path, "rb", buffering=0) as file:
                file.readinto(into)

    def epoch():
        on_threads(read_share, range(WORKERS))

    clock.measure(epoch, samples=len(paths))


@pytest.mark.filterwarnings("ignore:The given NumPy array is not writable")
def test_records(compare):
    mapped = [f"{peer}, memory-mapped" for peer in peers.PEERS if peer != AS_RUN]
    compare(
        RECORDS,
        (records_ours, "fastloader, FileDataset"),
        (records_peer, [f"{AS_RUN}, np.load", "torch, 0 workers, np.stack, np.load", *mapped]),
        (records_limit, "limit: readinto on 2 threads"),
        rounds=3,
    )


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


def climate_values():
    def write(path):
        np.save(path, pytest.importorskip("zarr").open_array(inputs.climate(), mode="r")[...])

    return np.load(generated("array-climate.npy", write), mmap_mode="r")


def measure_rows(clock, read, order):
    """`read(rows)` gives a whole batch, which is the kindest way to use a chunked library."""
    np.testing.assert_array_equal(read(order[0]), climate_values()[order[0]])
    clock.measure(lambda: drain(map(read, order)), samples=32 * len(order), warmup=0)


def share_read(dataset):
    """Below 1 if chunks stay in the cache from one epoch to the next."""
    totals = read_counters(dataset)
    epochs = totals["bytes_delivered"] / inputs.CLIMATE_BYTES
    stored_bytes = sum(path.stat().st_size for path in inputs.climate().glob("c/*/0/0"))
    return f"reads {totals['bytes_read'] / epochs / stored_bytes:.2f}x the store an epoch"


def check_rows(loader, order):
    climate = climate_values()
    for (batch,), rows in zip(loader, np.reshape(order, (-1, 32)), strict=True):
        assert np.array_equal(batch, climate[rows])


def climate_dataset(cache):
    return fastloader.ArrayDataset(fastloader.open(inputs.climate(), cache=cache))


def climate_limit(clock, _):
    numcodecs = pytest.importorskip("numcodecs")
    packed = [path.read_bytes() for path in inputs.climate().glob("c/*/0/0")]
    decoded = np.zeros((WORKERS, *inputs.CLIMATE_CHUNK), np.float32)

    def decode_share(thread):
        for chunk in packed[thread::WORKERS]:
            numcodecs.Zstd().decode(chunk, out=decoded[thread])

    clock.measure(lambda: on_threads(decode_share, range(WORKERS)), samples=ROWS)


def climate_torch(order, clock, contender):
    dataset, climate = inputs.ZarrBatches(inputs.climate()), climate_values()
    options = {"num_workers": WORKERS, "persistent_workers": "persistent" in contender}
    loader = torch.utils.data.DataLoader(dataset, None, sampler=order, **options)
    assert all(np.array_equal(b, climate[rows]) for b, rows in zip(loader, order, strict=True))
    clock.measure(lambda: drain(loader), samples=32 * len(order), warmup=0)


def climate_tensorstore(clock, contender):
    batches = PERMUTED[:2] if "full shuffle" in contender else SLICES
    if "ChunkShuffleSampler" in contender:
        sampler = fastloader.ChunkShuffleSampler(climate_dataset(fastloader.Cache(QUARTER)))
        batches = np.reshape(list(sampler), (-1, 32))
        del sampler
    array = tensorstore_climate(QUARTER + SLACK)
    measure_rows(clock, lambda rows: array[rows].read().result(), batches)


def climate_tensorstore_by_chunks(clock, _):
    array, step = tensorstore_climate(0), inputs.CLIMATE_CHUNK[0]

    def chunks():
        reads = (array[first : first + step].read() for first in range(0, ROWS, step))
        return (read.result() for read, _ in itertools.pairwise(itertools.chain(reads, [None])))

    assert np.array_equal(np.concatenate(list(chunks())), climate_values())
    clock.measure(lambda: drain(chunks()), samples=ROWS, warmup=0)


def climate_in_order(clock, contender):
    dataset = climate_dataset(fastloader.Cache(QUARTER) if "25%" in contender else None)
    with fastloader.DataLoader(dataset, 32, num_workers=WORKERS) as loader:
        clock.measure(lambda: drain(loader), samples=ROWS)
        clock.note(share_read(dataset))
        check_rows(loader, range(ROWS))


def climate_shuffled(clock, _):
    dataset = climate_dataset(fastloader.Cache(QUARTER))
    sampler = fastloader.ChunkShuffleSampler(dataset)
    epochs = itertools.count()
    with fastloader.DataLoader(dataset, 32, sampler=sampler, num_workers=WORKERS) as loader:

        def epoch():
            sampler.set_epoch(next(epochs))
            drain(loader)

        clock.measure(epoch, samples=ROWS)
        clock.note(
            f"{share_read(dataset)}; mixes {sampler.buffer_chunks} chunks at a time, so not the "
            "order of a full shuffle"
        )
        check_rows(loader, list(sampler))


CLIMATE_LIMIT = climate_limit, "limit: each chunk decoded once on 2 threads"
OVER_ZARR = [f"{name}, over zarr" for name in (AS_RUN, peers.PERSISTENT)]


def test_climate_in_order(compare):
    compare(
        IN_ORDER,
        (climate_in_order, ["fastloader, default cache", "fastloader, 25% cache"]),
        (partial(climate_torch, SLICES[:8]), OVER_ZARR),
        (climate_tensorstore, "tensorstore, 25% cache"),
        (climate_tensorstore_by_chunks, "tensorstore, whole chunks, one read ahead"),
        CLIMATE_LIMIT,
    )


def test_climate_shuffled(compare):
    orders = ["full shuffle", "in ChunkShuffleSampler's order"]
    compare(
        SHUFFLED,
        (climate_shuffled, "fastloader, ChunkShuffleSampler"),
        (partial(climate_torch, PERMUTED[:2]), [f"{name}, full shuffle" for name in OVER_ZARR]),
        (climate_tensorstore, [f"tensorstore, {order}" for order in orders]),
        CLIMATE_LIMIT,
    )
