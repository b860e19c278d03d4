"""A native thread sees what a worker that was forked at iter() would see."""

import array
import mmap
import os
import pickle

import numpy as np
import pytest
import torch
from loader_kit import SPAWN, Calls, in_a_fork, same_as_torch
from torch.utils.data import Subset

import fastloader
from fastloader import ArrayDataset, DataLoader
from fastloader.shortcuts.native import frozen, frozen_arrays
from fastloader.system.written_pages import watch_writes

ROWS = 64


def pass_with(change, loader):
    batches = iter(loader)
    first = next(batches)
    change()
    return [first, *batches]


def reverse(values):
    values[:] = values.flip(0) if torch.is_tensor(values) else values[::-1]


@pytest.mark.posix
@pytest.mark.parametrize(
    "holder",
    [list, np.array, torch.tensor, lambda it: array.array("q", it), lambda it: list(np.array(it))],
)
def test_a_subsets_indices_are_shuffled_in_mid_pass(holder):
    def program(make):
        subset = Subset(ArrayDataset(np.arange(ROWS)), holder(range(ROWS)))
        loader = make(subset, 4, num_workers=2)
        return [pass_with(lambda: reverse(subset.indices), loader) for _ in range(2)]

    assert same_as_torch(program).stats().lane == "native"


@pytest.mark.posix
def test_indices_that_are_views_of_one_tensor():
    def program(make):
        order = torch.arange(ROWS)
        loader = make(Subset(ArrayDataset(np.arange(ROWS)), list(order)), 4, num_workers=2)
        return pass_with(lambda: reverse(order), loader)

    assert same_as_torch(program).stats().lane == "native"


@pytest.mark.posix
def test_indices_that_are_the_users_code_are_left_to_processes():
    subset = Subset(ArrayDataset(np.arange(ROWS)), Calls(lambda _: int(torch.randint(ROWS, ()))))
    stats = same_as_torch(lambda make: list(make(subset, 2, num_workers=2))).stats()
    assert "a Subset's indices are a Calls" in stats.lane_detail


def records():
    values = np.zeros(ROWS, [("x", "i8"), ("y", "f4")])
    return values["x"], fastloader.open(values).view["x"]


def as_it_is(values):
    return values, values


IN_MEMORY = {
    "large": lambda: as_it_is(np.zeros((ROWS, 1 << 12))),
    "transposed": lambda: as_it_is(np.zeros((1 << 12, ROWS)).T),
    "strided": lambda: as_it_is(np.zeros((2 * ROWS, 6))[::-2, ::2]),
    "tensor": lambda: as_it_is(torch.zeros(ROWS, 1 << 13)),
    "broadcast": lambda: (row := np.zeros(3), np.broadcast_to(row, (ROWS, 3))),
    "stacked": lambda: (rows := np.zeros(ROWS), fastloader.stack([rows, rows], axis=1)),
    "a field": records,
}


@pytest.mark.posix
@pytest.mark.parametrize("kind", IN_MEMORY)
def test_an_array_is_changed_in_place(kind):
    def program(make):
        values, source = IN_MEMORY[kind]()
        loader = make(ArrayDataset(source), 4, num_workers=2)
        return [pass_with(lambda: values.__iadd__(1), loader) for _ in range(2)]

    assert same_as_torch(program).stats().lane == "native"


def mapped_file(folder):
    return np.memmap(folder / "values", "f4", "w+", shape=ROWS)


@pytest.mark.parametrize(
    "shared",
    [
        mapped_file,
        lambda _: torch.zeros(ROWS).share_memory_(),
        lambda _: np.frombuffer(mmap.mmap(-1, 8 * ROWS)),
    ],
)
def test_shared_memory_stays_live(tmp_path, shared):
    values = shared(tmp_path)
    with DataLoader(ArrayDataset(values), 4, num_workers=2) as loader:
        assert pass_with(lambda: values.__iadd__(1), loader)[-1][0].tolist() == [1] * 4
        assert loader.stats().lane == "native"


@pytest.mark.parametrize("has_watch", [True, False])
def test_a_large_copy_serves_until_any_byte_of_its_original_changes(monkeypatch, has_watch):
    if not has_watch:
        monkeypatch.setattr(frozen_arrays, "watch_writes", lambda *_: None)
    values = np.zeros((1 << 20) + 200, np.uint8)[100:]
    reader, writer = os.pipe()
    with open(reader, "rb", 0) as by_the_kernel, open(writer, "wb", 0) as pipe:
        for at in (0, 5000, len(values) - 1):
            for write in (lambda: values.put(at, 1), lambda: by_the_kernel.readinto(values[at:])):  # noqa: B023
                copy = frozen_arrays.copy_of(values)
                assert frozen_arrays.copy_of(values) is copy
                pipe.write(b"x" * values[at].item())
                write()
                assert np.array_equal(frozen_arrays.copy_of(values).values, values)
                assert not np.array_equal(copy.values, values)


