"""What released versions pickled still loads, and reads the same."""

import base64
import itertools
import json
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from loopback_server import Server
from released_cases import FILES, ROWS, cases, versions

import fastloader

SAVED = json.loads(Path(__file__).with_name("pickles-81ac4f8.json").read_text())
NATIVE = {"hdf5", "npy", "npz", "zarr", "memory", "url", "mds", "array_record"}


@pytest.fixture(scope="module")
def places(tmp_path_factory):
    server = Server(FILES)
    yield [str(FILES), server.url, str(tmp_path_factory.mktemp("staging"))]
    server.close()


def as_if_made_here(name, places):
    """With this checkout's paths and versions of the files, so that nothing is opened anew."""
    data, now = base64.b64decode(SAVED["pickles"][name]), versions()
    if np.__version__ == "1.26.0" and b"numpy._core" in data:
        pytest.skip("NumPy loads the pickles of NumPy 2 from 1.26.1 on")
    numbers = {old: now[file] for file, old in SAVED["versions"].items()}
    operations = list(pickletools.genops(data))
    pieces = []
    for (opcode, value, start), (*_, end) in itertools.pairwise(operations):
        if opcode.name == "BINUNICODE":
            for old, new in zip(SAVED["places"], places, strict=True):
                value = value.replace(old, new)
            pieces.append(b"X" + len(value.encode()).to_bytes(4, "little") + value.encode())
        elif opcode.name == "LONG1" and value in numbers:
            pieces.append(pickle.dumps(numbers[value], 3)[2:-1])
        else:
            pieces.append(data[start:end])
    return b"".join(pieces) + b"."


@pytest.mark.parametrize("name", sorted(SAVED["pickles"].keys() - {"sampler"}))
def test_a_dataset_gives_its_samples(name, places):
    dataset = pickle.loads(as_if_made_here(name, places))
    for copy in (dataset, pickle.loads(pickle.dumps(dataset))):
        with fastloader.DataLoader(copy, len(ROWS), num_workers=1) as loader:
            (batch,) = loader
            assert (loader.stats().lane == "native") == (name in NATIVE)
        batch = batch["x"] if type(batch) is dict else batch[0] if type(batch) is list else batch
        np.testing.assert_array_equal(batch, ROWS)


def test_a_sampler_keeps_its_order(places):
    sampler = pickle.loads(as_if_made_here("sampler", places))
    assert list(sampler) == list(cases(*places[1:])["sampler"])


@pytest.mark.slow
def test_a_pickle_may_be_the_first_to_import_fastloader(places):
    program = "import pickle, sys; print(pickle.load(sys.stdin.buffer)[5].tolist())"
    data, folder = as_if_made_here("files", places), Path(__file__).parent
    output = subprocess.check_output([sys.executable, "-c", program], input=data, cwd=folder)
    assert output == b"[10, 11]\n"
