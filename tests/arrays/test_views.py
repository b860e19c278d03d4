"""Views, stacks and joins of them, against NumPy on the whole array."""

import os
import pickle
import warnings

import h5py
import numpy as np
import pytest
from array_cases import (
    assert_loads_like,
    assert_reads_like,
    assert_same,
    decoded_bytes,
    numbered,
    pick,
    random_array,
    random_dtype,
    random_shape,
    random_values,
    random_view_key,
    write_chunked,
)
from loader_kit import read_counters

import fastloader


def random_expression(rng, folder, depth):
    if not depth:
        return random_array(rng, folder, random_values(rng, random_shape(rng), random_dtype(rng)))
    array, values = random_expression(rng, folder, depth - 1)
    action = pick(rng, ["view", "view", "stack", "join"])
    if action == "stack" and values.size:
        dtype = values.dtype if values.dtype.kind == "c" else pick(rng, ["u1", ">i2", "f4", "?"])
        other, more = random_array(rng, folder, random_values(rng, values.shape, dtype))
        axis = int(rng.integers(-values.ndim - 1, values.ndim + 1))
        return fastloader.stack([array, other, array], axis), np.stack([values, more, values], axis)
    if action == "join" and values.ndim:
        return fastloader.open([array, array.view[::-2]]), np.concatenate([values, values[::-2]])
    key = random_view_key(rng, values.shape)
    return array.view[key], np.asarray(values[key])


@pytest.mark.parametrize("seed", range(120))
def test_any_expression_reads_as_in_numpy(tmp_path, seed):
    rng = np.random.default_rng(seed)
    array, values = random_expression(rng, tmp_path, 1 + seed % 4)
    assert isinstance(array, fastloader.Array) and array.shape == values.shape
    assert_reads_like(array, values, rng, selections=6)
    assert_same(np.asarray(pickle.loads(pickle.dumps(array))), values)


def test_only_the_selected_chunks_and_bytes_are_read(tmp_path):
    values = numbered(64, 16, 2048)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("packed", data=values, chunks=(1, 1, 2048), compression="gzip")
        file["plain"] = values
    for key, counter in (("packed", "bytes_decoded"), ("plain", "bytes_read")):
        whole = fastloader.open(tmp_path / "a.h5", key)
        view = whole.view[::-7, [9, 2, 15]]
        assert read_counters(whole)[counter] == read_counters(view)[counter] == 0
        assert_same(np.asarray(view), values[::-7, [9, 2, 15]])
        assert read_counters(view)[counter] == view.nbytes


def test_shifted_views_are_native_and_share_their_chunks(tmp_path):
    values = numbered(200, 5)
    array = fastloader.open(write_chunked(tmp_path / "a.h5", values, 10))
    dataset = fastloader.ArrayDataset(array.view[:-6], array.view[6:, ::-1])
    assert_loads_like(
        dataset, list(zip(values[:-6], values[6:, ::-1].copy(), strict=True)), "native"
    )
    assert decoded_bytes(dataset) == values.nbytes


def test_a_view_follows_its_file(tmp_path):
    array = fastloader.open(write_chunked(tmp_path / "a.h5", numbered(20, 3), 4))
    view, fixed = array.view[:-6, 1], array.view[19]
    assert_same(view[...], numbered(20, 3)[:-6, 1])
    os.replace(write_chunked(tmp_path / "b.h5", -numbered(9, 3), 2), tmp_path / "a.h5")
    assert_same(view[...], -numbered(9, 3)[:-6, 1])
    with pytest.raises(IndexError, match="19"):
        fixed[0]


def test_kept_workers_see_another_view(tmp_path):
    array = fastloader.open(write_chunked(tmp_path / "a.h5", numbered(8, 2), 4))
    dataset = fastloader.ArrayDataset(array.view[:, 0], transform=tuple)
    with fastloader.DataLoader(dataset, 8, num_workers=1) as loader:
        for column in (0, 0, 1):
            dataset.arrays = (array.view[:, column],)
            assert next(iter(loader))[0].tolist() == list(range(column, 16, 2))


@pytest.mark.parametrize(
    ("key", "error", "words"),
    [
        (([0, 1], [1, 0]), IndexError, "view of a view"),
        (np.zeros((2, 2), int), IndexError, "one flat list"),
        (["a", "b"], IndexError, "fastloader.stack"),
        ((0, 0, 0), IndexError, "too many"),
        ((slice(None), [3]), IndexError, "3"),
        (0.5, IndexError, "only integers"),
        ("a", KeyError, "no field 'a'"),
    ],
)
def test_a_bad_key_is_refused_at_once(key, error, words):
    with pytest.raises(error, match=words):
        fastloader.open(numbered(4, 3)).view[key]


