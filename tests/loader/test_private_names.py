"""What other projects do to the insides of torch's iterator."""

import itertools
import os
import threading
import time

import numpy as np
import psutil
import pytest
import torch
from loader_kit import (
    Calls,
    StockLoader,
    eventually,
    is_running,
    own_pid,
    run_script,
    same_as_torch,
)
from torch.utils.data import IterableDataset, dataloader

import fastloader

LANES = {
    "inline": {},
    "process": {"num_workers": 2},
    "persistent": {"num_workers": 2, "persistent_workers": True},
    "thread": {"num_workers": 2},
    "native": {"num_workers": 2},
}
WITH_WORKERS = [lane for lane in LANES if lane != "inline"]


def loader_in(lane, make=fastloader.DataLoader):
    dataset = Calls(int if lane == "thread" else lambda index: index + torch.rand(()), 40)
    if lane == "native":
        dataset = fastloader.ArrayDataset(np.arange(40))
    loader = make(dataset, 2, shuffle=True, **LANES[lane])
    if lane == "thread" and make is not StockLoader:
        loader.worker_mode = "thread"
    return loader


@pytest.mark.parametrize("lane", LANES)
def test_the_count_the_indices_and_a_reset_mean_what_they_do_in_torch(lane):
    def program(make):
        batches = iter(loader := loader_in(lane, make))
        seen = [hasattr(batches, "_workers"), hasattr(batches, "_shutdown_workers")]
        seen += [batches._num_yielded, next(batches), next(batches), batches._num_yielded]
        seen += [next(batches._sampler_iter), *itertools.islice(batches, 6)]
        batches._reset(loader)
        seen += [batches._num_yielded, next(batches)]
        batches._num_yielded += 10
        batches._sampler_iter = itertools.islice(batches._sampler_iter, 3, None)
        return seen, list(batches), batches._num_yielded

    with same_as_torch(program) as loader:
        assert loader.stats().lane == lane.replace("persistent", "process")


def test_a_reset_without_workers_leaves_a_stream_where_it_is():
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(range(6))

    def program(make):
        first = next(batches := iter(loader := make(Stream(), 2)))
        batches._reset(loader)
        return first, list(batches), batches._num_yielded

    same_as_torch(program)


def test_what_cannot_be_as_in_torch_is_said():
    batches = iter(loader := fastloader.DataLoader(range(2), num_workers=1))
    next(batches), next(batches)
    with pytest.raises(RuntimeError, match="persistent_workers"):
        batches._sampler_iter = iter([[0]])
    with pytest.warns(UserWarning, match="other seeds"):
        batches._reset(loader)
    assert list(batches) == [0, 1]


def test_the_count_of_a_resumed_pass_starts_at_its_position():
    next(iter(loader := loader_in("inline")))
    loader.load_state_dict(loader.state_dict())
    assert iter(loader)._num_yielded == 1


def helpers():
    return {*psutil.Process().children(recursive=True)}, {*threading.enumerate()}


@pytest.mark.parametrize("way", ["shut down", "terminate", "after the pass"])
@pytest.mark.parametrize("lane", WITH_WORKERS)
def test_stopping_the_workers_leaves_none_and_the_loader_usable(lane, way):
    before = helpers()
    next(batches := iter(loader := loader_in(lane)))
    workers = batches._workers
    assert [worker.is_alive() for worker in workers] == [True, True]
    if way == "terminate":
        for worker in workers:
            worker.terminate()
    else:
        list(batches) if way == "after the pass" else None
        batches._shutdown_workers()
    for worker in workers:
        worker.join()
        assert not worker.is_alive() and not (
            way == "shut down" and worker.pid and is_running(worker.pid)
        )
    assert eventually(lambda: all(now <= then for now, then in zip(helpers(), before, strict=True)))
    batches._shutdown_workers()
    assert list(batches) == [] and len(list(loader)) == 20
    loader.close()


def test_the_workers_have_their_process_ids():
    with fastloader.DataLoader(Calls(own_pid), num_workers=2, persistent_workers=True) as loader:
        pids = [int(pid) for pid in loader][:2]
        assert [worker.pid for worker in loader._iterator._workers] == pids
    with loader_in("thread") as loader:
        assert os.getpid() not in [worker.pid for worker in iter(loader)._workers]


