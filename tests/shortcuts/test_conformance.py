"""A shortcut shows in nothing but time. Each row of shortcut_cases.py goes through all of this."""

import json
import mmap
import os
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import torch
from loader_kit import LOADERS, Calls, describe, run_script, same_as_torch, seed_all
from shortcut_cases import CASES, LENGTH, Call

import fastloader
from fastloader.shortcuts import decision
from fastloader.shortcuts.images import pipeline

pytestmark = pytest.mark.imports("datasets", "torchvision", "zarr")

HERE = Path(__file__).parent
BATCH = 4
every_case = pytest.mark.parametrize("kind", CASES)
every_call = pytest.mark.parametrize("kind", [kind for kind in CASES if issubclass(kind, Call)])


@pytest.fixture
def new(kind, tmp_path_factory):
    return lambda: kind(tmp_path_factory.mktemp(kind.__name__))


@pytest.fixture(autouse=True)
def all_switched_on():
    yield
    was_off = dict(decision.switched_off)
    decision.switched_off.clear()
    assert not was_off


def load(make, case, dataset=None, **options):
    return make(dataset or case.dataset, BATCH, num_workers=case.workers, **options)


def around(case, function):
    """A dataset of the user's, whose sample is `function(index)`."""
    dataset = Calls(function, LENGTH)
    dataset.inner = case.dataset.dataset
    return dataset


def assert_used(kind, loader):
    with loader:
        stats = loader.stats()
    assert stats.lane == kind.lane
    assert kind.shortcut is None or stats.shortcuts[kind.shortcut].startswith("used")


def batches_and_errors(batches, count):
    for _ in range(count):
        try:
            yield next(batches)
        except Exception as error:
            yield type(error).__name__
    assert next(batches, None) is None


@every_case
def test_another_threads_random_numbers_are_left_alone(kind, new, monkeypatch):
    monkeypatch.setattr(decision, "_verdicts", {})  # So that it checks itself in this pass.
    monkeypatch.setattr(pipeline, "_fused", {})
    case = new()
    if kind.is_random and not kind.workers:  # Its own draws would be in among the thread's.
        del case.recipe.transforms[:2]
        case.dataset.indices = [0] * LENGTH
    case.damage()
    loader = load(fastloader.DataLoader, case, generator=torch.Generator())
    one_pass = threading.Thread(target=lambda: list(batches_and_errors(iter(loader), len(loader))))
    seed_all(0)
    drawn = []
    one_pass.start()
    while one_pass.is_alive():
        drawn.append((torch.rand(()).item(), random.random()))
        one_pass.join(0.0002)
    seed_all(0)
    assert drawn == [(torch.rand(()).item(), random.random()) for _ in drawn]
    assert_used(kind, loader)


@every_call
def test_a_dataset_calls_it_from_several_threads(kind, new):
    case, together = new(), threading.Barrier(3)

    def read(index):
        together.wait(30)
        return case.read(index)

    def views(index):
        with ThreadPoolExecutor(3) as pool:
            return list(pool.map(read, [index] * 3))

    if not kind.is_random:
        return assert_used(
            kind, same_as_torch(lambda make: list(load(make, case, around(case, views))))
        )
    seed_all(0)
    loader = load(fastloader.DataLoader, case, around(case, views))
    seen = [view.numpy().tobytes() for batch in loader for views in batch for view in views]
    assert len(set(seen)) >= len(seen) - 1 > LENGTH  # Two crops may be alike by chance.
    assert_used(kind, loader)


@every_case
def test_errors_are_torchs_and_so_are_the_batches_after_them(kind, new):
    def program(make):
        (case := new()).damage()
        loader = load(make, case)
        batches = iter(loader)
        results = [next(batches)]
        case.change()  # Whoever finds the error must not see this either.
        if not kind.workers:
            case.damage()
        results += batches_and_errors(batches, len(loader) - 1)
        assert any(type(result) is str for result in results)
        return results

    assert_used(kind, same_as_torch(program))


@every_call
def test_a_dataset_catches_an_error_and_goes_on(kind, new):
    (case := new()).damage()

    def skipping(index):
        try:
            return case.read(index), False
        except Exception:
            return case.read(0), True

    def program(make):
        batches = list(load(make, case, around(case, skipping)))
        assert sum(skipped.sum() for _, skipped in batches) == 1
        return batches

    assert_used(kind, same_as_torch(program))


@every_case
def test_edits_to_what_it_returned_reach_nothing_else(kind, new):
    def program(make):
        case, results = new(), []
        edited = around(case, lambda index: case.edit(index) or case.read(index))
        loader = load(make, case, edited if issubclass(kind, Call) else None)
        for batch in (batch for _ in range(2) for batch in loader):
            results.append(describe(batch))
            for leaf in batch.values() if type(batch) is dict else batch:
                leaf.zero_() if torch.is_tensor(leaf) else leaf.clear()
        return results

    assert_used(kind, same_as_torch(program))


