"""Lists the probes of `fastloader check`. Each compares one fast path with torch."""

import json
import os
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from fastloader import cli
from fastloader.cli.probes import frameworks, gpu, loading, reading
from fastloader.cli.probes.comparing import Absent, Slower

WORKS, SLOWER, ABSENT, FAILED = "works", "slower", "not here", "FAILED"

# Each is given an empty folder, and returns what it saw. The GPU's is last: CUDA does not fork.
PROBES: dict[str, Callable[[Path], str]] = {
    "internals": loading.internals,
    "workers": loading.workers,
    "spawn": loading.spawned_workers,
    "shuffle": loading.shuffles,
    "TensorDataset": loading.tensor_dataset,
    "cache": loading.kept_samples,
    "codecs": reading.native_codecs,
    "arrays": reading.arrays,
    "h5py": reading.h5py_reads,
    "zarr": reading.zarr_reads,
    "Pillow": reading.pillows_calls,
    "torchvision": reading.image_folder,
    "lightning": frameworks.lightning,
    "accelerate": frameworks.accelerate,
    "keras": frameworks.keras,
    "gpu": gpu.pinned_ring,
}


class Finding(NamedTuple):
    name: str
    result: str
    detail: str


def try_out(name: str, folder: Path) -> Finding:
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            detail = PROBES[name](Path(tempfile.mkdtemp(dir=folder)))
        except Absent as why:
            return Finding(name, ABSENT, str(why))
        except Slower as why:
            return Finding(name, SLOWER, str(why))
        except Exception as error:
            return Finding(name, FAILED, cli.one_line(error))
    # A self-check inside the loader warns when it gives way.
    given_way = [str(each.message) for each in caught if "fastloader expects" in str(each.message)]
    return Finding(name, SLOWER, given_way[0]) if given_way else Finding(name, WORKS, detail)


def serve() -> None:
    """Runs in the command's child, and prints a line of JSON for each probe."""
    folder, *names = sys.argv[1:]
    with os.fdopen(os.dup(1), "w") as findings:
        os.dup2(2, 1)  # What libraries print must not come between the lines.
        for name in names:
            print(json.dumps(try_out(name, Path(folder))), file=findings, flush=True)
