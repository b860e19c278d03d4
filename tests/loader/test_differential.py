"""Random arguments, samples and user programs give the same under torch's loader and ours."""

import os
import random

import hostile
import pytest
import scenarios
from loader_kit import IS_WINDOWS, METHODS, StockLoader
from reuse_kit import ways_of

import fastloader

ROUNDS = int(os.environ.get("FASTLOADER_TEST_ROUNDS", "1"))
CASES = [("fork", seed) for seed in range(60 * ROUNDS)]
CASES += [("forkserver", seed) for seed in range(1000, 1000 + 24 * ROUNDS)]
CASES += [
    ("spawn", seed) for seed in (range(2000, 2000 + 4 * ROUNDS) if IS_WINDOWS else (2000, 2004))
]


def some_slow(cases):
    """The quick run takes every fifth case, and none that spawns."""
    return [
        pytest.param(
            method, seed, marks=[] if at % 5 == 0 and method != "spawn" else pytest.mark.slow
        )
        for at, (method, seed) in enumerate(cases)
    ]


@pytest.mark.filterwarnings("ignore:.*persistent_workers=True the workers keep")
@pytest.mark.parametrize(("method", "seed"), some_slow(CASES))
def test_same_as_torch(method, seed):
    rng = random.Random(seed)
    dataset, options = scenarios.random_arguments(rng)
    script = scenarios.random_script(rng, options, isinstance(dataset, scenarios.Stream))
    # These datasets behave alike under every start method, so the quickest is the oracle.
    expected = scenarios.play(StockLoader(dataset, **options), script)

    dataset, options = scenarios.random_arguments(random.Random(seed))
    context = method if options["num_workers"] else None
    with fastloader.DataLoader(dataset, multiprocessing_context=context, **options) as loader:
        assert scenarios.play(loader, script) == expected, (options, script)
        stats = loader.stats()

    if options["num_workers"] and "open" not in script:
        persistent = options["persistent_workers"]
        starts = scenarios.expected_starts(script, method == "fork", persistent)
        assert ways_of(loader).count("new") == starts, stats.refreshes
        spares = {start.why for start in stats.pass_starts if start.way == "spares"}
        assert spares <= ({"the last pass failed"} if dataset.bad_index else set())


@pytest.mark.parametrize(("method", "seed"), some_slow(CASES[::2]))
def test_same_as_torch_under_the_promise_that_nothing_changes(method, seed):
    def play(kind, **ours):
        rng = random.Random(seed)
        dataset, options = scenarios.random_arguments(rng)
        script = scenarios.random_script(rng, options, isinstance(dataset, scenarios.Stream))
        script = ["epoch" if action in scenarios.CHANGES else action for action in script]
        loader = kind(dataset, **options, **(ours if options["num_workers"] else {}))
        return scenarios.play(loader, script), loader

    played, loader = play(
        fastloader.DataLoader, reuse_workers="always", multiprocessing_context=method
    )
    loader.close()
    assert played == play(StockLoader)[0]
    assert not loader.stats().refreshes


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(seed, marks=pytest.mark.slow if seed >= 8 else [])
        for seed in range((4 if IS_WINDOWS else 50) * ROUNDS)
    ],
)
def test_a_hostile_program_gives_torchs_batches_errors_and_files(seed, tmp_path):
    rng = random.Random(seed)
    program, method = hostile.random_program(rng), rng.choice([METHODS[0], *METHODS])
    expected, _ = hostile.play(program, StockLoader, method, tmp_path / "torch")
    played, loader = hostile.play(program, fastloader.DataLoader, method, tmp_path / "ours")
    loader.close()
    starts = loader.stats().pass_starts
    assert played == expected, (program, method, starts)
    if method == "fork" and program.must_keep_its_workers():
        assert ways_of(loader) == ["new", "kept", "kept", "kept"], (program, starts)
