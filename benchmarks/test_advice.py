"""Takes the advice of stats() on each ordinary and scientific program, and times the result."""

import os
import random
import time
from functools import partial

import pytest
import test_science as science
import torch
from harness import WORKERS, drain, run_rounds
from ordinary import PROGRAMS, PROJECTS, Setting, data
from programs import WholeEpochs, setting_of
from report import ADVICE, AS_WRITTEN, rounded
from test_ordinary import libraries  # noqa: F401

import fastloader

ROUNDS = 5


def take_up_front(remedy):
    """Returns the arguments for the loader."""
    if remedy and remedy.place == "environment":
        os.environ.update(setting.split("=") for setting in remedy.line.split())
    elif remedy and remedy.place == "top":
        exec(remedy.line, {"torch": torch})
    return eval(f"dict({remedy.line})") if remedy and remedy.place == "argument" else {}


class Advised(Setting):
    remedy = None

    def train(self, loader, before_epoch=lambda epoch: None):
        if self.remedy and self.remedy.place == "statement":
            exec(self.remedy.line, {"dataset": loader.dataset, "fastloader": fastloader})
        return super().train(loader, before_epoch)


def ordinary_program(name, workers, remedy, clock):
    setting = Advised(**vars(setting_of("fastloader", WholeEpochs(clock), "epoch", workers)))
    setting.remedy = remedy
    setting.options |= take_up_front(remedy)
    # A library that builds the loader would not pass these on.
    for ours in {"cache", "reuse_workers"}.intersection(setting.options):
        setting.defaults[ours] = setting.options.pop(ours)
    if remedy and remedy.place == "shell":
        setting.options["num_workers"] = "auto"  # As in the code that inspect prints.
        return setting.train(setting.DataLoader(DECLARED[name](setting), 16, shuffle=True))
    return (PROGRAMS | PROJECTS)[name].run(setting)


def declared_tokens(setting):
    tokens = fastloader.open(data.token_file(setting, 10_000_000), dtype="uint16")
    halves, convert = (tokens.view[:-1], tokens.view[1:]), fastloader.Convert(dtype="int64")
    return fastloader.ArrayDataset(*halves, window=1024, stride=1024, transform=convert)


def declared_weather(setting):
    t2m, wind = (fastloader.open(data.weather_store(setting, 193), key) for key in ("t2m", "wind"))
    return fastloader.ArrayDataset(fastloader.stack([t2m, wind], axis=1).view[:-1], t2m.view[1:])


DECLARED = {"Windows of a raw token file": declared_tokens, "xarray over Zarr": declared_weather}


def scientific_program(job, cache_bytes, remedy, clock):
    os.environ["FASTLOADER_CACHE"] = str(cache_bytes)
    arguments = take_up_front(remedy)
    is_declared = remedy and remedy.place == "shell"
    loader = science.loader_of(
        job, science.DECLARED if is_declared else science.UNCHANGED, **arguments
    )
    clock.measure(
        partial(drain, loader), samples=job.samples, warmup=science.warm_epochs(job, loader)
    )
    return loader


def advice_of(program):
    def probe(clock):
        stats = program(None, clock).stats()
        clock.note((stats.advice, stats.remedies))

    (row,) = run_rounds({"fastloader": probe}, 2)
    return row["notes"]


def take_advice(compare, title, program):
    advice, remedies = advice_of(program)
    by_name = {AS_WRITTEN: None} | {f"fastloader, with `{shown(it)}`": it for it in remedies}

    def run(clock, name):
        program(remedy := by_name[name], clock)
        if remedy and not remedy.stated_gain:
            clock.note("no figure")
        elif remedy:
            clock.note(f"{'up to' if remedy.is_bound else 'about'} {rounded(remedy.gain)}x")
        else:
            clock.note("" if remedies else advice)

    compare(f"{ADVICE}: {title}", (run, list(by_name)), rounds=ROUNDS if remedies else 1)


def shown(remedy):
    return "ArrayDataset" if remedy.place == "shell" else remedy.line


@pytest.mark.parametrize("workers", [WORKERS, 0])
@pytest.mark.parametrize("name", PROGRAMS)
def test_ordinary(compare, name, workers):
    if missing := PROGRAMS[name].missing():
        pytest.skip(f"needs {missing[0]}")
    take_advice(compare, f"{name}, {workers} workers", partial(ordinary_program, name, workers))


@pytest.mark.parametrize("name", ["PyG, TUDataset", "torchgeo, RasterDataset"])
def test_workers_that_fill_caches(compare, name):
    if missing := PROJECTS[name].missing():
        pytest.skip(f"needs {missing[0]}")
    take_advice(compare, f"{name}, {WORKERS} workers", partial(ordinary_program, name, WORKERS))


def compute(seconds):
    end_s = time.thread_time() + seconds
    while time.thread_time() < end_s:
        pass


class Uneven:
    """One sample in fifty takes a hundred times as long."""

    def __init__(self, spend):
        self.spend, self.slow = spend, set(random.Random(0).sample(range(1600), 32))

    def __len__(self):
        return 1600

    def __getitem__(self, index):
        self.spend(0.02 if index in self.slow else 0.0002)
        return index


def uneven_program(spend, is_bound, remedy, clock):
    if is_bound:  # As some OpenMP libraries do when they are imported.
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
    if remedy and remedy.place == "statement":
        exec(remedy.line, {})
    options = {"num_workers": WORKERS, **take_up_front(remedy)}
    loader = fastloader.DataLoader(Uneven(spend), 4, shuffle=True, **options)
    clock.measure(partial(drain, loader), samples=len(loader.dataset))
    return loader


UNEVEN = {
    "Uneven computing": (compute, False),
    "Uneven waiting": (time.sleep, False),
    "Uneven computing, left on one CPU": (compute, True),
}


@pytest.mark.parametrize("title", UNEVEN)
def test_uneven(compare, title):
    take_advice(compare, title, partial(uneven_program, *UNEVEN[title]))


@pytest.mark.parametrize("title", science.JOBS)
def test_scientific(compare, title):
    job = science.JOBS[title]
    job.source()
    if job.declared is None:  # The class over xarray makes the same samples of the same store.
        job = job._replace(declared=science.weather.declared)
    take_advice(compare, title, partial(scientific_program, job, science.ROOMY_BYTES))


@pytest.mark.filterwarnings("ignore:This shuffle will read")
@pytest.mark.parametrize("title", science.LARGER_THAN_THE_CACHE)
def test_eight_times_the_cache(compare, title):
    job = science.JOBS[title]
    job = job._replace(declared=job.declared or science.weather.declared)
    program = partial(scientific_program, job, science.decoded_bytes(job) // 8)
    take_advice(compare, f"{title}, eight times the cache", program)