def test_an_old_iterator_does_not_stop_the_pass_that_has_its_workers_now():
    with loader_in("process") as loader:
        workers = (old := iter(loader))._workers
        list(old)
        next(new := iter(loader))
        workers[0].terminate()
        assert len(list(new)) == 19


def test_workers_live_until_their_pass_ends_or_its_iterator_goes():
    with fastloader.DataLoader(range(2), num_workers=1) as loader:
        (worker,) = (batches := iter(loader))._workers
        next(batches), next(batches)
        assert worker.is_alive() and list(batches) == [] and not worker.is_alive()
        (worker,) = iter(loader)._workers
        assert not worker.is_alive()


@pytest.mark.filterwarnings("ignore:.*reading and skipping")
@pytest.mark.parametrize("way", ["_get_iterator", "_reset"])
def test_a_resume_is_checked_however_a_subclass_starts_its_pass(way):
    class Unrepeatable(IterableDataset):
        def __iter__(self):
            return iter(os.urandom(40))

    class Own(fastloader.DataLoader):
        def __iter__(self):
            if self._iterator is None or way == "_get_iterator":
                self._iterator = self._get_iterator()
            else:
                self._iterator._reset(self)
            return self._iterator

    with Own(Unrepeatable(), 10, num_workers=1, persistent_workers=True) as loader:
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        with pytest.warns(UserWarning, match="does not repeat"):
            assert len(list(loader)) == 4


def test_another_thread_can_end_a_wait():
    batches = iter(fastloader.DataLoader(Calls(lambda _: time.sleep(60)), num_workers=1))
    (timer := threading.Timer(0.1, batches._shutdown_workers)).start()
    with pytest.raises((RuntimeError, StopIteration)):
        next(batches)
    timer.join()


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("name", ["__init__", "_next_index"])
def test_a_patch_to_torchs_iterator_leaves_the_pass_to_it(name, workers, monkeypatch):
    stock, calls = getattr(dataloader._BaseDataLoaderIter, name), []

    def patched(self, *args):
        calls.append(type(self).__module__)
        return stock(self, *args)

    loader = fastloader.DataLoader(range(3), num_workers=workers)
    monkeypatch.setattr(dataloader._BaseDataLoaderIter, name, patched)
    assert list(loader) == [0, 1, 2] and set(calls) == {dataloader.__name__}
    assert loader.stats().lane == "torch"
    assert loader.stats().lane_detail.endswith(f"replaced torch's _BaseDataLoaderIter.{name}")
    monkeypatch.undo()
    assert list(loader) == [0, 1, 2] and loader.stats().lane != "torch"


@pytest.mark.slow
def test_a_keyword_that_only_torch_knows_takes_effect(tmp_path):
    script = """
        import inspect, pickle, textwrap, pytest
        from torch.utils.data import dataloader

        def rewrite(owner, name, *changes):
            source = textwrap.dedent(inspect.getsource(getattr(owner, name)))
            for old, new in changes:
                assert old in source
                source = source.replace(old, new, 1)
            source = f"class {owner.__name__}:\\n" + textwrap.indent(source, " ")
            exec("from __future__ import annotations\\n" + source, vars(dataloader), names := {})
            setattr(owner, name, vars(names[owner.__name__])[name])

        rewrite(
            dataloader.DataLoader, "__init__",
            ("*,", "*, skip=0,"), ("self.timeout =", "self.skip = skip; self.timeout ="),
        )
        skipping = "itertools.islice(self._index_sampler, loader.skip, None)"
        rewrite(dataloader._BaseDataLoaderIter, "__init__", ("iter(self._index_sampler)", skipping))
        import fastloader

        fastloader.patch()
        for kind in (fastloader.DataLoader, dataloader.DataLoader):
            usual, given, assigned = kind(range(3), skip=0), kind(range(3), skip=1), kind(range(3))
            assigned.skip = 2
            for loader in (usual, pickle.loads(pickle.dumps(given)), assigned):
                print(len(list(loader)), loader.stats().lane, loader.stats().lane_detail)
            with pytest.raises(TypeError, match="skipp"):
                kind(range(3), skipp=1)
    """
    left = "torch fastloader does not know torch's argument 'skip'"
    expected = ["3 inline ", f"2 {left}", f"1 {left}"]
    assert run_script(tmp_path, script, fresh=True).splitlines() == expected * 2
