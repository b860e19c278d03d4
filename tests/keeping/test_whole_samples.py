"""`cache=` on datasets of no particular library, against torch."""

import cProfile
import ctypes
import functools
import gc
import hashlib
import importlib
import mmap
import multiprocessing
import os
import queue
import random
import sqlite3
import sys
import tempfile
import time
import types
import uuid

import h5py
import numpy as np
import pytest
import torch
from keeping_kit import (
    LENGTH,
    MOST_CHECKS,
    Logged,
    cached_as_torch,
    hits,
    misses,
    noise,
    slow_cases,
)
from loader_kit import METHODS, SPAWN, describe, same_as_torch
from PIL import Image
from torch.utils.data import Subset, get_worker_info

import fastloader

LANES = {
    **{method: {"multiprocessing_context": method} for method in METHODS},
    "inline": {"num_workers": 0},
    "persistent": {"persistent_workers": True},
    "promised": {"reuse_workers": "always"},
    "new workers": {"reuse_workers": False},
    "no shortcuts": {"shortcuts": False},
    "unbatched": {"batch_size": None},
}
SCALE, VARIABLE = 1, "KEPT_BIAS"


def is_kept(loads):
    return loads[0] >= LENGTH and max(loads[1:]) <= MOST_CHECKS


@pytest.mark.parametrize("lane", LANES)
def test_each_sample_is_loaded_once(tmp_path, lane):
    stats, loads = cached_as_torch(lambda: Logged(tmp_path), shuffle=True, **LANES[lane])
    assert stats[-1].shortcuts["cache"] == "used" and stats[-1].held_bytes["cache"] > LENGTH * 256
    if lane == "promised":  # It has begun the next pass.
        assert sum(loads) <= LENGTH + 3 * MOST_CHECKS
    else:
        assert is_kept(loads) and hits(stats) == [0, LENGTH, LENGTH] and misses(stats)[0] == LENGTH
    if lane in METHODS:
        assert [start.way for start in stats[-1].pass_starts[1:]] == ["kept"] * 2


def test_threads_keep_them_too(tmp_path):
    loader = fastloader.DataLoader(
        dataset := Logged(tmp_path), 4, num_workers=2, worker_mode="thread", cache="8MiB"
    )
    first, loads = describe(list(loader)), dataset.take_loads()
    assert describe(list(loader)) == first and is_kept([loads, dataset.take_loads()])


def test_it_is_off_by_default(tmp_path):
    loader = fastloader.DataLoader(dataset := Logged(tmp_path), 4)
    assert len([*loader, *loader]) == 12 and dataset.take_loads() == 2 * LENGTH
    assert "cache" not in loader.stats().shortcuts


# What must not be kept


def counts(self, index):
    self.count += 1
    return self.count


def counts_far_inside(self, index):
    self.visits[index][0] += 1
    return self.visits[index][0]


def counts_in_a_large_array(self, index):
    self.array[index] += 1
    return self.array[index]


def flips_at_one_sample(self, index):
    if index == 9:
        self.count = 1 - self.count
    return self.count


def counts_in_a_global(self, index):
    global SCALE
    SCALE += 1
    return SCALE


def draws_on_an_image(self, index):
    self.canvas.putpixel((0, 0), self.canvas.getpixel((0, 0)) + 1)
    return self.canvas.getpixel((0, 0))


def draws_and_puts_back(self, index):
    with torch.random.fork_rng():
        return torch.rand(1)


RANDOM = {
    "torch": lambda self, index: torch.rand(2),
    "numpy": lambda self, index: np.random.rand(2),
    "a second Gaussian": lambda self, index: np.random.normal(),
    "random": lambda self, index: random.random(),
    "now and then": lambda self, index: random.random() if index % 7 == 6 else 0.5,
    "its own generator": lambda self, index: self.rng.random(),
    "its own of torch's": lambda self, index: torch.rand(1, generator=self.generator),
    "the worker's seed": lambda self, index: torch.initial_seed() % 1000,
    "a generator seeded by it": lambda self, index: random.Random(torch.initial_seed()).random(),
    "put back": draws_and_puts_back,
    "a counter": counts,
    "a counter in a long list": counts_far_inside,
    "a counter in a large array": counts_in_a_large_array,
    "a global counter": counts_in_a_global,
    "a change by one sample": flips_at_one_sample,
    "an image": draws_on_an_image,
    "an iterator": lambda self, index: next(self.numbers),
}


