"""What every benchmark shares: naming a contender, and timing whole epochs."""

import os
import tempfile
from pathlib import Path

WORKERS = 2


def data_path(name):
    """Where a generated input lives. Inputs are kept between runs, as some take a minute."""
    default = Path(tempfile.gettempdir(), "fastloader-benchmarks")
    folder = Path(os.environ.get("FASTLOADER_BENCH_DATA", default))
    folder.mkdir(parents=True, exist_ok=True)
    return folder / name


def generated(name, write):
    """The path of an input, made by `write(path)` unless an earlier run finished making it."""
    path, done = data_path(name), data_path(name + ".done")
    if not done.exists():
        write(path)
        done.touch()
    return path


def measure(benchmark, workload, contender, run, *, samples=None, rounds=5, warmup=1, setup=None):
    """Time `run()` as one contender's row of a workload.

    Contenders are named "fastloader ...", "limit ..." or after their library, and the report
    sets the first kind against the others. With `samples` (those of one call) it shows a rate,
    otherwise a time.
    """
    benchmark.group = workload
    benchmark.extra_info.update(contender=contender, samples=samples)
    return benchmark.pedantic(run, setup=setup, rounds=rounds, warmup_rounds=warmup)


def drain(batches):
    for _ in batches:
        pass
