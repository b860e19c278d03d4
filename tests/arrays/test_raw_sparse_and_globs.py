"""Raw files against np.memmap, CSR groups against SciPy, and globs as keys."""

import os
import pickle

import h5py
import numpy as np
import pytest
from array_cases import (
    assert_loads_like,
    assert_reads_like,
    assert_same,
    numbered,
    pick,
    random_view_key,
)

import fastloader


@pytest.mark.parametrize(
    ("dtype", "shape", "offset"),
    [("u2", None, 0), (">f4", (-1, 5), 20), ("i8", (3, -1), 0), ("u1", (4, 6), 3), ("u2", 7, 1)],
)
def test_raw_files(tmp_path, dtype, shape, offset):
    numbered(240, dtype="u2").tofile(tmp_path / "a.bin")
    count = -1 if np.min(-1 if shape is None else shape) < 0 else np.prod(shape)
    expected = np.fromfile(tmp_path / "a.bin", dtype, count, offset=offset).reshape(shape or -1)
    array = fastloader.open(tmp_path / "a.bin", dtype=dtype, shape=shape, offset=offset)
    assert array.native
    assert_reads_like(pickle.loads(pickle.dumps(array)), expected, np.random.default_rng(0))


def test_raw_files_join_and_grow(tmp_path):
    for number, values in enumerate(np.split(numbered(30, dtype="u2"), [10, 10])):
        values.tofile(tmp_path / f"{number}.bin")
    array = fastloader.open(tmp_path / "*.bin", dtype=np.uint16)
    with open(tmp_path / "2.bin", "ab") as file:
        np.uint16([30, 31]).tofile(file)
    dataset = fastloader.ArrayDataset(array, window=4, transform=fastloader.Convert(dtype="i8"))
    assert_loads_like(dataset, [(np.arange(t, t + 4),) for t in range(29)], "native")
    assert array.ends.tolist() == [10, 10, 32]


@pytest.mark.parametrize(
    ("name", "options", "error", "words"),
    [
        ("a.bin", {}, OSError, "pass dtype="),
        ("a.bin", {"dtype": "u4"}, OSError, r"a\.bin.*leaves 2 over"),
        ("a.bin", {"dtype": "u2", "shape": (6,)}, OSError, r"a\.bin.*10 bytes.*takes 12"),
        ("a.bin", {"dtype": "u1", "offset": 11}, OSError, "takes 11"),
        ("a.bin", {"dtype": "u1", "offset": -1}, ValueError, "offset"),
        ("a.bin", {"dtype": "u1", "shape": (-1, -1)}, ValueError, "one -1"),
        ("a.bin", {"dtype": "u1", "shape": (2.5,)}, TypeError, "integers"),
        ("a.bin", {"dtype": object}, TypeError, "fixed size"),
        ("a.bin", {"dtype": "u1", "key": "x"}, ValueError, "no key"),
        ("a.bin", {"shape": (5,)}, ValueError, "pass dtype="),
        ("a.npy", {"dtype": "u2"}, ValueError, r"is a \.npy file"),
        ("b.bin", {"dtype": "u2"}, FileNotFoundError, r"b\.bin"),
    ],
)
def test_raw_refusals(tmp_path, name, options, error, words):
    numbered(5, dtype="u2").tofile(tmp_path / "a.bin")
    np.save(tmp_path / "a.npy", numbered(5, dtype="u2"))
    with pytest.raises(error, match=words):
        fastloader.open(tmp_path / name, **options)


def write_matrix(path, members, shape, encoding="csr_matrix", **options):
    if path.suffix == ".zarr":
        group = pytest.importorskip("zarr").open_group(path, mode="w").create_group("X")
        for name, values in members.items():
            group.zeros(name=name, shape=values.shape, chunks=(7,), dtype=values.dtype)[:] = values
        group.attrs.update({"encoding-type": encoding, "shape": shape})
        return path
    with h5py.File(path, "w") as file:
        for name, values in members.items():
            file.create_dataset(f"X/{name}", data=values, **options)
        file["X"].attrs.update({"encoding-type": encoding, "shape": shape})
    return path


def random_matrix(rng, dtype):
    """With empty rows, unsorted columns and repeated ones."""
    starts, index = np.append(0, rng.integers(0, 6, 30).cumsum()), pick(rng, ["i4", "i8"])
    members = {
        "data": rng.integers(0, 200, starts[-1]).astype(dtype),
        "indices": rng.integers(0, 11, starts[-1]).astype(index),
        "indptr": starts.astype(index),
    }
    matrix = pytest.importorskip("scipy.sparse").csr_matrix((*members.values(),), (30, 11))
    return members, matrix.toarray()


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u2", "i4", "i8", "?", "c8"])
@pytest.mark.parametrize("storage", ["plain", "gzip", "scaleoffset", "zarr"])
def test_csr_groups_read_as_dense(tmp_path, storage, dtype):
    rng = np.random.default_rng(0)
    members, dense = random_matrix(rng, dtype)
    is_odd = storage == "scaleoffset" and dtype in ("u2", "i4", "i8")
    options = {"chunks": (7,), "compression": "gzip"} if storage == "gzip" else {}
    path = tmp_path / ("a.zarr" if storage == "zarr" else "a.h5ad")
    write_matrix(path, members, [30, 11], **options, **({"scaleoffset": 0} if is_odd else {}))
    array = fastloader.open(path, "X")
    assert array.native == (not is_odd and dtype != "c8") and array.attrs["shape"][1] == 11
    assert_reads_like(pickle.loads(pickle.dumps(array)), dense, rng)
    for _ in range(5):
        key = random_view_key(rng, dense.shape)
        assert_same(np.asarray(array.view[key]), np.asarray(dense[key]))
    if array.native:
        dataset = fastloader.ArrayDataset(fastloader.open([path, path], "X"), window=2)
        twice = np.concatenate([dense, dense])
        assert_loads_like(dataset, [(twice[row : row + 2],) for row in range(59)], "native")


