"""Passes whose workers cannot be kept, and what it costs to find out whether they can."""

import time

import array_inputs
import loader_inputs
import pytest
import torch
from harness import AS_RUN, WORKERS
from ordinary import PROGRAMS
from test_ordinary import (  # noqa: F401 - two are fixtures
    MANY_WORKERS,
    PERSISTENT,
    FirstBatches,
    WholeEpochs,
    large_parent,
    libraries,
    note_workers,
    setting_of,
)

import fastloader

PHOTOGRAPHS = "A class over a DataFrame of paths"
ARROW = "Hugging Face Arrow dataset, padding collator"
EPOCH_S = 10


def run_program(name, setting, clock):
    if missing := PROGRAMS[name].missing():
        pytest.skip(f"needs {missing[0]}")
    note_workers(clock, PROGRAMS[name].run(setting))


@pytest.mark.usefixtures("large_parent")
class TestWithALargeParent:
    @pytest.mark.parametrize("name", [PHOTOGRAPHS, ARROW])
    def test_first_batch_from_spares(self, compare, name):
        def run(clock, contender):
            setting = setting_of(contender, FirstBatches(clock), "real", MANY_WORKERS)
            setting.options["worker_init_fn"] = loader_inputs.seed_by_pid
            run_program(name, setting, clock)

        workload = f"{name}, from spares, 8 workers, 4 GiB: a later first batch"
        compare(workload, (run, ["fastloader", AS_RUN, PERSISTENT]), rounds=7)


def test_spares_under_spawn(compare):
    def run(clock, contender):
        kind = fastloader.DataLoader if contender == "fastloader" else torch.utils.data.DataLoader
        options = {"worker_init_fn": loader_inputs.seed_by_pid, "multiprocessing_context": "spawn"}
        dataset = loader_inputs.LazySprites(array_inputs.sprites())
        order = range(128 * 100)
        loader, running = kind(dataset, 128, sampler=order, num_workers=WORKERS, **options), []

        def rest_of_epoch():
            for _ in running.pop() if running else ():
                time.sleep(EPOCH_S / 100)

        def first_batch():
            running.append(iter(loader))
            next(running[0])

        clock.measure(first_batch, setup=rest_of_epoch)
        note_workers(clock, loader)

    workload = f"HDF5 sprites, from spares, spawn, epochs of {EPOCH_S} s: a later first batch"
    compare(workload, (run, ["fastloader", AS_RUN]), rounds=3)


@pytest.mark.parametrize("name", [PHOTOGRAPHS, ARROW, "LMDB", "xarray over Zarr"])
def test_the_cost_of_watching(compare, name):
    def run(clock, contender):
        setting = setting_of("fastloader", WholeEpochs(clock), "epoch", WORKERS)
        setting.options["persistent_workers"] = contender != "fastloader"
        run_program(name, setting, clock)

    unwatched = "limit: fastloader, persistent workers, which nothing watches or compares"
    compare(f"{name}, watched: whole epochs", (run, ["fastloader", unwatched]), rounds=9)
