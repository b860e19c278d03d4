"""The mechanism of shortcuts, and that for TensorDataset. h5py's own is in tests/arrays."""

import random

import h5py
import numpy as np
import pytest
import torch
from loader_kit import Calls, StockLoader, describe, run_script, same_as_torch, seed_all
from torch.utils.data import ConcatDataset, Subset, TensorDataset, default_collate

import fastloader
from fastloader.shortcuts import array_reads, decision, tensor_dataset

DTYPES = [torch.float32, torch.bfloat16, torch.int64, torch.uint8, torch.bool, torch.complex64]
LANES = [{}, {"num_workers": 2}, {"num_workers": 2, "worker_mode": "thread"}]


@pytest.fixture(autouse=True)
def all_switched_on():
    yield
    decision.switched_off.clear()
    decision._verdicts.clear()


def random_tensor(rng, rows, dtype, shape):
    values = lambda *size: (torch.rand(*size) * 9).to(dtype)  # noqa: E731
    ways = [
        lambda: values(rows, *shape),
        lambda: values(2 * rows + 1, *shape)[1::2],
        lambda: values(1, *shape).expand(rows, *shape),
        lambda: values(*shape, rows).movedim(-1, 0) if len(shape) < 3 else values(rows, *shape),
    ]
    return rng.choice(ways)()


def random_dataset(rng, form, depth=0):
    kind = rng.choice(["tensors"] + ["subset", "concat"] * (depth < 3))
    if kind == "tensors":
        rows = rng.randint(1, 20)
        return TensorDataset(*(random_tensor(rng, rows, *field) for field in form))
    if kind == "concat":
        return ConcatDataset(
            [random_dataset(rng, form, depth + 1) for _ in range(rng.randint(1, 3))]
        )
    inner = random_dataset(rng, form, depth + 1)
    indices = [rng.randrange(-len(inner), len(inner)) for _ in range(rng.randint(1, 20))]
    kinds = [list, tuple, np.array, torch.tensor, lambda _: range(len(inner))]
    return Subset(inner, rng.choice(kinds)(indices))


def with_strides(batches):
    return [
        [(tensor, tensor.stride() if tensor.numel() else ()) for tensor in each] for each in batches
    ]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(90))
def test_random_nests_give_torchs_batches(seed):
    lane = LANES[seed % 6 % 4 % 3]

    def program(make):
        rng = random.Random(seed)
        shapes = [(), (1,), (3,), (0,), (2, 3), (3, 40, 40)]
        form = [(rng.choice(DTYPES), rng.choice(shapes)) for _ in range(rng.randint(1, 3))]
        loader = make(random_dataset(rng, form), rng.randint(1, 9), True, num_workers=workers)
        return [with_strides(loader) for _ in range(2)]

    workers = lane.get("num_workers", 0)
    with same_as_torch(program, **lane) as loader:
        assert loader.stats().shortcuts["TensorDataset"] == "used"


@pytest.mark.parametrize("lane", LANES)
def test_the_dataset_is_not_asked_for_each_sample(monkeypatch, lane):
    monkeypatch.setattr(tensor_dataset, "_CHECKED_SAMPLES", 1)
    dataset = TensorDataset(torch.arange(64))
    with fastloader.DataLoader(dataset, 16, **lane) as loader:
        assert torch.cat([batch for (batch,) in loader]).tolist() == list(range(64))
        assert loader.stats().slowest_samples == [] and loader.stats().seconds["collate"] == 0
    with fastloader.DataLoader(dataset, 16, shortcuts=False, **lane) as loader:
        list(loader)
        assert loader.stats().slowest_samples != []


class Doubling(TensorDataset):
    def __getitem__(self, index):
        return (self.tensors[0][index] * 2,)


def numbers(*shape):
    return torch.arange(float(np.prod(shape))).reshape(shape)


def hooked():
    dataset = TensorDataset(numbers(6))
    dataset.__getitems__ = lambda indices: [(torch.zeros(1),)] * len(indices)
    return dataset


LEFT_TO_TORCH = {
    "Doubling is not exactly": lambda: {"dataset": Doubling(numbers(6))},
    "Doubling is not exactly a": lambda: {"dataset": Subset(Doubling(numbers(6)), [1, 2])},
    "is not exactly": lambda: {"dataset": hooked()},
    "needs gradients": lambda: {"dataset": TensorDataset(numbers(6).requires_grad_())},
    "a subclass": lambda: {"dataset": TensorDataset(torch.nn.Parameter(numbers(6), False))},
    "memory format": lambda: {
        "dataset": TensorDataset(numbers(6, 3, 2, 2).to(memory_format=torch.channels_last))
    },
    "differ in shapes or dtypes": lambda: {
        "dataset": ConcatDataset([TensorDataset(numbers(1)), TensorDataset(numbers(1).double())])
    },
    "collate_fn is not": lambda: {"collate_fn": lambda samples: default_collate(samples[::-1])},
    "batch_size is None": lambda: {"batch_size": None},
    "not plain integers": lambda: {"sampler": [True, False]},
    "are not plain": lambda: {"sampler": list(torch.tensor([1, 1], dtype=torch.uint8))},
    "out of range": lambda: {"sampler": [0, 6]},
    "is out of range": lambda: {"dataset": Subset(TensorDataset(numbers(2)), [0, -3])},
}


def outcome(loader):
    try:
        return with_strides(loader)
    except Exception as error:
        return type(error).__name__, str(error)


