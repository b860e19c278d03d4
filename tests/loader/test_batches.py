"""What a batch is after the ring: its values, types and lifetime."""

import collections
import copy
import gc
import math
import os
import pickle
import random

import numpy as np
import pytest
import torch
from loader_kit import LOADERS, Calls, describe, eventually, same_as_torch
from torch.utils.data import default_collate
from torch.utils.data._utils.collate import default_collate_fn_map

import fastloader

LARGE = 20_000  # Elements: more than travels inside a message.


class Tagged(torch.Tensor):
    pass


class Thing:
    def __init__(self, value):
        self.value = value


def read_only(array):
    array.flags.writeable = False
    return array


def values(size):
    base = torch.arange(size * 4, dtype=torch.float32).reshape(4, size)
    array = base.numpy()
    return {
        "dtypes": [
            base.to(dtype) for dtype in (torch.bool, torch.bfloat16, torch.cfloat, torch.uint16)
        ],
        "views": [base.T, base[1], base[:, ::3], base[0, 0], base[:0], base[:1].expand(3, -1)],
        "column": base[:, 1],
        "far apart": [base[0, :2], base[3, -2:], base[3, -3:].view(torch.uint8)[1:]],
        "empty": [torch.empty(0, 3), np.empty((2, 0))],
        "arrays": [array, array.T, array[::-1, ::2], array.astype(">f8"), read_only(array.copy())],
        "odd arrays": [
            np.array(["a", "bc"]),
            np.array([{}, 1]),
            np.zeros(size, "M8[s]"),
            np.array(2),
        ],
        "special": [
            base.to(torch.cfloat).conj(),
            base.to_sparse(),
            base.clone().as_subclass(Tagged),
        ],
        "grad": base.clone().requires_grad_(),
        "object": Thing({"inner": base, "text": "x" * size * 10}),
    }


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Sparse invariant")
@pytest.mark.parametrize("size", [5, LARGE])
@pytest.mark.parametrize("name", list(values(5)))
def test_any_value_arrives_as_from_torch(name, size):
    dataset = Calls(lambda index: values(size)[name], 2)
    options = {"batch_size": None, "num_workers": 1, "collate_fn": lambda sample: sample}
    same_as_torch(lambda make: list(make(dataset, **options))).close()


@pytest.mark.parametrize("size", [5, LARGE])
@pytest.mark.parametrize(
    "sample",
    [
        lambda i, size: torch.ones(size, dtype=torch.float64 if i else torch.float32),
        lambda i, size: np.ones(size, np.float64 if i else np.float32),
        lambda i, size: np.ones(size) if i else torch.ones(size, dtype=torch.float64),
        lambda i, size: torch.ones(size) if i else torch.ones(size, dtype=torch.int64),
        lambda i, size: torch.ones(size + i),
        lambda i, size: np.ones(size + i),
        lambda i, size: np.ones(size, ">f4"),
        lambda i, size: np.arange(size)[::-1],
        lambda i, size: np.asfortranarray(np.arange(size * 2).reshape(2, size)),
        lambda i, size: np.ma.masked_equal(np.arange(size), 1),
        lambda i, size: np.zeros((0, size)),
        lambda i, size: np.array(i),
        lambda i, size: np.array(["a"] * size),
        lambda i, size: torch.ones(size, requires_grad=True),
        lambda i, size: torch.ones(size, dtype=torch.cfloat).mul(1j).conj(),
        lambda i, size: torch.ones(size).as_subclass(Tagged),
        lambda i, size: None,
        lambda i, size: (i, i / 2, [np.float32(i), np.bool_(i), np.uint8(i), np.float64(i)]),
        lambda i, size: {"b": np.full((size, 2), i, "u2"), "a": {"c": torch.tensor(i * 1j)}},
        lambda i, size: {"a": i, "b": 2} if i else {"a": i},
        lambda i, size: {"a": i} if i else {"a": i, "b": 2},
        lambda i, size: (0.5 if i else 1, np.int64(1) if i else np.int8(1), True, {}, ()),
        lambda i, size: (1,) * (2 - i),
        lambda i, size: torch.tensor([1j] * size).conj().imag if i else torch.ones(size),
        lambda i, size: torch.tensor([1j]).conj().imag if i else torch.ones(1),
        lambda i, size: torch.tensor([1j] * size).conj() if i else torch.tensor([1j] * size),
        lambda i, size: torch.arange(4 * size).reshape(2, 2, size)[i].T.contiguous().T,
        lambda i, size: torch.arange(4 * size).bfloat16()[i * size :][:size],
        lambda i, size: torch.ones(size).to_sparse() if i else torch.ones(size),
        lambda i, size: torch.ones(size, device="meta" if i else "cpu"),
        lambda i, size: 2**63 if i else 0,
        lambda i, size: torch.ones(size).as_subclass(Tagged) if i else torch.ones(size),
        lambda i, size: torch.ones(size, requires_grad=bool(i)),
        lambda i, size: [torch.full((size,), k) for k in range(40)],
        lambda i, size: collections.UserDict(a=np.ones(size), b=("s", 1.5)),
    ],
)
def test_default_collate_gives_torchs_result_or_error(sample, size):
    def program(make):
        iterator = iter(make(Calls(lambda i: sample(i, size), 2), 2, num_workers=1))
        try:
            return next(iterator)
        except Exception as error:
            return str(error).partition("\n")[0]
        finally:
            assert not list(iterator)  # Or torch's workers stay until the collector runs.

    same_as_torch(program).close()


