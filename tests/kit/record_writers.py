"""Record files from the formats' own writers, and those libraries' readers as oracles."""

import importlib
import json
import sys
import types
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from requirements import require


def streaming_formats():
    """mosaicml-streaming's format package, without its datasets: those import torchvision."""
    if "streaming.base" not in sys.modules:
        require("streaming")  # pip knows it as mosaicml-streaming.
        root = Path(find_spec("streaming").origin).parent
        for name, folder in (("streaming", root), ("streaming.base", root / "base")):
            sys.modules[name] = types.ModuleType(name)
            sys.modules[name].__path__ = [str(folder)]
    return importlib.import_module("streaming.base.format")


def write_mds(folder, columns, samples, **options):
    with streaming_formats().MDSWriter(out=str(folder), columns=columns, **options) as writer:
        for sample in samples:
            writer.write(sample)
    return folder


def read_mds(folder):
    """Every sample of an uncompressed folder, as streaming decodes it."""
    entries = json.loads((folder / "index.json").read_text())["shards"]
    shards = [streaming_formats().reader_from_json(str(folder), None, e) for e in entries]
    return [shard.get_item(i) for shard in shards for i in range(len(shard))]


def edit_index(folder, edit):
    index = json.loads((folder / "index.json").read_text())
    edit(index)
    (folder / "index.json").write_text(json.dumps(index))


def array_record_module():
    return pytest.importorskip("array_record.python.array_record_module")


def write_array_record(path, records, options="group_size:1,uncompressed"):
    writer = array_record_module().ArrayRecordWriter(str(path), options)
    for record in records:
        writer.write(record if isinstance(record, bytes) else record.tobytes())
    writer.close()
    return path


def episode(number, steps=40, frame=(8, 8, 3)):
    """Every column tells its episode and its step."""
    step = np.arange(steps)
    pixels = np.random.default_rng(number).integers(0, 256, (steps, *frame), np.uint8)
    action = np.stack([np.full(steps, number), step], axis=1).astype(np.float32)
    return {"frames": pixels, "action": action, "id": number}


EPISODE_COLUMNS = {"frames": "pkl", "action": "ndarray", "id": "int"}


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, dict):
        assert list(got) == list(expected)
        for key in expected:
            assert_same(got[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert len(got) == len(expected)
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    elif hasattr(expected, "dtype"):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_array_equal(got, expected)
    elif hasattr(expected, "getbands"):
        assert (got.mode, got.size) == (expected.mode, expected.size)
        assert got.tobytes() == expected.tobytes()
    else:
        assert got == expected
