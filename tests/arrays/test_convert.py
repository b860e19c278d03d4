"""Convert against the NumPy expression that it stands for."""

import pickle

import h5py
import numpy as np
import pytest
import torch
from array_cases import (
    DTYPES,
    assert_loads_like,
    assert_same,
    assert_same_batch,
    numbered,
    pick,
    random_chunks,
    random_shape,
    random_values,
)

import fastloader
from fastloader import ArrayDataset, Convert

REAL = [dtype for dtype in DTYPES if dtype[0] != "c"]


@pytest.mark.parametrize("source", REAL)
def test_casts_as_numpy_does(source):
    values = random_values(np.random.default_rng(0), (3000,), ">" + source)
    for target in REAL:
        with np.errstate(over="ignore"):
            assert_same(Convert(dtype=target)(values), values.astype(target))


def test_half_precision_is_exact():
    halves = np.arange(1 << 16, dtype="u2").view("f2")
    assert_same(Convert(dtype="f4")(halves), halves.astype("f4"))
    finite = np.sort(halves[np.isfinite(halves)].astype("f8"))
    ties = np.append((finite[1:] + finite[:-1]) / 2, [65520, -1e9, np.nan])
    for values in (finite, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)):
        with np.errstate(over="ignore"):
            assert_same(Convert(dtype="f2")(values), values.astype("f2"))


def test_floats_beyond_an_integer_type_saturate():
    assert Convert(dtype="u1")(np.array([-3, 7.9, 300, np.nan])).tolist() == [0, 7, 255, 0]
    assert Convert(dtype="i2", fill_nan=-1)(np.array([np.nan, np.inf])).tolist() == [-1, 32767]


@pytest.mark.parametrize("seed", range(60))
def test_fused_into_the_gather(tmp_path, seed):
    rng = np.random.default_rng(seed)
    shape = (9, *pick(rng, [random_shape(rng, 6), (500, 3), (2, 1500)]))
    values = random_values(rng, shape, pick(rng, "<>") + pick(rng, ["u1", "i2", "f2", "f4", "f8"]))
    if values.dtype.kind == "f":
        values[rng.random(shape) < 0.2] = np.nan
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset(
            "x", data=values, chunks=random_chunks(rng, shape), compression=pick(rng, [None, "lzf"])
        )
    np.save(tmp_path / "a.npy", np.asfortranarray(values))
    dtype = np.dtype(pick(rng, ["f4", "f8"]))
    scale, offset = (pick(rng, [None, 1 / 255, rng.random(shape[-1])]) for _ in range(2))
    fill_nan, channels_first = pick(rng, [None, -1.5]), rng.random() < 0.5
    convert = Convert(
        dtype=dtype, scale=scale, offset=offset, fill_nan=fill_nan, channels_first=channels_first
    )

    expected = values.astype(dtype) * dtype.type(1 if scale is None else scale)
    expected += dtype.type(0 if offset is None else offset)
    if fill_nan is not None:
        expected[np.isnan(expected)] = fill_nan
    if channels_first:
        expected = np.moveaxis(expected, -1, 1)
    dataset = ArrayDataset(tmp_path / "a.h5", tmp_path / "a.npy", values, transform=convert)
    for indices in (list(range(9)), [7, 2, 7]):
        for field in dataset[indices]:
            assert_same(field, expected[indices])
    assert_same(pickle.loads(pickle.dumps(convert))(values[3]), expected[3])


def test_labels_are_left_alone_unless_named():
    images, masks, labels = numbered(8, 2, 3, dtype="u1"), numbered(8, 2, dtype="u1"), numbered(8)
    convert = Convert(dtype=torch.float32, scale=0.5)
    scaled = images.astype("f4") / 2
    assert_loads_like(
        ArrayDataset(images, labels, transform=convert),
        list(zip(scaled, labels, strict=True)),
        "native",
    )
    assert_loads_like(
        ArrayDataset(images, masks, transform=(convert, None)),
        list(zip(scaled, masks, strict=True)),
        "native",
    )
    sample = ArrayDataset({"x": images, "y": labels}, transform={"y": convert})[3]
    assert (sample["x"].dtype, sample["y"]) == ("u1", 1.5)
    called = convert({"x": torch.from_numpy(images[3]), "y": 3, "name": "cat"})
    assert_same_batch(called.pop("x"), torch.from_numpy(scaled[3]))
    assert called == {"y": 3, "name": "cat"}


@pytest.mark.parametrize(
    "options", [{"dtype": torch.bfloat16}, {"dtype": "U3"}, {"scale": "x"}, {"offset": []}]
)
def test_bad_arguments_are_named(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        fastloader.Convert(**options)
