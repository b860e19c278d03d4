"""The surface of torch's DataLoader: arguments, attributes, errors and order."""

import copy
import inspect
import pickle
import threading
import time
import warnings

import pytest
import torch
from loader_kit import LOADERS, Calls, StockLoader, own_pid, pids_of, run_script, same_as_torch
from torch.utils.data import IterableDataset, get_worker_info
from torch.utils.data.datapipes.iter import IterableWrapper

import fastloader


class Streams(IterableDataset):
    def __init__(self, *lengths):
        self.lengths = lengths

    def __len__(self):
        return 2

    def __iter__(self):
        worker = get_worker_info().id if get_worker_info() else 0
        return iter([worker] * self.lengths[worker])


def outcome(action):
    try:
        return action()
    except Exception as error:
        return type(error).__name__


def test_the_signature_starts_with_torchs():
    theirs, ours = (list(inspect.signature(loader).parameters.values()) for loader in LOADERS)
    essentials = [[(p.name, p.kind, p.default) for p in group] for group in (theirs, ours)]
    assert essentials[1][: len(theirs)] == essentials[0]
    assert isinstance(fastloader.DataLoader[int](range(3)), StockLoader)


@pytest.mark.parametrize(
    "options",
    [
        {"num_workers": -1},
        {"timeout": -1},
        {"timeout": 1},
        {"prefetch_factor": 2},
        {"num_workers": 1, "prefetch_factor": 0},
        {"persistent_workers": True},
        {"multiprocessing_context": "fork"},
        {"num_workers": 1, "multiprocessing_context": "nope"},
        {"num_workers": 1, "multiprocessing_context": 3},
        {"sampler": [0], "shuffle": True},
        {"batch_sampler": [[0]], "batch_size": 2},
        {"batch_size": None, "drop_last": True},
        {"batch_size": 0},
    ],
)
def test_bad_arguments_fail_when_and_as_in_torch(options):
    def attempt(make):
        loader = outcome(lambda: make(range(4), **options))
        return ("construct", loader) if isinstance(loader, str) else outcome(lambda: list(loader))

    assert attempt(fastloader.DataLoader) == attempt(StockLoader)


@pytest.mark.parametrize(
    "options",
    [{"num_workers": "many"}, {"worker_mode": "fibre"}, {"max_restarts": -1}, {"device": "gpu"}],
)
def test_bad_arguments_of_ours_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fastloader.DataLoader(range(4), **options)


def test_threads_refuse_a_stream():
    with pytest.raises(ValueError, match="map-style"):
        fastloader.DataLoader(Streams(1), num_workers=1, worker_mode="thread")


def test_attributes_are_read_again_at_each_pass():
    def program(make):
        loader = make(Calls(lambda i: torch.rand(())), 2, num_workers=1)
        epochs = [list(loader), outcome(lambda: setattr(loader, "batch_size", 3))]
        for name, value in [("num_workers", 3), ("collate_fn", sum), ("num_workers", 0)]:
            setattr(loader, name, value)
            epochs.append(list(loader))
        return epochs

    same_as_torch(program).close()


def test_a_used_loader_can_be_copied_and_pickled_but_not_its_iterator():
    with fastloader.DataLoader(Calls(own_pid), num_workers=1, max_restarts=2) as loader:
        pids = pids_of(loader)
        for twin in (copy.deepcopy(loader), pickle.loads(pickle.dumps(loader))):
            with twin:
                assert twin.max_restarts == 2 and pids_of(twin) != pids
        with pytest.raises(NotImplementedError):
            pickle.dumps(iter(loader))


@pytest.mark.parametrize("drop_last", [False, True])
def test_streams_of_unequal_length_interleave_as_in_torch(drop_last):
    options = {"batch_size": 2, "num_workers": 3, "drop_last": drop_last}
    same_as_torch(lambda make: list(make(Streams(1, 7, 5), **options))).close()


@pytest.mark.parametrize("num_workers", [0, 1])
def test_a_stream_longer_than_its_len_warns(num_workers):
    def program(make):
        loader = make(Streams(4), num_workers=num_workers)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            return len(loader), list(loader), sum("Length of" in str(w.message) for w in caught)

    same_as_torch(program).close()


@pytest.mark.parametrize("sampler", [["a", ("b", 1)], [torch.tensor([1, 2])], torch.arange(3), []])
@pytest.mark.parametrize("batch_size", [None, 1])
def test_indices_may_be_any_object(sampler, batch_size):
    options = {"sampler": sampler, "batch_size": batch_size, "num_workers": 1}
    same_as_torch(lambda make: list(make(Calls(repr), **options))).close()


