"""torchdata's StatefulDataLoader under `patch()`, against itself without."""

import contextlib
import copy
import os
import pickle
import random
import signal

import numpy as np
import pytest
import torch
from loader_kit import (
    SPAWN,
    Calls,
    describe,
    eventually,
    is_running,
    own_pid,
    pids_of,
    seed_all,
)
from torch.utils.data import IterableDataset, TensorDataset, get_worker_info

import fastloader
from fastloader.compat import torchdata_internals

stateful = pytest.importorskip("torchdata.stateful_dataloader")
pytestmark = pytest.mark.filterwarnings("ignore:.*(set_vital|worker processes in total)")

ROUNDS = int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))
LENGTH = 13


def noisy(index):
    return torch.full((5000,), index) + torch.rand(()), random.random(), np.random.rand()


class Noisy(Calls):
    def __init__(self):
        super().__init__(noisy, LENGTH)


class Counted:
    """Has a state that shows in its samples."""

    count = 0

    def state_dict(self):
        return {"count": self.count, "deep": {"mark": torch.tensor(self.count)}}

    def load_state_dict(self, state):
        self.count = state["count"]


class CountingMap(Counted, Noisy):
    def __getitem__(self, index):
        self.count += 1
        return self.count, noisy(index)


def share():
    """Workers have streams of different lengths."""
    worker = info.id if (info := get_worker_info()) else 0
    return range(100 * worker, 100 * worker + (9, 2, 6)[worker])


class Stream(IterableDataset):
    def __iter__(self):
        return map(noisy, share())


class CountingStream(Counted, IterableDataset):
    def __iter__(self):
        for index in share()[self.count :]:
            self.count += 1
            yield noisy(index)
        self.count = 0


class Cursor(Counted):
    def __iter__(self):
        return self

    def __next__(self):
        if self.count >= len(share()):
            raise StopIteration
        self.count += 1
        return noisy(share()[self.count - 1])


class WithCursor(IterableDataset):
    def __iter__(self):
        return Cursor()


class OwnCursor(Cursor, IterableDataset):
    def __iter__(self):
        self.count = 0
        return self


def tensors():
    return TensorDataset(torch.arange(LENGTH), torch.arange(LENGTH) / 2)


def array():
    return fastloader.ArrayDataset(np.arange(LENGTH * 2).reshape(-1, 2))


DATASETS = [Noisy, CountingMap, tensors, array, Stream, CountingStream, WithCursor, OwnCursor]


def reseed(worker):
    random.seed(torch.initial_seed() + 1)


def build(is_patched, *args, kind=stateful.StatefulDataLoader, **options):
    if is_patched:
        fastloader.patch()
    try:
        return kind(*args, **options)
    finally:
        fastloader.unpatch()


def options_for(dice, dataset, workers):
    options = {"batch_size": dice.choice([2, 3, None]), "num_workers": workers}
    options["drop_last"] = bool(options["batch_size"]) and dice.random() < 0.3
    options["snapshot_every_n_steps"] = dice.choice([1, 1, 1, 3, None])
    if workers:
        options["persistent_workers"] = dice.random() < 0.3
        options["prefetch_factor"] = dice.choice([1, 2])
        options["worker_init_fn"] = dice.choice([None, None, reseed])
    if isinstance(dataset, IterableDataset) and options.get("persistent_workers"):
        options["snapshot_every_n_steps"] = 1  # A resume would replay a pass, and cut it short.
    order = None if isinstance(dataset, IterableDataset) else dice.randrange(5)
    if order == 1:
        options["shuffle"] = True
    elif order == 2:
        options.update(shuffle=True, generator=torch.Generator().manual_seed(3))
    elif order == 3:
        options["sampler"] = stateful.sampler.StatefulDistributedSampler(dataset, 2, 1)
    elif order == 4:
        options["sampler"] = torch.utils.data.RandomSampler(dataset)
    return options


