"""Errors begin as torch's do and say more, and two silent mistakes get a warning."""

import functools
import multiprocessing
import pickle
import random
import re
import threading
import time
import traceback
import warnings

import numpy as np
import pytest
import torch
from loader_kit import LOADERS, Calls, StockLoader, run_script
from torch.utils.data import IterableDataset, get_worker_info

import fastloader


def failure(make, *args, **options):
    with pytest.raises(Exception) as caught:
        list(make(*args, **options))
    traceback.clear_frames(caught.tb)  # Left to the collector, torch's iterator takes 5 s to go.
    return caught.value


def without_pids(error):
    return re.sub(r"pid \d+", "pid", str(error))


DEATHS = """
    import ctypes, multiprocessing, os, time, torch, fastloader

    multiprocessing.set_start_method("fork")
    for die in (lambda: ctypes.string_at(0), lambda: os.kill(os.getpid(), 9), lambda: os._exit(3)):
        for kind in (torch.utils.data.DataLoader, fastloader.DataLoader):
            try:
                list(kind([0], num_workers=1, collate_fn=lambda _: (time.sleep(0.1), die())))
            except RuntimeError as error:
                print(str(error.__cause__ or error).splitlines()[0].partition(") ")[2])
"""


@pytest.mark.slow
def test_a_workers_death_is_worded_as_in_torch(tmp_path):
    lines = run_script(tmp_path, DEATHS).splitlines()
    openings = [line.partition(". ")[0] for line in lines]
    assert openings[::2] == openings[1::2] and len(lines) == 6
    assert openings[1] == "is killed by signal: Segmentation fault"


@pytest.mark.parametrize(
    "options",
    [{"timeout": 1}, {"num_workers": 1, "prefetch_factor": 0}, {"num_workers": 1, "timeout": 0.05}],
    ids=str,
)
def test_other_errors_begin_as_torchs(options):
    theirs, ours = (failure(make, Calls(lambda _: time.sleep(0.3)), **options) for make in LOADERS)
    assert type(ours) is type(theirs) and str(ours).startswith(str(theirs))


def test_the_warning_of_a_wrong_length_begins_as_torchs():
    class Longer(IterableDataset):
        def __len__(self):
            return 1

        def __iter__(self):
            return iter(range(2))

    texts, dataset = [], Longer()
    for make in LOADERS:
        with pytest.warns(UserWarning, match="Length of") as caught:
            len(loader := make(dataset))
            list(loader)
        texts.append(str(caught[0].message))
    assert texts[1].startswith(texts[0])


def test_a_daemonic_process_is_told_of_threads():
    def load(results):
        errors = [failure(make, range(2), num_workers=1) for make in LOADERS]
        threaded = fastloader.DataLoader(range(2), num_workers=1, worker_mode="thread")
        results.put((errors, len(list(threaded))))

    results = multiprocessing.SimpleQueue()
    (process := multiprocessing.Process(target=load, args=(results,), daemon=True)).start()
    (theirs, ours), batches = results.get()
    process.join()
    assert type(ours) is type(theirs) and str(ours).startswith(str(theirs))
    assert 'worker_mode="thread"' in str(ours) and batches == 2


# The index of the sample


ALWAYS_THE_SAME = KeyError("no such sample")


def fails_at_5(index):
    if int(index) == 5:
        raise ALWAYS_THE_SAME
    return index


class Batched(Calls):
    def __getitems__(self, indices):
        return [*map(self.function, indices)]


class FailingStream(IterableDataset):
    def __iter__(self):
        return map(fails_at_5, range(8))


@pytest.mark.parametrize("workers", [0, 1, "thread"])
@pytest.mark.parametrize(
    ("dataset", "options", "words"),
    [
        (Calls(fails_at_5), {"batch_size": 4}, "loading the sample at index 5."),
        (Calls(fails_at_5), {"batch_size": None}, "loading the sample at index 5."),
        (
            Calls(fails_at_5),
            {"batch_sampler": [torch.tensor([7, 5])]},
            "loading the sample at index 5.",
        ),
        (Batched(fails_at_5), {"batch_size": 2}, "loading the samples at indices [4, 5]."),
        (Calls(torch.ones), {"batch_size": 2}, "collating the samples at indices [0, 1]."),
        (FailingStream(), {"batch_size": 2}, "loading the sample at index 5 of the stream."),
    ],
)
def test_an_exception_has_a_note_of_its_sample(dataset, options, words, workers):
    if workers == "thread" and isinstance(dataset, IterableDataset):
        pytest.skip("streams have no thread lane")
    ours = {"worker_mode": "thread"} if workers == "thread" else {}
    options = {**options, "num_workers": int(bool(workers))}
    theirs = failure(StockLoader, dataset, **options)
    last_line = str(theirs).splitlines()[-1]
    error = failure(fastloader.DataLoader, dataset, **options, **ours)
    notes = vars(error).pop("__notes__")
    assert notes == [f"The DataLoader was {words}"]
    assert type(error) is type(theirs) and str(error).splitlines()[-1] == last_line


