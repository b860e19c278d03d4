"""With `cache=`, every program still gives torch's batches."""

import pytest
from ordinary import PROGRAMS, PROJECTS, REPEATING
from program_kit import compare

pytestmark = pytest.mark.imports()  # Each case asks for its own libraries.

ALL = PROGRAMS | REPEATING | PROJECTS
# ultralytics patches Pillow for the rest of the process.
NAMES = sorted(ALL, key=lambda name: "ultralytics" in name)
WITHOUT_HITS = {
    "Detection with tv_tensors": "draws random numbers",
    "TensorDataset": "in memory already",
    "Lightning DataModule with validation": "in memory already",
    "xarray over Zarr": "changes dataset.ds",
    "Hugging Face Arrow dataset, padding collator": "another shortcut",
    "Hugging Face Trainer": "another shortcut",
    "Streaming Parquet": "is a stream",
    "PyG, TUDataset": "changes dataset._data_list",
    "torchgeo, RasterDataset": "dataset.index._mgr is a BlockManager",
}


@pytest.mark.parametrize("name", NAMES)
def test_a_program_with_a_cache(name, tmp_path):
    stats = compare(ALL[name], tmp_path, cache="1GiB")
    if name in WITHOUT_HITS:
        assert WITHOUT_HITS[name] in stats.shortcuts["cache"]
    else:
        assert stats.shortcuts["cache"].startswith("used") and stats.cache_hits > stats.cache_misses
