"""Every program in examples/ runs as it stands, on the data that it generates."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from requirements import require

pytestmark = pytest.mark.slow

EXAMPLES = Path(__file__).parents[2] / "examples"
# What each needs, and what it must print.
EXPECTED = {
    "ddp_mds_episodes.py": ([], r"epoch 1: 10 batches.*lane +native"),
    "hdf5_sprites.py": ([], r"3: \(128, 64, 64, 1\).*process \(spawn"),
    "hugging_face_trainer.py": (["transformers", "accelerate"], r"batches +24\n"),
    "imagenet.py": (["torchvision"], r"batches: True.*batches: True.*lane +native"),
    "jax_records.py": (["jax"], r"in one go: (\S+)\nresumed: +\1\n.*lane +native"),
    "keras_zarr.py": (["keras", "xarray", "dask", "zarr"], r"Epoch 3/3.*lane +process"),
    "lightning_time_chunks.py": (["lightning", "xarray", "dask", "zarr"], r"train\nbatches +118\n"),
    "robotics.py": (["zarr"], r"h5py': 'used'.*declared native.*zarr': 'used'.*native.*the same"),
    "segmentation.py": ([], r"Patches process .*h5py': 'used'.*declared native"),
    "tokens_and_tables.py": ([], r"tokens native(.*h5py': 'used'.* native.*the same){2}"),
    "weather.py": (
        ["xarray", "dask", "h5netcdf", "zarr"],
        r"h5py': 'used.*declared native.*zarr': 'used'.*native.*the same",
    ),
}


@pytest.mark.parametrize("name", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_example(name, tmp_path):
    libraries, pattern = EXPECTED[name]
    require(*libraries)
    variables = {"KERAS_HOME": str(tmp_path), "OMP_NUM_THREADS": "1"}
    ended = subprocess.run(
        [sys.executable, EXAMPLES / name],
        cwd=tmp_path,
        env={**os.environ, **variables},
        capture_output=True,
        text=True,
        timeout=170,
    )
    assert ended.returncode == 0, ended.stderr
    assert re.search(pattern, ended.stdout, re.DOTALL), ended.stdout
    assert "workers renewed" not in ended.stdout or "keras" in name or "hugging" in name