def test_the_native_lane_names_the_samples_too():
    dataset = fastloader.ArrayDataset(np.arange(4))
    error = failure(fastloader.DataLoader, dataset, batch_sampler=[[1, 9]], num_workers=1)
    assert type(error) is IndexError and "[1, 9]" in error.__notes__[0]


# What cannot be pickled


class Slotted:
    __slots__ = ("handle",)


def holding(**members):
    dataset = Calls(int)
    vars(dataset).update(members)
    return dataset


def in_a_slot(value):
    holder = Slotted()
    holder.handle = value
    return holder


def closing_over(guard):
    return lambda samples: guard and samples


@pytest.mark.parametrize(
    ("arguments", "path"),
    [
        (lambda it: {"dataset": holding(env=it)}, "dataset.env"),
        (lambda it: {"dataset": holding(parts=[1, {"db": it}])}, "dataset.parts[1]['db']"),
        (lambda it: {"dataset": holding(inner=in_a_slot(it))}, "dataset.inner.handle"),
        (lambda it: {"collate_fn": closing_over(it)}, "collate_fn's variable guard"),
        (lambda it: {"worker_init_fn": functools.partial(print, it)}, "worker_init_fn.args[0]"),
    ],
)
def test_what_cannot_be_sent_to_a_worker_is_named_with_the_remedy(arguments, path):
    options = {"dataset": range(2), "num_workers": 1, "multiprocessing_context": "forkserver"}
    error = failure(fastloader.DataLoader, **{**options, **arguments(threading.Lock())})
    assert type(error) is TypeError and str(error).startswith("cannot pickle '_thread.lock' object")
    assert f"The cause is {path}," in str(error) and "LazyHandle" in str(error)


def test_an_lmdb_environment_is_named(tmp_path):
    with pytest.importorskip("lmdb").open(str(tmp_path)) as env:
        options = {"num_workers": 1, "multiprocessing_context": "forkserver"}
        assert "dataset.env," in str(failure(fastloader.DataLoader, holding(env=env), **options))


def test_what_cannot_leave_a_worker_is_named():
    def collate(samples):
        return {"x": torch.ones(2), "extras": [samples, (each for each in samples)]}

    error = failure(fastloader.DataLoader, range(2), num_workers=1, collate_fn=collate)
    assert type(error) is pickle.PicklingError and "batch['extras'][1]" in str(error)


IN_A_NOTEBOOK = """
    import linecache, multiprocessing, fastloader

    CELL = '''class Data:
        def __len__(self):
            return 1
        def __getitem__(self, index):
            return 1 / index  # The line.
    '''
    if __name__ == "__main__":
        name, names = "/tmp/ipykernel_1/123.py", {"__name__": "__main__"}
        linecache.cache[name] = len(CELL), None, CELL.splitlines(True), name  # As IPython does.
        exec(compile(CELL, name, "exec"), names)
        try:
            multiprocessing.set_start_method("spawn")
            list(fastloader.DataLoader(names["Data"](), num_workers=1))
        except ZeroDivisionError as error:
            print(error)
"""


@pytest.mark.slow
def test_a_notebooks_line_shows_in_a_spawned_workers_traceback(tmp_path):
    printed = run_script(tmp_path, IN_A_NOTEBOOK)
    assert '123.py", line 5' in printed and "return 1 / index  # The line." in printed


# Workers that repeat each other


class Stream(IterableDataset):
    def __init__(self, samples):
        self.samples, self.rng = samples, np.random.default_rng(0)

    def __iter__(self):
        return iter(self.samples(self, get_worker_info()))


class Augmented(Calls):
    def __init__(self, draw, generator):
        super().__init__(int, 16)
        self.draw, self.steps = draw, [{"rng": generator}]

    def __getitem__(self, index):
        return float(self.draw(self.steps[0]["rng"], index))