def stateful(folder, name):
    global SCALE
    SCALE = 1
    members = {"count": 0, "rng": np.random.default_rng(1), "array": np.zeros(1 << 18)}
    members |= {"generator": torch.Generator(), "visits": [[0] for _ in range(5000)]}
    members |= {"canvas": Image.new("L", (2, 2))}
    members |= {"numbers": iter(range(1000))} if name == "an iterator" else {}
    return Logged(folder, RANDOM[name], **members)


@pytest.mark.posix
@pytest.mark.parametrize("lane", ["fork", *slow_cases("inline", "persistent")])
@pytest.mark.parametrize("name", RANDOM)
def test_what_draws_or_changes_something_gives_torchs_batches(tmp_path, name, lane):
    # Indices come again within a batch and a pass, and at other workers.
    sampler = torch.utils.data.RandomSampler(range(LENGTH), replacement=True, num_samples=40)
    stats, _ = cached_as_torch(lambda: stateful(tmp_path, name), sampler=sampler, **LANES[lane])
    assert "samples are not kept whole, since the dataset" in stats[-1].shortcuts["cache"]


def from_the_seed():
    return get_worker_info().seed


UNREPEATABLE = {
    "default_rng": lambda self, index: np.random.default_rng().random(),
    "Random": lambda self, index: random.Random().random(),
    "uuid4": lambda self, index: uuid.uuid4().int % 2**60,
    "time": lambda self, index: time.perf_counter_ns(),
    "a rare branch": lambda self, index: get_worker_info().seed if index == 23 else 0,
}
# Only the worker that loads the last sample can tell, and the other's samples are rightly kept.
RARELY = {
    "a rare helper": lambda self, index: from_the_seed() if index == 23 else 0,
    "rare entropy": lambda self, index: np.random.default_rng().random() if index == 23 else 0.0,
    "a rare Random": lambda self, index: random.Random(None if index == 23 else index).random(),
}


@pytest.mark.posix
@pytest.mark.parametrize("name", UNREPEATABLE | RARELY)
def test_chance_from_outside_the_generators_is_seen(tmp_path, name):
    dataset = Logged(tmp_path, (UNREPEATABLE | RARELY)[name])
    loader = fastloader.DataLoader(dataset, 4, num_workers=2, cache=fastloader.Cache("8MiB"))
    first, second = (torch.cat(list(loader)) for _ in range(2))
    assert first[-1] != second[-1] and (name in RARELY or dataset.take_loads() == 2 * LENGTH)
    assert "the dataset calls" in loader.stats().shortcuts["cache"]


def test_a_profiler_neither_hides_that_nor_misses_a_call(tmp_path):
    dataset = Logged(tmp_path, UNREPEATABLE["default_rng"])
    loader = fastloader.DataLoader(dataset, 4, cache=fastloader.Cache("8MiB"))
    with cProfile.Profile() as profile:
        first, second = (torch.cat(list(loader)) for _ in range(2))
    counts = {it.code: it.callcount for it in profile.getstats()}
    assert not (first == second).any() and counts[dataset.make.__code__] == 2 * LENGTH


