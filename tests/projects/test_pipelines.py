"""The pipelines of the larger projects give torch's batches."""

import pytest
from ordinary import PROJECTS
from program_kit import EPOCHS, LARGE_PROJECTS, compare, later_ways

pytestmark = pytest.mark.imports()  # Each case asks for its own libraries.

WAYS = {
    "torchgeo, RasterDataset": ["new"] * (EPOCHS - 1),  # GDAL's state cannot be seen.
    "ultralytics, mosaic": [],  # All its epochs are one pass.
}


@pytest.mark.parametrize(
    "name", [name for name, it in PROJECTS.items() if LARGE_PROJECTS.intersection(it.needs)]
)
def test_a_projects_pipeline(name, tmp_path):
    stats = compare(PROJECTS[name], tmp_path)
    assert later_ways(stats) == WAYS.get(name, ["kept"] * (EPOCHS - 1)), stats.refreshes
