"""Seeded random arrays and selections, and the comparisons that the array tests share."""

import numpy as np
import torch
from loader_kit import read_counters

import fastloader

DTYPES = ["?", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", "c8", "c16"]


def pick(rng, options):
    return options[rng.integers(len(options))]


def random_dtype(rng):
    return np.dtype(pick(rng, "<>") + pick(rng, DTYPES))


def random_shape(rng, longest=13):
    return tuple(rng.integers(1, longest, rng.integers(1, 5)).tolist())


def random_chunks(rng, shape):
    return tuple(int(rng.integers(1, length + 1)) for length in shape)


def random_values(rng, shape, dtype):
    """Half of them compress well and half do not, which takes writers down different paths."""
    dtype = np.dtype(dtype)
    if dtype.kind in "iu" and rng.random() < 0.5:
        return (
            np.frombuffer(rng.bytes(int(np.prod(shape)) * dtype.itemsize), dtype)
            .reshape(shape)
            .copy()
        )
    values = rng.integers(0, 2 if dtype.kind == "b" else 5, shape)
    if dtype.kind in "fc":
        values = (
            values * pick(rng, [0.25, rng.random(shape)]) * (1 + 2j if dtype.kind == "c" else 1)
        )
    return np.asarray(values).astype(dtype)


def random_key(rng, shape):
    """Any kind of NumPy index. It may be one that NumPy refuses."""
    count = int(rng.integers(0, 4))

    def entry(length):
        bound = lambda: pick(rng, [None, int(rng.integers(-length - 1, length + 2))])  # noqa: E731
        return pick(
            rng,
            [
                slice(None),
                slice(bound(), bound()),
                slice(bound(), bound(), pick(rng, [-3, -1, 2, 5])),
                int(rng.integers(-length, length + 1)),
                rng.integers(-length, max(1, length), count).tolist(),
                rng.integers(0, max(1, length), (2, 1)),
                rng.random(length) < 0.5,
            ],
        )

    key = [entry(length) for length in shape[: rng.integers(0, len(shape) + 1)]]
    for extra in (None, Ellipsis, True):
        if rng.random() < 0.1:
            key.insert(rng.integers(len(key) + 1), extra)
    return key[0] if len(key) == 1 and rng.random() < 0.5 else tuple(key)


def assert_same(actual, expected):
    assert isinstance(actual, np.ndarray) == isinstance(expected, np.ndarray)
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert actual.shape == expected.shape
    assert actual.dtype in (
        expected.dtype,
        expected.dtype.newbyteorder("=") if expected.dtype.kind != "T" else None,
    )
    np.testing.assert_array_equal(actual, expected)


def assert_reads_like(array, expected, rng, selections=12):
    """`expected` is all of the array as its own library reads it."""
    assert_same(array[...], expected[...])
    for _ in range(selections):
        key = random_key(rng, expected.shape)
        try:
            wanted = expected[key]
        except IndexError:
            try:
                array[key]
            except IndexError:
                continue
            raise AssertionError(f"{key} should be refused") from None
        try:
            assert_same(array[key], wanted)
        except IndexError:
            assert wanted.size == 0  # NumPy does not check indices that select nothing.
    if expected.ndim and len(expected):
        indices = rng.integers(len(expected), size=9).tolist()
        for (sample,), index in zip(
            fastloader.ArrayDataset(array).__getitems__(indices), indices, strict=True
        ):
            assert_same(sample, expected[index])


def assert_same_batch(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, torch.Tensor):
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    elif isinstance(expected, dict):
        assert list(actual) == list(expected)
        assert_same_batch(list(actual.values()), list(expected.values()))
    else:
        for ours, theirs in zip(actual, expected, strict=True):
            assert_same_batch(ours, theirs)


def assert_loads_like(dataset, samples, lane, **options):
    """Our loader over `dataset` against torch's over a plain list, in the lane that is named."""
    options = {"batch_size": 7, "shuffle": True, **options}
    expected = torch.utils.data.DataLoader(
        samples,
        options["batch_size"],
        options["shuffle"],
        generator=torch.Generator().manual_seed(1),
    )
    generator = torch.Generator().manual_seed(1)
    with fastloader.DataLoader(dataset, num_workers=2, generator=generator, **options) as loader:
        for _ in range(2):
            assert_same_batch(list(loader), list(expected))
        assert lane in (None, loader.stats().lane)
        assert lane is None or not loader.stats().native_fallbacks


def decoded_bytes(dataset):
    return read_counters(dataset)["bytes_decoded"]


def write_chunked(path, values, rows, **options):
    import h5py

    with h5py.File(path, "w") as file:
        chunks = (rows, *values.shape[1:])
        file.create_dataset("x", data=values, chunks=chunks, **{"compression": "gzip", **options})
    return path


def numbered(*shape, dtype="i4"):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape)


def random_array(rng, folder, values):
    """The values, stored in some way, also one that is not native. Gives the Array, and them."""
    import h5py

    kinds = [
        "memory",
        "npy",
        "contiguous",
        "chunked",
        "compressed",
        "compressed",
        "foreign",
        "files",
    ]
    kind = pick(rng, kinds if values.ndim and values.size else kinds[:2])
    path = folder / f"{rng.integers(2**62)}.npy"
    if kind == "memory":
        return fastloader.open(values), values
    if kind == "foreign":
        return fastloader.open(Sliceable(values)), values
    if kind == "files":
        pieces = np.split(values, sorted(rng.integers(len(values), size=2)))
        return fastloader.open([random_array(rng, folder, piece)[0] for piece in pieces]), values
    if kind == "npy":
        np.save(path, values.T.copy().T if rng.random() < 0.5 else values)
        return fastloader.open(path), values
    with h5py.File(path, "w") as file:
        chunks = None if kind == "contiguous" else random_chunks(rng, values.shape)
        file.create_dataset(
            "x", data=values, chunks=chunks, compression=(kind == "compressed") or None
        )
    return fastloader.open(path), values


class Sliceable:
    def __init__(self, values):
        self.values, self.shape, self.dtype = values, values.shape, values.dtype

    def __getitem__(self, key):
        return self.values[key]


def random_view_key(rng, shape):
    """One that both NumPy and `view` take."""
    key, has_list = [], False
    for length in shape[: rng.integers(0, len(shape) + 1)]:
        bounds = [pick(rng, [None, None, int(rng.integers(-length - 1, length + 2))]) for _ in "ab"]
        options = [slice(None), slice(*bounds), slice(*bounds, pick(rng, [-3, -1, 2, 5]))]
        if length:
            options.append(int(rng.integers(-length, length)))
        if length and not has_list:
            options += [rng.integers(-length, length, 6).tolist(), rng.random(length) < 0.7]
        key.append(pick(rng, options))
        has_list |= isinstance(key[-1], list | np.ndarray)
    if len(key) == len(shape) and rng.random() < 0.3:
        first = int(rng.integers(len(key) + 1))
        key[first : first + int(rng.integers(3))] = [Ellipsis]
    if rng.random() < 0.3:
        key.insert(rng.integers(len(key) + 1), None)
    return tuple(key)


def outcome(read, key):
    """What a library gives, or the type and text of its error."""
    try:
        return read(key)
    except Exception as error:
        return type(error), str(error)


def assert_same_outcomes(actual, expected):
    def described(value):
        if type(value) is tuple:
            return value
        flags = value.flags.c_contiguous, value.flags.f_contiguous, value.flags.writeable
        return type(value), value.dtype, value.shape, value.tobytes(), flags

    assert [*map(described, actual)] == [*map(described, expected)]
