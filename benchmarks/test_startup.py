"""Starting and stopping: what an epoch costs before its first batch and after its last."""

import subprocess
import sys

import array_inputs
import loader_inputs as inputs
import pytest
import torch
from harness import WORKERS, measure

import fastloader

KINDS = {"torch": torch.utils.data.DataLoader, "fastloader": fastloader.DataLoader}
kinds = pytest.mark.parametrize("kind", KINDS)
methods = pytest.mark.parametrize("method", ["fork", "spawn"])


def make_loader(kind, dataset, method, workers=WORKERS, **options):
    options |= {"num_workers": workers, "multiprocessing_context": method if workers else None}
    return KINDS[kind](dataset, 128, shuffle=True, **options)


def close(loader):
    getattr(loader, "close", lambda: None)()


def named(kind, workers=WORKERS):
    return f"{kind}, {workers} workers"


def check_first_batch(loader):
    """Fails unless the batch is the one that torch gives with no workers."""
    batches = []
    for each in (loader, torch.utils.data.DataLoader(loader.dataset, 128, shuffle=True)):
        torch.manual_seed(0)
        batches.append(next(iter(each)))
    assert torch.equal(*batches)


@pytest.mark.parametrize(
    ("contender", "workers", "make_dataset"),
    [
        ("torch, 0 workers", 0, array_inputs.Sprites),
        ("torch, 2 workers", WORKERS, inputs.LazySprites),
        ("fastloader, the class holds an open file", WORKERS, array_inputs.Sprites),
        ("fastloader, the class opens it on first use", WORKERS, inputs.LazySprites),
    ],
)
def test_peek_under_spawn(benchmark, contender, workers, make_dataset):
    kind = contender.partition(",")[0]
    loader = make_loader(kind, make_dataset(array_inputs.sprites()), "spawn", workers)
    rounds = {"rounds": 3, "warmup": 0} if kind == "torch" and workers else {"rounds": 30}
    workload = "HDF5 sprites: repeated next(iter(loader)), spawn"
    measure(benchmark, workload, contender, lambda: next(iter(loader)), **rounds)
    if kind == "fastloader":
        check_first_batch(loader)
    close(loader)


DATASETS = {
    "HDF5 sprites": lambda: inputs.LazySprites(array_inputs.sprites()),
    "2 GiB of arrays": lambda: inputs.Rows(2 << 30),
    "1M paths": lambda: inputs.Paths([inputs.path_of(index) for index in range(1_000_000)]),
}


@kinds
@methods
@pytest.mark.parametrize("name", DATASETS)
def test_first_peek(benchmark, name, method, kind):
    dataset, loaders = DATASETS[name](), []

    def new_loader():
        while loaders:
            close(loaders.pop())
        loaders.append(make_loader(kind, dataset, method))

    workload = f"{name}: the first next(iter(loader)), {method}"
    rounds = 9 if method == "fork" else 1 if name == "2 GiB of arrays" else 2
    options = {"setup": new_loader, "rounds": rounds, "warmup": method == "fork"}
    measure(benchmark, workload, named(kind), lambda: next(iter(loaders[0])), **options)
    if kind == "fastloader":
        check_first_batch(loaders[0])
    close(loaders[0])


@kinds
@pytest.mark.parametrize("name", ["2 GiB of arrays", "1M paths"])
def test_later_peeks_at_a_large_dataset(benchmark, name, kind):
    loader = make_loader(kind, DATASETS[name](), "fork")
    workload = f"{name}: repeated next(iter(loader)), fork"
    measure(benchmark, workload, named(kind), lambda: next(iter(loader)), rounds=9)
    close(loader)


@kinds
@methods
def test_a_dataset_that_changes_every_epoch(benchmark, method, kind):
    loader = make_loader(kind, inputs.Rows(4 << 20), method)

    def epoch():
        loader.dataset.epoch += 1
        assert all(batch[0, 0] == 1 + loader.dataset.epoch for batch in loader)

    workload = f"An epoch of 8 batches from a dataset that changes each time, {method}"
    is_slow = (kind, method) == ("torch", "spawn")
    measure(
        benchmark, workload, named(kind), epoch, rounds=2 if is_slow else 15, warmup=1 - is_slow
    )
    close(loader)


@kinds
@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("fork", 16), ("spawn", 2)])
def test_stopping_after_an_early_break(benchmark, method, workers, kind):
    dataset, running = inputs.LazySprites(array_inputs.sprites()), []
    loader = make_loader(kind, dataset, method, workers)

    def break_early():
        running.append(iter(loader))
        for _ in range(workers):
            next(running[0])

    def stop():
        close(loader)
        running.clear()  # This is what stops torch's workers.

    workload = f"Stopping {workers} workers after an early break, {method}"
    rounds = 5 if method == "fork" else 2
    measure(benchmark, workload, kind, stop, setup=break_early, rounds=rounds, warmup=0)


EXITING = """
import torch, fastloader
loader = {kind}(range(10**6), 128, num_workers={workers})
batches = iter(loader)
print(len([next(batches) for _ in range(32)]), flush=True)
input()
"""


@pytest.mark.parametrize(("kind", "workers"), [("torch", 0), ("torch", 16), ("fastloader", 16)])
def test_interpreter_exit(benchmark, kind, workers):
    name = "fastloader.DataLoader" if kind == "fastloader" else "torch.utils.data.DataLoader"
    command = [sys.executable, "-W", "ignore", "-c", EXITING.format(kind=name, workers=workers)]
    scripts = []

    def start():
        scripts.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert scripts[-1].stdout.readline() == b"32\n"

    contender = named(kind, workers) if workers else "limit: torch with no workers"
    workload = "Interpreter exit in the middle of a pass, fork"
    finish = lambda: scripts[-1].communicate(b"\n")  # noqa: E731
    measure(benchmark, workload, contender, finish, setup=start, rounds=3, warmup=0)


def test_import(benchmark):
    source = "import torch; print(flush=True); input(); import fastloader; print(flush=True)"
    scripts = []

    def import_torch():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        scripts.append(subprocess.Popen([sys.executable, "-c", source], **pipes))
        scripts[-1].stdout.readline()

    def import_fastloader():
        scripts[-1].stdin.write(b"\n")
        assert scripts[-1].stdout.readline() == b"\n"

    workload = "import fastloader, after import torch"
    measure(benchmark, workload, "fastloader", import_fastloader, setup=import_torch, rounds=3)
    assert [script.wait() for script in scripts] == [0] * len(scripts)