def test_an_unchanged_array_is_neither_read_nor_copied_again(monkeypatch):
    values = np.zeros((ROWS, 1 << 12))
    if watch_writes(values.ctypes.data, values.nbytes) is None:
        pytest.skip("this system does not tell of written pages")
    loaders = [DataLoader(ArrayDataset(values), 16, num_workers=1) for _ in range(2)]
    list(loaders[0])

    def change_in_a_fork():
        values[...] = 1
        assert next(iter(loaders[0]))[0].numpy().min() == 1

    in_a_fork(change_in_a_fork)
    monkeypatch.setattr(frozen_arrays, "Copy", None)
    monkeypatch.setattr(frozen_arrays, "digest_array", None)
    assert [len(list(loader)) for loader in loaders] == [4, 4]


@pytest.mark.parametrize(
    ("options", "lane"),
    [
        pytest.param({"multiprocessing_context": "fork"}, "process", marks=pytest.mark.posix),
        ({"multiprocessing_context": SPAWN}, "native"),  # Each worker would have a copy.
        ({"reuse_workers": "always"}, "native"),
    ],
)
def test_too_much_to_copy_is_left_to_forks(monkeypatch, options, lane):
    monkeypatch.setattr(frozen, "MOST_COPIED_BYTES", 100)
    with DataLoader(ArrayDataset(np.arange(ROWS)), ROWS, num_workers=1, **options) as loader:
        assert next(iter(loader))[0].tolist() == list(range(ROWS))
        assert loader.stats().lane == lane
        assert ("arrays in memory" in loader.stats().lane_detail) == (lane == "process")


@pytest.mark.filterwarnings("error:.*persistent_workers")
def test_persistent_threads_see_a_new_file_and_say_that_they_miss_new_indices(tmp_path):
    np.save(tmp_path / "a.npy", np.arange(4))
    subset = Subset(ArrayDataset(tmp_path / "a.npy"), [0, 1])
    with DataLoader(subset, 2, num_workers=1, persistent_workers=True) as loader:
        assert next(iter(loader))[0].tolist() == [0, 1]
        np.save(tmp_path / "a.npy", np.arange(1, 6))
        assert next(iter(loader))[0].tolist() == [1, 2]
        assert next(iter(loader))[0].tolist() == [1, 2]
        subset.indices.reverse()
        with pytest.warns(UserWarning, match="indices.* has changed"):
            assert next(iter(loader))[0].tolist() == [1, 2]


class Stored:
    """Another library's chunked array, which cannot tell that it has changed."""

    shape, dtype, chunks = (8,), np.dtype("f8"), ((4, 4),)

    def __init__(self, path):
        self.path = path

    def __getitem__(self, key):
        return np.load(self.path)[key]


class Hiding:
    def __init__(self, path, is_late):
        self.path = path
        self.helper = None if is_late else self.open()

    def open(self):
        return [{"deep": [fastloader.open(Stored(self.path))]}]

    def __len__(self):
        return 8

    def __getitem__(self, index):
        self.helper = self.helper or self.open()
        return self.helper[0]["deep"][0][index]


PERSISTENT = {"num_workers": 1, "persistent_workers": True}


@pytest.mark.filterwarnings("ignore:.*persistent_workers=True")
@pytest.mark.parametrize(
    ("options", "is_late"),
    [
        ({}, False),
        ({"num_workers": 1, "worker_mode": "thread"}, False),
        (PERSISTENT, False),
        (PERSISTENT, True),
    ],
    ids=str,
)
def test_a_reader_that_no_search_finds_begins_each_pass_anew(tmp_path, options, is_late):
    np.save(path := tmp_path / "a.npy", np.zeros(8))
    with DataLoader(Hiding(path, is_late), 8, **options) as loader:
        for epoch in range(3):
            np.save(path, np.full(8, float(epoch)))
            assert [batch.tolist() for batch in loader] == [[epoch] * 8]


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 1}, {"num_workers": 1, "collate_fn": list}]
)
def test_a_tensor_is_followed_when_torch_moves_it(options):
    values = torch.arange(64.0).reshape(4, 16)
    with DataLoader(dataset := ArrayDataset(values), **options) as loader:
        list(loader)
        values.share_memory_().add_(1)
        copied = pickle.loads(pickle.dumps(dataset))
        assert np.ravel(copied[:]).tolist() == np.ravel(list(loader)).tolist() == [*range(1, 65)]


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subsets_tensor_of_indices_can_still_be_resized(workers):
    for dataset in (ArrayDataset(np.arange(9)), torch.utils.data.TensorDataset(torch.arange(9))):
        indices = torch.arange(4)
        with DataLoader(Subset(dataset, indices), 9, num_workers=workers) as loader:
            list(loader)
            torch.arange(8, out=indices.resize_(0))
            assert next(iter(loader))[0].tolist() == [*range(8)]