def test_the_collate_registry_is_honoured(monkeypatch):
    def program(make):
        loader = make(Calls(lambda index: np.ones(LARGE)), 2, num_workers=1)
        before = list(loader)
        with monkeypatch.context() as patch:
            patch.setitem(default_collate_fn_map, torch.Tensor, lambda batch, **_: len(batch))
            return before, list(loader)

    same_as_torch(program).close()


@pytest.mark.parametrize("kind", [int, np.int8, list])
@pytest.mark.parametrize("in_worker", [False, True])
def test_a_rule_for_small_things_is_honoured(monkeypatch, kind, in_worker):
    def add_rule(worker=None):
        monkeypatch.setitem(default_collate_fn_map, kind, lambda batch, **_: "mine")

    options = {"worker_init_fn": add_rule} if in_worker else add_rule() or {}
    dataset = Calls(lambda index: (index, np.int8(index), [1.5]), 2)
    same_as_torch(lambda make: list(make(dataset, 2, num_workers=1, **options))).close()


@pytest.mark.parametrize("size", [5, LARGE])
@pytest.mark.parametrize("rows", [2, 100])
def test_views_of_one_storage_stay_aliased(size, rows):
    def collate(samples):
        whole = torch.zeros(rows, size)
        return whole[1], whole[1, 2:]

    with fastloader.DataLoader(range(2), 2, num_workers=1, collate_fn=collate) as loader:
        row, tail = next(iter(loader))
    tail += 1
    assert row[:4].tolist() == [0, 0, 1, 1]


# Their pickles hold a bare storage.
NOT_PLAIN = {
    "a subclass": lambda tensor: tensor.as_subclass(Tagged),
    "a parameter": torch.nn.Parameter,
    "with gradients": lambda tensor: tensor.detach().requires_grad_(),
}


@pytest.mark.parametrize("size", [5, LARGE])
@pytest.mark.parametrize("kind", NOT_PLAIN)
def test_other_tensors_come_by_the_ring_and_stay_aliased(kind, size):
    def collate(samples):
        whole = default_collate(samples)
        return NOT_PLAIN[kind](whole[1]), whole[1, 2:], NOT_PLAIN[kind](whole + 1)

    def program(make):
        loader = make(Calls(lambda i: torch.rand(size), 4), 2, num_workers=1, collate_fn=collate)
        batches = [*loader, *loader]
        for _, tail, _ in batches:
            tail.neg_()
        return batches

    with same_as_torch(program) as loader:
        assert loader.stats().pass_starts[1].way == "kept", loader.stats().refreshes
        assert bool(loader.stats().ring_bytes) == (size == LARGE)