def comparable(state, is_stream):
    """How many tasks a stream's workers were sent in vain depends on timing, in torchdata too."""
    if is_stream and "_snapshot" in state:
        state = copy.deepcopy(state)
        for name in ("_sampler_iter_yielded", "_sampler_iter_state"):
            del state["_snapshot"]["_main_snapshot"][name]
    return describe(ordered(state))


def ordered(value):
    return {key: ordered(value[key]) for key in sorted(value)} if type(value) is dict else value


def remembers_reading_ahead(loader):
    """How far a stream's workers have read when a pass is cut short varies, in torchdata too."""
    return loader.persistent_workers and isinstance(loader.dataset, IterableDataset)


def life(make_dataset, workers, number, patches):
    """Reads, saves and resumes in a new loader for each of `patches`. Returns all that it saw."""
    dice, seen, saved = random.Random(number), [], None
    for is_patched in patches:
        seed_all(len(seen))
        dataset = make_dataset()
        loader = build(is_patched, dataset, **options_for(random.Random(number), dataset, workers))
        if saved:
            loader.load_state_dict(pickle.loads(saved))
        counts = [None, 99, 99, *([] if remembers_reading_ahead(loader) else [0, 1, 2, 4])]
        for count in dice.choices(counts, k=2):
            with contextlib.suppress(StopIteration):
                batches = None if count is None else iter(loader)
                for _ in range(count or 0):
                    seen.append(describe(next(batches)))
            try:
                saved = pickle.dumps(state := loader.state_dict())
            except StopIteration:  # torchdata cannot load some of the states that it gives.
                return seen
            seen.append(comparable(state, isinstance(dataset, IterableDataset)))
            seen.append(describe(torch.get_rng_state()))
        if is_patched:
            is_ours = workers or not isinstance(dataset, IterableDataset)
            assert (loader.stats().lane != "torch") == bool(is_ours)
    return seen


@pytest.mark.parametrize("workers", [0, 2, 3][: 1 + min(ROUNDS, 2)])
@pytest.mark.parametrize("make_dataset", DATASETS)
def test_batches_and_checkpoints_are_the_same_whoever_wrote_and_reads_them(make_dataset, workers):
    for turn in range(ROUNDS * (1 if workers else 4)):
        case = make_dataset, workers, f"{make_dataset.__name__} {workers} {turn}"
        assert life(*case, [True, False, True]) == life(*case, [False] * 3), case


def outcomes(loader):
    batches, found = iter(loader), []
    for _ in range(20):
        try:
            found.append(describe(next(batches)))
        except StopIteration:
            break
        except (KeyError, AssertionError) as error:
            found.append(type(error))
        found.append(comparable(loader.state_dict(), isinstance(loader.dataset, IterableDataset)))
    return found


def fails_at_five(index):
    return {}[index] if index == 5 else index


class FailingStream(IterableDataset):
    def __iter__(self):
        return map(fails_at_five, share())


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Calls(fails_at_five, LENGTH), FailingStream()])
def test_a_pass_goes_on_after_an_error(dataset, workers):
    found = []
    for is_patched in (False, True):
        seed_all(0)
        found.append(outcomes(build(is_patched, dataset, 2, num_workers=workers)))
    assert found[1] == found[0] and KeyError in found[0]


def test_a_worker_that_cannot_start_raises_at_iter_and_the_state_waits():
    loader = build(True, CountingMap(), 2, num_workers=1)
    next(iter(loader))
    loader.load_state_dict(loader.state_dict())
    loader.worker_init_fn = {}.__getitem__
    with pytest.raises(KeyError, match="worker process 0"):
        iter(loader)
    loader.worker_init_fn = None
    assert next(iter(loader))[0].tolist() == [3, 4]


def test_workers_are_kept_also_when_a_pass_is_cut_short_or_never_read_to_its_end():
    loader = build(True, Calls(own_pid), 2, num_workers=2)
    pids = pids_of(loader)
    next(iter(loader))
    batches = iter(loader)
    assert {int(pid) for _ in range(len(loader)) for pid in next(batches)} == pids
    assert pids_of(loader) == pids and loader.stats().batches == 13
    del loader, batches
    assert eventually(lambda: not any(map(is_running, pids)))


