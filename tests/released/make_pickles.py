"""Wrote `files/` and `pickles-81ac4f8.json`. Run it with a release on the path for another."""

import base64
import json
import pickle
import sys
from pathlib import Path

import h5py
import numpy as np
import zarr
from record_writers import write_array_record, write_mds
from released_cases import FILES, ROWS, cases, versions


def write_files():
    np.save(FILES / "a.npy", ROWS)
    np.savez_compressed(FILES / "a.npz", x=ROWS)
    with h5py.File(FILES / "a.h5", "w") as file:
        file.create_dataset("x", data=ROWS, chunks=(3, 2), compression="gzip", shuffle=True)
        file.create_dataset("odd", data=ROWS, chunks=(3, 2), scaleoffset=0)
    zarr.create_array(FILES / "a.zarr", data=ROWS, chunks=(3, 2))
    write_mds(FILES / "mds", {"x": "ndarray"}, [{"x": row} for row in ROWS], compression="zstd")
    write_array_record(FILES / "a.array_record", ROWS, "group_size:3")


if __name__ == "__main__":
    if not any(FILES.iterdir()):
        write_files()
    url, staging, output = sys.argv[1:]  # Where `files/` is served, a folder, and the result.
    made = {name: pickle.dumps(case, 3) for name, case in cases(url, staging).items()}
    document = {
        "places": [str(FILES), url, Path(staging).name],  # A Path pickles as its parts.
        "versions": versions(),
        "pickles": {name: base64.b64encode(data).decode() for name, data in made.items()},
    }
    Path(output).write_text(json.dumps(document, indent=0) + "\n")
