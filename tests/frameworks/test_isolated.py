"""Frameworks change a process when imported: threads, environment, torch's collate registry.

So the tests in isolated/ get an interpreter for each file. pytest also runs one if given its path.
"""

from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from isolation import run_isolated

RUNS = {
    "lightning": ("lightning_fits.py", ["lightning"], {}),
    "hugging face": ("hugging_face.py", ["accelerate", "transformers"], {"HF_HUB_OFFLINE": "1"}),
    "pyg and monai": ("subclasses.py", ["monai", "torch_geometric"], {}),
    "keras on torch": ("keras_fits.py", ["keras", "xarray", "dask"], {"KERAS_BACKEND": "torch"}),
    "keras on jax": ("keras_fits.py", ["keras", "xarray", "dask", "jax"], {"KERAS_BACKEND": "jax"}),
    "jax": ("jax_arrays.py", ["jax"], {}),
}


@pytest.mark.timeout(420)
@pytest.mark.parametrize("name", RUNS)
def test_framework(name, tmp_path):
    file, libraries, variables = RUNS[name]
    if missing := [library for library in libraries if not find_spec(library)]:
        pytest.skip(f"needs {missing[0]}")
    if name == "pyg and monai" and not hasattr(torch.jit, "script"):
        pytest.skip("neither imports beside a torch without TorchScript")
    path = Path(__file__).with_name("isolated") / file
    run_isolated(path, tmp_path, {**variables, "KERAS_HOME": str(tmp_path)})
