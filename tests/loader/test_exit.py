"""A program ends as it does with torch's loader."""

import pytest
from loader_kit import run_script

pytestmark = pytest.mark.posix

# If these libraries' modules outlive the others, the open file is closed when h5py is half gone.
OVER_NETCDF = """
import fastloader
import xarray as xr

class Rows:
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 4

    def __getitem__(self, index):
        return self.data["a"][index].values

xr.Dataset({{"a": ("row", [1.0, 2.0, 3.0, 4.0])}}).to_netcdf("a.nc", engine="h5netcdf")
dataset = Rows(xr.open_dataset("a.nc", engine="h5netcdf"))
loader = fastloader.DataLoader(dataset, 4, num_workers=1, multiprocessing_context="fork", {options})
print(*(batch.tolist() for batch in loader))
"""


@pytest.mark.slow
@pytest.mark.needs("h5netcdf", "xarray")
@pytest.mark.parametrize("options", ["", "persistent_workers=True", "reuse_workers='always'"])
def test_an_open_netcdf_file_prints_no_traceback(tmp_path, options):
    with (tmp_path / "errors").open("w") as file:
        out = run_script(tmp_path, OVER_NETCDF.format(options=options), stderr=file)
    errors = (tmp_path / "errors").read_text()
    assert out == "[1.0, 2.0, 3.0, 4.0]\n" and "Traceback" not in errors
