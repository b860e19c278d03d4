"""Writes `files/` and the `pickles-*.json`. Run it with a release on the path.

A file that exists keeps its pickles, and gains the other cases.
"""

import base64
import io
import json
import pickle
import sys
import tarfile
from pathlib import Path

import h5py
import numpy as np
import zarr
from loopback_server import Server
from record_writers import write_array_record, write_mds
from released_cases import FILES, ROWS, cases, keras_case, later_cases, other_cases, versions


def write_files():
    np.save(FILES / "a.npy", ROWS)
    np.savez_compressed(FILES / "a.npz", x=ROWS)
    with h5py.File(FILES / "a.h5", "w") as file:
        file.create_dataset("x", data=ROWS, chunks=(3, 2), compression="gzip", shuffle=True)
        file.create_dataset("odd", data=ROWS, chunks=(3, 2), scaleoffset=0)
    zarr.create_array(FILES / "a.zarr", data=ROWS, chunks=(3, 2))
    write_mds(FILES / "mds", {"x": "ndarray"}, [{"x": row} for row in ROWS], compression="zstd")
    write_array_record(FILES / "a.array_record", ROWS, "group_size:3")


def write_later_files():
    with h5py.File(FILES / "cf.h5", "w") as file:
        file["packed"], file["doubled"] = ROWS, 2 * ROWS
        file["packed"].attrs.update(scale_factor=10.0, _FillValue=3)
        file["doubled"].attrs.update(scale_factor=0.5)
        for number, units in enumerate(("K", "degC")):
            file[f"half_{number}"] = ROWS[3 * number :][:3]
            file[f"half_{number}"].attrs["units"] = units
        matrix = file.create_group("matrix")
        matrix.attrs.update({"encoding-type": "csr_matrix", "shape": ROWS.shape})
        matrix.update(data=ROWS.ravel(), indices=[0, 1] * 6, indptr=range(0, 13, 2))
    with_fill = np.where(ROWS, ROWS, -1)
    zarr.create_array(FILES / "v2.zarr", data=with_fill, fill_value=-1, zarr_format=2)
    with tarfile.open(FILES / "a.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
        for number, row in enumerate(ROWS):
            np.save(data := io.BytesIO(), row)
            member = tarfile.TarInfo(f"{number}.npy")
            member.size = data.tell()
            archive.addfile(member, io.BytesIO(data.getvalue()))


def encoded(every):
    return {name: base64.b64encode(pickle.dumps(case, 3)).decode() for name, case in every.items()}


if __name__ == "__main__":
    if not any(FILES.iterdir()):
        write_files()
    if not (FILES / "cf.h5").exists():
        write_later_files()
    url, (staging, output) = Server(FILES).url, map(Path, sys.argv[1:])
    here = {"places": [str(FILES), url, staging.name], "versions": versions()}  # Paths are parts.
    if output.exists():
        document = json.loads(output.read_text())
    else:
        document = {**here, "pickles": encoded(cases(url, staging) | later_cases())}
    document["others"] = {**here, "pickles": encoded({**other_cases(url), "keras": keras_case()})}
    output.write_text(json.dumps(document, indent=0) + "\n")