@pytest.mark.parametrize("holder", ["tensor", "storage"])
@pytest.mark.parametrize("kind", NOT_PLAIN)
def test_a_storage_that_the_dataset_keeps_is_not_copied_for_them(kind, holder):
    table = torch.zeros(4, LARGE).share_memory_()
    storage = table.untyped_storage()
    if holder == "storage":
        del table

    def row(index):
        return NOT_PLAIN[kind](torch.empty(0).set_(storage, index * LARGE, (LARGE,)))

    with fastloader.DataLoader(Calls(row, 4), None, num_workers=1) as loader:
        for batch in loader:
            batch.detach().add_(1)
        assert loader.stats().ring_bytes == 0
    assert torch.empty(0).set_(storage).min() == 1


@pytest.mark.parametrize("mode", ["process", "thread"])
@pytest.mark.parametrize("large_leaves", [2, 40])
def test_large_and_small_leaves_keep_their_places(mode, large_leaves):
    def sample(index):
        large = [torch.full((LARGE,), index + n) for n in range(large_leaves)]
        strided = np.full((LARGE, 2), index, "f4")[:, 0]
        return index, {"large": large, "small": torch.ones(3) * index}, strided, [index / 2]

    same_as_torch(
        lambda make: list(make(Calls(sample), 3, num_workers=1)), worker_mode=mode
    ).close()


def filled(index):
    return torch.full((LARGE,), index), index


@pytest.mark.parametrize("mode", ["process", "thread"])
def test_batches_stay_valid_through_any_view_and_after_close(mode):
    holders = [lambda x: x, lambda x: x[0, 1:], lambda x: x.numpy(), lambda x: x.untyped_storage()]
    with fastloader.DataLoader(Calls(filled, 64), num_workers=2, worker_mode=mode) as loader:
        kept = [holders[index % 4](images) for index, (images, _) in enumerate(loader)]
        for images, _ in loader:
            images.zero_()
    gc.collect()
    for index, held in enumerate(kept):
        tensor = torch.empty(0, dtype=torch.int64).set_(held) if index % 4 == 3 else held
        assert (tensor == index).all()


def test_a_batch_is_an_ordinary_tensor():
    with fastloader.DataLoader(Calls(lambda i: torch.ones(LARGE)), 2, num_workers=1) as loader:
        batch = next(iter(loader))
    assert batch._base is None and batch.is_contiguous()
    for twin in (copy.deepcopy(batch), pickle.loads(pickle.dumps(batch)), batch.detach_()):
        assert torch.equal(twin, batch)
    batch.mul_(2).requires_grad_().sum().backward()
    assert batch.detach().share_memory_().sum() == 4 * LARGE


def test_a_batch_that_the_worker_keeps_is_not_overwritten():
    cache = {}

    def collate(samples):
        fresh = default_collate(samples)
        return cache.setdefault("first", fresh), fresh

    dataset = Calls(lambda index: torch.full((LARGE,), index), 30)
    with fastloader.DataLoader(dataset, num_workers=1, collate_fn=collate) as loader:
        for index, (first, fresh) in enumerate(loader):
            assert (first == 0).all() and (fresh == index).all()


def test_a_forked_child_keeps_seeing_a_batch_that_the_parent_dropped():
    with fastloader.DataLoader(Calls(filled, 40), num_workers=1) as loader:
        iterator = iter(loader)
        batch = next(iterator)[0].numpy()
        wait, release = os.pipe()
        if (child := os.fork()) == 0:
            os.read(wait, 1)
            os._exit(int(batch.any()))
        del batch
        assert [int(images[0, 0]) for images, _ in iterator] == list(range(1, 40))
        os.write(release, b".")
        assert os.waitpid(child, 0)[1] == 0
        os.close(wait)
        os.close(release)