def test_native_threads_and_shortcuts_apply():
    with build(True, array(), 2, num_workers=2) as loader:
        assert len(list(loader)) == 7 and loader.stats().lane == "native"
    for workers in (0, 1):
        with build(True, tensors(), 2, num_workers=workers) as loader:
            assert len(list(loader)) == 7 and loader.stats().shortcuts["TensorDataset"] == "used"


def test_closing_loses_no_position():
    loader = build(True, range(8), 2, num_workers=1, persistent_workers=True)
    next(iter(loader))
    loader.close()
    loader.load_state_dict(loader.state_dict())
    loader.state_dict()
    loader.close()
    assert len(list(loader)) == 3
    loader.close()
    assert len(list(loader)) == 4


@pytest.mark.posix
def test_a_dead_worker_raises():
    loader = build(True, Calls(own_pid, 100), num_workers=1)
    batches = iter(loader)
    os.kill(batches._workers[0].pid, signal.SIGKILL)
    with pytest.raises(RuntimeError, match="killed"):
        list(batches)
    assert len(list(loader)) == 100


def test_any_order_gives_each_batch_once():
    loader = build(True, range(30), 2, num_workers=3, in_order=False)
    assert sorted(torch.cat(list(loader)).tolist()) == list(range(30))


class Ranked(stateful.StatefulDataLoader):
    """As in torchtitan: a subclass whose checkpoint wraps torchdata's."""

    def __init__(self, dataset, device, **options):
        self.device = device
        super().__init__(dataset, 2, **options)

    def state_dict(self):
        return {self.device: pickle.dumps(super().state_dict())}

    def load_state_dict(self, state):
        super().load_state_dict(pickle.loads(state[self.device]))


def test_a_subclass_is_reached_and_resumes_without_fork():
    options = {"kind": Ranked, "num_workers": 2}
    theirs = build(False, CountingStream(), "rank 0", **options)
    next(iter(theirs))
    ours = build(True, CountingStream(), "rank 0", multiprocessing_context=SPAWN, **options)
    for loader in (
        ours,
        pickle.loads(pickle.dumps(ours)),
        type(ours)(ours.dataset, "rank 0", num_workers=2),
    ):
        loader.load_state_dict(theirs.state_dict())
        assert [it[0][:, 0].int().tolist() for it in loader] == [
            [100, 101],
            [2, 3],
            [4, 5],
            [6, 7],
            [8],
        ]
        assert isinstance(loader, Ranked) and loader.stats().lane == "process"
        loader.close()


def test_a_patched_iterator_of_torchdatas_is_left_to_run(monkeypatch):
    kind = stateful.stateful_dataloader._StatefulSingleProcessDataLoaderIter
    monkeypatch.setattr(kind, "_next_data", lambda self: "patched")
    loader = build(True, range(3))
    assert next(iter(loader)) == "patched" and "has replaced" in loader.stats().lane_detail


def test_another_release_runs_its_own_workers(monkeypatch):
    monkeypatch.setattr("torchdata.__version__", "0.99.0")
    torchdata_internals._version_obstacle.cache_clear()
    loader = build(True, range(3), num_workers=1)
    try:
        with pytest.warns(UserWarning, match="torchdata is not as fastloader expects"):
            assert list(loader) == [0, 1, 2] and "0.99.0" in loader.stats().lane_detail
    finally:
        torchdata_internals._version_obstacle.cache_clear()


def test_a_batch_that_an_interrupt_has_lost_does_not_end_the_pass_in_silence():
    batches = iter(build(True, range(6), num_workers=1))
    batches.receive()  # Ctrl-C may come just after this.
    with pytest.raises(RuntimeError, match="interrupt"):
        list(batches)


def test_nothing_changes_without_the_patch():
    assert type(build(False, [1])) is stateful.StatefulDataLoader
