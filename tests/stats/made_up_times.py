"""The stats of a real loader whose times are made up, so that no verdict depends on the machine."""

import dataclasses
from collections import deque
from unittest import mock

import fastloader
from fastloader.stats.totals import Totals
from fastloader.system import resources

TIMES = [field.name for field in dataclasses.fields(Totals) if field.name.endswith("_s")]


def stats_with_times(loader, times, *, cpus=2, slow_samples=()):
    """Counts, reads, memory and the reasons to start workers stay as they were seen.

    Args:
        times: The seconds of each pass, by their names in `Totals`. All others are 0.
        slow_samples: The seconds of some samples, by index. They are a part of `fetch_s`.
    """
    recorder, times = loader._session.recorder, {**dict.fromkeys(TIMES, 0.0), **times}
    for totals in filter(None, [recorder.totals, recorder.first_pass]):
        for name, seconds in times.items():
            setattr(totals, name, seconds * totals.passes)
    recorder.slowest = dict(slow_samples)
    slow_s, passes = [*recorder.slowest.values()], recorder.totals.passes
    usual_s = (times["fetch_s"] + times["collate_s"] - times["opening_s"] - sum(slow_s)) * passes
    later_batches = (recorder.totals.batches - recorder.totals.opening_batches) // passes
    usual = [usual_s / recorder.totals.batches] * (later_batches - len(slow_s))
    for index, took_s in sorted(recorder.slowest.items()):
        usual.insert(index, took_s)
    recorder.recent_work_s = deque(usual * passes)
    with mock.patch.object(resources, "usual_cpus", lambda: cpus):
        return loader.stats()


def stats_of(dataset, times, *, epochs=2, before_epoch=lambda: None, **options):
    made_up = {name: options.pop(name) for name in ("cpus", "slow_samples") if name in options}
    with fastloader.DataLoader(dataset, **{"num_workers": 2, **options}) as loader:
        for _ in range(epochs):
            before_epoch()
            for _ in loader:
                pass
        return stats_with_times(loader, times, **made_up)
