"""ArrayDataset and FileDataset, in each lane, against torch's loader over plain lists."""

import itertools

import numpy as np
import psutil
import pytest
import torch
from array_cases import (
    DTYPES,
    assert_loads_like,
    assert_same,
    assert_same_batch,
    decoded_bytes,
    numbered,
    pick,
    random_chunks,
    random_values,
    write_chunked,
)
from loader_kit import run_script
from torch.utils.data import ConcatDataset, Subset, random_split

import fastloader
from fastloader import ArrayDataset, Convert, FileDataset

IMAGES, LABELS = numbered(40, 5, 4, 3, dtype="u1"), numbered(40, dtype="i8")
PAIRS = list(zip(IMAGES, LABELS, strict=True))


@pytest.fixture
def images(tmp_path):
    return fastloader.open(write_chunked(tmp_path / "images.h5", IMAGES, 6))


def flipped(sample):
    return sample[0][::-1].copy(), sample[1]


def test_tuples_and_dicts_in_the_native_lane(images):
    assert_loads_like(ArrayDataset(images, LABELS), PAIRS, "native")
    assert_loads_like(
        ArrayDataset(images), [(x,) for x in IMAGES], "native", batch_size=16, shuffle=False
    )
    dicts = [{"x": x, "y": y} for x, y in PAIRS]
    assert_loads_like(ArrayDataset({"x": images, "y": LABELS.tolist()}), dicts, "native")


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_collates_as_under_torch(dtype):
    values = random_values(np.random.default_rng(0), (9, 2), dtype)
    assert_loads_like(ArrayDataset(values), [(row,) for row in values], "native")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("lane", "options"),
    [
        ("process", {}),
        ("thread", {"worker_mode": "thread"}),
        ("process", {"multiprocessing_context": "spawn"}),
    ],
    ids=["fork", "thread", "spawn"],
)
def test_a_python_transform_still_shares_one_cache(images, lane, options):
    dataset = ArrayDataset(images, LABELS, transform=tuple)
    assert_loads_like(dataset, PAIRS, lane, **options)
    assert decoded_bytes(dataset) == 7 * 6 * IMAGES[0].nbytes


@pytest.mark.parametrize("workers", [0, 2])
def test_under_torchs_own_loader(images, workers):
    images[0]  # Reading before the fork must do no harm.
    loader = torch.utils.data.DataLoader(
        ArrayDataset(images, LABELS, transform=flipped), 7, num_workers=workers
    )
    assert_same_batch(list(loader), list(torch.utils.data.DataLoader(list(map(flipped, PAIRS)), 7)))


def test_subsets_and_concatenations_keep_the_native_lane(images):
    def nest(dataset):
        first, second = random_split(dataset, [25, 15], torch.Generator().manual_seed(0))
        inner = ConcatDataset([second, dataset, Subset(first, np.array([-1, 3, 3]))])
        return ConcatDataset([Subset(inner, torch.arange(2, 58)), dataset + dataset])

    class Pairs(torch.utils.data.Dataset):
        __len__, __getitem__ = PAIRS.__len__, PAIRS.__getitem__

    assert_loads_like(nest(ArrayDataset(images, LABELS)), nest(Pairs()), "native")


class Flipping(ArrayDataset):
    def __getitem__(self, index):
        return flipped(super().__getitem__(index))


def test_an_override_is_never_bypassed(images):
    expected = list(map(flipped, PAIRS))
    assert_loads_like(Flipping(images, LABELS), expected, "process")
    assert_loads_like(Subset(Flipping(images, LABELS), range(9)), expected[:9], "process")


@pytest.mark.parametrize("transform", [flipped, Convert(scale=2)], ids=["python", "convert"])
@pytest.mark.parametrize("mode", ["process", "thread"])
def test_workers_are_kept_between_epochs(images, transform, mode):
    def nest(dataset):
        return Subset(dataset + dataset, range(5, 70))

    dataset = nest(ArrayDataset(images, LABELS, transform=transform))
    expected = torch.utils.data.DataLoader(Subset(list(map(transform, PAIRS)) * 2, range(5, 70)), 7)
    with fastloader.DataLoader(dataset, 7, num_workers=2, worker_mode=mode) as loader:
        for _ in range(3):
            assert_same_batch(list(loader), list(expected))
        assert (loader.stats().lane, loader.stats().refreshes) == (mode, {})
        assert loader.stats().worker_starts == 1


def test_the_native_lane_starts_no_process(images):
    before = set(psutil.Process().children())
    with fastloader.DataLoader(ArrayDataset(images), 2, num_workers=2) as loader:
        batches = iter(loader)
        next(batches)
        assert set(psutil.Process().children()) <= before


def test_a_transform_set_later_is_used(images):
    dataset = ArrayDataset(images, LABELS)
    with fastloader.DataLoader(dataset, 40, num_workers=2) as loader:
        for transform, dtype in [(None, torch.uint8), (Convert(dtype="f8"), torch.float64)]:
            dataset.transform = transform
            assert next(iter(loader))[0].dtype == dtype


def test_indices(images):
    dataset = ArrayDataset(images, LABELS)
    for index in (-1, np.uint8(3), torch.tensor(5), slice(2, 9, 3), [4, 1]):
        key = int(index) if isinstance(index, torch.Tensor) else index
        assert_same(dataset[index][0], IMAGES[key])
        assert_same(dataset[index][1], LABELS[key])
    for index in (40, -41, 2**70):
        with pytest.raises(IndexError):
            dataset[index]
    with pytest.raises(IndexError):
        list(fastloader.DataLoader(dataset, 2, sampler=[0, 40], num_workers=2))