@pytest.mark.posix
@pytest.mark.parametrize("drawing", [range(LENGTH), [17]])
@pytest.mark.parametrize("first", ["None", "default_rng(0)"])
def test_so_is_a_generator_in_an_installed_library(tmp_path, monkeypatch, drawing, first):
    (tmp_path / "jitter-1.0.dist-info").mkdir()
    (tmp_path / "jitter.py").write_text(
        f"from numpy.random import default_rng\n_rng = {first}\ndef draw():\n"
        "    global _rng\n    _rng = _rng or default_rng(0)\n    return _rng.random()\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    jitter = importlib.import_module("jitter")
    monkeypatch.setitem(sys.modules, "jitter", sys.modules.pop("jitter"))
    make = lambda self, index: jitter.draw() if index in drawing else 0.0  # noqa: E731
    stats, _ = cached_as_torch(lambda: Logged(tmp_path, make), sampler=[*range(LENGTH), 17, 17])
    assert "draws random numbers" in stats[-1].shortcuts["cache"]


@pytest.mark.posix
def test_what_a_library_sets_up_on_first_use_is_no_change(tmp_path, monkeypatch):
    (tmp_path / "tables-1.0.dist-info").mkdir()
    (tmp_path / "looking_up.py").write_text(
        "_is_ready = False\ndef value(n):\n"
        "    global _is_ready\n    _is_ready = True\n    return n\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    import looking_up

    monkeypatch.setitem(sys.modules, "looking_up", looking_up)
    build = functools.partial(Logged, tmp_path, lambda self, index: looking_up.value(index))
    assert is_kept(cached_as_torch(build, multiprocessing_context=METHODS[0])[1])


def test_our_own_random_windows_are_seen():
    class Windows:
        inner = fastloader.ArrayDataset(np.arange(2400).reshape(24, 100), random_window=(5,))

        def __len__(self):
            return LENGTH

        def __getitem__(self, index):
            return self.inner[index]

    loader = fastloader.DataLoader(Windows(), LENGTH, cache=fastloader.Cache("8MiB"))
    assert describe(list(loader)) != describe(list(loader))


# Changes between passes


def scaled(self, index):
    bias = self.table[index] + self.nested.values["bias"] + self.tensor[index] + self.large[index]
    bias += len(os.environ.get(VARIABLE, ""))
    return noise(index) * self.factor * SCALE * len(os.environ.get("KEPT_SCALE", "1")) + bias


def doubled(self, index):
    return 2 * noise(index)


def set_scale(value):
    global SCALE
    SCALE = value


CHANGES = {
    "an attribute": lambda it: setattr(it, "factor", 3),
    "an array in place": lambda it: it.table.__iadd__(1),
    "a large array in place": lambda it: it.large.__setitem__(20, 5),
    "a tensor in place": lambda it: it.tensor.add_(1),
    "deep inside": lambda it: it.nested.values.update(bias=2),
    "its function": lambda it: setattr(it, "make", doubled),
    "a global": lambda it: set_scale(5),
    "a variable of the environment": lambda it: os.environ.update(KEPT_SCALE="123"),
    "one that a global names": lambda it: os.environ.update(KEPT_BIAS="123"),
}


def reset():
    set_scale(1)
    for name in ("KEPT_SCALE", VARIABLE):
        os.environ.pop(name, None)


def scalable(folder):
    reset()
    members = {"factor": 1, "table": np.ones(LENGTH, "f4"), "tensor": torch.ones(LENGTH)}
    nested = types.SimpleNamespace(values={"bias": 0})
    return Logged(folder, scaled, nested=nested, large=np.zeros(1 << 19, "f4"), **members)


@pytest.fixture
def tidy():
    yield
    reset()


@pytest.mark.parametrize("lane", ["inline", *slow_cases(*METHODS)])
@pytest.mark.parametrize("name", CHANGES)
def test_a_change_drops_the_samples(tmp_path, tidy, name, lane):
    if lane == SPAWN and name not in ("an attribute", "a tensor in place"):
        pytest.skip("the others cost seconds, and take the same way")
    change = lambda dataset, epoch: epoch == 2 and CHANGES[name](dataset)  # noqa: E731
    _, loads = cached_as_torch(lambda: scalable(tmp_path), 4, change, **LANES[lane])
    assert is_kept(loads[:2]) and is_kept(loads[2:])


@pytest.mark.posix
def test_so_does_a_method_that_is_replaced(tmp_path):
    def build():
        class Own(Logged):
            def __getitem__(self, index):
                return super().__getitem__(index)[0] + self.offset()

            def offset(self):
                return 1

        return Own(tmp_path)

    def change(dataset, epoch):
        type(dataset).offset = lambda self: 2

    _, loads = cached_as_torch(build, 3, change)
    assert loads[1] == LENGTH and loads[2] <= MOST_CHECKS  # The second lambda is like the first.


def set_first(holder):
    holder[0] = 1


def database():
    connection = sqlite3.connect(":memory:")
    connection.executescript("create table t(v); insert into t values(0)")
    return connection


def first_of(holder):
    return holder[0]


# How each is made, read and edited.
COMPILED = {
    "memoryview": (lambda: memoryview(bytearray(4))[::2], first_of, set_first),
    "read-only memoryview": (
        lambda: memoryview(bytearray(4)).toreadonly(),
        first_of,
        lambda it: set_first(it.obj),
    ),
    "record": (lambda: np.zeros(2, "i4,i4")[0], first_of, set_first),
    "values of a dict": (
        lambda: {0: 0}.values(),
        sum,
        lambda it: set_first(gc.get_referents(it)[0]),
    ),
    "image": (
        lambda: Image.new("L", (2, 2)),
        lambda it: it.getpixel((0, 0)),
        lambda it: it.putpixel((0, 0), 1),
    ),
    "ctypes array": (lambda: (ctypes.c_int * 2)(), first_of, set_first),
    "ctypes number": (ctypes.c_int, lambda it: it.value, lambda it: setattr(it, "value", 1)),
    "database": (
        database,
        lambda it: it.execute("select v from t").fetchone()[0],
        lambda it: it.execute("update t set v = 1"),
    ),
}
UNSEEN = {
    "storage": (lambda: torch.zeros(1).untyped_storage(), first_of, set_first),
    "pointer": (lambda: ctypes.pointer(ctypes.c_int()), first_of, set_first),
    "queue": (queue.SimpleQueue, lambda it: it.qsize(), lambda it: it.put(1)),
    "hash": (hashlib.md5, lambda it: it.hexdigest(), lambda it: it.update(b"1")),
    "semaphore": (
        lambda: multiprocessing.Semaphore(0),
        lambda it: "value=0" in repr(it),
        lambda it: it.release(),
    ),
}


def edited_before_the_third(folder, make, read, edit):
    build = lambda: Logged(folder, lambda self, index: read(self.held), held=make())  # noqa: E731
    between = lambda dataset, epoch: epoch == 2 and edit(dataset.held)  # noqa: E731
    return cached_as_torch(build, 4, between, num_workers=0)


@pytest.mark.parametrize("name", COMPILED)
def test_so_does_an_edit_inside_a_compiled_object(tmp_path, name):
    _, loads = edited_before_the_third(tmp_path, *COMPILED[name])
    assert is_kept(loads[:2]) and is_kept(loads[2:])


@pytest.mark.parametrize("name", UNSEEN)
def test_one_that_hides_its_edits_is_given_up(tmp_path, name):
    stats, _ = edited_before_the_third(tmp_path, *UNSEEN[name])
    assert "cannot be compared: dataset.held" in stats[-1].shortcuts["cache"]


@pytest.mark.needs("xxhash")
def test_a_compiled_object_of_an_unknown_library_is_taken_not_to_change(tmp_path):
    import xxhash

    make = lambda self, index: self.hash.intdigest() + index  # noqa: E731
    build = functools.partial(Logged, tmp_path, make, hash=xxhash.xxh32())
    assert is_kept(cached_as_torch(build, num_workers=0)[1])


def test_an_index_that_may_never_come_again_is_not_kept(tmp_path):
    build = functools.partial(Logged, tmp_path, lambda self, index: sum(index))
    sampler = torch.utils.data.SubsetRandomSampler([(0, 1), (2, 3)])
    stats, _ = cached_as_torch(build, num_workers=0, sampler=sampler)
    assert "is given a tuple as an index" in stats[-1].shortcuts["cache"]


def test_a_value_that_cannot_be_spelled_is_no_error(tmp_path):
    stats, _ = cached_as_torch(lambda: Logged(tmp_path, huge=10**5000), num_workers=0)
    has_limit = hasattr(sys, "get_int_max_str_digits")
    assert ("cannot be examined" if has_limit else "used") in stats[-1].shortcuts["cache"]


def test_views_of_one_buffer_are_told_apart(tmp_path):
    def program(make):
        view = memoryview(bytes(range(2 * LENGTH)))
        halves = (Logged(tmp_path, label_of, labels=it) for it in (view[:LENGTH], view[LENGTH:]))
        loaders = [make(half, 4) for half in halves]
        return [[*loader] for loader in loaders]

    same_as_torch(program, cache=fastloader.Cache("8MiB"))


# They get the name from the dataset, so that their code does not have it.
BY_A_STRING = {
    "globals": lambda self, index: globals()[self.name],
    "eval": lambda self, index: eval(self.name),
    "import_module": lambda self, index: getattr(importlib.import_module(self.home), self.name),
    "sys.modules": lambda self, index: getattr(sys.modules[self.home], self.name),
}


@pytest.mark.parametrize("way", BY_A_STRING)
def test_so_is_code_that_finds_a_global_by_a_string(tmp_path, tidy, way):
    def build():
        reset()
        return Logged(tmp_path, BY_A_STRING[way], home=__name__, name="SCALE")

    stats, _ = cached_as_torch(build, 2, lambda *_: set_scale(5), num_workers=0)
    assert "cannot be seen" in stats[-1].shortcuts["cache"]


def test_eval_of_a_literal_does_no_harm(tmp_path):
    build = functools.partial(Logged, tmp_path, lambda self, index: eval(f"[{index}, 1]"))
    assert is_kept(cached_as_torch(build, num_workers=0)[1])


@pytest.mark.parametrize("name", CHANGES)
def test_without_workers_a_change_shows_in_the_next_batch(tmp_path, tidy, name):
    def program(make):
        loader = make(dataset := scalable(tmp_path), 4)
        batches = list(loader)
        for number, batch in enumerate(loader):
            batches.append(batch)
            if number == 1:
                time.sleep(0.3 * ("large" in name))  # A large array is compared only now and then.
                CHANGES[name](dataset)
        return [*batches, *loader]

    loader = same_as_torch(program, cache=fastloader.Cache("8MiB"))
    assert "has changed during the pass" in loader.stats().shortcuts["cache"]


def test_autocast_gives_other_samples(tmp_path):
    def program(make):
        loader = make(Logged(tmp_path, lambda self, index: noise(index) @ noise(0)), 4)
        batches = list(loader)
        with torch.autocast("cpu"):
            return [*batches, *loader]

    same_as_torch(program, cache=fastloader.Cache("8MiB"))


def test_functions_that_numpy_has_wrapped_are_told_apart(tmp_path):
    def shifted(by):
        function = np.frompyfunc(lambda value: value + by, 1, 1)
        return Logged(tmp_path, lambda self, index: self.function(index), function=function)

    program = lambda make: [[*make(shifted(by), 4)] for by in range(2)]  # noqa: E731
    same_as_torch(program, cache=fastloader.Cache("8MiB"))


def by_the_epoch(self, index):
    return index + 100 * int(self.epoch.value if hasattr(self.epoch, "value") else self.epoch[0])


SHARED = {
    "Value": lambda: multiprocessing.Value("i", 0),
    "RawValue": lambda: multiprocessing.RawValue("i", 0),
    "Array": lambda: multiprocessing.Array("i", 1),
    "a view of one": lambda: np.frombuffer(multiprocessing.RawArray("i", 1), "i4"),
    "tensor": lambda: torch.zeros(1).share_memory_(),
}


def set_epoch(dataset, epoch):
    value = [0, 0, 1, 1][epoch]
    if hasattr(dataset.epoch, "value"):
        dataset.epoch.value = value
    else:
        dataset.epoch[0] = value


@pytest.mark.posix
@pytest.mark.parametrize("lane", [*slow_cases("fork"), "persistent"])
@pytest.mark.parametrize("name", SHARED)
def test_shared_memory_counts_by_what_it_holds(tmp_path, name, lane):
    build = lambda: Logged(tmp_path, by_the_epoch, epoch=SHARED[name]())  # noqa: E731
    _, loads = cached_as_torch(build, 4, set_epoch, **LANES[lane])
    assert is_kept(loads[:2])


def label_of(self, index):
    return int(self.labels[index])


def in_a_tensor(size_bytes):
    return (labels := torch.zeros(size_bytes, dtype=torch.uint8).share_memory_()), labels


def in_an_array(size_bytes):
    return (labels := np.frombuffer(multiprocessing.RawArray("B", size_bytes), "u1")), labels


def in_a_map(size_bytes):
    return (labels := mmap.mmap(-1, size_bytes)), labels


def in_a_nameless_file(size_bytes):
    with tempfile.TemporaryFile() as file:
        return (labels := np.memmap(file, "u1", "w+", shape=size_bytes)), labels


def behind_a_read_only_view(size_bytes):
    view = np.frombuffer(labels := mmap.mmap(-1, size_bytes), "u1")
    view.flags.writeable = False
    return view, labels


def behind_a_read_only_map(size_bytes):
    with tempfile.TemporaryFile() as file:
        file.truncate(size_bytes)
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), mmap.mmap(file.fileno(), 0)


@pytest.mark.posix
@pytest.mark.parametrize(
    ("share", "mebibytes"),
    [
        *(
            (it, 4)
            for it in (
                in_a_tensor,
                in_a_nameless_file,
                behind_a_read_only_view,
                behind_a_read_only_map,
            )
        ),
        *(
            pytest.param(it, 257, marks=pytest.mark.slow)
            for it in (in_a_tensor, in_an_array, in_a_map)
        ),
    ],
)
def test_labels_in_large_shared_memory_are_compared_for_each_pass(tmp_path, share, mebibytes):
    writable = []

    def build():
        labels, *writable[:] = share(mebibytes << 20)
        return Logged(tmp_path, label_of, labels=labels)

    def relabel(dataset, epoch):
        writable[0][5] = epoch // 2

    _, loads = cached_as_torch(build, 3, relabel, persistent_workers=True)
    assert is_kept(loads[:2])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says what is mapped")
def test_a_large_mapped_file_is_not_read_to_compare_it(tmp_path):
    mapped = np.memmap(tmp_path / "labels", "u1", "w+", shape=64 << 30)
    build = lambda: Logged(tmp_path, label_of, labels=torch.from_numpy(mapped))  # noqa: E731
    assert is_kept(cached_as_torch(build, 2)[1])


class MultiScale(Logged):
    def collate(self, samples):
        if random.random() < 0.3:
            self.size = random.randrange(2, 9)
        return samples


@pytest.mark.posix
@pytest.mark.parametrize("lane", ["fork", "persistent"])
def test_a_collate_fn_that_changes_the_dataset_is_seen(tmp_path, lane):
    def program(make):
        dataset = MultiScale(tmp_path, lambda self, index: [index] * self.size, size=1)
        options = {"num_workers": 2, **LANES[lane]}
        batches = [*make(dataset, 4, collate_fn=list, **options)]  # It fills the cache.
        loader = make(dataset, 4, collate_fn=dataset.collate, **options)
        return [*batches, *loader, *loader]

    loader = same_as_torch(program, cache=fastloader.Cache("8MiB"))
    assert "changed during the pass, at dataset.size" in loader.stats().shortcuts["cache"]


@pytest.mark.posix
def test_a_managers_value_is_never_taken_for_fixed(tmp_path):
    with multiprocessing.Manager() as manager:
        build = lambda: Logged(tmp_path, by_the_epoch, epoch=manager.Value("i", 0))  # noqa: E731
        stats, _ = cached_as_torch(build, 4, set_epoch)
    assert "dataset.epoch is a channel to another process" in stats[-1].shortcuts["cache"]


def test_persistent_workers_keep_their_own_dataset(tmp_path):
    change = lambda dataset, epoch: setattr(dataset, "make", doubled)  # noqa: E731
    with pytest.warns(UserWarning, match="persistent_workers"):
        _, loads = cached_as_torch(lambda: Logged(tmp_path), 2, change, persistent_workers=True)
    assert is_kept(loads)


def test_a_dataset_that_always_changes_is_given_up(tmp_path):
    change = lambda dataset, epoch: setattr(dataset, "epoch", epoch)  # noqa: E731
    stats, _ = cached_as_torch(lambda: Logged(tmp_path), 4, change, num_workers=0)
    assert "changes from each pass to the next" in stats[-1].shortcuts["cache"]
    assert misses(stats) == [LENGTH, LENGTH, 0, 0]


# worker_init_fn, and files that are opened on first use


def shift_by_worker(worker):
    get_worker_info().dataset.factor = worker + 2


def seed_numpy(worker):
    np.random.seed(torch.initial_seed() % 2**32)


@pytest.mark.parametrize("method", METHODS)
def test_a_worker_init_fn_that_changes_the_dataset_is_seen(tmp_path, tidy, method):
    options = {"worker_init_fn": shift_by_worker, "multiprocessing_context": method}
    stats, _ = cached_as_torch(lambda: scalable(tmp_path), shuffle=True, **options)
    assert "changed by worker_init_fn, at dataset.factor" in stats[-1].shortcuts["cache"]


def test_one_that_only_seeds_does_no_harm(tmp_path):
    assert is_kept(cached_as_torch(lambda: Logged(tmp_path), worker_init_fn=seed_numpy)[1])


def from_hdf5(self, index):
    if self.file is None:
        self.file = h5py.File(self.path)
    return self.file["x"][index]


@pytest.mark.parametrize("is_lazy", [True, False])
def test_an_open_file_is_no_change(tmp_path, is_lazy):
    with h5py.File(path := tmp_path / "x.h5", "w") as file:
        file["x"] = np.arange(LENGTH * 4).reshape(LENGTH, 4)
    build = functools.partial(
        Logged, tmp_path, from_hdf5, path=path, file=None if is_lazy else h5py.File(path)
    )
    assert is_kept(cached_as_torch(build, shuffle=True, multiprocessing_context=METHODS[0])[1])


def open_hdf5(path, worker):
    get_worker_info().dataset.file = h5py.File(path)


def test_the_file_that_a_worker_init_fn_opens_counts(tmp_path):
    cache = fastloader.Cache("8MiB")
    for number in range(2):
        with h5py.File(path := tmp_path / f"{number}.h5", "w") as file:
            file["x"] = np.arange(LENGTH) + number
        build = functools.partial(Logged, tmp_path, from_hdf5, file=None)
        init = functools.partial(open_hdf5, path)
        assert is_kept(cached_as_torch(build, 2, cache=cache, worker_init_fn=init)[1])


# Indices, copies and errors


class Task:
    pass


def test_an_object_that_is_known_by_which_one_it_is_is_not_copied(tmp_path):
    tasks = [Task(), Task()]
    build = functools.partial(Logged, tmp_path, lambda self, index: tasks[index % 2])
    collate = lambda samples: [*map(tasks.index, samples)]  # noqa: E731
    stats, _ = cached_as_torch(build, collate_fn=collate, num_workers=0)
    assert "a Task that the dataset holds" in stats[-1].shortcuts["cache"]


def thumbnails(images):
    for image in images:
        image.seek(getattr(image, "n_frames", 1) - 1)
        image.thumbnail((6, 6))  # Of a JPEG that is only opened, it decodes a smaller form.
    return [np.array(image) for image in images]


@pytest.mark.parametrize("name", ["a.jpg", "a.gif", "a.tif"])
def test_an_image_that_is_only_opened_stays_so(tmp_path, name):
    first, second = (Image.fromarray(noise(n, (64, 64)).mul(255).byte().numpy()) for n in range(2))
    frames = {} if name == "a.jpg" else {"save_all": True, "append_images": [second]}
    first.save(path := tmp_path / name, **frames)
    build = functools.partial(Logged, tmp_path, lambda self, index: Image.open(path))
    stats, _ = cached_as_torch(build, 2, collate_fn=thumbnails)
    assert "an image that stands for its file" in stats[-1].shortcuts["cache"]


def test_subsets_of_a_dataset_share_its_samples(tmp_path):
    dataset, cache = Logged(tmp_path), fastloader.Cache("8MiB")
    for indices in (range(16), torch.arange(8, 24).tolist(), [3, 20]):
        subset = Subset(Subset(dataset, range(LENGTH)), indices)
        batches = fastloader.DataLoader(subset, 4, cache=cache)
        assert torch.cat([labels for _, labels in batches]).tolist() == list(indices)
    assert dataset.take_loads() <= LENGTH + 3


class Padding(Logged):
    """Each sample depends on the others of its batch."""

    def __getitems__(self, indices):
        return [self[index][1] + 100 * max(indices) for index in indices]


@pytest.mark.parametrize("shuffle", [False, True])
def test_samples_that_are_made_together_are_kept_together(tmp_path, shuffle):
    stats, _ = cached_as_torch(lambda: Padding(tmp_path), shuffle=shuffle, num_workers=0)
    assert hits(stats)[-1] == (0 if shuffle else LENGTH // 4)
    assert ("together" in stats[-1].shortcuts["cache"]) == shuffle


def the_index(self, index):
    return type(index).__name__


def test_the_type_of_an_index_counts(tmp_path):
    sampler = [1, np.int64(1), torch.tensor(1), "1", True, (1,), [1], 1.0]
    build = functools.partial(Logged, tmp_path, the_index)
    stats, _ = cached_as_torch(build, sampler=sampler, num_workers=0)
    assert hits(stats) == [0, 8, 8]


def edits(samples):
    for sample in samples:
        sample["x"] += 1
        sample["list"].append(0)
    return samples


def editable(self, index):
    whole = noise(index, (2000,))
    return {"x": whole[:-1], "y": whole[1:], "list": [index]}


@pytest.mark.parametrize("workers", [0, 2])
def test_hits_are_copies(tmp_path, workers):
    build = functools.partial(Logged, tmp_path, editable)
    assert is_kept(cached_as_torch(build, collate_fn=edits, num_workers=workers)[1])


def fails_at_five(self, index):
    if index == 5:
        raise KeyError(index)
    return index


@pytest.mark.parametrize("workers", [0, 2])
def test_an_error_comes_in_every_epoch(tmp_path, workers):
    def program(make):
        loader, seen = make(Logged(tmp_path, fails_at_five), 4, num_workers=workers), []
        for _ in range(3):
            batches = iter(loader)
            for _ in loader.batch_sampler:
                try:
                    seen.append(next(batches))
                except KeyError:
                    seen.append("error")
            assert not [*batches]  # Left to the collector, torch takes 5 seconds a worker.
        return seen

    assert same_as_torch(program, cache=fastloader.Cache("8MiB")).stats().cache_hits >= 40


def test_a_sample_that_cannot_be_copied_is_loaded_each_time(tmp_path):
    build = functools.partial(Logged, tmp_path, lambda self, index: lambda: index)
    stats, _ = cached_as_torch(build, num_workers=0, collate_fn=lambda them: [it() for it in them])
    assert "cannot be pickled" in stats[-1].shortcuts["cache"]


def from_text(self, index):
    with open(f"{self.log}{index}") as file:
        return {"label": index, "values": torch.tensor([float(file.read())])}


@pytest.mark.parametrize("workers", [0, 2])
def test_a_file_that_changes_raises_and_names_the_sample(tmp_path, workers):
    dataset = Logged(tmp_path, from_text)
    loader = fastloader.DataLoader(dataset, 4, num_workers=workers, cache=fastloader.Cache("8MiB"))
    for value in "1", "2":
        for index in range(LENGTH):
            (tmp_path / f"loads{index}").write_text(value)
        if value == "1":
            list(loader)
    with pytest.raises(RuntimeError, match=r"the sample at index [04], .* at \['values'\]"):
        list(loader)
    assert all((batch["values"] == 2).all() for batch in loader)  # The old ones are gone.


def test_a_small_share_of_all_hits_is_checked(tmp_path):
    dataset = Logged(tmp_path, the_index, 2000)
    loader = fastloader.DataLoader(dataset, 100, cache=fastloader.Cache("8MiB"))
    assert list(loader) and dataset.take_loads() == 2000
    assert list(loader) and 10 <= dataset.take_loads() <= 11


def large(self, index):
    return noise(index, (25_000,))


@pytest.mark.parametrize("shuffle", [False, True])
def test_with_room_for_half_half_are_hits(tmp_path, shuffle):
    cache = fastloader.Cache(LENGTH // 2 * 101_000)
    stats, _ = cached_as_torch(lambda: Logged(tmp_path, large), 4, cache=cache, shuffle=shuffle)
    assert hits(stats) == [0, *[LENGTH // 2] * 3]


def test_what_was_dropped_makes_room(tmp_path):
    change = lambda dataset, epoch: epoch == 1 and setattr(dataset, "version", 2)  # noqa: E731
    cache = fastloader.Cache(LENGTH * 101_000)
    stats, _ = cached_as_torch(lambda: Logged(tmp_path, large), 3, change, cache)
    assert hits(stats) == [0, 0, LENGTH]