def test_kept_labels_hold_no_slot_and_the_ring_stays_small():
    batch_bytes, in_flight = 4 * LARGE * 8, 2 * 2 + 1
    with fastloader.DataLoader(Calls(filled, 800), 4, num_workers=2) as loader:
        labels = [label for _, label in loader]
        assert torch.cat(labels).tolist() == list(range(800))
        assert batch_bytes <= loader.stats().ring_bytes <= 2 * in_flight * batch_bytes


needs_holes = pytest.mark.skipif(
    not fastloader._core.CAN_DISCARD, reason="POSIX cannot punch holes"
)


@pytest.mark.slow
@needs_holes
def test_batches_of_changing_size_do_not_bloat_the_ring():
    sizes = [int(10_000 * 1.02 ** (index % 250)) for index in range(600)]
    sizes[:300] = random.Random(0).sample(sizes[:300], 300)
    dataset = Calls(lambda index: torch.full((sizes[index],), index % 99, dtype=torch.int8), 600)
    with fastloader.DataLoader(dataset, num_workers=2) as loader:
        for index, batch in enumerate(loader):
            assert batch.shape == (1, sizes[index]) and (batch == index % 99).all()
            assert loader.stats().ring_bytes <= 2 * 6 * max(sizes)


@needs_holes
def test_the_ring_shrinks_after_a_burst_and_when_idle(monkeypatch):
    monkeypatch.setattr(fastloader.pool.base, "TRIM_AFTER_IDLE_S", 1.0)
    monkeypatch.setattr(fastloader.pool.worker, "_IDLE_CHECK_S", 0.5)  # As the real ones compare.
    with fastloader.DataLoader(Calls(filled, 400), num_workers=2) as loader:
        burst = list(loader)
        grown = loader.stats().ring_bytes
        del burst
        collections.deque(loader, maxlen=0)
        assert 0 < loader.stats().ring_bytes < grown / 20
        assert eventually(lambda: loader.stats().ring_bytes == 0)


@pytest.mark.slow
def test_deep_prefetch_with_long_tasks_and_results_does_not_deadlock():
    dataset = Calls(lambda index: f"{index:012}", 300_000)
    options = {"batch_size": 3000, "num_workers": 1, "prefetch_factor": 100}
    results = [list(make(dataset, **options)) for make in LOADERS]
    assert results[0] == results[1]


@pytest.mark.parametrize("num_workers", [0, 2])
def test_numpy_collate_is_default_collate_with_arrays(num_workers):
    dataset = Calls(lambda i: {"x": np.full(LARGE, i, "f4"), "y": (i, "s"), "t": torch.ones(2)}, 4)
    options = {"num_workers": num_workers, "collate_fn": fastloader.numpy_collate}
    with fastloader.DataLoader(dataset, 2, **options) as loader:
        batch = list(loader)[1]
    images = np.stack([np.full(LARGE, 2, "f4"), np.full(LARGE, 3, "f4")])
    expected = {"x": images, "y": [np.array([2, 3]), ("s", "s")], "t": np.ones((2, 2), "f4")}
    assert describe(batch) == describe(expected)


@pytest.mark.parametrize("dtype", [torch.uint8, torch.float32, torch.int32, torch.float64])
@pytest.mark.parametrize("size", [(2, 3), (1, 5), (61, 47)])
def test_images_whose_channels_lie_together_are_stacked(dtype, size):
    def image(index):
        pixels = (torch.arange(math.prod(size) * 3) * (index + 1) % 251).to(dtype).view(*size, 3)
        interleaved = pixels.permute(2, 0, 1)
        return interleaved.contiguous() if index % 3 == 2 else interleaved

    same_as_torch(lambda make: list(make(Calls(image, 8), 4, num_workers=1))).close()