@pytest.mark.filterwarnings("ignore:.*persistent_workers=True")
@pytest.mark.parametrize("is_persistent", [False, True])
@every_case
def test_changes_show_when_they_do_under_torch(kind, new, is_persistent):
    def program(make):
        case, results = new(), []
        loader = load(make, case, persistent_workers=is_persistent and kind.workers > 0)
        for _ in range(2):
            batches = iter(loader)
            case.change()
            results.append(next(batches))
            case.change()
            results += batches
        return results

    assert_used(kind, same_as_torch(program))


@every_case
def test_a_patched_library_runs_as_it_is_patched(kind, new):
    """Patches come in mid-pass, last into the next, and are taken back."""
    case = new()
    case.workers = min(1, case.workers)
    del case.indices[4 * BATCH :]

    def program(make):
        loader, results = load(make, case), []
        for owner, name, patch in case.patches():
            with pytest.MonkeyPatch.context() as patcher:
                results.append(next(batches := iter(loader)))
                patcher.setattr(owner, name, patch(getattr(owner, name)))
                results += [*batches, next(iter(loader))]
        return [*results, *loader]

    assert_used(kind, same_as_torch(program))


@pytest.mark.parametrize("kind", [kind for kind in CASES if kind.lane == "process"])
def test_so_does_one_that_a_worker_patches(kind, new):
    case = new()
    del case.indices[2 * BATCH :]

    def patch_one(worker):
        owner, name, patch = chosen[worker]
        setattr(owner, name, patch(getattr(owner, name)))

    patches = case.patches()
    for first in range(0, len(patches), 2):
        chosen = (patches * 2)[first : first + 2]
        same_as_torch(lambda make: list(load(make, case, worker_init_fn=patch_one))).close()


@every_case
def test_it_runs_less_of_its_librarys_code_than_torch(kind, new):
    case, calls = new(), np.frombuffer(mmap.mmap(-1, 8), np.int64)
    folder = os.path.dirname(kind.library.__file__)

    def count(frame, event, _):
        if event == "call" and frame.f_code.co_filename.startswith(folder):
            calls[0] += 1

    def calls_for(make, times):
        case.dataset.indices, calls[0] = case.indices * times, 0
        sys.setprofile(count)  # Forks take it along.
        try:
            list(loader := make(case.dataset, 16, num_workers=min(1, kind.workers)))
        finally:
            sys.setprofile(None)
        if make is fastloader.DataLoader:
            assert_used(kind, loader)
        return int(calls[0])

    calls_for(fastloader.DataLoader, 1)  # Some checks are made once in a process.
    torchs, ours = (calls_for(make, 2) - calls_for(make, 1) for make in LOADERS)
    assert ours < torchs


@pytest.fixture(scope="module")
def file_calls(tmp_path_factory):
    """By case, for torch and for us: the calls of `stat`, and the bytes read, in a second pass."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("the calls are counted by a preloaded library")
    folder = tmp_path_factory.mktemp("counted").resolve()
    source, library = HERE / "count_file_calls.c", folder / "count.so"
    subprocess.run(["cc", "-w", "-shared", "-fPIC", source, "-o", library, "-ldl"], check=True)
    script = f"""
        import ctypes, json, multiprocessing, pathlib, sys
        sys.path += {[str(HERE), str(HERE.parent / "kit")]!r}
        from loader_kit import LOADERS
        from shortcut_cases import CASES

        multiprocessing.set_start_method("fork")
        counts, found = ctypes.POINTER(ctypes.c_long).in_dll(ctypes.CDLL(None), "counts"), {{}}
        for kind in CASES:
            (folder := pathlib.Path("data", kind.__name__).resolve()).mkdir(parents=True)
            case = kind(folder)
            for make in LOADERS:
                list(loader := make(case.dataset, 4, num_workers=kind.workers))
                counts[0] = counts[1] = 0
                list(loader)
                found.setdefault(kind.__name__, []).append(counts[:2])
        print(json.dumps(found))
    """
    counting = {"LD_PRELOAD": str(library), "COUNTED_FOLDER": str(folder / "data")}
    return json.loads(run_script(folder, script, env=os.environ | counting))


@pytest.mark.slow
@every_case
def test_slow_storage_costs_it_little_more_than_torch(kind, file_calls):
    (torchs_stats, torchs_bytes), (our_stats, our_bytes) = file_calls[kind.__name__]
    assert file_calls["Folder"][0][0] >= LENGTH, "nothing is counted"
    assert our_stats <= torchs_stats + 32
    assert our_bytes <= 1.1 * torchs_bytes + 4096