def test_a_file_that_anndata_wrote_and_then_replaced(tmp_path):
    anndata, sparse = pytest.importorskip("anndata"), pytest.importorskip("scipy.sparse")
    matrices = [
        sparse.random(rows, 40, density, "csr", "f4", 0) for rows, density in ((9, 0.2), (5, 0))
    ]
    for number, matrix in enumerate(matrices):
        anndata.AnnData(matrix).write_h5ad(tmp_path / f"{number}.h5ad", compression="gzip")
    with h5py.File(tmp_path / "0.h5ad") as file:
        arrays = [fastloader.open(tmp_path / "0.h5ad", "X"), fastloader.open(file["X"])]
    for array in arrays:
        assert_same(array[...], matrices[0].toarray())
    os.replace(tmp_path / "1.h5ad", tmp_path / "0.h5ad")
    assert_same(arrays[0][...], matrices[1].toarray())


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"encoding": "csc_matrix"}, ValueError, "CSC.*tocsr"),
        ({"shape": [3, 4]}, OSError, "indptr does not match"),
        ({"shape": [2, 2**40]}, OSError, "limit"),
        ({"indptr": [0, 3, 2]}, OSError, "out of order"),
        ({"indptr": [0, 1, 9]}, OSError, "out of order"),
        ({"indices": [0, 1]}, OSError, "differ in length"),
        ({"indices": [0, 1, 4]}, OSError, "row 1 .*column 4 of 4"),
        ({"indices": [-1, 1, 2]}, OSError, "row 0 .*column -1"),
    ],
)
def test_damaged_matrices(tmp_path, change, error, words):
    members = {"data": [1.0, 2, 3], "indices": [0, 1, 2], "indptr": [0, 1, 3]}
    members = {name: change.get(name, values) for name, values in members.items()}
    described = change.get("shape", [2, 4]), change.get("encoding", "csr_matrix")
    with pytest.raises(error, match=words) as raised:
        fastloader.open(write_matrix(tmp_path / "a.h5ad", members, *described), "X")[...]
    assert "a.h5ad" in str(raised.value)


DEMOS = {f"data/demo_{n}/actions": np.full((n + 1, 2), n) for n in (10, 2, 0, 1)}
DEMOS |= {"data/demo_2/deeper/actions": np.ones((1, 2)), "data/mask[0]": np.ones(3)}


@pytest.mark.parametrize("kind", ["h5", "h5py", "npz", "zarr"])
def test_a_glob_as_key_joins_in_natural_order(tmp_path, kind):
    source = tmp_path / f"demos.{kind}"
    if kind == "npz":
        np.savez(source, **DEMOS)
    elif kind == "zarr":
        root = pytest.importorskip("zarr").open_group(source, mode="w")
        for key, values in DEMOS.items():
            root.zeros(name=key, shape=values.shape, dtype=values.dtype)[:] = values
    else:
        with h5py.File(source, "w") as file:
            file.update(DEMOS)
        source = h5py.File(source) if kind == "h5py" else source
    array = fastloader.open(source, "/data/demo_*/actions")
    assert array.native and array.ends.tolist() == [1, 3, 6, 17]
    assert array[:, 0].tolist() == [0, 1, 1, 2, 2, 2] + [10] * 11
    assert fastloader.open(source, "data/mask[0]").shape == (3,)
    with pytest.raises(KeyError, match=r"demos.* matches .*data/demo_\*/action.*has: .*actions"):
        fastloader.open(source, "data/demo_*/action")


def test_a_key_glob_follows_links_and_does_not_pass_over_a_broken_one(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["demo_0/x"] = [1]
        file["demo_1"], file["demo_2"] = file["demo_0"], h5py.SoftLink("/demo_0")
    assert len(fastloader.open(tmp_path / "a.h5", "demo_*/x")) == 3
    with h5py.File(tmp_path / "a.h5", "a") as file:
        file["demo_3"] = h5py.ExternalLink("gone.h5", "/")
    with pytest.raises(OSError, match=r"demo_3.*a\.h5"):
        fastloader.open(tmp_path / "a.h5", "demo_*/x")


def test_a_matrix_in_an_open_store_is_read_anew_in_each_pass():
    zarr = pytest.importorskip("zarr", "3")
    group = zarr.open_group(zarr.storage.WrapperStore(zarr.storage.MemoryStore()), mode="w")
    matrix = group.create_group("X", attributes={"encoding-type": "csr_matrix", "shape": [2, 2]})
    for name, values in {"data": [5, 6], "indices": [1, 0], "indptr": [0, 1, 2]}.items():
        matrix.create_array(name, data=np.array(values))
    loader = fastloader.DataLoader(fastloader.ArrayDataset(fastloader.open(group, "X")), 2)
    assert next(iter(loader))[0].tolist() == [[0, 5], [6, 0]]
    matrix["data"][:] = [7, 8]
    assert next(iter(loader))[0].tolist() == [[0, 7], [8, 0]]
