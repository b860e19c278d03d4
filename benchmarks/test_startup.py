"""Starting and stopping: what an epoch costs before its first batch and after its last."""

import subprocess
import sys

import array_inputs
import loader_inputs as inputs
import pytest
import torch
from harness import AS_RUN, WORKERS, settle

import fastloader

PERSISTENT = "torch, persistent workers"
USUAL = ["fastloader", AS_RUN, PERSISTENT]
methods = pytest.mark.parametrize("method", ["fork", "spawn"])


def make_loader(contender, dataset, method, workers=WORKERS):
    kind = fastloader.DataLoader if "fastloader" in contender else torch.utils.data.DataLoader
    if "0 workers" in contender:
        return kind(dataset, 128, shuffle=True)
    options = {"multiprocessing_context": method, "persistent_workers": contender == PERSISTENT}
    return kind(dataset, 128, shuffle=True, num_workers=workers, **options)


def close(loader):
    getattr(loader, "close", lambda: None)()


def check_first_batch(loader):
    """Fails unless the batch is the one that torch gives with no workers."""
    batches = []
    for each in (loader, torch.utils.data.DataLoader(loader.dataset, 128, shuffle=True)):
        torch.manual_seed(0)
        batches.append(next(iter(each)))
    assert torch.equal(*batches)


def test_peek_under_spawn(compare):
    def run(clock, contender):
        is_open = "holds" in contender or "0 workers" in contender
        dataset = (array_inputs.Sprites if is_open else inputs.LazySprites)(array_inputs.sprites())
        loader = make_loader(contender, dataset, "spawn")
        clock.measure(lambda: next(iter(loader)), warmup=contender != AS_RUN)
        if "fastloader" in contender:
            check_first_batch(loader)

    ours = [
        f"fastloader, the class {how}" for how in ("holds an open file", "opens it on first use")
    ]
    workload = "HDF5 sprites: repeated next(iter(loader)), spawn"
    compare(workload, (run, [*ours, AS_RUN, PERSISTENT, "torch, 0 workers"]))


DATASETS = {
    "HDF5 sprites": lambda: inputs.LazySprites(array_inputs.sprites()),
    "2 GiB of arrays": lambda: inputs.Rows(2 << 30),
    "1M paths": lambda: inputs.Paths([inputs.path_of(index) for index in range(1_000_000)]),
}


@methods
@pytest.mark.parametrize("name", DATASETS)
def test_first_peek(compare, name, method):
    def run(clock, contender):
        dataset, loaders = DATASETS[name](), []

        def new_loader():
            while loaders:
                close(loaders.pop())
            settle()
            loaders.append(make_loader(contender, dataset, method))

        clock.measure(lambda: next(iter(loaders[0])), setup=new_loader, warmup=method == "fork")
        if contender == "fastloader":
            check_first_batch(loaders[0])

    rounds = 7 if method == "fork" else 1 if name == "2 GiB of arrays" else 2
    compare(f"{name}: the first next(iter(loader)), {method}", (run, USUAL), rounds=rounds)


@pytest.mark.parametrize("name", ["2 GiB of arrays", "1M paths"])
def test_later_peeks_at_a_large_dataset(compare, name):
    def run(clock, contender):
        loader = make_loader(contender, DATASETS[name](), "fork")
        clock.measure(lambda: next(iter(loader)))
        clock.note("; ".join(loader.stats().refreshes) if contender == "fastloader" else "")

    compare(f"{name}: repeated next(iter(loader)), fork", (run, USUAL), rounds=9)


@methods
def test_a_dataset_that_changes_every_epoch(compare, method):
    def run(clock, contender):
        loader = make_loader(contender, inputs.Rows(4 << 20), method)

        def epoch():
            loader.dataset.epoch += 1
            assert all(batch[0, 0] == 1 + loader.dataset.epoch for batch in loader)

        clock.measure(epoch, warmup=(contender, method) != (AS_RUN, "spawn"))

    # Persistent workers would not see the change.
    workload = f"An epoch of 8 batches from a dataset that changes each time, {method}"
    compare(workload, (run, USUAL[:2]), rounds=15 if method == "fork" else 2)


@pytest.mark.parametrize(("method", "workers"), [("fork", 2), ("fork", 16), ("spawn", 2)])
def test_stopping_after_an_early_break(compare, method, workers):
    def run(clock, contender):
        dataset, running = inputs.LazySprites(array_inputs.sprites()), []

        def break_early():
            running.append(make_loader(contender, dataset, method, workers))
            running.append(iter(running[0]))
            for _ in range(workers):
                next(running[1])

        def stop():
            close(running[0])
            running.clear()  # This is what stops torch's workers.

        clock.measure(stop, setup=break_early, warmup=0)

    workload = f"Stopping {workers} workers after an early break, {method}"
    compare(workload, (run, USUAL), rounds=5 if method == "fork" else 2)


EXITING = """
import torch, fastloader
loader = {kind}(range(10**6), 128, {options})
batches = iter(loader)
print(len([next(batches) for _ in range(32)]), flush=True)
input()
"""


def test_interpreter_exit(compare):
    def run(clock, contender):
        name = (
            "fastloader.DataLoader" if "fastloader" in contender else "torch.utils.data.DataLoader"
        )
        options = "" if "limit" in contender else "num_workers=16"
        options += ", persistent_workers=True" * (contender == PERSISTENT)
        command = [sys.executable, "-W", "ignore", "-c", EXITING.format(kind=name, options=options)]
        scripts = []

        def start():
            scripts.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
            assert scripts[-1].stdout.readline() == b"32\n"

        clock.measure(lambda: scripts[-1].communicate(b"\n"), setup=start, warmup=0)

    workload = "Interpreter exit in the middle of a pass, 16 workers, fork"
    compare(workload, (run, [*USUAL, "limit: torch with no workers"]), rounds=3)


def test_import(compare):
    source = (
        "import torch; print(flush=True); input(); import fastloader; print(flush=True); input()"
    )
    scripts = []

    def import_torch():
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        scripts.append(subprocess.Popen([sys.executable, "-c", source], **pipes))
        scripts[-1].stdout.readline()

    def import_fastloader():
        scripts[-1].stdin.write(b"\n")
        assert scripts[-1].stdout.readline() == b"\n"

    def run(clock, _):
        clock.measure(import_fastloader, setup=import_torch)
        for script in scripts:
            script.communicate(b"\n")
            assert script.returncode == 0

    compare("import fastloader, after import torch", (run, "fastloader"), rounds=3)