def test_with_free_order_a_slow_worker_is_passed_over(tmp_path):
    def sample(index):
        while index == 0 and not (tmp_path / "go").exists():
            time.sleep(0.01)
        return index

    def program(make):
        iterator = iter(make(Calls(sample, 10), None, num_workers=2, in_order=False))
        early = [next(iterator) for _ in range(8)]
        (tmp_path / "go").touch()
        rest = list(iterator)
        (tmp_path / "go").unlink()
        return early, rest

    if torch.__version__ < "2.6":  # It lacks the argument, which works in ours all the same.
        early, rest = program(fastloader.DataLoader)
        assert len(rest) == 2 and 0 in rest and sorted(early + rest) == list(range(10))
    else:
        same_as_torch(program).close()


def test_a_persistent_loader_returns_its_one_iterator():
    with fastloader.DataLoader(Calls(own_pid), num_workers=2, persistent_workers=True) as loader:
        assert iter(loader) is iter(loader)
        assert len(iter(loader)) == 8
        before = pids_of(loader)
        loader._iterator = None  # How Lightning tears a loader down.
        assert len(pids_of(loader) - before) == 2


def test_pin_memory_without_an_accelerator_warns():
    if torch.cuda.is_available() or torch.__version__ < "2.7":
        pytest.skip("there is an accelerator, or this torch gives no warning")
    with pytest.warns(UserWarning, match="no accelerator"):
        assert len(list(fastloader.DataLoader(range(4), num_workers=1, pin_memory=True))) == 4


def test_a_datapipe_is_left_to_torch():
    pipe = IterableWrapper(range(12)).shuffle().sharding_filter()
    loader = same_as_torch(lambda make: list(make(pipe, 2, num_workers=2)))
    assert loader.stats().lane == "torch"


def test_threads_share_the_dataset_and_know_who_they_are():
    started = []

    def sample(index):
        info = get_worker_info()
        return index, info.id, info.dataset is dataset, threading.current_thread().name

    dataset = Calls(sample, 4)
    options = {"num_workers": 2, "worker_mode": "thread", "worker_init_fn": started.append}
    with fastloader.DataLoader(dataset, None, **options) as loader:
        state = torch.get_rng_state()
        assert list(loader) == [[i, i % 2, True, f"fastloader-worker-{i % 2}"] for i in range(4)]
        after = torch.get_rng_state()
    torch.set_rng_state(state)
    list(StockLoader(range(4)))
    assert torch.equal(after, torch.get_rng_state())
    assert sorted(started) == [0, 1] and get_worker_info() is None


NOTEBOOK = """
import collections, torch, fastloader
MODE = "imported"
def mode(index):
    return MODE
if __name__ == "__main__":
    MODE = "changed"
    Row = collections.namedtuple("Row", "value mode")
    class Missing(LookupError):
        pass
    class Rows(torch.utils.data.Dataset):
        scale = 1
        def __init__(self, transform):
            self.transform = transform
        def __len__(self):
            return 3
        def __getitem__(self, index):
            if index == 2:
                raise Missing
            return Row(self.transform(index) * self.scale, mode(index))
    offset = 10
    method = Rows.__getitem__
    loader = fastloader.DataLoader(
        Rows(lambda index: index + offset), 2, num_workers=2, multiprocessing_context="spawn")
    for Rows.scale in (1, 2):
        iterator = iter(loader)
        batch = next(iterator)
        print(type(batch) is Row, batch.value.tolist(), batch.mode[0])
        try:
            next(iterator)
        except Missing:
            print("raised")
    print(loader.stats().worker_starts, Rows.__getitem__ is method)
"""


@pytest.mark.slow
@pytest.mark.parametrize(("has_file", "mode"), [(True, "imported"), (False, "changed")])
def test_spawn_takes_lambdas_and_classes_that_workers_cannot_import(tmp_path, has_file, mode):
    # What a worker can import it does, as under torch, so there it sees the imported global.
    source = NOTEBOOK if has_file else f"del __file__\nexec({NOTEBOOK!r})"
    # The second pass gets spares, since the first has failed.
    expected = [f"True [10, 11] {mode}", "raised", f"True [20, 22] {mode}", "raised", "2 True"]
    assert run_script(tmp_path, source).splitlines() == expected


def test_a_dataset_that_cannot_be_pickled_fails_at_iter():
    dataset = Calls(own_pid)
    dataset.lock = threading.Lock()
    with fastloader.DataLoader(
        dataset, num_workers=1, multiprocessing_context="forkserver"
    ) as loader:
        with pytest.raises(TypeError, match="lock"):
            iter(loader)
        del dataset.lock
        assert len(list(loader)) == 8
