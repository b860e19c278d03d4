"""Epochs with `cache=`, from the second on and with room for everything, and then the first."""

from functools import partial

import pytest
from harness import WORKERS
from ordinary import PROJECTS, REPEATING, Watcher
from programs import PERSISTENT, WholeEpochs, setting_of
from report import CACHED, FIRST_WITH, FIRST_WITHOUT, WITHOUT_CACHE

import fastloader

pytest.importorskip("torchvision")  # Nearly all need it.

JOBS = {
    **{
        name: PROJECTS[name]
        for name in (
            "timm, validation",
            "torchvision, validation preset",
            "timm, RandAugment and mixup",
            "An own class, ImageNet recipe",
            "diffusers, text to image",
            "MONAI, Dataset",
        )
    },
    **REPEATING,
}
CACHE_DATASET, HALF = "MONAI's CacheDataset, persistent workers", "fastloader, with room for half"
ROOM = "6GiB"


class FirstEpoch(Watcher):
    def __init__(self, clock):
        self._clock, self._batches = clock, 0

    def epochs(self):
        self._clock.start()
        yield 0
        self._clock.stop(self._batches)

    def step(self, batch):
        self._batches += 1
        return True


class OneEpoch(Watcher):
    def epochs(self):
        return [0]


def run(program, contender, watcher, cache):
    if missing := program.missing():
        pytest.skip(f"needs {missing[0]}")
    setting = setting_of(
        PERSISTENT if contender == CACHE_DATASET else contender, watcher, "long", WORKERS
    )
    setting.defaults = {"cache": cache} if cache else {}
    setting.is_cached_by_its_library = contender == CACHE_DATASET
    return program.run(setting)


def later_epochs(program, clock, contender):
    cache = fastloader.Cache(ROOM) if contender in ("fastloader", HALF) else None
    if contender == HALF:
        with run(program, contender, OneEpoch(), cache) as loader:
            cache = fastloader.Cache(loader.stats().held_bytes["cache"] // 2)
    loader = run(program, contender, WholeEpochs(clock, in_a_round=1), cache)
    if cache:
        stats = loader.stats()
        asked = stats.cache_hits + stats.cache_misses
        later = asked - asked / (len(clock.row["seconds"]) + 1)
        size_mib = stats.held_bytes["cache"] / 2**20
        clock.note(f"{size_mib:,.0f} MiB, {min(1, stats.cache_hits / later):.0%} hits")


def first_epochs(program, clock, contender):
    """Each round has a new loader and an empty cache. The round before them is not timed."""

    def once(watcher):
        cache = fastloader.Cache(ROOM) if contender == FIRST_WITH else None
        run(program, contender, watcher, cache).close()

    once(OneEpoch())
    for _ in clock.rounds():
        once(FirstEpoch(clock))


@pytest.mark.parametrize("name", JOBS, ids=lambda name: JOBS[name].run.__name__)
def test_cache(compare, name):
    names = ["fastloader", WITHOUT_CACHE, PERSISTENT]
    names += {"MONAI, Dataset": [CACHE_DATASET], "timm, validation": [HALF]}.get(name, [])
    compare(
        f"{CACHED}: {name}",
        (partial(later_epochs, JOBS[name]), names),
        (partial(first_epochs, JOBS[name]), [FIRST_WITH, FIRST_WITHOUT]),
    )
