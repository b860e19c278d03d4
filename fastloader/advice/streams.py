"""Remedies for iterable datasets."""

import sys

from fastloader.advice.evidence import Evidence
from fastloader.stats.remedy import Remedy
from fastloader.survey.holdings import types_in


def fed_workers(evidence: Evidence) -> int:
    """Counts the workers that give batches, which is fewer if a stream has too few shards."""
    totals, workers = evidence.totals, evidence.workers
    # By its second round, every worker that has a shard has given a batch.
    if not (evidence.is_stream and totals.batches >= 2 * workers * totals.passes):
        return workers
    return min(workers, -(-totals.opening_batches // totals.passes))


def idle_workers(evidence: Evidence) -> Remedy | None:
    if not 0 < (fed := fed_workers(evidence)) < evidence.workers or not evidence.loader.in_order:
        return None
    finding = (
        f"Only {fed} of {evidence.workers} workers got any samples, so the stream has too few "
        f"shards. For speed, split its data into {evidence.workers} shards or more."
    )
    condition = "If you cannot, and want the others' memory back"
    return Remedy(finding, f"num_workers={fed}", "argument", None, condition=condition)


def no_closing_sleep(evidence: Evidence) -> Remedy | None:
    setting = "SLEEP_TIME_ON_THREADS_SHUTDOWN"
    sleep_s, totals = getattr(sys.modules.get("datasets.config"), setting, 0), evidence.totals
    if not (evidence.is_stream and 0 < 0.9 * sleep_s * totals.passes <= totals.waited_s):
        return None
    mixers = types_in("datasets.iterable_dataset", "CyclingMultiSourcesExamplesIterable")
    held = evidence.survey.held(*mixers)
    if not any(getattr(found.value, "sleep_on_threads_shutdown", False) for found in held):
        return None
    finding = (
        f"The datasets library sleeps for {sleep_s:g} s at the end of each pass of this stream."
    )
    condition = "If you can do without that guard for pyarrow's threads"
    line = f"import datasets; datasets.config.{setting} = 0"
    gain = evidence.gain_by_saving(sleep_s * totals.passes)
    # Little is left then, and a small error in that would be a large one in the gain.
    return Remedy(finding, line, "top", gain, condition=condition, is_rough=gain > 10)