@pytest.mark.parametrize(
    ("arrays", "options", "error", "message"),
    [
        ((), {}, ValueError, "at least one"),
        ((IMAGES, LABELS[1:]), {}, ValueError, "same length"),
        ((IMAGES,), {"window": 41}, ValueError, "does not fit"),
        ((IMAGES,), {"window": 0}, ValueError, "window"),
        ((IMAGES,), {"window": 2.5}, TypeError, "window"),
        ((IMAGES,), {"window": (2, 2), "stride": (1,)}, ValueError, "stride"),
        ((IMAGES,), {"transform": Convert(scale=[1, 2])}, ValueError, "2 values in scale"),
        ((IMAGES,), {"transform": (Convert(), None)}, ValueError, "2 entries"),
    ],
)
def test_bad_arguments_are_refused_at_once(arrays, options, error, message):
    with pytest.raises(error, match=message):
        ArrayDataset(*arrays, **options)


@pytest.mark.parametrize("seed", range(25))
def test_windows_and_patches_cross_chunks_and_files(tmp_path, seed):
    rng = np.random.default_rng(seed)
    values = numbered(30, 7, 6)
    np.save(tmp_path / "1.npy", np.asarray(values[:11], order=pick(rng, "CF")))
    write_chunked(tmp_path / "2.h5", values[11:], int(rng.integers(1, 9)))
    other = write_chunked(
        tmp_path / "other", -values, int(rng.integers(1, 9)), scaleoffset=pick(rng, [None, 0])
    )
    rank = int(rng.integers(1, 4))
    window, stride = random_chunks(rng, (14, 7, 6)[:rank]), random_chunks(rng, (5,) * rank)
    dataset = ArrayDataset(
        tmp_path / "[12].*",
        other,
        window=window if rank > 1 else window[0],
        stride=stride if rank > 1 else stride[0],
    )
    starts = [range(0, n - w + 1, s) for n, w, s in zip(values.shape, window, stride, strict=False)]
    boxes = [
        tuple(slice(a, a + w) for a, w in zip(at, window, strict=True))
        for at in itertools.product(*starts)
    ]
    assert len(dataset) == len(boxes)
    order = rng.permutation(len(boxes)).tolist()
    for (first, second), index in zip(dataset.__getitems__(order), order, strict=True):
        assert_same(first, values[boxes[index]])
        assert_same(second, -values[boxes[index]])


def save_files(folder, samples):
    for number, sample in enumerate(samples):
        np.save(folder / f"{number}.npy", sample)


@pytest.mark.parametrize("shape", [(), (4, 3), (100, 100)])
def test_files_in_natural_order(tmp_path, shape):
    samples = [np.asarray(row) for row in numbered(12, *shape, dtype="f4")]
    save_files(tmp_path, samples)
    (tmp_path / ".DS_Store").write_bytes(b"\0")
    for paths in (tmp_path, tmp_path / "*", (tmp_path / f"{n}.npy" for n in range(12))):
        assert_loads_like(FileDataset(paths), samples, "native")
    assert_loads_like(
        FileDataset(tmp_path, transform=Convert(scale=2)),
        [np.asarray(s + s) for s in samples],
        "native",
    )
    assert_loads_like(
        FileDataset(tmp_path, transform=np.ravel), list(map(np.ravel, samples)), "process"
    )


def test_a_file_unlike_the_others_is_read_as_it_is(tmp_path):
    samples = list(numbered(30, 4, 3))
    save_files(tmp_path, samples)
    np.save(tmp_path / "1.npy", np.asfortranarray(samples[1].astype(">i4")))
    with pytest.warns(UserWarning, match="1.npy.*unlike the other files"):
        assert_loads_like(FileDataset(tmp_path), samples, None)
    np.save(tmp_path / "2.npy", np.arange(5.0))
    assert_same(FileDataset(tmp_path)[2], np.arange(5.0))


@pytest.mark.parametrize("size", [0, 20, 140])
def test_a_damaged_file_is_named(tmp_path, size):
    save_files(tmp_path, numbered(30, 4, 3))
    (tmp_path / "2.npy").write_bytes((tmp_path / "2.npy").read_bytes()[:size])
    with pytest.raises(OSError, match=r"2\.npy"):
        list(fastloader.DataLoader(FileDataset(tmp_path), 4, num_workers=2))


@pytest.mark.slow
@pytest.mark.posix
def test_far_more_files_than_descriptors(tmp_path):
    save_files(tmp_path, numbered(1500, 1))
    for number in range(100):
        write_chunked(tmp_path / f"{number}.native", numbered(2) + 2 * number, 1)
        write_chunked(tmp_path / f"{number}.other", numbered(2) + 2 * number, 1, scaleoffset=0)
    script = """
import psutil, resource, torch, fastloader
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
separate = torch.utils.data.ConcatDataset(fastloader.ArrayDataset(f"{n}.npy") for n in range(1500))
for dataset in (fastloader.FileDataset("."), fastloader.ArrayDataset("*.npy"), separate):
    loader = fastloader.DataLoader(dataset, 500, shuffle=True, num_workers=2)
    seen = torch.cat([batch[0] if isinstance(batch, list) else batch for batch in loader])
    assert sorted(seen.flatten().tolist()) == list(range(1500))
    assert loader.stats().lane == "native"
from fastloader.readers.formats import hdf5_index
hdf5_index._SHARED_CHUNKS = hdf5_index.QUICK_CHUNKS = 1  # As if each file had a large index.
for pattern, workers in (("*.native", 0), ("*.other", 0), ("*.other", 2)):
    loader = fastloader.DataLoader(fastloader.ArrayDataset(pattern), 200, num_workers=workers)
    assert len(psutil.Process().children()) <= 2
    assert next(iter(loader))[0].tolist() == list(range(200))
    loader.close()
"""
    run_script(tmp_path, script)
