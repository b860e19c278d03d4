import pickle

import numpy as np
import pytest
import torch
from record_writers import assert_same, write_mds

from fastloader import RecordDataset

BOX = np.arange(24).reshape(2, 3, 4)
READ_ONLY = np.frombuffer(bytes(range(16)), np.uint8)
PLAIN = [
    *(BOX.astype(code) for code in ["?", "u1", "i1", "i2", "u4", "i8", "f2", "f4", "f8", "c8"]),
    *(BOX.astype(code) for code in ["g", ">f4", ">u2", "S3", "U2", "M8[ns]", "m8[10s]"]),
    np.asfortranarray(BOX),
    BOX.transpose(1, 0, 2),
    BOX[:, ::-1, ::2],
    np.array(3.5),
    np.empty((0, 3)),
    np.zeros((1,) * 32),
    np.arange(70_000, dtype=np.float32),
    READ_ONLY,
]


def pickled(tmp_path, pickles, **options):
    return RecordDataset(write_mds(tmp_path, {"x": "pkl"}, [{"x": p} for p in pickles]), **options)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
def test_plain_arrays_are_read_without_unpickling(tmp_path, protocol, monkeypatch):
    pickles = [pickle.dumps(array, protocol) for array in PLAIN]
    expected = [{"x": pickle.loads(data)} for data in pickles]
    dataset = pickled(tmp_path, pickles)
    monkeypatch.delattr(pickle, "loads")
    got = list(dataset)
    monkeypatch.undo()
    assert_same(got, expected)
    assert all(sample["x"].flags.writeable for sample in got)


@pytest.mark.parametrize("core", [b"numpy.core", b"numpy._core"])
def test_arrays_pickled_by_numpy_1_and_2_read(tmp_path, core):
    data = pickle.dumps(BOX, 3).replace(b"numpy._core", b"numpy.core").replace(b"numpy.core", core)
    assert_same(pickled(tmp_path, [data])[0]["x"], BOX)


class LeavesAMark:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return open, (self.path, "w")


def test_no_other_pickle_is_run_unless_allowed(tmp_path):
    mark = LeavesAMark(tmp_path / "mark")
    objects = np.empty(1, object)
    objects[0] = mark
    then_an_array = pickle.dumps(mark, 3)[:-1] + b"0" + pickle.dumps(BOX, 3)[2:]
    dataset = pickled(tmp_path / "a", [mark, objects, [BOX, mark], then_an_array])
    for index in range(len(dataset)):
        with pytest.raises(ValueError, match=rf"record {index} of .*'x'.*allow_pickle=True"):
            dataset[index]
    assert not (tmp_path / "mark").exists()
    RecordDataset(tmp_path / "a", allow_pickle=True)[0]["x"].close()
    assert (tmp_path / "mark").exists()


@pytest.mark.parametrize(
    "value",
    [
        {"a": BOX},
        (BOX,),
        np.float32(2),
        np.ma.masked_array(BOX, BOX > 3),
        BOX.view(np.recarray),
        np.zeros(2, [("a", "i4")]),
        np.zeros(2, np.dtype("f4", metadata={"unit": "m"})),
        torch.ones(2),
    ],
    ids=lambda value: type(value).__name__,
)
def test_what_is_not_a_plain_array_needs_allow_pickle(tmp_path, value):
    with pytest.raises(ValueError, match="allow_pickle=True"):
        pickled(tmp_path, [value])[0]
    assert_same(RecordDataset(tmp_path, allow_pickle=True)[0]["x"], value)