def seed_own_generator(_):
    get_worker_info().dataset.steps[0]["rng"].seed(get_worker_info().seed)


def warnings_of(dataset, peeks=False, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with fastloader.DataLoader(
            dataset, **{"batch_size": 2, "num_workers": 2, **options}
        ) as loader:
            if peeks:
                next(iter(loader))
            for _ in range(3):
                for _ in loader:
                    pass
    return [str(each.message) for each in caught if "Each worker" in str(each.message)]


def whole(stream, info):
    return range(20)


def whole_and_large(stream, info):
    return (torch.full((20_000,), index) for index in range(5))


@pytest.mark.slow
@pytest.mark.parametrize("samples", [whole, whole_and_large])
@pytest.mark.parametrize(
    "options",
    [{}, {"peeks": True}, {"persistent_workers": True}, {"multiprocessing_context": "forkserver"}],
    ids=str,
)
def test_a_stream_that_does_not_shard_gets_one_warning(samples, options):
    (text,) = warnings_of(Stream(samples), **options)
    assert "the same stream" in text and "Stream.__iter__" in text and "auto" not in text


def test_a_short_stream_gets_it_within_its_only_pass():
    def ends_slowly(stream, info):
        yield from range(2)
        time.sleep(0.1)

    with pytest.warns(UserWarning, match="the same stream"):
        list(fastloader.DataLoader(Stream(ends_slowly), num_workers=2))


def test_looking_for_generators_runs_none_of_the_datasets_code():
    class Proxy:
        __dict__ = property(lambda self: 1 / 0)

    assert warnings_of(Augmented(lambda _, index: index, Proxy())) == []


def test_under_auto_it_says_that_the_count_depends_on_the_machine(monkeypatch):
    monkeypatch.setattr(fastloader.system.resources, "cpus_per_rank", lambda: 2)
    assert 'num_workers="auto"' in warnings_of(Stream(whole), num_workers="auto")[0]


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (np.random.default_rng(), lambda rng, _: rng.random()),
        (np.random.RandomState(1), lambda rng, _: rng.rand()),
        (random.Random(1), lambda rng, _: rng.random()),
        (torch.Generator(), lambda rng, _: torch.rand((), generator=rng)),
    ],
)
def test_a_generator_that_every_worker_replays_gets_one_warning(generator, draw):
    (text,) = warnings_of(Augmented(draw, generator))
    assert "dataset.steps[0]['rng']" in text and "worker_init_fn" in text


def shuffled_share(stream, info):
    return (int(stream.rng.permutation(20)[at]) for at in range(info.id, 20, info.num_workers))


CORRECT = {
    "a sharded stream": (Stream(lambda _, info: range(info.id, 20, info.num_workers)), {}),
    "shards with one seed": (Stream(shuffled_share), {}),
    "shards that begin alike": (Stream(lambda _, info: [0, 1, 2, 3, 4, 5, info.id, 9]), {}),
    "large shards": (Stream(lambda _, i: [torch.full((9999,), n + i.id) for n in range(9)]), {}),
    "a constant stream": (Stream(lambda *_: [torch.zeros(3)] * 20), {}),
    "a random stream": (Stream(lambda *_: torch.rand(20)), {}),
    "one worker": (Stream(whole), {"num_workers": 1}),
    "an unused generator": (Augmented(lambda _, index: index, random.Random(1)), {}),
    "the global generator": (
        Augmented(lambda g, _: torch.rand((), generator=g), torch.default_generator),
        {},
    ),
    "seeded for each sample": (
        Augmented(lambda g, i: g.seed(i) or g.random(), random.Random()),
        {},
    ),
    "seeded alike on purpose": (
        Augmented(lambda g, _: g.seed(0) or g.random(), random.Random()),
        {},
    ),
    "seeded for each worker": (
        Augmented(lambda rng, _: rng.random(), random.Random(1)),
        {"worker_init_fn": seed_own_generator},
    ),
    "threads": (
        Augmented(lambda rng, _: rng.random(), random.Random(1)),
        {"worker_mode": "thread"},
    ),
}


@pytest.mark.parametrize("name", CORRECT)
def test_a_correct_program_gets_no_such_warning(name):
    dataset, options = CORRECT[name]
    assert warnings_of(dataset, **options) == []
