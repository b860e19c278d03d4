"""The ordinary programs, with one changed import: the pause between epochs, and whole epochs."""

import contextlib
import importlib
import itertools
import time
from functools import partial

import numpy as np
import pytest
import torch
from harness import AS_RUN, WORKERS, drain
from ordinary import PROGRAMS, Watcher, data, vision
from programs import (
    CONTENDERS,
    NO_WORKERS,
    PERSISTENT,
    WholeEpochs,
    note_workers,
    run_program,
    setting_of,
)
from report import FIRST_BATCH, WHOLE_EPOCHS
from torch.utils.data import DistributedSampler, Subset, TensorDataset

import fastloader

MANY_WORKERS = 8


@pytest.fixture(scope="module", autouse=True)
def libraries():
    """Imported once, and not by every contender."""
    names = {name for program in PROGRAMS.values() for name in program.needs}
    for name in [
        *sorted(names),
        "transformers.trainer",
        "transformers.models.auto.tokenization_auto",
    ]:
        with contextlib.suppress(ImportError):
            importlib.import_module(name)


@pytest.fixture(scope="class")
def large_parent():
    """4 GiB in ordinary pages, as a training process holds. Large arrays would get huge pages."""
    ballast = [torch.from_numpy(np.ones(1 << 18, np.float32)) for _ in range(4096)]
    yield
    ballast.clear()


class FirstBatches(Watcher):
    """Each epoch is left early, and the next starts when all workers are idle."""

    def __init__(self, clock):
        self._clock, self._is_timed = clock, False

    def epochs(self):
        for epoch, _ in enumerate(itertools.chain([None], self._clock.rounds())):
            self._steps, self._is_timed = 0, epoch > 0
            if self._is_timed:
                self._clock.start()
            yield epoch

    def step(self, batch):
        if self._is_timed and not self._steps:
            self._clock.stop()
        self._steps += 1
        return not self._is_timed and self._steps < MANY_WORKERS


@pytest.mark.parametrize("name", PROGRAMS)
def test_whole_epochs(compare, name):
    run = partial(run_program, PROGRAMS[name], WholeEpochs, "epoch", WORKERS)
    compare(f"{WHOLE_EPOCHS}: {name}", (run, [*CONTENDERS, NO_WORKERS]), rounds=3)


@pytest.mark.usefixtures("large_parent")
class TestWithALargeParent:
    @pytest.mark.parametrize("name", PROGRAMS)
    def test_first_batch(self, compare, name):
        run = partial(run_program, PROGRAMS[name], FirstBatches, "real", MANY_WORKERS)
        compare(f"{FIRST_BATCH}: {name}", (run, CONTENDERS))

    def test_a_dataset_that_changes(self, compare):
        pytest.importorskip("torchvision")

        def run(clock, contender):
            setting = setting_of(contender, FirstBatches(clock), "real", MANY_WORKERS)
            dataset = vision.imagenet_dataset(setting)
            loader = setting.DataLoader(dataset, 32, shuffle=True)
            crop = dataset.transform.transforms[0]
            setting.train(loader, lambda epoch: setattr(crop, "scale", (0.08 + epoch / 100, 1)))
            note_workers(clock, loader)

        # Persistent workers would not see the change.
        workload = "An ImageFolder that changes each epoch, 8 workers, 4 GiB: the first batch"
        compare(workload, (run, CONTENDERS[:2]), rounds=7)

    @pytest.mark.parametrize(
        "habit", ["shuffle=True", "generator=", "DistributedSampler", "validation in between"]
    )
    def test_under_the_promise(self, compare, habit):
        pytest.importorskip("torchvision")

        def run(clock, contender):
            setting = setting_of(contender, None, "epoch", MANY_WORKERS)
            setting.options |= {"reuse_workers": "always"} if "always" in contender else {}
            dataset = vision.imagenet_dataset(setting)
            dataset.samples = dataset.samples * (4 if habit == "DistributedSampler" else 2)
            order = {"shuffle": True, "generator": torch.Generator() if "gen" in habit else None}
            if habit == "DistributedSampler":
                order = {"sampler": DistributedSampler(dataset, 2, 0)}
            loader = setting.DataLoader(dataset, 32, **order)
            validation = setting.DataLoader(Subset(dataset, range(64)), 32)
            epochs, running = itertools.count(), [()]

            def rest_of_epoch():
                for _ in running.pop():
                    time.sleep(0.15)  # The step, which is to take longer than loading a batch.
                drain(validation if "validation" in habit else ())
                getattr(loader.sampler, "set_epoch", int)(next(epochs))

            def first_batch():
                running.append(iter(loader))
                next(running[0])

            clock.measure(
                first_batch, setup=rest_of_epoch, warmup=3 if "always" in contender else 1
            )
            clock.note(loader.stats().lookahead if "always" in contender else "")

        workload = f'ImageFolder under "always", 8 workers, 4 GiB, {habit}: the first batch'
        compare(workload, (run, ["fastloader, always", PERSISTENT]), rounds=3)


def test_tensor_dataset(compare):
    def run(clock, contender):
        torch.manual_seed(0)
        features, labels = torch.randn(200_000, 32), torch.randint(data.CLASSES, (200_000,))
        kind = fastloader.DataLoader if "fastloader" in contender else torch.utils.data.DataLoader
        loader = kind(TensorDataset(features, labels), 1024, shuffle=True)

        def by_hand():
            return ((features[rows], labels[rows]) for rows in torch.randperm(200_000).split(1024))

        epochs = 1 if "torch" in contender else 20
        run = lambda: [drain(by_hand() if "limit" in contender else loader) for _ in range(epochs)]  # noqa: E731
        clock.measure(run, samples=epochs * len(labels))

    names = ["fastloader", f"{AS_RUN}: 0 workers", NO_WORKERS, "limit: x[indices] by hand"]
    compare("TensorDataset of 32 floats, batch 1,024, shuffled, no workers", (run, names))
