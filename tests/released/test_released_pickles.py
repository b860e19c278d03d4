"""What released versions pickled still loads, and reads the same."""

import base64
import itertools
import json
import os
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
from loopback_server import Server
from released_cases import FILES, ROWS, OwnLoader, cases, versions

import fastloader

RELEASES = {
    release: json.loads(Path(__file__).with_name(f"pickles-{release}.json").read_text())
    for release in ("81ac4f8", "77ba8b3", "format-1")
}
DATASETS = [
    (release, name)
    for release, saved in RELEASES.items()
    for name in sorted(saved["pickles"].keys() - {"sampler", "loader"})
]
NOT_NATIVE = {"through h5py", "foreign", "files", "tar"}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    server = Server(FILES)
    yield [str(FILES), server.url, str(tmp_path_factory.mktemp("staging"))]
    server.close()


def as_if_made_here(release, name, places, has_versions=True):
    """With this checkout's paths, and its versions of the files so that nothing is opened anew."""
    saved = RELEASES[release]
    saved = saved if name in saved["pickles"] else saved["others"]
    data, now = base64.b64decode(saved["pickles"][name]), versions()
    if np.__version__ == "1.26.0" and b"numpy._core" in data:
        pytest.skip("NumPy loads the pickles of NumPy 2 from 1.26.1 on")
    numbers = {old: now[file] for file, old in saved["versions"].items() if has_versions}
    operations = list(pickletools.genops(data))
    pieces = []
    for (opcode, value, start), (*_, end) in itertools.pairwise(operations):
        if opcode.name == "BINUNICODE":
            for old, new in zip(saved["places"], places, strict=True):
                value = value.replace(old, new)
            pieces.append(b"X" + len(value.encode()).to_bytes(4, "little") + value.encode())
        elif opcode.name == "LONG1" and value in numbers:
            pieces.append(pickle.dumps(numbers[value], 3)[2:-1])
        else:
            pieces.append(data[start:end])
    return b"".join(pieces) + b"."


@pytest.mark.parametrize(("release", "name"), DATASETS)
def test_a_dataset_gives_its_samples(release, name, places):
    dataset = pickle.loads(as_if_made_here(release, name, places))
    reopening = pickle.loads(as_if_made_here(release, name, places, has_versions=False))
    for copy in (dataset, pickle.loads(pickle.dumps(reopening))):
        with fastloader.DataLoader(copy, len(ROWS), num_workers=1) as loader:
            (batch,) = loader
            assert (loader.stats().lane == "native") == (name not in NOT_NATIVE)
        batch = batch["x"] if type(batch) is dict else batch[0] if type(batch) is list else batch
        np.testing.assert_array_equal(batch, ROWS)


@pytest.mark.parametrize("release", ["81ac4f8", "77ba8b3"])
def test_a_dataset_that_gave_stored_numbers_is_not_decoded(release, places, tmp_path):
    shutil.copy(FILES / "a.h5", tmp_path)
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["x"].attrs.update(scale_factor=10.0, _FillValue=3)
    dataset = pickle.loads(as_if_made_here(release, "hdf5", [str(tmp_path), *places[1:]]))
    np.testing.assert_array_equal(dataset[:][0], ROWS)


@pytest.mark.parametrize("release", ["77ba8b3", "format-1"])
def test_a_loader_gives_its_batches(release, places):
    with pickle.loads(as_if_made_here(release, "loader", places)) as loader:
        assert [batch.tolist() for (batch,) in loader] == [ROWS.tolist()]


@pytest.mark.parametrize("release", RELEASES)
def test_a_sampler_keeps_its_order(release, places):
    sampler = pickle.loads(as_if_made_here(release, "sampler", places))
    assert list(sampler) == list(cases(*places[1:])["sampler"])


@pytest.mark.parametrize("release", RELEASES)
def test_what_is_not_a_dataset_loads_whole(release, places):
    def load(name):
        return pickle.loads(as_if_made_here(release, name, places))

    for name, kind in (("auto", np.ndarray), ("patched", torch.Tensor)):
        with load(name) as loader:
            (batch,) = loader
            assert type(batch) is kind and batch.tolist() == ROWS.tolist()
            assert loader._is_tuned == (name == "auto")
    assert isinstance(loader, OwnLoader) and isinstance(loader, fastloader.DataLoader)
    for each in (*load("lists"), *load("handles"), load("signed url")):
        np.testing.assert_array_equal(list(each), ROWS)
    convert, cache = load("subclasses")
    assert (convert(ROWS) == 2 * ROWS).all() and cache.memory == 1 << 20
    assert sorted(load("used sampler")) == list(range(len(ROWS)))
    assert load("stats").as_dict()["batches"] == 1 and str(load("stats"))
    assert all(getattr(fastloader, name) is it for name, it in load("public names").items())


@pytest.mark.slow
@pytest.mark.needs("keras")
def test_a_keras_loader_gives_its_batches(places):
    program = "import pickle, sys; print([pickle.loads(sys.stdin.buffer.read(int(size)))[5][1]"
    program += ".item() for size in sys.argv[1:]])"
    every = [as_if_made_here(release, "keras", places) for release in RELEASES]
    command = [sys.executable, "-c", program, *(str(len(data)) for data in every)]
    options = {"cwd": Path(__file__).parent, "env": {**os.environ, "KERAS_BACKEND": "torch"}}
    assert subprocess.check_output(command, input=b"".join(every), **options) == b"[11, 11, 11]\n"


@pytest.mark.slow
def test_a_pickle_may_be_the_first_to_import_fastloader(places):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[5].tolist())"
    data, folder = as_if_made_here("81ac4f8", "files", places), Path(__file__).parent
    output = subprocess.check_output([sys.executable, "-c", program], input=data, cwd=folder)
    assert output == b"[10, 11]\n"
