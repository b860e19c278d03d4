"""Files that other programs wrote, against the digests of what their own libraries read."""

import csv
import hashlib
from pathlib import Path

import h5py
import numpy as np
import pytest
from requirements import MISSING

import fastloader

FOLDER = Path(__file__).resolve().parents[3] / "shared/public-files"
ROWS = []
if (FOLDER / "EXPECTED.tsv").exists():
    ROWS = list(csv.DictReader((FOLDER / "EXPECTED.tsv").read_text().splitlines(), delimiter="\t"))
LIBRARY_ONLY = ("bitshuffle", "szip", "delta", "btree_v2_unlimited")

pytestmark = pytest.mark.skipif(not ROWS, reason="needs the public sample files")


def digest(values):
    little = np.ascontiguousarray(values, values.dtype.newbyteorder("<"))
    return hashlib.sha256(little.tobytes()).hexdigest()


@pytest.mark.parametrize("row", ROWS, ids=lambda row: f"{row['path']}:{row['key']}")
def test_reads_as_its_library_does(row):
    if "szip" in row["path"] and not h5py.h5z.filter_avail(h5py.h5z.FILTER_SZIP):
        pytest.skip("this h5py was built without szip")
    try:
        array = fastloader.open(FOLDER / row["path"], row["key"] or None, decode=False)
    except ImportError as error:
        pytest.skip(f"{MISSING} a library: {error}")
    assert "x".join(map(str, array.shape)) == row["shape"]
    assert array.dtype == row["dtype"]
    assert digest(array[...]) == row["sha256"]
    assert array.native or any(name in row["path"] for name in LIBRARY_ONLY), array._obstacle()

    if array.shape:
        dataset = fastloader.ArrayDataset(array)
        loader = fastloader.DataLoader(dataset, batch_size=len(array) // 3 + 1, num_workers=2)
        with loader:
            assert digest(np.concatenate([batch.numpy() for (batch,) in loader])) == row["sha256"]