def test_a_stack_names_the_arrays_that_differ(tmp_path):
    paths = [write_chunked(tmp_path / f"{n}.h5", numbered(4, n), 2) for n in (2, 3)]
    with pytest.raises(ValueError, match=r"2\.h5' has shape \(4, 2\).*3\.h5' has \(4, 3\)"):
        fastloader.stack(paths)
    with pytest.raises(ValueError, match="at least one"):
        fastloader.stack([])
    with pytest.raises(np.exceptions.AxisError):
        fastloader.stack(paths[:1], 3)
    with pytest.raises(TypeError, match="list of arrays"):
        fastloader.stack(paths[0])


def test_indexing_past_the_cache_warns_once_and_names_view(tmp_path):
    path = write_chunked(tmp_path / "a.h5", numbered(400, 256), 10)
    array = fastloader.open(path, cache=fastloader.Cache("128KiB"))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        array[:100], np.asarray(array), np.asarray(array.view[:-6])
        assert not caught
        array[:-6], array[6:]
    assert len(caught) == 1 and "array.view[" in str(caught[0].message)
    assert caught[0].filename == __file__


def test_ends(tmp_path):
    lengths = [3, 0, 5, 4]
    for number, length in enumerate(lengths):
        np.save(tmp_path / f"{number}.npy", np.full((length, 2), number))
    array = fastloader.open(tmp_path / "*.npy")
    assert array.ends.tolist() == array.view[:, 0].ends.tolist() == [3, 3, 8, 12]
    assert fastloader.stack([array, array], 1).ends.tolist() == [3, 3, 8, 12]
    assert fastloader.open([array.view[2:], array]).ends.tolist() == [1, 1, 6, 10, 13, 13, 18, 22]
    for rows in (slice(1, 10, 2), slice(None, None, -1), slice(9, 0, -3)):
        counts = np.bincount(array[rows, 0], minlength=4)[:: np.sign(rows.step)]
        assert array.view[rows].ends.tolist() == counts.cumsum().tolist()


RECORD = [("id", ">i8"), ("name", "S3"), ("flag", "?"), ("vector", "f4", (2, 3)), ("x", "f2")]


@pytest.mark.parametrize("aligned", [False, True])
@pytest.mark.parametrize("kind", ["contiguous", "chunked", "compressed", "npy", "npz", "memory"])
def test_fields_of_records(tmp_path, kind, aligned):
    rng, table = np.random.default_rng(0), np.zeros(50, np.dtype(RECORD, align=aligned))
    for name in ("id", "flag", "vector", "x"):
        table[name] = random_values(rng, table[name].shape, table[name].dtype)
    source = tmp_path / "table"
    if kind == "memory":
        source = table
    elif kind in ("npy", "npz"):
        with open(source, "wb") as file:
            (np.save if kind == "npy" else np.savez_compressed)(file, table)
    else:
        options = {"chunked": {"chunks": (8,)}, "compressed": {"chunks": (8,), "compression": 1}}
        with h5py.File(source, "w") as file:
            file.create_dataset("x", data=table, **options.get(kind, {}))
    array = fastloader.open(source)
    for name in table.dtype.names:
        assert array.view[name].native == (name != "name")
        assert_reads_like(array.view[name], table[name], rng)
    assert_same(array.view[..., ::-2].view["vector"][...], table[::-2]["vector"])
    columns = fastloader.stack([array.view["x"], array.view["vector"].view[:, 1, 2]], axis=1)
    dataset = fastloader.ArrayDataset(columns, array.view["id"])
    expected = np.stack([table["x"], table["vector"][:, 1, 2]], 1), table["id"].astype("i8")
    assert_loads_like(dataset, list(zip(*expected, strict=True)), "native")
    if kind == "compressed":  # The fields share the decoded records.
        assert decoded_bytes(dataset) <= 56 * table.itemsize
    with pytest.raises(KeyError, match="It has: id, name"):
        array.view["y"]


def test_fields_of_unwritten_and_unusual_records(tmp_path):
    plain, text = np.dtype([("a", "i2"), ("v", "f4", 2)]), [("s", h5py.string_dtype()), ("a", "i2")]
    with h5py.File(tmp_path / "a.h5", "w") as file:
        fill = np.array((7, (1, 2)), plain)
        file.create_dataset("holes", (9,), plain, chunks=(2,), fillvalue=fill)[4] = 1, (3, 4)
        file["text"] = np.array([("one", 1), ("two", 2)], text)
        expected = {key: file[key][...] for key in file}
    for key, name, is_native in (("holes", "a", True), ("holes", "v", False), ("text", "a", False)):
        field = fastloader.open(tmp_path / "a.h5", key).view[name]
        assert field.native == is_native
        assert_same(field[...], expected[key][name])