@pytest.mark.filterwarnings("ignore:indexing with dtype torch.uint8")
@pytest.mark.parametrize("reason", LEFT_TO_TORCH)
def test_anything_unusual_is_left_to_torch_and_stats_say_why(reason):
    usual = {"dataset": TensorDataset(numbers(6, 2)), "batch_size": 2}
    loader = same_as_torch(lambda make: outcome(make(**{**usual, **LEFT_TO_TORCH[reason]()})))
    assert reason in loader.stats().shortcuts["TensorDataset"].removeprefix("not used: ")
    assert loader.stats().shortcuts["TensorDataset"].startswith("not used")


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize(
    ("patch", "reason"),
    [
        (
            lambda it: it.setattr(TensorDataset, "__getitem__", Doubling.__getitem__),
            "TensorDataset.__getitem__ has been replaced",
        ),
        (
            lambda it: it.setitem(
                torch.utils.data._utils.collate.default_collate_fn_map,
                torch.Tensor,
                lambda samples, **_: sum(samples),
            ),
            "default_collate_fn_map has been changed",
        ),
    ],
)
def test_a_patched_library_gets_none(monkeypatch, patch, reason, workers):
    patch(monkeypatch)
    dataset = TensorDataset(numbers(6, 2))
    with same_as_torch(lambda make: list(make(dataset, 2, num_workers=workers))) as loader:
        assert loader.stats().shortcuts["TensorDataset"] == f"not used: {reason}"


def test_a_change_in_the_middle_of_a_pass_is_seen_without_workers():
    def program(make):
        dataset, seen = TensorDataset(numbers(8)), []
        for batch in make(dataset, 2):
            seen.append(batch)
            dataset.tensors = (dataset.tensors[0].double() * 2,)
        return seen

    assert same_as_torch(program).stats().shortcuts["TensorDataset"] == "used"


@pytest.mark.parametrize("how", ["shortcuts=False", "FASTLOADER_SHORTCUTS=0"])
def test_all_can_be_turned_off(tmp_path, monkeypatch, how):
    if "FASTLOADER" in how:
        monkeypatch.setenv("FASTLOADER_SHORTCUTS", "0")
    dataset = Calls(lambda index: h5py.Dataset.__getitem__.__globals__["__name__"], 1)
    options = {"num_workers": 1, "shortcuts": how != "shortcuts=False"}
    with fastloader.DataLoader(dataset, None, **options) as loader:
        assert next(iter(loader)).startswith("h5py")
        assert set(loader.stats().shortcuts.values()) == {f"not used: {how}"}


def test_h5py_is_patched_in_a_worker_alone_and_for_a_pass():
    own = h5py.Dataset.__getitem__
    with fastloader.DataLoader(
        Calls(lambda i: h5py.Dataset.__getitem__ is own), num_workers=1
    ) as ours:
        for is_own in ours:
            assert not is_own and h5py.Dataset.__getitem__ is own


@pytest.mark.slow
def test_no_library_is_imported_for_a_shortcut(tmp_path):
    source = """
        import sys, torch, fastloader
        loader = fastloader.DataLoader(torch.utils.data.TensorDataset(torch.ones(4)), 2)
        list(loader)
        print("h5py" in sys.modules, loader.stats().shortcuts)
    """
    assert run_script(tmp_path, source) == "False {'TensorDataset': 'used'}\n"


class Rows:
    def __init__(self, path, mode="r"):
        self.values = h5py.File(path, mode)["x"]

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index]


@pytest.fixture
def hdf5_file(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file.create_dataset("x", data=np.arange(1000, 1200).reshape(100, 2), chunks=(1, 2))
    return tmp_path / "a.h5"


@pytest.mark.parametrize(
    ("mode", "workers", "expected"),
    [
        ("r", 2, "used"),
        ("r", 0, "not used: h5py is patched only in worker processes"),
        ("r+", 2, "not used: a file is open for writing, or is not on a disk"),
    ],
)
def test_stats_say_what_became_of_h5pys(hdf5_file, mode, workers, expected):
    dataset = Rows(hdf5_file, mode)
    with dataset.values.file, fastloader.DataLoader(dataset, 10, num_workers=workers) as loader:
        list(loader)
        assert loader.stats().shortcuts == {"h5py": expected}


def spoil_tensors(monkeypatch, is_spoilt):
    gather = tensor_dataset._gather

    def spoilt(dataset, indices, allocate):
        return [tensor + is_spoilt(tensor) for tensor in gather(dataset, indices, allocate)]

    monkeypatch.setattr(tensor_dataset, "_gather", spoilt)


def spoil_h5py(monkeypatch, is_spoilt):
    read = array_reads.Selector.read
    monkeypatch.setattr(
        array_reads.Selector, "read", lambda *a: (rows := read(*a)) + is_spoilt(rows)
    )


@pytest.mark.parametrize("where", ["on fixed cases", "on your"])
@pytest.mark.parametrize(
    ("name", "workers"), [("TensorDataset", 0), ("TensorDataset", 2), ("h5py", 2)]
)
def test_a_difference_switches_it_off_with_one_warning(
    hdf5_file, monkeypatch, recwarn, name, workers, where
):
    spoil = spoil_h5py if name == "h5py" else spoil_tensors
    decision._verdicts.clear()
    spoil(monkeypatch, lambda values: int((values.max() >= 1000) == (where == "on your")))
    dataset = Rows(hdf5_file) if name == "h5py" else TensorDataset(torch.arange(1000, 1100))
    seed_all(0)
    expected = describe(list(StockLoader(dataset, 10)))
    with fastloader.DataLoader(dataset, 10, num_workers=workers) as loader:
        assert describe(list(loader)) == describe(list(loader)) == expected
        assert loader.stats().shortcuts[name].startswith("not used: its result differed")
    (warning,) = [str(each.message) for each in recwarn if each.category is UserWarning]
    assert f"shortcut for {name} is switched off" in warning and where in warning
