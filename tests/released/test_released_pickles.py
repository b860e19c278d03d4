"""What released versions pickled still loads, and reads the same."""

import base64
import itertools
import json
import pickle
import pickletools
import shutil
import subprocess
import sys
from pathlib import Path

import h5py
import numpy as np
import pytest
from loopback_server import Server
from released_cases import FILES, ROWS, cases, versions

import fastloader

RELEASES = {
    release: json.loads(Path(__file__).with_name(f"pickles-{release}.json").read_text())
    for release in ("81ac4f8", "77ba8b3")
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


@pytest.mark.parametrize("release", RELEASES)
def test_a_dataset_that_gave_stored_numbers_is_not_decoded(release, places, tmp_path):
    shutil.copy(FILES / "a.h5", tmp_path)
    with h5py.File(tmp_path / "a.h5", "r+") as file:
        file["x"].attrs.update(scale_factor=10.0, _FillValue=3)
    dataset = pickle.loads(as_if_made_here(release, "hdf5", [str(tmp_path), *places[1:]]))
    np.testing.assert_array_equal(dataset[:][0], ROWS)


def test_a_loader_gives_its_batches(places):
    with pickle.loads(as_if_made_here("77ba8b3", "loader", places)) as loader:
        assert [batch.tolist() for (batch,) in loader] == [ROWS.tolist()]


@pytest.mark.parametrize("release", RELEASES)
def test_a_sampler_keeps_its_order(release, places):
    sampler = pickle.loads(as_if_made_here(release, "sampler", places))
    assert list(sampler) == list(cases(*places[1:])["sampler"])


@pytest.mark.slow
def test_a_pickle_may_be_the_first_to_import_fastloader(places):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[5].tolist())"
    data, folder = as_if_made_here("81ac4f8", "files", places), Path(__file__).parent
    output = subprocess.check_output([sys.executable, "-c", program], input=data, cwd=folder)
    assert output == b"[10, 11]\n"
